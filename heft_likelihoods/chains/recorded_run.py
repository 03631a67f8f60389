"""A finished run as its `updated.yaml` records it, opened without its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from cobaya.log import LoggedError
from cobaya.model import Model
from cobaya.yaml import InputSyntaxError, yaml_load
from numpy.typing import NDArray

from heft_likelihoods.chains.chain_files import read_input_text
from heft_likelihoods.chains.comparison import BoundedSamples, GoodnessOfFit
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.inputs import TARGET_PARAMETERS, evaluate_bounds, resolve_cosmology
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.reader import is_survey
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.inference.cobaya_parameters import parse_functions, read_parameters
from heft_likelihoods.inference.fiducial import resolve_fiducial
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.inference.posterior import DERIVED_FUNCTIONS
from heft_likelihoods.likelihood.spec import ParameterPoint

_RESAMPLE_COUNT = 4000  # resolves 1% of the weight near a bound
_FIDUCIAL_TOLERANCE = 1e-4  # relative


def read_record(path: Path) -> dict[str, Any]:
    """Return the contents of a YAML file that Cobaya wrote for a chain."""
    try:
        info = yaml_load(read_input_text(path), file_name=str(path))
    except InputSyntaxError as error:
        raise InputError(f"{path}: not the record of a Cobaya run ({' '.join(str(error).split())}).") from None
    if not isinstance(info, dict):
        raise InputError(f"{path}: not the record of a Cobaya run (expected a YAML mapping).")
    return info


@dataclass(frozen=True, eq=False)
class RecordedRun:
    """A run's options, with every default filled in."""

    info: Mapping[str, Any]
    parameters: Parameters

    @classmethod
    def read(cls, path: Path) -> "RecordedRun":
        """Return the run whose `updated.yaml` is `path`."""
        info = read_record(path)
        try:
            # Cobaya records a Python function as `true`, and an output needs the component that provides it.
            inputs = {
                name: block | {"drop": False}
                for name, block in info["params"].items()
                if "prior" in block or block.get("value", True) is not True
            }
            functions = {name: block["value"] for name, block in inputs.items() if isinstance(block.get("value"), str)}
            model = Model(
                {name: block for name, block in inputs.items() if name not in functions}, {"one": {"noise": None}}
            )
            derived = {name: block["derived"] for name, block in info["params"].items() if block.get("derived")}
            parameters = replace(
                read_parameters(model), functions=parse_functions(functions), derived=parse_functions(derived)
            )
        except (LoggedError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path}: not the record of a Cobaya run ({' '.join(str(error).split())}).") from None
        return cls(info, parameters)

    @property
    def latex_labels(self) -> dict[str, str]:
        """The LaTeX symbol of each parameter that has one."""
        return {name: str(block["latex"]) for name, block in self.info["params"].items() if block.get("latex")}

    @cached_property
    def model(self) -> SpectraModel | None:
        """The model of the run's theory, or None if that theory is not of this package."""
        for name, options in (self.info.get("theory") or {}).items():
            class_name = str(options.get("class") or name).rpartition(".")[2]
            if class_name in ("HEFT", "Boltzmann", "Halofit"):
                return HalofitModel() if class_name == "Halofit" else load_emulator(options.get("emulator"))
        return None

    def select_cosmological_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `params` that determine the cosmology, preferring the theory's inputs to derived ones."""
        theory_inputs = [name for options in self.info["theory"].values() for name in options.get("input_params") or ()]
        names_by_target: dict[str, str] = {}
        parameters = self.parameters
        for name in [*theory_inputs, *parameters.functions, *parameters.priors, *parameters.fixed, *params]:
            if name in TARGET_PARAMETERS and name in params:
                names_by_target.setdefault(TARGET_PARAMETERS[name], name)
        defaults = {name: getattr(PLANCK, name) for name in PARAMETER_NAMES if name not in names_by_target}
        return defaults | {name: params[name] for name in names_by_target.values()}

    def compute_bounded_samples(self, columns: Mapping[str, NDArray], weights: NDArray) -> dict[str, BoundedSamples]:
        """Return the bounds of each quantity that the theory limits, with its values at equally weighted samples."""
        if (model := self.model) is None:
            return {}
        ones = np.ones(_RESAMPLE_COUNT)
        rows = np.searchsorted(weights.cumsum() / weights.sum(), (np.arange(_RESAMPLE_COUNT) + 0.5) / _RESAMPLE_COUNT)
        columns = {name: column[rows] for name, column in columns.items()}
        cosmological_params = self.select_cosmological_params(self._compute_inputs(columns))
        params = {name: value * ones for name, value in cosmological_params.items()}

        def compute_bounded_values(point: Mapping[str, Any]) -> dict[str, Any]:
            cosmology = resolve_cosmology(point, model.compute_sigma8)
            return {name: value for name, value, _ in evaluate_bounds(cosmology, model.box)}

        # One point at a time: concurrent batched LAPACK calls can deadlock XLA's thread pool.
        values = compile_function(lambda points: jax.lax.map(compute_bounded_values, points), call_count="few")(params)
        return {name: BoundedSamples(low, high, values[name], ones) for name, (low, high) in model.box.items()}

    def compute_goodness(self, likelihood_names: Sequence[str], minus_two_loglike: NDArray) -> GoodnessOfFit:
        """Return the joint goodness of fit of `likelihood_names`, given their total −2 ln L at each sample."""
        label, min_value = " + ".join(likelihood_names), float(minus_two_loglike.min())
        records = [(self.info["likelihood"][name] or {}).get("version") or {} for name in likelihood_names]
        if not all(isinstance(record, Mapping) and "data_point_count" in record for record in records):
            return GoodnessOfFit(label, min_value, None)
        # The determinant varies a little between samples, which can take a noiseless mock's χ² below zero.
        chi2 = max(0.0, min_value - sum(record.get("log_determinant", 0.0) for record in records))
        return GoodnessOfFit(label, chi2, sum(record["data_point_count"] for record in records))

    def compute_truth(self) -> dict[str, float]:
        """Return the parameters at the run's `fiducial`, the point of a survey's mock; empty if it has none."""
        for options in self.info["likelihood"].values():
            if self.model and (point := self._find_fiducial(options, self.model)):
                return self._derive_params(point, self.model)
        return {}

    def _compute_inputs(self, columns: Mapping[str, NDArray]) -> Mapping[str, Any]:
        try:
            return self.parameters.compute_inputs(columns)  # type: ignore[arg-type]
        except (ValueError, TypeError):
            raise InputError("a lambda in the run's `params` does not accept arrays.") from None

    def _find_fiducial(self, options: Mapping[str, Any], model: SpectraModel) -> ParameterPoint | None:
        """Return the point that a likelihood recorded. Without a record, as after `post`, resolve it again."""
        record, fiducial = options.get("version"), options.get("fiducial")
        if isinstance(record, Mapping) and "fiducial" in record:
            return ParameterPoint(Cosmology(**record["fiducial"]["cosmology"]), record["fiducial"]["params"])
        if fiducial in (None, "auto") and not is_survey(options.get("data")):
            return None
        values: Any = {} if fiducial in (None, "auto") else fiducial
        explicit_values = {} if isinstance(values, str) else values
        inputs = dict.fromkeys(self.parameters.input_names)

        def solve_cosmology(params: Mapping[str, float]) -> dict[str, float]:
            return self.select_cosmological_params(params) | ({"deg_ncdm": 3} if "m_ncdm" in params else {})

        parameters = replace(
            self.parameters, theory_inputs=tuple(self.select_cosmological_params(inputs).keys() & inputs.keys())
        )
        return resolve_fiducial(values, parameters, model, (), explicit_values, solve_cosmology)

    def _derive_params(self, point: ParameterPoint, model: SpectraModel) -> dict[str, float]:
        """Return the sampled and derived parameters at `point`."""
        parameters = self.parameters
        cosmological_params = self.select_cosmological_params(point.params)

        def derive_values(cosmology: Cosmology) -> tuple[dict[str, Any], Cosmology]:
            values = {name: derive(cosmology, model) for name, derive in DERIVED_FUNCTIONS.items()}
            return values, resolve_cosmology(cosmological_params, model.compute_sigma8)

        derived, implied_cosmology = compile_function(derive_values, call_count="few")(point.cosmology)
        # If `fiducial` gives sigma8 and the run samples logA, then logA has its `ref` value, which is not the truth.
        replaced_names = [
            name
            for name in cosmological_params
            if not _has_same_value(implied_cosmology, point.cosmology, TARGET_PARAMETERS[name])
        ]
        invalid_names = {*replaced_names, *parameters.find_sampled_dependencies(replaced_names)}
        params = {name: value for name, value in point.params.items() if name not in invalid_names} | derived
        return {name: float(value) for name, value in (params | parameters.compute_outputs(params)).items()}


def _has_same_value(first: Cosmology, second: Cosmology, name: str) -> bool:
    return bool(np.isclose(getattr(first, name), getattr(second, name), rtol=_FIDUCIAL_TOLERANCE, atol=0))
