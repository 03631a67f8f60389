"""Cobaya theories that need no Boltzmann code."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from cobaya.log import LoggedError
from cobaya.model import Model
from cobaya.theories.cosmo.boltzmannbase import BoltzmannBase
from cobaya.theory import Provider
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.inputs import (
    COSMOLOGY_NAMES,
    DIRECT_CONVERSIONS,
    evaluate_bounds,
    format_parameter_bounds,
    resolve_cosmology,
    validate_cosmology_names,
    validate_neutrino_species,
)
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology
from heft_likelihoods.cosmology.power_spectra import LinearTheory, PowerSpectrumGrid, SpectraModel
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.inference.posterior import DERIVED_FUNCTIONS
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors, silence_jax_logging
from heft_likelihoods.plugins.provenance import ProvenanceRecorder
from heft_likelihoods.plugins.routing import (
    find_boltzmann_codes,
    is_post_processing,
    read_input_values,
    validate_routing,
)
from heft_likelihoods.plugins.run_validation import validate_command_line_run
from heft_likelihoods.plugins.theories.boltzmann_settings import validate_run_extensions
from heft_likelihoods.plugins.theories.products import ProductCalculator

__all__ = ["HEFT", "Halofit", "PureTheory"]

SPECTRA_REQUIREMENT = "heft_tables"
"""The Cobaya requirement by which `AngularSpectra` finds its theory. A provider has

- `model`, the `SpectraModel` used during initialisation;
- `get_heft_tables()`, which returns this step's state: an array, or a pytree of them;
- `compute_power_spectra(state, z)`, a pure function, which the likelihood compiles together with the projection;
- `cosmology_names`, the run's inputs that set its cosmology;
- `cosmology_solver`, a `CosmologySolver` if those inputs don't give the cosmology directly, else None.
"""
MAX_OUT_OF_BOUNDS_PROBABILITY = 1e-3
_PRIOR_QUANTILE_COUNT = 20000


class BoundedTheory(ProvenanceRecorder):
    """Base class of the theories: enforces the parameter bounds of a `SpectraModel`, and records its files."""

    _is_abstract = True
    model: SpectraModel
    rejected_count: int
    _prior_error: InputError | None = None

    def record_emulator(self, paths: Iterable[Path], emulator: str | None) -> None:
        """Record the emulator's files. `post` keeps a theory's record even where it names another `emulator`."""
        if self.previous_provenance.get("emulator") != emulator:
            self.version = None
        self.record_provenance(paths, emulator=emulator)

    def validate_priors(self, run: Model, names: Collection[str]) -> None:
        """Raise `InputError` if a fixed value or a prior of the inputs `names` exceeds the parameter bounds.

        Under `post`, which adds the likelihood `one`, only the chain's points matter: the error is then deferred until
        a point is out of bounds.
        """
        try:
            _validate_priors_within_bounds(run, names, self.model.box)
        except InputError as error:
            if not is_post_processing(run):
                raise
            self._prior_error = error

    def check_bounds(self, cosmology: Cosmology) -> bool:
        """Return whether `cosmology` is within the parameter bounds, and increment `rejected_count` if not."""
        for name, value, is_in_bounds in evaluate_bounds(cosmology, self.model.box):
            if not is_in_bounds:
                if self._prior_error:
                    message = f"A point has {name} = {value:g}. {self._prior_error} Narrow the prior."
                    raise LoggedError(self.log, "%s", message)
                self.rejected_count += 1
                return False
        return True

    def close(self, *args: Any) -> None:
        if self.rejected_count:
            self.log.info("Rejected %d points outside the theory's parameter bounds.", self.rejected_count)


class PureTheory(BoltzmannBase, BoundedTheory, ABC):
    """A Cobaya theory over a `SpectraModel`."""

    _is_abstract = True
    nonlinear: bool = True
    stop_at_error: bool = True
    speed: float = 20000
    extra_args: Any = None

    @classmethod
    @abstractmethod
    def load_model(cls, options: Mapping[str, Any]) -> SpectraModel:
        """Load the model that the component's `options` describe."""

    @property
    def cosmology_names(self) -> tuple[str, ...]:
        return tuple(self.input_params)

    @property
    def cosmology_solver(self) -> None:
        return None

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> dict[str, Any]:
        validate_command_line_run()
        return defaults

    def initialize(self) -> None:
        super().initialize()
        silence_jax_logging()
        with convert_input_errors(self.log):
            if self.extra_args:
                raise InputError("extra_args is for Boltzmann codes, and this theory would ignore it.")
            with record_inputs() as input_paths:
                model = self.load_model(vars(self))
            self.record_emulator(input_paths, vars(self).get("emulator"))
        self.model = model if self.nonlinear else LinearTheory(model)
        self.rejected_count = 0
        self._product_calculator = ProductCalculator(self.model)

    def get_allow_agnostic(self) -> bool:
        return False

    def get_can_support_params(self) -> Iterable[str]:
        return COSMOLOGY_NAMES

    def get_can_provide_params(self) -> Iterable[str]:
        return DERIVED_FUNCTIONS

    def initialize_with_params(self) -> None:
        self._requested_derived_names = list(self.output_params)

    def must_provide(self, **requirements: Any) -> None:
        self._requested_derived_names += [
            name for name in requirements if name in DERIVED_FUNCTIONS and name not in self._requested_derived_names
        ]
        super().must_provide(**requirements)
        with convert_input_errors(self.log):
            self._product_calculator.register_requests(self.requested())
        self.collectors = self._product_calculator.collectors
        self._compiled_resolve_parameters = compile_function(self._resolve_parameters)

    def initialize_with_provider(self, provider: Provider) -> None:
        if self.provider is provider:
            return
        super().initialize_with_provider(provider)
        run, name = provider.model, type(self).__name__
        with convert_input_errors(self.log):
            if boltzmann_codes := find_boltzmann_codes(run):
                raise InputError(
                    f"{name} computes its own linear spectra, and would ignore {boltzmann_codes[0]}. "
                    "Use heft_likelihoods.Boltzmann beside it."
                )
            values = read_input_values(run)
            validate_run_extensions(name, values)
            validate_cosmology_names(self.input_params)
            validate_neutrino_species({key: values[key] for key in self.input_params})
            validate_routing(run, name, self.input_params, {})
            self.validate_priors(run, self.input_params)

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        if self._requested_derived_names or "sigma8" in params:
            input_vector = np.array([params[name] for name in self.input_params], dtype=float)
            values = self._compiled_resolve_parameters(input_vector).tolist()
        else:  # plain arithmetic is faster than a compiled call
            values = _flatten_cosmology(resolve_cosmology(params, self.model.compute_sigma8))
        if not self.check_bounds(Cosmology(*values[: len(PARAMETER_NAMES)])):
            return False
        state[SPECTRA_REQUIREMENT] = cosmology_vector = np.array(values[: len(PARAMETER_NAMES)], dtype=float)
        state["derived"] = dict(zip(self._requested_derived_names, values[len(PARAMETER_NAMES) :], strict=True))
        state.update(self._product_calculator.compute_products(cosmology_vector))
        return True

    def get_heft_tables(self) -> NDArray:
        """Return the current cosmology as a vector in the order of `PARAMETER_NAMES`."""
        return self.current_state[SPECTRA_REQUIREMENT]

    def compute_power_spectra(self, state: NDArray, z: NDArray) -> PowerSpectrumGrid:
        """Compute the power spectrum grid at the redshifts `z`, given the `state` from `get_heft_tables`."""
        return self.model.compute_power_spectra(Cosmology(*state), z)

    def get_param(self, p: str) -> float:
        return self.current_state["derived"][p]

    def _resolve_parameters(self, values: Array) -> Array:
        """Return the values of `PARAMETER_NAMES` and then the derived parameters, given those of `input_params`."""
        cosmology = resolve_cosmology(dict(zip(self.input_params, values, strict=True)), self.model.compute_sigma8)
        derived_values = [DERIVED_FUNCTIONS[name](cosmology, self.model) for name in self._requested_derived_names]
        return jnp.array([*_flatten_cosmology(cosmology), *derived_values])


class HEFT(PureTheory):
    """The basis spectra of hybrid effective field theory, from the built-in emulator or from `emulator: FILE`."""

    emulator: str | None = None

    @classmethod
    def load_model(cls, options: Mapping[str, Any]) -> SpectraModel:
        return load_emulator(options.get("emulator"))


class Halofit(PureTheory):
    """Eisenstein & Hu's linear spectrum with Takahashi's halofit: matter and linear bias, for priors of any width."""

    @classmethod
    def load_model(cls, options: Mapping[str, Any]) -> SpectraModel:
        return HalofitModel()


def _validate_priors_within_bounds(
    run: Model, names: Collection[str], parameter_bounds: Mapping[str, tuple[float, float]]
) -> None:
    """Reject a fixed value or a prior outside `parameter_bounds`, for the `names` that set one bounded parameter."""
    quantiles = (np.arange(_PRIOR_QUANTILE_COUNT) + 0.5) / _PRIOR_QUANTILE_COUNT
    values_by_name = {name: np.array([value]) for name, value in run.parameterization.constant_params().items()}
    values_by_name |= {
        name: pdf.ppf(quantiles)
        for name, pdf in zip(run.prior.params, run.prior.pdf, strict=True)
        if name in DIRECT_CONVERSIONS
    }
    for name in sorted(set(names) & set(DIRECT_CONVERSIONS) & set(values_by_name)):
        target, convert_values = DIRECT_CONVERSIONS[name]
        values = values_by_name[name]
        cosmology = replace(PLANCK, **{target: convert_values(values)})
        for *_, is_in_bounds in evaluate_bounds(cosmology, {target: parameter_bounds[target]}):
            if (outside_fraction := 1 - np.mean(is_in_bounds)) > MAX_OUT_OF_BOUNDS_PROBABILITY:
                subject = (
                    f"{outside_fraction:.1%} of the prior on {name}" if len(values) > 1 else f"{name} = {values[0]:g}"
                )
                raise InputError(
                    f"{subject} lies outside the theory's parameter bounds, "
                    f"{format_parameter_bounds(target, parameter_bounds)}."
                )


def _flatten_cosmology(cosmology: Cosmology) -> list[Any]:
    return [getattr(cosmology, name) for name in PARAMETER_NAMES]
