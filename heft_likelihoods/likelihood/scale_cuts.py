"""Scale cuts: the ranges that the user sets, and those that follow from each tracer's kmax."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
from scipy.linalg import lapack, solve_triangular

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import Matrix, find_independent_groups, find_non_finite_rows, iterate_blocks
from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.inputs import clip_planck_to_bounds
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.likelihood.config import Selection
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.projection.term_groups import TermGroup
from heft_likelihoods.tracers.fields import MATTER
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec, stack_tracer_values

log = logging.getLogger("heft_likelihoods")

ERROR_FRACTION_ABOVE_KMAX = 0.1  # the assumed relative error of the model at k > kmax
TYPICAL_BIAS = 1.4  # times 1/D(z): that of luminous red galaxies, and about that of quasars
_MIN_PIVOT = 1e-6  # rounding can give a singular correlation matrix a Cholesky pivot of about 1e-8


def apply_range_cuts(data: Dataset, selection: Selection) -> Dataset:
    """Return the selected spectra, cut to the coordinate ranges in their options."""
    masks = []
    for spectrum in data.spectra:
        options, coordinate = selection.spectra.get(spectrum.key), spectrum.coordinate
        low, high = options.get_range(spectrum) if options else (np.inf, None)
        masks.append(
            (coordinate >= (-np.inf if low is None else low)) & (coordinate <= (np.inf if high is None else high))
        )
        if options and not masks[-1].any():
            raise InputError(
                f"{data.source}: {spectrum.coordinate_name} = {[low, high]} excludes every data point of "
                f"{spectrum.key}, whose range is {coordinate[0]:g} to {coordinate[-1]:g}."
            )
    return data.select_points(np.concatenate(masks))


def resolve_kmax(selection: Selection, model: SpectraModel) -> dict[str, float]:
    """Return each tracer's kmax in h/Mpc: its option, or the default of its field."""
    kmax_by_tracer = {}
    for name, tracer in selection.tracers.items():
        field = selection.terms[name][0].field
        limit = model.kmax["bias" if field.is_biased else "matter"]
        if (tracer.kmax or 0) > limit:
            raise InputError(
                f"tracers.{name}: kmax = {tracer.kmax:g} exceeds the theory's limit of {limit:.3g} h/Mpc. "
                "Lower it, or set `extrapolate: true`."
            )
        kmax_by_tracer[name] = tracer.kmax or min(field.default_kmax, limit)
    return kmax_by_tracer


def apply_kmax_cuts(
    data: Dataset,
    selection: Selection,
    data_model: DataVectorModel,
    model: SpectraModel,
    nuisances: Nuisances | None = None,
) -> Dataset:
    """Cut data points until a 10% error in their contribution from k > kmax changes χ² by less than 1.

    The points with the most significant error are cut first. The signal is computed at typical biases and at
    `nuisances`, with the other parameters neutral.

    Raises:
        InputError: If that would cut a spectrum with an explicit upper limit, or every data point.
    """
    kmax = resolve_kmax(selection, model)
    error = ERROR_FRACTION_ABOVE_KMAX * _compute_signal_above_kmax(
        data_model, list(kmax.values()), model, nuisances or {}
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        significance = np.nan_to_num(abs(error) / np.sqrt(data.covariance.diagonal()))
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        order = rows.start + np.argsort(spectrum.effective_multipoles, kind="stable")
        significance[order] = np.maximum.accumulate(significance[order])
    has_upper_limit = [selection.spectra[spectrum.key].get_range(spectrum)[1] is not None for spectrum in data.spectra]
    has_explicit_limit = np.repeat(has_upper_limit, [spectrum.size for spectrum in data.spectra])

    retention_order = np.lexsort((significance, ~has_explicit_limit))
    is_retained = select_points_within_tolerance(error, data.covariance, retention_order)
    if not is_retained[has_explicit_limit].all():
        raise _build_kmax_error(data, is_retained | ~has_explicit_limit, significance, kmax, model)
    if not is_retained.any():
        raise InputError(f"{data.source}: the tracers' kmax, {kmax}, excludes every data point.")
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        if not is_retained[rows].all():
            log.info(
                "%s: kmax keeps %d of %d data points, those below ell = %g.",
                spectrum.key,
                is_retained[rows].sum(),
                spectrum.size,
                spectrum.effective_multipoles[~is_retained[rows]].min(),
            )
    return data.select_points(is_retained)


def validate_covariance(data: Dataset) -> None:
    """Raise `InputError`, naming the data point, for a non-finite entry or a singular or indefinite covariance."""
    covariance, variance = data.covariance, data.covariance.diagonal()
    all_indices = np.arange(len(variance))

    def validate_points(is_invalid: NDArray, problem: str, indices: NDArray = all_indices) -> None:
        if is_invalid.any():
            raise InputError(
                f"{data.source}: {problem}, at {_format_data_point(data, int(indices[is_invalid.argmax()]))}."
            )

    validate_points(~np.isfinite(data.values), "the data vector contains NaN or infinity")
    validate_points(~np.isfinite(variance), "the covariance contains NaN or infinity")
    validate_points(find_non_finite_rows(covariance), "the covariance contains NaN or infinity")
    validate_points(variance <= 0, "the covariance is not positive definite")
    for group, block in iterate_blocks(covariance, find_independent_groups(covariance)):
        correlation = block / np.sqrt(variance[group])
        correlation /= np.sqrt(variance[group, None])
        factor, failed_pivot = lapack.dpotrf(correlation.T, lower=True, overwrite_a=True)
        is_singular = (np.arange(1, len(group) + 1) == failed_pivot) | (np.diag(factor) < _MIN_PIVOT)
        validate_points(is_singular, "the covariance is not positive definite after cuts", group)


def compute_typical_biases(tracers: Sequence[TracerModel], cosmology: Cosmology) -> NDArray:
    """Return the linear bias of each tracer that the checks at initialisation assume."""
    z = [tracer.mean_z if tracer.has_sources else 0.0 for tracer in tracers]
    compute_growth = compile_function(lambda cosmology: compute_background(cosmology, z).growth, call_count="few")
    return TYPICAL_BIAS / compute_growth(cosmology)


def compute_typical_values(tracers: Sequence[TracerModel], cosmology: Cosmology) -> list[Mapping[ParameterSpec, float]]:
    """Return each tracer's parameters at its typical bias."""
    biases = compute_typical_biases(tracers, cosmology)
    return [tracer.convert_linear_bias(bias) for tracer, bias in zip(tracers, biases, strict=True)]


def _compute_signal_above_kmax(
    data_model: DataVectorModel, kmax: list[float], model: SpectraModel, nuisances: Nuisances
) -> NDArray:
    """Return each data point's contribution from k > kmax, and for biased tracers from z > `model.zmax`."""
    data_model = data_model.remove_interpolation()
    z = data_model.grid.nodes

    def compute_kmax(group: TermGroup) -> NDArray:
        tracer_field = data_model.tracers[group.tracer].terms[0].field
        if group.term.field is MATTER and tracer_field is not MATTER:
            return np.full(len(z), min(MATTER.default_kmax, model.kmax["matter"]))
        return kmax[group.tracer] * ((z <= model.zmax) | (not tracer_field.is_biased))

    def compute_signal(data_model: DataVectorModel, cosmology: Cosmology, min_k: NDArray) -> Array:
        return data_model(model.compute_power_spectra(cosmology, z), nuisances, min_k)[:, 0]

    min_k = np.array([np.minimum(compute_kmax(a), compute_kmax(b)) for a, b in data_model.limber.integrals])
    cosmology = clip_planck_to_bounds(model.box)
    nuisances = {**stack_tracer_values(compute_typical_values(data_model.tracers, cosmology)), **nuisances}
    return compile_function(Partial(compute_signal, data_model), call_count="few")(cosmology, min_k)


def select_points_within_tolerance(error: NDArray, covariance: Matrix, order: NDArray) -> NDArray:
    """Return the mask of the longest prefix of `order` in which `error` has χ² < 1."""
    # A leading block of a Cholesky factor is the factor of the leading block, so one gives χ² for every prefix.
    chi2_increments, valid_count = np.zeros(len(order)), len(order)
    ranks = np.argsort(order)
    groups = [order[np.sort(ranks[group])] for group in find_independent_groups(covariance)]
    for group, block in iterate_blocks(covariance, groups):
        group_ranks = ranks[group]
        factor, failed_pivot = lapack.dpotrf(block, lower=True)
        if failed_pivot:
            valid_count, group_ranks = min(valid_count, group_ranks[failed_pivot - 1]), group_ranks[: failed_pivot - 1]
        factor = factor[: len(group_ranks), : len(group_ranks)]
        chi2_increments[group_ranks] = (
            solve_triangular(factor, error[order[group_ranks]], lower=True, check_finite=False) ** 2
        )
    chi2 = np.cumsum(chi2_increments[:valid_count])
    is_retained = np.ones(len(order), dtype=bool)  # `validate_covariance` reports an invalid covariance below kmax
    if (chi2 >= 1).any():
        is_retained[order[(chi2 >= 1).argmax() :]] = False
    return is_retained


def _build_kmax_error(
    data: Dataset, is_retained: NDArray, significance: NDArray, kmax: Mapping[str, float], model: SpectraModel
) -> InputError:
    """Return the error for explicit ranges that exceed kmax, with the cuts that would satisfy it."""
    invalid_spectra = [
        (spectrum, rows)
        for spectrum, rows in zip(data.spectra, data.slices, strict=True)
        if not is_retained[rows].all()
    ]
    worst_spectrum, rows = max(invalid_spectra, key=lambda pair: significance[pair[1]].max())
    limiting_tracer = min(worst_spectrum.tracers, key=lambda name: kmax[name])
    suggested_cuts = [
        f"cut {spectrum.key} at {spectrum.coordinate_name} <= {np.ceil(spectrum.coordinate[is_retained[rows]][-1]):g}"
        if is_retained[rows].any()
        else f"drop {spectrum.key}"
        for spectrum, rows in invalid_spectra
    ]
    return InputError(
        f"{data.source}: {_format_data_point(data, rows.stop - 1)} depends on k > tracers.{limiting_tracer}.kmax = "
        f"{kmax[limiting_tracer]:.3g} h/Mpc (or, for HEFT bias, on z > {model.zmax:g}). "
        f"Set `extrapolate: true`, or {', '.join(suggested_cuts)}."
    )


def _format_data_point(data: Dataset, index: int) -> str:
    spectrum, rows = next(pair for pair in zip(data.spectra, data.slices, strict=True) if index < pair[1].stop)
    return f"data point {spectrum.format_point(index - rows.start)}"
