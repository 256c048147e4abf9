import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from emospike.utils.escaping import escape_control_characters
from emospike_cli import options, output

if TYPE_CHECKING:
    from emospike.inference.predictions import Prediction
    from emospike.inference.predictor import Predictor

# A table row's text, by column heading.
Cells = dict[str, str]
_LIVE_CELL_FORMATS = {
    "Face": "face {}",
    "Score %": "{}%",
    "Runner-up": "or {}",
    "By face": "by face {}",
    "By speech": "by speech {}",
}


@click.command("predict")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("paths", nargs=-1, required=True, metavar="SOURCE...")
@click.option(
    "--with",
    "second_run",
    type=click.Path(path_type=Path),
    metavar="RUN",
    help="Label videos with a face model and a speech model together.",
)
@click.option(
    "--annotate",
    "annotation_directory",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIRECTORY",
    help="Write images and videos with boxes and labels, and timeline plots. No file is replaced.",
)
@click.option("--live", is_flag=True, help="SOURCE is camera[:NAME], microphone[:NAME], a pipe, or - for stdin.")
@click.option("--timeline", is_flag=True, help="Print every window, however short the recording.")
@click.option(
    "--hop",
    type=click.IntRange(1),
    help="Frames between a timeline's windows.  [default: 0.5 s for faces, half a window for eyes]",
)
@click.option(
    "--channel",
    metavar="N|each|mix",
    help="The audio channel to label, from 1.  [default: each if the channels hold different speakers, else mix]",
)
@click.option("--model", "model_code", metavar="FILE.py:NAME", help="Your own code, if RUN was trained with it.")
@options.device
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print a CSV row for each face and window.")
def command(
    run: Path,
    paths: tuple[str, ...],
    second_run: Path | None,
    annotation_directory: Path | None,
    live: bool,
    timeline: bool,
    hop: int | None,
    channel: str | None,
    model_code: str | None,
    device: str,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Label files and directories with a saved model: each face in an image, and each window of a recording."""
    from emospike.inference.files import predict_files
    from emospike.inference.rows import flatten_entry, format_prediction_csv, get_classes
    from emospike.utils.devices import resolve_device

    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    if live and annotation_directory:
        raise click.UsageError("--annotate is for files; record the live input first")
    if live and channel:
        raise click.UsageError("--channel is for files; select a live channel in the program that pipes it in")
    if device == "auto" and (live or all(map(_is_single_sample, paths))):
        device = resolve_device(device, len(paths))
    model, second_model = _load_models(run, second_run, device, model_code)
    models = [model] if second_model is None else [model, second_model]
    if model.modality_ == "arrays" and (timeline or annotation_directory):
        raise click.UsageError(f"{run} is a model for arrays, which have no timeline and nothing to annotate")
    if live:
        _print_live_predictions(models, paths, hop, as_json, as_csv)
        return

    if annotation_directory:
        annotation_directory.mkdir(parents=True, exist_ok=True)  # Fails early if it can't be created.
    channel_choice = int(channel) if channel and channel.isdecimal() else channel
    with output.show_progress():
        entries, skipped = predict_files(model, paths, hop, second_model, channel_choice)
        if timeline and not any("timeline" in entry for entry in entries):
            raise click.UsageError("--timeline is for recordings and videos, but these are images")
        if annotation_directory:
            from emospike.inference.annotation import annotate_entries

            entries = annotate_entries(entries, annotation_directory, get_classes(models))

    output.print_skipped(skipped, "--json lists them all")
    if as_json:
        output.print_json({"predictions": entries, "skipped": skipped})
    elif as_csv:
        click.echo(format_prediction_csv([row for entry in entries for row in flatten_entry(entry)], models), nl=False)
    else:
        _print_timelines(entries, show_all=timeline or bool(hop), show_varying=not model.modality_.is_image_sequence)
        _print_summary(entries)
    if not as_json:
        _print_annotated_paths(entries)
    if any(entry["path"] in paths for entry in skipped):
        raise click.exceptions.Exit(1)


def _is_single_sample(path: str) -> bool:
    return Path(path).is_file() and Path(path).suffix.lower() != ".zip"


def _load_models(
    run: Path, second_run: Path | None, device: str, model_code: str | None
) -> tuple["Predictor", "Predictor | None"]:
    model = options.load_model(run, device, [model_code] if model_code else [])
    second_model = options.load_model(second_run, device) if second_run else None
    return model, second_model


def _print_live_predictions(
    models: Sequence["Predictor"], sources: Sequence[str], hop: int | None, as_json: bool, as_csv: bool
) -> None:
    from emospike.inference.live import predict_live
    from emospike.inference.rows import format_prediction_csv

    if as_csv:
        click.echo(format_prediction_csv([], models), nl=False)
    with suppress(KeyboardInterrupt):  # Ctrl-C is the normal way to stop.
        for row in predict_live(models[0], sources, hop, *models[1:]):
            if as_json:
                click.echo(json.dumps(row))
            elif as_csv:
                click.echo(format_prediction_csv([{"path": sources[0]} | row], models, header=False), nl=False)
            else:
                click.echo(escape_control_characters(_format_live_line(row)))


def _format_live_line(row: "Prediction") -> str:
    start, end, *details = [
        _LIVE_CELL_FORMATS.get(heading, "{}").format(cell)
        for heading, cell in _format_cells(row).items()
        if cell and heading != "Box"
    ]
    return f"{start:>7} to {end:>7} s  {'  '.join(details)}"


def _print_timelines(entries: list["Prediction"], show_all: bool, show_varying: bool) -> None:
    """Print the long timelines and, if `show_varying`, those whose label, face or channel changes."""
    from emospike.inference.files import exceeds_clip_duration

    for entry in entries:
        timeline = entry.get("timeline", [])
        is_varying = len({(row["label"], row.get("face"), row.get("channel")) for row in timeline}) > 1
        if timeline and (show_all or exceeds_clip_duration(timeline) or (show_varying and is_varying)):
            _print_cells(entry["path"], [_format_cells(row) for row in timeline])


def _print_summary(entries: list["Prediction"]) -> None:
    """Print a row for each face of an image, and one for each other file."""
    from emospike.inference.rows import flatten_entry

    rows: list[Prediction] = []
    for entry in entries:
        rows += flatten_entry(entry) if "faces" in entry else [entry]
    _print_cells("Predictions", [{"File": row["path"]} | _format_cells(row) for row in rows])


def _print_annotated_paths(entries: list["Prediction"]) -> None:
    for entry in entries:
        for path in entry.get("annotated", []):
            click.echo(escape_control_characters(f"Wrote {path}"), err=True)


def _print_cells(title: str, rows: list[Cells]) -> None:
    """Print `rows` as a table, without the columns that are empty."""
    from emospike.report.tables import Table

    header = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    output.print_table(Table(title, header, [[row[heading] for heading in header] for row in rows]))


def _format_cells(row: "Prediction") -> Cells:
    from emospike.inference.predictions import find_close_runner_up
    from emospike.report.tables import format_percent

    label = row["label"]
    runner_up = find_close_runner_up(row)
    parts = row.get("parts", {})
    return {
        "From s": f"{row['start']:.2f}" if "start" in row else "",
        "To s": f"{row['end']:.2f}" if "end" in row else "",
        "Face": str(row.get("face", "")),
        "Channel": str(row.get("channel", "")),
        "Box": "{2}×{3} at {0},{1}".format(*row["box"]) if "box" in row else "",
        "Label": "-" if label is None else str(label),
        "Score %": "" if label is None else format_percent(row["scores"].get(label, 0)),
        "Runner-up": "" if runner_up is None else f"{runner_up} {format_percent(row['scores'][runner_up])}%",
        "By face": str(parts.get("faces", {}).get("label", "")),
        "By speech": str(parts.get("speech", {}).get("label", "")),
        "Reason": row.get("reason", ""),
    }
