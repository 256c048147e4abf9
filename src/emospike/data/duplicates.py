"""Find near copies. Perceptual hashes give candidate pairs in near-linear time, and their content confirms them."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pandas as pd

from emospike.data.connected_components import find_connected_components
from emospike.data.modalities import Modality
from emospike.data.perceptual_hashes import HASH_LENGTH, create_projection, mirror_hashes
from emospike.data.samples import measure_samples
from emospike.errors import SampleError
from emospike.utils.cache import Arrays

if TYPE_CHECKING:
    from emospike.data.dataset import Dataset

# Locality-sensitive hashing: each round sorts the hashes by the signs of their projections on `PLANE_COUNT` random
# hyperplane normals, and compares each hash with the next `NEIGHBOUR_COUNT` in that order.
ROUND_COUNT = 24
PLANE_COUNT = 32
NEIGHBOUR_COUNT = 3
# A sample's candidate pairs are verified nearest first, until this many have been rejected.
MAX_REJECTIONS = 3


class CandidatePairs(NamedTuple):
    """Pairs of rows whose hashes are close, nearest first."""

    pairs: np.ndarray  # (pairs, 2), with the lower row first
    distances: np.ndarray


def find_copy_groups(data: "Dataset") -> np.ndarray:
    """Return a group id for each sample of `data`, shared by identical samples, near copies, and copies of copies."""
    digest_codes = pd.factorize(data.table["digest"])[0]
    first_rows = np.unique(digest_codes, return_index=True)[1]
    pairs = first_rows[find_candidate_pairs(data.perceptual_hashes[first_rows], data.modality).pairs]
    if not len(pairs):
        return digest_codes
    verifier = _CopyVerifier(data, pairs)
    components = find_connected_components(len(data), verifier.iterate_pairs(), verifier.verify_pair)
    return components[first_rows][digest_codes]


class _CopyVerifier:
    """Compares the content of candidate pairs of rows, and counts each row's rejections."""

    def __init__(self, data: "Dataset", pairs: np.ndarray) -> None:
        self.modality = data.modality
        self.pairs = pairs
        self.rejection_counts = Counter[int]()
        rows = np.unique(pairs).tolist()
        samples = list(data.samples[rows])
        contents = measure_samples(self.modality.extract_content, samples, self.modality, "Comparing copies")
        self.contents = dict(zip(rows, contents, strict=True))

    def iterate_pairs(self) -> Iterator[list[int]]:
        """Yield the candidate pairs, and then new pairs of the rows that meanwhile reached `MAX_REJECTIONS`."""
        yield from self.pairs.tolist()
        # A shared cue or background can dominate these rows' hashes, so their summaries choose the nearest instead.
        unresolved_rows = sorted(row for row, count in self.rejection_counts.items() if count >= MAX_REJECTIONS)
        self.rejection_counts.clear()
        yield from self._pair_by_summary(unresolved_rows)

    def verify_pair(self, first_row: int, second_row: int) -> bool:
        """Return whether the rows have the same content. They are not compared if both are at `MAX_REJECTIONS`."""
        if min(self.rejection_counts[first_row], self.rejection_counts[second_row]) >= MAX_REJECTIONS:
            return False
        first = self.contents[first_row]
        second = self.contents[second_row]
        # A sample that can no longer be read can't refute the hash.
        if isinstance(first, SampleError) or isinstance(second, SampleError):
            return True
        if self.modality.is_same_content(first, second):
            return True
        self.rejection_counts.update([first_row, second_row])
        return False

    def _pair_by_summary(self, rows: list[int]) -> list[list[int]]:
        """Pair each of `rows` with its nearest neighbours by the content's `summary`, nearest pair first."""
        if len(rows) < 2:
            return []
        from sklearn.neighbors import NearestNeighbors

        summaries = np.array([cast(Arrays, self.contents[row])["summary"] for row in rows])
        neighbour_count = min(NEIGHBOUR_COUNT, len(rows) - 1)
        distances, neighbours = NearestNeighbors().fit(summaries).kneighbors(None, neighbour_count)
        pairs = np.stack([np.repeat(rows, neighbour_count), np.take(rows, neighbours.ravel())], axis=1)
        return pairs[np.argsort(distances.ravel(), kind="stable")].tolist()


def match_hashes(
    hashes: np.ndarray, copy_groups: np.ndarray, recorded_hashes: np.ndarray, modality: Modality
) -> np.ndarray:
    """Return a mask of the `hashes` that have a copy in `recorded_hashes`, whose samples are unavailable.

    `copy_groups` holds the confirmed group of each of `hashes`. Where distinct samples have close hashes, as with a
    shared cue or background, a recorded hash matches only within half the distance to the nearest distinct sample.
    """
    count = len(hashes)
    if not np.size(hashes) or not np.size(recorded_hashes):
        return np.zeros(count, bool)
    pairs, distances = find_candidate_pairs(np.concatenate([hashes, recorded_hashes]), modality)

    recorded_distances = np.full(count, np.inf)
    is_cross_pair = (pairs[:, 0] < count) & (pairs[:, 1] >= count)
    np.minimum.at(recorded_distances, pairs[is_cross_pair, 0], distances[is_cross_pair])

    distinct_distances = np.full(count, np.inf)
    internal_indices = np.flatnonzero(pairs[:, 1] < count)
    is_distinct = copy_groups[pairs[internal_indices, 0]] != copy_groups[pairs[internal_indices, 1]]
    distinct_indices = internal_indices[is_distinct]
    np.minimum.at(distinct_distances, pairs[distinct_indices], distances[distinct_indices, None])

    return np.isfinite(recorded_distances) & (recorded_distances <= distinct_distances / 2)


def find_candidate_pairs(hashes: np.ndarray, modality: Modality) -> CandidatePairs:
    """Return the pairs of `hashes` within `modality.max_copy_distance`. An all-zero hash matches nothing."""
    rows = np.flatnonzero(hashes.any(axis=1))
    if not modality.max_copy_distance or len(rows) < 2:
        return CandidatePairs(np.zeros((0, 2), int), np.zeros(0))
    points = hashes[rows]
    if modality.matches_mirror_images:
        points = np.concatenate([points, mirror_hashes(points)])
    pairs, distances = _find_close_points(points.astype(np.float32), modality.max_copy_distance)

    nearest_first = np.argsort(distances, kind="stable")
    distances = distances[nearest_first]
    # The modulo maps a mirrored hash to its original.
    pairs = np.sort(pairs % len(rows), axis=1)[nearest_first]
    unique_indices = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
    unique_indices = unique_indices[pairs[unique_indices, 0] != pairs[unique_indices, 1]]
    return CandidatePairs(rows[pairs[unique_indices]], distances[unique_indices])


def _find_close_points(points: np.ndarray, max_distance: float) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs of `points` within `max_distance` at unit length, with repeats, and their distances."""
    # Sums of products of int8 values are exact in float32, so the pairs are the same on every machine.
    norms = np.sqrt(np.einsum("ij,ij->i", points, points))
    min_cosine = 1 - max_distance**2 / 2
    close_pairs = []
    close_cosines = []
    for normals in np.split(create_projection(HASH_LENGTH, ROUND_COUNT * PLANE_COUNT), ROUND_COUNT, axis=1):
        signatures = np.packbits(points @ normals > 0, axis=1).view(">u4").ravel()
        order = np.argsort(signatures, kind="stable")
        sorted_points = points[order]
        sorted_norms = norms[order]
        for offset in range(1, NEIGHBOUR_COUNT + 1):
            products = np.einsum("ij,ij->i", sorted_points[offset:], sorted_points[:-offset])
            cosines = products / (sorted_norms[offset:] * sorted_norms[:-offset])
            indices = np.flatnonzero(cosines >= min_cosine)
            close_pairs.append(np.stack([order[indices], order[indices + offset]], axis=1))
            close_cosines.append(cosines[indices])
    distances = np.sqrt(np.maximum(2 - 2 * np.concatenate(close_cosines), 0))
    return np.concatenate(close_pairs), distances
