"""Pooled corpora, holdout fractions, and models that start from saved ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.data.pooling import concatenate_datasets
from emospike.evaluation.protocols import plan_holdout
from tiny import tiny


def write_manifest(data, rows, path, **columns):
    table = data.table.assign(path=data.samples)[["path", "label", "subject"]].iloc[rows]
    table.assign(**columns).to_csv(path, index=False)
    return path


def get_subject_rows(data, subject_indices):
    return np.flatnonzero(np.isin(data.subjects, np.unique(data.subjects)[subject_indices]))


def test_pooling_joins_people_and_classes_however_they_are_spelled(demo, tmp_path):
    data = demo("speech")
    first = write_manifest(
        data, get_subject_rows(data, [0, 1])[::2], tmp_path / "a.csv", subject=lambda table: table.subject.str[-2:]
    )
    second = write_manifest(
        data,
        get_subject_rows(data, [1, 2])[1::2],
        tmp_path / "b.csv",
        subject=lambda table: "Actor_" + table.subject.str[-2:],
        label=lambda table: table.label.replace({"anger": "Angry", "sadness": "grief"}),
    )
    pool = concatenate_datasets([emospike.load_dataset(path) for path in (first, second)])
    assert pool.classes == ["anger", "grief", "happiness", "neutral", "sadness"]
    assert sorted(pool.table.groupby("subject").size()) == [10, 10, 20]


def test_pooling_rejects_different_modalities(demo):
    with pytest.raises(EmospikeError, match="modalities"):
        concatenate_datasets([demo("speech"), demo("faces")])


@given(st.floats(0.01, 0.99), st.sampled_from(["subjects", "stratified"]), st.integers(0, 9))
def test_a_holdout_tests_the_requested_fraction(demo, fraction, protocol, seed):
    plan = plan_holdout(demo("speech"), protocol, seed, fraction)
    (split,) = plan.splits
    step = 0.1 if protocol == "subjects" else 0.02
    assert len(split.test) / 200 == pytest.approx(np.clip(fraction, step, 1 - step), abs=step / 2 + 1e-9)
    assert len(split.train) + len(split.test) == 200
    assert plan.shares_subjects == (protocol == "stratified")


def test_holdout_0_trains_on_all_of_two_corpora_and_gives_no_score(demo, cli, tmp_path):
    data = demo("speech")
    corpora = [write_manifest(data, get_subject_rows(data, [index]), tmp_path / f"{index}.csv") for index in (0, 1)]
    command = "train", *corpora, "--model", "svm", "--holdout", 0, "--out", "run", "--json"
    assert cli(*command)["results"] == [] == cli(*command, "--resume")["results"]
    assert len(emospike.load("run").training_.digests) == 40
    assert cli("eval", "demo-speech", "--run", "run", "--json")["results"][0]["n_test"] == 160
    assert "noise" in cli(*command, "--force", "--noise", "white:0", fails=True)


@pytest.mark.parametrize(("name", "modality"), [("stdp", "speech"), ("stdp", "faces"), ("lif", "speech")])
def test_a_warm_start_keeps_its_scores_and_learns_added_classes(demo, name, modality, tmp_path):
    data = demo(modality)
    old_rows = get_subject_rows(data, range(5))
    new_rows = get_subject_rows(data, [5])
    old_rows = old_rows[data.labels[old_rows] != data.classes[0]]
    first = tiny(name, modality, **{"epochs": 15} if name == "lif" else {})
    first.fit(data.samples[old_rows], data.labels[old_rows], subjects=data.subjects[old_rows]).save(tmp_path / "first")
    # With this penalty, the added samples barely change the model.
    penalised = type(first)(start=tmp_path / "first", device="cpu", penalty=1e4).fit(
        data.samples[new_rows], data.labels[new_rows]
    )
    differences = penalised.class_scores(data.samples[::20])[:, 1:] - first.class_scores(data.samples[::20])
    assert differences.std(axis=0).max() < 0.05
    second = type(first)(start=tmp_path / "first", device="cpu").fit(
        data.samples[new_rows], data.labels[new_rows], subjects=data.subjects[new_rows]
    )
    assert second.classes_.tolist() == data.classes
    assert second.score(data.samples[new_rows], data.labels[new_rows]) > 0.7
    second.save(tmp_path / "second")
    assert emospike.load(tmp_path / "second").training_.subjects == sorted(set(data.subjects))[:6]


def get_start_rows(data):
    return get_subject_rows(data, range(7))[::4]


@pytest.fixture(scope="module")
def start_directory(demo, tmp_path_factory):
    """The directory of an `stdp` model that was trained on seven of the ten speakers."""
    data = demo("speech")
    rows = get_start_rows(data)
    directory = tmp_path_factory.mktemp("start")
    tiny("stdp", "speech").fit(data.samples[rows], data.labels[rows], subjects=data.subjects[rows]).save(directory)
    return directory


def test_people_that_the_start_model_was_trained_on_are_never_tested(demo, start_directory):
    data = demo("speech")
    model = emospike.STDPClassifier(start=start_directory, device="cpu")
    study = emospike.evaluate(data.select(np.arange(1, 200, 2)), model, folds=2)
    assert set(study.predictions["subject"]) == set(np.unique(data.subjects)[7:])
    with pytest.raises(EmospikeError, match="was trained on all the test samples"):
        emospike.evaluate(data.select(get_start_rows(data)), model, folds=2)


def test_an_incompatible_start_model_is_rejected(demo, start_directory):
    data = demo("speech")
    for model, message in [
        (emospike.STDPClassifier(start=start_directory, features=9), "features can't be changed"),
        (emospike.LIFClassifier(start=start_directory), "holds stdp"),
        (emospike.SVMClassifier(start=start_directory), "can't start"),
    ]:
        with pytest.raises(EmospikeError, match=message):
            model.fit(data.samples[:20], data.labels[:20])
