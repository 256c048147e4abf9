from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emospike_cli import options, output

if TYPE_CHECKING:
    from emospike.evaluation.results import Study


@click.command("eval")
@click.argument("data")
@options.model_options
@click.option("--run", type=click.Path(path_type=Path), help="Score this saved model, and train nothing.")
@options.protocol
@options.folds
@options.test_options
@options.execution_options
@options.out
@options.as_json
def command(data: str, run: Path | None, out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Cross-validate models on unseen subjects, with intervals and paired tests."""
    import emospike

    test_arguments = options.pop_arguments(arguments, "protocol", "noise", "lesion", "by")
    test_arguments["out"] = out or options.get_default_directory([data])
    test_arguments["command"] = options.get_command_line()
    job_arguments = options.pop_arguments(arguments, "folds", "seeds", "scheduler")
    with output.show_progress():
        if run is None:
            (dataset,), models, seed = options.prepare_study([data], **arguments)
            study = emospike.evaluate(dataset, models, seed=seed, **test_arguments, **job_arguments)
        else:
            has_settings = any(arguments[key] for key in ("preset", "config", "assignments", "start"))
            if has_settings or job_arguments["folds"] or job_arguments["seeds"] > 1:
                raise click.UsageError("--run scores a model as saved, so it takes no settings, --from, folds or seeds")
            study = _evaluate_run(data, run, arguments, test_arguments)
    output.print_study(study, as_json)


def _evaluate_run(data: str, run: Path, arguments: dict[str, Any], test_arguments: dict[str, Any]) -> "Study":
    """Score the model saved in `run` on `data`. `arguments` holds the values of `options.model_options`."""
    from emospike.data.loading import load_dataset
    from emospike.evaluation.ranges import add_range_columns
    from emospike.evaluation.saved_models import evaluate_saved

    model = options.load_model(run, arguments["device"], arguments["models"])
    modality = arguments["modality"] or model.modality_
    dataset = load_dataset(data, options.split_list(arguments["classes"]), modality, arguments["subjects"])
    dataset = add_range_columns(dataset, test_arguments["by"])
    return evaluate_saved(dataset, run, model, seed=arguments["seed"] or 0, **test_arguments)
