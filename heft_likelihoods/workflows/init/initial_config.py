"""The initial configuration of `heft init`. It is computed at Planck's cosmology, so it can't unblind the data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import clip_planck_to_bounds
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Dataset, Tracer
from heft_likelihoods.data.dataset_builder import has_unusual_windows
from heft_likelihoods.data.windows import has_unnormalised_windows
from heft_likelihoods.likelihood import scale_cuts
from heft_likelihoods.likelihood.config import (
    LikelihoodOptions,
    Selection,
    TracerOptions,
    TracerPair,
    format_tracer_pairs,
    select_spectra,
)
from heft_likelihoods.likelihood.instrument import apply_instrument_response
from heft_likelihoods.likelihood.whitening import Whitening
from heft_likelihoods.projection.data_vector import DataVectorModel, build_data_vector_model
from heft_likelihoods.tracers.kinds import build_tracer_model
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.parameters import stack_tracer_values

BIAS_RANGE = (0.0, 8.0)  # Eulerian
_BIAS_FIT_BOUNDS = (BIAS_RANGE[0] + 0.3, BIAS_RANGE[1] - 0.5)  # keeps the initial points within the prior bounds
_BIAS_FIT_TOLERANCE = 1e-3  # relative
_MAX_FRACTION_BEYOND_ZMAX = 0.05  # of the galaxies of a tracer with HEFT bias
_COVARIANCE_MARGIN = 0.8  # a factor that covers the difference between the integration grids here and in the run
_MAX_AMPLITUDE_RATIO = 3.0  # between data and theory; no cosmology explains a larger one
_MIN_SIGNIFICANCE = 3  # in standard deviations, for a warning about that ratio


@dataclass(eq=False)
class InitialConfig:
    """The tracer options, scale cuts and initial biases for a data set."""

    tracers: dict[str, TracerOptions]
    tracer_models: dict[str, TracerModel]
    ell_ranges: dict[TracerPair, tuple[float, float]] = field(default_factory=dict)  # of the selected spectra
    has_upper_limits: bool = True  # if False, the run's kmax check sets each spectrum's maximum ℓ
    normalise_windows: dict[TracerPair, bool] = field(default_factory=dict)  # for windows that are far from unit sum
    biases: dict[str, float] = field(default_factory=dict)  # Eulerian
    exclusion_reasons: dict[TracerPair, str] = field(default_factory=dict)  # for the spectra that are not selected
    cut_reasons: dict[TracerPair, list[str]] = field(default_factory=dict)  # for the cuts within selected spectra
    warnings: list[str] = field(default_factory=list)


def build_initial_config(data: Dataset, model: SpectraModel, has_beam: bool | None = None) -> InitialConfig:
    """Build the initial configuration for `data`.

    Args:
        data: The data set, without scale cuts.
        model: The theory.
        has_beam: Whether the band powers include the stored beams, or None if unknown.
    """
    selection = _build_selection(data, model, has_beam)
    tracer_models = {
        name: _build_minimal_tracer_model(data.tracers[name], options) for name, options in selection.tracers.items()
    }
    config = InitialConfig(dict(selection.tracers), tracer_models)
    input_data = data

    def apply_cut(mask: NDArray, reason: str) -> Dataset:
        for spectrum, rows in zip(data.spectra, data.slices, strict=True):
            if not mask[rows].any():
                config.exclusion_reasons[spectrum.tracers] = reason
            elif not mask[rows].all():
                config.cut_reasons.setdefault(spectrum.tracers, []).append(f"{(~mask[rows]).sum()} {reason}")
        if not mask.any():
            raise InputError(f"{data.source}: no band power remains: all are {reason}.")
        return data.select_points(mask)

    is_selected = _repeat_per_band_power(data, [spectrum.key in selection.spectra for spectrum in data.spectra])
    data = apply_cut(is_selected, "prone to systematics, and used only if added to `spectra`")
    data = apply_cut(_select_valid_band_powers(data), "invalid (no finite value, no positive variance, or ell < 2)")
    data = apply_instrument_response(data, _remove_unused_beams(selection, data))
    typical_theory = _compute_typical_theory(data, config, model)
    data, typical_theory = _choose_window_normalisation(data, typical_theory, config)
    if has_beam is None and (beam_error := typical_theory * (_compute_beam_factors(input_data, data) - 1)).any():
        ell = np.concatenate([spectrum.ell for spectrum in data.spectra])
        order = np.argsort(ell * (beam_error != 0), kind="stable")
        is_insensitive = scale_cuts.select_points_within_tolerance(beam_error, data.covariance, order)
        data = apply_cut(is_insensitive, "sensitive to whether the beam was deconvolved")

    # Data that were already cut by kmax, such as the output of `heft predict`, lie within the margin of that limit.
    last_ell = {spectrum.tracers: spectrum.ell[-1] for spectrum in input_data.spectra}
    is_cut_from_above = any(spectrum.ell[-1] < last_ell[spectrum.tracers] for spectrum in data.spectra)
    data_vector_model = _build_model_with_beams(data, tracer_models)
    select_points_within_kmax = partial(_select_points_within_kmax, data, selection, data_vector_model, model)
    config.has_upper_limits = is_cut_from_above or not select_points_within_kmax(1 / _COVARIANCE_MARGIN).all()
    if config.has_upper_limits:
        data = apply_cut(select_points_within_kmax(_COVARIANCE_MARGIN), "dependent on k > kmax")
    scale_cuts.validate_covariance(data)
    config.ell_ranges = {spectrum.tracers: (spectrum.ell[0], spectrum.ell[-1]) for spectrum in data.spectra}
    used_names = {name for pair in config.ell_ranges for name in pair}
    config.tracer_models = {name: tracer_model for name, tracer_model in tracer_models.items() if name in used_names}
    _fit_biases(data, config, model)
    return config


def _build_selection(data: Dataset, model: SpectraModel, has_beam: bool | None) -> Selection:
    """Select the default spectra, with HEFT bias for the galaxies that are within the theory's redshift range."""

    def select_bias_model(tracer: Tracer) -> Literal["heft", "linear"] | None:
        if tracer.kind != "galaxies" or tracer.z is None or tracer.nz is None:
            return None
        area = np.trapezoid(tracer.nz, tracer.z)
        fraction_beyond_zmax = np.trapezoid(tracer.nz * (tracer.z > model.zmax), tracer.z) / area
        return "linear" if fraction_beyond_zmax > _MAX_FRACTION_BEYOND_ZMAX else "heft"

    tracers = {
        name: {"bias": select_bias_model(tracer), "beam": tracer.beam and bool(has_beam), "normalise_windows": False}
        for name, tracer in data.tracers.items()
    }
    kinds = {name: tracer.kind for name, tracer in data.tracers.items()}
    keys = [spectrum.key for spectrum in data.spectra]
    try:
        return select_spectra(LikelihoodOptions.model_validate({"tracers": tracers}), kinds, keys, data.source)
    except InputError:  # the data may have only spectra that are not selected by default
        explicit_options = {"tracers": tracers, "spectra": [{"tracers": key.tracers} for key in keys]}
        return select_spectra(LikelihoodOptions.model_validate(explicit_options), kinds, keys, data.source)


def _select_points_within_kmax(
    data: Dataset,
    selection: Selection,
    data_vector_model: DataVectorModel,
    model: SpectraModel,
    covariance_factor: float,
) -> NDArray:
    """Return a mask of the band powers that pass the kmax check with the covariance times `covariance_factor`."""
    selected_data = scale_cuts.apply_kmax_cuts(
        replace(data, covariance=covariance_factor * data.covariance), selection, data_vector_model, model
    )
    max_ell = {spectrum.tracers: spectrum.ell[-1] for spectrum in selected_data.spectra}
    return np.concatenate([spectrum.ell <= max_ell.get(spectrum.tracers, -1) for spectrum in data.spectra])


def _remove_unused_beams(selection: Selection, data: Dataset) -> Selection:
    """Return `selection` with no beam on the tracers that have no band power in `data`."""
    used_names = {name for spectrum in data.spectra for name in spectrum.tracers}
    unused_tracers = {
        name: options.model_copy(update={"beam": False})
        for name, options in selection.tracers.items()
        if name not in used_names
    }
    return replace(selection, tracers={**selection.tracers, **unused_tracers})


def _build_minimal_tracer_model(tracer: Tracer, options: TracerOptions) -> TracerModel:
    """Return a tracer's model without its optional terms."""
    model = build_tracer_model(tracer.kind, tracer.z, tracer.nz, options.bias)
    return replace(model, terms=tuple(term for term in model.terms if term.switch is None))


def _repeat_per_band_power(data: Dataset, spectrum_values: list) -> NDArray:
    """Repeat each spectrum's value for each of its band powers."""
    return np.repeat(spectrum_values, [len(spectrum.ell) for spectrum in data.spectra])


def _select_valid_band_powers(data: Dataset) -> NDArray:
    """Return a mask of each spectrum's longest range of valid band powers, since a scale cut is contiguous."""
    is_valid = np.isfinite(data.values) & np.isfinite(variance := data.covariance.diagonal()) & (variance > 0)
    masks = []
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        is_valid_band = is_valid[rows] & (spectrum.ell >= 2) & np.isfinite(spectrum.weights).all(axis=1)
        range_indices = np.cumsum(~is_valid_band)
        masks.append(is_valid_band & (range_indices == np.bincount(range_indices, is_valid_band).argmax()))
    return np.concatenate(masks)


def _build_model_with_beams(data: Dataset, tracer_models: Mapping[str, TracerModel]) -> DataVectorModel:
    return build_data_vector_model(
        {name: replace(tracer_model, beam=data.tracers[name].beam) for name, tracer_model in tracer_models.items()},
        data.spectra,
    )


def _build_predictor(
    data_vector_model: DataVectorModel, model: SpectraModel
) -> tuple[Callable[[NDArray], NDArray], NDArray]:
    """Return the columns of the data vector as a function of each tracer's Eulerian bias, and typical biases."""
    cosmology = clip_planck_to_bounds(model.box)
    compute_spectra = compile_function(
        lambda cosmology: model.compute_power_spectra(cosmology, data_vector_model.grid.nodes), call_count="few"
    )
    power_spectra = compute_spectra(cosmology)
    compute_columns = compile_function(data_vector_model.__call__, call_count="few")

    def predict_columns(biases: NDArray) -> NDArray:
        values = [
            tracer.convert_linear_bias(bias) for tracer, bias in zip(data_vector_model.tracers, biases, strict=True)
        ]
        return compute_columns(power_spectra, stack_tracer_values(values))

    return predict_columns, scale_cuts.compute_typical_biases(data_vector_model.tracers, cosmology)


def _compute_typical_theory(data: Dataset, config: InitialConfig, model: SpectraModel) -> NDArray:
    """Return the theory at typical biases, or zeros if no window or beam check requires it."""
    has_beam_option = any(options.beam is not None for options in config.tracers.values())
    if not (has_beam_option or any(map(has_unusual_windows, data.spectra))):
        return np.zeros(len(data.values))
    predict_columns, biases = _build_predictor(_build_model_with_beams(data, config.tracer_models), model)
    return predict_columns(biases)[:, 0]


def _fit_amplitude(data: Dataset, theory: NDArray, rows: NDArray | slice) -> tuple[float, float]:
    """Return the amplitude of the data in `rows` relative to `theory`, and its error, ignoring correlations."""
    weights = theory[rows] / data.covariance.diagonal()[rows]
    precision = weights @ theory[rows] or np.nan
    return weights @ data.values[rows] / precision, precision**-0.5


def _choose_window_normalisation(
    data: Dataset, typical_theory: NDArray, config: InitialConfig
) -> tuple[Dataset, NDArray]:
    """Return `data` and `typical_theory` with unusual windows divided by their sums, if the data are band means."""
    is_unusual = [has_unusual_windows(spectrum) for spectrum in data.spectra]
    if not any(is_unusual):
        return data, typical_theory
    sums = np.concatenate([spectrum.window.sum(axis=1) for spectrum in data.spectra])
    normalised_theory = typical_theory / np.where(_repeat_per_band_power(data, is_unusual) & (sums > 0), sums, 1)
    # Shot noise may dominate the signal, so spectra without it are preferred for this comparison.
    has_shot_noise = [
        all(config.tracer_models[name].has_clustering for name in spectrum.tracers) for spectrum in data.spectra
    ]
    is_preferred = np.array(is_unusual) & ~np.array(has_shot_noise)
    rows = _repeat_per_band_power(data, list(is_preferred) if is_preferred.any() else is_unusual)
    raw_amplitude, normalised_amplitude = (
        _fit_amplitude(data, theory, rows)[0] for theory in (typical_theory, normalised_theory)
    )
    summary = (
        f"The windows sum to {np.median(sums[rows]):.3g}. The data are {raw_amplitude:.3g} times a typical theory "
        f"with the windows as given, and {normalised_amplitude:.3g} times it with normalised windows."
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        log_preference = abs(np.log(abs(raw_amplitude))) - abs(np.log(abs(normalised_amplitude)))
    if not abs(log_preference) > np.log(_MAX_AMPLITUDE_RATIO) and any(map(has_unnormalised_windows, data.spectra)):
        raise InputError(
            f"{data.source}: {summary} That does not determine `normalise_windows`. Store windows of unit sum, or "
            "write the run file manually with that option."
        )
    is_normalised = bool(log_preference > np.log(_MAX_AMPLITUDE_RATIO))
    config.normalise_windows = {spectrum.tracers: is_normalised for spectrum in compress(data.spectra, is_unusual)}
    if not is_normalised:
        config.warnings.append(f"{summary} They are applied as given (`normalise_windows: false`).")
        return data, typical_theory
    config.warnings.append(f"{summary} Each is therefore divided by its sum (`normalise_windows: true`).")
    spectra = tuple(
        replace(spectrum, window=spectrum.window / np.where(sums > 0, sums, 1)[rows, None]) if is_divided else spectrum
        for spectrum, rows, is_divided in zip(data.spectra, data.slices, is_unusual, strict=True)
    )
    return replace(data, spectra=spectra), normalised_theory


def _compute_beam_factors(input_data: Dataset, data: Dataset) -> NDArray:
    """Return the product of the two stored beams at each band power of `data`."""

    def interpolate_beam(name: str, ell: NDArray) -> NDArray:
        beam_ell, beam = input_data.tracers[name].beam or ([0], [1])
        return np.interp(ell, beam_ell, beam)

    return np.concatenate(
        [
            np.prod([interpolate_beam(name, spectrum.ell) for name in spectrum.tracers], axis=0)
            for spectrum in data.spectra
        ]
    )


def _fit_biases(data: Dataset, config: InitialConfig, model: SpectraModel) -> None:
    """Fit each galaxy tracer's bias, with free shot noise, and warn of spectra whose amplitude is then implausible."""
    data_vector_model = _build_model_with_beams(data, config.tracer_models)
    predict_columns, biases = _build_predictor(data_vector_model, model)
    has_clustering = np.array([tracer_model.has_clustering for tracer_model in data_vector_model.tracers])
    whitening = Whitening.from_covariance(data.covariance)
    noise_templates = data_vector_model.templates[:, data_vector_model.templates.any(axis=0)]

    def compute_residuals(trial_biases: NDArray) -> NDArray:
        biases[has_clustering] = trial_biases
        templates = whitening @ noise_templates
        whitened_residuals = whitening @ (data.values - predict_columns(biases)[:, 0])
        return whitened_residuals - templates @ np.linalg.lstsq(templates, whitened_residuals)[0]

    if has_clustering.any():
        biases[has_clustering] = least_squares(
            compute_residuals,
            biases[has_clustering].clip(*_BIAS_FIT_BOUNDS),
            bounds=_BIAS_FIT_BOUNDS,
            diff_step=_BIAS_FIT_TOLERANCE,
            xtol=_BIAS_FIT_TOLERANCE,
        ).x
    config.biases = dict(compress(zip(config.tracer_models, biases, strict=True), has_clustering))

    signal = predict_columns(biases)[:, 0]
    outlier_amplitudes = {}
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        amplitude, error = _fit_amplitude(data, signal, rows)
        margin = _MIN_SIGNIFICANCE * error
        if not noise_templates[rows].any() and (
            amplitude - margin > _MAX_AMPLITUDE_RATIO or amplitude + margin < 1 / _MAX_AMPLITUDE_RATIO
        ):
            outlier_amplitudes[spectrum.tracers] = amplitude
    if outlier_amplitudes:
        median_amplitude = np.median(list(outlier_amplitudes.values()))
        config.warnings.append(
            f"The data of {format_tracer_pairs(outlier_amplitudes)} are about {median_amplitude:.2g} times the theory "
            "at Planck's cosmology. Check their units, signs and n(z), and that noise was subtracted."
        )
