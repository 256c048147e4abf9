"""The interface of a compiled plan, which the CPU and GPU back ends implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from emospike.kernels.codegen.modules import get_source_digest
from emospike.kernels.ir.expressions import Node
from emospike.kernels.ir.plan import Plan

# The tensor for each of a plan's arrays, and in a random run the integer `key`.
Arguments = Mapping[str, torch.Tensor | int]
# For each `scalar` leaf, the function that reads its value before a launch.
ScalarReaders = Mapping[str, Callable[[], Any]]


class Kernel(ABC):
    """`source` is the generated code. `is_random` says whether `run` needs the argument `key`."""

    plan: Plan
    source: str
    is_random: bool

    @property
    def digest(self) -> str:
        return get_source_digest(self.source)

    @abstractmethod
    def run(self, arguments: Arguments, steps: int, batch_size: int) -> None:
        """Advance the state in `arguments` by `steps` steps."""

    @abstractmethod
    def count(self, arguments: Arguments, rates: torch.Tensor, key: int, gain: float) -> None:
        """Fill the plan's count arrays. `rates` is contiguous (samples, inputs); `gain` turns it into probabilities."""

    @abstractmethod
    def learn(
        self, arguments: Arguments, rates: torch.Tensor, keys: np.ndarray, gains: list[float], min_spikes: int
    ) -> torch.Tensor:
        """Learn from each sample in turn, and return the spike count of its last presentation.

        A sample with fewer than `min_spikes` is presented again. `keys` is (samples, attempts), `gains` (attempts,).
        """


def get_number_readers(numbers: Iterable[Node], scalars: ScalarReaders) -> list[Callable[[], Any]]:
    """Return a function that reads each of `numbers`, which are `scalar` or `number` leaves."""
    return [scalars[node.detail] if node.operation == "scalar" else node.detail.__float__ for node in numbers]
