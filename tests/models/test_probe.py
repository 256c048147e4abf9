"""The `probe` model and its Hugging Face backbones."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

import emospike
from emospike import EmospikeError
from emospike.data.modalities import FACES, SPEECH
from emospike.models import backbones
from emospike.models.gradient.distillation import compute_teacher_targets
from tiny import tiny

transformers = pytest.importorskip("transformers")

SMALL_SPEECH_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": (8,) * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def require_hub_model(name):
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        for filename in ("config.json", "preprocessor_config.json", "model.safetensors"):
            if not try_to_load_from_cache(name, filename):
                hf_hub_download(name, filename)
    except Exception as error:  # the client and its transport each raise their own exception types
        pytest.skip(f"needs {name} from the Hugging Face hub ({type(error).__name__})")
    return name


def save_speech_backbone(directory, model_type="wavlm", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SMALL_SPEECH_CONFIG)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)
    return str(directory)


def fit_probe(data, rows=slice(45), **settings):
    model = emospike.ProbeClassifier(device="cpu", **settings)
    return model.fit(data.samples[rows], data.labels[rows], subjects=data.subjects[rows])


@pytest.fixture
def local_backbone(tmp_path):
    return save_speech_backbone(tmp_path / "backbone")


@pytest.mark.parametrize(("name", "modality"), [("openai/whisper-tiny", "speech"), ("facebook/dinov2-small", "faces")])
def test_hub_backbone_labels_unseen_people_and_round_trips(name, modality, demo, tmp_path):
    data = demo(modality)
    people = np.unique(data.subjects)
    model = fit_probe(data, np.flatnonzero(np.isin(data.subjects, people[:3]))[::3], backbone=require_hub_model(name))
    rows = np.flatnonzero(data.subjects == people[3])[::2]
    assert model.score(data.samples[rows], data.labels[rows]) > 2 / len(model.classes_)

    samples = data.samples[rows[:2]]
    model.save(tmp_path)
    loaded = emospike.load(tmp_path, "cpu")
    np.testing.assert_array_equal(loaded.predict_proba(samples), model.predict_proba(samples))
    np.testing.assert_array_equal(loaded.class_scores(samples[:1])[0], model.class_scores(samples)[0])
    assert model.transform(samples).shape == (2, len(model.get_feature_names_out()))


def test_whisper_features_equal_its_own_forward_on_a_full_window():
    backbone = backbones.load_backbone(require_hub_model("openai/whisper-tiny"), SPEECH)
    waveform = np.random.default_rng(0).normal(size=backbones.MAX_SEGMENT_SAMPLES).astype(np.float32)
    waveform = (waveform - waveform.mean()) / waveform.std() * backbones.TARGET_RMS
    inputs = backbone.preprocessor(waveform, sampling_rate=16_000, return_tensors="pt")
    expected = backbone.model(**inputs).last_hidden_state[0].mean(dim=0)
    np.testing.assert_allclose(backbone.pool_layers(waveform)[-1][: len(expected)], expected, atol=1e-3)


@pytest.mark.parametrize("model_type", ["wav2vec2", "wavlm", "hubert"])
def test_speech_features_ignore_gain_and_accept_any_length(model_type, tmp_path):
    name = save_speech_backbone(tmp_path, model_type)
    waveform = np.random.default_rng(0).normal(size=backbones.MAX_SEGMENT_SAMPLES + 1).astype(np.float32)
    layers = backbones.extract_layer_features(name, [waveform[:1600], 1000 * waveform[:1600], waveform], SPEECH)
    assert [layer.shape for layer in layers] == [(3, 32)] * 3
    np.testing.assert_allclose(layers[-1][0], layers[-1][1], atol=1e-4)


def test_convolutional_backbone_has_a_width_for_each_layer(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    layers = backbones.extract_layer_features(str(tmp_path), [FACES.create_synthetic_sample()], FACES)
    assert [layer.shape for layer in layers] == [(1, 8), (1, 16), (1, 32)]


def test_layer_is_chosen_by_held_out_people(local_backbone, demo, monkeypatch):
    """Layer 0 is noise that a readout can memorise, and only layer 1 generalises."""
    data = demo("speech")
    targets = np.unique(data.labels[:60], return_inverse=True)[1]
    noise = np.random.default_rng(0).normal(size=(60, 300)).astype(np.float32)
    layers = [noise, np.eye(32, dtype=np.float32)[targets] + 0.1 * noise[:, :32], noise]
    row_iterator = iter(range(60))

    def extract_features(self, inputs):
        rows = [next(row_iterator) for _ in inputs]
        return [layer[rows] for layer in layers]

    monkeypatch.setattr(backbones.Backbone, "extract_features", extract_features)
    assert fit_probe(data, slice(60), backbone=local_backbone).layer_ == 1


def test_folds_share_the_cached_features(local_backbone, cli, demo, monkeypatch):
    inputs = []
    pool_layers = backbones.Backbone.pool_layers
    monkeypatch.setattr(backbones, "compute_code_digest", lambda *_: "digest that ignores `inputs`")
    monkeypatch.setattr(backbones.Backbone, "pool_layers", lambda *args: inputs.append(args[1]) or pool_layers(*args))
    cli("eval", "demo-speech", "--folds", 3, "--model", "probe", "--set", "backbone=backbone")
    cli("train", "demo-speech", "--model", "probe", "--set", "backbone=backbone", "--out", "run")
    assert len(inputs) < 1.5 * len(demo("speech").samples)
    assert emospike.load("run").settings_.backbone == local_backbone


def test_predicting_writes_nothing_to_the_cache(local_backbone, demo, monkeypatch, tmp_path):
    data = demo("speech")
    model = fit_probe(data, backbone=local_backbone, layer=2, penalty=5)
    monkeypatch.setenv("EMOSPIKE_CACHE", str(tmp_path / "empty"))
    model.predict(data.samples[:2])
    assert not (tmp_path / "empty" / "features.sqlite").exists()


def test_changed_backbone_is_refused(local_backbone, demo):
    data = demo("speech")
    model = fit_probe(data, backbone=local_backbone, layer=2, penalty=5)
    assert (model.layer_, model.penalty_) == (2, 5)
    save_speech_backbone(local_backbone, seed=1)
    with pytest.raises(EmospikeError, match="not the one that this model was trained with"):
        model.predict(data.samples[:2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"layer": 3}, "has layers 0 to 2"), ({"calibrate": False}, "set layer"), ({"augment": 1}, "use noisy_copies")],
)
def test_invalid_settings_are_reported(settings, message, local_backbone, demo):
    with pytest.raises(EmospikeError, match=message):
        fit_probe(demo("speech"), backbone=local_backbone, **settings)


def test_backbone_of_another_modality_is_refused(local_backbone):
    with pytest.raises(EmospikeError, match="not an encoder of faces"):
        backbones.load_backbone(local_backbone, FACES)


def test_pickled_weights_are_refused(local_backbone, tmp_path):
    model = transformers.AutoModel.from_pretrained(local_backbone)
    torch.save(model.state_dict(), tmp_path / "backbone" / "pytorch_model.bin")
    (tmp_path / "backbone" / "model.safetensors").unlink()
    with pytest.raises(EmospikeError, match="with safetensors weights"):
        backbones.load_backbone(local_backbone, SPEECH)


def test_custom_code_is_not_run(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    with pytest.raises(EmospikeError, match="no custom code"):
        backbones.load_backbone(str(tmp_path), SPEECH)
    assert not (tmp_path / "marker").exists()


def test_missing_extra_is_reported(local_backbone, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(EmospikeError, match="needs transformers; emospike's `probe` extra has it"):
        backbones.load_backbone(local_backbone, SPEECH)


def test_a_backbone_teaches_lif_through_whitened_targets(demo, local_backbone, tmp_path):
    data = demo("speech").select(np.arange(20))
    student = tiny("lif", "speech", teacher=local_backbone).fit(data.samples, data.labels)
    targets = compute_teacher_targets(local_backbone, student.front_end_, list(data.samples), "cpu")
    np.testing.assert_allclose(targets.T @ targets / 20, np.eye(19), atol=1e-4)
    assert not np.array_equal(student.kernels(), tiny("lif", "speech").fit(data.samples, data.labels).kernels())

    student.save(tmp_path / "run")
    shutil.rmtree(local_backbone)
    np.testing.assert_array_equal(emospike.load(tmp_path / "run").predict(data.samples), student.predict(data.samples))
