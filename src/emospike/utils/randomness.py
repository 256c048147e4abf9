"""Random numbers as hashes of (presentation, input, draw), so that they are independent of back end and order.

The arithmetic runs unchanged on NumPy's unsigned 32-bit arrays, and inside the kernels.
"""

from functools import lru_cache
from typing import Any

import numpy as np


def scramble(value: Any) -> Any:
    """Return a bijective hash of the unsigned 32-bit `value`. The constants are from MurmurHash3's finaliser."""
    value = (value ^ (value >> 16)) * 0x85EBCA6B
    value = (value ^ (value >> 13)) * 0xC2B2AE35
    return value ^ (value >> 16)


def scramble_scalar(value: Any) -> Any:
    """Return `scramble(value)` for a Numba scalar, whose products widen to 64 bits and must be truncated."""
    value = np.uint32(value)
    value = np.uint32((value ^ (value >> 16)) * 0x85EBCA6B)
    value = np.uint32((value ^ (value >> 13)) * 0xC2B2AE35)
    return np.uint32(value ^ (value >> 16))


def advance_stream(stream: Any) -> Any:
    """Return the next state of an input's random `stream`. The increment is 2³² over the golden ratio."""
    return stream + 0x9E3779B9


def unit_interval(top_bits: Any) -> Any:
    """Convert `top_bits`, a hash's top 23 bits as a float, to a uniform number strictly between 0 and 1."""
    return (top_bits + 0.5) * (1.0 / 8388608)


def select_rank(stream: Any, count: Any) -> Any:
    """Return the rank, below `count`, of the spike that wins. `stream` and `count` are 64-bit integers."""
    mixed = (stream & 0x7FFFFFFF) * 48271 % 0x7FFFFFFF
    mixed = (mixed ^ (mixed >> 15)) * 69621 % 0x7FFFFFFF
    return (mixed ^ (mixed >> 13)) % count


def get_gap_scale(probability: Any) -> Any:
    """Return the `scale` of `count_silent_steps` for an input with a positive spike `probability` in each step."""
    return 1 / np.log2(np.maximum(1 - probability, 1e-37))


def count_silent_steps(uniform: Any, scale: Any) -> Any:
    """Return the geometrically distributed steps before the next spike: ⌊log `uniform` / log(1 − probability)⌋."""
    return np.floor(np.log2(uniform) * scale)


def create_presentation_keys(seed: int, attempt: int, indices: np.ndarray) -> np.ndarray:
    """Return the uint32 random key of each of the presentation `indices`, for this `seed` and `attempt`."""
    return scramble(scramble(indices.astype(np.uint32)) + _compute_salt(seed, attempt))


@lru_cache(maxsize=256)
def _compute_salt(seed: int, attempt: int) -> np.ndarray:
    return np.random.SeedSequence([seed, attempt]).generate_state(1)
