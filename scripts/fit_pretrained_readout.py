"""Fit the readout and temperature of `pretrained-speech` on a trained network, and save it in the package.

Usage, in the directory that holds cremad.zip and emodb/: python fit_pretrained_readout.py RUN

The readout learns from both corpora, so that it does not take CREMA-D's recording conditions for emotions. The
temperature must suit a corpus that the readout has not seen, so it is fitted on EmoDB for a readout of CREMA-D alone.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import emospike
from emospike.data.dataset import Dataset
from emospike.data.pooling import concatenate_datasets
from emospike.evaluation.training import train_model
from emospike.models.base import EmotionClassifier
from emospike.models.calibration import ValidationScores, fit_temperature

SHIPPED_DIRECTORY = Path(__file__).resolve().parents[1] / "src/emospike/models/pretrained/pretrained-speech"


def fit_readout(run_directory: str, data: Dataset) -> EmotionClassifier:
    """Return the network in `run_directory` with a new readout of `data`."""
    model = emospike.LIFClassifier(start=run_directory, epochs=0, noisy_copies=1, penalty=3)
    with TemporaryDirectory() as directory:
        train_model(data, "lif", model, Path(directory), holdout=0)
        return emospike.load(directory)


def fit_corpus_temperature(model: EmotionClassifier, corpus: Dataset) -> float:
    """Return the temperature of `model` that suits `corpus`, whose classes must be among the model's."""
    targets = np.searchsorted(model.classes_, corpus.labels)
    return fit_temperature(ValidationScores(model.class_scores(corpus.samples), targets))


def main(run_directory: str) -> None:
    start_model = emospike.load(run_directory)
    cremad = emospike.load_dataset("cremad.zip")
    cremad = cremad.select(np.flatnonzero(cremad.table["subject"].isin(start_model.training_.subjects)))
    emodb = emospike.load_dataset("emodb")
    model = fit_readout(run_directory, concatenate_datasets([cremad, emodb]))
    model.temperature_ = fit_corpus_temperature(fit_readout(run_directory, cremad), emodb)
    # `--from pretrained-speech` inherits these settings, and should train the network as a new model's is trained.
    default_settings, _ = emospike.LIFClassifier().resolve("speech")
    schedule = {name: getattr(default_settings, name) for name in ("epochs", "noisy_copies", "penalty")}
    model.settings_ = model.settings_.model_copy(update=schedule)
    model.save(SHIPPED_DIRECTORY, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
