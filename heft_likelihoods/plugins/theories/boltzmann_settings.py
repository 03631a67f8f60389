"""Validation that the settings of Cobaya's `classy` and `camb` describe a model that the trained ratio covers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from cobaya.model import Model
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.background import MASSLESS_SPECIES_COUNT
from heft_likelihoods.cosmology.names import STANDARD_NAMES, get_standard_name
from heft_likelihoods.plugins.routing import read_input_values


class _RequiredValue(NamedTuple):
    """The only supported value of a setting, and the model extension that any other value implies."""

    extension: str
    value: float = 0
    tolerance: float = 1e-8


_N_EFF, _N_EFF_TOLERANCE = 3.044, 0.01
_REQUIRED_VALUES = {
    "omk": _RequiredValue("curvature"),
    "nrun": _RequiredValue("a running spectral index"),
    "nrunrun": _RequiredValue("a running spectral index"),
    "TCMB": _RequiredValue("another CMB temperature", value=2.7255, tolerance=0.005),
    "nnu": _RequiredValue("another N_eff", value=_N_EFF, tolerance=_N_EFF_TOLERANCE),
    "meffsterile": _RequiredValue("sterile neutrinos"),
}
_CAMB_DEFAULT_MNU = 0.06  # eV
_MASS_DEGENERACY_TOLERANCE = 1e-6  # eV
# Up to this mass in eV, one massive neutrino, as in Planck's baseline, is equivalent to three for the trained ratio.
MAX_SINGLE_NEUTRINO_MASS = 0.0601
_N_EFF_PER_MASSIVE_SPECIES = (_N_EFF - MASSLESS_SPECIES_COUNT) / 3


def standardise_setting(name: str) -> str:
    """Return the standard name of a Boltzmann code's setting. CLASS reads `N_eff` as `N_ur`, not as the total."""
    return "N_ur" if name == "N_eff" else get_standard_name(name)


def validate_run_extensions(theory_name: str, values: Mapping[str, float]) -> None:
    """Apply `validate_no_extensions` to a run's inputs, whichever component takes them. A varying one is NaN."""
    standard_names = {alias: name for alias, name in STANDARD_NAMES.items() if name in (*_REQUIRED_VALUES, "w", "wa")}
    fixed_settings = {standard_names.get(name, name): value for name, value in values.items() if not np.isnan(value)}
    standard_names["N_ur"] = "nnu"  # whose fixed value depends on the number of massive species
    varying_names = {standard_names.get(name, name): name for name, value in values.items() if np.isnan(value)}
    validate_no_extensions(theory_name, fixed_settings, varying_names)


def read_solver_settings(model: Model, solver: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the fixed settings of the run's Boltzmann code, and the run's name for each varying one.

    Settings are keyed by CAMB's name where there is one.
    """
    values, fixed_settings, varying_names = read_input_values(model), {}, {}
    for name in solver.get_attr_list_with_helpers("input_params"):
        key = standardise_setting(solver.translate_param(name))
        if np.isnan(values[name]):
            varying_names[key] = name
        else:
            fixed_settings[key] = values[name]
    # Cobaya moves CAMB's primordial settings out of the component's `extra_args`.
    extra_args = {**(model.info()["theory"][solver.get_name()].get("extra_args") or {}), **solver.extra_args}
    return fixed_settings | {standardise_setting(name): value for name, value in extra_args.items()}, varying_names


def validate_no_extensions(
    theory_name: str, fixed_settings: Mapping[str, Any], varying_names: Mapping[str, str]
) -> None:
    """Reject curvature, running, extra species and another CMB temperature."""
    for name, (extension, expected, tolerance) in _REQUIRED_VALUES.items():
        if name in varying_names or abs(float(fixed_settings.get(name, expected)) - expected) > tolerance:
            setting = f"{varying_names[name]} varies" if name in varying_names else f"{name} = {fixed_settings[name]}"
            raise InputError(
                f"{theory_name}: {setting}, but the spectra model doesn't cover {extension}. Fix it at {expected}."
            )


def validate_solver_settings(code: str, fixed_settings: Mapping[str, Any], varying_names: Mapping[str, str]) -> None:
    """Reject any model except flat w0waCDM with a power-law spectrum and three degenerate neutrinos."""
    validate_no_extensions(code, fixed_settings, varying_names)
    if (
        code == "classy"
        and {"w", "wa"} & {*fixed_settings, *varying_names}
        and not {"Omega_Lambda", "Omega_fld"} & set(fixed_settings)
    ):
        raise InputError(
            "classy reads w and wa only without a cosmological constant. Set `Omega_Lambda: 0` in extra_args."
        )
    if code == "camb":
        _validate_camb_neutrinos(fixed_settings, varying_names)
    else:
        _validate_class_neutrinos(fixed_settings, varying_names)


def _validate_camb_neutrinos(fixed_settings: Mapping[str, Any], varying_names: Collection[str]) -> None:
    massive_count = fixed_settings.get("num_massive_neutrinos", 1)
    hierarchy = fixed_settings.get("neutrino_hierarchy", "degenerate")
    if (massive_count, hierarchy) == (3, "degenerate"):
        return
    max_mass = MAX_SINGLE_NEUTRINO_MASS if (massive_count, hierarchy) == (1, "degenerate") else 0
    if {"mnu", "omnuh2_active"} & set(varying_names) or fixed_settings.get("mnu", _CAMB_DEFAULT_MNU) > max_mass:
        raise InputError(
            f"camb has {massive_count} massive neutrinos ({hierarchy}), but the trained ratio is for three degenerate "
            "ones. Set `extra_args: {num_massive_neutrinos: 3}`, with no other hierarchy."
        )


def _validate_class_neutrinos(fixed_settings: Mapping[str, Any], varying_names: Collection[str]) -> None:
    advice = (
        f"Set `extra_args: {{N_ncdm: 1, deg_ncdm: 3, N_ur: {MASSLESS_SPECIES_COUNT}}}`; m_ncdm is a third of the sum."
    )
    if name := min({"N_ur", "deg_ncdm", "T_ncdm"} & set(varying_names), default=None):
        raise InputError(f"classy: {name} varies, but the trained ratio doesn't cover another N_eff. {advice}")
    species_count = int(fixed_settings.get("N_ncdm", 0))
    massive_count = (
        float(_parse_species_values(fixed_settings.get("deg_ncdm", species_count)).sum()) if species_count else 0.0
    )
    masses = _parse_species_values(fixed_settings.get("m_ncdm", 0))
    is_minimal = massive_count == 1 and 0 < masses.max() <= MAX_SINGLE_NEUTRINO_MASS and "m_ncdm" not in varying_names
    if not (massive_count in (0, 3) or is_minimal) or np.ptp(masses) > _MASS_DEGENERACY_TOLERANCE:
        description = "neutrinos of unequal mass" if massive_count == 3 else f"{massive_count:g} massive neutrinos"
        raise InputError(f"classy has {description}, but the trained ratio is for three degenerate ones. {advice}")
    massless_n_eff = float(fixed_settings.get("N_ur", _N_EFF))
    n_eff = float(fixed_settings.get("nnu", massless_n_eff + massive_count * _N_EFF_PER_MASSIVE_SPECIES))
    if abs(n_eff - _N_EFF) > _N_EFF_TOLERANCE:
        raise InputError(f"classy has N_eff = {n_eff:.4g}, but the trained ratio is for {_N_EFF}. {advice}")


def _parse_species_values(setting: Any) -> NDArray:
    """Parse a setting of CLASS that may list one number for each species."""
    return np.array(str(setting).strip("[]()").split(","), dtype=float)
