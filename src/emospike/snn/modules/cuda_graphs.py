"""Replay many small GPU kernels as one CUDA graph, which is first verified against the eager call."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import torch

from emospike.kernels.gpu.capture import capture_into
from emospike.snn.modules.gpu_verification import GpuFallbackWarning, Tensors, describe_error, find_mismatch

# Each graph keeps its own copy of every activation.
MAX_INFERENCE_GRAPHS = 4
# The largest accepted difference between a replay and the eager call, relative to the largest value of the output or
# to the largest change of a state tensor. They run the same kernels, so only non-deterministic ones differ at all.
GRAPH_TOLERANCE = 1e-3
Function = Callable[..., torch.Tensor]

_is_forked = ContextVar("is_forked", default=False)


class Graph:
    """A captured call. It reads `inputs`, and each replay overwrites `output`."""

    def __init__(self, function: Function, inputs: Sequence[torch.Tensor]) -> None:
        self.inputs = inputs
        self.cuda_graph = torch.cuda.CUDAGraph()
        with _capture_current_stream(self.cuda_graph):
            self.output = function(*inputs).detach()

    def replay(self) -> torch.Tensor:
        self.cuda_graph.replay()
        return self.output

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        """Return a copy of the output for new `inputs`."""
        for static_input, new_input in zip(self.inputs, inputs, strict=True):
            static_input.copy_(new_input)
        return self.replay().clone()


def supports_graphs(device: torch.device) -> bool:
    """Return whether work on `device` can be captured."""
    return device.type == "cuda"


def is_capturing() -> bool:
    """Return whether the current stream is capturing, without initialising CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether `module` itself has a forward or backward hook."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(hooks)


def is_capturable(module: torch.nn.Module) -> bool:
    """Return False if a call has effects on the host, such as hooks and monitors, which a replay would omit."""
    if any(map(has_hooks, module.modules())) or getattr(module, "monitors", None):
        return False
    is_modified = getattr(module, "is_modified", None)
    return is_modified is None or not is_modified()


def capture_graph(function: Function, inputs: Sequence[torch.Tensor], state: Tensors, name: str) -> Graph | None:
    """Capture `function(*inputs)`. Warn and return None if that fails, or if a replay differs from the eager call.

    `state` names every tensor that `function` changes in place. These and the random generators are left unchanged.
    """
    device = inputs[0].device
    initial_state = {key: tensor.detach().clone() for key, tensor in state.items()}

    def collect_results(call: Callable[[], torch.Tensor]) -> Tensors:
        with _preserve_state(state, initial_state, device):
            output = call()
            return {key: tensor.detach().clone() for key, tensor in {"the output": output, **state}.items()}

    with use_capture_stream(device):
        # This is also the warm-up, in which kernels are compiled and verified.
        expected = collect_results(lambda: function(*inputs))
        try:
            with _preserve_state(state, initial_state, device):
                graph = Graph(function, inputs)
        except RuntimeError as error:
            mismatch: str | None = f"the capture raised {describe_error(error)}"
        else:
            graph.output.fill_(torch.nan)  # stale memory must not be mistaken for a result
            tolerances = {key: _compute_tolerance(tensor, initial_state.get(key)) for key, tensor in expected.items()}
            mismatch = find_mismatch(collect_results(graph.replay), expected, tolerances)
    if mismatch:
        message = f"The CUDA graph of {name} failed verification on {device}, so it runs eagerly: {mismatch}"
        warnings.warn(message, GpuFallbackWarning, stacklevel=2)
        return None
    return graph


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run on the stream that captures, in order with the current stream.

    A backward pass before a capture must run here too: autograd ties each parameter's accumulator to a stream.
    """
    current_stream = torch.cuda.current_stream(device)
    capture_stream = _get_stream(device, 0)
    capture_stream.wait_stream(current_stream)
    try:
        with torch.cuda.device(device), torch.cuda.stream(capture_stream):
            yield
    finally:
        current_stream.wait_stream(capture_stream)


def run_concurrently[Result](functions: Sequence[Callable[[], Result]], enabled: bool = True) -> list[Result]:
    """Call independent functions. In a capture they become parallel branches of the graph, unless this is nested.

    Only the first may record gradients, and none may free a tensor that existed before: the allocator does not see
    that another stream still reads it.
    """
    if not enabled or len(functions) < 2 or not is_capturing() or _is_forked.get():
        return [function() for function in functions]
    main_stream = torch.cuda.current_stream()
    side_streams = [_get_stream(main_stream.device, index) for index in range(1, len(functions))]
    for stream in side_streams:
        stream.wait_stream(main_stream)
    token = _is_forked.set(True)
    try:
        results = []
        for stream, function in zip([main_stream, *side_streams], functions, strict=True):
            with torch.cuda.stream(stream):
                results.append(function())
        return results
    finally:
        _is_forked.reset(token)
        for stream in side_streams:
            main_stream.wait_stream(stream)


class InferenceGraphs:
    """The graphs of one network in evaluation mode: one for each input shape that recurs, until the network changes."""

    def __init__(self) -> None:
        # None marks a shape whose graph failed verification.
        self.graphs: dict[Any, Graph | None] = {}
        self._recent_keys: deque[Any] = deque(maxlen=MAX_INFERENCE_GRAPHS)
        self._snapshot: _ModuleSnapshot | None = None

    def __reduce__(self) -> Any:
        return InferenceGraphs, ()

    def run(self, network: torch.nn.Module, function: Function, *inputs: torch.Tensor) -> torch.Tensor:
        """Return `function(*inputs)`, which must depend only on `network` and `inputs`."""
        device = inputs[0].device
        if not supports_graphs(device) or torch.is_grad_enabled() or is_capturing():
            return function(*inputs)
        key = _get_compute_mode(), device, *((x.shape, x.dtype) for x in inputs)
        graph = self.graphs.get(key)
        # A replay changes no state, so it starts first, and the host checks the network while the GPU works.
        output = graph(*inputs) if graph else None
        if self._snapshot and not self._snapshot.is_current():
            self._drop_graphs(device)
        elif output is not None:
            return output
        can_add_graph = key not in self.graphs and len(self.graphs) < MAX_INFERENCE_GRAPHS
        if can_add_graph and key in self._recent_keys and _is_ready_for_inference(network):
            # Tensors made in inference mode could not be overwritten by a later call outside it.
            with torch.inference_mode(False), torch.no_grad():
                static_inputs = [x.clone() for x in inputs]
                self.graphs[key] = capture_graph(function, static_inputs, {}, type(network).__name__)
            self._snapshot = _ModuleSnapshot(network)
        self._recent_keys.append(key)
        return function(*inputs)

    def _drop_graphs(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # a replay may still be using their memory
        self.graphs = {}
        self._snapshot = None
        self._recent_keys.clear()


class _ModuleSnapshot:
    """Detects any edit of a module tree that a graph would miss. It compares lists of dicts, which runs in C."""

    CONTAINERS = ("_modules", "_forward_hooks", "_forward_pre_hooks", "layers", "connections", "monitors")

    def __init__(self, root: torch.nn.Module) -> None:
        self._modules = list(root.modules())
        self._types = list(map(type, self._modules))
        namespaces = list(map(vars, self._modules))
        containers = [namespace.get(name) for namespace in namespaces for name in self.CONTAINERS]
        self._dicts = namespaces + [container for container in containers if isinstance(container, dict)]
        self._copies = list(map(_copy_for_comparison, self._dicts))
        tensor_dicts = [namespace[name] for namespace in namespaces for name in ("_parameters", "_buffers")]
        self._tensor_dicts = [tensors for tensors in tensor_dicts if tensors]
        self._addresses = self._list_addresses()
        # A replay may precede the check, so the memory that it reads must outlive a replaced weight.
        self._storages = [tensor.untyped_storage() for tensor in (*root.parameters(), *root.buffers())]

    def is_current(self) -> bool:
        if self._copies != self._dicts or self._types != list(map(type, self._modules)):
            return False
        return self._addresses == self._list_addresses()

    def _list_addresses(self) -> list[int]:
        return [0 if x is None else x.data_ptr() for tensors in self._tensor_dicts for x in tensors.values()]


class _Identity:
    """Equal only to the array that it wraps, whose own `==` is element-wise."""

    def __init__(self, array: torch.Tensor | np.ndarray) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return other is self.array


def _copy_for_comparison(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Return a shallow copy of `mapping` whose arrays compare by identity."""
    array_types = torch.Tensor, np.ndarray
    return {key: _Identity(value) if isinstance(value, array_types) else value for key, value in mapping.items()}


def _is_ready_for_inference(network: torch.nn.Module) -> bool:
    return is_capturable(network) and not any(module.training for module in network.modules())


def _get_compute_mode() -> tuple[Any, ...]:
    """Return the global settings that select kernels."""
    autocast_dtype = torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")
    return autocast_dtype, torch.are_deterministic_algorithms_enabled()


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Stream 0 captures, and the others hold a graph's branches."""
    return torch.cuda.Stream(device)


def _compute_tolerance(result: torch.Tensor, initial: torch.Tensor | None) -> float:
    if not result.is_floating_point() or not result.numel():
        return 0
    change = result if initial is None else result - initial
    rounding = 2 * torch.finfo(result.dtype).eps * result.nan_to_num(0, 0, 0).abs().max()
    return float(GRAPH_TOLERANCE * change.nan_to_num(0, 0, 0).abs().max() + rounding)


@contextmanager
def _preserve_state(state: Tensors, initial_state: Tensors, device: torch.device) -> Iterator[None]:
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        for key, tensor in state.items():
            tensor.data.copy_(initial_state[key])


@contextmanager
def _capture_current_stream(cuda_graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Capture the current stream's work."""
    deterministic: Any = torch.utils.deterministic
    with ExitStack() as stack:
        torch.cuda.synchronize()
        # Deterministic mode otherwise adds a fill kernel to every `torch.empty`.
        stack.callback(setattr, deterministic, "fill_uninitialized_memory", deterministic.fill_uninitialized_memory)
        deterministic.fill_uninitialized_memory = False
        # The graph must own its cuBLAS workspace and its autocast copies of the weights: cached ones can be freed.
        for clear_cache in (torch._C._cuda_clearCublasWorkspaces, torch.clear_autocast_cache):
            clear_cache()
            stack.callback(clear_cache)
        stack.enter_context(capture_into(cuda_graph))
        # A synchronisation then raises before it reaches CUDA, where it would leave the capture impossible to end.
        stack.callback(_set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_debug_mode("error")
        yield


def _set_sync_debug_mode(mode: int | str) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)
