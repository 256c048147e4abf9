"""An estimator for the Diehl–Cook network or a user-defined one: encoders → `network_` → readout."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models import warm_start
from emospike.models.augmentation import add_noisy_copies
from emospike.models.base import Arrays, TrainingSet
from emospike.models.batches import send_array, use_torch_settings
from emospike.models.calibration import ValidationScores
from emospike.models.network_classifier import NetworkClassifier
from emospike.models.readouts.gaussian import Gaussian
from emospike.models.readouts.linear import LabelledBatch, Linear, Readout, fit_ridge, fit_vote
from emospike.models.readouts.quadratic import Quadratic, fit_quadratic
from emospike.models.readouts.weighting import compute_class_weights
from emospike.models.stdp import device_trials, k_means, network_builder
from emospike.models.stdp.codes import convert_encoders_to_settings
from emospike.models.stdp.coding import Coding, ContrastCoding, IntensityCoding
from emospike.models.stdp.features import FeatureExtractor
from emospike.models.stdp.learning import learn_features
from emospike.models.stdp.settings import PRESETS, StdpSettings
from emospike.models.warping import draw_copy_warps
from emospike.snn import state
from emospike.snn.fusion.compiled import get_network_device
from emospike.snn.fusion.connections import locate_weights
from emospike.snn.fusion.presentation import create_spike_trains, get_input_layers
from emospike.snn.wiring import get_wiring
from emospike.utils.devices import is_auto
from emospike.utils.job_groups import get_job_group, start_concurrent_jobs
from emospike.utils.randomness import create_presentation_keys

MAX_READOUT_FEATURES = 40_000
# The only settings that may differ from those of the `start` model.
READOUT_SETTINGS = ("penalty", "balance", "calibrate", "noisy_copies", "augment", "sample_rate")


class STDPClassifier(NetworkClassifier):
    """Learns features by unsupervised STDP, and classifies samples by the spike counts of those features.

    `network` replaces the stock Diehl–Cook network. It is a BindsNET `Network`, or a function that returns one and
    takes either no arguments or `(geometry, dynamics)`.
    """

    model_name = "stdp"
    settings_class = StdpSettings
    presets = PRESETS
    needs_labels = False
    user_code_params = ("network",)
    supports_warm_start = True
    settings_: StdpSettings
    coding_: Coding
    readout_: Readout | None
    # How many samples were predicted in large batches on the CPU while `device` was `auto`.
    _cpu_sample_count = 0

    def __init__(self, *, network: network_builder.NetworkSource = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.network = network

    @property
    def spiking(self) -> bool:  # type: ignore[override]
        """False for the two controls that do not run the network."""
        return not (self.get_setting("bypass") or self.get_setting("k_means"))

    @property
    def shares_gpu(self) -> bool:  # type: ignore[override]
        """False for a user-defined network, which may draw from torch's random generator that all threads share."""
        return self.network is None

    def kernels(self) -> np.ndarray:
        """Return the input weights as (kernels, height, width) images; with contrast coding, on minus off weights."""
        self.require_fitted()
        coding = self.coding_
        if self.settings_.k_means:
            patch_shape = self.settings_.patch or coding.shape
            return coding.get_buffer("centroids").mT.reshape(-1, *patch_shape).numpy(force=True)
        weights = self._get_input_weights()
        input_count = weights.shape[1]
        if isinstance(coding, ContrastCoding) and input_count % coding.geometry.patch_inputs == 0:
            on_weights, off_weights = weights.reshape(-1, 2, *coding.extractor.code.patch).swapaxes(0, 1)
            return on_weights - off_weights
        for shape in (coding.geometry.patch, coding.shape):
            if math.prod(shape) == input_count:
                return weights.reshape(-1, *shape)
        return weights.reshape(-1, 1, input_count)

    def _get_input_weights(self) -> np.ndarray:
        """Return the (kernels, inputs) weights of the first connection from the input layer."""
        input_layers = get_input_layers(self.network_)
        key = next(key for key in self.network_.connections if key[0] in input_layers)
        connection = self.network_.connections[key]
        wiring = get_wiring(connection)
        if wiring is None:
            raise EmospikeError(f"can't draw the weights of a {type(connection).__name__}")
        owner, attribute = locate_weights(connection)
        return wiring.arrange_by_bank(getattr(owner, attribute)).mT.flatten(0, 1).numpy(force=True)

    def cost(self, X: Any) -> dict[str, float]:
        # Concurrent jobs would add to the latency.
        group = get_job_group()
        with group.run_exclusively() if group else nullcontext():
            return super().cost(X)

    def get_setting_overrides(self) -> dict[str, Any]:
        return convert_encoders_to_settings(super().get_setting_overrides())

    def accepts_setting(self, key: str, modality: Modality) -> bool:
        settings, _ = self.resolve(modality)
        encoder_name = key.partition(".")[0]
        return super().accepts_setting(key, modality) or encoder_name in (settings.code, settings.coding)

    def get_compute_device(self) -> str:
        """For `auto` with a GPU, return `cuda` without starting CUDA. Trials choose each stage's device later."""
        return "cuda" if device_trials.may_use_gpu(self.device) else super().get_compute_device()

    def _computation_context(self) -> AbstractContextManager[Any]:
        """Use one torch thread. Samples are distributed over a thread pool, whose size does not affect rounding."""
        return use_torch_settings(self.get_compute_device(), 1)

    def _fit(self, training_set: TrainingSet) -> ValidationScores | None:
        rng = np.random.default_rng(self.seed_)
        original_count = len(training_set.samples)
        training_set = add_noisy_copies(training_set, self.settings_.noisy_copies, self.modality_, self.seed_)
        samples = training_set.samples
        self.readout_ = None
        start_model = warm_start.load_start_model(self)
        if start_model:
            self._initialize_from_start(start_model)
            device = self._choose_readout_device(samples)
        else:
            device = self._train_network(samples, rng)
        if not len(self.classes_):
            return None

        # The kernel readout estimates its components from the first samples.
        order = rng.permutation(len(samples)) if self.settings_.readout == "kernel" else np.arange(len(samples))
        self.readout_, held_out_scores = self._fit_readout(training_set, order, device)
        scores = held_out_scores.numpy(force=True)
        is_scored_original = ~np.isnan(scores[:, 0]) & (order < original_count)
        return ValidationScores(scores[is_scored_original], training_set.targets[order][is_scored_original])

    def _train_network(self, samples: list[Any], rng: np.random.Generator) -> str:
        """Create `coding_` and `network_`, fit them without labels, and return the device that they are left on."""
        self._build_network(self.front_end_.encode(samples[:1])[0].shape, {}, rng)
        untrained = FeatureExtractor(self.network_, self.coding_, self.seed_)
        learning_device, device = device_trials.choose_fit_devices(
            self.device, untrained, self.front_end_, samples, labelled=len(self.classes_) > 0
        )
        start_concurrent_jobs(learning_device if device == "cpu" else device)
        learn_features(self.network_, self.coding_, self.front_end_, samples, self.seed_, rng, learning_device, device)
        return device

    def _initialize_from_start(self, start_model: "STDPClassifier") -> None:
        """Copy `start_model`. Its network is not trained further, so its readout stays valid and is only corrected."""
        start_settings = start_model.settings_.model_dump()
        for key, value in self.settings_.model_dump().items():
            if key not in READOUT_SETTINGS and value != start_settings[key]:
                raise EmospikeError(
                    f"stdp keeps the network that it starts from, so {key} can't be changed "
                    f"from {start_settings[key]!r} to {value!r}"
                )
        if self.front_end_ != start_model.front_end_:
            raise EmospikeError("stdp keeps the network that it starts from, so an encoder can't be changed")
        self.set_arrays({name: array.copy() for name, array in start_model.get_arrays().items()})
        if self.readout_:
            start_indices, indices = warm_start.match_classes(start_model, self.classes_)
            self.readout_ = self.readout_.remap_classes(start_indices, indices, len(self.classes_))

    def _choose_readout_device(self, samples: list[Any]) -> str:
        """Move the trained network to the device that will count the spikes of `samples`, and return that device."""
        if device_trials.may_use_gpu(self.device):
            encoded = self.front_end_.encode(device_trials.select_trial_samples(samples))
            self._move_to_faster_device(encoded, len(samples), self.modality_.max_batch_size)
        device = str(get_network_device(self._get_feature_extractor().network))
        start_concurrent_jobs(device)
        return device

    def _fit_readout(self, training_set: TrainingSet, order: np.ndarray, device: str) -> tuple[Readout, torch.Tensor]:
        """Return a readout fitted to the samples at the indices `order`, and their held-out scores in that order."""
        settings = self.settings_
        folds = training_set.folds[order]
        batches = self._iterate_feature_batches(training_set, order, device)
        if settings.readout == "vote":
            return fit_vote(batches, folds, len(self.classes_))
        class_weights = send_array(compute_class_weights(training_set.targets, settings.balance), device)
        # A start model has the same `readout` setting, so its readout is of the type that each fit expects.
        start_readout: Any = self.readout_.to(device) if self.readout_ else None
        if settings.readout == "ridge":
            return fit_ridge(batches, folds, class_weights, settings.penalty, start_readout)
        region_count = 1
        if settings.regions:
            statistic_count = 2 if settings.spread else 1
            region_count = math.prod(settings.regions) * statistic_count
        return fit_quadratic(
            batches, folds, class_weights, settings.penalty, settings.gamma, start_readout, region_count
        )

    def _iterate_feature_batches(
        self, training_set: TrainingSet, order: np.ndarray, device: str
    ) -> Iterator[LabelledBatch]:
        extractor = self._get_feature_extractor()
        samples = [training_set.samples[row] for row in order]
        warps = draw_copy_warps(self.front_end_, samples, self.settings_.augment, self.seed_)
        targets = send_array(training_set.targets[order], device)
        start = 0
        for chunk in self.front_end_.encode_batches(samples, "Counting spikes"):
            if start == 0 and self.settings_.readout != "vote":
                _check_feature_count(extractor(chunk[:1]).shape[1])
            span = slice(start, start + len(chunk))
            yield extractor(chunk, warps[span]), targets[span]
            start = span.stop

    def _build_network(
        self, shape: tuple[int, ...], coding_arrays: Arrays, rng: np.random.Generator | None = None
    ) -> None:
        """Create `coding_` for encodings of `shape`, and `network_`: a copy if one exists, and otherwise untrained."""
        settings = self.settings_
        if len(shape) != 2:
            raise EmospikeError(
                f"stdp needs a 2-D encoding, but its encoders give {shape}; a spike code must subclass SpikeCode"
            )
        coding_class = ContrastCoding if settings.coding == "contrast" else IntensityCoding
        self.coding_ = coding_class(settings, self.modality_.along_time, (shape[0], shape[1]), **coding_arrays)
        if self._copy_network():
            return
        geometry = self.coding_.geometry
        weights = network_builder.draw_initial_weights(geometry, settings.weight_mean, rng or np.random.default_rng(0))
        self._set_network(network_builder.build_network(self.network, geometry, settings, self.seed_, weights))

    def _get_feature_extractor(self) -> FeatureExtractor:
        """Return the feature extractor, on `device` or, if that is `auto`, on the network's current device."""
        if not is_auto(self.device) and str(get_network_device(self.network_)) != self.get_compute_device():
            self.network_.to(self.get_compute_device())
        return FeatureExtractor(self.network_, self.coding_.to(get_network_device(self.network_)), self.seed_)

    def _move_to_faster_device(self, encoded: list[np.ndarray], sample_count: int, batch_size: int) -> None:
        self.network_.to(
            device_trials.choose_counting_device(self._get_feature_extractor(), encoded, sample_count, batch_size)
        )

    def _compute_features(self, encoded: list[np.ndarray]) -> torch.Tensor:
        """With `auto`, move to a GPU once the time that it would have saved so far exceeds its start-up time."""
        is_large_batch = len(encoded) >= device_trials.COUNTING_TRIAL_SIZES[0]
        if (
            is_large_batch
            and get_network_device(self.network_).type == "cpu"
            and device_trials.may_use_gpu(self.device)
        ):
            self._cpu_sample_count += len(encoded)
            self._move_to_faster_device(encoded, self._cpu_sample_count, len(encoded))
        extractor = self._get_feature_extractor()
        return extractor(encoded)

    def transform_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        return self._compute_features(encoded).numpy(force=True)

    def score_encoded(self, encoded: list[np.ndarray]) -> np.ndarray:
        features = self._compute_features(encoded)
        if self.readout_ is None:
            return np.zeros((len(encoded), 0))
        readout = self.readout_.to(features.device)
        return readout(features).numpy(force=True)

    def _create_spike_inputs(self, encoded: np.ndarray) -> dict[str, torch.Tensor]:
        extractor = self._get_feature_extractor()
        rates = torch.cat(list(extractor.rates(encoded)))
        key = create_presentation_keys(self.seed_, 0, np.zeros(1))[0]
        return create_spike_trains(self.network_, rates, extractor.presentation, 0, key)

    def measure_activity(self, encoded: list[np.ndarray]) -> dict[str, float]:
        from emospike.models.operation_counts import count_operations, measure_tensors

        extractor = self._get_feature_extractor()
        view_count = 2 if self.settings_.mirror else 1
        coding_operations = Counter[str]()
        with count_operations(coding_operations):
            for array in encoded:
                list(extractor.rates(array))
        readout_tensors = list(self.readout_.buffers()) if self.readout_ else []
        cost = {
            "coding_macs": view_count * coding_operations["macs"] / len(encoded),
            "macs": 0,
            "acs": 0,
            "readout_macs": sum(tensor.numel() for tensor in readout_tensors if tensor.ndim > 1),
        }
        tensors = [*self.coding_.buffers(), *readout_tensors]
        if self.settings_.k_means:
            cost |= _measure_k_means_activity(extractor, encoded, view_count)
        elif self.spiking:
            cost |= _measure_network_activity(extractor, encoded, view_count)
            tensors += state.get_persistent_tensors(self.network_).values()
        return cost | measure_tensors(tensors)

    def get_synapses(self, arrays: Arrays) -> Iterable[np.ndarray]:
        """Yield each connection's (banks, features, inputs) weights. Changes to them are written back to `arrays`."""
        part_names = {id(part): name for name, part in state.iterate_parts(self.network_)}
        for connection in self.network_.connections.values():
            owner, attribute = locate_weights(connection)
            wiring = get_wiring(connection)
            if wiring is None or not hasattr(owner, attribute):
                continue
            weights = torch.from_numpy(arrays[f"network.{part_names[id(owner)]}.{attribute}"])
            weights_by_bank = wiring.arrange_by_bank(weights).clone()
            yield weights_by_bank.mT.numpy()
            weight_view = wiring.view(weights)
            weight_view.copy_(weights_by_bank.reshape(weight_view.shape))

    def get_arrays(self) -> Arrays:
        network_tensors = state.get_persistent_tensors(self.network_)
        arrays = {f"network.{name}": tensor.numpy(force=True) for name, tensor in network_tensors.items()}
        arrays |= _add_prefix(self.coding_.get_arrays(), "coding.")
        if self.readout_:
            arrays |= _add_prefix(self.readout_.get_arrays(), "readout.")
        arrays["shape"] = np.array(self.coding_.shape)
        return arrays | self._encode_network_description()

    def set_arrays(self, arrays: Arrays) -> None:
        had_network = "network_" in vars(self)
        self._build_network(tuple(arrays["shape"].tolist()), _select_by_prefix(arrays, "coding."))
        if not had_network:
            device = "cpu" if is_auto(self.device) else self.get_compute_device()
            network_builder.prepare_for_testing(self.network_.to(device), self.settings_)
        self._restore_constants(arrays)
        state.set_tensors(self.network_, _select_by_prefix(arrays, "network."))
        self.readout_ = _load_readout(_select_by_prefix(arrays, "readout."))


def _measure_k_means_activity(
    extractor: FeatureExtractor, encoded: list[np.ndarray], view_count: int
) -> dict[str, float]:
    from emospike.models.operation_counts import count_operations

    # The rates are computed first, so that the coding's operations are not counted.
    rate_batches = [rates for array in encoded for rates in extractor.rates(array)]
    operations = Counter[str]()
    with count_operations(operations):
        for rates in rate_batches:
            k_means.compute_activations(extractor.coding, rates)
    return {
        "macs": view_count * operations["macs"] / len(encoded),
        "activation_sparsity": 1 - operations["active"] / operations["activations"],
    }


def _measure_network_activity(
    extractor: FeatureExtractor, encoded: list[np.ndarray], view_count: int
) -> dict[str, float]:
    mean_activity = np.mean([extractor.measure_activity(array) for array in encoded], axis=0)
    spikes, neuron_steps, operations = (mean_activity * view_count).tolist()
    return {
        "spikes": spikes,
        "acs": operations,
        "activation_sparsity": 1 - spikes / neuron_steps,
    }


def _add_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _select_by_prefix(arrays: Arrays, prefix: str) -> Arrays:
    """Return the arrays whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _load_readout(arrays: Arrays) -> Readout | None:
    if not arrays:
        return None
    if "halves" in arrays:
        return Quadratic.from_arrays(**arrays)
    if "support" in arrays:
        return Gaussian(**arrays)
    return Linear(**arrays)


def _check_feature_count(feature_count: int) -> None:
    if feature_count > MAX_READOUT_FEATURES:
        raise EmospikeError(
            f"{feature_count:,} pooled features are over the limit of {MAX_READOUT_FEATURES:,}; "
            "lower features or regions"
        )
