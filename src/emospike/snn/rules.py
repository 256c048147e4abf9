"""Learning rules defined by the weight change at a spike. They run on BindsNET's step loop and in fused kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from bindsnet import learning
from bindsnet.learning import MCC_learning

from emospike.errors import EmospikeError
from emospike.snn.wiring import Wiring, get_wiring


class SpikeRule(learning.LearningRule):
    """A rule whose subclass defines `on_pre`, `on_post` or both, as element-wise functions that return a weight change.

    All changes in a step are computed from the same weights, and are summed over samples and shared positions. The
    connection's `weight_decay`, `wmin` and `wmax` then apply. With `tc_eligibility`, in ms, the changes accumulate in a
    decaying eligibility trace, and each step adds that trace times the run's `reward` to the weights.
    """

    tc_eligibility: float | None = None
    eligibility: torch.Tensor | None = None

    def __init__(self, connection: Any, nu: Any = None, reduction: Any = None, **options: Any) -> None:
        super().__init__(connection, nu, reduction or torch.sum, **options)
        self._wiring: Wiring | None = None

    def on_pre(self, w: torch.Tensor, post_trace: torch.Tensor) -> torch.Tensor | None:
        """Return the change of `w` at a presynaptic spike, or None for no change."""
        return None

    def on_post(self, w: torch.Tensor, pre_trace: torch.Tensor) -> torch.Tensor | None:
        """Return the change of `w` at a postsynaptic spike, or None for no change."""
        return None

    def apply_reward(
        self, eligibility: torch.Tensor | float, change: torch.Tensor, reward: torch.Tensor | float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the `eligibility` trace after this step's `change`, and the weight change that `reward` causes."""
        assert self.tc_eligibility
        eligibility = eligibility * math.exp(-self.connection.dt / self.tc_eligibility) + change
        return eligibility, reward * eligibility

    def update(self, **options: Any) -> None:
        w = self.connection.w
        change = self._compute_change()
        change *= _get_batch_scale(self.reduction, len(self.source.s))
        if self.tc_eligibility:
            if "reward" not in options:
                raise EmospikeError(f"{type(self).__name__} has an eligibility trace, so `run` needs a reward")
            eligibility = 0.0 if self.eligibility is None else self.eligibility
            self.eligibility, change = self.apply_reward(eligibility, change, options["reward"])
        w += change
        super().update()

    def _compute_change(self) -> torch.Tensor:
        """Return the sum of this step's responses, in the shape of the weights."""
        wiring = self._wiring or get_wiring(self.connection)
        if wiring is None:
            raise EmospikeError(f"{type(self).__name__} can't learn on a {type(self.connection).__name__}")
        self._wiring = wiring
        source, target = self.source, self.target
        bank_positions = wiring.positions // wiring.banks
        weights = wiring.arrange_by_bank(self.connection.w)
        change = torch.zeros_like(weights)
        post_traces = wiring.arrange_target(target.x) if target.traces else None
        _add_responses(change, weights, self.on_pre, wiring.arrange_source(source.s), post_traces, bank_positions)
        pre_traces = wiring.arrange_source(source.x) if source.traces else None
        _add_responses(change.mT, weights.mT, self.on_post, wiring.arrange_target(target.s), pre_traces, bank_positions)
        return wiring.from_banks(change, self.connection.w)


def _add_responses(
    change: torch.Tensor,
    weights: torch.Tensor,
    respond: Callable[..., torch.Tensor | None],
    spikes: torch.Tensor,
    traces: torch.Tensor | None,
    bank_positions: int,
) -> None:
    """Add `respond(weights, traces)` to `change` for the synapses of each neuron that fired.

    `spikes` is (samples, positions, neurons), and `traces` is (samples, positions, neurons at the synapses' other end).
    `change` and `weights` are (banks, neurons, neurons at the other end). A bank has `bank_positions` positions.
    """
    samples, positions, neurons = spikes.nonzero(as_tuple=True)
    banks = positions // bank_positions
    active_weights = weights[banks, neurons]
    response = respond(active_weights, None if traces is None else traces[samples, positions])
    if response is not None:
        response = (response * spikes[samples, positions, neurons, None]).expand_as(active_weights)
        change.index_put_((banks, neurons), response, accumulate=True)


def _get_batch_scale(reduction: Any, batch_size: int) -> float:
    """Return the factor that turns a sum over the batch into `reduction`."""
    if reduction not in (torch.sum, torch.squeeze, torch.mean):
        raise EmospikeError(f"a SpikeRule's reduction must be torch.sum or torch.mean, but is {reduction!r}")
    return 1 / batch_size if reduction is torch.mean else 1.0


class PostPre(SpikeRule):
    """Pair-based STDP: depression at each presynaptic spike, and potentiation at each postsynaptic spike."""

    def on_pre(self, w: torch.Tensor, post_trace: torch.Tensor) -> torch.Tensor:
        return -self.nu[0] * post_trace

    def on_post(self, w: torch.Tensor, pre_trace: torch.Tensor) -> torch.Tensor:
        return self.nu[1] * pre_trace


class WeightDependentPostPre(SpikeRule):
    """`PostPre` with soft bounds: a change is proportional to the distance from `wmin` or `wmax`."""

    def on_pre(self, w: torch.Tensor, post_trace: torch.Tensor) -> torch.Tensor:
        return -self.nu[0] * post_trace * (w - self.wmin)

    def on_post(self, w: torch.Tensor, pre_trace: torch.Tensor) -> torch.Tensor:
        return self.nu[1] * pre_trace * (self.wmax - w)


class Hebbian(SpikeRule):
    """Potentiation at both presynaptic and postsynaptic spikes."""

    def on_pre(self, w: torch.Tensor, post_trace: torch.Tensor) -> torch.Tensor:
        return self.nu[0] * post_trace

    def on_post(self, w: torch.Tensor, pre_trace: torch.Tensor) -> torch.Tensor:
        return self.nu[1] * pre_trace


class DiehlAndCook(SpikeRule):
    """At each post-synaptic spike, Δw = η (x_pre − x_tar)(w_max − w)^μ."""

    def __init__(self, connection: Any, x_tar: float = 0.0, mu: float = 1.0, **options: Any) -> None:
        super().__init__(connection, **options)
        self.x_tar = x_tar
        self.mu = mu

    def on_post(self, w: torch.Tensor, pre_trace: torch.Tensor) -> torch.Tensor:
        headroom = self.wmax - w
        return self.nu[1] * (pre_trace - self.x_tar) * (headroom if self.mu == 1 else headroom.clamp(min=0) ** self.mu)


# The equivalent of each BindsNET rule, for connection types that BindsNET's rules do not support.
SPIKE_RULE_BY_STOCK_RULE: dict[type, type[SpikeRule]] = {
    getattr(module, rule.__name__): rule
    for rule in (PostPre, WeightDependentPostPre, Hebbian, DiehlAndCook)
    for module in (learning, MCC_learning)
    if hasattr(module, rule.__name__)
}
