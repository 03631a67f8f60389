"""The linear density field from fitting formulae."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE
from heft_likelihoods.cosmology.parameters import NEUTRINO_MASS_PER_DENSITY, Cosmology
from heft_likelihoods.cosmology.power_spectra import compute_potential_spectrum

# Neutrinos cluster from a = _CLUSTERING_ONSET / mass, a few times the a at which they become non-relativistic.
_CLUSTERING_ONSET = 2.0e-3  # eV
_MASS_OFFSET = 1e-9  # eV; keeps the gradient finite for massless neutrinos
_FREE_STREAMING_COEFFICIENT = 1.46  # k_fs / (mass √(Ω_m a)), in h/Mpc per eV


def compute_transfer_function(cosmology: Cosmology, k: NDArray) -> Array:
    """Return T(k) of cold matter and baryons, with acoustic peaks, for `k` in h/Mpc.

    Equation numbers are those of Eisenstein & Hu 1998 (astro-ph/9709112).
    """
    ombh2, ommh2 = cosmology.ombh2, cosmology.ombh2 + cosmology.omch2
    f_b = ombh2 / ommh2
    theta = cosmology.T_cmb / 2.7
    z_equality = 2.5e4 * ommh2 / theta**4  # 2
    k_equality = 0.0746 * ommh2 / theta**2  # 3
    b1, b2 = 0.313 * ommh2**-0.419 * (1 + 0.607 * ommh2**0.674), 0.238 * ommh2**0.223
    z_drag = 1291 * ommh2**0.251 / (1 + 0.659 * ommh2**0.828) * (1 + b1 * ombh2**b2)  # 4
    r_equality, r_drag = (31.5e3 * ombh2 / theta**4 / z for z in (z_equality, 1 + z_drag))  # 5
    horizon_argument = (jnp.sqrt(1 + r_drag) + jnp.sqrt(r_drag + r_equality)) / (1 + jnp.sqrt(r_equality))
    sound_horizon = 2 / (3 * k_equality) * jnp.sqrt(6 / r_equality) * jnp.log(horizon_argument)  # 6
    k_silk = 1.6 * ombh2**0.52 * ommh2**0.73 * (1 + (10.4 * ommh2) ** -0.95)  # 7

    a1 = (46.9 * ommh2) ** 0.670 * (1 + (32.1 * ommh2) ** -0.532)
    a2 = (12.0 * ommh2) ** 0.424 * (1 + (45.0 * ommh2) ** -0.582)
    alpha_c = a1**-f_b * a2 ** -(f_b**3)  # 11
    beta_c = 1 / (1 + 0.944 / (1 + (458 * ommh2) ** -0.708) * ((1 - f_b) ** (0.395 * ommh2) ** -0.0266 - 1))  # 12
    y = z_equality / (1 + z_drag)
    root = jnp.sqrt(1 + y)
    g_y = y * ((2 + 3 * y) * jnp.log((root + 1) / (root - 1)) - 6 * root)  # 15
    alpha_b = 2.07 * k_equality * sound_horizon * (1 + r_drag) ** -0.75 * g_y  # 14
    beta_b = 0.5 + f_b + (3 - 2 * f_b) * jnp.sqrt((17.2 * ommh2) ** 2 + 1)  # 24

    q_per_k = cosmology.h / (13.41 * k_equality)
    q, phase = k * q_per_k, k * cosmology.h * sound_horizon
    c_term = 386 / (1 + 69.9 * k**1.08 * q_per_k**1.08)

    def compute_t0(alpha: Array | float, beta: Array | float) -> Array:
        """Return the pressureless transfer function (eqs 19, 20)."""
        logarithm = jnp.log(np.e + 1.8 * beta * q)
        return logarithm / (logarithm + (14.2 / alpha + c_term) * q**2)

    f = 1 / (1 + (phase / 5.4) ** 4)
    cold = f * compute_t0(1.0, beta_c) + (1 - f) * compute_t0(alpha_c, beta_c)  # 17
    damping = jnp.exp(-(k**1.4) * (cosmology.h / k_silk) ** 1.4)
    envelope = compute_t0(1.0, 1.0) / (1 + (phase / 5.2) ** 2) + alpha_b / (1 + (beta_b / phase) ** 3) * damping
    shifted_phase = phase / jnp.cbrt(1 + (8.41 * ommh2**0.435 / phase) ** 3)  # 22, 23
    return f_b * envelope * jnp.sin(shifted_phase) / shifted_phase + (1 - f_b) * cold  # 16, 21


def compute_linear_fields(cosmology: Cosmology, growth: Array, k: NDArray, transfer: Array) -> tuple[Array, Array]:
    """Return the square roots of the linear spectra of cold matter and of neutrinos, each (z, k).

    `growth` is that of small scales, which tends to a + 2 a_eq/3 at early times.
    """
    poisson = 2 / 3 * (k * HUBBLE_DISTANCE) ** 2 / cosmology.omega_cb
    unclustered = poisson * jnp.sqrt(compute_potential_spectrum(cosmology, k)) * transfer
    growth_boost, neutrinos = _compute_free_streaming(cosmology, growth, k)
    cold = growth[:, None] * unclustered * growth_boost
    return cold, cold * neutrinos


def compute_neutrino_fraction(cosmology: Cosmology) -> Array:
    """Return f_ν, the neutrino fraction of total matter."""
    return jnp.asarray(1 - cosmology.omega_cb / cosmology.omega_m)


def compute_sound_horizon(cosmology: Cosmology) -> Array:
    """Return the sound horizon at the drag epoch in Mpc, by eq. 16 of Aubourg et al. 2015 (arXiv:1411.1074)."""
    neutrinos = jnp.exp(-72.3 * (cosmology.mnu / NEUTRINO_MASS_PER_DENSITY + 0.0006) ** 2)
    return 55.154 * neutrinos / ((cosmology.ombh2 + cosmology.omch2) ** 0.25351 * cosmology.ombh2**0.12807)


def _compute_free_streaming(cosmology: Cosmology, growth: Array, k: NDArray) -> tuple[Array, Array]:
    """Return the extra growth of scales on which neutrinos cluster, and δ_ν/δ_cb.

    With x = k_fs/k, δ_ν/δ_cb = x²/(1 + x)² (Ali-Haïmoud & Bird 2013), which adds 3 f_ν/5 times that ratio to the
    growth rate (Eisenstein & Hu 1999). As k_fs ∝ √a, that integrates in closed form.
    """
    mass = cosmology.mnu / 3 + _MASS_OFFSET
    onset = _CLUSTERING_ONSET / mass
    scale = _FREE_STREAMING_COEFFICIENT * mass * jnp.sqrt(cosmology.omega_m) / k
    x_onset, x_current = scale * jnp.sqrt(onset), scale * jnp.sqrt(onset + growth)[:, None]
    ratio = (1 + x_current) * (1 / (1 + x_onset))
    # Single precision is several times faster here, and f_ν scales its rounding down to about 1e-9.
    e_folds = 2 * (jnp.log(ratio.astype(np.float32)) + (1 - ratio) / (1 + x_current))
    x = scale * jnp.sqrt(growth)[:, None]
    return jnp.exp(0.6 * compute_neutrino_fraction(cosmology) * e_folds), (x / (1 + x)) ** 2
