"""The results for a sample with no face or speech, and how labels and paths appear in outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import emospike
from emospike.report.tables import Table
from tiny import tiny

NOISE = np.random.default_rng(0).normal(0, 0.1, 32_000), 16_000


def test_refused_sample_transforms_to_nan_so_a_pipeline_rejects_it(demo):
    samples = demo("speech").samples[::9]
    labels = demo("speech").labels[::9]
    pipeline = make_pipeline(tiny("svm:matched", "speech", noisy_copies=0), LogisticRegression()).fit(samples, labels)
    features = pipeline[0].transform([samples[0], NOISE])
    assert np.isnan(features).all(axis=1).tolist() == [False, True]
    assert pipeline[0].transform([NOISE]).shape == (1, features.shape[1])
    with pytest.raises(ValueError, match="NaN"):
        pipeline.predict([NOISE])


def test_loaded_model_has_feature_names(tmp_path):
    arrays = np.random.default_rng(0).random((6, 5, 7))
    emospike.SVMClassifier().fit(arrays, [0, 1] * 3, modality="arrays").save(tmp_path)
    assert emospike.load(tmp_path).get_feature_names_out().tolist() == [f"svm{index}" for index in range(35)]


def test_feature_names_match_the_columns_of_transform(face_model, demo):
    assert len(face_model.get_feature_names_out()) == face_model.transform(demo("faces").samples[:1]).shape[1]


def test_latex_has_no_control_characters():
    assert "\x1b" not in Table("t", ["a\x1b[2J"], [["b\x1b"]]).format_latex("tab:t")


def test_error_message_escapes_control_characters(cli, demo):
    Path("m.csv").write_text(f"path,label\n{demo('faces').samples[0]},a\x07b")
    assert "a\\x07b" in cli("train", "m.csv", fails=True)


def test_results_keep_a_relative_path_relative(cli, demo, tmp_path):
    for path, label in zip(demo("faces").samples[::9], demo("faces").labels[::9], strict=True):
        Path("data", label).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, Path("data", label))
    cli("train", "data", "--model", "svm", "--subjects", "none", "--out", "run")
    assert json.loads(Path("run/results.json").read_text())["examples"]["svm"]["sample"].startswith("data/")
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in Path("run").glob("*.*"))
