"""Fisher errors of a best fit, and whether the data, a prior or a bound determines each."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.posterior import Posterior

_FLAT_PRIOR_RATIO = 1.1  # an error that grows by more than this without the flat priors depends on them
_NORMAL_PRIOR_RATIO = 0.9  # an error above this fraction of its normal prior's σ is that prior's
_MIN_CONSTRAINT_FRACTION = 1 / 3  # of the largest contribution to a constraint, for a parameter to be on its bound
_NULL_EIGENVALUE = 1e-12  # of the Fisher matrix scaled to a unit diagonal
_NEGLIGIBLE_COMPONENT = 1e-4  # relative to the norm of a gradient
_PROJECTOR_RCOND = 1e-10


@dataclass(frozen=True)
class FisherError:
    """The error of one sampled or derived parameter. Both values are None if the parameter is on a bound."""

    value: float | None  # each flat prior counts as a normal one of the same variance
    without_flat_priors: float | None  # infinite along an exact degeneracy
    prior_dependence: str | None  # "flat" or "normal", if that kind of prior determines `value`


def compute_fisher_errors(
    posterior: Posterior, fit: Fit, derived_gradients: Mapping[str, NDArray]
) -> dict[str, FisherError]:
    """Return the error of each sampled parameter of `posterior`, then of each derived one.

    Args:
        posterior: The posterior that was fitted.
        fit: Its best fit.
        derived_gradients: The gradient of each derived parameter with respect to `fit.x`.
    """
    gradients = dict(zip(posterior.names, np.eye(len(fit.x)), strict=True)) | dict(derived_gradients)
    prior_scales = dict(zip(posterior.names, posterior.priors.scale, strict=True))
    bounded_directions = _find_bounded_directions(fit)
    bounded_projector = np.linalg.pinv(bounded_directions, rcond=_PROJECTOR_RCOND) @ bounded_directions

    scales = 1 / np.sqrt(np.diag(fit.fisher) + _NULL_EIGENVALUE**2 / posterior.priors.width**2)
    eigenvalues, eigenvectors = np.linalg.eigh(fit.fisher * np.outer(scales, scales))
    is_null = eigenvalues < _NULL_EIGENVALUE

    errors = {}
    for name, gradient in gradients.items():
        scaled_gradient = gradient * fit.errors
        if gradient.any() and _is_negligible(scaled_gradient - bounded_projector @ scaled_gradient, scaled_gradient):
            errors[name] = FisherError(None, None, None)
            continue
        value = float(np.sqrt(gradient @ fit.covariance @ gradient))
        components = (gradient * scales) @ eigenvectors
        without_flat_priors = np.inf
        if _is_negligible(components[is_null], components):
            without_flat_priors = float(np.sqrt(np.sum(components[~is_null] ** 2 / eigenvalues[~is_null])))
        prior_dependence = None
        if without_flat_priors > _FLAT_PRIOR_RATIO * value:
            prior_dependence = "flat"
        elif value > _NORMAL_PRIOR_RATIO * prior_scales.get(name, np.inf):
            prior_dependence = "normal"
        errors[name] = FisherError(value, without_flat_priors, prior_dependence)
    return errors


def _find_bounded_directions(fit: Fit) -> NDArray:
    """Return, as rows in units of `fit.errors`, each active constraint's normal and its main parameters' axes."""
    axes = np.eye(len(fit.x))
    directions = [np.zeros(len(fit.x))]
    for constraint in fit.active_constraints:
        normal = constraint.gradient * fit.errors
        normal /= abs(normal).max()
        directions += [normal, *axes[abs(normal) >= _MIN_CONSTRAINT_FRACTION]]
    return np.array(directions)


def _is_negligible(component: NDArray, vector: NDArray) -> bool:
    return bool(np.linalg.norm(component) <= _NEGLIGIBLE_COMPONENT * np.linalg.norm(vector))
