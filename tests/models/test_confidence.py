"""Probability calibration, and samples in which no speech is detected."""

import logging

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike.evaluation.metrics import compute_calibration_error
from emospike.models.calibration import ValidationScores, assign_folds, compute_probabilities, fit_temperature
from tiny import tiny

SAMPLE_RATE = 16_000
WHITE_NOISE = (np.random.default_rng(0).standard_normal(2 * SAMPLE_RATE) / 10, SAMPLE_RATE)


@given(st.floats(0.01, 100), st.integers(2, 8))
def test_fit_temperature_recovers_the_true_temperature(temperature, class_count):
    rng = np.random.default_rng(class_count)
    logits = rng.normal(0, 2, (4000, class_count))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(ValidationScores(logits * temperature, targets)) == pytest.approx(temperature, rel=0.1)


def test_small_validation_set_without_errors_gives_probabilities_below_one():
    scores = np.eye(4)[[0, 1, 2, 3] * 2]
    temperature = fit_temperature(ValidationScores(scores, scores.argmax(axis=1)))
    assert compute_probabilities(scores, temperature).max() < 0.95


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=4, max_size=60), st.integers(0, 9))
def test_folds_never_split_a_person_or_contain_a_whole_class(rows, seed):
    people, targets = np.array(rows).T
    folds = assign_folds(people, targets, seed)
    fold_indices = range(folds.max() + 1)
    assert set(folds) - {-1} == set(fold_indices)
    for fold in fold_indices:
        assert set(targets[folds != fold]) == set(targets)
    if len(set(people)) > 2:
        assert pd.Series(folds).groupby(people).nunique().max() == 1


@pytest.mark.parametrize("name", ["stdp", "lif", "svm:matched"])
def test_random_labels_give_low_confidence(demo, name, tmp_path):
    """Each person's clips share a random label, so only a split by people shows that there is nothing to learn."""
    data = demo("speech")
    people = pd.factorize(data.subjects)[0] * 4 + pd.factorize(data.labels)[0]
    labels = np.random.default_rng(1).permutation(people.max() + 1)[people] % 4
    model = tiny(name, "speech").fit(data.samples[40:], labels[40:], subjects=people[40:])
    probabilities = model.predict_proba(data.samples[:40])
    assert probabilities.max(axis=1).mean() < 0.4

    model.save(tmp_path)
    np.testing.assert_array_equal(emospike.load(tmp_path, "cpu").predict_proba(data.samples[:40]), probabilities)


def test_sample_without_speech_is_excluded_from_training_and_gets_no_label(demo, caplog):
    data = demo("speech").select(np.arange(0, 200, 5))
    test_samples = [data.samples[0], WHITE_NOISE]
    with caplog.at_level(logging.WARNING):
        model = tiny("svm:matched", "speech").fit([*data.samples, WHITE_NOISE], [*data.labels, "anger"])
        speech_label, noise_label = model.predict(test_samples)
    assert "Left 1 samples out of training" in caplog.text
    assert "sample 1: no speech found" in caplog.text
    assert speech_label == model.predict(data.samples[:1])[0]
    assert noise_label is None
    assert np.isnan(model.predict_proba([WHITE_NOISE])).all()
    assert model.score(test_samples, [speech_label, "anger"]) == 0.5


def test_corpus_of_non_speech_sounds_is_not_filtered():
    times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    frequencies = [base + offset for base in (300, 2000) for offset in range(0, 60, 10)]
    tones = [(np.sin(2 * np.pi * frequency * times), SAMPLE_RATE) for frequency in frequencies]
    labels = [0, 0, 0, 1, 1, 1]
    model = emospike.SVMClassifier().fit(tones[::2], labels)
    assert model.predict(tones[1::2]).tolist() == labels


def test_refused_sample_counts_as_an_error(demo, tmp_path):
    data = demo("speech")
    table = data.table.assign(path=data.samples)[["path", "label", "subject"]]
    for row in range(0, len(table), 20):
        noise_path = tmp_path / f"{row}.wav"
        soundfile.write(noise_path, np.random.default_rng(row).normal(0, 0.1, SAMPLE_RATE), SAMPLE_RATE)
        table.loc[row, "path"] = str(noise_path)
    table.to_csv(tmp_path / "manifest.csv", index=False)

    (result,) = emospike.evaluate(tmp_path / "manifest.csv", ["svm"], folds=2).results
    assert (result["n_test"], result["refused"]) == (200, 10)
    assert result["war"] == pytest.approx(np.trace(result["confusion"]) / 200)
    assert result["war"] <= 0.95
    assert 0 < result["calibration_error"] < 0.2


def test_calibration_error_averages_the_gap_between_confidence_and_accuracy_per_bin():
    predictions = pd.DataFrame(
        {"label": "a", "predicted": [*"aabbab", ""], "confidence": [1, 0.9, 0.95, 0.55, 0.55, 0.3, None]}
    )
    assert compute_calibration_error(predictions) == pytest.approx((0.85 + 0.1 + 0.3) / 6)
