"""A self-contained HTML page for one or more runs, with its tables and figures also written as files."""

import base64
import os
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import jinja2
import matplotlib
import pandas as pd

from emospike.errors import EmospikeError
from emospike.evaluation.results import ResultKey, Study
from emospike.evaluation.results_schema import Result
from emospike.models import load
from emospike.report import networks
from emospike.report.display_names import METRICS, DisplayNames, get_interval, mark_synthetic, slugify
from emospike.report.drawing import GREY, STYLE, ReportFigure, render_figure
from emospike.report.figures import draw_score_figures
from emospike.report.files import ReportFiles
from emospike.report.tables import Table, create_study_tables
from emospike.serialization.documents import read_document
from emospike.serialization.model_files import MODEL_FILE
from emospike.utils.atomic import write_file
from emospike.utils.csv_output import format_csv

PathLike = str | os.PathLike[str]
# The footer of page.html, which identifies a page that may be overwritten.
_PAGE_SIGNATURE = re.compile(rb"<footer>Made by emospike [^<]+</footer>\s*</body>")
# The keys of a result that are copied to results.csv unchanged.
_CSV_KEYS = (*ResultKey._fields, "shares_subjects", "synthetic", "n_test", "uar", "war", "macro_f1")


class _EmbeddedFigure(NamedTuple):
    caption: str
    file_stem: str
    png_base64: str


class _Section(NamedTuple):
    """The values that page.html shows for one run."""

    name: str
    study: Study
    notes: list[str]
    # Each table, and whether each of its columns holds numbers.
    tables: list[tuple[Table, list[bool]]]
    figures: list[_EmbeddedFigure]


def write_report(runs: PathLike | Iterable[PathLike], out: PathLike | None = None) -> Path:
    """Write a report on the run directories `runs`, and return the path of its page.

    `out` is a directory or an `.html` file, by default `report` in the first run's directory.
    """
    run_directories = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    studies = [Study.load(directory) for directory in run_directories]
    for study in studies:
        if not study.results:
            raise EmospikeError(
                f"{study.run_directory}: held nothing out, so it has no scores; get some with eval DATA --run"
            )
    page_path = Path(out or run_directories[0] / "report")
    if page_path.suffix.lower() != ".html":
        page_path /= "report.html"
    files = ReportFiles(page_path.with_name(f"{page_path.stem}-files"))
    _require_no_conflict(page_path, files)

    model_labels = [result["model"] for study in studies for result in study.results]
    sections = []
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for directory, study in zip(run_directories, studies, strict=True):
            try:
                names = DisplayNames(study, model_labels)
                sections.append(_create_section(directory, study, names, files, prefix_file_names=len(studies) > 1))
            except EmospikeError:
                raise
            except (KeyError, TypeError, IndexError, ValueError) as error:
                raise EmospikeError(f"{directory}: its results.json is damaged ({error!r})") from None
    all_results = pd.concat([_create_results_table(study) for study in studies])
    files.add("results", "Every score", csv=format_csv(all_results))
    files.write()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    write_file(page_path, environment.get_template("page.html").render(sections=sections, version=version("emospike")))
    return page_path


def _require_no_conflict(page_path: Path, files: ReportFiles) -> None:
    """Raise if writing the report would replace anything but a previous report."""
    if page_path.parent.is_file():
        raise EmospikeError(f"{page_path.parent}: is a file; --out names a directory or a new .html file")
    if page_path.exists() and not _is_report_page(page_path):
        conflict = page_path
    elif files.has_conflict():
        conflict = files.directory
    else:
        return
    raise EmospikeError(f"{conflict}: already exists, and is no emospike report; choose another --out")


def _is_report_page(path: Path) -> bool:
    return path.is_file() and _PAGE_SIGNATURE.search(path.read_bytes()) is not None


def _create_section(
    run_directory: Path, study: Study, names: DisplayNames, files: ReportFiles, prefix_file_names: bool
) -> _Section:
    """Create the tables and figures of `study`, and add them to `files`."""
    run_name = run_directory.absolute().name
    prefix = f"{run_name} " if prefix_file_names else ""
    tables = []
    for table in create_study_tables(study):
        label = f"tab:{slugify(prefix + table.name)}"
        files.add(f"{prefix}table {table.name}", table.title, tex=table.format_latex(label))
        tables.append((table, table.find_numeric_columns()))

    notes = list(study.notes)
    score_figures = draw_score_figures(study, names)
    network_figures = _draw_network_figures(run_directory, study, names, notes)
    figures = []
    for name, caption, figure in chain(score_figures, network_figures):
        if names.is_synthetic:
            figure.suptitle("Synthetic data", fontsize=8, color=GREY)
        png = render_figure(figure, "png")
        file_stem = files.add(prefix + name, caption, pdf=render_figure(figure, "pdf"), png=png)
        figures.append(_EmbeddedFigure(caption, file_stem, base64.b64encode(png).decode()))
    return _Section(run_name, study, notes, tables, figures)


def _draw_network_figures(
    run_directory: Path, study: Study, names: DisplayNames, notes: list[str]
) -> Iterator[ReportFigure]:
    """Yield the figures of each saved spiking model. The reason for any that can't be drawn is appended to `notes`."""
    first_result = study.results[0]  # The examples are from the first trial.
    train_name = mark_synthetic(names.corpora[first_result["train"]], names.is_synthetic)
    test_name = mark_synthetic(names.corpora[first_result["test"]], names.is_synthetic)
    for label, example in study.examples.items():
        name = names.format_model(label)
        model_directory = run_directory / example["folder"]
        try:
            description = read_document(model_directory / MODEL_FILE)
            if study.weights and description.get("weights") != study.weights:
                notes.append("The directory's model has been replaced since, so these scores are not its own.")
                continue
            if "own_code" in description:
                notes.append(f"{name} has its user's own code, which a report never runs, so its network isn't drawn.")
                continue
            model = load(model_directory, "cpu")
            if not model.spiking:
                continue
            spiking_model = cast(networks.SpikingModel, model)
            yield networks.draw_kernel_figure(name, train_name, spiking_model)
            if example["sample"]:
                yield networks.draw_raster_figure(name, test_name, spiking_model, example["sample"])
        except EmospikeError as error:
            notes.append(f"A figure of {name} is missing: {error}")


def _create_results_table(study: Study) -> pd.DataFrame:
    return pd.DataFrame([{"run": str(study.run_directory), **_flatten_result(result)} for result in study.results])


def _flatten_result(result: Result) -> dict[str, Any]:
    row = {key: result.get(key) for key in _CSV_KEYS}
    row["refused"] = result.get("refused", 0)
    row["calibration_error"] = result.get("calibration_error")
    for metric in METRICS:
        if interval := get_interval(result, metric):
            row[f"{metric}_low"], row[f"{metric}_high"] = interval
    for label, recall in result["recall"].items():
        row[f"recall {label}"] = recall
    return row
