"""Export the `lif` model as a graph of the Neuromorphic Intermediate Representation (NIR)."""

import io
from collections.abc import Callable
from typing import Any, cast

import nir
import numpy as np
import torch
from torch import nn

from emospike.errors import EmospikeError
from emospike.kernels.spec import Lif
from emospike.models.gradient.classifier import GradientClassifier
from emospike.snn.graded import GradedLIFNodes
from emospike.snn.surrogate import ConvLIFNetwork
from emospike.snn.temporal import TemporalLIFNetwork

# NIR's neurons are defined in continuous time. This is the default time step of its simulators, in seconds.
DT = 1e-4
Projection = Callable[[torch.Tensor], torch.Tensor]


def serialize_model(model: GradientClassifier, metadata: dict[str, str]) -> bytes:
    """Return the contents of a NIR file with the network of `model` and with `metadata`."""
    network = _get_supported_network(model)
    nodes = {"X": nir.Input(np.array(network.X.shape))}
    edges: list[tuple[str, str]] = []
    for (source, target), connection in network.connections.items():
        synapse_nodes = _convert_connection(connection.module, connection.source.shape)
        names = [f"{source}_to_{target}_{type(node).__name__.lower()}" for node in synapse_nodes]
        nodes.update(zip(names, synapse_nodes, strict=True))
        edges += zip([source, *names], [*names, "scores" if target == "output" else target], strict=True)
        if target != "output":
            nodes[target] = _convert_neurons(connection.target.shape, connection.target.lif)
    # An identity node sums the readouts, since nirtorch sums the inputs of every node except an output.
    nodes["scores"] = nir.Linear(np.eye(network.output.n, dtype=np.float32))
    edges.append(("scores", "output"))
    nodes["output"] = nir.Output(np.array(network.output.shape))
    buffer = io.BytesIO()
    nir.write(buffer, nir.NIRGraph(nodes, edges, metadata=metadata | {"dt": DT}))
    return buffer.getvalue()


def _get_supported_network(model: GradientClassifier) -> ConvLIFNetwork:
    network = getattr(model, "network_", None)
    if not model.spiking or not isinstance(network, ConvLIFNetwork):
        reason = "it has no product of two signals, which attention needs" if model.spiking else "it has no ReLU"
        raise EmospikeError(f"NIR can't represent {model.model_name}: {reason}; write .onnx")
    if isinstance(network, TemporalLIFNetwork) or isinstance(network.lif1, GradedLIFNodes):
        raise EmospikeError(
            "NIR has no graded spikes or temporal taps; write .onnx, or train with --preset binary for speech and "
            "--preset strided for faces"
        )
    if network.output.lif.decay:
        raise EmospikeError(
            f"NIR can't output the potentials of neurons that leak and reset (the output layer's decay is "
            f"{network.output.lif.decay}); write .onnx"
        )
    return network


def _convert_neurons(shape: tuple[int, ...], lif: Lif) -> nir.LIF:
    """Return NIR neurons whose forward Euler step at `DT` equals one step of `lif`."""
    tau = DT / (1 - lif.decay)
    # NIR fires if v > threshold, and `lif` if v >= threshold, so this is the next float32 below the threshold.
    threshold = np.nextafter(np.float32(lif.threshold), -np.inf, dtype=np.float32)
    return nir.LIF(
        tau=np.full(shape, tau, float),
        r=np.full(shape, tau / DT, float),
        v_leak=np.zeros(shape),
        v_threshold=np.full(shape, threshold, float),
    )


@torch.no_grad()
def _convert_connection(module: Projection, input_shape: tuple[int, ...]) -> list[nir.NIRNode]:
    """Return the chain of NIR nodes for a readout, or for a convolution block with its batch norm folded in."""
    if not isinstance(module, nn.Sequential) or not isinstance(module[0], nn.Conv2d):
        return _convert_readout(module, input_shape)
    convolution, pooling, batch_norm = cast(Any, module)
    if not isinstance(pooling, nn.Identity):
        raise EmospikeError("NIR has no max pooling; write .onnx, or train with pool=stride, as --preset strided does")
    folded = nn.utils.fuse_conv_bn_eval(convolution, batch_norm)
    weight = folded.weight.contiguous().numpy()
    stride = convolution.stride
    padding = convolution.padding
    if weight.shape[2] != weight.shape[3]:
        # The nir package assumes square kernels, so a streaming model's kernel is padded with zeros to an odd square.
        # That kernel spans the input's height, and a vertical stride of its size keeps the output's height at 1.
        kernel_size = max(weight.shape[2:]) | 1
        total_padding = kernel_size - np.array(weight.shape[2:])
        trailing_padding = total_padding // 2
        leading_padding = total_padding - trailing_padding
        weight = np.pad(weight, [(0, 0), (0, 0), *zip(leading_padding, trailing_padding, strict=True)])
        stride = (kernel_size, stride[1])
        padding = tuple((padding + leading_padding).tolist())
    return [nir.Conv2d(input_shape[1:], weight, stride, padding, dilation=1, groups=1, bias=folded.bias.numpy())]


def _convert_readout(module: Projection, input_shape: tuple[int, ...]) -> list[nir.NIRNode]:
    """Return `module` as one affine map. Its averaging and scaling are linear, so its Jacobian is the weight matrix."""
    zeros = torch.zeros(1, *input_shape)
    bias = module(zeros)[0]
    weight = torch.autograd.functional.jacobian(lambda spikes: module(spikes)[0], zeros).flatten(1)
    return [nir.Flatten({"input": np.array(input_shape)}, 0), nir.Affine(weight.numpy(), bias.numpy())]
