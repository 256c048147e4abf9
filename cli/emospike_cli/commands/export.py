from pathlib import Path

import click

from emospike_cli import options


@click.command("export")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path), metavar="OUT.nir|OUT.onnx")
@click.option("--bits", type=click.Choice([8, 32]), default=32, help="Round the weights to this many bits.")
@click.option("--model", "model_code", metavar="FILE.py:NAME", help="Your own code, if the model was trained with it.")
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
def command(run: Path, out: Path, bits: int, model_code: str | None, force: bool) -> None:
    """Write a saved model's network as NIR (lif) or ONNX (lif, seen, cnn)."""
    from emospike.exporters import export

    model = options.load_model(run, "cpu", [model_code] if model_code else [])
    export(model, out, bits=bits, overwrite=force)
    click.echo(f"Saved in {out}")
