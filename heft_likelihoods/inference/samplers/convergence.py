"""Convergence diagnostics of a set of Markov chains."""

import jax
import numpy as np
from blackjax.diagnostics import potential_scale_reduction
from numpy.typing import NDArray

MIN_DRAW_COUNT = 4  # of each chain, for a split R̂
_CONSTANT_TOLERANCE = 1e-6  # relative; chain files round their values


def compute_diagnostics(samples: NDArray) -> tuple[NDArray, NDArray]:
    """Compute the split R̂ and the effective sample size of each column (Vehtari et al. 2021, arXiv:1903.08008).

    Each is the worse of the values for the draws and for their absolute deviations from the median, because the mean
    of an antithetic chain converges much sooner than its variance.

    Args:
        samples: Shape (chain_count, draw_count, column_count), with at least `MIN_DRAW_COUNT` draws.

    Returns:
        R̂ and the effective sample size, each of shape (column_count,). A constant column has an infinite R̂.
    """
    deviations = abs(samples - np.median(samples, axis=(0, 1)))
    with np.errstate(invalid="ignore", divide="ignore"):
        rhat, sample_sizes = zip(*map(_compute_split_diagnostics, (samples, deviations)), strict=True)
    return np.nan_to_num(np.max(rhat, axis=0), nan=np.inf), np.nan_to_num(np.min(sample_sizes, axis=0))


def select_varying_columns(samples: NDArray) -> NDArray:
    """Return a mask of the finite, non-constant columns of `samples`, shape (chain_count, draw_count, column_count)."""
    finite_samples = np.where(np.isfinite(samples).all(axis=(0, 1)), samples, 0.0)
    return np.ptp(finite_samples, axis=(0, 1)) > _CONSTANT_TOLERANCE * abs(finite_samples).max(axis=(0, 1))


def _compute_split_diagnostics(samples: NDArray) -> tuple[NDArray, NDArray]:
    """Return R̂ and the effective sample size of the halves of the chains."""
    length = samples.shape[1] // 2
    halves = np.concatenate([samples[:, :length], samples[:, -length:]])
    with jax.enable_x64(True):  # the reductions of a NumPy array stay in NumPy, so a new length compiles nothing
        rhat = np.atleast_1d(potential_scale_reduction(halves))
    return rhat, _compute_effective_sample_size(halves)


def _compute_effective_sample_size(chains: NDArray) -> NDArray:
    """Apply the estimator of `blackjax.diagnostics` in NumPy, because JAX would compile it for each chain length."""
    chain_count, length, _ = chains.shape
    centred = chains - chains.mean(axis=1, keepdims=True)
    power = abs(np.fft.rfft(centred, 2 * length, axis=1)) ** 2
    autocovariance = np.fft.irfft(power, axis=1)[:, :length].mean(axis=0) / length
    within_variance = autocovariance[0] * length / (length - 1)
    total_variance = autocovariance[0] + chains.mean(axis=1).var(axis=0, ddof=1)
    autocorrelation = 1 - (within_variance - autocovariance) / total_variance
    # Geyer's initial monotone sequence estimator.
    pair_sums = autocorrelation[: length // 2 * 2].reshape(length // 2, 2, -1).sum(axis=1)
    autocorrelation_time = 2 * np.minimum.accumulate(pair_sums).clip(min=0).sum(axis=0) - 1
    draw_count = chain_count * length
    return draw_count / np.maximum(autocorrelation_time, 1 / np.log10(draw_count))
