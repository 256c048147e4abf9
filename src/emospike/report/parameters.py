"""Figures of a sweep's inner validation scores against each setting that it varied."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from emospike.configuration.parameter_grids import format_point, format_value
from emospike.encoders.registry import ENCODER_CLASSES
from emospike.evaluation.results import Study
from emospike.evaluation.results_schema import GridPoint
from emospike.models import MODELS, get_model_class
from emospike.models.presets import to_dotted_key
from emospike.report.display_names import DisplayNames
from emospike.report.drawing import (
    LegendEntry,
    ReportFigure,
    add_legend,
    create_figure,
    create_interval_legend,
    get_scores_and_errors,
    get_series_style,
)

# If the other settings have more combinations than this, only the chosen combination is drawn.
MAX_SERIES_COUNT = 7


def draw_parameter_figures(study: Study, names: DisplayNames) -> Iterator[ReportFigure]:
    """Yield a figure for each setting that has several values in the grid of `study`."""
    if not study.grid:
        return
    varied_keys = [key for key in study.grid[0]["settings"] if len(_list_distinct_values(study.grid, key)) > 1]
    for key in varied_keys:
        other_keys = [other for other in varied_keys if other != key]
        yield _draw_parameter_figure(key, other_keys, study, names)


def get_setting_unit(model_name: str | None, key: str) -> str:
    """Return the unit of the setting `key` of the model `model_name`, or of an encoder if `key` is `ENCODER.NAME`.

    The result is empty if the setting has no unit or is not one of emospike's.
    """
    encoder_name, _, name = to_dotted_key(key).rpartition(".")
    if encoder_name in ENCODER_CLASSES:
        return ENCODER_CLASSES[encoder_name].describe_field(name).unit
    if not encoder_name and model_name is not None and model_name in MODELS:
        return get_model_class(model_name).settings_class.describe_field(name).unit
    return ""


def _draw_parameter_figure(key: str, other_keys: list[str], study: Study, names: DisplayNames) -> ReportFigure:
    """Draw UAR against the setting `key`, with a series for each combination of `other_keys`."""
    result = study.results[0]
    model = names.format_model(result["model"])
    subtitle = names.format_subtitle(result, study.grid[0].get("shares_subjects"))
    figure = create_figure(4.4, 2.9)
    axes = figure.subplots()

    # Ticks are evenly spaced, since grids are as often geometric as linear. Only numbers are joined by lines.
    is_numeric = all(type(point["settings"][key]) in (int, float) for point in study.grid)
    linestyle = "-" if is_numeric else ""
    tick_labels = _list_distinct_values(study.grid, key)
    if is_numeric:
        tick_labels.sort(key=float)

    def get_tick_index(point: GridPoint) -> int:
        return tick_labels.index(format_value(point["settings"][key]))

    series = _group_into_series(study.grid, other_keys)
    legend: list[LegendEntry] = []
    chosen_positions = []
    chosen_uars = []
    for index, (label, points) in enumerate(series.items()):
        points = sorted(points, key=get_tick_index)
        offset = 0.07 * (index - (len(series) - 1) / 2)
        positions = [get_tick_index(point) + offset for point in points]
        bars = axes.errorbar(positions, *get_scores_and_errors(points), linestyle=linestyle, **get_series_style(index))
        legend.append((bars[0], label or model))
        for position, point in zip(positions, points, strict=True):
            if point["chosen"]:
                chosen_positions.append(position)
                chosen_uars.append(100 * point["uar"])
    (chosen_marker,) = axes.plot(chosen_positions, chosen_uars, "o", color="black", fillstyle="none", markersize=12)

    rotation = 0 if sum(map(len, tick_labels)) < 36 else 30
    axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=rotation)
    unit = get_setting_unit(study.models.get(result["model"], {}).get("model"), key)
    axes.set(xlabel=f"{key}, {unit}" if unit else key, ylabel="UAR, %", xlim=(-0.5, len(tick_labels) - 0.5))
    add_legend(figure, [*legend, (chosen_marker, "Chosen"), *create_interval_legend(study.grid)])
    caption = f"UAR of {model} on inner validation folds against {key}, on {subtitle}"
    return ReportFigure(f"sweep {key} {model} {names.format_data(result)}", caption, figure)


def _group_into_series(grid: Sequence[GridPoint], keys: Sequence[str]) -> dict[str, list[GridPoint]]:
    """Group the points of `grid` by their values of the settings `keys`, formatted as a legend label."""
    series = defaultdict(list)
    for point in grid:
        label = format_point({key: point["settings"][key] for key in keys})
        series[label].append(point)
    if len(series) <= MAX_SERIES_COUNT:
        return series
    return {label: points for label, points in series.items() if any(point["chosen"] for point in points)}


def _list_distinct_values(grid: Sequence[GridPoint], key: str) -> list[str]:
    return list(dict.fromkeys(format_value(point["settings"][key]) for point in grid))
