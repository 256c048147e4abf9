"""Decide whether a kernel agrees with the step loop."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from emospike.errors import FusionError
from emospike.kernels.spec import Presentation
from emospike.snn.fusion.compiled import Compiled
from emospike.snn.fusion.step_loop import StepLoopError
from emospike.snn.fusion.verification.comparison import find_differences, is_within_sensitivity
from emospike.snn.fusion.verification.probes import PresentationProbe, Probe, RunProbe
from emospike.snn.fusion.verification.verdicts import get_verdict_path, save_verdict

MAX_TRIALS = 4
MAX_LEVEL = 2
# A relative change of every neuron's input that is a few times the rounding error of a presentation.
PERTURBATION = 1e-5
ProbeFactory = Callable[[int, int], Probe]


def verify_kernel(network: Any, compiled: Compiled, presentation: Presentation | None = None) -> None:
    """On first use, compare `compiled.kernel` with the step loop, and replace it by an error if they differ.

    `presentation` is required for `learn` and `count` kernels. The caller holds the network's lock.
    """
    if compiled.kernel is None or compiled.is_verified or _is_compile_only(network, compiled):
        return
    verdict_path = get_verdict_path(compiled)
    if not verdict_path.exists():
        create_probe: ProbeFactory = partial(RunProbe, network, compiled)
        if presentation:
            create_probe = partial(PresentationProbe, network, compiled, presentation=presentation)
        try:
            mismatch, has_spikes = _run_trials(create_probe)
        except StepLoopError as error:
            mismatch, has_spikes = str(error), False
        if mismatch:
            compiled.kernel = None
            compiled.error = FusionError(f"a kernel that failed verification on {compiled.bindings.device}: {mismatch}")
        elif has_spikes:
            save_verdict(verdict_path)
    compiled.is_verified = True


def _is_compile_only(network: Any, compiled: Compiled) -> bool:
    """Without Triton's interpreter, a GPU kernel for CPU tensors can be compiled and inspected, but can't run."""
    is_on_cpu = compiled.bindings.device.type == "cpu"
    return is_on_cpu and network.backend == "interpreter" and os.environ.get("TRITON_INTERPRET", "0") == "0"


def _run_trials(create_probe: ProbeFactory) -> tuple[str | None, bool]:
    """Return the description of a mismatch, if there is one, and whether any layer spiked.

    Rounding can move a spike. A difference is attributed to that if the step loop differs as much from itself when its
    inputs are perturbed. One other difference is tolerated if no other trial has one.
    """
    mismatch = None
    level = 0
    for seed in range(MAX_TRIALS):
        probe = create_probe(seed, level)
        expected = probe.run_step_loop()
        while not all(probe.has_spiked.values()) and level < MAX_LEVEL:
            level += 1
            probe = create_probe(seed, level)
            expected = probe.run_step_loop()
        differences = find_differences(probe.run_kernel(), expected, probe.initial)
        has_spikes = not probe.has_spiked or any(probe.has_spiked.values())
        if not differences:
            if not mismatch:
                break
            continue
        perturbed = [
            find_differences(probe.run_step_loop(1 + sign * PERTURBATION), expected, probe.initial) for sign in (1, -1)
        ]
        if not is_within_sensitivity(differences, perturbed):
            if mismatch:
                return mismatch, has_spikes
            mismatch = "; ".join(difference.description for difference in list(differences.values())[:3])
    return None, has_spikes
