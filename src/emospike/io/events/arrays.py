"""Convert NumPy arrays, and `.npy` and `.npz` files, to an `EyeRecording`."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.columns import (
    CHUNK_SIZE,
    convert_event_units,
    infer_column_order,
    parse_column_unit,
    require_columns,
)
from emospike.io.events.lazy_arrays import LazyArray, open_numpy
from emospike.io.events.recording import NONE, Events, EyeRecording, Size, assign_frame_times
from emospike.io.events.time_units import UNITS_BY_SPELLING, convert_to_microseconds, infer_unit
from emospike.io.images import check_image_size, convert_image_array, infer_white_level, to_uint8

# The names of the arrays that may accompany the events.
AUXILIARY_NAMES = ("frames", "frame_times", "time_unit", "width", "height", "sensor_size")
_FRAMES_PER_CHUNK = 16


class _EventSource(NamedTuple):
    """Functions that iterate over the events, and over their times alone, in the stored unit."""

    read_events: Callable[[], Iterator[Events]]
    read_times: Callable[[], Iterator[np.ndarray]]
    # The unit in the name of the time column, as in `t_ms`.
    column_unit: str | None


def read_numpy_events(path: str) -> EyeRecording:
    """Read the `.npy` or `.npz` file at `path`."""
    content = open_numpy(path)
    return convert_named_arrays(content) if isinstance(content, dict) else convert_event_array(content)


def convert_event_array(array: np.ndarray | LazyArray) -> EyeRecording:
    """Return `array` as a recording. It is one of:

    - events, with named fields (as in tonic) or of shape (events, 4);
    - a video, of shape (steps, height, width);
    - event frames, of shape (steps, 1, height, width), or (steps, 2, height, width) with intensity frames.
    """
    if _is_event_table(array):
        return convert_named_arrays({"events": array})
    stack = array.load() if isinstance(array, LazyArray) else array
    if stack.ndim == 3:
        return EyeRecording(frames=lambda: assign_frame_times(_iterate_images(stack)))
    if stack.ndim != 4 or stack.shape[1] not in (1, 2):
        raise SampleError(f"an array of shape {stack.shape} is neither events nor frames")
    _reject_event_counts(stack[:, 0])
    event_frames = partial(_iterate_images, stack[:, 0])
    if stack.shape[1] == 1:
        return EyeRecording(event_frames=event_frames)
    return EyeRecording(event_frames=event_frames, frames=lambda: assign_frame_times(_iterate_images(stack[:, 1])))


def convert_named_arrays(named_arrays: Mapping[str, np.ndarray | LazyArray]) -> EyeRecording:
    """Return `named_arrays` as a recording.

    They are the columns t, x, y and p, or one table named `events`, and optionally any of `AUXILIARY_NAMES`.
    """
    arrays = {name: LazyArray.from_array(array) for name, array in named_arrays.items()}
    frames = arrays.pop("frames", None)
    metadata = {name: arrays.pop(name).load() for name in AUXILIARY_NAMES if name in arrays}
    size = _parse_sensor_size(metadata)
    declared_unit = _parse_declared_unit(metadata)

    table = next(iter(arrays.values())) if len(arrays) == 1 else arrays.get("events")
    if table is not None and frames is None and not _is_event_table(table):
        return convert_event_array(table)
    source = _create_column_source(arrays) if table is None else _create_table_source(table)
    unit = source.column_unit or declared_unit or infer_unit(source.read_times())

    def read_events() -> Iterator[Events]:
        return (convert_event_units(chunk, unit) for chunk in source.read_events())

    if frames is None:
        return EyeRecording(read_events, size=size)
    frame_times = metadata.get("frame_times")
    if frame_times is None or len(frames.shape) < 3 or frame_times.shape != frames.shape[:1] or not len(frame_times):
        raise SampleError("'frames' must be (count, height, width), with 'frame_times' giving each one's time")
    frame_unit = declared_unit or _infer_frame_time_unit(frame_times, source, unit)
    microseconds = convert_to_microseconds(frame_times, frame_unit)
    return EyeRecording(
        read_events,
        frames=lambda: zip(microseconds.tolist(), _iterate_images(frames), strict=True),
        frame_times=microseconds.tolist,
        size=size or (frames.shape[2], frames.shape[1]),
    )


def _parse_declared_unit(metadata: Mapping[str, np.ndarray]) -> str | None:
    spelling = str(metadata.get("time_unit", "")).lower()
    if spelling and spelling not in UNITS_BY_SPELLING:
        raise SampleError(f"its time_unit is '{spelling}', not s, ms, us or ns")
    return UNITS_BY_SPELLING.get(spelling)


def _parse_sensor_size(metadata: Mapping[str, np.ndarray]) -> Size | None:
    """Return the size from `width` and `height`, or from tonic's `sensor_size`."""
    values = [metadata[name].ravel() for name in ("width", "height", "sensor_size") if name in metadata]
    if not values:
        return None
    size = np.concatenate(values)[:2]
    if len(size) < 2 or size.dtype.kind not in "uif" or not (size >= 1).all():
        raise SampleError(f"the sensor's size must be a width and a height in pixels, not {size.tolist()}")
    return int(size[0]), int(size[1])


def _infer_frame_time_unit(frame_times: np.ndarray, source: _EventSource, event_unit: str) -> str:
    """Return the unit that puts the last frame nearest to the last event. `event_unit` wins a tie."""
    chunk_maxima = np.array([times.max() for times in source.read_times()])
    if not len(chunk_maxima):
        return infer_unit([frame_times])
    last_event_time = float(convert_to_microseconds(chunk_maxima, event_unit).max())

    def compute_log_ratio(unit: str) -> float:
        last_frame_time = float(convert_to_microseconds(frame_times, unit).max())
        return abs(np.log((abs(last_frame_time) + 1) / (abs(last_event_time) + 1)))

    # Times are compared by ratio, since the units differ by factors of 1000.
    return min(dict.fromkeys([event_unit, *UNITS_BY_SPELLING.values()]), key=compute_log_ratio)


def _is_event_table(array: np.ndarray | LazyArray) -> bool:
    return bool(array.dtype.names or (array.shape[1:] == (4,) and array.shape[0]))


def _create_column_source(arrays: Mapping[str, LazyArray]) -> _EventSource:
    names = require_columns(list(arrays))
    columns = [arrays[name] for name in names]
    _require_numeric_vectors([column.shape for column in columns], [column.dtype for column in columns])

    def read_events() -> Iterator[Events]:
        chunk_iterators = [column.iterate_chunks(CHUNK_SIZE) for column in columns]
        return map(Events._make, zip(*chunk_iterators, strict=True))

    return _EventSource(read_events, partial(columns[0].iterate_chunks, CHUNK_SIZE), parse_column_unit(names[0]))


def _create_table_source(table: LazyArray) -> _EventSource:
    # The keys that select t, x, y and p from a chunk of the table.
    keys: list[str] | list[tuple[slice, int]]
    if table.dtype.names or not _is_event_table(table):
        names = require_columns(table.dtype.names or ["one array"])
        _require_numeric_vectors([table.shape], [table.dtype[name] for name in names])
        keys = names
        column_unit = parse_column_unit(names[0])
    else:
        _require_numeric_vectors([table.shape[:1]], [table.dtype])
        order = infer_column_order(next(table.iterate_chunks(CHUNK_SIZE)))
        keys = [(slice(None), order.index(field)) for field in Events._fields]
        column_unit = None

    def read_events() -> Iterator[Events]:
        for chunk in table.iterate_chunks(CHUNK_SIZE):
            yield Events._make(chunk[key] for key in keys)

    return _EventSource(read_events, lambda: (events.t for events in read_events()), column_unit)


def _require_numeric_vectors(shapes: list[tuple[int, ...]], dtypes: list[np.dtype]) -> None:
    if len(set(shapes)) > 1 or len(shapes[0]) != 1 or any(dtype.kind not in "buif" for dtype in dtypes):
        raise SampleError(
            "t, x, y and p must be one-dimensional numeric arrays of the same length, "
            f"but have shapes {shapes} and types {[dtype.name for dtype in dtypes]}"
        )


def _reject_event_counts(stack: np.ndarray) -> None:
    """Raise `SampleError` if `stack` holds event counts, which record neither order nor duration.

    An event frame is mostly mid-grey, whereas counts are mostly near 0.
    """
    sampled_frames = stack[:: max(1, len(stack) // 16)]
    if sampled_frames.any() and np.median(sampled_frames) < infer_white_level(sampled_frames) * NONE / 255 / 4:
        raise SampleError(
            "holds counts of events, as tonic's ToFrame gives, and not event frames (255 on, 0 off, 127 none); "
            "give the events themselves"
        )


def _iterate_images(stack: np.ndarray | LazyArray) -> Iterator[np.ndarray]:
    """Yield each image of `stack` as greyscale uint8. They share one white level."""
    iterate_chunks = partial(LazyArray.from_array(stack).iterate_chunks, _FRAMES_PER_CHUNK)
    if stack.dtype == np.uint8:
        white_level = 255
    else:
        white_level = infer_white_level(np.array([chunk.max() for chunk in iterate_chunks()]))
    for image in chain.from_iterable(iterate_chunks()):
        if image.dtype == np.uint8 and image.ndim == 2:
            check_image_size(*image.shape)
            yield image
        else:
            yield to_uint8(convert_image_array(image, white_level))
