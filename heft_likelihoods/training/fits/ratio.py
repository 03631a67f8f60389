"""Fitting a `Ratio` to a suite of simulations, and its cross-validation."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.emulator.ratio import LOOP_K, Ratio, build_template
from heft_likelihoods.emulator.ratio_inputs import compute_regression_inputs
from heft_likelihoods.training.designs import convert_to_points
from heft_likelihoods.training.fits.regression import Recipe, fit_expansion
from heft_likelihoods.training.suite import Suite
from heft_likelihoods.training.teachers.class_runs import run_class_batch
from heft_likelihoods.training.teachers.hmcode import extrapolate_linear_spectra
from heft_likelihoods.training.teachers.linear_spectra import interpolate_class_spectra

MIN_SAMPLE_COUNT = 4
"""The minimum number of simulations, of redshifts and of k bins."""

DEFAULT_KMAX = 1.05  # h/Mpc

_MAX_FIRST_REDSHIFT = 0.05
_MAX_LARGE_SCALE_LN_RATIO = 0.25


@dataclass(frozen=True, eq=False)
class SuiteCorrections:
    """A suite's corrections to 1-loop spectra, as `OneLoopTemplate` defines them."""

    suite: Suite
    k: NDArray
    linear_cb: NDArray  # (simulation, z, `WAVENUMBERS`)
    curves: NDArray  # (simulation, z, pair, k)

    def compute_inputs(self, recipe: Recipe) -> NDArray:
        """Compute the regression inputs of `recipe`, shape (simulation, z, input)."""
        return compute_regression_inputs(recipe.inputs, self.suite.cosmologies, self.suite.z, self.linear_cb)

    def fit_ratio(self, recipe: Recipe) -> Ratio:
        """Fit `recipe` to all simulations."""
        expansion = fit_expansion(self.compute_inputs(recipe), self.curves, recipe)
        return Ratio(self.suite.fields, self.k, float(self.suite.z[-1]), recipe.inputs, expansion)

    def compute_held_out_errors(self, recipe: Recipe, fold_count: int) -> NDArray:
        """Compute the cross-validation error of each of `curves`. Simulation i is in fold i mod `fold_count`."""
        inputs, errors = self.compute_inputs(recipe), np.empty_like(self.curves)
        for fold in range(min(fold_count, len(inputs))):
            is_held_out = np.arange(len(inputs)) % fold_count == fold
            expansion = fit_expansion(inputs[~is_held_out], self.curves[~is_held_out], recipe)
            errors[is_held_out] = expansion(inputs[is_held_out]) - self.curves[is_held_out]
        return errors


def compute_corrections(suite: Suite, k_join: float = 0.05, kmax: float = DEFAULT_KMAX) -> SuiteCorrections:
    """Compute the corrections of `suite`, which must have linear spectra, for `k_join` ≤ k ≤ `kmax` in h/Mpc."""
    k_mask = select_k_bins(suite, k_join, kmax)
    if suite.k_linear is None or suite.linear_cb is None:
        raise InputError(f"{suite.source} has no linear spectra. Add them with `add_linear_spectra`.")
    tabulated = np.stack([suite.linear_cb if suite.linear_m is None else suite.linear_m, suite.linear_cb], axis=1)
    linear_cb, curves = [], []
    for i, cosmology in enumerate(tqdm(suite.cosmologies, "1-loop spectra", disable=None)):
        linear = extrapolate_linear_spectra(suite.k_linear, tabulated[i], float(cosmology.ns), WAVENUMBERS)
        with np.errstate(invalid="ignore", divide="ignore"):
            template = build_template(suite.fields, suite.z, suite.k[k_mask], linear)
            curves.append(template.extract_correction(suite.spectra[i][..., k_mask]))
        linear_cb.append(linear[1])
    corrections = SuiteCorrections(suite, suite.k[k_mask], np.array(linear_cb), np.array(curves))
    _validate_corrections(corrections)
    return corrections


def select_k_bins(suite: Suite, k_join: float, kmax: float) -> NDArray:
    """Return the mask of the bins with `k_join` ≤ k ≤ `kmax`.

    Raises:
        InputError: If `suite` has too few simulations, redshifts or selected bins, or has no output near z = 0.
    """
    k_mask = (suite.k >= k_join * (1 - 1e-9)) & (suite.k <= min(kmax * (1 + 1e-9), LOOP_K[-1]))
    counts = {"simulations": len(suite), "redshifts": len(suite.z), f"k bins in {k_join:g} to {kmax:g}": k_mask.sum()}
    for name, count in counts.items():
        if count < MIN_SAMPLE_COUNT:
            raise InputError(f"{suite.source}: training requires at least {MIN_SAMPLE_COUNT} {name}; got {count}.")
    if suite.z[0] > _MAX_FIRST_REDSHIFT:
        raise InputError(
            f"{suite.source} starts at z = {suite.z[0]:g}, expected z <= {_MAX_FIRST_REDSHIFT}. Add an output at z = 0."
        )
    return k_mask


def add_linear_spectra(suite: Suite, cache: str | Path | None = None, executor: Executor | None = None) -> Suite:
    """Return `suite`, with CLASS's linear spectra if it has none. A simulation for which CLASS fails is dropped."""
    if suite.linear_cb is not None:
        return suite
    points = convert_to_points(suite.params)
    runs = run_class_batch(points, cache, executor).results
    linear_m, linear_cb = np.stack(
        [interpolate_class_spectra(run, points[i]["ns"], suite.z, WAVENUMBERS) for i, run in runs.items()], axis=1
    )
    return replace(suite.select_simulations(list(runs)), k_linear=WAVENUMBERS, linear_m=linear_m, linear_cb=linear_cb)


def _validate_corrections(corrections: SuiteCorrections) -> None:
    """Raise an `InputError` for spectra that are inconsistent with their cosmologies, for example in other units."""
    suite, k, names = corrections.suite, corrections.k, FieldPairs(corrections.suite.fields).names
    invalid_indices = np.argwhere(~np.isfinite(corrections.curves))
    if len(invalid_indices):
        i, z_index, pair, k_index = invalid_indices[0]
        raise InputError(
            f"{suite.source}: {' x '.join(names[pair])} of simulation {i}, or its 1-loop spectrum, is not positive at "
            f"z = {suite.z[z_index]:g}, k = {k[k_index]:.3g}. "
            "Check the order of the pairs, or fit a narrower range of k."
        )
    # At the highest z and the lowest k, 1-loop theory is accurate to within the noise.
    ln_ratios = np.median(corrections.curves[:, -1, names.index(("cb", "cb")), :MIN_SAMPLE_COUNT], axis=1)
    outliers = np.flatnonzero(abs(ln_ratios) > _MAX_LARGE_SCALE_LN_RATIO)
    if outliers.size:
        i = outliers[0]
        raise InputError(
            f"{suite.source}: cb x cb of simulation {i} is {np.exp(ln_ratios[i]):.3g} times its 1-loop spectrum "
            f"at k = {k[0]:.2g}, z = {suite.z[-1]:g}. Check its parameters, and that k is in h/Mpc."
        )
