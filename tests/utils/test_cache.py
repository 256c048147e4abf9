"""The on-disk cache of encoded samples."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from emospike.encoders.front_end import FrontEnd
from emospike.utils.cache import cached_map, cached_stream
from media import synthesize_voice, write_sample_file

CACHE_CLIENT_PROGRAM = """
import numpy as np
from emospike.utils.cache import cached_map
for _ in range(5):
    results = cached_map(lambda index: {"x": np.full(500, index)}, range(400), str, "")
    assert [int(result["x"].mean()) for result in results] == list(range(400))
"""


@pytest.fixture(autouse=True)
def database_path(tmp_path, monkeypatch):
    monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path))
    return tmp_path / "features.sqlite"


def count_cache_misses(items):
    calls = []

    def compute(item):
        calls.append(item)
        return {"x": np.full(2000, item)}

    results = cached_map(compute, items, str, "")
    assert all((result["x"] == item).all() for item, result in zip(items, results, strict=True))
    return len(calls)


def test_a_damaged_entry_is_recomputed(database_path):
    assert count_cache_misses(range(9)) == 9
    assert count_cache_misses(range(9)) == 0
    database_path.write_bytes(database_path.read_bytes().replace(np.full(8, 7).tobytes(), bytes(64)))
    assert count_cache_misses(range(9)) == 1


def test_a_damaged_database_is_rebuilt(database_path):
    count_cache_misses(range(9))
    database_path.write_bytes(b"invalid" * 999)
    assert count_cache_misses(range(9)) == 9
    assert count_cache_misses(range(9)) < 9


def test_size_is_bounded(database_path, monkeypatch):
    monkeypatch.setenv("EMOSPIKE_CACHE_GB", "0.001")
    for start in range(0, 600, 20):
        count_cache_misses(range(start, start + 20))
    assert database_path.stat().st_size < 1.5e6
    assert count_cache_misses(range(590, 600)) == 0


def test_two_processes_share_the_cache():
    processes = [subprocess.Popen([sys.executable, "-c", CACHE_CLIENT_PROGRAM]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]


def test_keys_depend_on_content_and_settings(tmp_path):
    path = write_sample_file(tmp_path / "a.png")
    front_end = FrontEnd.build("faces", {"face-crop": {"size": 8}})
    (first,) = front_end.encode([str(path)])
    write_sample_file(tmp_path / "b.png").replace(path)
    assert not np.array_equal(front_end.encode([str(path)])[0], first)
    assert FrontEnd.build("faces", {"face-crop": {"size": 9}}).encode([str(path)])[0].shape == (9, 9)


def test_features_do_not_depend_on_blas_threads(tmp_path, monkeypatch):
    encodings = []
    for thread_count in (1, 2):
        monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path / str(thread_count)))
        with threadpool_limits(thread_count):
            encodings += FrontEnd.build("speech", {"log-mel": {}}).encode([(np.tile(synthesize_voice(), 3), 16_000)])
    np.testing.assert_array_equal(*encodings)


def test_a_read_only_stream_uses_existing_entries_and_writes_none(database_path, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    computed_items = []

    def compute(item):
        computed_items.append(item)
        return {"x": np.full(3, item)}

    list(cached_stream(compute, range(4), str, read_only=True))
    assert not database_path.exists()
    list(cached_stream(compute, range(4), str))
    before = database_path.read_bytes()
    computed_items.clear()
    list(cached_stream(compute, range(9), str, read_only=True))
    assert sorted(computed_items) == [4, 5, 6, 7, 8]
    assert database_path.read_bytes() == before


@pytest.mark.skipif(sys.platform == "win32", reason="has no permission bits")
def test_open_permissions_are_restricted_to_the_owner(database_path):
    count_cache_misses(range(2))
    for path in (database_path, database_path.parent):
        path.chmod(0o755)
    assert count_cache_misses(range(2)) == 0
    assert [path.stat().st_mode & 0o077 for path in (database_path, database_path.parent)] == [0, 0]


def test_streaming_large_results_uses_bounded_memory(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")

    def measure_peak_bytes():
        tracemalloc.start()
        sizes = [8] * 300 + [2**20] * 40 + [8] * 300
        results = cached_stream(lambda index: {"x": np.full(sizes[index], index, "f")}, range(len(sizes)), str)
        assert [result["x"][0] for result in results] == list(range(len(sizes)))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert max(measure_peak_bytes(), measure_peak_bytes()) < 80e6  # of 168 MB, count_cache_misses and then fetched
