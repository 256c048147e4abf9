import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from interval_coverage import Population, measure_coverage
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, confusion_matrix

from emospike.data.corpora.see import parse_sequence_name
from emospike.data.labels import normalise_label
from emospike.evaluation import metrics


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(*[st.sampled_from("abcd")] * 3), min_size=1, max_size=60))
def test_scores_match_scikit_learn(rows):
    table = pd.DataFrame(rows, columns=["label", "predicted", "unit"]).reset_index(names="sample")
    scores = metrics.compute_detailed_scores(table)
    assert scores["uar"] == pytest.approx(balanced_accuracy_score(table.label, table.predicted))
    assert scores["war"] == pytest.approx(accuracy_score(table.label, table.predicted))
    assert scores["confusion"] == confusion_matrix(table.label, table.predicted).tolist()


def test_scores_reproduce_the_tables_of_the_seen_paper(real):
    predictions = pd.read_csv(real / "see_predictions_e4s3.csv").melt("sequence", value_name="predicted")
    table = predictions.join(pd.DataFrame(map(parse_sequence_name, predictions.sequence)))
    table[["label", "predicted"]] = table[["label", "predicted"]].map(normalise_label)
    assert round(100 * metrics.compute_scores(table)["uar"], 1) == 84.1
    is_young = table.age.astype(int) <= 23
    groups = [table, table[table.sex == "man"], table[table.sex == "woman"], table[is_young], table[~is_young]]
    assert [round(100 * metrics.compute_scores(group)["war"], 1) for group in groups] == [83.6, 82.0, 86.2, 83.6, 83.7]


@pytest.mark.parametrize(
    ("population", "person_count"),
    [
        (Population(0, 1, 60, 0), 3),
        (Population(2.5, 1, 12, 1), 5),
        (Population(0, 1, 60, 1), 10),
        (Population(2.5, 0, 1, 0), 300),
    ],
)
def test_intervals_have_95_percent_coverage(population, person_count):
    coverage, _ = measure_coverage(population, person_count, draw_count=200)
    assert coverage.min() >= 0.925


@pytest.fixture
def ten_people():
    """Predictions for ten people with 100 samples each. Five people's are all correct, and the others' all wrong."""
    samples = np.arange(1000)
    people = samples // 100
    return pd.DataFrame({"label": "a", "predicted": np.where(people % 2, "a", "b"), "sample": samples, "unit": people})


def test_interval_width_depends_on_the_person_count(ten_people):
    low, high = metrics.compute_intervals(ten_people)["war_interval"]
    assert 0.1 < low < 0.2
    assert 0.8 < high < 0.9


@pytest.mark.parametrize("repeat_count", [1, 3])
def test_independent_samples_get_the_exact_binomial_interval(ten_people, repeat_count):
    table = pd.concat([ten_people.assign(unit=ten_people["sample"])] * repeat_count)
    expected = binomtest(500, 1000).proportion_ci()
    assert metrics.compute_intervals(table)["war_interval"] == pytest.approx(expected, abs=0.001)


def test_two_people_get_no_interval(ten_people):
    table = ten_people.assign(unit=ten_people["unit"] % 2)
    assert metrics.compute_intervals(table) == {"uar_interval": None, "war_interval": None}


def test_a_perfect_score_has_an_interval_of_nonzero_width(ten_people):
    low, _ = metrics.compute_intervals(ten_people.assign(predicted="a"))["uar_interval"]
    assert low < 0.999


@pytest.mark.parametrize(("unit", "method"), [(list("abcdefgh"), "Wilcoxon"), (range(8), "McNemar"), ("a", "McNemar")])
def test_eight_wins_out_of_eight_give_the_sign_test_p_value(unit, method):
    correct = pd.concat([pd.DataFrame({"label": "a", "predicted": "a", "unit": unit, "sample": range(8)})] * 2)
    comparison = metrics.compare_predictions(correct, correct.assign(predicted="b"))
    assert comparison["method"] == method
    assert comparison["p"] == pytest.approx(2 / 2**8)
    assert metrics.compare_predictions(correct, correct)["p"] == 1


def test_macro_f1_counts_a_refusal_as_a_miss_and_not_as_a_class():
    table = pd.DataFrame({"label": ["a", "a", "b", "b"], "predicted": ["a", metrics.REFUSED_LABEL, "a", "b"]})
    assert metrics.compute_macro_f1(table) == pytest.approx((1 / 2 + 2 / 3) / 2)


def test_holms_correction_scales_each_p_value_by_its_rank_and_keeps_their_order():
    assert metrics.adjust_p_values([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert metrics.adjust_p_values([0.6, 0.7]) == [1, 1]
    assert metrics.adjust_p_values([]) == []
