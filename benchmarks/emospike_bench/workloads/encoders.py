"""Each encoder on one decoded sample."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from emospike import encoders
from emospike.data.modalities import FACES, as_modality
from emospike_bench.inputs import create_raw_sample
from emospike_bench.timing import Case, Run, Scope

EVENT_COUNT = 10_000_000


def generate_encoder_cases(name: str, scope: Scope) -> Iterator[Case]:
    size = f"{EVENT_COUNT:,} events" if name == "event-frame" else ""
    yield Case("emospike", "cpu", 1, partial(_prepare_encoder, name), size)


def _prepare_encoder(name: str) -> Run:
    encoder = encoders.create(name)
    modality = as_modality(encoder.modality or FACES)
    sample: Any = _create_events() if name == "event-frame" else create_raw_sample(modality)
    if name in ("poisson", "regular", "contrast", "log", "hog"):
        sample = encoders.create("face-crop", size=100)(sample)

    def run() -> dict[str, float] | None:
        start = time.perf_counter()
        encoder(sample)
        return {"events_per_second": EVENT_COUNT / (time.perf_counter() - start)} if name == "event-frame" else None

    return run


def _create_events() -> np.ndarray:
    """Five seconds on a DAVIS346, at uniformly random positions."""
    rng = np.random.default_rng(0)
    events = np.zeros(EVENT_COUNT, [("t", "i8"), ("x", "u2"), ("y", "u2"), ("p", "?")])
    events["t"] = np.arange(EVENT_COUNT) // 2
    for name, limit in (("x", 346), ("y", 260), ("p", 2)):
        events[name] = rng.integers(limit, size=EVENT_COUNT, dtype=np.uint16)
    return events
