"""Compare `heft simulate` with the built-in emulator at z = 0.5, averaged over two seeds, in bins of Δk = 0.05.

python benchmarks/simulation_accuracy.py DIRECTORY [--plot docs/figures/simulation.png]

Runs that are already in DIRECTORY are reused. Exits with 1 if a full-size case exceeds its tolerances.
"""

import subprocess
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from matplotlib.figure import Figure

from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.suite import load_suite

PAIR_INDICES = {"cb x cb": 2, "δ x cb": 4, "δ x δ": 5}
K_BIN_EDGES = np.arange(1, 20) * 0.05
BIN_COUNT_TO_K03, BIN_COUNT_TO_K06 = 5, 11
TOLERANCES_TO_K03 = (1, 2)  # in %, on cb x cb and on the δ spectra


class Case(NamedTuple):
    options: str
    tolerances: tuple[float, float] | None = None  # in %, on cb x cb and on the δ spectra, up to k = 0.6


CASES = {
    "σ8 = 0.85": Case("--particles 256 --param sigma8=0.85", (2, 4)),
    "σ8 = 0.6": Case("--particles 256 --param sigma8=0.6", (2, 4)),
    # At Planck's density, σ8 = 1 requires an As outside the emulator bounds.
    "σ8 = 1": Case("--particles 256 --param sigma8=1 --param omch2=0.126", (4, 5)),
    "σ8 = 0.85, 128³": Case("--particles 128 --param sigma8=0.85"),
    "σ8 = 0.85, 64³": Case("--particles 64 --param sigma8=0.85"),
}


def load_or_simulate_suite(directory, options, seed):
    path = directory / f"{'_'.join(word for word in options.split() if '--' not in word)}_{seed}.npz"
    if not path.exists():
        subprocess.run([*f"heft simulate --box 500 --z 0.5 --seed {seed} {options} -o".split(), path], check=True)
    return load_suite(path)


def compute_relative_errors(suites):
    """Compute the relative errors in % of the 15 spectra, shape (pair_count, bin_count), in the complete bins."""
    first_suite = suites[0]
    params = dict(zip(PARAMETER_NAMES, first_suite.params[0], strict=True))
    expected = load_emulator().basis_spectra(params, first_suite.z, first_suite.k)[0]
    actual = np.mean([suite.spectra[0, 0, :15] for suite in suites], axis=0)
    complete_bins = np.arange(1, np.sum(first_suite.k[-1] + 0.02 > K_BIN_EDGES))
    bin_membership = np.digitize(first_suite.k, K_BIN_EDGES)[:, None] == complete_bins
    return 100 * (actual @ bin_membership / (expected @ bin_membership) - 1)


def find_converged_kmax(errors, tolerance):
    """Find the k up to which the error of every bin is within `tolerance`."""
    return K_BIN_EDGES[np.argmax(np.append(abs(errors) > tolerance, True))]


def plot_errors(errors_by_case, path):
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (label, pair_index) in zip(figure.subplots(1, 3, sharey=True), PAIR_INDICES.items(), strict=True):
        tolerances = np.array([1, 2, 2]) * (1 if pair_index == 2 else 2)
        axes.fill_between([0.05, 0.3, 0.6], -tolerances, tolerances, step="post", color="0.9")
        for name, errors in errors_by_case.items():
            line_style = "-" if CASES[name].tolerances else ":"
            axes.plot(K_BIN_EDGES[: errors.shape[1]] + 0.025, errors[pair_index], line_style, label=name)
        axes.set(title=label, xlabel="k [h/Mpc]", xlim=(0.05, 0.95), ylim=(-8, 5))
    figure.axes[0].set_ylabel("simulation / emulator − 1 [%]")
    figure.axes[0].legend(fontsize="small", loc="lower left")
    figure.savefig(path, dpi=110)


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seeds", type=(int, int), default=(1, 2))
@click.option("--plot", type=click.Path(dir_okay=False))
def main(directory, seeds, plot):
    errors_by_case, has_failed = {}, False
    for name, (options, tolerances) in CASES.items():
        suites = [load_or_simulate_suite(directory, options, seed) for seed in seeds]
        errors_by_case[name] = errors = compute_relative_errors(suites)
        for label, pair_index in PAIR_INDICES.items():
            error_k03, error_k06 = (
                max(errors[pair_index, :count], key=abs) for count in (BIN_COUNT_TO_K03, BIN_COUNT_TO_K06)
            )
            summary = ", ".join(
                f"{tolerance}% to k = {find_converged_kmax(errors[pair_index], tolerance):.2f}"
                for tolerance in (1, 2, 4)
            )
            tolerance_index = 0 if label == "cb x cb" else 1
            if tolerances and (
                abs(error_k03) > TOLERANCES_TO_K03[tolerance_index] or abs(error_k06) > tolerances[tolerance_index]
            ):
                has_failed = True
                summary += " FAILED"
            print(f"{name}, {label}: worst {error_k03:+.2f}% to k = 0.3, {error_k06:+.2f}% to 0.6; {summary}")
        last_bin_errors = errors[:, :BIN_COUNT_TO_K03][:, -1]
        print(f"{name}, all 15 pairs in the last bin below k = 0.3: {last_bin_errors.round(1)}", flush=True)
    if plot:
        plot_errors(errors_by_case, plot)
    raise SystemExit(int(has_failed))


if __name__ == "__main__":
    main()
