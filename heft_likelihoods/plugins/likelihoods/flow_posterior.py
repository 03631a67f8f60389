"""A Cobaya likelihood from the flows of `heft sbi train`."""

from typing import Any

from cobaya.likelihood import Likelihood
from cobaya.model import Model
from cobaya.theory import Provider

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.cosmology.parameters import PARAMETER_DEFAULTS
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors, silence_jax_logging
from heft_likelihoods.plugins.provenance import ProvenanceRecorder
from heft_likelihoods.plugins.routing import route_parameters_to_class
from heft_likelihoods.plugins.run_validation import validate_command_line_run
from heft_likelihoods.sbi.flows.ensemble import load_ensemble
from heft_likelihoods.sbi.flows.marginal import MarginalLikelihood
from heft_likelihoods.sbi.flows.parameter_names import Formula, find_formula_arguments
from heft_likelihoods.sbi.flows.run_parameters import RunParameters, is_theory_parameter, match_parameters

__all__ = ["FlowPosterior"]

# Claimed so that a run without a theory gets a specific error.
_CHECKED_NAMES = {"As", "w", "wa", "w0_fld", "wa_fld"}
_THEORY_OUTPUT_NAMES = {"H0", "h", "ombh2", "omch2", "omegam", "Omega_m", "sigma8", "As", "A_s"}


class FlowPosterior(Likelihood, ProvenanceRecorder):
    """The flows' posterior for one observation, divided by their training prior."""

    flows: str | None
    observation: str | None
    row: int | None

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> dict[str, Any]:
        validate_command_line_run()
        return defaults

    def initialize(self) -> None:
        silence_jax_logging()
        with convert_input_errors(self.log):
            if not (isinstance(self.flows, str) and isinstance(self.observation, str)):
                raise InputError(
                    "Set `flows` to the file from `heft sbi train`, and `observation` to the measurement file."
                )
            if isinstance(self.row, bool) or not isinstance(self.row, int | None):
                raise InputError(f"row: expected an integer, found {self.row!r}.")
            with record_inputs() as input_paths:
                self.ensemble = load_ensemble(self.flows)
                self._summaries = self.ensemble.read_observation(self.observation, self.row)
            self.record_provenance(input_paths)
        self._formulas: dict[str, Formula] = {}
        self._required_names: list[str] = []

    def get_allow_agnostic(self) -> bool:
        return False

    def get_can_support_params(self) -> list[str]:
        return sorted(find_formula_arguments(self.ensemble.names) | _CHECKED_NAMES)

    def get_requirements(self) -> list[str]:
        return self._required_names

    def initialize_with_provider(self, provider: Provider) -> None:
        super().initialize_with_provider(provider)
        if self._formulas:
            return
        model = provider.model
        with convert_input_errors(self.log):
            is_rerouted = route_parameters_to_class(model, [*filter(is_theory_parameter, self.input_params)])
            self._match_run_parameters(model)
            self._validate_claims(model)
        if is_rerouted or not set(self._required_names) <= set(self.input_params):
            model.add_requirements({})  # Cobaya asks for the requirements again

    def logp(self, **_: Any) -> float:
        values_by_name = self._constants | {name: self.provider.get_param(name) for name in self._required_names}
        return self.marginal([formula.evaluate(values_by_name) for formula in self._formulas.values()])

    def _match_run_parameters(self, model: Model) -> None:
        """Match the flows' parameters to the run's, and marginalise the unmatched ones."""
        run_parameters = _collect_run_parameters(model)
        self._formulas = match_parameters(self.ensemble, run_parameters, str(self.flows))
        self._validate_priors()
        argument_names = {name for formula in self._formulas.values() for name in formula.arguments}
        self._required_names = sorted(
            argument_names & (run_parameters.inputs | (run_parameters.provided - run_parameters.defined))
        )
        self._constants = {"mnu": PARAMETER_DEFAULTS["mnu"], **run_parameters.constants}
        if "mnu" in argument_names - run_parameters.defined:
            self.mpi_info(
                "The run has no mnu. Using mnu = %g eV to convert omch2 to omegam.", PARAMETER_DEFAULTS["mnu"]
            )
        self.marginal = MarginalLikelihood(self.ensemble, self._summaries, list(self._formulas))
        marginalised_names = [name for name in self.ensemble.names if name not in self._formulas]
        self.mpi_info(
            "Using %s. Marginalising %s.", ", ".join(self._formulas), ", ".join(marginalised_names) or "nothing"
        )
        if self.marginal.integrated_names:
            self.mpi_info(
                "Summing over %s at %d points, with an effective sample size of %.0f.",
                ", ".join(self.marginal.integrated_names),
                self.marginal.point_count,
                self.marginal.effective_sample_size,
            )

    def _validate_claims(self, model: Model) -> None:
        """Reject a parameter that only this likelihood claims, if the flows don't use it."""
        dependencies = model.parameterization.input_dependencies
        used_names = {*self._required_names, *model.prior.external_dependence}
        used_names |= {
            name for component in model.components if component is not self for name in component.input_params
        }
        used_names |= {argument for name in used_names for argument in dependencies.get(name, ())}
        if unused_names := [name for name in self.input_params if name not in used_names]:
            raise InputError(
                f"params.{unused_names[0]}: neither the flows of {self.flows} nor another component use it."
            )

    def _validate_priors(self) -> None:
        """Check that the training prior of each matched parameter is known, since the likelihood divides by it."""
        record = self.ensemble.training_metadata
        for name in self._formulas:
            is_estimated, is_inconsistent = name in record["guessed"], name in record["unlike"]
            prior = self.ensemble.priors[name]
            if is_estimated and is_inconsistent:
                raise InputError(
                    f"The mocks' {name} isn't an independent uniform or normal, so its prior can't be divided out. "
                    "Remove it from the run, or train on mocks whose prior is known."
                )
            if is_estimated:
                self.mpi_info("Dividing by a prior of %s that was estimated from the mocks: %s.", name, prior)
            elif is_inconsistent:
                self.mpi_warning(
                    "The mocks' %s doesn't follow its stated prior (%s). Dividing by that prior is valid only if "
                    "the mocks were drawn from it and then selected on their data.",
                    name,
                    prior,
                )


def _collect_run_parameters(model: Model) -> RunParameters:
    parameterization, theories = model.parameterization, model.theory.values()
    input_names = frozenset(model.input_params)
    provided_names = _THEORY_OUTPUT_NAMES & {name for theory in theories for name in theory.get_can_provide_params()}
    extra_args = {
        name: float(value)
        for theory in theories
        for name, value in (getattr(theory, "extra_args", None) or {}).items()
        if isinstance(value, int | float)
    }
    if extra_args.get("N_ncdm") == 1:
        extra_args.setdefault("deg_ncdm", 1)  # CLASS's default
    constants = extra_args | dict(parameterization.constant_params())
    defined_names = {
        *parameterization.input_params(),
        *parameterization.sampled_params(),
        *parameterization.derived_params(),
    }
    return RunParameters(
        input_names, frozenset(provided_names), frozenset(defined_names - input_names - constants.keys()), constants
    )
