"""The non-spiking control: k-means centroids of the same whitened patches, with a ReLU on each one's similarity."""

import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch.nn import functional

from emospike.errors import EmospikeError
from emospike.models.batches import send_array
from emospike.models.stdp.coding import Coding, ContrastCoding
from emospike.utils.threads import map_threads

MAX_ITERATIONS = 15


def fit_centroids(coding: Coding, batches: Iterable[torch.Tensor], threshold_rates: torch.Tensor, seed: int) -> None:
    """Cluster the rates in `batches`, and store the result in the buffers `centroids` and `cuts` of `coding`.

    `cuts` has each centroid's threshold, which `active_share` of its similarities to `threshold_rates` exceed.
    """
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    assert isinstance(coding, ContrastCoding)
    settings = coding.settings
    patch_count = settings.patches * settings.count_passes()
    if patch_count < settings.features:
        raise EmospikeError(
            f"k-means needs at least as many patches as its {settings.features} features, but has {patch_count}"
        )
    # Without normalisation, most centroids would go to the few patches with the highest contrast.
    directions = [functional.normalize(_subtract_off_rates(coding, rates), dim=2).cpu() for rates in batches]
    patches_by_bank = torch.cat(directions, dim=1).numpy()
    del directions

    def cluster_patches(patches: np.ndarray) -> np.ndarray:
        model = KMeans(settings.features, init="random", n_init=1, max_iter=MAX_ITERATIONS, random_state=seed)
        with threadpool_limits(1, "openmp"):
            return model.fit(patches).cluster_centers_

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        centroids = send_array(np.stack(list(map_threads(cluster_patches, patches_by_bank))), threshold_rates.device)
    coding.register_buffer("centroids", functional.normalize(centroids, dim=2).mT.contiguous())

    similarities = _subtract_off_rates(coding, threshold_rates) @ coding.centroids
    quantile = 1 - (settings.active_share or 0.5)
    rank = 1 + round(quantile * (similarities.shape[1] - 1))
    coding.register_buffer("cuts", similarities.kthvalue(rank, dim=1, keepdim=True).values)


def compute_activations(coding: Coding, rates: torch.Tensor) -> torch.Tensor:
    """Return the activations for (presentations, inputs) `rates`, as (presentations, banks, features)."""
    assert isinstance(coding, ContrastCoding)
    similarities = _subtract_off_rates(coding, rates) @ coding.centroids
    return (similarities - coding.cuts).relu().transpose(0, 1)


def _subtract_off_rates(coding: ContrastCoding, rates: torch.Tensor) -> torch.Tensor:
    """Return the on rates minus the off rates, as (banks, presentations, patch size)."""
    on_rates, off_rates = rates.view(len(rates), coding.extractor.rows, 2, -1).transpose(0, 1).unbind(2)
    return on_rates - off_rates
