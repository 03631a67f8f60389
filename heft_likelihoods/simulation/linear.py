"""Linear power spectra for the initial conditions and control variates of a simulation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import (
    TARGET_PARAMETERS,
    evaluate_bounds,
    format_parameter_bounds,
    resolve_cosmology,
    validate_cosmology_names,
)
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology
from heft_likelihoods.cosmology.variance import compute_sigma8_weights
from heft_likelihoods.emulator.neural_emulator import FINE_K
from heft_likelihoods.training.suite import PLAUSIBLE_RANGES
from heft_likelihoods.training.teachers.class_runs import CLASS_REDSHIFTS
from heft_likelihoods.training.teachers.hmcode import extrapolate_linear_spectra
from heft_likelihoods.training.teachers.linear_spectra import (
    compute_class_spectra,
    compute_linear_spectra,
    is_class_required,
)

__all__ = ["LinearSpectra", "linear_spectra", "planck_with"]

_PARAMETER_BOUNDS = PLAUSIBLE_RANGES | {"w + wa": (-8, -0.2), "omega_m": (0.02, 1)}


@dataclass(frozen=True, eq=False)
class LinearSpectra:
    """One cosmology's linear spectra of total matter and of cold matter plus baryons (cb).

    Attributes:
        cosmology: The cosmology.
        z: Tabulated redshifts, ascending from 0.
        k: Tabulated wavenumbers in h/Mpc.
        table: P_m and P_cb in (Mpc/h)³, shape (2, z_count, k_count).
    """

    cosmology: Cosmology
    z: NDArray
    k: NDArray
    table: NDArray

    def __call__(self, z: float, k: NDArray) -> NDArray:
        """Interpolate P_m and P_cb, shape (2, k_count), at redshift `z` and `k` in h/Mpc."""
        spectra_at_z = np.exp(CubicSpline(np.log1p(self.z), np.log(self.table), axis=1)(np.log1p(z)))
        return extrapolate_linear_spectra(self.k, spectra_at_z, float(self.cosmology.ns), k)

    def cold(self, z: float, k: NDArray) -> NDArray:
        """Interpolate P_cb in (Mpc/h)³ at redshift `z` and `k` in h/Mpc."""
        return self(z, k)[1]

    def compute_total_to_cold_ratio(self, z: float, k: NDArray) -> NDArray:
        """Compute δ_m / δ_cb at redshift `z` and `k` in h/Mpc."""
        return np.sqrt(np.divide(*self(z, k)))

    @property
    def sigma8(self) -> float:
        """σ8 of total matter at z = 0."""
        return float(np.sqrt(self(0, FINE_K)[0] @ compute_sigma8_weights(FINE_K)))


def linear_spectra(cosmology: Cosmology) -> LinearSpectra:
    """Compute the linear spectra with the built-in emulator within its parameter bounds, and with CLASS outside them.

    Raises:
        InputError: `cosmology` can't be simulated, or it requires CLASS and CLASS isn't installed.
    """
    validate_cosmology(cosmology)
    return LinearSpectra(cosmology, CLASS_REDSHIFTS, FINE_K, compute_linear_spectra(cosmology, CLASS_REDSHIFTS, FINE_K))


def compute_spectra_with_sigma8(cosmology: Cosmology, sigma8: float) -> LinearSpectra:
    """Compute the linear spectra with CLASS, and rescale them to `sigma8`.

    The priors of the mock catalogues extend beyond the emulator bounds.
    """
    table = compute_class_spectra(cosmology, CLASS_REDSHIFTS, FINE_K)
    unscaled = LinearSpectra(cosmology, CLASS_REDSHIFTS, FINE_K, table)
    scale = (sigma8 / unscaled.sigma8) ** 2
    return replace(unscaled, cosmology=replace(cosmology, As=cosmology.As * scale), table=unscaled.table * scale)


def validate_cosmology(cosmology: Cosmology) -> None:
    """Raise `InputError` if `cosmology` is outside `_PARAMETER_BOUNDS`, or requires CLASS and CLASS is missing."""
    for name, value, is_within_bounds in evaluate_bounds(cosmology, _PARAMETER_BOUNDS):
        if not is_within_bounds:
            raise InputError(
                f"{name} = {value:g} can't be simulated; expected {format_parameter_bounds(name, _PARAMETER_BOUNDS)}."
            )
    is_class_required(cosmology)


def planck_with(changes: Mapping[str, float]) -> Cosmology:
    """Build the Planck cosmology with some parameters overridden.

    Args:
        changes: Values by parameter name. Aliases such as `sigma8`, `omegam` and `h` are accepted.
    """
    overridden_names = {TARGET_PARAMETERS.get(name) for name in changes}
    planck_params = {name: value for name, value in get_parameters(PLANCK).items() if name not in overridden_names}
    params = planck_params | dict(changes)
    validate_cosmology_names(params)
    if not all(params.get(name, 1) > 0 for name in ("H0", "h", "sigma8")):
        raise InputError(f"H0, h and sigma8 must be positive; found {dict(changes)}.")
    cosmology = resolve_cosmology(params, lambda trial: linear_spectra(trial).sigma8)
    validate_cosmology(cosmology)
    return cosmology


def get_parameters(cosmology: Cosmology) -> dict[str, float]:
    """Return the parameters in `PARAMETER_NAMES`, by name."""
    return {name: float(value) for name, value in asdict(cosmology).items() if name in PARAMETER_NAMES}
