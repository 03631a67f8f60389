"""Goodness of fit: degrees of freedom, p-values, and the χ² above which a fit is flagged or rejected."""

import numpy as np
from scipy.special import chdtrc

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.posterior import Posterior

BAD_FIT_P_VALUE = 1e-4  # reports flag a χ² that is less probable
POOR_FIT_P_VALUE = 1e-9
POOR_FIT_REDUCED_CHI2 = 4.0  # model error alone gives up to 3 on large compilations of real data

POOR_FIT_CAUSES = (
    "Likely causes: D_ell = ell (ell + 1) C_ell / 2 pi given as C_ell, the normalisation of the windows, "
    "the units of the data or covariance, or a wrong n(z)."
)


def count_degrees_of_freedom(posterior: Posterior) -> int:
    """Return the number of data points minus the number of parameters with flat priors.

    A normal prior adds one term to χ² and one parameter, so it leaves the count unchanged.
    """
    point_count = sum(term.degrees_of_freedom for term in posterior.gaussian_terms.values())
    return int(point_count - np.isinf(posterior.priors.scale).sum())


def compute_p_value(chi2: float, degrees_of_freedom: int) -> float:
    """Return the probability of exceeding `chi2`, with at least one degree of freedom."""
    return float(chdtrc(max(degrees_of_freedom, 1), max(chi2, 0.0)))


def is_poor_fit(chi2: float, degrees_of_freedom: int) -> bool:
    """Return whether `chi2` is NaN, or several times `degrees_of_freedom` with a negligible p-value."""
    return not (
        chi2 <= POOR_FIT_REDUCED_CHI2 * degrees_of_freedom
        or compute_p_value(chi2, degrees_of_freedom) >= POOR_FIT_P_VALUE
    )


def describe_misfit(chi2: float, degrees_of_freedom: int, unit: str = "degrees of freedom") -> str | None:
    """Return the warning of a report for a poor fit or for a p-value below `BAD_FIT_P_VALUE`, else None.

    `unit` names what `degrees_of_freedom` counts.
    """
    statistic = f"chi2 = {chi2:.1f} for {degrees_of_freedom} {unit}"
    if is_poor_fit(chi2, degrees_of_freedom):
        return f"The model does not describe the data: {statistic}. {POOR_FIT_CAUSES}"
    p_value = compute_p_value(chi2, degrees_of_freedom)
    return f"Bad fit: {statistic} (p = {p_value:.2g})." if p_value < BAD_FIT_P_VALUE else None


def validate_fit(posterior: Posterior, fit: Fit) -> None:
    """Check the χ² of `fit`, the best fit of `posterior`. Callers skip this under `allow_poor_fit: true`.

    Raises:
        InputError: If `is_poor_fit`.
    """
    degrees_of_freedom = count_degrees_of_freedom(posterior)
    if is_poor_fit(fit.chi2, degrees_of_freedom):
        raise InputError(
            f"{describe_misfit(fit.chi2, degrees_of_freedom)} Inspect the best fit with `heft fit`, or set the "
            "likelihood option `allow_poor_fit: true` to continue."
        )
