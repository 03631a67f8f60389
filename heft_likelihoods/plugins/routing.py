"""Routing of each cosmological parameter of a run to the theory that must use it."""

from collections.abc import Collection, Mapping

import numpy as np
from cobaya.model import Model
from cobaya.theories.classy import classy
from cobaya.theories.cosmo.boltzmannbase import BoltzmannBase

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import TARGET_PARAMETERS
from heft_likelihoods.cosmology.parameters import PARAMETER_DEFAULTS
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.inference.parameters import get_argument_names

# The parameter of `Cosmology` that each Boltzmann-code name sets, beyond those of `TARGET_PARAMETERS`.
_TARGETS_BY_NAME = TARGET_PARAMETERS | {
    **dict.fromkeys(("cosmomc_theta", "thetastar", "theta_s_100", "100*theta_s"), "H0"),
    "omegabh2": "ombh2",
    **dict.fromkeys(("omegach2", "omegac", "omega_m"), "omch2"),
    **dict.fromkeys(("Omega_ncdm", "omega_ncdm", "omnuh2_active"), "mnu"),
    **dict.fromkeys(("S8", "S_8"), "As"),
}
_CLASS_NAMES = {
    *("h", "H0", "theta_s_100", "100*theta_s", "omega_b", "Omega_b", "omega_cdm", "Omega_cdm", "omega_m", "Omega_m"),
    *("A_s", "ln10^{10}A_s", "ln_A_s_1e10", "sigma8", "S8", "n_s", "alpha_s", "beta_s", "r", "n_t"),
    *("m_ncdm", "Omega_ncdm", "omega_ncdm", "N_ur", "Neff", "deg_ncdm", "T_ncdm", "T_cmb"),
    *("w0_fld", "wa_fld", "Omega_k", "tau_reio", "z_reio", "YHe"),
}
_EQUIVALENT_NAMES = {"z_reio": "tau_reio", "zrei": "tau_reio", "tau": "tau_reio", "N_ur": "nnu", "Neff": "nnu"}


def read_input_values(model: Model) -> dict[str, float]:
    """Return the value of each input parameter of `model`, or NaN for one that varies.

    The derived parameters of a chain under `post`, which Cobaya declares as NaN constants, are left out.
    """
    constants = model.parameterization.constant_params()
    names = model.parameterization.input_params()
    return {name: constants.get(name, np.nan) for name in names if not np.isnan(constants.get(name, 0.0))}


def is_post_processing(model: Model) -> bool:
    """Return whether `model` has the likelihood `one` beside others, as every model of Cobaya's `post` does."""
    return "one" in model.likelihood and len(model.likelihood) > 1


def find_boltzmann_codes(model: Model) -> list[BoltzmannBase]:
    """Return the run's CAMB and CLASS components, regardless of their names in the run."""
    return [
        theory
        for theory in model.theory.values()
        if isinstance(theory, BoltzmannBase) and not hasattr(theory, "get_heft_tables")
    ]


def route_parameters_to_class(model: Model, extra_names: Collection[str] = ()) -> bool:
    """Add to CLASS's inputs the CLASS parameters that other components claimed, and return whether there were any.

    Cobaya passes an agnostic theory, such as CLASS, only the parameters that no other component takes. Every such
    theory gets `extra_names`. After a change, the caller must have Cobaya resolve the dependencies again, with
    `model.add_requirements({})`.
    """
    has_changed = False
    # A function of other parameters comes last, in case it only restates them for another component.
    names = sorted(read_input_values(model), key=model.parameterization.input_dependencies.__contains__)
    for theory in (theory for theory in model.theory.values() if theory.get_allow_agnostic()):
        translate_name = theory.translate_param if isinstance(theory, classy) else str
        class_names = _CLASS_NAMES if isinstance(theory, classy) else ()
        for name in names:
            received_names = (*theory.input_params, *(getattr(theory, "extra_args", None) or ()))
            determined_targets = {_get_target(translate_name(key)) for key in received_names}
            is_determined = _get_target(translate_name(name)) in determined_targets
            is_claimed = any(name in component.input_params for component in model.components)
            if is_claimed and not is_determined and (translate_name(name) in class_names or name in extra_names):
                theory.input_params = [*theory.input_params, name]
                has_changed = True
    return has_changed


def validate_routing(
    model: Model, theory_name: str, received_names: Collection[str], defaults: Mapping[str, float]
) -> None:
    """Raise `InputError` for a cosmological parameter that the theory would replace by its default.

    Args:
        model: Cobaya's model of the run.
        theory_name: The theory's name in messages.
        received_names: The names of the theory's inputs and settings.
        defaults: The theory's defaults for `mnu`, `w` and `wa`, where they differ from the package's.
    """
    determined_targets = set(map(_get_target, received_names))
    values = read_input_values(model)
    for name, function in read_parameters(model).derived.items():
        target = _TARGETS_BY_NAME.get(name)
        is_defaulted = target in PARAMETER_DEFAULTS and target not in determined_targets and name not in values
        if is_defaulted and callable(function) and set(get_argument_names(function)) <= values.keys():
            raise InputError(
                f"params.{name} is `derived`, so it is only an output and {theory_name} would use its default "
                f"{target}. Write `value` for `derived`, or rename it."
            )
    for name, value in values.items():
        target = _TARGETS_BY_NAME.get(name)
        if target and target not in determined_targets and value != {**PARAMETER_DEFAULTS, **defaults}.get(target):
            raise InputError(
                f"params.{name} doesn't reach {theory_name}, which would use its default {target}. "
                f"Use a name that {theory_name} takes, without `drop`, and list it in any `input_params`."
            )


def _get_target(name: str) -> str:
    """Return a key that all names for the same physical parameter share."""
    return _TARGETS_BY_NAME.get(name) or _EQUIVALENT_NAMES.get(name, name)
