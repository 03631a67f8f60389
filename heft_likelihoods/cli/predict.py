"""`heft predict`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import (
    INPUT_FILE,
    build_output_option,
    likelihood_option,
    packages_path_option,
    pass_outputs,
)

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


@click.command("predict", short_help="Write a run's theory band powers as a SACC file.")
@click.argument("run", type=INPUT_FILE)
@build_output_option("The output SACC file.")
@click.option("--noise", is_flag=True, help="Add a draw from the covariance, marginalised calibrations included.")
@click.option("--seed", type=click.IntRange(min=0), default=0, help="The random seed of --noise.")
@click.option(
    "--standalone", is_flag=True, help="For other codes: apply the run's options to the windows, beams and covariance."
)
@likelihood_option
@packages_path_option
@pass_outputs
def command(
    run: Path,
    output: Path,
    noise: bool,
    seed: int,
    standalone: bool,
    likelihood: str | None,
    packages_path: Path | None,
    outputs: "Outputs",
) -> None:
    """Write the band powers of RUN after scale cuts, with their windows and covariance.

    Parameters are at their fixed values, else at the centres of their `ref`, and marginalised ones at their prior
    means. As the `data` of RUN, the output gives chi2 = 0 and the same likelihood.

    With --standalone, the windows include `transfer`, the beams include `nside`, and the covariance includes Hartlap's
    factor and the terms from marginalising dz, wz, nz and m. RUN would apply those a second time.

    \b
    Example:
      heft predict yaml/quickstart.yaml -o mock.sacc --noise --seed 1
    """
    from heft_likelihoods.cli.run_files import open_run, prepare_run
    from heft_likelihoods.data.sacc.writer import write_sacc
    from heft_likelihoods.plugins.run import configure_terminal_logging, get_spectra_likelihood
    from heft_likelihoods.workflows.predict.prediction import predict_dataset

    run_input = prepare_run(run, packages_path)
    outputs.declare_files(output)
    configure_terminal_logging()
    model = open_run(run_input, outputs)
    data = predict_dataset(model, likelihood, standalone=standalone, noise_seed=seed if noise else None)
    # The run's `NAME: null` is valid only for a tracer that the file declares.
    excluded_tracers = [
        name for name, options in get_spectra_likelihood(model, likelihood).options.tracers.items() if not options
    ]
    write_sacc(data, output, placeholder_tracers=[] if standalone else excluded_tracers)
    outputs.commit_files()
    click.echo(f"Wrote {len(data.values)} band powers to {output}.")
