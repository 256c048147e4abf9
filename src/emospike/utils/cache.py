"""A size-bounded SQLite cache of arrays, keyed by content and settings, which several processes can share.

Results never depend on it: if it is damaged, full or read-only, they are recomputed. It holds faces and voices, so
only its owner may read it.
"""

import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import platformdirs
import safetensors.numpy

from emospike.errors import SampleError
from emospike.utils.progress import track_progress
from emospike.utils.threads import get_thread_count, limit_blas_threads, map_threads, split_range

Arrays = dict[str, np.ndarray]

DATABASE_NAME = "features.sqlite"
# The prefixes of the names that emospike creates in the cache directory.
MANAGED_PREFIXES = (DATABASE_NAME, "synthetic", "downloads", "kernels", ".synthetic")
# A thread stores and returns its results when it reaches either of these limits.
MAX_BATCH_ITEMS = 256
MAX_BATCH_BYTES = 2**23
MAX_ENTRY_BYTES = 2**29
DEFAULT_CACHE_GB = 4

_SELECT_ENTRY = "SELECT checksum, CAST(value AS BLOB) FROM entries WHERE key = ?"
_SELECT_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
                        FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
_DELETE_OLDEST_ENTRIES = "DELETE FROM entries WHERE rowid IN (SELECT rowid FROM entries ORDER BY rowid LIMIT 16)"


def get_cache_directory() -> Path:
    """Return `EMOSPIKE_CACHE`, or else the platform's cache directory for emospike."""
    return Path(os.environ.get("EMOSPIKE_CACHE") or platformdirs.user_cache_dir("emospike"))


def hash_json(*values: object) -> str:
    """Return a hash, of 32 hexadecimal digits, of the JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def make_contiguous(arrays: Arrays) -> Arrays:
    """Return `arrays` in C order. safetensors writes an array's buffer without regard to its strides."""
    return {name: np.asarray(array, order="C") for name, array in arrays.items()}


def cached_map[Item](
    compute: Callable[[Item], Arrays], items: Sequence[Item], key: Callable[[Item], str] | None, stage: str
) -> list[Arrays | SampleError]:
    """Return `compute(item)` for each of `items`, from the cache entry `key(item)` or else computed in parallel.

    An item that raises `SampleError` has that error as its result. If `key` is None, the cache is not used. Progress
    is reported under the name `stage`.
    """
    return list(track_progress(cached_stream(compute, items, key), stage, len(items)))


def cached_stream[Item](
    compute: Callable[[Item], Arrays],
    items: Sequence[Item],
    key: Callable[[Item], str] | None,
    *,
    read_only: bool = False,
) -> Iterator[Arrays | SampleError]:
    """Yield the results of `cached_map`, with only a few batches of them in memory at once.

    With `read_only`, computed results are not written to the cache.
    """
    batch_count = 2 * get_thread_count()
    batch_size = _clip_batch_size(len(items) // batch_count)
    done_count = 0
    while done_count < len(items):
        next_items = items[done_count : done_count + batch_count * batch_size]
        batches = [next_items[span] for span in split_range(len(next_items), batch_size)]
        with limit_blas_threads():
            batch_results = list(map_threads(lambda batch: _process_batch(compute, batch, key, read_only), batches))
        for batch, results in zip(batches, batch_results, strict=True):
            yield from results
            done_count += len(results)
            batch_size = _estimate_batch_size(results)
            if len(results) < len(batch):  # it reached `MAX_BATCH_BYTES`, so resume at its first unprocessed item
                break
        del batch_results  # before the next batches are computed


def _estimate_batch_size(results: list[Arrays | SampleError]) -> int:
    """Return how many results like these fill half of `MAX_BATCH_BYTES`."""
    byte_count = sum(map(_count_bytes, results))
    return _clip_batch_size(MAX_BATCH_BYTES * len(results) // (2 * byte_count + 1))


def _clip_batch_size(batch_size: int) -> int:
    return min(max(batch_size, 1), MAX_BATCH_ITEMS)


def _count_bytes(result: Arrays | SampleError) -> int:
    return sum(array.nbytes for array in result.values()) if isinstance(result, dict) else 0


def _process_batch[Item](
    compute: Callable[[Item], Arrays], items: Sequence[Item], get_key: Callable[[Item], str] | None, read_only: bool
) -> list[Arrays | SampleError]:
    """Return the results of the leading `items`, up to the one that exceeds `MAX_BATCH_BYTES`."""
    keys = [_catch_sample_error(get_key, item) if get_key else None for item in items]
    cached_entries = _read_entries([key for key in keys if isinstance(key, str)]) if get_key else {}
    new_entries: dict[str, Arrays] = {}
    results = []
    byte_count = 0
    for item, key in zip(items, keys, strict=True):
        result: Arrays | SampleError
        if isinstance(key, SampleError):
            result = key
        elif key in cached_entries:
            result = cached_entries[key]
        else:
            result = _catch_sample_error(compute, item)
            if key is not None and isinstance(result, dict):
                new_entries[key] = result
        results.append(result)
        byte_count += _count_bytes(result)
        if byte_count > MAX_BATCH_BYTES:
            break
    if new_entries and not read_only:
        _write_entries(new_entries)
    return results


def _catch_sample_error[Item, Result](function: Callable[[Item], Result], item: Item) -> Result | SampleError:
    try:
        return function(item)
    except SampleError as error:
        return type(error)(str(error))  # without the traceback, which would keep the sample in memory


def _read_entries(keys: list[str]) -> dict[str, Arrays]:
    """Return the intact entries of `keys`, in order, up to the one that exceeds `MAX_BATCH_BYTES`."""
    entries: dict[str, Arrays] = {}

    def select_entries(connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN")  # takes the lock once for all the queries
        byte_count = 0
        for key in keys:
            for checksum, value in connection.execute(_SELECT_ENTRY, [key]).fetchall():
                if zlib.crc32(value) == checksum:
                    entries[key] = safetensors.numpy.load(value)
                    byte_count += _count_bytes(entries[key])
            if byte_count > MAX_BATCH_BYTES:
                break

    if os.access(get_cache_directory() / DATABASE_NAME, os.R_OK):
        _run_transaction(select_entries)
    return entries


def _write_entries(entries: dict[str, Arrays]) -> None:
    """Insert `entries`, then evict the oldest entries until the database is within `EMOSPIKE_CACHE_GB`."""
    max_bytes = float(os.environ.get("EMOSPIKE_CACHE_GB", DEFAULT_CACHE_GB)) * 2**30
    rows = []
    for key, arrays in entries.items():
        value = safetensors.numpy.save(make_contiguous(arrays))
        if len(value) < min(max_bytes, MAX_ENTRY_BYTES):
            rows.append((key, zlib.crc32(value), value))

    def insert_rows(connection: sqlite3.Connection) -> None:
        connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)
        while connection.execute(_SELECT_USED_BYTES).fetchone()[0] > max_bytes:
            if connection.execute(_DELETE_OLDEST_ENTRIES).rowcount == 0:
                break

    _run_transaction(insert_rows)


def _run_transaction(action: Callable[[sqlite3.Connection], None]) -> None:
    """Call `action` in a transaction. Storage errors are ignored, and a damaged database is deleted."""
    path = get_cache_directory() / DATABASE_NAME
    with suppress(OSError):
        try:
            _restrict_permissions(path)
            with closing(_connect(path)) as connection, connection:
                action(connection)
        except sqlite3.OperationalError:  # read-only, full or locked
            pass
        except sqlite3.DatabaseError:
            path.unlink(missing_ok=True)


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=60)
    connection.execute("PRAGMA synchronous = OFF")  # the checksums detect what a power failure corrupts
    connection.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, checksum INTEGER, value BLOB)")
    return connection


def _restrict_permissions(database_path: Path) -> None:
    """Make the database accessible only to its owner, and its directory too unless that holds unrelated files.

    SQLite gives its journal the database's permissions.
    """
    directory = database_path.parent
    directory.mkdir(0o700, parents=True, exist_ok=True)
    if not database_path.exists():
        database_path.touch(0o600)
    if database_path.stat().st_mode & 0o077:
        database_path.chmod(database_path.stat().st_mode & 0o700)
    is_shared = directory.stat().st_mode & 0o077
    if is_shared and all(entry.name.startswith(MANAGED_PREFIXES) for entry in directory.iterdir()):
        with suppress(PermissionError):
            directory.chmod(directory.stat().st_mode & 0o700)
