"""Training priors: estimated from a table of mocks, or validated against it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import minimize

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.sbi.flows.training_set import Prior, TrainingSet

_SIGNIFICANCE_LEVEL = 1e-3


def is_drawn_from_prior(prior: Prior, values: NDArray, groups: NDArray) -> bool:
    """Return whether `values` pass a Kolmogorov-Smirnov test of `prior`, on one row of each group."""
    first_rows = np.unique(groups, return_index=True)[1]
    return bool(stats.kstest(values[first_rows], prior.distribution.cdf).pvalue > _SIGNIFICANCE_LEVEL)


def find_prior_mismatches(mocks: TrainingSet, priors: Mapping[str, Prior]) -> list[str]:
    """Return the parameters whose values don't follow their prior, or are correlated with those of an earlier one."""
    first_rows = np.unique(mocks.groups, return_index=True)[1]
    correlation = np.atleast_2d(np.corrcoef(stats.rankdata(mocks.theta[first_rows], axis=0).T))
    max_correlation = stats.norm.isf(_SIGNIFICANCE_LEVEL / len(priors) ** 2) / np.sqrt(len(first_rows) - 1)
    return [
        name
        for i, (name, values) in enumerate(mocks.parameters.items())
        if not is_drawn_from_prior(priors[name], values, mocks.groups)
        or (np.abs(correlation[i, :i]) > max_correlation).any()
    ]


def estimate_prior(values: NDArray, groups: NDArray) -> Prior:
    """Return a uniform prior over the range of `values`, or a truncated normal if that fits significantly better.

    The range is widened by the gap that is expected between a uniform's edge and its outermost draw.
    """
    gap = np.ptp(values) / (len(np.unique(values)) - 1)
    low, high = float(values.min() - gap), float(values.max() + gap)
    unit_values = (values[np.unique(groups, return_index=True)[1]] - low) / (high - low)
    fit = minimize(
        lambda moments: -Prior(0, 1, loc=moments[0], scale=moments[1]).compute_log_density(unit_values).sum(),
        (unit_values.mean(), max(unit_values.std(), 0.01)),
        bounds=[(-1, 2), (0.01, 10)],
    )
    if stats.chi2.sf(-2 * fit.fun, 2) > _SIGNIFICANCE_LEVEL:
        return Prior(low, high)
    return Prior(low, high, float(low + (high - low) * fit.x[0]), float((high - low) * fit.x[1]))


def assign_priors(mocks: TrainingSet, priors: Mapping[str, Prior]) -> TrainingSet:
    """Return `mocks` with these training priors, after checking that each is valid and contains their values."""
    for name, prior in priors.items():
        if name not in mocks.parameters:
            raise InputError(
                f"There is a prior for {name!r}, but no such parameter. {format_suggestion(name, mocks.parameters)}"
            )
        if not (prior.low < prior.high and prior.scale != 0 and np.isfinite(prior.distribution.std())):
            raise InputError(f"The prior of {name} ({prior}) needs low < high, and a finite, positive width.")
        values = mocks.parameters[name]
        tolerance = 1e-6 * np.abs(values).max()  # for a table in single precision
        if values.min() < prior.low - tolerance or values.max() > prior.high + tolerance:
            raise InputError(
                f"{name} ranges from {values.min():g} to {values.max():g}, outside its prior ({prior}). "
                "Give the prior that the mocks were drawn from."
            )
    return replace(mocks, priors=priors)
