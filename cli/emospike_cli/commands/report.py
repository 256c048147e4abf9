from pathlib import Path

import click

from emospike_cli import options, output


@click.command("report")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", type=click.Path(path_type=Path))
@click.option(
    "--out", type=click.Path(path_type=Path), help="A directory or an .html file; by default report/ in the first run."
)
@options.as_json
def command(runs: tuple[Path, ...], out: Path | None, as_json: bool) -> None:
    """Write one HTML page of results and figures, and the same as CSV, LaTeX, PNG and PDF."""
    import emospike

    page = emospike.write_report(runs, out)
    if as_json:
        output.print_json({"report": str(page)})
    else:
        click.echo(page)
