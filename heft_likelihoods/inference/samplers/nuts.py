"""The No-U-Turn sampler (Hoffman & Gelman 2014) of blackjax, initialised from the best fit and its Fisher matrix."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.step_size import dual_averaging_adaptation
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
from scipy.special import ndtri

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.posterior import Posterior, Priors
from heft_likelihoods.inference.samplers.modes import Modes


class Draw(NamedTuple):
    """One transition of every chain. The first axis of each array is the chain."""

    x: NDArray
    is_divergent: NDArray


@dataclass(frozen=True, eq=False)
class Tuning:
    """The result of warm-up. The field names are keys of the tuning file.

    Attributes:
        centre: The best fit in unconstrained coordinates u.
        root: A square root of the inverse mass matrix. The whitened coordinates w satisfy u = centre + root @ w.
        step: The leapfrog step size in w.
    """

    centre: NDArray
    root: NDArray
    step: float


class _AdaptationWindow(NamedTuple):
    """A part of warm-up that ends with a new step size."""

    draw_fraction: float
    is_mass_adapted: bool


_ADAPTATION_WINDOWS = (
    _AdaptationWindow(draw_fraction=0.2, is_mass_adapted=True),
    _AdaptationWindow(draw_fraction=0.5, is_mass_adapted=True),
    _AdaptationWindow(draw_fraction=0.3, is_mass_adapted=False),
)
_INITIAL_STEP_SIZE = 0.25
_INITIAL_SCATTER = 0.3  # in Fisher errors
_MAX_BISECTIONS = 20  # of the offset of a rejected initial point
_DIVERGENT_STEP_SIZE = 1e6  # ends a trajectory at its first step
_AUTOCORRELATION_TIME = 3  # assumed for the draws of warm-up
_MIN_VARIANCE_RATIO = 0.1  # between two successive mass matrices, in any direction


def constrain_parameters(priors: Priors, u: Array) -> Array:
    """Return the parameters at the unconstrained coordinates `u`, in which every prior is a standard normal."""
    is_uniform = np.isinf(priors.scale)
    low, width = np.where(is_uniform, priors.low, 0.0), np.where(is_uniform, priors.high - priors.low, 0.0)
    scale = np.where(is_uniform, 0.0, priors.scale)
    return jnp.where(is_uniform, low + width * jax.scipy.special.ndtr(u), priors.loc + scale * u)


def unconstrain_parameters(priors: Priors, x: NDArray, margin: NDArray | float = 1e-9) -> NDArray:
    """Invert `constrain_parameters`, with `x` clipped to a fraction `margin` of each range from the prior bounds."""
    with np.errstate(invalid="ignore"):
        fraction = np.clip((x - priors.low) / (priors.high - priors.low), margin, 1 - margin)
    return np.where(np.isinf(priors.scale), ndtri(fraction), (x - priors.loc) / priors.scale)


def _transform_fit(priors: Priors, fit: Fit) -> tuple[NDArray, NDArray]:
    """Return the unconstrained coordinates u of `fit`, moved away from the prior bounds, and dx/du there."""
    is_uniform = np.isinf(priors.scale)
    width = np.where(is_uniform, priors.high - priors.low, priors.scale)
    centre = unconstrain_parameters(priors, fit.x, np.minimum(0.5, fit.errors / width))
    return centre, width * np.where(is_uniform, np.exp(-(centre**2) / 2) / np.sqrt(2 * np.pi), 1.0)


class NUTSSampler:
    """NUTS chains that share one `Tuning` and advance sequentially.

    Args:
        posterior: The distribution to sample.
        rng: The source of random numbers.
        max_doublings: A trajectory has at most 2**max_doublings steps.
        modes: Separated modes. The tuning then describes the first, and each draw ends with jumps between modes.
    """

    def __init__(
        self, posterior: Posterior, rng: np.random.Generator, max_doublings: int = 10, modes: Modes | None = None
    ) -> None:
        self.posterior, self.rng, self.modes = posterior, rng, modes
        self.compute_record = compile_function(posterior.compute_record)
        self._run_transition = compile_function(Partial(_run_transition, posterior, max_doublings))
        self._constrain_parameters = compile_function(partial(constrain_parameters, posterior.priors), call_count="few")
        self._mode_matrices = np.eye(len(posterior.names))[None]  # `Modes.matrices` in unconstrained coordinates
        if modes:
            slopes = np.array([_transform_fit(posterior.priors, fit)[1] for fit in modes.fits])
            self._mode_matrices = modes.matrices * slopes[0] / slopes[:, :, None]

    def run_warm_up(
        self, fit: Fit, chain_count: int, draw_count: int, target_acceptance: float, first_chain_index: int = 0
    ) -> Iterator[Draw]:
        """Start the chains near `fit`, and adapt the step size and the mass matrix. Yield each draw.

        Args:
            fit: The best fit.
            chain_count: The number of chains in this process.
            draw_count: The number of transitions of each chain.
            target_acceptance: The mean acceptance probability to which the step size is adapted.
            first_chain_index: The index of this process's first chain among those of all processes.
        """
        priors, fits = self.posterior.priors, self.modes.fits if self.modes else [fit]
        centre, slope = _transform_fit(priors, fit)
        centres = np.array([_transform_fit(priors, mode)[0] for mode in fits])
        cholesky = np.linalg.cholesky(fit.covariance / np.outer(slope, slope))
        self.tuning = Tuning(centre, cholesky, _INITIAL_STEP_SIZE)
        indices = np.zeros(chain_count, int)
        if self.modes:
            indices = self.modes.select_initial_indices(first_chain_index, chain_count)
        offsets = _INITIAL_SCATTER * self.rng.standard_normal((chain_count, len(centre))) @ cholesky.T
        self.u = centres[indices] + np.matvec(self._mode_matrices[indices], offsets)
        self._move_within_bounds(np.array([unconstrain_parameters(priors, fits[index].x) for index in indices]))
        inverse_matrices = np.linalg.inv(self._mode_matrices)

        start_adaptation, update_adaptation, get_step_size = (
            compile_function(function, call_count="few") for function in dual_averaging_adaptation(target_acceptance)
        )
        for window in _ADAPTATION_WINDOWS:
            state, samples = start_adaptation(self.tuning.step), []
            for _ in range(max(1, round(window.draw_fraction * draw_count))):
                draw, acceptance_rate = self._advance_chains(float(np.exp(state.log_step_size)))
                state = update_adaptation(state, acceptance_rate)
                indices = self._find_mode_indices()
                samples.append(np.matvec(inverse_matrices[indices], self.u - centres[indices]))
                yield draw
            root = self.tuning.root
            if window.is_mass_adapted:
                root = _estimate_covariance_root(root, np.concatenate(samples))
            self.tuning = Tuning(centre, root, float(get_step_size(state)))

    def resume_chains(self, tuning: Tuning, x: NDArray) -> None:
        """Continue the chains from `x`, shape (chain_count, parameter_count)."""
        self.tuning, self.u = tuning, unconstrain_parameters(self.posterior.priors, x)

    def draw_samples(self) -> Draw:
        """Advance every chain by one transition."""
        return self._advance_chains(self.tuning.step)[0]

    def _advance_chains(self, step_size: float) -> tuple[Draw, float]:
        """Return one draw of each chain, and the mean acceptance probability."""
        seeds = self.rng.integers(2**32, size=len(self.u), dtype=np.uint32)
        previous_u, indices = self.u, self._find_mode_indices()
        roots = [self._mode_matrices[index] @ self.tuning.root if index else self.tuning.root for index in indices]
        transitions = [
            self._run_transition(seed, u, root, step_size) for seed, u, root in zip(seeds, self.u, roots, strict=True)
        ]
        self.u, x, is_divergent, acceptance_rates, _ = map(np.array, zip(*transitions, strict=True))
        if self.modes:
            # The mass matrix depends on the mode, so a transition is reversible only within one mode.
            self.u = np.where((self._find_mode_indices() == indices)[:, None], self.u, previous_u)
            x_before_jumps = self._constrain_parameters(self.u)
            records = np.array([self.compute_record(point) for point in x_before_jumps])
            x, _ = self.modes.apply_jumps(x_before_jumps, records, self.compute_record, self.rng)
            self.u = np.where(x == x_before_jumps, self.u, unconstrain_parameters(self.posterior.priors, x))
        return Draw(x, is_divergent), float(acceptance_rates.mean())

    def _find_mode_indices(self) -> NDArray:
        return self.modes.find_indices(self._constrain_parameters(self.u)) if self.modes else np.zeros(len(self.u), int)

    def _move_within_bounds(self, valid_u: NDArray) -> None:
        """Move each chain that starts outside the theory's parameter bounds towards its row of `valid_u`."""
        for _ in range(_MAX_BISECTIONS):
            transitions = [
                self._run_transition(np.uint32(0), u, self.tuning.root, _DIVERGENT_STEP_SIZE) for u in self.u
            ]
            is_rejected = [np.isinf(initial_log_density) for *_, initial_log_density in transitions]
            if not any(is_rejected):
                return
            self.u[is_rejected] = (self.u[is_rejected] + valid_u[is_rejected]) / 2


def _run_transition(
    posterior: Posterior, max_doublings: int, seed: Array, u: Array, root: Array, step_size: Array
) -> tuple[Any, ...]:
    """Return the new u and x, whether the trajectory diverged, its acceptance rate and the initial log-density."""

    def compute_log_density(w: Array) -> Array:
        trial_u = u + root @ w
        x = constrain_parameters(posterior.priors, trial_u)
        loglike = posterior.compute_loglikes(posterior.compute_params(x)).sum()
        return loglike + posterior.compute_external_log_prior(x) - trial_u @ trial_u / 2

    sampler = blackjax.nuts(compute_log_density, step_size, jnp.ones(len(u)), max_num_doublings=max_doublings)
    initial_state = sampler.init(jnp.zeros(len(u)))
    state, info = sampler.step(jax.random.key(seed), initial_state)
    new_u = u + root @ state.position
    x = constrain_parameters(posterior.priors, new_u)
    return new_u, x, info.is_divergent, info.acceptance_rate, initial_state.logdensity


def _estimate_covariance_root(root: NDArray, samples: NDArray) -> NDArray:
    """Return a square root of the covariance of `samples`. It equals `root` where they differ only by noise."""
    whitened = np.linalg.solve(root, (samples - samples.mean(axis=0)).T)
    variances, directions = np.linalg.eigh(whitened @ whitened.T / len(samples))
    # The eigenvalues of a sample covariance scatter between the Marchenko–Pastur limits.
    noise = np.sqrt(_AUTOCORRELATION_TIME * len(root) / len(samples))
    is_significant = (variances > (1 + noise) ** 2) | ((noise < 1) & (variances < (1 - noise) ** 2))
    return root @ directions * np.sqrt(np.where(is_significant, variances.clip(min=_MIN_VARIANCE_RATIO), 1.0))
