"""Plot a file's timeline: the probability of every class over time."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from emospike.inference.predictions import Label, Prediction

MAX_PANELS = 12


def plot_timeline(entry: Prediction, colours: Mapping[Label, str], file: BinaryIO) -> None:
    """Write a PNG to `file` with a stacked plot for each face or channel of `entry`, and each class in its colour."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    tracks = _group_rows_by_track(entry["timeline"])
    track_count = len(tracks)
    longest_tracks = sorted(tracks, key=lambda track_id: -len(tracks[track_id]))[:MAX_PANELS]
    track_ids = sorted(longest_tracks, key=abs) or [0]
    title = f"{Path(entry['path']).name}: {entry.get('reason') or entry['label']}"
    if track_count > len(track_ids):
        title += f" (the {len(track_ids)} faces seen longest, of {track_count})"
    duration = max((row["end"] for row in entry["timeline"]), default=1)

    with rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(10, 1.2 + 1.4 * len(track_ids)), dpi=130, layout="constrained")
        panels = figure.subplots(len(track_ids), sharex=True, squeeze=False)[:, 0]
        for panel, track_id in zip(panels, track_ids, strict=True):
            times, probabilities = _compute_step_vertices(tracks.get(track_id, []), list(colours))
            panel.stackplot(times, probabilities.T, colors=list(colours.values()), linewidth=0)
            panel.set(ylim=(0, 1), ylabel=_get_axis_label(track_id, track_count))
        panels[-1].set(xlim=(0, duration), xlabel="Seconds")
        panels[0].set_title(title, loc="left")
        patches = [Patch(color=colour) for colour in colours.values()]
        class_names = [str(label) for label in colours]
        figure.legend(patches[::-1], class_names[::-1], loc="outside right upper", frameon=False)
        figure.savefig(file, format="png")


def _group_rows_by_track(timeline: list[Prediction]) -> dict[int, list[Prediction]]:
    """Return the rows that have a label by track ID: a face's ID, a channel's number negated, or 0 for neither."""
    tracks = defaultdict(list)
    for row in timeline:
        if row["label"] is not None:
            tracks[row.get("face", -row.get("channel", 0))].append(row)
    return tracks


def _get_axis_label(track_id: int, track_count: int) -> str:
    if track_id > 0:
        return f"Face {track_id}"
    if track_id < 0:
        return f"Channel {-track_id}"
    return "Speech" if track_count > 1 else "Probability"


def _compute_step_vertices(rows: list[Prediction], classes: list[Label]) -> tuple[list[float], np.ndarray]:
    """Return the times and the (vertices, classes) heights of a rectangle for each row, with four vertices each.

    A row that overlaps the next one is cut off where the next one starts.
    """
    times = []
    heights = np.zeros((len(rows), 4, len(classes)))
    for index, row in enumerate(rows):
        next_start = rows[index + 1]["start"] if index + 1 < len(rows) else np.inf
        end = min(row["end"], next_start)
        times += [row["start"], row["start"], end, end]
        heights[index, 1:3] = [row["scores"].get(label, 0) for label in classes]
    return times, heights.reshape(-1, len(classes))
