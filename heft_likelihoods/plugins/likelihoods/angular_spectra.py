"""The Cobaya likelihood for any combination of galaxies, shear and CMB lensing."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
from cobaya import mpi
from cobaya.input import merge_params_info
from cobaya.likelihood import Likelihood as CobayaLikelihood
from cobaya.model import Model
from cobaya.parameterization import expand_info_param
from cobaya.theory import Provider
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.configuration import parse_options
from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.inference.builder import (
    LikelihoodData,
    build_likelihood,
    read_likelihood_data,
    resolve_stated_point,
)
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.inference.fit_monitor import FitMonitor
from heft_likelihoods.likelihood.config import LikelihoodOptions, Selection
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.marginalisation import build_bin_amplitude_priors
from heft_likelihoods.likelihood.nuisances import (
    build_default_params,
    build_mode_params,
    collect_nuisances,
    is_inherited_ref,
)
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors
from heft_likelihoods.plugins.provenance import ProvenanceRecorder
from heft_likelihoods.plugins.routing import is_post_processing, read_input_values
from heft_likelihoods.plugins.run_validation import validate_command_line_run
from heft_likelihoods.plugins.theories.boltzmann import Boltzmann
from heft_likelihoods.plugins.theories.pure import SPECTRA_REQUIREMENT, PureTheory

__all__ = ["AngularSpectra"]

Result = TypeVar("Result")


class AngularSpectra(CobayaLikelihood, ProvenanceRecorder):
    """A Gaussian likelihood of band powers. `docs/reference/options.md` describes its options."""

    # The run's parameters, which Cobaya compares, determine the baryon and alignment models.
    _at_resume_prefer_new = ("version", "baryons", "alignments", "allow_poor_fit")

    data: Any
    tracers: Any  # `TracerOptions` by name, including each tracer's `terms`
    spectra: Any
    every_spectrum: Any
    baryons: Any
    power_modifiers: Any
    alignments: Any
    projection: Any
    rsd: Any
    reference: Any
    correction: Any
    mock: Any
    extrapolate: Any
    allow_poor_fit: Any
    n_mocks: Any
    fiducial: Any
    marginalise: Any

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> dict[str, Any]:
        """Add the default priors of the selected tracers' nuisances to Cobaya's `defaults`."""
        if not input_options and cls is AngularSpectra:  # as for `cobaya-doc`
            return defaults
        validate_command_line_run()
        # On resume, Cobaya distinguishes an empty option from a missing one, and chains of version 0.1.0 lack this one.
        defaults = {name: value for name, value in defaults.items() if value or name != "power_modifiers"}
        options = cls.read_options(defaults | dict(input_options or {}))
        selection = cls.select_spectra(options)
        params = cls.build_default_params(options, selection)
        params = params | build_mode_params(cls.list_sampled_modes(options, selection))
        if defaults.get("params"):  # of a user's subclass
            params = merge_params_info([params, defaults["params"]], default_derived=False)
        if input_options and "params" in input_options:
            # Cobaya would replace the defaults by this block; the top-level `params` is merged with them.
            overrides = input_options["params"] or {}
            valid_names = {*collect_nuisances(selection), *params}
            if unknown_names := [name for name in overrides if name not in valid_names]:
                raise InputError(
                    f"The likelihood's `params` has {unknown_names[0]!r}, which isn't one of its nuisance parameters. "
                    f"Move it to the top-level `params`. {format_suggestion(unknown_names[0], valid_names)}"
                )
            input_options["params"] = merge_params_info([params, overrides], default_derived=False)
        return defaults | {"params": params}

    @classmethod
    def read_options(cls, block: Mapping[str, Any]) -> LikelihoodOptions:
        """Validate the `LikelihoodOptions` in a likelihood's `block`, ignoring Cobaya's generic options."""
        options = {name: block[name] for name in LikelihoodOptions.model_fields if block.get(name) is not None}
        return parse_options(LikelihoodOptions, options, cls.__name__)

    @classmethod
    def select_spectra(cls, options: LikelihoodOptions) -> Selection:
        """Return the tracers and spectra in use."""
        return read_likelihood_data(options).selection

    @classmethod
    def build_default_params(cls, options: LikelihoodOptions, selection: Selection) -> dict[str, Any]:
        """Return the default Cobaya definition of each nuisance, keyed by name."""
        return build_default_params(options, selection)

    @classmethod
    def list_sampled_modes(cls, options: LikelihoodOptions, selection: Selection) -> list[str]:
        """Return the names of the unit-normal modes of sampled n(z) bin amplitudes."""
        if not any(prior and prior.sample for prior in options.marginalise.values()):
            return []
        data = read_likelihood_data(options)
        priors = build_bin_amplitude_priors(options, selection, data.source.tracers, data.bin_amplitude_priors)
        return [name for prior in priors if prior.is_sampled for name in prior.mode_names]

    def read_data(self) -> LikelihoodData:
        """Return the data before scale cuts, with the priors stored in them."""
        return read_likelihood_data(self.options)

    def initialize(self) -> None:
        with convert_input_errors(self.log):
            self.options = self.read_options(vars(self))
            with record_inputs() as self._selection_paths:  # these include the source files of extensions
                self.selection = self.select_spectra(self.options)
            self._supported_names = [
                *collect_nuisances(self.selection),
                *self.list_sampled_modes(self.options, self.selection),
            ]

    def get_requirements(self) -> dict[str, Any]:
        return {SPECTRA_REQUIREMENT: None}

    def get_can_support_params(self) -> Iterable[str]:
        return self._supported_names

    def initialize_with_provider(self, provider: Provider) -> None:
        super().initialize_with_provider(provider)
        self.theory: PureTheory | Boltzmann = provider.requirement_providers[SPECTRA_REQUIREMENT]
        # Cobaya initialises likelihoods first, and again after each `add_requirements`.
        self.theory.initialize_with_provider(provider)
        if "built" not in vars(self):
            with convert_input_errors(self.log):
                self._build_likelihood(provider.model)

    @property
    def term(self) -> Likelihood:
        """The `LikelihoodTerm` that fits, `NUTS` and `Transport` compile."""
        return self.built.term

    @property
    def likelihood_spec(self) -> LikelihoodSpec:
        """The options, selected spectra, model and priors."""
        return self.built.likelihood_spec

    def resolve_point(self, fiducial: str | Mapping[str, float] | None = None) -> ParameterPoint:
        """Return the theory's cosmology and the nuisances at `fiducial`; by default, at the reference point."""
        return resolve_stated_point(self.likelihood_spec, self.built.parameters, fiducial, self.theory.cosmology_solver)

    def logp(self, **params: Any) -> float:
        loglike = float(self._compiled_loglike(self.theory.get_heft_tables(), self.stack_nuisances(params)))
        if self._fit_monitor.is_pending:
            with convert_input_errors(self.log):
                self._fit_monitor.record_loglike(loglike)
        return -np.inf if np.isnan(loglike) else loglike

    def close(self, *args: Any) -> None:
        if "_fit_monitor" in vars(self) and sys.exception() is None:
            with convert_input_errors(self.log):
                self._fit_monitor.validate_final_fit()

    def stack_nuisances(self, params: Mapping[str, Any], array_module: ModuleType = np) -> NDArray:
        """Stack the nuisances in `params` into the vector that `term` takes. Pass `jax.numpy` for traced values."""
        return array_module.array([params[name] for name in self.built.term.parameter_map.names], dtype=float)

    def evaluate_at_state(
        self, function: Callable[..., Result], term: Likelihood, state: Any, values: Array | NDArray, *arguments: Any
    ) -> Result:
        """Evaluate a method of `Likelihood` on a theory state that was computed outside JAX.

        This traceable method replaces `Posterior.compute_loglikes` for steps that Cobaya or MontePython drive.

        Args:
            function: Called as `function(term, spectrum_grid, values, *arguments)`.
            term: `self.term`, or its traced copy.
            state: The theory's state, whose cosmology the theory has checked against its parameter bounds.
            values: The result of `stack_nuisances`.
            *arguments: Further arguments of `function`.
        """
        return function(term, self.theory.compute_power_spectra(state, term.z), values, *arguments)

    @cached_property
    def _compiled_loglike(self) -> Callable[..., Any]:
        return compile_function(Partial(partial(self.evaluate_at_state, Likelihood.evaluate_loglike), self.term))

    def _build_likelihood(self, model: Model) -> None:
        """Build the likelihood for the parameters of `model`, and record its inputs."""
        for name in read_input_values(model):
            if name in self._supported_names and name not in self.input_params:
                raise InputError(
                    f"params.{name} doesn't reach the likelihood. Remove its `drop`, or any `input_params`."
                )
        if is_post_processing(model):
            self._validate_params_block(model)
        defaulted_names = self._find_defaulted_params(model)
        parameters = replace(
            read_parameters(model), theory_inputs=self.theory.cosmology_names, defaulted=defaulted_names
        )
        solver = self.theory.cosmology_solver
        with record_inputs() as input_paths:
            self.built = build_likelihood(
                self.options,
                self.read_data(),
                self.theory.model,
                parameters,
                solve_cosmology=solver,
                run_once=_run_on_main_rank,
            )
        details: dict[str, Any] = {
            "data_point_count": len(self.term.data.values),
            "log_determinant": self.built.log_determinant,
        }
        if point := self.built.fiducial:
            cosmology = {name: float(getattr(point.cosmology, name)) for name in PARAMETER_NAMES}
            details["fiducial"] = {"cosmology": cosmology, "params": dict(point.params)}
        self.record_provenance(dict.fromkeys([*input_paths, *self._selection_paths]), **details)
        self._fit_monitor = FitMonitor(self.built, is_differentiable=solver is None)
        for component in model.likelihood.values():
            if component is not self and isinstance(component, AngularSpectra) and "built" in vars(component):
                self._validate_independence(component)

    def _find_defaulted_params(self, model: Model) -> frozenset[str]:
        """Return the parameters that have their default prior, and remove the default `ref` from the others.

        Cobaya merges a parameter's definition key by key, so a user's prior inherits that `ref`.
        """
        definitions = model.parameterization.sampled_params_info()
        # The counterterm's defaults may come from another instance, or from the chain under `post`.
        counterterm_options = self.options.model_copy(update={"baryons": "counterterm"})
        counterterm_defaults = self.build_default_params(counterterm_options, self.selection)
        defaults = counterterm_defaults | self.build_default_params(self.options, self.selection)
        sampled_defaults = {name: defaults[name] for name in definitions if isinstance(defaults.get(name), Mapping)}
        user_prior_names = [
            name for name in sampled_defaults if definitions[name]["prior"] != sampled_defaults[name]["prior"]
        ]
        refs = {name: (definitions[name].get("ref"), default.get("ref")) for name, default in sampled_defaults.items()}
        model.prior.set_reference({name: None for name in user_prior_names if is_inherited_ref(*refs[name])})
        return frozenset(name for name, (ref, default) in refs.items() if ref == default) - set(user_prior_names)

    def _validate_params_block(self, model: Model) -> None:
        """Reject an entry of the likelihood's `params` that `post` has discarded in favour of the chain's."""
        subclass_params = dict(self.get_defaults().get("params") or {})
        defaults = self.build_default_params(self.options, self.selection) | subclass_params
        definitions = model.info()["params"]
        for name, definition in self.params.items():
            accepted_definitions = [
                _get_prior_and_value(blocks[name]) for blocks in (defaults, definitions) if name in blocks
            ]
            if not name.startswith("nz") and _get_prior_and_value(definition) not in accepted_definitions:
                raise InputError(
                    f"`post` keeps the chain's definition of {name}, and ignores the one in the likelihood's "
                    "`params`. Move it to `post.add.params`."
                )

    def _validate_independence(self, other_likelihood: "AngularSpectra") -> None:
        """Reject a spectrum or a marginalised nuisance that `other_likelihood` also uses."""

        def collect_exclusive_names(likelihood: AngularSpectra) -> set[str]:
            spectra = {
                str(key._replace(tracers=(min(key.tracers), max(key.tracers)))) for key in likelihood.selection.spectra
            }
            priors = likelihood.term.parameter_map.marginalised_priors
            return spectra | {nuisance.name for prior in priors for nuisance in prior.nuisances}

        if shared_names := collect_exclusive_names(self) & collect_exclusive_names(other_likelihood):
            raise InputError(
                f"{self.get_name()} and {other_likelihood.get_name()} share {', '.join(sorted(shared_names))}, "
                "so they aren't independent. Use one instance with several tracers, or give different tracers "
                "different names."
            )


def _get_prior_and_value(definition: Any) -> tuple[Any, Any]:
    fields = expand_info_param(definition)
    return fields.get("prior"), fields.get("value")


def _run_on_main_rank(compute_point: Callable[[], ParameterPoint]) -> ParameterPoint:
    """Call `compute_point` on MPI rank 0, and broadcast its result."""
    return mpi.share(compute_point() if mpi.is_main_process() else None)
