"""Write copies of images and videos with each face's box and label, and plots of timelines."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import count, cycle
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from PIL import Image

from emospike.inference.overlays import ClassColours, draw_predictions
from emospike.inference.predictions import Label, Prediction
from emospike.inference.rows import flatten_entry
from emospike.inference.timeline_plots import plot_timeline
from emospike.io.containers import get_stream, open_container
from emospike.io.files import get_file_kind
from emospike.io.images import read_rgb_image
from emospike.io.video import FrameClock
from emospike.utils.progress import track_progress

if TYPE_CHECKING:
    import av

# Matplotlib's default colour cycle. A class has the same colour in an image and in a plot.
COLOURS = ("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf")
# A small image is enlarged by an integer factor, to at most this many pixels on its longer side, so that the text fits.
MAX_ENLARGED_SIZE = 256
# An image of several faces is enlarged until its median face has this width, but to at most this size. In pixels.
MIN_CROWD_FACE_WIDTH = 80
MAX_CROWD_SIZE = 4096
VIDEO_TIME_BASE = Fraction(1, 90_000)


def annotate_entries(
    entries: Sequence[Prediction], output_directory: Path, classes: Sequence[Label]
) -> list[Prediction]:
    """Write the annotated files of `entries` to `output_directory`, with a colour for each of `classes`.

    Return the entries, each with the paths of its files as `annotated`. No existing file is replaced.
    """
    colours = dict(zip(classes, cycle(COLOURS), strict=False))
    annotated_entries = []
    for entry in track_progress(entries, "Annotating", len(entries)):
        paths = [str(path) for path in _write_annotations(entry, output_directory, colours)]
        annotated_entries.append(entry | {"annotated": paths})
    return annotated_entries


def _write_annotations(entry: Prediction, output_directory: Path, colours: ClassColours) -> Iterator[Path]:
    stem = Path(entry["path"]).absolute().stem
    if "faces" in entry:
        image = _annotate_image(entry, colours)
        with _create_unique_file(output_directory, f"{stem}-labelled", ".png") as (path, file):
            image.save(file, "PNG")
        yield path
    if "timeline" not in entry:
        return
    with _create_unique_file(output_directory, f"{stem}-timeline", ".png") as (path, file):
        plot_timeline(entry, colours, file)
    yield path
    has_overlays = any("box" in row or "parts" in row for row in entry["timeline"])
    if has_overlays and get_file_kind(entry["path"]) == "video":
        with _create_unique_file(output_directory, f"{stem}-labelled", ".mp4") as (path, file):
            _write_video(entry["path"], entry["timeline"], colours, file)
        yield path


@contextmanager
def _create_unique_file(directory: Path, stem: str, suffix: str) -> Iterator[tuple[Path, BinaryIO]]:
    """Open a new file, with `-2`, `-3` and so on after `stem` if the name is in use. Delete it if writing fails."""
    directory.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        path = directory / (f"{stem}{suffix}" if attempt == 1 else f"{stem}-{attempt}{suffix}")
        try:
            file = path.open("x+b")
        except FileExistsError:
            continue
        try:
            with file:
                yield path, file
        except BaseException:
            path.unlink()
            raise
        return


def _annotate_image(entry: Prediction, colours: ClassColours) -> Image.Image:
    """Return the image of `entry` with its faces drawn. Several faces are numbered as in the table."""
    image = read_rgb_image(entry["path"])
    faces = entry["faces"]
    scale = _compute_min_scale(image)
    if len(faces) > 1:
        faces = list(flatten_entry(entry))
        median_width = float(np.median([face["box"][2] for face in faces]))
        scale = max(scale, min(math.ceil(MIN_CROWD_FACE_WIDTH / median_width), MAX_CROWD_SIZE // max(image.size)))
    return draw_predictions(image, faces, colours, scale, entry.get("reason", "").partition(";")[0])


def _compute_min_scale(image: Image.Image) -> int:
    return max(1, MAX_ENLARGED_SIZE // max(image.size))


def _write_video(source_path: str, timeline: list[Prediction], colours: ClassColours, file: BinaryIO) -> None:
    """Write an MP4 copy of the video at `source_path` to `file`, with `timeline` drawn on its frames."""
    import av

    with open_container(source_path) as source, av.open(file, "w", "mp4") as output:
        source_video = get_stream(source, "video")
        source_video.codec_context.thread_type = "AUTO"
        start_time = float((source_video.start_time or 0) * source_video.time_base)
        clock = FrameClock(source_video)
        cursor = _TimelineCursor(timeline)
        video = output.add_stream("libx264", round(1 / clock.step) or 1, {"preset": "veryfast", "crf": "20"})
        video.codec_context.time_base = VIDEO_TIME_BASE
        audio = output.add_stream("aac", 48_000, layout="stereo") if source.streams.audio else None
        pending_audio = []
        for frame in source.decode(source_video, *source.streams.audio[:1]):
            if isinstance(frame, av.VideoFrame):
                time = clock.add_timestamps(frame).start
                image = Image.fromarray(clock.render(frame, "rgb24"))
                image = draw_predictions(image, cursor.advance_to(time), colours, _compute_min_scale(image))
                output.mux(_encode_image(video, image, time))
            elif isinstance(frame, av.AudioFrame):
                if frame.pts is not None:
                    frame.pts -= round(start_time / frame.time_base)
                pending_audio.append(frame)
            # The container's header needs the frame size, so audio is buffered until the first video frame.
            while audio and pending_audio and video.codec_context.is_open:
                output.mux(audio.encode(pending_audio.pop(0)))
        video_packets = video.encode()
        audio_packets = audio.encode() if audio else []
        output.mux([*video_packets, *audio_packets])


def _encode_image(stream: "av.VideoStream", image: Image.Image, time: float) -> list["av.Packet"]:
    """Encode `image` as the frame at `time` seconds. The first image sets the frame size of `stream`."""
    import av

    if not stream.codec_context.is_open:
        # H.264's chroma subsampling needs an even width and height.
        stream.codec_context.width = image.width + image.width % 2
        stream.codec_context.height = image.height + image.height % 2
    frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
    frame.pts = round(time / VIDEO_TIME_BASE)
    frame.time_base = VIDEO_TIME_BASE
    return stream.encode(frame)


class _TimelineCursor:
    """Finds the rows that are active at increasing times, and interpolates each box between adjacent windows."""

    def __init__(self, timeline: list[Prediction]) -> None:
        self._future_rows = timeline[::-1]
        self._active_rows: list[Prediction] = []
        # By the `id` of a row with a box: that row and the adjacent rows of the same face, in order of time.
        self._keyframes: dict[int, list[Prediction]] = {}
        rows_by_face = defaultdict(list)
        for row in timeline:
            if "box" in row:
                rows_by_face[row["face"]].append(row)
        for rows in rows_by_face.values():
            for index, row in enumerate(rows):
                keyframes = [row]
                if index > 0 and rows[index - 1]["end"] == row["start"]:
                    keyframes.insert(0, rows[index - 1])
                if index + 1 < len(rows) and rows[index + 1]["start"] == row["end"]:
                    keyframes.append(rows[index + 1])
                self._keyframes[id(row)] = keyframes

    def advance_to(self, time: float) -> list[Prediction]:
        """Return the rows that are active at `time` seconds, which must not decrease between calls."""
        time += 0.001  # The times of rows are rounded to milliseconds.
        while self._future_rows and self._future_rows[-1]["start"] <= time:
            self._active_rows.append(self._future_rows.pop())
        self._active_rows = [row for row in self._active_rows if row["end"] > time]
        return [row | {"box": self._interpolate_box(row, time)} if "box" in row else row for row in self._active_rows]

    def _interpolate_box(self, row: Prediction, time: float) -> list[float]:
        keyframes = self._keyframes[id(row)]
        midpoints = [(keyframe["start"] + keyframe["end"]) / 2 for keyframe in keyframes]
        boxes = [keyframe["box"] for keyframe in keyframes]
        return [float(np.interp(time, midpoints, coordinates)) for coordinates in zip(*boxes, strict=True)]
