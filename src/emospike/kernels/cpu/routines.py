"""The parts of generated CPU kernels that are the same for every network.

Drawn spikes are lists, one a slot, of the inputs that fire. Slot 0 is empty, and slot t + 1 is step t's. Two tuples
describe one patch:

- `trains`: the pointers `lists` and `counts`, the patch's offset in each, the number of slots, and the strides of
  `lists` between slots and between ranks.
- `source_rates`: the pointer `rates` and the sample's offset, the pointer `fields` and the patch's offset, the number
  of inputs, the gain from a rate to a probability, and the random key.
"""

from typing import Any

from emospike.kernels.cpu.intrinsics import (
    LANES,
    add_atomic,
    append,
    arange_from,
    count_bits,
    floor,
    gather_indexed,
    get,
    load,
    log2,
    lowest_bit,
    maximum,
    minimum,
    put,
    splat,
    splat_uints,
    store,
    to_bits,
    to_floats,
    to_int64,
    to_uints,
    where,
)
from emospike.kernels.cpu.jit import inlined
from emospike.utils import randomness

advance_stream = inlined(randomness.advance_stream)
scramble = inlined(randomness.scramble)
select_rank = inlined(randomness.select_rank)
unit_interval = inlined(randomness.unit_interval)

# A tally is its spike count times this, plus the number of programs that have reported.
SPIKE = 2**24
# A regular train's period, in units of its phase.
PERIOD = 2**23


@inlined
def draw_uniform(stream: Any) -> Any:
    """Return the number strictly between 0 and 1 that each lane of `stream` hashes to."""
    return unit_interval(to_floats(scramble(stream) >> 9))


@inlined
def load_probabilities(source_rates: Any, first: Any) -> Any:
    """Return the global indices, and the spike probabilities per step, of a vector of inputs from `first` on."""
    rates, first_rate, fields, first_field, _, gain, _ = source_rates
    sources, start = load(fields, first_field + first, LANES), get(fields, first_field + first)
    if (start >= 0) & (to_bits(to_floats(sources ^ arange_from(start)) != 0.0) == 0):
        rate = load(rates, first_rate + start, LANES)
    else:
        rate = gather_indexed(rates, first_rate, sources)
    return sources, minimum(maximum(rate * gain, 0.0), 1.0)


@inlined
def draw_regular(trains: Any, source_rates: Any, increments: Any, inputs: Any) -> None:
    """Fill `trains` so that an input with probability p fires every 1 / p steps, starting half a period in.

    `increments` and `inputs` are int32 scratch space, with two vectors more than the number of inputs.
    """
    lists, counts, first_list, first_count, slots, slot_stride, _ = trains
    _, _, _, _, input_count, _, _ = source_rates
    for slot in range(0, slots, LANES):
        store(counts, first_count + slot, splat_uints(0), LANES)
    active = to_int64(0)
    for first in range(0, input_count, LANES):  # most inputs never fire
        probability = load_probabilities(source_rates, first)[1]
        fires = probability * splat(slots) > 0.5
        append(increments, active, fires, to_uints(probability * float(PERIOD)))
        active += append(inputs, active, fires, arange_from(first))
    store(increments, active, splat_uints(0), LANES)
    for offset in range(0, active, LANES):
        increment = load(increments, offset, LANES)
        input_indices = load(inputs, offset, LANES)
        phase = splat_uints(PERIOD // 2 - 1)
        for step in range(1, slots):
            phase = (phase & (PERIOD - 1)) + increment
            count = get(counts, first_count + step)
            completes_period = to_floats(phase) >= float(PERIOD)
            added = append(lists, first_list + step * slot_stride + count, completes_period, input_indices)
            put(counts, first_count + step, count + added)


@inlined
def draw_poisson(trains: Any, source_rates: Any, times: Any, events: Any) -> None:
    """Fill `trains` so that an input fires in each step with probability p. `times` and `events` are scratch space.

    It skips ⌊log u / log(1 − p)⌋ steps before each spike. Its stream is keyed by its index in the whole input, so
    overlapping patches see the same train.
    """
    lists, counts, first_list, first_count, slots, _, rank_stride = trains
    _, _, _, _, input_count, _, key = source_rates
    for slot in range(0, slots, LANES):
        store(counts, first_count + slot, splat_uints(0), LANES)
    for first in range(0, input_count, LANES):
        sources, probability = load_probabilities(source_rates, first)
        is_active = probability >= 1e-7  # smaller probabilities can't change 1 − p
        scale = 1.0 / log2(1.0 - where(is_active, probability, 0.5))
        stream = scramble(scramble(sources) + splat_uints(key))
        time = where(is_active, splat(0.0), 1e9)
        # First a lane's times, and only then their lists, so that neither loop has a branch to mispredict.
        drawn, event_count, added = to_int64(0), to_int64(0), to_int64(1)
        while added > 0:
            stream = advance_stream(stream)
            time = minimum(time + 1.0 + floor(maximum(log2(draw_uniform(stream)) * scale, 0.0)), 1e9)
            store(times, drawn, to_uints(time), LANES)
            added = append(events, event_count, time < splat(slots), arange_from(drawn))
            drawn, event_count = drawn + LANES, event_count + added
        for event_index in range(event_count):
            event = get(events, event_index)
            slot_index = get(times, event)
            rank = get(counts, first_count + slot_index)
            put(lists, first_list + rank * rank_stride + slot_index, first + (event & (LANES - 1)))
            put(counts, first_count + slot_index, rank + 1)


@inlined
def update_traces(
    trains: Any, traces: Any, first: Any, size: Any, previous_slot: Any, current_slot: Any, shape: Any
) -> None:
    """Advance drawn inputs' traces from `previous_slot` to `current_slot`. Only a neuron's spike needs them."""
    lists, counts, first_list, first_count, _, slot_stride, rank_stride = trains
    decay, height, additive = shape
    total_decay = splat(1.0)
    for _step in range(previous_slot, current_slot):
        total_decay = total_decay * decay
    for offset in range(0, size, LANES):
        store(traces, first + offset, load(traces, first + offset, LANES) * total_decay, LANES)
    for age in range(current_slot - previous_slot):
        slot = current_slot - age
        for rank in range(get(counts, first_count + slot)):
            index = first + get(lists, first_list + slot * slot_stride + rank * rank_stride)
            trace = get(traces, index)
            if additive:
                put(traces, index, trace + height)
            elif trace * trace < height * height:
                put(traces, index, height)
        height = height * decay


@inlined
def select_winner(words: Any, first: Any, size: Any, random: Any) -> None:
    """Of the bits set in `size` words, keep one at random."""
    total = to_int64(0)
    for word in range(size):
        total += count_bits(get(words, first + word))
    if total > 1:
        remaining_rank = select_rank(random, total)
        for other in range(size):
            bits, kept = get(words, first + other), to_int64(0)
            while bits != 0:
                if remaining_rank == 0:
                    kept = to_int64(1) << lowest_bit(bits)
                remaining_rank -= 1
                bits &= bits - 1
            put(words, first + other, kept)


@inlined
def find_most_active(rates: Any, first: Any, fields: Any, first_field: Any, size: Any) -> Any:
    """Return the first input of a pooling window with the highest firing rate."""
    best = to_int64(-1)
    for rank in range(size):
        source = get(fields, first_field + rank)
        if source >= 0:
            if best < 0:  # noqa: SIM114 (a kernel would read rates[-1] for `or`)
                best = source
            elif get(rates, first + source) > get(rates, first + best):
                best = source
    return best


@inlined
def advance_cursor(tallies: Any, cursor: Any, attempts: Any, min_spikes: Any, programs: Any) -> Any:
    """Move a learning program's `cursor` to the next sample or to a repeat, or leave it until the others report.

    A cursor counts two for each attempt: the second value means that it has been presented and awaits the tally.
    """
    attempt = cursor // 2
    tally = add_atomic(tallies, attempt, 0)
    if (tally // SPIKE >= min_spikes) | (attempt % attempts == attempts - 1):
        cursor = 2 * attempts * (attempt // attempts + 1)
    elif tally % SPIKE == programs:
        cursor += 1
    return cursor
