"""Arrays that are read from their file in chunks, so that memory use is independent of a recording's length."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.records import read_array
from emospike.io.files import INVALID_NUMPY_MESSAGE, MAX_ARRAY_BYTES, get_suffix, open_file, read_numpy
from emospike.utils.threads import split_range

# A smaller `.npz` file is loaded into memory.
MIN_STREAMED_BYTES = 2**24


@dataclass(frozen=True)
class LazyArray:
    """An array whose `iterate_chunks(row_count)` yields chunks of `row_count` rows, of which the last may be short."""

    shape: tuple[int, ...]
    dtype: np.dtype
    iterate_chunks: Callable[[int], Iterator[np.ndarray]]

    @classmethod
    def from_array(cls, array: "np.ndarray | LazyArray") -> "LazyArray":
        """Wrap `array` without copying it. A `LazyArray` is returned unchanged."""
        if isinstance(array, LazyArray):
            return array
        rows = np.atleast_1d(array)

        def iterate_chunks(row_count: int) -> Iterator[np.ndarray]:
            return (rows[span] for span in split_range(len(rows), row_count))

        return cls(array.shape, array.dtype, iterate_chunks)

    def load(self) -> np.ndarray:
        """Return the whole array, or raise `SampleError` if it is over `MAX_ARRAY_BYTES`."""
        if math.prod(self.shape) * self.dtype.itemsize > MAX_ARRAY_BYTES:
            raise SampleError(f"holds an array over the limit of {MAX_ARRAY_BYTES >> 30} GB")
        row_count = self.shape[0] if self.shape else 1
        chunks = self.iterate_chunks(max(row_count, 1))
        return next(chunks, np.zeros(0, self.dtype)).reshape(self.shape)


def open_numpy(path: str) -> np.ndarray | LazyArray | dict[str, np.ndarray] | dict[str, LazyArray]:
    """Return the same as `read_numpy(path)`, but with a `LazyArray` for each array that can be streamed."""
    if get_suffix(path) == ".npy":
        return _create_lazy_array(path, None) or read_numpy(path)
    with _open_numpy_file(path, None) as file, zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) <= MIN_STREAMED_BYTES:
        return read_numpy(path)
    arrays = {}
    for member in members:
        array = _create_lazy_array(path, member.filename)
        if array is None:
            return read_numpy(path)
        arrays[PurePosixPath(member.filename).stem.lower()] = array
    return arrays


@contextmanager
def _open_numpy_file(path: str, member_name: str | None) -> Iterator[IO[bytes]]:
    """Open the file at `path` or, given a `member_name`, that member of the `.npz` file at `path`."""
    try:
        with open_file(path) as file:
            if member_name:
                with zipfile.ZipFile(file) as archive, archive.open(member_name) as member:
                    yield member
            else:
                yield file
    except SampleError:
        raise
    except Exception:  # as in `read_numpy`
        raise SampleError(INVALID_NUMPY_MESSAGE) from None


def _create_lazy_array(path: str, member_name: str | None) -> LazyArray | None:
    """Return None for an array that is empty, holds objects or is not in C order, and for an `.npy` file of frames."""
    with _open_numpy_file(path, member_name) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, is_fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        offset = file.tell()
    is_empty = math.prod(shape) * dtype.itemsize == 0
    is_npy_of_frames = not member_name and len(shape) > 2
    if is_fortran_order or dtype.hasobject or is_empty or is_npy_of_frames:
        return None
    return LazyArray(shape, dtype, partial(_read_chunks, path, member_name, offset, shape or (1,), dtype))


def _read_chunks(
    path: str, member_name: str | None, offset: int, shape: tuple[int, ...], dtype: np.dtype, row_count: int
) -> Iterator[np.ndarray]:
    with _open_numpy_file(path, member_name) as file:
        file.seek(offset)
        for start in range(0, shape[0], row_count):
            chunk_shape = min(row_count, shape[0] - start), *shape[1:]
            yield read_array(file, dtype, math.prod(chunk_shape)).reshape(chunk_shape)
