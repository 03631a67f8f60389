"""Mocks whose posterior is known: summaries that are linear in the parameters, with Gaussian noise."""

from dataclasses import replace
from functools import cache

import numpy as np

from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.summary_tables import ColumnRange, TableSchema
from heft_likelihoods.sbi.flows.training import train_ensemble
from heft_likelihoods.sbi.flows.training_set import Prior, TrainingSet

# The prior of sigma8 is as narrow as the likelihood, so failing to divide it out gives a large error.
PRIORS = {
    "omegam": Prior(0.1, 0.5),
    "h": Prior(0.5, 0.9),
    "sigma8": Prior(0.6, 1.0, loc=0.8, scale=0.05),
    "bias": Prior(1.0, 3.0),
}
ERRORS = np.array([0.03, 0.04, 0.05, 0.2])
CORRELATION = np.array([[1, -0.5, 0.3, 0], [-0.5, 1, 0, 0], [0.3, 0, 1, -0.7], [0, 0, -0.7, 1]])
COVARIANCE = CORRELATION * np.outer(ERRORS, ERRORS)
CENTRE = np.array([0.3, 0.7, 0.8, 2.0])
# With unit noise on the 20 summaries, the likelihood of the parameters has COVARIANCE.
_ORTHONORMAL_BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 4)))[0]
RESPONSE = _ORTHONORMAL_BASIS @ np.linalg.inv(np.linalg.cholesky(COVARIANCE))


def compute_summaries(theta):
    """Return the noiseless summaries, whose likelihood has its mode at `theta`."""
    return {"x": (np.atleast_2d(theta) - CENTRE) @ RESPONSE.T}


def draw_mocks(row_count, seed):
    """Draw independent mocks from `PRIORS`, with unit noise."""
    rng = np.random.default_rng(seed)
    parameters = {name: prior.distribution.rvs(row_count, random_state=rng) for name, prior in PRIORS.items()}
    x = compute_summaries(np.transpose(list(parameters.values())))["x"] + rng.normal(size=(row_count, 20))
    return TrainingSet(parameters, {"x": x}, np.arange(row_count), PRIORS, {"k": np.arange(20) / 100})


def compute_exact_posterior(mode):
    """Return the mean and the covariance of the posterior of `compute_summaries(mode)`."""
    theta = np.random.default_rng(0).multivariate_normal(mode, COVARIANCE, 200_000)
    weights = np.prod([prior.distribution.pdf(x) for prior, x in zip(PRIORS.values(), theta.T, strict=True)], axis=0)
    return np.average(theta, axis=0, weights=weights), np.cov(theta.T, aweights=weights)


@cache
def train_linear_ensemble():
    """Return an ensemble trained on 6,000 linear Gaussian mocks."""
    parameters = {name: ColumnRange(name, 1, 0, 1) for name in PRIORS}
    schema = TableSchema(
        parameters,
        {"x": [ColumnRange("x", 20, 0, 20)]},
        ColumnRange("groups", 1, 0, 1),
        {"k": (np.arange(20) / 100).tolist()},
    )
    return replace(train_ensemble(draw_mocks(6000, seed=1), SearchOptions(trial_count=3)), schema=schema)


def compute_curved_summaries(theta):
    """Return the mean and the noise of two summaries whose posterior is a narrow, curved ridge of varying width."""
    a, b = np.transpose(theta)
    return np.stack([b - 2 * a**2, a], axis=-1), np.stack([0.15 * np.exp(0.5 * a), np.full(a.shape, 0.7)], axis=-1)


@cache
def train_curved_ensemble():
    """Return an ensemble trained on 5,000 mocks from `compute_curved_summaries`."""
    rng = np.random.default_rng(2)
    theta = rng.uniform([-1, -1], [1, 2], (5000, 2))
    priors = {"a": Prior(-1.0, 1.0), "b": Prior(-1.0, 2.0)}
    x = rng.normal(*compute_curved_summaries(theta))
    mocks = TrainingSet(dict(zip(priors, theta.T, strict=True)), {"x": x}, np.arange(5000), priors)
    return train_ensemble(mocks, SearchOptions(7))
