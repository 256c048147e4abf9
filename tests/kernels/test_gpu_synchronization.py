"""Every barrier and launch boundary of a generated kernel is necessary, and the hazard checker notices its absence."""

import re
from itertools import pairwise

import pytest
import torch
from networks import build_network
from test_gpu_schedules import create_stock_network

import emospike

BARRIER = re.compile(r"tl\.debug_barrier\(\)")
NETWORKS = {
    "stock": lambda: create_stock_network(neuron_count=40),
    "stock batch": lambda: create_stock_network(neuron_count=40, batch_size=2),
    "rewarded convolution": lambda: build_network([("conv", "LIF", "MSTDPET")], size=3, side=3),
}
CASES = pytest.mark.parametrize(
    ("name", "schedule_backend"),
    [
        (name, schedule)
        for name in NETWORKS
        for schedule in ("gpu-resident", "gpu-stepped")
        if name != "stock batch" or schedule == "gpu-stepped"
    ],
    indirect=["schedule_backend"],
)


@pytest.fixture(autouse=True)
def skip_verification(gpu, monkeypatch):
    if gpu != "interpreter":
        pytest.skip("the hazard checker needs Triton's interpreter")
    monkeypatch.setattr("emospike.snn.fusion.verification.verifier._is_compile_only", lambda *_: True)


def run_network(name):
    """Run a new network for three steps, and return its kernel's source."""
    network = emospike.fuse(NETWORKS[name](), strict=True)
    network.backend = "interpreter"
    torch.manual_seed(0)
    network.run({"X": torch.rand(3, 2 if "batch" in name else 1, *network.X.shape) < 0.6}, 3, reward=1.0)
    return network.kernel_source()


@CASES
def test_removing_any_barrier_is_a_hazard(name, schedule_backend, monkeypatch):
    from emospike.kernels.gpu import launcher

    load_module, barriers = launcher.load_module, list(BARRIER.finditer(run_network(name)))
    assert len(barriers) >= 2
    for barrier in barriers:

        def load_without_barrier(source, namespace, barrier=barrier):
            assert source == barrier.string
            return load_module(f"{source[: barrier.start()]}pass{source[barrier.end() :]}", namespace)

        monkeypatch.setattr(launcher, "load_module", load_without_barrier)
        with pytest.raises(Exception, match="without a barrier"):
            run_network(name)


@CASES
def test_removing_any_launch_boundary_is_a_hazard(name, schedule_backend, hazard_checker, monkeypatch):
    from emospike.kernels.gpu import jit

    launch, begin_launch, kernel_names = jit.launch_kernel, hazard_checker.begin_launch, []

    def record_launch(kernel, *arguments, **constants):
        kernel_names.append(kernel.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(jit, "launch_kernel", record_launch)
    run_network(name)
    boundaries = {pair for pair in pairwise(kernel_names) if pair[0].startswith("simulate")}
    assert bool(boundaries) == ("simulate" not in kernel_names)
    for boundary in sorted(boundaries):
        kernel_names.clear()
        monkeypatch.setattr(
            hazard_checker,
            "begin_launch",
            lambda removed=boundary: tuple(kernel_names[-2:]) == removed or begin_launch(),
        )
        with pytest.raises(Exception, match="races with another program"):
            run_network(name)
