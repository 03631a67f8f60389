"""Surrogate simulations (Bartlett et al. 2025): HMcode-2020's ratio to 1-loop spectra, with a finite box's noise."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline, make_smoothing_spline

from heft_likelihoods.core.batch import Item, Result, run_batch
from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.ratio import build_template
from heft_likelihoods.training.suite import Suite
from heft_likelihoods.training.teachers.boosts import BOOST_FUNCTIONS, BOOST_K, validate_hmcode_package
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra

SURROGATE_Z = np.geomspace(1, 4, 12) - 1
BIN_WIDTH = 0.01  # h/Mpc
SURROGATE_K = BIN_WIDTH * np.arange(5, 101)

_FIELDS = ("m", "cb")
_UNCUT_K = BIN_WIDTH * np.arange(1, 101)
# HMcode damps the acoustic peaks differently from simulations and 1-loop theory, so its ratio is smoothed over them.
_SPLINE_WEIGHTS = 1 + (_UNCUT_K / 0.35) ** 6
_SMOOTHING_SPLINE = make_smoothing_spline(np.sqrt(_UNCUT_K), np.eye(len(_UNCUT_K)), _SPLINE_WEIGHTS, lam=3e-4)
_SMOOTHING_MATRIX = _SMOOTHING_SPLINE(np.sqrt(SURROGATE_K))


def compute_sample_variance(k: NDArray, bin_width: NDArray | float, box_size: float) -> NDArray:
    """Compute the fractional error of P(k) for `bin_width` in h/Mpc and `box_size` in Mpc/h (eq. 4.1)."""
    return np.sqrt(2 / (box_size**3 * k**2 * bin_width / (2 * np.pi**2)))


def compute_control_variate_factor(k: NDArray, linear: NDArray) -> NDArray:
    """Compute the factor (..., k) by which Zel'dovich control variates multiply that error.

    It is √(1 + β² − 2βρ), with the fits of section 4.1 for β(k) and for the decorrelation scale of ρ(k).

    Args:
        k: Wavenumbers in h/Mpc.
        linear: Linear spectra in (Mpc/h)³, shape (..., `WAVENUMBERS`).
    """
    amplitude = CubicSpline(np.log(WAVENUMBERS), linear, axis=-1)(np.log([0.1]))
    rho = np.exp(-((k / (3.083 * (amplitude / 599.87) ** -0.502)) ** 2))
    beta = (1 - np.tanh((k - 0.618) / 0.167)) / 2
    return np.sqrt(1 + beta**2 - 2 * beta * rho)


def draw_noise(linear_cb: NDArray, box_size: float, rng: np.random.Generator) -> NDArray:
    """Draw fractional errors (simulation, `SURROGATE_Z`, `SURROGATE_K`), fully correlated between redshifts."""
    factor = compute_control_variate_factor(SURROGATE_K, linear_cb)
    sigma = compute_sample_variance(SURROGATE_K, BIN_WIDTH, box_size) * factor
    return sigma * rng.normal(size=(len(sigma), 1, len(SURROGATE_K)))


def compute_surrogate_simulation(cosmology: Cosmology, linear: NDArray, code: str = "own") -> Result:
    """Compute one noiseless surrogate simulation at `SURROGATE_Z` and `SURROGATE_K`.

    Args:
        cosmology: The cosmological parameters.
        linear: Linear spectra, shape (m and cb, `SURROGATE_Z`, `WAVENUMBERS`).
        code: The HMcode implementation, a key of `BOOST_FUNCTIONS`.

    Returns:
        `linear`, `one_loop` (z, pair, k), and `ln_ratio` (z, k) = ln(P_mm / P_1-loop).
    """
    one_loop = build_template(_FIELDS, SURROGATE_Z, _UNCUT_K, linear).one_loop
    p_hmcode = linear[0][:, np.isin(WAVENUMBERS, BOOST_K)] * BOOST_FUNCTIONS[code](cosmology, SURROGATE_Z, linear)
    ln_ratio = CubicSpline(np.log(BOOST_K), np.log(p_hmcode), axis=1)(np.log(_UNCUT_K)) - np.log(one_loop[:, 0])
    return {
        "linear": linear,
        "one_loop": one_loop[..., -len(SURROGATE_K) :],
        "ln_ratio": ln_ratio @ _SMOOTHING_MATRIX.T,
    }


def run_surrogate_batch(
    points: Sequence[Item], cache: str | Path | None = None, executor: Executor | None = None, code: str = "own"
) -> dict[int, Result]:
    """Compute the surrogate simulations at `points`, by index. CLASS runs outside the built-in emulator's bounds."""
    import_optional("velocileptors", "train")
    validate_hmcode_package(code)
    batch = run_batch(partial(_run_surrogate_job, code), points, f"stand_in-{code}", cache, executor)
    return batch.get_validated_results()


def build_surrogate_suite(
    points: Sequence[Item],
    box_size: float = 1000,
    seed: int = 0,
    cache: str | Path | None = None,
    executor: Executor | None = None,
    code: str = "own",
) -> Suite:
    """Build a suite of surrogate matter spectra at `points`, with the noise of `box_size` in Mpc/h."""
    runs = run_surrogate_batch(points, cache, executor, code)
    linear, one_loop, ln_ratio = (
        np.array([run[name] for run in runs.values()]) for name in ("linear", "one_loop", "ln_ratio")
    )
    ratio = np.exp(ln_ratio + draw_noise(linear[:, 1], box_size, np.random.default_rng(seed)))
    return Suite(
        params=np.array([[getattr(Cosmology(**points[i]), name) for name in PARAMETER_NAMES] for i in runs]),
        z=SURROGATE_Z,
        k=SURROGATE_K,
        fields=_FIELDS,
        filter="none",
        spectra=one_loop * ratio[:, :, None],
        k_linear=WAVENUMBERS,
        linear_m=linear[:, 0],
        linear_cb=linear[:, 1],
        source="the HMcode-2020 surrogate suite",
    )


def _run_surrogate_job(code: str, point: Item) -> Result:
    """Compute the linear spectra and the surrogate simulation at `point`."""
    cosmology = Cosmology(**point)
    return compute_surrogate_simulation(cosmology, compute_linear_spectra(cosmology, SURROGATE_Z, WAVENUMBERS), code)
