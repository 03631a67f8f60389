"""Print the tables of docs/validation/budget.md, with the values of Bartlett et al. 2025.

python benchmarks/budget_tables.py [counts] [errors] [surveys] [--plot docs/figures/budget_count.png]
"""

from itertools import product
from pathlib import Path

import click
import numpy as np

from heft_likelihoods.budget.count import ErrorTarget, LearningCurve, TrainingExperiment, count_simulations
from heft_likelihoods.budget.figures import plot_learning_curves
from heft_likelihoods.budget.surrogate import SURROGATE_FIT_ERROR, emulate_surrogates
from heft_likelihoods.budget.surveys import SIGMA_FRACTIONS
from heft_likelihoods.cli.budget import DEFAULT_ERRORS, build_forecast
from heft_likelihoods.training.boxes import build_model_bounds
from heft_likelihoods.training.fits.regression import RECIPES
from heft_likelihoods.training.report import format_markdown_table, save_figure
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K

# The published counts for tiers 1 and 2, from table 2 and section 6.
PUBLISHED_MODEL_COUNTS = {"w0wacdm+mnu": (224, 80), "wcdm+mnu": (150, 80), "lcdm+mnu": (96, 36), "lcdm": (60, 24)}
PUBLISHED_SURVEY_COUNTS = {"des-bgs": (600, 110), "so-lrg": ("> 1500", 275), "roman": (1500, 100), "steel": (700, 110)}
TIERS, PERCENTILES, RECIPE_NAMES = (1, 2), (68, 95), ("paper", "best")
HEADINGS = [f"tier {tier}: {source}" for tier in TIERS for source in ("published", "`paper`", "`best`")]
PLOTTED_SIZES = (4, 6, 10, 16, 28, 48, 80, 120, 150, 165, 180, 224, 400)


def build_experiment(recipe, tier, model="w0wacdm+mnu"):
    return TrainingExperiment(build_model_bounds(model, tier), RECIPES[recipe], emulate_surrogates)


def format_count(experiment, target):
    curve = count_simulations(experiment, target, source_error=SURROGATE_FIT_ERROR)
    if curve.limiting_factor:
        return f"unreachable ({np.median(curve.errors[max(curve.errors)]):.2g} at {max(curve.errors)})"
    best_count, worst_count = curve.surrogate_count_range
    return f"{curve.surrogate_count} ({best_count}–{worst_count or ''})"


def format_row(name, published_counts, model, targets_by_tier):
    cells = [name]
    for tier, published_count in zip(TIERS, published_counts, strict=True):
        experiments = (build_experiment(recipe, tier, model) for recipe in RECIPE_NAMES)
        cells += [published_count, *(format_count(experiment, targets_by_tier[tier]) for experiment in experiments)]
    return cells


def print_count_tables():
    targets = {tier: ErrorTarget(DEFAULT_ERRORS[tier]) for tier in TIERS}
    rows = [format_row(model, counts, model, targets) for model, counts in PUBLISHED_MODEL_COUNTS.items()]
    print(format_markdown_table(["model", *HEADINGS], rows), end="\n\n")
    cases, rows = list(product(TIERS, PERCENTILES)), []
    for error in 0.01, 0.005, 0.003:
        cells = (
            format_count(build_experiment("best", tier), ErrorTarget(error, percentile)) for tier, percentile in cases
        )
        rows.append([f"{error:.1%}", *cells])
    headings = ["target", *(f"tier {tier}, {percentile}th" for tier, percentile in cases)]
    print(format_markdown_table(headings, rows), end="\n\n")


def print_error_table():
    cases = list(product(PERCENTILES, TIERS))
    rows, k_indices = [], [abs(SURROGATE_K - k).argmin() for k in (0.3, 0.6)]
    for count, recipe in product((100, 200, 400), RECIPE_NAMES):
        # As in the published table, the percentiles are over all z ≤ 3.
        errors = {tier: abs(build_experiment(recipe, tier).compute_errors(count)[..., k_indices]) for tier in TIERS}
        medians = [
            np.median(np.percentile(errors[tier], percentile, axis=(1, 2)), axis=0) for percentile, tier in cases
        ]
        rows.append([count, f"`{recipe}`", *(f"{100 * low_k:.2f} / {100 * high_k:.2f}" for low_k, high_k in medians)])
    headings = ["N", "", *(f"{percentile}th, tier {tier}" for percentile, tier in cases)]
    print(format_markdown_table(headings, rows), end="\n\n")


def print_survey_table():
    rows = []
    for name, counts in PUBLISHED_SURVEY_COUNTS.items():
        forecast = build_forecast(name)
        targets = {tier: forecast.build_target(SIGMA_FRACTIONS[tier], percentile=68, kmax=1) for tier in TIERS}
        rows.append(format_row(name, counts, "w0wacdm+mnu", targets))
    print(format_markdown_table(["survey", *HEADINGS], rows), end="\n\n")


def compute_learning_curve(recipe, tier):
    experiment, target = build_experiment(recipe, tier), ErrorTarget(DEFAULT_ERRORS[tier])
    errors = {size: list(map(target.compute_metric, experiment.compute_errors(size))) for size in PLOTTED_SIZES}
    return LearningCurve(target.error, errors, safety_factor=1, interpolation_threshold=None)


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(["counts", "errors", "surveys"]))
@click.option("--plot", type=Path)
def main(tables, plot):
    for name in tables:
        {"counts": print_count_tables, "errors": print_error_table, "surveys": print_survey_table}[name]()
    if plot:
        cases = product(RECIPE_NAMES, TIERS)
        curves = {f"{recipe}, tier {tier}": compute_learning_curve(recipe, tier) for recipe, tier in cases}
        save_figure(plot_learning_curves(curves), plot)


if __name__ == "__main__":
    main()
