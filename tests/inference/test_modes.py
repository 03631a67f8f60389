"""The search for separated modes, and both samplers' jumps between them, on posteriors that a grid can integrate."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.optimisation.truncated_fit import approximate_truncated_posterior
from heft_likelihoods.inference.posterior import Posterior, Priors
from heft_likelihoods.inference.samplers import mode_search
from heft_likelihoods.inference.samplers.convergence import compute_diagnostics
from heft_likelihoods.inference.samplers.metropolis import TransportSampler
from heft_likelihoods.inference.samplers.mode_search import find_modes
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.inference.samplers.nuts import NUTSSampler
from heft_likelihoods.likelihood.terms import GaussianTerm


@dataclass(frozen=True, eq=False)
class AnalyticTerm(GaussianTerm):
    """A likelihood whose whitened residuals are a function of the vector of the parameters `names`."""

    function: Callable
    names: tuple

    @property
    def degrees_of_freedom(self):
        return len(self.function(np.ones(len(self.names))))

    def compute_residuals(self, state, params):
        return self.function(jnp.array([params[name] for name in self.names]))


@dataclass(frozen=True, eq=False)
class AnalyticPosterior(Posterior):
    """A posterior with a constant cosmology and no theory bounds."""

    def compute_cosmology(self, params):
        return PLANCK

    def is_allowed(self, params):
        return jnp.array(True)


def build_posterior(compute_residuals, reference, low=-4.0, high=4.0):
    parameter_count = len(reference)
    names = tuple(f"x{index}" for index in range(parameter_count))
    return AnalyticPosterior(
        names=names,
        reference=np.array(reference, dtype=float),
        priors=Priors(
            np.full(parameter_count, low),
            np.full(parameter_count, high),
            np.zeros(parameter_count),
            np.full(parameter_count, np.inf),
            {},
        ),
        compute_inputs=dict,
        compute_outputs=lambda params: {},
        cosmology_names=(),
        model=SimpleNamespace(box={}, compute_sigma8=lambda cosmology: 0.8, compute_rdrag=lambda cosmology: 147.0),
        likelihoods={"analytic": AnalyticTerm(compute_residuals, names)},
    )


def list_signs(modes):
    return sorted(tuple(np.sign(centre[modes.is_separated]).astype(int)) for centre in modes.centres)


def compute_unequal_residuals(x):
    """Modes at x0 = -1 and 3, of unequal width, height and correlation."""
    return jnp.array([(x[0] + 1) * (x[0] - 3) * jnp.exp(0.3 * x[0]) / 0.1, (x[1] - 0.3 * x[0] ** 2) / 0.1, x[0] / 3])


@pytest.fixture(scope="module")
def unequal_modes():
    posterior = build_posterior(compute_unequal_residuals, [2.5, 2.0])
    return posterior, find_modes(posterior)


def warm_up_sampler(name, posterior, modes, chain_count):
    """Return a function that draws from all chains of the sampler `name`."""
    rng = np.random.default_rng(0)
    if name == "NUTS":
        nuts_sampler = NUTSSampler(posterior, rng, modes=modes)
        list(nuts_sampler.run_warm_up(modes.fits[0], chain_count, 60, 0.85))
        return lambda: nuts_sampler.draw_samples().x
    transport_sampler = TransportSampler(posterior, rng, chain_count, modes=modes)
    list(transport_sampler.run_warm_up(modes.fits[0], 300))
    return lambda: transport_sampler.draw_samples()[0]


@pytest.mark.parametrize("name", ["Transport", "NUTS"])
def test_mode_weights_match_grid_despite_wrong_estimates(unequal_modes, name, x64):
    posterior, modes = unequal_modes
    draw_points = warm_up_sampler(name, posterior, Modes(modes.fits, np.array([1.0, 0.0])), 8)
    samples = np.concatenate([draw_points() for _ in range(1000)])[:, 0]
    grid = np.linspace(-4, 4, 20001)  # x1 integrates to a constant
    density = np.exp(-np.sum(np.array(compute_unequal_residuals([grid, 0.3 * grid**2])) ** 2, axis=0) / 2)
    assert np.mean(samples < 1) == pytest.approx(density[grid < 1].sum() / density.sum(), abs=0.025)
    for sign in (1, -1):
        expected = np.sqrt(np.cov(grid, aweights=density * (sign * (grid - 1) > 0)))
        assert samples[sign * (samples - 1) > 0].std() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("name", ["Transport", "NUTS"])
def test_rhat_is_large_without_jumps(unequal_modes, name, monkeypatch):
    monkeypatch.setattr(Modes, "apply_jumps", lambda self, x, records, *arguments: (x, records))
    draw_points = warm_up_sampler(name, *unequal_modes, 2)
    assert compute_diagnostics(np.stack([draw_points() for _ in range(20)], axis=1))[0].max() > 2


def compute_sign_residuals(x):
    """Five biases times an amplitude x0, which only its prior constrains."""
    return ((x[0] * x[1:]) ** 2 - np.linspace(1, 4, 5)) / 0.03


@pytest.fixture(scope="module")
def sign_degenerate_posterior():
    return build_posterior(compute_sign_residuals, np.ones(6), low=[0.7, *[-4.0] * 5], high=[1.3, *[4.0] * 5])


def test_all_sign_modes_are_found_and_related_by_reflections(sign_degenerate_posterior):
    modes = find_modes(sign_degenerate_posterior, thread_count=2)
    assert len(modes.fits) == len(set(list_signs(modes))) == 32
    np.testing.assert_allclose(modes.weights, 1 / 32, rtol=0.05)
    degenerate_point = np.append(1.25, np.sqrt(np.linspace(1, 4, 5)) / 1.25)
    images = modes.unfold_points(degenerate_point, np.arange(32))
    np.testing.assert_allclose(abs(images), np.tile(degenerate_point, (32, 1)), rtol=3e-3)
    np.testing.assert_allclose(modes.fold_points(images), np.tile(degenerate_point, (32, 1)), rtol=1e-9)


def test_too_many_modes_raise_input_error(sign_degenerate_posterior, monkeypatch):
    monkeypatch.setattr(mode_search, "MAX_MODES", 4)
    with pytest.raises(InputError, match="more than 4 separated modes, which differ in x1, x2, x3"):
        find_modes(sign_degenerate_posterior)


def test_modes_with_coupled_signs_are_found():
    def compute_residuals(x):
        residuals = jnp.array([x[0] ** 2 - 1, x[0] * x[1] - 2, x[1] ** 2 - 4, x[2] ** 2 - 0.01])
        return residuals / np.array([1, 1, 1, 0.01]) * 50

    modes = find_modes(build_posterior(compute_residuals, [1.5, 1.5, 1.0]))
    assert list_signs(modes) == [(-1, -1, -1), (-1, -1, 1), (1, 1, -1), (1, 1, 1)]


def test_minima_without_barrier_are_one_mode():
    posterior = build_posterior(lambda x: jnp.array([(x[0] ** 2 - 1) / 0.5, (x[1] - x[0] ** 2) / 0.01]), [1.2, 1.0])
    (fit,) = find_modes(posterior).fits
    np.testing.assert_array_equal(fit.x, find_best_fit(posterior).x)


def test_first_mode_is_dominant_despite_reference():
    modes = find_modes(build_posterior(lambda x: jnp.append((x**2 - 4) / 0.1, (x - 2) / 0.3), [-2.0, -2.0]))
    np.testing.assert_allclose(modes.centres[0], 2, atol=1e-3)
    assert modes.weights[0] == pytest.approx(1)
    assert not modes.select_initial_indices(0, 4).any()


def test_chains_mix_from_best_fit_on_prior_bounds(x64):
    """The data prefer -1 +- 0.03 in eight parameters, so each is exponential with mean 0.03**2 above its bound."""
    posterior = build_posterior(lambda x: (x + 1) / 0.03, np.ones(8), low=0.0)
    fit = find_best_fit(posterior)
    mean, covariance = approximate_truncated_posterior(fit, lambda x: float(posterior.log_density(x)))
    np.testing.assert_allclose([mean, np.sqrt(np.diag(covariance))], 0.03**2, rtol=0.01)
    sampler = TransportSampler(posterior, np.random.default_rng(0), 16)
    points = [sampler._x for _, _ in zip(range(5), sampler.run_warm_up(fit, 100), strict=False)]
    assert np.diff(points, axis=0).any(axis=2).mean() > 0.6
