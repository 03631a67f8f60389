"""Distillation of a teacher's spectra, and of linear theory, into a neural `Emulator`."""

import hashlib
import pickle
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.batch import Item, Result, run_batch
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS, K_MIN
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.emulator.linear import LinearModel
from heft_likelihoods.emulator.network import X_GRID, Z_NODES
from heft_likelihoods.emulator.neural_emulator import (
    FINE_Z,
    NONLINEAR_NODE_COUNT,
    Emulator,
    compute_cb_variance,
    compute_nonlinear_features,
)
from heft_likelihoods.training.boxes import ParameterBounds, is_within_bounds
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.fits.linear import fit_linear_model
from heft_likelihoods.training.fits.network import Architecture, fit_network
from heft_likelihoods.training.teachers.linear_theory import Lesson, Teacher, TheorySpectra

__all__ = ["EFFORTS", "Effort", "distil", "linear_model_for"]

_NONLINEAR_Z = Z_NODES[:NONLINEAR_NODE_COUNT]
_MIN_KMAX, _MAX_KMAX = 0.1, 10  # h/Mpc
_SLOPE_WINDOW = 0.12  # the interval of ln k below kmax in which the slope of a channel is fitted
_TAIL_WIDTH = 0.25  # the interval of ln k above kmax in which that slope decays
_MATTER_WEIGHT = 1.7  # P_mm is used alone, whereas the errors of the other pairs partly cancel in a galaxy spectrum


@dataclass(frozen=True)
class Effort:
    """The sizes of the training sets and of the networks.

    Attributes:
        class_runs: The number of cosmologies at which CLASS is run.
        lessons: The number of cosmologies at which the teacher is evaluated.
        linear: The network that is fitted to CLASS.
        nonlinear: The network that is fitted to the teacher.
    """

    class_runs: int
    lessons: int
    linear: Architecture
    nonlinear: Architecture


EFFORTS = {
    "quick": Effort(
        class_runs=24,
        lessons=48,
        linear=Architecture(widths=(32,), components=12, steps=500),
        nonlinear=Architecture(widths=(48, 48), components=14, steps=2000),
    ),
    "standard": Effort(
        class_runs=256,
        lessons=1024,
        linear=Architecture(widths=(64, 64), components=24, steps=10_000),
        nonlinear=Architecture(widths=(96, 96, 96), components=20, steps=10_000),
    ),
    "thorough": Effort(
        class_runs=768,
        lessons=2048,
        linear=Architecture(widths=(64, 64), components=24, steps=40_000),
        nonlinear=Architecture(widths=(144,) * 4, components=22, steps=70_000),
    ),
}
"""The presets of `--effort`."""


def distil(
    teacher: Teacher,
    parameter_bounds: ParameterBounds,
    fields: Sequence[str],
    kmax: float,
    zmax: float,
    effort: Effort = EFFORTS["standard"],
    linear: LinearModel | None = None,
    cache: str | Path | None = None,
    executor: Executor | None = None,
    extra_points: Sequence[Item] = (),
) -> Emulator:
    """Train a neural emulator on the spectra of `teacher`.

    Beyond `kmax` and `zmax`, the pairs of m, cb and δ follow HMcode-2020. The others tend to 1-loop theory at high z.

    Args:
        teacher: A picklable function from a `Lesson` to basis spectra in (Mpc/h)³, shape (z, pair, k).
        parameter_bounds: (low, high) for all eight parameters, and optionally for "w + wa" and "omega_m".
        fields: The teacher's fields: a subset of `FIELDS`, in its order.
        kmax: The teacher's largest wavenumber, in h/Mpc.
        zmax: The teacher's largest redshift.
        effort: The sizes of the training sets and networks.
        linear: A linear model that is valid within `parameter_bounds`; see `linear_model_for`. If None, one is
            fitted to CLASS.
        cache: A directory for the result of each job, from which an interrupted run resumes.
        executor: Runs the jobs. Defaults to one process per core.
        extra_points: Additional cosmologies at which the teacher is evaluated.
    """
    fields = tuple(fields)
    if not fields or fields != tuple(name for name in FIELDS if name in fields):
        raise InputError(f"fields={list(fields)} must be a subset of {list(FIELDS)}, in that order.")
    if missing_names := [name for name in PARAMETER_NAMES if name not in parameter_bounds]:
        raise InputError(
            f"parameter_bounds lacks {', '.join(missing_names)}. To fix a parameter, specify (value, value)."
        )
    if not (_MIN_KMAX <= kmax <= _MAX_KMAX and 0 <= zmax <= _NONLINEAR_Z[-1]):
        raise InputError(
            f"kmax = {kmax:g} and zmax = {zmax:g}: expected {_MIN_KMAX} <= kmax <= {_MAX_KMAX} h/Mpc and "
            f"0 <= zmax <= {_NONLINEAR_Z[-1]:g}."
        )
    if linear is None:
        class_points = build_design(parameter_bounds, effort.class_runs, kind="edges")
        linear = fit_linear_model(class_points, effort.linear, cache, executor)

    job = _TrainingSampleJob(teacher, linear, FieldPairs(fields), kmax, zmax)
    batch_name = "teacher-" + hashlib.sha256(pickle.dumps(job)).hexdigest()[:12]
    points = [*build_design(parameter_bounds, effort.lessons, seed=1, kind="edges"), *extra_points]
    results = run_batch(job, points, batch_name, cache, executor).get_validated_results().values()
    features, channels, variance = (
        np.concatenate([result[key] for result in results]) for key in ("features", "channels", "variance")
    )
    sample_weights, x_weights = _compute_loss_weights(job, channels, variance)
    network = fit_network(features, channels, sample_weights, x_weights, effort.nonlinear)
    ranges = tuple((name, (float(low), float(high))) for name, (low, high) in parameter_bounds.items())
    return Emulator(linear, network, fields, ranges, float(kmax), float(zmax))


def linear_model_for(parameter_bounds: ParameterBounds, emulator: Emulator) -> LinearModel | None:
    """Return the linear model of `emulator` if it is valid throughout `parameter_bounds`, and otherwise None.

    The bounds on As and ns are ignored, because the model is exact in both.
    """
    linear_bounds = {name: limits for name, limits in emulator.box.items() if name not in ("As", "ns")}
    return emulator.linear if is_within_bounds(parameter_bounds, linear_bounds) else None


@dataclass(frozen=True)
class _TrainingSampleJob:
    """Computes the training samples of one cosmology, one for each redshift node."""

    teacher: Teacher
    linear: LinearModel
    pairs: FieldPairs
    kmax: float
    zmax: float

    def __call__(self, params: Item) -> Result:
        theory = TheorySpectra(self.linear, Cosmology(**params))
        features, fine_variance, wavenumber_scale = _compute_network_inputs(self.linear, theory.cosmology)
        zmax_index = int(np.searchsorted(_NONLINEAR_Z, self.zmax))
        z = np.insert(_NONLINEAR_Z, zmax_index, self.zmax)
        variance = np.exp(CubicSpline(np.log1p(FINE_Z), np.log(fine_variance))(np.log1p(z)))
        lesson = theory.build_lesson(z, self.kmax, self.pairs.fields)
        k_grid = np.maximum(X_GRID / wavenumber_scale, K_MIN)

        residuals = self._compute_residual_channels(lesson, zmax_index + 1, variance)
        channels = _extrapolate_channels(lesson.k, residuals, k_grid, np.where(self.pairs.has_tree_level, 0, -2))
        channels[:, : self.pairs.positive_count] += self._compute_hmcode_channels(theory, z, k_grid, variance)
        is_node = np.arange(len(z)) != zmax_index
        return {"features": features, "channels": channels[is_node].astype(np.float32), "variance": variance[is_node]}

    def _compute_residual_channels(self, lesson: Lesson, z_count: int, variance: NDArray) -> NDArray:
        """Compute the channels, minus HMcode's for the positive pairs. The teacher supplies the first `z_count` z."""
        k, linear, positive_count = lesson.k, np.stack([lesson.linear_m, lesson.linear_cb]), self.pairs.positive_count
        hmcode_channels = self._compute_hmcode_channels(lesson.universe, lesson.z, k, variance)
        with np.errstate(invalid="ignore"):
            spectra = self.teacher(lesson.truncate_redshifts(z_count))
            teacher_channels = self.pairs.encode_spectra(spectra, k, linear[:, :z_count], variance[:z_count])
            baseline = self.pairs.encode_spectra(lesson.one_loop, k, linear, variance)
        if not np.isfinite(teacher_channels).all():
            raise ValueError("the teacher's spectra are not finite, or those of m, cb and δ are not positive")
        baseline[:, :positive_count] = hmcode_channels

        # Above zmax, the teacher's difference from HMcode and 1-loop theory is proportional to the variance.
        difference = teacher_channels - baseline[:z_count]
        decay = (variance[z_count:] / variance[z_count - 1])[:, None, None]
        residuals = np.concatenate([difference, difference[-1] * decay])
        residuals[:, positive_count:] += baseline[:, positive_count:]
        return residuals

    def _compute_hmcode_channels(self, theory: TheorySpectra, z: NDArray, k: NDArray, variance: NDArray) -> NDArray:
        """Compute HMcode's channels for the positive pairs, with δ equal to the cb field."""
        hmcode_spectra = theory.compute_hmcode(z, k)
        channels = FieldPairs(FIELDS[:2]).encode_spectra(hmcode_spectra, k, theory.compute_linear(z, k), variance)
        return channels[:, 2 - self.pairs.count_field("m")[: self.pairs.positive_count]]


@compile_function
def _compute_network_inputs(linear: LinearModel, cosmology: Cosmology) -> tuple[Array, Array, Array]:
    """Compute the features at the nodes, σ8² of the cb field at `FINE_Z`, and x/k."""
    variance = compute_cb_variance(linear, cosmology)
    growth = compute_background(cosmology, FINE_Z).growth
    features = compute_nonlinear_features(cosmology, variance)
    return features, variance * growth**2, linear.compute_wavenumber_scale(cosmology)


def _extrapolate_channels(k: NDArray, channels: NDArray, k_grid: NDArray, powers: NDArray) -> NDArray:
    """Resample `channels` (z, pair, k) on `k_grid`. Above `k[-1]` they tend to k^`powers`, with a continuous slope."""
    ln_k, ln_k_grid = np.log(k / k[-1]), np.log(k_grid / k[-1])
    detrended = channels / np.exp(powers[:, None] * ln_k)
    is_in_window = ln_k > -_SLOPE_WINDOW
    ln_k_window = ln_k[is_in_window]
    slope = (detrended[..., is_in_window] - detrended[..., -1:]) @ ln_k_window / (ln_k_window @ ln_k_window)
    ln_k_excess = np.maximum(ln_k_grid, 0)
    interpolated = CubicSpline(ln_k, channels, axis=-1)(ln_k_grid.clip(ln_k[0], 0))
    tail = slope[..., None] * _TAIL_WIDTH * np.tanh(ln_k_excess / _TAIL_WIDTH)
    return (interpolated + tail) * np.exp(powers[:, None] * ln_k_excess)


def _compute_loss_weights(job: _TrainingSampleJob, channels: NDArray, variance: NDArray) -> tuple[NDArray, NDArray]:
    """Compute weights by sample and by x that make the loss approximate the relative error of a galaxy spectrum."""
    has_tree_level = job.pairs.has_tree_level
    is_matter = job.pairs.count_field("m") + job.pairs.count_field("cb") == 2
    tree_level_weights = 0.2 + variance[:, None] / (variance[:, None] + 0.02)
    loop_weights = 0.3 + 1.5 * np.sqrt(variance[:, None])
    max_rms = np.sqrt(np.einsum("scx,scx->cx", channels, channels) / len(channels)).max(1, keepdims=True)
    x_weights = np.where(has_tree_level[:, None], 1, 0.07 * (0.3 + X_GRID / (X_GRID + 0.3)) / (max_rms + 1e-15))
    kmax_taper = 1 / (1 + (X_GRID / (1.3 * job.kmax)) ** 4)
    min_taper = np.where(is_matter, 0.07, 0.02)[:, None]
    x_weights[job.pairs.count_field("m") == 2] *= _MATTER_WEIGHT
    sample_weights = np.where(has_tree_level, tree_level_weights, loop_weights)
    return sample_weights, x_weights * (min_taper + (1 - min_taper) * kmax_taper)
