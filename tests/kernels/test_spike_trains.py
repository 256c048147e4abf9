import numpy as np
import pytest
import scipy.stats

from emospike import encoders


def draw_poisson(probability, inputs=2000, steps=1000, seed=0):
    return encoders.create("poisson", max_rate=1000, time=steps, seed=seed)(np.full(inputs, probability))


@pytest.mark.parametrize("probability", [0.001, 0.02, 0.3, 0.9])
def test_counts_have_the_binomial_mean_and_variance(probability):
    counts = draw_poisson(probability).sum(axis=0)
    assert scipy.stats.binomtest(int(counts.sum()), 2000 * 1000, probability).pvalue > 1e-3
    assert counts.var() == pytest.approx(1000 * probability * (1 - probability), rel=0.12)


def test_intervals_are_geometric():
    intervals = np.concatenate([np.diff(np.flatnonzero(train)) for train in draw_poisson(0.1, 20, 50_000).T])
    expected = np.append(scipy.stats.geom.pmf(np.arange(1, 30), 0.1), scipy.stats.geom.sf(29, 0.1))
    assert scipy.stats.chisquare(np.bincount(intervals.clip(max=30))[1:], expected * len(intervals)).pvalue > 1e-3


def test_inputs_steps_and_seeds_are_independent():
    spikes = draw_poisson(0.1)
    for first, second in [
        (spikes[:, 1:], spikes[:, :-1]),
        (spikes[1:], spikes[:-1]),
        (spikes, draw_poisson(0.1, seed=1)),
    ]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.003
    assert spikes[0].mean() == pytest.approx(0.1, abs=0.025)


def test_probability_zero_never_fires():
    assert not draw_poisson(0, 10).any()


@pytest.mark.parametrize("probability", [1, 50])
def test_probability_of_one_or_more_fires_in_every_step(probability):
    assert draw_poisson(probability, 10).all()


def test_regular_code_fires_once_a_period_from_half_a_period_on():
    spikes = encoders.create("regular", max_rate=90, time=40)(np.ones(1))
    assert np.flatnonzero(spikes).tolist() == [5, 16, 27, 38]
