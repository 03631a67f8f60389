"""Validation that a catalogue's positions fill its periodic box."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError

MIN_POINT_COUNT = 100  # fewer points don't determine an extent
TOLERANCE = 0.05  # below the 11% by which Mpc and Mpc/h differ at h = 0.9
MAX_SINGLE_AXIS_EXTENT = 1.25  # redshift-space displacements extend one axis
TAIL_FRACTION = 0.02  # at each end of an axis: displaced points that weren't wrapped
CLUSTER_SIZE = 30  # points; the empty margin of a sparse catalogue is about this many mean spacings


def validate_box_extent(path: str | Path, positions: NDArray, box: float) -> None:
    """Raise `InputError` if the extent of `positions` differs from `box`, as when Mpc and Mpc/h are mixed.

    Args:
        path: The catalogue's file, for the message.
        positions: Shape (point_count, 3), in Mpc/h, from any origin.
        box: Side of the periodic box in Mpc/h.
    """
    if len(positions) < MIN_POINT_COUNT or not np.isfinite(positions).all():
        return
    extents = np.ptp(positions, axis=0) / box
    low, high = np.quantile(positions, [TAIL_FRACTION, 1 - TAIL_FRACTION], axis=0)
    bulk_extents = np.minimum((high - low) / (1 - 2 * TAIL_FRACTION) / box, extents)
    is_too_large = np.median(bulk_extents) > 1 + TOLERANCE or bulk_extents.max() > MAX_SINGLE_AXIS_EXTENT
    is_too_small = extents.min() < 1 - TOLERANCE - CLUSTER_SIZE / len(positions)
    if is_too_large or is_too_small:
        spans = " × ".join(f"{extent * box:.4g}" for extent in extents)
        raise InputError(
            f"{path}: the positions span {spans}, but the periodic box is {box:g}. Give both in Mpc/h, with the "
            "points of the whole box."
        )
