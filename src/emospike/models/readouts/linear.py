"""Linear readouts, fitted from a stream of (features, targets) batches on one device.

`folds` has a fold index for each sample, or −1 for a sample that is never held out. Each fit also returns (samples,
classes) held-out scores: the scores of a fold's samples under the same fit without that fold. They cover at least
fold 0, and are NaN for the other samples.
"""

from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional

from emospike.models.batches import FittedModule, is_gpu, send_array
from emospike.utils.threads import map_threads, split_range

LabelledBatch = tuple[torch.Tensor, torch.Tensor]
# Ridge regression has targets of 0 and 1. With this gain, the softmax of its outputs is roughly calibrated.
RIDGE_GAIN = 6.0
TILE_SIZE = 1024
# Folds after the first get held-out scores while the stored folds have at most this many feature values in total.
MAX_STORED_VALUES = 2**26


class Readout(FittedModule):
    """A module that maps (samples, features) to (samples, classes) scores."""

    # The rounding of a matrix product depends on the batch size, so a CPU always scores this many samples at a time.
    block_size = 16
    # The names of the buffers whose first axis is the class.
    class_buffers: tuple[str, ...] = ()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        if is_gpu(features.device):
            return self.compute_scores(features)
        padding = -len(features) % self.block_size
        blocks = functional.pad(features, (0, 0, 0, padding)).split(self.block_size)
        return torch.cat(list(map_threads(self.compute_scores, blocks)))[: len(features)]

    def compute_scores(self, features: torch.Tensor) -> torch.Tensor:
        """Return the (samples, classes) scores of one block of (samples, features) `features`."""
        raise NotImplementedError

    def remap_classes(self, old_indices: list[int], new_indices: list[int], class_count: int) -> Self | None:
        """Move the classes at `old_indices` to `new_indices` among `class_count` classes, in place.

        The other classes score 0. Returns this readout, or None if its classes cannot be remapped.
        """
        if not self.class_buffers:
            return None
        for name in self.class_buffers:
            old_buffer = getattr(self, name)
            new_buffer = old_buffer.new_zeros(class_count, *old_buffer.shape[1:])
            new_buffer[new_indices] = old_buffer[old_indices]
            setattr(self, name, new_buffer)
        return self


class Linear(Readout):
    """An affine function of the features."""

    class_buffers = ("weights", "bias")
    weights: torch.Tensor  # (classes, features)
    bias: torch.Tensor

    def compute_scores(self, features: torch.Tensor) -> torch.Tensor:
        return (features[:, None] * self.weights).sum(dim=2) + self.bias


def encode_one_hot(targets: torch.Tensor, class_count: int) -> torch.Tensor:
    """Return the (samples, `class_count`) float indicators of the class indices in `targets`."""
    return (targets[:, None] == torch.arange(class_count, device=targets.device)).float()


def compute_standardising_scale(variance: torch.Tensor) -> torch.Tensor:
    """Return the reciprocal standard deviation of each feature, with 1% of the mean `variance` added as a floor.

    Without the floor, a neuron that rarely fired in training would dominate the scores whenever it fires.
    """
    return (variance + 0.01 * variance.mean() + 1e-12).rsqrt().float()


def create_empty_scores(folds: np.ndarray, class_count: int, device: torch.device) -> torch.Tensor:
    """Return held-out scores that are NaN for every sample in `folds`."""
    return torch.full((len(folds), class_count), torch.nan, device=device)


def get_row_indices(mask: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the indices where `mask` is true, on `device`. Indexing with a mask on a GPU would synchronise."""
    return send_array(np.flatnonzero(mask), device)


def fit_vote(batches: Iterable[LabelledBatch], folds: np.ndarray, class_count: int) -> tuple[Linear, torch.Tensor]:
    """Assign each neuron to the class with its highest mean spike count, and return the readout and held-out scores.

    The score of a class is the mean spike count of its neurons.
    """
    class_sums = torch.zeros((), dtype=torch.float64)
    class_sizes = torch.zeros((), dtype=torch.float64)
    fold_batches = []
    start = 0
    for features, targets in batches:
        fold_rows = get_row_indices(folds[start : start + len(targets)] == 0, features.device)
        start += len(targets)
        one_hot = encode_one_hot(targets, class_count)
        class_sums = class_sums + (one_hot.T @ features).double()
        class_sizes = class_sizes + one_hot.T.sum(dim=1, keepdim=True)
        fold_batches.append((features[fold_rows], one_hot[fold_rows]))

    fold_features, fold_one_hot = concatenate_batches(fold_batches)
    readout_without_fold = _create_vote_readout(
        class_sums - fold_one_hot.T @ fold_features, class_sizes - fold_one_hot.sum(dim=0)[:, None]
    )
    held_out_scores = create_empty_scores(folds, class_count, fold_features.device)
    held_out_scores[get_row_indices(folds == 0, fold_features.device)] = fold_features @ readout_without_fold.weights.T
    return _create_vote_readout(class_sums, class_sizes), held_out_scores


def _create_vote_readout(class_sums: torch.Tensor, class_sizes: torch.Tensor) -> Linear:
    """`class_sums` is (classes, neurons) and `class_sizes` (classes, 1). A neuron that never fired gets no class."""
    class_count = len(class_sums)
    max_means, neuron_classes = (class_sums / class_sizes).max(dim=0)
    assignments = encode_one_hot(neuron_classes, class_count).T * (max_means > 0)
    neuron_counts = assignments.sum(dim=1, keepdim=True).clamp(min=1)
    return Linear(weights=assignments / neuron_counts, bias=assignments.new_zeros(class_count))


def concatenate_batches(batches: list[LabelledBatch]) -> LabelledBatch:
    """Return the pairs of tensors in `batches` as one pair."""
    features, targets = zip(*batches, strict=True)
    return torch.cat(features), torch.cat(targets)


def fit_ridge(
    batches: Iterable[LabelledBatch],
    folds: np.ndarray,
    class_weights: torch.Tensor,
    penalty: float,
    start_readout: Linear | None = None,
) -> tuple[Linear, torch.Tensor]:
    """Fit weighted ridge regression on standardised features, and return the readout and held-out scores.

    The regularisation strength is `penalty` × the feature count. With a `start_readout`, the penalty is on the
    distance from that readout's weights.

    Memory is bounded by the square of the feature count. With no more samples than features, the samples are stored
    and the dual problem is solved. With more, they are accumulated into second moments for the primal problem.
    """
    accumulator = _RidgeAccumulator(folds, class_weights)
    start_scores = []
    for features, targets in batches:
        scores = start_readout(features) if start_readout else features.new_zeros(len(features), len(class_weights))
        start_scores.append(scores)
        accumulator.add_batch(features, targets, scores)

    problem = accumulator.create_problem(penalty)
    if accumulator.moments is None:
        solution, held_out_scores = _solve_dual(problem)
    else:
        solution, held_out_scores = _solve_primal(problem, *accumulator.standardise_moments(problem))

    weights = RIDGE_GAIN * solution.T * problem.scale
    bias = RIDGE_GAIN * problem.target_mean - weights @ (problem.feature_mean + accumulator.shift)
    if start_readout:
        weights = weights + start_readout.weights
        bias = bias + start_readout.bias
    held_out_scores = RIDGE_GAIN * (held_out_scores + problem.target_mean) + torch.cat(start_scores)
    return Linear(weights=weights, bias=bias), held_out_scores


class _RidgeProblem(NamedTuple):
    """A ridge problem's stored samples. `features` and `targets` are centred, and multiplied by `sqrt_weights`."""

    features: torch.Tensor  # (stored samples, features), multiplied by `scale`
    targets: torch.Tensor  # (stored samples, classes)
    sqrt_weights: torch.Tensor  # (stored samples, 1)
    folds: np.ndarray  # for all samples
    feature_mean: torch.Tensor  # relative to the accumulator's `shift`
    target_mean: torch.Tensor
    scale: torch.Tensor
    alpha: float


class _RidgeAccumulator:
    """The weighted sums of a stream of batches, and those of its samples that the solver needs."""

    # The mean of the first batch. It is subtracted from all features, to avoid cancellation in float32 moments.
    shift: torch.Tensor

    def __init__(self, folds: np.ndarray, class_weights: torch.Tensor) -> None:
        self.folds = folds
        self.class_weights = class_weights
        self.sample_count = 0
        self.stored_batches: list[LabelledBatch] = []
        # The upper triangle of the (features, features) second moments, or None for the dual problem.
        self.moments: torch.Tensor | None = None
        zero = torch.zeros((), dtype=torch.float64)
        self.weight_sum = zero
        self.feature_sums = zero
        self.square_sums = zero
        self.target_sums = zero
        self.cross_products = zero

    def add_batch(self, features: torch.Tensor, targets: torch.Tensor, start_scores: torch.Tensor) -> None:
        """Add samples whose regression targets are the one-hot `targets`, less what `start_scores` explain."""
        if not self.stored_batches:
            self._initialize(features)
        sqrt_weights = self.class_weights[targets].sqrt()[:, None]
        weighted_features = (features - self.shift) * sqrt_weights
        residuals = encode_one_hot(targets, len(self.class_weights)) - start_scores / RIDGE_GAIN
        weighted_targets = residuals * sqrt_weights

        self.weight_sum = self.weight_sum + sqrt_weights.square().sum()
        self.target_sums = self.target_sums + (sqrt_weights.T @ weighted_targets)[0].double()
        self.feature_sums = self.feature_sums + (sqrt_weights.T @ weighted_features)[0].double()
        self.square_sums = self.square_sums + weighted_features.square().sum(dim=0).double()
        self.cross_products = self.cross_products + (weighted_features.T @ weighted_targets).double()

        stored_rows: slice | torch.Tensor = slice(None)
        if self.moments is not None:
            _add_gram_matrix(self.moments, weighted_features)
            batch_folds = self.folds[self.sample_count : self.sample_count + len(targets)]
            stored_rows = get_row_indices(batch_folds >= 0, features.device)
        weights_and_targets = torch.hstack([sqrt_weights, weighted_targets])
        self.stored_batches.append((weighted_features[stored_rows], weights_and_targets[stored_rows]))
        self.sample_count += len(targets)

    def _initialize(self, features: torch.Tensor) -> None:
        self.shift = features.mean(dim=0)
        feature_count = len(self.shift)
        if len(self.folds) > feature_count:
            self.moments = self.shift.new_zeros(feature_count, feature_count)
            self.folds = _limit_folds(self.folds, feature_count)

    def create_problem(self, penalty: float) -> _RidgeProblem:
        """Centre and standardise the stored samples. This empties `stored_batches`, to release their memory."""
        mean = self.feature_sums / self.weight_sum
        variance = (self.square_sums / self.weight_sum - mean**2).clamp(min=0)
        scale = compute_standardising_scale(variance)
        feature_mean = mean.float()
        target_mean = (self.target_sums / self.weight_sum).float()

        features, weights_and_targets = concatenate_batches(self.stored_batches)
        self.stored_batches.clear()
        sqrt_weights = weights_and_targets[:, :1]
        features.addr_(sqrt_weights[:, 0], feature_mean, alpha=-1).mul_(scale)
        targets = weights_and_targets[:, 1:] - sqrt_weights * target_mean
        alpha = penalty * len(feature_mean)
        return _RidgeProblem(features, targets, sqrt_weights, self.folds, feature_mean, target_mean, scale, alpha)

    def standardise_moments(self, problem: _RidgeProblem) -> tuple[torch.Tensor, torch.Tensor]:
        """Return XᵀX and XᵀY over all samples, centred and scaled as `problem` is. This overwrites `moments`."""
        assert self.moments is not None
        self.moments.addr_(problem.feature_mean, self.feature_sums.float(), alpha=-1)
        self.moments.mul_(problem.scale).mul_(problem.scale[:, None])
        cross_products = (self.cross_products - self.feature_sums[:, None] * problem.target_mean).float()
        return self.moments, cross_products * problem.scale[:, None]


def _limit_folds(folds: np.ndarray, feature_count: int) -> np.ndarray:
    """Return `folds` with −1 for those beyond `MAX_STORED_VALUES`. Fold 0 is always kept."""
    cumulative_sizes = np.bincount(folds[folds >= 0]).cumsum() * feature_count
    fold_count = np.searchsorted(cumulative_sizes, MAX_STORED_VALUES, "right")
    return np.where(folds < max(fold_count, 1), folds, -1)


def _solve_dual(problem: _RidgeProblem) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (features, classes) solution and centred held-out scores. `problem` stores every sample."""
    features, targets, folds = problem.features, problem.targets, problem.folds
    gram = features.new_zeros(len(features), len(features))
    _add_gram_matrix(gram, features.T)
    factor = _factorise_cholesky(gram, problem.alpha)
    duals = _solve_cholesky(factor, targets)
    solution = features.T @ duals

    def compute_held_out_residuals(rows: torch.Tensor) -> torch.Tensor:
        """The residuals of the fit without `rows` are their duals, divided by their block of the inverse matrix."""
        columns = torch.linalg.solve_triangular(factor, encode_one_hot(rows, len(factor)).T, upper=False)
        return _solve_cholesky(torch.linalg.cholesky(columns.T @ columns), duals[rows])

    held_out_scores = create_empty_scores(folds, targets.shape[1], features.device)
    fold_rows = [get_row_indices(folds == fold, features.device) for fold in range(folds.max() + 1)]
    for rows, residuals in zip(fold_rows, map_threads(compute_held_out_residuals, fold_rows), strict=True):
        held_out_scores[rows] = (targets[rows] - residuals) / problem.sqrt_weights[rows]
    return solution, held_out_scores


def _solve_primal(
    problem: _RidgeProblem, moments: torch.Tensor, cross_products: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (features, classes) solution and centred held-out scores. `problem` stores only the folds' samples."""
    folds, device = problem.folds, moments.device
    held_out_scores = create_empty_scores(folds, problem.targets.shape[1], device)
    for fold in range(folds.max() + 1):
        rows = get_row_indices(folds[folds >= 0] == fold, device)
        fold_features = problem.features[rows]
        fold_moments = torch.zeros_like(moments)
        _add_gram_matrix(fold_moments, fold_features)
        remaining_products = cross_products - fold_features.T @ problem.targets[rows]
        fold_solution = _solve_cholesky(
            _factorise_cholesky(fold_moments.neg_().add_(moments), problem.alpha), remaining_products
        )
        fold_scores = fold_features @ fold_solution / problem.sqrt_weights[rows]
        held_out_scores[get_row_indices(folds == fold, device)] = fold_scores
    solution = _solve_cholesky(_factorise_cholesky(moments, problem.alpha), cross_products)
    return solution, held_out_scores


def _add_gram_matrix(total: torch.Tensor, rows: torch.Tensor) -> None:
    """Add rowsᵀ rows to the upper triangle of `total`. Fixed tiles make rounding independent of the thread count."""

    def add_tile(tile: tuple[slice, slice]) -> None:
        total[tile].addmm_(rows[:, tile[0]].T, rows[:, tile[1]])

    if is_gpu(total.device):
        add_tile((slice(None), slice(None)))
    else:
        upper_tiles = combinations_with_replacement(split_range(len(total), TILE_SIZE), 2)
        list(map_threads(add_tile, upper_tiles))


def _factorise_cholesky(upper: torch.Tensor, alpha: float) -> torch.Tensor:
    """Return the lower Cholesky factor of `upper` + `alpha` × identity. This overwrites the upper triangle `upper`."""
    # The factorisation would fail if the added term were below float32's rounding of the largest eigenvalue.
    upper.diagonal().add_((1e-6 * upper.trace()).clamp(min=alpha))
    return torch.linalg.cholesky(upper.T, out=upper.T)


def _solve_cholesky(factor: torch.Tensor, right_hand_side: torch.Tensor) -> torch.Tensor:
    intermediate = torch.linalg.solve_triangular(factor, right_hand_side, upper=False)
    return torch.linalg.solve_triangular(factor.T, intermediate, upper=True)
