"""The report's figures and tables, which must be ready for print."""

import re
import shutil
import subprocess
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import emospike
from emospike import EmospikeError
from emospike.evaluation.results import Study
from emospike.report.display_names import DisplayNames, slugify
from emospike.report.drawing import STYLE, get_series_style
from emospike.report.figures import draw_score_figures
from emospike.report.tables import create_study_tables
from tiny import tiny

SPECIAL_CHARACTER_LABEL = r"_50% [a] $\x$ & ../é"


@pytest.fixture(scope="module")
def runs(demo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    faces = demo("faces").select(np.arange(126))
    data = replace(faces.with_classes(["fear", "sadness"]), name="/home/me/my_faces/manifest.csv")
    models = {"stdp": tiny("stdp:paper", "faces"), SPECIAL_CHARACTER_LABEL: tiny("svm", "faces")}
    emospike.evaluate(data, models, folds=2, noise="gaussian:0.1,0.3", out=directory / "study")
    grid = {"c": [0.1, 1], "hog.cell": [16, 32]}
    emospike.sweep(data, grid, emospike.SVMClassifier(preset="paper"), folds=2, out=directory / "search")
    return directory / "study", directory / "search"


@pytest.fixture(scope="module")
def files_directory(runs):
    return emospike.write_report(runs).with_name("report-files")


def test_files_are_named_for_their_contents(files_directory):
    assert {path.stem for path in files_directory.glob("*.pdf")} >= {
        "study-comparison-my-faces",
        "study-noise-gaussian-my-faces",
        "study-confusion-stdp-paper-my-faces",
        "study-spikes-stdp-paper",
        "search-sweep-hog-cell-svm-paper-my-faces",
    }


def test_the_index_lists_every_file(files_directory):
    assert {*pd.read_csv(files_directory / "index.csv").iloc[:, 0], "index.csv"} == {
        path.name for path in files_directory.iterdir()
    }


def test_figures_have_truetype_fonts_and_300_dpi(files_directory):
    for path in files_directory.glob("*.pdf"):
        assert b"/Type3" not in path.read_bytes()
        assert b"/FontFile2" in path.read_bytes()
        assert Image.open(path.with_suffix(".png")).info["dpi"] == pytest.approx((300, 300), abs=0.1)


def test_each_caption_names_the_data_and_each_legend_explains_the_lines(runs):
    for study in map(Study.load, runs):
        study.costs = [cost | {"energy_uj": 2.0, "front_end_uj": 1.0} for cost in study.costs]
        with matplotlib.rc_context(STYLE):
            figures = list(draw_score_figures(study, DisplayNames(study)))
        assert any(name.startswith("sweep" if study.grid else "energy") for name, _, _ in figures)
        for name, caption, figure in figures:
            axes = figure.axes[0]
            assert not figure.get_suptitle()
            assert "my_faces (synthetic)" in caption
            assert "noise" in caption
            assert axes.get_xlabel()
            legend_handles = [line for legend in figure.legends for line in legend.legend_handles]
            if not name.startswith("comparison"):  # whose axis names the models
                legend_colours = {line.get_color() for line in legend_handles}
                assert {bars[0].get_color() for bars in axes.containers} <= legend_colours
            if name.startswith("noise"):
                labels = [text.get_text() for text in figure.legends[0].texts]
                assert labels == ["stdp:paper", SPECIAL_CHARACTER_LABEL, "Without noise", "95% interval", "Chance UAR"]


def get_error_bars(study, figure_name):
    figures = draw_score_figures(study, DisplayNames(study, ["a model of another run"]))
    figure = next(figure for name, _, figure in figures if name.startswith(figure_name))
    return [bars[0] for bars in figure.axes[0].containers]


def test_a_model_has_one_colour_in_every_figure(runs):
    study = Study.load(runs[0])
    colours = [line.get_color() for line in get_error_bars(study, "noise")]
    assert colours == [get_series_style(index)["color"] for index in (1, 2)]
    assert [line.get_color() for line in get_error_bars(study, "comparison")] == colours * 2


def test_error_bars_at_one_noise_level_are_apart(runs):
    first, second = (np.array(line.get_xdata(), float) for line in get_error_bars(Study.load(runs[0]), "noise"))
    assert (first < second).all()
    np.testing.assert_allclose((first + second) / 2, [0.1, 0.3])


def test_every_latex_table_has_its_own_label(files_directory):
    tables = [path.read_text() for path in files_directory.glob("*.tex")]
    labels = {re.search(r"\\label\{(tab:[\w-]+)\}", table)[1] for table in tables}
    assert len(labels) == len(tables)
    assert "tab:study-scores" in labels


def test_the_page_opens_with_its_figures(files_directory):
    page = files_directory.with_name("report.html").read_text()
    assert page.index("<figure>") < page.index("<table>")


def test_each_fold_is_scored_on_its_own_predictions(runs):
    predictions = pd.read_csv(runs[0] / "predictions.csv").query("model == 'stdp' and noise.isna()")
    result = Study.load(runs[0]).results[0]
    assert [scores["fold"] for scores in result["folds"]] == [0, 1]
    assert predictions.groupby("subject").fold.nunique().max() == 1
    for scores in result["folds"]:
        rows = predictions[predictions.fold == scores["fold"]]
        assert (scores["n_test"], scores["war"]) == (len(rows), pytest.approx((rows.label == rows.predicted).mean()))


def test_predictions_have_a_probability_for_each_class(runs):
    predictions = pd.read_csv(runs[0] / "predictions.csv").dropna(subset="predicted")
    probabilities = predictions[["probability fear", "probability sadness"]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=2e-4)
    of_predicted = np.where(predictions.predicted == "fear", *probabilities.to_numpy().T)
    np.testing.assert_array_equal(of_predicted, predictions.confidence)


def test_refused_samples_are_reported_and_count_in_confusion_percentages(runs):
    study = Study.load(runs[1])
    study.results[0] |= {
        "refused": 2,
        "calibration_error": 0.125,
        "confusion": [[2, 0], [1, 3]],
        "recall": {"fear": 0.5, "sadness": 0.75},
    }
    scores = next(table for table in create_study_tables(study) if table.name == "scores")
    assert (scores.header[-1], scores.rows[0][-1], scores.rows[0][0]) == ("Refused", 2, "svm:paper")
    assert (scores.header[-2], scores.rows[0][-2]) == ("ECE", "12.5")
    *_, confusion = draw_score_figures(study, DisplayNames(study))
    assert [text.get_text() for text in confusion.figure.axes[0].texts] == ["50", "0", "25", "75"]


@pytest.mark.parametrize(
    ("cost", "expected"),
    [
        ({"spikes": 5, "acs": 1200}, "1,200"),
        ({"spikes": 5, "synaptic_operations": 1200}, "1,200"),
        ({"acs": 0}, None),
    ],
    ids=["spiking", "saved-without-acs", "not-spiking"],
)
def test_the_cost_table_shows_accumulates_for_spiking_models(cost, expected, runs):
    study = Study.load(runs[0])
    study.costs = [{"model": "stdp", "train": study.results[0]["train"], "latency_ms": 1.0, **cost}]
    table = next(table for table in create_study_tables(study) if table.name == "cost")
    cells = dict(zip(table.header, table.rows[0], strict=True))
    assert cells.get("Synaptic operations (ACs)") == expected


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_tables_compile(packages, files_directory, tmp_path):
    tables = sorted(files_directory.glob("*.tex"))
    assert len(tables) > 4
    assert not any("/home" in table.read_text() for table in tables)
    for table in tables:
        shutil.copy(table, tmp_path)
    body = "".join(rf"\input{{{table.name}}}" for table in tables)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{body}\end{{document}}"
    )
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout.decode(errors="replace")
    if "graphicx" in packages:
        assert b"Overfull" not in process.stdout


def test_a_new_report_deletes_previous_report_files_and_keeps_user_files(runs, tmp_path):
    files_directory = tmp_path / "report-files"
    files_directory.mkdir()
    for name in ("run1-tables.tex", "run1-figure7.pdf", "user.tex"):
        (files_directory / name).write_text("earlier")
    emospike.write_report(runs[1], tmp_path)
    assert [path.name for path in files_directory.iterdir() if path.read_bytes() == b"earlier"] == ["user.tex"]
    (files_directory / "table-cost.tex").write_text("user content")
    with pytest.raises(EmospikeError, match=r"table-cost\.tex"):
        emospike.write_report(runs[0], tmp_path)


@given(st.text())
def test_any_text_gives_a_safe_file_name(text):
    slug = slugify(text * 9)
    assert all(character.isalnum() or character == "-" for character in slug)
    assert len(slug.encode()) <= 100
