"""The directory of a report's figure and table files. Its index lists the files that the report wrote."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from emospike.errors import EmospikeError
from emospike.report.display_names import slugify
from emospike.utils.atomic import write_file
from emospike.utils.csv_output import format_csv

INDEX_FILE = "index.csv"
INDEX_HEADER = ["emospike report file", "shows"]
# The file names of reports from before version 0.2, which had no index.
_LEGACY_FILE_NAME = re.compile(r"run\d+-(tables\.tex|figure\d+\.p(df|ng))|results\.csv")


class _PendingFile(NamedTuple):
    description: str
    content: str | bytes


class ReportFiles:
    """Collects a report's files in memory, and then writes them to `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._existing_names = {path.name for path in directory.iterdir()} if directory.is_dir() else set()
        self._previous_report_names = self._existing_names & self._read_index()
        self._pending_files: dict[str, _PendingFile] = {}

    def has_conflict(self) -> bool:
        """Return whether `directory` is a file, or has contents of which none are from a report."""
        return self.directory.is_file() or bool(self._existing_names and not self._previous_report_names)

    def add(self, name: str, description: str, **content_by_extension: str | bytes) -> str:
        """Add a file for each extension, and return their stem: the slug of `name`, numbered if that is in use."""
        slug = slugify(name)
        stem = slug
        count = 1
        while any(f"{stem}.{extension}" in self._pending_files for extension in content_by_extension):
            count += 1
            stem = f"{slug}-{count}"
        for extension, content in content_by_extension.items():
            self._pending_files[f"{stem}.{extension}"] = _PendingFile(description, content)
        return stem

    def write(self) -> None:
        """Write the files and their index.

        A previous report's files are deleted, so that none is mistaken for this report's. Other files are kept.
        """
        user_names = self._existing_names - self._previous_report_names
        conflicts = user_names & self._pending_files.keys()
        if conflicts:
            path = self.directory / min(conflicts)
            raise EmospikeError(f"{path}: is not from an emospike report; choose another --out")
        for name in self._previous_report_names - {INDEX_FILE, *self._pending_files}:
            (self.directory / name).unlink()
        index_rows = [(name, file.description) for name, file in self._pending_files.items()]
        write_file(self.directory / INDEX_FILE, format_csv(pd.DataFrame(index_rows, columns=INDEX_HEADER)))
        for name, file in self._pending_files.items():
            write_file(self.directory / name, file.content)

    def _read_index(self) -> set[str]:
        """Return the names of the files that a previous report wrote in the directory."""
        if "run1-tables.tex" in self._existing_names and INDEX_FILE not in self._existing_names:
            return {name for name in self._existing_names if _LEGACY_FILE_NAME.fullmatch(name)}
        index_path = self.directory / INDEX_FILE
        if not index_path.is_file():
            return set()
        with index_path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            rows = [row for row in csv.reader(file) if row]
        if not rows or rows[0] != INDEX_HEADER:
            return set()
        return {INDEX_FILE, *(row[0] for row in rows)}
