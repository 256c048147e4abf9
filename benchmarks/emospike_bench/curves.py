"""Time against neurons or batch size, as a curve for each engine and device, with the point where the GPU overtakes."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib

from emospike.report.drawing import GREY, STYLE, create_figure, get_series_style, render_figure

Row = dict[str, Any]
AXIS_LABELS = {"neurons": "Neurons", "batch": "Batch size"}


def group_curve_rows(results: Sequence[Row]) -> dict[str, list[Row]]:
    """Return the rows of each workload that has an axis, in ascending order along it."""
    rows_by_workload = defaultdict(list)
    for row in results:
        if "axis" in row:
            rows_by_workload[row["workload"]].append(row)
    return {name: sorted(rows, key=lambda row: row["axis_value"]) for name, rows in rows_by_workload.items()}


def find_crossover(rows: Sequence[Row]) -> float | None:
    """Return the axis value from which emospike stays faster on the GPU, interpolated on logarithmic axes.

    It is the first value if the GPU is faster at all of them, and None if it is not faster at the last.
    """
    ratios = [(row["axis_value"], row["cpu_over_gpu"]) for row in rows if _compares_devices(row)]
    if not ratios or ratios[-1][1] <= 1:
        return None
    slower_indices = [index for index, (_, ratio) in enumerate(ratios) if ratio <= 1]
    if not slower_indices:
        return float(ratios[0][0])
    low_value, low_ratio = ratios[slower_indices[-1]]
    high_value, high_ratio = ratios[slower_indices[-1] + 1]
    fraction = math.log(low_ratio) / math.log(low_ratio / high_ratio)
    return float(low_value * (high_value / low_value) ** fraction)


def plot_curves(rows_by_workload: dict[str, list[Row]], title: str) -> bytes:
    """Return a PNG with a panel for each workload."""
    column_count = min(2, len(rows_by_workload))
    row_count = math.ceil(len(rows_by_workload) / column_count)
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = create_figure(4.4 * column_count, 3.1 * row_count, title)
        for index, (name, rows) in enumerate(rows_by_workload.items(), 1):
            _draw_panel(figure.add_subplot(row_count, column_count, index), name, rows)
        return render_figure(figure, "png")


def _compares_devices(row: Row) -> bool:
    return row["engine"] == "emospike" and "cpu_over_gpu" in row


def _draw_panel(axes: Any, name: str, rows: list[Row]) -> None:
    curves = defaultdict(list)
    for row in rows:
        is_peer = row["engine"] != "emospike"
        is_gpu = row["device"] != "cpu"
        curves[is_peer, row["engine"], is_gpu].append(row)
    for (is_peer, engine, is_gpu), points in sorted(curves.items()):
        axes.plot(
            [row["axis_value"] for row in points],
            [row["ms_per_sample"] for row in points],
            label=f"{engine}, {'GPU' if is_gpu else 'CPU'}",
            linestyle=":" if is_peer else "-",
            **get_series_style(2 * is_peer + is_gpu),
        )
    _mark_crossover(axes, rows)
    axes.set(title=name, xlabel=AXIS_LABELS[rows[0]["axis"]], ylabel="ms per sample", xscale="log", yscale="log")
    values = sorted({row["axis_value"] for row in rows})
    axes.set_xticks(values, [f"{value:,}" for value in values])
    axes.set_xticks([], minor=True)
    low, high = axes.get_ylim()
    axes.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter="")
    axes.legend(frameon=True, framealpha=0.9)


def _mark_crossover(axes: Any, rows: list[Row]) -> None:
    values = [row["axis_value"] for row in rows if _compares_devices(row)]
    if not values:
        return
    crossover = find_crossover(rows)
    if crossover is None:
        axes.plot([], [], linestyle="", label=f"CPU faster at {values[-1]:,}")
    elif crossover == values[0]:
        axes.plot([], [], linestyle="", label="GPU faster at every size")
    else:
        axes.axvline(crossover, color=GREY, linestyle="--", label=f"GPU faster from about {crossover:,.0f}")
