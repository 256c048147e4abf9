"""Figures of a study's scores. As in a paper, they have no titles: a caption names the data and the noise."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from emospike.evaluation.results import Study
from emospike.evaluation.results_schema import Cost, Result
from emospike.report.display_names import DisplayNames, Metric, is_clean, mark_synthetic
from emospike.report.drawing import (
    CHARACTERS_PER_INCH,
    GREY,
    LegendEntry,
    ReportFigure,
    add_legend,
    compute_series_offsets,
    create_figure,
    create_interval_legend,
    get_scores_and_errors,
    get_series_style,
)
from emospike.report.parameters import draw_parameter_figures

_LEVEL_AXIS_LABELS = {
    **dict.fromkeys(("white", "pink", "brown", "babble", "hum"), "Signal-to-noise ratio, dB"),
    **dict.fromkeys(("lowpass", "highpass", "telephone"), "Cut-off, Hz"),
    **dict.fromkeys(("mp3", "opus"), "Bit rate, kbit/s"),
    **dict.fromkeys(("clicks", "beeps", "knocks"), "Peak over the clip's, dB"),
    **dict.fromkeys(("neurons", "synapses"), "Fraction removed"),
    "reverb": "Reverberation time, s",
    "clipping": "Clipping level, fraction of the peak",
    "silence": "Silence on each side, s",
    "rough": "Chance of each kind of damage",
    "salt-pepper": "Fraction of pixels",
    "gaussian": "σ, where white is 1",
    "events": "Background events per pixel and second",
}
# In the comparison figure: each metric's offset from its model's row, and its marker's fill.
_METRIC_MARKERS: tuple[tuple[Metric, float, Any], ...] = (("uar", -0.18, "full"), ("war", 0.18, "none"))
MAX_MODEL_LABEL_LENGTH = 48
MAX_MATRIX_LABEL_LENGTH = 32
# A matrix with more rows than this has no numbers in its cells.
MAX_ANNOTATED_MATRIX_SIZE = 20


def draw_score_figures(study: Study, names: DisplayNames) -> Iterator[ReportFigure]:
    """Yield the sweep, comparison, energy, cross-corpus, robustness and confusion figures that `study` has data for."""
    clean_results = [result for result in study.results if is_clean(result)]
    clean_by_data = defaultdict(list)
    degraded_by_kind_and_data = defaultdict(list)
    for result in study.results:
        data_name = names.format_data(result)
        if is_clean(result):
            clean_by_data[data_name].append(result)
        else:
            degraded_by_kind_and_data[_get_condition_kind(result), data_name].append(result)

    yield from draw_parameter_figures(study, names)
    for results in clean_by_data.values():
        train = results[0]["train"]
        costs = {cost["model"]: cost for cost in study.costs if cost["train"] == train and cost.get("energy_uj")}
        if len(results) > 1:
            yield _draw_comparison(results, names)
        if len(costs) > 1:
            yield _draw_energy(results, costs, names)
    for model in dict.fromkeys(result["model"] for result in clean_results if result["protocol"] == "cross-corpus"):
        yield _draw_cross_corpus([result for result in clean_results if result["model"] == model], names)
    for (kind, data_name), results in degraded_by_kind_and_data.items():
        yield _draw_robustness_curves(kind, results, clean_by_data[data_name], names)
    for result in clean_results:
        yield _draw_confusion(result, names)


def _get_condition_kind(result: Result) -> str:
    condition = result["noise"] or result["lesion"] or ""
    return condition.partition(":")[0].lower()


def _get_condition_level(result: Result) -> float:
    condition = result["noise"] or result["lesion"] or ""
    return float(condition.partition(":")[2])


def _draw_chance_line(draw_line: Callable[..., Line2D], result: Result) -> LegendEntry:
    """Draw the UAR of guessing among the classes of `result`, with `axhline` or `axvline`."""
    return draw_line(100 / len(result["recall"]), color=GREY, linestyle="--", linewidth=0.8), "Chance UAR"


def _draw_comparison(results: Sequence[Result], names: DisplayNames) -> ReportFigure:
    first = results[0]
    labels = [_truncate_middle(names.format_model(result["model"]), MAX_MODEL_LABEL_LENGTH) for result in results]
    subtitle = names.format_subtitle(first, first["shares_subjects"])
    width = 3.4 + max(map(len, labels)) / CHARACTERS_PER_INCH
    figure = create_figure(max(width, 4.4), 0.8 + 0.26 * len(results))
    axes = figure.subplots()
    legend: list[LegendEntry] = []
    for metric, offset, fillstyle in _METRIC_MARKERS:
        for row, result in enumerate(results):
            scores, errors = get_scores_and_errors([result], metric)
            style = get_series_style(names.get_model_index(result["model"]))
            axes.errorbar(scores, [row + offset], xerr=errors, linestyle="", fillstyle=fillstyle, **style)
        legend.append((Line2D([], [], color=GREY, marker="o", fillstyle=fillstyle, linestyle=""), metric.upper()))
    chance_line = _draw_chance_line(axes.axvline, first)
    axes.set_yticks(range(len(results)), labels)
    axes.set(xlabel="Score, %", xlim=(0, 102), ylim=(len(results) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.25)
    add_legend(figure, [*legend, *create_interval_legend(results, "_"), chance_line])
    return ReportFigure(f"comparison {names.format_data(first)}", f"Each model's scores on {subtitle}", figure)


def _draw_energy(results: Sequence[Result], costs: Mapping[str, Cost], names: DisplayNames) -> ReportFigure:
    first = results[0]
    subtitle = names.format_subtitle(first, first["shares_subjects"])
    figure = create_figure(4.4, 2.9)
    axes = figure.subplots()
    legend: list[LegendEntry] = []
    network_energies = []
    total_energies = []
    for result in results:
        cost = costs.get(result["model"])
        if cost is None:
            continue
        style = get_series_style(names.get_model_index(result["model"]))
        network_energy = cost["energy_uj"]
        network_energies.append(network_energy)
        bars = axes.errorbar([network_energy], *get_scores_and_errors([result]), linestyle="", **style)
        legend.append((bars[0], names.format_model(result["model"])))
        if "front_end_uj" in cost:
            total_energy = network_energy + cost["front_end_uj"] + cost.get("readout_uj", 0)
            total_energies.append(total_energy)
            uar = 100 * result["uar"]
            axes.plot([network_energy, total_energy], [uar, uar], ":", markevery=[1], fillstyle="none", **style)
    if total_energies:
        network_handle = Line2D([], [], color=GREY, marker="o", linestyle="")
        total_handle = Line2D([], [], color=GREY, marker="o", fillstyle="none", linestyle=":")
        legend += [(network_handle, "Network alone"), (total_handle, "With front end and readout")]

    min_energy = min(network_energies + total_energies)
    max_energy = max(network_energies + total_energies)
    axes.set(xscale="log", xlabel="Energy per sample, µJ (log scale)", ylabel="UAR, %", ylim=(0, 102))
    axes.set_xlim(min_energy / 2, max_energy * 2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max_energy < 100 * min_energy else (1,)))
    axes.xaxis.set(major_formatter="{x:,g}", minor_formatter="")
    add_legend(figure, [*legend, *create_interval_legend(results)])
    caption = f"UAR against energy on {subtitle}. Energy is estimated from counts of operations, not measured"
    return ReportFigure(f"energy {names.format_data(first)}", caption, figure)


def _draw_robustness_curves(
    kind: str, results: Sequence[Result], clean_results: Sequence[Result], names: DisplayNames
) -> ReportFigure:
    """Draw each model's UAR against the level of one `kind` of noise or lesion."""
    first = results[0]
    data_description = names.format_subtitle(first, first["shares_subjects"], condition="")
    if first["noise"]:
        name = f"noise {kind}"
        title = f"UAR with {kind} noise"
        baseline_label = "Without noise"
    else:
        name = f"lesion {kind}"
        title = f"UAR with {kind} removed"
        data_description = names.format_subtitle(first, first["shares_subjects"])
        baseline_label = "Intact"
    figure = create_figure(4.4, 2.9)
    axes = figure.subplots()
    legend: list[LegendEntry] = []
    levels = sorted({_get_condition_level(result) for result in results})
    for baseline, offset in zip(clean_results, compute_series_offsets(levels, len(clean_results)), strict=True):
        curve = sorted((result for result in results if result["model"] == baseline["model"]), key=_get_condition_level)
        if not curve:
            continue
        style = get_series_style(names.get_model_index(baseline["model"]))
        positions = [_get_condition_level(result) + offset for result in curve]
        bars = axes.errorbar(positions, *get_scores_and_errors(curve), **style)
        axes.axhline(100 * baseline["uar"], color=style["color"], linestyle=":")
        legend.append((bars[0], names.format_model(baseline["model"])))
    axes.set(xlabel=_LEVEL_AXIS_LABELS.get(kind, "Level"), ylabel="UAR, %", ylim=(0, 102))
    chance_line = _draw_chance_line(axes.axhline, first)
    if len(levels) <= 3:
        axes.set_xticks(levels)
    legend.append((Line2D([], [], color=GREY, linestyle=":"), baseline_label))
    add_legend(figure, [*legend, *create_interval_legend(results), chance_line])
    return ReportFigure(f"{name} {names.format_data(first)}", f"{title} on {data_description}", figure)


def _draw_confusion(result: Result, names: DisplayNames) -> ReportFigure:
    counts = np.array(result["confusion"], float)
    # Refused samples are in no column, so a class's size is derived from its recall.
    recalls = np.array([result["recall"].get(label, 0) for label in result["classes"]])
    class_sizes = np.divide(counts.diagonal(), recalls, out=counts.sum(axis=1), where=recalls > 0)
    fractions = counts / np.where(class_sizes, class_sizes, np.nan)[:, None]

    model = names.format_model(result["model"])
    title = f"Confusion of {model}"
    subtitle = names.format_subtitle(result, result["shares_subjects"])
    if result.get("refused"):
        subtitle += f"; {result['refused']} refused"
    figure = _draw_matrix(
        fractions,
        result["classes"],
        row_label="True class",
        column_label="Predicted class",
        value_label="% of the true class",
    )
    return ReportFigure(f"confusion {model} {names.format_data(result)}", f"{title} on {subtitle}", figure)


def _draw_cross_corpus(results: Sequence[Result], names: DisplayNames) -> ReportFigure:
    corpora = list(dict.fromkeys(result["train"] for result in results))
    uars = np.full((len(corpora), len(corpora)), np.nan)
    for result in results:
        uars[corpora.index(result["train"]), corpora.index(result["test"])] = result["uar"]
    model = names.format_model(results[0]["model"])
    title = mark_synthetic(f"{model} across corpora", names.is_synthetic) + ", no noise"
    labels = [names.corpora[corpus] for corpus in corpora]
    figure = _draw_matrix(uars, labels, row_label="Trained on", column_label="Tested on", value_label="UAR, %")
    return ReportFigure(f"cross-corpus {model}", f"UAR of {title}", figure)


def _draw_matrix(
    fractions: np.ndarray,
    labels: Sequence[str],
    *,
    row_label: str,
    column_label: str,
    value_label: str,
) -> Figure:
    """Draw the square matrix `fractions` as a heat map in percent. `labels` names both its rows and its columns."""
    size = len(labels)
    tick_labels = [_truncate_middle(label, MAX_MATRIX_LABEL_LENGTH) for label in labels]
    matrix_inches = min(1.6 + 0.2 * size, 12)
    label_inches = max(map(len, tick_labels)) / CHARACTERS_PER_INCH
    figure = create_figure(matrix_inches + label_inches + 0.9, matrix_inches + 0.65 * label_inches + 0.2)
    figure.set_layout_engine("compressed")
    axes = figure.subplots()
    mesh = axes.pcolormesh(np.arange(size), np.arange(size), 100 * fractions, cmap="Blues", vmin=0, vmax=100)
    rotation: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if label_inches > 0.25 else {}
    axes.set_xticks(range(size), tick_labels, **rotation)
    axes.set_yticks(range(size), tick_labels)
    axes.set(ylabel=row_label, xlabel=column_label, aspect=1, ylim=(size - 0.5, -0.5))
    figure.colorbar(mesh, label=value_label)
    if size <= MAX_ANNOTATED_MATRIX_SIZE:
        for (row, column), fraction in np.ndenumerate(fractions):
            if not np.isnan(fraction):
                colour = "white" if fraction > 0.55 else "black"
                axes.text(column, row, f"{100 * fraction:.0f}", ha="center", va="center", color=colour, fontsize=8)
    return figure


def _truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` in the middle, since names often differ only at one end."""
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[:half_length]}…{text[1 - half_length :]}"
