"""The reweighting check of `heft debias`, on normal posteriors with known differences."""

import numpy as np
import pytest

from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.workflows.debias.reweighting import compare_posteriors

NAMES = "a", "b", "c", "d", "e"
SIGMA = np.array([1e-9, 0.1, 1, 3, 20])
FIT = Fit(np.zeros(5), np.diag(SIGMA**2), 0.0, {})


def compute_log_gaussian(x):
    return -((x / SIGMA) ** 2).sum() / 2


def reweight_gaussian(compute_log_ratio, point_count=200):
    """Compare a Gaussian with itself times exp(`compute_log_ratio`), a function of the parameters in σ."""
    return compare_posteriors(
        compute_log_gaussian, lambda x: compute_log_gaussian(x) + compute_log_ratio(x / SIGMA), FIT, point_count
    )


def test_known_shift_and_width_are_recovered_within_errors():
    result = reweight_gaussian(lambda u: 0.2 * u[0] + u[4] ** 2 / 2 * (1 - 1 / 1.1**2), 1000)
    for (values, errors), expected in (result.shifts, [0.2, 0, 0, 0, 0]), (result.widths, [0, 0, 0, 0, 0.1]):
        assert (abs(values - expected) < 3.5 * errors).all() and errors.max() < 0.03
    assert result.log_ratio_scatter == pytest.approx(np.hypot(0.2, (1 - 1 / 1.1**2) / np.sqrt(2)), rel=0.15)
    report = result.format_report(NAMES)
    assert "mean of a," in report and "width of e," in report and "too wide" in report


def test_short_chain_detects_difference_in_tails():
    """Only 1.2% of the posterior lies beyond 2.5 sigma, but this difference makes it 6% wider."""
    assert "Warning" in reweight_gaussian(lambda u: 1.05 * (abs(u[4]) > 2.5)).format_report(NAMES)


def test_small_difference_passes_only_with_enough_points():
    assert "The correction is accurate" in reweight_gaussian(lambda u: 0.06 * u[1]).format_report(NAMES)
    assert "more --points" in reweight_gaussian(lambda u: 0.09 * u[1], 20).format_report(NAMES)
