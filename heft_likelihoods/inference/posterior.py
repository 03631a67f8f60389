"""A run's posterior as a differentiable function of one vector of sampled parameters."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.pytrees import register_pytree
from heft_likelihoods.cosmology.inputs import evaluate_bounds, resolve_cosmology
from heft_likelihoods.cosmology.parameters import Cosmology, Scalar, compute_s8
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid, SpectraModel
from heft_likelihoods.likelihood.black_box import BlackBoxLikelihoods
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.terms import GaussianTerm, LikelihoodTerm, Params, TheoryState

__all__ = ["DERIVED_FUNCTIONS", "Posterior", "Priors"]

DERIVED_FUNCTIONS: dict[str, Callable[[Cosmology, SpectraModel], Scalar]] = {
    "sigma8": lambda cosmology, model: model.compute_sigma8(cosmology),
    "S8": lambda cosmology, model: compute_s8(model.compute_sigma8(cosmology), cosmology.omega_m),
    "omegam": lambda cosmology, _: cosmology.omega_m,
    "omegab": lambda cosmology, _: cosmology.ombh2 / cosmology.h**2,
    "rdrag": lambda cosmology, model: model.compute_rdrag(cosmology),
    "H0": lambda cosmology, _: cosmology.H0,
    "h": lambda cosmology, _: cosmology.h,
    "ombh2": lambda cosmology, _: cosmology.ombh2,
    "omch2": lambda cosmology, _: cosmology.omch2,
    "As": lambda cosmology, _: cosmology.As,
}
"""The parameters that a theory derives on request."""


@dataclass(frozen=True, eq=False)
class Priors:
    """Independent priors: uniform where `scale` is infinite, else normal; times any `external` densities."""

    low: NDArray
    high: NDArray
    loc: NDArray
    scale: NDArray
    external: Mapping[str, Callable[[Params], Scalar]]  # log-densities of the input parameters

    @property
    def width(self) -> NDArray:
        """The standard deviation of each prior."""
        return np.where(np.isinf(self.scale), (self.high - self.low) / np.sqrt(12), self.scale)

    def compute_pulls(self, x: Array) -> Array:
        """Return the distance from each normal prior's centre in σ, and zero for uniform ones."""
        return (x - self.loc) / self.scale

    def compute_log_density(self, x: Array) -> Array:
        """Return the log-density of the independent priors."""
        volume = np.where(np.isinf(self.scale), self.high - self.low, np.sqrt(2 * np.pi) * self.scale)
        is_within_bounds = ((x >= self.low) & (x <= self.high)).all()
        return jnp.where(is_within_bounds, -(self.compute_pulls(x) ** 2).sum() / 2 - np.log(volume).sum(), -jnp.inf)


@register_pytree("likelihoods")
@dataclass(frozen=True, eq=False)
class Posterior:
    """Likelihoods that share one theory, and priors. Trace its methods inside `jax.enable_x64(True)`.

    A vector `x` contains the parameters `names`.

    Attributes:
        names: The sampled parameters.
        reference: The initial point of fits.
        priors: The priors of the sampled parameters.
        compute_inputs: Adds the fixed parameters and the functions of parameters to the sampled ones.
        compute_outputs: Computes the run's derived parameters from the inputs and the theory's derived values.
        cosmology_names: The inputs that the theory takes.
        model: The theory's spectra.
        likelihoods: The likelihoods that JAX can trace, by name.
        black_box: The other likelihoods, which only `find_best_fit` includes.
    """

    names: tuple[str, ...]
    reference: NDArray
    priors: Priors
    compute_inputs: Callable[[Params], dict[str, Scalar]]
    compute_outputs: Callable[[Params], dict[str, Scalar]]
    cosmology_names: tuple[str, ...]
    model: SpectraModel
    likelihoods: Mapping[str, LikelihoodTerm]
    black_box: BlackBoxLikelihoods | None = None

    def __post_init__(self) -> None:
        vars(self)["likelihoods"] = OrderedDict(self.likelihoods)  # JAX would sort the keys of a plain dictionary

    @property
    def gaussian_terms(self) -> dict[str, GaussianTerm]:
        """The likelihoods that have residuals."""
        return {name: term for name, term in self.likelihoods.items() if isinstance(term, GaussianTerm)}

    @property
    def two_point_terms(self) -> dict[str, Likelihood]:
        """The likelihoods of two-point data."""
        return {name: term for name, term in self.likelihoods.items() if isinstance(term, Likelihood)}

    def compute_params(self, x: Array) -> dict[str, Scalar]:
        """Return every input parameter at `x`."""
        return self.compute_inputs({name: x[index] for index, name in enumerate(self.names)})

    def compute_cosmology(self, params: Params) -> Cosmology:
        """Return the cosmology at the input parameters `params`."""
        return resolve_cosmology({name: params[name] for name in self.cosmology_names}, self.model.compute_sigma8)

    def is_allowed(self, params: Params) -> Array:
        """Return whether the cosmology at `params` is within the model's bounds, and the nuisances are physical."""
        bound_results = evaluate_bounds(self.compute_cosmology(params), self.model.box)
        checks = [is_within_bounds for *_, is_within_bounds in bound_results]
        checks += [term.is_physical(params) for term in self.likelihoods.values()]
        return reduce(jnp.logical_and, checks, jnp.array(True))

    def compute_state(self, params: Params) -> TheoryState:
        """Return the state that the likelihoods take at `params`."""
        if jnp.result_type(float) != np.float64:
            raise InputError("The posterior needs float64. Call or trace it inside `with jax.enable_x64(True):`.")
        return TheoryState(self.compute_cosmology(params), self.model)

    def compute_arguments(self, likelihood: Likelihood, params: Params) -> tuple[PowerSpectrumGrid, Array]:
        """Return the power spectrum grid and the values that `likelihood` takes at `params`."""
        return likelihood.compute_arguments(self.compute_state(params), params)

    def compute_loglikes(self, params: Params) -> Array:
        """Return each log-likelihood, or −∞ unless `is_allowed`."""
        state = self.compute_state(params)
        loglikes = jnp.array([term.compute_loglike(state, params) for term in self.likelihoods.values()])
        return jnp.where(self.is_allowed(params) & ~jnp.isnan(loglikes), loglikes, -jnp.inf)

    def compute_external_log_prior(self, x: Array) -> Array:
        """Return the log-density of the external priors."""
        log_densities = [density(self.compute_params(x)) for density in self.priors.external.values()]
        return jnp.array(log_densities, dtype=float).sum()

    def log_density(self, x: Array) -> Array:
        """Return the log-posterior."""
        return self._compute_log_terms(x).sum()

    def compute_derived(self, x: Array) -> dict[str, Scalar]:
        """Return the run's derived parameters at `x`."""
        params = self.compute_params(x)
        cosmology = self.compute_cosmology(params)
        return self.compute_outputs(
            {name: derive(cosmology, self.model) for name, derive in DERIVED_FUNCTIONS.items()} | params
        )

    def compute_record(self, x: Array) -> Array:
        """Return a chain's columns besides `x`: the log-posterior, log-priors, log-likelihoods and derived values."""
        terms = self._compute_log_terms(x)
        return jnp.concatenate(
            [terms.sum(keepdims=True), terms, jnp.array([*self.compute_derived(x).values()], dtype=float)]
        )

    @cached_property
    def derived_names(self) -> list[str]:
        """The names of the derived parameters, in the order of `compute_derived`."""
        inputs = self.compute_inputs(dict(zip(self.names, self.reference, strict=True)))
        return list(self.compute_outputs(dict.fromkeys(DERIVED_FUNCTIONS, np.nan) | inputs))

    @property
    def record_size(self) -> int:
        """The length of the result of `compute_record`."""
        return 2 + len(self.priors.external) + len(self.likelihoods) + len(self.derived_names)

    def _compute_log_terms(self, x: Array) -> Array:
        """Return the log-density of the independent priors and of each external one, then each log-likelihood."""
        params = self.compute_params(x)
        priors = [self.priors.compute_log_density(x), *(density(params) for density in self.priors.external.values())]
        return jnp.append(jnp.array(priors, dtype=float), self.compute_loglikes(params))
