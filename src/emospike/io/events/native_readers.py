"""Adapters for `aedat` and `faery`, the two reader libraries that are written in Rust."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.recording import Events
from emospike.io.files import get_suffix, open_file


@contextmanager
def prepare_native_read(path: str) -> Iterator[Path]:
    """Yield `path` as a file on disk, and convert the libraries' exceptions within the block to `SampleError`.

    They accept only real paths, so a zip member is copied to a temporary file.
    """
    try:
        if Path(path).is_file():
            yield Path(path)
            return
        with open_file(path) as member, tempfile.TemporaryDirectory() as directory:
            copy_path = Path(directory) / f"recording{get_suffix(path)}"
            with copy_path.open("wb") as file:
                shutil.copyfileobj(member, file)
            yield copy_path
    except (SampleError, OSError):
        raise
    except BaseException as error:
        # A Rust panic is not an `Exception`, and its class can't be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise SampleError(f"not an event recording, or a damaged one ({error})") from None


def convert_native_events(array: np.ndarray) -> Events:
    """Return the structured `array`, which has the fields t, x, y and on, as `Events`."""
    return Events(array["t"], array["x"], array["y"], array["on"])
