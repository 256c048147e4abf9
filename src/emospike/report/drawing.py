"""The parts that all figures share: a style for print, the legend, and rendering to files."""

import io
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from emospike.report.display_names import Metric, get_interval

if TYPE_CHECKING:
    from emospike.evaluation.results_schema import IntervalScores

STYLE = {
    # Users' labels are text, even with dollar signs in them.
    "text.parse_math": False,
    "text.usetex": False,
    # TrueType, since publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "savefig.dpi": 300,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.markersize": 5,
    "lines.linewidth": 1.2,
    "errorbar.capsize": 2.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Okabe and Ito's colours, which are distinguishable with colour blindness. The markers distinguish series in greyscale.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX<>"
GREY = "#555555"
CHARACTERS_PER_INCH = 13

# A legend's handle and its label.
LegendEntry = tuple[Artist, str]


class ReportFigure(NamedTuple):
    """A figure with its caption, and the `name` from which its file names are made."""

    name: str
    caption: str
    figure: Figure


def create_figure(width: float, height: float, *title_lines: str) -> Figure:
    """Create a figure of `width` by `height` inches, plus the height of `title_lines`, which are wrapped to fit."""
    line_length = round(width * CHARACTERS_PER_INCH)
    wrapped_lines = [wrapped for line in title_lines for wrapped in textwrap.wrap(line, line_length)]
    figure = Figure((width, height + 0.16 * len(wrapped_lines)), layout="constrained")
    if wrapped_lines:
        figure.suptitle("\n".join(wrapped_lines), fontsize=9)
    return figure


def get_series_style(index: int) -> dict[str, Any]:
    """Return the `color` and `marker` keywords for the series at `index`."""
    return {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def compute_series_offsets(x_values: Sequence[float], series_count: int) -> np.ndarray:
    """Return a small shift along the x-axis for each series, so that their error bars don't hide each other."""
    distinct_values = np.unique(x_values)
    if len(distinct_values) == 1:
        step = 0.02 * (abs(distinct_values[0]) or 1)
    else:
        step = min(0.02 * np.ptp(distinct_values), 0.5 * np.diff(distinct_values).min() / series_count)
    return step * (np.arange(series_count) - (series_count - 1) / 2)


def get_scores_and_errors(rows: Sequence["IntervalScores"], metric: Metric = "uar") -> tuple[np.ndarray, np.ndarray]:
    """Return the `metric` of `rows` and its (2, rows) errors for `errorbar`, in percent. A missing interval is NaN."""
    scores = 100 * np.array([row[metric] for row in rows])
    low, high = 100 * np.array([get_interval(row, metric) or [np.nan, np.nan] for row in rows]).T
    return scores, np.abs([scores - low, high - scores])


def create_interval_legend(rows: Sequence["IntervalScores"], marker: str = "|") -> list[LegendEntry]:
    """Return the legend entry for error bars, or no entry if none of `rows` has an interval."""
    if not any(row["uar_interval"] for row in rows):
        return []
    return [(Line2D([], [], color=GREY, marker=marker, markersize=10, linestyle=""), "95% interval")]


def add_legend(figure: Figure, entries: Sequence[LegendEntry]) -> None:
    """Add a legend of `entries` below the axes, where it hides no data, and make `figure` taller to fit it."""
    width, height = figure.get_size_inches()
    handles = [handle for handle, _ in entries]
    labels = [textwrap.fill(label, round((width - 0.6) * CHARACTERS_PER_INCH)) for _, label in entries]
    column_width = 0.55 + max(map(len, labels)) / CHARACTERS_PER_INCH
    column_count = max(1, min(len(entries), int(width / column_width)))
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(height + 0.18 * line_count / column_count + 0.1)


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as the contents of a file in `file_format`, such as `png` or `pdf`."""
    buffer = io.BytesIO()
    # Without a creation date, equal figures give equal PDF files.
    metadata = {"CreationDate": None} if file_format == "pdf" else None
    figure.savefig(buffer, format=file_format, metadata=metadata)
    return buffer.getvalue()
