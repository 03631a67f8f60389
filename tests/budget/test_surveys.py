"""The response to P(k) and the systematic shifts against pyccl, for the survey of Bartlett et al. 2025, figure 7."""

import numpy as np
import pytest

from heft_likelihoods.budget.systematics import SystematicAmplitudes, compute_shifts, compute_spk_suppression
from heft_likelihoods.cli.budget import build_forecast
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K, SURROGATE_Z

ccl = pytest.importorskip("pyccl")
COSMOLOGY = ccl.Cosmology(Omega_c=0.25337, Omega_b=0.04933, h=0.68, sigma8=0.82, n_s=0.96)
REDSHIFTS = np.linspace(0, 3.6, 700)


@pytest.fixture(scope="module")
def forecast():
    return build_forecast("lsst-lrg")


@pytest.fixture(scope="module")
def fractional_shifts(forecast):
    """Each spectrum's ℓ, and its shifts as fractions of its signal."""
    (signal, shifts), data = compute_shifts(forecast, SystematicAmplitudes()), forecast.likelihood.data
    return {
        spectrum.tracers: (spectrum.ell, {name: (shift / signal)[rows] for name, shift in shifts.items()})
        for spectrum, rows in zip(data.spectra, data.slices, strict=True)
    }


def build_source_tracer(mean=1.16, sigma=0.16, alignment=0.0):
    nz = np.exp(-0.5 * ((REDSHIFTS - mean) / sigma) ** 2)
    return ccl.WeakLensingTracer(COSMOLOGY, dndz=(REDSHIFTS, nz), ia_bias=(REDSHIFTS, alignment + 0 * REDSHIFTS))


def test_statistical_error_matches_gaussian_formula(forecast):
    data = forecast.likelihood.data
    ell, signal, sigma = data.spectra[0].ell, data.values[data.slices[0]], forecast.sigma[data.slices[0]]
    width, shot_noise = (data.spectra[0].window > 0).sum(1), 1 / (311 * (180 / np.pi) ** 2)
    np.testing.assert_allclose(sigma, (signal + shot_noise) * np.sqrt(2 / ((2 * ell + 1) * width * 0.35)), rtol=1e-6)


def test_median_k_of_narrow_bin_is_ell_over_chi(forecast):
    data = forecast.likelihood.data
    np.testing.assert_allclose(forecast.response.sum((1, 2)), data.values, rtol=1e-4)
    chi = 0.68 * COSMOLOGY.comoving_radial_distance(1 / 1.633)
    np.testing.assert_allclose(forecast.median_k[data.slices[0]][:18], data.spectra[0].ell[:18] / chi, rtol=0.09)


def test_target_metric_is_in_sigma_below_kmax(forecast):
    target, is_selected = forecast.build_target(0.5, 68, 0.6), forecast.median_k <= 0.6
    max_error = (0.01 * forecast.likelihood.data.values / forecast.sigma)[is_selected].max()
    errors = np.full((3, len(SURROGATE_Z), np.sum(SURROGATE_K <= 0.6)), 0.01)
    assert target.compute_metric(errors) == pytest.approx(max_error, rel=0.01)


def test_photo_z_and_alignment_shifts_match_pyccl(fractional_shifts):
    ell, actual = fractional_shifts["lsst3", "lsst4"]

    def compute_spectrum(dz=0.0, alignment=0.0):
        return COSMOLOGY.angular_cl(
            build_source_tracer(1.16 + dz, 0.16, alignment), build_source_tracer(1.8 + dz, 0.36, alignment), ell
        )

    np.testing.assert_allclose(actual["source photo-z"], compute_spectrum(dz=0.015) / compute_spectrum() - 1, rtol=0.05)
    np.testing.assert_allclose(actual["alignments"], compute_spectrum(alignment=1) / compute_spectrum() - 1, rtol=0.08)
    assert not actual["linear bias"].any() and not actual["lens photo-z"].any()


def test_feedback_and_linear_bias_shifts_match_published_sizes(fractional_shifts):
    ell, actual = fractional_shifts["lrg", "lrg"]
    k = ell / (0.68 * COSMOLOGY.comoving_radial_distance(1 / 1.633))
    np.testing.assert_allclose(actual["feedback, C-OWLS"][2:], (-0.07 * k**2 / (1 + (1.8 * k) ** 2))[2:], rtol=0.06)
    assert (
        abs(actual["linear bias"][k < 0.1]).max()
        < 0.02
        < abs(fractional_shifts["lrg", "lsst3"][1]["linear bias"]).max()
    )


def test_spk_suppression_is_within_hydrodynamic_range(forecast):
    pytest.importorskip("pyspk")
    ratio = compute_spk_suppression(forecast)
    assert 0.85 < np.interp(1, WAVENUMBERS, ratio[0]) < 0.995
    np.testing.assert_allclose(ratio[:, WAVENUMBERS < 0.03], 1, atol=1e-3)
