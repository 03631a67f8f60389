"""Term groups: the terms of a tracer that differ only in their kernel, summed and stacked into arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.projection.grids import RadialGrid
from heft_likelihoods.tracers.model import TracerModel, interpolate_bias_tables
from heft_likelihoods.tracers.parameters import Nuisances
from heft_likelihoods.tracers.redshifts import compute_node_fractions, compute_unresolved_square
from heft_likelihoods.tracers.terms import RadialContext, TracerTerm

_PROBE_MULTIPOLES = np.array([0.0, 1.0, 2.0, 10.0, 1000.0])  # angular factors that agree here count as equal


class TermGroup(NamedTuple):
    """One factor of a projection integral: a tracer's index, and terms whose kernels are summed."""

    tracer: int
    terms: tuple[TracerTerm, ...]

    @property
    def term(self) -> TracerTerm:
        """The term whose field and factors the group has."""
        return self.terms[0]

    @property
    def kernel_group(self) -> "TermGroup":
        """The group whose kernel this one has."""
        return TermGroup(self.tracer, tuple(term.kernel_term for term in self.terms))


@dataclass(frozen=True, eq=False)
class TermGroupStack:
    """Computes one row for each of `term_groups`, with one array operation for each distinct term."""

    term_groups: Sequence[TermGroup]
    tracer_count: int

    def gather_rows(self, compute_rows: Callable[[tuple[TracerTerm, ...]], Array | NDArray]) -> Array:
        """Return each group's row of `compute_rows(group.terms)`, which has a row for every tracer."""
        distinct_terms = list(dict.fromkeys(group.terms for group in self.term_groups))
        rows = [distinct_terms.index(group.terms) * self.tracer_count + group.tracer for group in self.term_groups]
        return jnp.concatenate([compute_rows(terms) for terms in distinct_terms])[np.array(rows)]

    def compute_kernels(self, context: RadialContext) -> Array:
        """Return the kernels at unit amplitude, in h/Mpc, shape (group_count, node_count)."""
        zeros = np.zeros((self.tracer_count, 1))
        return self.gather_rows(lambda terms: sum((term.compute_kernel(context) for term in terms), start=zeros))

    def compute_unresolved_squares(self, context: RadialContext) -> Array:
        """Return what the square of each kernel misses between the nodes, shape (group_count, node_count)."""

        def compute_square(terms: tuple[TracerTerm, ...]) -> Array | NDArray:
            square = terms[0].compute_unresolved_square(context)
            return np.zeros(context.bias_evolution.shape) if square is None else square

        return self.gather_rows(compute_square)

    def compute_amplitudes(self, nuisances: Nuisances) -> Array:
        """Return the factor on each kernel, shape (group_count,)."""

        def compute_amplitude(terms: tuple[TracerTerm, ...]) -> Array | NDArray:
            amplitude = terms[0].compute_amplitude(nuisances, self.tracer_count)
            if amplitude is None:
                return np.ones(self.tracer_count)
            return amplitude if np.shape(amplitude) == (self.tracer_count,) else amplitude * np.ones(self.tracer_count)

        return self.gather_rows(compute_amplitude)


def list_term_groups(index: int, tracer: TracerModel) -> list[TermGroup]:
    """Return the groups of the tracer with `index`. A term with an amplitude or a template is a group of its own."""
    terms_by_key: dict[object, list[TracerTerm]] = {}
    for term in tracer.terms:
        is_separate = term.is_template or term.is_clustering or term.compute_amplitude({}, 1) is not None
        angular_factor = tuple(term.compute_angular_factor(_PROBE_MULTIPOLES))
        key = term if is_separate else (term.field, term.bessel, term.wavenumber_power, angular_factor)
        terms_by_key.setdefault(key, []).append(term)
    return [TermGroup(index, tuple(terms)) for terms in terms_by_key.values()]


def build_radial_context(
    tracers: Sequence[TracerModel], grid: RadialGrid, background: Background, nuisances: Nuisances
) -> RadialContext:
    """Return the inputs of the kernels at `grid.z`, given the `background` at `grid.nodes`."""
    unresolved_square = compute_unresolved_square(tracers, grid.edges, nuisances) / np.diff(grid.edges)
    return RadialContext(
        z=grid.z,
        background=_interpolate_background(background, grid),
        nuisances=nuisances,
        node_fractions=compute_node_fractions(tracers, grid.edges, nuisances),
        node_weights=grid.weights,
        unresolved_square=unresolved_square.repeat(2, axis=1),
        bias_evolution=interpolate_bias_tables(tracers, grid.z),
    )


def _interpolate_background(background: Background, grid: RadialGrid) -> Background:
    """Return `background` at the Gauss nodes, interpolated after dividing by its power laws at both ends."""

    def interpolate_detrended(values: Array, compute_trend: Callable[[NDArray], NDArray]) -> Array:
        return (grid.interpolation * compute_trend(grid.z)[:, None] / compute_trend(grid.nodes)) @ values

    return replace(
        background,
        z=jnp.asarray(grid.z),
        chi=interpolate_detrended(background.chi, lambda z: z / (1 + 0.3 * z)),
        hubble=interpolate_detrended(background.hubble, lambda z: (1 + z) ** 1.5),
        growth=interpolate_detrended(background.growth, lambda z: 1 / (1 + z)),
        growth_rate=interpolate_detrended(background.growth_rate, np.ones_like),
    )
