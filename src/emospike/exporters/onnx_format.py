"""Export a model as one ONNX graph for a whole sample: its front end, and then its network on the `encoding`."""

import logging
import warnings
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import onnx
import onnxscript  # noqa: F401  (torch's exporter needs it, and its own import error is less clear)
import torch
from onnx import compose, helper
from torch.fx.experimental.proxy_tensor import make_fx

from emospike.exporters import onnx_views
from emospike.exporters.metadata import create_example_inputs
from emospike.exporters.onnx_front_end import ENCODING_NAME, create_front_end_model
from emospike.exporters.onnx_graph import OPSET, Graph, Shape, Tensor
from emospike.models.gradient.classifier import GradientClassifier
from emospike.models.gradient.view_samplers import StreamViewSampler
from emospike.models.operation_counts import disable_fused_layers
from emospike.snn.surrogate import ConvLIFNetwork, FeedforwardNetwork
from emospike.snn.temporal import StreamConnection

Tensors = dict[str, torch.Tensor]
# The body of the `Scan`: (*state, *view inputs) -> (*next state, the view's scores of shape (1, classes)).
ScanBody = Callable[..., tuple[torch.Tensor, ...]]


def serialize_model(model: GradientClassifier, metadata: dict[str, str]) -> bytes:
    """Return the contents of an ONNX file with the front end and network of `model`, and with `metadata`."""
    proto = _create_network_model(model)
    front_end_proto = create_front_end_model(model.front_end_, _get_encoding_shape(model))
    if front_end_proto:
        proto = compose.merge_models(front_end_proto, proto, [(ENCODING_NAME, ENCODING_NAME)], name=model.model_name)
    helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    return proto.SerializeToString()


def _get_encoding_shape(model: GradientClassifier) -> Shape:
    return [model.shape_[0], "frames"] if model.modality_.along_time else list(model.shape_)


def _create_network_model(model: GradientClassifier) -> onnx.ModelProto:
    """Return a model from `encoding`, or from an eye clip's views, to `scores` and `probabilities`."""
    graph = Graph("network")
    example_inputs = create_example_inputs(model)
    if model.modality_.is_image_sequence:
        view_inputs = [graph.add_input(name, ["views", *view.shape[1:]]) for name, view in example_inputs.items()]
    else:
        view_inputs = [_extract_views(model, graph.add_input(ENCODING_NAME, _get_encoding_shape(model)))]
    scores = _average_view_scores(model, view_inputs, example_inputs)
    graph.add_output("scores", scores, [len(model.classes_)])
    graph.add_output("probabilities", (scores / float(model.temperature_)).apply("Softmax"), [len(model.classes_)])
    return graph.create_model()


def _extract_views(model: GradientClassifier, encoding: Tensor) -> Tensor:
    settings: Any = model.settings_
    if not model.modality_.along_time:
        return onnx_views.extract_face_views(encoding, model.shape_, settings)
    view_sampler = model.create_view_sampler()
    if isinstance(view_sampler, StreamViewSampler):
        return onnx_views.extract_stream_windows(encoding, settings.window, view_sampler.max_padding)
    return onnx_views.extract_overlapping_windows(encoding, settings.window)


def _average_view_scores(model: GradientClassifier, view_inputs: list[Tensor], example_inputs: Tensors) -> Tensor:
    """Return the (classes,) mean scores of a `Scan` over the rows of `view_inputs`, which carries any neuron state."""
    scan_body, initial_state = _create_scan_body(model)
    body_proto = _trace_to_onnx(scan_body, [*initial_state, *example_inputs.values()])
    *_, view_scores = view_inputs[0].graph.add_node(
        "Scan",
        *(tensor.numpy() for tensor in initial_state),
        *(rows.unsqueeze(1) for rows in view_inputs),
        output_count=len(initial_state) + 1,
        body=body_proto.graph,
        num_scan_inputs=len(view_inputs),
    )
    return view_scores.mean(axis=0).take(0)


def _create_scan_body(model: GradientClassifier) -> tuple[ScanBody, list[torch.Tensor]]:
    """Return the function that scores one view, and the initial value of the state that it carries between views."""
    network = getattr(model, "network_", None)
    if isinstance(network, ConvLIFNetwork):
        resting_state = _create_resting_state(network)
        return partial(_score_time_step, network, list(resting_state)), list(resting_state.values())
    if model.spiking and network is not None:
        return partial(_score_window, network, _create_resting_state(network)), []
    return partial(_score_stateless_view, model.module_), []


def _score_stateless_view(module: torch.nn.Module, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if len(inputs) == 1:
        inputs = (inputs[0][None],)  # A module with a single input has a leading axis of steps.
    return (module(*inputs).view(1, -1),)


def _score_time_step(
    network: ConvLIFNetwork, state_names: list[str], *tensors: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Score a view that is one time step. `tensors` are the state, in the order of `state_names`, and then the view."""
    *state_values, view = tensors
    state = _advance_state(network, dict(zip(state_names, state_values, strict=True)), {"X": view[None]})
    return *(state[name] for name in state_names), state["output.v"].clone()


def _score_window(network: FeedforwardNetwork, resting_state: Tensors, *view: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Score a view that is a window of several time steps, starting from `resting_state`."""
    inputs = network.create_layer_inputs(*view)
    state = resting_state
    spikes = []
    potentials = []
    for step_inputs in zip(*inputs.values(), strict=True):
        state = _advance_state(network, state, dict(zip(inputs, step_inputs, strict=True)))
        spikes.append(state["output.s"])
        potentials.append(state["output.v"])
    return (network.model.read_out(torch.stack(spikes), torch.stack(potentials)),)


def _get_lif_layers(network: FeedforwardNetwork) -> dict[str, Any]:
    return {name: layer for name, layer in network.layers.items() if hasattr(layer, "lif")}


def _create_resting_state(network: FeedforwardNetwork) -> Tensors:
    """Return zero spikes (`LAYER.s`) and potentials (`LAYER.v`) for each LIF layer, with a batch size of 1.

    A `StreamConnection` has a state too, as `SOURCE_to_TARGET`.
    """
    state = {}
    for name, layer in _get_lif_layers(network).items():
        state[f"{name}.s"] = torch.zeros(1, *layer.shape)
        state[f"{name}.v"] = torch.zeros(1, *layer.shape)
    for (source, target), connection in network.connections.items():
        if isinstance(connection, StreamConnection):
            state[f"{source}_to_{target}"] = torch.zeros(1, *connection.module.state_shape)
    return state


def _advance_state(network: FeedforwardNetwork, state: Tensors, inputs: Tensors) -> Tensors:
    """Return the state one time step after `state`, given the `inputs` of each input layer."""
    state = state | {f"{name}.s": values for name, values in inputs.items()}
    for name, layer in _get_lif_layers(network).items():
        currents = []
        for (source, target), connection in network.connections.items():
            if target != name:
                continue
            if isinstance(connection, StreamConnection):
                key = f"{source}_to_{target}"
                current, state[key] = connection.step(state[f"{source}.s"], state[key])
            else:
                current = connection.compute(state[f"{source}.s"])
            currents.append(current)
        current = reduce(torch.add, currents)
        state[f"{name}.s"], state[f"{name}.v"] = layer.step(state[f"{name}.s"], state[f"{name}.v"], current)
    return state


def _trace_to_onnx(function: ScanBody, examples: list[torch.Tensor]) -> onnx.ModelProto:
    with torch.no_grad(), disable_fused_layers(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        # `make_fx` traces first, since connections keep attributes between calls, which torch.export rejects.
        module = make_fx(lambda *tensors: function(*tensors))(*examples).eval()
        # The exporter chooses its own memory layout, in which a `view` may be impossible.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        module.recompile()
        names = [f"step_input{index}" for index in range(len(examples))]
        program: Any = torch.onnx.export(module, tuple(examples), input_names=names, opset_version=OPSET, verbose=False)
    proto = program.model_proto
    # The exporter's metadata holds file paths of the machine that ran it.
    graph = proto.graph
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del element.metadata_props[:]
    return proto
