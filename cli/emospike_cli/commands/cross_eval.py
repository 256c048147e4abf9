from pathlib import Path
from typing import Any

import click

from emospike_cli import options, output


@click.command("cross-eval")
@click.argument("data", nargs=-1, required=True)
@options.model_options
@options.test_options
@options.execution_options
@options.out
@options.as_json
def command(data: tuple[str, ...], out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Train on each corpus and test on each other one, over their shared classes."""
    import emospike

    study_arguments = options.pop_arguments(arguments, "noise", "lesion", "by", "seeds", "scheduler")
    with output.show_progress():
        corpora, models, seed = options.prepare_study(data, **arguments)
        out = out or options.get_default_directory(data)
        study = emospike.cross_evaluate(
            corpora, models, seed=seed, out=out, command=options.get_command_line(), **study_arguments
        )
    output.print_study(study, as_json)
