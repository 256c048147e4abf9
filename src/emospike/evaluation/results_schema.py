"""The one definition of `results.json`.

The code that writes the file builds these types, and `validate_results` checks a file against the same types. Keys
that are `NotRequired` may be missing from a saved file, and unknown keys are allowed. Scores are fractions.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from emospike.errors import EmospikeError
from emospike.serialization.documents import validate_document

# The lower and upper bound of a 95% interval.
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


class Scores(TypedDict):
    uar: float
    war: float


class Intervals(TypedDict):
    uar_interval: Interval | None
    war_interval: Interval | None


class IntervalScores(Scores, Intervals):
    """UAR and WAR with their intervals."""


class GroupScores(IntervalScores):
    """The scores of the samples with one value of a `--by` column."""

    n_test: int


class FoldScores(Scores):
    """The scores of one fitted model on its own test samples. `fold` counts from 0 within a seed and repeat."""

    seed: int
    repeat: int
    fold: int
    n_test: int
    macro_f1: float


class DetailedScores(IntervalScores):
    macro_f1: NotRequired[float]
    classes: list[str]
    recall: dict[str, float]
    # Rows are true classes, and columns are predicted classes.
    confusion: list[list[int]]
    # The number of predictions with no label, which are in no column of `confusion`.
    refused: NotRequired[int]
    calibration_error: NotRequired[float | None]


class Setup(TypedDict):
    """The corpora, protocol and condition of a test."""

    train: str
    test: str
    protocol: str
    noise: str | None
    lesion: str | None


class Result(Setup, DetailedScores):
    """The scores of one model in one setup."""

    model: str
    n_test: int
    # The UAR of each seed and repeat.
    repeats: NotRequired[list[float]]
    folds: NotRequired[list[FoldScores]]
    # Indexed by `--by` name, then by that column's value.
    by: dict[str, dict[str, GroupScores]]
    shares_subjects: bool | None
    synthetic: bool


class PairedTest(TypedDict):
    uar_difference: float
    method: str
    p: float


class Comparison(Setup, PairedTest):
    """A paired test of two `models` in one setup."""

    models: list[str]
    # `p` after Holm's correction for all the comparisons of the study.
    p_holm: NotRequired[float]


class Cost(TypedDict):
    """A model's cost per sample. It also has every other key that the model's `cost` method returns."""

    model: str
    train: str
    latency_ms: float
    energy_uj: NotRequired[float]
    front_end_uj: NotRequired[float]
    readout_uj: NotRequired[float]


class GridPoint(IntervalScores):
    """The inner validation scores of one combination of a sweep's settings."""

    settings: dict[str, Any]
    chosen: bool
    shares_subjects: NotRequired[bool | None]


class Example(TypedDict):
    """A fitted copy of a model, for the report to draw."""

    # The model's directory, relative to the run directory.
    folder: str
    # The path of a sample that it was tested on.
    sample: str | None


def _require_path_and_reason(entry: dict[str, str]) -> dict[str, str]:
    if not entry.keys() >= {"path", "reason"}:
        raise ValueError(f"expected the keys 'path' and 'reason', but got {sorted(entry)}")
    return entry


# An entry of `Dataset.skipped`.
SkippedFile = Annotated[dict[str, str], AfterValidator(_require_path_and_reason)]


@dataclass
class ResultsDocument:
    """The top-level keys of `results.json`, in the order in which they are written."""

    # One entry for each model, pair of corpora and condition.
    results: list[Result]
    comparisons: list[Comparison] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    grid: list[GridPoint] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[SkippedFile] = field(default_factory=list)
    # `models` and `examples` are indexed by model name.
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    examples: dict[str, Example] = field(default_factory=dict)
    # Whether the model was trained on every sample, so that `results` is empty.
    unscored: bool = False
    command: str | None = None
    # Set by `train` and `sweep`: the digest that `--resume` must match, and the file name of the scored weights.
    identity: str | None = None
    weights: str | None = None


DOCUMENT_KEYS = tuple(document_field.name for document_field in fields(ResultsDocument))


def validate_results(document: Mapping[str, Any], path: Path) -> None:
    """Raise an `EmospikeError` that names `path` unless `document` matches `ResultsDocument`."""
    validate_document(_create_validation_model(), document, path)
    if not document["results"] and not document.get("unscored"):
        raise EmospikeError(f"{path}: damaged at results (the list is empty, but `unscored` is not true)")


@cache
def _create_validation_model() -> type[BaseModel]:
    """Derive a strict pydantic model from `ResultsDocument`, on first use so that importing stays fast."""
    definitions: dict[str, Any] = {}
    for document_field in fields(ResultsDocument):
        is_required = document_field.default is MISSING and document_field.default_factory is MISSING
        # The validated copy is discarded, so None can stand for every default.
        definitions[document_field.name] = (document_field.type, ... if is_required else None)
    return create_model(ResultsDocument.__name__, __config__=ConfigDict(strict=True), **definitions)
