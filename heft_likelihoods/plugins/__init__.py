"""Adapters for Cobaya and MontePython. They contain no physics."""

from heft_likelihoods.plugins.mpi_setup import configure_mpi

configure_mpi()  # every use of Cobaya loads MPI, so this must precede them all
