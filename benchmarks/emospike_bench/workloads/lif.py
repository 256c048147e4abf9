"""The `lif:binary` networks, whose neurons the peers have: inference, or a forward and a backward pass.

On a GPU, training includes the optimiser's step, which is part of the CUDA graph.
"""

import copy
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch

import emospike
from emospike.data.modalities import FACES, SPEECH, Modality
from emospike.models.batches import has_bfloat16
from emospike.snn.surrogate import ConvLIFNetwork
from emospike_bench.inputs import find_corpus
from emospike_bench.peers.plain_lif import SnnTorchLif, SpikingJellyLif
from emospike_bench.surrogate_runs import LAYOUTS, create_inference_run, create_training_run
from emospike_bench.timing import Case, Run, Scope, require_agreement

PEERS = {"spikingjelly": SpikingJellyLif, "snntorch": SnnTorchLif}
# Our time depends on how many neurons fire, so the network is first trained, on at most this many samples.
TRAINING_SAMPLE_COUNT, EPOCHS = 256, 10


def generate_cases(learning: bool, scope: Scope) -> Iterator[Case]:
    for modality, device in product((SPEECH,) if scope.quick else (SPEECH, FACES), scope.devices):
        corpus = find_corpus(modality, scope.corpora) or f"demo-{modality}"
        batch = emospike.LIFClassifier(preset="binary").resolve(modality)[0].batch_size if learning else 1
        prepare = partial(_prepare, modality, corpus, scope.quick, device, batch, learning)
        # As in `fit`, training may be in bfloat16. Each engine is timed in the precision that suits it.
        for use_bfloat16 in {False, learning and has_bfloat16(device)}:
            size, precision = f"{modality}, batch {batch}", "bfloat16" if use_bfloat16 else "float32"
            yield Case("emospike", device, batch, partial(prepare, use_bfloat16, "emospike", ""), size, precision)
            for peer, layout, graphs in product(PEERS if scope.peers else (), LAYOUTS, {False, device != "cpu"}):
                variant = f"{layout}, {precision}, CUDA graphs" if graphs else f"{layout}, {precision}"
                yield Case(
                    peer, device, batch, partial(prepare, use_bfloat16, peer, layout, graphs), size, variant, needs=peer
                )


@cache
def _train_model(modality: Modality, corpus: str, quick: bool) -> tuple[Any, list[np.ndarray]]:
    data = emospike.load_dataset(corpus)
    rows = np.random.default_rng(0).permutation(len(data))[:TRAINING_SAMPLE_COUNT]
    model = emospike.LIFClassifier(
        preset="binary", device="cpu", epochs=1 if quick else EPOCHS, noisy_copies=0, calibrate=False
    )
    model.fit(data.samples[rows], data.labels[rows], modality=modality)
    batches = model.front_end_.encode_batches(list(data.samples[rows]), "Encoding", {})
    return model, [array for batch in batches for array in batch]


def _prepare(
    modality: Modality,
    corpus: str,
    quick: bool,
    device: str,
    batch: int,
    learning: bool,
    use_bfloat16: bool,
    engine: str,
    layout: str,
    graphs: bool = False,
) -> Run:
    model, encoded = _train_model(modality, corpus, quick)
    neurons = model.settings_.create_neuron_configs()
    test_views = next(iter(model.create_test_inputs(encoded[:1])))[0][0]

    def build(name: str, target_device: str, dtype: torch.dtype, training: bool) -> Any:
        weights = copy.deepcopy(model.module_).to(target_device, dtype).train(training)
        peer: Any = PEERS[name](weights, neurons).train(training) if name in PEERS else None
        return peer.to(target_device, memory_format=LAYOUTS[layout]) if peer else ConvLIFNetwork(weights, neurons)

    # In float64, where rounding flips no spike.
    with torch.no_grad():
        actual = build(engine, device, torch.float64, False)(test_views.double().to(device)).cpu()
        expected = build("emospike", "cpu", torch.float64, False)(test_views.double())
        require_agreement(f"{engine}'s output", actual, expected, 0, 1e-6)
    module = build(engine, device, torch.float32, learning)
    uses_graph = graphs or engine not in PEERS
    if not learning:
        return create_inference_run(module, [test_views.to(device)], uses_graph)
    views = model.create_training_inputs(encoded[:batch], np.random.default_rng(0))[0].to(device)
    class_count = len(model.classes_)
    targets = np.arange(batch) % class_count
    if device != "cpu":
        return create_training_run(
            module, [views], model.select_loss_logits, targets, class_count, model.settings_, use_bfloat16, uses_graph
        )

    @torch.enable_grad()
    def run() -> None:
        with torch.autocast("cpu", torch.bfloat16, use_bfloat16):
            logits = module(views)
        module.zero_grad()
        torch.nn.functional.cross_entropy(logits.float().mean(dim=0), torch.from_numpy(targets)).backward()

    return run
