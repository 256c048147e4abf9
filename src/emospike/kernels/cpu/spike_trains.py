"""Kernels that draw (steps, inputs) arrays of spikes. Each input has its own random stream, derived from `key`."""

import math
from typing import Any

import numpy as np

from emospike.kernels.cpu.jit import inlined, kernel
from emospike.utils import randomness

count_silent_steps = inlined(randomness.count_silent_steps)
get_gap_scale = inlined(randomness.get_gap_scale)
advance_stream = inlined(randomness.advance_stream)
scramble = inlined(randomness.scramble_scalar)
unit_interval = inlined(randomness.unit_interval)

# A uniform number has 23 random bits.
UNIFORM_RANGE = 2**23
# Intervals further from their mean than this many standard deviations, plus `TAIL_MARGIN` steps, are too rare for a
# uniform number to select.
TAIL_DEVIATIONS = 5.5
TAIL_MARGIN = 6
# A table of cumulative probabilities is searched in whole blocks, which compile to vector instructions.
TABLE_BLOCK = 32


@inlined
def start_stream(index: int, key: int) -> Any:
    return scramble(scramble(index) + key)


@inlined
def draw_bits(stream: Any) -> Any:
    """An integer below `UNIFORM_RANGE`."""
    return np.int32(scramble(stream) >> 9)


@inlined
def fill_poisson_table(table: Any, mean: float, first: int, length: int) -> None:
    """Set `table[k]` to P(X ≤ `first` + k) × `UNIFORM_RANGE`, for X ~ Poisson(`mean`), and pad its last block."""
    log_probability = -mean if first == 0 else first * math.log(mean) - mean - math.lgamma(first + 1.0)
    probability = math.exp(log_probability) * UNIFORM_RANGE
    total = 0.5  # rounds to the nearest integer
    for offset in range(length):
        total += probability
        table[offset] = np.int32(total)
        probability *= mean / (first + offset + 1)
    for offset in range(length, length + TABLE_BLOCK):
        table[offset] = UNIFORM_RANGE


@inlined
def search_table(table: Any, length: int, bits: Any) -> Any:
    """The number of entries of `table` that are at most `bits`."""
    count = np.int32(0)
    for block in range(0, length, TABLE_BLOCK):
        for offset in range(TABLE_BLOCK):
            count = np.int32(count + (table[np.uint64(block + offset)] <= bits))
    return count


@kernel
def draw_poisson_intervals(spikes: Any, rates: Any, steps_per_second: float, key: int, table: Any) -> None:
    """Set the spikes of trains whose intervals are Poisson-distributed, and at least one step.

    `spikes` must be zero, and `rates` are in Hz. `table` is int32 scratch space of steps + 1 + `TABLE_BLOCK` elements.
    """
    step_count = len(spikes)
    for index in range(len(rates)):
        if rates[index] == 0:
            continue
        mean = steps_per_second / rates[index]
        spread = TAIL_DEVIATIONS * math.sqrt(mean) + TAIL_MARGIN
        if not mean - spread < step_count:
            continue
        first = int(max(mean - spread, 0.0))
        length = int(min(mean + spread, step_count)) - first + 1
        fill_poisson_table(table, mean, first, length)
        stream = start_stream(index, key)
        step = -1
        while True:
            stream = advance_stream(stream)
            step += max(first + search_table(table, length, draw_bits(stream)), 1)
            if step >= step_count:
                break
            spikes[step, index] = 1


@kernel
def draw_sparse_bernoulli(spikes: Any, probabilities: Any, key: int) -> None:
    """Set the spikes of independent trials, with a random number for each spike. `spikes` must be zero."""
    for index in range(len(probabilities)):
        if probabilities[index] < 1 / UNIFORM_RANGE:
            continue
        scale = get_gap_scale(np.float64(probabilities[index]))
        stream = start_stream(index, key)
        step = -1.0
        while True:
            stream = advance_stream(stream)
            step += 1 + count_silent_steps(unit_interval(draw_bits(stream)), scale)
            if step >= len(spikes):
                break
            spikes[int(step), index] = 1


@kernel
def draw_dense_bernoulli(spikes: Any, probabilities: Any, key: int, streams: Any) -> None:
    """Set the spikes of independent trials, with a random number for each trial. `streams` is uint32 scratch space."""
    for index in range(len(probabilities)):
        streams[index] = start_stream(index, key)
    for step in range(len(spikes)):
        for index in range(len(probabilities)):
            stream = np.uint32(advance_stream(streams[index]))
            streams[index] = stream
            threshold = np.int32(probabilities[index] * np.float32(UNIFORM_RANGE))
            spikes[step, index] = draw_bits(stream) < threshold
