"""Checks of band-power windows: their normalisation, and their consistency with the nominal multipoles."""

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.data.dataset_builder import MAX_UNIT_HEIGHT_SUM, has_unusual_windows
from heft_likelihoods.statistics.band_powers import BandPowers

# A nominal ℓ is a mean over the window with weight ℓ^p: p = 0 is arithmetic, and p = −1.5 a top-hat's geometric centre.
CENTRE_EXPONENTS = np.arange(-3, 3.5, 0.5)
MIN_RELATIVE_WEIGHT = 0.01  # of the window's maximum; excludes the mode-coupling tails
MAX_ROUNDING_OFFSET = 1.25  # in ℓ: rounding plus inclusive or exclusive band edges
MAX_OFFSET_SCATTER = 0.6  # in ℓ, for an offset to count as common to all bands
MIN_BANDS_FOR_COMMON_OFFSET = 4
INLIER_QUANTILE = 0.8  # the first and last bands of decoupled windows are asymmetric
MAX_CONSTANT_RATIO = 1.25  # between the largest and smallest of values that count as equal


def has_unnormalised_windows(spectrum: BandPowers) -> bool:
    """Return whether the windows are far from unit sum in a way that a missing division by the sum explains.

    Such windows share one sum, or are the weights 1, 2ℓ + 1 or 1/ℓ times one constant. A factor that differs by band,
    such as ℓ(ℓ + 1)/2π, is a choice of units instead.
    """
    if not has_unusual_windows(spectrum):
        return False
    sums, maxima = spectrum.window.sum(axis=1), spectrum.weights.max(axis=1)
    ell_at_maximum = spectrum.window_ell[spectrum.window.argmax(axis=1)] + 0.5
    scales = abs(np.array([sums, maxima, maxima / ell_at_maximum, maxima * ell_at_maximum]))[:, sums != 0]
    has_constant_scale = scales.max(axis=1, initial=0) < MAX_CONSTANT_RATIO * scales.min(axis=1, initial=np.inf)
    return bool(has_constant_scale.any() or (np.isclose(maxima, 1) & (sums > MAX_UNIT_HEIGHT_SUM)).any())


def find_window_mismatch(spectrum: BandPowers) -> str | None:
    """Compare each window's centre with the nominal ℓ of its band.

    Args:
        spectrum: Band powers with finite windows.

    Returns:
        A description of the mismatch, or None if the windows and the nominal multipoles agree.
    """
    if spectrum.has_sparse_window or np.array_equal(spectrum.window_ell[spectrum.window.argmax(axis=1)], spectrum.ell):
        return None
    if (is_zero := ~spectrum.window.any(axis=1)).any():
        return f"the window of the band at ell={spectrum.ell[is_zero][0]:g} is zero everywhere"
    centres, means, widths = _compute_window_moments(spectrum)
    offsets = spectrum.ell - centres  # (exponent, band)
    if (common_offset := _find_common_offset(offsets)) is not None:
        direction = "below" if common_offset > 0 else "above"
        return f"every window is centred {abs(common_offset):.1f} multipoles {direction} the ell of its band"
    distances = np.maximum(offsets.min(axis=0), -offsets.max(axis=0))
    if (is_distant := distances > MAX_ROUNDING_OFFSET + widths).any():
        index = is_distant.argmax()
        return f"the window of the band at ell={spectrum.ell[index]:g} is centred on ell={means[index]:.1f}"
    return None


def _compute_window_moments(spectrum: BandPowers) -> tuple[NDArray, NDArray, NDArray]:
    """Return the windows' centres for each of `CENTRE_EXPONENTS`, their arithmetic means and their rms widths."""
    ell = spectrum.window_ell
    maxima = np.take_along_axis(spectrum.window, abs(spectrum.window).argmax(axis=1)[:, None], axis=1)
    weights = spectrum.window / maxima
    weights[weights < MIN_RELATIVE_WEIGHT] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    powers = (ell + 0.5) ** CENTRE_EXPONENTS[:, None]
    means = weights @ ell
    widths = np.sqrt(np.maximum(weights @ ell**2 - means**2, 0))
    return (powers * ell) @ weights.T / (powers @ weights.T), means, widths


def _find_common_offset(offsets: NDArray) -> float | None:
    """Return the offset that all bands share, unless some definition of the centre makes it zero."""
    if offsets.shape[1] < MIN_BANDS_FOR_COMMON_OFFSET:
        return None
    if np.quantile(abs(offsets), INLIER_QUANTILE, axis=1).min() <= MAX_ROUNDING_OFFSET:
        return None
    medians = np.median(offsets, axis=1)
    scatters = np.quantile(abs(offsets - medians[:, None]), INLIER_QUANTILE, axis=1)
    best_index = scatters.argmin()
    is_common = scatters[best_index] < MAX_OFFSET_SCATTER and abs(medians[best_index]) > MAX_ROUNDING_OFFSET
    return float(medians[best_index]) if is_common else None
