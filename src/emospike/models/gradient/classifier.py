"""The base estimator of `seen`, `lif` and `cnn`, which composes a network, a `ViewSampler` and a `Trainer`."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from emospike.errors import EmospikeError
from emospike.models import batches, warm_start
from emospike.models.augmentation import add_noisy_copies
from emospike.models.base import Arrays, TrainingSet
from emospike.models.batches import send_arrays, use_torch_settings
from emospike.models.calibration import ValidationScores
from emospike.models.gradient import device_trials
from emospike.models.gradient.distillation import Distillation
from emospike.models.gradient.head_inputs import pop_mean_inputs, record_inputs
from emospike.models.gradient.samplers import Inputs
from emospike.models.gradient.settings import GradientSettings
from emospike.models.gradient.trainer import VALIDATION_FOLD, Trainer, count_epoch_steps, count_epochs
from emospike.models.gradient.view_samplers import ViewSampler, WeightedViews
from emospike.models.network_classifier import NetworkClassifier
from emospike.utils.devices import count_gpus, is_auto, use_deterministic_algorithms
from emospike.utils.threads import get_thread_count, split_range


class GradientClassifier(NetworkClassifier):
    """A subclass implements `_create_module`, `create_view_sampler` and `_get_head_layers`.

    `module_` holds the weights. Only a `SurrogateClassifier` wraps it in a BindsNET `network_`.
    """

    settings_: GradientSettings
    module_: Any
    # The shape of the first training sample's encoding.
    shape_: tuple[int, ...]
    supports_warm_start = True
    supports_votes = True
    # How many samples a GPU scores at once.
    gpu_batch_size = 128
    # How many samples it has predicted on the CPU while `device` was `auto`.
    _cpu_sample_count = 0

    # Components

    def _create_module(self, shape: tuple[int, ...]) -> torch.nn.Module:
        """Return a new module for encodings of `shape`. It maps views to (..., batch, classes) logits."""
        raise NotImplementedError

    def create_view_sampler(self) -> ViewSampler:
        raise NotImplementedError

    def _get_head_layers(self) -> list[torch.nn.Linear]:
        """Return the layers whose outputs are the classes."""
        raise NotImplementedError

    def _get_network(self) -> torch.nn.Module:
        """Return the module that is called on the views."""
        return self.module_

    def _initialize_module(self, shape: tuple[int, ...], device: str) -> None:
        self.shape_ = shape
        self.module_ = self._create_module(shape).to(device)

    def create_trainer(self, distillation: Distillation | None = None) -> Trainer:
        """Return a trainer that updates this model's weights in place."""
        return Trainer(
            network=self._get_network(),
            module=self.module_,
            view_sampler=self.create_view_sampler(),
            select_loss_logits=self.select_loss_logits,
            settings=self.settings_,
            seed=self.seed_,
            model_name=self.model_name,
            distillation=distillation,
        )

    # Views

    def export_inputs(self, sample: Any) -> dict[str, np.ndarray]:
        """Return an exported network's inputs for `sample`: for each input name, an array with a row for each view."""
        with self.prediction_context():
            encoded = self.front_end_.encode(self.convert_samples([sample]))[0]
            return self.generate_views(encoded)

    def generate_views(self, encoded: np.ndarray) -> dict[str, np.ndarray]:
        """Return what `export_inputs` does, for a sample that is already encoded."""
        return self.create_view_sampler().export_views(encoded, self.get_module_device())

    def describe_views(self) -> str:
        """Return how the test views are made from an encoding, for the metadata of an exported file."""
        return self.create_view_sampler().describe()

    def create_training_inputs(self, encoded: list[np.ndarray], rng: np.random.Generator) -> Inputs:
        """Return `encoded` as one training batch."""
        device = self.get_module_device()
        sampler = self.create_view_sampler().create_sampler(encoded, device)
        draws = sampler.draw_batch(np.arange(len(encoded)), rng)
        return sampler.build_inputs(send_arrays(draws, device))

    def create_test_inputs(self, encoded: list[np.ndarray]) -> WeightedViews:
        return self.create_view_sampler().iterate_test_views(encoded, self.get_module_device())

    def _create_spike_inputs(self, encoded: np.ndarray) -> dict[str, torch.Tensor]:
        raise EmospikeError(f"{self.model_name} has no spiking neurons")

    # Devices

    def get_module_device(self) -> torch.device:
        """Return the weights' device, after moving them to `device` unless that is `auto`."""
        if not is_auto(self.device) and str(next(self.module_.parameters()).device) != self.get_compute_device():
            self._get_network().to(self.get_compute_device())
        return next(self.module_.parameters()).device

    def copy_to_device(self, device: str) -> Self:
        """Return a copy of this model whose weights are on `device`, and are not shared."""
        model_copy = self._copy_with_state(vars(self) | {"device": device})
        model_copy._copy_module()
        model_copy._get_network().to(device)
        return model_copy

    def _copy_module(self) -> None:
        self.module_ = copy.deepcopy(self.module_)

    def _computation_context(self) -> AbstractContextManager[Any]:
        device = str(self.get_module_device()) if "module_" in vars(self) else self._get_initial_device()
        return use_torch_settings(device, get_thread_count())

    def _get_initial_device(self) -> str:
        """Under `auto`, a model stays on the CPU until a trial favours a GPU."""
        return "cpu" if is_auto(self.device) else self.get_compute_device()

    def _may_move_to_gpu(self) -> bool:
        return is_auto(self.device) and self.get_module_device().type == "cpu" and count_gpus() > 0

    def _choose_training_device(self, encoded: list[np.ndarray], clean_count: int) -> str:
        steps_per_epoch = count_epoch_steps(self.settings_, clean_count)
        step_count = self._count_epochs(clean_count) * steps_per_epoch
        return device_trials.choose_training_device(self, encoded, clean_count // steps_per_epoch, step_count)

    # Training

    def _fit(self, training_set: TrainingSet) -> ValidationScores | None:
        clean_count = len(training_set.samples)
        training_set = add_noisy_copies(training_set, self.settings_.noisy_copies, self.modality_, self.seed_)
        encoded = self._encode_compactly(training_set.samples)
        validation_rows = np.flatnonzero(training_set.folds[:clean_count] == VALIDATION_FOLD)
        validation_samples = [encoded[row] for row in validation_rows]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed_)
            self._initialize_module(encoded[0].shape, self._get_initial_device())
            start_model = warm_start.load_start_model(self)
            if start_model:
                self._initialize_from_start(start_model)
            else:
                self._fit_input_scaling(encoded)
            if self._may_move_to_gpu():
                self._get_network().to(self._choose_training_device(encoded, clean_count))
            device = str(self.get_module_device())
            gpus = [] if device == "cpu" else [device]
            with use_deterministic_algorithms(device), torch.random.fork_rng(devices=gpus):
                scores = self._train(training_set._replace(samples=encoded), clean_count, validation_samples)
        self._get_network().eval()
        return None if scores is None else ValidationScores(scores, training_set.targets[validation_rows])

    def _encode_compactly(self, samples: list[Any]) -> list[np.ndarray]:
        """Encode `samples` as float16, unless the encoders give uint8."""
        chunks = self.front_end_.encode_batches(samples, "Encoding")
        return [array if array.dtype == np.uint8 else array.astype(np.float16) for chunk in chunks for array in chunk]

    def _fit_input_scaling(self, encoded: list[np.ndarray]) -> None:
        """Fit any statistics with which the view sampler standardises its inputs."""

    def _initialize_from_start(self, start_model: Self) -> None:
        """Copy the weights of `start_model`. Classes that it lacks keep their random weights."""
        state = self.module_.state_dict()
        start_state = start_model.module_.state_dict()
        head_layers = self._get_head_layers()
        head_prefixes = tuple(f"{name}." for name, module in self.module_.named_modules() if module in head_layers)
        start_classes, classes = warm_start.match_classes(start_model, self.classes_)
        for name in state.keys() | start_state.keys():
            is_head = name.startswith(head_prefixes)
            # A head has a row for each class, so its row count may differ.
            axes = slice(1 if is_head else 0, None)
            if name not in state or name not in start_state or state[name].shape[axes] != start_state[name].shape[axes]:
                raise EmospikeError(f"these settings give another network than the one to start from, at {name}")
            if is_head:
                state[name][classes] = start_state[name][start_classes].to(state[name].device)
            else:
                state[name].copy_(start_state[name])

    def _train(
        self, training_set: TrainingSet, clean_count: int, validation_samples: list[np.ndarray]
    ) -> np.ndarray | None:
        """Train on the encoded `training_set`, and return the held-out scores of `validation_samples`, if any."""
        validate = None
        if validation_samples:
            validate = partial(self._compute_validation_scores, training_set, clean_count, validation_samples)
        trainer = self.create_trainer(self._create_distillation(training_set))
        return trainer.train(training_set, clean_count, self._count_epochs(clean_count), validate)

    def _create_distillation(self, training_set: TrainingSet) -> Distillation | None:
        """Return the loss on the `teacher_targets` of `training_set`, if this model has one."""
        return None

    def _count_epochs(self, clean_count: int) -> int:
        return count_epochs(self.settings_, clean_count)

    def select_loss_logits(self, logits: torch.Tensor) -> torch.Tensor:
        """Return the (views × batch, classes) logits that count in the loss."""
        return _flatten_views(logits)

    def _compute_validation_scores(
        self, training_set: TrainingSet, clean_count: int, validation_samples: list[np.ndarray]
    ) -> np.ndarray:
        return self.score_encoded([x if x.dtype == np.uint8 else x.astype(np.float32) for x in validation_samples])

    # Prediction

    def _map_detected(self, X: Any, function: Callable[[list[np.ndarray]], np.ndarray]) -> tuple[Any, np.ndarray]:
        def run_on_faster_device(encoded: list[np.ndarray]) -> np.ndarray:
            # The model moves once the batches so far would have repaid starting the GPU.
            if len(encoded) >= device_trials.PREDICTION_TRIAL_SIZES[0] and self._may_move_to_gpu():
                self._cpu_sample_count += len(encoded)
                device = device_trials.choose_prediction_device(self, encoded, self._cpu_sample_count)
                self._get_network().to(device)
            with use_deterministic_algorithms(str(self.get_module_device())):
                return function(encoded)

        return super()._map_detected(X, run_on_faster_device)

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        """Return the (samples, classes) logits of `encoded`, averaged over each sample's views."""
        return self._average_over_views(encoded, _flatten_views)

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        """Return the (samples, features) inputs of the head layers, averaged over each sample's views."""
        with record_inputs(self._get_head_layers()) as head_inputs:
            # The logits have a row for each view. Where a view takes several steps, the heads get one for each step.
            return self._average_over_views(
                encoded, lambda logits: pop_mean_inputs(head_inputs, row_count=logits.shape[:-1].numel())
            )

    def _average_over_views(
        self, encoded: list[np.ndarray], get_view_rows: Callable[[torch.Tensor], torch.Tensor]
    ) -> np.ndarray:
        """Return each sample's mean of `get_view_rows(logits)`, which has a row for each view."""
        network = self._get_network().eval()
        # A CPU takes one sample at a time, because kernels round differently in batches of different sizes, and
        # spikes amplify that.
        batch_size = self.gpu_batch_size if batches.is_gpu(self.get_module_device()) else 1
        means = []
        for span in split_range(len(encoded), batch_size):
            chunks = self.create_test_inputs(encoded[span])
            partial_means = [view_weights @ get_view_rows(network(*inputs)) for inputs, view_weights in chunks]
            means.append(torch.stack(partial_means).sum(dim=0))
        return torch.cat(means).numpy(force=True)

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]:
        """Return the mean operation counts for a sample of `encoded`, the sparsities, and the weights' size."""
        from emospike.models.operation_counts import count_operations, measure_tensors

        network = self._get_network().eval()
        counts = Counter[str]()
        for array in encoded:
            for inputs, _ in self.create_test_inputs([array]):
                with count_operations(counts):
                    network(*inputs)
        return {
            "macs": counts["macs"] / len(encoded),
            "acs": counts["acs"] / len(encoded),
            "readout_macs": 0,
            "activation_sparsity": 1 - counts["active"] / counts["activations"] if counts["activations"] else 0,
            **measure_tensors([*self.module_.parameters(), *self.module_.buffers()]),
        }

    # Serialization

    def get_arrays(self) -> Arrays:
        weights = {name: tensor.numpy(force=True) for name, tensor in self.module_.state_dict().items()}
        return {"shape": np.array(self.shape_)} | weights

    def set_arrays(self, arrays: Arrays) -> None:
        with torch.random.fork_rng(devices=[]):
            self._initialize_module(tuple(arrays["shape"].tolist()), self._get_initial_device())
        weights = {name: torch.from_numpy(array) for name, array in arrays.items() if name != "shape"}
        self.module_.load_state_dict(weights)
        self._get_network().eval()


def _flatten_views(values: torch.Tensor) -> torch.Tensor:
    """Reshape (..., columns) `values` to (rows, columns)."""
    return values.flatten(0, -2)
