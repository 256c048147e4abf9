"""Choose a plan's GPU schedule, and the sizes of its programs and tiles."""

from dataclasses import dataclass
from typing import Literal

from emospike.kernels.ir.plan import Layer, Plan, Scope, Synapses

Schedule = Literal["resident", "stepped"]
WARP_SIZE = 32
MAX_WARPS = 16
# With more warps than this, each thread gets fewer than the hardware's 255 registers.
FULL_REGISTER_WARPS = 8
# The float32 values of neuron state that one program can hold in registers, beside its temporaries.
MAX_RESIDENT_VALUES = 16_384
# Above this many synapse visits in a step, several programs are faster than one, despite a launch for each step.
MAX_RESIDENT_VISITS = 40_000
# The number of programs that occupies a large GPU.
FULL_GRID = 256
MIN_TILE = 64
MAX_TILE = 1024
# The elements of a two-dimensional block that each thread holds.
ELEMENTS_PER_THREAD = 16
MAX_SPIKE_CHUNK = 16
# An estimate of the spikes that a connection carries in a step. It affects only the choice of schedule.
TYPICAL_SPIKE_COUNT = 8


@dataclass(frozen=True)
class Layout:
    """A *unit* is one of a sample's `groups` independent groups of rows. `tiles` programs divide each of its layers."""

    schedule: Schedule
    groups: int
    tiles: int
    warps: int
    # The most input spikes whose rows of weights are loaded at once.
    max_spike_chunk: int = MAX_SPIKE_CHUNK

    @property
    def is_resident(self) -> bool:
        return self.schedule == "resident"

    @property
    def block_capacity(self) -> int:
        """The elements of a two-dimensional block in one program."""
        return ELEMENTS_PER_THREAD * WARP_SIZE * self.warps

    def get_unit_size(self, layer: Layer) -> int:
        """Return the number of neurons of `layer` in one unit."""
        return layer.size // self.groups

    def get_block(self, layer: Layer) -> int:
        """Return the length, a power of two, of one program's tile of `layer`."""
        return max(WARP_SIZE, round_up_to_power_of_two(divide_up(self.get_unit_size(layer), self.tiles)))

    def get_chunk(self, width: int, limit: int) -> int:
        """Return the row count, a power of two, of a block of `width` columns that iterates over `limit` rows."""
        return clamp(self.block_capacity // width, 1, round_up_to_power_of_two(limit))


def choose_layout(plan: Plan) -> Layout:
    """Return the layout of the schedule that should be faster. Samples that interact are always stepped."""
    if plan.together or _choose_schedule(plan) == "stepped":
        return _choose_stepped_layout(plan)
    driven_size = max((synapses.target.size for synapses in plan.synapses), default=1) // plan.groups
    largest_size = max(_get_unit_sizes(plan))
    warps = divide_up(largest_size, 8 * WARP_SIZE)
    if _has_many_units(plan):  # programs hide each other's latency, so each should waste few instructions
        warps, spike_chunk = max(warps, divide_up(driven_size, 4 * WARP_SIZE)), 4
    else:  # a program is bound by latency, and needs many warps and long chunks
        one_per_thread = min(divide_up(driven_size, WARP_SIZE), FULL_REGISTER_WARPS)
        warps, spike_chunk = max(warps, one_per_thread, divide_up(driven_size, 2 * WARP_SIZE)), MAX_SPIKE_CHUNK
    return Layout("resident", plan.groups, 1, min(round_up_to_power_of_two(warps), MAX_WARPS), spike_chunk)


def has_event_driven_updates(plan: Plan, synapses: Synapses, groups: int) -> bool:
    """Return whether a step changes only the rows and columns of neurons that fired, in weights of one unit's own."""
    rule = synapses.rule
    if not rule or rule.everywhere or rule.on_step or rule.memory or rule.timing != "now":
        return False
    return not plan.together and not synapses.spread and synapses.positions == synapses.banks == groups


def _choose_schedule(plan: Plan) -> Schedule:
    if _count_state_values(plan) > MAX_RESIDENT_VALUES:
        return "stepped"
    visit_count = sum(_estimate_visits(plan, synapses) for synapses in plan.synapses)
    return "resident" if _has_many_units(plan) or visit_count <= MAX_RESIDENT_VISITS else "stepped"


def _choose_stepped_layout(plan: Plan) -> Layout:
    largest_size = max((layer.size for layer in plan.layers), default=1)
    sample_count = FULL_GRID if plan.task == "count" else plan.batch_size
    block = clamp(round_up_to_power_of_two(largest_size * sample_count // FULL_GRID), MIN_TILE, MAX_TILE)
    if plan.together and largest_size <= MAX_TILE:
        block = round_up_to_power_of_two(largest_size)  # selecting a winner then needs no launch of its own
    return Layout("stepped", 1, divide_up(largest_size, block), clamp(block // (2 * WARP_SIZE), 4, 8))


def _has_many_units(plan: Plan) -> bool:
    return plan.task == "count" or plan.batch_size >= FULL_GRID // 2


def _get_unit_sizes(plan: Plan) -> list[int]:
    """Return the size of each vector of neurons, or of drawn inputs' traces, in one unit."""
    sizes = [layer.size for layer in plan.layers]
    sizes += [each.positions * each.inputs for each in plan.synapses if each.rule and not each.source]
    return [size // plan.groups for size in sizes] or [1]


def _count_state_values(plan: Plan) -> int:
    value_count = round_up_to_power_of_two(max(_get_unit_sizes(plan)))
    for layer in plan.layers:
        arrays = {array for stage in layer.get_stages() for array in stage.writes if array.scope is not Scope.STEP}
        value_count += (len(arrays) + 1) * round_up_to_power_of_two(layer.size // plan.groups)
    return value_count


def _estimate_visits(plan: Plan, synapses: Synapses) -> int:
    """Estimate the synapses that one unit visits in a step."""
    if synapses.sparse:
        return len(synapses.sparse.targets)
    target_size = synapses.target.size // plan.groups
    visit_count = target_size * (synapses.inputs if synapses.spread else TYPICAL_SPIKE_COUNT)
    if synapses.rule:
        is_event_driven = has_event_driven_updates(plan, synapses, plan.groups)
        visit_count += target_size * (TYPICAL_SPIKE_COUNT if is_event_driven else synapses.inputs)
    return visit_count


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def clamp(value: int, minimum: int, maximum: int) -> int:
    return max(minimum, min(value, maximum))
