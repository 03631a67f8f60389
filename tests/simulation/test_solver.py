from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, compute_background
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.mesh import build_lattice, compute_interlaced_modes
from heft_likelihoods.simulation.shells import Shells
from heft_likelihoods.simulation.solver import evolve


def measure_density_modes(positions, box, shell_count):
    return Shells(box, 32, shell_count).select_modes(compute_interlaced_modes(positions, box, 32))


@pytest.mark.parametrize("changes", [{}, {"w": -0.6, "wa": 0.25, "H0": 60.0}, {"mnu": 0.5, "w": -1.3, "wa": -1.0}])
def test_large_scale_growth_matches_linear_theory(changes):
    """The amplitude is low enough that all modes are linear. With mnu = 0.5 eV, growth depends on scale."""
    linear, box, noise = linear_spectra(replace(PLANCK, As=1e-10, **changes)), 800.0, white_noise(1, 32, True)
    for snapshot in evolve(linear, noise, box, [0, 1, 3], mesh=64, steps=12):
        expected = Shells(box, 32, 2).select_modes(linear_modes(noise, box, partial(linear.cold, snapshot.z)))
        actual = measure_density_modes(snapshot.positions, box, 2)
        ratio = np.vdot(expected, actual).real / np.vdot(expected, expected).real
        assert abs(ratio**2 - 1) < 0.002


def test_velocities_match_linear_theory():
    cosmology = replace(PLANCK, As=1e-10, mnu=0.0)
    noise = white_noise(1, 32, True) * (abs(np.arange(32) - 16) > 13)[:, None, None]
    noise = noise * (abs(np.arange(32) - 16) > 13)[:, None] * (np.arange(17) < 3)
    (snapshot,) = evolve(linear_spectra(cosmology), noise, 800.0, [1], mesh=64, steps=4)
    displacements = snapshot.positions - build_lattice(32, 800.0)
    background = compile_function(partial(compute_background, z=[1.0]))(cosmology)
    expected = 100 * HUBBLE_DISTANCE * background.hubble[0] * background.growth_rate[0] / 2
    actual = np.vdot(snapshot.velocities, displacements) / np.vdot(displacements, displacements)
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.fixture(scope="module")
def compute_density_errors():
    """A function giving the rms density error of solver options against reference options, at z = 0.5 and k < 0.45."""
    linear, noise = linear_spectra(PLANCK), white_noise(2, 32, True)

    def simulate_density(**options):
        (snapshot,) = evolve(linear, noise, 62.5, [0.5], **{"mesh": 64, "steps": 12} | options)
        return measure_density_modes(snapshot.positions, 62.5, 4)

    def compare_options(trial_options, reference_options):
        reference = simulate_density(**reference_options)
        error_norms = [np.linalg.norm(simulate_density(**options) - reference) for options in trial_options]
        return np.array(error_norms) / np.linalg.norm(reference)

    return compare_options


def test_density_converges_with_step_count(compute_density_errors):
    """After shell crossing, the convergence is only first order in the step length."""
    errors = compute_density_errors([{"steps": steps} for steps in (3, 6, 12)], {"steps": 48})
    assert np.all(errors[:-1] / errors[1:] > 1.8)
    assert errors[2] < 0.005


def test_density_converges_with_mesh_size(compute_density_errors):
    coarse_error, default_error = compute_density_errors([{"mesh": 32}, {"mesh": 64}], {"mesh": 96})
    assert default_error < min(coarse_error / 2, 0.03)


def test_late_start_converges_with_lpt_order(compute_density_errors):
    errors = compute_density_errors([{"order": order, "z_start": 4.0} for order in (1, 2, 3)], {"z_start": 12.0})
    assert np.all(np.diff(errors) < 0)
