"""Validation and ordering of the `Dataset` that every reader returns."""

from collections.abc import Mapping, Sequence
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import Matrix, build_diagonal, extract_submatrix
from heft_likelihoods.data.dataset import Dataset, RedshiftPrior, Tracer
from heft_likelihoods.statistics.band_powers import BandPowers

MAX_POINTS, MAX_TRACERS, MAX_ELL = 20_000, 200, 100_000
MIN_WINDOW_SUM, MAX_WINDOW_SUM = 0.5, 2  # of the median band, for windows that count as normalised
MAX_UNIT_HEIGHT_SUM = 1.5  # a window of height 1 with a larger sum spans several multipoles
_ASYMMETRY_TOLERANCE = 1e-4  # in a correlation coefficient; covers rounding
_TILE_SIZE = 256  # a large matrix is transposed in tiles that fit the processor's cache


def validate_size(location: str, *, point_count: int = 0, tracer_count: int = 0, max_ell: float = 0) -> None:
    """Raise `InputError` for data that exceed the size limits. Call it before allocating anything of that size."""
    for count, limit, name in (point_count, MAX_POINTS, "data points"), (tracer_count, MAX_TRACERS, "tracers"):
        if count > limit:
            raise InputError(f"{location}: {count:,} {name} exceed the limit of {limit:,}. Remove or merge some.")
    if max_ell > MAX_ELL:
        raise InputError(
            f"{location}: ell = {max_ell:,.0f} exceeds the limit of {MAX_ELL:,}. Remove the highest bands."
        )


def format_pair(pair: Sequence[str]) -> str:
    """Return the name of a spectrum in messages, such as `g x kappa`."""
    return " x ".join(pair)


def validate_tracer_names(location: str, names: Sequence[str], tracers: Mapping[str, object]) -> None:
    """Raise `InputError` for the first of `names` that is not a key of `tracers`."""
    for name in names:
        if name not in tracers:
            raise InputError(f"{location}: no tracer named {name!r}. Valid names: {', '.join(tracers) or 'none'}.")


def symmetrise_covariance(covariance: Matrix, location: str) -> Matrix:
    """Return `covariance`, or a copy with its rounding asymmetry averaged out. NaN entries are preserved.

    Raises:
        InputError: If a correlation coefficient is asymmetric by more than rounding.
    """
    sigma, symmetric = np.sqrt(np.abs(covariance.diagonal())), covariance
    if not isinstance(covariance, np.ndarray):
        difference = (covariance - covariance.T).tocoo()
        is_asymmetric = abs(difference.data) > _ASYMMETRY_TOLERANCE * sigma[difference.row] * sigma[difference.col]
        if is_asymmetric.any():
            i, j = difference.col[is_asymmetric][0], difference.row[is_asymmetric][0]
            raise _build_asymmetry_error(covariance, i, j, location)
        return (covariance + covariance.T) / 2
    tiles = [slice(start, start + _TILE_SIZE) for start in range(0, len(covariance), _TILE_SIZE)]
    for rows, columns in combinations_with_replacement(tiles, 2):
        upper, lower = covariance[rows, columns], covariance[columns, rows].T
        if np.array_equal(upper, lower):
            continue
        with np.errstate(invalid="ignore"):
            is_asymmetric = np.abs(upper - lower) > _ASYMMETRY_TOLERANCE * sigma[rows, None] * sigma[columns]
            mean = (upper + lower) / 2
        if is_asymmetric.any():
            j, i = np.argwhere(is_asymmetric)[0] + [rows.start, columns.start]
            raise _build_asymmetry_error(covariance, i, j, location)
        symmetric = covariance.copy() if symmetric is covariance else symmetric
        symmetric[rows, columns], symmetric[columns, rows] = mean, mean.T
    return symmetric


def _build_asymmetry_error(covariance: Matrix, i: int, j: int, location: str) -> InputError:
    return InputError(
        f"{location}: the covariance is not symmetric: entry ({i}, {j}) is {covariance[i, j]:.6g}, "
        f"and ({j}, {i}) is {covariance[j, i]:.6g}."
    )


def assemble_dataset(
    source: str,
    tracers: Mapping[str, Tracer],
    spectra: Sequence[BandPowers],
    values: NDArray,
    covariance: Matrix,
    priors: Sequence[RedshiftPrior] = (),
) -> Dataset:
    """Build a validated, read-only `Dataset` with each spectrum in ascending ℓ.

    NaN in values, windows and covariance is only rejected after the scale cuts.

    Args:
        source: The name of the data in error messages.
        tracers: The tracers by name.
        spectra: The spectra, whose band powers may be in any order.
        values: The band powers in the order of `spectra`, shape (point_count,).
        covariance: Their covariance, dense or sparse.
        priors: The n(z) priors stored with the data.
    """
    seen_pairs: set[frozenset[str]] = set()
    sorted_spectra, rows, start = [], [], 0
    for spectrum in spectra:
        location = f"{source}: {format_pair(spectrum.tracers)}"
        validate_tracer_names(location, spectrum.tracers, tracers)
        if frozenset(spectrum.tracers) in seen_pairs:
            raise InputError(f"{location} is specified twice. Remove one.")
        seen_pairs.add(frozenset(spectrum.tracers))
        order = np.argsort(spectrum.ell)
        sorted_spectra.append(_sort_spectrum(spectrum, order, location))
        rows.append(start + order)
        start += len(order)
    indices = np.concatenate(rows)
    values, covariance = values[indices], extract_submatrix(symmetrise_covariance(covariance, source), indices, indices)
    values.flags.writeable = False
    if isinstance(covariance, np.ndarray):
        covariance.flags.writeable = False
    return Dataset(source, dict(tracers), tuple(sorted_spectra), values, covariance, tuple(priors))


def build_unbinned_spectrum(pair: tuple[str, str], ell: NDArray) -> BandPowers:
    """Return band powers without windows, which equal the theory at `ell`."""
    return BandPowers(pair, ell, ell, build_diagonal(np.ones(len(ell))))


def _sort_spectrum(spectrum: BandPowers, order: NDArray, location: str) -> BandPowers:
    """Return the band powers in `order`, with the window restricted to its non-zero multipoles, ascending."""
    column_indices = np.flatnonzero(spectrum.window.astype(bool).sum(axis=0))
    column_indices = column_indices[np.argsort(spectrum.window_ell[column_indices])]
    ell, window_ell = spectrum.ell[order].astype(float), spectrum.window_ell[column_indices].astype(float)
    all_ell = np.append(ell, window_ell)
    if (is_invalid := ~(all_ell >= 0)).any():
        raise InputError(f"{location} has ell = {all_ell[is_invalid][0]:g}. Expected ell >= 0.")
    validate_size(location, max_ell=all_ell.max())
    if (is_repeated := np.diff(ell) == 0).any():
        raise InputError(f"{location} has two different bands at ell = {ell[is_repeated.argmax()]:g}. Remove one.")
    if not column_indices.size:
        raise InputError(f"{location} has a window that is zero everywhere.")
    return BandPowers(spectrum.tracers, ell, window_ell, extract_submatrix(spectrum.window, order, column_indices))


def has_unusual_windows(spectrum: BandPowers) -> bool:
    """Return whether the windows are far from unit sum: a median sum outside [0.5, 2], or a top-hat of height 1."""
    sums = spectrum.window.sum(axis=1)
    has_unit_height = np.isclose(spectrum.weights.max(axis=1), 1) & (sums > MAX_UNIT_HEIGHT_SUM)
    return bool(np.median(sums) > MAX_WINDOW_SUM or np.median(sums) < MIN_WINDOW_SUM or has_unit_height.any())
