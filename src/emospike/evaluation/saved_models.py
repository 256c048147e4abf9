"""Score a saved model on the samples and people that it was not trained on."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from emospike.configuration.model_factory import get_model_label
from emospike.data.dataset import Dataset
from emospike.errors import EmospikeError
from emospike.evaluation import leakage
from emospike.evaluation.conditions import list_conditions
from emospike.evaluation.experiment import Experiment, Trial, filter_encodable_samples
from emospike.evaluation.protocols import get_official_split, has_official_split
from emospike.evaluation.results import Study
from emospike.evaluation.studies import run_study
from emospike.models.base import EmotionClassifier
from emospike.serialization.run_directory import DirectoryPath
from emospike.serialization.training_record import TrainingRecord

NO_RECORD_NOTE = (
    "The directory doesn't say what the model was trained on, so these scores may include its training samples."
)


def evaluate_saved(
    data: Dataset,
    run: Path,
    model: EmotionClassifier,
    *,
    protocol: str | None = None,
    noise: Iterable[str] = (),
    lesion: Iterable[str] = (),
    by: Sequence[str] = (),
    seed: int = 0,
    out: DirectoryPath = None,
    command: str | None = None,
) -> Study:
    """Score `model`, which was loaded from the directory `run`, on `data`.

    The samples and people that it was trained on are excluded, and so are the classes that it doesn't have.
    """
    model.require_classes()
    if data.modality != model.modality_:
        raise EmospikeError(f"{data.name}: holds {data.modality}, but {run} is a model for {model.modality_}")
    if protocol not in (None, "official", "subjects"):
        raise EmospikeError(f"protocol {protocol}: it retrains on each split, so it can't score a saved model")
    conditions = list_conditions(noise, lesion, data.modality)

    record = model.training_
    data, notes, shares_subjects = _select_test_samples(leakage.add_group_columns(data), record, protocol)
    unknown_classes = sorted(set(data.classes) - set(map(str, model.classes_)))
    if unknown_classes:
        notes.append(f"Dropped classes that the model doesn't know: {', '.join(unknown_classes)}.")
        data = data.select(np.flatnonzero(~np.isin(data.labels, unknown_classes)))
    if not len(data):
        raise EmospikeError(f"{data.name}: nothing is left to test {run} on. {' '.join(notes)}")
    notes += leakage.get_subject_notes(shares_subjects) if record else [NO_RECORD_NOTE]

    test = filter_encodable_samples(data, model.front_end_)
    experiment = Experiment(
        models={get_model_label(model): model},
        trials=[Trial(None, [test], [shares_subjects])],
        protocol=protocol or "saved",
        notes=notes,
        conditions=conditions,
        by=by,
        seed=seed,
        trained_on=record.data if record and record.data else str(run),
    )
    return run_study(experiment, out, scheduler=None, command=command)


def _select_test_samples(
    data: Dataset, record: TrainingRecord | None, protocol: str | None
) -> tuple[Dataset, list[str], bool | None]:
    """Return the samples to test on, notes on that selection, and whether they share subjects with `record`."""
    record = record or TrainingRecord(subjects=[], people=[], digests=[])
    overlap = leakage.find_overlap(data, record)
    notes = []
    is_candidate = np.ones(len(data), bool)
    trained_on_this_split = record.protocol == "official" and overlap.copies.any() and has_official_split(data)
    if protocol == "official" or (protocol is None and trained_on_this_split):
        split, test_part = get_official_split(data)
        is_candidate = np.isin(np.arange(len(data)), split.test)
        notes.append(f"Tested on the corpus's own {test_part} part.")
    # People who were trained on are tested only if the user explicitly asks for the official split.
    is_excluded = overlap.copies if protocol == "official" else overlap.mask
    excluded_count = (is_candidate & is_excluded).sum()
    if excluded_count:
        notes.append(
            f"Left out {excluded_count} samples that the model was trained on, their copies, or their people's."
        )
    rows = np.flatnonzero(is_candidate & ~is_excluded)
    return data.select(rows), notes, overlap.shares_subjects(rows)
