"""The Triton kernels of the surrogate-gradient models, on a GPU or under the interpreter."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from bindsnet.network.monitors import Monitor
from hypothesis import given, settings
from hypothesis import strategies as st

from emospike.kernels.spec import Lif
from emospike.snn.modules import gpu_verification
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.modules.gpu_verification import GpuFallbackWarning
from emospike.snn.modules.normed_scan import run_normed_scan
from emospike.snn.modules.scan import LIF, Scan, lif_scan, scan_with_tensor_ops
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.model import SeenModel
from emospike.snn.surrogate import ConvLIFNetwork
from emospike.utils.threads import limit_blas_threads

pytestmark = pytest.mark.filterwarnings("error::emospike.snn.modules.gpu_verification.GpuFallbackWarning")


@pytest.fixture
def device(gpu, monkeypatch):
    """The device whose tensors go to Triton. Under the interpreter, that is every CPU tensor."""
    if gpu == "interpreter":
        from graph_emulator import interpret_kernels

        interpret_kernels(monkeypatch)
    with limit_blas_threads():
        yield "cpu" if gpu == "interpreter" else gpu


@pytest.fixture
def launched_kernels(device, monkeypatch):
    from emospike.kernels.gpu import jit

    names, launch = [], jit.launch_kernel

    def record_launch(kernel, *arguments, **constants):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(jit, "launch_kernel", record_launch)
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fused_lif_matches_autograd(backend, dtype):
    device = backend if backend.startswith("cuda") else "cpu"
    x, by_spike, by_v = torch.from_numpy(np.random.default_rng(0).normal(0.2, 0.5, (3, 5, 1100))).to(device, dtype)
    x.requires_grad_()
    expected, actual = scan_with_tensor_ops(x), Scan.apply(x, LIF, backend != "cpu")
    close = {"rtol": 0, "atol": 100 * torch.finfo(dtype).eps}
    torch.testing.assert_close(actual, expected, **close)
    torch.testing.assert_close(
        *(torch.autograd.grad(outputs, x, (by_spike, by_v)) for outputs in (actual, expected)), **close
    )


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_without_spilling(gpu, architecture):
    command = [sys.executable, Path(__file__).with_name("compile_surrogate_kernels.py"), str(architecture)]
    launches = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert {"pool_and_sum", "backpropagate_norm", "stem", "convolve", "fold"} <= {x["kernel"] for x in launches}
    for launch in launches:
        assert launch["registers"] > 0 and launch["spilled_bytes"] == 0, launch


def create_block(channel_count, pool, device, dtype=torch.float64):
    pooling = torch.nn.MaxPool2d(pool, ceil_mode=True) if pool > 1 else torch.nn.Identity()
    norm = torch.nn.BatchNorm2d(channel_count)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.2, 1)
    return torch.nn.Sequential(pooling, norm).to(device, dtype)


def scan_unfused(block, x, step_count, lif):
    return scan_with_tensor_ops(block(x).movedim(1, -1).unflatten(0, (step_count, -1)), lif)[0]


def evaluate_block(scan, block, x, step_count, lif=LIF):
    """Return the spikes, the gradients and the running statistics of a copy of `block`."""
    block, x = copy.deepcopy(block), x.clone().requires_grad_()
    spikes = scan(block, x, step_count, lif)
    by_spike = torch.randn(spikes.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(spikes)
    return spikes, *torch.autograd.grad(spikes, [x, *block.parameters()], by_spike), *block.buffers()


@settings(max_examples=6, derandomize=True)
@given(
    st.sampled_from([11, 1, 2, 5]),
    st.tuples(st.integers(2, 3), st.sampled_from([40, 3, 32]), st.integers(1, 7), st.integers(2, 7)),
    st.sampled_from([2, 1, 3]),
    st.booleans(),
)
def test_fused_norm_matches_autograd(device, step_count, shape, pool, evaluates):
    torch.manual_seed(0)
    block = create_block(shape[1], pool, device).train(not evaluates)
    x = torch.randn(step_count * shape[0], *shape[1:], dtype=torch.float64).to(device) + 1
    actual, expected = (
        evaluate_block(scan, block, x, step_count, Lif(0.6, 0.9)) for scan in (run_normed_scan, scan_unfused)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
    assert 0 < actual[0].mean() < 1
    assert actual[1].any()


def test_fused_norm_reads_and_writes_bfloat16_in_three_launches_each_way(device, launched_kernels):
    torch.manual_seed(0)
    block = create_block(32, 2, device, torch.float32)
    x = torch.randn(8, 32, 12, 12).to(device, torch.bfloat16, memory_format=torch.channels_last)
    first = evaluate_block(run_normed_scan, block, x, 2)
    launched_kernels.clear()
    actual = evaluate_block(run_normed_scan, block, x, 2)
    assert len(launched_kernels) == 6
    assert actual[0].dtype == actual[1].dtype == torch.bfloat16
    torch.testing.assert_close(actual, first, rtol=0, atol=0)
    expected = evaluate_block(scan_unfused, block.double(), x.double(), 2)
    torch.testing.assert_close(actual[0].double(), expected[0], rtol=0, atol=0)
    torch.testing.assert_close(actual[1].double(), expected[1], rtol=0.02, atol=0.02)
    torch.testing.assert_close(actual[2:], expected[2:], rtol=1e-4, atol=1e-4, check_dtype=False)


def test_the_fused_norm_has_no_data_race(device, hazard_checker, launched_kernels):
    if hazard_checker is None:
        pytest.skip("needs Triton's interpreter")
    block, x = create_block(40, 2, device), torch.randn(6, 40, 9, 7).double()
    evaluate_block(run_normed_scan, block, x, 2)
    assert len(set(launched_kernels)) == 6


def test_a_large_mean_does_not_cancel_the_variance(device):
    torch.manual_seed(0)
    block, x = create_block(32, 1, device, torch.float32), torch.randn(80, 32, 6, 6).to(device) + 3000
    actual = evaluate_block(run_normed_scan, block, x, 2)
    expected = evaluate_block(scan_unfused, block.double(), x.double(), 2)
    torch.testing.assert_close(actual[-2].double(), expected[-2], rtol=1e-4, atol=0)


def test_monitors_record_the_spikes_that_the_fused_kernels_compute(device, launched_kernels):
    torch.manual_seed(0)
    network = ConvLIFNetwork(ConvModel((9, 7), (8, 8), 3, False, 0, (2, 1)).to(device).double())
    x = torch.randn(3, 4, 9, 7).to(device).double()
    fused = network(x)
    assert "pool_and_sum" in launched_kernels
    network.add_monitor(monitor := Monitor(network.lif2, ["s", "v"], device=device), "lif2")
    torch.testing.assert_close(network(x), fused)
    assert monitor.get("v").shape == (3, 4, 8, 5, 4)
    torch.testing.assert_close(network.model.head(monitor.get("s").flatten(0, 1)), fused.flatten(0, 1))


def evaluate_seen(model, frames, events):
    logits = model(frames, events)
    return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))


@pytest.mark.parametrize(("size", "design"), [(19, {}), (30, {"weight_copy": False})], ids=str)
def test_seen_has_the_gradients_of_its_cpu_path(device, launched_kernels, size, design, monkeypatch):
    torch.manual_seed(0)
    model = SeenModel(3, SeenDesign(**design), size=size).double()
    inputs = 3 * torch.randn(3, 2, size, size).double(), 5 * torch.randn(3, 2, size, size).double()
    actual = evaluate_seen(copy.deepcopy(model).to(device), *(x.to(device) for x in inputs))
    assert "fold" in launched_kernels
    monkeypatch.setattr(gpu_verification, "uses_triton", lambda x: False)
    torch.testing.assert_close(actual, evaluate_seen(model, *inputs), check_device=False)


@pytest.mark.parametrize(("size", "scales"), [(19, (3, 5, 7)), (18, (1, 9))])
@torch.no_grad()
def test_seen_has_the_temporal_spikes_of_its_cpu_path(device, launched_kernels, size, scales, monkeypatch):
    torch.manual_seed(0)
    model = SeenModel(3, SeenDesign(scales=scales), size=size)
    events, omega = 5 * torch.randn(2, 3, size, size), torch.rand(2, len(scales))
    actual = copy.deepcopy(model).to(device)._run_temporal_path(events.to(device), omega.to(device))
    assert "convolve" in launched_kernels
    monkeypatch.setattr(gpu_verification, "uses_triton", lambda x: False)
    expected = model._run_temporal_path(events, omega)
    # float32 rounding may flip a few spikes.
    assert (actual.cpu() != expected).sum() < 0.02 * expected.sum()


@pytest.mark.parametrize("tiling_name", ["LARGE_TILING", "SMALL_TILING"])
def test_spike_convolution_keeps_float32_precision(device, tiling_name):
    from emospike.kernels.gpu import seen

    torch.manual_seed(0)
    spikes, weight = torch.rand(3, 64, 15, 15) < 0.3, torch.randn(256, 64, 3, 3)
    terms = seen.split_weight(weight.to(device))
    assert torch.equal(terms.bfloat16().double().sum(dim=0).cpu(), weight.double().permute(0, 2, 3, 1).flatten(1))
    inputs = spikes.flatten(2).mT.contiguous().to(device, seen.SPIKE_DTYPE)
    actual = seen.convolve_spikes(inputs, terms, seen.Geometry(15, 6, 2, True), getattr(seen, tiling_name))
    kept = [0, 1, 3, 4, 5, 7]
    expected = torch.nn.functional.conv2d(spikes.double(), weight.double(), None, 2, 1)[:, :, kept][..., kept]
    torch.testing.assert_close(actual.cpu().double(), expected.flatten(2).mT, rtol=0, atol=1e-3)


def run_scan(device):
    x = torch.randn(3, 32).to(device).requires_grad_()
    spikes, potentials = lif_scan(x)
    return spikes, *torch.autograd.grad((spikes + potentials).sum(), x)


def run_block(device):
    return evaluate_block(run_normed_scan, create_block(32, 2, device), torch.randn(4, 32, 4, 4).double().to(device), 2)


def run_patches(device):
    model, x = SeenModel(3, size=16).to(device), torch.randn(2, 64, 64).to(device).requires_grad_()
    currents = model.double()._convolve(x.double(), 0, model.trunk.conv2.weight)
    return currents, *torch.autograd.grad(currents.square().sum(), x)


@torch.no_grad()
def run_temporal(device):
    model = SeenModel(3, size=16).to(device)
    return [model._run_temporal_path(5 * torch.randn(2, 2, 16, 16).to(device), torch.rand(2, 3).to(device)).float()]


@pytest.mark.parametrize(
    ("run", "kernel_name", "output_index", "message"),
    [
        (run_scan, "forward", 1, "LIF kernel .* spikes differs"),
        (run_scan, "backward", 2, "LIF kernel .* input gradient differs"),
        (run_block, "finish_statistics", 5, "batch norm and LIF kernel .* running_var differs"),
        (run_block, "backpropagate_norm", 8, "batch norm and LIF kernel .* input gradient differs"),
        (run_temporal, "stem", 2, "stem kernel .* spikes differs"),
        (run_temporal, "convolve", 2, "conv2 kernel .* currents differs"),
        (run_patches, "fold", 1, "patch kernel .* input gradient differs"),
    ],
)
def test_a_wrong_kernel_falls_back_with_a_warning(device, monkeypatch, run, kernel_name, output_index, message):
    from emospike.kernels.gpu import jit

    torch.manual_seed(0)
    expected, expected_random_state = run(device), torch.get_rng_state()
    launch = jit.launch_kernel

    def launch_and_corrupt(kernel, kernel_device, programs, *arguments, **constants):
        launch(kernel, kernel_device, programs, *arguments, **constants)
        if kernel.fn.__name__ == kernel_name:
            arguments[output_index].data += 1

    monkeypatch.setattr(jit, "launch_kernel", launch_and_corrupt)
    # Kernels that passed keep their verdicts, except those that this one could belong to.
    owner = {"stem": "_compare_stem", "convolve": "_compare_layer", "fold": "_compare_patches"}.get(kernel_name)
    kept = {key: verdict for key, verdict in gpu_verification._verdicts.items() if owner not in (None, key[0].__name__)}
    monkeypatch.setattr(gpu_verification, "_verdicts", kept)
    torch.manual_seed(0)
    with pytest.warns(GpuFallbackWarning, match=message):
        actual = run(device)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        # float32 rounding may flip a few spikes.
        assert torch.isclose(actual_tensor, expected_tensor, rtol=1e-3, atol=1e-4).float().mean() > 0.99
    assert torch.equal(torch.get_rng_state(), expected_random_state)
    run(device)  # the verdict is cached, so a second warning would be an error
