"""Lock a run directory and order the writes to it, so that no model or result is lost."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emospike.errors import EmospikeError
from emospike.serialization.documents import RESULTS_FILE, read_document, serialize_document, write_document
from emospike.serialization.model_files import (
    MODEL_FILE,
    TRAINING_FILE,
    is_model_intact,
    read_model,
    remove_model,
    write_model,
)
from emospike.utils.atomic import lock_directory, write_files

PREDICTIONS_FILE = "predictions.csv"
# Exists while a run is unfinished, and holds its digest.
STARTED_FILE = "started.json"
_RUN_FILES = (STARTED_FILE, RESULTS_FILE, MODEL_FILE, TRAINING_FILE, PREDICTIONS_FILE)

DirectoryPath = str | os.PathLike[str] | None

logger = logging.getLogger(__name__)


@contextmanager
def lock_study_directory(output_directory: DirectoryPath) -> Iterator[Path | None]:
    """Lock `output_directory` for a study that saves no model, and yield it as a `Path`. None yields None."""
    if output_directory is None:
        yield None
        return
    directory = Path(output_directory)
    with lock_directory(directory):
        if (directory / MODEL_FILE).exists():
            raise EmospikeError(f"{output_directory}: holds a trained model and its results; choose another --out")
        yield directory


def write_results(directory: Path, document: Mapping[str, Any], predictions: bytes) -> None:
    """Write `document` to `results.json` and `predictions` to `predictions.csv` in `directory`.

    The results of a different study in the same directory are first copied to `earlier/1`, `earlier/2` and so on.
    """
    paths = [directory / RESULTS_FILE, directory / PREDICTIONS_FILE]
    existing_files = {path.name: path.read_bytes() for path in paths if path.exists()}
    if existing_files and existing_files.get(PREDICTIONS_FILE) != predictions:
        backup_directory = _find_unused_backup_directory(directory)
        write_files({backup_directory / name: content for name, content in existing_files.items()})
    write_files({directory / PREDICTIONS_FILE: predictions, directory / RESULTS_FILE: serialize_document(document)})


def _find_unused_backup_directory(directory: Path) -> Path:
    index = 1
    while (directory / "earlier" / str(index)).exists():
        index += 1
    return directory / "earlier" / str(index)


@dataclass(frozen=True)
class TrainingDirectory:
    """The directory in which one model is trained. An earlier model is kept until the new one is trained and tested.

    `run_digest` is a hash of the data and the settings. It covers the code too, unless `has_user_code` is true.
    `resume` and `force` are the command-line options.
    """

    path: Path
    run_digest: str
    has_user_code: bool
    resume: bool
    force: bool

    @property
    def staging_subdirectory(self) -> str:
        """The subdirectory, relative to `path`, that holds the new model until `install_staged_model` is called."""
        return f"jobs/model-{self.run_digest}"

    def is_finished(self) -> bool:
        """Return whether the directory holds this run, complete and undamaged. With `force` it never does.

        Raise `EmospikeError` if it holds a different run, or holds this one and `resume` is false.
        """
        existing_files = {name for name in _RUN_FILES if (self.path / name).exists()}
        if not existing_files or self.force:
            return False
        if not self.resume:
            raise self._create_conflict_error("already holds a run, which --resume finishes")
        if STARTED_FILE in existing_files:
            self._require_same_run(read_document(self.path / STARTED_FILE))
            return False

        results = read_document(self.path / RESULTS_FILE) if RESULTS_FILE in existing_files else {}
        self._require_same_run(results)
        if self.has_user_code:
            raise self._create_conflict_error("holds a finished run of your own code, which may have changed since")
        if PREDICTIONS_FILE not in existing_files or not is_model_intact(self.path):
            return False
        if read_document(self.path / MODEL_FILE)["weights"] != results.get("weights"):
            raise self._create_conflict_error("its model has been replaced since the run, so it can't be resumed")
        return True

    @contextmanager
    def lock_run(self) -> Iterator[None]:
        """Lock the directory, and mark the run as unfinished until the block exits without an exception."""
        with lock_directory(self.path):
            if self.is_finished():
                raise self._create_conflict_error("another run has just finished there")
            if not self.force and (self.path / RESULTS_FILE).exists() and not (self.path / STARTED_FILE).exists():
                logger.warning("%s is damaged, so its model is trained again.", self.path)
            write_document(self.path / STARTED_FILE, {"identity": self.run_digest})
            yield
            (self.path / STARTED_FILE).unlink()
            shutil.rmtree(self.path / self.staging_subdirectory, ignore_errors=True)

    def install_staged_model(self, was_saved: bool) -> str | None:
        """Replace the directory's model with the staged one, and return the name of its weights file.

        If `was_saved` is false none is staged: remove the earlier model, and return None.
        """
        if was_saved:
            return write_model(self.path, read_model(self.path / self.staging_subdirectory), overwrite=True)
        remove_model(self.path)
        return None

    def _require_same_run(self, document: Mapping[str, Any]) -> None:
        if document.get("identity") != self.run_digest:
            raise self._create_conflict_error(
                "its run has other data or settings, or other code, so it can't be resumed"
            )

    def _create_conflict_error(self, reason: str) -> EmospikeError:
        return EmospikeError(f"{self.path}: {reason}; choose another --out, or replace it with --force")
