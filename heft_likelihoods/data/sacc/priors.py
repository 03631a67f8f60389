"""n(z) uncertainties as SACC stores them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import RedshiftPrior, Tracer
from heft_likelihoods.data.dataset_builder import validate_tracer_names
from heft_likelihoods.data.redshift_priors import get_sample_rows
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES, SHIFT, STRETCH

_MIN_MEAN_STRETCH = 0.5  # separates the mean shifts, near 0, from the mean stretches, near 1


def read_priors(source: str, file: Any, tracers: Mapping[str, Tracer]) -> Iterator[RedshiftPrior]:
    """Yield the n(z) priors that a `sacc.Sacc` stores for `tracers`, marginalised over its other tracers."""
    for name, uncertainty in file.tracer_uncertainties.items():
        location = f"{source}: the n(z) uncertainty {name!r}"
        validate_tracer_names(location, uncertainty.tracer_names, file.tracers)
        covered_tracers = {
            tracer_name: tracers[tracer_name]
            for tracer_name in uncertainty.tracer_names
            if tracer_name in tracers and tracers[tracer_name].z is not None
        }
        if not covered_tracers:
            continue
        mean = np.asarray(uncertainty.mean, dtype=float)
        root = np.asarray(uncertainty.linear_transformation, dtype=float)
        if not (np.isfinite(mean).all() and np.isfinite(root).all()):
            raise InputError(f"{location} contains NaN or infinity.")
        rows_by_quantity = _find_rows_by_quantity(location, file, uncertainty, covered_tracers)
        for quantity, rows in rows_by_quantity.items():
            offset = mean[rows] - 1 if quantity == STRETCH.name else mean[rows]
            if offset.any() or root[rows].any():
                correlation_group = name if len(rows_by_quantity) > 1 else None
                yield RedshiftPrior(quantity, tuple(covered_tracers), offset, root[rows], correlation_group)


def convert_priors_to_sacc(priors: Sequence[RedshiftPrior]) -> Iterator[Any]:
    """Yield `priors` as SACC's uncertainty objects."""
    import sacc

    for index, prior in enumerate(priors):
        name, tracers = prior.correlation_group or f"{prior.quantity}{index}", list(prior.tracers)
        correlated_priors = {
            other_prior.quantity: other_prior
            for other_prior in priors
            if prior.correlation_group and other_prior.correlation_group == prior.correlation_group
        }
        if prior.quantity == BIN_AMPLITUDES.name:
            yield sacc.NZLinearUncertainty(name, tracers, prior.root)
        elif prior.quantity == STRETCH.name:
            shift = correlated_priors.get(SHIFT.name) or RedshiftPrior(
                SHIFT.name, prior.tracers, 0 * prior.mean, 0 * prior.root
            )
            mean = np.stack([shift.mean, 1 + prior.mean], axis=1).ravel()
            root = np.stack([shift.root, prior.root], axis=1).reshape(len(mean), -1)
            yield sacc.NZShiftStretchUncertainty(name, tracers, mean, _compute_triangular_root(root))
        elif STRETCH.name not in correlated_priors:
            yield sacc.NZShiftUncertainty(name, tracers, prior.mean, _compute_triangular_root(prior.root))


def _find_rows_by_quantity(
    location: str, file: Any, uncertainty: Any, tracers: Mapping[str, Tracer]
) -> dict[str, NDArray]:
    """Return the row indices of a SACC uncertainty that belong to `tracers`, by quantity."""
    names, type_name = uncertainty.tracer_names, uncertainty.type_name
    is_selected = np.array([name in tracers for name in names])
    if type_name == "nz_linear_uncertainty":
        is_selected = np.repeat(is_selected, [np.size(getattr(file.tracers[name], "z", ())) for name in names])
    expected_count = len(is_selected) * (2 if type_name == "nz_shift_stretch_uncertainty" else 1)
    if len(uncertainty.mean) != expected_count:
        raise InputError(f"{location} has {len(uncertainty.mean)} rows, expected {expected_count} for its tracers.")
    if type_name == "nz_linear_uncertainty":
        return {BIN_AMPLITUDES.name: np.flatnonzero(is_selected)[get_sample_rows(tracers, location)]}
    if type_name == "nz_shift_uncertainty":
        return {SHIFT.name: np.flatnonzero(is_selected)}
    # SACC documents both (shift, stretch, shift, …) and (shift, shift, …, stretch, …). The means distinguish them.
    is_stretch = np.asarray(uncertainty.mean) > _MIN_MEAN_STRETCH
    if is_stretch.sum() != len(names):
        raise InputError(f"{location} must have a mean shift near 0 and a mean stretch near 1 for each of its tracers.")
    return {SHIFT.name: np.flatnonzero(~is_stretch)[is_selected], STRETCH.name: np.flatnonzero(is_stretch)[is_selected]}


def _compute_triangular_root(root: NDArray) -> NDArray:
    """Return a square, lower triangular root of the same covariance."""
    return np.linalg.qr(np.vstack([root.T, np.zeros((len(root), len(root)))])).R.T
