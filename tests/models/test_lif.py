import numpy as np
import pytest
import torch

import emospike
from emospike import EmospikeError
from emospike.models.gradient.muon import Muon, orthogonalise_matrix
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.surrogate import ConvLIFNetwork, LeakyReluNodes, SurrogateLIFNodes
from tiny import tiny


@pytest.fixture(scope="module")
def streaming_model(demo):
    data = demo("speech")
    return tiny("lif:binary", "speech").fit(data.samples[:60], data.labels[:60])


@pytest.fixture(scope="module")
def sample(demo):
    return demo("speech").samples[-1]


def compute_gradients(scores, model):
    return torch.autograd.grad(scores.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("nodes_class", [SurrogateLIFNodes, LeakyReluNodes])
def test_the_fast_path_matches_the_step_loop_in_scores_and_gradients(nodes_class):
    torch.manual_seed(0)
    settings, _ = emospike.LIFClassifier(preset="binary", channels=(8, 64, 64), pooling=(2, 2, 2)).resolve("speech")
    model = ConvModel((4, 16), settings.channels, 3, False, 0, (1, 1, 1), (2, 2, 2), stream=True, read_all=True)
    network = ConvLIFNetwork(model.double().eval(), settings.create_neuron_configs(), nodes_class)
    views = torch.randn(9, 2, 4, 16).double()
    for *_, norm in model.blocks:
        norm.weight.data *= 2
    actual_scores = network(views)
    _, expected_scores = network.record_step_loop({"X": views[:, :, None]})
    actual = actual_scores, *compute_gradients(actual_scores, model)
    expected = expected_scores, *compute_gradients(expected_scores, model)
    assert all(tensor.any() for tensor in actual)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("training", [True, False])
def test_the_fused_batch_norm_matches_torch(training):
    hook_calls = []

    def run_network(fused):
        torch.manual_seed(0)
        model = ConvModel((9, 7), (5, 64), 3, False, 0, (2, 1)).double()
        network = ConvLIFNetwork(model).train(training)
        views = torch.randn(3, 4, 9, 7).double() + 1
        for *_, norm in model.blocks:
            for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.2, 1)
            if not fused:  # a hook disables the fusion
                norm.register_forward_hook(lambda *_: hook_calls.append(None))
        scores = network(views)
        return {"scores": scores, "gradients": compute_gradients(scores, model), "state": model.state_dict()}

    actual = run_network(fused=True)
    torch.testing.assert_close(actual, run_network(fused=False))
    assert len(hook_calls) == 2
    assert all(gradient.any() for gradient in actual["gradients"])


def test_a_stream_contains_each_frame_once(streaming_model, sample):
    (encoded,) = streaming_model.front_end_.encode([sample])
    frames = np.concatenate(streaming_model.export_inputs(sample)["X"]).T
    np.testing.assert_array_equal(frames, encoded[:, : encoded.shape[1] // 4 * 4])


@torch.no_grad()
def test_stream_scores_are_causal_and_average_to_the_class_scores(streaming_model, sample):
    views = torch.from_numpy(streaming_model.export_inputs(sample)["X"])[:, None]
    scores = streaming_model.network_(views)
    torch.testing.assert_close(scores[:7], streaming_model.network_(views[:7]))
    np.testing.assert_allclose(scores.mean(dim=0), streaming_model.class_scores([sample]), atol=1e-5)


def test_the_ridge_readout_is_linear_in_the_rates_of_all_layers(streaming_model, sample):
    network = streaming_model.network_
    rates = streaming_model.transform([sample])
    assert rates.shape == (1, network.lif1.n + network.lif2.n)
    assert 0 <= rates.min() < rates.max() <= 1
    layers = streaming_model._get_head_layers()
    weights = torch.hstack([layer.weight for layer in layers]).numpy(force=True)
    bias = sum(layer.bias for layer in layers).numpy(force=True)
    np.testing.assert_allclose(rates @ weights.T + bias, streaming_model.class_scores([sample]), atol=1e-4)


def test_the_non_spiking_control_has_the_same_parameter_shapes_and_no_spikes(demo, streaming_model, sample):
    data = demo("speech")
    control = tiny("lif:binary", "speech", neuron="relu")
    assert streaming_model.spiking
    assert not control.spiking
    cost = control.fit(data.samples[:60], data.labels[:60]).cost([sample])
    assert [x.shape for x in control.module_.parameters()] == [x.shape for x in streaming_model.module_.parameters()]
    assert "spikes" not in cost
    assert cost["acs"] == 0
    assert cost["macs"] > streaming_model.cost([sample])["macs"]
    with pytest.raises(EmospikeError, match="no spiking neurons"):
        control.lesioned("neurons", 0.5)


def test_stream_is_rejected_for_faces(demo):
    data = demo("faces")
    with pytest.raises(EmospikeError, match="is for speech"):
        tiny("lif", "faces", stream=True).fit(data.samples[:20], data.labels[:20])


@pytest.fixture(params=[(8, 40), (40, 8)], ids=["wide", "tall"])
def ill_conditioned_matrix(request):
    torch.manual_seed(0)
    shape = request.param
    return torch.randn(shape) * torch.logspace(-1, 0, 8).expand(40, 8).movedim(1, shape.index(8))


def test_orthogonalisation_brings_singular_values_near_one(ill_conditioned_matrix):
    singular_values = torch.linalg.svdvals(orthogonalise_matrix(ill_conditioned_matrix))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.3


def test_a_muon_step_descends_and_keeps_the_kernel_norm(ill_conditioned_matrix):
    gradient = ill_conditioned_matrix[..., None, None]
    initial_weight = torch.randn(gradient.shape)
    weight = initial_weight.clone().requires_grad_()
    weight.grad = gradient
    Muon([weight], 0.004).step()
    torch.testing.assert_close(weight.norm(), initial_weight.norm())
    assert ((weight - initial_weight) * gradient).sum() < 0
