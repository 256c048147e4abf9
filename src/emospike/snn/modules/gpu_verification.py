"""First-use verification of the Triton kernels and CUDA graphs of the surrogate-gradient models."""

import warnings
from collections.abc import Callable, Hashable, Mapping

import torch

Tensors = Mapping[str, torch.Tensor]
# The largest accepted error of a kernel's output, relative to the largest magnitude in the expected tensor.
KERNEL_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}

_verdicts: dict[Hashable, bool] = {}


class GpuFallbackWarning(UserWarning):
    """A Triton kernel or a CUDA graph failed its verification, so slower tensor operations run in its place."""


def uses_triton(x: torch.Tensor) -> bool:
    """Return whether `x` is on a device that runs Triton kernels."""
    return x.is_cuda


def verify_kernel(compare: Callable[..., str | None], name: str, device: torch.device, *variant: Hashable) -> bool:
    """Return whether a kernel matches its definition, and warn once if it does not.

    `compare(device, *variant)` runs both on synthetic inputs, and describes the first mismatch. `variant`
    holds whatever selects the compiled binary. The verdict is cached for the life of the process.
    """
    key = compare, device, variant
    if key in _verdicts:
        return _verdicts[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # the comparison synchronises, which a capture forbids
    from triton.errors import TritonError

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        try:
            mismatch = compare(device, *variant)
        except TritonError as error:
            mismatch = f"Triton raised {describe_error(error)}"
    _verdicts[key] = mismatch is None
    if mismatch:
        message = f"The {name} kernel failed verification on {device}, so tensor operations replace it: {mismatch}"
        warnings.warn(message, GpuFallbackWarning, stacklevel=2)
    return mismatch is None


def find_kernel_mismatch(actual: Tensors, expected: Tensors) -> str | None:
    """Compare a kernel's outputs with their definition, each at the tolerance of its dtype."""
    tolerances = {
        name: KERNEL_TOLERANCES.get(actual[name].dtype, 0) * float(tensor.detach().abs().max())
        for name, tensor in expected.items()
    }
    return find_mismatch(actual, expected, tolerances)


def find_mismatch(actual: Tensors, expected: Tensors, tolerances: Mapping[str, float]) -> str | None:
    """Describe the first tensor that differs by more than its absolute tolerance. A NaN equals only a NaN."""
    for name, expected_tensor in expected.items():
        expected_values = expected_tensor.detach().double()
        actual_values = actual[name].detach().to(expected_values)
        is_mismatch = ~torch.isclose(actual_values, expected_values, rtol=0, atol=tolerances[name], equal_nan=True)
        if is_mismatch.any():
            error = float((actual_values - expected_values)[is_mismatch].abs().max())
            counts = f"{int(is_mismatch.sum())} of {is_mismatch.numel()} values"
            return f"{name} differs in {counts}, by up to {error:.3g} (tolerance {tolerances[name]:.3g})"
    return None


def describe_error(error: Exception) -> str:
    """Return the type of `error` and the start of its message, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
