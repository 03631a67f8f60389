"""Matter spectra from Eisenstein-Hu and halofit: without training, so valid for wide priors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import MAX_REDSHIFT, Background, compute_background, compute_expansion_rate
from heft_likelihoods.cosmology.eisenstein_hu import (
    compute_linear_fields,
    compute_neutrino_fraction,
    compute_sound_horizon,
    compute_transfer_function,
)
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid, compute_potential_spectrum
from heft_likelihoods.cosmology.variance import compute_mode_weights, compute_sigma8_weights

# Variances are sums over `WAVENUMBERS`, extended to k = 10⁴ h/Mpc.
_VARIANCE_K = np.append(WAVENUMBERS, WAVENUMBERS[-1] * (WAVENUMBERS[-1] / WAVENUMBERS[-2]) ** np.arange(1, 25))
_SIGMA8_WEIGHTS = compute_sigma8_weights(_VARIANCE_K)
_LN_RADII = np.linspace(np.log(1e-3), np.log(100), 64)
_Y2 = (np.exp(_LN_RADII)[:, None] * _VARIANCE_K) ** 2
_GAUSSIAN_MOMENT_WEIGHTS = (
    compute_mode_weights(_VARIANCE_K) * np.exp(-np.minimum(_Y2, 100)) * np.stack([np.ones_like(_Y2), _Y2, _Y2**2])
)


class _NonlinearScale(NamedTuple):
    """Halofit's inputs at the radius R where σ(R) = 1 (Takahashi et al. 2012, eqs A4, A5), each of shape (z, 1)."""

    ln_radius: Array
    slope: Array
    curvature: Array
    weight: Array  # of halofit against linear theory


@dataclass(frozen=True)
class HalofitModel:
    """Eisenstein & Hu 1998 with halofit as revised by Takahashi et al. 2012: a `SpectraModel` of matter alone."""

    @property
    def fields(self) -> tuple[str, ...]:
        return ("m", "cb")

    @property
    def box(self) -> Mapping[str, tuple[float, float]]:
        return {
            "H0": (20.0, 150.0),
            "ombh2": (0.001, 0.1),
            "omch2": (0.001, 1.0),
            "As": (1e-11, 1e-6),
            "ns": (0.5, 1.5),
            "mnu": (0.0, 3.0),
            "w": (-3.0, 0.0),
            "wa": (-5.0, 3.0),
            "w + wa": (-8.0, -0.3),
        }

    @property
    def kmax(self) -> Mapping[str, float]:
        return {"bias": 30.0, "matter": 30.0}

    @property
    def zmax(self) -> float:
        return MAX_REDSHIFT

    def compute_sigma8(self, cosmology: Cosmology) -> Array:
        """Return σ8 of linear total matter today."""
        _, growth_today = _compute_background_and_growth(cosmology, np.empty(0))
        return jnp.sqrt(_SIGMA8_WEIGHTS @ _compute_linear_power_today(cosmology, growth_today))

    def compute_rdrag(self, cosmology: Cosmology) -> Array:
        """Return the sound horizon at the drag epoch, in Mpc."""
        return compute_sound_horizon(cosmology)

    def compute_power_spectra(self, cosmology: Cosmology, z: NDArray) -> PowerSpectrumGrid:
        """Return the spectra at redshifts 0 ≤ `z` ≤ 1200. Neutrinos stay linear, which gives the cold field."""
        z = np.asarray(z, dtype=float)
        background_at_z, growth_today = _compute_background_and_growth(cosmology, z)
        transfer = compute_transfer_function(cosmology, _VARIANCE_K)[: len(WAVENUMBERS)]  # shared with the variances
        cold, neutrinos = compute_linear_fields(cosmology, growth_today * background_at_z.growth, WAVENUMBERS, transfer)
        f_nu = compute_neutrino_fraction(cosmology)
        linear = ((1 - f_nu) * cold + f_nu * neutrinos) ** 2
        scale = _compute_nonlinear_scale(_compute_linear_power_today(cosmology, growth_today), background_at_z.growth)
        matter = jnp.sqrt(_compute_halofit_power(cosmology, z, linear, scale))[:, None]
        # Each pair removes the neutrinos from none, one or both of its fields. XLA runs a `stack` here 10 times slower.
        left_fraction, right_fraction = f_nu * np.array([[0, 1, 1], [0, 0, 1]])[..., None]
        left_field, right_field = (
            matter - fraction * neutrinos[:, None] for fraction in (left_fraction, right_fraction)
        )
        basis = left_field * right_field * (1 / ((1 - left_fraction) * (1 - right_fraction)))
        return PowerSpectrumGrid(
            background_at_z, linear, cold**2, compute_potential_spectrum(cosmology), basis, self.fields
        )


def _compute_background_and_growth(cosmology: Cosmology, z: NDArray) -> tuple[Background, Array]:
    """Return the background at `z`, and today's growth in the convention D → a + 2 a_eq/3."""
    extended_background = compute_background(cosmology, np.append(z, MAX_REDSHIFT))
    growth_today = 1 / ((1 + MAX_REDSHIFT) * extended_background.growth[-1] * extended_background.growth_rate[-1])
    return jax.tree.map(lambda leaf: leaf[:-1] if jnp.ndim(leaf) else leaf, extended_background), growth_today


def _compute_linear_power_today(cosmology: Cosmology, growth_today: Array) -> Array:
    """Return the linear spectrum of total matter on the grid of the variances."""
    cold, neutrinos = compute_linear_fields(
        cosmology, growth_today[None], _VARIANCE_K, compute_transfer_function(cosmology, _VARIANCE_K)
    )
    return (cold + compute_neutrino_fraction(cosmology) * (neutrinos - cold))[0] ** 2


def _compute_nonlinear_scale(power_today: Array, growth: Array) -> _NonlinearScale:
    """Return the non-linear scale at each value of `growth`, by cubic interpolation in ln σ².

    The weight falls from 1 to 0 as the variance on the smallest radius falls from 1 to ½.
    """
    variance, first_moment, second_moment = _GAUSSIAN_MOMENT_WEIGHTS @ power_today
    first_moment, second_moment, ln_variance = first_moment / variance, second_moment / variance, jnp.log(variance)
    quantities_by_radius = jnp.stack(
        [_LN_RADII, 2 * first_moment - 3, 4 * (first_moment**2 + first_moment - second_moment)]
    )

    target_ln_variance = jnp.clip(-2 * jnp.log(growth), ln_variance[-1], ln_variance[0])[:, None]
    crossing_index = (ln_variance > target_ln_variance).sum(1, keepdims=True)
    stencil = jnp.clip(crossing_index - 2, 0, len(_LN_RADII) - 4) + np.arange(4)
    stencil_ln_variance = ln_variance[stencil]
    other_ln_variances = stencil_ln_variance[:, (np.arange(4)[:, None] + np.arange(1, 4)) % 4]
    lagrange_weights = (
        (target_ln_variance[..., None] - other_ln_variances) / (stencil_ln_variance[..., None] - other_ln_variances)
    ).prod(-1)
    ln_radius, slope, curvature = (quantities_by_radius[:, stencil] * lagrange_weights).sum(-1, keepdims=True)
    ramp = jnp.clip(2 * variance[0] * growth[:, None] ** 2 - 1, 0, 1)
    return _NonlinearScale(ln_radius, slope, curvature, weight=ramp**2 * (3 - 2 * ramp))


def _compute_halofit_power(cosmology: Cosmology, z: NDArray, linear: Array, scale: _NonlinearScale) -> Array:
    """Return the non-linear matter spectrum, by the appendix of Takahashi et al. 2012 (arXiv:1208.2701).

    The terms in f_ν are from Bird et al. 2012 (arXiv:1109.4416), in the form that CAMB uses. As in CCL, wa acts
    only through the growth and the densities.
    """
    n, curvature = scale.slope, scale.curvature
    critical_density = compute_expansion_rate(cosmology, z) ** 2
    omega_m = cosmology.omega_m * (1 + z) ** 3 / critical_density
    evolution = jnp.exp(3 * (1 + cosmology.w + cosmology.wa) * np.log1p(z) - 3 * cosmology.wa * z / (1 + z))
    dark_energy = (1 - cosmology.omega_m) * evolution / critical_density
    quintessence = (dark_energy * (1 + cosmology.w))[:, None]
    # As in CCL and CAMB: radiation acts on Smith et al.'s exponents as curvature would, and they are 1 near Ω_m = 1.
    flat_exponents, open_exponents = np.array([[-0.0307, -0.0585, 0.0743], [-0.0732, -0.1423, 0.0725]])[..., None]
    ln_f = flat_exponents * jnp.log(omega_m) + (open_exponents - flat_exponents) * jnp.log(omega_m + dark_energy)
    f1, f2, f3 = jnp.exp(ln_f * (jnp.abs(1 - omega_m) > 0.01))[..., None]
    f_nu = compute_neutrino_fraction(cosmology)

    log_a = 1.5222 + n * (2.8553 + n * (2.3706 + n * (0.9903 + n * 0.2250))) - 0.6038 * curvature
    ln_a = np.log(10) * (log_a + 0.1749 * quintessence)
    ln_b = np.log(10) * (-0.5642 + n * (0.5864 + n * 0.5716) - 1.5474 * curvature + 0.2279 * quintessence)
    ln_c = np.log(10) * (0.3698 + n * (2.0404 + n * 0.8161) + 0.5869 * curvature) + jnp.log(f3)
    gamma = 0.1971 - 0.0843 * n + 0.8460 * curvature
    alpha = jnp.abs(6.0835 + n * (1.3373 - n * 0.1959) - 5.5274 * curvature)
    beta = 2.0379 + n * (-0.7354 + n * (0.3157 + n * (1.2490 + n * 0.3980))) - 0.1682 * curvature
    beta += f_nu * (1.081 + 0.395 * n**2)
    nu = jnp.exp(np.log(10) * (5.2105 + 3.6902 * n))

    k = WAVENUMBERS
    dimensionless_factor = k**3 / (2 * np.pi**2)
    y, ln_y = k * jnp.exp(scale.ln_radius), np.log(k) + scale.ln_radius
    corrected_linear = linear * (dimensionless_factor * (1 + f_nu * 47.48 * k**2 / (1 + 1.5 * k**2)))
    two_halo = (
        linear * jnp.exp(beta * jnp.log(1 + corrected_linear) - y / 4 - y**2 / 8) / (1 + alpha * corrected_linear)
    )
    denominator = (1 + jnp.exp(ln_b + f2 * ln_y) + jnp.exp((3 - gamma) * (ln_c + ln_y))) * (y**2 + nu)
    one_halo = jnp.exp(ln_a + (3 * f1 + 2) * ln_y) / denominator * (1 + 0.977 * f_nu) * (1 / dimensionless_factor)
    return scale.weight * (two_halo + one_halo) + (1 - scale.weight) * linear
