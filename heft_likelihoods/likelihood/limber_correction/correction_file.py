"""The file of `heft debias`: the expansion point Θ0, α at Θ0, and the settings of the run.

A run recomputes the derivatives of α at Θ0, so one file is valid for any priors and any built-in theory.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.cosmology.inputs import build_validated_cosmology
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint

_KIND, _VERSION = "correction", 1
_REGENERATE_HINT = "Regenerate it with `heft debias`."


def save_correction(
    path: str | Path,
    likelihood_spec: LikelihoodSpec,
    likelihood: Likelihood,
    point: ParameterPoint,
    alpha: NDArray,
    excess: NDArray,
) -> None:
    """Write `alpha` at `point`, and its part `excess`: the reference minus the exact spectra."""
    header = {
        "made_for": _describe_settings(likelihood_spec, likelihood),
        "cosmology": {name: float(getattr(point.cosmology, name)) for name in PARAMETER_NAMES},
        "params": {name: float(point.params[name]) for name in likelihood.parameter_map.names},
    }
    save_result(path, _KIND, _VERSION, {"alpha": alpha, "excess": excess, **_compute_fingerprints(likelihood)}, header)


def load_correction(
    path: str | Path, likelihood_spec: LikelihoodSpec, likelihood: Likelihood
) -> tuple[ParameterPoint, NDArray]:
    """Return the expansion point and the excess in `path`; raise `InputError` if the file doesn't match the run."""
    if not Path(path).exists():
        raise InputError(f"correction: there is no file {path}. Create it with `heft debias RUN.yaml -o {path}`.")
    arrays, header = load_result(path, _KIND, _VERSION)
    for name, run_settings in _describe_settings(likelihood_spec, likelihood).items():
        if (file_settings := header["made_for"][name]) != run_settings:
            file_entry = _find_difference(file_settings, run_settings)
            run_entry = _find_difference(run_settings, file_settings)
            raise InputError(
                f"{path} was made for other {name}: it has {file_entry}, where this run has {run_entry}. "
                f"{_REGENERATE_HINT}"
            )
    for name, fingerprint in _compute_fingerprints(likelihood).items():
        if arrays[name].shape != fingerprint.shape or not np.allclose(arrays[name], fingerprint, rtol=1e-7, atol=1e-10):
            raise InputError(f"{path} was made for other {name.replace('_', ' ')}. {_REGENERATE_HINT}")

    params = {}
    for name in likelihood.parameter_map.names:
        (low, high), value = likelihood_spec.parameter_ranges[name], header["params"].get(name)
        if value is None or (low == high and not np.isclose(value, low)):
            problem = f"lacks {name}" if value is None else f"has {name} = {value:g}, which this run fixes at {low:g}"
            raise InputError(f"{path} {problem}. {_REGENERATE_HINT}")
        params[name] = value
    try:
        cosmology = build_validated_cosmology(header["cosmology"], likelihood_spec.model)
    except InputError as error:
        raise InputError(f"{path}: {error} {_REGENERATE_HINT}") from None
    return ParameterPoint(cosmology, params), arrays["excess"]


def _describe_settings(likelihood_spec: LikelihoodSpec, likelihood: Likelihood) -> dict[str, list[str]]:
    """Return the settings that a file must match. Files store these strings, so they can't be reworded."""
    tracers = likelihood_spec.selection.tracers
    return {
        "tracers": [
            f"{name} ({' '.join(filter(None, [tracer.bias, tracer.kind]))})" for name, tracer in tracers.items()
        ],
        "spectra or cuts": [
            f"{spectrum.key} in {spectrum.size} bands from {spectrum.coordinate_name} = {spectrum.coordinate[0]:.5g} "
            f"to {spectrum.coordinate[-1]:.5g}"
            for spectrum in likelihood.data.spectra
        ],
        "options": [
            f"rsd: {str(likelihood_spec.options.rsd).lower()}",
            f"reference: {likelihood_spec.options.reference}",
        ],
    }


def _find_difference(entries: list[str], other_entries: list[str]) -> str:
    """Return the first of `entries` that `other_entries` lacks."""
    return next(
        (entry for entry in entries if entry not in other_entries),
        "none" if len(entries) < len(other_entries) else "another order",
    )


def _compute_fingerprints(likelihood: Likelihood) -> dict[str, NDArray]:
    """Return numbers that identify the windows and the tracers, and don't depend on the priors."""
    tracers = likelihood.data_vector_model.tracers
    sources = [tracer for tracer in tracers if len(tracer.z)]
    parts = {
        "windows": [
            spectrum.matrix @ np.transpose([spectrum.multipoles**0, spectrum.multipoles, np.cos(spectrum.multipoles)])
            for spectrum in likelihood.data.spectra
        ],
        "beams": [np.ravel(tracer.beam) for tracer in tracers if tracer.beam],
        "n(z)": [np.append(tracer.z, tracer.nz / np.trapezoid(tracer.nz, tracer.z)) for tracer in sources],
        "bias_tables": [np.interp(tracer.z, *tracer.bias_table) for tracer in sources if tracer.bias_table],
    }
    return {name: np.concatenate([[], *map(np.ravel, arrays)]) for name, arrays in parts.items()}
