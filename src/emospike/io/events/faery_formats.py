"""Read Prophesee's RAW and DAT, and Event Stream (ES), with the `faery` library.

jAER also writes files with some of these suffixes, such as `.dat`, so each reader first looks for an AEDAT header.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from emospike.errors import SampleError
from emospike.io.events.aedat import read_legacy_aedat
from emospike.io.events.evt21 import read_evt21_events
from emospike.io.events.native_readers import convert_native_events, prepare_native_read
from emospike.io.events.prophesee import read_prophesee_header
from emospike.io.events.recording import Events, EyeRecording, Size

if TYPE_CHECKING:
    from faery import FiniteEventsStream
    from faery.extension import dat

FileType = Literal["evt", "es"]
# The fallback that faery is given for a header with no size. No sensor has this size, so it means "unknown".
UNKNOWN_SIZE = (2047, 2047)


def read_raw(path: str) -> EyeRecording:
    """Read the Prophesee RAW file at `path`, which is in EVT 2, 2.1 or 3."""
    if recording := read_legacy_aedat(path):
        return recording
    header = read_prophesee_header(path)
    if header.version is None:
        raise SampleError("not an event recording, or its header has neither an `% evt` line nor a known system_ID")
    if header.version == "4":
        raise SampleError("in Prophesee's EVT 4 format, which emospike doesn't read; export it as HDF5, DAT or CSV")
    if header.version == "21":
        events = partial(read_evt21_events, path, header.byte_count, header.has_legacy_word_order)
        return EyeRecording(events, size=header.size)
    return _read_stream(path, "evt")


def read_event_stream(path: str) -> EyeRecording:
    """Read the Event Stream file at `path`."""
    return read_legacy_aedat(path) or _read_stream(path, "es")


def read_dat(path: str) -> EyeRecording:
    """Read the Prophesee DAT file at `path`."""
    if recording := read_legacy_aedat(path):
        return recording
    with _open_dat_decoder(path) as decoder:
        size = decoder.dimensions
    return EyeRecording(partial(_read_dat_events, path), size=_discard_unknown_size(size))


def _discard_unknown_size(size: Size | None) -> Size | None:
    return None if size == UNKNOWN_SIZE else size


def _read_stream(path: str, file_type: FileType) -> EyeRecording:
    with prepare_native_read(path) as local_path:
        size = _open_stream(local_path, file_type).dimensions()
    return EyeRecording(partial(_read_stream_events, path, file_type), size=_discard_unknown_size(size))


def _read_stream_events(path: str, file_type: FileType) -> Iterator[Events]:
    with prepare_native_read(path) as local_path:
        yield from map(convert_native_events, _open_stream(local_path, file_type))


def _open_stream(local_path: Path, file_type: FileType) -> "FiniteEventsStream":
    import faery

    header = read_prophesee_header(str(local_path))
    return faery.events_stream_from_file(
        local_path,
        dimensions_fallback=header.size or UNKNOWN_SIZE,
        version_fallback=f"evt{header.version}" if header.version else None,
        file_type=file_type,
    )


def _read_dat_events(path: str) -> Iterator[Events]:
    with _open_dat_decoder(path) as decoder:
        for array in decoder:
            yield Events(array["t"], array["x"], array["y"], array["payload"] > 0)


@contextmanager
def _open_dat_decoder(path: str) -> "Iterator[dat.Decoder]":
    """Use faery's decoder directly. Its streams reject "2d", the older of DAT's two codes for the same events."""
    with prepare_native_read(path) as local_path:
        from faery.extension import dat

        with dat.Decoder(local_path, UNKNOWN_SIZE, "dat2") as decoder:
            if decoder.event_type not in ("cd", "2d"):
                raise SampleError(f"holds {decoder.event_type} events, not changes of brightness")
            yield decoder
