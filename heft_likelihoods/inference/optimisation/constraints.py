"""The bounds of the priors and of the theory, as linearised inequality constraints on the sampled parameters."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from heft_likelihoods.cosmology.inputs import evaluate_bounds
from heft_likelihoods.cosmology.parameters import Scalar
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.terms import Params

Source = Literal["prior", "theory", "rejected region"]

_CONSTANT_TOLERANCE = 1e-12  # relative change over the priors' widths, below which a quantity is constant
_NNLS_ITERATIONS_PER_CONSTRAINT = 50
_INFEASIBILITY_TOLERANCE = 1e-14


@dataclass(frozen=True, eq=False)
class Constraint:
    """The inequality `sign` × (`name` − `limit`) ≥ 0, linearised at one point.

    A "rejected region" is one where a function under `prior` or a likelihood vanishes.
    """

    name: str
    source: Source
    sign: int  # +1 for a lower bound, −1 for an upper bound
    limit: float
    margin: float  # the left-hand side
    gradient: NDArray  # of `margin` with respect to the sampled parameters

    def __str__(self) -> str:
        return f"{self.name} {'>=' if self.sign > 0 else '<='} {self.limit:g} ({self.source})"

    def compute_sigma(self, covariance: NDArray) -> float:
        """Return the standard deviation of `margin`, given the `covariance` of the sampled parameters."""
        return float(np.sqrt(self.gradient @ covariance @ self.gradient))


def compute_theory_values(posterior: Posterior, params: Params) -> dict[str, Scalar]:
    """Return each quantity that the theory bounds, at the input parameters `params`."""
    return {name: value for name, value, _ in evaluate_bounds(posterior.compute_cosmology(params), posterior.model.box)}


def linearise_constraints(
    posterior: Posterior, x: NDArray, theory_values: dict[str, float], theory_gradients: dict[str, NDArray]
) -> list[Constraint]:
    """Return the finite bounds that depend on a sampled parameter.

    Args:
        posterior: Gives the priors and the theory.
        x: The sampled parameters.
        theory_values: The result of `compute_theory_values` at `x`.
        theory_gradients: The gradient of each with respect to `x`.
    """
    priors = posterior.priors
    constraints = []
    for index, (name, gradient) in enumerate(zip(posterior.names, np.eye(len(x)), strict=True)):
        prior_limits = priors.low[index], priors.high[index]
        constraints += _build_constraint_pair(name, "prior", prior_limits, x[index], gradient)
    for name, limits in posterior.model.box.items():
        value, gradient = theory_values[name], theory_gradients[name]
        # A constant that is converted from other parameters has a gradient of the size of its rounding error.
        if np.linalg.norm(gradient * priors.width) > _CONSTANT_TOLERANCE * abs(value):
            constraints += _build_constraint_pair(name, "theory", limits, value, gradient)
    return constraints


def solve_constrained_step(
    gradient: NDArray, fisher: NDArray, normals: NDArray, margins: NDArray, damping: float
) -> NDArray:
    """Minimise gradient·s + ½ sᵀ(fisher + damping)s subject to normals·s + margins ≥ 0.

    In whitened coordinates this is a least-distance problem, whose dual is non-negative least squares.

    Args:
        gradient: Shape (parameter_count,).
        fisher: Positive semi-definite, shape (parameter_count, parameter_count).
        normals: Shape (constraint_count, parameter_count).
        margins: Shape (constraint_count,).
        damping: Positive number that is added to the diagonal of `fisher`.

    Returns:
        The step s, which is zero if the constraints are infeasible.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(fisher)
    root = eigenvectors / np.sqrt(eigenvalues.clip(min=0) + damping)
    unconstrained_step = -root @ (gradient @ root)
    norms = np.linalg.norm(normals @ root, axis=1)
    violations = -(normals @ unconstrained_step + margins) / norms
    scale = violations.max(initial=0)
    if scale == 0:
        return unconstrained_step
    matrix = np.vstack([(normals @ root).T / norms, violations / scale])
    target = np.append(np.zeros(len(gradient)), 1)
    residual = matrix @ nnls(matrix, target, maxiter=_NNLS_ITERATIONS_PER_CONSTRAINT * len(margins))[0] - target
    if residual[-1] > -_INFEASIBILITY_TOLERANCE:
        return np.zeros_like(gradient)
    return unconstrained_step - scale * root @ residual[:-1] / residual[-1]


def _build_constraint_pair(
    name: str, source: Source, limits: tuple[float, float], value: float, gradient: NDArray
) -> list[Constraint]:
    """Return the lower and the upper constraint on one quantity, where finite."""
    return [
        Constraint(name, source, sign, float(limit), float(sign * (value - limit)), sign * gradient)
        for sign, limit in zip((1, -1), limits, strict=True)
        if np.isfinite(limit)
    ]
