"""What both export formats share: validation of the model, weight quantization, and the file's metadata."""

import copy
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.models.base import EmotionClassifier
from emospike.models.gradient.classifier import GradientClassifier
from emospike.models.network_classifier import NetworkClassifier

_UNSUPPORTED_REASONS = {
    "stdp": "neither format has conductance neurons, and its whitening, pooling and readout are not spiking layers",
}


def create_export_copy(model: EmotionClassifier, bits: int) -> GradientClassifier:
    """Return a copy of `model` on the CPU with `bits`-bit weights, or raise `EmospikeError` if it can't be exported."""
    model.require_classes()
    if not isinstance(model, GradientClassifier):
        reason = _UNSUPPORTED_REASONS.get(model.model_name, "it has no network")
        raise EmospikeError(f"{model.model_name} can't be exported: {reason}. lif, seen and cnn can")
    if model.overrides_prediction():
        raise EmospikeError(f"{type(model).__name__} overrides a prediction method, and an exported file holds no code")
    if isinstance(model, NetworkClassifier):
        model.require_savable()
    if bits not in (8, 32):
        raise EmospikeError(f"bits {bits}: choose 8 or 32")
    arrays = {name: array.copy() for name, array in model.get_arrays().items()}
    if bits == 8:
        for name, parameter in model.module_.named_parameters():
            if parameter.ndim > 1:
                arrays[name] = quantize_weights(torch.from_numpy(arrays[name])).numpy()
    export_copy = copy.copy(model).set_params(device="cpu")
    export_copy.set_arrays(arrays)
    export_copy.get_module_device()  # Moves the weights to the CPU.
    export_copy.module_.requires_grad_(False)
    return export_copy


def quantize_weights(weights: torch.Tensor) -> torch.Tensor:
    """Round (outputs, ...) `weights` to integer multiples, from −127 to 127, of a separate scale for each output."""
    input_axes = tuple(range(1, weights.ndim))
    scales = weights.abs().amax(dim=input_axes, keepdim=True).clamp(min=1e-30) / 127
    return (weights / scales).round() * scales


def describe_model(model: GradientClassifier, bits: int) -> dict[str, Any]:
    """Return the metadata that a program needs to prepare the inputs of `model` and to interpret its outputs."""
    return {
        "emospike": version("emospike"),
        "model": model.model_name,
        "modality": model.modality_,
        "classes": model.classes_.tolist(),
        "temperature": model.temperature_,
        "weight_bits": bits,
        "front_end": model.front_end_.describe(),
        "views": model.describe_views(),
    }


def create_example_inputs(model: GradientClassifier) -> dict[str, torch.Tensor]:
    """Return the inputs of `model` by name, for one view of an all-zero sample. Each has the shape (1, ...)."""
    dtype = np.uint8 if model.modality_.is_image_sequence else np.float32
    views = model.generate_views(np.zeros(model.shape_, dtype))
    return {name: torch.from_numpy(array[:1]) for name, array in views.items()}
