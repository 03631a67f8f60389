"""Scale cuts from kmax, and the validation of covariances."""

from dataclasses import replace

import numpy as np
import pytest
from runs import KAPPA, LENS, build_survey_run, get_likelihood_term

from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.likelihood.scale_cuts import validate_covariance
from heft_likelihoods.statistics.band_powers import BandPowers

THIN_BIN_TRACERS = {"g": LENS | {"nz": {"gaussian": {"mean": 0.6, "sigma": 0.01}}}, "kappa": KAPPA}
DISTANCE = 1540  # to z = 0.6, in Mpc/h


def load_cut_data(**options):
    run = build_survey_run(
        THIN_BIN_TRACERS,
        {"b1_g": 1.0} if "tracers" not in options else {},
        bands=(20, 2000, 40),
        extrapolate=False,
        **options,
    )
    return get_likelihood_term(load_likelihood(run)).data


@pytest.mark.parametrize(("options", "kmax"), [({}, 0.6), ({"tracers": {"g": {"bias": "linear"}}}, 0.1)])
def test_thin_bin_is_cut_at_kmax(options, kmax):
    auto_spectrum = load_cut_data(**options).spectra[0]
    assert auto_spectrum.tracers == ("g", "g")
    assert 0.85 * kmax < auto_spectrum.ell[-1] / DISTANCE < 1.15 * kmax


def test_explicit_range_above_kmax_is_rejected_with_valid_cut():
    with pytest.raises(
        InputError, match=r"g x g at ell = 1\d\d\d.* tracers.g.kmax = 0.6 .*cut g x g at ell <= \d+\.$"
    ) as error_info:
        load_cut_data(spectra=[{"tracers": ["g", "g"], "ell": [20, 1500]}])
    suggested_ell = int(str(error_info.value).split()[-1].rstrip("."))
    cut_data = load_cut_data(spectra=[{"tracers": ["g", "g"], "ell": [20, suggested_ell]}])
    assert suggested_ell - 1 < cut_data.spectra[0].ell[-1] <= suggested_ell


def test_kmax_above_emulator_limit_is_rejected():
    with pytest.raises(InputError, match="kmax = 2 exceeds"):
        load_cut_data(tracers={"g": {"kmax": 2}})


def test_covariance_error_names_data_point():
    ell, sigma = np.array([10.0, 20.0, 30.0]), np.array([1e-3, 1e-8, 1e-13])
    data = Dataset("file", {}, (BandPowers(("a", "b"), ell, ell, np.eye(3)),), np.ones(3), np.diag(sigma**2))
    validate_covariance(data)
    correlations_by_message = {
        "not positive definite after cuts, at data point a x b at ell = 30": [[1, 0, 0], [0, 1, 1.1], [0, 1.1, 1]],
        "not positive definite after cuts, at data point a x b at ell = 20": [[1, 1, 0], [1, 1, 0], [0, 0, 1]],
        "not positive definite, at data point a x b at ell = 20": np.diag([1, -1, 1]),
        "NaN or infinity, at data point a x b at ell = 30": np.diag([1, 1, np.nan]),
    }
    for message, correlation in correlations_by_message.items():
        with pytest.raises(InputError, match=message):
            validate_covariance(replace(data, covariance=correlation * np.outer(sigma, sigma)))
