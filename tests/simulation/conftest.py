from functools import partial

import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.mesh import to_field
from heft_likelihoods.simulation.solver import evolve


@pytest.fixture(scope="session")
def planck():
    return linear_spectra(PLANCK)


@pytest.fixture(scope="session")
def simulate_arrays(planck):
    """A function from a seed to wrapped float64 positions and the linear field at z = 0.5: 32³ in 250 Mpc/h."""

    def simulate_snapshot(seed):
        noise = white_noise(seed, 32)
        (result,) = evolve(planck, noise, 250.0, [0.5], mesh=64, steps=4)
        field = to_field(linear_modes(noise, 250.0, partial(planck.cold, 0.5)))
        return np.asarray(result.positions, float) % 250, np.asarray(field, float)

    return simulate_snapshot
