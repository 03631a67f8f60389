"""Fits on bounds, errors from priors and poor fits, on likelihoods whose answers are known in closed form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import truncnorm

from heft_likelihoods import GaussianTerm, InputError
from heft_likelihoods.inference.optimisation.constraints import solve_constrained_step
from heft_likelihoods.inference.optimisation.expansion_point import find_expansion_point
from heft_likelihoods.inference.optimisation.fisher_errors import compute_fisher_errors
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.optimisation.goodness import (
    count_degrees_of_freedom,
    describe_misfit,
    is_poor_fit,
    validate_fit,
)
from heft_likelihoods.inference.posterior import Posterior, Priors
from heft_likelihoods.workflows.fit.summary import format_debias_table, list_fit_warnings

FIXED_PARAMS = {"ombh2": 0.02, "As": 2e-9, "ns": 0.96, "mnu": 0.0}
THEORY = SimpleNamespace(box={"H0": (52.0, 82.0), "omch2": (0.08, 0.16), "mnu": (0.0, 0.5)}, compute_sigma8=None)


@dataclass(frozen=True, eq=False)
class AnalyticTerm(GaussianTerm):
    function: Callable

    @property
    def degrees_of_freedom(self):
        return len(self.function(0.3, 67.0))

    def compute_residuals(self, state, params):
        return jnp.array(self.function(params["omegam"], params["H0"]))


def build_posterior(compute_residuals, omegam=(0.1, 0.6), hubble=(52.0, 82.0), external=None):
    """Return a posterior in omegam and H0 with flat priors, whose whitened residuals are `compute_residuals`."""
    low, high = np.transpose([omegam, hubble])
    return Posterior(
        names=("omegam", "H0"),
        reference=np.array([0.3, 67.0]),
        priors=Priors(low, high, (low + high) / 2, np.full(2, np.inf), external or {}),
        compute_inputs=lambda params: FIXED_PARAMS | dict(params),
        compute_outputs=lambda _: {},
        cosmology_names=("omegam", "H0", *FIXED_PARAMS),
        model=THEORY,
        likelihoods={"analytic": AnalyticTerm(compute_residuals)},
    )


def build_gaussian_residuals(omegam, omegam_error, hubble, hubble_error):
    return lambda x, y: [(x - omegam) / omegam_error, (y - hubble) / hubble_error]


def compute_omch2(x):
    return x[0] * (x[1] / 100) ** 2 - FIXED_PARAMS["ombh2"]


@pytest.mark.parametrize("seed", range(4))
def test_constrained_step_matches_slsqp(seed):
    rng = np.random.default_rng(seed)
    jacobian, gradient = rng.normal(size=(3, 5)), 10 * rng.normal(size=5)
    normals, margins = rng.normal(size=(8, 5)), rng.uniform(size=8)
    hessian = jacobian.T @ jacobian + 0.1 * np.eye(5)
    expected = minimize(
        lambda step: gradient @ step + step @ hessian @ step / 2,
        np.zeros(5),
        constraints={"type": "ineq", "fun": lambda step: normals @ step + margins},
        tol=1e-12,
    ).x
    actual = solve_constrained_step(gradient, jacobian.T @ jacobian, normals, margins, 0.1)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_interior_fit_is_expansion_point_without_warning():
    posterior = build_posterior(build_gaussian_residuals(0.31, 0.01, 68, 0.5))
    fit = find_best_fit(posterior)
    errors = compute_fisher_errors(posterior, fit, {"constant": np.zeros(2)})
    assert list_fit_warnings(posterior, fit) == []
    assert [error.prior_dependence for error in errors.values()] == [None] * 3
    assert [error.without_flat_priors for error in errors.values()] == pytest.approx([0.01, 0.5, 0])
    np.testing.assert_array_equal(find_expansion_point(posterior, fit), fit.x)


@pytest.mark.parametrize("distance", [0, 1, 8])
def test_fit_on_prior_bound_expands_near_posterior_mean(distance):
    posterior = build_posterior(build_gaussian_residuals(0.5, 0.001, 52 - distance, 1))
    fit = find_best_fit(posterior)
    assert [str(constraint) for constraint in fit.active_constraints] == ["H0 >= 52 (prior)", "H0 >= 52 (theory)"]
    errors = compute_fisher_errors(posterior, fit, {"h": np.array([0, 0.01]), "mixed": np.array([1, 0.01])})
    assert [name for name, error in errors.items() if error.value is None] == ["H0", "h"]
    marginal = truncnorm(distance, np.inf, loc=52 - distance)
    assert find_expansion_point(posterior, fit)[1] == pytest.approx(marginal.mean(), abs=0.4 * marginal.std())
    assert 1 < np.sqrt(fit.proposal_covariance[1, 1]) / marginal.std() < 1.7
    assert fit.proposal_covariance[0, 0] == pytest.approx(0.001**2, rel=1e-3)


def test_fit_follows_curved_theory_bound_to_constrained_minimum():
    compute_residuals = build_gaussian_residuals(0.45, 0.03, 70, 1)
    posterior = build_posterior(compute_residuals)
    fit = find_best_fit(posterior)
    expected = minimize_scalar(
        lambda hubble: np.sum(np.square(compute_residuals(0.18 / (hubble / 100) ** 2, hubble))), bounds=(60, 75)
    )
    assert fit.chi2 == pytest.approx(expected.fun, abs=1e-3)
    assert fit.x[1] == pytest.approx(expected.x, abs=0.02)
    assert "omch2 <= 0.16 (theory)" in list_fit_warnings(posterior, fit)[0]
    assert compute_fisher_errors(posterior, fit, {})["omegam"].value is None

    samples = np.random.default_rng(0).normal([0.45, 70], [0.03, 1], (400_000, 2))
    samples = samples[compute_omch2(samples.T) < 0.16]
    assert (abs(find_expansion_point(posterior, fit) - samples.mean(axis=0)) < 0.3 * samples.std(axis=0)).all()


def test_expansion_point_stays_on_curved_degeneracy():
    def compute_residuals(omegam, hubble):
        return [(omegam * (hubble / 67) ** 3 - 0.3) / 0.001, (hubble - 40) / 30]

    posterior = build_posterior(compute_residuals, omegam=(0.1, 0.9))
    fit = find_best_fit(posterior)
    point = find_expansion_point(posterior, fit)
    assert fit.x[1] == pytest.approx(52, abs=1e-3)
    assert 60 < point[1] < 70
    assert abs(compute_residuals(*point)[0]) < 0.1


def test_fit_on_cut_of_external_prior_is_flagged():
    external = {"cut": lambda params: jnp.where(params["H0"] < 70, 0.0, -jnp.inf)}
    posterior = build_posterior(build_gaussian_residuals(0.3, 0.01, 72, 1), external=external)
    fit = find_best_fit(posterior)
    assert "H0 <= 70 (rejected region)" in list_fit_warnings(posterior, fit)[0]
    assert find_expansion_point(posterior, fit)[1] == pytest.approx(truncnorm(-np.inf, -2, loc=72).mean(), abs=0.1)


def test_bound_within_one_sigma_is_reported():
    posterior = build_posterior(build_gaussian_residuals(0.4, 0.01, 53, 2), hubble=(40.0, 100.0))
    (warning,) = list_fit_warnings(posterior, find_best_fit(posterior))
    assert warning.endswith("within 1 sigma of the best fit: H0 >= 52 (theory).")


def test_errors_without_flat_priors_are_inverse_fisher_matrix():
    posterior = build_posterior(lambda x, y: [(x - 0.3 + 0.01 * (y - 67)) / 0.01, (y - 67) / 20])
    errors = compute_fisher_errors(posterior, find_best_fit(posterior), {"sum": np.array([1, 0.01])})
    actual = [error.without_flat_priors for error in errors.values()]
    assert actual == pytest.approx([np.hypot(0.01, 0.2), 20, 0.01])
    assert [error.prior_dependence for error in errors.values()] == ["flat", "flat", None]


def test_exact_degeneracy_has_infinite_errors_without_flat_priors():
    posterior = build_posterior(lambda x, y: [(x - 0.3 + 0.01 * (y - 67)) / 0.01])
    errors = compute_fisher_errors(posterior, find_best_fit(posterior), {"sum": np.array([1, 0.01])})
    assert [error.without_flat_priors for error in errors.values()] == pytest.approx([np.inf, np.inf, 0.01])


def test_unconstrained_parameters_are_attributed_to_their_priors():
    posterior = build_posterior(lambda x, y: [0 * x, (y - 67) / 20])
    priors = replace(posterior.priors, scale=np.array([np.inf, 1.0]))
    posterior = replace(posterior, priors=priors)
    errors = compute_fisher_errors(posterior, find_best_fit(posterior), {})
    assert (errors["omegam"].without_flat_priors, errors["omegam"].prior_dependence) == (np.inf, "flat")
    assert errors["H0"].prior_dependence == "normal"
    assert count_degrees_of_freedom(posterior) == 1


def test_debias_table_has_no_error_or_shift_on_bound():
    posterior = build_posterior(build_gaussian_residuals(0.4, 0.01, 50, 1))
    limber = find_best_fit(build_posterior(build_gaussian_residuals(0.42, 0.01, 50, 1)))
    lines = format_debias_table(posterior, find_best_fit(posterior), limber).splitlines()
    assert float(lines[1].split()[-1]) == pytest.approx(2, abs=0.03)
    assert lines[2].split() == ["H0", "52", "-", "52", "-"]
    assert sum(line.startswith("WARNING") and "on a bound" in line for line in lines) == 2


@pytest.mark.parametrize(
    ("chi2", "degrees_of_freedom", "is_rejected", "is_flagged"),
    [
        (24197, 22, True, True),
        (np.nan, 22, True, True),
        (6307, 2128, False, True),
        (2200, 2128, False, False),
        (12, 2, False, False),
        (0, -1, False, False),
    ],
)
def test_goodness_of_fit_thresholds(chi2, degrees_of_freedom, is_rejected, is_flagged):
    assert is_poor_fit(chi2, degrees_of_freedom) == is_rejected
    assert (describe_misfit(chi2, degrees_of_freedom) is not None) == is_flagged


def test_poor_fit_error_lists_causes_and_option():
    posterior = build_posterior(lambda x, y: [(x - 0.3) / 0.01, y - 67, *[0 * x + 10] * 5])
    with pytest.raises(InputError, match=r"chi2 = 500.0 for 5 degrees of freedom.*D_ell.*n\(z\).*allow_poor_fit: true"):
        validate_fit(posterior, find_best_fit(posterior))
