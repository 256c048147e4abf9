"""Train one model, score it on a held-out part, and save it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from emospike.data.dataset import Dataset
from emospike.errors import EmospikeError
from emospike.evaluation.conditions import list_conditions
from emospike.evaluation.experiment import Experiment, filter_usable_samples, require_classes
from emospike.evaluation.jobs import compute_model_digest, describe_model
from emospike.evaluation.protocols import plan_holdout
from emospike.evaluation.results import Study
from emospike.evaluation.results_schema import GridPoint
from emospike.models.base import EmotionClassifier
from emospike.models.sklearn_adapter import UNSAVABLE_MESSAGE
from emospike.serialization.run_directory import TrainingDirectory
from emospike.utils.cache import hash_json


def train_model(
    data: Dataset,
    name: str,
    model: EmotionClassifier,
    out: Path,
    *,
    protocol: str | None = None,
    holdout: float | None = None,
    noise: Iterable[str] = (),
    seed: int = 0,
    resume: bool = False,
    force: bool = False,
    command: str | None = None,
) -> Study:
    """Fit `model` on part of `data`, score it on the rest as `name`, and save both in the directory `out`.

    `holdout` is the fraction to test on, and may be 0. `resume` continues the same run in `out`, and `force` replaces
    whatever run is there.
    """
    model = model.adapt_to(list(data.samples), data.modality)
    conditions = list_conditions(noise, (), data.modality)
    if holdout == 0 and not model.savable:
        raise EmospikeError(f"holdout 0: leaves nothing, as {name} {UNSAVABLE_MESSAGE}")
    if holdout == 0 and len(conditions) > 1:
        raise EmospikeError("holdout 0: leaves no test to add noise to")
    options = protocol, holdout, conditions, seed
    directory = open_training_directory(out, data, {name: model}, options, resume=resume, force=force)
    if directory.is_finished():
        return Study.load(out)
    warn_if_unsavable(name, model)
    plan = plan_holdout(filter_usable_samples(require_classes(data), [model]), protocol, seed, holdout)
    experiment = Experiment.from_plan({name: model}, plan, conditions=conditions, seed=seed, measure_cost=False)
    with directory.lock_run():
        return run_and_save(experiment, directory, scheduler=None, command=command)


def open_training_directory(
    path: Path,
    data: Dataset,
    models: Mapping[str, EmotionClassifier],
    options: tuple[object, ...],
    *,
    resume: bool,
    force: bool,
) -> TrainingDirectory:
    """Return the run directory at `path`, identified by a digest of `data`, `models` and the JSON values `options`."""
    model_digests = [compute_model_digest(model, data.modality) for model in models.values()]
    descriptions = [describe_model(model, data.modality) | {"own_code": None} for model in models.values()]
    run_digest = hash_json(data.compute_digest(), model_digests, descriptions, options)
    has_user_code = None in model_digests
    return TrainingDirectory(path, run_digest, has_user_code, resume, force)


def warn_if_unsavable(name: str, model: EmotionClassifier) -> None:
    """Log a warning about `name` if `model` can't be saved."""
    if not model.savable:
        logging.getLogger(__name__).warning(_format_unsavable_note(name))


def run_and_save(
    experiment: Experiment,
    directory: TrainingDirectory,
    scheduler: str | None,
    command: str | None,
    grid: Sequence[GridPoint] = (),
) -> Study:
    """Run a one-model `experiment`, and save its model and results in `directory`, which the caller has locked.

    `command` and a sweep's `grid` are stored with the results.
    """
    ((name, model),) = experiment.models.items()
    study = replace(experiment, model_subdirectory=directory.staging_subdirectory).run(directory.path, scheduler)
    weights = directory.install_staged_model(name in study.examples)
    study = replace(study, identity=directory.run_digest, weights=weights, command=command, grid=list(grid))
    if weights:
        study.examples[name]["folder"] = "."
    elif not model.savable:
        study.notes.append(_format_unsavable_note(name))
    study.save(directory.path)
    return study


def _format_unsavable_note(name: str) -> str:
    return f"{name} {UNSAVABLE_MESSAGE}. This run has its scores, but no model to predict with."
