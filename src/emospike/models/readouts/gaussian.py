"""The Gaussian-kernel readout of face models saved in format 1. It can be loaded, but not fitted."""

import torch
from torch.nn import functional

from emospike.models.readouts.linear import Readout
from emospike.utils.threads import split_range

# The kernel values between this many support points and one block of samples fit in the CPU cache.
SUPPORT_BLOCK_SIZE = 2048


class Gaussian(Readout):
    """A kernel readout with one support point for each training sample."""

    block_size = 64
    projection: torch.Tensor  # (components, features)
    mean: torch.Tensor
    support: torch.Tensor  # (points, components), with rows of unit length
    weights: torch.Tensor  # (classes, points)
    bias: torch.Tensor
    gamma: torch.Tensor

    def compute_scores(self, features: torch.Tensor) -> torch.Tensor:
        """Sum `weights` × exp(−`gamma` × squared distance) between `support` and the normalised projections."""
        points = functional.normalize(self.projection @ (features - self.mean).T, dim=0) * (2 * self.gamma)
        scores = points.new_zeros(len(self.bias), len(features))
        for span in split_range(len(self.support), SUPPORT_BLOCK_SIZE):
            kernel_values = (self.support[span] @ points).sub_(2 * self.gamma).exp_()
            scores.addmm_(self.weights[:, span], kernel_values)
        return scores.T + self.bias
