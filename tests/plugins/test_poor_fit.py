"""Data that the model cannot describe stop the run, under Cobaya's samplers too."""

from dataclasses import replace

import cobaya
import numpy as np
import pytest
from cli_support import TRUE_BIAS, TRUE_COSMOLOGY, build_file_run, build_mock_dataset
from cobaya.log import LoggedError
from runs import build_uniform_param

from heft_likelihoods import InputError
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.plugins.run import open_model

PARAMS = TRUE_COSMOLOGY | TRUE_BIAS | {"b1_g": build_uniform_param(0, 3, [1.2, 0.01])}


def write_scaled_data(path, factors):
    data = build_mock_dataset()
    write_sacc(
        replace(data, values=data.values * factors, covariance=data.covariance * np.outer(factors, factors)), path
    )
    return path


def get_ell():
    return np.concatenate([spectrum.ell for spectrum in build_mock_dataset().spectra])


@pytest.mark.parametrize(("index", "label"), [(0, "g x g"), (1, "g x kappa")])
def test_d_ell_spectrum_is_rejected_at_initialisation(tmp_path, index, label):
    factors, rows = np.ones(len(get_ell())), build_mock_dataset().slices[index]
    factors[rows] = (get_ell() * (get_ell() + 1) / (2 * np.pi))[rows]
    path = write_scaled_data(tmp_path / "data.sacc", factors)
    with pytest.raises(InputError, match=rf"{label} has .* times the amplitude.*ell \(ell \+ 1\)"):
        open_model(build_file_run(path, PARAMS))
    assert open_model(build_file_run(path, PARAMS, allow_poor_fit=True)).likelihood


def test_amplitude_check_rejects_wrong_units_but_not_high_bias(tmp_path):
    with pytest.raises(InputError, match="times the amplitude"):
        open_model(build_file_run(write_scaled_data(tmp_path / "small.sacc", np.full(30, 1e-3)), PARAMS))
    high_bias_path = write_scaled_data(tmp_path / "biased.sacc", np.repeat([16, 4, 1], 10))
    assert open_model(build_file_run(high_bias_path, PARAMS)).likelihood


def build_misfit_run(tmp_path, **options):
    """Return an `mcmc` run on data of an ordinary amplitude, with alternating errors of 20σ."""
    data = build_mock_dataset()
    errors = 20 * (-1) ** np.arange(30) * np.sqrt(data.covariance.diagonal())
    write_sacc(replace(data, values=data.values + errors), path := tmp_path / "data.sacc")
    sampler_options = {"max_samples": 1500, "Rminus1_stop": 0, "seed": 1}
    return build_file_run(path, PARAMS, **options) | {"sampler": {"mcmc": sampler_options}}


@pytest.mark.slow
def test_mcmc_stops_on_poor_fit_unless_allowed(tmp_path):
    with pytest.raises(LoggedError, match=r"does not describe the data: chi2 = .*allow_poor_fit"):
        cobaya.run(build_misfit_run(tmp_path))
    _, sampler = cobaya.run(build_misfit_run(tmp_path, allow_poor_fit=True))
    assert sampler.products()["sample"]["chi2"].min() > 1000


def test_mcmc_without_gradients_fails_on_close(tmp_path):
    run = build_misfit_run(tmp_path)
    run["params"]["b1_g"] = {"prior": {"dist": "gamma", "a": 2}, "ref": [1.2, 0.01]}
    with pytest.raises(LoggedError, match="this chain is invalid"):
        cobaya.run(run)


def test_mcmc_from_distant_start_is_not_stopped(tmp_path):
    write_sacc(build_mock_dataset(), path := tmp_path / "data.sacc")
    params = PARAMS | {"b1_g": build_uniform_param(0, 3, 2.9) | {"proposal": 1e-6}}
    sampler_options = {"max_samples": 400, "learn_proposal": False, "seed": 1}
    _, sampler = cobaya.run(build_file_run(path, params) | {"sampler": {"mcmc": sampler_options}})
    chain = sampler.products()["sample"]
    assert len(chain) >= 400 and chain["chi2"].min() > 1000
