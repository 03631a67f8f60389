import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import (
    SURROGATE_K,
    SURROGATE_Z,
    compute_sample_variance,
    compute_surrogate_simulation,
    draw_noise,
)


def test_surrogate_matches_camb_hmcode():
    pytest.importorskip("velocileptors")
    camb = pytest.importorskip("camb")
    settings = {name: getattr(PLANCK, name) for name in ("H0", "ombh2", "omch2", "As", "ns", "mnu")}
    params = camb.set_params(**settings, num_massive_neutrinos=3, halofit_version="mead2020")
    expected = camb.get_matter_power_interpolator(params, zs=SURROGATE_Z, kmax=30).P(SURROGATE_Z, SURROGATE_K)
    run = compute_surrogate_simulation(PLANCK, compute_linear_spectra(PLANCK, SURROGATE_Z, WAVENUMBERS))
    actual = run["one_loop"][:, 0] * np.exp(run["ln_ratio"])
    np.testing.assert_allclose(actual[:, SURROGATE_K > 0.35], expected[:, SURROGATE_K > 0.35], rtol=0.004)
    np.testing.assert_allclose(actual, expected, rtol=0.015)  # the acoustic peaks are those of 1-loop theory


def test_sample_variance_matches_mode_count():
    axis = 2 * np.pi / 500 * np.arange(-20, 21)
    k = np.sqrt(axis[:, None, None] ** 2 + axis[:, None] ** 2 + axis**2)
    mode_count = np.count_nonzero(abs(k - 0.2) < 0.02)
    assert compute_sample_variance(np.array(0.2), 0.04, 500) == pytest.approx(np.sqrt(2 / mode_count), rel=0.01)


def test_control_variates_reduce_noise_only_at_low_k():
    linear = np.tile(compute_linear_spectra(PLANCK, SURROGATE_Z, WAVENUMBERS)[1], (2000, 1, 1))
    sample_variance = compute_sample_variance(SURROGATE_K, 0.01, 1000)
    noise_ratio = draw_noise(linear, 1000, np.random.default_rng(0)).std(0) / sample_variance
    assert noise_ratio[0, 0] < 0.1
    np.testing.assert_allclose(noise_ratio[:, -1], 1, rtol=0.06)
