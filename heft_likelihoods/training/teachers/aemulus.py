"""The built-in emulator's teacher: the Aemulus ν N-body emulator, extended to w0waCDM."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.inputs import evaluate_bounds
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.emulator.neural_emulator import FINE_Z
from heft_likelihoods.training.boxes import TIER_1, ParameterBounds
from heft_likelihoods.training.teachers.linear_theory import Lesson, TheorySpectra

CALIBRATION_BOUNDS: ParameterBounds = {**TIER_1, "mnu": (0.01, 0.47), "wa": (0.0, 0.0)}
"""The parameter bounds of the Aemulus ν networks."""

AEMULUS_KMAX, AEMULUS_ZMAX = 0.957, 3.0  # most spectra are discontinuous at k = 1 h/Mpc

_K_JOIN = 0.05  # below it the networks reproduce 1-loop theory, and at it they have a discontinuity of up to 2%
_SIGMA8_ZMAX = 2.0  # the σ8(z) network is biased at higher z
_EQUIVALENT_ZMAX, _MIN_SIGMA8 = 2.6, 0.18  # at earlier times the quadratic spectra have errors of tens of percent
_CLIPPING_K_RANGE = 0.11, 0.15  # the quadratic spectra in this range of k set the clipping limit below it
_SMOOTHING_KMAX, _SMOOTHING_WIDTH = 0.09, 0.15  # in h/Mpc and in ln k
_PAIRS = FieldPairs(FIELDS[:5])


class Aemulus:
    """The networks of DeRose et al. 2023 (arXiv:2303.09762). An instance is a `Teacher`.

    Args:
        path: An `.npz` file of the networks' weights.
        calibration_bounds: The parameter bounds within which the teacher evaluates the networks.
    """

    def __init__(self, path: str | Path, calibration_bounds: ParameterBounds = CALIBRATION_BOUNDS) -> None:
        self.path, self.calibration_bounds = Path(path).resolve(), calibration_bounds
        try:
            networks = _load_weights(self.path)
            k, _ = networks[""]["k"], networks["p14"]  # p14 is the last pair's network
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{path}: can't read the Aemulus ν weights ({error!r}).") from None
        self.k = k[k <= AEMULUS_KMAX]
        self.sha256 = hashlib.sha256(self.path.read_bytes()).hexdigest()

    def compute_sigma8(self, params: Mapping[str, ArrayLike], z: ArrayLike) -> NDArray:
        """Compute σ8(z) of linear total matter, which is the networks' time variable."""
        return _evaluate_network(_load_weights(self.path)["s8"], params, z)[..., 0]

    def compute_spectra(self, params: Mapping[str, ArrayLike], sigma8: ArrayLike) -> NDArray:
        """Compute the wCDM basis spectra, shape (`sigma8`, pair, `k`). `params` broadcast against `sigma8`."""
        spectra = []
        for index in range(len(_PAIRS.names)):
            weights = _load_weights(self.path)[f"p{index}"]
            scores = _evaluate_network(weights, params, sigma8)
            spectra.append(weights["fstd"] * np.sinh(scores @ weights["v"].T * weights["sigmas"] + weights["mean"]))
        return np.stack(spectra, axis=1)[..., : len(self.k)]

    def __call__(self, lesson: Lesson) -> NDArray:
        """Compute the spectra of each redshift's equivalent wCDM cosmology, times the response to the difference.

        The response is that of HMcode-2020, or of the squared linear spectrum for pairs that start at one loop.
        """
        equivalents = find_equivalent_cosmologies(lesson.universe, lesson.z, self.calibration_bounds)
        params = {
            name: np.array([getattr(theory.cosmology, name) for theory, _ in equivalents])
            for name in CALIBRATION_BOUNDS
        }
        network_sigma8 = self.compute_sigma8(params, [min(z, _SIGMA8_ZMAX) for _, z in equivalents])
        network_sigma8 *= [
            theory.compute_sigma8(z) / theory.compute_sigma8(min(z, _SIGMA8_ZMAX)) for theory, z in equivalents
        ]

        is_simulated = self.k > _K_JOIN
        k = lesson.k[lesson.k > _K_JOIN]
        spectra = self.compute_spectra(params, network_sigma8)[..., is_simulated]
        n_body = CubicSpline(np.log(self.k[is_simulated]), spectra, axis=-1)(np.log(k))
        responses = [
            _compute_response_spectra(theory, np.array([z for _, z in group]), k)
            for theory, group in groupby(equivalents, itemgetter(0))
        ]
        correction = n_body / np.concatenate(responses)
        # Where σ8(z) is below that of the equivalent cosmology, the non-linear correction is scaled down.
        equivalent_sigma8 = [theory.compute_sigma8(z) for theory, z in equivalents]
        sigma8_ratio = lesson.universe.compute_sigma8(lesson.z) / equivalent_sigma8
        correction[:, : _PAIRS.positive_count] **= (np.minimum(sigma8_ratio, 1) ** 2)[:, None, None]
        return _join_to_one_loop(lesson, correction * _compute_response_spectra(lesson.universe, lesson.z, k))


def find_equivalent_cosmologies(
    theory: TheorySpectra, z: NDArray, parameter_bounds: ParameterBounds
) -> list[tuple[TheorySpectra, float]]:
    """Find, for each of `z`, the equivalent wCDM cosmology within `parameter_bounds` and its equivalent redshift.

    Its w gives the same distance from z to last scattering, and its As the same σ8(z) (arXiv:2510.09503). Both are
    clipped to `parameter_bounds`; the redshift is then shifted to match σ8(z) as closely as possible.
    """
    cosmology, sigma8 = theory.cosmology, theory.compute_sigma8(z)
    if all(is_valid for *_, is_valid in evaluate_bounds(cosmology, parameter_bounds)):
        equivalents = [theory] * len(z)
    else:
        equivalents = []
        w_values = compute_equivalent_w(cosmology, z, parameter_bounds["w"])
        for redshift, target_sigma8, w in zip(z, sigma8, w_values, strict=True):
            trial = TheorySpectra(theory.model, _clip_cosmology(replace(cosmology, w=w), parameter_bounds))
            amplitude = trial.cosmology.As * (target_sigma8 / trial.compute_sigma8(redshift)) ** 2
            rescaled = _clip_cosmology(replace(trial.cosmology, As=amplitude), parameter_bounds)
            equivalents.append(TheorySpectra(theory.model, rescaled))
    z_grid = np.geomspace(1, 1 + _EQUIVALENT_ZMAX, 400) - 1
    equivalent_z = np.array(
        [
            np.interp(-target_sigma8, -equivalent.compute_sigma8(z_grid), z_grid)
            for equivalent, target_sigma8 in zip(equivalents, np.maximum(sigma8, _MIN_SIGMA8), strict=True)
        ]
    )
    return list(zip(equivalents, np.where(abs(equivalent_z - z) < 1e-5, z, equivalent_z), strict=True))


def compute_equivalent_w(cosmology: Cosmology, z: NDArray, w_range: tuple[float, float]) -> NDArray:
    """Compute the constant w with the same distance from each `z` to last scattering, clipped to `w_range`."""
    w_grid = np.linspace(*w_range, 16)
    w, wa = np.append(w_grid, cosmology.w), np.append(0 * w_grid, cosmology.wa)
    distances = _compute_distances_to_last_scattering(cosmology, w, wa)
    rows = -CubicSpline(np.log1p(FINE_Z), distances, axis=1)(np.log1p(z)).T
    return np.array([CubicSpline(row[:-1], w_grid)(row[-1].clip(row[0], row[-2])) for row in rows])


def _clip_cosmology(cosmology: Cosmology, parameter_bounds: ParameterBounds) -> Cosmology:
    """Clip each parameter of `cosmology` to `parameter_bounds`."""
    clipped_params = {
        name: float(np.clip(getattr(cosmology, name), *limits)) for name, limits in parameter_bounds.items()
    }
    return Cosmology(**clipped_params)


@compile_function
def _compute_distances_to_last_scattering(cosmology: Cosmology, w: Array, wa: Array) -> Array:
    """Compute the comoving distance from `FINE_Z` to last scattering for each (`w`, `wa`)."""
    backgrounds = jax.vmap(lambda w, wa: compute_background(replace(cosmology, w=w, wa=wa), FINE_Z))(w, wa)
    return backgrounds.chi_star[:, None] - backgrounds.chi  # type: ignore[index]


def _compute_response_spectra(theory: TheorySpectra, z: NDArray, k: NDArray) -> NDArray:
    """Compute, for each pair, a positive spectrum with a similar dependence on the cosmology."""
    matter = theory.compute_hmcode(z, k)[:, 2 - _PAIRS.count_field("m")]
    return np.where(_PAIRS.has_tree_level[:, None], matter, theory.compute_linear(z, k)[1][:, None] ** 2)


def _join_to_one_loop(lesson: Lesson, n_body: NDArray) -> NDArray:
    """Join 1-loop theory below `_K_JOIN` to `n_body` above it, smoothing the discontinuity over ±30% in k."""
    k, p_cb = lesson.k, lesson.linear_cb[:, None]
    excess = np.zeros_like(lesson.one_loop)
    excess[..., k > _K_JOIN] = (n_body - lesson.one_loop[..., k > _K_JOIN]) / p_cb[..., k > _K_JOIN]
    # The networks' quadratic spectra have spurious spikes just above `_K_JOIN`; the true excess increases with k.
    quadratic, (k_low, k_high) = excess[:, _PAIRS.positive_count :], _CLIPPING_K_RANGE
    limit = abs(quadratic[..., (k > k_low) & (k < k_high)]).max(-1, keepdims=True) * k / k_low
    quadratic[..., k < k_low] = quadratic.clip(-limit, limit)[..., k < k_low]
    taper = np.exp(-((k / _SMOOTHING_KMAX) ** 6))
    smoothed = gaussian_filter1d(excess, _SMOOTHING_WIDTH / np.log(k[1] / k[0]))
    return lesson.one_loop + p_cb * (taper * smoothed + (1 - taper) * excess)


@cache
def _load_weights(path: Path) -> dict[str, dict[str, NDArray]]:
    """Load each network's arrays by name. The wavenumbers are under the empty network name."""
    networks: dict[str, dict[str, NDArray]] = {}
    with np.load(path) as archive:
        for key, array in archive.items():
            network, _, name = key.partition("_") if "_" in key else ("", "", key)
            networks.setdefault(network, {})[name] = array.astype(float)
    return networks


def _evaluate_network(weights: Mapping[str, NDArray], params: Mapping[str, ArrayLike], time: ArrayLike) -> NDArray:
    """Evaluate one network. Its `time` variable is z for the σ8 network, and σ8(z) for the others."""
    columns = [params[name] for name in ("As", "ns", "H0", "w", "ombh2", "omch2")]
    inputs = np.stack(np.broadcast_arrays(*columns, np.log10(params["mnu"]), time), -1)
    x = (inputs - weights["param_mean"]) / weights["param_sigmas"]
    depth = sum(name.startswith("alphas") for name in weights)
    for layer in range(depth):
        alpha, beta = weights[f"alphas{layer}"], weights[f"betas{layer}"]
        y = x @ weights[f"W{layer}"] + weights[f"b{layer}"]
        x = y * (beta + (1 - beta) * expit(alpha * y))
    return (x @ weights[f"W{depth}"] + weights[f"b{depth}"]) * weights["pc_sigmas"] + weights["pc_mean"]
