"""Connections that BindsNET lacks."""

from typing import Any

import torch
from bindsnet.network.nodes import Nodes
from bindsnet.network.topology import Connection

from emospike.errors import EmospikeError

# The most elements, for each sample, in the history of a connection's spikes.
MAX_HISTORY_SIZE = 2**30


class DelayConnection(Connection):
    """A `Connection` whose spikes arrive `delay` ms later, rounded to whole steps. With 0, it is a `Connection`.

    `w` is (source.n, target.n), dense or sparse. `delay` is a number, or has one for each synapse: as a tensor of
    `w`'s shape, or for a sparse `w` as a vector in the order of its values. A spike is multiplied by the weight at the
    time of its arrival. `spikes_in_transit` is (samples, steps, source.n), with the latest step first.
    """

    delay: torch.Tensor
    spikes_in_transit: torch.Tensor

    def __init__(self, source: Nodes, target: Nodes, delay: Any = 0.0, **options: Any) -> None:
        weights = options.get("w")
        if isinstance(weights, torch.Tensor) and weights.layout != torch.strided:
            options["w"] = weights.to_sparse_coo()
        super().__init__(source, target, **options)
        if self.w.shape != (source.n, target.n):
            raise EmospikeError(f"w has shape {tuple(self.w.shape)}, expected ({source.n}, {target.n})")
        if self.w.is_sparse:  # torch cannot deep-copy a sparse Parameter
            self.register_buffer("w", self._parameters.pop("w").data)
        self.register_buffer("delay", _convert_delay(delay, self.w))
        self.register_buffer("spikes_in_transit", self.w.new_zeros(0, layout=torch.strided), persistent=False)

    def compute(self, s: torch.Tensor) -> torch.Tensor:
        current = self._advance(s)
        return (current if self.b is None else current + self.b).view(len(s), *self.target.shape)

    def _advance(self, s: torch.Tensor) -> torch.Tensor:
        """Put the spikes `s` in transit, and return the (samples, target.n) weighted sum of those that arrive."""
        delay_steps = self.get_delay_steps()
        history = self.get_history(len(s), int(delay_steps.max()))
        spikes = torch.cat([s.reshape(len(s), 1, -1).to(history.dtype), history], dim=1)
        self.spikes_in_transit = spikes[:, :-1]
        if delay_steps.ndim == 0:
            return spikes[:, -1] @ self.w
        sources, targets = get_synapse_indices(self.w)
        arriving = spikes[:, delay_steps.flatten(), sources] * get_synapse_values(self.w)
        return spikes.new_zeros(len(s), self.target.n).index_add_(1, targets, arriving)

    def get_delay_steps(self) -> torch.Tensor:
        """Return `delay` in whole steps. It is checked here, since it may have been edited."""
        delay = _convert_delay(self.delay, self.w)
        return (delay / getattr(self, "dt", 1.0)).round().long()

    def get_history(self, batch_size: int, step_count: int) -> torch.Tensor:
        """Return `spikes_in_transit` with `step_count` steps. A new `batch_size` clears it, as it does a layer."""
        if step_count * self.source.n > MAX_HISTORY_SIZE:
            raise EmospikeError(
                f"a delay of {step_count:,} steps for {self.source.n:,} source neurons exceeds the limit of "
                f"{MAX_HISTORY_SIZE:,} for their product; delay is in ms"
            )
        if len(self.spikes_in_transit) != batch_size:
            return self.spikes_in_transit.new_zeros(batch_size, step_count, self.source.n)
        return torch.nn.functional.pad(self.spikes_in_transit, (0, 0, 0, step_count - self.spikes_in_transit.shape[1]))

    def reset_state_variables(self) -> None:
        super().reset_state_variables()
        self.spikes_in_transit = self.spikes_in_transit.new_zeros(0)


def get_synapse_indices(weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the source and the target of each stored element of the (sources, targets) matrix `weights`."""
    if weights.is_sparse:
        sources, targets = weights._indices()
        return sources, targets
    indices = torch.arange(weights.numel(), device=weights.device)
    return indices // weights.shape[1], indices % weights.shape[1]


def get_synapse_values(weights: torch.Tensor) -> torch.Tensor:
    """Return the stored elements of `weights` as a vector. Duplicate indices of a sparse matrix are not summed."""
    return weights._values() if weights.is_sparse else weights.flatten()


def _convert_delay(delay: Any, weights: torch.Tensor) -> torch.Tensor:
    """Return `delay` as one number, or in the shape of dense `weights`, or as a vector for sparse ones."""
    delay = torch.as_tensor(delay).to(weights.device, torch.float32)
    if delay.layout != torch.strided and delay.shape == weights.shape:
        delay = _look_up_sparse(delay, weights) if weights.is_sparse else delay.to_dense()
    elif weights.is_sparse and delay.shape == weights.shape:
        delay = delay[get_synapse_indices(weights)]
    stored_shape = get_synapse_values(weights).shape if weights.is_sparse else weights.shape
    if delay.ndim and delay.shape != stored_shape:
        raise EmospikeError(f"delay has shape {tuple(delay.shape)}, expected a number or {tuple(stored_shape)}")
    is_valid = delay.isfinite() & (delay >= 0)
    if not is_valid.all():
        raise EmospikeError(f"delay must be finite and at least 0 ms, but holds {float(delay[~is_valid][0])}")
    return delay if delay.numel() else delay.new_zeros(())


def _look_up_sparse(matrix: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Return the sparse `matrix` at each stored element of `weights`."""
    matrix = matrix.to_sparse_coo().coalesce()
    keys = _get_flat_indices(matrix)
    queries = _get_flat_indices(weights)
    positions = torch.searchsorted(keys, queries)
    is_stored = torch.nn.functional.pad(keys, (0, 1), value=-1)[positions] == queries
    return torch.nn.functional.pad(matrix.values(), (0, 1))[positions] * is_stored


def _get_flat_indices(matrix: torch.Tensor) -> torch.Tensor:
    rows, columns = get_synapse_indices(matrix)
    return rows * matrix.shape[1] + columns
