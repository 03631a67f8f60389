import numpy as np
import pyccl
import pytest
from astropy import constants, units
from synthetic_halos import build_epoch

from heft_likelihoods.simulation.galaxies.halos import wrap_positions


@pytest.mark.parametrize(("omegam", "z"), [(0.1, 0.0), (0.3175, 0.5), (0.5, 2.0)])
def test_virial_radius_and_velocity_match_ccl(omegam, z):
    h, a, mass = 0.6711, 1 / (1 + z), np.array([1e12, 1e15])
    ccl = pyccl.Cosmology(Omega_c=omegam - 0.049, Omega_b=0.049, h=h, n_s=0.96, sigma8=0.8)
    physical_radius = pyccl.halos.MassDefVir.get_radius(ccl, mass / h, a)
    expected_velocity = np.sqrt(constants.G * mass / h * units.Msun / (physical_radius * units.Mpc)).to_value("km/s")
    epoch = build_epoch(100, z, omegam)
    np.testing.assert_allclose(epoch.compute_virial_radius(mass), physical_radius * h / a, rtol=1e-4)
    np.testing.assert_allclose(epoch.compute_virial_velocity(mass), expected_velocity, rtol=1e-4)


def test_wrapped_positions_exclude_upper_boundary():
    assert wrap_positions([-1e-20, 100, -1, 250], 100).tolist() == [0, 0, 99, 50]
