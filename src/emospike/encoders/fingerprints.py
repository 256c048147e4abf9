"""Fingerprints of encoders: a few numbers that summarise an encoder's output for a synthetic sample.

A saved model stores them to detect a changed encoder. Unlike a hash of the code, they are unaffected by comments,
refactoring and another machine's rounding. Changing those samples requires a new model format.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from emospike.data.perceptual_hashes import create_projection
from emospike.encoders.registry import Encoder

# An output is summed into this many buckets, and those are projected onto this many random directions.
BUCKET_COUNT = 4099
PROJECTION_COUNT = 6
# Relative to the output's root mean square.
TOLERANCE = 2e-3

Fingerprint = dict[str, list[Any]] | None


def compute_fingerprints(steps: Iterable[Encoder], sample: Any) -> Iterator[Fingerprint]:
    """Apply `steps` to `sample` in sequence, and yield the fingerprint of each output.

    Yields None for the first step that raises or is not repeatable, and for every later step.
    """
    value = sample
    for step in steps:
        try:
            value = step.make_lenient()(value) if step.repeatable and value is not None else None
            fingerprint = None if value is None else _summarise_output(value)
        except Exception:  # a user's encoder need not accept a synthetic sample
            value = None
            fingerprint = None
        yield fingerprint


def fingerprints_match(first: Fingerprint, second: Fingerprint) -> bool:
    """Return whether `first` and `second` are both None, or have the same shape and sums within `TOLERANCE`."""
    if first is None or second is None:
        return first is second
    max_error = TOLERANCE * first["sums"][0] + 1e-9
    return first["shape"] == second["shape"] and np.allclose(first["sums"], second["sums"], rtol=0, atol=max_error)


def _summarise_output(output: Any) -> Fingerprint:
    """Return the `shape` of `output`, and `sums`: its root mean square, then random projections on the same scale."""
    values = np.nan_to_num(np.asarray(output, float)).ravel()
    buckets = np.bincount(np.arange(values.size) % BUCKET_COUNT, weights=values, minlength=BUCKET_COUNT)
    projections = buckets @ create_projection(BUCKET_COUNT, PROJECTION_COUNT)
    sums = np.array([np.linalg.norm(values), *projections]) / np.sqrt(values.size)
    return {"shape": list(np.shape(output)), "sums": [float(f"{value:.5g}") for value in sums]}
