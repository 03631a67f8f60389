"""The `heft simulate` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from heft_likelihoods.cli.shared_options import INPUT_FILE, build_output_option, pass_outputs
from heft_likelihoods.cli.train import batch_options, parse_parameter_overrides

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs


def _parse_redshifts(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[float]:
    parts: list[Any] = [part for value in values for part in value.split(",")]
    return [click.FLOAT.convert(part, option, context) for part in parts]


@click.command("simulate", short_help="Run particle-mesh simulations and measure their basis spectra.")
@click.argument("design", type=INPUT_FILE, required=False)
@build_output_option("The suite file, which `heft train` reads.", suffixes=(".npz",))
@click.option("--box", type=float, default=500.0, help="Side length of the periodic box in Mpc/h.")
@click.option("--particles", type=int, default=256, help="Number of particles per dimension.")
@click.option(
    "--z",
    multiple=True,
    callback=_parse_redshifts,
    help="Output redshifts, repeated or comma-separated.  [default: 8 from 0 to 3]",
)
@click.option("--seed", type=int, default=0, help="Seed of the initial phases. Row i of a design uses seed + i.")
@click.option(
    "--param",
    "parameter_overrides",
    multiple=True,
    callback=parse_parameter_overrides,
    metavar="NAME=VALUE",
    help="Override a parameter of the Planck cosmology.",
)
@click.option("--mesh", type=int, help="Force mesh cells per dimension.  [default: twice --particles]")
@click.option("--steps", type=int, default=12, help="Minimum number of time steps to the last output.")
@click.option("--order", type=int, default=3, help="LPT order of the initial conditions: 1, 2 or 3.")
@click.option("--z-start", type=float, default=12.0, help="The redshift of the initial conditions.")
@click.option("--fixed/--gaussian", default=True, help="Use fixed or Gaussian amplitudes for the initial modes.")
@click.option("--paired/--unpaired", default=True, help="Average with a second run of opposite sign.")
@click.option("--filter", "cutoff", type=float, default=1.5, help="Cutoff k of the linear field's filter, in h/Mpc.")
@click.option("--control-variates/--raw", default=True, help="Reduce variance with Zel'dovich control variates.")
@batch_options
@pass_outputs
def command(
    design: Path | None,
    output: Path,
    z: list[float],
    seed: int,
    parameter_overrides: dict[str, float],
    cache: str,
    workers: int | None,
    mpi: bool,
    outputs: "Outputs",
    **options: Any,
) -> None:
    """Simulate one cosmology, or each row of a DESIGN from `heft budget design`, and write the basis spectra.

    The output contains k, z, and spectra and errors with shape (redshift, pair, k); a design adds a leading axis. The
    errors are those of one unpaired Gaussian run. Repeat the command to resume an interrupted design.

    \b
    Examples:
      heft simulate --box 500 --particles 256 --z 0.5 --seed 1 -o out.npz
      heft simulate --box 250 --particles 128 --z 0,1 --param sigma8=0.7 --param w=-0.9 -o out.npz
      heft simulate design.txt -o suite.npz
    """
    # Preallocation in this process would leave no GPU memory for the worker process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from heft_likelihoods.core.batch import open_executor
    from heft_likelihoods.core.errors import InputError
    from heft_likelihoods.core.outputs import Overwrite, validate_directory
    from heft_likelihoods.simulation.linear import planck_with
    from heft_likelihoods.simulation.runs import simulate_cosmology, simulate_design
    from heft_likelihoods.simulation.settings import (
        TRAINING_REDSHIFTS,
        Settings,
        compute_max_concurrent_runs,
        get_default_worker_count,
    )
    from heft_likelihoods.training.design_file import read_design

    if design and parameter_overrides:
        raise click.UsageError("A design sets every parameter, so --param can't be used with it.")
    if not design and (mpi or workers):
        raise click.UsageError("--workers and --mpi parallelise over the rows of a design. Give DESIGN, or omit them.")
    outputs.declare_files(output, overwrite=Overwrite.SAME_ARGUMENTS)
    settings = Settings(z=tuple(z) or TRAINING_REDSHIFTS, **options)
    compute_max_concurrent_runs(settings, 1 if mpi else workers or 1)
    if design:
        validate_directory(Path(cache))
        points = read_design(design)
        with open_executor(workers or get_default_worker_count(settings), mpi) as executor:
            suite = simulate_design(points, settings, seed, cache, executor)
    else:
        suite = simulate_cosmology(planck_with(parameter_overrides), settings, seed, progress=True)
    suite.save(output)
    outputs.commit_files()
    click.echo(
        f"Wrote {output}: k up to {suite.k[-1]:.2f} h/Mpc, and converged to about {settings.converged_kmax:.2f}."
    )
    if design and len(suite) < len(points):
        raise InputError(f"{len(points) - len(suite)} of {len(points)} runs failed. Repeat the command to retry them.")
