"""MontePython likelihoods. Exported files import `MontePythonRun` from here."""

from heft_likelihoods.plugins.montepython.likelihood import MontePythonRun

__all__ = ["MontePythonRun"]
