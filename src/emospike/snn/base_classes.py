"""Variants of BindsNET's base classes, shared by the STDP and surrogate-gradient networks."""

from typing import Any

import torch
from bindsnet.network.nodes import Input, Nodes
from bindsnet.network.topology import AbstractConnection


class Stimulus(Input):
    """An input layer that can be reset safely: BindsNET's `Input` zeroes the last step of the caller's tensor."""

    s: torch.Tensor

    def reset_state_variables(self) -> None:
        self.s = torch.zeros_like(self.s)
        super().reset_state_variables()


class Connection(AbstractConnection):
    """A connection whose `update`, `normalize` and `reset_state_variables` do nothing unless overridden."""

    def __init__(self, source: Nodes, target: Nodes, **options: Any) -> None:
        super().__init__(source, target, **options)
        for name in ("wmin", "wmax"):  # buffers, so that `parameters()` yields only weights
            self.register_buffer(name, self._parameters.pop(name).data)

    def update(self, **options: Any) -> None:
        pass

    def normalize(self) -> None:
        pass

    def reset_state_variables(self) -> None:
        pass
