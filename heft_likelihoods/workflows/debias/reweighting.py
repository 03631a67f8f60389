"""The difference between the exact and the debiased posterior, by importance reweighting of a short chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.special import softmax

from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.samplers.metropolis import STEPS_PER_DRAW, TransportSampler

MAX_MEAN_SHIFT = 0.1  # in σ
MAX_WIDTH_CHANGE = 0.05  # fractional
MAX_LOG_RATIO_SCATTER = 0.5  # above it, the chain may not cover the exact posterior
JACKKNIFE_BLOCK_COUNT = 10

_ERROR_MARGIN = 2  # Monte Carlo errors between a change and its limit, for a definite result
_STEPS_PER_PARAMETER = 3  # Metropolis–Hastings steps between two points
_BURN_IN_POINT_COUNT = 10
_TEMPERATURE_COEFFICIENT = 1.5  # keeps over half of the effective sample size


@dataclass(frozen=True, eq=False)
class Reweighting:
    """The changes from the debiased posterior to the exact one.

    Attributes:
        point_count: The number of reweighted points.
        log_ratio_scatter: The standard deviation of ln L_exact − ln L_debiased. To first order, it bounds the shift of
            any mean, in σ.
        shifts: The change of each mean in σ, and its Monte Carlo error, shape (2, parameter_count).
        widths: The fractional change of each standard deviation, and its Monte Carlo error, of the same shape.
    """

    point_count: int
    log_ratio_scatter: float
    shifts: NDArray
    widths: NDArray

    def is_within_tolerance(self, error_factor: float) -> bool:
        """Return whether every change, plus `error_factor` times its error, is below its limit."""
        shift, width = ((abs(values) + error_factor * errors).max() for values, errors in (self.shifts, self.widths))
        is_covered = self.log_ratio_scatter < MAX_LOG_RATIO_SCATTER
        return bool(is_covered and shift < MAX_MEAN_SHIFT and width < MAX_WIDTH_CHANGE)

    def format_report(self, names: Sequence[str]) -> str:
        """Return the largest changes among the parameters `names`, and a recommendation."""
        i, j = (abs(values).argmax() for values, _ in (self.shifts, self.widths))
        limits = f"{MAX_MEAN_SHIFT:g} sigma in every mean and {MAX_WIDTH_CHANGE:.0%} in every width"
        if self.is_within_tolerance(_ERROR_MARGIN):
            conclusion = f"The correction is accurate to {limits}."
        elif self.is_within_tolerance(-_ERROR_MARGIN):
            conclusion = (
                f"Warning: the correction may not be accurate to {limits}. Use more --points, or `projection: exact`."
            )
        else:
            conclusion = (
                f"Warning: the posterior is too wide for the correction to be accurate to {limits}. "
                "Use `projection: exact`."
            )
        return (
            f"Reweighting {self.point_count} chain points with exact spectra: "
            f"ln L scatters by {self.log_ratio_scatter:.2g}.\n"
            f"Largest changes: mean of {names[i]}, {self.shifts[0, i]:+.3f} ± {self.shifts[1, i]:.3f} sigma; "
            f"width of {names[j]}, {self.widths[0, j]:+.1%} ± {self.widths[1, j]:.1%}.\n{conclusion}"
        )


class _DensityTarget(NamedTuple):
    """A sampler's target that records only its log-density."""

    compute_log_density: Callable[[Array], Array]

    @property
    def record_size(self) -> int:
        return 1

    def compute_record(self, x: Array) -> Array:
        return self.compute_log_density(x)[None]


def compare_posteriors(
    compute_debiased_log_density: Callable[[Array], Array],
    compute_exact_log_density: Callable[[NDArray], NDArray],
    fit: Fit,
    point_count: int,
) -> Reweighting:
    """Compare the means and widths of two posteriors at the points of one Markov chain.

    Draws from the Fisher matrix would not follow a curved degeneracy. The posteriors differ most in the tails, which
    set the widths but which a short chain would miss, so the chain is tempered.

    Args:
        compute_debiased_log_density: The debiased log-posterior, as a JAX function. The chain samples it.
        compute_exact_log_density: The exact log-posterior. It is called once for each point.
        fit: The best fit of the debiased posterior.
        point_count: The number of points, at least `JACKKNIFE_BLOCK_COUNT`.
    """
    temperature = 1 + _TEMPERATURE_COEFFICIENT / np.sqrt(len(fit.x))
    thinning = max(1, round(_STEPS_PER_PARAMETER * len(fit.x) / STEPS_PER_DRAW))
    sampler = TransportSampler(_DensityTarget(compute_debiased_log_density), np.random.default_rng(0), 1)
    draws = sampler.draw_tempered_samples(fit, temperature, _BURN_IN_POINT_COUNT * thinning)
    points, records = map(np.concatenate, zip(*islice(draws, 0, point_count * thinning, thinning), strict=True))
    log_debiased, log_exact = records[:, 0], np.array([compute_exact_log_density(x) for x in points])
    log_weights = np.stack([log_debiased, log_exact]) - log_debiased / temperature
    scatter = np.sqrt(np.cov(log_exact - log_debiased, aweights=softmax(log_weights[0]), ddof=0))

    block_indices = np.arange(point_count) * JACKKNIFE_BLOCK_COUNT // point_count
    masks = [block_indices != index for index in range(JACKKNIFE_BLOCK_COUNT)]
    replicates = [_compute_moment_changes(points[mask], log_weights[:, mask]) for mask in masks]
    errors = np.std(replicates, axis=0) * np.sqrt(JACKKNIFE_BLOCK_COUNT - 1)
    shifts, widths = np.stack([_compute_moment_changes(points, log_weights), errors], axis=1)
    return Reweighting(point_count, float(scatter), shifts, widths)


def _compute_moment_changes(points: NDArray, log_weights: NDArray) -> NDArray:
    """Return the changes in σ of the means and the widths of `points`, from the first row of weights to the second."""
    weights = softmax(log_weights, axis=1)
    means = weights @ points
    widths = np.sqrt(np.einsum("wn,wnp->wp", weights, (points - means[:, None]) ** 2))
    return np.array([means[1] - means[0], widths[1] - widths[0]]) / widths[0]
