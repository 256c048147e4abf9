"""Tests of the readouts, mostly against their scikit-learn equivalents."""

from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from emospike import SVMClassifier
from emospike.models.readouts import components, quadratic
from emospike.models.readouts.linear import RIDGE_GAIN, fit_ridge, fit_vote

CLASS_WEIGHTS = np.float32([0.5, 1, 2])
PENALTY = 0.3
GAMMA = 1.5


def create_dataset(sample_count, feature_count):
    features = np.random.default_rng(sample_count).normal(5, 1, (sample_count, feature_count))
    return features.astype(np.float32), np.arange(sample_count) % 3


def split_batches(features, targets, batch_size):
    return zip(torch.tensor(features).split(batch_size), torch.tensor(targets).split(batch_size), strict=True)


@given(st.integers(6, 60), st.integers(2, 30), st.integers(1, 20))
def test_streamed_ridge_matches_scikit_learn(sample_count, feature_count, batch_size):
    features, targets = create_dataset(sample_count, feature_count)
    folds = np.arange(sample_count) // 3 % 2
    batches = split_batches(features, targets, batch_size)
    readout, held_out_scores = fit_ridge(batches, folds, torch.tensor(CLASS_WEIGHTS), PENALTY)

    one_hot = np.eye(3)[targets]
    sample_weights = CLASS_WEIGHTS[targets]
    alpha = PENALTY * feature_count
    variance = np.cov(features.T, aweights=sample_weights, bias=True).diagonal()
    scaled = features / np.sqrt(variance + 0.01 * variance.mean())
    expected = Ridge(alpha).fit(scaled, one_hot, sample_weights).predict(scaled)
    np.testing.assert_allclose(readout(torch.tensor(features)) / RIDGE_GAIN, expected, atol=1e-3)

    centred = scaled - np.average(scaled, 0, sample_weights)
    target_mean = np.average(one_hot, 0, sample_weights)
    for is_held_out in (folds == 0, folds == 1):
        reference = Ridge(alpha, fit_intercept=False).fit(centred, one_hot - target_mean, sample_weights * ~is_held_out)
        expected = reference.predict(centred[is_held_out]) + target_mean
        np.testing.assert_allclose(held_out_scores[is_held_out] / RIDGE_GAIN, expected, atol=2e-3)


def fit_quadratic_in_tiles(features, targets, folds):
    with patch.multiple(quadratic, TILE_SIZE=7, COMPONENT_SAMPLES=12):
        batches = split_batches(features, targets, 6)
        return quadratic.fit_quadratic(batches, folds, torch.tensor(CLASS_WEIGHTS), PENALTY, GAMMA)


@given(st.integers(8, 80), st.integers(2, 30))
def test_quadratic_readout_matches_kernel_ridge_on_its_projection(sample_count, feature_count):
    features, targets = create_dataset(sample_count, feature_count)
    folds = np.arange(sample_count) % 4
    readout, held_out_scores = fit_quadratic_in_tiles(features, targets, folds)

    bias = readout.bias.numpy()
    points = readout.project_features(torch.tensor(features))[:-1].T.numpy()
    regression_targets = RIDGE_GAIN * np.eye(3)[targets] - bias
    sample_weights = CLASS_WEIGHTS[targets]
    reference = KernelRidge(PENALTY, kernel="poly", degree=2, gamma=1, coef0=0.1)
    reference.fit(points, regression_targets, sample_weights)
    np.testing.assert_allclose(readout(torch.tensor(features)), reference.predict(points) + bias, atol=0.1)

    is_training = folds > 0
    reference.fit(points[is_training], regression_targets[is_training], sample_weights[is_training])
    np.testing.assert_allclose(held_out_scores[~is_training], reference.predict(points[~is_training]) + bias, atol=0.1)


@given(st.integers(8, 80), st.integers(2, 30))
def test_quadratic_scores_are_identical_in_any_batch_and_after_saving(sample_count, feature_count):
    features, targets = create_dataset(sample_count, feature_count)
    readout, _ = fit_quadratic_in_tiles(features, targets, np.arange(sample_count) % 4)
    features = torch.tensor(features)
    expected = readout(features)
    assert torch.cat([readout(row[None]) for row in features]).equal(expected)
    assert quadratic.Quadratic.from_arrays(**readout.get_arrays())(features).equal(expected)


def test_quadratic_readout_keeps_its_size_and_accuracy_with_more_shards():
    features = np.random.default_rng(0).normal(size=(1300, 6)).astype(np.float32)
    targets = (features[:, 0] * features[:, 1] > 0).astype(int)
    byte_counts = []
    for sample_count in (300, 1000):
        batches = split_batches(features[:sample_count], targets[:sample_count], 70)
        with patch.object(quadratic, "SHARD_SIZE", 300):
            readout, _ = quadratic.fit_quadratic(batches, np.arange(sample_count) % 6, torch.ones(2), PENALTY, GAMMA)
        byte_counts.append(sum(array.nbytes for array in readout.get_arrays().values()))
        predictions = readout(torch.tensor(features[1000:])).argmax(dim=1).numpy()
        assert np.mean(predictions == targets[1000:]) > 0.8
    assert byte_counts[0] == byte_counts[1]


def test_quadratic_readout_axes_do_not_allow_membership_inference():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(16, 16)) @ rng.normal(size=(400, 16, 32)) @ rng.normal(size=(32, 32))
    features = features.reshape(400, -1).astype(np.float32)
    batches = split_batches(features[:200], np.arange(200) % 3, 50)
    readout, _ = quadratic.fit_quadratic(batches, np.arange(200) % 4, torch.ones(3), PENALTY, GAMMA, region_count=16)
    standardised = (torch.tensor(features) - readout.mean) * readout.scale
    basis = torch.linalg.qr(readout.axes.T).Q
    projected_norm_ratios = (standardised @ basis).norm(dim=1) / standardised.norm(dim=1)
    is_training = np.arange(400) < 200
    assert roc_auc_score(is_training, projected_norm_ratios) <= 0.65


def test_components_of_many_samples_explain_more_variance_than_separable_ones():
    rng = np.random.default_rng(0)
    samples = torch.tensor(rng.normal(size=(600, 10)) @ rng.normal(size=(10, 400)), dtype=torch.float32)
    axes, deviations = components.find_components(samples, 16, 10)
    torch.testing.assert_close(axes @ axes.T, torch.eye(10), atol=1e-4, rtol=0)
    torch.testing.assert_close(deviations, (samples @ axes.T).square().mean(dim=0).sqrt())
    separable = components.find_separable_components(samples, 16, 10)
    assert deviations.square().sum() > 2 * separable.deviations.square().sum()


def test_rbf_svm_saves_no_training_features_and_agrees_with_the_exact_svm():
    features, targets = make_blobs(400, 12, centers=3, cluster_std=6, random_state=0)
    exact_model = SVMClassifier(centres=None).fit(features[:200], targets[:200], modality="arrays")
    model = SVMClassifier(centres=256).fit(features[:200], targets[:200], modality="arrays")
    other_model = SVMClassifier(centres=256).fit(features[200:], targets[200:], modality="arrays")
    np.testing.assert_array_equal(model.get_arrays()["centres"], other_model.get_arrays()["centres"])
    assert all(len(array) in (3, 12, 256) for array in model.get_arrays().values())
    assert np.mean(model.predict(features[200:]) == exact_model.predict(features[200:])) > 0.95


def test_vote_averages_the_neurons_of_each_class_and_ignores_silent_ones():
    counts = np.float32([[4, 2, 0, 0], [1, 0, 3, 0]])
    readout, _ = fit_vote(split_batches(counts, np.array([0, 1]), 2), np.full(2, -1), 2)
    assert readout(torch.tensor([[2.0, 4, 5, 100]])).tolist() == [[3, 5]]
