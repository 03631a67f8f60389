"""`heft blind`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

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


@click.command("blind", short_help="Shift a run's data by a hidden cosmology, or undo that.")
@click.argument("source", type=INPUT_FILE)
@build_output_option("The output SACC file.")
@click.option("--undo", is_flag=True, help="SOURCE is a blinded SACC file: write its original data.")
@click.option(
    "--passphrase-file",
    type=click.File(encoding="utf-8-sig", errors="replace"),
    help="Read the passphrase from this file, or from standard input for -, instead of prompting.",
)
@click.option(
    "--width",
    type=(str, click.FloatRange(min=0)),
    multiple=True,
    metavar="NAME SIZE",
    help="The maximum shift of omegam, sigma8, H0, ns, w or wa.  [default: omegam 0.03, sigma8 0.05]",
)
@likelihood_option
@packages_path_option
@pass_outputs
def command(
    source: Path,
    output: Path,
    undo: bool,
    passphrase_file: TextIO | None,
    width: Sequence[tuple[str, float]],
    likelihood: str | None,
    packages_path: Path | None,
    outputs: "Outputs",
) -> None:
    """Add to the data of the run SOURCE the change in its theory from its `ref` to a cosmology drawn from a passphrase.

    The same passphrase always draws the same cosmology, which is never shown or stored. Points that the run can't
    model are removed. OUTPUT stores the original encrypted, so --undo needs only that file and the passphrase.

    \b
    Example:
      heft blind run.yaml -o blinded.sacc
      heft blind --undo blinded.sacc -o original.sacc
    """
    import logging

    from heft_likelihoods.cli.run_files import open_run, prepare_run
    from heft_likelihoods.core.errors import InputError
    from heft_likelihoods.core.files import register_input
    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.data.sacc.reader import load_sacc
    from heft_likelihoods.data.sacc.writer import save_sacc
    from heft_likelihoods.data.text_tables.files import get_file_signature
    from heft_likelihoods.workflows.blind.sacc_file import write_unblinded_sacc

    if not undo and source.suffix not in (".yaml", ".yml"):
        raise InputError(
            f"{source}: blinding requires a run (.yaml), which `heft init` writes. To unblind, add --undo."
        )
    if passphrase_file:
        # Standard input may be redirected from the output path.
        passphrase_path = getattr(passphrase_file, "name", "<stdin>")
        register_input("/dev/stdin" if passphrase_path == "<stdin>" else passphrase_path)
    run_input = source if undo else prepare_run(source, packages_path)
    outputs.declare_files(output, overwrite=Overwrite.NEVER if undo else Overwrite.SAME_COMMAND)
    if passphrase_file:
        passphrase = passphrase_file.read().strip()
    else:
        passphrase = click.prompt("Passphrase", hide_input=True, confirmation_prompt=not undo).strip()
    if not passphrase:
        raise InputError("The passphrase is empty.")

    if undo:
        write_unblinded_sacc(load_sacc(get_file_signature(source).path, str(source)), passphrase, str(source), output)
        report = "Restored the original data."
    else:
        from heft_likelihoods.core.compile_cache import disable_cache_writes
        from heft_likelihoods.workflows.blind.run import blind_run
        from heft_likelihoods.workflows.blind.shift import DEFAULT_WIDTHS

        logging.basicConfig(handlers=[logging.NullHandler()])  # the log of `fiducial: auto` has the unblinded best fit
        with disable_cache_writes():  # compiled programs embed the unblinded data
            model = open_run(run_input, outputs)
            file, report = blind_run(model, likelihood, DEFAULT_WIDTHS | dict(width), passphrase)
        save_sacc(file, output)
    outputs.commit_files()
    click.echo(f"{report}\nWrote {output}.")
