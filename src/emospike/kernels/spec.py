"""The parameters of emospike's networks: geometry, dynamics, and the presentation of inputs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from emospike import encoders
from emospike.encoders.spikes import SpikeCode
from emospike.errors import EmospikeError
from emospike.utils.settings import Settings

Sharing = Literal["none", "rows", "all"]


@dataclass(frozen=True)
class Geometry:
    """Patches on a (channels, height, width) input, each connected to `features` neurons.

    A *bank* is one set of `features` kernels and thresholds. With `sharing="none"` each position has its own bank,
    with `"rows"` each row of positions has one (speech: shared along time), and with `"all"` there is a single bank.
    """

    input_shape: tuple[int, int, int]
    patch: tuple[int, int]
    stride: tuple[int, int]
    features: int
    sharing: Sharing = "none"

    def __post_init__(self) -> None:
        if min(*self.input_shape, *self.patch, *self.stride, self.features) < 1 or min(self.grid) < 1:
            raise EmospikeError(
                f"patch {self.patch} with stride {self.stride} doesn't fit an input of {self.input_shape}"
            )

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patch positions."""
        _, height, width = self.input_shape
        rows = (height - self.patch[0]) // self.stride[0] + 1
        columns = (width - self.patch[1]) // self.stride[1] + 1
        return rows, columns

    @property
    def positions(self) -> int:
        return math.prod(self.grid)

    @property
    def patch_inputs(self) -> int:
        """The number of inputs in one patch, over all channels."""
        return self.input_shape[0] * math.prod(self.patch)

    @property
    def banks(self) -> int:
        return {"none": self.positions, "rows": self.grid[0], "all": 1}[self.sharing]

    @property
    def bank_positions(self) -> int:
        """How many positions share a bank. They are consecutive."""
        return self.positions // self.banks

    @property
    def weight_shape(self) -> tuple[int, int, int]:
        """(banks, patch inputs, features)."""
        return self.banks, self.patch_inputs, self.features

    @cached_property
    def receptive_fields(self) -> np.ndarray:
        """(positions, patch inputs) indices into the flattened input."""
        inputs = np.arange(math.prod(self.input_shape), dtype=np.int32).reshape(self.input_shape)
        windows = sliding_window_view(inputs, (len(inputs), *self.patch))[0, :: self.stride[0], :: self.stride[1]]
        return windows.reshape(self.positions, -1).copy()


class Constants(NamedTuple):
    """The per-step constants that follow from `NeuronDynamics`.

    `tau` is in steps, and `theta_rate` per step. A conductance is multiplied by its `decay` in each step. Its `share`
    is its mean over a step, as a fraction of its value at the start.
    """

    tau: float
    refractory_steps: float
    g_e_decay: float
    g_i_decay: float
    g_e_share: float
    g_i_share: float
    theta_rate: float


class NeuronDynamics(Settings):
    """In ms and mV. The defaults are the paper's, where it gives them."""

    dt: PositiveFloat = 1.0
    """The simulation's step. In ms."""
    tau: PositiveFloat = 100.0
    """The membrane's time constant. In ms."""
    rest: float = -65.0
    """The potential that a neuron leaks toward. In mV."""
    reset: float = -65.0
    """The potential after a spike. In mV."""
    threshold: float = -52.0
    """The potential at which a neuron fires, before its own θ is added. In mV."""
    e_exc: float = 0.0
    """The excitatory synapses' reversal potential. In mV."""
    e_inh: float = -100.0
    """The inhibitory synapses' reversal potential. In mV."""
    refractory: NonNegativeFloat = 5.0
    """How long a neuron is silent after a spike. In ms."""
    tau_e: PositiveFloat = 1.0
    """The excitatory conductance's time constant. In ms."""
    tau_i: PositiveFloat = 2.0
    """The inhibitory conductance's time constant. In ms."""
    inhibition: NonNegativeFloat = 17.0
    """What a spike adds to the inhibitory conductance of the patch's other neurons. In leak conductances."""
    theta_plus: NonNegativeFloat = 0.05
    """How far each spike raises its neuron's θ, while learning. In mV."""
    tau_theta: PositiveFloat = 1e7
    """The time constant of θ's decay, while learning. In ms."""

    @model_validator(mode="after")
    def _require_threshold_above_rest(self) -> "NeuronDynamics":
        if self.threshold <= max(self.rest, self.reset):
            raise ValueError(f"threshold must lie above rest and reset, but is {self.threshold}")
        return self

    def compute_constants(self) -> Constants:
        """Return the constants for a step of `dt` ms."""
        excitatory_rate, inhibitory_rate = self.dt / self.tau_e, self.dt / self.tau_i
        return Constants(
            tau=self.tau / self.dt,
            refractory_steps=round(self.refractory / self.dt),
            g_e_decay=math.exp(-excitatory_rate),
            g_i_decay=math.exp(-inhibitory_rate),
            g_e_share=-math.expm1(-excitatory_rate) / excitatory_rate,
            g_i_share=-math.expm1(-inhibitory_rate) / inhibitory_rate,
            theta_rate=self.dt / self.tau_theta,
        )


class Dynamics(NeuronDynamics):
    """Neurons, and how their synapses learn."""

    inhibition_delay: float = Field(default=1.5, ge=0, le=20)
    """The time from a spike to the inhibition that it causes. In ms."""
    tau_trace: PositiveFloat = 20.0
    """The time constant of an input's trace, which gains 1 at each of its spikes. In ms."""
    learning_rate: NonNegativeFloat = 0.01
    """STDP's η. With `null` it is 0.0003 √`features`, up to 0.01."""
    trace_target: float = 0.4
    """STDP's x_tar: a synapse whose trace is lower is weakened when its neuron fires."""
    w_max: PositiveFloat = 1.0
    """The maximum weight. In leak conductances."""
    mu: NonNegativeFloat = 1.0
    """STDP's μ: how much a change shrinks as its weight nears `w_max`."""
    weight_mean: PositiveFloat = 0.16
    """The mean to which each neuron's weights are rescaled after a sample. In leak conductances."""


class Presentation(Settings):
    """How a sample's rates are shown: for how long, and in which registered spike `code`.

    One that draws under `min_spikes` is shown again, up to `retries` times, each time brighter by `brighten` of its
    first rates.
    """

    time: float = Field(default=350.0, gt=0, le=60_000)
    """How long a sample, or a patch, is shown. In ms."""
    code: str = "poisson"
    """The encoder that turns rates into spikes: `poisson`, `regular` or your own."""
    code_settings: dict[str, Any] = Field(default_factory=dict)
    """That encoder's own settings, as a dict."""
    min_spikes: NonNegativeInt = 5
    """A presentation with fewer output spikes than this is repeated at higher input rates. In spikes."""
    retries: int = Field(default=8, ge=0, le=100)
    """The maximum number of repeats of a presentation that has fewer than `min_spikes`."""
    brighten: NonNegativeFloat = 0.5
    """The fraction of the original input rates that each retry adds."""

    def create_spike_code(self) -> SpikeCode:
        """Return the encoder that `code` names, with `code_settings`."""
        code = encoders.create(self.code, **self.code_settings)
        if not isinstance(code, SpikeCode):
            raise EmospikeError(f"the encoder '{self.code}' is not a spike code, as poisson and regular are")
        return code

    def count_steps(self, dt: float) -> int:
        """Return the number of steps of `dt` ms in one presentation."""
        return int(self.time / dt)

    def compute_gain(self, dt: float, attempt: int) -> float:
        """Return the factor from a rate in Hz to a spike probability per step of `dt` ms, for this `attempt`."""
        return dt / 1000 * (1 + self.brighten * attempt)


class Lif(NamedTuple):
    """SEEN's neuron: its leak, its threshold, and the half-width of its surrogate gradient."""

    decay: float = 0.2
    threshold: float = 0.3
    width: float = 0.5
