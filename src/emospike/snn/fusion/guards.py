"""The conditions under which a compiled kernel is still right. They are checked before every launch."""

from collections.abc import Callable
from operator import attrgetter, call, getitem
from typing import Any

_UNKNOWN: Any = object()


class _Column:
    """Calls of `function`, then of `describe` on each result. Lists let `map` make them without Python code."""

    def __init__(
        self, function: Callable[..., Any], argument_count: int, describe: Callable[[Any], Any] | None = None
    ) -> None:
        self.function = function
        self.describe = describe
        self.arguments: list[list[Any]] = [[] for _ in range(argument_count)]
        self.expected: list[Any] = []

    def add(self, *arguments: Any, expected: Any = _UNKNOWN) -> Any:
        if expected is _UNKNOWN:
            expected = self.function(*arguments)
            expected = self.describe(expected) if self.describe else expected
        self.expected.append(expected)
        for column, argument in zip(self.arguments, arguments, strict=True):
            column.append(argument)
        return expected


class Guards:
    """Each method guards something's present value. Checks run last, so they can rely on the others."""

    def __init__(self) -> None:
        self._classes = _Column(type, 1)
        self._lengths = _Column(len, 1)
        self._values = _Column(getitem, 2)
        self._attributes = _Column(getattr, 2)
        self._types = _Column(getitem, 2, type)
        self._forms = _Column(getitem, 2, attrgetter("shape", "dtype", "requires_grad"))
        self._checks = _Column(call, 1)
        self._columns = [
            self._classes,
            self._lengths,
            self._values,
            self._attributes,
            self._types,
            self._forms,
            self._checks,
        ]

    def add_class(self, instance: Any) -> None:
        self._classes.add(instance)

    def add_length(self, container: Any) -> None:
        self._lengths.add(container)

    def add_value(self, mapping: Any, key: Any) -> None:
        self._values.add(mapping, key)

    def add_attribute(self, instance: Any, name: str) -> None:
        self._attributes.add(instance, name)

    def add_type(self, mapping: Any, key: Any) -> None:
        self._types.add(mapping, key)

    def add_form(self, mapping: Any, key: Any) -> None:
        """Guard a tensor's shape and type, and whether it requires a gradient."""
        self._forms.add(mapping, key)

    def add_check[Value](self, read: Callable[[], Value], expected: Value = _UNKNOWN) -> Value:
        """Guard the result of `read`, and return it. With `expected`, it is not called now."""
        return self._checks.add(read, expected=expected)

    def hold(self) -> bool:
        try:
            for column in self._columns:
                if column.expected:
                    results = map(column.function, *column.arguments)
                    if list(map(column.describe, results) if column.describe else results) != column.expected:
                        return False
        except (LookupError, AttributeError, TypeError, ValueError, RuntimeError, ArithmeticError):
            return False  # an entry is gone, or is now something that can't be compared, such as a tensor
        return True
