"""A kernel's source must be the same in every process, or it misses the caches of compiled code and of verdicts."""

import json
import os
import subprocess
import sys

import torch
from bindsnet.models import DiehlAndCook2015
from networks import build_network

import emospike
from emospike.kernels.spec import Dynamics, Geometry, Presentation
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.fusion.presentation import _find_kernel, get_output_layers
from emospike.snn.fusion.verification.verdicts import get_verdict_path

USER_NETWORKS = {
    "convolution": [("conv", "Exponential", "MSTDPET"), ("pool", "IF", "NoOp")],
    "dense": [("dense", "Izhikevich", "ThreeFactor"), ("multi", "LIF", "MSTDP")],
}


def list_verdict_names():
    """Return the name of the verdict file for each of several kernels. It is a digest of the source."""
    networks = {name: build_network(layers) for name, layers in USER_NETWORKS.items()}
    networks["stock"] = DiehlAndCook2015(25, n_neurons=20, batch_size=3, reduction=torch.sum)
    networks["emospike"] = DiehlCookNetwork(Geometry((1, 6, 6), (3, 3), (3, 3), 5), Dynamics())
    names = {}
    for backend in ("auto", "interpreter"):
        for name, network in networks.items():
            emospike.fuse(network, strict=True).backend = backend
            names[f"{backend} {name} run"] = get_verdict_path(network.train()._compile_example({})).name
        network = networks["emospike"]
        for kind in ("learn", "count"):
            network.train(kind == "learn")
            compiled = _find_kernel(network, kind, Presentation(time=20), get_output_layers(network, ()))
            names[f"{backend} {kind}"] = get_verdict_path(compiled).name
    return names


def test_kernels_do_not_depend_on_the_hash_seed():
    results = []
    for seed in ("1", "2", "3"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "TRITON_INTERPRET": "0"}
        process = subprocess.run([sys.executable, __file__], env=environment, stdout=subprocess.PIPE, check=True)
        results.append(json.loads(process.stdout))
    assert results[0] == results[1] == results[2]


if __name__ == "__main__":
    print(json.dumps(list_verdict_names()))
