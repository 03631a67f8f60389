"""`heft init`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from heft_likelihoods.cli.shared_options import INPUT_FILE, build_output_option, pass_outputs

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


@click.command("init", short_help="Write a commented run file for a SACC file.")
@click.argument("data", type=INPUT_FILE)
@build_output_option("The output run file.", suffixes=(".yaml", ".yml"), default="run.yaml")
@click.option(
    "--kind",
    type=(str, click.Choice(["galaxies", "shear", "cmb_lensing"])),
    multiple=True,
    metavar="TRACER KIND",
    help="The kind of a tracer, if the file doesn't specify it: galaxies, shear or cmb_lensing.",
)
@click.option("--without", multiple=True, metavar="TRACER", help="Exclude this tracer.")
@click.option(
    "--beam/--no-beam",
    default=None,
    help="Whether the band powers include the file's beams. If unset, only those insensitive to the beams are used.",
)
@pass_outputs
def command(
    data: Path,
    output: Path,
    kind: Sequence[tuple[str, Any]],
    without: Sequence[str],
    beam: bool | None,
    outputs: "Outputs",
) -> None:
    """Write a run file for DATA, ready for `cobaya-run`: tracers, scale cuts, priors, initial biases and a sampler.

    The run is initialised once before it is written. Its comments list the excluded data with the reasons, and mark
    the placeholder priors.

    \b
    Example:
      heft init survey.sacc -o run.yaml
    """
    import logging

    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.workflows.init.config_writer import write_initial_config

    outputs.declare_files(output, overwrite=Overwrite.NEVER)
    # The log is suppressed, since it contains the best-fit cosmology, which would unblind the analysis.
    logging.basicConfig(handlers=[logging.NullHandler()])
    click.echo(f"Selecting scale cuts and biases for {data}, then initialising the run once.", err=True)
    notes = write_initial_config(data, output, dict(kind) | dict.fromkeys(without), beam)
    outputs.commit_files()
    for note in notes:
        click.echo(f"- {note}")
    click.echo(f"Wrote {output}. Next: cobaya-run {output}")
