"""Annotators' votes as soft labels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import emospike
from emospike import EmospikeError
from emospike.data.corpora.ferplus import VOTE_COLUMNS, _tally_votes
from emospike.data.votes import get_votes, normalize_votes
from emospike.models.gradient import training_step
from tiny import tiny


def test_ferplus_rows_carry_the_votes_for_each_class():
    counts = [[1, 6, 0, 0, 0, 0, 0, 0, 3, 0], [7, 2, 1, 0, 0, 0, 0, 0, 0, 0]]
    table = pd.DataFrame([_tally_votes(dict(zip(VOTE_COLUMNS, map(str, row), strict=True)), None) for row in counts])
    assert table["label"].tolist() == ["happiness", "neutral"]
    assert get_votes(table.astype(str)).tolist() == [[6, 1], [2, 7]]


def test_a_row_with_empty_votes_or_an_edited_label_keeps_its_label():
    table = pd.DataFrame(
        {"label": ["anger", "fear", "fear"], "Votes Angry": ["3", "NA", "4"], "votes_fear": ["1", None, "1"]}
    )
    assert normalize_votes(get_votes(table), np.array([0, 1, 1]), 2).tolist() == [[0.75, 0.25], [0, 1], [0, 1]]
    assert get_votes(table[["label"]]) is None


@pytest.mark.parametrize("cell", ["many", "-1", "inf"])
def test_an_invalid_count_is_named(cell):
    with pytest.raises(EmospikeError, match=f"votes_fear: '{cell}'"):
        get_votes(pd.DataFrame({"label": ["fear"], "votes_fear": [cell]}))


def test_fit_rejects_votes_that_it_cannot_use(demo):
    data = demo("faces").select(np.arange(20))
    with pytest.raises(EmospikeError, match="svm can't learn from votes"):
        tiny("svm", "faces").fit(data.samples, data.labels, votes=np.ones((20, len(data.classes))))
    with pytest.raises(EmospikeError, match=r"votes has shape \(20, 1\)"):
        tiny("lif", "faces").fit(data.samples, data.labels, votes=np.ones((20, 1)))


def test_a_study_trains_on_each_samples_votes(demo, monkeypatch):
    data = demo("faces").with_classes(["anger", "fear"])
    is_anger = data.labels == "anger"
    data = replace(
        data, table=data.table.assign(votes_anger=np.where(is_anger, 3, 2), votes_fear=np.where(is_anger, 1, 8))
    )
    batches = []
    compute_target_weights = training_step.compute_target_weights

    def record_batch(*arguments):
        batches.append(compute_target_weights(*arguments))
        return batches[-1]

    monkeypatch.setattr(training_step, "compute_target_weights", record_batch)
    emospike.evaluate(data, [tiny("lif", "faces", label_smoothing=0, balance=0, noisy_copies=1)], folds=2)
    weights = np.concatenate(batches)
    assert set((weights[:, 0] / weights.sum(axis=1)).astype(float).round(3)) == {0.75, 0.2}
