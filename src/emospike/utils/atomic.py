"""Write files and directories atomically: a crash or a full disk leaves the old version or the new one."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from emospike.errors import EmospikeError


def write_file(path: Path, content: bytes | str) -> None:
    """Replace the file at `path` with `content`, creating its parent directories. Text is written as UTF-8."""
    write_files({path: content})


def write_files(contents: Mapping[Path, bytes | str]) -> None:
    """Write each path's content. No file is replaced until all of `contents` is on disk."""
    temporary_paths = {path: _prepare_temporary_path(path) for path in contents}
    try:
        for path, content in contents.items():
            data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
            with temporary_paths[path].open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, or raise `EmospikeError` if another process or thread holds its lock.

    The lock is released when its process ends.
    """
    from filelock import FileLock, Timeout

    directory.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = FileLock(directory.resolve() / ".lock", is_singleton=True).acquire(blocking=False)
    except Timeout:
        raise EmospikeError(
            f"{directory}: another run is writing there; wait for it, or choose another directory"
        ) from None
    with acquired_lock:
        yield


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, and rename it to `path` on exit unless another process has created `path`."""
    temporary_directory = _prepare_temporary_path(path)
    temporary_directory.mkdir()
    try:
        yield temporary_directory
        try:
            temporary_directory.rename(path)
        except OSError:
            if not path.is_dir():
                raise
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _prepare_temporary_path(path: Path) -> Path:
    """Create the parent directory of `path`, and return a unique hidden path in it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
