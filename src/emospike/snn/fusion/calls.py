"""The arguments of one call, in the form that tracing, kernels and the step loop all take."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch

from emospike.errors import FusionError

_INPUT_DTYPES = (torch.bool, torch.uint8, torch.float32)
# Options that `run` hands out by layer or by connection, and their names in a `Call`.
_KEYED_OPTIONS = {
    "clamp": "clamp",
    "unclamp": "unclamp",
    "injects_v": "injects_v",
    "masks": "mask",
    "a_plus": "a_plus",
    "a_minus": "a_minus",
}


class Task(NamedTuple):
    """What a kernel depends on, apart from the network. `feeds` has each feed's key, one step's shape, and type."""

    kind: Literal["run", "count", "learn"]
    feeds: tuple[Any, ...]
    option_keys: tuple[Any, ...] = ()
    one_step: bool = False
    # For presentations of rates: their steps, whether inputs fire regularly, and the layers whose spikes count.
    steps: int = 0
    regular: bool = False
    counted: tuple[str, ...] = ()


@dataclass
class Call:
    """`feeds` have time on their first axis, and keys such as ("input", layer name) or ("clamp", layer name).

    `options` has the keywords for all connections by name, and those for one part by keys such as ("mask", key).
    """

    task: Task
    step_count: int
    feeds: dict[tuple[str, str], torch.Tensor] = field(default_factory=dict)
    options: dict[Any, Any] = field(default_factory=dict)

    def copy(self) -> "Call":
        return replace(self, feeds=dict(self.feeds), options=dict(self.options))

    def load(self, other: "Call") -> None:
        """Take the arguments of `other`. Kernel bindings refer to this call's dicts, so those stay the same objects."""
        self.step_count = other.step_count
        self.feeds.update(other.feeds)
        self.options.update(other.options)

    def unload(self) -> None:
        self.feeds.clear()
        self.options.clear()

    def select_steps(self, start: int, stop: int) -> "Call":
        return Call(self.task, stop - start, {key: x[start:stop] for key, x in self.feeds.items()}, self.options)

    def get_run_arguments(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Return the inputs and keywords for BindsNET's `run`. The inputs are copies: some neurons overwrite them."""
        names = {name: option for option, name in _KEYED_OPTIONS.items()}
        inputs = {}
        keywords: dict[str, Any] = {"one_step": self.task.one_step}
        for key, value in (self.feeds | self.options).items():
            if isinstance(key, str):
                keywords[key] = value
            elif key[0] == "input":
                inputs[key[1]] = value[: self.step_count].clone()
            else:
                keywords.setdefault(names[key[0]], {})[key[1]] = value
        return inputs, keywords


def create_run_call(
    network: Any, inputs: dict[str, torch.Tensor], step_count: int, one_step: bool, keywords: dict[str, Any]
) -> Call:
    feeds: dict[tuple[str, str], torch.Tensor] = {}
    options: dict[Any, Any] = {}
    for name, x in inputs.items():
        if name in network.layers:
            feeds["input", name] = x if x.dtype in _INPUT_DTYPES else x.float()
    for option, value in keywords.items():
        if option not in _KEYED_OPTIONS or (option in ("a_plus", "a_minus") and isinstance(value, float)):
            options[option] = value
        elif isinstance(value, dict):
            _add_keyed_option(network, _KEYED_OPTIONS[option], value, step_count, feeds, options)
        elif value is not None or option not in ("a_plus", "a_minus"):
            raise FusionError(f"the option `{option}`: it is a {type(value).__name__}, which `run` doesn't take")
    for (kind, name), x in feeds.items():
        if x.is_sparse or x.requires_grad or x.shape[0] < step_count:
            problem = f"is sparse, requires a gradient, or has {len(x)} steps of {step_count}"
            raise FusionError(f"the {kind} of layer {name}: it {problem}")
    forms = tuple([(key, x.shape[1:], x.dtype, x.device) for key, x in feeds.items()])
    return Call(Task("run", forms, tuple(options), one_step), step_count, feeds, options)


def _add_keyed_option(
    network: Any, name: str, values: dict[Any, Any], step_count: int, feeds: dict[Any, Any], options: dict[Any, Any]
) -> None:
    for key, value in values.items():
        if value is None or (key not in network.layers and key not in network.connections):
            continue
        if name in ("clamp", "unclamp"):
            feeds[name, key] = _create_clamp_mask(value, network.layers[key], step_count)
        elif name == "injects_v" and value.ndim > 1:
            feeds[name, key] = value
        else:
            options[name, key] = value


def _create_clamp_mask(clamp: torch.Tensor, layer: Any, step_count: int) -> torch.Tensor:
    """Return a (steps, *shape) mask, from a mask or a list of indices for all steps or for each."""
    mask = torch.zeros(step_count, *layer.shape, dtype=torch.bool, device=layer.s.device)
    clamp = clamp.to(mask.device)
    if clamp.ndim == 1:
        mask[:, clamp] = True
    elif clamp.dtype in (torch.bool, torch.uint8):
        mask[clamp[:step_count].bool()] = True
    else:
        mask[torch.arange(step_count, device=mask.device)[:, None], clamp[:step_count].flatten(1)] = True
    return mask
