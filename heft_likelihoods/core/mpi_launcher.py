"""A check that the processes started by `mpirun` or `srun` share one MPI communicator."""

import os

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# Slurm's task count is also set in an interactive shell that runs one process, so only its rank is evidence.
_RANK_VARIABLES = ("PMIX_RANK", "SLURM_PROCID")


def validate_mpi_launch() -> None:
    """Exit with one line if a launcher started more processes than MPI connects. Do nothing without a launcher."""
    min_sizes = {name: int(os.environ.get(name) or 1) for name in _SIZE_VARIABLES}
    min_sizes |= {name: int(os.environ.get(name) or 0) + 1 for name in _RANK_VARIABLES}
    variable = max(min_sizes, key=min_sizes.__getitem__)
    if min_sizes[variable] <= 1:
        return
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        first_line = str(error).partition("\n")[0]
        cause = f"mpi4py fails to load ({first_line})"
    else:
        if MPI.COMM_WORLD.Get_size() >= min_sizes[variable]:
            return
        cause = f"MPI.COMM_WORLD has size {MPI.COMM_WORLD.Get_size()}"
    # Not an InputError: under cobaya-run this is raised by an import, where Cobaya would print a traceback.
    raise SystemExit(
        f"Error: several processes were launched ({variable}={os.environ[variable]}), but {cause}, so each would run "
        "an independent copy. Install mpi4py for the launcher's MPI library, or set COBAYA_NOMPI=1 if that is intended."
    )
