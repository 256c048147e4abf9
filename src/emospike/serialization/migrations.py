"""Convert what earlier releases saved to the current format. Every migration is in this module."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emospike.data.modalities import Modality
from emospike.serialization.documents import FORMAT, validate_document
from emospike.serialization.training_record import TrainingRecord
from emospike.utils.cache import Arrays

# For each encoder setting that was added later, the value that reproduces the behaviour before it existed.
EARLIER_ENCODER_SETTINGS: dict[str, dict[str, Any]] = {
    "eye-clip": {"binning": False},
    "speech-crop": {"detector": "rules"},
}
FORMAT_1_FACE_CROP_SETTINGS = {"detector": "cascade", "align": False}


def is_format_1(document: Mapping[str, Any]) -> bool:
    """Return whether `document`, the content of `model.json` or `training.json`, was written in format 1."""
    return document["format"] <= 1


def migrate_model(description: dict[str, Any], arrays: Arrays) -> None:
    """Convert a saved model's `description` and `arrays` to the current format, in place.

    A second call changes nothing.
    """
    encoders = description["encoders"]
    if is_format_1(description):
        # Only `stdp` saved this array. The model's name can't be used, since a user's subclass may have changed it.
        if "theta" in arrays:
            _migrate_format_1_stdp(description["settings"], arrays)
        if "face-crop" in encoders:
            encoders["face-crop"] |= FORMAT_1_FACE_CROP_SETTINGS
    for name, earlier_settings in EARLIER_ENCODER_SETTINGS.items():
        if name in encoders:
            encoders[name] = earlier_settings | encoders[name]


def convert_format_1_record(document: Mapping[str, Any], path: Path) -> TrainingRecord:
    """Convert `document`, a format 1 training record read from `path`. It has no person keys or perceptual hashes."""
    from emospike.data.subjects import get_person_key

    record = validate_document(TrainingRecord, {**document, "people": [], "digest_format": 1}, path)
    layout = str(document.get("layout"))
    corpus = None if layout in ("manifest", "class folders") else layout
    changes = {"people": [get_person_key(subject, corpus) for subject in record.subjects]}
    if layout == "class folders":
        # Format 1 treated any extra directory level as the subject, so these names are only guesses.
        changes["subjects"] = []
    return record.model_copy(update=changes)


def records_user_code(description: Mapping[str, Any]) -> bool:
    """Return whether the format of a model's `description` names the user code that it was trained with."""
    return not is_format_1(description)


def has_outdated_digests(record: TrainingRecord, modality: Modality) -> bool:
    """Return whether the digests in `record` are not comparable with current digests of `modality`.

    Format 1 digests of eye recordings left out the frame times.
    """
    return modality.is_image_sequence and record.digest_format != FORMAT


def _migrate_format_1_stdp(settings: dict[str, Any], arrays: Arrays) -> None:
    """Rescale the synapses, and rename the arrays.

    Format 1 applied a spike's full conductance for a whole step. The current neurons apply its mean over the step,
    which is smaller by `g_e_share` or `g_i_share`, so the same behaviour needs larger weights.
    """
    from emospike.kernels.spec import NeuronDynamics

    constants = NeuronDynamics(dt=settings["dt"], tau_e=settings["tau_e"], tau_i=settings["tau_i"]).compute_constants()
    divisors = {
        "weight_mean": constants.g_e_share,
        "w_max": constants.g_e_share,
        "inhibition": constants.g_i_share,
        "test_inhibition": constants.g_i_share,
    }
    for key, divisor in divisors.items():
        if settings[key] is not None:
            settings[key] /= divisor
    settings["inhibition_delay"] = 0.0
    settings["learning_rate"] *= constants.g_e_share ** (settings["mu"] - 1)
    arrays["network.X_to_Ae.w"] = arrays.pop("weights") / constants.g_e_share
    arrays["network.Ae.theta"] = arrays.pop("theta")
