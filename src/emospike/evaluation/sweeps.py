"""Select the best point of a parameter grid by inner cross-validation, and test only that point."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from sklearn.base import clone

from emospike.configuration.model_factory import Models, create_named_models
from emospike.configuration.parameter_grids import expand_grid, require_distinct, to_json_value
from emospike.errors import EmospikeError
from emospike.evaluation import leakage, training
from emospike.evaluation.experiment import (
    DataSource,
    Experiment,
    adapt_models,
    as_dataset,
    filter_usable_samples,
    require_classes,
)
from emospike.evaluation.protocols import Folds, SplitPlan, plan_holdout, plan_splits
from emospike.evaluation.results import Study
from emospike.evaluation.results_schema import GridPoint, Result
from emospike.models.base import EmotionClassifier
from emospike.serialization.run_directory import DirectoryPath

DEFAULT_INNER_FOLD_COUNT = 3


def sweep(
    data: DataSource,
    grid: Mapping[str, Sequence[Any]],
    model: Models = None,
    *,
    subjects: str | None = None,
    protocol: str | None = None,
    folds: Folds = None,
    seed: int = 0,
    seeds: int = 1,
    out: DirectoryPath = None,
    force: bool = False,
    scheduler: str | None = None,
    command: str | None = None,
) -> Study:
    """Hold out a test part of `data` as `train` does, and cross-validate each point of `grid` within the rest.

    `grid` maps settings of `model` to their values. The study's `grid` has the inner scores, and its `results` has the
    test scores of the point with the best UAR. With `out`, that model is saved there, and `force` replaces another run
    in that directory. `folds` and `seeds` apply to the inner cross-validation.
    """
    data = require_classes(as_dataset(data, subjects))
    named_models = adapt_models(create_named_models(model, data.modality), data)
    if len(named_models) != 1 or not grid:
        raise EmospikeError(
            f"a sweep takes one model, and a grid of its settings; got the models {list(named_models)} "
            f"and the settings {list(grid or ())}"
        )
    ((name, base_model),) = named_models.items()
    points = expand_grid(grid)
    candidates = {str(index): clone(base_model).set_params(**point) for index, point in enumerate(points)}
    require_distinct(points, list(candidates.values()), data.modality)

    directory = None
    if out is not None:
        options = protocol, folds, seed, seeds
        directory = training.open_training_directory(Path(out), data, candidates, options, resume=True, force=force)
        if directory.is_finished():
            return Study.load(directory.path)
        training.warn_if_unsavable(name, base_model)

    outer_plan = plan_holdout(filter_usable_samples(data, candidates.values()), protocol, seed)
    inner_plan = _plan_inner_splits(outer_plan, folds, seed)
    selection_note = f"Chosen by UAR within the training part: {inner_plan.notes[0]}"
    outer_plan = replace(outer_plan, notes=[selection_note, *outer_plan.notes])
    with directory.lock_run() if directory else nullcontext():
        inner_experiment = _create_experiment(candidates, inner_plan, seed, seed_count=seeds)
        inner_results = inner_experiment.run(directory.path if directory else None, scheduler).results
        best_index = max(range(len(inner_results)), key=lambda index: inner_results[index]["uar"])
        grid_points = [
            _create_grid_point(point, result, is_chosen=index == best_index)
            for index, (point, result) in enumerate(zip(points, inner_results, strict=True))
        ]
        final_experiment = _create_experiment({name: candidates[str(best_index)]}, outer_plan, seed, seed_count=1)
        if directory:
            return training.run_and_save(final_experiment, directory, scheduler, command, grid_points)
        return replace(final_experiment.run(None, scheduler), grid=grid_points, command=command)


def _create_experiment(
    models: Mapping[str, EmotionClassifier], plan: SplitPlan, seed: int, seed_count: int
) -> Experiment:
    return Experiment.from_plan(
        models, plan, seed=seed, seed_count=seed_count, measure_cost=False, save_examples=False, compare=False
    )


def _create_grid_point(settings: Mapping[str, Any], result: Result, is_chosen: bool) -> GridPoint:
    return GridPoint(
        settings={key: to_json_value(value) for key, value in settings.items()},
        chosen=is_chosen,
        uar=result["uar"],
        war=result["war"],
        uar_interval=result["uar_interval"],
        war_interval=result["war_interval"],
        shares_subjects=result["shares_subjects"],
    )


def _plan_inner_splits(outer_plan: SplitPlan, folds: Folds, seed: int) -> SplitPlan:
    train = leakage.add_group_columns(outer_plan.data.select(outer_plan.splits[0].train))
    person_count = len(set(train.table.get(leakage.PERSON_COLUMN, ())))
    if person_count > 1:
        return plan_splits(train, "subjects", folds or min(DEFAULT_INNER_FOLD_COUNT, person_count), seed)
    if person_count == 1 and outer_plan.protocol == "subjects":
        raise EmospikeError(
            f"{train.name}: a sweep needs three subjects, to train, choose and test on; --protocol random shares them"
        )
    return plan_splits(train, "stratified", folds or DEFAULT_INNER_FOLD_COUNT, seed)
