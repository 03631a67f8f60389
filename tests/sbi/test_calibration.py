from dataclasses import replace

import numpy as np
import pytest
from known_posterior import draw_mocks, train_linear_ensemble
from scipy import stats

from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.summary_tables import build_table_schema, read_summary_table
from heft_likelihoods.sbi.validation.calibration import compute_estimates, compute_uniformity_p_value, cross_validate


def draw_grouped_ranks(rng, group_count, shift=0.0, scale=1.0):
    """Return the ranks of ten mocks in each group, whose errors are 90% shared."""
    errors = np.sqrt(0.9) * rng.normal(size=(group_count, 1)) + np.sqrt(0.1) * rng.normal(size=(group_count, 10))
    return stats.norm.cdf(shift + scale * errors).ravel(), np.arange(group_count).repeat(10)


def test_p_values_are_uniform_for_grouped_mocks():
    rng = np.random.default_rng(0)
    realisations = [draw_grouped_ranks(rng, 200) for _ in range(300)]
    p_values = [compute_uniformity_p_value(ranks, groups) for ranks, groups in realisations]
    assert stats.kstest(p_values, "uniform").pvalue > 0.01
    assert np.mean([compute_uniformity_p_value(ranks, np.arange(len(ranks))) < 0.01 for ranks, _ in realisations]) > 0.5


@pytest.mark.parametrize(("shift", "scale"), [(0.3, 1), (0, 1.25), (0, 0.8), (50, 1)])
def test_miscalibrated_posteriors_are_detected(shift, scale):
    assert compute_uniformity_p_value(*draw_grouped_ranks(np.random.default_rng(1), 1000, shift, scale)) < 1e-3


def test_calibration_passes_only_for_training_noise():
    test_mocks = draw_mocks(500, seed=7)
    estimates = compute_estimates(train_linear_ensemble(), test_mocks, is_first_stage_only=False)
    assert list(estimates.rank) == ["omegam", "h", "sigma8", "bias", "S8"]
    assert not estimates.failures
    assert not estimates.is_outlier.any()
    noisy_summaries = test_mocks.summaries["x"] + np.random.default_rng(0).normal(size=(500, 20))
    noisy_mocks = replace(test_mocks, summaries={"x": noisy_summaries})
    assert "omegam" in compute_estimates(train_linear_ensemble(), noisy_mocks).failures


@pytest.mark.slow
def test_quijote_posteriors_are_calibrated_and_accurate(shared):
    table = read_summary_table(shared / "quijote_hod_pk" / "bias_lhc_hod_data.hdf5")
    names = ["omegam", "omegab", "h", "ns", "sigma8", *(f"hod{i}" for i in range(9))]
    estimates = cross_validate(build_table_schema(table, names=names)[0].read_mocks(table), 10, SearchOptions())
    assert not estimates.failures
    assert estimates.compute_rms_error("omegam") <= 0.045
    assert estimates.compute_rms_error("sigma8") <= 0.075
