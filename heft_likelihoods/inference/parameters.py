"""A run's parameters and priors, as functions that JAX can trace."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import COSMOLOGY_NAMES
from heft_likelihoods.cosmology.parameters import Scalar
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.inference.posterior import Posterior, Priors
from heft_likelihoods.likelihood.terms import LikelihoodTerm, Params

__all__ = ["Parameters", "get_argument_names"]

Function = Callable[..., Scalar]
_RANGE_PROBABILITY = 0.9999
_RANGE_DRAW_COUNT = 32


@dataclass(frozen=True, eq=False)
class Parameters:
    """The parameters of a run. A function's argument names are parameter names.

    Attributes:
        priors: The frozen SciPy distribution of each sampled parameter.
        reference: The starting value of each sampled parameter.
        fixed: The value of each fixed parameter.
        functions: Input parameters that are functions of other inputs.
        derived: Output parameters: a function, or True for a value that the theory or an input supplies.
        external: Log-densities that multiply the priors.
        theory_inputs: The inputs that set the cosmology. By default, every input with a cosmological name.
        defaulted: The parameters whose prior is the likelihood's default, not the user's.
    """

    priors: Mapping[str, Any] = field(default_factory=dict)
    reference: Mapping[str, float] = field(default_factory=dict)
    fixed: Mapping[str, float] = field(default_factory=dict)
    functions: Mapping[str, Function] = field(default_factory=dict)
    derived: Mapping[str, Function | bool] = field(default_factory=dict)
    external: Mapping[str, Function] = field(default_factory=dict)
    theory_inputs: tuple[str, ...] | None = None
    defaulted: frozenset[str] = frozenset()

    @property
    def input_names(self) -> list[str]:
        """The sampled, fixed and function parameters."""
        return [*self.priors, *self.fixed, *self.functions]

    @property
    def cosmology_names(self) -> tuple[str, ...]:
        """The inputs that set the cosmology."""
        if self.theory_inputs is not None:
            return self.theory_inputs
        return tuple(name for name in self.input_names if name in COSMOLOGY_NAMES)

    def compute_inputs(self, params: Params) -> dict[str, Scalar]:
        """Return every input parameter: `params`, the fixed ones, and the functions that `params` doesn't override."""
        return _evaluate_functions(self.functions, {**self.fixed, **params})

    def compute_outputs(self, params: Params) -> dict[str, Scalar]:
        """Return the derived parameters that follow from `params`, the inputs and the theory's derived values.

        A derived function takes precedence over the theory's value of the same name, as in Cobaya.
        """
        functions = {name: function for name, function in self.derived.items() if callable(function)}
        overridden_names = functions.keys() - set(self.input_names)
        values = _evaluate_functions(functions, {name: params[name] for name in params if name not in overridden_names})
        values |= {name: _bind_function(name, functions[name])(values) for name in functions.keys() - overridden_names}
        return {name: values[name] for name in self.derived if name in values}

    def find_dependencies(self, names: Collection[str]) -> set[str]:
        """Return the inputs `names`, and all inputs on which they depend."""
        dependencies, pending_names = set(), list(names)
        while pending_names:
            name = pending_names.pop()
            dependencies.add(name)
            if name in self.functions:
                pending_names += get_argument_names(self.functions[name])
        return dependencies

    def find_sampled_dependencies(self, names: Collection[str]) -> list[str]:
        """Return the sampled parameters on which the inputs `names` depend."""
        dependencies = self.find_dependencies(names)
        return [name for name in self.priors if name in dependencies]

    def compute_range(self, name: str) -> tuple[float, float]:
        """Return the range of an input: to 4σ for a normal prior, and over random draws for a function."""
        sampled_names = self.find_sampled_dependencies([name])
        low, high = np.reshape([self.priors[key].interval(_RANGE_PROBABILITY) for key in sampled_names], (-1, 2)).T
        draw_count = _RANGE_DRAW_COUNT if len(sampled_names) > 1 else 0
        points = [low, high, *np.random.default_rng(0).uniform(low, high, (draw_count, len(sampled_names)))]
        values = [
            self.compute_inputs({**self.reference, **dict(zip(sampled_names, point, strict=True))})[name]
            for point in points
        ]
        return float(min(values)), float(max(values))

    def build_traceable_priors(self, names: Collection[str]) -> Priors:
        """Return the priors of the sampled parameters `names`; raise `InputError` unless each is uniform or normal."""
        rows = []
        for name in names:
            pdf = self.priors[name]
            if pdf.dist.name not in ("uniform", "norm"):
                raise InputError(
                    f"params.{name}: a {pdf.dist.name!r} prior can't be differentiated here. "
                    "Use a uniform or normal prior, or one of Cobaya's own samplers."
                )
            rows.append([*pdf.support(), pdf.mean(), pdf.std() if pdf.dist.name == "norm" else np.inf])
        external = {
            name: _bind_function(name, function)
            for name, function in self.external.items()
            if set(self.find_sampled_dependencies(get_argument_names(function))) <= set(names)
        }
        low, high, loc, scale = np.reshape(rows, (-1, 4)).T
        return Priors(low, high, loc, scale, external)

    def build_posterior(
        self, model: SpectraModel, likelihoods: Mapping[str, LikelihoodTerm], names: Sequence[str] | None = None
    ) -> Posterior:
        """Return the posterior of `likelihoods` in the sampled parameters `names`, by default those they depend on."""
        if names is None:
            nuisances = [name for likelihood in likelihoods.values() for name in likelihood.parameter_names]
            names = self.find_sampled_dependencies([*self.cosmology_names, *nuisances])
        return Posterior(
            names=tuple(names),
            reference=np.array([self.reference[name] for name in names]),
            priors=self.build_traceable_priors(names),
            compute_inputs=self.compute_inputs,
            compute_outputs=self.compute_outputs,
            cosmology_names=self.cosmology_names,
            model=model,
            likelihoods=likelihoods,
        )


def get_argument_names(function: Function) -> list[str]:
    """Return the parameters that `function` takes."""
    return inspect.getfullargspec(function).args


def _evaluate_functions(functions: Mapping[str, Function], params: Params) -> dict[str, Scalar]:
    """Return `params`, plus each other name in `functions` whose arguments are available."""
    values = dict(params)
    arguments = {name: get_argument_names(function) for name, function in functions.items() if name not in params}
    for name in TopologicalSorter(arguments).static_order():
        if name in arguments and set(arguments[name]) <= set(values):
            values[name] = _bind_function(name, functions[name])(values)
    return values


def _bind_function(name: str, function: Function) -> Callable[[Params], Scalar]:
    """Return `function` as a function of a mapping, evaluated with JAX's NumPy if any argument is a JAX array."""

    def evaluate_function(params: Params) -> Scalar:
        arguments = {argument: params[argument] for argument in get_argument_names(function) if argument in params}
        if not any(isinstance(value, jax.Array) for value in arguments.values()):
            return function(**arguments)
        try:
            return _convert_to_jax(function)(**arguments)
        except (TypeError, AttributeError, NameError) as error:
            raise InputError(
                f"The function for {name!r} can't be differentiated ({type(error).__name__}). Write it with "
                "arithmetic, np and stats alone, or use one of Cobaya's own samplers."
            ) from None

    return evaluate_function


def _convert_to_jax(function: Any) -> Function:
    """Return `function` with NumPy and SciPy's `stats` replaced by JAX's."""
    replacements = {"numpy": jnp, "scipy.stats": jax.scipy.stats}
    scope = {
        name: replacements.get(value.__name__, value) if inspect.ismodule(value) else value
        for name, value in function.__globals__.items()
    }
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__, closure=function.__closure__)
