"""Look up built-in and pretrained models by name."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from emospike.errors import EmospikeError

if TYPE_CHECKING:
    from emospike.data.modalities import Modality
    from emospike.models.protocols import SerializableModel

# Each value is `module:class`, relative to this package.
MODELS = {
    "stdp": "stdp.classifier:STDPClassifier",
    "seen": "gradient.seen:SEENClassifier",
    "lif": "gradient.lif:LIFClassifier",
    "svm": "baselines.svm:SVMClassifier",
    "cnn": "baselines.cnn:CNNClassifier",
    "probe": "baselines.probe:ProbeClassifier",
}
PRETRAINED_MODELS = ("pretrained-speech",)


def get_default_model_name(modality: "Modality") -> str:
    """Return the name of the model that is used for `modality` when none is specified."""
    return "seen" if modality.is_image_sequence else "stdp"


def import_model_class(name: str) -> type["SerializableModel"]:
    """Import and return the class for `name`, which is a key of `MODELS`."""
    if name not in MODELS:
        raise EmospikeError(f"no model is called '{name}'; choose from {', '.join(MODELS)}")
    module_name, _, class_name = MODELS[name].partition(":")
    module = importlib.import_module(f"emospike.models.{module_name}")
    return getattr(module, class_name)


def resolve_run_directory(run: str | os.PathLike[str]) -> Path:
    """Return the directory for `run`, a path or the name of a pretrained model. An existing path takes precedence."""
    if str(run) in PRETRAINED_MODELS and not Path(run).exists():
        return Path(__file__).with_name("pretrained") / str(run)
    return Path(run)
