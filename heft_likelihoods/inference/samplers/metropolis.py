"""Adaptive Metropolis–Hastings chains in the coordinates of a transport map.

The map only defines the proposals: the exact posterior accepts or rejects each. A move either resamples some of the
coordinates from a Student t distribution, whose tails bound the importance weights, or is a random-walk step.
"""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.optimisation.truncated_fit import approximate_truncated_posterior
from heft_likelihoods.inference.samplers.convergence import MIN_DRAW_COUNT, compute_diagnostics
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.inference.samplers.transport_fit import fit_transport_map
from heft_likelihoods.inference.samplers.transport_map import TransportMap

log = logging.getLogger("heft_likelihoods")

STEPS_PER_DRAW = 10
"""Metropolis–Hastings steps between two stored draws."""


class Target(Protocol):
    """The members of `Posterior` that the sampler uses."""

    @property
    def record_size(self) -> int: ...

    def compute_record(self, x: Array) -> Array:
        """Return the values that a chain stores at `x`. The first is the log-density."""


class _Move(NamedTuple):
    """A type of proposal."""

    coordinate_fraction: float  # of the coordinates that it changes
    step_size: float
    is_random_walk: bool


class _WarmUpStage(NamedTuple):
    """A part of warm-up that samples the posterior to the power 1 / `temperature`."""

    temperature: float
    min_round_count: int  # the map is fitted again after each round
    sample_size_fraction: float  # of the target effective sample size; 0 for no convergence test


class _ProposalNoise(NamedTuple):
    """The random numbers of one draw, each of shape (chain_count, STEPS_PER_DRAW, ...)."""

    persistence: NDArray  # the factor on each coordinate
    innovation: NDArray  # added to each coordinate, in units of the Student t scale
    is_random_walk: NDArray
    chi2: NDArray
    log_uniform: NDArray  # the threshold of the log acceptance ratio


class _ModeTransform(NamedTuple):
    """The affine map from folded coordinates to the mode of each chain."""

    folded_centre: NDArray
    centre: NDArray
    matrix: NDArray


class _ChainState(NamedTuple):
    """The position `x` of one chain, with its record, its reference coordinates `z` and ln |dx/dz|."""

    x: Array
    record: Array
    z: Array
    log_jacobian: Array


# Warm-up adapts the step size of the last move, for posteriors that a prior bound makes narrower than the initial map.
_MOVES = (
    _Move(coordinate_fraction=1, step_size=1, is_random_walk=False),
    _Move(coordinate_fraction=1 / 3, step_size=1, is_random_walk=False),
    _Move(coordinate_fraction=1 / 9, step_size=1, is_random_walk=False),
    _Move(coordinate_fraction=1, step_size=0.4, is_random_walk=False),
    _Move(coordinate_fraction=1, step_size=2.0, is_random_walk=True),
    _Move(coordinate_fraction=1, step_size=0.4, is_random_walk=True),
)
_TARGET_ACCEPTANCE = 0.3  # of the last move
_ADAPTATION_RATE = 3  # of its ln step size
_UNIFORM_MOVE_FRACTION = 0.25  # other moves are selected by their mean squared jump distance
_MOVE_STATISTICS_DECAY = 0.25  # at each fit of the map

# Tempering lowers the barriers between nearby modes.
_WARM_UP_STAGES = (
    _WarmUpStage(temperature=3.0, min_round_count=4, sample_size_fraction=0.4),
    _WarmUpStage(temperature=2.0, min_round_count=2, sample_size_fraction=0),
    _WarmUpStage(temperature=1.4, min_round_count=2, sample_size_fraction=0),
    _WarmUpStage(temperature=1.0, min_round_count=2, sample_size_fraction=1),
)
_WARM_UP_MAX_RHAT = 1.3
_WARM_UP_BASE_SAMPLE_SIZE = 100
_WARM_UP_SAMPLE_SIZE_PER_PARAMETER = 5
_MIN_ROUND_DRAWS = 5  # of each chain
_MIN_ROUND_DRAWS_PER_PARAMETER = 6  # of all chains together
_ROUND_GROWTH_DIVISOR = 6  # a round lengthens warm-up by at least its inverse
_FIRST_DISCARD_DIVISOR = 3  # of the history, after the first round of a stage: it has a higher temperature
_DISCARD_DIVISOR = 5  # after other rounds

_REFIT_GROWTH_FACTOR = 1.5  # of the history; diminishing adaptation preserves the stationary distribution
_MAX_FIT_SAMPLE_COUNT = 6000
_MIN_FIT_SAMPLE_SIZE = 8
_MIN_DISTINCT_VALUES_PER_PARAMETER = 5


class TransportSampler:
    """Markov chains that share one adaptive transport map.

    Args:
        posterior: The distribution to sample.
        rng: The source of random numbers.
        chain_count: The number of chains in this process.
        thread_count: The maximum number of threads. It does not change the draws.
        allgather: Returns its argument from every process that has such chains.
        modes: Separated modes. The map then describes folded coordinates, and each draw ends with jumps between modes.
    """

    def __init__(
        self,
        posterior: Target,
        rng: np.random.Generator,
        chain_count: int,
        thread_count: int = 1,
        allgather: Callable[[NDArray], list[NDArray]] = lambda array: [array],
        modes: Modes | None = None,
    ) -> None:
        self.posterior, self.rng, self.chain_count, self.allgather = posterior, rng, chain_count, allgather
        self.modes = modes
        # The groups have equal sizes, so that they share one compiled program.
        group_count = max(divisor for divisor in range(1, thread_count + 1) if self.chain_count % divisor == 0)
        self._groups = np.arange(self.chain_count).reshape(group_count, -1)
        self._run_steps = compile_function(Partial(_run_steps, posterior))
        self._compute_record = compile_function(posterior.compute_record, call_count="many" if modes else "few")
        self._moves = list(_MOVES)
        self._squared_jump_sums, self._proposal_counts = np.ones(len(_MOVES)), np.ones(len(_MOVES))

    def run_warm_up(self, fit: Fit, max_draw_count: int, first_chain_index: int = 0) -> Iterator[None]:
        """Start the chains at `fit` and adapt the map until they converge. Yield after each draw.

        Args:
            fit: The best fit.
            max_draw_count: The number of draws of each chain after which no stage waits for convergence.
            first_chain_index: The index of this process's first chain among those of all processes.
        """
        self._start_at_fit(fit, first_chain_index)
        parameter_count, draw_count = len(fit.x), 0
        total_chain_count = len(np.concatenate(self.allgather(self._x)))
        min_round_draws = max(_MIN_ROUND_DRAWS, _MIN_ROUND_DRAWS_PER_PARAMETER * parameter_count // total_chain_count)
        target_sample_size = _WARM_UP_BASE_SAMPLE_SIZE + _WARM_UP_SAMPLE_SIZE_PER_PARAMETER * parameter_count
        for stage in _WARM_UP_STAGES:
            for round_number in count(1):
                growth = draw_count // _ROUND_GROWTH_DIVISOR if draw_count < max_draw_count else 0
                for _ in range(max(min_round_draws, growth)):
                    self._adapt_step_size(self._advance_chains(stage.temperature))
                    draw_count += 1
                    yield
                divisor = _FIRST_DISCARD_DIVISOR if round_number == 1 else _DISCARD_DIVISOR
                del self._history[: len(self._history) // divisor]
                rhat, sample_size = self._refit_map()
                min_sample_size = stage.sample_size_fraction * target_sample_size
                is_converged = rhat < _WARM_UP_MAX_RHAT and sample_size > min_sample_size
                may_stop = is_converged or not stage.sample_size_fraction or draw_count >= max_draw_count
                if round_number >= stage.min_round_count and may_stop:
                    break
            log.info("Warm-up: %d draws per chain, at temperature %g.", draw_count, stage.temperature)
        if not is_converged:
            log.warning(
                "Warm-up reached max_samples=%d before converging. The first draws may be burn-in.", max_draw_count
            )

    def resume_chains(self, x: NDArray) -> bool:
        """Continue the chains `x`, shape (chain_count, draw_count, parameter_count).

        Returns:
            Whether their effective sample size suffices to fit the map.
        """
        if x.shape[1] < MIN_DRAW_COUNT:
            return False
        self._set_history(x)
        _, sample_size = self._refit_map()
        return sample_size > x.shape[2]

    def draw_samples(self) -> tuple[NDArray, NDArray]:
        """Advance every chain, and return its parameters and its `Posterior.compute_record`."""
        if len(self._history) > _REFIT_GROWTH_FACTOR * self._history_length_at_fit:
            self._refit_map()
        self._advance_chains(1.0)
        return self._x, self._records

    def draw_tempered_samples(
        self, fit: Fit, temperature: float, burn_in_draw_count: int
    ) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield draws without warm-up, for runs that are too short to fit a map. The map stays the normal one of `fit`.

        Args:
            fit: The best fit.
            temperature: The target is the posterior to the power 1 / `temperature`.
            burn_in_draw_count: The number of initial draws that adapt the step size and are discarded.

        Yields:
            The parameters and the untempered `Posterior.compute_record` of each chain, indefinitely.
        """
        self._start_at_fit(fit, covariance_factor=temperature)
        for _ in range(burn_in_draw_count):
            self._adapt_step_size(self._advance_chains(temperature))
        while True:
            self._advance_chains(temperature)
            yield self._x, self._records

    def _start_at_fit(self, fit: Fit, first_chain_index: int = 0, covariance_factor: float = 1.0) -> None:
        """Initialise the map and the chains from the normal approximation at `fit`."""
        mean, covariance = approximate_truncated_posterior(fit, lambda x: self._compute_record(x)[0])
        self.transport_map = TransportMap.from_gaussian(mean, covariance_factor * covariance)
        initial_points = np.tile(mean, (self.chain_count, 1))
        if self.modes:
            indices = self.modes.select_initial_indices(first_chain_index, self.chain_count)
            initial_points[indices > 0] = self.modes.centres[indices[indices > 0]]
        self._set_history(initial_points[:, None])

    def _set_history(self, x: NDArray) -> None:
        """Put each chain at its last draw in `x`. Its first step has zero length, and computes its record."""
        self._history, self._x = list(self._fold_points(x).swapaxes(0, 1)), x[:, -1]
        self._records = np.full((self.chain_count, self.posterior.record_size), -np.inf)
        if self.modes:  # a draw that ends in another mode is rejected together with its first step
            self._records = np.array([self._compute_record(point) for point in self._x])

    def _fold_points(self, x: NDArray) -> NDArray:
        return self.modes.fold_points(x) if self.modes else x

    def _adapt_step_size(self, acceptance_rate: float) -> None:
        """Update the step size of the last move from its `acceptance_rate`."""
        step_size = self._moves[-1].step_size * np.exp(_ADAPTATION_RATE * (acceptance_rate - _TARGET_ACCEPTANCE))
        self._moves[-1] = _MOVES[-1]._replace(step_size=min(step_size, _MOVES[-1].step_size))

    def _refit_map(self) -> tuple[float, float]:
        """Fit the map to the history if it suffices. Return the maximum R̂ and the median effective sample size."""
        chains = np.concatenate(self.allgather(np.stack(self._history, axis=1)))
        parameter_count = chains.shape[2]
        rhat, sample_sizes = compute_diagnostics(chains)
        samples = chains[:, :: 1 + chains[..., 0].size // _MAX_FIT_SAMPLE_COUNT].reshape(-1, parameter_count)
        distinct_counts = [len(np.unique(column)) for column in samples.T]
        sample_size = min(np.median(sample_sizes), *distinct_counts)
        # A poor map keeps the effective sample size low, but a fit to the distinct points still improves it.
        has_distinct_points = np.median(distinct_counts) > _MIN_DISTINCT_VALUES_PER_PARAMETER * parameter_count
        if sample_size > parameter_count or (sample_size > _MIN_FIT_SAMPLE_SIZE and has_distinct_points):
            self.transport_map = fit_transport_map(samples, sample_size)
        self._squared_jump_sums *= _MOVE_STATISTICS_DECAY
        self._proposal_counts *= _MOVE_STATISTICS_DECAY
        self._history_length_at_fit = len(self._history)
        return rhat.max(), sample_size

    def _advance_chains(self, temperature: float) -> float:
        """Make one draw of each chain, and return the acceptance rate of the last move, shrunk towards its target."""
        move_count = len(_MOVES)
        scores = (self._squared_jump_sums / self._proposal_counts) ** 2 + 1e-12
        probabilities = _UNIFORM_MOVE_FRACTION / move_count + (1 - _UNIFORM_MOVE_FRACTION) * scores / scores.sum()
        move_indices = self.rng.choice(move_count, (self.chain_count, STEPS_PER_DRAW), p=probabilities)
        transforms = None
        if self.modes:
            indices, centres = self.modes.find_indices(self._x), self.modes.centres
            transforms = _ModeTransform(centres[np.zeros_like(indices)], centres[indices], self.modes.matrices[indices])
        moves, is_unevaluated = np.array(self._moves)[move_indices], np.isinf(self._records[:, 0])
        noise = _draw_proposal_noise(self.rng, moves, self._x.shape[1], is_unevaluated)
        inputs = self._fold_points(self._x), self._records, noise, transforms

        def advance_group(group: NDArray) -> tuple[NDArray, ...]:
            group_inputs = jax.tree.map(lambda array: array[group], inputs)
            return self._run_steps(self.transport_map, float(temperature), group_inputs)

        with ThreadPoolExecutor(len(self._groups)) as pool:
            is_parallel = len(self._groups) > 1
            results = pool.map(advance_group, self._groups) if is_parallel else map(advance_group, self._groups)
            x, records, squared_jumps = map(np.concatenate, zip(*results, strict=True))
        if self.modes:
            # The steps of a draw are identically distributed and reversible, so their composition may be rejected.
            is_accepted = (squared_jumps.any(axis=1) & (self.modes.find_indices(x) == indices))[:, None]
            x, records = np.where(is_accepted, x, self._x), np.where(is_accepted, records, self._records)
            x, records = self.modes.apply_jumps(x, records, self._compute_record, self.rng, temperature)
        self._x, self._records = x, records
        self._squared_jump_sums += np.bincount(move_indices.ravel(), squared_jumps.ravel(), move_count)
        self._proposal_counts += np.bincount(move_indices.ravel(), minlength=move_count)
        self._history.append(self._fold_points(self._x))
        return np.mean([_TARGET_ACCEPTANCE, *(squared_jumps[move_indices == move_count - 1] > 0)])


def _compute_degrees_of_freedom(parameter_count: int) -> float:
    """Return those of the Student t proposal. With fewer, most proposals would be rejected for their radius."""
    return 5.0 + 2 * parameter_count


def _draw_proposal_noise(
    rng: np.random.Generator, moves: NDArray, parameter_count: int, is_unevaluated: NDArray
) -> _ProposalNoise:
    """Draw the random numbers of `moves`, shape (chain_count, step_count, fields of `_Move`)."""
    coordinate_fraction, step_size, is_random_walk = np.moveaxis(moves, -1, 0)[..., None]
    shape = moves.shape[:2]
    ranks = rng.random((*shape, parameter_count)).argsort(axis=-1)
    step_size = np.where(is_random_walk, step_size / np.sqrt(parameter_count), step_size)
    step_sizes = np.where(ranks < np.ceil(coordinate_fraction * parameter_count), step_size, 0.0)
    step_sizes[is_unevaluated, 0] = 0
    chi2 = rng.chisquare(_compute_degrees_of_freedom(parameter_count) + parameter_count, shape)
    return _ProposalNoise(
        persistence=np.sqrt(1 - (1 - is_random_walk) * step_sizes**2),
        innovation=step_sizes * rng.standard_normal(ranks.shape),
        is_random_walk=is_random_walk[..., 0],
        chi2=chi2,
        log_uniform=-rng.exponential(size=shape),
    )


_StepInputs = tuple[Array, Array, _ProposalNoise, _ModeTransform | None]


def _run_steps(
    posterior: Target, transport_map: TransportMap, temperature: Array, inputs: _StepInputs
) -> tuple[Array, Array, Array]:
    """Return each chain's final point, its record there, and the squared jump distance of each step.

    `inputs` holds each chain's initial point in folded coordinates, its record, its noise and its mode's transform.
    The final points are unfolded.
    """
    chain_count, parameter_count = inputs[0].shape
    dof = _compute_degrees_of_freedom(parameter_count)

    def unfold_point(transform: _ModeTransform | None, x: Array) -> Array:
        return x if transform is None else transform.centre + transform.matrix @ (x - transform.folded_centre)

    def run_step(
        transform: _ModeTransform | None, state: _ChainState, noise: _ProposalNoise
    ) -> tuple[_ChainState, Array]:
        scale = jnp.where(noise.is_random_walk, 1.0, jnp.sqrt((dof + state.z @ state.z) / noise.chi2))
        z = noise.persistence * state.z + scale * noise.innovation
        x, log_jacobian = transport_map.map_to_parameters(z)
        proposal = _ChainState(x, posterior.compute_record(unfold_point(transform, x)), z, log_jacobian)
        log_target_ratio = (proposal.record[0] - state.record[0]) / temperature + log_jacobian - state.log_jacobian
        exponent = (1 - noise.is_random_walk) * (dof + parameter_count) / 2
        log_proposal_ratio = exponent * jnp.log((dof + z @ z) / (dof + state.z @ state.z))
        is_accepted = log_target_ratio + log_proposal_ratio > noise.log_uniform
        squared_jump = is_accepted * ((z - state.z) ** 2).sum()
        return jax.tree.map(partial(jnp.where, is_accepted), proposal, state), squared_jump

    def run_chain(chain_inputs: _StepInputs) -> tuple[Array, Array, Array]:
        x, record, noise, transform = chain_inputs
        z, log_jacobian = transport_map.map_to_reference(x)
        initial_state = _ChainState(x, record, z, log_jacobian)
        state, squared_jumps = jax.lax.scan(partial(run_step, transform), initial_state, noise)
        return unfold_point(transform, state.x), state.record, squared_jumps

    return jax.lax.map(run_chain, inputs, batch_size=None if jax.default_backend() == "cpu" else chain_count)
