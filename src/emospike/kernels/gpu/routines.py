"""The Triton functions that generated kernels call."""

import triton
import triton.language as tl

from emospike.kernels.gpu.jit import compile_equation
from emospike.utils import randomness

advance_stream = compile_equation(randomness.advance_stream)
scramble = compile_equation(randomness.scramble)
select_rank = compile_equation(randomness.select_rank)
unit_interval = compile_equation(randomness.unit_interval)


@triton.jit
def draw_uniform(stream: tl.tensor) -> tl.tensor:
    """Return the number strictly between 0 and 1 that each unsigned 32-bit `stream` hashes to."""
    return unit_interval((scramble(stream) >> 9).to(tl.float32))


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    """Return the number of set bits in each 32-bit word. Triton's interpreter has no `popc`."""
    counts = words.to(tl.uint32)
    counts -= (counts >> 1) & 0x55555555
    counts = (counts & 0x33333333) + ((counts >> 2) & 0x33333333)
    counts = (counts + (counts >> 4)) & 0x0F0F0F0F
    return ((counts * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def pack_bits(flags: tl.tensor) -> tl.tensor:
    """Pack a block of booleans into a flat block of 32-bit words, lowest bit first."""
    bits = tl.reshape(flags.to(tl.int32), [flags.numel // 32, 32])
    return tl.sum(bits << tl.arange(0, 32)[None, :], 1)


@triton.jit
def load_bits(words: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the bits at `indices` after the pointer `words` as floats, and 0 where `mask` is false."""
    return ((tl.load(words + (indices >> 5), mask, 0) >> (indices & 31)) & 1).to(tl.float32)


@triton.jit
def gather_block(values: tl.tensor, indices: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `values[indices]` for a flat block of `values`, and 0 where `mask` is false."""
    safe_indices = tl.where(mask, indices, 0).to(tl.int32)
    gathered = tl.gather(values, tl.reshape(safe_indices, [safe_indices.numel]), 0)
    return tl.where(mask, tl.reshape(gathered, safe_indices.shape), 0.0)


@triton.jit
def find_elements(prefix_sums: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """Return the index of the element that holds each of `ranks`, given the inclusive `prefix_sums` of their counts."""
    return tl.sum((prefix_sums[None, :] <= ranks[:, None]).to(tl.int32), 1)


@triton.jit
def find_bits(words: tl.tensor, prefix_sums: tl.tensor, ranks: tl.tensor) -> tl.tensor:
    """Return the index of each of `ranks` among the set bits of `words`, whose bit counts have `prefix_sums`."""
    word_indices = find_elements(prefix_sums, ranks)
    is_selected = tl.arange(0, words.shape[0])[None, :] == word_indices[:, None]
    word = tl.sum(tl.where(is_selected, words[None, :], 0), 1)
    rank_in_word = ranks - tl.sum(tl.where(is_selected, prefix_sums[None, :], 0), 1) + count_bits(word)
    bit = tl.zeros_like(ranks)
    for level in tl.static_range(5):  # a binary search over halves of 16, 8, 4, 2 and 1 bits
        lower_count = count_bits((word >> bit) & ((1 << (16 >> level)) - 1))
        is_upper = rank_in_word >= lower_count
        bit += tl.where(is_upper, 16 >> level, 0)
        rank_in_word -= tl.where(is_upper, lower_count, 0)
    return word_indices * 32 + bit
