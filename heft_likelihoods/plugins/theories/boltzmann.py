"""Basis spectra from a Boltzmann code's linear spectra, 1-loop perturbation theory and a trained ratio."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from cobaya.model import Model
from cobaya.theories.classy import classy
from cobaya.theory import Provider
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology, compute_s8
from heft_likelihoods.cosmology.power_spectra import LinearTheory, PowerSpectrumGrid
from heft_likelihoods.emulator.boltzmann_spectra import (
    EXPANSION_Z,
    BoltzmannOutput,
    BoltzmannSpectraModel,
    BoltzmannSpectraState,
)
from heft_likelihoods.inference.fiducial import CosmologySolver
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors
from heft_likelihoods.plugins.routing import (
    find_boltzmann_codes,
    read_input_values,
    route_parameters_to_class,
    validate_routing,
)
from heft_likelihoods.plugins.run_validation import validate_command_line_run
from heft_likelihoods.plugins.theories.boltzmann_settings import (
    read_solver_settings,
    validate_run_extensions,
    validate_solver_settings,
)
from heft_likelihoods.plugins.theories.pure import SPECTRA_REQUIREMENT, BoundedTheory

__all__ = ["Boltzmann"]

MISSING_SOLVER_MESSAGE = "Boltzmann needs one of classy and camb under `theory`. Without them, use HEFT."
_FIELD_PAIRS = [("delta_tot", "delta_tot"), ("delta_nonu", "delta_nonu")]
_LINEAR_K_MAX = 2  # 1/Mpc
_CMB_SPECTRA = ("Cl", "unlensed_Cl")
_CAMB_DENSITIES = ("ombh2", "omch2", "omnuh2")
# With its default precision for massive neutrinos, CLASS is 0.4% below CAMB in the basis spectra. The trigger avoids
# 100, which is k τ today for one of its wavenumbers, and makes CLASS fail.
_CLASS_PRECISION = {"tol_ncdm_synchronous": 1e-5, "l_max_ncdm": 30, "ncdm_fluid_trigger_tau_over_tau_k": 93}


class Boltzmann(BoundedTheory):
    """Basis spectra on the linear spectra of Cobaya's `classy` or `camb`, which also serves any CMB likelihood.

    It claims no parameter, so that the Boltzmann code receives all of them, and reads the cosmology from its results.
    """

    emulator: str | None = None
    nonlinear: bool = True
    stop_at_error: bool = True
    speed: float = 10
    code: str  # unused, but stored in the .updated.yaml of chains from version 0.1.0
    _at_resume_prefer_new = ("version", "code")

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> dict[str, Any]:
        validate_command_line_run()
        return defaults

    @property
    def cosmology_names(self) -> tuple[str, ...]:
        return tuple(self.solver.get_attr_list_with_helpers("input_params"))

    @property
    def cosmology_solver(self) -> CosmologySolver:
        return self._solve_cosmology

    def initialize(self) -> None:
        with convert_input_errors(self.log):
            with record_inputs() as input_paths:
                self._spectra_model = BoltzmannSpectraModel.from_file(self.emulator, nonlinear=self.nonlinear)
            self.record_emulator(input_paths, self.emulator)
            if self.nonlinear:
                import_optional("velocileptors", "train")
        emulator = self._spectra_model.emulator
        self.model = emulator if self.nonlinear else LinearTheory(emulator)
        self.rejected_count = 0
        self._is_s8_requested = False
        self._last_cosmology: Cosmology | None = None

    def get_can_provide_params(self) -> Iterable[str]:
        return ["S8"]

    def must_provide(self, **requirements: Any) -> dict[str, Any]:
        super().must_provide(**requirements)
        self._is_s8_requested |= "S8" in requirements
        z = self._spectra_model.z
        return {
            "Pk_grid": {"z": z, "k_max": _LINEAR_K_MAX, "nonlinear": False, "vars_pairs": _FIELD_PAIRS},
            "Hubble": {"z": EXPANSION_Z},
            **({"sigma8": None} if self._is_s8_requested else {}),
        }

    def initialize_with_provider(self, provider: Provider) -> None:
        is_initialised = self.provider is not None
        super().initialize_with_provider(provider)
        if is_initialised or "Pk_grid" not in provider.requirement_providers:  # or no component uses this theory
            return
        run, self.solver = provider.model, provider.requirement_providers["Pk_grid"]
        with convert_input_errors(self.log):
            if self.solver not in find_boltzmann_codes(run):
                raise InputError(MISSING_SOLVER_MESSAGE)
            self._is_class = isinstance(self.solver, classy)
            is_rerouted = route_parameters_to_class(run)
            self._fixed_settings, self._varying_names = read_solver_settings(run, self.solver)
            validate_solver_settings("classy" if self._is_class else "camb", self._fixed_settings, self._varying_names)
            validate_run_extensions(self.solver.get_name(), read_input_values(run))
            received_names = [*self._fixed_settings, *self._varying_names]
            validate_routing(run, self.solver.get_name(), received_names, {"mnu": 0.0} if self._is_class else {})
            self.validate_priors(run, self.cosmology_names)
        # The two codes share no product for the densities, and only now is it known which one the run has.
        self.solver.must_provide(**dict.fromkeys(["CLASS_background"] if self._is_class else _CAMB_DENSITIES))
        if self._is_class and self._fixed_settings.get("N_ncdm") and not _CLASS_PRECISION.keys() & self._fixed_settings:
            self.solver.extra_args.update(_CLASS_PRECISION)
            self.mpi_info("Raising the precision of classy's neutrinos: %s.", _CLASS_PRECISION)
        if is_rerouted:
            run.add_requirements({})

    def calculate(self, state: dict[str, Any], want_derived: bool = True, **params: float) -> bool:
        with convert_input_errors(self.log):
            cosmology, state[SPECTRA_REQUIREMENT] = self.compute_state(self._read_solver_output())
        self._last_cosmology = cosmology
        if state[SPECTRA_REQUIREMENT] is None:
            return False
        if self._is_s8_requested:
            state["derived"] = {"S8": compute_s8(self.provider.get_param("sigma8"), cosmology.omega_m)}
        return True

    def compute_state(self, output: BoltzmannOutput) -> tuple[Cosmology, BoltzmannSpectraState | None]:
        """Return the cosmology of a Boltzmann code's `output`, and its state: None outside the parameter bounds."""
        cosmology = self._spectra_model.infer_cosmology(output)
        return cosmology, self._spectra_model.compute_state(cosmology, output) if self.check_bounds(cosmology) else None

    def get_heft_tables(self) -> BoltzmannSpectraState:
        """Return the state of the current step."""
        return self.current_state[SPECTRA_REQUIREMENT]

    def compute_power_spectra(self, state: BoltzmannSpectraState, z: NDArray) -> PowerSpectrumGrid:
        """Compute the power spectrum grid at the redshifts `z`, given the `state` from `get_heft_tables`."""
        return self._spectra_model.compute_power_spectra(state, z)

    def _solve_cosmology(self, inputs: Mapping[str, float]) -> dict[str, float]:
        """Return the cosmology that a step at `inputs` would have, from a separate model of the run's theories.

        Only the Boltzmann code can compute it: it depends on θ, `extra_args` and the code's defaults.
        """
        run = self.provider.model
        theories = {
            name: block | {"input_params": run.theory[name].get_attr_list_with_helpers("input_params")}
            for name, block in run.info()["theory"].items()
            if name in run.theory
        }
        for block in theories.values():
            block.pop("output_params", None)
        theories[self.get_name()]["nonlinear"] = False
        params = {name: {"value": inputs[name]} for name in read_input_values(run) if name in run.input_params}
        requirements: dict[str, Any] = {SPECTRA_REQUIREMENT: None}
        if self._is_class:  # CLASS rejects settings, such as `lensing`, that its outputs don't use
            requirements |= {name: options for name, options in self.solver.requested().items() if name in _CMB_SPECTRA}
        probe_likelihood = {"external": lambda _self: 0.0, "requires": requirements}
        model = Model(params, {"probe": probe_likelihood, "one": {"noise": None}}, None, theories, self.packages_path)
        model.loglike({})
        cosmology = model.theory[self.get_name()]._last_cosmology
        if cosmology is None:
            point = ", ".join(f"{name} = {inputs[name]:g}" for name in self.cosmology_names)
            raise InputError(f"{self.solver.get_name()} fails at {point}. Give these a `ref`, or `fiducial` values.")
        return {name: float(getattr(cosmology, name)) for name in PARAMETER_NAMES}

    def _read_solver_output(self) -> BoltzmannOutput:
        """Return the Boltzmann code's results for the current step, in h/Mpc and (Mpc/h)³."""
        provider = self.provider
        hubble = provider.get_Hubble(EXPANSION_Z)
        h = hubble[0] / 100
        (k, z, total_power), (_, _, cold_power) = (provider.get_Pk_grid(pair, nonlinear=False) for pair in _FIELD_PAIRS)
        varying_settings = {name: provider.get_param(run_name) for name, run_name in self._varying_names.items()}
        settings = self._fixed_settings | varying_settings
        w, wa = float(settings.get("w", -1)), float(settings.get("wa", 0))
        ombh2, omch2, omnuh2 = self._read_densities()
        linear_power = np.stack([total_power, cold_power]) * h**3
        return BoltzmannOutput(hubble, ombh2, omch2, omnuh2, w, wa, z, k / h, linear_power)

    def _read_densities(self) -> list[float]:
        """Return Ω h² of baryons, cold dark matter and massive neutrinos."""
        if not self._is_class:
            return [self.solver.get_param(name) for name in _CAMB_DENSITIES]
        present_densities = {
            name: column[-1] * HUBBLE_DISTANCE**2 for name, column in self.solver.get_CLASS_background().items()
        }
        neutrino_density = sum(density for name, density in present_densities.items() if name.startswith("(.)rho_ncdm"))
        return [present_densities["(.)rho_b"], present_densities["(.)rho_cdm"], neutrino_density]
