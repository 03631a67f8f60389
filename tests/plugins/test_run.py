"""`load_likelihood`, its `Posterior`, and its input validation."""

import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from runs import KAPPA, LENS, SOURCE, build_normal_param, build_survey_run, build_uniform_param

from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.core.compilation import compile_function

PARAMS = {
    "logA": build_uniform_param(2.5, 3.4, 3.0) | {"drop": True},
    "As": {"value": "lambda logA: 1e-10 * np.exp(logA)"},
    "H0": build_uniform_param(55, 80, 67),
    "omch2": build_uniform_param(0.1, 0.14, 0.12),
    "ombh2": build_normal_param(0.0224, 0.0005),
    "ns": build_uniform_param(0.93, 1.0, 0.96),
    "mnu": build_uniform_param(0, 0.4, 0.1),
    "w": build_uniform_param(-1.3, -0.3, -0.9),
    "wa": build_uniform_param(-1, 0.4, -0.2),
    "b1_g": build_uniform_param(0, 3, 1.0),
    "A_IA": build_uniform_param(-3, 3, 0.7),
    "bk2_matter": build_uniform_param(0, 1, 0.3),
    "dz_g": build_normal_param(0.003, 0.01),
    "wz_s": build_normal_param(1.02, 0.02),
    "m_s": build_normal_param(0, 0.01),
    "S8": {"derived": True},
    "ratio": {"derived": "lambda S8, H0: S8 / H0"},
}


@pytest.fixture(scope="module")
def likelihood():
    info = build_survey_run({"g": LENS, "s": SOURCE, "kappa": KAPPA}, PARAMS, bands=(40, 800, 4), f_sky=0.02)
    return load_likelihood(
        info | {"prior": {"coupling": "lambda ns, w: stats.norm.logpdf(ns - w, loc=1.9, scale=0.2)"}}
    )


@pytest.fixture(scope="module")
def point(likelihood):
    offsets = 0.03 * likelihood.posterior.priors.width * np.random.default_rng(0).standard_normal(len(likelihood.names))
    return dict(zip(likelihood.names, likelihood.posterior.reference + offsets, strict=True))


def test_nuisances_are_sampled_by_default(likelihood):
    assert set(likelihood.names) - set(PARAMS) == {"b2_g", "bs_g", "smag_g", "eta_IA", "R_matter"}
    assert [likelihood.reference[name] for name in ("b2_g", "smag_g", "eta_IA")] == [0, 0.4, 0]
    pairs = [spectrum.tracers for data in likelihood.data.values() for spectrum in data.spectra]
    assert pairs == [("g", "g"), ("g", "s"), ("g", "kappa"), ("s", "s"), ("s", "kappa")]


def test_posterior_matches_cobaya(likelihood, point):
    expected, posterior, x = likelihood.model.logposterior(point), likelihood.posterior, np.array(list(point.values()))
    evaluate_point = compile_function(
        lambda x: (posterior.log_density(x), posterior.compute_derived(x)), call_count="few"
    )
    log_density, derived = evaluate_point(x)
    assert likelihood.loglike(point) == pytest.approx(expected.loglike, abs=1e-3)
    assert log_density == pytest.approx(expected.logpost, abs=1e-3)
    names = likelihood.model.parameterization.derived_params()
    np.testing.assert_allclose([derived[name] for name in names], expected.derived, rtol=1e-5)


@pytest.mark.slow
def test_gradients_match_finite_differences(likelihood, point):
    # Float32 rounding in the emulator would dominate small steps, so the differences use float64.
    float64_posterior = replace(likelihood.posterior, model=likelihood.posterior.model.in_double_precision())
    compute_loglike = compile_function(
        lambda x: float64_posterior.compute_loglikes(float64_posterior.compute_params(x)).sum(), call_count="few"
    )
    x, width = np.array(list(point.values())), float64_posterior.priors.width
    steps = np.diag(1e-5 * width)
    expected = np.array([compute_loglike(x + step) - compute_loglike(x - step) for step in steps]) / 2e-5
    value, gradient = likelihood.value_and_grad(point)
    assert value == pytest.approx(compute_loglike(x), abs=1e-3)
    assert list(gradient) == likelihood.names
    np.testing.assert_allclose(np.array(list(gradient.values())) * width, expected, rtol=2e-3, atol=2e-3)


def test_prediction_depends_on_every_parameter(likelihood, point):
    baseline = likelihood.predict(point)
    for name, width in zip(likelihood.names, likelihood.posterior.priors.width, strict=True):
        assert abs(likelihood.predict(point | {name: point[name] + width / 2}) / baseline - 1).max() > 1e-4, name


def test_rejected_point_does_not_change_state(likelihood, point):
    invalid_point = point | {"w": -0.4, "wa": 0.3}
    for compute_loglike in likelihood.loglike, lambda params: likelihood.model.loglike(params)[0]:
        initial_value, rejected_value, final_value = map(compute_loglike, (point, invalid_point, point))
        assert (initial_value, rejected_value) == (final_value, -np.inf)
    assert likelihood.value_and_grad(invalid_point) == (-np.inf, dict.fromkeys(likelihood.names, 0.0))
    with pytest.raises(InputError, match=r"w \+ wa = -0.1 lies outside"):
        likelihood.predict(invalid_point)


def test_predict_accepts_marginalised_parameters(likelihood):
    difference = likelihood.predict({"sn_g": 3e-6}) - likelihood.predict({})
    np.testing.assert_allclose(difference, np.repeat([3e-6, 0], [4, 16]), atol=1e-15)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"b1_h": 1}, "Did you mean 'b1_g'"),
        ({"sn_g": 0}, "sn_g is marginalised"),
        ({"As": 2e-9}, "Set these instead: logA"),
        ({"ns": np.nan}, "ns is not a finite number"),
    ],
)
def test_invalid_params_are_rejected(likelihood, params, message):
    with pytest.raises(InputError, match=message):
        likelihood.loglike(params)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({}, {"extrapolat": True}, r"extrapolat' \(did you mean 'extrapolate'"),
        ({}, {"tracers": {"g": {"kmx": 0.3}}}, r"tracers.g: unknown option 'kmx'. Did you mean 'kmax'\?"),
        ({}, {"spectra": [{"tracers": ["g", "cmb"]}]}, "no tracer named 'cmb'.*g, kappa"),
        ({}, {"spectra": [{"tracers": ["g", "g"], "ell": [900, 1000]}]}, "excludes every data point of g x g"),
        ({}, {"marginalise": {"bk_g": {"scale": 1}}}, "Did you mean 'bk2_g'"),
        ({}, {"marginalise": {"b1_g": {"scale": 1}}}, "Sample it"),
        ({}, {"marginalise": {"wz_g": {"loc": 0, "scale": 0.1}}}, "the neutral value is 1"),
        ({}, {"marginalise": {"nz_h": None}}, "no such parameter to remove"),
        ({}, {"marginalise": {"nz_g": {"sample": True}}}, "contain no such covariance"),
        ({}, {"fiducial": {"sigma_8": 0.8}}, "Did you mean 'sigma8'"),
        ({}, {"fiducial": "absent.yaml"}, "no file absent.yaml"),
        ({}, {"theory": "Halofit"}, "Set `bias: linear` for g"),
        ({"smg_g": 1}, {}, "Did you mean 'smag_g'"),
        ({"b3_g": 1}, {}, "needs an emulator with the field delta3"),
    ],
)
def test_invalid_run_raises_one_line_error(params, options, message):
    with pytest.raises(InputError, match=message) as exception_info:
        load_likelihood(build_survey_run({"g": LENS, "kappa": KAPPA}, params, **options))
    assert "\n" not in str(exception_info.value)


def test_user_prior_without_ref_sets_reference():
    params = {"b_g": {"prior": {"min": 1.5, "max": 3}}, "smag_g": build_normal_param(1.0, 0.1)}
    likelihood = load_likelihood(build_survey_run({"g": LENS}, params, "Halofit", tracers={"g": {"bias": "linear"}}))
    assert likelihood.reference == {"b_g": 2.25, "smag_g": 1.0}
    assert 1.5 < likelihood.model.prior.reference(max_tries=1)[0] < 3


@pytest.mark.slow
def test_external_likelihood_has_loglike_but_no_gradient():
    info = build_survey_run({"s": SOURCE}, {"A_mod": 1, "eta_IA": 0}, "Halofit", baryons="amod")
    single_likelihood = load_likelihood(info)
    info["likelihood"]["external"] = "lambda A_IA: -A_IA**2"
    joint_likelihood, point = load_likelihood(info), {"A_IA": 0.5}
    assert joint_likelihood.loglike(point) == pytest.approx(single_likelihood.loglike(point) - 0.25)
    np.testing.assert_allclose(joint_likelihood.predict(point), single_likelihood.predict(point), rtol=1e-10)
    with pytest.raises(InputError, match="external can't be differentiated"):
        joint_likelihood.value_and_grad(point)


def test_missing_theory_and_misspelt_block_are_rejected():
    info = build_survey_run({"g": LENS})
    with pytest.raises(InputError, match=r"needs one of heft_likelihoods\.HEFT"):
        load_likelihood({block: info[block] for block in ("likelihood", "params")})
    with pytest.raises(InputError, match="Did you mean `prior`"):
        load_likelihood(info | {"priors": {"coupling": "lambda b1_g: -b1_g**2"}})


def test_import_changes_no_global_state_and_loads_no_training_code():
    script = """
import logging, sys, jax
from heft_likelihoods import AngularSpectra, HEFT, NUTS, load_likelihood
assert not jax.config.jax_enable_x64 and not logging.root.handlers
assert not [name for name in sys.modules if name.startswith(("heft_likelihoods.training", "classy", "camb"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not jax.config.jax_enable_x64
