import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from bindsnet.network.monitors import Monitor

import emospike
from emospike import EmospikeError
from emospike.snn.seen.conventional import HEADS, ConventionalSeen
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork, SpikelessNetwork
from media import write_video
from tiny import tiny

PUBLISHED_PARAMETER_COUNT = 6_078_655
# The layer names in seen_reference.json, and the corresponding submodules of `SeenModel`.
LAYERS = {"mix": "mix", "fc1": "fc1", "fc2": "fc2"} | {name: f"trunk.{name}" for name in ("merge", "conv2", "conv3")}
for index, kernel_size in enumerate((3, 5, 7)):
    LAYERS[f"scale{kernel_size}"] = f"trunk.scales.{index}"
    LAYERS |= {f"attn{kernel_size}.{part}": f"attention.{index}.{part}" for part in ("reduce", "score")}


def draw_uniform(name, shape):
    """Return values in [-1, 1) that are seeded by `name`."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, tuple(shape)))


def run_step_loop(model, frames, events):
    """Return the logits from BindsNET's step loop, with their gradients."""
    network = SeenNetwork(model)
    return model.read_out(*network.record_step_loop(network.create_layer_inputs(frames, events)))


def fit_seen(data, sample_count, **settings):
    return tiny("seen", "eyes", **settings).fit(data.samples[:sample_count], data.labels[:sample_count])


@pytest.fixture
def reference_case():
    """A model with fixed weights, its inputs, and the results of the authors' code for them."""
    model = SeenModel().double()
    for name, path in LAYERS.items():
        layer = model.get_submodule(path)
        fan_in = layer.weight[0].numel()
        layer.weight.data.copy_(draw_uniform(f"{name}.weight", layer.weight.shape) * 1.5 / fan_in**0.5)
        layer.bias.data.copy_(draw_uniform(f"{name}.bias", layer.bias.shape) * 0.1)
    frames = draw_uniform("frames", (3, 4, 90, 90))
    events = draw_uniform("events", (3, 4, 90, 90))
    inputs = 2 * frames[:, [0, -1]], 7 * events.sign() * (events.abs() > 0.9)
    return model, inputs, json.loads(Path(__file__).with_name("seen_reference.json").read_text())


def test_parameter_count_matches_the_paper():
    assert sum(parameter.numel() for parameter in SeenNetwork().parameters()) == PUBLISHED_PARAMETER_COUNT


@pytest.mark.parametrize("forward", [SeenModel.__call__, run_step_loop])
def test_reproduces_the_authors_logits_loss_and_gradients(reference_case, forward):
    model, inputs, expected = reference_case
    with torch.no_grad():
        np.testing.assert_allclose(forward(model.eval(), *inputs), expected["eval_logits"], atol=1e-10)
    loss = torch.nn.functional.cross_entropy(forward(model.train(), *inputs), torch.tensor([0, 3, 6]))
    loss.backward()
    assert loss.item() == pytest.approx(expected["train_loss"], abs=1e-10)
    norms = {name: model.get_submodule(path).weight.grad.norm().item() for name, path in LAYERS.items()}
    assert norms == pytest.approx(expected["train_weight_grad_norms"], rel=1e-8)


@torch.no_grad()
def test_monitors_record_the_authors_spike_counts(reference_case):
    model, inputs, expected = reference_case
    network = SeenNetwork(model.eval())
    for name in expected["eval_spikes_per_step"]:
        network.add_monitor(Monitor(network.layers[name], ["s", "v"]), name)
    network.run(network.create_layer_inputs(*inputs), 4)
    for name, counts in expected["eval_spikes_per_step"].items():
        assert network.monitors[name].get("s").flatten(1).sum(dim=1).tolist()[: len(counts)] == counts


@torch.no_grad()
def test_the_fast_temporal_path_has_the_authors_spike_counts(reference_case):
    model, (frames, events), expected = reference_case
    _, _, omega = model.eval()._compute_attention(frames)
    spikes = model._run_temporal_path(events, omega)
    assert spikes.sum(dim=(1, 2, 3)).tolist() == expected["eval_spikes_per_step"]["lif3"]


ABLATIONS = [
    {},
    {"weight_copy": False},
    {"attention_copy": False},
    {"attention": False},
    {"scales": 3},
    {"scales": (1, 5)},
    {"readout": "last-potential"},
    {"readout": "mean-spike"},
    {"readout": "last-spike"},
]


@pytest.mark.parametrize("design", ABLATIONS, ids=str)
def test_the_fast_path_matches_the_step_loop_in_every_ablation(design):
    torch.manual_seed(0)
    model = SeenModel(3, SeenDesign(**design), size=19).double()
    for layer in (model.fc1, model.fc2):
        layer.weight.data *= 4
    inputs = 3 * torch.randn(3, 2, 19, 19).double(), 5 * torch.randn(3, 3, 19, 19).double()
    results = []
    for forward in (SeenModel.__call__, run_step_loop):
        logits = forward(model, *inputs)
        results.append([logits, *torch.autograd.grad(logits.square().sum() + logits.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)
    assert results[0][1].abs().sum() > 0


@pytest.mark.parametrize(
    "changes",
    [{"inputs": "events"}, {"inputs": "frames"}, {"frames": "all", "clip": "E13-S1"}, {"frames": "first"}],
    ids=str,
)
def test_input_ablations_train_and_predict(demo, changes):
    data = demo("eyes")
    model = fit_seen(data, 15, epochs=1, **changes)
    assert np.isfinite(model.predict_proba(data.samples[-2:])).all()
    assert model.module_.mix.in_channels == 3 * {"all": 13, "first": 1}.get(changes.get("frames"), 2)


@pytest.mark.parametrize("temporal", HEADS)
def test_conventional_heads_match_the_parameter_count(temporal):
    with torch.device("meta"):
        model = ConventionalSeen(7, SeenDesign(temporal=temporal))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(
        PUBLISHED_PARAMETER_COUNT, rel=0.005
    )


@pytest.mark.parametrize("temporal", HEADS)
@torch.no_grad()
def test_only_the_plain_cnn_ignores_the_order_of_steps(temporal):
    torch.manual_seed(0)
    model = ConventionalSeen(3, SeenDesign(temporal=temporal), size=19).double().eval()
    frames = torch.randn(2, 2, 19, 19).double()
    events = 50 * torch.randn(2, 3, 19, 19).double()
    assert torch.allclose(model(frames, events), model(frames, events.flip(1))) == (temporal == "cnn")
    monitored = SpikelessNetwork(model)
    monitored.monitors = {"any": None}
    torch.testing.assert_close(monitored(frames, events), model(frames, events))


def test_a_conventional_head_counts_macs_where_spikes_count_acs(demo):
    data = demo("eyes")
    spiking_cost = fit_seen(data, 6, epochs=0, temporal="snn").cost(data.samples[:1])
    conventional_cost = fit_seen(data, 6, epochs=0, temporal="cnn").cost(data.samples[:1])
    assert conventional_cost["macs"] > spiking_cost["macs"]
    assert spiking_cost["acs"] > 0
    assert conventional_cost["acs"] == 0


@pytest.fixture(scope="module")
def two_class_eyes(demo):
    return demo("eyes").with_classes(["happiness", "surprise"])


@pytest.fixture(scope="module", params=HEADS)
def conventional_model(request, two_class_eyes):
    return fit_seen(two_class_eyes, 36, temporal=request.param, calibrate=False)


def test_conventional_heads_learn(conventional_model, two_class_eyes):
    assert conventional_model.score(two_class_eyes.samples[36:], two_class_eyes.labels[36:]) > 0.75
    assert len(conventional_model.transform(two_class_eyes.samples[-2:])) == 2


def test_conventional_heads_keep_their_scores_when_saved(conventional_model, two_class_eyes, tmp_path):
    conventional_model.save(tmp_path)
    samples = two_class_eyes.samples[-2:]
    loaded_model = emospike.load(tmp_path, "cpu")
    np.testing.assert_array_equal(loaded_model.class_scores(samples), conventional_model.class_scores(samples))


def test_conventional_heads_have_no_spikes(conventional_model, two_class_eyes):
    assert not conventional_model.spiking
    assert not conventional_model.cost(two_class_eyes.samples[-2:]).get("spikes")
    with pytest.raises(EmospikeError, match="no spiking neurons"):
        conventional_model.lesioned("neurons", 0.5)


@pytest.mark.parametrize("temporal", HEADS)
def test_conventional_heads_reject_a_spike_readout(temporal):
    with pytest.raises(EmospikeError, match="no spikes for readout"):
        tiny("seen", "eyes", temporal=temporal, readout="mean-spike").resolve("eyes")


def test_augmentation_applies_one_transform_to_all_frames_of_a_clip(demo):
    data = demo("eyes")
    model = fit_seen(data, 6, epochs=0, inputs="frames", augment=1)
    clips = [clip[:13] for clip in model.front_end_.encode(list(data.samples[:2]))]
    spatial_input, temporal_input = model.create_training_inputs(clips, np.random.default_rng(0))
    unaugmented_input, _ = model.create_view_sampler().extract_windows(clips, [0, 0], torch.device("cpu"))
    assert torch.equal(spatial_input, temporal_input[:, [0, -1]])
    assert not torch.allclose(spatial_input, unaugmented_input)


def test_a_warm_start_keeps_the_weights_and_the_input_scaling(demo, tmp_path):
    data = demo("eyes")
    start_model = fit_seen(data, 6, epochs=0)
    start_model.save(tmp_path)
    model = emospike.SEENClassifier(start=tmp_path, seed=1, device="cpu").fit(data.samples[:12], data.labels[:12])
    np.testing.assert_array_equal(model.scaling_, start_model.scaling_)
    assert torch.equal(model.module_.fc1.weight, start_model.module_.fc1.weight)


def test_motion_is_read_from_events(demo):
    data = demo("eyes").with_classes(["fear", "neutral"])
    is_training = data.subjects < "s07"
    model = tiny("seen", "eyes", epochs=20).fit(data.samples[is_training], data.labels[is_training])
    clips = np.stack(model.front_end_.encode(list(data.samples[~is_training])))
    assert model.score(clips, data.labels[~is_training]) > 0.9
    clips[:, :, 0] = 127
    assert model.score(clips, data.labels[~is_training]) < 0.75


def test_real_recordings_get_a_timeline_or_an_error(real, demo, cli):
    data = demo("eyes")
    files = [real / "samples" / name for name in ("sample.aedat4", "evt2.raw", "evt3_sample.raw")]
    model = fit_seen(data, 15, epochs=1)
    with pytest.raises(EmospikeError, match=r"sample\.aedat4: has no intensity frames"):
        model.predict(files)
    model.set_params(inputs="events").fit(data.samples[:15], data.labels[:15]).save("run")
    predictions = cli("predict", "run", *files, real / "samples/01-01-01-01-01-01-01.mp4", "--json")["predictions"]
    assert len(predictions) == 4
    assert len(predictions[-1]["timeline"]) > 10


def test_a_long_recording_gets_a_timeline(demo, cli):
    fit_seen(demo("eyes"), 15, epochs=1, inputs="events").save("run")
    np.savez(
        "long.npz",
        t=np.arange(0, 12_000_000, 1000),
        x=np.arange(12_000) % 30,
        y=np.arange(12_000) % 29,
        p=np.arange(12_000) % 2,
    )
    (prediction,) = cli("predict", "run", "long.npz", "--hop", 30, "--json")["predictions"]
    assert [window["start"] for window in prediction["timeline"]] == pytest.approx(np.arange(12) * 0.99)
    assert "From s" in cli("predict", "run", "long.npz")


@pytest.mark.parametrize(("clip", "hop", "window_count"), [("E2-S2", 5, 3), ("E3-S1", 1, 12), ("E7-S3", None, 1)])
def test_a_timeline_window_scores_like_a_clip_of_the_same_frames(clip, hop, window_count, demo):
    data = demo("eyes")
    model = fit_seen(data, 6, epochs=0, clip=clip)
    model.module_.fc1.weight.data *= 30
    (frames,) = model.front_end_.encode([data.samples[0]])
    windows = list(model.timeline(data.samples[0], hop))
    clips = [frames[round(window["start"] / 0.033) : round(window["end"] / 0.033)] for window in windows]
    expected = model.predict_proba(clips)
    np.testing.assert_allclose([list(window["scores"].values()) for window in windows], expected, atol=1e-5)
    assert len(np.unique(expected, axis=0)) == window_count


def test_a_corpus_of_videos_is_read_as_simulated_events(cli):
    for actor, emotion in np.ndindex(3, 2):
        write_video(Path(f"videos/02-01-0{emotion + 1}-01-01-01-0{actor + 1}.mp4"), seed=2 * actor + emotion)
    flags = ["--set", "epochs=1", "--set", "eye-clip.size=16", "--json"]
    (result,) = cli("train", "videos", "--model", "seen", "--out", "run", *flags)["results"]
    assert (result["protocol"], result["n_test"]) == ("subjects", 2)
    assert len(cli("predict", "run", "videos", "--json")["predictions"]) == 6
    assert "Monitor" in Path(cli("report", "run").strip()).read_text()
