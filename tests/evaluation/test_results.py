"""The types that define results.json are both what is written and what is validated."""

import json

import numpy as np
import pytest

import emospike
from emospike import EmospikeError
from emospike.evaluation.results import Study
from emospike.evaluation.results_schema import Comparison, Result
from tiny import tiny


@pytest.fixture(scope="module")
def study(demo, tmp_path_factory):
    data = demo("faces").select(np.arange(126)).with_classes(["fear", "sadness"])
    models = {"first": tiny("svm", "faces"), "second": tiny("svm", "faces", c=0.01)}
    return emospike.evaluate(data, models, folds=2, by=["subject"], out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def document(study):
    return json.loads((study.run_directory / "results.json").read_text())


def load_document(document, directory):
    (directory / "results.json").write_text(json.dumps(document))
    return Study.load(directory)


def test_a_saved_study_loads_unchanged(study):
    assert Study.load(study.run_directory).results == study.results


def test_written_rows_have_exactly_the_declared_keys(document):
    assert document["results"][0].keys() == Result.__annotations__.keys()
    assert document["comparisons"][0].keys() == Comparison.__annotations__.keys()


def test_optional_keys_may_be_missing_and_unknown_keys_are_kept(document, tmp_path):
    del document["examples"], document["results"][0]["refused"], document["results"][0]["calibration_error"]
    document["costs"][0]["synaptic_operations"] = 7
    loaded = load_document(document, tmp_path)
    assert loaded.examples == {}
    assert loaded.costs[0]["synaptic_operations"] == 7


@pytest.mark.parametrize(("key", "value"), [("uar", "0.5"), ("uar_interval", [0.5]), ("n_test", 1.5)])
def test_an_invalid_value_is_reported_with_its_location(key, value, document, tmp_path):
    document["results"][1][key] = value
    with pytest.raises(EmospikeError, match=rf"results\.1\.{key}"):
        load_document(document, tmp_path)


def test_a_skipped_file_needs_a_path_and_a_reason(document, tmp_path):
    document["skipped"] = [{"path": "a.png"}]
    with pytest.raises(EmospikeError, match=r"skipped\.0.*'reason'"):
        load_document(document, tmp_path)
