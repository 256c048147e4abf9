"""The Diehl–Cook network's layers and synapses, as tensor operations. Kernels are traced from this code."""

from typing import Any, ClassVar

import numpy as np
import torch
from bindsnet.network.nodes import Nodes
from bindsnet.network.topology import AbstractConnection
from numpy.typing import ArrayLike

from emospike.kernels.spec import Dynamics, Geometry, NeuronDynamics
from emospike.snn import rules
from emospike.snn.base_classes import Connection
from emospike.snn.wiring import Wiring, identity
from emospike.utils.threads import split_range


class ConductanceNodes(Nodes):
    """(positions, features) LIF neurons with conductance synapses and an adaptive threshold.

        τ dV/dt = (E_rest − V) + g_e (E_exc − V) + g_i (E_inh − V)

    Integration is by backward Euler: forward Euler diverges once g_e + g_i exceeds 2τ, which a dozen inhibitory spikes
    cause. Positive input adds to g_e and negative input to g_i. Each conductance is its mean over the step, so that a
    spike delivers the same charge for any step length. During learning, each spike raises θ for its feature and bank.
    θ decays in closed form at each reset, which represents the resting period between samples.

    `theta` is the initial (banks, features) θ in mV, and `options` are passed to BindsNET's `Nodes`.
    """

    # The state variables that reset to zero. A subclass lists its additional ones, and gets a tensor for each.
    variables: ClassVar[tuple[str, ...]] = ("g_e", "g_i", "refractory")

    s: torch.Tensor
    v: torch.Tensor
    g_e: torch.Tensor
    g_i: torch.Tensor
    refractory: torch.Tensor
    theta: torch.Tensor
    steps_learned: torch.Tensor

    def __init__(
        self,
        geometry: Geometry,
        dynamics: NeuronDynamics,
        theta: torch.Tensor | np.ndarray | None = None,
        **options: Any,
    ) -> None:
        super().__init__(shape=[geometry.positions, geometry.features], **{"traces": True} | options)
        self.geometry = geometry
        self.dynamics = NeuronDynamics.from_settings(dynamics)
        for name in ("theta", "steps_learned"):
            self.register_buffer(name, torch.zeros(geometry.banks, geometry.features))
        if theta is not None:
            self.theta.copy_(torch.as_tensor(theta))
        for name in ("v", *ConductanceNodes.variables, *self.variables):
            self.register_buffer(name, torch.empty(0), persistent=False)
        # The inhibitory conductance that `LateralInhibition` delivers for the next step.
        self.inhibition_due: torch.Tensor | float = 0.0

    def compute_decays(self, dt: float) -> None:
        super().compute_decays(dt)
        self.dynamics = self.dynamics.model_copy(update={"dt": dt})

    def forward(self, x: torch.Tensor) -> None:
        dynamics = self.dynamics
        constants = dynamics.compute_constants()
        self.g_e = self.g_e * constants.g_e_decay + x.clamp(min=0) * constants.g_e_share
        self.g_i = self.g_i * constants.g_i_decay + (self.inhibition_due - x.clamp(max=0)) * constants.g_i_share
        self.inhibition_due = 0.0
        numerator = self.v * constants.tau + (dynamics.rest + self.g_e * dynamics.e_exc + self.g_i * dynamics.e_inh)
        v = torch.where(self.refractory > 0, self.v, numerator / (constants.tau + 1 + self.g_e + self.g_i))
        self.s = v > self.threshold()
        self.v = torch.where(self.s, dynamics.reset, v)
        self.refractory = torch.where(self.s, float(constants.refractory_steps), (self.refractory - 1).clamp(min=0))
        super().forward(x)
        if self.learning:
            self.theta += dynamics.theta_plus * self.sum_by_bank(self.s)
            self.steps_learned += 1

    def threshold(self) -> torch.Tensor:
        """Return the (positions, features) firing thresholds in mV, including θ."""
        return self.expand_banks(self.theta) + self.dynamics.threshold

    def expand_banks(self, values: torch.Tensor) -> torch.Tensor:
        """Repeat (banks, features) `values` to (positions, features)."""
        return values.repeat_interleave(self.geometry.bank_positions, dim=0)

    def sum_by_bank(self, values: torch.Tensor) -> torch.Tensor:
        """Sum (batch, positions, features) `values` to (banks, features)."""
        return values.unflatten(1, (self.geometry.banks, -1)).sum(dim=(0, 2))

    def set_batch_size(self, batch_size: int) -> None:
        super().set_batch_size(batch_size)
        self.v = self.theta.new_zeros(batch_size, *self.shape)
        self._reset_to_rest()

    def reset_state_variables(self) -> None:
        self.s = torch.zeros_like(self.s)
        super().reset_state_variables()
        self._reset_to_rest()
        if self.learning:
            self.theta *= torch.exp(-self.dynamics.compute_constants().theta_rate * self.steps_learned)
            self.steps_learned.zero_()

    def _reset_to_rest(self) -> None:
        self.v = torch.full_like(self.v, self.dynamics.rest)
        for name in (*ConductanceNodes.variables, *self.variables):
            setattr(self, name, torch.zeros_like(self.v))


class RelayNodes(Nodes):
    """The inhibitory neurons. Each fires whenever its excitatory neuron does.

    Inhibition arrives on average 1.5 steps after a threshold crossing, and every neuron that crosses in that interval
    also fires. So that a shorter step does not sharpen the competition, spikes are queued for the remainder of `delay`,
    in ms.
    """

    # Each queue is a shift register in a float32, which has this many exact bits: one for each step.
    QUEUE_BITS = 24

    def __init__(self, delay: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.delay = delay
        self.waiting_steps = 0

    def compute_decays(self, dt: float) -> None:
        super().compute_decays(dt)
        self.waiting_steps = max(0, round(self.delay / dt - 1.5))

    def forward(self, x: torch.Tensor) -> None:
        spikes = x > 0
        for name, length in self._list_queues():
            queue = getattr(self, name)
            shifted = (queue * 0.5).floor()
            setattr(self, name, shifted + spikes * 2.0 ** (length - 1))
            spikes = queue > 2 * shifted
        self.s = spikes
        super().forward(x)

    def set_batch_size(self, batch_size: int) -> None:
        super().set_batch_size(batch_size)
        for name, _ in self._list_queues():
            self.register_buffer(name, torch.zeros_like(self.s, dtype=torch.float32), persistent=False)

    def reset_state_variables(self) -> None:
        super().reset_state_variables()
        for name, _ in self._list_queues():
            getattr(self, name).zero_()

    def _list_queues(self) -> list[tuple[str, int]]:
        """Return the buffer name and the length in steps of each queue. A spike passes through them in order."""
        spans = split_range(self.waiting_steps, self.QUEUE_BITS)
        return [(f"queue{span.start}", span.stop - span.start) for span in spans]


class OneToOneConnection(Connection):
    """Connects each source neuron to the target neuron with the same index, with weight 1."""

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        return s.float()


class LateralInhibition(Connection):
    """Connects each inhibitory neuron to the other features at its position.

    Each spike adds `dynamics.inhibition` to the inhibitory conductance of a `ConductanceNodes` target. For any other
    target, it subtracts `strength` from the input.
    """

    def __init__(self, source: Nodes, target: Nodes, strength: float = 0.0) -> None:
        super().__init__(source, target)
        self.strength = strength

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        spikes = s.float()
        other_spike_counts = spikes.sum(-1, keepdim=True) - spikes
        if not isinstance(self.target, ConductanceNodes):
            return other_spike_counts * -self.strength
        # BindsNET sums a layer's inputs, so inhibition that was returned as input would cancel excitation.
        self.target.inhibition_due = other_spike_counts * self.target.dynamics.inhibition
        return spikes * 0

    def get_strength(self) -> float:
        """Return what each spike adds to the target's inhibitory conductance, or subtracts from its input."""
        return self.target.dynamics.inhibition if isinstance(self.target, ConductanceNodes) else self.strength


class PatchConnection(AbstractConnection):
    """Connects the patches of a layer of `geometry`'s input size to (positions, features) neurons.

    `w` is (banks, inputs, features), and random by default. `geometry` defaults to the target's. `options` are those of
    BindsNET's `Connection`, and `update_rule` may be a BindsNET rule. `dynamics` supplies the defaults for learning.
    """

    fields: torch.Tensor

    def __init__(
        self,
        source: Nodes,
        target: Nodes,
        w: torch.Tensor | ArrayLike | None = None,
        geometry: Geometry | None = None,
        dynamics: Dynamics | None = None,
        **options: Any,
    ) -> None:
        geometry = geometry or target.geometry
        dynamics = dynamics or Dynamics()
        rule = options.pop("update_rule", rules.DiehlAndCook if dynamics.learning_rate else None)
        rule = rules.SPIKE_RULE_BY_STOCK_RULE.get(rule, rule)
        defaults = {
            "nu": dynamics.learning_rate,
            "x_tar": dynamics.trace_target,
            "mu": dynamics.mu,
            "wmin": 0.0,
            "wmax": dynamics.w_max,
            "norm": dynamics.weight_mean * geometry.patch_inputs,
        }
        super().__init__(source, target, update_rule=rule, **defaults | options)
        if w is None:
            w = torch.rand(geometry.weight_shape) + 0.01
            w *= dynamics.weight_mean / w.mean(dim=1, keepdim=True)
        w = torch.as_tensor(np.asarray(w), dtype=torch.float32).reshape(geometry.weight_shape)
        self.w = torch.nn.Parameter(w.clone(), requires_grad=False)
        self.register_buffer("fields", torch.from_numpy(geometry.receptive_fields).long(), persistent=False)

    @property
    def wiring(self) -> Wiring:
        banks, inputs, features = self.w.shape
        return Wiring(inputs, features, identity, banks, self.fields)

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        patches = s.flatten(1).to(self.w.dtype)[:, self.fields].unflatten(1, (len(self.w), -1))
        return torch.einsum("nbpi,bif->nbpf", patches, self.w).reshape(len(s), *self.target.shape)

    def update(self, **options: Any) -> None:
        super().update(**options)

    def normalize(self) -> None:
        if self.training and self.norm is not None:
            total = self.w.sum(dim=1, keepdim=True)
            self.w.mul_(self.norm / torch.where(total == 0, 1, total))

    def reset_state_variables(self) -> None:
        pass
