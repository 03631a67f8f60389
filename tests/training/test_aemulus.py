import numpy as np
import pytest
from scipy.integrate import quad
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.boxes import WIDE_BOUNDS
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.teachers.aemulus import (
    AEMULUS_KMAX,
    CALIBRATION_BOUNDS,
    Aemulus,
    compute_equivalent_w,
    find_equivalent_cosmologies,
)
from heft_likelihoods.training.teachers.linear_theory import TheorySpectra

POINT = {"H0": 70.0, "ombh2": 0.022, "omch2": 0.11, "As": 1.9e-9, "ns": 0.95, "mnu": 0.06, "w": -0.7, "wa": 0.0}
Z = np.array([0.0, 0.5, 2.0])


@pytest.fixture(scope="module")
def weights(shared):
    return shared / "aemulus_nu" / "weights.npz"


def build_theory(point):
    return TheorySpectra(load_emulator().linear, Cosmology(**point))


def test_networks_match_reference_values(weights):
    aemulus, reference = Aemulus(weights), np.load(weights.with_name("check_values.npz"))
    ombh2, omch2, w, ns, amplitude, h0, mnu = reference["params"][7]
    point = {"H0": h0, "ombh2": ombh2, "omch2": omch2, "As": 1e-9 * amplitude, "ns": ns, "mnu": mnu, "w": w}
    sigma8 = aemulus.compute_sigma8(point, reference["z"])
    assert sigma8 == pytest.approx(reference["sigma8_z"][7], rel=1e-5)
    expected = reference["P"][7, ..., : len(aemulus.k)]
    assert aemulus.compute_spectra(point, sigma8) == pytest.approx(expected, rel=1e-4, abs=1e-3)


def test_equivalent_w_preserves_distance_to_last_scattering():
    cosmology = Cosmology(**POINT | {"wa": -1.0})

    def compute_distance(z, w, wa):
        def compute_integrand(a):
            dark_energy = (1 - cosmology.omega_m) * a ** (-3 * (1 + w + wa)) * np.exp(-3 * wa * (1 - a))
            return 1 / (a**2 * np.sqrt(cosmology.omega_m / a**3 + dark_energy))

        return quad(compute_integrand, 1 / 1091, 1 / (1 + z))[0]

    for z, w in zip(Z, compute_equivalent_w(cosmology, Z, CALIBRATION_BOUNDS["w"]), strict=True):
        assert compute_distance(z, w, 0) == pytest.approx(compute_distance(z, -0.7, -1), rel=2e-5)


def test_equivalent_cosmologies_are_within_calibration_bounds():
    for point in build_design(WIDE_BOUNDS, 8, seed=3, kind="edges"):
        equivalents = find_equivalent_cosmologies(build_theory(point), np.array([0.0, 1.0, 3.0]), CALIBRATION_BOUNDS)
        for equivalent, z in equivalents:
            assert 0 <= z <= 3
            assert all(
                low <= getattr(equivalent.cosmology, name) <= high for name, (low, high) in CALIBRATION_BOUNDS.items()
            )


def test_teacher_matches_aemulus_above_k_join_and_one_loop_below(weights):
    pytest.importorskip("velocileptors")
    aemulus, lesson = Aemulus(weights), build_theory(POINT).build_lesson(Z, AEMULUS_KMAX, FIELDS[:5])
    actual, k_mask = aemulus(lesson), aemulus.k > 0.13
    expected = aemulus.compute_spectra(POINT, aemulus.compute_sigma8(POINT, Z))[..., k_mask]
    assert CubicSpline(lesson.k, actual, axis=-1)(aemulus.k[k_mask]) == pytest.approx(expected, rel=1e-3)
    assert actual[..., lesson.k < 0.02] == pytest.approx(lesson.one_loop[..., lesson.k < 0.02], rel=1e-6)
    # A discontinuity is half of the largest third difference. That of the raw networks is 1%.
    assert abs(np.diff(np.log(actual[:, :6]), 3)[..., lesson.k[3:] < 0.08]).max() / 2 < 5e-4


def test_response_predicts_held_out_cosmologies(weights):
    pytest.importorskip("velocileptors")
    lesson = build_theory(POINT).build_lesson(Z, AEMULUS_KMAX, FIELDS[:5])
    narrow_teacher = Aemulus(weights, {**CALIBRATION_BOUNDS, "w": (-1.3, -1.0), "mnu": (0.15, 0.47)})
    errors = (narrow_teacher(lesson) / Aemulus(weights)(lesson) - 1)[:, :6, lesson.k > 0.05]
    assert 1e-4 < np.percentile(abs(errors), 68) < 0.01


def test_file_without_weights_raises(weights):
    with pytest.raises(InputError, match="can't read the Aemulus ν weights"):
        Aemulus(weights.with_name("check_values.npz"))
