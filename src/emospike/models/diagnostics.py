"""Measure the prediction cost of a fitted model, and lesion it."""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from emospike.encoders.operation_counts import count_front_end_macs
from emospike.errors import EmospikeError, NoDetectionError
from emospike.models.protocols import LesionableModel, MeasurableModel

LESION_PARTS = ("neurons", "synapses")
# The energy of one multiply-accumulate and one accumulate, in µJ. These are the conventional figures for 32-bit
# floating point at 45 nm, and exclude memory access and neuron updates.
MAC_ENERGY_UJ = 4.6e-6
AC_ENERGY_UJ = 0.9e-6


def measure_cost(model: MeasurableModel, samples: list[Any]) -> dict[str, float]:
    """Return the mean operation counts and energy (in µJ), and the median latency (in ms), of `model` per sample."""
    front_end = model.front_end_
    refusals: dict[int, NoDetectionError] = {}
    encoded = [array for chunk in front_end.encode_batches(samples, "Encoding", refusals) for array in chunk]
    cost = model.measure_activity(encoded) if encoded else {}
    if cost:
        accepted_samples = [sample for row, sample in enumerate(samples) if row not in refusals]
        encoder_macs = [count_front_end_macs(front_end, sample) for sample in accepted_samples]
        coding_macs = cost.pop("coding_macs", 0)
        if None not in encoder_macs:
            cost["front_end_macs"] = coding_macs + float(np.mean(np.array(encoder_macs)))
        cost |= _estimate_energy(cost)
    return cost | measure_latency(lambda sample: model.score_encoded([front_end.encode_one(sample)]), samples)


def measure_latency(predict: Callable[[Any], object], samples: list[Any]) -> dict[str, float]:
    """Return `latency_ms`, the median time that `predict` takes for one of `samples`."""
    durations = []
    for sample in samples:
        start_time = time.perf_counter()
        with suppress(NoDetectionError):  # a refusal is a result too, so its time counts
            predict(sample)
        durations.append(time.perf_counter() - start_time)
    return {"latency_ms": 1000 * float(np.median(durations))}


def lesion_model[Model: LesionableModel](model: Model, part: str, fraction: float, seed: int) -> Model:
    """Return a copy of `model` with a random `fraction` of each layer's `part`, one of `LESION_PARTS`, set to zero."""
    if part not in LESION_PARTS or not 0 <= fraction <= 1:
        raise EmospikeError(f"lesion {part}:{fraction}: write neurons or synapses, and a fraction from 0 to 1")
    if not model.spiking:
        raise EmospikeError(f"this {model.model_name} model has no spiking neurons to lesion")

    rng = np.random.default_rng(seed)
    lesioned = copy.copy(model)
    arrays = {name: array.copy() for name, array in model.get_arrays().items()}
    for weights in model.get_synapses(arrays):
        mask_shape = weights.shape if part == "synapses" else weights.shape[:-1]
        unit_count = np.prod(mask_shape)
        mask = rng.permutation(unit_count).reshape(mask_shape) < round(fraction * unit_count)
        weights[mask] = 0
    lesioned.set_arrays(arrays)
    return lesioned


def _estimate_energy(counts: dict[str, float]) -> dict[str, float]:
    energy = {"energy_uj": MAC_ENERGY_UJ * counts["macs"] + AC_ENERGY_UJ * counts["acs"]}
    for stage in ("front_end", "readout"):
        if f"{stage}_macs" in counts:
            energy[f"{stage}_uj"] = MAC_ENERGY_UJ * counts[f"{stage}_macs"]
    return energy
