"""Interpolation nodes without near-duplicates, between which a spline would amplify rounding errors."""

import numpy as np
from numpy.typing import NDArray


def find_distinct_indices(nodes: NDArray, tolerance: float) -> NDArray:
    """Select the nodes that lie more than `tolerance` above the previous node.

    Args:
        nodes: Coordinates in any order, shape (node_count,).
        tolerance: Absolute distance up to which two nodes count as one.

    Returns:
        Indices into `nodes`, in ascending order of the coordinate.
    """
    order = np.argsort(nodes)
    return order[np.diff(nodes[order], prepend=-np.inf) > tolerance]
