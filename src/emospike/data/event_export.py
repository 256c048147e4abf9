"""Simulate events from a video and write them to a file."""

from pathlib import Path

import numpy as np
import pandas as pd

from emospike.data.samples import decode_sample
from emospike.errors import EmospikeError, SampleError
from emospike.io.events.reading import write_recording
from emospike.io.events.time_units import infer_unit
from emospike.preprocessing.event_simulation import Crop, gather_frames, simulate_events
from emospike.utils.atomic import write_file


def convert_video(
    video_path: str, output_path: Path, crop: Crop, size: int | None, threshold: float, overwrite: bool
) -> dict[str, str | int]:
    """Write the events simulated from `video_path` to `output_path`: an .npz file, a .csv file or a directory.

    `crop` and `size` are passed to `gather_frames`, and `threshold` to `simulate_events`. Return the written `path`,
    the counts of `events` and `frames`, and the frames' `width` and `height` in pixels.
    """
    if output_path.is_dir() or not output_path.suffix:
        output_path = output_path / f"{Path(video_path).stem}.npz"
    suffix = output_path.suffix.lower()
    if suffix not in (".npz", ".csv"):
        raise EmospikeError(f"{output_path}: events are written as .npz or .csv")
    if output_path.exists() and not overwrite:
        raise EmospikeError(f"{output_path}: already exists; replace it with --force")
    try:
        recording = decode_sample(video_path, "eyes")
        if not recording.frames:
            raise SampleError("holds no frames to simulate events from")
        times, frames = gather_frames(recording.frames(), crop, size)
    except SampleError as error:
        raise EmospikeError(f"{video_path}: {error}") from None
    events = simulate_events(times, frames, threshold)
    if suffix == ".csv":
        table = pd.DataFrame(events._asdict()).astype({"p": int})
        table = table.rename(columns={"t": _choose_time_column_name(events.t)})
        write_file(output_path, table.to_csv(index=False))
    else:
        write_recording(output_path, events, frames, times)
    frame_count, height, width = frames.shape
    return {"path": str(output_path), "events": len(events.t), "frames": frame_count, "width": width, "height": height}


def _choose_time_column_name(times: np.ndarray) -> str:
    """Return `t`, or `t_us` if a reader could not infer the unit from `times`."""
    try:
        infer_unit([times])
    except SampleError:
        return "t_us"
    return "t"
