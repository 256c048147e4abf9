"""SEEN, from standardised frames to logits, or through one whole training step."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from emospike.data.modalities import EYES
from emospike.encoders import create
from emospike.models.gradient.seen import SEENClassifier
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork
from emospike_bench.inputs import create_raw_sample
from emospike_bench.peers.plain_seen import SnnTorchSeen, SpikingJellySeen
from emospike_bench.surrogate_runs import LAYOUTS, create_inference_run, create_training_run
from emospike_bench.timing import Case, Run, Scope, require_agreement

CLASS_COUNT = 7
PEERS = {"spikingjelly": SpikingJellySeen, "snntorch": SnnTorchSeen}


def generate_cases(learning: bool, scope: Scope) -> Iterator[Case]:
    sizes = [(4, 8 if learning else 1)] if scope.quick else product((13, 4), (1, 32))
    for (steps, batch_size), device in product(sizes, scope.devices):
        prepare = partial(_prepare_run, device, steps, batch_size, learning)
        size = f"E{steps}, batch {batch_size}"
        yield Case("emospike", device, batch_size, partial(prepare, "emospike", ""), size)
        for peer, layout, graphs in product(PEERS if scope.peers else (), LAYOUTS, {False, device != "cpu"}):
            variant = f"{layout}, CUDA graphs" if graphs else layout
            prepare_peer = partial(prepare, peer, layout, graphs)
            yield Case(peer, device, batch_size, prepare_peer, size, variant, needs=peer)


def generate_weight_copy_cases(scope: Scope) -> Iterator[Case]:
    """The paper's Table 2. A clip's skip changes no work, so its six settings are three."""
    sizes = [(4, 8)] if scope.quick else product((4, 7, 13), [32])
    for (steps, batch_size), device in product(sizes, scope.devices):
        for engine, weight_copy in (("emospike", True), ("no weight copy", False)):
            prepare = partial(_prepare_run, device, steps, batch_size, True, engine, "", weight_copy=weight_copy)
            yield Case(engine, device, batch_size, prepare, f"E{steps}, batch {batch_size}")


def _create_inputs(steps: int, batch_size: int) -> list[torch.Tensor]:
    clip = create("eye-clip")(create_raw_sample(EYES)).astype(np.float32)
    clip = (clip - clip.mean(axis=(0, 2, 3), keepdims=True)) / clip.std(axis=(0, 2, 3), keepdims=True)
    windows = torch.from_numpy(clip[(np.arange(batch_size)[:, None] + np.arange(steps)) % len(clip)])
    return [windows[:, [0, -1], 1].contiguous(), windows[:, :, 0].contiguous()]


def _prepare_run(
    device: str,
    steps: int,
    batch_size: int,
    learning: bool,
    engine: str,
    layout: str,
    graphs: bool = False,
    weight_copy: bool = True,
) -> Run:
    def build_module(name: str, target_device: str, dtype: torch.dtype) -> Any:
        torch.manual_seed(0)
        model = SeenModel(CLASS_COUNT, SeenDesign(weight_copy=weight_copy)).to(target_device, dtype)
        peer: Any = PEERS[name](model) if name in PEERS else None
        return peer.to(target_device, memory_format=LAYOUTS[layout]) if peer else SeenNetwork(model)

    # In float64, where rounding flips no spike.
    with torch.no_grad():
        test_inputs = [x.double() for x in _create_inputs(steps, 1)]
        actual = build_module(engine, device, torch.float64).eval()(*(x.to(device) for x in test_inputs)).cpu()
        expected = build_module("emospike", "cpu", torch.float64).eval()(*test_inputs)
        require_agreement(f"{engine}'s output", actual, expected, rtol=0, atol=1e-6)
    module = build_module(engine, device, torch.float32).train(learning)
    inputs = [x.to(device) for x in _create_inputs(steps, batch_size)]
    uses_graph = graphs or engine not in PEERS
    if not learning:
        return create_inference_run(module, inputs, uses_graph)
    settings, targets = SEENClassifier().resolve(EYES)[0], np.arange(batch_size) % CLASS_COUNT
    return create_training_run(module, inputs, torch.nn.Identity(), targets, CLASS_COUNT, settings, False, uses_graph)
