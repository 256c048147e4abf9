"""No protocol or study puts a person or a copy in both training and test."""

import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import emospike
from emospike import EmospikeError
from emospike.data.dataset import Dataset
from emospike.data.perceptual_hashes import HASH_LENGTH
from emospike.evaluation import leakage, saved_models
from emospike.evaluation.protocols import plan_holdout, plan_splits
from emospike.serialization.training_record import TrainingRecord

CLASSES = ["anger", "happiness", "sadness"]


class RecordingClassifier:
    """Appends (training samples, test samples) to `calls` at each prediction."""

    def __init__(self, calls):
        # A closure, so that deep copies of this object append to the same list.
        self.record_call = lambda train, test: calls.append((train, test))

    def fit(self, X, y):
        self.train_samples = list(X)
        self.label = y[0]

    def predict(self, X):
        self.record_call(self.train_samples, list(X))
        return [self.label] * len(X)


def create_dataset_with_copies(seed, people):
    """Return 200 samples with paths `/PERSON/ORIGINAL/INDEX`. `people` is "known", "guessed" or "none".

    Some samples are near copies of one original, and a few are assigned to the wrong person.
    """
    rng = np.random.default_rng(seed)
    originals = rng.integers(150, size=200)
    person_ids = np.where(rng.random(200) < 0.03, rng.integers(10, size=200), originals % 10)
    hashes = rng.integers(-100, 100, (150, HASH_LENGTH))[originals] + rng.integers(-1, 2, (200, HASH_LENGTH))
    columns = {
        "path": [f"/{person_ids[index]}/{originals[index]}/{index}" for index in range(200)],
        "label": rng.choice(CLASSES, 200),
        "digest": [f"{original}-{rng.integers(2)}" for original in originals],
        "split": rng.choice(["train", "test"], 200),
    }
    person_columns = {"known": ["subject", "person"], "guessed": ["person"], "none": []}[people]
    table = pd.DataFrame(columns | dict.fromkeys(person_columns, person_ids)).astype(str)
    return Dataset(
        "all", "manifest", "faces", table, table.path.to_numpy(object), [], perceptual_hashes=hashes.astype("i1")
    )


def shares_path_component(train, test, index):
    return bool({path.split("/")[index] for path in train} & {path.split("/")[index] for path in test})


def shares_person(train, test):
    return shares_path_component(train, test, 1)


def shares_copy(train, test):
    return shares_path_component(train, test, 2)


SEEDS = st.integers(0, 10_000)
PEOPLE_MODES = st.sampled_from(["known", "guessed", "none"])


@settings(max_examples=60)
@given(SEEDS, PEOPLE_MODES, st.sampled_from([None, "subjects", "official", "stratified", "random"]))
def test_every_protocol_keeps_copies_apart_and_marks_shared_people(seed, people, protocol):
    data = create_dataset_with_copies(seed, people)
    if (people, protocol) == ("none", "subjects"):
        with pytest.raises(EmospikeError, match="names no subjects"):
            plan_splits(data, protocol)
        return
    fold_plan = plan_splits(data, protocol, None, seed)
    for plan in (fold_plan, plan_holdout(data, protocol, seed)):
        pairs = [(data.samples[split.train], data.samples[split.test]) for split in plan.splits]
        assert not any(shares_copy(train, test) for train, test in pairs)
        has_shared_person = any(shares_person(train, test) for train, test in pairs)
        if people != "none" and protocol in (None, "subjects"):
            assert not has_shared_person
        expected = {"known": has_shared_person, "guessed": has_shared_person or None, "none": None}[people]
        assert plan.shares_subjects == expected
    if fold_plan.protocol in ("subjects", "stratified"):
        assert sorted(np.concatenate([split.test for split in fold_plan.splits])) == list(range(200))


def assert_no_leakage(pairs, people):
    assert pairs
    for train, test in pairs:
        assert not shares_copy(train, test)
        if people != "none":
            assert not shares_person(train, test)


@settings(max_examples=12)
@given(SEEDS, PEOPLE_MODES)
def test_a_sweep_keeps_people_and_copies_apart(seed, people):
    calls = []
    emospike.sweep(create_dataset_with_copies(seed, people), {"seed": [0, 1]}, RecordingClassifier(calls), seed=seed)
    assert_no_leakage(calls, people)
    *inner_calls, (_, held_out) = calls
    assert_no_leakage([([*train, *test], held_out) for train, test in inner_calls], people)


@settings(max_examples=12)
@given(SEEDS, PEOPLE_MODES)
def test_cross_evaluation_keeps_people_and_copies_apart(seed, people):
    data = create_dataset_with_copies(seed, people)
    order = np.random.default_rng(seed).permutation(200)
    corpora = [replace(data.select(order[:120]), name="a"), replace(data.select(order[120:]), name="b")]
    calls = []
    study = emospike.cross_evaluate(corpora, RecordingClassifier(calls), seed=seed)
    assert sorted(study.predictions.path) == sorted(data.samples)
    assert {row["shares_subjects"] for row in study.results} == {False if people == "known" else None}
    assert_no_leakage(calls, people)


@given(SEEDS, PEOPLE_MODES)
def test_a_saved_model_is_tested_on_no_person_or_copy_that_it_was_trained_on(seed, people):
    data = create_dataset_with_copies(seed, people)
    train = data.select(np.flatnonzero([path[1] in "012" for path in data.samples])[::2])
    record = TrainingRecord.from_dataset(train)
    test, _, shares_subjects = saved_models._select_test_samples(leakage.add_group_columns(data), record, None)
    assert shares_person(train.samples, test.samples) == (people == "none")
    assert not shares_copy(train.samples, test.samples)
    assert len(test) > 40
    assert shares_subjects == (False if people == "known" else None)


def test_copies_under_two_subjects_are_reported_and_do_not_merge_them():
    originals = create_dataset_with_copies(0, "known")
    copies = originals.select(np.arange(0, 200, 2))
    renamed_table = copies.table.assign(subject="x" + copies.table.subject, person="x" + copies.table.person)
    table = pd.concat([originals.table, renamed_table], ignore_index=True)
    data = replace(
        originals,
        table=table,
        samples=table.path.to_numpy(object),
        perceptual_hashes=np.concatenate([originals.perceptual_hashes, copies.perceptual_hashes]),
    )
    plan = plan_splits(data, folds="loso")
    assert len(plan.splits) == 20
    assert any("copy under another subject" in note for note in plan.notes)
    assert not any(shares_copy(data.samples[split.train], data.samples[split.test]) for split in plan.splits)


@pytest.fixture(scope="module")
def clips(demo):
    """Four synthetic speakers, each with two takes of three emotions."""
    data = demo("speech")
    table = data.table[data.table.label.isin(CLASSES) & data.table.subject.isin(np.unique(data.subjects)[:4])]
    table = table.assign(
        speaker=pd.factorize(table.subject)[0] + 1, take=table.groupby(["subject", "label"]).cumcount() + 1
    )
    return list(table[table["take"] <= 2].reset_index(drop=True).itertuples())


def write_clips(clips, get_path, gain=1):
    for clip in clips:
        path = Path(get_path(clip))
        path.parent.mkdir(parents=True, exist_ok=True)
        waveform, rate = soundfile.read(clip.path)
        soundfile.write(path, gain * waveform, rate)


def write_manifest(path, clips, get_subject):
    rows = [(clip.path, clip.label, get_subject(clip)) for clip in clips]
    pd.DataFrame(rows, columns=["path", "label", "subject"]).to_csv(path, index=False)


def get_ravdess_name(clip):
    return f"03-01-0{3 + CLASSES.index(clip.label)}-01-01-0{clip.take}-0{clip.speaker}.wav"


def evaluate_with_recording(data):
    """Return the study, and the (training samples, test samples) of each call that predicts several samples."""
    calls = []
    study = emospike.evaluate(data, RecordingClassifier(calls))
    return study, [(train, test) for train, test in calls if len(test) > 1]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda clip: f"{clip.speaker:0{clip.take}}",
        lambda clip: unicodedata.normalize(["NFC", "NFD"][clip.take - 1], f"é{clip.speaker}"),
    ],
)
def test_two_spellings_of_a_name_give_the_same_folds_as_one(spelling, clips, cli):
    write_manifest("consistent.csv", clips, lambda clip: clip.speaker)
    write_manifest("spelled.csv", clips, spelling)
    study, actual = evaluate_with_recording("spelled.csv")
    _, expected = evaluate_with_recording("consistent.csv")
    assert actual == expected
    assert len(expected) == 4
    assert study.results[0]["shares_subjects"] is False


def test_quieter_copies_stay_with_their_originals_and_their_directories_are_not_people(clips, cli):
    write_clips(clips, lambda clip: f"data/original/{clip.label}/{clip.Index}.wav")
    write_clips(clips, lambda clip: f"data/augmented/{clip.label}/quiet{clip.Index}.wav", gain=0.8)
    study, calls = evaluate_with_recording("data")
    assert study.results[0]["shares_subjects"] is None
    assert study.results[0]["n_test"] == 48
    for train, test in calls:
        train_originals = {Path(path).stem.removeprefix("quiet") for path in train}
        assert not any(Path(path).stem.removeprefix("quiet") in train_originals for path in test)


def test_directories_of_days_leave_shares_subjects_unknown(clips, cli):
    write_clips(clips, lambda clip: f"days/{clip.label}/day{clip.take}/{clip.Index}.wav")
    study, _ = evaluate_with_recording("days")
    assert study.results[0]["shares_subjects"] is None
    assert leakage.UNKNOWN_SUBJECTS_NOTE in study.notes


def test_a_repeating_prefix_stays_in_one_split_and_is_noted(clips, cli):
    write_clips(clips, lambda clip: f"named/{clip.label}/P0{clip.speaker}_{clip.Index}.wav")
    study, calls = evaluate_with_recording("named")
    assert len(calls) == 4
    assert all(len({Path(path).name[:3] for path in test}) == 1 for _, test in calls)
    assert "P01" in study.notes[0]
    assert study.results[0]["shares_subjects"] is None
    command = ["eval", "named", "--model", "svm", "--json", "--subjects"]
    assert cli(*command, r"P\d+")["results"][0].items() >= {"protocol": "subjects", "shares_subjects": False}.items()
    assert cli(*command, "none")["results"][0].items() >= {"protocol": "stratified", "shares_subjects": None}.items()


def test_custom_classes_and_splits_keep_the_actors_of_a_corpus_apart(clips, cli):
    def get_valence(clip):
        return "positive" if clip.label == "happiness" else "negative"

    write_clips(
        clips,
        lambda clip: f"disjoint/{['train', 'test'][clip.speaker == 4]}/{get_valence(clip)}/{get_ravdess_name(clip)}",
    )
    write_clips(
        clips, lambda clip: f"leaky/{['train', 'test'][clip.take == 2]}/{get_valence(clip)}/{get_ravdess_name(clip)}"
    )
    for data, protocol in [("disjoint", "official"), ("leaky", "subjects")]:
        (row,) = cli("train", data, "--model", "svm", "--json")["results"]
        assert (row["protocol"], row["shares_subjects"], row["classes"]) == (protocol, False, ["negative", "positive"])


def test_two_corpora_of_the_same_people_are_scored_on_unseen_people_only(clips, cli):
    for take in (1, 2):
        visit = [clip for clip in clips if clip.take == take]
        write_manifest(f"visit{take}.csv", visit, lambda clip: f"actor{clip.speaker}")
        write_clips(visit, lambda clip: f"take{clip.take}/{get_ravdess_name(clip)}")
    speakers = {clip.path: clip.speaker for clip in clips} | {get_ravdess_name(clip): clip.speaker for clip in clips}

    def get_speakers(paths):
        return {speakers.get(path) or speakers[Path(path).name] for path in paths}

    for first, second in [("visit1.csv", "visit2.csv"), ("take1", "take2")]:
        calls = []
        study = emospike.cross_evaluate([first, second], RecordingClassifier(calls))
        assert [(row["n_test"], row["shares_subjects"]) for row in study.results] == [(12, False)] * 2
        for train, test in calls:
            assert get_speakers(train).isdisjoint(get_speakers(test))
        run = cli("train", first, "--model", "svm", "--json")["run"]
        evaluation = cli("eval", second, "--run", run, "--json")
        held_out = set(pd.read_csv(f"{run}/predictions.csv").subject)
        scored = set(pd.read_csv(f"{evaluation['run']}/predictions.csv").subject)
        assert scored == held_out
        assert len(scored) == 1
        assert evaluation["results"][0]["shares_subjects"] is False


def test_equal_numbers_in_two_known_corpora_are_different_people(clips, cli):
    write_clips([clip for clip in clips if clip.speaker < 3], lambda clip: f"one/{get_ravdess_name(clip)}")
    other_clips = [clip for clip in clips if clip.speaker >= 3]
    emodb_codes = dict(zip(CLASSES, "WFT", strict=True))
    write_clips(other_clips, lambda clip: f"other/0{clip.speaker - 2}a0{clip.take}{emodb_codes[clip.label]}a.wav")
    write_manifest("named.csv", other_clips, lambda clip: f"name{clip.speaker}")
    calls = []
    study = emospike.cross_evaluate(["one", "other"], RecordingClassifier(calls))
    assert {len(train) for train, _ in calls} == {12}
    assert study.results[0]["shares_subjects"] is False
    assert emospike.cross_evaluate(["one", "named.csv"], RecordingClassifier([])).results[0]["shares_subjects"] is None
