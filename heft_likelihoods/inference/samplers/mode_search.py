"""A deterministic search for posterior modes that Markov chains cannot reach from the best fit by local moves.

Fits start from prior draws, from the local minima along each parameter, and from combinations of the modes found.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.fit import (
    Fit,
    build_external_cost,
    compute_residual_jvp,
    run_levenberg_marquardt,
)
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.inference.samplers.modes import Modes, compute_separations, select_separated_parameters

MAX_MODES = 256
PRIOR_DRAW_PAIRS = 3
MAX_DRAW_ATTEMPTS = 20
MAX_ITERATIONS = 60  # of one fit
SCAN_RATIO = 2**0.5  # between offsets; puts two points between a barrier and the mirror image beyond it
SCAN_PRIOR_SIGMAS = 4.0  # the range of the scan under a normal prior
FIXED_INTERVAL = 1e-5  # in prior widths, for a parameter that a fit holds constant
SAME_MINIMUM_SEPARATION = 1.0  # see `compute_separations`
# The following are differences in ln posterior.
MIN_BARRIER = 5.0  # local moves cross a lower barrier
MIN_IMPROVEMENT = 3.0  # for a minimum to replace the one that is reached from `ref`
MAX_WEIGHT_DEFICIT = 10.0  # below the first mode
ALIGNMENT_TOLERANCE = 0.5


class _Minimum(NamedTuple):
    """A local minimum of the objective."""

    fit: Fit
    objective: float  # −ln posterior, up to a constant

    @property
    def log_weight(self) -> float:
        return np.linalg.slogdet(self.fit.covariance)[1] / 2 - self.objective


class _Optimizer:
    """Fits of one posterior that share one compiled program."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        self._compute_jvp = compile_function(Partial(compute_residual_jvp, posterior))
        self._compute_external_terms = build_external_cost(posterior)

    def compute_objective(self, x: NDArray) -> float:
        """Return −ln posterior up to a constant, or infinity at a rejected point."""
        (residuals, _), _, is_allowed = self._compute_jvp(x, np.zeros_like(x))
        objective = sum(vector @ vector for vector in residuals) / 2 + self._compute_external_terms(x)[0]
        return objective if is_allowed and np.isfinite(objective) else np.inf

    def minimise_from_reference(self) -> _Minimum:
        """Return the result of `find_best_fit`, with its objective."""
        posterior = self.posterior
        fit, objective = run_levenberg_marquardt(
            posterior, self._compute_jvp, self._compute_external_terms, posterior.reference
        )
        return _Minimum(fit, objective)

    def minimise_objective(self, start: NDArray, is_fixed: NDArray | bool = False) -> _Minimum | None:
        """Return the minimum that is reached from `start` at constant `is_fixed` parameters, or None on failure."""
        priors, call_counter = self.posterior.priors, count()
        low = np.where(is_fixed, np.maximum(priors.low, start - FIXED_INTERVAL * priors.width), priors.low)
        high = np.where(is_fixed, np.minimum(priors.high, start + FIXED_INTERVAL * priors.width), priors.high)
        posterior = replace(self.posterior, priors=replace(priors, low=low, high=high))

        def compute_jvp(x: NDArray, direction: NDArray) -> Any:
            if next(call_counter) > MAX_ITERATIONS * (len(x) + 3):
                raise InputError(f"The fit did not converge in {MAX_ITERATIONS} iterations.")
            return self._compute_jvp(x, direction)

        try:
            fit, objective = run_levenberg_marquardt(posterior, compute_jvp, self._compute_external_terms, start)
        except (InputError, np.linalg.LinAlgError):
            return None
        return _Minimum(fit, objective)


def find_modes(posterior: Posterior, thread_count: int = 1) -> Modes:
    """Find the best fit, and the modes of non-negligible weight that a barrier separates from it.

    Args:
        posterior: The distribution to search.
        thread_count: The number of concurrent fits. It does not change the result.

    Returns:
        The modes. The first is that of `find_best_fit`, unless another is much more probable.

    Raises:
        InputError: If `find_best_fit` fails, or if there are more than `MAX_MODES` modes.
    """
    optimizer = _Optimizer(posterior)
    reference = primary = optimizer.minimise_from_reference()
    with ThreadPoolExecutor(thread_count) as pool:

        def minimise_from_starts(starts: Sequence[NDArray]) -> list[_Minimum]:
            return [minimum for minimum in pool.map(optimizer.minimise_objective, starts) if minimum]

        prior_minima = minimise_from_starts(list(_draw_starts(optimizer, reference.fit)))
        while True:
            scans = pool.map(partial(_scan_parameter, optimizer, primary.fit), range(len(posterior.names)))
            candidates = minimise_from_starts([start for starts in scans for start in starts]) + prior_minima
            best_minimum = min([primary, *candidates], key=lambda minimum: minimum.objective)
            if best_minimum.objective > primary.objective - MIN_IMPROVEMENT:
                break
            primary = best_minimum
        modes = _collect_modes(optimizer, minimise_from_starts, primary, candidates)
    # Stored chains may be in the mode of `ref` whatever its weight, and must be recognised there.
    if primary is not reference and _is_separated(optimizer, reference, modes):
        modes.append(reference)
    return Modes([mode.fit for mode in modes], np.array([mode.log_weight for mode in modes]))


def _draw_starts(optimizer: _Optimizer, fit: Fit) -> Iterator[NDArray]:
    """Yield antithetic pairs of prior draws. While a draw is rejected, more of its parameters are taken from `fit`."""
    priors, rng = optimizer.posterior.priors, np.random.default_rng(0)
    is_uniform = np.isinf(priors.scale)
    centre = np.where(is_uniform, np.nan_to_num(priors.low) / 2 + np.nan_to_num(priors.high) / 2, priors.loc)
    for _ in range(PRIOR_DRAW_PAIRS):
        offsets = np.where(is_uniform, np.sqrt(3) * rng.uniform(-1, 1, len(centre)), rng.standard_normal(len(centre)))
        for sign in (1, -1):
            draw = (centre + sign * priors.width * offsets).clip(priors.low, priors.high)
            for attempt in range(MAX_DRAW_ATTEMPTS):
                start = np.where(rng.random(len(centre)) < attempt / MAX_DRAW_ATTEMPTS, fit.x, draw)
                if np.isfinite(optimizer.compute_objective(start)):
                    yield start
                    break


def _scan_parameter(optimizer: _Optimizer, fit: Fit, index: int) -> list[NDArray]:
    """Return the local minima on a geometric grid along parameter `index`, with the others at `fit`."""
    priors, starts = optimizer.posterior.priors, []
    extent = SCAN_PRIOR_SIGMAS * priors.scale[index]
    for limit in (
        max(priors.low[index], priors.loc[index] - extent),
        min(priors.high[index], priors.loc[index] + extent),
    ):
        distance = limit - fit.x[index]
        if abs(distance) <= fit.errors[index]:
            continue
        point_count = 1 + int(np.ceil(np.log(abs(distance) / fit.errors[index]) / np.log(SCAN_RATIO)))
        points = np.tile(fit.x, (point_count, 1))
        points[:, index] = limit - distance * (1 - SCAN_RATIO ** np.arange(1.0 - point_count, 1))
        objectives = np.array([*map(optimizer.compute_objective, points), np.inf])
        is_minimum = (objectives[1:-1] < objectives[:-2]) & (objectives[1:-1] <= objectives[2:])
        starts += list(points[1:][is_minimum])
    return starts


def _collect_modes(
    optimizer: _Optimizer,
    minimise_from_starts: Callable[[Sequence[NDArray]], list[_Minimum]],
    primary: _Minimum,
    candidates: Sequence[_Minimum],
) -> list[_Minimum]:
    """Return `primary`, the separated `candidates` and their combinations, such as every sign of several biases."""
    modes, examined_minima = [primary], [primary]

    def is_new_mode(minimum: _Minimum) -> bool:
        if minimum.log_weight < primary.log_weight - MAX_WEIGHT_DEFICIT:
            return False
        separations = (compute_separations(minimum.fit, examined.fit).max() for examined in examined_minima)
        if any(separation < SAME_MINIMUM_SEPARATION for separation in separations):
            return False
        examined_minima.append(minimum)
        return _is_separated(optimizer, minimum, modes)

    for candidate in filter(is_new_mode, candidates):
        generator = _align_mode(optimizer, primary, candidate)
        is_changed = select_separated_parameters(primary.fit, generator.fit)
        starts = []
        for mode in modes[1:]:
            is_restored = select_separated_parameters(primary.fit, mode.fit)
            starts.append(np.where(is_changed, np.where(is_restored, primary.fit.x, generator.fit.x), mode.fit.x))
        modes.append(generator)
        for combination in filter(is_new_mode, minimise_from_starts(starts)):
            modes.append(combination)  # before the next is examined
        if len(modes) > MAX_MODES:
            is_separated = Modes([mode.fit for mode in modes], np.zeros(len(modes))).is_separated
            names = ", ".join(np.compress(is_separated, optimizer.posterior.names))
            raise InputError(
                f"The posterior has more than {MAX_MODES} separated modes, which differ in {names}. "
                "Restrict their priors, for example to one sign."
            )
    return modes


def _is_separated(optimizer: _Optimizer, minimum: _Minimum, modes: Sequence[_Minimum]) -> bool:
    """Return whether the profile posterior has a barrier between `minimum` and the nearest of `modes`."""
    nearest = min(modes, key=lambda mode: np.linalg.norm(compute_separations(minimum.fit, mode.fit)))
    first, second = minimum.fit, nearest.fit
    separations = compute_separations(first, second)
    index = separations.argmax()
    fraction = first.errors[index] / (first.errors[index] + second.errors[index])
    start = first.x + fraction * (second.x - first.x)
    saddle = optimizer.minimise_objective(start, is_fixed=np.arange(len(separations)) == index)
    return saddle is None or saddle.objective > max(minimum.objective, nearest.objective) + MIN_BARRIER


def _align_mode(optimizer: _Optimizer, primary: _Minimum, mode: _Minimum) -> _Minimum:
    """Return the point of `mode` that corresponds to `primary`. A fit can end anywhere along a flat direction."""
    is_changed = select_separated_parameters(primary.fit, mode.fit)
    conditional = optimizer.minimise_objective(np.where(is_changed, mode.fit.x, primary.fit.x), ~is_changed)
    aligned = conditional and optimizer.minimise_objective(conditional.fit.x)
    if aligned is None or aligned.objective > mode.objective + ALIGNMENT_TOLERANCE:
        return mode
    is_same_mode = Modes([primary.fit, mode.fit], np.zeros(2)).find_indices(aligned.fit.x) == 1
    return aligned if is_same_mode else mode
