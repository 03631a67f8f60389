from functools import partial

import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.control_variates import Surrogate
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.weights import compute_filter_window
from heft_likelihoods.simulation.zeldovich import compute_zeldovich_spectra


def test_low_amplitude_limit_matches_one_loop():
    def compute_spectrum(k):
        return 1e-6 * linear_spectra(PLANCK).cold(0, k.ravel()).reshape(k.shape)

    k = np.array([0.05, 0.2, 0.6])
    actual = compute_zeldovich_spectra(k, compute_spectrum, 1.5)
    np.testing.assert_allclose(actual[[0, 1, 5], 0], compute_spectrum(k) * [k**0, k**0, -(k**2)], rtol=1e-4)

    # Integrate over the magnitudes p and r of two wavevectors whose sum is k.
    nodes, weights = np.polynomial.legendre.leggauss(200)
    for n, wavenumber in enumerate(k):
        plus, minus = wavenumber + (3 - wavenumber) * (nodes[:, None] + 1) / 2, wavenumber * nodes
        p, r = (plus + minus) / 2, (plus - minus) / 2
        powers = np.prod([x * compute_spectrum(x) * compute_filter_window(x, 1.5) ** 2 for x in (p, r)], axis=0)
        measure = np.outer(weights, weights) * (3 - wavenumber) / 4 * powers / (4 * np.pi**2)
        cosine = (wavenumber**2 - p**2 - r**2) / (2 * p * r)
        p_kernel, r_kernel = (p**2 + p * r * cosine) / p**2, (r**2 + p * r * cosine) / r**2
        kernels = np.array([p_kernel * r_kernel / 2, (p_kernel + r_kernel) / 2, cosine**0, cosine**2 - 1 / 3])
        expected = 2 * np.einsum("apr,bpr,pr->ab", kernels[2:], kernels, measure)
        np.testing.assert_allclose(actual[2:4, :4, n], expected, rtol=5e-3)


@pytest.mark.parametrize("seed_count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_mean_spectra_match_particle_ensemble(seed_count):
    """The spectrum has no power on the scale of the box, and the displacements damp it by half."""

    def compute_spectrum(k):
        return 4000 * (k / 0.2) ** 4 * np.exp(-((k / 0.2) ** 2))

    surrogate = Surrogate(200.0, 64, 0.5)
    shells = surrogate.build_shells()
    scale_noise = partial(linear_modes, box=200.0, spectrum=compute_spectrum)
    runs = np.array(
        [
            shells.compute_spectra(
                shells.select_modes(surrogate.compute_field_modes(scale_noise(white_noise(seed, 64))))
            )
            for seed in range(seed_count)
        ]
    )
    runs, mean = runs[..., 5:], surrogate.compute_mean_spectra(shells.k, compute_spectrum)[..., 5:]
    normalisation = np.sqrt(np.einsum("iik,jjk->ijk", mean, mean))
    assert np.all(abs(runs.mean(0) - mean) < 4 * runs.std(0) / np.sqrt(seed_count) + 0.007 * normalisation)
