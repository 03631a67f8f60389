"""Linear spectra of any cosmology: the built-in emulator's within its bounds, and CLASS's beyond them."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.batch import Result
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.cosmology.inputs import evaluate_bounds, format_parameter_bounds
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.teachers.class_runs import CLASS_REDSHIFTS, run_class
from heft_likelihoods.training.teachers.hmcode import extrapolate_linear_spectra

_load_built_in_emulator = cache(load_emulator)


def compute_linear_spectra(cosmology: Cosmology, z: NDArray, k: NDArray) -> NDArray:
    """Return the spectra of total and of cold matter in (Mpc/h)³ at `k` in h/Mpc, shape (2, len(z), len(k))."""
    if is_class_required(cosmology):
        return compute_class_spectra(cosmology, z, k)
    return _compile_emulator(tuple(z.tolist()), tuple(k.tolist()))(cosmology)


def compute_class_spectra(cosmology: Cosmology, z: NDArray, k: NDArray) -> NDArray:
    """Return `compute_linear_spectra` from a run of CLASS."""
    run = run_class({name: float(getattr(cosmology, name)) for name in PARAMETER_NAMES})
    return interpolate_class_spectra(run, float(cosmology.ns), z, k)


def interpolate_class_spectra(run: Result, ns: float, z: NDArray, k: NDArray) -> NDArray:
    """Return `compute_linear_spectra` from a result of `run_class` with the spectral index `ns`."""
    spectra = extrapolate_linear_spectra(run["k"], np.stack([run["linear_m"], run["linear_cb"]]), ns, k)
    return np.exp(CubicSpline(np.log1p(CLASS_REDSHIFTS), np.log(spectra), axis=1)(np.log1p(z)))


def is_class_required(cosmology: Cosmology) -> bool:
    """Return whether `cosmology` is outside the bounds of the emulator's linear spectra.

    Raises:
        InputError: If it is, and classy is not installed.
    """
    # The linear model is exact in the amplitude and the tilt.
    linear_bounds = {name: limits for name, limits in _load_built_in_emulator().box.items() if name not in ("As", "ns")}
    for name, value, is_within_bounds in evaluate_bounds(cosmology, linear_bounds):
        if not is_within_bounds:
            try:
                import_optional("classy", "train")
            except InputError as error:
                raise InputError(
                    f"{name} = {value:g} is outside the bounds of the built-in linear spectra, "
                    f"{format_parameter_bounds(name, linear_bounds)}. {error}"
                ) from None
            return True
    return False


@cache
def _compile_emulator(z: tuple[float, ...], k: tuple[float, ...]) -> Callable[[Cosmology], NDArray]:
    """Return the emulator's linear spectra on one grid, as a function of the cosmology."""
    model = _load_built_in_emulator().linear
    return compile_function(lambda cosmology: model.compute_spectra(cosmology, np.array(z), np.array(k)))
