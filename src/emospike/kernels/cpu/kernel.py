"""Compile a plan with Numba, and distribute its programs over threads."""

import math
import threading
from array import array
from functools import cached_property
from operator import call
from typing import Any

import numpy as np
import torch

from emospike.kernels.codegen.modules import load_module
from emospike.kernels.cpu import intrinsics, routines
from emospike.kernels.cpu.codegen import sparse
from emospike.kernels.cpu.codegen.program import write_program
from emospike.kernels.cpu.codegen.weights import FEATURE_BLOCK
from emospike.kernels.ir.plan import Plan
from emospike.kernels.kernel import Arguments, Kernel, ScalarReaders, get_number_readers
from emospike.utils.threads import get_thread_count, map_threads

# How often a program polls an incomplete tally before it saves its progress and exits: some milliseconds' worth.
MAX_POLLS = 200_000
# Below this many neuron-steps, starting threads takes longer than they save.
THREADED_WORK = 2_000_000
# The bytes of weights that a learning program keeps in its core's cache.
CACHE_BYTES = 450_000


class CpuKernel(Kernel):
    """`plan` compiled with Numba. A *program* is one call of the generated function, on one thread."""

    def __init__(self, plan: Plan, scalars: ScalarReaders) -> None:
        self.plan = plan
        self._program = write_program(plan, intrinsics.LANES)
        self.source = self._program.source
        self.is_random = "key" in self._program.slots
        self._number_readers = get_number_readers(self._program.numbers, scalars)
        self._neuron_count = sum(layer.size for layer in plan.layers)
        self._index_arrays: dict[str, torch.Tensor] = {}
        for synapses in plan.synapses:
            if synapses.sparse:
                self._index_arrays |= sparse.create_index_arrays(synapses)
        self._thread_state = threading.local()

    def run(self, arguments: Arguments, steps: int, batch_size: int) -> None:
        arguments = {**arguments, **self._index_arrays, "steps": steps, "batch": batch_size}
        if self.plan.together:
            self._launch_programs(arguments, 1, batch_size)
        else:
            program_count = self._count_programs(batch_size, steps * batch_size)
            self._launch_programs(arguments, program_count, program_count)

    def count(self, arguments: Arguments, rates: torch.Tensor, key: int, gain: float) -> None:
        program_count = self._count_programs(len(rates) * self.plan.groups, len(rates) * self.plan.steps)
        arguments = {**arguments, **_get_rate_arguments(rates, np.array([[key]]), [gain])}
        self._launch_programs(arguments, program_count, program_count)

    def learn(
        self, arguments: Arguments, rates: torch.Tensor, keys: np.ndarray, gains: list[float], min_spikes: int
    ) -> torch.Tensor:
        sample_count, attempt_count = keys.shape
        running_count = self._count_programs(self.plan.groups, sample_count * self.plan.steps)
        # With no repeats to agree on, each group takes all the samples while its weights are in cache.
        program_count = self.plan.groups
        if attempt_count > 1:
            # A program takes as many groups as fit in the cache, which nearly always fire enough to continue alone.
            weight_bytes = sum(4 * each.banks * each.inputs * each.features for each in self.plan.synapses)
            cache_count = math.ceil(weight_bytes / CACHE_BYTES / running_count) * running_count
            program_count = min(max(cache_count, 1), self.plan.groups)
        cursors = torch.zeros(program_count, dtype=torch.int64)
        tallies = torch.zeros(keys.shape, dtype=torch.int64)
        arguments = {
            **arguments,
            **_get_rate_arguments(rates, keys, gains),
            "cursors": cursors,
            "tallies": tallies,
            "attempts": attempt_count,
            "min_spikes": min_spikes,
            "max_polls": 1 if program_count > running_count else MAX_POLLS,
        }
        for synapses in self.plan.synapses:
            block_count = synapses.banks * math.ceil(synapses.features / FEATURE_BLOCK)
            arguments[f"{synapses.name}_touched"] = torch.ones(block_count, dtype=torch.int32)
        self._launch_programs(arguments, program_count, program_count)
        while attempt_count > 1 and cursors.min() < 2 * keys.size:
            self._launch_programs(arguments, program_count, program_count)
        last_attempts = (tallies > 0).sum(dim=1, keepdim=True) - 1
        return tallies.gather(1, last_attempts)[:, 0] // routines.SPIKE

    @cached_property
    def _function(self) -> Any:
        return load_module(self.source, vars(intrinsics) | vars(routines)).simulate

    def _count_programs(self, job_count: int, steps: int) -> int:
        if job_count > 1 and steps * self._neuron_count > THREADED_WORK:
            return min(job_count, get_thread_count())
        return 1

    def _get_private_address(self, copy_count: int) -> int:
        size = copy_count * self._program.private_bytes
        memory = getattr(self._thread_state, "memory", None)
        if memory is None or memory.nbytes < size:
            memory = self._thread_state.memory = torch.empty(size, dtype=torch.uint8)
        return memory.data_ptr()

    def _launch_programs(self, arguments: Arguments, program_count: int, private_copy_count: int) -> None:
        # `array` and `map` take a fraction of NumPy's time, which matters to a run of one step.
        numbers = array("f", map(call, self._number_readers))
        arguments = {
            **arguments,
            "numbers": numbers.buffer_info()[0],
            "private": self._get_private_address(private_copy_count),
            "programs": program_count,
        }
        entries = map(arguments.__getitem__, self._program.slots)
        table = array("q", [entry if isinstance(entry, int) else entry.data_ptr() for entry in entries])
        address = table.buffer_info()[0]
        if program_count == 1:
            self._run_program(address, 0)
        else:
            list(map_threads(lambda program: self._run_program(address, program), range(program_count)))

    def _run_program(self, table_address: int, program: int) -> None:
        """Run with denormals flushed: decaying variables reach them, and many CPUs are 100 times slower on them."""
        function = self._function
        was_flushing = math.ulp(0.0) == 0
        torch.set_flush_denormal(True)
        try:
            function(table_address, program)
        finally:
            torch.set_flush_denormal(was_flushing)


def _get_rate_arguments(rates: torch.Tensor, keys: np.ndarray, gains: list[float]) -> Arguments:
    return {
        "rates": rates,
        "samples": len(rates),
        "rate_count": rates.shape[1],
        "keys": torch.from_numpy(keys.astype(np.int64, order="C")),
        "gains": torch.tensor(gains, dtype=torch.float32),
    }
