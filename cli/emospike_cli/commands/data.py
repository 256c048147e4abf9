from pathlib import Path
from typing import Literal

import click

from emospike_cli import options, output


@click.group("data")
def command() -> None:
    """Inspect, download or simulate data."""


@command.command()
@click.argument("data")
@options.modality
@options.subjects
@click.option("--classes", metavar="A,B,C", help="The directories that are classes, if that is ambiguous.")
@options.as_json
def inspect(data: str, modality: str | None, subjects: str | None, classes: str | None, as_json: bool) -> None:
    """Check every file, and list classes, subjects, duplicates and problems."""
    from emospike.data.modalities import as_modality
    from emospike.encoders.inspection import inspect_encodability
    from emospike.report.tables import Table, create_dataset_tables

    data_modality = as_modality(modality) if modality else None
    with output.show_progress():
        description = inspect_encodability(data, data_modality, subjects, options.split_list(classes) or ()).describe()
    if as_json:
        output.print_json(description)
        return
    summary_table, *detail_tables = create_dataset_tables(description)
    title = "Subjects" if description["subjects"] else "Groups kept within one split, in case they are subjects"
    subject_rows = list(description["people"].items())
    subject_table = Table(f"{title}: from {description['people_source']}", ["Name", "Samples"], subject_rows)
    duplicate_rows = [[", ".join(group["labels"]), ", ".join(group["paths"])] for group in description["near_copies"]]
    duplicate_table = Table("Near copies", ["Labels", "Files"], duplicate_rows)
    for table in (summary_table, subject_table, duplicate_table, *detail_tables):
        if table.rows:
            output.print_table(table)


@command.command()
@click.argument("name")
@click.option(
    "--out", type=click.Path(file_okay=False, path_type=Path), help="The output directory; by default, the cache."
)
@options.as_json
def download(name: str, out: Path | None, as_json: bool) -> None:
    """Download and verify a corpus's official archive, or say where to request access."""
    from emospike.data.download import download

    with output.show_progress():
        path = download(name, out)
    if as_json:
        output.print_json({"path": str(path)})
    else:
        click.echo(path)


@command.command("simulate-events")
@click.argument("video")
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--crop",
    type=click.Choice(["none", "eye", "auto"]),
    default="none",
    help="Crop to one eye; auto does so if there is a face.",
)
@click.option("--size", type=click.IntRange(16, 4096), help="Resize the frames to this width and height, in pixels.")
@click.option(
    "--threshold",
    type=click.FloatRange(0.01, 5),
    default=0.15,
    help="The change of log intensity that triggers an event.",
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists.")
@options.as_json
def simulate_events(
    video: str,
    out: Path,
    crop: Literal["none", "eye", "auto"],
    size: int | None,
    threshold: float,
    force: bool,
    as_json: bool,
) -> None:
    """Convert a video or a directory of frames to events.

    OUT is an .npz file (with the frames), a .csv file (without them) or a directory.
    """
    from emospike.data.event_export import convert_video

    summary = convert_video(video, out, crop, size, threshold, force)
    if as_json:
        output.print_json(summary)
    else:
        click.echo("Simulated {events:,} events from {frames:,} frames of {width} × {height}: {path}".format(**summary))
