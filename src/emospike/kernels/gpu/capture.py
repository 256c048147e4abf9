"""Capture a CUDA graph. This module does not import Triton."""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_capture_lock = threading.Lock()


@contextmanager
def capture_into(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Capture into `graph` the work of the current stream, which must not be the default one.

    Unlike `torch.cuda.graph`, it neither empties the allocator's cache nor stops other threads' use of the GPU.
    """
    with _capture_lock, ExitStack() as stack:
        if gc.isenabled():  # freeing an old graph would invalidate the capture
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield
