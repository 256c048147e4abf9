"""List and open files, on disk or in zip archives: `corpus.zip/train/a.jpg` names a member. Nothing is extracted."""

import hashlib
import io
import os
import posixpath
import re
import threading
import time
import zipfile
import zlib
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import filetype
import numpy as np

from emospike.errors import EmospikeError, SampleError

MAX_ARCHIVE_BYTES = 64 * 2**30
MAX_MEMBER_BYTES = 2**30
# The limit for NumPy arrays that are loaded into memory.
MAX_ARRAY_BYTES = 4 * MAX_MEMBER_BYTES
TIMESTAMP_RESOLUTION_SECONDS = 3

# The suffixes of the kind "events" are in `events/formats.py`.
SUFFIXES_BY_KIND = {
    "image": ".jpg .jpeg .png .bmp .gif .tif .tiff .webp .pgm .ppm .avif .heic .heif",
    "audio": ".wav .flac .ogg .oga .opus .mp3 .m4a .aac .aif .aiff .wma .mka .caf .amr .weba",
    "video": ".mp4 .avi .mov .mkv .webm .flv .mpg .mpeg .wmv .m4v .3gp .mts",
    "table": ".csv .tsv .xlsx",
}
DOCUMENT_SUFFIXES = (".txt", ".md", ".pdf", ".json", ".html", ".doc", ".docx", ".rtf", ".bib")
INVALID_NUMPY_MESSAGE = "not a NumPy file of plain arrays, or a damaged one"
# Eight consecutive lines of four numbers each identify a text file of events.
_EVENT_ROWS = re.compile(rb"^(?: *(?:[-+.\deE]+[,;\t ]+){3}[-+.\deE]+\s*\n){8}", re.MULTILINE)
_zip_lock = threading.Lock()


class _Archive(NamedTuple):
    zip_file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]  # by normalised name


def get_suffix(path: str) -> str:
    """Return the extension of `path` in lower case, with its dot."""
    return posixpath.splitext(path)[1].lower()


def get_file_kind(path: str) -> str | None:
    """Return "image", "audio", "video", "events", "table" or None, from the suffix of `path` or else its content."""
    kinds_by_suffix = _get_kinds_by_suffix()
    suffix = get_suffix(path)
    if suffix in kinds_by_suffix:
        return kinds_by_suffix[suffix]
    try:
        with open_file(path) as file:
            header = file.read(8192)
    except SampleError:
        return None
    if suffix == ".txt" and _EVENT_ROWS.search(header):
        return "table"
    return kinds_by_suffix.get(f".{filetype.guess_extension(header)}")


@cache
def _get_kinds_by_suffix() -> dict[str, str]:
    from emospike.io.events.formats import READERS_BY_SUFFIX  # not at the top, since the readers import this module

    kinds = {suffix: kind for kind, suffixes in SUFFIXES_BY_KIND.items() for suffix in suffixes.split()}
    return kinds | dict.fromkeys(READERS_BY_SUFFIX, "events")


def list_files(root: Path) -> list[str]:
    """Return the sorted paths of the files under the directory or zip `root`, without hidden and system files."""
    if root.is_dir():
        names = _walk_directory(root)
    else:
        try:
            names = [name for name in _get_archive(root).members if not name.endswith("/")]
        except SampleError as error:
            raise EmospikeError(f"{root}: {error}") from None
    prefix = "" if root == Path() else f"{root.as_posix()}/"
    return sorted(prefix + name for name in names if not any(map(_is_system_file, name.split("/"))))


def list_directory(directory: str) -> list[str]:
    """Return the paths of the files directly in `directory`, on disk or in a zip, in natural order (2 before 10).

    The result is empty if `directory` is not a directory.
    """
    if Path(directory).is_dir():
        names = [entry.name for entry in os.scandir(directory) if entry.is_file()]
    else:
        location = _split_archive_path(directory)
        if location is None:
            return []
        archive_path, member_name = location
        names = _index_archive_directories(_get_archive(archive_path).zip_file).get(member_name, [])
    prefix = directory.rstrip("/")
    return [f"{prefix}/{name}" for name in sorted(names, key=_pad_numbers) if not _is_system_file(name)]


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)


def _is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def _walk_directory(root: Path) -> list[str]:
    """Return the file paths relative to `root`. Symbolic links are followed, unless they lead to an ancestor."""
    paths: list[str] = []
    for directory_name, subdirectory_names, file_names in os.walk(root, followlinks=True):
        directory = Path(directory_name)
        relative_directory = directory.relative_to(root)
        if directory.is_symlink() and any(directory.samefile(root / parent) for parent in relative_directory.parents):
            subdirectory_names.clear()
            continue
        subdirectory_names[:] = [name for name in subdirectory_names if not _is_system_file(name)]
        paths += ["/".join([*relative_directory.parts, name]) for name in file_names]
    return paths


def _get_archive(path: str | Path) -> _Archive:
    status = os.stat(path)
    # The process id is in the key because a forked child would share the parent's file position.
    return _open_archive(os.path.abspath(path), status.st_mtime_ns, status.st_size, os.getpid())


@lru_cache(maxsize=8)
def _open_archive(path: str, *_cache_key: int) -> _Archive:
    try:
        zip_file = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise SampleError("not a whole zip archive; was its download cut short?") from None
    if sum(member.file_size for member in zip_file.infolist()) > MAX_ARCHIVE_BYTES:
        raise SampleError(f"unpacks to more than the limit of {MAX_ARCHIVE_BYTES >> 30} GB")
    return _Archive(zip_file, {_normalise_member_name(member.filename): member for member in zip_file.infolist()})


@lru_cache(maxsize=8)
def _index_archive_directories(zip_file: zipfile.ZipFile) -> dict[str, list[str]]:
    """Return the file names in each directory of `zip_file`."""
    names_by_directory: dict[str, list[str]] = {}
    for member_name in zip_file.namelist():
        directory, _, name = _normalise_member_name(member_name).rpartition("/")
        if name:
            names_by_directory.setdefault(directory, []).append(name)
    return names_by_directory


def _normalise_member_name(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _split_archive_path(path: str) -> tuple[str, str] | None:
    """Return the ancestor of `path` that is a file, and the rest of `path`, or None if there is no such ancestor."""
    ancestor = path
    while True:
        parent = os.path.dirname(ancestor)
        if parent == ancestor:
            return None
        ancestor = parent
        if os.path.isfile(ancestor):
            member_name = path[len(ancestor) :].replace(os.sep, "/").lstrip("/")
            return ancestor, posixpath.normpath(member_name)


def _read_archive_member(path: str) -> bytes:
    location = _split_archive_path(path)
    if location is None:
        raise SampleError("no such file")
    archive_path, member_name = location
    with _zip_lock:
        archive = _get_archive(archive_path)
        member = archive.members.get(member_name)
        if member is None:
            raise SampleError("no such file in the archive")
        if member.file_size > MAX_MEMBER_BYTES:
            raise SampleError(f"over the limit of {MAX_MEMBER_BYTES >> 30} GB for a file in a zip; unpack it first")
        try:
            with archive.zip_file.open(member) as file:
                return file.read(member.file_size + 1)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise SampleError(f"can't be unpacked ({error})") from None


def open_file(path: str) -> BinaryIO:
    """Open the file or zip member at `path` for binary reading, or raise `SampleError`."""
    try:
        return open(path, "rb")
    except (NotADirectoryError, FileNotFoundError):
        return io.BytesIO(_read_archive_member(path))
    except OSError as error:
        raise SampleError(str(error.strerror).lower()) from None


def read_numpy(path: str) -> np.ndarray | dict[str, np.ndarray]:
    """Return the array of the `.npy` file at `path`, or the arrays of an `.npz` file by lower-case name."""
    try:
        if get_suffix(path) == ".npy" and Path(path).is_file():
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with open_file(path) as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            if sum(member.file_size for member in content.zip.infolist()) > MAX_ARRAY_BYTES:
                raise SampleError(f"unpacks to more than the limit of {MAX_ARRAY_BYTES >> 30} GB; save it as .npy")
            return {name.lower(): np.asarray(array) for name, array in content.items()}
    except SampleError:
        raise
    except Exception:  # NumPy propagates whatever its tokeniser, zipfile and zlib raise
        raise SampleError(INVALID_NUMPY_MESSAGE) from None


def compute_file_digest(path: str) -> str:
    """Return the SHA-256 of the file at `path`. Raise `SampleError` if it is empty or is a Git LFS pointer."""
    try:
        status = os.stat(path)
    except OSError:  # it may be in a zip
        return _hash_file(path)
    # Timestamps are coarse, so a file that has just changed could change again and keep its timestamp.
    if time.time() - max(status.st_mtime, status.st_ctime) < TIMESTAMP_RESOLUTION_SECONDS:
        return _hash_file(path)
    return _hash_unchanged_file(
        path, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )


@lru_cache(maxsize=2**14)
def _hash_unchanged_file(path: str, *_cache_key: int) -> str:
    """Memoise `_hash_file`. A noisy sample's cache key covers its six babble voices, so files are hashed often."""
    return _hash_file(path)


def _hash_file(path: str) -> str:
    with open_file(path) as file:
        header = file.read(64)
        if not header:
            raise SampleError("the file is empty")
        if header.startswith(b"version https://git-lfs"):
            raise SampleError("a Git LFS pointer, not the data; run `git lfs pull`")
        digest = hashlib.sha256(header)
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
