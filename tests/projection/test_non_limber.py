import importlib.util
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from bessel import build_exact_model, compile_spectra, compute_direct_spectra, compute_max_error
from scipy.interpolate import CubicSpline
from scipy.special import erf, hyp2f1

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.eisenstein_hu import compute_transfer_function
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, LinearTheory
from heft_likelihoods.tracers.kinds import build_tracer_model

LINEAR_THEORY = LinearTheory(HalofitModel())
MASSLESS_PLANCK = replace(PLANCK, mnu=0.0)


def build_gaussian_tracer(mean, sigma, kind="galaxies"):
    z = np.linspace(max(mean - 5 * sigma, 0), mean + 5 * sigma, 200)
    return build_tracer_model(
        kind, z, np.exp(-(((z - mean) / sigma) ** 2) / 2), "linear" if kind == "galaxies" else None
    )


def build_top_hat_tracer(min_z, max_z, smoothing=0.005):
    z = np.linspace(min_z - 4 * smoothing, max_z + 4 * smoothing, 200)
    return build_tracer_model("galaxies", z, erf((z - min_z) / smoothing) - erf((z - max_z) / smoothing), "linear")


def test_narrow_broad_and_adjacent_bins_match_bessel_sums():
    tabulated_tracer = replace(
        build_gaussian_tracer(0.45, 0.07), bias_table=(np.array([0.0, 1.0]), np.array([0.5, 1.5]))
    )
    tracers = [
        build_top_hat_tracer(0.49, 0.54),
        build_top_hat_tracer(0.54, 0.60),
        build_gaussian_tracer(0.52, 0.008),
        tabulated_tracer,
    ]
    ell = [2, 3, 10, 40, 120]
    compute_spectra = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell))
    for fnl in (0.0, 20.0, -20.0):
        nuisances = {
            "b": np.array([0.8, 2.0, 3.0, 2.0]),
            "smag": np.array([0.0, 1.2, 0.4, 1.0]),
            "p": np.array([1.0, 1.0, 0.5, 1.6]),
            "fNL": fnl,
        }
        expected = compute_direct_spectra(LINEAR_THEORY, MASSLESS_PLANCK, tracers, nuisances, ell, kmax=0.7, step=3.0)
        assert compute_max_error(compute_spectra(MASSLESS_PLANCK, nuisances), expected) < 2e-3


@pytest.mark.slow
def test_dominant_fnl_matches_bessel_sums():
    tracers, ell = [build_gaussian_tracer(1.5, 0.2), build_gaussian_tracer(1.9, 0.05)], [2, 5, 20]
    nuisances = {"b": np.array([3.0, 4.0]), "smag": np.array([0.2, 0.6]), "fNL": 100.0}
    expected = compute_direct_spectra(LINEAR_THEORY, MASSLESS_PLANCK, tracers, nuisances, ell, kmax=0.15, step=6.0)
    compute_spectra = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell))
    assert expected[0, 0, 0] > 5 * compute_spectra(MASSLESS_PLANCK, nuisances | {"fNL": 0.0})[0, 0, 0]
    assert compute_max_error(compute_spectra(MASSLESS_PLANCK, nuisances), expected) < 3e-3


def test_limber_includes_fnl_and_bias_table():
    tracer = replace(build_gaussian_tracer(1.0, 0.15), bias_table=(np.array([0.0, 2.0]), np.array([0.6, 1.6])))
    ell = np.array([2, 20, 200])
    nuisances = {"b": np.array([2.0]), "p": np.array([0.5]), "fNL": -40.0}
    limber_model = replace(build_exact_model([tracer], ell), non_limber=None)
    actual = compile_spectra(LINEAR_THEORY, limber_model)(MASSLESS_PLANCK, nuisances)[:, 0, 0]

    z, omega_m = tracer.z, MASSLESS_PLANCK.omega_m
    power_spectra = compile_function(
        lambda cosmology: LINEAR_THEORY.compute_power_spectra(cosmology, z), call_count="few"
    )(MASSLESS_PLANCK)
    chi = power_spectra.background.chi
    k = (ell[:, None] + 0.5) / chi
    power = np.exp(
        [
            CubicSpline(np.log(WAVENUMBERS), np.log(row))(np.log(row_k))
            for row, row_k in zip(power_spectra.linear_cb, k.T, strict=True)
        ]
    ).T
    compute_transfer = compile_function(
        lambda cosmology: compute_transfer_function(cosmology, k.ravel()), call_count="few"
    )
    transfer = compute_transfer(MASSLESS_PLANCK).reshape(k.shape)
    growth = hyp2f1(1 / 3, 1, 11 / 6, (1 - 1 / omega_m) / (1 + z) ** 3) / (1 + z)
    bias = 2.0 * (0.6 + 0.5 * z)
    bias = bias + 3 * -40.0 * 1.686 * (bias - 0.5) * omega_m / (2997.92458**2 * k**2 * transfer * growth)
    weight = (tracer.nz / np.trapezoid(tracer.nz, z)) ** 2 * power_spectra.background.hubble / chi**2
    assert actual == pytest.approx(np.trapezoid(weight * bias**2 * power, z), rel=3e-3)


def test_irregular_distributions_match_bessel_sums_from_monopole():
    z = np.linspace(0.1, 0.4, 61)
    noisy_nz = np.exp(-(((z - 0.25) / 0.05) ** 2) / 2) + 0.1 * np.random.default_rng(0).standard_normal(len(z))
    tracers = [
        build_tracer_model("galaxies", np.array([0.2, 0.23]), np.ones(2), "linear"),
        build_tracer_model("galaxies", z, noisy_nz, "linear"),
        build_tracer_model("galaxies", z[19:22], np.array([0.0, 1.0, 0.0]), "linear"),
        replace(build_gaussian_tracer(0.2, 0.02), max_shift=0.03),
        build_tracer_model("galaxies", z - 0.1, (z - 0.1) * np.exp(-(((z - 0.1) / 0.08) ** 2)), "linear"),
    ]
    ell, nuisances = [0, 1, 2, 7, 30], {"smag": np.full(5, 0.9), "dz": np.array([0, 0, 0, 0.03, 0])}
    expected = compute_direct_spectra(LINEAR_THEORY, PLANCK, tracers, nuisances, ell, kmax=2.5, step=0.7)
    actual = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell))(PLANCK, nuisances)
    assert compute_max_error(actual, expected) < 2e-3


@pytest.mark.slow
def test_shear_alignments_and_cmb_lensing_match_bessel_sums():
    tracers = [
        build_gaussian_tracer(0.6, 0.1),
        build_gaussian_tracer(0.7, 0.15, "shear"),
        build_gaussian_tracer(1.5, 0.3, "shear"),
        build_tracer_model("cmb_lensing"),
    ]
    ell, nuisances = [2, 8], {"b": np.full(4, 2.0), "smag": np.full(4, 1.0), "A_IA": np.full(4, 1.0)}
    expected = compute_direct_spectra(LINEAR_THEORY, MASSLESS_PLANCK, tracers, nuisances, ell, kmax=0.4, step=5.0)
    actual = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell))(MASSLESS_PLANCK, nuisances)
    assert compute_max_error(actual, expected) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("rsd", [True, False])
def test_scale_dependent_growth_matches_bessel_sums(rsd):
    massive_cosmology, ell = replace(PLANCK, mnu=0.6), [2, 10, 60]
    tracers = [build_top_hat_tracer(0.3, 0.35), build_gaussian_tracer(0.5, 0.12)]
    nuisances = {"b": np.array([0.7, 1.0]), "smag": np.full(2, 1.0)}
    expected = compute_direct_spectra(
        LINEAR_THEORY, massive_cosmology, tracers, nuisances, ell, kmax=0.7, rsd=rsd, step=3.0
    )
    actual = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell, rsd=rsd))(massive_cosmology, nuisances)
    assert compute_max_error(actual, expected) < 2e-3


@pytest.mark.slow
def test_non_integer_multipoles_match_interpolation():
    ell = np.array([1.5, 8, 9, 9.5, 10, 11])
    vector_model = build_exact_model([build_top_hat_tracer(0.49, 0.54)], ell)
    spectrum = compile_spectra(LINEAR_THEORY, vector_model)(PLANCK, {"smag": np.ones(1)})[:, 0, 0]
    assert spectrum[0] > 0
    assert spectrum[3] == pytest.approx(np.array([-1, 9, 9, -1]) @ spectrum[[1, 2, 4, 5]] / 16, rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("z", "nz"),
    [([0.5, 0.6], [1, 1]), ([0.4999, 0.5, 0.55, 0.5501, 0.6, 0.6001], [0, 1, 1, 0.5, 0.5, 0])],
    ids=["top_hat", "histogram"],
)
def test_derivatives_match_finite_differences_for_bin_with_steps(x64, z, nz):
    tracer = build_tracer_model("galaxies", np.array(z), np.array(nz, dtype=float), "linear", max_shift=0.01)
    vector_model = build_exact_model([tracer], [5, 80])

    def compute_spectrum(x):
        power_spectra = LINEAR_THEORY.compute_power_spectra(
            replace(PLANCK, omch2=0.12 + x[0], w=-1 + x[1]), vector_model.grid.nodes
        )
        return vector_model(power_spectra, {"dz": x[2:]})[:, 0]

    steps = np.diag([2e-3, 3e-2, 1e-3])
    compute_jvp = compile_function(lambda x, step: jax.jvp(compute_spectrum, (x,), (step,)), call_count="few")
    for step in steps:
        difference = (compute_jvp(step, step)[0] - compute_jvp(-step, step)[0]) / 2
        value, derivative = compute_jvp(0 * step, step)
        assert derivative / value == pytest.approx(difference / value, rel=0.02, abs=5e-5)


def test_too_narrow_bin_raises():
    with pytest.raises(InputError, match=r"mean 1 is too narrow.*projection: limber"):
        build_exact_model([build_tracer_model("galaxies", np.array([1, 1.0001]), np.ones(2), "linear")], [10, 1000])


def test_n5k_challenge(shared):
    spec = importlib.util.spec_from_file_location("n5k", Path(__file__).parents[2] / "benchmarks" / "n5k.py")
    n5k = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(n5k)
    challenge = n5k.Challenge(shared / "n5k")
    assert challenge.compute_delta_chi2(challenge.build_heft_function()()) < 0.2
