"""Limber's spectra plus α = exact − Limber (Martinelli et al. 2022), expanded about one point.

α is a sum of terms, each a product of two amplitudes (linear bias, 5s − 2, fNL) and a spectrum. The amplitudes stay
exact. Each spectrum is a magnitude, the geometric mean of the auto-spectra of its two term groups, times a
shape that may cross zero; the shape and the logarithm of the magnitude are expanded to first order. That is exact in
As, and nearly so in ns, which on the largest scales changes the fNL terms by factors of several. The cosmology of an
evaluation is fitted to the logarithm of its power spectrum grid by least squares, so any theory can supply it.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.pytrees import register_pytree
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.limber_correction.camb_counts import compute_camb_excess
from heft_likelihoods.likelihood.parameter_map import ParameterMap
from heft_likelihoods.likelihood.projection_choice import build_exact_model
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.projection.non_limber import NonLimberProjection

log = logging.getLogger("heft_likelihoods")

# Changes in `PARAMETER_NAMES` of comparable effect.
_COSMOLOGY_STEPS = np.array([5.0, 2e-3, 1e-2, 2e-10, 0.03, 0.1, 0.1, 0.3])
_IS_FEATURE_WAVENUMBER = (WAVENUMBERS > 1e-3) & (WAVENUMBERS < 1)
_BACKGROUND_WEIGHT = 10.0  # compensates for there being many more wavenumbers than distances
_FEATURE_REDSHIFT_COUNT = 4
_CMB_LENSING_REDSHIFT = 2.0  # replaces the mean redshifts if no tracer has an n(z)
_FEATURE_RCOND = 1e-4


@register_pytree("spectra", "slopes", "mode_slopes")
@dataclass(frozen=True, eq=False)
class Correction:
    """α at each data point, as a function of the arguments of `Likelihood.predict_data`."""

    non_limber: NonLimberProjection
    parameter_map: ParameterMap
    redshift_indices: NDArray  # the grid's redshifts that enter the features
    features: NDArray  # at the expansion point
    cosmology_matrix: NDArray  # (8, feature_count): maps changes in the features to multiples of `_COSMOLOGY_STEPS`
    values: NDArray  # at the expansion point
    magnitude_slopes: NDArray  # (group_count, ell_count, 8): the derivatives of each group's ln √C_ℓ
    group_indices: NDArray  # (2, group, point): the flat index of each tracer's groups into (group_count, ell_count)
    spectra: NDArray  # (group, group, point), at the expansion point
    value_indices: NDArray  # (max value count, point): the entries of `values` on which each data point depends
    slopes: NDArray  # (8 + max value count, group, group, point), at fixed magnitude; float32 for speed
    active_modes: NDArray  # the indices of the modes on which the spectra depend
    mode_slopes: NDArray  # (len(active_modes), group, group, point)
    excess: NDArray  # (point,): the reference minus the exact spectra

    def __call__(self, power_grid: PowerSpectrumGrid, values: Array, modes: Array | None) -> Array:
        cosmology = self.cosmology_matrix @ (_compute_features(power_grid, self.redshift_indices) - self.features)
        offsets = [*cosmology.astype(np.float32), *(values - self.values).astype(np.float32)[self.value_indices]]
        # XLA fuses these sums into one loop over the data points; as contractions they take several times as long.
        spectra = jnp.asarray(self.spectra) + sum(x * slope for x, slope in zip(offsets, self.slopes, strict=True))
        if modes is not None:
            spectra += jnp.tensordot(modes[self.active_modes], self.mode_slopes, 1)
        amplitudes = self.non_limber.compute_amplitudes(self.parameter_map.compute_nuisances(values, modes))
        magnitudes = amplitudes[:, None] * jnp.exp(self.magnitude_slopes @ cosmology)
        first, second = magnitudes.ravel().at[self.group_indices].get(mode="promise_in_bounds")
        return sum(first * sum((spectra * second).swapaxes(0, 1))) + jnp.asarray(self.excess)


class Debiaser:
    """Computes the correction of a likelihood in Limber's approximation, about any expansion point."""

    def __init__(self, likelihood_spec: LikelihoodSpec, limber_likelihood: Likelihood) -> None:
        data_model, chi2 = build_exact_model(likelihood_spec, limber_likelihood)
        log.info("projection: debiased. Limber's error has chi2 = %.3g.", chi2)
        assert data_model.non_limber is not None
        self.likelihood_spec, self.limber_likelihood = likelihood_spec, limber_likelihood
        self.data_vector_model, self.non_limber = data_model, data_model.non_limber
        mean_redshifts = [tracer.mean_z for tracer in data_model.tracers if tracer.has_sources]
        mean_redshifts = mean_redshifts or [_CMB_LENSING_REDSHIFT]
        feature_redshifts = np.linspace(min(mean_redshifts) / 2, max(mean_redshifts), _FEATURE_REDSHIFT_COUNT)
        self._redshift_indices = abs(limber_likelihood.z - feature_redshifts[:, None]).argmin(axis=1)
        self._pair_groups = _list_tracer_groups(self.non_limber)[np.transpose(data_model.pairs)]
        self._compiled_jvp = compile_function(Partial(self._compute_jvp, data_model))

    def compute_excess(self, point: ParameterPoint) -> NDArray:
        """Return the data vector of the option `reference` minus the exact one, at `point`."""
        if self.likelihood_spec.options.reference != "camb":
            return np.zeros(len(self.limber_likelihood.data.values))
        parameter_map, spec = self.limber_likelihood.parameter_map, self.likelihood_spec
        nuisances = parameter_map.compute_nuisances(point.stack_values(parameter_map))
        return compute_camb_excess(self.data_vector_model, spec.model, point.cosmology, nuisances, spec.options.rsd)

    def build_corrected_likelihood(self, point: ParameterPoint, excess: NDArray) -> Likelihood:
        """Return the likelihood with α expanded about `point`, plus the constant `excess`."""
        parameter_map = self.limber_likelihood.parameter_map
        values = point.stack_values(parameter_map)
        x = np.concatenate(
            [[getattr(point.cosmology, name) for name in PARAMETER_NAMES], values, np.zeros(parameter_map.mode_count)]
        )
        is_active = self._find_active_inputs(x)
        directions = np.diag(np.append(_COSMOLOGY_STEPS, is_active))[np.append(_COSMOLOGY_STEPS > 0, is_active)]
        results = [self._compiled_jvp(x, direction) for direction in directions]
        spectra, auto_spectra, features = results[0][0]
        slopes, auto_slopes, response = map(np.array, zip(*(tangent for _, tangent in results), strict=True))
        active_values, active_modes = map(np.flatnonzero, np.split(is_active, [len(values)]))
        cosmology_slopes, value_slopes, mode_slopes = np.split(
            slopes, np.cumsum([len(PARAMETER_NAMES), len(active_values)])
        )

        magnitude_slopes = auto_slopes[: len(PARAMETER_NAMES)] / np.where(auto_spectra > 0, 2 * auto_spectra, np.inf)
        group_indices = self._compute_group_indices()
        first, second = magnitude_slopes.reshape(len(PARAMETER_NAMES), -1)[:, group_indices].swapaxes(0, 1)
        cosmology_slopes -= spectra * (first[:, :, None] + second[:, None])
        value_indices, value_slopes = _compress_slopes(value_slopes)
        weights = np.where(np.arange(len(features)) <= 3 * len(self._redshift_indices), _BACKGROUND_WEIGHT, 1.0)
        cosmology_matrix = (
            np.linalg.pinv((weights * response[: len(PARAMETER_NAMES)]).T, rcond=_FEATURE_RCOND) * weights
        )
        correction = Correction(
            non_limber=self.non_limber,
            parameter_map=parameter_map,
            redshift_indices=self._redshift_indices,
            features=features,
            cosmology_matrix=cosmology_matrix,
            values=values,
            magnitude_slopes=np.moveaxis(magnitude_slopes, 0, -1),
            group_indices=group_indices,
            spectra=spectra,
            value_indices=active_values[value_indices],
            slopes=np.concatenate([cosmology_slopes, value_slopes], dtype=np.float32),
            active_modes=active_modes,
            mode_slopes=mode_slopes,
            excess=excess,
        )
        return replace(self.limber_likelihood, correction=correction)

    def _find_active_inputs(self, x: NDArray) -> NDArray:
        """Return a mask of the values and modes whose nuisance gives the terms a non-zero derivative at `x`."""
        is_active = np.zeros(len(x) - len(PARAMETER_NAMES), dtype=bool)
        # Along a random direction, the derivatives of a nuisance's parameters don't cancel.
        weights = np.random.default_rng(0).uniform(1, 2, len(is_active))
        for affine_map in self.limber_likelihood.parameter_map.affine_maps.values():
            is_input = np.hstack([affine_map.value_jacobian, affine_map.mode_jacobian]).any(axis=0)
            if is_input.any():
                _, (slopes, _, _) = self._compiled_jvp(x, np.append(np.zeros(len(PARAMETER_NAMES)), weights * is_input))
                is_active |= is_input & slopes.any()
        return is_active

    def _compute_group_indices(self) -> NDArray:
        """Return `Correction.group_indices`, at the ℓ node nearest to each data point."""
        ell = np.concatenate([spectrum.effective_multipoles for spectrum in self.limber_likelihood.data.spectra])
        node = abs(np.log1p(self.non_limber.ell) - np.log1p(ell[:, None])).argmin(axis=1)
        groups = self._pair_groups[:, self.data_vector_model.pair_indices].clip(min=0).swapaxes(1, 2)
        return (groups * len(self.non_limber.ell) + node).astype(np.int32)

    def _compute_jvp(self, data_model: DataVectorModel, x: Array, direction: Array) -> Any:
        return jax.jvp(partial(self._compute_terms, data_model), (x,), (direction,))

    def _compute_terms(self, data_model: DataVectorModel, x: Array) -> tuple[Array, Array, Array]:
        """Return each data point's terms of α at unit amplitude, the groups' auto-spectra, and the grid's features."""
        model, parameter_map = self.likelihood_spec.model, self.limber_likelihood.parameter_map
        cosmology = Cosmology(*x[: len(PARAMETER_NAMES)])
        values, modes = jnp.split(x[len(PARAMETER_NAMES) :], [len(parameter_map.names)])
        # Each pair has a row with every combination of its two tracers' groups. The auto-spectra come last.
        cross_groups = np.array(np.broadcast_arrays(self._pair_groups[0][..., None], self._pair_groups[1][:, None]))
        group_count, (_, pair_count, width, _) = len(self.non_limber.stack.term_groups), cross_groups.shape
        auto_groups = np.resize(np.arange(group_count), (math.ceil(group_count / width**2), width**2))
        assert data_model.non_limber is not None
        terms = replace(
            data_model.non_limber,
            group_indices=np.concatenate([cross_groups.reshape(2, pair_count, -1), [auto_groups, auto_groups]], axis=1),
        )
        exact_integrals, limber_integrals = terms.compute_integrals(
            model.compute_power_spectra(cosmology, self.data_vector_model.grid.nodes),
            parameter_map.compute_nuisances(values, modes),
        )
        alpha = (exact_integrals - limber_integrals)[:pair_count].reshape(pair_count, width, width, -1)
        alpha = alpha * (cross_groups.min(axis=0) >= 0)[..., None]
        auto_spectra = exact_integrals[pair_count:].reshape(auto_groups.size, -1)[:group_count]
        feature_grid = model.compute_power_spectra(cosmology, self.limber_likelihood.z[self._redshift_indices])
        return (
            jnp.moveaxis(data_model.apply_taper(alpha), 0, -1),
            auto_spectra,
            _compute_features(feature_grid, np.arange(len(self._redshift_indices))),
        )


def _list_tracer_groups(non_limber: NonLimberProjection) -> NDArray:
    """Return the indices of each tracer's groups, padded with −1."""
    groups_by_tracer = [
        [row for row, group in enumerate(non_limber.stack.term_groups) if group.tracer == index]
        for index in range(len(non_limber.tracers))
    ]
    return np.transpose(list(zip_longest(*groups_by_tracer, fillvalue=-1)))


def _compress_slopes(slopes: NDArray) -> tuple[NDArray, NDArray]:
    """Return the indices of each data point's non-zero `slopes` (value, group, group, point), and those slopes."""
    is_used = slopes.any(axis=(1, 2))
    value_indices = np.argsort(~is_used, axis=0, kind="stable")[: is_used.sum(axis=0).max()]
    return value_indices, np.take_along_axis(slopes, value_indices[:, None, None], axis=0)


def _compute_features(power_grid: PowerSpectrumGrid, redshift_indices: NDArray) -> Array:
    """Return the logarithms of what α depends on: the background, and then the linear spectra."""
    background = power_grid.background
    features = [
        background.chi[redshift_indices],
        background.hubble[redshift_indices],
        background.growth_rate[redshift_indices],
        jnp.atleast_1d(background.omega_m),
    ]
    linear_power = power_grid.linear_cb[redshift_indices][:, _IS_FEATURE_WAVENUMBER]
    return jnp.log(jnp.concatenate([*features, linear_power.ravel(), power_grid.potential[_IS_FEATURE_WAVENUMBER]]))
