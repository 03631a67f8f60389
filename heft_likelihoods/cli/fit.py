"""`heft fit`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import (
    INPUT_FILE,
    build_output_option,
    get_side_paths,
    packages_path_option,
    pass_outputs,
)

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


@click.command("fit", short_help="Find a run's best fit, with Fisher errors and goodness of fit.")
@click.argument("run", type=INPUT_FILE)
@build_output_option("The YAML file.")
@click.option(
    "--restarts",
    "restart_count",
    type=click.IntRange(min=0),
    default=8,
    help="Number of additional initial points, to search for higher modes.",
)
@packages_path_option
@pass_outputs
def command(run: Path, output: Path, restart_count: int, packages_path: Path | None, outputs: "Outputs") -> None:
    """Maximise the posterior of RUN with gradients, starting from the centres of its parameters' `ref`.

    OUTPUT contains the parameters, their Fisher errors, the best-fit values of the marginalised parameters, and chi2
    with its p-value for each spectrum; a run reads it as `fiducial`. Two files with the same stem are also written: a
    proposal covariance for Cobaya (.covmat) and a plot of data, model and residuals (.png).

    \b
    Example:
      heft fit yaml/quickstart.yaml -o best.yaml
    """
    from heft_likelihoods.cli.run_files import open_run, prepare_run
    from heft_likelihoods.inference.optimisation.fit import find_best_fit
    from heft_likelihoods.inference.optimisation.fit_file import write_covmat, write_fit
    from heft_likelihoods.plugins.posterior import build_model_posterior
    from heft_likelihoods.plugins.run import configure_terminal_logging
    from heft_likelihoods.workflows.fit.plot import plot_fit
    from heft_likelihoods.workflows.fit.summary import build_fit_summary, format_fit_table, predict_best_fit

    covmat_path, plot_path = get_side_paths(output, ".covmat", ".png")
    run_input = prepare_run(run, packages_path)
    outputs.declare_files(output, covmat_path, plot_path)
    configure_terminal_logging()
    model = open_run(run_input, outputs)
    posterior = build_model_posterior(model, allow_black_box=True)
    fit = find_best_fit(posterior, restart_count=restart_count)
    predictions = predict_best_fit(posterior, fit)
    summary = build_fit_summary(posterior, fit, predictions, str(run))
    write_fit(output, summary)
    write_covmat(covmat_path, posterior.names, fit.proposal_covariance)
    fits = [(likelihood.data, predictions[name]) for name, likelihood in posterior.two_point_terms.items()]
    plot_fit(plot_path, fits)
    outputs.commit_files()
    click.echo(f"{format_fit_table(summary)}\n\nWrote {output}, {covmat_path} and {plot_path}.")
