"""Try an AEDAT 4 file in a child process first: on some damaged files the Rust reader aborts its process."""

import atexit
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue

from emospike.errors import SampleError

# Reads each file that is named on standard input to its end. Errors that can be caught are left to the parent.
_CHILD_SOURCE = """
import json, sys
import aedat
for line in sys.stdin:
    try:
        for packet in aedat.Decoder(json.loads(line)):
            pass
    except BaseException:
        pass
    print("done", flush=True)
"""


class _AbortChecker:
    """Decodes each file once, in child processes that are reused, since starting Python is slower than decoding."""

    def __init__(self) -> None:
        self._idle_children: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()
        self._verified_files: set[tuple[str, int, int]] = set()

    def check_file(self, path: Path) -> None:
        status = path.stat()
        key = str(path.absolute()), status.st_mtime_ns, status.st_size
        if key in self._verified_files:
            return
        try:
            child = self._idle_children.get_nowait()
        except Empty:
            child = _start_child()
        assert child.stdin and child.stdout
        print(json.dumps(key[0]), file=child.stdin, flush=True)
        if not child.stdout.readline():
            child.communicate()
            raise SampleError(f"a damaged event recording (its reader crashed with status {child.returncode})")
        self._idle_children.put(child)
        self._verified_files.add(key)

    def stop_children(self) -> None:
        while not self._idle_children.empty():
            child = self._idle_children.get()
            child.kill()
            child.communicate()


def require_no_abort(path: Path) -> None:
    """Raise `SampleError` if decoding the AEDAT 4 file at `path` ends the process that does it."""
    _get_checker(os.getpid()).check_file(path)


@cache
def _get_checker(process_id: int) -> _AbortChecker:
    """Return the checker of `process_id`, since a forked process can't share its parent's pipes."""
    checker = _AbortChecker()
    atexit.register(lambda: checker.stop_children() if os.getpid() == process_id else None)
    return checker


def _start_child() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _CHILD_SOURCE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
