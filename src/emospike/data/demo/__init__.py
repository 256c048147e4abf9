"""Synthetic corpora, for trying the tool. Scores on them say nothing about recognising emotion.

Each generator module has `CLASSES`, `TAKE_COUNT`, `SUFFIX`, `draw_person(rng)` and `write(path, person, label, rng)`.
"""

import importlib
from pathlib import Path

import numpy as np

from emospike.utils.atomic import create_directory_atomically
from emospike.utils.cache import get_cache_directory
from emospike.utils.progress import track_progress

DEMO_NAMES = ("demo-faces", "demo-speech", "demo-eyes")
SUBJECT_COUNT = 10
# Increment this when a generator's output changes.
VERSION = 1


def get_demo_directory(name: str) -> Path:
    """Return the cache directory of the demo corpus `name`, generating its files and manifest on first use."""
    directory = get_cache_directory() / f"synthetic-{VERSION}" / name
    if not directory.exists():
        with create_directory_atomically(directory) as temporary_directory:
            _generate_corpus(name, temporary_directory)
    return directory


def _generate_corpus(name: str, directory: Path) -> None:
    generator = importlib.import_module(f"{__name__}.{name.removeprefix('demo-')}")
    manifest_lines = ["path,label,subject,synthetic"]
    for subject_index in track_progress(range(SUBJECT_COUNT), f"Generating {name}", SUBJECT_COUNT):
        subject = f"s{subject_index:02}"
        rng = np.random.default_rng(subject_index)
        person = generator.draw_person(rng)
        for label in generator.CLASSES:
            for take in range(generator.TAKE_COUNT):
                file_name = f"{subject}_{label}_{take}{generator.SUFFIX}"
                generator.write(directory / file_name, person, label, rng)
                manifest_lines.append(f"{file_name},{label},{subject},yes")
    (directory / "manifest.csv").write_text("\n".join(manifest_lines) + "\n")
