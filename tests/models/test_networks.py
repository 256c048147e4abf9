"""Tests that an estimator's BindsNET network determines its results, and can be edited, monitored or replaced."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
import torch
from bindsnet import learning, models
from bindsnet.network import nodes, topology
from bindsnet.network.monitors import Monitor
from sklearn.datasets import load_digits
from torch.overrides import TorchFunctionMode

import emospike
from emospike import EmospikeError, encoders
from emospike.kernels.spec import Lif
from emospike.models import batches
from emospike.models.readouts import linear, quadratic
from emospike.snn.diehl_cook import DiehlCookNetwork
from emospike.snn.fusion.network import FusionWarning
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork
from tiny import tiny

# A model name, a modality, and the name of a spiking layer.
SURROGATE_MODELS = [("lif", "speech", "lif1"), ("seen", "eyes", "hidden")]
SPIKING_MODELS = [("stdp", "faces", "Ae"), *SURROGATE_MODELS]
TRAINING_SIZE = 45


def fit_model(demo, name, modality, **overrides):
    """Return a fitted tiny model, and three test samples."""
    dataset = demo(modality)
    defaults = {"patches": 100} if name == "stdp" else {}
    model = tiny(name, modality, **defaults | overrides)
    model.fit(dataset.samples[:TRAINING_SIZE], dataset.labels[:TRAINING_SIZE])
    return model, dataset.samples[-3:]


def add_monitor(network, layer_name, variable="s"):
    monitor = Monitor(network.layers[layer_name], [variable])
    network.add_monitor(monitor, "monitor")
    return monitor


@pytest.mark.parametrize(("name", "modality", "layer_name"), SPIKING_MODELS)
def test_edited_weights_and_constants_change_predictions_and_are_saved(name, modality, layer_name, demo, tmp_path):
    model, test_samples = fit_model(demo, name, modality)
    network = model.network_
    original_scores = model.class_scores(test_samples)

    for parameter in network.parameters():
        if parameter.ndim > 1:
            parameter.data *= 1.3
    scaled_scores = model.class_scores(test_samples)
    assert not np.allclose(original_scores, scaled_scores)

    layer = network.layers[layer_name]
    if name == "stdp":
        layer.dynamics = layer.dynamics.model_copy(update={"tau": 2.0})
    else:
        layer.lif = Lif(decay=0.9, threshold=0.1)
    edited_scores = model.class_scores(test_samples)
    assert not np.allclose(scaled_scores, edited_scores)

    model.save(tmp_path)
    np.testing.assert_array_equal(emospike.load(tmp_path, "cpu").class_scores(test_samples), edited_scores)

    network.add_layer(nodes.LIFNodes(n=2), "extra")
    with pytest.raises(EmospikeError, match="extra of network_ was added"):
        model.save(tmp_path, overwrite=True)


@pytest.mark.parametrize(("name", "modality", "layer_name"), SPIKING_MODELS)
def test_a_monitor_records_predict_and_the_next_fit_and_changes_neither(name, modality, layer_name, demo):
    model, test_samples = fit_model(demo, name, modality)
    first_scores = model.class_scores(test_samples)
    first_network = model.network_
    monitor = add_monitor(first_network, layer_name)
    np.testing.assert_allclose(model.class_scores(test_samples), first_scores, atol=1e-3)
    assert monitor.get("s").sum() > 0

    dataset = demo(modality)
    model.set_params(seed=1).fit(dataset.samples[:TRAINING_SIZE], dataset.labels[:TRAINING_SIZE])
    assert model.network_ is not first_network
    assert monitor.obj is model.network_.layers[layer_name]
    assert monitor.get("s").sum() > 0

    unmonitored_model, _ = fit_model(demo, name, modality, seed=1)
    expected = unmonitored_model.class_scores(test_samples)
    # Rounding occasionally flips a spike, and training amplifies that, but far less than another seed does.
    monitor_difference = np.abs(model.class_scores(test_samples) - expected).mean()
    seed_difference = np.abs(first_scores - expected).mean()
    assert monitor_difference < 0.2 * seed_difference


def test_a_monitor_does_not_change_the_gradients_of_seen():
    def compute_gradients(monitored):
        torch.manual_seed(0)
        model = SeenModel().double()
        network = SeenNetwork(model).train()
        if monitored:
            add_monitor(network, "hidden")
        network(torch.randn(2, 2, 90, 90).double(), torch.randn(2, 4, 90, 90).double()).square().sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    expected = compute_gradients(monitored=False)
    assert sum(bool(gradient.any()) for gradient in expected.values()) > len(expected) / 2
    torch.testing.assert_close(compute_gradients(monitored=True), expected, rtol=1e-6, atol=1e-9)


def record_run(model, sample, layer_name, variable):
    """Run the model's network on `sample`, and return the (steps, ...) values of a layer's `variable`."""
    inputs = model.spike_inputs(sample)
    monitor = add_monitor(model.network_, layer_name, variable)
    model.network_.run(inputs, len(inputs["X"]))
    return monitor.get(variable)


@torch.no_grad()
def test_the_step_loop_gives_the_spike_counts_of_stdp(demo):
    model, test_samples = fit_model(demo, "stdp", "faces", regions=None, mirror=False)
    sample = test_samples[-1]
    expected = model.transform([sample])
    model.network_.backend = "reference"
    counts = record_run(model, sample, "Ae", "s").sum(dim=0).view(1, -1).numpy()
    assert np.abs(counts - expected).sum() < 1e-3 * counts.sum()


@torch.no_grad()
def test_the_step_loop_gives_the_scores_of_lif(demo):
    model, test_samples = fit_model(demo, "lif", "faces")
    sample = test_samples[-1]
    expected = model.class_scores([sample])
    np.testing.assert_allclose(record_run(model, sample, "output", "v").mean(dim=0), expected, atol=1e-3)


@pytest.mark.parametrize(("name", "modality", "layer_name"), SURROGATE_MODELS)
def test_a_replaced_method_of_a_surrogate_layer_is_called(name, modality, layer_name, demo):
    model, test_samples = fit_model(demo, name, modality)
    layer = model.network_.layers[layer_name]
    original_scores = model.class_scores(test_samples)
    layer.forward = lambda x: type(layer).forward(layer, x * 0)
    assert not np.allclose(model.class_scores(test_samples), original_scores)
    monitor = add_monitor(model.network_, layer_name)
    model.predict(test_samples)
    assert monitor.get("s").numel() > 0
    assert not monitor.get("s").any()


class ZeroFirstInput(learning.LearningRule):
    def update(self, **options):
        self.connection.w[:, 0] = 0


def test_a_user_defined_rule_is_applied_even_on_the_step_loop(demo):
    def create_network(geometry, dynamics):
        return DiehlCookNetwork(geometry, dynamics, update_rule=ZeroFirstInput)

    with pytest.warns(FusionWarning, match="ZeroFirstInput"):
        model, _ = fit_model(demo, "stdp", "faces", network=create_network, patches=3)
    weights = model.network_.X_to_Ae.w
    assert not weights[:, 0].any()
    assert weights[:, 1].all()


@cache
def load_digit_arrays():
    dataset = load_digits()
    return dataset.images.astype(np.float32), dataset.target


def create_stock_network():
    return models.DiehlAndCook2015(64, n_neurons=60, inh=60.0, norm=12.0, theta_plus=0.2, inpt_shape=(1, 8, 8))


def create_convolutional_network(geometry, dynamics):
    network = DiehlCookNetwork(geometry, dynamics)
    layer = nodes.LIFNodes(shape=[4, 6, 6], traces=True)
    network.add_layer(layer, "maps")
    options = {"update_rule": learning.PostPre, "nu": (1e-4, 1e-3), "wmin": 0.0, "wmax": 2.0, "norm": 6.0}
    network.add_connection(topology.Conv2dConnection(network.X, layer, 3, **options), "X", "maps")
    return network


@pytest.mark.filterwarnings("error::emospike.snn.fusion.network.FusionWarning")
@pytest.mark.parametrize(
    "network",
    [None, create_stock_network, create_stock_network(), create_convolutional_network],
    ids=["default", "stock-function", "stock-instance", "convolutional"],
)
def test_any_network_learns_from_arrays_and_is_saved_without_code(network, tmp_path):
    images, labels = load_digit_arrays()
    settings = {"features": 60, "rate": 200, "weight_mean": 0.4, "readout": "ridge", "time": 100}
    model = emospike.STDPClassifier(preset="diehl-cook", network=network, device="cpu", **settings)
    model.fit(images[:900], labels[:900])
    assert model.modality_ == "arrays"
    assert model.score(images[900:], labels[900:]) > 0.6
    assert model.kernels().shape[1:] == (8, 8)
    assert model.cost(images[:1])["acs"] > 0
    assert model.lesioned("synapses", 0.9).score(images[900:], labels[900:]) < 0.5

    model.save(tmp_path)
    loaded = emospike.load(tmp_path, "cpu", model=emospike.STDPClassifier(network=network))
    np.testing.assert_array_equal(loaded.class_scores(images[:50]), model.class_scores(images[:50]))
    if network:
        with pytest.raises(EmospikeError, match="never imported"):
            emospike.load(tmp_path)


def test_stdp_fits_arbitrary_arrays_without_labels(tmp_path):
    samples = np.random.default_rng(0).normal(size=(20, 12, 20))
    model = emospike.STDPClassifier(features=8, patches=200, regions=2, device="cpu").fit(samples)
    features = model.transform(samples)
    assert features.shape == (20, 3 * 8 * 4)
    with pytest.raises(EmospikeError, match="without labels"):
        model.predict(samples)
    model.save(tmp_path)
    np.testing.assert_array_equal(emospike.load(tmp_path, "cpu").transform(samples), features)


@encoders.register("first-spike")
class FirstSpike(encoders.SpikeCode):
    lag: int = 0

    def trains(self, chances, steps, key):
        return np.arange(steps)[:, None, None] >= self.lag + (1 - chances) * steps


def compute_spikes_and_features(demo, **overrides):
    """Fit `stdp`, and return its input spikes and its features for one test sample."""
    model, test_samples = fit_model(demo, "stdp", "faces", **overrides)
    return model.spike_inputs(test_samples[0])["X"], model.transform(test_samples[:1])


def test_a_built_in_spike_code_in_the_encoder_chain_is_used(demo):
    default_spikes, default_features = compute_spikes_and_features(demo)
    regular_spikes, regular_features = compute_spikes_and_features(demo, encoder="despeckle,face-crop,contrast,regular")
    assert regular_spikes.equal(default_spikes)
    np.testing.assert_array_equal(regular_features, default_features)
    poisson_spikes, _ = compute_spikes_and_features(demo, encoder="face-crop,poisson", poisson__max_rate=100)
    assert float(poisson_spikes.sum() / default_spikes.sum()) == pytest.approx(1 / 3, abs=0.06)


def test_a_registered_spike_code_in_the_encoder_chain_is_used(demo):
    spikes, features = compute_spikes_and_features(
        demo, encoder="face-crop,first-spike", first_spike__lag=2, patches=10
    )
    assert not spikes[:2].any()
    assert spikes[-1].any()
    assert (spikes[1:] >= spikes[:-1]).all()
    assert features.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"encoder": "poisson,face-crop"}, "the encoder 'poisson' must come last"),
        ({"encoder": "face-crop,poisson", "code": "regular"}, "contradicts the setting code='regular'"),
    ],
)
def test_a_misplaced_or_conflicting_spike_code_is_rejected(overrides, message, demo):
    with pytest.raises(EmospikeError, match=message):
        fit_model(demo, "stdp", "faces", **overrides)


def test_the_contrast_encoder_extracts_smoothed_patches():
    from scipy.ndimage import uniform_filter

    image = np.random.default_rng(0).random((12, 14), np.float32)
    encoded = encoders.create("contrast", patch=3, stride=2, scales=[(1, 1), (2, 3)], contrast_floor=0.1)(image)
    smoothed = np.pad(uniform_filter(image, (2, 3), mode="nearest"), [(1, 1), (2, 2)], mode="edge")
    for scale_index, patch in enumerate([image[2:5, 4:7], smoothed[2:7:2, 4:11:3]]):
        on_values, off_values = encoded.reshape(5, 6, 2, 2, 9)[1, 2, scale_index]
        expected = (patch - patch.mean()).ravel() / np.sqrt(patch.var() + 0.1)
        np.testing.assert_allclose(on_values - off_values, expected, atol=1e-5)


def test_splitting_a_long_clip_does_not_change_its_features(demo, monkeypatch):
    model, test_samples = fit_model(demo, "stdp", "speech")
    expected = model.transform(test_samples)
    monkeypatch.setattr("emospike.models.stdp.coding.MAX_TIME_POSITIONS", 7)
    np.testing.assert_allclose(model.transform(test_samples), expected, atol=0.02)


class TransferCounter(TorchFunctionMode):
    """Counts the calls that would copy between the host and a GPU, or synchronise them."""

    UPLOADS = ("tensor", "as_tensor")
    DOWNLOADS = ("numpy", "item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__array__")

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self._from_numpy = torch.from_numpy

    def __enter__(self):
        torch.from_numpy = self._count_from_numpy  # a mode does not intercept this function
        return super().__enter__()

    def __exit__(self, *exception_info):
        torch.from_numpy = self._from_numpy
        return super().__exit__(*exception_info)

    def _count_from_numpy(self, array):
        self.counts["from_numpy"] += 1
        return self._from_numpy(array)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.UPLOADS + self.DOWNLOADS:
            self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


SINGLE_BATCH = {"epochs": 1, "batch_size": 64}


@pytest.mark.parametrize(
    ("name", "modality", "overrides"),
    [
        pytest.param("stdp", "faces", {}, id="stdp-faces"),
        pytest.param("stdp", "speech", {}, id="stdp-speech"),
        pytest.param("stdp:paper", "faces", {"min_spikes": 0}, id="stdp:paper-faces"),
        pytest.param("lif", "faces", SINGLE_BATCH, id="lif-faces"),
        pytest.param("lif", "speech", SINGLE_BATCH, id="lif-speech"),
        pytest.param("seen", "eyes", SINGLE_BATCH, id="seen-eyes"),
    ],
)
def test_the_number_of_device_transfers_does_not_depend_on_the_batch_size(name, modality, overrides, demo, monkeypatch):
    dataset = demo(modality)
    model = tiny(name, modality, **overrides).fit(dataset.samples[:20], dataset.labels[:20])
    expected = model.class_scores(dataset.samples[-8:])

    # Take the GPU's code paths on the CPU.
    for module in (batches, linear, quadratic):
        monkeypatch.setattr(module, "is_gpu", lambda device: True)
    monkeypatch.setattr("emospike.snn.seen.model.EventDrivenPath", lambda: None)  # a CPU-only kernel
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")  # a mode intercepts only the calls on its thread
    np.testing.assert_allclose(model.class_scores(dataset.samples[-8:]), expected, atol=0.05 * np.ptp(expected))

    def count_transfers(batch_size):
        with TransferCounter() as fit_counter:
            model = tiny(name, modality, **overrides)
            model.fit(dataset.samples[: 5 * batch_size], dataset.labels[: 5 * batch_size])
        model.predict(dataset.samples[-1:])
        with TransferCounter() as predict_counter:
            model.predict(dataset.samples[-batch_size:])
        return fit_counter.counts.total(), predict_counter.counts.total()

    small_fit_count, small_predict_count = count_transfers(2)
    large_fit_count, large_predict_count = count_transfers(8)
    assert small_predict_count == large_predict_count <= 25
    assert abs(large_fit_count - small_fit_count) <= 4
