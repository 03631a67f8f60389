"""The SKA2 experiment of Martinelli et al. 2022: parameter biases from the Limber approximation, and after debiasing.

Usage, from the repository root: python benchmarks/ska2.py PLOT_DIRECTORY [CASE ...]
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from cobaya.yaml import yaml_load_file

from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.limber_correction.correction import Debiaser
from heft_likelihoods.plugins.posterior import build_model_posterior
from heft_likelihoods.workflows.debias.correction_plot import plot_correction
from heft_likelihoods.workflows.debias.fixed_point import (
    compute_best_fit_correction,
    iterate_fixed_point,
    reweight_debiased_chain,
)
from heft_likelihoods.workflows.debias.run import open_debiasing_run

CASES = ["ska2", "ska2_mnu", "ska2_wcdm", "ska2_fnl", "ska2_fnl_lowz", "ska2_fnl_p"]
NOISY_CASE = "ska2_fnl"
CHAIN_POINT_COUNT = 400
MAX_ITERATION_COUNT = 10


def run_experiment(case, plot_directory):
    start = time.process_time()
    model, name, debiaser = open_debiasing_run(yaml_load_file(f"yaml/{case}.yaml"))
    posterior = build_model_posterior(model)
    true_values = posterior.reference
    # Parameters start alternately 10% above and below their true values; fNL, whose true value is 0, starts at 20.
    initial_point = np.where(true_values == 0, 20, true_values * (1 + 0.1 * (-1) ** np.arange(len(true_values))))
    steps = list(iterate_fixed_point(replace(posterior, reference=initial_point), name, debiaser, MAX_ITERATION_COUNT))
    last_step = steps[-1]
    seconds = time.process_time() - start
    fit, limber_fit = last_step.fit, find_best_fit(posterior)
    shifts = ", ".join(f"{abs(step.parameter_shifts).max():.3g}" for step in steps)
    print(f"\n{case}: {len(steps)} steps in {seconds:.0f} s, with shifts of {shifts} sigma")
    print(f"{'':8}{'sigma':>10}{'Limber':>10}{'debiased':>10}")
    for index, (parameter, error) in enumerate(zip(posterior.names, fit.errors, strict=True)):
        limber_shift = (limber_fit.x[index] - true_values[index]) / error
        debiased_shift = (fit.x[index] - true_values[index]) / error
        print(f"{parameter:8}{error:10.2g}{limber_shift:+10.1f}{debiased_shift:+10.3f}")
    print(f"{'chi2':18}{limber_fit.chi2:10.0f}{fit.chi2:10.3f}", flush=True)
    if case == "ska2":
        plot_correction(
            plot_directory / "ska2_alpha.png",
            debiaser.limber_likelihood.data,
            compute_best_fit_correction(last_step, name),
        )
    if case == NOISY_CASE:
        compare_on_noisy_data(posterior, name, debiaser)


def compare_on_noisy_data(posterior: Posterior, name: str, debiaser: Debiaser):
    """Compare a debiased chain on noisy data with the exact posterior, obtained by importance reweighting."""
    data = debiaser.limber_likelihood.data
    noise = np.linalg.cholesky(data.covariance) @ np.random.default_rng(1).standard_normal(len(data.values))
    debiaser.limber_likelihood = replace(debiaser.limber_likelihood, data=replace(data, values=data.values + noise))
    steps = list(iterate_fixed_point(posterior, name, debiaser, MAX_ITERATION_COUNT))
    reweighting = reweight_debiased_chain(steps[-1], name, debiaser, CHAIN_POINT_COUNT)
    print(f"with noise: {len(steps)} steps. {reweighting.format_report(posterior.names)}")
    print(f"{'':8}{'mean/sigma':>16}{'width':>16}")
    for row in zip(posterior.names, *reweighting.shifts, *reweighting.widths, strict=True):
        print("{:8}{:+8.3f} ± {:.3f}{:+9.1%} ± {:.1%}".format(*row), flush=True)


if __name__ == "__main__":
    for case in sys.argv[2:] or CASES:
        run_experiment(case, Path(sys.argv[1]))
