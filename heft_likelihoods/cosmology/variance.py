"""Variances of a field, as sums over its spectrum."""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

_MIN_WINDOW_ARGUMENT = 1e-2  # kR below which the window is 1, to avoid cancellation
_MAX_RESOLVED_ARGUMENT = 20  # kR above which the window's oscillations are undersampled


def compute_mode_weights(k: NDArray) -> NDArray:
    """Return the weights of ∫ d³k / (2π)³ on smoothly spaced `k`."""
    index = np.arange(len(k))
    return k**3 * CubicSpline(index, np.log(k))(index, 1) / (2 * np.pi**2)


def build_top_hat_matrix(k: NDArray, radius: NDArray) -> NDArray:
    """Return the matrix (k, radius) that maps a spectrum on `k` to its variance in spheres."""
    x = np.outer(k, radius)
    window = np.where(x < _MIN_WINDOW_ARGUMENT, 1, 3 * (np.sin(x) - x * np.cos(x)) / x**3)
    # The square of the window is replaced by its mean where it oscillates faster than `k` is sampled.
    resolved_weight = np.exp(-((x / _MAX_RESOLVED_ARGUMENT) ** 8))
    window_squared = resolved_weight * window**2 + (1 - resolved_weight) * 4.5 * (1 + x**2) / x**6
    return window_squared * compute_mode_weights(k)[:, None]


def compute_sigma8_weights(k: NDArray) -> NDArray:
    """Return the vector that maps a spectrum on `k` to σ8²."""
    return build_top_hat_matrix(k, np.array([8.0]))[:, 0]
