"""The manual's code runs, and its page of settings is current."""

import re
import runpy
import warnings
from pathlib import Path

import pytest

from emospike import EmospikeError
from emospike.models.baselines.svm import SVMClassifier, SvmSettings
from emospike.report.parameters import get_setting_unit
from emospike.report.reference import render_settings_page

DOCS = Path(__file__).parents[2] / "docs"


def test_the_guide_to_extending_runs_compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("guide.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.S))
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        study = runpy.run_path("guide.py")["study"]
    assert "FusionWarning" not in {warning.category.__name__ for warning in caught}
    assert study.table.uar.min() > 0.7 and set(study.results[0]["by"]["site"]) == {"north", "south"}


def test_the_page_of_settings_is_what_the_code_gives():
    assert (DOCS / "settings.md").read_text("utf-8") == render_settings_page(), (
        "run: python -m emospike.report.reference docs/settings.md"
    )


def test_a_setting_without_a_description_fails_the_settings_page(monkeypatch):
    class Unexplained(SvmSettings):
        margin: float = 1.0

    monkeypatch.setattr(SVMClassifier, "settings_class", Unexplained)
    with pytest.raises(EmospikeError, match=r"Unexplained\.margin has no description"):
        render_settings_page()


def test_a_sweeps_axis_finds_its_unit():
    asked = [("stdp", "tau"), ("svm", "hog__cell"), ("svm", "c"), ("encoded", "C")]
    assert [get_setting_unit(*one) for one in asked] == ["ms", "pixels", "", ""]
