"""The gravity-only matter spectrum of HMcode-2020 (Mead et al. 2021, arXiv:2009.01858), from tabulated linear spectra.

It needs no Boltzmann code and is valid at any redshift, whereas CLASS's fails if the non-linear scale exceeds its
kmax.
"""

from dataclasses import replace

import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline
from scipy.special import sici

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import MAX_REDSHIFT, compute_background
from heft_likelihoods.cosmology.parameters import NEUTRINO_MASS_PER_DENSITY, Cosmology
from heft_likelihoods.cosmology.variance import build_top_hat_matrix
from heft_likelihoods.emulator.one_loop import remove_wiggles

_K = np.geomspace(1e-4, 1e5, 1024)
_LN_K_STEP = np.log(_K[1] / _K[0])
_RADII = np.geomspace(1e-4, 40, 96)  # Lagrangian, Mpc/h
_SCALE_FACTORS = np.geomspace(1 / (1 + MAX_REDSHIFT), 1, 200)
_LN_SCALE_FACTORS = np.log(_SCALE_FACTORS)
_HALO_K = np.geomspace(1e-2, 150, 28)  # the one-halo term is smooth
_SLOPE_WINDOW = 0.3  # the interval of ln k over which the slope for extrapolation is measured
_VARIANCE_WEIGHTS = build_top_hat_matrix(_K, _RADII)


def extrapolate_linear_spectra(k: NDArray, linear: NDArray, ns: float, k_new: NDArray) -> NDArray:
    """Resample `linear` (..., k) at `k_new`. T(k) is constant below `k[0]`, and k²T is linear in ln k above `k[-1]`."""
    ln_k, ln_k_new = np.log(k), np.log(k_new)
    transfer = CubicSpline(ln_k, np.sqrt(linear / k**ns) * k**2, axis=-1)
    slope = (transfer(ln_k[-1]) - transfer(ln_k[-1] - _SLOPE_WINDOW))[..., None] / _SLOPE_WINDOW
    transfer_factor = 1 + slope / transfer(ln_k[-1:]) * np.maximum(ln_k_new - ln_k[-1], 0)
    k_clipped = np.clip(k_new, k[0], k[-1])
    tilt = (k_new / k_clipped) ** np.where(k_new > k_clipped, ns - 4, ns)
    return np.exp(CubicSpline(ln_k, np.log(linear), axis=-1)(np.log(k_clipped))) * tilt * transfer_factor**2


def compute_hmcode_spectrum(
    cosmology: Cosmology, z: NDArray, k: NDArray, linear_m: NDArray, linear_cb: NDArray
) -> NDArray:
    """Compute the non-linear P_mm in (Mpc/h)³, shape (z, k).

    Args:
        cosmology: The cosmological parameters.
        z: Redshifts.
        k: Wavenumbers in h/Mpc, which must extend to at least 5.
        linear_m: The linear total matter spectrum, shape (z, k).
        linear_cb: The linear cb spectrum, shape (z, k).
    """
    z = np.asarray(z, dtype=float)
    p_m, p_cb = extrapolate_linear_spectra(k, np.stack([linear_m, linear_cb]), float(cosmology.ns), _K)
    ln_sigma = np.log(p_cb @ _VARIANCE_WEIGHTS) / 2
    ln_sigma_spline = CubicSpline(np.log(_RADII), ln_sigma, axis=1)
    sigma8 = np.exp(ln_sigma_spline(np.log([8.0])))
    growth, lcdm_growth = _build_growth_spline(cosmology), _build_growth_spline(replace(cosmology, w=-1.0, wa=0.0))
    ln_a = -np.log1p(z)[:, None]
    threshold, overdensity = _compute_spherical_collapse(cosmology, growth, ln_a)
    nu = threshold / np.exp(ln_sigma)
    slope = -ln_sigma_spline(np.log(_RADII), 1)

    # A halo forms when 1% of its mass is non-linear (eq. 20). Its concentration is corrected for dark energy (eq. 22).
    ln_formation_growth = growth(ln_a) + np.log(threshold) - ln_sigma_spline(np.log(_RADII * 0.01 ** (1 / 3)))
    ln_a_formation = np.minimum(np.interp(ln_formation_growth, growth(_LN_SCALE_FACTORS), _LN_SCALE_FACTORS), ln_a)
    ln_a_reference = -np.log(11)
    dark_energy_term = growth(ln_a_reference) - lcdm_growth(ln_a_reference) + lcdm_growth(ln_a) - growth(ln_a)
    concentration = 5.196 * np.exp(ln_a - ln_a_formation + dark_energy_term)
    bloated_radius = nu ** (0.1281 * sigma8**-0.3644) * _RADII / np.cbrt(overdensity)
    profile = _compute_nfw_transform(_HALO_K[:, None, None] * bloated_radius / concentration, concentration)
    sheth_tormen = 0.21616 * (1 + (0.707 * nu**2) ** -0.3) * np.exp(-0.707 * nu**2 / 2)
    volume = 4 * np.pi / 3 * _RADII**3 * (cosmology.omega_cb / cosmology.omega_m) ** 2
    halo_integral = np.trapezoid(profile**2 * volume * sheth_tormen * nu * slope, np.log(_RADII)).T
    one_halo = np.exp(CubicSpline(np.log(_HALO_K), np.log(halo_integral + 1e-300), axis=1)(np.log(k.clip(_HALO_K[0]))))
    one_halo /= 1 + (0.05618 * sigma8**-1.013 / k) ** 4

    two_halo = linear_m * CubicSpline(np.log(_K), _compute_bao_damping(p_m), axis=1)(np.log(k.clip(_K[0])))
    two_halo *= 1 - 0.2696 * sigma8**0.9403 / (1 + (0.05699 * sigma8**-1.089 / k) ** 2.853)
    effective_index = np.array(
        [[2 * np.interp(0, np.log(nu_row), slope_row) - 3] for nu_row, slope_row in zip(nu, slope, strict=True)]
    )
    alpha = 1.875 * 1.603**effective_index
    return (two_halo**alpha + one_halo**alpha) ** (1 / alpha)


@compile_function
def _compute_normalised_growth(cosmology: Cosmology) -> Array:
    """Compute the growth factor at `_SCALE_FACTORS`, normalised to 1 at a = 1."""
    return compute_background(cosmology, 1 / _SCALE_FACTORS - 1).growth


def _build_growth_spline(cosmology: Cosmology) -> CubicSpline:
    """Build a spline of ln g(ln a), with g → a at early times, without radiation and with neutrinos as cold matter."""
    omch2 = cosmology.omch2 + cosmology.mnu / NEUTRINO_MASS_PER_DENSITY
    growth = _compute_normalised_growth(replace(cosmology, omch2=omch2, mnu=0.0, T_cmb=0.0))
    return CubicSpline(_LN_SCALE_FACTORS, np.log(growth / growth[0] * _SCALE_FACTORS[0]))


def _compute_spherical_collapse(cosmology: Cosmology, growth: CubicSpline, ln_a: NDArray) -> tuple[NDArray, NDArray]:
    """Compute δ_c and Δ_v (appendix A)."""
    a = np.exp(ln_a)
    integrated_growth = _SCALE_FACTORS[0] + cumulative_trapezoid(
        np.exp(growth(_LN_SCALE_FACTORS)), _LN_SCALE_FACTORS, initial=0
    )
    x, y = 1 - np.exp(growth(ln_a)) / a, 1 - np.interp(ln_a, _LN_SCALE_FACTORS, integrated_growth / _SCALE_FACTORS)
    dark_energy = a ** (-3 * (cosmology.w + cosmology.wa)) * np.exp(-3 * cosmology.wa * (1 - a))
    log_omega = -np.log10(1 + (1 / cosmology.omega_m - 1) * dark_energy)
    f_nu = 1 - cosmology.omega_cb / cosmology.omega_m
    f1 = -0.0069 - 0.0208 * x + 0.0312 * x**2 + 0.0021 * y
    f2 = 0.0001 - 0.0647 * x - 0.0417 * x**2 + 0.0646 * y
    f3 = -0.79 - 10.17 * x + 2.51 * x**2 + 6.51 * y
    f4 = -1.89 + 0.38 * x + 18.8 * x**2 - 15.87 * y
    threshold = 0.15 * (12 * np.pi) ** (2 / 3) * (1 - 0.041 * f_nu) * (1 + f1 * log_omega + f2)
    return threshold, 18 * np.pi**2 * (1 + 0.763 * f_nu) * (1 + f3 * log_omega + f4 * log_omega**2)


def _compute_nfw_transform(x: NDArray, c: NDArray) -> NDArray:
    """Compute the Fourier transform of a truncated NFW profile of concentration `c` at `x` = k r_s."""
    (si_outer, ci_outer), (si, ci) = sici(x * (1 + c)), sici(x)
    transform = np.sin(x) * (si_outer - si) + np.cos(x) * (ci_outer - ci) - np.sin(c * x) / (x * (1 + c))
    return transform / (np.log1p(c) - c / (1 + c))


def _compute_bao_damping(linear: NDArray) -> NDArray:
    """Compute the ratio of the de-wiggled spectrum to `linear` (eq. 15), at `_K`."""
    displacement_variance = linear @ _K * _LN_K_STEP / (6 * np.pi**2)
    wiggles = 1 - remove_wiggles(_K, linear) / linear
    return 1 + np.expm1(-np.outer(displacement_variance, _K**2)) * wiggles
