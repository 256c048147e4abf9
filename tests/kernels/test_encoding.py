"""The drop-in encoders against BindsNET's."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from bindsnet import encoding as stock
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from emospike import EmospikeError
from emospike.encoders.spikes import Poisson
from emospike.kernels.cpu import spike_trains
from emospike.snn import encoding
from emospike.utils.devices import count_gpus

TRAIN_COUNT = 3000
GPU = pytest.param("cuda", id="gpu", marks=pytest.mark.skipif(not count_gpus(), reason="needs a CUDA GPU"))


def assert_same_distribution(actual, expected):
    """A chi-squared test of two samples of integers, with neighbouring rare values merged."""
    edges = torch.cat([actual, expected]).double().quantile(torch.linspace(0.002, 0.998, 40).double()).unique()
    counts = torch.stack(
        [torch.bucketize(x.double(), edges).bincount(minlength=len(edges) + 1) for x in (actual, expected)]
    )
    assert chi2_contingency(counts[:, counts.sum(dim=0) > 0]).pvalue > 1e-4


def assert_same_statistics(actual, expected):
    """Compare (steps, trains) spikes by count, first spike, first interval, and the overlap of adjacent trains."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)

    def compute_statistics(spikes):
        spikes = spikes.cpu().long()
        totals = spikes.cumsum(dim=0)
        overlaps = (spikes[:, 0::2] * spikes[:, 1::2]).sum(dim=0)
        return totals[-1], (totals == 0).sum(dim=0), (totals == 1).sum(dim=0), overlaps

    for pair in zip(compute_statistics(actual), compute_statistics(expected), strict=True):
        assert_same_distribution(*pair)


@pytest.mark.parametrize("backend_name", ["cpu", "torch", GPU])
@pytest.mark.parametrize(
    ("rate", "time", "dt"),
    [(128, 250, 1), (20, 250, 1), (4, 250, 1), (1, 1100, 1), (700, 40, 1), (5000, 20, 1), (60, 100, 0.5)],
)
def test_poisson_has_bindsnets_statistics(rate, time, dt, backend_name):
    torch.manual_seed(0)
    rates = torch.full([TRAIN_COUNT], float(rate))
    if backend_name == "torch":  # what a GPU runs
        actual = encoding._draw_intervals_with_torch(rates, int(time / dt), 1000 / dt, rate)
    else:
        actual = encoding.poisson(rates, time, dt, backend_name)
        assert actual.device.type == backend_name
    assert_same_statistics(actual, stock.poisson(rates, time, dt))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("rate", [0.0, 128.0])
def test_approximate_poisson_has_bindsnets_statistics(rate):
    torch.manual_seed(0)
    rates = torch.full([TRAIN_COUNT], rate)
    assert_same_statistics(encoding.poisson(rates, 200, approx=True), stock.poisson(rates, 200, approx=True))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("intensity", "max_prob"), [(0.01, 1), (0.3, 1), (0.9, 0.5), (255, 0.02), (255, 1)])
def test_bernoulli_has_bindsnets_statistics(intensity, max_prob, device):
    torch.manual_seed(0)
    datum = torch.full([TRAIN_COUNT], float(intensity))
    actual = encoding.bernoulli(datum, 200, device=device, max_prob=max_prob)
    assert actual.device.type == device
    assert (datum == intensity).all()
    assert_same_statistics(actual, stock.bernoulli(datum, 200, max_prob=max_prob))


@pytest.mark.parametrize(("name", "scale"), [("poisson", 200), ("bernoulli", 1), ("bernoulli", 0.04)])
def test_each_input_of_a_strided_image_fires_at_its_own_rate(name, scale):
    torch.manual_seed(0)
    datum = (scale * torch.rand(6, 8) * (torch.rand(6, 8) > 0.3)).T
    actual, expected = (getattr(module, name)(datum, 5000).sum(dim=0) for module in (encoding, stock))
    assert ((actual - expected).abs() <= 5 * (actual + expected).sqrt()).all()
    assert not actual[datum == 0].any()


@given(
    name=st.sampled_from(["poisson", "bernoulli"]),
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    time=st.integers(1, 40),
    dt=st.sampled_from([0.3, 1.0]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.uint8, torch.int64]),
)
def test_shapes_and_dtypes_are_bindsnets(name, shape, time, dt, dtype):
    datum = torch.arange(torch.Size(shape).numel()).view(shape) * 3
    actual = getattr(encoding, name)(datum.to(dtype), time, dt)
    expected = getattr(stock, name)(datum.float(), time, dt)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("name", ["poisson", "bernoulli", "PoissonEncoder", "BernoulliEncoder"])
def test_signatures_are_bindsnets(name):
    def get_defaults(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert get_defaults(encoding) == get_defaults(stock)


@pytest.mark.parametrize("name", ["poisson", "bernoulli"])
def test_an_encoder_object_follows_the_seed(name):
    datum = torch.linspace(0, 100, 50)
    encoder = pickle.loads(pickle.dumps(getattr(encoding, f"{name.title()}Encoder")(time=50, dt=0.5, max_prob=0.3)))
    torch.manual_seed(3)
    first, second = encoder(datum), encoder(datum)
    torch.manual_seed(3)
    assert torch.equal(first, getattr(encoding, name)(datum, 50, 0.5, max_prob=0.3))
    assert not torch.equal(first, second)


def test_extreme_rates_and_empty_inputs():
    rates = torch.tensor([0.0, -0.0, 1e-40, 1e-3, 1e30, torch.inf])
    assert encoding.poisson(rates, 30).sum(dim=0).tolist() == [0, 0, 0, 0, 30, 30]
    assert encoding._draw_intervals_with_torch(rates, 30, 1000, torch.inf).sum(dim=0).tolist() == [0, 0, 0, 0, 30, 30]
    assert not encoding._draw_intervals_with_torch(torch.zeros(3), 30, 1000, 0).any()
    assert encoding.poisson(rates, 0).shape == (0, 6)
    assert encoding.poisson(torch.zeros(0, 2), 5).shape == (5, 0, 2)
    assert encoding.bernoulli(torch.tensor([[0.0, 1.0]])).tolist() == [[0, 1]]
    assert encoding.bernoulli(torch.eye(100)[0], 30).sum(dim=0).tolist() == [30] + [0] * 99


@pytest.mark.parametrize(
    ("function", "datum", "options", "message"),
    [
        (encoding.poisson, torch.tensor([1.0, -2.0]), {}, "minimum is -2"),
        (encoding.poisson, torch.tensor([1.0, torch.nan]), {}, "minimum is nan"),
        (encoding.poisson, [1.0], {}, "is a list"),
        (encoding.poisson, torch.ones(2), {"dt": 0}, "dt=0"),
        (encoding.bernoulli, torch.tensor([torch.inf]), {}, "maximum is inf"),
        (encoding.bernoulli, torch.ones(2), {"max_prob": 1.5}, "is 1.5"),
    ],
)
def test_bad_input_is_an_error_that_names_the_value(function, datum, options, message):
    with pytest.raises(EmospikeError, match=message):
        function(datum, 10, **options)


def test_sparse_bernoulli_trains_are_the_registered_poisson_encoders():
    probabilities = np.linspace(0, 0.05, 100, dtype=np.float32)
    actual = np.zeros((200, 100), np.uint8)
    spike_trains.draw_sparse_bernoulli(actual, probabilities, 2**32 - 5)
    np.testing.assert_array_equal(actual, Poisson().trains(probabilities[None], 200, 2**32 - 5)[:, 0])
