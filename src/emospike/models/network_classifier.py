"""The base class of the spiking models, which use one BindsNET network for `fit`, `predict` and `save`."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.models import user_code
from emospike.models.base import EmotionClassifier
from emospike.snn import state
from emospike.utils.cache import Arrays

if TYPE_CHECKING:
    from bindsnet.network import Network

# The saved array that holds the network's structure and constants as JSON.
_DESCRIPTION_KEY = "described"


class NetworkClassifier(EmotionClassifier):
    """A classifier whose `network_` may be edited and monitored. A refit moves the monitors to the new network."""

    # A BindsNET `Network`. Its layers and connections are attributes, which differ between models.
    network_: Any
    # During `fit`, the network of the previous fit.
    _previous_network: "Network | None" = None

    def spike_inputs(self, sample: Any) -> dict[str, torch.Tensor]:
        """Return the inputs of `network_.run` for `sample`: (steps, batch, *layer shape) for each input layer."""
        with self.prediction_context():
            encoded = self.front_end_.encode(self.convert_samples([sample]))
            return self._create_spike_inputs(encoded[0])

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        self.require_savable()
        super().save(path, overwrite)

    def require_savable(self) -> None:
        """Raise `EmospikeError` if the structure of `network_` has changed since `fit`, as `load` can't rebuild it."""
        self.require_fitted()
        if not hasattr(self, "network_"):
            return
        part_name = state.find_first_difference(self._fitted_structure, state.describe_structure(self.network_))
        if part_name:
            advice = (
                "build the network in a function, and pass that as `network`" if self.user_code_params else "undo that"
            )
            raise EmospikeError(
                f"{part_name} of network_ was added, removed or replaced after `fit`, and a file holds no code; "
                f"{advice}"
            )

    def __getattr__(self, name: str) -> Any:
        if name == "network_":
            self.require_fitted()
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    @contextmanager
    def fit_context(self) -> Iterator[Self]:
        with super().fit_context() as fitted:
            fitted._previous_network = vars(self).get("network_")
            yield fitted
            del fitted._previous_network

    def _set_network(self, network: "Network") -> None:
        """Set `network_` to a newly built network, and record its structure."""
        self.network_ = network
        self._fitted_structure = state.describe_structure(network)
        if self._previous_network is not None:
            _move_monitors(self._previous_network, network)

    def _copy_network(self) -> bool:
        """Replace `network_`, if there is one, by a deep copy without monitors, and return whether there is one.

        A shallow copy of a model calls this before it changes the network.
        """
        network = vars(self).get("network_")
        if network is None:
            return False
        self.network_ = copy.deepcopy(network, {id(network.monitors): {}})
        return True

    def _encode_network_description(self) -> Arrays:
        """Return the structure and constants of `network_`, encoded as an array."""
        description = [state.describe_structure(self.network_), state.get_constants(self.network_)]
        return {_DESCRIPTION_KEY: state.encode_json_array(description)}

    def _restore_constants(self, arrays: Arrays) -> None:
        """Set the constants of `network_` from saved `arrays`. Raise `EmospikeError` if the structures differ."""
        if _DESCRIPTION_KEY not in arrays:
            return
        saved_structure, constants = state.decode_json_array(arrays[_DESCRIPTION_KEY])
        structure = state.describe_structure(self.network_)
        if not user_code.get_user_parts(self):  # the saved settings determine a stock network's arguments
            saved_structure, structure = map(state.remove_module_arguments, (saved_structure, structure))
        part_name = state.find_first_difference(saved_structure, structure)
        if part_name:
            raise EmospikeError(
                f"its network's {part_name} was {saved_structure.get(part_name, 'absent')}, unlike the one given, "
                f"where it is {structure.get(part_name, 'absent')}"
            )
        state.set_constants(self.network_, constants)

    def _create_spike_inputs(self, encoded: np.ndarray) -> dict[str, torch.Tensor]:
        """Return the result of `spike_inputs` for one encoded sample."""
        raise NotImplementedError


def _move_monitors(source: "Network", target: "Network") -> None:
    """Move each monitor of a part of `source` to the part of `target` with the same name, and reset it."""
    source_part_names = {id(part): name for name, part in state.iterate_parts(source)}
    target_parts = dict(state.iterate_parts(target))
    for monitor_name, monitor in list(source.monitors.items()):
        monitored_part = getattr(monitor, "obj", None)
        part_name = source_part_names.get(id(monitored_part))
        if monitor_name in target.monitors or part_name not in target_parts:
            continue
        monitor.obj = target_parts[part_name]
        monitor.reset_state_variables()
        target.add_monitor(source.monitors.pop(monitor_name), monitor_name)
