"""Print, as JSON, the launches and binaries of the shipped models and of stock networks on one GPU architecture."""

import json
import sys

import numpy as np
import torch
from bindsnet.models import DiehlAndCook2015
from networks import build_network
from offline_compiler import compile_instead_of_launching

import emospike
from emospike.data.modalities import as_modality
from emospike.models.stdp.classifier import STDPClassifier

ENCODED_SHAPES = {
    ("default", "faces"): (48, 48),
    ("default", "speech"): (64, 200),
    ("paper", "faces"): (100, 100),
    ("paper", "speech"): (40, 388),
    ("diehl-cook", "arrays"): (28, 28),
}


def run_network(network, shape):
    emospike.fuse(network, strict=True).backend = "interpreter"
    network.run({"X": torch.zeros(2, *shape, dtype=torch.uint8)}, 2, reward=1.0)


def run_workloads():
    """Yield each workload's name after its launches."""
    for (preset, modality), shape in ENCODED_SHAPES.items():
        model = STDPClassifier(preset=preset)
        model.settings_, model.modality_, model.seed_ = model.resolve(modality)[0], as_modality(modality), 0
        model._build_network(shape, {})
        model.network_.backend = "interpreter"
        rates = np.zeros((2, model.network_.X.n))
        presentation = model.settings_.model_copy(update={"min_spikes": 0, "time": 20})
        model.network_.learn(rates, presentation)
        yield f"{preset} {modality} learn"
        model.network_.count_spikes(rates, presentation)
        yield f"{preset} {modality} count"
    for neuron_count, batch_size, learning in [(400, 1, True), (400, 1, False), (400, 16, True), (1600, 1, True)]:
        network = DiehlAndCook2015(784, n_neurons=neuron_count, reduction=torch.sum).train(learning)
        run_network(network, (batch_size, 784))
        yield f"stock {neuron_count} batch {batch_size} {'learn' if learning else 'infer'}"
    run_network(build_network([("conv", "Exponential", "MSTDPET"), ("pool", "IF", "NoOp")], batch_size=2), (2, 1, 5, 5))
    yield "convolution"


if __name__ == "__main__":
    launches, workloads = compile_instead_of_launching(int(sys.argv[1])), {}
    for name in run_workloads():
        workloads[name] = list(launches)
        launches.clear()
    print(json.dumps(workloads))
