"""Find usable GPUs, and compute on them repeatably. `device_selection.choose_device` chooses a device by timing."""

import ctypes
import logging
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

from emospike.errors import EmospikeError
from emospike.utils.shared_context import SharedContext

log = logging.getLogger(__name__)

# Starting CUDA takes seconds, in which a CPU processes about this many samples.
MIN_GPU_SAMPLES = 1000
# How many fits share a GPU at once. The GPU memory that their training data takes sets the limit.
MAX_CONCURRENT_FITS = 16

_preferred_gpu_index = 0


def is_auto(name: str) -> bool:
    """Return whether the device `name` is `auto`, in any letter case."""
    return str(name).lower() == "auto"


def resolve_device(name: str, samples: int | None = None) -> str:
    """Return `cpu` or `cuda:N` for the device `name`, which is `auto`, `cpu`, `cuda` or `cuda:N`.

    `auto` is the first usable GPU. With fewer than `MIN_GPU_SAMPLES` `samples` it is the CPU, and CUDA is not started.
    """
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(name).lower())
    if not match:
        raise EmospikeError(f"device '{name}': write auto, cpu, cuda or cuda:N")
    if match[0] == "cpu":
        return "cpu"
    if match[0] == "auto":
        return "cpu" if samples is not None and samples < MIN_GPU_SAMPLES else _find_default_device()
    index = int(match[1] or 0)
    if index >= count_gpus():
        raise EmospikeError(f"device '{name}': found {count_gpus() or 'no'} CUDA GPU(s); use --device cpu or auto")
    error = get_gpu_error(index)
    if error:
        raise EmospikeError(f"device '{name}': {error}; use --device cpu or auto")
    return f"cuda:{index}"


def count_gpus() -> int:
    """Return the number of GPUs that the driver lists, whether or not torch can use them. CUDA is not started."""
    try:  # without a driver, avoid the seconds that importing torch takes
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count()


def get_device_name(device: str) -> str:
    """Return the model name of the CPU or GPU `device`."""
    import torch

    if device != "cpu":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return str(capabilities.get("cpu_name") or platform.machine())


def set_preferred_gpu(index: int) -> None:
    """Make `auto` try the GPU with this `index` before the others, for the rest of the process."""
    global _preferred_gpu_index
    _preferred_gpu_index = index
    _find_default_device.cache_clear()


@cache
def get_gpu_error(index: int) -> str | None:
    """Return why GPU `index` can't be used, or None if a torch kernel and a Triton kernel both run on it."""
    import torch

    failure_reason = "this build of torch can't use the GPU"
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(3, 1, 1, device=f"cuda:{index}") * 1
            failure_reason = "Triton, which needs Linux and a C compiler, can't run on the GPU"
            from emospike.kernels.gpu import lif

            lif.launch("forward", list(ones), (0.0, 0.0))
            ones.cpu()
    except Exception as error:  # drivers, compilers and Triton each raise their own exception types
        details = str(error).strip() or type(error).__name__
        return f"{failure_reason} ({details.splitlines()[0]})"
    return None


@cache
def _find_default_device() -> str:
    indices = sorted(range(count_gpus()), key=lambda index: index != _preferred_gpu_index)
    for index in indices:
        if not get_gpu_error(index):
            return f"cuda:{index}"
    if indices:
        log.warning("Using the CPU: %s", get_gpu_error(indices[0]))
    return "cpu"


def use_deterministic_algorithms(device: str) -> AbstractContextManager[None]:
    """Return a context in which a GPU `device` uses deterministic kernels and full float32 precision.

    torch's previous settings are restored when the last overlapping block exits.
    """
    return nullcontext() if device == "cpu" else _use_deterministic_gpu_settings()


@SharedContext
@contextmanager
def _use_deterministic_gpu_settings() -> Iterator[None]:
    import torch

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn: Any = torch.backends.cudnn
    precision_backends = torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn
    with ExitStack() as stack:

        def restore_on_exit(owner: object, name: str) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))

        stack.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=was_warn_only)
        torch.use_deterministic_algorithms(True, warn_only=was_warn_only or not was_enabled)

        # Deterministic mode otherwise fills every `torch.empty`, such as each batch's spike lists.
        deterministic: Any = torch.utils.deterministic
        restore_on_exit(deterministic, "fill_uninitialized_memory")
        deterministic.fill_uninitialized_memory = False

        for backend in precision_backends:
            restore_on_exit(backend, "fp32_precision")
        # Reading `allow_tf32`, as `cudnn.flags` does, raises unless it agrees with both of cuDNN's precisions.
        with suppress(RuntimeError):
            restore_on_exit(cudnn, "allow_tf32")
        cudnn.allow_tf32 = False
        for backend in precision_backends:
            backend.fp32_precision = "ieee"

        restore_on_exit(cudnn, "benchmark")
        cudnn.benchmark = False
        yield


def wait_for_stream(device: str) -> None:
    """Wait for this thread's work on the GPU `device`. Waiting for all of it would break another thread's capture."""
    import torch

    torch.cuda.current_stream(device).synchronize()


@contextmanager
def use_new_cuda_stream(device: str) -> Iterator[None]:
    """Within this block, this thread's kernels go to a new stream on `device`. They have finished at its end."""
    import torch

    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


def map_on_cuda_streams[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], device: str
) -> Iterator[Result]:
    """Yield `function(item)` for `items`, each on its own thread and CUDA stream, so that small kernels overlap."""
    if device == "cpu":
        yield from map(function, items)
        return

    def run_item(item: Item) -> Result:
        with use_new_cuda_stream(device):
            return function(item)

    wait_for_stream(device)
    with ThreadPoolExecutor(MAX_CONCURRENT_FITS) as pool:
        yield from pool.map(run_item, items)
