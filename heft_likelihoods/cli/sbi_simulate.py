"""`heft sbi simulate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import DIRECTORY, INPUT_FILE, build_output_option, pass_outputs
from heft_likelihoods.cli.train import batch_options

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


@click.command("simulate", short_help="Generate mock galaxies and measure their bispectra.")
@click.argument("settings", type=INPUT_FILE)
@build_output_option("The output directory, for training.npz and one file for each test.", type=DIRECTORY)
@click.option("--only", multiple=True, metavar="NAME", help="Generate only this set: training, or a test. Repeatable.")
@batch_options
@pass_outputs
def command(
    settings: Path, output: Path, only: tuple[str, ...], cache: str, workers: int | None, mpi: bool, outputs: "Outputs"
) -> None:
    """Generate the training set and the mock challenge that the YAML file SETTINGS describes.

    Halos come from the built-in solver or from Rockstar files. They are cached, so other HODs, surveys or bins need no
    new simulation, and an interrupted run resumes when the command is repeated.

    \b
    Examples:
      heft sbi simulate yaml/sbi/boxes.yaml -o mocks
      heft sbi simulate yaml/sbi/quijote_cmass.yaml -o mocks --only training --workers 16
    """
    # Otherwise this process would preallocate most of a GPU's memory, which its workers need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from heft_likelihoods.cli.run_files import register_named_files
    from heft_likelihoods.core.batch import open_executor
    from heft_likelihoods.core.errors import InputError, format_suggestion
    from heft_likelihoods.core.outputs import Overwrite, validate_directory
    from heft_likelihoods.sbi.mocks.forward_model import make_mocks
    from heft_likelihoods.sbi.mocks.jobs import build_mock_specs, select_worker_count
    from heft_likelihoods.sbi.mocks.options import read_mock_settings

    mock_settings = read_mock_settings(settings)
    for name in only:
        if name not in mock_settings.sets:
            raise InputError(f"{settings} has no set {name!r}. {format_suggestion(name, mock_settings.sets)}")
    specs = [spec for name, spec in build_mock_specs(mock_settings, str(settings)).items() if name in only or not only]
    workers = select_worker_count(specs, 1 if mpi else workers)
    register_named_files(mock_settings.model_dump(), [Path()])  # worker processes read them
    outputs.declare_files(*(output / f"{spec.name}.npz" for spec in specs), overwrite=Overwrite.SAME_ARGUMENTS)
    validate_directory(Path(cache))
    with open_executor(workers, mpi) as executor:
        for spec in specs:
            click.echo(f"{spec.name}: halos from log M = {spec.log_mass:g}; logMmin {spec.priors['logMmin']}.")
            mocks = make_mocks(mock_settings, spec, cache, executor)
            mocks.save(path := output / f"{spec.name}.npz")
            outputs.commit_files()
            excluded_count = mocks.provenance["drawn"] - len(mocks)
            click.echo(
                f"Wrote {path}: {len(mocks)} mocks; {excluded_count} more had under {mock_settings.min_galaxies} "
                "galaxies."
            )
