from dataclasses import replace

import numpy as np
import pytest
from known_posterior import (
    compute_curved_summaries,
    compute_exact_posterior,
    compute_summaries,
    draw_mocks,
    train_curved_ensemble,
    train_linear_ensemble,
)

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.autoregressive import Flow
from heft_likelihoods.sbi.flows.ensemble import load_ensemble
from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.training import train_ensemble

CELL_AREA = 2 / 200 * 3 / 300
GRID = np.stack(np.meshgrid(np.arange(-0.995, 1, 0.01), np.arange(-0.995, 2, 0.01)), axis=-1).reshape(-1, 2)


@pytest.mark.parametrize(
    ("mode", "tolerance"), [([0.3, 0.7, 0.8, 2], 0.05), ([0.27, 0.74, 0.86, 1.8], 0.1), ([0.12, 0.86, 0.75, 2.5], 0.2)]
)
def test_linear_gaussian_posterior_is_recovered(mode, tolerance):
    mean, covariance = compute_exact_posterior(mode)
    sigma = np.sqrt(np.diag(covariance))
    theta = train_linear_ensemble().sample_parameters(compute_summaries(mode), 20_000, np.random.default_rng(0))[0]
    assert (theta.mean(axis=0) - mean) / sigma == pytest.approx(0, abs=tolerance)
    assert theta.std(axis=0) == pytest.approx(sigma, rel=0.05)
    assert np.corrcoef(theta.T) == pytest.approx(covariance / np.outer(sigma, sigma), abs=0.05)
    for values, prior in zip(theta.T, train_linear_ensemble().priors.values(), strict=True):
        assert prior.low < values.min() < values.max() < prior.high


@pytest.mark.parametrize("x", [[0.0, 0.0], [-0.5, 0.6], [0.8, -0.5]])
def test_flows_learn_curved_posterior(x):
    mean, noise = compute_curved_summaries(GRID)
    exact_density = np.exp(-0.5 * (((x - mean) / noise) ** 2).sum(axis=1)) / noise.prod(axis=1)
    exact_density /= exact_density.sum() * CELL_AREA

    def compute_kl_divergence(ensemble):
        log_q = ensemble.build_log_density({"x": np.array([x])})(GRID)
        return np.sum(exact_density * (np.log(exact_density + 1e-300) - log_q)) * CELL_AREA

    ensemble = train_curved_ensemble()
    flow = ensemble.stages[0][0]
    untrained = Flow([0 * array for array in flow.weights], [0 * array for array in flow.biases])
    assert compute_kl_divergence(ensemble) < 0.1
    assert compute_kl_divergence(replace(ensemble, stages=[[untrained]])) > 0.5


def test_density_is_normalised_and_matches_samples():
    ensemble, observation = train_curved_ensemble(), {"x": np.array([[0.8, -0.5]])}
    density = np.exp(ensemble.build_log_density(observation)(GRID))
    assert density.sum() * CELL_AREA == pytest.approx(1, abs=0.005)
    theta = ensemble.sample_parameters(observation, 50_000, np.random.default_rng(0))[0]
    bins = {"bins": (5, 6), "range": [(-1, 1), (-1, 2)]}
    expected = np.histogram2d(*GRID.T, weights=density * CELL_AREA, **bins)[0]
    assert np.histogram2d(*theta.T, **bins)[0] / len(theta) == pytest.approx(expected, abs=0.006)
    assert list(ensemble.build_log_density(observation)(np.array([[1.01, 0], [0, -5], [np.inf, 0]]))) == [-np.inf] * 3


def test_first_stage_is_marginal_of_joint_density():
    compute_log_density = train_linear_ensemble().build_log_density(compute_summaries([0.3, 0.7, 0.8, 2.8]))
    bias = np.linspace(1, 3, 2001)
    cosmology = np.array([[0.31, 0.68, 0.78]])
    joint = np.exp(compute_log_density(np.column_stack([cosmology.repeat(len(bias), axis=0), bias])))
    assert np.trapezoid(joint, bias) == pytest.approx(np.exp(compute_log_density(cosmology)[0]), rel=1e-3)


def test_ensemble_save_load_round_trip(tmp_path):
    train_linear_ensemble().save(tmp_path / "flows.npz")
    ensembles, test_mocks = (train_linear_ensemble(), load_ensemble(tmp_path / "flows.npz")), draw_mocks(5, seed=3)
    np.testing.assert_array_equal(
        *(ensemble.sample_parameters(test_mocks.summaries, 9, np.random.default_rng(0)) for ensemble in ensembles)
    )
    np.testing.assert_equal(
        *(ensemble.outlier_detector.compute_outlier_scores(test_mocks.summaries) for ensemble in ensembles)
    )
    assert ensembles[0].schema == ensembles[1].schema
    assert ensembles[0].priors == ensembles[1].priors


def test_validation_split_is_tenth_of_groups():
    mocks = draw_mocks(400, seed=4)
    grouped_parameters = {
        name: values if name == "bias" else values[:100].repeat(4) for name, values in mocks.parameters.items()
    }
    ensemble = train_ensemble(
        replace(mocks, parameters=grouped_parameters, groups=np.arange(100).repeat(4)),
        SearchOptions(6),
        is_first_stage_only=True,
    )
    assert (len(ensemble.training_theta), len(ensemble.validation_theta)) == (90, 10)
    assert not np.isin(ensemble.validation_theta[:, 0], ensemble.training_theta[:, 0]).any()
    assert len(ensemble.stages[0]) == 5


@pytest.mark.parametrize(
    ("modify_mocks", "message"),
    [
        (lambda mocks: replace(mocks, groups=mocks.groups % 7), "from 7 simulations"),
        (
            lambda mocks: replace(mocks, parameters=mocks.parameters | {"w": -np.ones(len(mocks))}),
            "w is -1 in every mock",
        ),
        (lambda mocks: replace(mocks, summaries={"n": np.ones((len(mocks), 2))}), "n is the same in every mock"),
        (
            lambda mocks: replace(mocks, parameters=mocks.parameters | {"H0": 100 * mocks.parameters["h"]}),
            "H0 is determined exactly",
        ),
    ],
)
def test_degenerate_training_set_is_rejected(modify_mocks, message):
    with pytest.raises(InputError, match=message):
        train_ensemble(modify_mocks(draw_mocks(200, seed=5)), SearchOptions(1))
