"""The non-Limber correction: α = exact − Limber, in linear theory.

α is a sum over pairs of term groups, each an amplitude × a radial kernel × a transfer function. A group's transfer
function is evaluated at its own redshift, and scaled to others by the background's growth factor. Both terms of α use
this approximation, so the remaining scale dependence of growth comes from the full Limber spectra.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.integrate import cumulative_trapezoid

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.pytrees import register_pytree
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid, interpolate_spectra
from heft_likelihoods.projection.fftlog import BesselKernel, BesselTransform, build_bessel_transform
from heft_likelihoods.projection.grids import RadialGrid, estimate_distance
from heft_likelihoods.projection.term_groups import TermGroupStack, build_radial_context, list_term_groups
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.parameters import Nuisances
from heft_likelihoods.tracers.terms import TracerTerm

# The fraction of an auto-spectrum that may lie beyond the highest k∥. Without clustering only a small term does.
_MAX_UNRESOLVED_CLUSTERING, _MAX_UNRESOLVED = 3e-4, 1e-2
_MIN_FREQUENCY, _MAX_FREQUENCY = 40.0, 12000.0
_DEFAULT_MEAN_Z = 4.0  # of a tracer without an n(z); the matter spectrum is evaluated at half of it
# Measured for an n(z) that is flat from z = 0, in the worst case: a j_ℓ(x)/x² term whose kernel follows the n(z).
_TRUNCATION_ERROR = 0.07
_ALIASING_REDSHIFT = 0.03  # the depth of the grid at which aliasing is as large as the spectrum
_MAX_OBSERVER_ERROR = 1e-3
_RANGE_EXTENSION = 100.0
# The default FFTLog range, in units of the distance to the nearest tracer.
_MIN_CHI, _MAX_K_FLOOR, _MAX_K_PER_ELL = 1e-3, 5000, 50
_DEFAULT_TILT, _INVERSE_X_TILT, _INVERSE_K_TILT = 1.1, 1.5, 0.5


@register_pytree("transform")
@dataclass(frozen=True, eq=False)
class NonLimberProjection:
    """α of some pairs of tracers at `ell`, as a function of a theory's spectra at `grid.nodes` and of the nuisances.

    Attributes:
        tracers: The tracers.
        grid: The radial grid.
        ell: The multipoles.
        stack: The term groups of all tracers.
        group_indices: The two groups of each pair's integrals, padded with −1: shape (2, pair_count, max_count).
        transform: The Bessel integrals of the groups.
    """

    tracers: tuple[TracerModel, ...]
    grid: RadialGrid
    ell: NDArray
    stack: TermGroupStack
    group_indices: NDArray
    transform: BesselTransform

    def compute_difference(self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> Array:
        """Return α, shape (pair_count, len(ell))."""
        exact, limber = self.compute_spectra(power_spectra, nuisances)
        return exact - limber

    def compute_spectra(self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> tuple[Array, Array]:
        """Return the exact and Limber's linear spectra, each of shape (pair_count, len(ell))."""
        amplitudes, (a, b) = self.compute_amplitudes(nuisances), self.group_indices
        products = (amplitudes[a] * amplitudes[b] * (a >= 0))[..., None]
        exact, limber = self.compute_integrals(power_spectra, nuisances)
        return (products * exact).sum(axis=1), (products * limber).sum(axis=1)

    def compute_amplitudes(self, nuisances: Nuisances) -> Array:
        """Return the factor on each group: its term's amplitude times its field's linear weight."""
        weights = self.stack.gather_rows(
            lambda terms: terms[0].field.compute_linear_weight(nuisances, len(self.tracers))
        )
        return self.stack.compute_amplitudes(nuisances) * weights

    def compute_integrals(self, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> tuple[Array, Array]:
        """Return the exact and Limber's integrals at unit amplitude, each (pair_count, max_count, len(ell))."""
        context = build_radial_context(self.tracers, self.grid, power_spectra.background, nuisances)
        ones = np.ones(context.bias_evolution.shape)
        growth = self.stack.gather_rows(lambda terms: ones * terms[0].field.compute_growth(context.background))
        kernels, power = self.stack.compute_kernels(context) * growth, self._compute_linear_power(power_spectra)
        chi, dchi = context.background.chi, self.grid.weights / context.background.hubble
        depth = dchi.sum()
        transfer = self._interpolate_transfer(power, self.transform.wavenumbers / depth) * depth**-1.5
        exact = self.transform.compute_spectra(kernels * dchi, chi / depth, dchi / depth, transfer)

        a, b = self.group_indices
        angular_factors = np.array([group.term.compute_angular_factor(self.ell) for group in self.stack.term_groups])
        products = kernels[a] * kernels[b]
        # Limber's full spectra include the part of a moving edge that the cells don't resolve, so α must remove it.
        has_moving_edge = np.array([self.tracers[group.tracer].has_moving_edge for group in self.stack.term_groups])
        if has_moving_edge.any():
            squares = self.stack.compute_unresolved_squares(context) * growth**2
            products += ((a == b) & has_moving_edge[a])[..., None] * squares[a]
        limber = self._compute_limber_integrals(power_spectra, products * dchi, power, angular_factors)
        return jnp.moveaxis(exact[:, a, b], 0, -1) * (angular_factors[a] * angular_factors[b]), limber

    def _compute_limber_integrals(
        self, power_spectra: PowerSpectrumGrid, kernel_products: Array, power: Array, angular_factors: NDArray
    ) -> Array:
        """Return the integrals in Limber's approximation, shape (pair_count, max_count, len(ell))."""
        chi = power_spectra.background.chi[:, None]
        factors = angular_factors * [
            group.term.bessel.compute_limber_factor(self.ell) for group in self.stack.term_groups
        ]
        fields = self._interpolate_transfer(power, (self.ell + 0.5) / chi) * factors[:, None] / chi
        a, b = self.group_indices
        weights = kernel_products @ self.grid.interpolation

        def add_node(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            weight, field = node
            return total + weight[..., None] * field[a] * field[b], None

        # As one sum over all nodes, XLA runs this up to 40 times slower.
        nodes = jnp.moveaxis(weights, -1, 0), fields.swapaxes(0, 1)
        return jax.lax.scan(jax.checkpoint(add_node), jnp.zeros((*a.shape, len(self.ell))), nodes)[0]

    def _compute_linear_power(self, power_spectra: PowerSpectrumGrid) -> Array:
        """Return each group's linear spectrum, shape (group_count, k)."""
        mean_z = np.array([tracer.mean_z if tracer.has_sources else _DEFAULT_MEAN_Z for tracer in self.tracers])

        def interpolate_at(z: NDArray, values: Array) -> Array:
            return self.grid.interpolation[abs(self.grid.z - z[:, None]).argmin(axis=1)] @ values

        return self.stack.gather_rows(
            lambda terms: terms[0].field.compute_linear_power(power_spectra, mean_z, interpolate_at)
        )

    def _interpolate_transfer(self, power: Array, k: Array) -> Array:
        """Return each group's transfer function at `k`."""
        flat_k = k.reshape(1, -1)
        values = jnp.sqrt(interpolate_spectra(power[None], flat_k)[:, 0])
        exponents = np.array([[_get_wavenumber_power(group.term)] for group in self.stack.term_groups])
        for exponent in set(exponents.ravel().tolist()) - {0}:
            values *= jnp.where(exponents == exponent, flat_k**exponent, 1.0)
        return values.reshape(-1, *k.shape)


def build_non_limber_projection(
    tracers: Sequence[TracerModel], pairs: Sequence[tuple[int, int]], grid: RadialGrid, ell: NDArray, *, rsd: bool
) -> NonLimberProjection:
    """Return α of the `pairs` of indices into `tracers`. `rsd` includes the terms that vanish under Limber.

    The grid must extend to last scattering if a tracer has no n(z).
    """
    term_groups = [
        group
        for index, tracer in enumerate(tracers)
        for group in list_term_groups(index, tracer)
        if not group.term.is_template and (rsd or not group.term.bessel.is_second_derivative)
    ]
    rows = [[row for row, group in enumerate(term_groups) if group.tracer == index] for index in range(len(tracers))]
    integrals = [list(product(rows[a], rows[b])) for a, b in pairs]
    group_indices = np.full((2, len(pairs), max(map(len, integrals))), -1)
    for pair, pair_integrals in enumerate(integrals):
        group_indices[:, pair, : len(pair_integrals)] = np.transpose(pair_integrals)

    source_tracers = [tracer for tracer in tracers if len(tracer.z)]
    min_mean_z = min([1.0, *(tracer.mean_z for tracer in source_tracers)])
    relative_chi = estimate_distance(min_mean_z) / estimate_distance(grid.edges[-1])
    max_frequency = max([_MIN_FREQUENCY, *(_compute_max_frequency(tracer, ell) for tracer in source_tracers)])
    min_chi = _MIN_CHI * relative_chi
    max_k = max(_MAX_K_PER_ELL * ell[-1], 2 * max_frequency, _MAX_K_FLOOR) / relative_chi
    if any(_estimate_observer_error(tracer, grid.edges[-1]) > _MAX_OBSERVER_ERROR for tracer in source_tracers):
        # Transforms decay only at k > ℓ / min_chi, so max_k grows by the square of the factor.
        min_chi, max_k = min_chi / _RANGE_EXTENSION, max_k * _RANGE_EXTENSION**2
    transform = build_bessel_transform(
        [_select_bessel_kernel(group.term) for group in term_groups], ell, min_chi, max_k, max_frequency
    )
    return NonLimberProjection(
        tuple(tracers), grid, ell, TermGroupStack(term_groups, len(tracers)), group_indices, transform
    )


def _get_wavenumber_power(term: TracerTerm) -> int:
    return term.wavenumber_power + term.field.linear_wavenumber_power


def _select_bessel_kernel(term: TracerTerm) -> BesselKernel:
    """Return the term's Bessel factor, with a tilt for which its integrals decay at both ends of k from ℓ = 0 on."""
    if term.bessel.power:
        tilt = _INVERSE_X_TILT
    else:
        tilt = _INVERSE_K_TILT if _get_wavenumber_power(term) < 0 else _DEFAULT_TILT
    return BesselKernel(tilt, term.bessel.power, term.bessel.is_second_derivative)


def _estimate_observer_error(tracer: TracerModel, max_redshift: float) -> float:
    """Estimate the relative error that the default FFTLog range leaves in the auto-spectrum of an n(z) with n(0) ≠ 0.

    The kernel is truncated near χ = 0, and its transform, which falls only as 1/k, wraps from the highest k to the
    lowest. On a shallow grid the lowest k is near the maximum of P(k), which amplifies that.
    """
    relative_amplitude = np.interp(0.01 * tracer.mean_z, tracer.z, tracer.nz, left=0) / tracer.nz.max()
    return relative_amplitude**2 * (_TRUNCATION_ERROR + (_ALIASING_REDSHIFT / max_redshift) ** 2)


def _compute_max_frequency(tracer: TracerModel, ell: NDArray) -> float:
    """Return the k∥χ below which nearly all of the tracer's signal lies at every `ell`, on a flat sky."""
    ln_chi_range, sample_count = 8.0, 2**16
    ln_chi = np.log(estimate_distance(tracer.z[-1])) + np.linspace(-ln_chi_range, 0, sample_count + 1)
    z = np.linspace(tracer.z[0], tracer.z[-1], sample_count)
    cumulative_counts = cumulative_trapezoid(np.interp(z, tracer.z, tracer.nz), z, initial=0)
    window = abs(np.fft.rfft(np.diff(np.interp(np.exp(ln_chi), estimate_distance(z), cumulative_counts)))) ** 2
    eta = 2 * np.pi / ln_chi_range * np.arange(len(window))
    k = np.hypot(eta, ell[[0, -1], None] + 0.5) / estimate_distance(tracer.mean_z)
    tail_power = np.cumsum((window * k / (1 + (k / 0.03) ** 1.55) ** 2)[:, ::-1], axis=1)[:, ::-1]  # approximate P(k)
    tail_fraction = (tail_power / tail_power[:, :1]).max(axis=0)
    if tracer.has_clustering and np.interp(_MAX_FREQUENCY, eta, tail_fraction) > 10 * _MAX_UNRESOLVED_CLUSTERING:
        raise InputError(
            f"The n(z) with mean {tracer.mean_z:.3g} is too narrow for exact spectra up to ell = {ell[-1]:g}. "
            "Widen it by the sources' redshift errors, or set `projection: limber`."
        )
    min_stretch = max(1 - tracer.max_shift / (3 * tracer.z_width), 0.5)  # if `max_shift` is all stretch
    tolerance = _MAX_UNRESOLVED_CLUSTERING if tracer.has_clustering else _MAX_UNRESOLVED
    return min(eta[(tail_fraction > tolerance).sum() - 1] / min_stretch, _MAX_FREQUENCY)
