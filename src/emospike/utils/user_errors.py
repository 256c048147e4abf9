"""Report an exception in a user's code as one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import extract_tb

from emospike.errors import EmospikeError

# The files that have been imported as a user's code.
user_files: set[Path] = set()


@contextmanager
def wrap_user_errors(context: str, *error_types: type[Exception], advice: str = "") -> Iterator[None]:
    """Re-raise any of `error_types` as a one-line `EmospikeError`.

    The message has `context`, the original error, its innermost location in `user_files`, and `advice`.
    """
    try:
        yield
    except (EmospikeError, MemoryError):
        raise
    except error_types as error:
        raise EmospikeError(f"{context}: {type(error).__name__}: {error}{_format_location(error)}{advice}") from error


def _format_location(error: Exception) -> str:
    for frame in reversed(extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if path in user_files:
            return f", at {path.name} line {frame.lineno}"
    return ""
