"""The choice between Limber's and exact spectra under `projection: auto`."""

import logging
import re
from dataclasses import replace

import numpy as np
import pytest
from runs import KAPPA, LENS, NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param, get_likelihood_term

from heft_likelihoods import load_likelihood
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.likelihood.assembly import predict_data_vector
from heft_likelihoods.likelihood.projection_choice import build_exact_model
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.likelihood.whitening import Whitening

THIN_BINS = {"g": LENS | {"per_deg2": 1e5, "bins": {"edges": [0.5, 0.56, 0.62], "smoothing": 0.005}}}


def build_thin_bins_run(params=(), **options):
    """Return a run on two thin adjacent bins, with their cross-spectrum."""
    params = {"b_g0": 2.0, "b_g1": 2.0, "smag_g0": 1.0, "smag_g1": 1.0} | dict(params)
    tracer_options = {"g0": {"bias": "linear"}, "g1": {"bias": "linear"}}
    return build_survey_run(
        THIN_BINS, params, "Halofit", **{"tracers": tracer_options, "every_spectrum": True} | options
    )


def load_with_projection_log(caplog, run):
    """Return a run's likelihood, and the projection and χ² that it logs."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "heft_likelihoods"):
        likelihood = load_likelihood(run)
    name, chi2 = re.search(r"projection: (\w+).*chi2 = (\S+)\.\n", caplog.text).groups()
    return likelihood, name, float(chi2)


def test_auto_selects_limber_for_shear_and_its_mock(caplog):
    run = build_survey_run({"s": SOURCE}, NO_ASTROPHYSICS, "Halofit", projection="auto")
    likelihood, name, chi2 = load_with_projection_log(caplog, run)
    assert (name, get_likelihood_term(likelihood).data_vector_model.non_limber) == ("limber", None)
    assert 0 < chi2 < 1e-3
    assert likelihood.predict({}) == pytest.approx(get_likelihood_term(likelihood).data.values, rel=1e-9)


@pytest.mark.slow
def test_auto_selects_exact_for_thin_bins(caplog):
    likelihood, name, chi2 = load_with_projection_log(
        caplog, build_thin_bins_run(bands=(2, 3000, 12), f_sky=0.7, projection="auto")
    )
    exact, (component,) = get_likelihood_term(likelihood), likelihood.model.likelihood.values()
    likelihood_spec, data = component.likelihood_spec, exact.data
    limber = replace(exact, data_vector_model=likelihood_spec.build_models(data.tracers, data.spectra)[0])
    truth = ParameterPoint(replace(PLANCK, H0=67.0, ombh2=0.0224, ns=0.96), likelihood.parameters.fixed)

    def compute_chi2(data_model):
        prediction = predict_data_vector(data_model, exact.parameter_map, likelihood_spec.model, truth)
        return np.sum((exact.whitening @ (prediction - data.values)) ** 2)

    # The mock has exact spectra at every ℓ.
    assert name == "exact"
    assert compute_chi2(limber.data_vector_model) == pytest.approx(chi2, rel=0.1)
    assert compute_chi2(exact.data_vector_model) < 0.02 < 20 < chi2
    precise_model = build_exact_model(
        likelihood_spec, replace(limber, whitening=Whitening.from_covariance(limber.data.covariance / 30**2))
    )[0]
    assert 300 < exact.data_vector_model.transition_ell < precise_model.transition_ell


@pytest.mark.slow
@pytest.mark.parametrize(
    "fnl_params", [{"fNL": build_uniform_param(-300, 300, 0)}, {"fNL": build_uniform_param(-300, 0, -1)}]
)
def test_auto_accounts_for_fnl_prior_range(caplog, fnl_params):
    quasars = {"q": LENS | {"nz": {"gaussian": {"mean": 2.0, "sigma": 0.4}}, "per_deg2": 5}}
    params = {"b_q": build_uniform_param(0, 8, 1), "smag_q": 0.4}
    options = {"tracers": {"q": {"bias": "linear"}}, "projection": "auto", "rsd": False}
    gaussian_chi2, fnl_chi2 = (
        load_with_projection_log(
            caplog, build_survey_run(quasars, params | extra_params, "Halofit", (4, 100, 8), 0.5, **options)
        )[2]
        for extra_params in ({}, fnl_params)
    )
    assert fnl_chi2 > 10 * gaussian_chi2


@pytest.mark.slow
def test_heft_linear_bias_is_one_plus_b1():
    def predict_data(bias, params):
        run = build_survey_run(
            {"g": LENS, "k": KAPPA}, params | {"smag_g": 1.0, "fNL": 30}, bands=(2, 100, 6), projection="exact"
        )
        run["likelihood"]["heft_likelihoods.AngularSpectra"]["tracers"] = {"g": {"bias": bias}}
        return load_likelihood(run | {"theory": {"heft_likelihoods.HEFT": {"nonlinear": False}}}).predict({})

    heft = predict_data("heft", {"b1_g": 1.3, "b2_g": 0.5, "bs_g": 0})
    assert heft == pytest.approx(predict_data("linear", {"b_g": 2.3}), rel=1e-5)


@pytest.mark.slow
def test_exact_cmb_lensing_gradient_matches_finite_difference():
    params = {"omch2": build_uniform_param(0.1, 0.14, 0.12), "bk2_matter": 0.0, "R_matter": 2.0}
    run = build_survey_run({"k": KAPPA}, params, "Halofit", (2, 100, 6), projection="exact", every_spectrum=True)
    likelihood = load_likelihood(run)
    difference = (likelihood.loglike({"omch2": 0.1301}) - likelihood.loglike({"omch2": 0.1299})) / 2e-4
    assert likelihood.value_and_grad({"omch2": 0.13})[1]["omch2"] == pytest.approx(difference, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correction": "alpha.npz"}, "require `projection: debiased`; this run has limber"),
        ({"reference": "camb", "projection": "auto"}, "require `projection: debiased`; this run has auto"),
        ({"spectra": [{"tracers": ["g0", "g0"]}]}, "either spectra or every_spectrum"),
        ({"projection": "exakt"}, "'auto', 'limber', 'exact' or 'debiased'"),
    ],
)
def test_invalid_projection_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        load_likelihood(build_thin_bins_run(**options))
