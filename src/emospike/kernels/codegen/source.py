"""Python source text, built line by line."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import count


class SourceWriter:
    """The body of one function. `declarations` are the lines at its top, and `lines` the rest."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.lines: list[str] = []
        self._declared: set[str] = set()
        self._depth = 1
        self._serial = count(1)

    def write_line(self, text: str) -> None:
        """Append `text` at the current indentation."""
        self.lines.append("    " * self._depth + text)

    def create_name(self, prefix: str) -> str:
        """Return a new name. No declared name or array may end in an underscore and digits after such a `prefix`."""
        return f"{prefix}_{next(self._serial)}"

    def assign(self, prefix: str, value: int | str) -> str:
        """Assign `value` to a new variable and return its name. Triton restricts each name to one type."""
        name = self.create_name(prefix)
        self.write_line(f"{name} = {value}")
        return name

    def is_declared(self, name: str) -> bool:
        return name in self._declared

    def declare(self, name: str, value: str) -> str:
        """Assign `value` to `name` at the top of the function, unless `name` is already declared. Returns `name`."""
        if name not in self._declared:
            self._declared.add(name)
            self.declarations.append(f"    {name} = {value}")
        return name

    @contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        """Write the compound statement `header`, and indent the lines that are written inside the context."""
        self.write_line(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def open_if(self, condition: str | None) -> AbstractContextManager[None]:
        """Open an `if` block, or with no `condition` nothing."""
        return self.open_block(f"if {condition}") if condition else nullcontext()

    @contextmanager
    def open_loop(self, prefix: str, stop: int | str, step: int = 1) -> Iterator[int | str]:
        """Open a loop over `range(0, stop, step)` and yield its variable, or yield 0 if it has one iteration."""
        if isinstance(stop, int) and 0 < stop <= step:
            yield 0
            return
        name = self.create_name(prefix)
        range_arguments = f"0, {stop}, {step}" if step > 1 else stop
        with self.open_block(f"for {name} in range({range_arguments})"):
            yield name
