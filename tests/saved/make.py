"""Save a tiny model of each kind in the current format, with a synthetic sample and its scores.

Run it as `python -m saved.make` from tests/ when the format changes. It never replaces an archive: every later release
must load them all.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import emospike
from emospike.serialization.documents import FORMAT
from tiny import TINY, tiny

TRAINING_SAMPLE_COUNT = 45
LARGE_ARRAY_SIZE = 9000


def replace_large_arrays(model):
    """Fill large layers with a repeating pattern, which compresses well and is strong enough to cause spikes."""
    pattern = np.random.default_rng(0).permutation(np.linspace(-0.2, 0.2, 251, dtype=np.float32))
    arrays = model.get_arrays()
    patterned = {key: np.resize(pattern, array.shape) for key, array in arrays.items() if array.size > LARGE_ARRAY_SIZE}
    model.set_arrays(arrays | patterned)


def write_archive(name, modality, archive_stem):
    data = emospike.load_dataset(f"demo-{modality}")
    model = tiny(name, modality).fit(data.samples[:TRAINING_SAMPLE_COUNT], data.labels[:TRAINING_SAMPLE_COUNT])
    if name in ("seen", "cnn"):
        replace_large_arrays(model)
    smallest_test_sample = min(data.samples[TRAINING_SAMPLE_COUNT:], key=lambda path: Path(path).stat().st_size)
    with TemporaryDirectory() as directory:
        model.save(directory)
        sample = Path(shutil.copy(smallest_test_sample, directory))
        scores = {sample.name: model.class_scores([sample])[0].tolist()}
        Path(directory, "scores.json").write_text(json.dumps(scores))
        shutil.make_archive(archive_stem, "zip", directory)


def main():
    for name, modality in TINY:
        archive_stem = Path(__file__).with_name(f"format{FORMAT}-{name.replace(':', '-')}-{modality}")
        if not archive_stem.with_suffix(".zip").exists():
            write_archive(name, modality, archive_stem)


if __name__ == "__main__":
    main()
