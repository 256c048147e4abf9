"""Synapses that are stored as a list, each with a delay."""

from dataclasses import dataclass

import torch


@dataclass(eq=False)
class SynapseList:
    """The source, the target and the delay, in steps, of each element of a vector of weights.

    `Synapses.ring` is (samples, `slot_count`, source neurons). The spikes that a connection without delay would
    receive in step t lie in its slot t mod `slot_count`, for negative t too.
    """

    sources: torch.Tensor
    targets: torch.Tensor
    delays: torch.Tensor
    max_delay: int

    @property
    def slot_count(self) -> int:
        """One more than a step reads, so that a program may write the next step's spikes while others read."""
        return self.max_delay + 2


def sort_synapses(keys: torch.Tensor, key_count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the order that sorts synapses by their `keys`, and the `key_count + 1` bounds of each key's synapses."""
    sorted_keys, order = keys.sort(stable=True)
    return order, torch.searchsorted(sorted_keys, torch.arange(key_count + 1, device=keys.device))
