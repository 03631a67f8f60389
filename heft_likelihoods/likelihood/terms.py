"""`LikelihoodTerm`: one factor of a run's likelihood, as a JAX function."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax import Array

from heft_likelihoods.cosmology.parameters import Cosmology, Scalar
from heft_likelihoods.cosmology.power_spectra import SpectraModel

__all__ = ["GaussianTerm", "LikelihoodTerm", "Params", "TheoryState"]

Params = Mapping[str, Scalar]


class TheoryState(NamedTuple):
    """The cosmology of one step, and the model that gives its distances, σ8 and spectra."""

    cosmology: Cosmology
    model: SpectraModel


class LikelihoodTerm(ABC):
    """A log-likelihood that JAX can trace.

    A Cobaya likelihood whose attribute `term` is one of these is compiled into `heft fit`, `Transport`, `NUTS` and
    `load_likelihood`. Subclass `GaussianTerm` if −2 ln L is a sum of squares, which makes fits faster.
    """

    @property
    def parameter_names(self) -> Sequence[str]:
        """The run's parameters that it reads, besides the cosmology."""
        return ()

    @abstractmethod
    def compute_loglike(self, state: TheoryState, params: Params) -> Array:
        """Return ln L, given all input parameters of the run."""

    def is_physical(self, params: Params) -> Array | bool:
        """Return whether its parameters are valid. A point where they are not is rejected."""
        return True


class GaussianTerm(LikelihoodTerm):
    """A likelihood whose χ² is the squared norm of a vector of residuals."""

    @property
    @abstractmethod
    def degrees_of_freedom(self) -> int:
        """The number of data points, less any parameters that it marginalises under flat priors."""

    @abstractmethod
    def compute_residuals(self, state: TheoryState, params: Params) -> Array:
        """Return the whitened residuals."""

    def compute_loglike(self, state: TheoryState, params: Params) -> Array:
        return -(self.compute_residuals(state, params) ** 2).sum() / 2
