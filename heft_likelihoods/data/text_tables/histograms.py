"""Converting a histogram in redshift to an n(z) that is linear between its samples."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.data.text_tables.columns import SelectedColumns
from heft_likelihoods.data.text_tables.headers import parse_histogram_name
from heft_likelihoods.tracers.kinds import Kind

WIDTH_TOLERANCE = 0.03  # relative; covers edges that were rounded for printing
STEP_HALF_WIDTH = 1e-3  # of the narrowest bin
MAX_MEAN_ERROR = 1e-4  # in z
MAX_SQUARE_INTEGRAL_ERROR = 0.1  # relative, in ∫ n² dz, to which a thin sample's clustering is proportional


def convert_histogram(kind: Kind, columns: SelectedColumns, value_type: Literal["counts", "density"] | None) -> Tracer:
    """Return the tracer whose n(z) has a histogram's area and mean.

    The n(z) interpolates the bin centres where that is accurate, and follows the histogram's steps otherwise.

    Args:
        kind: The tracer's kind.
        columns: The values, and one or both edges of each bin.
        value_type: Whether the values are counts per bin or per unit redshift. Required only for unequal bins whose
            column name doesn't specify it.
    """
    source = columns.table.source
    lower, upper, order = _get_sorted_edges(columns)
    widths, scales = upper - lower, np.ones(len(order))
    is_uniform = has_equal_widths(widths)
    if not is_uniform:
        value_type = value_type or parse_histogram_name(columns.name)
        if value_type is None:
            raise InputError(
                f"{source}: the bins have unequal widths, from {widths.min():g} to {widths.max():g}. Set `histogram: "
                "counts` if the values are per bin, or `histogram: density` if they are per unit redshift."
            )
        scales = 1 / widths if value_type == "counts" else scales
    amplitudes = columns.values[order] * scales
    if not np.isfinite(amplitudes).all() or amplitudes @ widths <= 0:
        raise InputError(f"{source}: the histogram must be finite with a positive area; found {amplitudes @ widths:g}.")

    has_gap = lower[1:] - upper[:-1] > WIDTH_TOLERANCE * widths[:-1]
    if is_uniform and not has_gap.any() and _is_resolved(amplitudes, widths.mean()):
        z = np.concatenate([lower[:1], (lower + upper) / 2, upper[-1:]])
        bin_indices, factors = np.arange(-1, len(order) + 1).clip(0, len(order) - 1), np.ones(len(z))
    else:
        z, bin_indices, factors = _sample_steps(lower, upper, has_gap)
    return Tracer(
        kind, z, amplitudes[bin_indices] * factors, rows=order[bin_indices], row_factors=scales[bin_indices] * factors
    )


def has_equal_widths(widths: NDArray) -> bool:
    """Return whether counts in bins of these widths are proportional to a density."""
    return bool((abs(widths - widths[:1]) <= WIDTH_TOLERANCE * widths[:1]).all())


def _get_sorted_edges(columns: SelectedColumns) -> tuple[NDArray, NDArray, NDArray]:
    """Return the validated lower and upper edges in ascending order, and the table row of each bin."""
    source = columns.table.source
    order = np.argsort(columns.table.values[:, min(columns.coordinate_indices.values())], kind="stable")
    coordinates = {
        position: columns.table.values[order, index] for position, index in columns.coordinate_indices.items()
    }
    lower, upper = coordinates.get("lower_edge"), coordinates.get("upper_edge")
    if lower is None or upper is None:
        edges = coordinates["lower_edge" if upper is None else "upper_edge"]
        if len(edges) < 2:
            raise InputError(f"{source}: a histogram with one bin requires both of its edges.")
        # The outer bin is as wide as its neighbour.
        extended_edges = np.pad(edges, 1, mode="reflect", reflect_type="odd")
        lower, upper = (edges, extended_edges[2:]) if upper is None else (extended_edges[:-2].round(12), edges)
    is_invalid = ~((lower >= 0) & (upper > lower) & np.isfinite(upper))
    is_invalid[:-1] |= upper[:-1] - lower[1:] > WIDTH_TOLERANCE * np.minimum((upper - lower)[:-1], (upper - lower)[1:])
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(
            f"{source}: invalid bin from z={lower[index]:g} to {upper[index]:g}. Bins must lie at z >= 0, have a "
            "positive width and not overlap."
        )
    return lower, upper, order


def _is_resolved(amplitudes: NDArray, width: float) -> bool:
    """Return whether interpolating equal bins linearly, with flat outer halves, preserves the mean and ∫ n² dz."""
    mean_error = width / 24 * abs(amplitudes[0] - amplitudes[-1]) / amplitudes.sum()
    square_error = (np.diff(amplitudes) ** 2).sum() / 6 / (amplitudes**2).sum()
    return bool(mean_error < MAX_MEAN_ERROR and square_error < MAX_SQUARE_INTEGRAL_ERROR)


def _sample_steps(lower: NDArray, upper: NDArray, has_gap: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return samples on both sides of each edge: their z, their bin, and a factor that is 0 within gaps."""
    margin = STEP_HALF_WIDTH * (upper - lower).min()
    samples = [(lower[0], 0, 1.0)]
    for index, is_gap in enumerate(has_gap):
        end, start = upper[index] if is_gap else lower[index + 1], lower[index + 1]
        samples.append((end - margin, index, 1.0))
        if is_gap:
            samples += [(end + margin, index, 0.0), (start - margin, index, 0.0)]
        samples.append((start + margin, index + 1, 1.0))
    z, bin_indices, factors = np.transpose([*samples, (upper[-1], len(upper) - 1, 1.0)])
    return z, bin_indices.astype(int), factors
