"""Shifts of a survey's band powers from astrophysical systematics (Bartlett et al. 2025, figure 7)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from heft_likelihoods.budget.surveys import Forecast
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.cosmology.background import compute_expansion_rate
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.likelihood.config import format_tracer_pairs
from heft_likelihoods.likelihood.whitening import Whitening
from heft_likelihoods.projection.data_vector import build_data_vector_model
from heft_likelihoods.tracers.alignments import ALIGNMENT_AMPLITUDE
from heft_likelihoods.tracers.baryons import FEEDBACK_AMPLITUDE, FEEDBACK_RADIUS, FeedbackCounterterm
from heft_likelihoods.tracers.bias import FIRST_ORDER_BIAS, LINEAR_BIAS
from heft_likelihoods.tracers.kinds import get_terms
from heft_likelihoods.tracers.redshifts import SHIFT
from heft_likelihoods.training.report import format_markdown_table
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_Z

# The fit of Bartlett et al. 2025 to C-OWLS AGN 8.7 (section 3.3).
_C_OWLS_PARAMETERS = {FEEDBACK_AMPLITUDE.name: np.array(0.7), FEEDBACK_RADIUS.name: np.array(1.8)}
_SPK_PARAMETERS = {"alpha": 4.189, "beta": 1.273, "gamma": 0.298}  # pyspk's example: an observed baryon fraction
_SPK_K_RANGE, _SPK_Z_RANGE = (0.1, 8), (0.125, 3)  # the calibration range of SP(k)
_LINEAR_BIAS_KMAX = 0.15  # h/Mpc
_MIN_FITTED_BIN_COUNT = 3  # per spectrum, in the fit of linear bias
_MIN_RELATIVE_SHIFT = 1e-9  # smaller shifts are rounding errors


@dataclass(frozen=True)
class SystematicAmplitudes:
    """The amplitude of each systematic. The attributes are the options of `heft budget systematics`.

    Attributes:
        source_dz: The shift of each shear n(z).
        lens_dz: The shift of each galaxy n(z).
        alignment: The change in the alignment amplitude.
        feedback: The fraction of the baryonic suppression that is unmodelled.
        spk: Whether to include the suppression of SP(k), from pyspk.
    """

    source_dz: float = 0.015
    lens_dz: float = 0.005
    alignment: float = 1.0
    feedback: float = 0.1
    spk: bool = False


def compute_shifts(forecast: Forecast, amplitudes: SystematicAmplitudes) -> tuple[NDArray, dict[str, NDArray]]:
    """Compute the band powers, and their shifts by name. A systematic that shifts no band power is omitted."""
    model = forecast.likelihood.data_vector_model
    is_galaxies = np.array([tracer.has_clustering for tracer in model.tracers])
    is_shear = np.array([tracer.has_sources for tracer in model.tracers]) & ~is_galaxies
    dz, alignment = (spec.get_values(forecast.nuisances, len(is_shear)) for spec in (SHIFT, ALIGNMENT_AMPLITUDE))
    predict_signal = compile_function(
        lambda grid, overrides: model(grid, forecast.nuisances | overrides)[:, 0], call_count="few"
    )

    def compute_signal(dz: Any = dz, alignment: Any = alignment) -> NDArray:
        return predict_signal(forecast.grid, {SHIFT.name: dz, ALIGNMENT_AMPLITUDE.name: alignment})

    signal = compute_signal()
    c_owls_suppression = FeedbackCounterterm().compute_suppression(WAVENUMBERS, _C_OWLS_PARAMETERS)
    suppressions = {"feedback, C-OWLS": np.tile(c_owls_suppression, (len(SURROGATE_Z), 1))}
    if amplitudes.spk:
        suppressions["feedback, SP(k)"] = compute_spk_suppression(forecast)
    shifts = {
        "source photo-z": compute_signal(dz=dz + amplitudes.source_dz * is_shear) - signal,
        "lens photo-z": compute_signal(dz=dz + amplitudes.lens_dz * is_galaxies) - signal,
        "alignments": compute_signal(alignment=alignment + amplitudes.alignment * is_shear) - signal,
        **{
            name: amplitudes.feedback * np.tensordot(forecast.response, ratio - 1)
            for name, ratio in suppressions.items()
        },
        "linear bias": compute_linear_bias_error(forecast, signal),
    }
    shifts = {
        name: np.where(abs(shift) > _MIN_RELATIVE_SHIFT * abs(signal), shift, 0) for name, shift in shifts.items()
    }
    return signal, {name: shift for name, shift in shifts.items() if shift.any()}


def tabulate_shifts(data: Dataset, signal: NDArray, shifts: Mapping[str, NDArray]) -> dict[str, dict[str, list[float]]]:
    """Tabulate each spectrum's ℓ and signal, and its statistical error and `shifts` as fractions of the signal."""
    errors = {"statistical": np.sqrt(np.diag(data.covariance)), **shifts}
    fractions = {name: error / signal for name, error in errors.items()}
    columns = {"ell": np.concatenate([spectrum.ell for spectrum in data.spectra]), "signal": signal, **fractions}
    return {
        format_tracer_pairs([spectrum.tracers]): {name: column[rows].tolist() for name, column in columns.items()}
        for spectrum, rows in zip(data.spectra, data.slices, strict=True)
    }


def format_shifts(data: Dataset, signal: NDArray, shifts: Mapping[str, NDArray]) -> str:
    """Format a table of each spectrum's median fractional shifts, and of each shift's total significance."""
    names = ["statistical", *shifts]
    rows = [
        [label, *(f"{np.median(np.abs(columns[name])):.2%}" for name in names)]
        for label, columns in tabulate_shifts(data, signal, shifts).items()
    ]
    whitened_shifts = (Whitening.from_covariance(data.covariance) @ np.transpose([*shifts.values()])).T
    significances = [f"{np.linalg.norm(shift):.1f}" for shift in whitened_shifts]
    table = format_markdown_table(["spectrum", *names], [*rows, ["all band powers, √Δχ²", "", *significances]])
    return f"Each error and shift as a fraction of the signal, median over the band powers:\n\n{table}"


def compute_spk_suppression(forecast: Forecast) -> NDArray:
    """Compute P_mm / P_mm,gravity-only with SP(k) (Salcido et al. 2023), shape (`SURROGATE_Z`, `WAVENUMBERS`)."""
    pyspk = import_optional("pyspk", "baryons")
    compute_rate = compile_function(compute_expansion_rate, call_count="few")
    spk_cosmology = SimpleNamespace(efunc=lambda z: float(compute_rate(forecast.point.cosmology, float(z))))
    k = WAVENUMBERS[(_SPK_K_RANGE[0] <= WAVENUMBERS) & (_SPK_K_RANGE[1] >= WAVENUMBERS)]
    ratios = []
    for z in SURROGATE_Z.clip(*_SPK_Z_RANGE):
        ratio = pyspk.sup_model(SO=500, z=z, cosmo=spk_cosmology, k_array=k, **_SPK_PARAMETERS)[1]
        ratios.append(np.interp(WAVENUMBERS, k[np.isfinite(ratio)], ratio[np.isfinite(ratio)]))
    return 1 + (np.array(ratios) - 1) * np.minimum(WAVENUMBERS / k[0], 1) ** 2


def compute_linear_bias_error(forecast: Forecast, signal: NDArray) -> NDArray:
    """Compute the residuals from `signal` of linear bias and shot noise, both fitted on large scales."""
    model, data = forecast.likelihood.data_vector_model, forecast.likelihood.data
    heft_mask = np.array([tracer.terms[0].field.is_biased for tracer in model.tracers])
    if not heft_mask.any():
        return np.zeros_like(signal)
    linear_terms = get_terms("galaxies", "linear")
    tracers = {
        name: replace(tracer, terms=linear_terms) if is_heft else tracer
        for name, tracer, is_heft in zip(data.tracers, model.tracers, heft_mask, strict=True)
    }
    linear_model = build_data_vector_model(tracers, data.spectra, model.limber.modifiers)
    predict_signal = compile_function(
        lambda grid, biases: linear_model(grid, forecast.nuisances | {LINEAR_BIAS.name: biases})[:, 0], call_count="few"
    )
    is_fitted = forecast.median_k <= _LINEAR_BIAS_KMAX
    for rows in data.slices:
        is_fitted[rows][:_MIN_FITTED_BIN_COUNT] = True
    weights = is_fitted / forecast.sigma

    def compute_residuals(free_biases: NDArray) -> NDArray:
        biases = np.array(LINEAR_BIAS.get_values(forecast.nuisances, len(heft_mask)))
        biases[heft_mask] = free_biases
        difference = predict_signal(forecast.grid, biases) - signal
        template_amplitudes = np.linalg.lstsq(weights[:, None] * model.templates, weights * difference)[0]
        return difference - model.templates @ template_amplitudes

    initial_biases = 1 + np.asarray(FIRST_ORDER_BIAS.get_values(forecast.nuisances, len(heft_mask)))[heft_mask]
    result = least_squares(lambda biases: weights * compute_residuals(biases), initial_biases, diff_step=1e-4)
    return compute_residuals(result.x)
