"""The results of a study, and their files: `results.json` and `predictions.csv`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from emospike.evaluation import metrics
from emospike.evaluation.results_schema import (
    DOCUMENT_KEYS,
    Comparison,
    FoldScores,
    GroupScores,
    Result,
    ResultsDocument,
    Setup,
    validate_results,
)
from emospike.serialization.documents import RESULTS_FILE, read_document
from emospike.serialization.run_directory import write_results
from emospike.utils.csv_output import format_csv


class ResultKey(NamedTuple):
    """The values that identify one result of a study."""

    model: str
    train: str
    test: str
    protocol: str
    noise: str | None
    lesion: str | None

    @property
    def setup(self) -> Setup:
        """All the values but `model`."""
        return Setup(train=self.train, test=self.test, protocol=self.protocol, noise=self.noise, lesion=self.lesion)


@dataclass
class Study(ResultsDocument):
    """The contents of `results.json`, with the table of `predictions` and the `run_directory`.

    `results` has a row for each model, pair of corpora and condition. Scores are fractions.
    """

    run_directory: Path | None = None
    predictions: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """The key, UAR, WAR, test size and macro-F1 of each result."""
        return pd.DataFrame(self.results, columns=[*ResultKey._fields, "uar", "war", "n_test", "macro_f1"])

    def to_document(self) -> dict[str, Any]:
        """Return the contents of `results.json` as a dictionary."""
        return {key: getattr(self, key) for key in DOCUMENT_KEYS}

    def save(self, directory: Path) -> None:
        """Write `results.json` and `predictions.csv` in `directory`."""
        predictions_csv = format_csv(self.predictions.drop(columns=["unit", "sample"]))
        write_results(directory, self.to_document(), predictions_csv.encode(errors="backslashreplace"))
        self.run_directory = directory

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read and validate `results.json` in `directory`. `predictions` is left empty."""
        path = directory / RESULTS_FILE
        document = read_document(path)
        validate_results(document, path)
        return cls(**{key: document[key] for key in DOCUMENT_KEYS if key in document}, run_directory=directory)


def create_result(
    key: ResultKey,
    predictions: pd.DataFrame,
    group_columns: Mapping[str, str],
    shares_subjects: bool | None,
    synthetic: bool,
) -> Result:
    """Score one table of `predictions`. `group_columns` maps each `--by` name to its column in that table."""
    repeat_uars = [metrics.compute_scores(rows)["uar"] for _, rows in predictions.groupby(["seed", "repeat"])]
    repeat_count = len(repeat_uars)
    return {
        "model": key.model,
        **key.setup,
        "n_test": round(len(predictions) / repeat_count),
        **metrics.compute_detailed_scores(predictions),
        "repeats": repeat_uars,
        "folds": _score_folds(predictions),
        "by": {name: _score_groups(predictions, column, repeat_count) for name, column in group_columns.items()},
        "shares_subjects": shares_subjects,
        "synthetic": synthetic,
    }


def compare_models(predictions: Mapping[ResultKey, pd.DataFrame]) -> list[Comparison]:
    """Run a paired test on each two tables of `predictions` whose keys differ only in the model."""
    comparisons: list[Comparison] = []
    for first, second in combinations(predictions, 2):
        if first.setup == second.setup:
            paired_test = metrics.compare_predictions(predictions[first], predictions[second])
            comparisons.append({"models": [first.model, second.model], **first.setup, **paired_test})
    adjusted_p_values = metrics.adjust_p_values([comparison["p"] for comparison in comparisons])
    for comparison, p_holm in zip(comparisons, adjusted_p_values, strict=True):
        comparison["p_holm"] = p_holm
    return comparisons


def concatenate_predictions(predictions: Mapping[ResultKey, pd.DataFrame]) -> pd.DataFrame:
    """Return all the tables of `predictions` as one, with a column for each field of their keys."""
    if not predictions:
        return pd.DataFrame(columns=["path", "label", "predicted", "unit", "sample"])
    return pd.concat([table.assign(**key._asdict()) for key, table in predictions.items()])


def _score_folds(predictions: pd.DataFrame) -> list[FoldScores]:
    scores: list[FoldScores] = []
    for (seed, repeat, fold), rows in predictions.groupby(["seed", "repeat", "fold"]):
        scores.append(
            {
                "seed": int(seed),
                "repeat": int(repeat),
                "fold": int(fold),
                "n_test": len(rows),
                **metrics.compute_scores(rows),
                "macro_f1": metrics.compute_macro_f1(rows),
            }
        )
    return scores


def _score_groups(predictions: pd.DataFrame, column: str, repeat_count: int) -> dict[str, GroupScores]:
    scores: dict[str, GroupScores] = {}
    for value, rows in predictions.groupby(column):
        scores[value] = {
            **metrics.compute_scores(rows),
            **metrics.compute_intervals(rows),
            "n_test": round(len(rows) / repeat_count),
        }
    return scores
