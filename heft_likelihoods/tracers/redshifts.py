"""Redshift distributions on the radial grid, shifted, stretched and reshaped by their nuisances.

Each cell of the grid has two Gauss nodes, between which its sources are divided so that their count and mean
redshift are exact. No bin can fall between nodes, and the fractions are smooth in `dz` and `wz`.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec

SHIFT = ParameterSpec("dz", linearity="first_order")
STRETCH = ParameterSpec("wz", neutral=1.0, linearity="first_order", minimum=0.0, minimum_reason="the n(z) is mirrored")
BIN_AMPLITUDES = ParameterSpec("nz", scope="bins", linearity="first_order")
"""The offsets of all tracers' n(z), bin by bin and tracer after tracer."""
REDSHIFT_PARAMETERS = (SHIFT, STRETCH)

GAUSS_OFFSET = 0.5 / np.sqrt(3)  # of a node from its cell's centre, in cell widths


def compute_node_fractions(tracers: Sequence[TracerModel], edges: NDArray, nuisances: Nuisances) -> Array | NDArray:
    """Compute the fraction of each tracer's sources at each Gauss node.

    Args:
        tracers: The tracers. The row of one without an n(z) is zero.
        edges: The redshifts of the cell edges, shape (cell_count + 1,).
        nuisances: `dz` > 0 shifts sources to higher redshift, and `wz` stretches about the mean. Sources below z = 0
            are dropped, and the rest renormalised.

    Returns:
        Shape (tracer_count, 2 cell_count). With constant nuisances it is a NumPy array, computed only at compilation.
    """
    return _integrate_cells(tracers, edges, nuisances)[0]


def compute_unresolved_square(tracers: Sequence[TracerModel], edges: NDArray, nuisances: Nuisances) -> Array | NDArray:
    """Return the part of ∫ n² dz that each cell doesn't resolve, for n of unit area: shape (tracer, cell)."""
    node_fractions, square_integral = _integrate_cells(tracers, edges, nuisances)
    return square_integral - 2 * (node_fractions[:, ::2] ** 2 + node_fractions[:, 1::2] ** 2) / np.diff(edges)


def _integrate_cells(tracers: Sequence[TracerModel], edges: NDArray, nuisances: Nuisances) -> tuple[Any, Any]:
    """Return the source fractions at the nodes, and ∫ n² dz over each cell."""
    dz, wz = (spec.get_values(nuisances, len(tracers))[:, None] for spec in REDSHIFT_PARAMETERS)
    amplitudes = np.concatenate([*(tracer.nz for tracer in tracers), [0.0]])
    offsets = nuisances.get(BIN_AMPLITUDES.name, np.zeros(len(amplitudes) - 1))
    xp: Any = np if all(isinstance(value, np.ndarray) for value in (dz, wz, offsets)) else jnp
    z, index = _pad_redshifts(tracers)
    n = (amplitudes + offsets.__array_namespace__().concat([offsets, np.zeros(1)]))[index]

    mean_z = np.array([[tracer.mean_z if len(tracer.z) else 0.0] for tracer in tracers])
    unshifted_edges = mean_z + (edges - dz - mean_z) / wz
    count, moment, square_integral = (
        xp.diff(cumulative, axis=1) for cumulative in _compute_cumulative_moments(z, n, unshifted_edges, xp)
    )
    centre, width = (unshifted_edges[:, 1:] + unshifted_edges[:, :-1]) / 2, xp.diff(unshifted_edges, axis=1)
    asymmetry = (moment - centre * count) / (GAUSS_OFFSET * width)
    node_fractions = xp.stack([count - asymmetry, count + asymmetry], axis=-1).reshape(len(tracers), -1) / 2
    is_empty = np.array([[len(tracer.z) == 0] for tracer in tracers])
    area = count.sum(axis=1, keepdims=True) + is_empty
    return node_fractions / area, square_integral / (wz * area**2)


def _pad_redshifts(tracers: Sequence[TracerModel]) -> tuple[NDArray, NDArray]:
    """Return every tracer's redshifts in rows of equal length, and the indices of its n(z) bin amplitudes."""
    sizes = [len(tracer.z) for tracer in tracers]
    length = max(2, *sizes)
    z, index = np.zeros((len(tracers), length)), np.full((len(tracers), length), sum(sizes))
    for row, (tracer, start) in enumerate(zip(tracers, np.cumsum([0, *sizes]), strict=False)):
        if len(tracer.z):
            z[row] = np.pad(tracer.z, (0, length - len(tracer.z)), mode="edge")
            index[row, : len(tracer.z)] = start + np.arange(len(tracer.z))
    return z, index


def _compute_cumulative_moments(z: NDArray, n: Any, limits: Any, xp: Any) -> list[Any]:
    """Return ∫ n dz, ∫ z n dz and ∫ n² dz up to `limits`, row by row, for n linear between its samples."""

    def integrate_segment(start: Any, amplitude: Any, slope: Any, step: Any) -> tuple[Any, Any, Any]:
        count = step * (amplitude + slope * step / 2)
        square_integral = step * (amplitude**2 + slope * step * (amplitude + slope * step / 3))
        return count, start * count + step**2 * (amplitude / 2 + slope * step / 3), square_integral

    step = np.diff(z, axis=1)
    slope = (n[:, 1:] - n[:, :-1]) * np.divide(1, step, out=np.zeros_like(step), where=step > 0)
    # Fixed amplitudes are NumPy arrays, so these sums are computed only at compilation.
    preceding_sums = [
        segment_integrals.cumsum(axis=1) - segment_integrals
        for segment_integrals in integrate_segment(z[:, :-1], n[:, :-1], slope, step)
    ]

    # Offsetting the rows makes them one ascending array, so that one search covers all.
    rows = np.arange(len(z))[:, None]
    row_offset = z.max() + 1
    limits = xp.where(limits < z[:, :1], z[:, :1], xp.where(limits > z[:, -1:], z[:, -1:], limits))
    segment_indices = (
        xp.searchsorted((z[:, :-1] + row_offset * rows).ravel(), limits + row_offset * rows, side="right") - 1
    )
    start, amplitude, slope = (xp.ravel(table)[segment_indices] for table in (z[:, :-1], n[:, :-1], slope))
    partial_integrals = integrate_segment(start, amplitude, slope, limits - start)
    return [
        xp.ravel(sums)[segment_indices] + partial_integral
        for sums, partial_integral in zip(preceding_sums, partial_integrals, strict=True)
    ]
