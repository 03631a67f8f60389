"""Gaussian priors on n(z) bin amplitudes, from a covariance or an ensemble of realisations."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import convert_to_dense
from heft_likelihoods.data.dataset import RedshiftPrior, Tracer
from heft_likelihoods.data.dataset_builder import symmetrise_covariance, validate_tracer_names
from heft_likelihoods.data.text_tables.dataset import read_covariance
from heft_likelihoods.data.text_tables.readers import read_table
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES

# Relative to the largest eigenvalue of the correlation matrix.
_NEGATIVE_EIGENVALUE_TOLERANCE = 1e-3  # accepts a singular matrix that was rounded to four digits
_MIN_EIGENVALUE = 1e-12
# An ensemble's mean redshift may differ from its tracer's by this many standard deviations, plus this offset.
_MAX_MEAN_Z_SIGMAS, _MEAN_Z_TOLERANCE = 3, 0.01


def compute_covariance_root(covariance: NDArray, location: str) -> NDArray:
    """Return R, of shape (size, rank), with R Rᵀ = `covariance`, which may be singular."""
    if not np.isfinite(covariance).all():
        raise InputError(f"{location}: the covariance contains NaN or infinity.")
    if (variance := covariance.diagonal()).min() < 0:
        raise InputError(f"{location}: the covariance has a negative variance, {variance.min():g}.")
    # Diagonalising the correlation matrix preserves small entries where the variances span many orders of magnitude.
    sigma = np.sqrt(variance)
    scale = np.where(sigma > 0, sigma, sigma.max() or 1)
    eigenvalues, eigenvectors = np.linalg.eigh(symmetrise_covariance(covariance, location) / scale / scale[:, None])
    if eigenvalues[0] < -_NEGATIVE_EIGENVALUE_TOLERANCE * eigenvalues[-1]:
        raise InputError(
            f"{location}: the covariance is not positive semi-definite: its correlation matrix has the eigenvalue "
            f"{eigenvalues[0]:.3g}."
        )
    mode_indices = np.flatnonzero(eigenvalues > _MIN_EIGENVALUE * eigenvalues[-1])[::-1]
    return sigma[:, None] * eigenvectors[:, mode_indices] * np.sqrt(eigenvalues[mode_indices])


def build_bin_amplitude_prior(
    tracers: Mapping[str, Tracer],
    names: Sequence[str],
    cov: str | Path | None = None,
    realisations: str | Path | None = None,
) -> RedshiftPrior:
    """Build the prior on the n(z) bin amplitudes of some tracers, centred on their n(z).

    Amplitudes are ordered by tracer, each in the row order and units of its input n(z).

    Args:
        tracers: All tracers by name.
        names: The tracers that the prior covers.
        cov: A table of the amplitudes' covariance, or of its diagonal.
        realisations: Instead of `cov`, a table with one n(z) per row, in any normalisation.
    """
    location = f"The n(z) prior of {', '.join(names)}"
    validate_tracer_names(location, names, tracers)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{location}: `tracers` must list one or more tracers, each once.")
    rows = get_sample_rows({name: tracers[name] for name in names}, location)
    factors = np.concatenate([_get_row_factors(tracers[name]) for name in names])
    if cov is not None and realisations is None:
        covariance = convert_to_dense(read_covariance(cov, rows.max() + 1))
        root = factors[:, None] * compute_covariance_root(covariance, str(cov))[rows]
    elif realisations is not None and cov is None:
        covariance = _compute_ensemble_covariance(realisations, tracers, names, rows, factors)
        root = compute_covariance_root(covariance, str(realisations))
    else:
        raise InputError(f"{location}: set either `cov` or `realisations`.")
    return RedshiftPrior(BIN_AMPLITUDES.name, tuple(names), np.zeros(len(rows)), root)


def get_sample_rows(tracers: Mapping[str, Tracer], location: str) -> NDArray:
    """Return the row index of each n(z) sample in the concatenated input tables of `tracers`."""
    rows: list[int] = []
    for name, tracer in tracers.items():
        if tracer.z is None:
            raise InputError(f"{location}: {name} has no n(z).")
        first_row = max(rows, default=-1) + 1  # a histogram has several samples per row
        rows.extend(first_row + (np.arange(len(tracer.z)) if tracer.rows is None else tracer.rows))
    return np.array(rows)


def _get_row_factors(tracer: Tracer) -> NDArray:
    return np.ones(np.size(np.asarray(tracer.z))) if tracer.row_factors is None else tracer.row_factors


def _compute_ensemble_covariance(
    path: str | Path, tracers: Mapping[str, Tracer], names: Sequence[str], rows: NDArray, factors: NDArray
) -> NDArray:
    """Return the covariance of realisations, each scaled to the area of its tracer's n(z)."""
    table, row_count = read_table(path), rows.max() + 1
    if table.ndim != 2 or table.shape[1] != row_count or len(table) < 2:
        raise InputError(
            f"{path}: expected two or more realisations, each a row of {row_count} bin amplitudes; found shape "
            f"{table.shape}."
        )
    remaining_columns, scaled_amplitudes = table[:, rows] * factors, []
    for name in names:
        z, nz = np.asarray(tracers[name].z), np.asarray(tracers[name].nz)
        amplitudes, remaining_columns = np.split(remaining_columns, [len(z)], axis=1)
        areas, area = np.trapezoid(amplitudes, z), np.trapezoid(nz, z)
        if (is_invalid := ~(np.isfinite(areas) & (areas > 0))).any():
            raise InputError(
                f"{path}: realisation {is_invalid.argmax()} of {name} has area {areas[is_invalid][0]:g}. Remove it."
            )
        means, mean = np.trapezoid(amplitudes * z, z) / areas, np.trapezoid(nz * z, z) / area
        if abs(means.mean() - mean) > _MAX_MEAN_Z_SIGMAS * means.std() + _MEAN_Z_TOLERANCE:
            raise InputError(
                f"{path}: the realisations of {name} have mean z = {means.mean():.3f} ± {means.std():.3f}, but its "
                f"n(z) has {mean:.3f}. They must scatter about that n(z), on its grid."
            )
        scaled_amplitudes.append(amplitudes * (area / areas[:, None]))
    return np.cov(np.hstack(scaled_amplitudes), rowvar=False)
