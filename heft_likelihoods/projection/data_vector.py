"""The model of a data vector: projected spectra, mapped by each statistic's matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.pytrees import register_pytree
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.projection.grids import (
    RadialGrid,
    build_multipole_interpolation,
    build_radial_grid,
    build_spline_matrix,
    select_multipole_nodes,
)
from heft_likelihoods.projection.limber import LimberProjection, build_limber_projection
from heft_likelihoods.projection.non_limber import NonLimberProjection, build_non_limber_projection
from heft_likelihoods.statistics.base import Statistic
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.modifiers import PowerModifier
from heft_likelihoods.tracers.parameters import Nuisance, Nuisances

TAPER_RATIO = 1.5
"""The factor in ℓ over which the non-Limber correction is tapered to zero."""


@register_pytree("matrices", "entry_indices", "templates", "non_limber", "non_limber_matrix")
@dataclass(frozen=True, eq=False)
class DataVectorModel:
    """A data vector as a function of a theory's spectra at `grid.nodes` and of the nuisances.

    Its columns are the signal, and then the derivative with respect to each of `amplitudes`.

    Attributes:
        pairs: The indices of each statistic's two tracers.
        limber: The spectra in Limber's approximation.
        amplitudes: The parameters in which the data vector is linear.
        matrices: The map from each of `limber.rows` to its statistic, shape (row_count, max_size, len(ell)).
        entry_indices: Each entry's index among the mapped rows, or their count for zero: (point_count, column_count).
        templates: The statistics' own templates, of the same shape.
        is_nonzero: Which entries may differ from zero, of the same shape.
        pair_indices: The index into `pairs` of each data point.
        non_limber: The non-Limber correction, at the lowest multipoles of `ell`.
        non_limber_matrix: The tapered map from the correction to the data points.
        transition_ell: The ℓ above which the correction is tapered.
    """

    pairs: tuple[tuple[int, int], ...]
    limber: LimberProjection
    amplitudes: tuple[Nuisance, ...]
    matrices: NDArray
    entry_indices: NDArray
    templates: NDArray
    is_nonzero: NDArray
    pair_indices: NDArray
    non_limber: NonLimberProjection | None = None
    non_limber_matrix: NDArray | None = None
    transition_ell: float = np.inf

    @property
    def tracers(self) -> tuple[TracerModel, ...]:
        """The tracers."""
        return self.limber.tracers

    @property
    def grid(self) -> RadialGrid:
        """The radial grid."""
        return self.limber.grid

    @property
    def ell(self) -> NDArray:
        """The multipoles at which spectra are computed."""
        return self.limber.ell

    def __call__(self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances, min_k: NDArray | None = None) -> Array:
        """Return the columns, shape (point_count, column_count). `min_k` is as in `LimberProjection`."""
        rows = self.limber.compute_spectra(power_spectra, nuisances, min_k)
        columns = jnp.append(jnp.einsum("rbl,rl->rb", self.matrices, rows), 0.0)[self.entry_indices] + self.templates
        if self.non_limber:
            alpha = self.non_limber.compute_difference(power_spectra, nuisances)
            columns = columns.at[:, 0].add(self.apply_taper(alpha))
        return columns

    def add_non_limber(self, transition_ell: float = np.inf, *, rsd: bool = True) -> "DataVectorModel":
        """Return this model with exact linear spectra up to ℓ = `transition_ell`.

        `rsd` includes the terms that vanish in Limber's approximation.
        """
        ell = self.ell[: max(1, np.searchsorted(self.ell, TAPER_RATIO * transition_ell))]
        non_limber = build_non_limber_projection(self.tracers, self.pairs, self.grid, ell, rsd=rsd)
        matrix = self._build_tapered_matrix(transition_ell, len(ell))
        return replace(self, non_limber=non_limber, non_limber_matrix=matrix, transition_ell=transition_ell)

    def apply_taper(self, alpha: Any, transition_ell: float | None = None) -> Any:
        """Return the data points of the spectra `alpha`, tapered above `transition_ell` (default: the model's).

        `alpha` has the shape (pair_count, ..., count), for the first `count` of `ell`.
        """
        matrix: Any = (
            self.non_limber_matrix
            if transition_ell is None
            else self._build_tapered_matrix(transition_ell, alpha.shape[-1])
        )
        return (alpha[self.pair_indices] * matrix.reshape(len(matrix), *[1] * (alpha.ndim - 2), -1)).sum(axis=-1)

    def remove_interpolation(self) -> "DataVectorModel":
        """Return this model with spectra at every Gauss node, where sharp cuts in k are accurate."""
        return replace(self, limber=replace(self.limber, grid=self.grid.remove_interpolation()))

    def _build_tapered_matrix(self, transition_ell: float, multipole_count: int) -> NDArray:
        """Return the tapered map from the lowest `multipole_count` multipoles to the data points."""
        matrix = self.matrices.reshape(-1, len(self.ell))[self.entry_indices[:, 0], :multipole_count]
        position = np.log(np.clip(self.ell[:multipole_count] / transition_ell, 1, TAPER_RATIO)) / np.log(TAPER_RATIO)
        return matrix * np.cos(np.pi / 2 * position) ** 2


def build_data_vector_model(
    tracers: Mapping[str, TracerModel],
    statistics: Sequence[Statistic],
    modifiers: Sequence[PowerModifier] = (),
    *,
    has_exact_grid: bool = False,
) -> DataVectorModel:
    """Return the model of `statistics` in Limber's approximation.

    Args:
        tracers: The tracers by name.
        statistics: The parts of the data vector, in order.
        modifiers: The changes to the 3D spectra.
        has_exact_grid: Whether to use the grid that `add_non_limber` needs. It is finer, and extends beyond the
            sources if a tracer without an n(z) then correlates with them.
    """
    names, models = list(tracers), tuple(tracers.values())
    pairs = tuple((names.index(statistic.tracers[0]), names.index(statistic.tracers[1])) for statistic in statistics)
    sourceless_indices = {index for index, model in enumerate(models) if not model.has_sources}
    has_sourceless_pair = any(set(pair) <= sourceless_indices for pair in pairs)
    grid = build_radial_grid(models, has_sourceless_pair or (has_exact_grid and bool(sourceless_indices)))
    ell = select_multipole_nodes(models, statistics)
    limber = build_limber_projection(models, pairs, modifiers, _halve_cells(grid) if has_exact_grid else grid, ell)

    row_amplitudes = [row.amplitude and Nuisance(row.amplitude[0], (names[row.amplitude[1]],)) for row in limber.rows]
    statistic_templates = [
        (pair, Nuisance(spec, statistic.tracers), template)
        for pair, statistic in enumerate(statistics)
        if not statistic.templates_need_clustering or all(tracers[name].has_clustering for name in statistic.tracers)
        for spec, template in statistic.compute_templates().items()
    ]
    columns = list(dict.fromkeys([None, *row_amplitudes, *(nuisance for _, nuisance, _ in statistic_templates)]))

    sizes = [statistic.size for statistic in statistics]
    pair_indices, max_size = np.repeat(np.arange(len(sizes)), sizes), max(sizes)
    node_matrices = _build_node_matrices(tracers, statistics, ell)
    matrices = np.zeros((len(limber.rows), max_size, len(ell)))
    entry_indices = np.full((sum(sizes), len(columns)), len(limber.rows) * max_size, dtype=np.int32)
    for index, (row, amplitude) in enumerate(zip(limber.rows, row_amplitudes, strict=True)):
        matrices[index, : sizes[row.pair]] = node_matrices[row.pair]
        row_entries = index * max_size + np.arange(sizes[row.pair])
        entry_indices[pair_indices == row.pair, columns.index(amplitude)] = row_entries
    templates = np.zeros(entry_indices.shape)
    for pair, nuisance, template in statistic_templates:
        templates[pair_indices == pair, columns.index(nuisance)] = template
    return DataVectorModel(
        pairs=pairs,
        limber=limber,
        amplitudes=tuple(filter(None, columns)),
        matrices=matrices,
        entry_indices=entry_indices,
        templates=templates,
        is_nonzero=(entry_indices < len(limber.rows) * max_size) | (templates != 0),
        pair_indices=pair_indices,
    )


def _halve_cells(grid: RadialGrid) -> RadialGrid:
    """Return `grid` with every cell bisected, and the same `nodes`."""
    refined_grid = replace(grid, edges=np.sort(np.append(grid.edges, (grid.edges[1:] + grid.edges[:-1]) / 2)))
    return replace(
        refined_grid,
        interpolation=build_spline_matrix(np.log(grid.nodes), np.log(refined_grid.z.clip(min=grid.nodes[0]))),
    )


def _build_node_matrices(
    tracers: Mapping[str, TracerModel], statistics: Sequence[Statistic], nodes: NDArray
) -> list[NDArray]:
    """Return each statistic's map from C_ℓ at `nodes` to its data points, with the tracers' beams."""
    all_multipoles = np.unique(np.concatenate([statistic.multipoles for statistic in statistics])).astype(float)
    interpolation = build_multipole_interpolation(nodes, all_multipoles)
    matrices = []
    for statistic in statistics:
        beams = [np.interp(statistic.multipoles, *beam) for name in statistic.tracers if (beam := tracers[name].beam)]
        rows = interpolation[np.searchsorted(all_multipoles, statistic.multipoles)]
        matrices.append((statistic.matrix * np.prod(beams, axis=0)) @ rows)
    return matrices
