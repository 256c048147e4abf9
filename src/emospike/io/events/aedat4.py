"""Read iniVation's AEDAT 4 with the `aedat` library."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.isolation import require_no_abort
from emospike.io.events.native_readers import convert_native_events, prepare_native_read
from emospike.io.events.recording import Events, EyeRecording, TimedFrame
from emospike.io.images import convert_image_array, infer_white_level, to_uint8


def read_aedat4(path: str) -> EyeRecording:
    """Read the first event stream and the first frame stream of the AEDAT 4 file at `path`."""
    with prepare_native_read(path) as local_path:
        import aedat

        require_no_abort(local_path)
        streams = aedat.Decoder(local_path).id_to_stream()
    first_ids: dict[str, int] = {}
    for stream_id in sorted(streams):
        first_ids.setdefault(streams[stream_id]["type"], stream_id)
    if "events" not in first_ids:
        raise SampleError("holds no events")
    event_stream = streams[first_ids["events"]]
    has_frames = "frame" in first_ids and next(_read_packets(path, first_ids["frame"]), None) is not None
    return EyeRecording(
        events=partial(_read_events, path, first_ids["events"]),
        frames=partial(_read_frames, path, first_ids["frame"]) if has_frames else None,
        size=(event_stream["width"], event_stream["height"]),
    )


def _read_packets(path: str, stream_id: int) -> Iterator[dict[str, Any]]:
    import aedat

    with prepare_native_read(path) as local_path:
        for packet in aedat.Decoder(local_path):
            if packet["stream_id"] == stream_id:
                yield packet


def _read_events(path: str, stream_id: int) -> Iterator[Events]:
    for packet in _read_packets(path, stream_id):
        yield convert_native_events(packet["events"])


def _read_frames(path: str, stream_id: int) -> Iterator[TimedFrame]:
    """Yield uint8 frames. 16-bit frames share one white level, inferred from the recording's brightest pixel."""
    white_level = None
    for packet in _read_packets(path, stream_id):
        frame = packet["frame"]
        if white_level is None and frame["pixels"].dtype != np.uint8:
            maxima = [other["frame"]["pixels"].max() for other in _read_packets(path, stream_id)]
            white_level = infer_white_level(np.array(maxima))
        yield frame["t"], to_uint8(convert_image_array(frame["pixels"], white_level))
