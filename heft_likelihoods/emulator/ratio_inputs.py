"""The regression inputs for the ratio of simulated to 1-loop spectra."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, compute_background
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.cosmology.variance import compute_sigma8_weights

_GAUSSIAN_RADII = [0.7, 2.0, 5.7]  # Mpc/h
_VARIANCE_WEIGHTS = WAVENUMBERS**3 * np.gradient(np.log(WAVENUMBERS)) / (2 * np.pi**2)
_GAUSSIAN_WEIGHTS = _VARIANCE_WEIGHTS[:, None] * np.exp(-(np.outer(WAVENUMBERS, _GAUSSIAN_RADII) ** 2))
_SIGMA8_WEIGHTS = compute_sigma8_weights(WAVENUMBERS)
_LN_A = np.linspace(-np.log(100), 0, 200)


def compute_parameter_inputs(cosmology: Cosmology, z: NDArray, linear_cb: NDArray) -> NDArray:
    """Compute the inputs (z, 9) of the `paper` recipe: `PARAMETER_NAMES`, and σ8(z) of `linear_cb`."""
    values = np.tile([float(getattr(cosmology, name)) for name in PARAMETER_NAMES], (len(z), 1))
    return np.column_stack([values, np.sqrt(linear_cb @ _SIGMA8_WEIGHTS)])


def compute_physical_inputs(cosmology: Cosmology, z: NDArray, linear_cb: NDArray) -> NDArray:
    """Compute the inputs (z, 10) of the `best` recipe, given `linear_cb` (z, `WAVENUMBERS`).

    Columns 0-2 are the amplitude, slope and curvature of ln σ(R, z) for a Gaussian window. Columns 3-5 are the
    logarithms of Ω_m(z), the growth rate and the growth factor's inverse doubling time, the last two relative to
    ΛCDM. Columns 6-9 are f_ν, f_b, h and ns.
    """
    ln_sigma_small, ln_sigma_medium, ln_sigma_large = np.log(linear_cb @ _GAUSSIAN_WEIGHTS).T / 2
    ln_omega, ln_rate, ln_growth = _compute_growth_history(cosmology)
    ln_a = -np.log1p(z)
    ln_a_half_growth = np.interp(np.interp(ln_a, _LN_A, ln_growth) - np.log(2), ln_growth, _LN_A)
    ln_omega, ln_rate = np.interp(ln_a, _LN_A, ln_omega), np.interp(ln_a, _LN_A, ln_rate)
    f_nu = 1 - cosmology.omega_cb / cosmology.omega_m
    columns = (
        ln_sigma_medium,
        ln_sigma_small - ln_sigma_large,
        ln_sigma_small - 2 * ln_sigma_medium + ln_sigma_large,
        ln_omega,
        ln_rate - 0.55 * ln_omega + 0.6 * f_nu,
        np.log(np.log(2) / (ln_a - ln_a_half_growth)) - 0.45 * ln_rate + 0.33 * f_nu,
        f_nu,
        cosmology.ombh2 / (cosmology.ombh2 + cosmology.omch2),
        cosmology.h,
        cosmology.ns,
    )
    return np.column_stack(np.broadcast_arrays(*map(np.asarray, columns)))


INPUT_FUNCTIONS: dict[str, Callable[[Cosmology, NDArray, NDArray], NDArray]] = {
    "parameters": compute_parameter_inputs,
    "physical": compute_physical_inputs,
}


def compute_regression_inputs(name: str, cosmologies: Sequence[Cosmology], z: NDArray, linear_cb: NDArray) -> NDArray:
    """Apply `INPUT_FUNCTIONS[name]` to each of `cosmologies`. The result has shape (cosmology, z, input)."""
    return np.array(
        [INPUT_FUNCTIONS[name](cosmology, z, linear) for cosmology, linear in zip(cosmologies, linear_cb, strict=True)]
    )


@compile_function
def _compute_growth_history(cosmology: Cosmology) -> Array:
    """Compute the logarithms of Ω_m(a), the growth rate and the growth factor at `_LN_A`."""
    background = compute_background(cosmology, np.expm1(-_LN_A))
    omega_m = background.omega_m * (1 + background.z) ** 3 / (background.hubble * HUBBLE_DISTANCE) ** 2
    return jnp.log(jnp.stack([omega_m, background.growth_rate, background.growth]))
