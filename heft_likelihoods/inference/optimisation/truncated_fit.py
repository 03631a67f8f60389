"""A normal approximation to a posterior whose best fit lies on bounds of the priors or of the theory."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from heft_likelihoods.inference.optimisation.fit import Fit

DIFFERENCE_STEP = 0.05  # in conditional σ of a margin
MIN_INDEPENDENT_VARIANCE = 1e-9  # of a constraint, given the earlier ones; a prior often repeats a theory's bound
MAX_HALVINGS = 10


def approximate_truncated_posterior(
    fit: Fit, compute_log_density: Callable[[NDArray], float]
) -> tuple[NDArray, NDArray]:
    """Return an interior point, and a covariance that accounts for the active constraints of `fit`.

    The posterior falls exponentially from a bound, often within a small fraction of the Fisher error, and almost none
    of a normal distribution centred on a corner is allowed. This is instead the Laplace approximation of the posterior
    times the margin of each active constraint, which has the exact mean and variance of an exponential distribution.

    Args:
        fit: The best fit.
        compute_log_density: The log-posterior. It is not called for a fit without active constraints.

    Returns:
        The mean, shape (parameter_count,), and the covariance.
    """
    if not fit.active_constraints:
        return fit.x, fit.covariance
    normals = _select_independent_normals(fit)
    margin_covariance = normals @ fit.covariance @ normals.T
    precision = np.linalg.inv(margin_covariance)
    # Each column increases one margin by 1, with the other margins constant and the rest at their optimum.
    directions = fit.covariance @ normals.T @ precision

    steps = DIFFERENCE_STEP / np.sqrt(np.diag(precision))
    base_point = fit.x + directions @ steps
    log_densities = np.array([compute_log_density(x) for x in [base_point, *(base_point + (directions * steps).T)]])
    with np.errstate(invalid="ignore"):
        slopes = (log_densities[0] - log_densities[1:]) / steps - precision @ steps - np.diag(precision) * steps / 2
    slopes = np.where(np.isfinite(slopes), slopes.clip(min=0), 0)

    def compute_objective(log_margins: NDArray) -> tuple[float, NDArray]:
        margins = np.exp(log_margins)
        objective = slopes @ margins + margins @ precision @ margins / 2 - log_margins.sum()
        return objective, margins * (slopes + precision @ margins) - 1

    margins = np.exp(minimize(compute_objective, -np.log(slopes + np.sqrt(np.diag(precision))), jac=True).x)
    cross_covariance = normals @ fit.covariance
    reduction = cross_covariance.T @ np.linalg.solve(margin_covariance + np.diag(margins**2), cross_covariance)
    # The shift can cross a constraint that is not active at the fit.
    means = (fit.x + directions @ margins / 2**halving_count for halving_count in range(MAX_HALVINGS))
    return next((mean for mean in means if np.isfinite(compute_log_density(mean))), fit.x), fit.covariance - reduction


def _select_independent_normals(fit: Fit) -> NDArray:
    """Return linearly independent gradients of the active constraints, scaled so that each margin has unit variance."""
    normals = np.zeros((0, len(fit.x)))
    for constraint in fit.active_constraints:
        extended_normals = np.vstack([normals, constraint.gradient / constraint.compute_sigma(fit.covariance)])
        if np.linalg.eigvalsh(extended_normals @ fit.covariance @ extended_normals.T)[0] > MIN_INDEPENDENT_VARIANCE:
            normals = extended_normals
    return normals
