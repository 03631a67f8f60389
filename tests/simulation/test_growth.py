from dataclasses import replace

import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.growth import Growth


@pytest.fixture(scope="module")
def growth():
    return Growth(replace(PLANCK, mnu=0.0, T_cmb=0.0))


def test_second_order_growth_matches_bouchet_fit(growth):
    """E = −3/7 D² Ω_m^(−1/143), where the correction is 0.8% today."""
    assert growth.compute_second_order(1.0)[0] == pytest.approx(-3 / 7 * 0.3138 ** (-1 / 143), rel=5e-4)


def test_steps_reproduce_second_order_trajectory(growth):
    """The second-order part of the force is E − D²."""
    growth_factor = growth.compute_factor(12)
    position, velocity = growth.compute_second_order(growth_factor)
    for step in growth.build_step_schedule([12, 0], 5)[0]:
        midpoint = position + velocity * step.length / 2
        velocity = step.velocity_weight * velocity + step.kick * (midpoint - (growth_factor + step.length / 2) ** 2)
        position, growth_factor = midpoint + velocity * step.length / 2, growth_factor + step.length
    np.testing.assert_allclose([position, velocity], growth.compute_second_order(1.0), rtol=1e-3)


def test_steps_end_at_each_output(growth):
    z = [12, 12, 3, 2.99, 0.5]
    schedule = growth.build_step_schedule(z, 10)
    assert [len(interval_steps) for interval_steps in schedule] == [0, 4, 1, 7]
    interval_lengths = [sum(step.length for step in interval_steps) for interval_steps in schedule]
    final_factors = growth.compute_factor(12) + np.cumsum(interval_lengths)
    final_redshifts = [growth.compute_redshift(growth_factor) for growth_factor in final_factors]
    np.testing.assert_allclose(final_redshifts, z[1:], rtol=1e-6)
