"""MontePython's CLASS instance: validation of its inputs, and conversion of its results.

Before each call of CLASS, MontePython's `Data.update_cosmo_arguments` rewrites some parameters by name.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import compute_s8
from heft_likelihoods.emulator.boltzmann_spectra import EXPANSION_Z, BoltzmannOutput

_SPEED_OF_LIGHT = 299792.458  # km/s
_CONVERSION_TOLERANCE = 1e-4  # relative; MontePython approximates the neutrino density by mnu / 93.14 eV

# Parameters that CLASS never receives with the meaning that they have in Cobaya.
_REASONS_BY_UNSUPPORTED_NAME = {
    "omega_m": "drops it before it calls CLASS. Use omega_cdm or Omega_m",
    "Omega_Lambda": "converts it to h, ignoring massive neutrinos. Use h, H0 or Omega_m",
    "Omega_L": "converts it to omega_cdm, ignoring massive neutrinos. Use omega_cdm or Omega_m",
    "f_cdi": "overwrites n_cdi with n_s. Remove it, or fix it under the run's params",
    "beta": "overwrites alpha with 2 * beta. Remove it, or fix it under the run's params",
}

# Conversions that are wrong when omega_b or omega_cdm has a scale other than 1, which MontePython applies twice.
_READERS_BY_CONVERTED_NAME: dict[str, Callable[[Any], float]] = {
    "Omega_m": lambda cosmo: cosmo.Omega_m(),
    "Omega_m_camb": lambda cosmo: cosmo.Omega_m(),
    "S_8": lambda cosmo: read_derived_parameters(cosmo)["S8"],
}

DERIVED_NAMES = ("sigma8", "S8", "omegam", "Omega_m", "H0", "h")
"""The keys of `read_derived_parameters`."""


def validate_class_names(names: Iterable[str]) -> None:
    """Reject any of the `cosmo` parameters `names` that MontePython drops or gives another meaning."""
    for name in names:
        if reason := _REASONS_BY_UNSUPPORTED_NAME.get(name):
            raise InputError(f"{name} can't be a 'cosmo' parameter: MontePython {reason}.")


def validate_class_values(cosmo: Any, arguments: Mapping[str, Any], values_by_name: Mapping[str, float]) -> None:
    """Reject a step at which CLASS did not receive the current value of a `cosmo` parameter.

    Args:
        cosmo: MontePython's `classy.Class`, computed at the current point.
        arguments: `data.cosmo_arguments`, after MontePython's conversions.
        values_by_name: The current value of each `cosmo` parameter, multiplied by its scale.
    """
    for name, expected in values_by_name.items():
        if name in arguments:
            if arguments[name] != expected:
                raise InputError(
                    f"MontePython replaced {name}={expected:.6g} by {arguments[name]}, converted from another 'cosmo' "
                    "parameter. Remove one of the two from the .param file."
                )
        elif name in _READERS_BY_CONVERTED_NAME:
            actual = _READERS_BY_CONVERTED_NAME[name](cosmo)
            if not math.isclose(actual, expected, rel_tol=_CONVERSION_TOLERANCE):
                raise InputError(
                    f"MontePython converted {name}={expected:.6g} to a cosmology with {name}={actual:.6g}. Give "
                    "omega_b and omega_cdm a scale of 1 in the .param file, or sample omega_cdm and sigma8."
                )


def read_derived_parameters(cosmo: Any) -> dict[str, float]:
    """Return the parameters `DERIVED_NAMES` of a computed `classy.Class`."""
    sigma8, omega_m, h = cosmo.sigma8(), cosmo.Omega_m(), cosmo.h()
    s8 = compute_s8(sigma8, omega_m)
    return {"sigma8": sigma8, "S8": s8, "omegam": omega_m, "Omega_m": omega_m, "H0": 100 * h, "h": h}


def read_class_output(cosmo: Any, arguments: Mapping[str, Any]) -> BoltzmannOutput:
    """Return the results that a `classy.Class` has computed from `arguments`, in h/Mpc and (Mpc/h)³."""
    h = cosmo.h()
    ombh2, omch2, omnuh2 = cosmo.Om_b(0.0) * h**2, cosmo.Om_cdm(0.0) * h**2, cosmo.Om_ncdm(0.0) * h**2
    total_power, k, z = cosmo.get_pk_and_k_and_z(nonlinear=False, only_clustering_species=False)
    cold_power, _, _ = cosmo.get_pk_and_k_and_z(nonlinear=False, only_clustering_species=omnuh2 > 0)
    linear_power = np.stack([total_power.T, cold_power.T])[:, ::-1] * h**3
    hubble = np.array([cosmo.Hubble(redshift) for redshift in EXPANSION_Z]) * _SPEED_OF_LIGHT
    w, wa = float(arguments.get("w0_fld", -1)), float(arguments.get("wa_fld", 0))
    return BoltzmannOutput(hubble, ombh2, omch2, omnuh2, w, wa, z[::-1], k / h, linear_power)
