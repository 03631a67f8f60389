"""Analytic marginalisation against numerical integrals and against sampling the same parameters."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from runs import (
    KAPPA,
    LENS,
    NO_ASTROPHYSICS,
    SOURCE,
    build_normal_param,
    build_survey_run,
    build_uniform_param,
    get_likelihood_term,
)
from scipy.special import logsumexp

from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.data.dataset import RedshiftPrior
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.samplers.nuts import NUTSSampler
from heft_likelihoods.likelihood.gaussian import compute_prediction_and_templates

GALAXY_PARAMS = {
    "b1_g": build_uniform_param(0, 3, 1.0),
    "b2_g": 0.3,
    "bs_g": -0.2,
    "smag_g": 0.9,
    "As": build_uniform_param(1.5e-9, 2.8e-9, 2.1e-9),
}
AMPLITUDE_PRIORS = {"sn_g": (2e-7, 3e-7), "bk2_g": (0.1, 0.4), "bk2x_g": (-0.1, 0.5)}
SHEAR_PARAMS = NO_ASTROPHYSICS | {"As": build_uniform_param(1.5e-9, 2.8e-9, 2.1e-9)}


def compute_log_integral(run, point, priors, node_count):
    """Return ln ∫ L(ν) N(ν) dν by Gauss–Hermite quadrature about the integrand's mode, using only `loglike`."""
    names, (loc, scale) = list(priors), np.transpose(list(priors.values()))

    def compute_log_integrand(unit_normals):
        return (
            run.loglike(point | dict(zip(names, loc + scale * unit_normals, strict=True)))
            - unit_normals @ unit_normals / 2
        )

    steps = np.eye(len(names))
    slope = np.array([compute_log_integrand(step) - compute_log_integrand(-step) for step in steps]) / 2
    curvature = [
        [
            compute_log_integrand(a - b)
            + compute_log_integrand(b - a)
            - compute_log_integrand(a + b)
            - compute_log_integrand(-a - b)
            for a in steps
        ]
        for b in steps
    ]
    covariance = np.linalg.inv(np.array(curvature) / 4)
    root = np.linalg.cholesky(covariance)
    x, weights = np.polynomial.hermite_e.hermegauss(node_count)
    grid, weight = (np.stack(np.meshgrid(*[array] * len(names)), -1).reshape(-1, len(names)) for array in (x, weights))
    values = [compute_log_integrand(covariance @ slope + root @ node) + node @ node / 2 for node in grid]
    return logsumexp(values, b=weight.prod(axis=1)) + np.log(np.diag(root) / np.sqrt(2 * np.pi)).sum()


def build_marginalise_option(priors):
    return {name: {"loc": loc, "scale": scale} for name, (loc, scale) in priors.items()}


@pytest.mark.slow
def test_exact_marginalisation_matches_quadrature():
    survey_tracers = {"g": LENS, "kappa": KAPPA}
    analytic = load_likelihood(
        build_survey_run(survey_tracers, GALAXY_PARAMS, marginalise=build_marginalise_option(AMPLITUDE_PRIORS))
    )
    # `params` takes precedence over `marginalise`.
    sampled = {name: build_normal_param(*prior) for name, prior in AMPLITUDE_PRIORS.items()}
    numerical = load_likelihood(
        build_survey_run(
            survey_tracers, GALAXY_PARAMS | sampled, marginalise=build_marginalise_option(AMPLITUDE_PRIORS)
        )
    )
    assert set(AMPLITUDE_PRIORS) <= set(numerical.names)
    for point in {}, {"b1_g": 1.1, "As": 1.95e-9}:
        assert analytic.loglike(point) == pytest.approx(
            compute_log_integral(numerical, point, AMPLITUDE_PRIORS, 5), abs=2e-3
        )


def test_default_loglike_is_invariant_to_shot_noise_subtraction():
    run = load_likelihood(
        build_survey_run({"g": LENS}, {"b_g": 2.0, "smag_g": 0.4}, "Halofit", tracers={"g": {"bias": "linear"}})
    )
    subtracted = get_likelihood_term(run)
    included = replace(subtracted, data=replace(subtracted.data, values=subtracted.data.values + 1e-4))

    def compute_loglikes():
        arguments = run.posterior.compute_arguments(subtracted, run.parameters.compute_inputs({"b_g": 2.1}))
        return subtracted.evaluate_loglike(*arguments), included.evaluate_loglike(*arguments)

    subtracted_loglike, included_loglike = compile_function(compute_loglikes, call_count="few")()
    assert subtracted_loglike == pytest.approx(included_loglike, abs=1e-6)
    assert subtracted_loglike < run.loglike({}) - 1


@pytest.fixture(scope="module")
def sampled_shear():
    priors = {"dz_s": (0.005, 0.01), "wz_s": (1.0, 0.03), "m_s": (0.01, 0.015)}
    sampled = {name: build_normal_param(*prior) for name, prior in priors.items()}
    return priors, load_likelihood(build_survey_run({"s": SOURCE}, SHEAR_PARAMS | sampled, "Halofit"))


@pytest.mark.slow
@pytest.mark.parametrize("fiducial", [None, {"As": 2.1e-9}, "auto"])
def test_linearised_marginalisation_matches_quadrature(sampled_shear, fiducial):
    priors, numerical = sampled_shear
    run = load_likelihood(
        build_survey_run(
            {"s": SOURCE}, SHEAR_PARAMS, "Halofit", marginalise=build_marginalise_option(priors), fiducial=fiducial
        )
    )
    assert (get_likelihood_term(run).fixed_response is None) == (fiducial is None)
    for point in {}, {"As": 2.14e-9}:
        assert run.loglike(point) == pytest.approx(compute_log_integral(numerical, point, priors, 5), abs=0.02)


@pytest.mark.slow
def test_determinant_varies_without_fiducial():
    run = load_likelihood(
        build_survey_run({"s": SOURCE}, SHEAR_PARAMS, "Halofit", marginalise={"m_s": {"loc": 0, "scale": 0.01}})
    )
    data, point = get_likelihood_term(run).data, {"As": 2.5e-9}
    theory = run.predict(point)
    covariance = data.covariance + np.outer(0.02 * theory, 0.02 * theory)
    chi2 = (data.values - theory) @ np.linalg.solve(covariance, data.values - theory)
    log_det = np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(data.covariance)[1]
    assert run.loglike(point) == pytest.approx(-(chi2 + log_det) / 2, rel=1e-6)


@pytest.mark.slow
def test_bin_amplitude_response_matches_finite_differences(tmp_path):
    survey_tracers = {
        name: SOURCE | {"samples": 20, "nz": {"gaussian": {"mean": z, "sigma": 0.2}}}
        for name, z in (("a", 0.6), ("b", 1.0))
    }
    tracers = get_likelihood_term(
        load_likelihood(build_survey_run(survey_tracers, SHEAR_PARAMS, "Halofit"))
    ).data.tracers
    amplitudes = np.concatenate([tracer.nz for tracer in tracers.values()])
    # Three modes, correlated between the tracers. The first only rescales the n(z), which normalisation cancels.
    root = amplitudes[:, None] * np.column_stack(
        [np.full(40, 0.1), 0.03 * np.random.default_rng(0).standard_normal((40, 2))]
    )
    np.savetxt(tmp_path / "cov.txt", root @ root.T)
    prior = {"tracers": ["a", "b"], "cov": str(tmp_path / "cov.txt")}
    fixed_response = get_likelihood_term(
        load_likelihood(
            build_survey_run(survey_tracers, SHEAR_PARAMS, "Halofit", marginalise={"nz": prior}, fiducial={})
        )
    ).fixed_response

    def compute_mock(offsets):
        modified_tracers = {}
        for (name, tracer), nz in zip(tracers.items(), np.split(amplitudes + offsets, 2), strict=True):
            np.savetxt(path := tmp_path / f"{name}{hash(nz.tobytes())}.txt", np.column_stack([tracer.z, nz]))
            modified_tracers[name] = SOURCE | {"nz": str(path)}
        return get_likelihood_term(
            load_likelihood(build_survey_run(modified_tracers, SHEAR_PARAMS, "Halofit"))
        ).data.values

    response = np.transpose([(compute_mock(mode) - compute_mock(-mode)) / 2 for mode in root.T[1:]])
    expected = response @ response.T
    np.testing.assert_allclose(
        fixed_response @ fixed_response.T, expected, atol=0.02 * np.sqrt(np.outer(*[np.diag(expected)] * 2)).max()
    )

    sampled = load_likelihood(
        build_survey_run(survey_tracers, SHEAR_PARAMS, "Halofit", marginalise={"nz": prior | {"sample": True}})
    )
    assert sampled.names == ["As", "nz_0", "nz_1", "nz_2"]
    slopes = np.transpose(
        [(sampled.predict({name: 0.01}) - sampled.predict({name: -0.01})) / 0.02 for name in sampled.names[1:]]
    )
    np.testing.assert_allclose(
        slopes @ slopes.T, fixed_response @ fixed_response.T, rtol=1e-3, atol=1e-6 * expected.max()
    )


@pytest.mark.slow
def test_shift_and_stretch_response_of_top_hat(tmp_path):
    def load_top_hat(low, high, params=(), **options):
        np.savetxt(path := tmp_path / f"{low}-{high}.txt", [[low, 1], [high, 1]])
        params = {"b_g": 2.0, "smag_g": 0.4} | dict(params)
        survey_tracers, tracers = {"g": LENS | {"nz": str(path)}}, {"g": {"bias": "linear"}}
        return load_likelihood(build_survey_run(survey_tracers, params, "Halofit", tracers=tracers, **options))

    priors = {"dz_g": {"loc": 0, "scale": 0.002}, "wz_g": {"loc": 1, "scale": 0.01}}
    fixed_response = get_likelihood_term(load_top_hat(0.5, 0.7, marginalise=priors, fiducial={})).fixed_response
    fixed = load_top_hat(0.5, 0.7, {"dz_g": 0, "wz_g": 1})
    # Fixed values may be overridden, although the radial grid was built for the original ones.
    np.testing.assert_allclose(
        fixed.predict({"dz_g": 0.03}), get_likelihood_term(load_top_hat(0.53, 0.73)).data.values, rtol=3e-3
    )
    shift = (fixed.predict({"dz_g": 0.01}) - fixed.predict({"dz_g": -0.01})) / 10
    stretch = (fixed.predict({"wz_g": 1.05}) - fixed.predict({"wz_g": 0.95})) / 10
    np.testing.assert_allclose(fixed_response, np.column_stack([shift, stretch]), rtol=0.1)


def test_stored_bin_amplitudes_can_be_sampled(tmp_path):
    data = get_likelihood_term(
        load_likelihood(build_survey_run({"s": SOURCE | {"samples": 20}}, SHEAR_PARAMS, "Halofit"))
    ).data
    root = 0.02 * data.tracers["s"].nz[:, None] * np.random.default_rng(0).standard_normal((20, 3))
    write_sacc(replace(data, priors=(RedshiftPrior("nz", ("s",), np.zeros(20), root),)), tmp_path / "s.sacc")
    run = load_likelihood(
        build_survey_run(
            {}, SHEAR_PARAMS, "Halofit", data=str(tmp_path / "s.sacc"), marginalise={"nz_s": {"sample": True}}
        )
    )
    assert run.names == ["As", "nz_s_0", "nz_s_1", "nz_s_2"]
    assert get_likelihood_term(run).parameter_map.mode_count == 0


def test_nonlinear_shift_prior_is_rejected():
    survey_tracers = {"g": LENS | {"nz": {"gaussian": {"mean": 0.5, "sigma": 0.03}}}, "h": LENS, "s": SOURCE}
    options = {
        "tracers": {"g": {"bias": "linear"}, "h": {"bias": "linear"}},
        "spectra": [{"tracers": pair} for pair in (["g", "g"], ["h", "h"], ["g", "h"], ["g", "s"], ["s", "s"])],
        "marginalise": {"dz_g": {"loc": 0, "scale": 0.05}, "m_s": {"loc": 0, "scale": 0.01}},
    }
    with pytest.raises(InputError, match=r"is non-linear in dz_g: .* Sample them"):
        load_likelihood(build_survey_run(survey_tracers, SHEAR_PARAMS, "Halofit", **options))


@pytest.mark.slow
def test_marginalised_and_sampled_redshift_errors_agree_in_3x2pt():
    """Importance-weight the analytic posterior by the exact likelihood of the shifts and stretches."""
    posterior = load_likelihood(Path(__file__).parents[2] / "yaml" / "lsst_y1_3x2pt.yaml").posterior
    (likelihood,) = posterior.likelihoods.values()
    parameter_map, rng, draw_count = likelihood.parameter_map, np.random.default_rng(0), 8
    whitening, exact_mode_count = invert_cholesky(likelihood.data.covariance), parameter_map.exact_mode_count
    fixed_response = whitening @ likelihood.fixed_response

    @compile_function
    def predict_with_templates(x, modes):
        power_grid, values = posterior.compute_arguments(likelihood, posterior.compute_params(x))
        return compute_prediction_and_templates(likelihood.data_vector_model, parameter_map, power_grid, values, modes)

    def build_linear_system(x, linearised_modes):
        prediction, templates = predict_with_templates(x, np.append(np.zeros(exact_mode_count), linearised_modes))
        response = templates @ parameter_map.amplitudes.mode_jacobian[:, :exact_mode_count]
        return whitening @ (likelihood.data.values - prediction), whitening @ response

    def compute_log_marginal(residual, response):
        root = invert_cholesky(response.T @ response + np.eye(exact_mode_count))
        return (np.sum((root @ response.T @ residual) ** 2) - residual @ residual) / 2 + np.log(np.diag(root)).sum()

    sampler = NUTSSampler(posterior, rng, max_doublings=6)
    for _ in sampler.run_warm_up(find_best_fit(posterior), 1, 60, 0.8):
        pass
    draws, weights = np.array([sampler.draw_samples().x[0] for _ in range(300)]), []
    for x in draws:
        residual, response = build_linear_system(x, np.zeros(fixed_response.shape[1]))
        full_response = np.column_stack([response, fixed_response])
        root = invert_cholesky(full_response.T @ full_response + np.eye(parameter_map.mode_count))
        conditional = (
            (root @ full_response.T @ residual + rng.standard_normal((draw_count, parameter_map.mode_count))) @ root
        )[:, exact_mode_count:]
        log_ratios = [
            compute_log_marginal(*build_linear_system(x, modes))
            - compute_log_marginal(residual - fixed_response @ modes, response)
            for modes in conditional
        ]
        weights.append(np.mean(np.exp(log_ratios)))

    mean = np.average(draws, axis=0, weights=weights)
    width = np.sqrt(np.average((draws - mean) ** 2, axis=0, weights=weights))
    shift, ratio = (mean - draws.mean(axis=0)) / draws.std(axis=0), width / draws.std(axis=0)
    print(f"Shifts within {abs(shift).max():.2f} sigma, and widths within {abs(ratio - 1).max():.1%}.")
    assert abs(shift).max() < 0.25
    assert abs(ratio - 1).max() < 0.15


def invert_cholesky(covariance):
    return np.linalg.inv(np.linalg.cholesky(covariance))
