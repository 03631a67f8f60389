"""Blinding after Muir et al. 2020 (arXiv:1911.05929): the data are shifted by t(hidden cosmology) − t(reference)."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

import numpy as np

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.inputs import evaluate_bounds, format_parameter_bounds, resolve_cosmology
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.dataset_builder import has_unusual_windows
from heft_likelihoods.data.windows import find_window_mismatch
from heft_likelihoods.likelihood.assembly import predict_data_vector
from heft_likelihoods.likelihood.config import SpectrumOptions
from heft_likelihoods.likelihood.instrument import apply_instrument_response
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.workflows.blind.encryption import derive_key

DEFAULT_WIDTHS = {"omegam": 0.03, "sigma8": 0.05}
"""The maximum difference between the hidden cosmology and the reference, by parameter."""
_SHIFTABLE_PARAMETERS = ("omegam", "sigma8", "H0", "ns", "w", "wa")


def draw_hidden_cosmology(
    reference: Cosmology, model: SpectraModel, widths: Mapping[str, float], passphrase: str
) -> Cosmology:
    """Draw a cosmology uniformly within `widths` of `reference`, seeded by `passphrase`."""
    if unknown_names := set(widths) - set(_SHIFTABLE_PARAMETERS):
        name = min(unknown_names)
        raise InputError(f"--width: {name!r} can't be shifted. {format_suggestion(name, _SHIFTABLE_PARAMETERS)}")
    if not any(widths.values()):
        raise InputError("--width: every width is 0, so the data would not be blinded.")
    compute_sigma8 = compile_function(lambda cosmology: model.compute_sigma8(cosmology), call_count="few")
    reference_values = {name: getattr(reference, name) for name in ("H0", "ombh2", "ns", "mnu", "w", "wa")}
    reference_values |= {"omegam": reference.omega_m, "sigma8": float(compute_sigma8(reference))}

    def shift_cosmology(fractions: Mapping[str, float]) -> Cosmology:
        shifted_values = {
            name: reference_values[name] + fraction * widths[name] for name, fraction in fractions.items()
        }
        return resolve_cosmology(reference_values | shifted_values, lambda cosmology: float(compute_sigma8(cosmology)))

    # Every corner is checked, so that the error is independent of the draw.
    for corner in product((-1, 1), repeat=len(widths)):
        corner_cosmology = shift_cosmology(dict(zip(widths, corner, strict=True)))
        for name, _, is_within_bounds in evaluate_bounds(corner_cosmology, model.box):
            if not is_within_bounds:
                raise InputError(
                    "The hidden cosmology could be outside the theory's bounds, "
                    f"{format_parameter_bounds(name, model.box)}. "
                    f"Set a smaller --width than {', '.join(f'{key}={width:g}' for key, width in widths.items())}."
                )
    draws = np.frombuffer(derive_key(passphrase, b"hidden cosmology"), "<u8") / 2.0**63 - 1
    return shift_cosmology({name: float(draws[_SHIFTABLE_PARAMETERS.index(name)]) for name in widths})


def compute_blinding_shift(
    spec: LikelihoodSpec, data: Dataset, reference: ParameterPoint, hidden_cosmology: Cosmology
) -> Dataset:
    """Return a data set whose values are the shift of every band power that `spec` can model, ignoring scale cuts.

    Spectra that the run doesn't select are included if it has both their tracers and their windows are normalised.
    """
    selection = spec.selection
    is_modelled = [
        spectrum.key in selection.spectra
        or (set(spectrum.tracers) <= set(selection.tracers) and _has_standard_windows(spectrum))
        for spectrum in data.spectra
    ]
    is_finite = [np.isfinite(spectrum.weights).all(axis=1) for spectrum in data.spectra]
    data = data.select_points(
        np.concatenate([mask & is_selected for mask, is_selected in zip(is_finite, is_modelled, strict=True)])
    )
    spectra = {spectrum.key: SpectrumOptions(tracers=spectrum.tracers) for spectrum in data.spectra}
    data = apply_instrument_response(data, replace(selection, spectra=spectra | dict(selection.spectra)))
    data_vector_model, parameter_map = spec.build_models(data.tracers, data.spectra)
    reference_theory, hidden_theory = (
        predict_data_vector(data_vector_model, parameter_map, spec.model, point)
        for point in (reference, replace(reference, cosmology=hidden_cosmology))
    )
    return replace(data, values=hidden_theory - reference_theory)


def _has_standard_windows(spectrum: BandPowers) -> bool:
    return not (has_unusual_windows(spectrum) or find_window_mismatch(spectrum))
