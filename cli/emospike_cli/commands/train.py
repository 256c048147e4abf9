from pathlib import Path
from typing import Any

import click

from emospike_cli import options, output


@click.command("train")
@click.argument("data", nargs=-1)
@options.model_options
@options.protocol
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="FRACTION",
    help="The fraction of subjects to test on; 0 trains on all data, and gives no score.  [default: 0.2]",
)
@options.noise
@options.out
@click.option("--resume", is_flag=True, help="Finish an interrupted run.")
@options.force
@options.as_json
def command(
    data: tuple[str, ...],
    protocol: str | None,
    holdout: float | None,
    noise: tuple[str, ...],
    out: Path | None,
    resume: bool,
    force: bool,
    as_json: bool,
    **model_arguments: Any,
) -> None:
    """Train a model, score it on held-out subjects, and save it. Several corpora are pooled."""
    from emospike.data.pooling import concatenate_datasets
    from emospike.evaluation.training import train_model

    sources = data or ("demo-faces",)
    classes = options.split_list(model_arguments["classes"])
    with output.show_progress():
        datasets, models, seed = options.prepare_study(sources, **model_arguments, is_pooled=len(sources) > 1)
        dataset = concatenate_datasets(datasets)
        if classes:
            dataset = dataset.with_classes(classes)
        out = out or options.find_unused_directory(options.get_default_directory(sources), resume)
        name, model = options.get_single_model(models)
        study = train_model(
            dataset,
            name,
            model,
            out,
            protocol=protocol,
            holdout=holdout,
            noise=noise,
            seed=seed,
            resume=resume,
            force=force,
            command=options.get_command_line(),
        )
    output.print_study(study, as_json)
