import numpy as np
import pytest

from heft_likelihoods.budget.box import FIDUCIAL, FiniteBoxErrors, override_fiducial
from heft_likelihoods.core.errors import InputError


@pytest.fixture(scope="module")
def fiducial_errors():
    return FiniteBoxErrors(FIDUCIAL)


def test_fiducial_simulation_matches_published_values(fiducial_errors):
    simulation = fiducial_errors.plan_simulation()
    assert (simulation.side, simulation.particles, simulation.k_join) == (1000, 10**9, 0.05)
    assert simulation.sigma_miss < 0.01 and simulation.sample_variance < 0.003
    assert simulation.start_redshift == pytest.approx(12, abs=0.05)
    assert simulation.particle_mass == pytest.approx(2.775e11 * 0.3027, rel=1e-3)
    raw_variance = fiducial_errors.compute_sample_variance(1000, has_control_variates=False)
    assert np.interp(0.1, fiducial_errors.k, raw_variance) == pytest.approx(0.0141, 0.01)


def test_sigma_miss_matches_pyccl_integral(fiducial_errors):
    ccl = pytest.importorskip("pyccl")
    cosmology = ccl.Cosmology(Omega_c=0.25337, Omega_b=0.04933, h=0.68, sigma8=0.82, n_s=0.96)
    k = np.linspace(1e-4, 2 * np.pi / 500, 500)
    variance = np.trapezoid(k**2 * cosmology.linear_matter_power(0.68 * k, 1) * 0.68**3, k) / (2 * np.pi**2)
    assert fiducial_errors.compute_sigma_miss(500) == pytest.approx(np.sqrt(variance), rel=0.005)


def test_two_loop_error_is_small_at_k_join_and_increases_with_amplitude(fiducial_errors):
    high_amplitude_errors = FiniteBoxErrors(override_fiducial({"As": 3e-9}))
    errors = [
        np.interp([0.05, 0.2], box_errors.k, box_errors.compute_two_loop_error())
        for box_errors in (fiducial_errors, high_amplitude_errors)
    ]
    assert errors[0][0] < 0.01 < errors[0][1] < errors[1][1] / 1.5
    assert high_amplitude_errors.plan_simulation().start_redshift > 14
    k_two_loop = [
        box_errors.plan_simulation().k_two_loop
        for box_errors in (high_amplitude_errors, fiducial_errors, FiniteBoxErrors(FIDUCIAL, z=2))
    ]
    assert 0.05 < k_two_loop[0] < k_two_loop[1] < k_two_loop[2]


def test_smaller_error_increases_size_resolution_and_cost(fiducial_errors):
    default_spec, strict_spec = fiducial_errors.plan_simulation(), fiducial_errors.plan_simulation(error=0.003)
    assert strict_spec.side > default_spec.side and strict_spec.particle_mass < default_spec.particle_mass
    assert strict_spec.start_redshift > default_spec.start_redshift
    assert strict_spec.tree_node_hours > default_spec.tree_node_hours
    with pytest.raises(InputError, match="unreachable"):
        fiducial_errors.plan_simulation(error=1e-5)
