"""Connected components, for grouping the samples of one person and the copies of one sample."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet


def find_connected_components(
    node_count: int, edges: Iterable[Sequence[int]], accept_edge: Callable[[int, int], bool] | None = None
) -> np.ndarray:
    """Return, for each of `node_count` nodes, the lowest node index in its connected component.

    `edges` are undirected pairs of node indices, and are consumed one at a time. If `accept_edge` is passed, an edge
    counts only if that returns true. It is not called for nodes that are already connected, so it may be expensive.
    """
    disjoint_set = DisjointSet()
    for first, second in edges:
        disjoint_set.add(first)
        disjoint_set.add(second)
        if not disjoint_set.connected(first, second) and (accept_edge is None or accept_edge(first, second)):
            disjoint_set.merge(first, second)
    components = np.arange(node_count)
    for nodes in disjoint_set.subsets():
        components[list(nodes)] = min(nodes)
    return components
