"""The transport-map sampler, on a non-Gaussian distribution with exact samples."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.samplers.convergence import compute_diagnostics
from heft_likelihoods.inference.samplers.metropolis import TransportSampler
from heft_likelihoods.inference.samplers.transport_fit import fit_transport_map
from heft_likelihoods.inference.samplers.transport_map import TransportMap


def draw_exact_samples(rng, sample_count):
    """Draw a narrow curved degeneracy, two unequal modes, a bounded parameter, a funnel and heavy tails."""
    bimodal = np.where(
        rng.random(sample_count) < 0.25, rng.normal(-2.5, 0.3, sample_count), rng.normal(0.5, 0.6, sample_count)
    )
    bounded = rng.exponential(size=sample_count)
    curved = 0.3 * bimodal**2 + 0.2 * bimodal * bounded + 0.03 * rng.normal(size=sample_count)
    return np.column_stack(
        [
            curved,
            bimodal,
            bounded,
            rng.normal(size=sample_count) * np.exp(0.3 * bimodal),
            rng.standard_t(6, sample_count),
        ]
    )


@dataclass(frozen=True)
class NonGaussianTarget:
    record_size = 1

    def compute_record(self, x):
        curved, bimodal, bounded, funnel, heavy_tailed = x
        normal = jax.scipy.stats.norm
        log_density = jnp.log(0.25 * normal.pdf(bimodal, -2.5, 0.3) + 0.75 * normal.pdf(bimodal, 0.5, 0.6))
        log_density += normal.logpdf(curved, 0.3 * bimodal**2 + 0.2 * bimodal * bounded, 0.03) - bounded
        log_density += normal.logpdf(funnel, 0, jnp.exp(0.3 * bimodal)) + jax.scipy.stats.t.logpdf(heavy_tailed, 6)
        return jnp.where(bounded < 0, -jnp.inf, log_density)[None]


def warm_up_sampler(seed, thread_count=1, errors=0.3):
    sampler = TransportSampler(NonGaussianTarget(), np.random.default_rng(seed), 16, thread_count)
    for _ in sampler.run_warm_up(Fit(np.array([0.075, 0.5, 0, 0, 0]), errors**2 * np.eye(5), 0.0, {}), 2000):
        pass
    return sampler


@pytest.mark.parametrize(("seed", "errors"), [(0, 0.3), (1, 0.003), (2, 3.0), (3, 300.0)])
def test_chains_from_one_mode_match_exact_samples(seed, errors):
    sampler = warm_up_sampler(seed, errors=errors)
    chains = np.stack([sampler.draw_samples()[0] for _ in range(1000)], axis=1)
    assert compute_diagnostics(chains)[1].min() > 4000
    actual, expected = chains[:, ::5].reshape(-1, 5), draw_exact_samples(np.random.default_rng(9), 100_000)
    assert np.mean(chains[..., 1] < -1.5) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(chains.std(axis=(0, 1)), expected.std(axis=0), rtol=0.04)
    assert stats.ks_2samp(actual, expected).pvalue.min() > 1e-3


def test_draws_are_independent_of_thread_count():
    np.testing.assert_allclose(
        warm_up_sampler(0).draw_samples()[0], warm_up_sampler(0, thread_count=3).draw_samples()[0], rtol=1e-9
    )


def test_fitted_map_whitens_samples_and_has_exact_inverse_and_jacobian(x64):
    samples = draw_exact_samples(np.random.default_rng(0), 4000)
    transport = jax.tree.map(jnp.asarray, fit_transport_map(samples, 4000))
    z, log_jacobians = jax.vmap(transport.map_to_reference)(samples)
    np.testing.assert_allclose(np.cov(z.T), np.eye(5), atol=0.1)
    log_exact = jax.vmap(NonGaussianTarget().compute_record)(samples)[:, 0]
    log_mapped = stats.norm.logpdf(z).sum(axis=1) - log_jacobians - np.log(transport.scale).sum()
    log_normal = stats.multivariate_normal(samples.mean(axis=0), np.cov(samples.T)).logpdf(samples)
    # The remaining divergence is mostly due to the funnel.
    assert 0 < np.mean(log_exact - log_mapped) < 0.1 * np.mean(log_exact - log_normal)

    points = 3 * np.random.default_rng(1).normal(size=(20, 5))
    x, forward_log_jacobians = jax.vmap(transport.map_to_parameters)(points)
    recovered_points, inverse_log_jacobians = jax.vmap(transport.map_to_reference)(x)
    np.testing.assert_allclose(recovered_points, points, atol=1e-8)
    np.testing.assert_allclose(inverse_log_jacobians, forward_log_jacobians, atol=1e-8)
    jacobians = jax.vmap(jax.jacfwd(lambda z: transport.map_to_parameters(z)[0]))(points)
    np.testing.assert_allclose(
        np.linalg.slogdet(jacobians)[1], forward_log_jacobians + np.log(transport.scale).sum(), atol=1e-8
    )


def test_gaussian_map_reproduces_covariance(x64):
    covariance = np.array([[4e-18, 1e-9, 0], [1e-9, 1, 0.5], [0, 0.5, 2]])
    transport = TransportMap.from_gaussian(np.array([2e-9, 1, 3]), covariance)
    jacobian = jax.jacfwd(lambda z: transport.map_to_parameters(z)[0])(jnp.full(3, 0.1))
    np.testing.assert_allclose(jacobian @ jacobian.T, covariance, rtol=1e-9, atol=1e-24)
