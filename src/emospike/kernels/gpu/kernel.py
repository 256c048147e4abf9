"""A plan compiled with Triton: `run`, `count` and `learn` on either GPU schedule."""

from itertools import accumulate

import numpy as np
import torch

from emospike.kernels.gpu.codegen import sparse
from emospike.kernels.gpu.codegen.program import write_program
from emospike.kernels.gpu.input_spikes import InputSpikes
from emospike.kernels.gpu.launcher import Launcher
from emospike.kernels.gpu.layout import choose_layout, divide_up
from emospike.kernels.gpu.lowering import get_given_input, is_precomputed
from emospike.kernels.gpu.table import Table
from emospike.kernels.ir.plan import Plan
from emospike.kernels.kernel import Arguments, Kernel, ScalarReaders, get_number_readers
from emospike.utils.threads import split_range

# The memory for the input spikes and the private state of the samples that are simulated at once.
WORKSPACE_BYTES = 2**30
SCRATCH_ALIGNMENT = 256


class GpuKernel(Kernel):
    """`plan` compiled with Triton for `device`, which under Triton's interpreter is the CPU."""

    def __init__(self, plan: Plan, scalars: ScalarReaders, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self.layout = choose_layout(plan)
        self.program = write_program(plan, self.layout)
        self.source = self.program.source
        table = self.program.table
        self.is_random = "key" in table.slots
        self._slots = {name: index for index, name in enumerate(table.slots)}
        readers = get_number_readers(table.numbers, scalars)
        self._number_readers = dict(zip(table.numbers.values(), readers, strict=True))
        self._inputs = {synapses: InputSpikes(synapses) for synapses in plan.synapses if is_precomputed(synapses)}
        self._given_inputs = [(inputs, get_given_input(synapses)) for synapses, inputs in self._inputs.items()]
        self._index_arrays: dict[str, torch.Tensor] = {}
        for synapses in plan.synapses:
            if synapses.sparse:
                self._index_arrays |= sparse.create_index_arrays(synapses)
        self._launcher = Launcher(self.program, device)

    def run(self, arguments: Arguments, steps: int, batch_size: int) -> None:
        table = self._create_table(arguments, steps, batch_size)
        if self.is_random:
            table.update({"key": int(arguments["key"]) & 0xFFFFFFFF})  # only these bits enter a random stream
        for inputs, arrays in self._given_inputs:
            assert arrays
            given, initial = (torch.as_tensor(arguments[array.name]) for array in arrays)
            table.update(inputs.list_given(initial, given, steps))
        self._simulate_samples(table, steps, batch_size)

    def count(self, arguments: Arguments, rates: torch.Tensor, key: int, gain: float) -> None:
        keys = torch.full([1], key, device=self.device)
        for span in split_range(len(rates), self._get_max_trains()):
            sample_count = span.stop - span.start
            table = self._create_table(arguments, self.plan.steps, sample_count)
            outputs = self.program.table.sample_arrays & arguments.keys()
            table.update({name: torch.as_tensor(arguments[name])[span] for name in outputs} | {"key": key})
            self._draw_inputs(table, arguments, rates[span], keys.expand(sample_count), gain)
            self._simulate_samples(table, self.plan.steps, sample_count)

    def learn(
        self, arguments: Arguments, rates: torch.Tensor, keys: np.ndarray, gains: list[float], min_spikes: int
    ) -> torch.Tensor:
        device_keys = torch.from_numpy(keys.T.astype(np.int64, order="C")).to(self.device, non_blocking=True)
        totals = [
            self._learn_span(arguments, rates[span], device_keys[:, span], gains, min_spikes)
            for span in split_range(len(rates), self._get_max_trains())
        ]
        return torch.cat(totals)

    def _learn_span(
        self, arguments: Arguments, rates: torch.Tensor, keys: torch.Tensor, gains: list[float], min_spikes: int
    ) -> torch.Tensor:
        """Learn from samples whose spikes fit in the workspace. `keys` is (attempts, samples)."""
        table, totals = self._prepare_learning(arguments, rates, keys[0], gains[0])
        if len(gains) == 1:
            self._present_trains(table, 0, len(rates), min_spikes=0)
            return totals.sum(dim=1)
        # The total of several programs is known only after their launch, and none may wait for the others.
        decides_alone = self.layout.is_resident and self.layout.groups == 1
        spike_counts: list[int] = []
        while (first := len(spike_counts)) < len(rates):
            stop = len(rates) if decides_alone else first + 1
            self._present_trains(table, first, stop, min_spikes)
            for spike_count in totals[first:stop].cpu().sum(dim=1).tolist():
                spike_counts.append(spike_count)
                if spike_count < min_spikes:
                    break
            last = slice(len(spike_counts) - 1, len(spike_counts))
            for attempt in range(1, len(gains)):
                if spike_counts[-1] >= min_spikes:
                    break
                retry_table, retry_totals = self._prepare_learning(
                    arguments, rates[last], keys[attempt, last], gains[attempt]
                )
                self._present_trains(retry_table, 0, 1, min_spikes)
                spike_counts[-1] = int(retry_totals.cpu().sum())
        return torch.tensor(spike_counts, device=self.device)

    def _prepare_learning(
        self, arguments: Arguments, rates: torch.Tensor, keys: torch.Tensor, gain: float
    ) -> tuple[Table, torch.Tensor]:
        """Return the table for presenting `rates`, and the (samples, programs) tensor for the spike totals."""
        table = self._create_table(arguments, self.plan.steps, 1)
        totals = torch.empty(len(rates), self.layout.groups * self.layout.tiles, dtype=torch.int32, device=self.device)
        table.update({"keys": keys, "spike_totals": totals})
        self._draw_inputs(table, arguments, rates, keys, gain)
        return table, totals

    def _present_trains(self, table: Table, first: int, stop: int, min_spikes: int) -> None:
        """Learn from the trains `first` to `stop`. A resident kernel stops after one with fewer than `min_spikes`."""
        if self.layout.is_resident:
            table.update({"first_train": first, "stop_train": stop, "min_spikes": min_spikes})
            self._launcher.launch_learning(table)
            return
        for train in range(first, stop):
            table.update({"first_train": train})
            self._launcher.launch_stepped(table, self.plan.steps, 1)

    def _simulate_samples(self, table: Table, steps: int, sample_count: int) -> None:
        if self.layout.is_resident:
            self._launcher.launch_resident(table, sample_count)
        else:
            self._launcher.launch_stepped(table, steps, sample_count)

    def _create_table(self, arguments: Arguments, steps: int, sample_count: int) -> Table:
        table = Table(self._slots, self._number_readers, self.device)
        table.update(arguments)
        table.update(self._index_arrays)
        table.update({"steps": steps, "batch": sample_count})
        if scratch_bytes := self.program.table.scratch_bytes:
            sizes = [
                divide_up(size * sample_count, SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT for size in scratch_bytes.values()
            ]
            table.scratch = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device)
            addresses = accumulate(sizes, initial=table.scratch.data_ptr())
            table.update(dict(zip(scratch_bytes, addresses, strict=False)))
        return table

    def _draw_inputs(
        self, table: Table, arguments: Arguments, rates: torch.Tensor, keys: torch.Tensor, gain: float
    ) -> None:
        for synapses, inputs in self._inputs.items():
            assert synapses.fields
            fields = torch.as_tensor(arguments[synapses.fields.name])
            table.update(inputs.draw(rates, fields, keys, gain, self.plan.steps, self.plan.regular))

    def _get_max_trains(self) -> int:
        train_bytes = sum(inputs.estimate_bytes(self.plan.steps) for inputs in self._inputs.values())
        if self.plan.task == "count":
            train_bytes += sum(self.program.table.scratch_bytes.values())
        return max(1, WORKSPACE_BYTES // max(train_bytes, 1))
