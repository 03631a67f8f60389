"""Angular spectra in Limber's approximation.

A spectrum is a sum of integrals ∫ dχ W_a W_b P_ab((ℓ + ½)/χ, z) / χ², one for each pair of term groups.
Initialisation lists the integrals, and an evaluation computes them all at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid, get_pair_index, interpolate_spectra
from heft_likelihoods.projection.grids import RadialGrid
from heft_likelihoods.projection.term_groups import TermGroup, TermGroupStack, build_radial_context, list_term_groups
from heft_likelihoods.tracers.fields import MATTER, Field
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.modifiers import PowerModifier
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec
from heft_likelihoods.tracers.terms import TracerTerm

GroupPair = tuple[TermGroup, TermGroup]


class OutputRow(NamedTuple):
    """One output: a pair's signal, or its derivative with respect to a linear parameter of one of its tracers."""

    pair: int
    amplitude: tuple[ParameterSpec, int] | None


@dataclass(frozen=True, eq=False)
class LimberProjection:
    """The spectra `rows` at `ell`, as a function of a theory's spectra at `grid.nodes` and of the nuisances.

    Attributes:
        tracers: The tracers.
        modifiers: The changes to the 3D spectra, in the order in which they are applied.
        grid: The radial grid.
        ell: The multipoles.
        rows: The outputs.
        batches: The integrals, in batches that share their basis spectra.
        integral_indices: The integrals of each row, padded with their count: shape (row_count, max_count).
    """

    tracers: tuple[TracerModel, ...]
    modifiers: Sequence[PowerModifier]
    grid: RadialGrid
    ell: NDArray
    rows: list[OutputRow]
    batches: list[list[GroupPair]]
    integral_indices: NDArray

    @property
    def integrals(self) -> list[GroupPair]:
        """The two term groups of every integral."""
        return [term_groups for batch in self.batches for term_groups in batch]

    def compute_spectra(
        self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances, min_k: NDArray | None = None
    ) -> Array:
        """Return `rows`, shape (row_count, len(ell)).

        Args:
            power_spectra: The theory's spectra.
            nuisances: The values of the nuisance parameters.
            min_k: If given, only wavenumbers above it contribute. Shape (integral_count, len(grid.nodes)), in h/Mpc.
        """
        k = (self.ell + 0.5) / power_spectra.background.chi[:, None]
        weights = self._compute_radial_weights(power_spectra, nuisances)
        columns, coefficients = zip(
            *(self._compute_coefficients(batch, power_spectra, nuisances) for batch in self.batches), strict=True
        )
        basis_spectra = interpolate_spectra(power_spectra.basis[:, : 1 + max(map(max, columns))], k)

        spectra, batch_offsets = [], np.cumsum([0, *map(len, self.batches)])
        for index, batch in enumerate(self.batches):
            integrals = slice(batch_offsets[index], batch_offsets[index + 1])
            power = self._modify_spectra(
                basis_spectra[columns[index]].astype(float), columns[index], k, power_spectra, nuisances
            )
            for field in (group.term.field for group in batch[0] if group.term.field.has_transfer):
                power *= field.compute_transfer(power_spectra, k)
            factors = coefficients[index] * weights[integrals, None]
            if min_k is None:
                # Fused with its left factor, this product takes four times as long.
                spectra.append(jnp.tensordot(jax.lax.optimization_barrier(factors), power, 2))
            else:
                spectra.append(
                    (jnp.einsum("tbz,bzl->tzl", factors, power) * (k > min_k[integrals, :, None])).sum(axis=1)
                )
        angular_factors = np.array(
            [_compute_ell_factor(a.term, self.ell) * _compute_ell_factor(b.term, self.ell) for a, b in self.integrals]
        )
        return jnp.pad(jnp.concatenate(spectra) * angular_factors, ((0, 1), (0, 0)))[self.integral_indices].sum(axis=1)

    def _compute_radial_weights(self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> Array:
        """Return W_a W_b dχ / χ^(2 + n) of each integral on `grid.nodes`, where k^n is its power of the wavenumber."""
        integrals = self.integrals
        context = build_radial_context(self.tracers, self.grid, power_spectra.background, nuisances)
        kernel_groups = list(dict.fromkeys(group.kernel_group for group in chain.from_iterable(integrals)))
        indices = {group: index for index, group in enumerate(kernel_groups)}
        stack = TermGroupStack(kernel_groups, len(self.tracers))
        kernels = stack.compute_kernels(context) * stack.compute_amplitudes(nuisances)[:, None]

        kernel_pairs = [sorted(indices[group.kernel_group] for group in term_groups) for term_groups in integrals]
        distinct_pairs, pair_indices = np.unique(kernel_pairs, axis=0, return_inverse=True)
        left, right = distinct_pairs.T
        products = kernels[left] * kernels[right]
        if any(group.term.is_clustering for group in indices):
            products += (left == right)[:, None] * stack.compute_unresolved_squares(context)[left]
        products *= self.grid.weights / context.background.hubble
        powers, power_indices = np.unique(
            [a.term.wavenumber_power + b.term.wavenumber_power for a, b in integrals], return_inverse=True
        )
        distance_factors = jnp.stack([power_spectra.background.chi ** -(2 + int(power)) for power in powers])
        return (products @ self.grid.interpolation)[pair_indices.ravel()] * distance_factors[power_indices]

    def _compute_coefficients(
        self, batch: Sequence[GroupPair], power_spectra: PowerSpectrumGrid, nuisances: Nuisances
    ) -> tuple[NDArray, Array]:
        """Return the basis spectra that `batch` uses, and its coefficients: shape (integral, spectrum, 1 or z)."""
        tracer_count, basis_fields = len(self.tracers), power_spectra.fields
        fields = list(dict.fromkeys(group.term.field for term_groups in batch for group in term_groups))
        field_weights = [field.compute_weights(nuisances, tracer_count, self.grid.nodes) for field in fields]
        zeros = np.zeros(tracer_count)
        weight_arrays = [
            weights.get(name, zeros).reshape(tracer_count, -1) for weights in field_weights for name in basis_fields
        ]
        weights = jnp.stack(jnp.broadcast_arrays(*weight_arrays), axis=1).reshape(
            tracer_count, len(fields), len(basis_fields), -1
        )
        is_weighted = np.array([[name in weights for name in basis_fields] for weights in field_weights])

        tracer_indices = np.array([[group.tracer for group in term_groups] for term_groups in batch]).T
        a, b = np.array([[fields.index(group.term.field) for group in term_groups] for term_groups in batch]).T
        i, j = np.tril_indices(len(basis_fields))
        is_used = (is_weighted[a][:, i] & is_weighted[b][:, j]) | (is_weighted[a][:, j] & is_weighted[b][:, i])
        columns = np.flatnonzero(is_used.any(axis=0))
        i, j, left, right = i[columns], j[columns], weights[tracer_indices[0], a], weights[tracer_indices[1], b]
        return columns, left[:, i] * right[:, j] + (i != j)[:, None] * left[:, j] * right[:, i]

    def _modify_spectra(
        self, power: Array, columns: NDArray, k: Array, power_spectra: PowerSpectrumGrid, nuisances: Nuisances
    ) -> Array:
        """Return the basis spectra `power`, whose indices are `columns`, after every active modifier."""
        for modifier in self.modifiers:
            if modifier.is_active(nuisances) and set(modifier.basis_pair) <= set(power_spectra.fields):
                pair_index = get_pair_index(*map(power_spectra.fields.index, modifier.basis_pair))
                for row in np.flatnonzero(columns == pair_index):
                    modified_power = modifier.modify_power(
                        power[row], k, power_spectra, modifier.complete_nuisances(nuisances)
                    )
                    power = jnp.concatenate([power[:row], modified_power[None], power[row + 1 :]])
        return power


def build_limber_projection(
    tracers: Sequence[TracerModel],
    pairs: Sequence[tuple[int, int]],
    modifiers: Sequence[PowerModifier],
    grid: RadialGrid,
    ell: NDArray,
) -> LimberProjection:
    """Return the projection of the `pairs` of indices into `tracers`."""
    term_groups = [
        [group for group in list_term_groups(index, tracer) if not group.term.bessel.is_second_derivative]
        for index, tracer in enumerate(tracers)
    ]
    ranks = {group: rank for rank, group in enumerate(chain.from_iterable(term_groups))}
    row_integrals: dict[OutputRow, list[GroupPair]] = {}
    for pair, (first, second) in enumerate(pairs):
        for a, b in product(term_groups[first], term_groups[second]):
            for amplitude in _list_amplitudes(a, b):
                integral = (a, b) if ranks[a] <= ranks[b] else (b, a)
                row_integrals.setdefault(OutputRow(pair, amplitude), []).append(integral)
    batches: dict[object, list[GroupPair]] = {}
    for integral in dict.fromkeys(integral for integrals in row_integrals.values() for integral in integrals):
        batches.setdefault(_get_batch_key([group.term.field for group in integral]), []).append(integral)
    indices = {integral: index for index, integral in enumerate(chain.from_iterable(batches.values()))}
    integral_indices = np.full((len(row_integrals), max(map(len, row_integrals.values()))), len(indices))
    for row, integrals in zip(integral_indices, row_integrals.values(), strict=True):
        row[: len(integrals)] = [indices[integral] for integral in integrals]
    return LimberProjection(
        tracers=tuple(tracers),
        modifiers=modifiers,
        grid=grid,
        ell=ell,
        rows=list(row_integrals),
        batches=list(batches.values()),
        integral_indices=integral_indices,
    )


def _list_amplitudes(a: TermGroup, b: TermGroup) -> list[tuple[ParameterSpec, int] | None]:
    """Return the rows that a pair of groups adds to: None for the signal, else a linear parameter and its tracer."""
    if not (a.term.is_template or b.term.is_template):
        return [None]
    template, other = (a, b) if a.term.is_template else (b, a)
    if other.term.is_template:
        return []
    return [(spec, template.tracer) for spec in template.term.list_amplitudes(other.term)]


def _get_batch_key(fields: Sequence[Field]) -> tuple[int, tuple[int, ...]]:
    """Return a key that is equal for integrals with the same transfer factors and similar basis spectra."""
    return fields.count(MATTER), tuple(sorted(id(field) for field in fields if field.has_transfer))


def _compute_ell_factor(term: TracerTerm, ell: NDArray) -> NDArray:
    """Return all of a term's dependence on ℓ: its k^n splits into (ℓ + ½)^n and a factor at each node."""
    return (
        term.compute_angular_factor(ell) * term.bessel.compute_limber_factor(ell) * (ell + 0.5) ** term.wavenumber_power
    )
