"""Conversion of users' parameters to a `Cosmology`, for floats and for traced arrays."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.names import list_aliases
from heft_likelihoods.cosmology.parameters import (
    NEUTRINO_MASS_PER_DENSITY,
    PARAMETER_DEFAULTS,
    PARAMETER_NAMES,
    PLANCK,
    Cosmology,
    Scalar,
)
from heft_likelihoods.cosmology.power_spectra import SpectraModel

_BOUND_TOLERANCE = 1e-9  # relative; accepts a value on a bound after the rounding of a conversion

# Names that determine a field of `Cosmology` independently of the others: name → (field, conversion).
DIRECT_CONVERSIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **{alias: (name, lambda x: x) for name in PARAMETER_NAMES for alias in list_aliases(name)},
    "h": ("H0", lambda x: 100 * x),
    "ln10^{10}A_s": ("As", lambda x: 1e-10 * np.e**x),
    "ln_A_s_1e10": ("As", lambda x: 1e-10 * np.e**x),
    "m_ncdm": ("mnu", lambda x: 3 * x),  # the mass of each of the three species
}
# Names whose conversion depends on other parameters: name → field of `Cosmology`.
_DEPENDENT_TARGETS = {
    **dict.fromkeys(list_aliases("omegab"), "ombh2"),
    **dict.fromkeys(["Omega_cdm", *list_aliases("omegam")], "omch2"),
    "sigma8": "As",
}
TARGET_PARAMETERS = {name: target for name, (target, _) in DIRECT_CONVERSIONS.items()} | _DEPENDENT_TARGETS
"""Every accepted name, and the parameter of `Cosmology` that it determines."""
SPECIES_NAMES = ("N_ncdm", "deg_ncdm")
"""CLASS's names for the number of massive neutrino species, which is their product."""
COSMOLOGY_NAMES = (*TARGET_PARAMETERS, *SPECIES_NAMES)


def validate_cosmology_names(names: Collection[str]) -> None:
    """Raise `InputError` unless `names` determine each parameter exactly once."""
    for name in names:
        if name not in COSMOLOGY_NAMES:
            raise InputError(f"{name!r} is not a cosmological parameter. {format_suggestion(name, TARGET_PARAMETERS)}")
    for target in PARAMETER_NAMES:
        matching_names = [name for name in names if TARGET_PARAMETERS.get(name) == target]
        if len(matching_names) > 1:
            raise InputError(f"{' and '.join(matching_names)} both set {target}. Give only one of them.")
        if not matching_names and target not in PARAMETER_DEFAULTS:
            accepted_names = [name for name in TARGET_PARAMETERS if TARGET_PARAMETERS[name] == target]
            raise InputError(f"The cosmology lacks {target}. Give one of: {', '.join(accepted_names)}.")


def validate_neutrino_species(params: Mapping[str, float]) -> None:
    """Raise `InputError` if `params` has m_ncdm without three species. A sampled parameter is NaN."""
    counts = [params[name] for name in SPECIES_NAMES if name in params]
    if (counts or params.get("m_ncdm", 0) != 0) and np.prod(counts) != 3:
        raise InputError(
            "m_ncdm is the mass of one neutrino species, and the theory has three of equal mass. Give their total mass "
            "as mnu, or state `deg_ncdm: 3` beside m_ncdm."
        )


def resolve_cosmology(params: Mapping[str, Scalar], compute_sigma8: Callable[[Cosmology], Scalar]) -> Cosmology:
    """Convert parameters under any accepted names to a `Cosmology`.

    Args:
        params: Values whose names have passed `validate_cosmology_names`.
        compute_sigma8: The theory's σ8, called only if `params` has "sigma8".
    """
    values: dict[str, Any] = {"As": PLANCK.As, **PARAMETER_DEFAULTS}
    values |= {
        DIRECT_CONVERSIONS[name][0]: DIRECT_CONVERSIONS[name][1](value)
        for name, value in params.items()
        if name in DIRECT_CONVERSIONS
    }
    h2 = (values["H0"] / 100) ** 2
    for name in (*list_aliases("omegab"), "Omega_cdm"):
        if name in params:
            values[TARGET_PARAMETERS[name]] = params[name] * h2
    for name in list_aliases("omegam"):
        if name in params:
            values["omch2"] = params[name] * h2 - values["ombh2"] - values["mnu"] / NEUTRINO_MASS_PER_DENSITY
    cosmology = Cosmology(**values)
    if "sigma8" not in params:
        return cosmology
    # The sign is kept, so that a negative σ8 violates the bounds on As.
    ratio = params["sigma8"] / compute_sigma8(cosmology)
    return replace(cosmology, As=cosmology.As * ratio**2 * (2 * (ratio > 0) - 1))


def evaluate_bounds(
    cosmology: Cosmology, parameter_bounds: Mapping[str, tuple[float, float]]
) -> Iterator[tuple[str, Scalar, Array | bool]]:
    """Yield each bounded quantity's name and value, and whether it is within `parameter_bounds`."""
    for name, (lower, upper) in parameter_bounds.items():
        value = cosmology.w + cosmology.wa if name == "w + wa" else getattr(cosmology, name)
        min_value, max_value = lower - _BOUND_TOLERANCE * abs(lower), upper + _BOUND_TOLERANCE * abs(upper)
        yield name, value, (value >= min_value) & (value <= max_value)


def build_validated_cosmology(
    params: Mapping[str, float], model: SpectraModel, compute_sigma8: Callable[[Cosmology], Scalar] | None = None
) -> Cosmology:
    """Validate a user's parameters and convert them to a `Cosmology`.

    Args:
        params: Values under any accepted names.
        model: The theory whose bounds apply.
        compute_sigma8: The model's σ8, already compiled, which saves a compilation per call.

    Raises:
        InputError: If the names are invalid, or a value is outside the model's bounds.
    """
    validate_cosmology_names(params)
    validate_neutrino_species(params)
    evaluate_sigma8 = compute_sigma8 or compile_function(
        lambda cosmology: model.compute_sigma8(cosmology), call_count="few"
    )
    cosmology = resolve_cosmology(
        {name: float(value) for name, value in params.items()}, lambda trial: float(evaluate_sigma8(trial))
    )
    for name, value, is_within_bounds in evaluate_bounds(cosmology, model.box):
        if not is_within_bounds:
            raise InputError(
                f"{name} = {value:g} lies outside the theory's bounds, {format_parameter_bounds(name, model.box)}."
            )
    return cosmology


def format_parameter_bounds(name: str, parameter_bounds: Mapping[str, tuple[float, float]]) -> str:
    """Return the bounds on `name` as an inequality."""
    return f"{parameter_bounds[name][0]:g} <= {name} <= {parameter_bounds[name][1]:g}"


def clip_planck_to_bounds(parameter_bounds: Mapping[str, tuple[float, float]]) -> Cosmology:
    """Return the Planck cosmology, clipped to `parameter_bounds`."""
    clipped_values: dict[str, Any] = {
        name: float(np.clip(getattr(PLANCK, name), *parameter_bounds[name]))
        for name in PARAMETER_NAMES
        if name in parameter_bounds
    }
    return replace(PLANCK, **clipped_values)
