import json
import subprocess
import sys
from functools import cache
from itertools import zip_longest

import numpy as np
import pytest
import torch

import emospike
from emospike import EmospikeError
from emospike.data.samples import decode_sample
from emospike.kernels.spec import Lif
from tiny import tiny

nir = pytest.importorskip("nir")
pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture(scope="module")
def fit_model(demo):
    """A cached function that returns a fitted model and test samples."""

    @cache
    def fit(name, modality, **changes):
        data = demo(modality).select(np.arange(0, 100, 3))
        model = tiny(name, modality, **changes).fit(data.samples, data.labels)
        return model, demo(modality).samples[101:125:4]

    return fit


def create_onnx_inputs(model, sample):
    if model.modality_ == "eyes":
        return model.export_inputs(sample)
    if "log" in model.front_end_.steps:  # It has no ONNX form.
        return {"encoding": model.front_end_.encode_one(sample)}
    return {"waveform" if model.modality_ == "speech" else "face": decode_sample(sample, model.modality_)}


@pytest.mark.parametrize(
    ("name", "modality", "changes"),
    [
        ("lif", "speech", {"channels": (8, 64)}),
        ("lif:binary", "speech", {"neuron": "relu"}),
        ("lif:binary", "faces", {}),
        ("lif", "faces", {}),
        ("lif", "faces", {"encoder": "face-crop,log"}),
        ("cnn", "speech", {}),
        ("cnn", "faces", {}),
        ("seen", "eyes", {"epochs": 0, "clip": "E2-S0"}),
        ("seen", "eyes", {"epochs": 0, "clip": "E2-S0", "temporal": "lstm"}),
    ],
)
def test_onnx_runtime_matches_the_model(fit_model, name, modality, changes, tmp_path):
    model, samples = fit_model(name, modality, **changes)
    if name == "seen":
        for weights in model.module_.parameters():
            weights.data *= 3  # So that spikes reach the last layer.
    path = tmp_path / "model.onnx"
    emospike.export(model, path)
    session = onnxruntime.InferenceSession(path)
    feeds = [create_onnx_inputs(model, sample) for sample in samples]
    scores, probabilities = np.stack([session.run(None, feed) for feed in feeds], axis=1)
    expected = model.class_scores(samples)
    assert expected.std(axis=0).max() > 1e-4
    # Rounding can flip a spike, so only the median error is at rounding level.
    assert np.median(np.abs(scores - expected)) < 1e-5
    np.testing.assert_allclose(probabilities, model.predict_proba(samples), atol=0.02)
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == model.classes_.tolist()
    assert metadata["front_end"] == model.front_end_.describe()
    assert str(emospike.__path__[0]).encode() not in path.read_bytes()


STANDALONE_SCRIPT = """
import json, sys
sys.modules["emospike"] = sys.modules["torch"] = None
import onnxruntime, soundfile

session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
for path in sys.argv[2:]:
    scores, probabilities = session.run(None, {"waveform": soundfile.read(path, dtype="float32")[0]})
    print(classes[scores.argmax()])
"""


def test_script_without_emospike_gets_the_labels_of_real_speech(real, tmp_path):
    paths = sorted((real / "emodb").glob("*.flac"))[::8]
    model = emospike.load("pretrained-speech", "cpu")
    emospike.export(model, tmp_path / "voice.onnx")
    command = [sys.executable, "-c", STANDALONE_SCRIPT, tmp_path / "voice.onnx", *paths]
    labels = subprocess.check_output(command, text=True).split()
    assert np.mean(labels == model.predict(paths)) >= 0.97


@pytest.mark.parametrize("modality", ["speech", "faces"])
def test_snntorch_runs_the_nir_file_to_the_same_scores(fit_model, modality, tmp_path):
    nir_importer = pytest.importorskip("snntorch.import_nir")
    model, samples = fit_model("lif:binary", modality, pool="stride")
    model.network_.lif1.lif = Lif(decay=0.5, threshold=0.4)
    path = tmp_path / "model.nir"
    emospike.export(model, path)
    graph = nir.read(path)
    scores = []
    for sample in samples:
        snntorch_network = nir_importer.import_from_nir(graph)
        views = model.export_inputs(sample)["X"]
        steps = [snntorch_network(torch.from_numpy(view)[None])[0].detach() for view in views]
        scores.append(torch.stack(steps).mean(dim=0).numpy())
    assert np.median(np.abs(scores - model.class_scores(samples))) < 1e-5
    assert json.loads(graph.metadata["classes"]) == model.classes_.tolist()


def test_eight_bit_weights_take_255_values_and_leave_the_model_unchanged(fit_model, cli):
    model, samples = fit_model("lif:binary", "speech")
    original_scores = model.class_scores(samples)
    model.save("run")
    cli("export", "run", "small.nir", "--bits", 8)
    emospike.export(model, "again.nir", bits=8)
    for node in nir.read("small.nir").nodes.values():
        if isinstance(node, nir.Conv2d):
            levels = node.weight / np.abs(node.weight).max(axis=(1, 2, 3), keepdims=True) * 127
            np.testing.assert_allclose(levels, levels.round(), atol=1e-3)
    np.testing.assert_array_equal(model.class_scores(samples), original_scores)
    assert "exists already" in cli("export", "run", "small.nir", fails=True)


def test_unsupported_export_is_rejected_with_the_reason(fit_model, tmp_path):
    for model, name, reason in [
        (fit_model("lif", "speech")[0], "a.nir", "no graded spikes .* --preset binary"),
        (fit_model("lif", "faces")[0], "a.nir", "no graded spikes"),
        (fit_model("lif:binary", "speech", pool="max")[0], "a.nir", "no max pooling"),
        (fit_model("lif:binary", "speech", neuron="relu")[0], "a.nir", "no ReLU"),
        (fit_model("cnn", "speech")[0], "a.nir", "no ReLU"),
        (fit_model("svm", "faces")[0], "a.onnx", "no network"),
        (fit_model("lif", "speech")[0], "a.pt", "end its name in"),
    ]:
        with pytest.raises(EmospikeError, match=reason):
            emospike.export(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


class ReferenceNetwork(torch.nn.Module):
    """The weights of a fitted `lif` or `cnn` model with snnTorch's or torch's neurons, which NeuroBench can hook."""

    def __init__(self, model, leaky_class):
        super().__init__()
        self.weights = model.module_
        if model.spiking:
            neurons = [
                leaky_class(layer.lif.decay, layer.lif.threshold, reset_mechanism="zero", init_hidden=True)
                for layer in (model.network_.lif1, model.network_.lif2)
            ]
        else:
            neurons = [torch.nn.ReLU() for _ in self.weights.blocks]
        self.neurons = torch.nn.ModuleList(neurons)

    def forward(self, steps):
        for activations in steps[0, :, None, None]:
            for block, neurons, tap in zip_longest(self.weights.blocks, self.neurons, self.weights.taps):
                activations = neurons(block(activations))
                if tap:
                    tap(activations)
            self.weights.head(activations)


@pytest.mark.parametrize("name", ["lif:binary", "cnn"])
def test_costs_match_neurobench(fit_model, name):
    neurobench_models = pytest.importorskip("neurobench.models")
    snntorch = pytest.importorskip("snntorch")
    from neurobench.metrics.static import ConnectionSparsity, Footprint
    from neurobench.metrics.workload import ActivationSparsity, SynapticOperations

    model, samples = fit_model(name, "speech")
    if model.spiking:
        model = model.lesioned("synapses", 0.3)
    cost = model.cost(samples[:1])
    inputs = torch.from_numpy(model.export_inputs(samples[0])["X"])[None]
    batch = (inputs, None)

    reference = neurobench_models.TorchModel(ReferenceNetwork(model, snntorch.Leaky))
    reference.add_activation_module(snntorch.Leaky)
    reference.register_hooks()
    with torch.no_grad():
        reference(inputs)
        expected_operations = SynapticOperations()(reference, None, batch)
    assert cost["macs"] == pytest.approx(expected_operations["Effective_MACs"], rel=1e-3)
    assert cost["acs"] == pytest.approx(expected_operations["Effective_ACs"], rel=1e-3)
    assert bool(cost["acs"]) == model.spiking
    assert cost["activation_sparsity"] == pytest.approx(ActivationSparsity()(reference, None, batch), abs=2e-3)
    reference.cleanup_hooks()
    assert cost["footprint_bytes"] == Footprint()(neurobench_models.TorchModel(model.module_))
    assert cost["connection_sparsity"] == pytest.approx(ConnectionSparsity()(reference), abs=1e-3)
    assert cost["energy_uj"] == pytest.approx((4.6 * cost["macs"] + 0.9 * cost["acs"]) / 1e6)
