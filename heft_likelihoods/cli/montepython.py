"""`heft montepython`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import DIRECTORY, INPUT_FILE, packages_path_option, pass_outputs

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs

_JUMPING_FACTOR = "1.7"  # MontePython's scale factor of the proposal


@click.command("montepython", short_help="Install a run as a MontePython likelihood.")
@click.argument("run", type=INPUT_FILE)
@click.option("--install", "montepython_directory", type=DIRECTORY, required=True, help="MontePython's directory.")
@click.option("--name", required=True, help="The likelihood's name in MontePython.")
@click.option(
    "--fit/--no-fit",
    "should_fit",
    default=True,
    help="If the run has no chain yet, start from its best fit or its `ref`.",
)
@packages_path_option
@pass_outputs
def command(
    run: Path, montepython_directory: Path, name: str, should_fit: bool, packages_path: Path | None, outputs: "Outputs"
) -> None:
    """Install RUN as the MontePython likelihood NAME, and write NAME.param and NAME.covmat to the working directory.

    With HEFT or Halofit, every parameter is a nuisance and CLASS isn't rerun. With Boltzmann and classy, the cosmology
    is that of MontePython's CLASS, so that other likelihoods can be added to NAME.param. The start and the proposal
    come from the run's Cobaya chain, if it has one.

    \b
    Example:
      heft montepython yaml/desi_lrg_planck.yaml --install ~/montepython_public --name desi
    """
    import shlex

    from heft_likelihoods.cli.run_files import prepare_run
    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.plugins.montepython.export import export_run
    from heft_likelihoods.plugins.run import configure_terminal_logging

    run_input = prepare_run(run, packages_path)
    outputs.declare_files(Path(f"{name}.param"), overwrite=Overwrite.NEVER)
    if should_fit:
        outputs.declare_files(Path(f"{name}.covmat"), overwrite=Overwrite.NEVER)
    outputs.declare_side_files(Path(), f"{name}.")
    outputs.declare_side_files(montepython_directory)
    configure_terminal_logging()
    result = export_run(run_input, montepython_directory, name, should_fit=should_fit, force=outputs.force)
    outputs.commit_files()
    script_path = result.likelihood_directory.parents[1] / "MontePython.py"
    conf_path = result.likelihood_directory.resolve().parents[2] / "default.conf"
    arguments = ["python", script_path, "run", "--conf", conf_path, "-p", result.param_path, "-o", f"chains/mp_{name}"]
    written_paths = [result.likelihood_directory, result.param_path]
    if result.covmat_path:
        written_paths.append(result.covmat_path)
        # MontePython's updating of the proposal costs more at every step than the likelihood does.
        arguments += ["-c", result.covmat_path, "--update", "0", "-f", _JUMPING_FACTOR]
        click.echo(f"The proposal comes from {result.covariance_origin}.")
    click.echo(f"Wrote {', '.join(map(str, written_paths))}. Next:\n  {shlex.join(map(str, arguments))}")
