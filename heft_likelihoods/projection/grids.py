"""The radial and multipole grids of the projection, selected once from the tracers and the statistics.

Power spectra are smooth along the line of sight and expensive; kernels may be rough but are cheap. So kernels are
evaluated on a fine Gauss grid adapted to each n(z), spectra at a few dozen redshifts, and a spline matrix maps the
spectra to the Gauss grid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.interpolation_nodes import find_distinct_indices
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, LAST_SCATTERING_REDSHIFT
from heft_likelihoods.statistics.base import Statistic
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.redshifts import GAUSS_OFFSET, compute_node_fractions, compute_unresolved_square

MAX_CELLS = 4000
_MULTIPOLE_TOLERANCE = 0.05  # a spline through closer nodes amplifies the emulator's float32 noise
# By whether a tracer has clustering: the part of ∫ n² dz that may be unresolved, and the maximum fraction per cell.
_MAX_UNRESOLVED = {True: 3e-4, False: 2e-3}
_MAX_CELL_FRACTION = {True: 0.3, False: 0.15}
_BISECTION_THRESHOLD = 0.3  # a pass bisects the cells whose error exceeds this fraction of the largest
_SHIFTS_PER_WIDTH = 12  # trial shifts per width of an n(z)
_MIN_RELATIVE_CELL_WIDTH = 1e-6

_NEGLIGIBLE_FRACTION = 1e-3  # of an n(z)'s maximum, area or signal
_SUPPORT_THRESHOLD = 1e-9  # of an n(z)'s maximum
_WINDOW_THRESHOLD = 1e-12  # of a window's maximum
_WINDOW_QUANTILES = (0.02, 0.98)

_DENSITY_SAMPLE_COUNT = 1000
_DENSITY_SMOOTHING = 0.12  # in e-folds
_MIN_NODE_COUNT = 8
_SPLINE_DEGREE = 5
_MIN_SMOOTH_ELL = 2  # angular factors aren't smooth below this
# Nodes per e-fold of χ or ℓ.
_COARSE_DENSITY, _DEFAULT_DENSITY, _ACOUSTIC_DENSITY, _MAX_DENSITY = 2.0, 6.0, 12.0, 18.0
_ACOUSTIC_K_MIN, _ACOUSTIC_K_MAX = 0.05, 0.45  # h/Mpc
_COARSE_REDSHIFT_FRACTION = 0.1  # of the lowest mean redshift, below which the density is coarse
_SIGNAL_MARGIN, _WINDOW_MARGIN = 0.02, 0.1  # relative extensions of the densely sampled ranges in z and ℓ
_SHIFT_MARGIN_FACTOR, _SHIFT_MARGIN_Z = 1.2, 0.1  # extend the grid beyond a shifted n(z)
_CELLS_PER_NODE = 0.75  # before refinement
# The first cell's width over the lowest mean redshift, by whether clustering sources extend to z = 0.
_FIRST_CELL_FRACTION = {True: 0.002, False: 0.02}


@dataclass(frozen=True, eq=False)
class RadialGrid:
    """Gauss cells in redshift, and the redshifts `nodes` at which a theory's spectra are evaluated."""

    edges: NDArray
    nodes: NDArray
    interpolation: NDArray  # (len(z), len(nodes))

    @property
    def z(self) -> NDArray:
        """The two Gauss nodes of every cell."""
        return _compute_gauss_nodes(self.edges)

    @property
    def weights(self) -> NDArray:
        """The integration weight dz of each Gauss node."""
        return np.repeat(np.diff(self.edges) / 2, 2)

    def remove_interpolation(self) -> "RadialGrid":
        """Return the same cells, with spectra evaluated at every Gauss node."""
        return replace(self, nodes=self.z, interpolation=np.eye(len(self.z)))


def build_radial_grid(tracers: Sequence[TracerModel], extends_to_last_scattering: bool) -> RadialGrid:
    """Return a grid that covers and resolves every n(z), and optionally extends to last scattering."""
    source_tracers = [tracer for tracer in tracers if len(tracer.z)]
    min_mean_z = min([1.0, *(tracer.mean_z for tracer in source_tracers)])
    max_z = LAST_SCATTERING_REDSHIFT if extends_to_last_scattering else max(map(_compute_max_redshift, source_tracers))
    # The clustering of sources that extend to the observer converges only slowly towards z = 0.
    has_sources_at_observer = any(
        tracer.has_clustering and np.interp(0, tracer.z, tracer.nz, left=0) > _NEGLIGIBLE_FRACTION * tracer.nz.max()
        for tracer in source_tracers
    )
    first_edge = _FIRST_CELL_FRACTION[has_sources_at_observer] * min_mean_z

    ln_z = np.linspace(np.log(first_edge * (0.5 - GAUSS_OFFSET)), np.log(max_z), _DENSITY_SAMPLE_COUNT)
    z = np.exp(ln_z)
    ln_chi = np.log(estimate_distance(z))
    # At fixed ℓ the acoustic features oscillate in ln χ. Broad kernels average them, and thin bins must resolve them.
    density_per_ln_chi = np.where(z > _COARSE_REDSHIFT_FRACTION * min_mean_z, _DEFAULT_DENSITY, _COARSE_DENSITY)
    for tracer in source_tracers:
        if tracer.has_clustering:
            lower, upper = _find_signal_range(tracer)
            is_in_range = z > (1 - _SIGNAL_MARGIN) * lower - tracer.max_shift
            is_in_range &= z < (1 + _SIGNAL_MARGIN) * upper + tracer.max_shift
            width = np.log(estimate_distance(upper) / estimate_distance(max(lower, first_edge))) / 6
            bin_density = np.clip(1 / max(width, 1e-3), 9 + min(upper, 3), _MAX_DENSITY)
            density_per_ln_chi[is_in_range] = np.maximum(density_per_ln_chi[is_in_range], bin_density)
    density = np.maximum(density_per_ln_chi * np.gradient(ln_chi, ln_z), 1.5 + z / (1 + z))
    nodes = np.exp(_distribute_nodes(ln_z, density))

    base_edges = np.exp(_distribute_nodes(ln_z, _CELLS_PER_NODE * density))
    discontinuities = [
        tracer.z[end]
        for tracer in source_tracers
        for end in (0, -1)
        if abs(tracer.nz[end]) > _NEGLIGIBLE_FRACTION * tracer.nz.max()
    ]
    inner_edges = [
        *base_edges[base_edges > 1.2 * first_edge][:-1],
        *(discontinuity for discontinuity in discontinuities if first_edge < discontinuity < max_z),
    ]
    edges = _merge_close_edges(np.array([0.0, first_edge, *inner_edges, max_z]))
    # Sorted, so that the grid doesn't depend on the order of the tracers in the file.
    source_tracers.sort(key=lambda tracer: (not tracer.has_clustering, round(tracer.mean_z, 9), tracer.z_width))
    for tracer in source_tracers:
        edges = _refine_edges(edges, tracer)
    ln_gauss_z = np.log(_compute_gauss_nodes(edges)).clip(min=ln_z[0])
    return RadialGrid(edges, nodes, build_spline_matrix(np.log(nodes), ln_gauss_z))


def select_multipole_nodes(tracers: Sequence[TracerModel], statistics: Sequence[Statistic]) -> NDArray:
    """Return the ℓ at which C_ℓ is computed: every ℓ that the windows use, or fewer if a spline is as accurate."""
    used_ell = np.unique(np.concatenate([_list_used_multipoles(statistic) for statistic in statistics]))
    smooth_ell = used_ell[used_ell >= _MIN_SMOOTH_ELL]
    if len(smooth_ell) < _MIN_NODE_COUNT:
        return used_ell
    ln_ell = np.linspace(np.log(smooth_ell[0]), np.log(smooth_ell[-1]), _DENSITY_SAMPLE_COUNT)
    ell = np.exp(ln_ell)
    lower, upper = np.transpose([_find_window_range(statistic) for statistic in statistics])
    is_measured = (ell > lower.min() / (1 + _WINDOW_MARGIN)) & (ell < upper.max() * (1 + _WINDOW_MARGIN))
    density = np.where(is_measured, _DEFAULT_DENSITY, _COARSE_DENSITY)
    for tracer in tracers:
        if tracer.has_clustering:
            min_chi, max_chi = estimate_distance(np.array(_find_signal_range(tracer)))
            is_acoustic = (ell > _ACOUSTIC_K_MIN * min_chi) & (ell < _ACOUSTIC_K_MAX * max_chi)
            density[is_measured & is_acoustic] = _ACOUSTIC_DENSITY
    inner_ell = np.exp(_distribute_nodes(ln_ell, density))[1:-1].round()
    end_ell = smooth_ell[[0, -1]]
    nodes = np.union1d(end_ell, inner_ell[abs(inner_ell[:, None] - end_ell).min(axis=1) > _MULTIPOLE_TOLERANCE])
    return used_ell if len(smooth_ell) <= len(nodes) else np.concatenate([used_ell[used_ell < _MIN_SMOOTH_ELL], nodes])


def build_multipole_interpolation(nodes: NDArray, ell: NDArray) -> NDArray:
    """Return the matrix that maps C_ℓ at `nodes` to C_ℓ at `ell`; rows beyond the nodes are zero."""
    matrix = (ell[:, None] == nodes).astype(float)
    distinct_indices = find_distinct_indices(nodes, _MULTIPOLE_TOLERANCE)
    smooth_indices = distinct_indices[nodes[distinct_indices] >= _MIN_SMOOTH_ELL]
    is_interpolated = ~matrix.any(axis=1) & (ell > _MIN_SMOOTH_ELL) & (ell > nodes[0]) & (ell < nodes[-1])
    if is_interpolated.any() and len(smooth_indices) > _SPLINE_DEGREE:
        x, points = nodes[smooth_indices] + 0.5, ell[is_interpolated] + 0.5
        spline_matrix = build_spline_matrix(np.log(x), np.log(points))
        matrix[np.ix_(is_interpolated, smooth_indices)] = spline_matrix * np.sqrt(x / points[:, None])
    return matrix


def _compute_gauss_nodes(edges: NDArray) -> NDArray:
    return (edges[:-1, None] + np.diff(edges)[:, None] * [0.5 - GAUSS_OFFSET, 0.5 + GAUSS_OFFSET]).ravel()


def _merge_close_edges(edges: NDArray) -> NDArray:
    """Return `edges` sorted, with values that differ by a rounding error merged."""
    edges = np.sort(edges)
    return edges[np.append(np.diff(edges) > _MIN_RELATIVE_CELL_WIDTH * edges[1:], True)]


def build_spline_matrix(nodes: NDArray, points: NDArray) -> NDArray:
    """Return the matrix that maps values at `nodes` to their quintic spline at `points`."""
    return make_interp_spline(nodes, np.eye(len(nodes)), k=min(_SPLINE_DEGREE, len(nodes) - 1))(points)


def _distribute_nodes(x: NDArray, density: NDArray) -> NDArray:
    """Return nodes from x[0] to x[-1], at least `density` per unit of the evenly spaced `x`, with smooth spacing."""
    smoothing_width = min(_DENSITY_SMOOTHING / (x[1] - x[0]), len(x))
    density = gaussian_filter1d(maximum_filter1d(density, 2 * int(smoothing_width) + 1), smoothing_width)
    cumulative_count = cumulative_trapezoid(density, x, initial=0)
    return np.interp(
        np.linspace(0, cumulative_count[-1], max(_MIN_NODE_COUNT, int(cumulative_count[-1]) + 2)), cumulative_count, x
    )


def estimate_distance(z: NDArray | float) -> NDArray:
    """Return χ in Mpc/h to about 10%, which is enough for placing nodes."""
    return HUBBLE_DISTANCE * np.asarray(z) / (1 + 0.32 * z)


def _find_support(tracer: TracerModel) -> tuple[float, float]:
    """Return the redshifts between which the n(z) isn't negligible."""
    nonzero_indices = np.flatnonzero(
        tracer.has_free_amplitudes | (abs(tracer.nz) > _SUPPORT_THRESHOLD * tracer.nz.max())
    )
    return tracer.z[max(nonzero_indices[0] - 1, 0)], tracer.z[min(nonzero_indices[-1] + 1, len(tracer.z) - 1)]


def _compute_max_redshift(tracer: TracerModel) -> float:
    """Return the redshift that the grid must cover, with a margin for shifts beyond their priors."""
    max_z = _find_support(tracer)[1] + tracer.max_shift
    return _SHIFT_MARGIN_FACTOR * max_z + _SHIFT_MARGIN_Z if tracer.has_shift_or_stretch else max_z


def _find_signal_range(tracer: TracerModel) -> tuple[float, float]:
    """Return the redshift range that excludes `_NEGLIGIBLE_FRACTION` of the clustering signal at each end."""
    cumulative = cumulative_trapezoid(tracer.nz**2, tracer.z, initial=0)
    first, last = np.searchsorted(
        cumulative, np.array([_NEGLIGIBLE_FRACTION, 1 - _NEGLIGIBLE_FRACTION]) * cumulative[-1]
    )
    return tracer.z[first - 1], tracer.z[last]


def _list_used_multipoles(statistic: Statistic) -> NDArray:
    """Return the multipoles at which any data point has a non-negligible weight."""
    if not isinstance(statistic.matrix, np.ndarray):
        return statistic.effective_multipoles
    magnitude = abs(statistic.matrix)
    is_used = (magnitude > _WINDOW_THRESHOLD * magnitude.max(axis=1, keepdims=True)).any(axis=0)
    return statistic.multipoles[is_used].astype(float)


def _find_window_range(statistic: Statistic) -> tuple[float, float]:
    """Return the multipole range that contains `_WINDOW_QUANTILES` of every data point's weight."""
    if not isinstance(statistic.matrix, np.ndarray):
        return statistic.effective_multipoles.min(), statistic.effective_multipoles.max()
    cumulative = abs(statistic.matrix).cumsum(axis=1)
    first, last = ((cumulative >= level * cumulative[:, -1:]).argmax(axis=1) for level in _WINDOW_QUANTILES)
    return statistic.multipoles[first.min()], statistic.multipoles[last.max()]


def _refine_edges(edges: NDArray, tracer: TracerModel) -> NDArray:
    """Return `edges` with cells bisected, largest error first, until they resolve `tracer` at every shift."""
    lower, upper = _find_signal_range(tracer)
    step_count = int(np.ceil(_SHIFTS_PER_WIDTH * tracer.max_shift / (upper - lower)))
    for shift in np.linspace(-tracer.max_shift, tracer.max_shift, 2 * min(step_count, MAX_CELLS) + 1):
        shifted_tracer = replace(tracer, z=tracer.z + shift)
        while (errors := _compute_cell_errors(edges, shifted_tracer)).sum() > _MAX_UNRESOLVED[tracer.has_clustering]:
            is_bisected = errors > _BISECTION_THRESHOLD * errors.max()
            edges = np.sort(np.append(edges, (edges[:-1] + edges[1:])[is_bisected] / 2))
            if len(edges) > MAX_CELLS:
                raise InputError(
                    f"The n(z) with mean {tracer.mean_z:.3g} needs more than {MAX_CELLS} radial cells. "
                    "Smooth it, or narrow the priors on its shift and stretch."
                )
    return edges


def _compute_cell_errors(edges: NDArray, tracer: TracerModel) -> NDArray:
    """Return the fraction of ∫ n² dz that a linear fit in each cell omits; 1 above `_MAX_CELL_FRACTION`."""
    if np.trapezoid(tracer.nz * (tracer.z > 0), tracer.z) <= _NEGLIGIBLE_FRACTION * np.trapezoid(tracer.nz, tracer.z):
        return np.zeros(len(edges) - 1)  # the n(z) is shifted below z = 0
    node_fractions = compute_node_fractions([tracer], edges, {}).reshape(-1, 2)
    errors = compute_unresolved_square([tracer], edges, {})[0]
    square_integral = errors.sum() + 2 * ((node_fractions**2).sum(axis=1) / np.diff(edges)).sum()
    return np.where(
        node_fractions.sum(axis=1) > _MAX_CELL_FRACTION[tracer.has_clustering], 1.0, errors / square_integral
    )
