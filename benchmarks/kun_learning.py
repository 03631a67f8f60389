"""Learning curves on the Kun simulations, on Aemulus ν in tier 1, and on surrogates at the same cosmologies.

python benchmarks/kun_learning.py DATA_DIRECTORY [--plot docs/figures/budget_kun.png]
"""

from pathlib import Path

import click
import numpy as np
from matplotlib.figure import Figure
from scipy.interpolate import CubicSpline

from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS, WAVENUMBERS
from heft_likelihoods.emulator.ratio import build_template
from heft_likelihoods.emulator.ratio_inputs import compute_regression_inputs
from heft_likelihoods.training.designs import build_design, convert_to_rows
from heft_likelihoods.training.fits.ratio import compute_corrections
from heft_likelihoods.training.fits.regression import RECIPES, build_recipe, fit_expansion
from heft_likelihoods.training.kun import read_kun
from heft_likelihoods.training.report import format_markdown_table, save_figure
from heft_likelihoods.training.suite import Suite
from heft_likelihoods.training.teachers.aemulus import CALIBRATION_BOUNDS, Aemulus
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import (
    SURROGATE_K,
    SURROGATE_Z,
    compute_surrogate_simulation,
    draw_noise,
)

SUITE_SIZES = (4, 5, 6, 8, 10, 12, 16, 20, 28, 40, 56, 70)
TARGET_ERRORS = (0.05, 0.02, 0.01, 0.005, 0.003, 0.002)
DRAW_COUNT = 15
BIAS_WEIGHTS = np.array([1, 1.0, 0.5 / 2, -0.3])  # of cb, δ, δ² and s², for galaxies like DESI's LRGs


def compute_galaxy_spectrum(spectra):
    i, j = np.tril_indices(len(BIAS_WEIGHTS))
    return np.einsum("p,...pk->...k", (2 - (i == j)) * BIAS_WEIGHTS[i] * BIAS_WEIGHTS[j], spectra)


def compute_learning_curve(inputs, curves, recipe, z, compute_errors):
    """Return the median over random subsets of the 68th percentile error on the rest, for z ≤ 2, at the worst k."""
    errors_by_draw = np.empty((len(SUITE_SIZES), DRAW_COUNT))
    for (row, draw), _ in np.ndenumerate(errors_by_draw):
        train_indices, test_indices = np.split(np.random.default_rng(draw).permutation(len(inputs)), [SUITE_SIZES[row]])
        expansion = fit_expansion(inputs[train_indices], curves[train_indices], recipe)
        errors = compute_errors(test_indices, expansion(inputs[test_indices]))
        errors_by_draw[row, draw] = np.percentile(abs(errors[:, z <= 2.1]), 68, axis=(0, 1)).max()
    return np.median(errors_by_draw, axis=1)


def format_required_count(curve, target):
    """Return the count at which `curve` first crosses `target`, interpolated in logarithms."""
    sufficient_indices = np.flatnonzero(curve <= target)
    if not len(sufficient_indices) or not sufficient_indices[0]:
        return f"≤ {SUITE_SIZES[0]}" if len(sufficient_indices) else f"> {SUITE_SIZES[-1]}"
    bracket = [sufficient_indices[0], sufficient_indices[0] - 1]
    return f"{np.exp(np.interp(np.log(target), np.log(curve[bracket]), np.log(np.take(SUITE_SIZES, bracket)))):.1f}"


def build_aemulus_suite(path):
    """Return the networks' spectra, which are independent of HMcode, at 128 cosmologies of wCDM + mν in tier 1."""
    networks, points = Aemulus(path), build_design(CALIBRATION_BOUNDS, 128, 5, "sobol")
    # The networks' σ8(z) is biased at higher z, and their spectra are discontinuous at k = 0.05.
    is_high_z, k = SURROGATE_Z > 2.2, SURROGATE_K[1:91]
    z, cb_pair_indices = SURROGATE_Z[~is_high_z], np.flatnonzero(np.tril_indices(5)[1])
    spectra = np.array(
        [networks.compute_spectra(point, networks.compute_sigma8(point, z))[:, cb_pair_indices] for point in points]
    )
    linear = np.array(
        [compute_linear_spectra(Cosmology(**point), SURROGATE_Z, WAVENUMBERS)[1, ~is_high_z] for point in points]
    )
    spectra = CubicSpline(networks.k, spectra, axis=-1)(k)
    return Suite(convert_to_rows(points), z, k, FIELDS[1:5], "Aemulus", spectra, k_linear=WAVENUMBERS, linear_cb=linear)


def generate_learning_curves(suite_corrections, label, recipes):
    suite, fields = suite_corrections.suite, suite_corrections.suite.fields[:4]
    templates = [
        build_template(fields, suite.z, suite_corrections.k, np.stack([linear_cb, linear_cb]))
        for linear_cb in suite_corrections.linear_cb
    ]
    expected_p_gg = compute_galaxy_spectrum(suite.spectra[:, :, :10, -len(suite_corrections.k) :])
    linear = np.exp(CubicSpline(np.log1p(suite.z), np.log(suite_corrections.linear_cb), axis=1)(np.log1p(SURROGATE_Z)))
    cosmologies_and_spectra = zip(suite.cosmologies, linear, strict=True)
    ln_ratio = np.array(
        [
            compute_surrogate_simulation(cosmology, np.stack([linear_cb, linear_cb]))["ln_ratio"]
            for cosmology, linear_cb in cosmologies_and_spectra
        ]
    )
    noisy_ln_ratio = (ln_ratio + draw_noise(linear, 1000, np.random.default_rng(0)))[:, :, None]

    def build_matter_error_function(expected):
        return lambda test_indices, fitted: np.expm1(fitted[:, :, 0] - expected[test_indices])

    def compute_galaxy_errors(test_indices, fitted):
        spectra = np.array(
            [templates[i].apply_correction(correction) for i, correction in zip(test_indices, fitted, strict=True)]
        )
        return compute_galaxy_spectrum(spectra) / expected_p_gg[test_indices] - 1

    for name, recipe in recipes.items():
        inputs, cb_curves = suite_corrections.compute_inputs(recipe), suite_corrections.curves[:, :, :1]
        yield (
            f"{name}, {label} P_cb,cb",
            compute_learning_curve(inputs, cb_curves, recipe, suite.z, build_matter_error_function(cb_curves[:, :, 0])),
        )
        yield (
            f"{name}, {label} P_gg",
            compute_learning_curve(inputs, suite_corrections.curves[:, :, :10], recipe, suite.z, compute_galaxy_errors),
        )
        inputs = compute_regression_inputs(recipe.inputs, suite.cosmologies, SURROGATE_Z, linear)
        yield (
            f"{name}, {label} surrogate",
            compute_learning_curve(inputs, noisy_ln_ratio, recipe, SURROGATE_Z, build_matter_error_function(ln_ratio)),
        )


@click.command(help=__doc__)
@click.argument("path", type=Path)
@click.option("--plot", type=Path)
def main(path, plot):
    kun = compute_corrections(read_kun(path / "kun" / "kun_heft_83.npz"))
    for name, recipe in {**RECIPES, "paper, order 2": build_recipe("paper", order=2)}.items():
        errors = kun.compute_held_out_errors(recipe, len(kun.suite))[:, :, 0, abs(kun.k - 0.58).argmin()]
        print(f"{name}: leave-one-out error of P_cb,cb at k = 0.58: {np.percentile(abs(errors), 68):.2%}")
    aemulus = compute_corrections(build_aemulus_suite(path / "aemulus_nu" / "weights.npz"))
    curves = dict(generate_learning_curves(kun, "Kun", RECIPES))
    curves.update(generate_learning_curves(aemulus, "Aemulus", {"best": RECIPES["best"]}))
    rows = [[name, *(f"{error:.2%}" for error in curve)] for name, curve in curves.items()]
    print(format_markdown_table(["", *map(str, SUITE_SIZES)], rows))
    rows = [
        [name, *(format_required_count(curve, target) for target in TARGET_ERRORS)] for name, curve in curves.items()
    ]
    print(format_markdown_table(["", *(f"{target:.1%}" for target in TARGET_ERRORS)], rows))
    if plot:
        figure = Figure(figsize=(6.4, 4.2), layout="constrained")
        axes = figure.add_subplot(xlabel="simulations", ylabel="68th percentile error at the worst k [%]")
        for index, (name, curve) in enumerate(curves.items()):
            line_style = ["o-", "s--", ":"][index % 3]
            axes.loglog(SUITE_SIZES, 100 * curve, line_style, color=f"C{index // 3}", ms=3, label=name)
        axes.set_ylim(top=50)
        axes.set_xticks(SUITE_SIZES[::2], map(str, SUITE_SIZES[::2]))
        axes.set_xticks([], minor=True)
        axes.legend(ncols=3, fontsize="x-small", loc="upper center")
        save_figure(figure, plot)


if __name__ == "__main__":
    main()
