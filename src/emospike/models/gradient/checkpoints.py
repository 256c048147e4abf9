"""Save the weights and the optimiser's state after an epoch, so that the same fit can resume."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError

from emospike.errors import EmospikeError
from emospike.utils.atomic import write_file

# Tensors by group and name. A group is "module", "held" (the validation scores), or a parameter's index, for its
# optimiser state. The file's keys are "group/name".
TensorGroups = dict[str, dict[str, torch.Tensor]]

log = logging.getLogger(__name__)


def save_checkpoint(
    path: Path,
    fit_id: str,
    epoch_count: int,
    validation_scores: np.ndarray | None,
    module: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
) -> None:
    """Write the state after `epoch_count` epochs to `path`. `fit_id` identifies the data and the settings."""
    tensors = {f"module/{name}": tensor for name, tensor in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": tensor for name, tensor in state.items() if tensor is not None}
    if validation_scores is not None:
        tensors["held/scores"] = torch.from_numpy(validation_scores)
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(tensors, {"identity": fit_id, "epochs": str(epoch_count)}))


def load_checkpoint(
    path: Path, fit_id: str, module: torch.nn.Module, optimiser: torch.optim.Optimizer
) -> tuple[int, np.ndarray | None]:
    """Restore `module` and `optimiser` from `path`, and return the completed epoch count and any validation scores.

    A missing or damaged file restores nothing. A file with another `fit_id` is an error.
    """
    if not path.exists():
        return 0, None
    try:
        epoch_count, groups = _read_checkpoint(path, fit_id)
    except SafetensorError:
        log.warning("%s is damaged, so training starts again", path)
        return 0, None
    validation_scores = groups.pop("held")["scores"].numpy() if "held" in groups else None
    module.load_state_dict(groups.pop("module"))
    _restore_optimiser(optimiser, groups)
    return epoch_count, validation_scores


def _read_checkpoint(path: Path, fit_id: str) -> tuple[int, TensorGroups]:
    groups: TensorGroups = defaultdict(dict)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("identity") != fit_id:
            raise EmospikeError(f"{path}: a checkpoint for other data or settings; delete it to start again")
        for key in file.keys():  # noqa: SIM118
            group, _, name = key.partition("/")
            groups[group][name] = file.get_tensor(key).clone()
    return int(metadata["epochs"]), dict(groups)


def _restore_optimiser(optimiser: torch.optim.Optimizer, groups: TensorGroups) -> None:
    parameters = optimiser.param_groups[0]["params"]
    state = {}
    for group, tensors in groups.items():
        index = int(group)
        # Fused optimisers need their state in the same memory layout as the parameter.
        state[index] = {
            name: torch.empty_like(parameters[index]).copy_(tensor) if tensor.ndim else tensor
            for name, tensor in tensors.items()
        }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
