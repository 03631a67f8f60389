"""Fitting a `LinearModel` to CLASS."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.batch import Item, Result
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.emulator.linear import (
    LinearModel,
    compute_baseline_spectrum,
    compute_node_features,
    compute_sound_horizon_features,
)
from heft_likelihoods.emulator.network import X_GRID, Z_NODES
from heft_likelihoods.training.fits.network import Architecture, fit_network
from heft_likelihoods.training.teachers.class_runs import CLASS_REDSHIFTS, run_class_batch
from heft_likelihoods.training.teachers.hmcode import extrapolate_linear_spectra


def fit_linear_model(
    points: Sequence[Item],
    architecture: Architecture,
    cache: str | Path | None = None,
    executor: Executor | None = None,
) -> LinearModel:
    """Run CLASS at `points`, and fit a linear model to the runs that succeed."""
    runs = run_class_batch(points, cache, executor).get_validated_results()
    cosmologies = [Cosmology(**points[i]) for i in runs]
    drag_features = np.array(list(map(compile_function(compute_sound_horizon_features), cosmologies)))
    products = (drag_features[:, :, None] * drag_features[:, None, :]).reshape(len(drag_features), -1)
    quadratic_form = np.linalg.lstsq(products, np.log([run["rdrag"] for run in runs.values()]), rcond=1e-6)[0]
    samples = list(map(_build_training_samples, cosmologies, runs.values(), np.exp(products @ quadratic_form)))
    features, targets = (np.concatenate(blocks) for blocks in zip(*samples, strict=True))

    # Down-weight x < 0.001, x > 3 and z > 20, where the spectra vary faster and contribute less to observables.
    x_weights = 0.1 + 0.9 / (1 + (1e-3 / X_GRID) ** 2) / (1 + (X_GRID / 3) ** 2)
    sample_weights = np.tile(0.1 + 0.9 / (1 + (Z_NODES / 20) ** 2), len(runs))
    channel_weights = np.tile(sample_weights[:, None], 2)
    network = fit_network(features, targets, channel_weights, np.stack([x_weights, x_weights]), architecture)
    return LinearModel(quadratic_form.reshape(drag_features.shape[1], -1), network)


def _build_training_samples(cosmology: Cosmology, run: Result, rdrag: float) -> tuple[NDArray, NDArray]:
    """Compute the network's inputs and targets at `Z_NODES` from one CLASS `run`."""
    k = X_GRID * 100 / (rdrag * cosmology.h)
    features, baseline = _compute_features_and_baseline(cosmology, k)
    class_spectra = np.stack([run["linear_m"], run["linear_cb"]])
    ln_spectra = np.log(extrapolate_linear_spectra(run["k"], class_spectra, float(cosmology.ns), k))
    ln_p_m, ln_p_cb = CubicSpline(np.log1p(CLASS_REDSHIFTS), ln_spectra, axis=1)(np.log1p(Z_NODES))
    return features, np.stack([ln_p_cb - np.log(baseline), ln_p_m - ln_p_cb], axis=1)


@compile_function
def _compute_features_and_baseline(cosmology: Cosmology, k: NDArray) -> tuple[Array, Array]:
    """Compute the network's inputs at `Z_NODES`, and the spectrum (node, k) that its output multiplies."""
    growth = compute_background(cosmology, Z_NODES).growth[:, None]
    return compute_node_features(cosmology), growth**2 * compute_baseline_spectrum(cosmology, k, X_GRID)
