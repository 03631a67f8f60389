import numpy as np
import pytest
from scipy import stats

from heft_likelihoods.sbi.flows.baseline import Baseline, fit_baseline, standardise_parameters


@pytest.mark.parametrize(("mean", "width"), [(0.3, 0.05), (-0.2, 0.3), (9.0, 0.1), (-9.0, 0.1), (0.5, 10.0)])
def test_baseline_matches_scipy_truncnorm(mean, width):
    zero, one = np.zeros(1), np.ones(1)
    baseline = Baseline(zero, one, zero > 0, zero, one, zero, np.eye(1), np.zeros((1, 1)), width * one)
    reference, x = stats.truncnorm(-mean / width, (1 - mean) / width, mean, width), np.linspace(-4, 4, 9)[:, None]
    theta = baseline.transform_from_normal(x, np.array([[mean]]))
    assert theta == pytest.approx(reference.ppf(stats.norm.cdf(x)), abs=1e-9)
    recovered_x, log_density = baseline.transform_to_normal(theta, np.array([[mean]]))
    assert recovered_x == pytest.approx(x, abs=1e-5)
    assert log_density == pytest.approx(reference.logpdf(theta[:, 0]), abs=1e-7)


def test_fit_recovers_untruncated_width():
    rng = np.random.default_rng(0)
    theta = rng.uniform(0, 1, (20_000, 1))
    measured = rng.normal(theta, 0.3)
    slope = np.corrcoef(theta.T, measured.T)[0, 1] / measured.std()
    baseline = fit_baseline(theta, slope * (measured - 0.5), np.zeros(1), np.ones(1), len(theta))
    assert baseline.width * baseline.unit == pytest.approx(0.3, rel=0.03)
    assert baseline.on_prediction[0, 0] * slope * baseline.unit == pytest.approx(1, rel=0.04)


def test_log_baseline_fits_power_law_and_is_normalised():
    rng, low, high = np.random.default_rng(0), np.array([0.1, 0.6]), np.array([0.5, 1.0])
    theta, log_mask = rng.uniform(low, high, (5000, 2)), np.ones(2, bool)
    measured = rng.normal(np.log(theta[:, 1] * np.sqrt(theta[:, 0] / 0.3)), 0.01)
    slopes = np.polyfit(measured, standardise_parameters(theta, log_mask), 1)
    baseline = fit_baseline(theta, np.outer(measured, slopes[0]) + slopes[1], low, high, 5000, log_mask)
    prediction = np.log(0.8) * slopes[:1] + slopes[1]
    omegam, sigma8 = baseline.transform_from_normal(rng.normal(size=(5000, 2)), prediction).T
    assert np.std(sigma8 * np.sqrt(omegam / 0.3)) < 0.015
    density = np.exp(baseline.transform_to_normal(rng.uniform(low, high, (200_000, 2)), prediction)[1])
    assert density.mean() * np.prod(high - low) == pytest.approx(1, abs=0.03)
