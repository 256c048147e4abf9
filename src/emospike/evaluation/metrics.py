"""Scores, confidence intervals and paired tests.

Each function takes a table of predictions with these columns:

- `label` and `predicted`: the true and the predicted class.
- `sample`: an identifier that is the same for a sample's copies and for its repeated tests.
- `unit`: the statistically independent unit, which is the person or, if there are no people, the sample.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import scipy.stats

from emospike.evaluation.results_schema import DetailedScores, Intervals, PairedTest, Scores

# The `predicted` value of a sample with no face or speech. It is never a class, so it counts as an error.
REFUSED_LABEL = ""
# The probability in each tail of a 95% interval.
TAIL_PROBABILITY = 0.025
# Two people can score the same by chance, and then nothing shows how much people differ.
MIN_UNIT_COUNT = 3
CALIBRATION_BIN_COUNT = 10

# Indices on axis 1 of the array that `_count_by_unit` returns.
_CORRECT = 0
_TOTAL = 1


def compute_scores(table: pd.DataFrame) -> Scores:
    """Return the UAR (the mean recall of the classes present) and WAR (the accuracy) of `table`, as fractions."""
    is_correct = _mark_correct(table)
    recall = is_correct.groupby(table["label"]).mean()
    return {"uar": float(recall.mean()), "war": float(is_correct.mean())}


def compute_detailed_scores(table: pd.DataFrame) -> DetailedScores:
    """Return the scores of `table` with their intervals, each class's recall, and the confusion matrix."""
    classes = sorted({*table["label"], *table["predicted"]} - {REFUSED_LABEL})
    confusion = pd.crosstab(table["label"], table["predicted"]).reindex(index=classes, columns=classes, fill_value=0)
    recall = _mark_correct(table).groupby(table["label"]).mean()
    return {
        **compute_scores(table),
        **compute_intervals(table),
        "macro_f1": compute_macro_f1(table),
        "classes": classes,
        "recall": recall.to_dict(),
        "confusion": confusion.to_numpy().tolist(),
        "refused": int((table["predicted"] == REFUSED_LABEL).sum()),
        "calibration_error": compute_calibration_error(table),
    }


def compute_macro_f1(table: pd.DataFrame) -> float:
    """Return the mean F1 score of the classes present among the labels of `table`."""
    from sklearn.metrics import f1_score

    return float(f1_score(table["label"], table["predicted"], labels=table["label"].unique(), average="macro"))


def compute_calibration_error(table: pd.DataFrame) -> float | None:
    """Return the mean gap between confidence and accuracy, over ten equal-width bins of the `confidence` column.

    The result is None if `table` has no confidences.
    """
    if "confidence" not in table:
        return None
    table = table.dropna(subset="confidence")
    if table.empty:
        return None
    gaps = table["confidence"] - _mark_correct(table)
    bins = (table["confidence"] * CALIBRATION_BIN_COUNT).astype(int).clip(upper=CALIBRATION_BIN_COUNT - 1)
    return float(gaps.groupby(bins).sum().abs().sum() / len(table))


def compute_intervals(table: pd.DataFrame) -> Intervals:
    """Return 95% intervals for UAR and WAR on new units. They are None if `table` has under `MIN_UNIT_COUNT` units."""
    counts = _count_by_unit(table)
    if len(counts) < MIN_UNIT_COUNT:
        return {"uar_interval": None, "war_interval": None}
    class_sizes = table.groupby("label")["sample"].nunique().to_numpy()
    balanced_sample_count = len(class_sizes) ** 2 / (1 / class_sizes).sum()
    return {
        "uar_interval": _compute_interval(_compute_uar, counts, balanced_sample_count),
        "war_interval": _compute_interval(_compute_war, counts, class_sizes.sum()),
    }


def compare_predictions(first: pd.DataFrame, second: pd.DataFrame) -> PairedTest:
    """Test whether two models differ, from their predictions `first` and `second` for the same rows.

    With several people, this is Wilcoxon's signed-rank test on each person's UAR. Otherwise it is McNemar's exact
    test on the samples.
    """
    uar_difference = compute_scores(first)["uar"] - compute_scores(second)["uar"]
    has_several_people = first["unit"].nunique() > 1 and not first["unit"].equals(first["sample"])
    if has_several_people:
        return {"uar_difference": uar_difference, "method": "Wilcoxon", "p": _compute_wilcoxon_p(first, second)}
    return {"uar_difference": uar_difference, "method": "McNemar", "p": _compute_mcnemar_p(first, second)}


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` after Holm's step-down correction, which bounds the probability of any false positive."""
    order = np.argsort(p_values)
    remaining_counts = np.arange(len(p_values), 0, -1)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(remaining_counts * np.sort(p_values))
    return adjusted.clip(max=1).tolist()


def _compute_wilcoxon_p(first: pd.DataFrame, second: pd.DataFrame) -> float:
    differences = np.round(_compute_uar(_count_by_unit(first)) - _compute_uar(_count_by_unit(second)), 12)
    if not differences.any():
        return 1.0
    return float(scipy.stats.wilcoxon(differences).pvalue)


def _compute_mcnemar_p(first: pd.DataFrame, second: pd.DataFrame) -> float:
    # Each sample counts once, however many seeds and holdouts it was tested in.
    first_correct = _mark_correct(first.drop_duplicates("sample")).to_numpy()
    second_correct = _mark_correct(second.drop_duplicates("sample")).to_numpy()
    discordant_count = int((first_correct != second_correct).sum())
    if not discordant_count:
        return 1.0
    first_only_count = int((first_correct & ~second_correct).sum())
    return float(scipy.stats.binomtest(first_only_count, discordant_count).pvalue)


def _compute_interval(
    compute_score: Callable[[np.ndarray], np.ndarray], counts: np.ndarray, sample_count: float
) -> list[float]:
    """Return Korn and Graubard's interval: the exact binomial interval for an effective sample size.

    That size is the number of independent samples that would give the score's jackknife variance over units, at most
    `sample_count`. It is reduced further when few units leave that variance uncertain.
    """
    total_counts = counts.sum(axis=0, keepdims=True)
    estimate = float(compute_score(total_counts)[0])
    variance = (len(counts) - 1) * np.mean((compute_score(total_counts - counts) - estimate) ** 2)
    effective_size = min(sample_count, estimate * (1 - estimate) / variance) if variance > 0 else sample_count

    # A unit that holds most of the samples counts as most of the evidence, however many other units there are.
    unit_sizes = counts[:, _TOTAL].sum(axis=1)
    degrees_of_freedom = max(unit_sizes.sum() ** 2 / (unit_sizes**2).sum() - 1, 1)
    normal_quantile = scipy.stats.norm.ppf(TAIL_PROBABILITY)
    t_quantile = scipy.stats.t.ppf(TAIL_PROBABILITY, degrees_of_freedom)
    effective_size *= (normal_quantile / t_quantile) ** 2

    successes = effective_size * estimate
    failures = effective_size * (1 - estimate)
    low = scipy.stats.beta.ppf(TAIL_PROBABILITY, successes, failures + 1) if successes else 0
    high = scipy.stats.beta.isf(TAIL_PROBABILITY, successes + 1, failures) if failures else 1
    return [float(low), float(high)]


def _mark_correct(table: pd.DataFrame) -> pd.Series:
    return table["label"] == table["predicted"]


def _count_by_unit(table: pd.DataFrame) -> np.ndarray:
    """Return the numbers of correct and of all predictions, with shape (units, 2, classes)."""
    unit_indices, units = pd.factorize(table["unit"], sort=True)
    class_indices, classes = pd.factorize(table["label"], sort=True)
    counts = np.zeros((len(units), 2, len(classes)))
    np.add.at(counts, (unit_indices, _CORRECT, class_indices), _mark_correct(table).to_numpy())
    np.add.at(counts, (unit_indices, _TOTAL, class_indices), 1)
    return counts


def _compute_uar(counts: np.ndarray) -> np.ndarray:
    totals = counts[:, _TOTAL]
    recall = counts[:, _CORRECT] / np.maximum(totals, 1)
    return recall.sum(axis=1) / (totals > 0).sum(axis=1)


def _compute_war(counts: np.ndarray) -> np.ndarray:
    return counts[:, _CORRECT].sum(axis=1) / counts[:, _TOTAL].sum(axis=1)
