"""`load_likelihood`: a Cobaya run as Python functions of a dictionary of parameters."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import chdir
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cobaya.model import Model
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import build_validated_cosmology
from heft_likelihoods.data.dataset import Dataset, DenseDataset
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.conditional import ConditionalModes, compute_mode_response, condition_modes
from heft_likelihoods.likelihood.config import build_unknown_parameter_error
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.posterior import build_model_posterior, list_black_box_components
from heft_likelihoods.plugins.provenance import ProvenanceRecorder
from heft_likelihoods.plugins.run import RunInput, convert_cobaya_errors, open_model, read_run

__all__ = ["RunLikelihood", "load_likelihood"]

_MAX_CACHED_LIKELIHOODS = 4


def load_likelihood(run: RunInput) -> "RunLikelihood":
    """Build the likelihood of a Cobaya run.

    Args:
        run: The path of a YAML file, YAML text, or a dictionary. Its `sampler` and `post` blocks are ignored.
            Relative paths in it start from the working directory.

    Returns:
        The likelihood. Each of its methods compiles at its first call.

    Raises:
        InputError: If the run or one of its input files is invalid.
    """
    info = read_run(run)
    model = open_model(info)
    likelihood = RunLikelihood(_RunSource(uuid.uuid4(), info, Path.cwd(), _list_input_hashes(model)))
    likelihood.model = model
    return likelihood


@dataclass(frozen=True)
class _RunSource:
    """The inputs from which another process rebuilds the same likelihood."""

    key: uuid.UUID
    info: Mapping[str, Any] = field(compare=False)
    working_directory: Path = field(compare=False)
    input_hashes: list[str] = field(compare=False)


class RunLikelihood:
    """The likelihood of a run, without its priors, as functions of a dictionary of parameters.

    Create one with `load_likelihood`. In every method, `params` maps parameter names to values, in the units that the
    run uses. A sampled parameter that it omits is at the centre of its `ref`, and a fixed parameter may be overridden.
    An unknown name, a parameter that is a function of others, or a non-finite value raises `InputError`.

    A run with `Boltzmann` or another package's likelihood is evaluated by Cobaya: it has no gradient, and its fixed
    parameters can't be overridden. A pickled copy contains only the run, and is rebuilt once per process at first use.
    """

    def __init__(self, source: _RunSource) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Callable[[_RunSource], "RunLikelihood"], tuple[_RunSource]]:
        return _restore_likelihood, (self._source,)

    @cached_property
    def model(self) -> Model:
        """Cobaya's model of the run."""
        with chdir(self._source.working_directory):
            model = open_model(self._source.info)
        if changed_hashes := set(_list_input_hashes(model)) - set(self._source.input_hashes):
            raise InputError(f"{min(changed_hashes).split(maxsplit=1)[1]} has changed since `load_likelihood` read it.")
        return model

    @cached_property
    def parameters(self) -> Parameters:
        """The run's sampled, fixed, function and derived parameters, and its priors."""
        return read_parameters(self.model)

    @cached_property
    def names(self) -> list[str]:
        """The names of the sampled parameters, in Cobaya's order. Marginalised parameters are not among them."""
        return list(self.parameters.priors)

    @cached_property
    def reference(self) -> dict[str, float]:
        """The centre of each sampled parameter's `ref`, or of its prior if it has no `ref`, in the order of `names`."""
        return dict(self.parameters.reference)

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior, priors included, as JAX functions of a vector of shape (len(names),).

        Call or trace its methods inside `jax.enable_x64(True)`.

        Raises:
            InputError: If the run is not differentiable, or a prior is neither uniform nor normal.
        """
        return build_model_posterior(self.model)

    @property
    def data(self) -> dict[str, Dataset]:
        """The data of each two-point likelihood after scale cuts, keyed by its name in the run.

        Each has `values`, shape (point_count,); `covariance`, shape (point_count, point_count); `spectra`; and
        `slices`, the rows of each spectrum. The concatenated `values` are in the order of `predict`.
        """
        return {name: DenseDataset(**vars(component.term.data)) for name, component in self._components.items()}

    def predict(self, params: Mapping[str, float]) -> NDArray[np.float64]:
        """Compute the model of the data vector.

        Args:
            params: Parameter values by name. A marginalised parameter that it omits is at its prior mean.

        Returns:
            The band powers of all two-point likelihoods after scale cuts, shape (total_point_count,), in the order and
            the units of `data`: C_ℓ, without factors of ℓ.

        Raises:
            InputError: If the cosmology is outside the theory's parameter bounds, or a nuisance is unphysical.
        """
        modes = [(component.term.parameter_map.solve_modes(params),) for component in self._components.values()]
        return np.concatenate(self._compiled_predict(params, modes))

    def estimate_marginalised(self, params: Mapping[str, float]) -> dict[str, float]:
        """Compute the conditional mean of each marginalised parameter, given the data and `params`.

        `predict(params | result)` then gives the band powers that fit the data.

        Args:
            params: Values of sampled or fixed parameters by name.

        Returns:
            The means by name. A prior on n(z) bin amplitudes contributes its unit-normal modes, such as `nz_src0_0`.

        Raises:
            InputError: If the cosmology is outside the theory's parameter bounds, or a nuisance is unphysical.
        """
        return {
            name: value
            for likelihood, conditional in self._condition_on_data(params)
            for name, value in likelihood.parameter_map.convert_modes(conditional.mean).items()
        }

    def draw_marginalised(
        self, params: Mapping[str, float], draw_count: int = 1, seed: int | np.random.Generator | None = None
    ) -> list[dict[str, float]]:
        """Sample the marginalised parameters from their Gaussian distribution, given the data and `params`.

        Args:
            params: Values of sampled or fixed parameters by name.
            draw_count: The number of independent draws.
            seed: A seed or a generator for `numpy.random.default_rng`.

        Returns:
            `draw_count` dictionaries with the keys of `estimate_marginalised`.

        Raises:
            InputError: If the cosmology is outside the theory's parameter bounds, or a nuisance is unphysical.
        """
        rng = np.random.default_rng(seed)
        draws: list[dict[str, float]] = [{} for _ in range(draw_count)]
        for likelihood, conditional in self._condition_on_data(params):
            for draw, modes in zip(draws, conditional.draw_modes(rng, draw_count), strict=True):
                draw |= likelihood.parameter_map.convert_modes(modes)
        return draws

    def loglike(self, params: Mapping[str, float]) -> float:
        """Compute the sum of the run's log-likelihoods, without the priors of the sampled parameters.

        Args:
            params: Values of sampled or fixed parameters by name.

        Returns:
            ln L, with the marginalised parameters integrated out and without the constant −½ ln det 2πC of the data
            covariance. It is −∞ outside the theory's parameter bounds and for unphysical nuisances.
        """
        vector = self._build_vector(params)
        if self._is_differentiable:
            return float(self._compiled_loglike(vector))
        with convert_cobaya_errors({}):
            return float(self.model.loglike(self.reference | dict(params), return_derived=False))

    def value_and_grad(self, params: Mapping[str, float]) -> tuple[float, dict[str, float]]:
        """Compute `loglike` and its gradient, by automatic differentiation in float64.

        Args:
            params: Values of sampled or fixed parameters by name.

        Returns:
            ln L, and its derivative with respect to each of `names`. The derivatives are zero where ln L is −∞.

        Raises:
            InputError: If the run has `Boltzmann` or a likelihood that is not differentiable.
        """
        value, gradient = self._compiled_value_and_grad(self._build_vector(params))
        return float(value), dict(zip(self.names, np.where(np.isfinite(value), gradient, 0.0).tolist(), strict=False))

    @cached_property
    def _components(self) -> dict[str, AngularSpectra]:
        return {
            name: component
            for name, component in self.model.likelihood.items()
            if isinstance(component, AngularSpectra)
        }

    @cached_property
    def _default_values(self) -> dict[str, float]:
        return {**self.parameters.reference, **self.parameters.fixed}

    @cached_property
    def _marginalised_names(self) -> set[str]:
        parameter_maps = [component.term.parameter_map for component in self._components.values()]
        return {
            name
            for parameter_map in parameter_maps
            for prior in parameter_map.marginalised_priors
            for name in prior.value_names
        }

    @cached_property
    def _is_differentiable(self) -> bool:
        return not list_black_box_components(self.model)

    @cached_property
    def _posterior_without_priors(self) -> Posterior:
        return build_model_posterior(self.model, include_priors=False)

    @cached_property
    def _compiled_loglike(self) -> Callable[..., Any]:
        return compile_function(Partial(self._trace_loglike, self._posterior_without_priors))

    @cached_property
    def _compiled_value_and_grad(self) -> Callable[..., Any]:
        compute_value_and_grad = jax.value_and_grad(self._trace_loglike, argnums=1)
        return compile_function(Partial(compute_value_and_grad, self._posterior_without_priors))

    @cached_property
    def _compiled_predict(self) -> Callable[..., list[Any]]:
        return self._compile_for_components(Likelihood.predict_data)

    @cached_property
    def _compiled_responses(self) -> Callable[..., list[Any]]:
        return self._compile_for_components(compute_mode_response)

    def _condition_on_data(self, params: Mapping[str, float]) -> list[tuple[Likelihood, ConditionalModes]]:
        """Return each likelihood with the conditional distribution of its modes."""
        self._build_vector(params)
        terms = [component.term for component in self._components.values()]
        responses = self._compiled_responses(params, [()] * len(terms))
        return [(term, condition_modes(term, *response)) for term, response in zip(terms, responses, strict=True)]

    def _compile_for_components(self, function: Callable[..., Any]) -> Callable[..., list[Any]]:
        """Compile `function(term, spectrum_grid, values, *arguments)` for all two-point likelihoods.

        The result takes `params` and one tuple of `arguments` per likelihood, and returns one value per likelihood.
        """
        components = list(self._components.values())

        def trace_at_vector(terms: list[Likelihood], vector: Array, arguments: list[tuple]) -> tuple[list[Any], Array]:
            posterior, inputs = self._posterior_without_priors, self._trace_inputs(vector)
            results = [
                function(term, *posterior.compute_arguments(term, inputs), *term_arguments)
                for term, term_arguments in zip(terms, arguments, strict=True)
            ]
            return results, posterior.is_allowed(inputs)

        def trace_at_states(terms: list[Likelihood], arguments: list[tuple]) -> list[Any]:
            return [
                component.evaluate_at_state(function, term, *term_arguments)
                for component, term, term_arguments in zip(components, terms, arguments, strict=True)
            ]

        terms = [component.term for component in components]
        evaluate_at_vector = compile_function(Partial(trace_at_vector, terms))
        evaluate_at_states = compile_function(Partial(trace_at_states, terms))

        def evaluate_components(params: Mapping[str, float], arguments: list[tuple]) -> list[Any]:
            run_params = {name: value for name, value in params.items() if name not in self._marginalised_names}
            if self._is_differentiable:
                results, is_allowed = evaluate_at_vector(self._build_vector(run_params), arguments)
            elif is_allowed := np.isfinite(self.loglike(run_params)):
                inputs = self.model.provider.params
                results = evaluate_at_states(
                    [
                        (component.theory.get_heft_tables(), component.stack_nuisances(inputs), *term_arguments)
                        for component, term_arguments in zip(components, arguments, strict=True)
                    ]
                )
            if not is_allowed or len(run_params) < len(params):
                self._validate_point(params, is_allowed=is_allowed)
            return results

        return evaluate_components

    def _validate_point(self, params: Mapping[str, float], *, is_allowed: bool) -> None:
        """Raise `InputError` for unphysical nuisances, and with the cause if the run has rejected `params`."""
        inputs: Any = self.parameters.compute_inputs(self._default_values | dict(params))
        for component in self._components.values():
            component.term.parameter_map.validate_params(inputs, "params")
            if not is_allowed and not component.theory.cosmology_solver:
                cosmological_params = {name: inputs[name] for name in component.theory.cosmology_names}
                build_validated_cosmology(cosmological_params, component.theory.model)
        if not is_allowed:
            raise InputError("The run rejects this point, so it has no band powers there.")

    def _build_vector(self, params: Mapping[str, float]) -> NDArray:
        """Return the vector of sampled and then fixed parameters, with `params` overriding the defaults."""
        values_by_name = self._default_values | dict(params)
        if len(values_by_name) > len(self._default_values):
            raise self._build_name_error(next(name for name in params if name not in self._default_values))
        vector = np.fromiter(values_by_name.values(), float)
        if not np.isfinite(vector).all():
            raise InputError(f"{list(values_by_name)[np.isfinite(vector).argmin()]} is not a finite number.")
        return vector

    def _build_name_error(self, name: str) -> InputError:
        if name in self._marginalised_names:
            return InputError(f"{name} is marginalised. Put it under `params` to give it a value.")
        if name in self.parameters.functions:
            sampled_names = ", ".join(self.parameters.find_sampled_dependencies([name]))
            return InputError(f"{name} is a function of other parameters. Set these instead: {sampled_names}.")
        return build_unknown_parameter_error(name, self._default_values, "params")

    def _trace_inputs(self, vector: Array) -> dict[str, Any]:
        return self.parameters.compute_inputs({name: vector[index] for index, name in enumerate(self._default_values)})

    def _trace_loglike(self, posterior: Posterior, vector: Array) -> Array:
        return jnp.sum(posterior.compute_loglikes(self._trace_inputs(vector)))


@lru_cache(maxsize=_MAX_CACHED_LIKELIHOODS)
def _restore_likelihood(source: _RunSource) -> RunLikelihood:
    """Return this process's likelihood of `source`. It is built lazily: a pool hangs if unpickling raises."""
    return RunLikelihood(source)


def _list_input_hashes(model: Model) -> list[str]:
    """Return the hash and name of each file that the package's components read."""
    recorders = [component for component in model.components if isinstance(component, ProvenanceRecorder)]
    return [line for recorder in recorders for line in recorder.get_version().get("sha256", ())]
