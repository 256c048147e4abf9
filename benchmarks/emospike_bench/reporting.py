"""A benchmark's results as a table, JSON, CSV and a plot."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emospike.errors import EmospikeError
from emospike.report.tables import Table
from emospike.utils.atomic import write_file
from emospike_bench import curves

OUTPUT_FILES = ("bench.json", "bench.csv", "bench.png", "curves.png")
# The header and result key of each column that appears only if a row has it.
OPTIONAL_COLUMNS = {
    "Samples/s": "samples_per_second",
    "× emospike": "times_emospike",
    "CPU : GPU": "cpu_over_gpu",
    "Firing Hz": "firing_hz",
    "Frames/s": "frames_per_second",
    "× real time": "times_real_time",
    "Longest wait ms": "longest_wait_ms",
}
EMOSPIKE_COLOR = "#1f6fb2"
PEER_COLOR = "#a9b2bd"
Row = dict[str, Any]


def create_tables(report: Row) -> Iterator[Table]:
    """Yield the table of timings, if there are any, and that of versions. `report` is the result of `run_suite`."""
    results, machine = report["results"], report["machine"]
    columns = {title: key for title, key in OPTIONAL_COLUMNS.items() if any(key in row for row in results)}
    header = ["Workload", "Size", "Engine", "Device", "ms/sample", "Range", *columns, "Set-up s", "Peak MB"]
    if results:
        yield Table(_describe_hardware(machine), header, [_format_row(row, columns.values()) for row in results])
    yield Table("Versions", list(machine["versions"]), [list(machine["versions"].values())])


def require_unused_directory(directory: Path) -> None:
    """Raise an `EmospikeError` if `directory` holds any of `OUTPUT_FILES`."""
    if any((directory / name).exists() for name in OUTPUT_FILES):
        raise EmospikeError(f"{directory}: already holds a benchmark; choose another --out")


def save_results(report: Row, directory: Path) -> None:
    """Write those of `OUTPUT_FILES` for which `report` has results into `directory`."""
    write_file(directory / "bench.json", json.dumps(report, indent=1))
    if not report["results"]:
        return
    write_file(directory / "bench.csv", pd.DataFrame(report["results"]).to_csv(index=False))
    write_file(directory / "bench.png", _plot_times(report))
    if curve_rows := curves.group_curve_rows(report["results"]):
        write_file(directory / "curves.png", curves.plot_curves(curve_rows, _describe_hardware(report["machine"])))


def _plot_times(report: Row) -> bytes:
    import matplotlib

    from emospike.report.drawing import STYLE, create_figure, render_figure

    rows = report["results"]
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = create_figure(8, 1.2 + 0.2 * len(rows))
        axes = figure.subplots()
        names = [_describe_case(row) for row in rows]
        times = [row["ms_per_sample"] for row in rows]
        colors = [EMOSPIKE_COLOR if row["engine"] == "emospike" else PEER_COLOR for row in rows]
        bars = axes.barh(names, times, color=colors, log=True)
        axes.bar_label(bars, list(map(_format_number, times)), padding=3)
        axes.set(xlabel="ms per sample", title=_describe_hardware(report["machine"]), ylim=(len(rows) - 0.4, -0.6))
        axes.margins(x=0.12)
        axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        return render_figure(figure, "png")


def _describe_case(row: Row) -> str:
    parts = [row["workload"], row["size"], row["engine"], row["device"]]
    return " · ".join(filter(None, parts))


def _describe_hardware(machine: Row) -> str:
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    return f"{machine['cpu']}, {threads}; {machine['gpu'] or 'no GPU'}"


def _format_row(row: Row, optional_keys: Iterable[str]) -> list[str]:
    variant = f"({row['variant']})" if row["variant"] else ""
    return [
        row["workload"],
        row["size"],
        f"{row['engine']} {variant}",
        row["device"],
        _format_number(row["ms_per_sample"]),
        _format_range(row["ms_range"]),
        *(_format_optional_cell(row, key) for key in optional_keys),
        f"{row['setup_seconds']:.1f}",
        f"{row['peak_mb']:.0f}",
    ]


def _format_optional_cell(row: Row, key: str) -> str:
    if key not in row:
        return ""
    if key == "times_emospike" and row["engine"] != "emospike":
        return f"{_format_number(row[key])} ({_format_range(row['times_range'])})"
    return _format_number(row[key])


def _format_range(bounds: Iterable[float]) -> str:
    return "–".join(map(_format_number, bounds))


def _format_number(value: float) -> str:
    """Return `value` with three significant digits, or as a whole number from 100 on."""
    if value >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(value, 3, fractional=False, trim="-")
