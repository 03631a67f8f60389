"""Splines whose nodes come from users' inputs, where two may differ by a rounding error."""

import numpy as np
import pytest

from heft_likelihoods import load_emulator
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.boltzmann_spectra import BoltzmannOutput, BoltzmannSpectraModel
from heft_likelihoods.emulator.neural_emulator import FINE_Z
from heft_likelihoods.projection.grids import build_multipole_interpolation, select_multipole_nodes
from heft_likelihoods.statistics.band_powers import BandPowers


@pytest.mark.parametrize("first_ell", [np.nextafter(2, 3), 2 + 1e-7])
def test_multipole_spline_with_near_integer_first_multipole(first_ell):
    ell = np.append(first_ell, np.arange(3.0, 300))
    nodes = select_multipole_nodes([], [BandPowers(("a", "a"), ell, ell, np.eye(len(ell)))])
    noisy_spectrum = (1 + 1e-6 * (-1) ** np.arange(len(nodes))) / (nodes + 5)
    np.testing.assert_allclose(build_multipole_interpolation(nodes, ell) @ noisy_spectrum, 1 / (ell + 5), rtol=1e-4)


def test_multipole_spline_with_near_duplicate_nodes():
    ell = np.geomspace(100, 1000, 12)
    nodes = np.union1d(ell, np.nextafter(ell, np.inf))
    all_ell = np.append(nodes, 333.0)
    np.testing.assert_allclose(build_multipole_interpolation(nodes, all_ell) @ (1 / nodes), 1 / all_ell, rtol=1e-5)


def test_boltzmann_model_with_near_duplicate_redshifts():
    model = BoltzmannSpectraModel(load_emulator(), None, nonlinear=False)
    power_spectra = compile_function(
        lambda cosmology: model.emulator.compute_power_spectra(cosmology, FINE_Z), call_count="few"
    )(PLANCK)
    linear = np.stack([power_spectra.linear_m, power_spectra.linear_cb])[:, : len(model.z)].astype(float)
    z = np.append(model.z, np.nextafter(model.z, np.inf))
    output = BoltzmannOutput(np.zeros(0), 0, 0, 0, -1, 0, z, WAVENUMBERS, 1.01 * np.hstack([linear, linear]))
    actual = model.compute_state(PLANCK, output).linear[: len(model.z)]
    np.testing.assert_allclose(actual, 1.01 * linear.swapaxes(0, 1), rtol=1e-5)
