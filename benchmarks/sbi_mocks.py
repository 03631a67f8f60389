"""Compare P0 with P0 + Q0 on the output of `heft sbi simulate`: calibration, rms errors and the mock challenge.

python benchmarks/sbi_mocks.py DIRECTORY [--figures docs/figures]
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.training import train_ensemble
from heft_likelihoods.sbi.flows.training_set import load_training_set
from heft_likelihoods.sbi.validation.calibration import compute_estimates, cross_validate, format_calibration_report
from heft_likelihoods.sbi.validation.challenge import compute_mean_and_error, format_challenge_report
from heft_likelihoods.sbi.validation.figures import plot_calibration, plot_challenge

SUMMARY_SETS = {"P0": ["P0", "nbar"], "P0 + Q0": ["P0", "Q0", "nbar"]}


def select_summaries(mocks, blocks):
    return replace(mocks, summaries={name: mocks.summaries[name] for name in blocks})


def compute_error_ratio(reference, candidate, name):
    """Return the ratio of two rms errors on the same mocks, and its error from the scatter between simulations."""
    reference_squares, candidate_squares = (
        (estimates.mean[name] - estimates.truth[name]) ** 2 for estimates in (reference, candidate)
    )
    ratio = np.sqrt(candidate_squares.mean() / reference_squares.mean())
    differences = candidate_squares / candidate_squares.mean() - reference_squares / reference_squares.mean()
    return ratio, ratio / 2 * compute_mean_and_error(differences, candidate.groups)[1]


@click.command()
@click.argument("directory", type=click.Path(exists=True, path_type=Path))
@click.option("--figures", type=click.Path(path_type=Path), help="Output directory for the plots of P0 + Q0.")
@click.option("--folds", default=5)
@click.option("--trials", default=30)
@click.option("--cache", default="heft-cache")
def main(directory, figures, folds, trials, cache):
    mocks, search = load_training_set(directory / "training.npz"), SearchOptions(trials, cache=cache)
    estimates_by_label = {}
    test_sets = {path.stem: load_training_set(path) for path in sorted(directory.glob("test*.npz"))}
    for label, blocks in SUMMARY_SETS.items():
        estimates_by_label[label] = cross_validate(select_summaries(mocks, blocks), folds, search)
        print(f"\n{label}\n{format_calibration_report(estimates_by_label[label])}", flush=True)
        ensemble = train_ensemble(select_summaries(mocks, blocks), search, is_first_stage_only=True)
        challenge = {name: compute_estimates(ensemble, test_set) for name, test_set in test_sets.items()}
        print(format_challenge_report(challenge), flush=True)
    print("\nThe rms error with Q0, over that without:")
    for name in estimates_by_label["P0"].rank:
        ratio, error = compute_error_ratio(estimates_by_label["P0"], estimates_by_label["P0 + Q0"], name)
        print(f"{name:8} {ratio:.3f} ± {error:.3f}")
    if figures:
        plot_calibration(figures / "sbi_calibration.png", estimates_by_label["P0 + Q0"])
        plot_challenge(figures / "sbi_challenge.png", challenge)


if __name__ == "__main__":
    main()
