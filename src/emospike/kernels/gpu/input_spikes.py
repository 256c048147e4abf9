"""Generate and list the input spikes of all steps, in parallel, before a simulation starts.

A *train* is one presentation of one sample. Its slot 0 holds the spikes before the first step, and slot t + 1 those of
step t. Drawn spikes use the same counter-based random numbers as on the CPU.
"""

import torch
import triton
import triton.language as tl

from emospike.kernels.gpu import jit
from emospike.kernels.gpu.layout import MAX_SPIKE_CHUNK, divide_up, round_up_to_power_of_two
from emospike.kernels.gpu.routines import advance_stream, count_bits, draw_uniform, pack_bits, scramble
from emospike.kernels.ir.plan import Synapses

# The most inputs, and the most words, that a program handles at a time.
INPUT_BLOCK = 128
WORD_BLOCK = 32
SLOT_BLOCK = 16
LIST_BLOCK = 128
# Lists that can hold every input never overflow, so the host need not wait to check. Above this size, lists start with
# `INITIAL_CAPACITY` instead, and are built again with more if a step overflows them.
MAX_UNCHECKED_BYTES = 2**28
INITIAL_CAPACITY = 16
# A regular train's period, in units of its phase.
PERIOD = tl.constexpr(2**23)


class InputSpikes:
    """Builds the arguments through which a kernel reads the listed spikes of `synapses`."""

    def __init__(self, synapses: Synapses) -> None:
        self._input_synapses = synapses
        self._word_count = divide_up(synapses.inputs, 32)
        self._input_block = min(32 * round_up_to_power_of_two(self._word_count), INPUT_BLOCK)
        self._full_capacity = _round_up_capacity(synapses.inputs)
        self._checked_capacity = INITIAL_CAPACITY

    def estimate_bytes(self, steps: int) -> int:
        """Estimate the memory that one train needs."""
        return self._input_synapses.positions * (steps + 1) * (4 + 4 * self._word_count + 4 * self._checked_capacity)

    def list_given(self, initial: torch.Tensor, given: torch.Tensor, steps: int) -> dict[str, torch.Tensor | int]:
        """List (steps, samples, inputs) `given` spikes, which follow the (samples, inputs) `initial` ones."""
        sample_count, input_count = len(initial), self._input_synapses.inputs
        raster = torch.cat(
            [initial.view(1, sample_count, -1), given[:steps].view(steps, sample_count, -1).to(initial.dtype)]
        )
        raster = raster.view(torch.uint8) if raster.dtype == torch.bool else raster
        bits = self._allocate_bits(sample_count, steps, raster.device)
        program_count = sample_count * divide_up(steps + 1, SLOT_BLOCK)
        constants = {"INPUTS": input_count, "SLOT_BLOCK": SLOT_BLOCK, "INPUT_BLOCK": self._input_block}
        jit.launch_kernel(
            pack_given_spikes, raster.device, program_count, raster, bits, sample_count, steps + 1, **constants
        )
        return self._list_spikes(bits, None if initial.dtype == torch.bool else raster)

    def draw(
        self, rates: torch.Tensor, fields: torch.Tensor, keys: torch.Tensor, gain: float, steps: int, is_regular: bool
    ) -> dict[str, torch.Tensor | int]:
        """Draw a train from each row of `rates`, with its element of `keys`. `gain` turns a rate into a probability."""
        synapses = self._input_synapses
        bits = self._allocate_bits(len(rates), steps, rates.device)
        arguments = rates, fields, keys, bits, gain, rates.shape[1], keys.stride(0), steps + 1
        constants = {
            "POSITIONS": synapses.positions,
            "INPUTS": synapses.inputs,
            "FIELD_STRIDE": synapses.field_stride,
            "SLOT_BLOCK": SLOT_BLOCK,
            "INPUT_BLOCK": self._input_block,
            "IS_REGULAR": is_regular,
        }
        if not is_regular:
            bits.zero_()
        program_count = len(rates) * synapses.positions * divide_up(synapses.inputs, self._input_block)
        jit.launch_kernel(draw_spikes, rates.device, program_count, *arguments, num_warps=1, **constants)
        return self._list_spikes(bits, None)

    def _allocate_bits(self, train_count: int, steps: int, device: torch.device) -> torch.Tensor:
        shape = train_count, self._input_synapses.positions, steps + 1, self._word_count
        return torch.empty(shape, dtype=torch.int32, device=device)

    def _list_spikes(self, bits: torch.Tensor, raster: torch.Tensor | None) -> dict[str, torch.Tensor | int]:
        """List the set `bits`, with their amounts if there is a (slots, samples, inputs) `raster` of them."""
        name, frame_count = self._input_synapses.name, bits.shape[:-1].numel()
        counts = bits.new_empty(frame_count)
        is_checked = 4 * frame_count * self._full_capacity > MAX_UNCHECKED_BYTES
        word_block = min(round_up_to_power_of_two(self._word_count), WORD_BLOCK)
        frame_block = LIST_BLOCK // word_block
        constants = {"INPUTS": self._input_synapses.inputs, "FRAME_BLOCK": frame_block, "WORD_BLOCK": word_block}
        while True:
            capacity = self._checked_capacity if is_checked else self._full_capacity
            indices = bits.new_empty(frame_count, capacity)
            amounts = torch.empty_like(indices, dtype=torch.float32) if raster is not None else indices
            arguments = bits, counts, indices, raster, amounts, len(bits), bits.shape[2], frame_count, capacity
            program_count = divide_up(frame_count, frame_block)
            jit.launch_kernel(list_set_bits, bits.device, program_count, *arguments, num_warps=1, **constants)
            max_count = int(counts.max()) if is_checked else 0
            if max_count <= capacity:
                break
            self._checked_capacity = _round_up_capacity(max_count + max_count // 4)
        return {
            f"spike_bits_{name}": bits,
            f"spike_counts_{name}": counts,
            f"spike_indices_{name}": indices,
            f"spike_amounts_{name}": amounts,
            f"list_capacity_{name}": capacity,
        }


def _round_up_capacity(capacity: int) -> int:
    return divide_up(capacity, MAX_SPIKE_CHUNK) * MAX_SPIKE_CHUNK


@triton.jit
def _store_packed(
    bits: tl.tensor,
    fired: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.tensor,
    first_input: tl.tensor,
    INPUTS: tl.constexpr,
) -> None:
    """Store a (slots, inputs) block of `fired` flags in the (slot_count, words) array `bits`."""
    WORDS: tl.constexpr = (INPUTS + 31) // 32
    words = tl.reshape(pack_bits(fired), [fired.shape[0], fired.shape[1] // 32])
    columns = first_input // 32 + tl.arange(0, fired.shape[1] // 32)[None, :]
    tl.store(bits + slots * WORDS + columns, words, (slots < slot_count) & (columns < WORDS))


@triton.jit(do_not_specialize=["sample_count", "slot_count"])
def pack_given_spikes(
    raster: tl.tensor,
    bits: tl.tensor,
    sample_count: tl.tensor,
    slot_count: tl.tensor,
    INPUTS: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
) -> None:
    """Pack the non-zero elements of a (slots, samples, inputs) `raster` into (samples, slots, words) `bits`."""
    program = tl.program_id(0).to(tl.int64)
    sample = program % sample_count
    slots = (program // sample_count * SLOT_BLOCK + tl.arange(0, SLOT_BLOCK))[:, None]
    bits += sample * slot_count * ((INPUTS + 31) // 32)
    for first_input in range(0, INPUTS, INPUT_BLOCK):
        inputs = first_input + tl.arange(0, INPUT_BLOCK)[None, :]
        mask = (slots < slot_count) & (inputs < INPUTS)
        fired = tl.load(raster + (slots * sample_count + sample) * INPUTS + inputs, mask, 0) != 0
        _store_packed(bits, fired, slots, slot_count, first_input, INPUTS)


@triton.jit(
    do_not_specialize=["rate_count", "key_stride", "slot_count"], do_not_specialize_on_alignment=["rates", "keys"]
)
def draw_spikes(
    rates: tl.tensor,
    fields: tl.tensor,
    keys: tl.tensor,
    bits: tl.tensor,
    gain: tl.tensor,
    rate_count: tl.tensor,
    key_stride: tl.tensor,
    slot_count: tl.tensor,
    POSITIONS: tl.constexpr,
    INPUTS: tl.constexpr,
    FIELD_STRIDE: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    IS_REGULAR: tl.constexpr,
) -> None:
    """Fill (trains, positions, slots, words) `bits`, which for Poisson trains must be zero."""
    WORDS: tl.constexpr = (INPUTS + 31) // 32
    BLOCKS: tl.constexpr = (INPUTS + INPUT_BLOCK - 1) // INPUT_BLOCK
    program = tl.program_id(0)
    first_input = program % BLOCKS * INPUT_BLOCK
    position = program // BLOCKS % POSITIONS
    train = (program // (BLOCKS * POSITIONS)).to(tl.int64)
    bits += (train * POSITIONS + position) * slot_count * WORDS
    inputs = first_input + tl.arange(0, INPUT_BLOCK)
    sources = tl.load(fields + position * FIELD_STRIDE + inputs, inputs < INPUTS, -1)
    rate = tl.load(rates + train * rate_count + sources, sources >= 0, 0.0)
    probability = tl.minimum(tl.maximum(rate * gain, 0.0), 1.0)
    if IS_REGULAR:
        # An input fires whenever its phase, which starts just under half a period in, completes a period.
        increment = (probability * PERIOD).to(tl.int32)[None, :]
        for first_slot in range(0, slot_count, SLOT_BLOCK):
            slots = (first_slot + tl.arange(0, SLOT_BLOCK))[:, None]
            phase = (PERIOD // 2 - 1 + (slots - 1).to(tl.uint32) * increment.to(tl.uint32)) % PERIOD
            fired = (phase.to(tl.int32) + increment >= PERIOD) & (slots > 0)
            _store_packed(bits, fired, slots, slot_count, first_input, INPUTS)
    else:
        # An input skips ⌊log u / log(1 − p)⌋ steps before each spike. Its stream is keyed by its index in the whole
        # input, so overlapping patches see the same train.
        is_active = probability >= 1e-7  # a smaller one doesn't change 1 − p
        scale = 1.0 / tl.log2(tl.maximum(1.0 - tl.where(is_active, probability, 0.5), 1e-37))
        key = tl.load(keys + train * key_stride).to(tl.uint32)
        stream = scramble(scramble(sources.to(tl.uint32)) + key)
        slot = tl.where(is_active, 0.0, 1e9)
        while tl.min(slot, 0) < slot_count:
            stream = advance_stream(stream)
            slot = tl.minimum(slot + 1.0 + tl.floor(tl.maximum(tl.log2(draw_uniform(stream)) * scale, 0.0)), 1e9)
            words = bits + slot.to(tl.int64) * WORDS + (inputs >> 5)
            tl.atomic_or(words, 1 << (inputs & 31), slot < slot_count, sem="relaxed")


@triton.jit(
    do_not_specialize=["sample_count", "slot_count", "frame_count", "capacity"],
    do_not_specialize_on_alignment=["bits", "counts"],  # vector loads would need a layout of their own
)
def list_set_bits(
    bits: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    raster: tl.tensor,
    amounts: tl.tensor,
    sample_count: tl.tensor,
    slot_count: tl.tensor,
    frame_count: tl.tensor,
    capacity: tl.tensor,
    INPUTS: tl.constexpr,
    FRAME_BLOCK: tl.constexpr,
    WORD_BLOCK: tl.constexpr,
) -> None:
    """For each row of (frames, words) `bits`, store its count of set bits, and the first `capacity` `indices`.

    Unless `raster` is None, each listed bit's element of it goes to `amounts`.
    """
    WORDS: tl.constexpr = (INPUTS + 31) // 32
    # The block is flat, except for the sums along its rows: stores of two-dimensional blocks would change their layout.
    elements = tl.arange(0, FRAME_BLOCK * WORD_BLOCK)
    first_frame = tl.program_id(0).to(tl.int64) * FRAME_BLOCK
    frames = first_frame + elements // WORD_BLOCK
    totals = tl.zeros([FRAME_BLOCK], tl.int32)
    for first_word in range(0, WORDS, WORD_BLOCK):
        columns = first_word + elements % WORD_BLOCK
        words = tl.load(bits + frames * WORDS + columns, (frames < frame_count) & (columns < WORDS), 0)
        word_counts = tl.reshape(count_bits(words), [FRAME_BLOCK, WORD_BLOCK])
        ranks = tl.reshape(totals[:, None] + tl.cumsum(word_counts, 1) - word_counts, [FRAME_BLOCK * WORD_BLOCK])
        totals += tl.sum(word_counts, 1)
        for offset in range(tl.max(word_counts)):
            # The lowest set bit is a power of two, whose float exponent is its index.
            exponents = (words & -words).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            inputs = columns * 32 + exponents - 127
            mask = (words != 0) & (ranks + offset < capacity)
            entries = frames * capacity + ranks + offset
            tl.store(indices + entries, inputs, mask)
            if raster is not None:
                raster_rows = frames % slot_count * sample_count + frames // slot_count
                tl.store(amounts + entries, tl.load(raster + raster_rows * INPUTS + inputs, mask), mask)
            words &= words - 1
    count_frames = first_frame + tl.arange(0, FRAME_BLOCK)
    tl.store(counts + count_frames, totals, count_frames < frame_count)
