"""Results as tables of text, for the terminal, the HTML page and LaTeX."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from emospike.report.display_names import METRICS, DisplayNames, get_interval, is_clean, mark_synthetic, split_label
from emospike.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from emospike.evaluation.results import Study
    from emospike.evaluation.results_schema import Comparison, IntervalScores, Result, Setup

# With more models than this, each is compared only with the first.
MAX_PAIRWISE_MODELS = 6
_SCORE_HEADER = ["UAR", "95% interval", "WAR", "95% interval"]
_NUMERIC_CELL = re.compile(r"[-+\d.,–×± ]*(e-\d+)?")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the `\\` that ends a row, LaTeX would parse these as its options.
    "[": "{[}",
    "*": "{*}",
    "µ": r"$\mu$",
    "–": "--",
    "−": "$-$",
    "→": r"$\rightarrow$",
    "×": r"$\times$",
}


class _CostColumn(NamedTuple):
    key: str
    heading: str
    format_spec: str


_NETWORK_COST_COLUMNS = [
    _CostColumn("spikes", "Spikes", ",.0f"),
    _CostColumn("acs", "Synaptic operations (ACs)", ",.0f"),
    _CostColumn("macs", "MACs", ",.0f"),
    _CostColumn("energy_uj", "Energy µJ", ",.2f"),
    _CostColumn("latency_ms", "Latency ms", ".1f"),
]
_OVERHEAD_COST_COLUMNS = [
    _CostColumn("front_end_macs", "Front end MACs", ",.0f"),
    _CostColumn("front_end_uj", "µJ", ",.2f"),
    _CostColumn("readout_macs", "Readout MACs", ",.0f"),
    _CostColumn("readout_uj", "µJ", ",.2f"),
    _CostColumn("footprint_bytes", "Model bytes", ",.0f"),
]


class Table(NamedTuple):
    """A table whose cells are shown with `str`. A report makes its file name from `name`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    name: str = ""

    def find_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether all its cells are numbers, intervals or empty."""
        columns = zip(self.header, *self.rows, strict=True)
        return [all(_NUMERIC_CELL.fullmatch(str(cell)) for cell in cells) for _, *cells in columns]

    def format_latex(self, label: str) -> str:
        """Return the table as LaTeX that needs the booktabs package. With graphicx, a wide table shrinks to fit."""
        alignments = "".join("r" if is_numeric else "l" for is_numeric in self.find_numeric_columns())
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_escape_latex(self.title)}}}",
            rf"\label{{{label}}}",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            _format_latex_row(self.header),
            r"\midrule",
            *map(_format_latex_row, self.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
            "",
        ]
        return "\n".join(lines)


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with one decimal and no percent sign."""
    return f"{100 * fraction:.1f}"


def create_study_tables(study: "Study") -> Iterator[Table]:
    """Yield the tables that `study` has data for: its sweep, scores, recall, groups, paired tests and costs."""
    if not study.results:
        return
    results = study.results
    layout = _TableLayout(study)
    if study.grid:
        yield _create_sweep_table(study, layout.names)
    yield _create_scores_table(results, layout)
    if not layout.setup_header:
        yield from _create_ablation_tables(results, layout)
    if len(results) > 1:
        yield _create_recall_table(results, layout)
    for group_name in results[0]["by"]:
        yield _create_group_table(results, group_name, layout)
    if comparisons := _select_comparisons(study):
        yield _create_comparison_table(comparisons, layout, is_complete=len(comparisons) == len(study.comparisons))
    yield from _create_cost_tables(study.costs, layout)


def create_confusion_table(result: "Result") -> Table:
    """Return the confusion matrix of `result`, with a row and a recall for each class that was tested."""
    rows = [
        [label, *counts, format_percent(result["recall"][label])]
        for label, counts in zip(result["classes"], result["confusion"], strict=True)
        if label in result["recall"]
    ]
    return Table("Confusion (rows are true classes)", ["", *result["classes"], "Recall %"], rows)


def create_dataset_tables(description: Mapping[str, Any]) -> Iterator[Table]:
    """Yield a summary of `description`, which is from `Dataset.describe`, and then each detail table that has rows."""
    title = mark_synthetic(description["name"], description["synthetic"])
    summary = [description[key] for key in ("layout", "modality", "samples", "subjects")]
    yield Table(title, ["Layout", "Modality", "Samples", "Subjects"], [summary])
    duplicates = [[", ".join(group["labels"]), ", ".join(group["paths"])] for group in description["duplicates"]]
    skipped = [[entry["path"], entry["reason"]] for entry in description["skipped"]]
    details = [
        Table("Classes", ["Class", "Samples"], list(description["classes"].items())),
        Table("Split", ["Part", "Samples"], list(description["splits"].items())),
        Table("Identical samples", ["Labels", "Files"], duplicates),
        Table("Skipped", ["File", "Reason"], skipped),
        Table("Problems", ["Problem"], [[problem] for problem in description["problems"]]),
    ]
    yield from (table for table in details if table.rows)


class _TableLayout:
    """The leading columns and the title suffix that a study's tables share.

    The data and the condition have a column only if they vary between the results.
    """

    def __init__(self, study: "Study") -> None:
        self.names = DisplayNames(study)
        self.has_data_column = len({self.names.format_data(result) for result in study.results}) > 1
        self.has_condition_column = not all(is_clean(result) for result in study.results)
        self.setup_header = []
        if self.has_data_column:
            self.setup_header.append("Data")
        if self.has_condition_column:
            self.setup_header.append("Condition")
        self.key_header = ["Model", *self.setup_header]
        self.title_suffix = self._format_title_suffix(study.results)

    def format_setup_cells(self, setup: "Setup") -> list[str]:
        """Return the cells under `setup_header`."""
        cells = []
        if self.has_data_column:
            cells.append(self.names.format_data(setup))
        if self.has_condition_column:
            cells.append(setup["noise"] or setup["lesion"] or "clean")
        return cells

    def format_key_cells(self, result: "Result") -> list[str]:
        """Return the cells under `key_header`."""
        return [self.names.format_model(result["model"]), *self.format_setup_cells(result)]

    def _format_title_suffix(self, results: Sequence["Result"]) -> str:
        parts = []
        if not self.has_data_column:
            parts.append(self.names.format_data(results[0]))
        parts.append(f"protocol {results[0]['protocol']}")
        if any(result["shares_subjects"] for result in results):
            parts.append("shares subjects")
        if self.names.is_synthetic:
            parts.append("synthetic data")
        return f"({', '.join(parts)})"


def _create_sweep_table(study: "Study", names: DisplayNames) -> Table:
    from emospike.configuration.parameter_grids import format_value

    rows = [
        [*map(format_value, point["settings"].values()), *_format_scores(point), "chosen" if point["chosen"] else ""]
        for point in study.grid
    ]
    result = study.results[0]
    title = f"Inner validation of {names.format_model(result['model'])} on {names.format_data(result)}, %"
    return Table(title, [*study.grid[0]["settings"], *_SCORE_HEADER, ""], rows, "sweep")


def _create_scores_table(results: Sequence["Result"], layout: _TableLayout) -> Table:
    header = [*layout.key_header, *_SCORE_HEADER, "Samples"]
    rows = [[*layout.format_key_cells(result), *_format_scores(result), result["n_test"]] for result in results]
    optional_columns: dict[str, list[object]] = {
        "Macro-F1": [_format_optional_percent(result.get("macro_f1")) for result in results],
        "ECE": [_format_optional_percent(result.get("calibration_error")) for result in results],
        "Refused": [result.get("refused", 0) for result in results],
    }
    for heading, cells in optional_columns.items():
        if any(cells):
            header.append(heading)
            for row, cell in zip(rows, cells, strict=True):
                row.append(cell)
    return Table(f"Scores, % {layout.title_suffix}", header, rows, "scores")


def _create_ablation_tables(results: Sequence["Result"], layout: _TableLayout) -> Iterator[Table]:
    """Yield a table with a row for each variant and columns for each grid point, if every combination has a result."""
    results_by_cell = {split_label(result["model"]): result for result in results}
    variants = list(dict.fromkeys(variant for variant, _ in results_by_cell))
    points = list(dict.fromkeys(point for _, point in results_by_cell))
    if len(variants) < 2 or len(points) < 2 or len(results_by_cell) < len(variants) * len(points):
        return
    columns = [(point, metric) for point in points for metric in reversed(METRICS)]
    header = ["Model", *(f"{point} {metric.upper()}" for point, metric in columns)]
    rows = []
    for variant in variants:
        scores = [format_percent(results_by_cell[variant, point][metric]) for point, metric in columns]
        rows.append([variant, *scores])
    yield Table(f"Scores at each setting, % {layout.title_suffix}", header, rows, "ablations")


def _create_recall_table(results: Sequence["Result"], layout: _TableLayout) -> Table:
    classes = sorted({label for result in results for label in result["recall"]})
    rows = []
    for result in results:
        recalls = [_format_optional_percent(result["recall"].get(label)) for label in classes]
        rows.append([*layout.format_key_cells(result), *recalls])
    return Table(f"Recall, % {layout.title_suffix}", [*layout.key_header, *classes], rows, "recall")


def _create_group_table(results: Sequence["Result"], group_name: str, layout: _TableLayout) -> Table:
    """Return the scores for each value of the `--by` entry `group_name`."""
    rows = []
    for result in results:
        for value, scores in result["by"][group_name].items():
            rows.append([*layout.format_key_cells(result), value, *_format_scores(scores), scores["n_test"]])
    column = group_name.partition(":")[0]
    header = [*layout.key_header, column, *_SCORE_HEADER, "Samples"]
    return Table(f"Scores by {column}, % {layout.title_suffix}", header, rows, f"scores by {column}")


def _select_comparisons(study: "Study") -> list["Comparison"]:
    """Return all the comparisons or, with many models, those of each model with the first at the same grid point."""
    models = [split_label(label) for label in dict.fromkeys(result["model"] for result in study.results)]
    if len(models) <= MAX_PAIRWISE_MODELS:
        return study.comparisons
    reference_name, reference_point = models[0]
    selected_pairs = set()
    for name, point in models:
        # The first model's own grid points are compared with its first point.
        reference = (reference_name, reference_point if name == reference_name else point)
        selected_pairs.add((reference, (name, point)))
    return [pair for pair in study.comparisons if tuple(map(split_label, pair["models"])) in selected_pairs]


def _create_comparison_table(comparisons: Sequence["Comparison"], layout: _TableLayout, is_complete: bool) -> Table:
    rows = [
        [
            " − ".join(map(layout.names.format_model, comparison["models"])),
            *layout.format_setup_cells(comparison),
            f"{100 * comparison['uar_difference']:+.1f}",
            comparison["method"],
            f"{comparison['p']:.2g}",
            f"{comparison['p_holm']:.2g}" if "p_holm" in comparison else "",
        ]
        for comparison in comparisons
    ]
    remark = "" if is_complete else "; results.json has every pair"
    title = f"Paired tests (Holm's p is corrected for all the study's tests{remark})"
    return Table(title, ["Models", *layout.setup_header, "UAR gap", "Test", "p", "Holm's p"], rows, "paired tests")


def _create_cost_tables(costs: Sequence[Mapping[str, Any]], layout: _TableLayout) -> Iterator[Table]:
    costs = [_select_shown_costs(cost) for cost in costs]
    for name, title, possible_columns in (
        ("cost", "Cost per sample, of the network alone but for latency", _NETWORK_COST_COLUMNS),
        ("cost around the network", "Cost per sample around the network, and its size", _OVERHEAD_COST_COLUMNS),
    ):
        columns = [column for column in possible_columns if any(column.key in cost for cost in costs)]
        if not columns:
            continue
        header = ["Model", "Trained on"] if layout.has_data_column else ["Model"]
        header += [column.heading for column in columns]
        yield Table(title, header, [_format_cost_row(cost, columns, layout) for cost in costs], name)


def _select_shown_costs(cost: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `cost` that has `acs` only if the model spikes, so that other models' cells are empty."""
    shown = dict(cost)
    if "spikes" not in cost:
        shown.pop("acs", None)
    # Results that were saved before `acs` existed have the count under this key only.
    if "synaptic_operations" in cost:
        shown.setdefault("acs", cost["synaptic_operations"])
    return shown


def _format_cost_row(cost: Mapping[str, Any], columns: Sequence[_CostColumn], layout: _TableLayout) -> list[str]:
    cells = [layout.names.format_model(cost["model"])]
    if layout.has_data_column:
        cells.append(layout.names.corpora.get(cost["train"], cost["train"]))
    for column in columns:
        cells.append(format(cost[column.key], column.format_spec) if column.key in cost else "")
    return cells


def _format_scores(scores: "IntervalScores") -> list[str]:
    """Return the cells under `_SCORE_HEADER`."""
    cells = []
    for metric in METRICS:
        bounds = get_interval(scores, metric) or []
        cells += [format_percent(scores[metric]), "–".join(map(format_percent, bounds))]
    return cells


def _format_optional_percent(fraction: float | None) -> str:
    return "" if fraction is None else format_percent(fraction)


def _format_latex_row(cells: Sequence[object]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(value: object) -> str:
    single_line = " ".join(str(value).split())
    return escape_control_characters(single_line).translate(str.maketrans(_LATEX_ESCAPES))
