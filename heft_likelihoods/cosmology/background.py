"""Expansion, distances and linear growth.

Both are solved on Chebyshev nodes in ln a, so that an evaluation needs no ODE integrator.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from numpy.polynomial import chebyshev
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.cosmology.parameters import Cosmology, Scalar

HUBBLE_DISTANCE = 2997.92458  # c/H0 in Mpc/h
LAST_SCATTERING_REDSHIFT = 1090.0
MAX_REDSHIFT = 1200.0

_PHOTON_DENSITY_PER_K4 = 4.48162e-7  # Ω_γ h² / T⁴
_BOLTZMANN_CONSTANT = 8.617333e-5  # eV/K
# CLASS's description of N_eff = 3.044 with three massive species.
NEUTRINO_TEMPERATURE = 0.71611  # in units of T_cmb
MASSLESS_SPECIES_COUNT = 0.00441

_MOMENTA, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(12)
_FERMI_DIRAC_WEIGHTS = _LAGUERRE_WEIGHTS * _MOMENTA**2 / (1 + np.exp(-_MOMENTA)) * 15 / np.pi**4

_NODE_COUNT = 36
_HALF_SPAN = np.log1p(MAX_REDSHIFT) / 2
_LN_A = (chebyshev.chebpts2(_NODE_COUNT) - 1) * _HALF_SPAN
_VALUES_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_LN_A / _HALF_SPAN + 1, _NODE_COUNT - 1))
_DERIVATIVE = chebyshev.chebder(_VALUES_TO_COEFFICIENTS, scl=1 / _HALF_SPAN)
_INTEGRAL_TO_TODAY = -chebyshev.chebint(_VALUES_TO_COEFFICIENTS, lbnd=1, scl=_HALF_SPAN)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Background:
    """The background cosmology at the redshifts `z`.

    Attributes:
        z: The redshifts, shape (redshift_count,), which all other arrays share.
        chi: The comoving distance in Mpc/h.
        hubble: H/c in h/Mpc.
        growth: The growth factor of cold matter below the neutrinos' free-streaming length; 1 today.
        growth_rate: d ln growth / d ln a.
        chi_star: The comoving distance to last scattering in Mpc/h.
        omega_m: Ω of total matter today.
        h: H0 in units of 100 km/s/Mpc.
    """

    z: Array
    chi: Array
    hubble: Array
    growth: Array
    growth_rate: Array
    chi_star: Scalar
    omega_m: Scalar
    h: Scalar


@jax.jit  # here and below, so that it is traced and differentiated once, however often a step calls it
def compute_expansion_rate(cosmology: Cosmology, z: NDArray | Array) -> Array:
    """Return E(z) = H(z)/H0."""
    x = 1 + jnp.asarray(z)
    dark_energy = 1 - cosmology.omega_cb - _compute_relic_density(cosmology, jnp.ones(()))
    evolution = jnp.exp(3 * (1 + cosmology.w + cosmology.wa) * jnp.log(x) - 3 * cosmology.wa * (1 - 1 / x))
    return jnp.sqrt(cosmology.omega_cb * x**3 + _compute_relic_density(cosmology, x) + dark_energy * evolution)


def compute_background(cosmology: Cosmology, z: ArrayLike) -> Background:
    """Return distances and growth at redshifts 0 ≤ `z` ≤ 1200, which must be concrete numbers."""
    z = np.asarray(z, dtype=float)
    ln_a = -np.log1p(z)
    expansion, suppression = _compute_node_values(cosmology)
    integration_matrix = _build_evaluation_matrix(
        np.append(ln_a, -np.log1p(LAST_SCATTERING_REDSHIFT)), _INTEGRAL_TO_TODAY
    )
    chi = HUBBLE_DISTANCE * integration_matrix @ (np.exp(-_LN_A) / expansion)
    suppression_at_z = _build_evaluation_matrix(ln_a, _VALUES_TO_COEFFICIENTS) @ suppression
    return Background(
        z=jnp.asarray(z),
        chi=chi[:-1],
        hubble=compute_expansion_rate(cosmology, z) / HUBBLE_DISTANCE,
        growth=suppression_at_z / suppression[-1] / (1 + z),
        growth_rate=1 + _build_evaluation_matrix(ln_a, _DERIVATIVE) @ suppression / suppression_at_z,
        chi_star=chi[-1],
        omega_m=cosmology.omega_m,
        h=cosmology.h,
    )


@jax.jit
def _compute_node_values(cosmology: Cosmology) -> tuple[Array, Array]:
    """Return E and D/a at the Chebyshev nodes."""
    expansion = compute_expansion_rate(cosmology, np.expm1(-_LN_A))
    return expansion, _compute_growth_suppression(cosmology, expansion)


def _build_evaluation_matrix(ln_a: NDArray, coefficient_matrix: NDArray) -> NDArray:
    """Return the matrix from node values to the Chebyshev series of `coefficient_matrix`, evaluated at `ln_a`."""
    return chebyshev.chebvander(ln_a / _HALF_SPAN + 1, len(coefficient_matrix) - 1) @ coefficient_matrix


def _compute_relic_density(cosmology: Cosmology, x: Array) -> Array:
    """Return the density of photons and neutrinos at 1 + z = `x`, over today's critical density."""
    if cosmology.T_cmb == 0:
        return (cosmology.omega_m - cosmology.omega_cb) * x**3
    mass_over_temperature = cosmology.mnu / 3 / (_BOLTZMANN_CONSTANT * NEUTRINO_TEMPERATURE * cosmology.T_cmb * x)
    energy = (jnp.sqrt(_MOMENTA**2 + mass_over_temperature[..., None] ** 2) * _FERMI_DIRAC_WEIGHTS).sum(-1)
    massive = 3 * NEUTRINO_TEMPERATURE**4 * energy
    massless = 1 + 7 / 8 * (4 / 11) ** (4 / 3) * MASSLESS_SPECIES_COUNT
    return _PHOTON_DENSITY_PER_K4 * cosmology.T_cmb**4 / cosmology.h**2 * (massless + massive) * x**4


def _compute_growth_suppression(cosmology: Cosmology, expansion: Array) -> Array:
    """Return g = D/a at the nodes, from g'' + (4 + E'/E) g' + (3 + E'/E − 3Ω_cb(a)/2) g = 0."""
    derivative = _build_evaluation_matrix(_LN_A, _DERIVATIVE)
    slope = derivative @ jnp.log(expansion)
    omega_cb = cosmology.omega_cb * np.exp(-3 * _LN_A) / expansion**2
    equation = derivative @ derivative + (4 + slope)[:, None] * derivative + jnp.diag(3 + slope - 1.5 * omega_cb)
    # The growing mode of matter and radiation, D ∝ a + 2 a_eq/3 (Mészáros 1974), sets the initial slope.
    first_node = np.eye(_NODE_COUNT)[0]
    early_rate = 3 * omega_cb[0] / (2 + omega_cb[0])
    initial_conditions = jnp.stack([first_node, derivative[0] - (early_rate - 1) * first_node])
    return _solve_linear_system(jnp.concatenate([initial_conditions, equation[1:-1]]), jnp.asarray(first_node))


def _solve_linear_system(matrix: Array, right_side: Array) -> Array:
    """Return `matrix`⁻¹ `right_side`, differentiable in both modes and safe under `jax.vmap`."""
    # jaxlib's batched LAPACK kernels can deadlock when they occupy all of its CPU threads, so a batch is looped over.
    inverse = jax.lax.platform_dependent(
        jax.lax.stop_gradient(matrix), cpu=sequential_vmap(jnp.linalg.inv), default=jnp.linalg.inv
    )
    return jax.lax.custom_linear_solve(
        lambda x: matrix @ x, right_side, solve=lambda _, b: inverse @ b, transpose_solve=lambda _, b: b @ inverse
    )
