"""The built-in emulator against simulations and Boltzmann codes, at cosmologies that it was not trained on."""

from concurrent.futures import ThreadPoolExecutor

import camb
import emulator_errors
import numpy as np
import pytest

from heft_likelihoods.core.files import load_result
from heft_likelihoods.emulator import BUILT_IN_PATH, load_emulator
from heft_likelihoods.training.boxes import TIER_1, WIDE_BOUNDS
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.teachers.aemulus import CALIBRATION_BOUNDS, Aemulus
from heft_likelihoods.training.teachers.class_runs import run_class_batch

EMULATOR = load_emulator()
DESI_POINT = {
    "H0": 63.6,
    "ombh2": 0.0224,
    "omch2": 0.12,
    "As": 2.1e-9,
    "ns": 0.965,
    "mnu": 0.06,
    "w": -0.42,
    "wa": -1.75,
}


def test_file_is_small_and_has_wide_bounds():
    assert EMULATOR.box == WIDE_BOUNDS
    assert "Aemulus" in load_result(BUILT_IN_PATH, "emulator", 1)[1]["made_from"]["teacher"]
    assert BUILT_IN_PATH.stat().st_size < 2e6


def test_matter_and_galaxy_spectra_match_aemulus(shared):
    aemulus = Aemulus(shared / "aemulus_nu" / "weights.npz")
    _, errors = emulator_errors.compute_aemulus_errors(
        EMULATOR, aemulus, build_design(CALIBRATION_BOUNDS, 200, seed=11)
    )
    for spectrum in range(3):
        assert np.all(emulator_errors.compute_percentiles(errors[:, :, spectrum]) < [0.15, 0.4])


def test_basis_spectra_match_aemulus_reference_values(shared):
    reference = np.load(shared / "aemulus_nu" / "check_values.npz")
    k_mask = (reference["k"] > 0.1) & (reference["k"] < 0.95)
    errors = []
    for (ombh2, omch2, w, ns, amplitude, h0, mnu), expected in zip(reference["params"], reference["P"], strict=True):
        point = {"H0": h0, "ombh2": ombh2, "omch2": omch2, "As": 1e-9 * amplitude, "ns": ns, "mnu": mnu, "w": w}
        errors.append(EMULATOR.basis_spectra(point, reference["z"], reference["k"][k_mask]) / expected[..., k_mask] - 1)
    errors_by_pair = np.percentile(np.abs(errors), 68, axis=(0, 1, 3))
    assert np.all(errors_by_pair[:6] < 0.002)
    assert np.all(errors_by_pair[6:] < 0.01)


def test_spectra_match_kun_simulations(shared):
    _, errors = emulator_errors.compute_kun_errors(EMULATOR, shared)
    assert len(errors) >= 45
    assert emulator_errors.compute_percentiles(errors[:, :, 0])[0] < 0.6
    assert emulator_errors.compute_percentiles(errors[:, :, 1])[0] < 1


@pytest.mark.parametrize(
    ("parameter_bounds", "point_count"), [(WIDE_BOUNDS, 4), pytest.param(TIER_1, 48, marks=pytest.mark.slow)]
)
def test_linear_theory_and_background_match_class(parameter_bounds, point_count):
    pytest.importorskip("classy")
    points = build_design(parameter_bounds, point_count, seed=12)
    points[0]["mnu"] = parameter_bounds["mnu"][0]
    runs = run_class_batch(points, executor=ThreadPoolExecutor(1)).results.values()
    _, spectra, sigma8, rdrag = emulator_errors.compute_class_errors(EMULATOR, points, runs)
    assert np.all(emulator_errors.compute_percentiles(spectra) < [0.1, 0.3])
    assert abs(sigma8).max() < 1e-3
    assert abs(rdrag).max() < 5e-4
    assert abs(emulator_errors.compute_background_errors(points)).max() < 2e-4


def test_matter_spectrum_matches_camb_hmcode_at_high_k_and_z():
    z, k = np.array([0, 1, 3, 5, 30]), np.geomspace(1e-3, 30, 60)
    settings = {"num_massive_neutrinos": 3, "dark_energy_model": "ppf", "halofit_version": "mead2020", "kmax": 20}
    results = camb.get_results(
        camb.set_params(**DESI_POINT, **settings, redshifts=z[::-1], WantCls=False, WantTransfer=True)
    )
    linear, p_hmcode = (
        results.get_matter_power_interpolator(nonlinear=is_nonlinear).P(z, k) for is_nonlinear in (False, True)
    )
    assert EMULATOR.linear_spectra(DESI_POINT, z, k)[0] == pytest.approx(linear, rel=0.015)

    ratio = EMULATOR.basis_spectra(DESI_POINT, z, k)[:, 0] / p_hmcode
    assert ratio[:, k < 0.03] == pytest.approx(1, abs=0.005)
    # HMcode differs from simulations by several percent at k = 1, so the emulator uses only its shape.
    assert ratio == pytest.approx(1, abs=0.15)
    assert (ratio / ratio[:, -1:])[:3, k > 2] == pytest.approx(1, abs=0.015)


def test_abacus_mock_requires_quadratic_bias(shared):
    assert abs(emulator_errors.fit_abacus_mock(EMULATOR, shared, is_quadratic=True)[2]).max() < 0.01
    assert abs(emulator_errors.fit_abacus_mock(EMULATOR, shared, is_quadratic=False)[2]).max() > 0.03


@pytest.mark.parametrize("point", [DESI_POINT, *build_design(WIDE_BOUNDS, 4, seed=13)])
def test_large_scales_and_early_times_are_linear(point):
    for z, k in ([0, 1, 10], np.geomspace(1e-4, 3e-3, 9)), ([100, 300, 1090], np.geomspace(1e-4, 1, 30)):
        p_m, p_cb = EMULATOR.linear_spectra(point, z, k)
        p_cross = np.sqrt(p_m * p_cb)
        basis = EMULATOR.basis_spectra(point, z, k)
        assert basis[:, :6] == pytest.approx(np.stack([p_m, p_cross, p_cb, p_cross, p_cb, p_cb], axis=1), rel=1e-3)


def test_quadratic_spectra_match_one_loop_at_low_k_and_high_z():
    pytest.importorskip("velocileptors")
    from heft_likelihoods.emulator.one_loop import OneLoop

    z, k = np.array([0.0, 1.0, 20.0]), np.geomspace(1e-3, 10, 400)
    p_m, p_cb = EMULATOR.linear_spectra(DESI_POINT, z, k)
    one_loop = OneLoop(k, p_cb[1]).compute_spectra(k, p_cb, p_m)[:, 6:]
    error = (
        abs(EMULATOR.basis_spectra(DESI_POINT, z, k)[:, 6:] - one_loop) / abs(one_loop[..., k < 0.5]).max(-1)[..., None]
    )
    assert error[..., k < 0.03].max() < 0.01
    assert error[2][:, k < 0.5].max() < 0.03


def compute_roughness(values, axis):
    """Return the largest third difference, which is twice the size of a discontinuity and small for a smooth curve."""
    return abs(np.diff(values, 3, axis=axis)).max()


@pytest.mark.parametrize("point", [DESI_POINT, *build_design(WIDE_BOUNDS, 4, seed=14)])
def test_spectra_are_continuous_in_k_and_z(point):
    z, k = np.geomspace(1, 1200, 700) - 1, np.geomspace(1e-4, 100, 2800)
    spectra_in_k = emulator_errors.compute_observables(EMULATOR.basis_spectra(point, [0, 1, 3, 8], k))
    spectra_in_z = emulator_errors.compute_observables(EMULATOR.basis_spectra(point, z, [0.01, 0.1, 0.9, 30]))
    assert compute_roughness(np.log(spectra_in_k), axis=2) < 2e-4
    assert compute_roughness(np.log(spectra_in_z), axis=0) < 2e-4
