"""Launch a generated program's functions: directly, in a launch that is shared, or step by step as a CUDA graph."""

import threading
from collections import OrderedDict
from functools import cached_property
from types import ModuleType

import torch

from emospike.kernels.codegen.modules import load_module
from emospike.kernels.gpu import jit, routines, shared_launch
from emospike.kernels.gpu.capture import capture_into
from emospike.kernels.gpu.codegen.program import Function, Program
from emospike.kernels.gpu.table import Table, upload_tables

# A longer run replays a graph of this many steps several times.
MAX_GRAPH_STEPS = 512
MAX_GRAPHS = 8


class Launcher:
    """Launches the functions of `program` on `device`, and caches their CUDA graphs."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program = program
        self._device = device
        self._lock = threading.Lock()
        # A graph reads its table at a fixed address. Each stream has its own, so that streams may run concurrently.
        self._stream_tables: dict[int, torch.Tensor] = {}
        self._graphs: OrderedDict[tuple[int, int, int], torch.cuda.CUDAGraph] = OrderedDict()

    def launch_resident(self, table: Table, sample_count: int) -> None:
        """Simulate `sample_count` samples in one launch."""
        self._launch_functions(self._program.start, upload_tables([table], self._allocate_tables(1)), sample_count)

    def launch_learning(self, table: Table) -> None:
        """Launch a resident learning kernel, together with those of the other threads that share launches."""
        if not shared_launch.is_sharing_launches():
            self.launch_resident(table, 1)
            return
        self._wait_for_stream()
        shared_launch.submit_launch((self._program.source, self._device), table, self._launch_members)

    def launch_stepped(self, table: Table, steps: int, sample_count: int) -> None:
        """Simulate `steps` steps of `sample_count` samples, replaying a CUDA graph on a GPU."""
        program = self._program
        with self._lock:
            stream = torch.cuda.current_stream(self._device).cuda_stream if self._device.type == "cuda" else 0
            if stream not in self._stream_tables:
                self._stream_tables[stream] = self._allocate_tables(1)
            tables = upload_tables([table], self._stream_tables[stream])
            self._launch_functions(program.start, tables, sample_count)
            launch_count = steps + program.defers_work if program.step else 0
            for first_step in range(0, launch_count, MAX_GRAPH_STEPS):
                if first_step:
                    tables[program.table.get_slot("first_step")].fill_(first_step)
                step_count = min(MAX_GRAPH_STEPS, launch_count - first_step)
                if self._device.type == "cuda":
                    self._get_graph(stream, step_count, sample_count).replay()
                else:
                    self._launch_steps(tables, step_count, sample_count)
            self._launch_functions(program.end, tables, sample_count)

    @cached_property
    def _module(self) -> ModuleType:
        return load_module(self._program.source, vars(routines))

    def _allocate_tables(self, row_count: int) -> torch.Tensor:
        return torch.empty(row_count * len(self._program.table.slots), dtype=torch.int64, device=self._device)

    def _wait_for_stream(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _launch_members(self, tables: list[Table]) -> None:
        device_tables = upload_tables(tables, self._allocate_tables(len(tables)))
        self._launch_functions(self._program.start, device_tables, len(tables))
        self._wait_for_stream()

    def _launch_functions(
        self, functions: list[Function], tables: torch.Tensor, sample_count: int, step_offset: int = 0
    ) -> None:
        for function in functions:
            program_count = function.programs_per_sample * sample_count + function.tiled_programs
            kernel, options = getattr(self._module, function.name), jit.get_thread_options(function.warps)
            # Software pipelining would hoist loads of weights above the barriers that order them.
            jit.launch_kernel(kernel, self._device, program_count, tables, step_offset, num_stages=1, **options)

    def _launch_steps(self, tables: torch.Tensor, step_count: int, sample_count: int) -> None:
        for step_offset in range(step_count):
            self._launch_functions(self._program.step, tables, sample_count, step_offset)

    def _get_graph(self, stream: int, step_count: int, sample_count: int) -> torch.cuda.CUDAGraph:
        key = stream, step_count, sample_count
        if key not in self._graphs:
            tables = self._stream_tables[stream]
            # An empty grid compiles and loads the functions, which is not allowed during a capture.
            empty = [function._replace(programs_per_sample=0, tiled_programs=0) for function in self._program.step]
            self._launch_functions(empty, tables, 0)
            graph = torch.cuda.CUDAGraph()
            # High-priority streams come from a pool of their own, so no concurrent job is using this one.
            capture_stream = torch.cuda.Stream(self._device, priority=-1)
            with torch.cuda.device(self._device), torch.cuda.stream(capture_stream), capture_into(graph):
                self._launch_steps(tables, step_count, sample_count)
            self._graphs[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return self._graphs[key]
