"""The HMcode-2020 boost, P_mm / P_linear, from this package's implementation or from one of three public codes.

Each function takes ascending `z` and `linear` (m and cb, z, `WAVENUMBERS`), and returns the shape (z, `BOOST_K`).
CAMB and CLASS recompute the linear spectra, which cancel in the boost.
"""

from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.cosmology.variance import compute_sigma8_weights
from heft_likelihoods.likelihood.limber_correction.camb_counts import build_camb_parameters
from heft_likelihoods.training.teachers.class_runs import build_class_parameters
from heft_likelihoods.training.teachers.hmcode import compute_hmcode_spectrum

BoostFunction = Callable[[Cosmology, NDArray, NDArray], NDArray]

BOOST_K = WAVENUMBERS[(WAVENUMBERS > 5e-3) & (WAVENUMBERS < 2)]

_BOOST_MASK = np.isin(WAVENUMBERS, BOOST_K)
_CAMB_KMAX = 10.0  # 1/Mpc; HMcode extrapolates the linear spectrum beyond it
# CLASS's HMcode fails if the non-linear scale exceeds P_k_max, which here is for σ8(z) below about 0.2.
_CLASS_HMCODE_SETTINGS = {"non_linear": "hmcode", "hmcode_version": "2020", "P_k_max_1/Mpc": 50}


def compute_built_in_boost(cosmology: Cosmology, z: NDArray, linear: NDArray) -> NDArray:
    """Compute the boost with `compute_hmcode_spectrum`."""
    return (compute_hmcode_spectrum(cosmology, z, WAVENUMBERS, *linear) / linear[0])[:, _BOOST_MASK]


def compute_camb_boost(cosmology: Cosmology, z: NDArray, linear: NDArray, version: str = "mead2020") -> NDArray:
    """Compute the boost with CAMB, whose `halofit_version` is `version`."""
    params = build_camb_parameters(cosmology)
    params.WantCls = False
    params.NonLinearModel.set_params(version)
    params.set_matter_power(z[::-1], _CAMB_KMAX, nonlinear=True, silent=True)
    get_interpolator = import_optional("camb", "train").get_results(params).get_matter_power_interpolator
    return get_interpolator(nonlinear=True).P(z, BOOST_K) / get_interpolator(nonlinear=False).P(z, BOOST_K)


def compute_class_boost(cosmology: Cosmology, z: NDArray, linear: NDArray) -> NDArray:
    """Compute the boost with CLASS."""
    solver = import_optional("classy", "train").Class()
    solver.set(build_class_parameters(cosmology) | {"output": "mPk", "z_max_pk": z[-1] + 0.5} | _CLASS_HMCODE_SETTINGS)
    solver.compute()
    nonlinear, class_linear = (
        solver.get_pk_all(BOOST_K * cosmology.h, z, pk_output=kind) for kind in ("non_linear", "linear")
    )
    return nonlinear / class_linear


def compute_pyhmcode_boost(cosmology: Cosmology, z: NDArray, linear: NDArray) -> NDArray:
    """Compute the boost with pyhmcode, the wrapper of the Fortran code of Mead et al. 2021."""
    import pyhmcode

    params = pyhmcode.Cosmology()
    params.om_m, params.om_b, params.m_nu = cosmology.omega_m, cosmology.ombh2 / cosmology.h**2, cosmology.mnu
    params.h, params.ns = cosmology.h, cosmology.ns
    params.sig8 = np.sqrt(linear[0, 0] @ compute_sigma8_weights(WAVENUMBERS))
    params.iw, params.w, params.wa = pyhmcode.cosmology_functions.iw_waCDM, cosmology.w, cosmology.wa
    params.om_v, params.om_w = 0.0, 1 - cosmology.omega_m
    params.set_linear_power_spectrum(WAVENUMBERS, z, linear[0])
    nonlinear = pyhmcode.calculate_nonlinear_power_spectrum(params, pyhmcode.Halomodel(pyhmcode.HMcode2020))
    return (nonlinear / linear[0])[:, _BOOST_MASK]


BOOST_FUNCTIONS: dict[str, BoostFunction] = {
    "own": compute_built_in_boost,
    "camb": compute_camb_boost,
    "class": compute_class_boost,
    "pyhmcode": compute_pyhmcode_boost,
}


def validate_hmcode_package(name: str) -> None:
    """Raise an `InputError` if the package for the key `name` of `BOOST_FUNCTIONS` is not installed."""
    if name == "pyhmcode" and not find_spec("pyhmcode"):
        raise InputError(
            "--hmcode pyhmcode: the package is not installed. See docs/guides/budget.md for build instructions."
        )
    if name in ("camb", "class"):
        import_optional({"camb": "camb", "class": "classy"}[name], "train")
