"""The profile of Navarro, Frenk & White (1997), and tracers in equilibrium within it. Radii are in virial radii."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import lambertw

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)
_CONCENTRATIONS = np.geomspace(1000, 0.01, 200)
_MIN_ENCLOSED_MASS = 1e-12
_INTEGRATION_EXTENT = 100  # of the Jeans integral, in units of the larger of the radius and the scale radii


def compute_enclosed_mass(x: NDArray) -> NDArray:
    """Compute the mass within `x` scale radii, up to a constant factor."""
    return np.log1p(x) - x / (1 + x)


def compute_mean_concentration(mass: NDArray, z: float) -> NDArray:
    """Compute the mean concentration at a virial `mass` in M_sun/h (Dutton & Macciò 2014, arXiv:1402.7073)."""
    return 10 ** (0.537 + 0.488 * np.exp(-0.718 * z**1.08)) * (mass / 1e12) ** (-0.097 + 0.024 * z)


def infer_concentration(mean_radius: NDArray) -> NDArray:
    """Infer the concentration, between 0.01 and 1000, from the mass-weighted `mean_radius` of a halo."""
    c = _CONCENTRATIONS
    mean_radii = (c - 2 * np.log1p(c) + c / (1 + c)) / (c * compute_enclosed_mass(c))
    return np.exp(np.interp(mean_radius, mean_radii, np.log(c)))


def compute_enclosing_radius(mass_fraction: NDArray, concentration: NDArray) -> NDArray:
    """Compute the radius enclosing `mass_fraction` of the virial mass (Robotham & Howlett 2018, arXiv:1805.09550)."""
    # The Lambert W function has a branch point at zero mass.
    mass = np.maximum(mass_fraction * compute_enclosed_mass(concentration), _MIN_ENCLOSED_MASS)
    return -(1 + 1 / lambertw(-np.exp(-1 - mass)).real) / concentration


def compute_velocity_dispersion(radius: NDArray, halo_concentration: NDArray, tracer_concentration: NDArray) -> NDArray:
    """Compute the tracers' one-dimensional velocity dispersion at `radius`, in units of the virial velocity.

    It solves the isotropic Jeans equation for an NFW distribution of tracers in an NFW potential.
    """
    max_scale_radius = 1 / np.minimum(halo_concentration, tracer_concentration)
    log_range = np.log(1 + _INTEGRATION_EXTENT * np.maximum(max_scale_radius, radius) / radius)
    variance = np.zeros_like(log_range)
    for node, weight in zip(_NODES, _WEIGHTS, strict=True):
        r = radius * np.exp(log_range * (node + 1) / 2)
        variance += weight * compute_enclosed_mass(halo_concentration * r) / (r * (1 + tracer_concentration * r)) ** 2
    normalised_variance = variance * log_range / 2 * radius / compute_enclosed_mass(halo_concentration)
    return np.sqrt(normalised_variance) * (1 + tracer_concentration * radius)
