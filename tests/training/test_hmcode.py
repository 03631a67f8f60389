import camb
import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.training.teachers.hmcode import compute_hmcode_spectrum, extrapolate_linear_spectra

POINT = {"H0": 62.0, "ombh2": 0.0224, "omch2": 0.11, "As": 2.1e-9, "ns": 0.96, "mnu": 0.3, "w": -0.7, "wa": -0.8}
Z, K = np.array([0.0, 1.0, 3.0]), np.geomspace(1e-4, 30, 400)


@pytest.fixture(scope="module")
def camb_spectra():
    settings = {"num_massive_neutrinos": 3, "dark_energy_model": "ppf", "halofit_version": "mead2020", "kmax": 20}
    results = camb.get_results(
        camb.set_params(**POINT, **settings, redshifts=Z[::-1], WantCls=False, WantTransfer=True)
    )
    requests = [(False, "delta_tot"), (False, "delta_nonu"), (True, "delta_tot")]
    return [
        results.get_matter_power_interpolator(is_nonlinear, field, field).P(Z, K) for is_nonlinear, field in requests
    ]


def test_hmcode_matches_camb(camb_spectra):
    p_m, p_cb, nonlinear = camb_spectra
    assert compute_hmcode_spectrum(Cosmology(**POINT), Z, K, p_m, p_cb) == pytest.approx(nonlinear, rel=3e-3)


def test_linear_extrapolation_matches_camb(camb_spectra):
    k_mask = K < 10
    actual = extrapolate_linear_spectra(K[k_mask], camb_spectra[0][:, k_mask], POINT["ns"], K)
    assert actual == pytest.approx(camb_spectra[0], rel=5e-3)
