from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import emospike
from emospike.data.dataset import Dataset
from emospike.data.samples import compute_array_digest
from emospike.evaluation.protocols import plan_holdout, plan_splits
from tiny import tiny


def create_dataset(samples=None, **columns):
    table = pd.DataFrame(columns).astype(str).assign(path=lambda table: table.index.astype(str))
    return Dataset("made", "manifest", "faces", table, np.fromiter(samples or table.path, object), [])


def test_the_folds_of_24_actors_are_those_of_the_published_figures():
    actors = np.repeat([f"{actor:02}" for actor in range(1, 25)], 2)
    for names in (actors, np.char.lstrip(actors, "0")):
        data = create_dataset(label=np.arange(48) % 2, digest=np.arange(48), subject=names)
        assert set(actors[plan_holdout(data).splits[0].test]) == {"04", "11", "13", "19", "24"}
        folds = [" ".join(actors[split.test][::2]) for split in plan_splits(data, folds=6).splits]
        assert folds == ["01 08 13 15", "16 17 18 23", "06 11 12 21", "03 10 22 24", "02 04 07 14", "05 09 19 20"]


# Rows 38 and 39 are copies of rows 0 and 1.
COLUMNS = {"label": np.arange(40) % 2, "digest": np.arange(40) % 38}
OFFICIAL_SPLIT = np.where(np.arange(40) < 30, "train", "validation")
INTERLEAVED_SUBJECTS = np.arange(40) // 2 % 4


def test_the_default_protocol_is_the_official_split_without_copies():
    plan = plan_splits(create_dataset(**COLUMNS, split=OFFICIAL_SPLIT))
    assert plan.protocol == "official"
    assert "Dropped 2 training samples" in plan.notes[1]


def test_the_default_protocol_is_stratified_without_subjects_or_a_split():
    assert plan_splits(create_dataset(**COLUMNS)).protocol == "stratified"


def test_loso_has_a_fold_for_each_subject():
    assert len(plan_splits(create_dataset(**COLUMNS, subject=INTERLEAVED_SUBJECTS), folds="loso").splits) == 4


@pytest.mark.parametrize(
    ("subjects", "expected"), [(INTERLEAVED_SUBJECTS, "subjects"), (np.arange(40) // 10, "official")]
)
def test_a_holdout_uses_the_official_split_unless_it_shares_subjects(subjects, expected):
    assert plan_holdout(create_dataset(**COLUMNS, split=OFFICIAL_SPLIT, subject=subjects)).protocol == expected


def test_training_on_under_half_of_the_samples_needs_an_explicit_option():
    data = create_dataset(label=np.arange(40) % 2, digest=np.arange(40), subject=np.arange(40) < 6)
    with pytest.raises(emospike.EmospikeError, match=r"only 6 of 40 samples.*--folds"):
        plan_splits(data)
    assert len(plan_splits(data, folds=2).splits) == 2
    assert {len(plan_holdout(data, seed=seed).splits[0].train) for seed in range(6)} == {34}


def test_labels_that_only_name_the_subject_score_chance_unless_subjects_are_shared():
    rng = np.random.default_rng(0)
    faces = list((rng.random((60, 1, 24, 24)) + 0.1 * rng.random((60, 5, 24, 24))).reshape(-1, 24, 24) / 1.1)
    subjects = np.arange(300) // 5
    data = create_dataset(faces, label=subjects % 3, subject=subjects, digest=list(map(compute_array_digest, faces)))
    model = emospike.SVMClassifier(c=10, face_crop__size=24)
    assert emospike.evaluate(data, model).results[0]["uar"] < 0.48
    (result,) = emospike.evaluate(data, model, protocol="random", folds=3).results
    assert result["uar"] > 0.9
    assert result["shares_subjects"]


@pytest.mark.parametrize("name", ["stdp", "stdp:paper", "lif", "svm"])
def test_changing_test_labels_changes_no_prediction(name, demo):
    data = demo("faces").select(np.arange(126))
    table = data.table.assign(split=np.where(data.subjects == "s02", "test", "train"))
    relabelled_table = table.assign(label=np.where(table.split == "test", "fear", table.label))
    original = emospike.evaluate(replace(data, table=table), tiny(name, "faces"), protocol="official")
    relabelled = emospike.evaluate(replace(data, table=relabelled_table), tiny(name, "faces"), protocol="official")
    assert original.predictions.predicted.tolist() == relabelled.predictions.predicted.tolist()
    assert original.results[0]["confusion"] != relabelled.results[0]["confusion"]
