"""Read and write a network's structure, constants and tensors as JSON and arrays. `Network.save` would be a pickle."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from bindsnet.network import Network
from bindsnet.network.nodes import Nodes
from pydantic import BaseModel

from emospike.snn.identifiers import get_identifier

# Attributes that hold the state of the current run or are derived from other attributes. They are not saved.
_TRANSIENT_ATTRIBUTES = {
    "batch_size",
    "eligibility",
    "eligibility_trace",
    "feature_value",
    "fields",
    "firing_rates",
    "inhibition_due",
    "learning",
    "p_minus",
    "p_plus",
    "s_unfold",
    "spikes_in_transit",
    "training",
}
# A class name in a torch module's `repr`: at the start, after `(child): `, or after `(0-2): 3 x `.
_MODULE_NAME_PATTERN = re.compile(r"(^|\): (?:\d+ x )?)(\w+)(?=\()")


def iterate_parts(network: Network) -> Iterator[tuple[str, Any]]:
    """Yield `(name, part)` for each layer, connection, connection feature and learning rule of `network`."""
    yield from network.layers.items()
    for (source, target), connection in network.connections.items():
        connection_name = f"{source}_to_{target}"
        yield from _iterate_with_rule(connection_name, connection)
        for feature in getattr(connection, "pipeline", ()):
            yield from _iterate_with_rule(f"{connection_name}.{feature.name}", feature)


def get_tensors(part: object) -> dict[str, torch.Tensor]:
    """Return the tensor attributes, buffers and parameters of `part` by name, without those of its submodules."""
    attributes = vars(part)
    members = attributes | attributes.get("_buffers", {}) | attributes.get("_parameters", {})
    return {name: value for name, value in members.items() if isinstance(value, torch.Tensor)}


def get_persistent_tensors(network: Network) -> dict[str, torch.Tensor]:
    """Return the weights, thresholds and constant tensors of `network` as `part.attribute`, without per-sample state.

    The tensors are detached, and share their storage with the network.
    """
    persistent = {}
    for part_name, part in iterate_parts(network):
        tensors = get_tensors(part)
        for module_name, module in _get_submodules(part).items():
            tensors |= module.state_dict(prefix=f"{module_name}.")
        for name, tensor in tensors.items():
            if _is_persistent_name(name) and not _is_sample_state(part, name, tensor):
                persistent[f"{part_name}.{name}"] = tensor.detach()
    return persistent


def set_tensors(network: Network, arrays: Mapping[str, np.ndarray]) -> None:
    """Copy `arrays`, named as by `get_persistent_tensors`, into `network`."""
    tensors = get_persistent_tensors(network)
    parts = dict(iterate_parts(network))
    for key, array in arrays.items():
        tensor = tensors[key]
        if tensor.shape == array.shape:
            tensor.copy_(torch.from_numpy(array))
        else:  # a scalar constant was replaced by one value per neuron
            part_name, _, attribute = key.rpartition(".")
            getattr(parts[part_name], attribute).data = torch.from_numpy(array).to(tensor.device)


def reset_network(network: Network) -> None:
    """Reset the layers and connections of `network`, but not its monitors, which record across samples."""
    monitors = network.monitors
    network.monitors = {}
    try:
        network.reset_state_variables()
    finally:
        network.monitors = monitors


def get_constants(network: Network) -> dict[str, Any]:
    """Return the parts' attributes that are numbers, None or records of them, as JSON values by `part.attribute`."""
    constants = {}
    for part_name, part in iterate_parts(network):
        for name, attribute in vars(part).items():
            value = _convert_record_to_dict(attribute)
            if _is_persistent_name(name) and _is_numeric(value):
                constants[f"{part_name}.{name}"] = value
    return constants


def set_constants(network: Network, constants: Mapping[str, Any]) -> None:
    """Assign `constants`, as `get_constants` returns them. Callables, tensors and private attributes are kept."""
    parts = dict(iterate_parts(network))
    for key, value in constants.items():
        part_name, _, name = key.rpartition(".")
        current = getattr(parts[part_name], name)
        if isinstance(current, BaseModel) or hasattr(current, "_asdict"):
            value = type(current)(**value)
        if not callable(current) and not isinstance(current, torch.Tensor) and not name.startswith("_"):
            setattr(parts[part_name], name, value)


def describe_structure(network: Network) -> dict[str, str]:
    """Describe what only code can rebuild: each part's class, and the functions and torch modules assigned to it.

    emospike's classes and methods appear under their stable identifiers, and all others under their Python names.
    """
    return {name: _describe_part(part) for name, part in iterate_parts(network)}


def find_first_difference(expected: Mapping[str, str], actual: Mapping[str, str]) -> str | None:
    """Return the name of the first part on which two results of `describe_structure` differ, or None."""
    for name in [*expected, *actual]:
        if expected.get(name) != actual.get(name):
            return name
    return None


def remove_module_arguments(structure: Mapping[str, str]) -> dict[str, str]:
    """Return a result of `describe_structure` without the torch modules' arguments, which torch releases print
    differently."""
    return {name: re.sub(r"(?m)(?<=\w)\(.+\)$", "()", description) for name, description in structure.items()}


def encode_json_array(document: Any) -> np.ndarray:
    """Encode a JSON value as a uint8 array, so that it can be stored in the weights file."""
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def decode_json_array(array: np.ndarray) -> Any:
    """Decode a result of `encode_json_array`."""
    return json.loads(array.tobytes())


def _iterate_with_rule(name: str, part: object) -> Iterator[tuple[str, Any]]:
    yield name, part
    rule = getattr(part, "update_rule", None) or getattr(part, "learning_rule", None)
    if rule:
        yield f"{name}.rule", rule


def _get_submodules(part: object) -> dict[str, torch.nn.Module]:
    """Return the submodules of `part`, except a connection's source and target layers."""
    modules = vars(part).get("_modules", {})
    return {name: module for name, module in modules.items() if not isinstance(module, Nodes)}


def _is_persistent_name(name: str) -> bool:
    return name not in _TRANSIENT_ATTRIBUTES and not name.startswith("_")


def _is_sample_state(part: object, name: str, tensor: torch.Tensor) -> bool:
    return isinstance(part, Nodes) and (name == "s" or tensor.shape == (part.batch_size, *part.shape))


def _convert_record_to_dict(value: Any) -> Any:
    """Convert a pydantic model or a named tuple to a dict, and return any other value unchanged."""
    if isinstance(value, BaseModel):
        return value.model_dump()
    if hasattr(value, "_asdict"):
        return value._asdict()
    return value


def _is_numeric(value: object) -> bool:
    """Return whether `value` is a number, None, or a non-empty dict of those."""
    if isinstance(value, dict) and value:
        return all(isinstance(item, int | float | None) for item in value.values())
    return isinstance(value, int | float | None)


def _describe_part(part: object) -> str:
    items = [get_identifier(type(part)) or type(part).__name__]
    for name, value in vars(part).items():
        # A partial is a routine only from Python 3.14, and the description must be the same in every version.
        if inspect.isroutine(value) and not isinstance(value, partial) and name != "reduction":
            items.append(f"{name}={get_identifier(value) or value.__name__}")
    for name, module in _get_submodules(part).items():
        items.append(f"{name}={_describe_module(module)}")
    return " ".join(items)


def _describe_module(module: torch.nn.Module | None) -> str:
    """Return `str(module)`, with the names of emospike's module classes replaced by their identifiers."""
    if module is None:  # torch allows an empty submodule slot
        return "None"
    identifiers = {child._get_name(): get_identifier(type(child)) for child in module.modules()}

    def replace_name(match: re.Match[str]) -> str:
        prefix, name = match.groups()
        return prefix + (identifiers.get(name) or name)

    return _MODULE_NAME_PATTERN.sub(replace_name, str(module))
