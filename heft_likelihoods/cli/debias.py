"""`heft debias`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import (
    INPUT_FILE,
    build_output_option,
    get_side_paths,
    likelihood_option,
    packages_path_option,
    pass_outputs,
)

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


@click.command("debias", short_help="Find the correction that makes Limber's spectra unbiased.")
@click.argument("run", type=INPUT_FILE)
@build_output_option("The .npz file.")
@likelihood_option
@click.option("--steps", "max_step_count", type=click.IntRange(min=1), default=10, help="Maximum number of fits.")
@click.option(
    "--points",
    "point_count",
    type=click.IntRange(min=0),
    default=200,
    help="Number of chain points to reweight; 0 disables the check.",
)
@packages_path_option
@pass_outputs
def command(
    run: Path,
    output: Path,
    likelihood: str | None,
    max_step_count: int,
    point_count: int,
    packages_path: Path | None,
    outputs: "Outputs",
) -> None:
    """Compute alpha = exact - Limber at the centres of RUN's `ref`, fit, and repeat until the fit shifts by less than
    0.05 sigma.

    The command prints the bias of each parameter under Limber's approximation, and the residual bias of a short
    debiased chain. A run reads OUTPUT as `correction`, with `projection: debiased`. Two files with the same stem are
    also written: a proposal covariance for Cobaya (.covmat) and a plot of alpha in units of the errors (.png).

    \b
    Example:
      heft debias yaml/ska2.yaml -o chains/ska2_alpha.npz
    """
    from heft_likelihoods.cli.run_files import prepare_run, register_component_files
    from heft_likelihoods.inference.optimisation.fit import find_best_fit
    from heft_likelihoods.inference.optimisation.fit_file import write_covmat
    from heft_likelihoods.likelihood.limber_correction.correction_file import save_correction
    from heft_likelihoods.plugins.posterior import build_model_posterior
    from heft_likelihoods.plugins.run import configure_terminal_logging
    from heft_likelihoods.workflows.debias.correction_plot import plot_correction
    from heft_likelihoods.workflows.debias.fixed_point import (
        compute_best_fit_correction,
        iterate_fixed_point,
        reweight_debiased_chain,
    )
    from heft_likelihoods.workflows.debias.reweighting import JACKKNIFE_BLOCK_COUNT
    from heft_likelihoods.workflows.debias.run import open_debiasing_run
    from heft_likelihoods.workflows.fit.summary import format_debias_table

    covmat_path, plot_path = get_side_paths(output, ".covmat", ".png")
    if 0 < point_count < JACKKNIFE_BLOCK_COUNT:
        raise click.BadParameter(
            f"got {point_count}, expected 0 or at least {JACKKNIFE_BLOCK_COUNT} points.", param_hint="--points"
        )
    run_input = prepare_run(run, packages_path, unread_options=["correction"])
    outputs.declare_files(output, covmat_path, plot_path)
    configure_terminal_logging()
    model, name, debiaser = open_debiasing_run(run_input, likelihood)
    register_component_files(model)
    outputs.validate_paths()
    posterior = build_model_posterior(model)
    for step_number, step in enumerate(iterate_fixed_point(posterior, name, debiaser, max_step_count), 1):
        index = abs(step.parameter_shifts).argmax()
        largest_shift = f"{posterior.names[index]}, {step.parameter_shifts[index]:+.3g} sigma"
        click.echo(f"Step {step_number}: chi2 = {step.fit.chi2:.3f}; largest shift: {largest_shift}.")

    fit, alpha = step.fit, compute_best_fit_correction(step, name)
    save_correction(
        output, debiaser.likelihood_spec, debiaser.limber_likelihood, step.point, alpha, step.reference_offset
    )
    write_covmat(covmat_path, posterior.names, fit.proposal_covariance)
    plot_correction(plot_path, debiaser.limber_likelihood.data, alpha)
    outputs.commit_files()
    click.echo(f"Converged. Wrote {output}, {covmat_path} and {plot_path}.\n")

    click.echo(format_debias_table(posterior, fit, find_best_fit(posterior, fit.x)))
    if point_count:
        click.echo("\n" + reweight_debiased_chain(step, name, debiaser, point_count).format_report(posterior.names))
        if debiaser.likelihood_spec.options.reference == "camb":
            click.echo("CAMB's extra terms are held constant, in this check too.")
