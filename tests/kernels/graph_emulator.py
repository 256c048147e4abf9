"""A stand-in for CUDA graphs on a CPU, which records tensor operations and Triton launches and repeats them.

As in a real graph, a replay runs none of the captured Python code, so host values are frozen, and an operation that
needs a device value on the host cannot be captured.
"""

from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from emospike.kernels.gpu import jit, lif, seen
from emospike.snn.modules import cuda_graphs, gpu_verification
from emospike.snn.seen.gpu_path import CHANNELS

aten = torch.ops.aten
SYNCHRONISING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.lift_fresh}


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.overloadpacket in SYNCHRONISING:
            raise RuntimeError(f"{function} synchronises, or copies from the host")
        results = function(*arguments, **options or {})
        if not function.is_view:
            # Aliases, because autograd treats a tensor differently while something else refers to it.
            recorded = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}, results))
            self.operations.append(partial(repeat_operation, function, *recorded))
        return results

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operation in self.operations:
                operation()


def repeat_operation(function, arguments, options, results):
    for recorded, new in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
        if isinstance(recorded, torch.Tensor):
            recorded.copy_(new)


def interpret_kernels(monkeypatch):
    """Send CPU tensors to Triton. The interpreter's time goes by the number of programs, so SEEN gets large tiles."""
    monkeypatch.setattr(gpu_verification, "uses_triton", lambda x: True)
    tilings = {outputs: seen.SMALL_TILING._replace(outputs=outputs, depth=inputs) for inputs, outputs in CHANNELS}
    monkeypatch.setattr(seen, "choose_tiling", lambda image_count, geometry, output_count: tilings[output_count])
    monkeypatch.setattr(seen, "COPY_BLOCK", tl.constexpr(2**16))
    monkeypatch.setattr(lif, "BLOCK", tl.constexpr(2**14))


def emulate_gpu(monkeypatch):
    """Make CPU tensors take the GPU's path: interpreted Triton kernels, and emulated graphs."""

    @contextmanager
    def capture(graph):
        launch = jit.launch_kernel

        def record_launch(*arguments, **constants):
            with _disable_current_modes():
                arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
                graph.operations.append(partial(launch, *arguments, **constants))
                graph.operations[-1]()

        with monkeypatch.context() as patch, graph:
            patch.setattr(jit, "launch_kernel", record_launch)
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(cuda_graphs, "_capture_current_stream", capture)
    monkeypatch.setattr(cuda_graphs, "use_capture_stream", lambda device: nullcontext())
    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    interpret_kernels(monkeypatch)
    monkeypatch.setattr("emospike.models.gradient.sample_store.fits_on_gpu", lambda byte_count, device: True)
