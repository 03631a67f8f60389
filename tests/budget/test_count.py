import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from heft_likelihoods.budget.count import ErrorTarget, TrainingExperiment, count_simulations
from heft_likelihoods.budget.surrogate import SURROGATE_FIT_ERROR, emulate_surrogates, run_surrogates
from heft_likelihoods.training.boxes import TIER_1, TIER_2, build_model_bounds
from heft_likelihoods.training.designs import build_design, build_maximin_design
from heft_likelihoods.training.fits.chaospy_basis import generate_chaospy_coefficients
from heft_likelihoods.training.fits.regression import RECIPES, fit_expansion
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K, SURROGATE_Z, draw_noise


def build_experiment(recipe="best", parameter_bounds=TIER_1, **settings):
    return TrainingExperiment(parameter_bounds, RECIPES[recipe], emulate_surrogates, **{"design_count": 3} | settings)


@pytest.fixture(scope="module")
def direct_runner():
    pytest.importorskip("velocileptors")
    with ThreadPoolExecutor(1) as executor:
        yield lambda points: run_surrogates(points, executor=executor)


def test_surrogate_fit_error_is_within_stated_value(direct_runner):
    points = build_design(TIER_1, 32, 77, "sobol")
    errors = abs(emulate_surrogates(points).ln_ratio - direct_runner(points).ln_ratio)
    assert np.percentile(errors, 68, axis=(0, 1)).max() < 1.25 * SURROGATE_FIT_ERROR


@pytest.mark.parametrize(
    ("parameter_bounds", "simulation_count", "target_error"), [(TIER_1, 8, 0.02), (TIER_2, 8, 0.01)]
)
def test_best_recipe_meets_targets_on_direct_runs(direct_runner, parameter_bounds, simulation_count, target_error):
    suite = direct_runner(build_maximin_design(parameter_bounds, simulation_count, 78))
    test_set = direct_runner(build_design(parameter_bounds, 16, 79, "sobol"))
    noisy_ln_ratio = suite.ln_ratio + draw_noise(suite.linear_cb, 1000, np.random.default_rng(0))
    expansion = fit_expansion(suite.compute_inputs("physical"), noisy_ln_ratio[:, :, None], RECIPES["best"])
    errors = np.expm1(expansion(test_set.compute_inputs("physical"))[:, :, 0] - test_set.ln_ratio)
    assert ErrorTarget(target_error).compute_metric(errors) < target_error


def test_count_is_at_target_crossing_and_reproducible():
    curve = count_simulations(build_experiment(), ErrorTarget(0.003))
    sufficient_count = curve.surrogate_count
    assert np.median(curve.errors[sufficient_count]) <= 0.003 < np.median(curve.errors[sufficient_count - 1])
    best_count, worst_count = curve.surrogate_count_range
    assert best_count <= sufficient_count <= worst_count and curve.n_body_count == 2 * sufficient_count
    assert "only down to 0.7%" in curve.format_report() and "based on HMcode only" in curve.format_report()
    assert count_simulations(build_experiment(), ErrorTarget(0.003)) == curve
    assert count_simulations(build_experiment(seed=1), ErrorTarget(0.003)).errors[4] != curve.errors[4]


def test_paper_recipe_error_is_largest_at_interpolation_threshold():
    experiment = build_experiment("paper", build_model_bounds("lcdm"))
    error_below, error_at_threshold, error_above = (
        np.median([ErrorTarget(1).compute_metric(errors) for errors in experiment.compute_errors(size)])
        for size in (42, experiment.interpolation_threshold, 80)
    )
    assert error_at_threshold > 1.5 * max(error_below, error_above)


def test_paper_recipe_runs_without_train_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "chaospy", None)
    generate_chaospy_coefficients.cache_clear()
    errors = build_experiment("paper", build_model_bounds("lcdm", 2), design_count=1).compute_errors(32)[0]
    assert ErrorTarget(1).compute_metric(errors) < 0.01


def test_metric_increases_with_kmax_and_percentile():
    errors = build_experiment(design_count=1).compute_errors(8)[0]
    assert (
        ErrorTarget(1, kmax=0.3).compute_metric(errors[..., SURROGATE_K <= 0.3])
        < ErrorTarget(1).compute_metric(errors)
        < ErrorTarget(1, 95).compute_metric(errors)
    )


def test_survey_metric_is_in_sigma_and_extrapolates_errors():
    response = np.zeros((2, len(SURROGATE_Z), len(SURROGATE_K)))
    response[0, 0, 0], response[1, -1, -1] = 10, 30
    errors = np.full((4, len(SURROGATE_Z), 46), 0.01)
    assert ErrorTarget(0.5, kmax=0.5, response=response).compute_metric(errors) == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("experiment", "target_error", "max_count", "limit"),
    [
        (build_experiment(parameter_bounds=TIER_2, box_size=200), 0.002, 16, "sample variance of boxes of 200"),
        (build_experiment("paper"), 0.02, 8, "maximum of 8 simulations"),
        (replace(build_experiment("paper", build_model_bounds("lcdm")), design_count=1), 0.001, 2048, "polynomial"),
    ],
)
def test_unreachable_target_reports_limit(experiment, target_error, max_count, limit):
    curve = count_simulations(experiment, ErrorTarget(target_error), max_count)
    assert curve.n_body_count is None and limit in curve.limiting_factor
    assert "unreachable" in curve.format_report() and max(curve.errors) <= 512


def test_target_below_source_error_is_unreachable():
    curve = count_simulations(build_experiment(), ErrorTarget(0.02), source_error=0.015)
    assert "surrogate" in curve.limiting_factor
