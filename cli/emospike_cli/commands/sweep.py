from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from emospike_cli import options, output
from emospike_cli.configs import read_config
from emospike_cli.values import parse_assignment, parse_assignments


@click.command("sweep")
@click.argument("data")
@click.option(
    "--grid", multiple=True, metavar="KEY=V1,V2", help="A setting and the values to try; or a [grid] in --config."
)
@options.model_options
@options.protocol
@options.folds
@options.execution_options
@options.out
@options.force
@options.as_json
def command(data: str, grid: tuple[str, ...], out: Path | None, as_json: bool, **arguments: Any) -> None:
    """Choose settings on inner validation folds, then test and save the best."""
    import emospike
    from emospike.configuration.model_factory import get_setting_prefixes

    axes = _merge_grids(grid, arguments["assignments"], arguments["config"])
    study_arguments = options.pop_arguments(arguments, "protocol", "folds", "seeds", "scheduler", "force")
    with output.show_progress():
        (dataset,), models, seed = options.prepare_study([data], use_grid=False, **arguments)
        name, model = options.get_single_model(models)
        for prefix in get_setting_prefixes(name, model):
            axes = {key.removeprefix(f"{prefix}."): values for key, values in axes.items()}
        out = out or options.get_default_directory([data])
        study = emospike.sweep(
            dataset, axes, {name: model}, seed=seed, out=out, command=options.get_command_line(), **study_arguments
        )
    output.print_study(study, as_json)


def _merge_grids(grid_flags: Sequence[str], assignments: Sequence[str], config: Path | None) -> dict[str, list[Any]]:
    """Return the values to try for each setting. `--grid` and `--set` override the grid in the `config` file."""
    flag_axes: dict[str, list[Any]] = {}
    for key, values in map(parse_assignment, grid_flags):
        flag_axes.setdefault(key, []).extend(values)
    fixed_keys = parse_assignments(assignments).keys()
    conflicts = fixed_keys & flag_axes.keys()
    if conflicts:
        raise click.UsageError(f"{min(conflicts)} is given by both --set and --grid")
    config_axes = {key: values for key, values in read_config(config).grid.items() if key not in fixed_keys}
    if not config_axes and not flag_axes:
        raise click.UsageError("a sweep needs --grid, or a --config file with a [grid]")
    return config_axes | flag_axes
