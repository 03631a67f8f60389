"""The best fit and its Fisher matrix, by Levenberg–Marquardt steps on the whitened residuals.

The fit is joint in the sampled and the marginalised parameters, so it recovers the true values from noiseless data.
Steps are constrained by the bounds of the priors and of the theory, so a fit on a bound is the constrained optimum.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
from scipy.optimize import nnls

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.constraints import (
    Constraint,
    compute_theory_values,
    linearise_constraints,
    solve_constrained_step,
)
from heft_likelihoods.inference.posterior import Posterior

MAX_STEPS = 300
CHI2_TOLERANCE = 1e-4  # the predicted decrease in χ² at convergence; equivalent to 0.01σ

_MIN_DAMPING, _INITIAL_DAMPING, _MAX_DAMPING = 1e-2, 1e2, 1e12
_DAMPING_INCREASE, _DAMPING_DECREASE = 4, 8  # factors after a rejected and an accepted step
_RESTART_SIGMAS = 3
_THEORY_INSET = 1e-7  # prior widths; rounding would otherwise put a step to a bound of the theory outside it
_MAX_CORRECTIONS = 4
_OVERCORRECTION = 1.1  # so that a corrected step ends inside a curved bound
_ACTIVE_SIGMAS, _ACTIVE_WIDTHS = 0.03, 0.003  # a constraint with a margin below both is active


@dataclass(frozen=True, eq=False)
class Fit:
    """A best fit `x`, with each likelihood's vector of residuals there."""

    x: NDArray
    covariance: NDArray  # the inverse Fisher matrix; a uniform prior counts as a normal one of its variance
    chi2: float  # Gaussian priors included, on sampled and marginalised parameters alike
    residuals: dict[str, NDArray]
    fisher: NDArray = field(default_factory=lambda: np.zeros((0, 0)))  # without the uniform priors; may be singular
    constraints: Sequence[Constraint] = ()
    active_constraints: Sequence[Constraint] = ()  # those on whose bounds `x` lies
    gradient: NDArray = field(default_factory=lambda: np.zeros(0))  # of −ln of the posterior; zero unless on a bound

    @property
    def errors(self) -> NDArray:
        """The standard deviation of each parameter."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def proposal_covariance(self) -> NDArray:
        """`covariance`, narrowed across each active constraint to the scale on which the posterior falls from it."""
        if not self.active_constraints:
            return self.covariance
        normals = np.array([constraint.gradient * self.errors for constraint in self.active_constraints])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        # A Lagrange multiplier is the rate of an exponential distribution, whose precision is its square.
        rates = nnls(normals.T, self.gradient * self.errors)[0][:, None] * normals
        scales = np.outer(self.errors, self.errors)
        covariance = np.linalg.inv(np.linalg.inv(self.covariance / scales) + rates.T @ rates) * scales
        return (covariance + covariance.T) / 2


def find_best_fit(posterior: Posterior, start: NDArray | None = None, restart_count: int = 0) -> Fit:
    """Find a mode of `posterior`.

    Args:
        posterior: The posterior to maximise.
        start: The initial point, by default `posterior.reference`.
        restart_count: The number of further minimisations, since quadratic bias gives each tracer several modes.
            Each starts at a seeded normal draw about the best fit so far, with three times its errors.

    Returns:
        The fit with the highest posterior density.
    """
    compute_jvp = compile_function(Partial(compute_residual_jvp, posterior))
    minimise_objective = partial(run_levenberg_marquardt, posterior, compute_jvp, build_external_cost(posterior))
    optimum, min_objective = minimise_objective(posterior.reference if start is None else start)
    rng = np.random.default_rng(0)
    for _ in range(restart_count):
        offset = _RESTART_SIGMAS * np.linalg.cholesky(optimum.covariance) @ rng.standard_normal(len(optimum.x))
        with suppress(InputError):  # a draw outside the theory's bounds, or a minimisation that doesn't converge
            fit, objective = minimise_objective(optimum.x + offset)
            if objective < min_objective - CHI2_TOLERANCE:
                optimum, min_objective = fit, objective
    return optimum


def run_levenberg_marquardt(
    posterior: Posterior,
    compute_jvp: Callable[..., Any],
    compute_external_cost: Callable[[NDArray], tuple[float, NDArray, NDArray]],
    start: NDArray,
) -> tuple[Fit, float]:
    """Minimise −ln of the joint posterior from `start`.

    Args:
        posterior: The posterior to maximise.
        compute_jvp: `compute_residual_jvp`, bound to `posterior` and compiled.
        compute_external_cost: The result of `build_external_cost`.
        start: The initial point.

    Returns:
        The fit at the local mode, and the objective there, up to a constant.

    Raises:
        InputError: If `start` is rejected, or the fit doesn't converge in `MAX_STEPS` steps.
    """
    priors, width = posterior.priors, posterior.priors.width

    def evaluate_objective(x: NDArray) -> _Evaluation:
        x = x.clip(priors.low, priors.high)
        (residuals, theory_values), _, is_allowed = compute_jvp(x, np.zeros_like(x))
        objective = sum(residual @ residual for residual in residuals) / 2 + compute_external_cost(x)[0]
        if posterior.black_box and is_allowed:
            objective += posterior.black_box.compute_cost(x)
        return _Evaluation(x, objective if is_allowed and np.isfinite(objective) else np.inf, residuals, theory_values)

    point = evaluate_objective(np.array(start, dtype=float))
    if np.isinf(point.objective):
        is_prior_finite = np.isfinite(compute_external_cost(point.x)[0])
        cause = "the theory or a likelihood rejects it" if is_prior_finite else "a function under `prior` vanishes"
        raise InputError(f"The fit's initial point, at the centres of the parameters' `ref`, is invalid: {cause}.")
    damping = _INITIAL_DAMPING
    for _ in range(MAX_STEPS):
        model = _linearise_objective(posterior, compute_jvp, compute_external_cost, point)
        constraints = model.constraints
        if -model.gradient @ model.solve_step(_MIN_DAMPING) < CHI2_TOLERANCE:
            break
        while (
            damping < _MAX_DAMPING
            and (trial := _try_step(evaluate_objective, model, damping)).objective >= point.objective
        ):
            damping *= _DAMPING_INCREASE
        if damping >= _MAX_DAMPING:  # every lower point is rejected, or within the objective's rounding error
            constraints = constraints + _probe_rejected_regions(posterior.names, evaluate_objective, model)
            break
        point, damping = trial, max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
    else:
        raise InputError(
            f"The fit didn't converge in {MAX_STEPS} steps. Set the parameters' `ref` closer to the best fit."
        )
    scales = np.outer(width, width)
    covariance = np.linalg.inv(model.fisher + np.diag(np.isinf(priors.scale))) * scales
    covariance = (covariance + covariance.T) / 2
    fit = Fit(
        x=point.x,
        covariance=covariance,
        chi2=float(sum(residual @ residual for residual in point.residuals)),
        residuals=dict(zip(posterior.gaussian_terms, point.residuals, strict=False)),
        fisher=model.fisher / scales,
        constraints=constraints,
        active_constraints=[constraint for constraint in constraints if _is_active(constraint, covariance, width)],
        gradient=model.gradient / width,
    )
    return fit, point.objective


@dataclass(frozen=True, eq=False)
class _Evaluation:
    """The objective at `x`: half of χ², plus −ln of external priors and black-box likelihoods; or infinite."""

    x: NDArray
    objective: float
    residuals: list[NDArray]  # of each likelihood, then of the normal priors
    theory_values: dict[str, float]

    def compute_theory_margins(self, constraints: Sequence[Constraint]) -> NDArray:
        """Return the margin of each constraint of the theory, and infinity for the others."""
        return np.array(
            [
                constraint.sign * (self.theory_values[constraint.name] - constraint.limit)
                if constraint.source == "theory"
                else np.inf
                for constraint in constraints
            ]
        )


@dataclass(frozen=True, eq=False)
class _QuadraticModel:
    """The objective near `x`. Steps are in units of the priors' `width`, so that all parameters have one scale."""

    x: NDArray
    width: NDArray
    gradient: NDArray
    fisher: NDArray
    constraints: list[Constraint]

    @property
    def normals(self) -> NDArray:
        return np.reshape([constraint.gradient * self.width for constraint in self.constraints], (-1, len(self.x)))

    @property
    def margins(self) -> NDArray:
        return np.array([constraint.margin for constraint in self.constraints])

    def solve_step(self, damping: float, margin_deficits: NDArray | float = 0.0) -> NDArray:
        """Return the damped step within the constraints, each of which is tightened by its `margin_deficits`."""
        is_theory_bound = np.array([constraint.source == "theory" for constraint in self.constraints], dtype=bool)
        insets = np.where(is_theory_bound, _THEORY_INSET * np.linalg.norm(self.normals, axis=1), 0)
        margins = self.margins - insets - margin_deficits
        return solve_constrained_step(self.gradient, self.fisher, self.normals, margins, damping)


def _linearise_objective(
    posterior: Posterior,
    compute_jvp: Callable[..., Any],
    compute_external_cost: Callable[[NDArray], tuple[float, NDArray, NDArray]],
    point: _Evaluation,
) -> _QuadraticModel:
    """Return the Gauss–Newton model of the objective at `point`."""
    width = posterior.priors.width
    derivatives = [compute_jvp(point.x, direction)[1] for direction in np.diag(width)]
    jacobian = np.transpose([np.concatenate(residuals) for residuals, _ in derivatives])
    theory_gradients = {name: [values[name] for _, values in derivatives] / width for name in point.theory_values}
    _, slope, curvature = compute_external_cost(point.x)
    if posterior.black_box:
        gradient, hessian = posterior.black_box.compute_derivatives(point.x, width)
        slope, curvature = slope + gradient, curvature + hessian
    # Negative curvature is dropped, as Gauss–Newton does for the residuals.
    eigenvalues, eigenvectors = np.linalg.eigh(curvature * np.outer(width, width))
    return _QuadraticModel(
        x=point.x,
        width=width,
        gradient=jacobian.T @ np.concatenate(point.residuals) + slope * width,
        fisher=jacobian.T @ jacobian + (eigenvectors * eigenvalues.clip(min=0)) @ eigenvectors.T,
        constraints=linearise_constraints(posterior, point.x, point.theory_values, theory_gradients),
    )


def _try_step(
    evaluate_objective: Callable[[NDArray], _Evaluation], model: _QuadraticModel, damping: float
) -> _Evaluation:
    """Evaluate the damped step, with second-order corrections if it crosses a curved bound of the theory."""
    deficits = np.zeros(len(model.constraints))
    for _ in range(_MAX_CORRECTIONS):
        step = model.solve_step(damping, deficits)
        trial = evaluate_objective(model.x + model.width * step)
        margins = trial.compute_theory_margins(model.constraints)
        if np.isfinite(trial.objective) or not (margins < 0).any():
            break
        deficits = np.fmax(deficits, _OVERCORRECTION * (model.margins + model.normals @ step - margins))
    return trial


def _probe_rejected_regions(
    names: Sequence[str], evaluate_objective: Callable[[NDArray], _Evaluation], model: _QuadraticModel
) -> list[Constraint]:
    """Return a constraint for each parameter for which a small step is rejected within the theory's bounds."""
    step_sizes = _ACTIVE_SIGMAS * model.width / np.sqrt(1 + np.diag(model.fisher))
    constraints = []
    for name, value, step_size, direction in zip(names, model.x, step_sizes, np.eye(len(names)), strict=True):
        for sign in (1, -1):
            probe = evaluate_objective(model.x - sign * step_size * direction)
            if np.isinf(probe.objective) and (probe.compute_theory_margins(model.constraints) >= 0).all():
                constraints.append(Constraint(name, "rejected region", sign, float(value), 0.0, sign * direction))
    return constraints


def _is_active(constraint: Constraint, covariance: NDArray, width: NDArray) -> bool:
    """Return whether the margin of `constraint` is negligible against both its error and the priors' widths."""
    prior_width = float(np.linalg.norm(constraint.gradient * width))
    return constraint.margin < min(_ACTIVE_SIGMAS * constraint.compute_sigma(covariance), _ACTIVE_WIDTHS * prior_width)


def compute_residual_jvp(posterior: Posterior, x: Array, direction: Array) -> tuple[Any, Any, Array]:
    """Return the residuals with the theory's bounded quantities, their derivatives, and whether `x` is allowed."""

    def compute_residuals(x: Array) -> tuple[list[Array], dict[str, Array]]:
        params = posterior.compute_params(x)
        residuals = [
            term.compute_residuals(posterior.compute_state(params), params)
            for term in posterior.gaussian_terms.values()
        ]
        values = {name: jnp.asarray(value, float) for name, value in compute_theory_values(posterior, params).items()}
        return [*residuals, posterior.priors.compute_pulls(x)], values

    values, derivatives = jax.jvp(compute_residuals, (x,), (direction,))
    return values, derivatives, posterior.is_allowed(posterior.compute_params(x))


def build_external_cost(posterior: Posterior) -> Callable[[NDArray], tuple[float, NDArray, NDArray]]:
    """Return the function that gives −ln of the external priors and non-Gaussian terms, its gradient and Hessian."""
    terms = [term for name, term in posterior.likelihoods.items() if name not in posterior.gaussian_terms]
    if not (posterior.priors.external or terms):
        return lambda x: (0.0, np.zeros_like(x), np.zeros((len(x), len(x))))

    def compute_cost(x: Array) -> Array:
        params = posterior.compute_params(x)
        loglikes = [term.compute_loglike(posterior.compute_state(params), params) for term in terms]
        return -posterior.compute_external_log_prior(x) - sum(loglikes)

    return compile_function(
        lambda x: (compute_cost(x), jax.grad(compute_cost)(x), jax.hessian(compute_cost)(x)), call_count="few"
    )
