"""Cobaya's MPI state on machines where mpi4py is installed but the MPI library fails to load."""

import os
from multiprocessing import current_process

from cobaya import mpi

from heft_likelihoods.core.mpi_launcher import validate_mpi_launch


def configure_mpi() -> None:
    """Run as one process if there is no MPI library, unless a launcher started several."""
    if os.environ.get("COBAYA_NOMPI"):
        return
    # A multiprocessing worker inherits the launcher's environment, but is not a rank. `parent_process` is still None
    # while a spawned worker imports the main module.
    if current_process().name != "MainProcess":
        mpi.set_mpi_disabled()
        return
    validate_mpi_launch()
    try:
        mpi.get_mpi()
    except RuntimeError:  # mpi4py's "cannot load MPI library"; Cobaya handles only ImportError
        mpi.set_mpi_disabled()
