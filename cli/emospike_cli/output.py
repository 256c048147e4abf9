"""Print tables and JSON to standard output, and progress and warnings to standard error."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from emospike.utils.escaping import escape_control_characters
from emospike.utils.progress import use_progress_listener

if TYPE_CHECKING:
    from emospike.evaluation.results import Study
    from emospike.report.tables import Table

MAX_SKIPPED_SHOWN = 5
LOG_INTERVAL_SECONDS = 10


def print_json(document: Any) -> None:
    """Print `document` incrementally, since the text of an hour's timeline would need many times its memory."""
    json.dump(document, sys.stdout, indent=1)
    click.echo()


def print_table(table: "Table") -> None:
    """Print `table` with its title and aligned columns, followed by a blank line."""
    rows = [[escape_control_characters(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.rjust if numeric else str.ljust for numeric in table.find_numeric_columns()]
    lines = [
        "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True)).rstrip()
        for row in rows
    ]
    title = click.style(escape_control_characters(table.title), bold=True)
    header = click.style(lines[0], dim=True)
    click.echo("\n".join([title, header, *lines[1:], ""]))


def print_skipped(skipped: Sequence[dict[str, str]], hint: str) -> None:
    """Print the first few `skipped` files, and then the number of others with a `hint` on where they are listed."""
    for entry in skipped[:MAX_SKIPPED_SHOWN]:
        click.echo(escape_control_characters(f"Skipped {entry['path']}: {entry['reason']}"), err=True)
    if len(skipped) > MAX_SKIPPED_SHOWN:
        click.echo(f"Skipped {len(skipped) - MAX_SKIPPED_SHOWN} more; {hint}.", err=True)


def print_study(study: "Study", as_json: bool) -> None:
    """Print the results and notes of `study`. If `as_json`, the notes go to standard error."""
    from emospike.report.tables import create_confusion_table, create_study_tables

    print_skipped(study.skipped, "results.json lists them all")
    if as_json:
        print_json(study.to_document() | {"run": str(study.run_directory)})
    else:
        clean_results = [row for row in study.results if not row["noise"] and not row["lesion"]]
        if len(clean_results) == 1:
            print_table(create_confusion_table(clean_results[0]))
        for table in create_study_tables(study):
            print_table(table)
    for note in [*study.notes, f"Saved in {study.run_directory}"]:
        click.echo(escape_control_characters(note), err=as_json)


@contextmanager
def show_progress() -> Iterator[None]:
    """Report progress on standard error: as bars on a terminal, and otherwise as periodic lines."""
    if not sys.stderr.isatty():
        with use_progress_listener(_ProgressLogger()):
            yield
        return
    from rich.console import Console
    from rich.progress import Progress, TaskID

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        tasks: dict[str, TaskID] = {}

        def update_bar(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(stage)
            bars.update(tasks[stage], completed=done, total=total)
            if done >= total:
                bars.remove_task(tasks.pop(stage))

        with use_progress_listener(update_bar):
            yield


class _ProgressLogger:
    """Prints a line with the estimated time left: for every finished job, and periodically for other stages."""

    def __init__(self) -> None:
        # By stage: the time and the value of `done` at its first report.
        self._first_reports: dict[str, tuple[float, int]] = {}
        self._last_log_time = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        start_time, initially_done = self._first_reports.setdefault(stage, (now, done))
        if done >= total:
            del self._first_reports[stage]
            return
        is_due = now - self._last_log_time > LOG_INTERVAL_SECONDS or stage == "Jobs"
        if is_due and done > initially_done:
            remaining_seconds = round((now - start_time) * (total - done) / (done - initially_done))
            click.echo(f"{stage}: {done:,} of {total:,}, {timedelta(seconds=remaining_seconds)} left", err=True)
            self._last_log_time = now
