from pathlib import Path
from typing import Any

import click

from emospike_cli import options, output


@click.command("bench")
@click.option(
    "--workload",
    "workloads",
    multiple=True,
    metavar="NAME",
    help="Time only this workload; an unknown name lists them all.",
)
@click.option("--peers", is_flag=True, help="Also time BindsNET, Brian2, Brian2CUDA, SpikingJelly and snnTorch.")
@click.option("--quick", is_flag=True, help="Use fewer sizes and repeats.")
@click.option(
    "--threads", default=1, type=click.IntRange(0), help="The thread count of every engine; 0 uses all cores."
)
@click.option("--runs", default=3, type=click.IntRange(1), help="The number of runs, which gives the ranges.")
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Start no new case after this time.")
@click.option("--data", "corpora", multiple=True, metavar="DATA", help="Take faces, speech or digits from this corpus.")
@options.device
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write JSON, CSV and plots to this directory; by default in runs/.",
)
@options.as_json
def command(workloads: tuple[str, ...], out: Path | None, as_json: bool, **suite_arguments: Any) -> None:
    """Time the simulators, encoders and commands, on the CPU and any GPU."""
    from emospike_bench import reporting, suite

    out = out or options.find_unused_directory(options.RUNS_DIRECTORY / "bench", resume=False)
    reporting.require_unused_directory(out)
    workload_names = [name for item in workloads for name in item.split(",")]
    with output.show_progress():
        results = suite.run_suite(workload_names, **suite_arguments)
    if as_json:
        output.print_json(results)
    else:
        for table in reporting.create_tables(results):
            output.print_table(table)
    reporting.save_results(results, out)
    for note in [*results["notes"], f"Saved in {out}"]:
        click.echo(note, err=as_json)
    if results["errors"]:
        raise click.ClickException("\n".join(results["errors"]))
