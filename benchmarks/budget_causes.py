"""An ablation of why `--recipe paper` needs fewer simulations than Bartlett et al. 2025 report, in w0waCDM + mν.

python benchmarks/budget_causes.py

It applies each difference between the published text and the authors' scripts, then varies the recipe.
It needs the `train` extra.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline

from heft_likelihoods.budget.surrogate import emulate_surrogates
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.cosmology.variance import build_top_hat_matrix
from heft_likelihoods.emulator.ratio_inputs import compute_regression_inputs
from heft_likelihoods.training.boxes import TIER_1, TIERS
from heft_likelihoods.training.designs import build_design, build_maximin_design, convert_to_points
from heft_likelihoods.training.fits.regression import RECIPES, Recipe, build_recipe, fit_expansion
from heft_likelihoods.training.report import format_markdown_table
from heft_likelihoods.training.teachers.boosts import BOOST_K, compute_built_in_boost, compute_camb_boost
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import (
    BIN_WIDTH,
    SURROGATE_K,
    SURROGATE_Z,
    compute_sample_variance,
    draw_noise,
)

SUITE_SIZES = (32, 48, 64, 80, 100, 128, 150, 165, 180, 224, 400)
REPORTED_SIZES = (100, 150, 165, 180, 224, 400)
DESIGN_COUNT = 3
# CLASS's HMcode fails if the scripts' kmax, 20 h/Mpc, is in the linear regime. In the authors' published test spectra
# this happens where σ(MIN_RADIUS) < MIN_SIGMA.
MIN_RADIUS, MIN_SIGMA = 0.05, 1.48


@dataclass(frozen=True)
class Variant:
    recipe: Recipe = RECIPES["paper"]
    zmax: float = 2.1
    percentile: float = 68
    has_random_design: bool = False
    has_sigma_in_mpc: bool = False
    has_script_noise: bool = False
    has_hmcode_2016: bool = False
    has_class_failures: bool = False


SCRIPT_DIFFERENCES = {
    "Errors over z ≤ 3, at the 66th percentile": {"zmax": 3.1, "percentile": 66},
    "Random designs": {"has_random_design": True},
    "σ at 8 Mpc as time": {"has_sigma_in_mpc": True},
    "The scripts' noise, on the tests too": {"has_script_noise": True},
    "HMcode-2016": {"has_hmcode_2016": True},
    "Linear spectra where CLASS has no HMcode": {"has_class_failures": True},
}
ALL_DIFFERENCES = {name: value for difference in SCRIPT_DIFFERENCES.values() for name, value in difference.items()}
VARIANTS = {
    "`paper`": {},
    **SCRIPT_DIFFERENCES,
    "All but the last": ALL_DIFFERENCES | {"has_class_failures": False},
    "All six": ALL_DIFFERENCES,
    "Order 2": {"recipe": build_recipe("paper", order=2)},
    "Order 4": {"recipe": build_recipe("paper", order=4)},
    "Physical inputs and a ridge, order 3": {"recipe": replace(RECIPES["paper"], inputs="physical")},
}


@cache
def fit_boosts():
    """Return a fit of ln(HMcode-2016 / HMcode-2020), from CAMB, and of ln(HMcode-2020 / linear), as two "pairs"."""
    cosmologies = [Cosmology(**point) for point in build_design(TIER_1, 128, 1, "edges")]
    linear = np.array([compute_linear_spectra(cosmology, SURROGATE_Z, WAVENUMBERS) for cosmology in cosmologies])
    curves = []
    for cosmology, spectra in zip(cosmologies, linear, strict=True):
        boost = compute_built_in_boost(cosmology, SURROGATE_Z, spectra)
        curves.append(
            np.stack([compute_camb_boost(cosmology, SURROGATE_Z, spectra, "mead2016") / boost, boost], axis=1)
        )
    curves = CubicSpline(np.log(BOOST_K), np.log(curves), axis=-1)(np.log(SURROGATE_K))
    # The acoustic peaks are smoothed, as in the surrogate simulations.
    smoothing_recipe = replace(RECIPES["best"], window=21, window_order=2)
    return fit_expansion(
        compute_regression_inputs("physical", cosmologies, SURROGATE_Z, linear[:, 1]), curves, smoothing_recipe
    )


@cache
def compute_surrogate_data(tier, point_count, seed, has_random_design):
    """Return the surrogates, their inputs, σ(8 Mpc), the mask of CLASS's HMcode failures, and the fitted boosts."""
    parameter_bounds = TIERS[tier]
    rows = np.random.default_rng(seed).uniform(
        *np.transpose([parameter_bounds[name] for name in PARAMETER_NAMES]), (point_count, len(PARAMETER_NAMES))
    )
    suite = emulate_surrogates(
        convert_to_points(rows) if has_random_design else build_maximin_design(parameter_bounds, point_count, seed)
    )
    inputs = {name: suite.compute_inputs(name) for name in ("parameters", "physical")}
    radii = [MIN_RADIUS, *(8 * cosmology.h for cosmology in suite.cosmologies)]
    windows = build_top_hat_matrix(WAVENUMBERS, np.array(radii))
    sigma_8_mpc = np.sqrt(np.einsum("nzk,kn->nz", suite.linear_cb, windows[:, 1:]))
    is_hmcode_failed = np.sqrt(suite.linear_cb @ windows[:, 0]) < MIN_SIGMA
    return suite, inputs, sigma_8_mpc, is_hmcode_failed, fit_boosts()(inputs["physical"])


def build_dataset(variant, tier, point_count, seed, is_test=False):
    """Return the inputs and the curves of a training or a test set."""
    suite, inputs, sigma, is_hmcode_failed, boosts = compute_surrogate_data(
        tier, point_count, seed, is_test or variant.has_random_design
    )
    inputs, rng = inputs[variant.recipe.inputs], np.random.default_rng(seed)
    if variant.has_sigma_in_mpc:
        inputs = np.dstack([inputs[..., :-1], sigma])
    curves = suite.ln_ratio + boosts[:, :, 0] if variant.has_hmcode_2016 else suite.ln_ratio
    if variant.has_class_failures:
        curves = np.where(is_hmcode_failed[..., None], suite.ln_ratio - boosts[:, :, 1], curves)
    if variant.has_script_noise:
        noise_factor = np.sqrt(1 - ((1 - np.tanh((SURROGATE_K - 0.618) / 0.167)) / 2) ** 2)
        noise_std = noise_factor * compute_sample_variance(SURROGATE_K, BIN_WIDTH, box_size=2000)
        return inputs, curves + noise_std * rng.normal(size=curves.shape)
    return inputs, curves if is_test else curves + draw_noise(suite.linear_cb, 1000, rng)


def compute_median_error(variant, tier, point_count):
    """Return the error at the worst k, for the median design."""
    test_inputs, expected = build_dataset(variant, tier, 256, 1000, is_test=True)
    design_errors = []
    for seed in range(DESIGN_COUNT):
        inputs, curves = build_dataset(variant, tier, point_count, seed)
        expansion = fit_expansion(inputs, curves[:, :, None], variant.recipe)
        errors = np.expm1((expansion(test_inputs)[:, :, 0] - expected).clip(max=10))
        design_errors.append(
            np.percentile(abs(errors[:, variant.zmax >= SURROGATE_Z]), variant.percentile, axis=(0, 1)).max()
        )
    return np.median(design_errors)


def format_cells(variant, tier):
    errors = {point_count: compute_median_error(variant, tier, point_count) for point_count in SUITE_SIZES}
    sufficient_sizes = [point_count for point_count in SUITE_SIZES if errors[point_count] <= 0.02 / tier]
    reported_sizes = REPORTED_SIZES if tier == 1 else REPORTED_SIZES[:1]
    return [
        *(f"{100 * errors[point_count]:.2g}" for point_count in reported_sizes),
        min(sufficient_sizes, default=f"> {SUITE_SIZES[-1]}"),
    ]


if __name__ == "__main__":
    rows = [
        [name, *format_cells(Variant(**overrides), 1), *format_cells(Variant(**overrides), 2)]
        for name, overrides in VARIANTS.items()
    ]
    size_headings = [f"N = {point_count}" for point_count in REPORTED_SIZES]
    print(format_markdown_table(["", *size_headings, "for 2%", "tier 2, N = 100", "for 1%"], rows))
    for tier in TIERS:
        is_failed = compute_surrogate_data(tier, 256, 1000, True)[3]
        print(
            f"Tier {tier}: HMcode fails in {is_failed.mean():.1%} of spectra, {is_failed.any(1).mean():.0%} of points."
        )
