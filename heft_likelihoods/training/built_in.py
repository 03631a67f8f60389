"""Rebuilds the built-in emulator: `python -m heft_likelihoods.training.built_in --help`."""

from concurrent.futures import Executor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import click

from heft_likelihoods.core.batch import open_executor
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.emulator import BUILT_IN_PATH
from heft_likelihoods.training.boxes import WIDE_BOUNDS
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.distil import EFFORTS, distil
from heft_likelihoods.training.teachers.aemulus import AEMULUS_KMAX, AEMULUS_ZMAX, CALIBRATION_BOUNDS, Aemulus


def train_built_in_emulator(
    weights: Path, output: Path, effort_name: str, cache: Path | None, executor: Executor | None = None
) -> None:
    """Train an emulator within `WIDE_BOUNDS` on the Aemulus ν `weights`, and write it to `output`."""
    teacher, effort = Aemulus(weights), EFFORTS[effort_name]
    # The Aemulus ν networks have fine structure, most of it at high mnu, so most samples are within their bounds.
    extra_points = build_design(CALIBRATION_BOUNDS, 3 * effort.lessons, seed=2, kind="edges")
    extra_points += build_design({**CALIBRATION_BOUNDS, "mnu": (0.34, 0.47)}, 2 * effort.lessons, seed=3, kind="edges")
    emulator = distil(
        teacher,
        WIDE_BOUNDS,
        FIELDS[:5],
        AEMULUS_KMAX,
        AEMULUS_ZMAX,
        effort,
        cache=cache,
        executor=executor,
        extra_points=extra_points,
    )
    provenance = {
        "teacher": "Aemulus nu (DeRose et al. 2023, arXiv:2303.09762)",
        "sha256": teacher.sha256,
        "effort": asdict(effort),
        "versions": {package: version(package) for package in ("classy", "velocileptors", "jax")},
    }
    emulator.save(output, metadata={"made_from": provenance})


@click.command()
@click.argument("weights", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default=BUILT_IN_PATH,
    help="The emulator file.  [default: the built-in emulator's]",
)
@click.option("--effort", type=click.Choice(list(EFFORTS)), default="thorough", show_default=True)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    help="Cache directory, from which an interrupted run resumes.",
)
@click.option("--workers", type=click.IntRange(1), help="Number of worker processes.  [default: one per core]")
@click.option("--mpi", is_flag=True, help="Use the MPI ranks of mpirun as workers.")
def command(weights: Path, output: Path, effort: str, cache: Path, workers: int | None, mpi: bool) -> None:
    """Rebuild the built-in emulator from the WEIGHTS of the Aemulus ν networks.

    \b
    python -m heft_likelihoods.training.built_in aemulus_nu/weights.npz --cache /tmp/heft
    """
    try:
        with open_executor(workers, mpi) as executor:
            train_built_in_emulator(weights, output, effort, cache, executor)
    except InputError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    command()
