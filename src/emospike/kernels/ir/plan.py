"""A network as the code generators see it: its layers' arithmetic, its connections, its rules, and its task."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from emospike.kernels.ir.expressions import Node, create_leaf
from emospike.kernels.ir.sparse import SynapseList

# The inputs of a rule's expressions: a drawn input's trace, a synapse's accumulated change, and its weight's increment.
TRACE, CHANGE, GAIN = (create_leaf("given", name) for name in ("trace", "change", "gain"))


class Scope(Enum):
    """The axes of an array."""

    PRIVATE = auto()  # each neuron of the samples that a program is working on, in the kernel's own memory
    SAMPLE = auto()  # each sample and neuron
    STEP = auto()  # each step, sample and neuron
    TIMED = auto()  # each step and neuron
    NEURON = auto()  # each neuron
    BANK = auto()  # each bank and feature
    SYNAPSE = auto()  # each bank, input and feature
    SAMPLE_SYNAPSE = auto()  # each sample, bank, input and feature
    TABLE = auto()  # any other layout


class Array(NamedTuple):
    """A named argument or temporary of a kernel. Its `kind` is float32, uint8, int32 or int64, in that order."""

    name: str
    scope: Scope
    kind: Literal["floats", "bytes", "ints", "words"] = "floats"


@dataclass
class Stage:
    """One pass over a layer: the arrays' new values, all computed from the old ones, and the spike mask."""

    writes: dict[Array, Node] = field(default_factory=dict)
    spikes: Node | None = None

    def get_nodes(self) -> list[Node | None]:
        """Return the roots of its expressions."""
        return [*self.writes.values(), self.spikes]


@dataclass(eq=False)
class Layer:
    """`rows` × `width` neurons. Each `bank_rows` consecutive rows share their `BANK` arrays."""

    name: str
    rows: int
    width: int
    bank_rows: int = 1
    # Before the first step, in each step, and after the last.
    start: Stage = field(default_factory=Stage)
    step: Stage = field(default_factory=Stage)
    end: Stage = field(default_factory=Stage)
    # If set, all of a step's spikes but one are dropped, and then this runs.
    after_one_spike: Stage | None = None
    # Writes that have an effect only when a neuron fires, and may be skipped in other steps.
    on_spike: Stage = field(default_factory=Stage)
    # The spikes' sizes, unless all are 1.
    amounts: Array | None = None
    # Whether its spikes are counted, as the result or to decide on repeating a sample.
    counted: bool = False

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def current(self) -> Array:
        """The input from its synapses in this step."""
        return Array(f"current_{self.name}", Scope.PRIVATE)

    @property
    def fired(self) -> Array:
        """The spikes of its latest update."""
        return Array(f"fired_{self.name}", Scope.PRIVATE, "bytes")

    @property
    def sent(self) -> Array:
        """The spikes that other layers see."""
        return Array(f"sent_{self.name}", Scope.PRIVATE, "bytes")

    def get_stages(self) -> list[Stage]:
        """Return its passes over neurons, in the order in which they run."""
        return [stage for stage in (self.start, self.step, self.on_spike, self.after_one_spike, self.end) if stage]


@dataclass
class Rule:
    """A learning rule, as expressions for each synapse.

    Each spike adds `on_pre` or `on_post` to the `change` of its synapses. Once a step, `memory` and `gain` are computed
    from the change, and the weight becomes `settled`, which adds the gain and applies decay and bounds.
    """

    settled: Node
    on_pre: Node | None = None
    on_post: Node | None = None
    # A term that is added to the `change` of every synapse in every step.
    on_step: Node | None = None
    # For drawn inputs, which keep no traces: the decay a step, a spike's height, and whether spikes add up.
    pre_trace: tuple[Node, Node, bool] | None = None
    post_spikes: Array | None = None
    change: Array | None = None
    gain: Node = CHANGE
    memory: dict[Array, Node] = field(default_factory=dict)
    # Passes over the source and the target that keep the rule's own traces.
    tracing: tuple[Stage, Stage] | None = None
    # Whether synapses also change without a spike.
    everywhere: bool = False
    # A `visible` change outlasts its step; a `late` one counts only in the next.
    timing: Literal["now", "visible", "late"] = "now"

    def get_terms(self) -> list[Node | None]:
        return [self.on_pre, self.on_post, self.on_step]


class Rescaling(NamedTuple):
    """Each of `parts` equal runs of a neuron's weights is scaled to sum to `total`. Zero sums stay."""

    total: Node
    absolute: bool = False
    parts: int = 1


@dataclass(eq=False)
class Synapses:
    """Each of `positions` reads `inputs` neurons, and drives `features` through (banks, inputs, features) weights.

    With no `source`, the inputs are drawn from rates. `fields` lists each position's inputs, padded with −1 to a
    multiple of 64; without it, there is one position, which reads them all. `spread` is its inverse: where each
    source's entries start, and those entries, as pairs of position and rank.
    """

    name: str
    source: Layer | None
    target: Layer
    positions: int
    inputs: int
    features: int
    banks: int = 1
    weights: Array | None = None
    fields: Array | None = None
    spread: tuple[Array, Array] | None = None
    # Whether the target is laid out as (features, positions).
    features_first: bool = False
    rule: Rule | None = None
    rescaling: Rescaling | None = None
    # Instead of weights: pass on the spike of the input with the highest of these rates, which the stage keeps.
    pooling: tuple[Array, Stage] | None = None
    # A pass over the source's neurons just before propagation.
    before: Stage | None = None
    # In propagation, the size of each spike, in place of `source.amounts`.
    amounts: Array | None = None
    # A private array of the target that receives the result, in place of `target.current`.
    current: Array | None = None
    # If set, `weights` is a vector of these synapses' weights. They don't learn.
    sparse: SynapseList | None = None

    @property
    def ring(self) -> Array:
        """The recent spikes of sparse synapses' source."""
        return Array(f"ring_{self.name}", Scope.TABLE)

    @property
    def destination(self) -> Array:
        """The array of the target that propagation writes."""
        return self.current or self.target.current

    def get_stages(self) -> list[Stage]:
        """Return the passes over the source's and the target's neurons."""
        tracing = self.rule.tracing if self.rule and self.rule.tracing else ()
        return [stage for stage in (self.before, self.pooling[1] if self.pooling else None, *tracing) if stage]

    @property
    def field_stride(self) -> int:
        """The length of a row of `fields`."""
        return math.ceil(self.inputs / 64) * 64


@dataclass
class Plan:
    """A `run` continues from the network's state. `count` and `learn` present samples' rates, each from rest.

    The layers split into `groups` of rows that don't interact. With `together`, the samples of a run do, and so go
    through each step together.
    """

    task: Literal["run", "count", "learn"]
    layers: list[Layer]
    synapses: list[Synapses]
    groups: int = 1
    # The samples of a run. Only the choice of a GPU schedule depends on it.
    batch_size: int = 1
    together: bool = False
    # BindsNET's `one_step` mode: a layer receives the spikes that earlier layers fired in the same step.
    one_step: bool = False
    # The steps of a presentation of rates, and whether its inputs fire regularly.
    steps: int = 0
    regular: bool = False
    # Arrays to copy after each step, each with its size for one sample and its destination.
    recorded: list[tuple[Array, int, Array]] = field(default_factory=list)
    # The layer of each array that a `total` leaf sums.
    summed_layers: dict[Array, Layer] = field(default_factory=dict)

    def get_stages(self) -> list[Stage]:
        """Return all passes over neurons."""
        parts: list[Layer | Synapses] = [*self.layers, *self.synapses]
        return [stage for part in parts for stage in part.get_stages()]

    def get_neuron_nodes(self) -> list[Node | None]:
        """Return the roots of the expressions of all stages."""
        return [node for stage in self.get_stages() for node in stage.get_nodes()]
