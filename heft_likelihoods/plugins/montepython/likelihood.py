"""A run as a MontePython likelihood. The module `export` writes the files that call it."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from cobaya import mpi
from cobaya.model import Model
from cobaya.yaml import yaml_dump, yaml_load
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.chains.reader import MONTEPYTHON_RECORD_NAME
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import hash_file, record_inputs, write_atomically
from heft_likelihoods.emulator.boltzmann_spectra import BoltzmannSpectraState
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.inference.posterior import DERIVED_FUNCTIONS, Posterior, Priors
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.montepython import checks
from heft_likelihoods.plugins.montepython.class_interface import (
    DERIVED_NAMES,
    read_class_output,
    read_derived_parameters,
    validate_class_names,
    validate_class_values,
)
from heft_likelihoods.plugins.montepython.migration import migrate_exported_run
from heft_likelihoods.plugins.posterior import build_model_posterior
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.plugins.theories.boltzmann import Boltzmann
from heft_likelihoods.plugins.theories.boltzmann_settings import standardise_setting, validate_solver_settings
from heft_likelihoods.plugins.theories.pure import PureTheory

RUN_FILE = "run.yaml"
FORMAT_VERSION = 1
INPUT_HASHES_FILE = "heft_inputs.json"
_CHECKSUM_LENGTH = 16  # hexadecimal digits


class EmulatorEvaluator:
    """Evaluates a run with a differentiable theory. All its parameters are nuisances, so that CLASS is never rerun."""

    def __init__(self, model: Model) -> None:
        self.posterior, self.parameters = build_model_posterior(model), read_parameters(model)
        self.priors = self.posterior.priors
        self.sampled_class_names: dict[str, str] = {}
        self.class_arguments: dict[str, Any] = {}
        self.derived_names = _list_derived_names(self.parameters, DERIVED_FUNCTIONS)
        self._compiled_results = compile_function(Partial(self._trace_results, self.posterior))

    def evaluate_point(self, x: NDArray, cosmo: Any, data: Any) -> tuple[float, NDArray]:
        """Return the log-likelihood plus the log of the non-uniform priors, and the values of `derived_names`."""
        results = self._compiled_results(x)
        return float(results[0]), results[1:]

    def _trace_results(self, posterior: Posterior, x: Array) -> Array:
        params, derived = posterior.compute_params(x), posterior.compute_derived(x)
        log_density = posterior.compute_loglikes(params).sum() + _compute_log_prior(self.priors, x, params)
        return jnp.array([log_density, *(derived[name] for name in self.derived_names)])


class ClassEvaluator:
    """Evaluates a run whose theory is `Boltzmann`, on the linear spectra of MontePython's CLASS instance.

    Attributes:
        sampled_class_names: CLASS's name for each sampled parameter that it takes.
        fixed_class_names: CLASS's name for each fixed parameter that it takes.
        class_arguments: The entries of `data.cosmo_arguments` in the exported .param file.
    """

    def __init__(self, model: Model, theory: Boltzmann) -> None:
        if "classy" not in model.theory:
            raise InputError("MontePython runs CLASS. Replace camb by classy, with CLASS's parameters.")
        solver = model.theory["classy"]
        self.parameters = parameters = read_parameters(model)
        if function_names := [name for name in solver.input_params if name in parameters.functions]:
            raise InputError(
                f"params.{function_names[0]} is a function, but MontePython runs CLASS before any likelihood. Sample a "
                "parameter that CLASS takes, such as ln_A_s_1e10 or sigma8."
            )
        class_names = {name: solver.translate_param(name) for name in solver.input_params}
        self.sampled_class_names = {name: class_names[name] for name in parameters.priors if name in class_names}
        validate_class_names(self.sampled_class_names.values())
        self.fixed_class_names = {name: class_names[name] for name in parameters.fixed if name in class_names}
        fixed_arguments = {class_name: parameters.fixed[name] for name, class_name in self.fixed_class_names.items()}
        self.class_arguments = fixed_arguments | solver.extra_args | {"output": "mPk"}
        self.priors = parameters.build_traceable_priors(list(parameters.priors))
        self.derived_names = _list_derived_names(parameters, DERIVED_NAMES)
        self._theory = theory
        self._components: list[AngularSpectra] = list(model.likelihood.values())
        terms = [component.term for component in self._components]
        self._compiled_results = compile_function(Partial(self._trace_results, terms))
        self._last_arguments: dict[str, Any] | None = None

    def evaluate_point(self, x: NDArray, cosmo: Any, data: Any) -> tuple[float, NDArray]:
        """Return the log-likelihood plus the log of the non-uniform priors, and the values of `derived_names`."""
        if data.cosmo_arguments != self._last_arguments:
            self._update_state(cosmo, data)
        if self._state is None:
            return -np.inf, np.zeros(len(self.derived_names))
        results = self._compiled_results(x, self._state, self._class_derived, self._fixed_values)
        return float(results[0]), results[1:]

    def _update_state(self, cosmo: Any, data: Any) -> None:
        """Validate CLASS's current arguments, and compute the theory's state from its results."""
        arguments = dict(data.cosmo_arguments)
        settings = {standardise_setting(name): value for name, value in arguments.items()}
        varying_names = {standardise_setting(name): name for name in data.get_mcmc_parameters(["varying", "cosmo"])}
        validate_solver_settings("classy", settings, varying_names)
        cosmo_values = {name: _get_current_value(data, name) for name in data.get_mcmc_parameters(["cosmo"])}
        validate_class_values(cosmo, arguments, cosmo_values)
        # The .param file may change or sample what the run fixes, and the run's lambdas must follow CLASS.
        class_values = arguments | cosmo_values
        self._fixed_values = {name: float(class_values[key]) for name, key in self.fixed_class_names.items()}
        _, self._state = self._theory.compute_state(read_class_output(cosmo, arguments))
        self._class_derived = read_derived_parameters(cosmo)
        self._last_arguments = arguments

    def _trace_results(
        self,
        terms: list[Likelihood],
        x: Array,
        state: BoltzmannSpectraState,
        class_derived: Mapping[str, Array],
        fixed_values: Mapping[str, Array],
    ) -> Array:
        params = self.parameters.compute_inputs({**fixed_values, **dict(zip(self.parameters.priors, x, strict=True))})
        log_density = _compute_log_prior(self.priors, x, params)
        for component, term in zip(self._components, terms, strict=True):
            nuisance_values = component.stack_nuisances(params, jnp)
            log_density += component.evaluate_at_state(Likelihood.evaluate_loglike, term, state, nuisance_values)
        derived = self.parameters.compute_outputs({**class_derived, **params})
        return jnp.array([log_density, *(derived[name] for name in self.derived_names)])


Evaluator = EmulatorEvaluator | ClassEvaluator


def build_evaluator(model: Model) -> Evaluator:
    """Return the evaluator for the theory of `model`, or raise `InputError` if a component can't be exported."""
    unsupported_names = [
        name for name, likelihood in model.likelihood.items() if not isinstance(likelihood, AngularSpectra)
    ]
    unsupported_names += [
        name
        for name, theory in model.theory.items()
        if not (isinstance(theory, PureTheory | Boltzmann) or name.startswith(("classy", "camb")))
    ]
    if unsupported_names:
        raise InputError(
            f"{unsupported_names[0]} can't be exported. Remove it. To use one of MontePython's likelihoods instead, "
            f"{checks.BOLTZMANN_ADVICE}: only then does CLASS follow the sampled cosmology."
        )
    theory = next(iter(model.likelihood.values())).theory
    return ClassEvaluator(model, theory) if isinstance(theory, Boltzmann) else EmulatorEvaluator(model)


def compute_checksum(text: str) -> str:
    """Return the checksum of an exported run's `text`, which a chain's log.param stores."""
    return hashlib.sha256(text.encode()).hexdigest()[:_CHECKSUM_LENGTH]


class MontePythonRun:
    """The object to which an exported MontePython `Likelihood` delegates.

    Args:
        likelihood_directory: The directory of the exported likelihood.
        expected_checksum: The run's checksum in NAME.data, or in the log.param of an existing chain.
        data: MontePython's `Data`.
        chain_directory: The output directory of the chains.

    Attributes:
        nuisances: The names of the sampled parameters that CLASS doesn't take.
    """

    def __init__(self, likelihood_directory: str, expected_checksum: str, data: Any, chain_directory: str) -> None:
        text = Path(likelihood_directory, RUN_FILE).read_text(encoding="utf-8")
        if compute_checksum(text) != expected_checksum:
            raise InputError(
                f"{likelihood_directory} has changed since {chain_directory} was started. "
                "Write the chains to a new directory."
            )
        if (exported_run := yaml_load(text))["format"] != FORMAT_VERSION:
            raise InputError(f"{likelihood_directory} was written by another release. Run `heft montepython` again.")
        if any(isinstance(getattr(experiment, "heft", None), MontePythonRun) for experiment in data.lkl.values()):
            raise InputError("Two exported runs would count their priors twice. Put both likelihoods into one run.")
        mpi.set_mpi_disabled()  # MontePython starts its ranks one after another, so collective calls would block
        with chdir(exported_run["working_directory"]), record_inputs() as input_paths:
            model = open_model(migrate_exported_run(exported_run["run"]))
            self.evaluator = evaluator = build_evaluator(model)
        self._sampled_names = [evaluator.sampled_class_names.get(name, name) for name in evaluator.parameters.priors]
        self.nuisances = [name for name in evaluator.parameters.priors if name not in evaluator.sampled_class_names]
        self._validate_param_file(data, model, Path(likelihood_directory))
        _record_or_validate_inputs(Path(chain_directory), input_paths)
        with write_atomically(Path(chain_directory, MONTEPYTHON_RECORD_NAME)) as temporary_path:
            temporary_path.write_text(yaml_dump(model.info()), encoding="utf-8")

    def loglkl(self, cosmo: Any, data: Any) -> float:
        """Return the log-likelihood at MontePython's current point, with the priors that it doesn't apply itself."""
        entries = data.mcmc_parameters
        # MontePython compares each value with strings nine times a step, which for NumPy's floats dominates the step.
        for name in self._sampled_names:
            entries[name]["current"] = float(entries[name]["current"])
        x = np.array([_get_current_value(data, name) for name in self._sampled_names], dtype=float)
        log_density, derived = self.evaluator.evaluate_point(x, cosmo, data)
        derived_items = zip(self.evaluator.derived_names, derived.tolist(), strict=True)
        requested_derived = {name: value for name, value in derived_items if name in entries}
        data.derived_lkl = getattr(data, "derived_lkl", {}) | requested_derived
        return log_density if np.isfinite(log_density) else data.boundary_loglike

    def _validate_param_file(self, data: Any, model: Model, likelihood_directory: Path) -> None:
        """Reject edits of the .param file that would be ignored."""
        if isinstance(self.evaluator, EmulatorEvaluator):
            checks.validate_class_is_unused(data, likelihood_directory.name)
        else:
            validate_class_names(data.get_mcmc_parameters(["cosmo"]))
            checks.validate_fixed_class_parameters(data, self.evaluator.fixed_class_names.values())
        roles_by_name = {name: "nuisance" if name in self.nuisances else "cosmo" for name in self._sampled_names}
        checks.validate_sampled_parameters(data, roles_by_name, self.evaluator.priors)
        model_names = set(model.info()["params"])
        for likelihood in model.likelihood.values():
            model_names.update(likelihood.get_can_support_params())
        checks.validate_added_parameters(data, self.nuisances, self.evaluator.derived_names, model_names)
        checks.validate_likelihood_options(data, likelihood_directory)


def _get_current_value(data: Any, name: str) -> float:
    entry = data.mcmc_parameters[name]
    return entry["current"] * entry["scale"]


def _record_or_validate_inputs(chain_directory: Path, input_paths: Iterable[Path]) -> None:
    """Write the SHA-256 of each input beside new chains, or reject inputs other than those of existing chains."""
    hashes_by_path = {str(path): hash_file(path) for path in input_paths if path.is_file()}
    record_path = chain_directory / INPUT_HASHES_FILE
    if not record_path.exists():
        with write_atomically(record_path) as temporary_path:
            temporary_path.write_text(json.dumps(hashes_by_path, indent=2) + "\n", encoding="utf-8")
        return
    recorded_hashes = json.loads(record_path.read_text(encoding="utf-8"))
    for path, digest in hashes_by_path.items():
        # A file may have moved, as the built-in emulator does with the environment.
        expected_hashes = [recorded_hashes[path]] if path in recorded_hashes else recorded_hashes.values()
        if digest not in expected_hashes:
            raise InputError(
                f"{path} has changed since {chain_directory} was started. Restore it, or write the chains to a new "
                "directory."
            )


def _compute_log_prior(priors: Priors, x: Array, params: Mapping[str, Any]) -> Array:
    """Return −χ²/2 of the normal priors plus the log-density of the external priors; −∞ outside the prior bounds."""
    value = -(priors.compute_pulls(x) ** 2).sum() / 2 + sum(density(params) for density in priors.external.values())
    return jnp.where(jnp.isfinite(priors.compute_log_density(x)), value, -jnp.inf)


def _list_derived_names(parameters: Parameters, theory_names: Iterable[str]) -> list[str]:
    """Return the run's derived parameters that follow from its inputs and the theory's outputs `theory_names`."""
    inputs = parameters.compute_inputs(parameters.reference)
    return list(parameters.compute_outputs(dict.fromkeys(theory_names, 1.0) | inputs))
