import numpy as np
import pyccl
import pytest
from scipy.integrate import quad
from scipy.special import spence

from heft_likelihoods.simulation.galaxies.nfw import (
    compute_enclosing_radius,
    compute_mean_concentration,
    compute_velocity_dispersion,
    infer_concentration,
)


def integrate_moment(c, radius=1, power=0):
    return quad(lambda r: r ** (1 + power) / (1 + c * r) ** 2, 0, radius)[0]


@pytest.mark.parametrize("c", [0.5, 4.0, 40.0])
def test_radius_and_concentration_invert_profile_integrals(c):
    radii = np.array([1e-3, 0.1, 0.5, 1])
    mass_fractions = np.array([integrate_moment(c, r) for r in radii]) / integrate_moment(c)
    np.testing.assert_allclose(compute_enclosing_radius(mass_fractions, c), radii, rtol=1e-6)
    assert 0 < compute_enclosing_radius(np.zeros(1), c) < 1e-5
    assert infer_concentration(integrate_moment(c, power=1) / integrate_moment(c)) == pytest.approx(c, rel=1e-3)


def test_dispersion_matches_closed_form():
    # Łokas & Mamon 2001, astro-ph/0002395, equation 14.
    c, s = 7.0, np.geomspace(1e-3, 1, 9)
    x, log = c * s, np.log1p(c * s)
    bracket = np.pi**2 - np.log(x) - 1 / x - 1 / (1 + x) ** 2 - 6 / (1 + x) + (1 + 1 / x**2 - 4 / x - 2 / (1 + x)) * log
    variance = c**2 / (2 * (np.log1p(c) - c / (1 + c))) * s * (1 + x) ** 2 * (bracket + 3 * log**2 + 6 * spence(1 + x))
    np.testing.assert_allclose(compute_velocity_dispersion(s, c, c), np.sqrt(variance), rtol=1e-4)


@pytest.mark.parametrize("tracer_concentration", [1.0, 10.0])
def test_dispersion_satisfies_jeans_equation(tracer_concentration):
    r = 0.3 * np.array([0.999, 1, 1.001])
    density = 1 / (r * (1 + tracer_concentration * r) ** 2)
    pressure_gradient = np.gradient(density * compute_velocity_dispersion(r, 5.0, tracer_concentration) ** 2, r)[1]
    expected = integrate_moment(5.0, 0.3) / integrate_moment(5.0) / 0.3**2
    assert -pressure_gradient / density[1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("z", [0, 0.5, 1])
def test_mean_concentration_matches_ishiyama(z):
    mass = np.geomspace(1e12, 1e14, 3)
    ccl = pyccl.CosmologyVanillaLCDM(transfer_function="eisenstein_hu")
    expected = pyccl.halos.ConcentrationIshiyama21(mass_def="vir", relaxed=True)(ccl, mass / 0.67, 1 / (1 + z))
    np.testing.assert_allclose(compute_mean_concentration(mass, z), expected, rtol=0.15)
