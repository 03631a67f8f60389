"""The point about which a likelihood is linearised: the best fit, unless that lies on a bound."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.inference.optimisation.constraints import Constraint, compute_theory_values
from heft_likelihoods.inference.optimisation.fit import Fit, find_best_fit
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.terms import Params

_BARRIER_OFFSET = 1e-3  # σ; keeps the barrier finite at the starting point, which is on a bound
_NORMAL_DECIMALS = 6  # unit normals that agree to this many decimals are parallel


def find_expansion_point(posterior: Posterior, fit: Fit) -> NDArray:
    """Return a typical point of `posterior`: `fit.x`, or an interior point if `fit` is on a bound.

    The interior point maximises the posterior times the distance to every bound. That is the mean of a flat or an
    exponential posterior, and 1σ from the bound for a half-normal one, whose mean is at 0.8σ. Unlike the mean of the
    truncated Gaussian approximation, it stays on a curved degeneracy.

    Args:
        posterior: The posterior that was fitted.
        fit: Its best fit.

    Returns:
        The sampled parameters, in the order of `posterior.names`.
    """
    if not fit.active_constraints:
        return fit.x
    constraints = _drop_redundant_constraints(fit.constraints, fit.errors)
    offsets = [_BARRIER_OFFSET * constraint.compute_sigma(fit.covariance) for constraint in constraints]

    def compute_log_barrier(params: Params) -> Array:
        theory_values = compute_theory_values(posterior, params)
        margins = []
        for constraint in constraints:
            value = (theory_values if constraint.source == "theory" else params)[constraint.name]
            margins.append(constraint.sign * (value - constraint.limit))
        return jnp.log(jnp.array(margins) + np.array(offsets)).sum()

    priors = replace(posterior.priors, external={**posterior.priors.external, "log barrier": compute_log_barrier})
    return find_best_fit(replace(posterior, priors=priors), fit.x).x


def _drop_redundant_constraints(constraints: Sequence[Constraint], errors: NDArray) -> list[Constraint]:
    """Keep only the nearest of parallel constraints, such as a prior's and the theory's lower bound on H0."""

    def compute_scaled_margin(constraint: Constraint) -> float:
        return float(constraint.margin / np.linalg.norm(constraint.gradient * errors))

    constraints_by_normal: dict[tuple[float, ...], Constraint] = {}
    for constraint in sorted(constraints, key=compute_scaled_margin):
        normal = constraint.gradient * errors
        constraints_by_normal.setdefault(tuple((normal / np.linalg.norm(normal)).round(_NORMAL_DECIMALS)), constraint)
    return list(constraints_by_normal.values())
