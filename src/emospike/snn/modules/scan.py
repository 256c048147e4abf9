"""SEEN's LIF neuron for autograd: one step in tensor ops, and all steps in one fused kernel."""

from collections.abc import Callable
from typing import Any

import torch

from emospike.kernels.equations import lif_charge, lif_slope
from emospike.kernels.spec import Lif
from emospike.snn.modules import gpu_verification

LIF = Lif()
# Verification ignores a neuron whose potential comes this near a discontinuity, where rounding decides the result.
ROUNDING_MARGIN = 1e-4


def compute_spikes(v: torch.Tensor, lif: Lif = LIF) -> torch.Tensor:
    """Return [V ≥ threshold] for the potentials `v`, with the rectangular surrogate gradient."""
    spikes = (v >= lif.threshold).to(v.dtype)
    if not v.requires_grad:
        return spikes
    return spikes + lif_slope(v, lif.threshold, lif.width) * (v - v.detach())


def lif_scan(x: torch.Tensor, lif: Lif = LIF) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the spikes and potentials of neurons that start at V = 0 and get the (steps, ...) input currents `x`."""
    x = promote_to_float32(x).contiguous()
    if not gpu_verification.uses_triton(x):
        return Scan.apply(x, lif, False)
    test_neuron_count = _choose_test_neuron_count(x.numel() // len(x))
    if gpu_verification.verify_kernel(_compare_scan, "LIF", x.device, x.dtype, lif, test_neuron_count):
        return Scan.apply(x, lif, True)
    return scan_with_tensor_ops(x, lif)


def promote_to_float32(x: torch.Tensor) -> torch.Tensor:
    """Return `x` as float32, unless it is float64."""
    return x if x.dtype == torch.float64 else x.float()


def scan_with_tensor_ops(x: torch.Tensor, lif: Lif = LIF) -> tuple[torch.Tensor, torch.Tensor]:
    """Return what `lif_scan` does, computed one step at a time. This is the reference for the kernels."""
    spikes = [compute_spikes(x[0], lif)]
    potentials = [x[0]]
    for current in x[1:]:
        potentials.append(lif_charge(potentials[-1], spikes[-1], current, lif.decay))
        spikes.append(compute_spikes(potentials[-1], lif))
    return torch.stack(spikes), torch.stack(potentials)


def find_stable_neurons(potentials: torch.Tensor, lif: Lif) -> torch.Tensor:
    """Return a mask of the neurons whose spikes and surrogate gradients cannot depend on rounding, in any step."""
    distance = (potentials.detach() - lif.threshold).abs()
    return ((distance > ROUNDING_MARGIN) & ((distance - lif.width).abs() > ROUNDING_MARGIN)).all(dim=0)


def _choose_test_neuron_count(neuron_count: int) -> int:
    """Triton compiles one binary for a single neuron, one for multiples of 16, and one for all other counts."""
    if neuron_count == 1:
        return 1
    return 1040 if neuron_count % 16 == 0 else 1041


def _compare_scan(device: torch.device, dtype: torch.dtype, lif: Lif, neuron_count: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    currents, *output_gradients = torch.randn(3, 7, neuron_count, generator=generator, dtype=dtype)
    is_stable = find_stable_neurons(scan_with_tensor_ops(currents, lif)[1], lif)

    def evaluate(scan: Callable[..., tuple[torch.Tensor, torch.Tensor]], x: torch.Tensor) -> gpu_verification.Tensors:
        outputs = scan(x.requires_grad_(), lif)
        (grad_input,) = torch.autograd.grad(outputs, x, [gradient.to(x) for gradient in output_gradients])
        results = {"spikes": outputs[0], "potentials": outputs[1], "input gradient": grad_input}
        return {name: tensor.cpu() * is_stable for name, tensor in results.items()}

    actual = evaluate(lambda x, lif: Scan.apply(x, lif, True), currents.to(device, copy=True))
    return gpu_verification.find_kernel_mismatch(actual, evaluate(scan_with_tensor_ops, currents.clone()))


class Scan(torch.autograd.Function):
    """`lif_scan` as one kernel in each direction: Triton's with `use_triton`, and Numba's otherwise."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, lif: Lif, use_triton: bool) -> tuple[torch.Tensor, torch.Tensor]:
        spikes = torch.empty_like(x)
        v = torch.empty_like(x)
        _launch_kernel(use_triton, "forward", (x, spikes, v), (lif.decay, lif.threshold))
        ctx.lif = lif
        ctx.use_triton = use_triton
        ctx.save_for_backward(v)
        ctx.set_materialize_grads(False)
        return spikes, v

    @staticmethod
    def backward(ctx: Any, grad_spikes: torch.Tensor | None, grad_v: torch.Tensor | None) -> Any:
        (v,) = ctx.saved_tensors
        gradient = v.new_zeros(len(v) + 1, *v.shape[1:])
        if grad_v is not None:
            gradient[:-1] = grad_v
        grad_spikes = torch.zeros_like(v) if grad_spikes is None else grad_spikes.contiguous()
        _launch_kernel(ctx.use_triton, "backward", (v, grad_spikes, gradient), ctx.lif)
        return gradient[:-1], None, None


def _launch_kernel(
    use_triton: bool, kernel_name: str, tensors: tuple[torch.Tensor, ...], constants: tuple[float, ...]
) -> None:
    matrices = [tensor.detach().view(len(tensor), -1) for tensor in tensors]
    if use_triton:
        from emospike.kernels.gpu import lif as gpu_lif

        gpu_lif.launch(kernel_name, matrices, constants)
    else:
        from emospike.kernels.cpu import lif as cpu_lif

        arrays = [tensor.numpy() for tensor in matrices]
        getattr(cpu_lif, kernel_name)(*arrays, *map(arrays[0].dtype.type, constants))
