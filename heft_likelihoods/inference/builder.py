"""`build_likelihood`: from options, data, a spectra model and parameters to a `Likelihood`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from heft_likelihoods.core.configuration import parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Dataset, RedshiftPrior
from heft_likelihoods.data.reader import is_survey, read_dataset, read_tracer_kinds
from heft_likelihoods.data.surveys.description import SURVEY_OPTION_PATH, Survey, read_survey
from heft_likelihoods.inference.accounting import format_nuisance_table, validate_nuisances
from heft_likelihoods.inference.fiducial import CosmologySolver, resolve_fiducial
from heft_likelihoods.inference.optimisation.expansion_point import find_expansion_point
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.amplitude_check import compute_typical_signal, validate_amplitudes
from heft_likelihoods.likelihood.assembly import assemble_likelihood, build_mock, build_typical_point
from heft_likelihoods.likelihood.config import LikelihoodOptions, Selection, select_spectra
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.limber_correction.correction import Debiaser
from heft_likelihoods.likelihood.limber_correction.correction_file import load_correction
from heft_likelihoods.likelihood.linearisation import linearise_nuisances
from heft_likelihoods.likelihood.marginalisation import (
    build_bin_amplitude_priors,
    convert_stored_priors,
    resolve_priors,
)
from heft_likelihoods.likelihood.nuisances import collect_nuisances
from heft_likelihoods.likelihood.parameter_map import Prior
from heft_likelihoods.likelihood.projection_choice import select_projection
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint

__all__ = ["BuiltLikelihood", "LikelihoodData", "build_likelihood", "read_likelihood_data", "resolve_stated_point"]

log = logging.getLogger("heft_likelihoods")


class LikelihoodData(NamedTuple):
    """Measurements or a survey to mock, with the selected spectra and the priors stored with the data."""

    source: Dataset | Survey
    selection: Selection
    priors: Sequence[Prior]
    bin_amplitude_priors: Mapping[str, Sequence[RedshiftPrior]]  # by the value of `published`, or "stored"


@dataclass(frozen=True, eq=False)
class BuiltLikelihood:
    """A likelihood, and the inputs from which it was built.

    Attributes:
        term: The likelihood as a pure function.
        likelihood_spec: Its options, selected spectra, model and priors.
        parameters: The run's parameters.
        fiducial: The point at which a survey was mocked or that `fiducial` states; None without either.
        log_determinant: ln(det C' / det C) at a typical point, by which −2 ln L exceeds χ².
    """

    term: Likelihood
    likelihood_spec: LikelihoodSpec
    parameters: Parameters
    fiducial: ParameterPoint | None
    log_determinant: float

    def build_posterior(self) -> Posterior:
        """Return the posterior of this likelihood alone, in the sampled parameters on which it depends."""
        return self.parameters.build_posterior(self.likelihood_spec.model, {self.term.data.source: self.term})


def read_likelihood_data(config: LikelihoodOptions) -> LikelihoodData:
    """Read the files or the survey description that `config.data` names."""
    if config.data is None:
        raise InputError("The likelihood needs `data`: a SACC file, plain tables or a survey description.")
    if isinstance(config.data, dict) and is_survey(config.data):
        return _select_data(config, read_survey(config.data))
    return _select_data(config, read_dataset(config.data, config.kinds))


def build_likelihood(
    config: LikelihoodOptions | Mapping[str, Any],
    data: LikelihoodData | Dataset | None,
    model: SpectraModel,
    parameters: Parameters,
    *,
    solve_cosmology: CosmologySolver | None = None,
    run_once: Callable[[Callable[[], ParameterPoint]], ParameterPoint] = lambda compute: compute(),
) -> BuiltLikelihood:
    """Select, cut, project and linearise a Gaussian likelihood of two-point data.

    Args:
        config: The options of `AngularSpectra`.
        data: The measurements, or None to read `config.data`.
        model: The theory's spectra, such as `load_emulator()`.
        parameters: The cosmological parameters, and every nuisance that is sampled by default.
        solve_cosmology: Computes the cosmology, for a theory whose inputs don't determine it directly.
        run_once: Runs the fit of `fiducial: auto` in one process, and returns its result in all.

    Raises:
        InputError: If the options, data and parameters don't describe one complete model.
    """
    config = parse_options(LikelihoodOptions, config, "config")
    if not isinstance(data, LikelihoodData):
        data = read_likelihood_data(config) if data is None else _select_data(config, data)
    if config.mock and not isinstance(data.source, Survey):
        raise InputError(f"mock: {config.mock} requires a survey description, but {data.source.source} is a data set.")
    if config.fiducial == "auto" and solve_cosmology:
        raise InputError(
            "fiducial: auto needs a differentiable theory. Give parameter values, or the result of Cobaya's `minimize`."
        )
    likelihood_spec = _build_spec(config, data, model, parameters)
    validate_nuisances(likelihood_spec, parameters)

    is_mock, fiducial = isinstance(data.source, Survey), None
    if is_mock or config.fiducial not in (None, "auto"):
        fiducial = resolve_stated_point(likelihood_spec, parameters, config.fiducial, solve_cosmology)
    source = data.source
    if isinstance(source, Survey) and fiducial:
        source = build_mock(likelihood_spec, source, fiducial)
    assert isinstance(source, Dataset)
    limber_likelihood = assemble_likelihood(likelihood_spec, source)
    nuisance_table = format_nuisance_table(likelihood_spec, parameters.priors)
    log.info("%d data points. Nuisances:\n%s", len(limber_likelihood.data.values), nuisance_table)
    reference: Any = parameters.compute_inputs(parameters.reference)
    typical_point = build_typical_point(limber_likelihood, likelihood_spec, reference)
    limber_likelihood.parameter_map.validate_params(
        typical_point.params, "params, at their fixed values and the centres of `ref`"
    )
    if fiducial:
        limber_likelihood.parameter_map.validate_params(fiducial.params, "fiducial")
    signal = compute_typical_signal(limber_likelihood, model, typical_point)
    if not (is_mock or config.allow_poor_fit):
        validate_amplitudes(limber_likelihood, signal)

    def select_expansion_point(likelihood: Likelihood, start: ParameterPoint | None) -> ParameterPoint:
        start = start or typical_point
        if config.fiducial != "auto":
            return start
        return run_once(lambda: _fit_expansion_point(likelihood, likelihood_spec, parameters, start))

    if config.projection != "debiased":
        likelihood = select_projection(likelihood_spec, limber_likelihood, fiducial if is_mock else None)
    elif config.correction:
        stored_point, excess = load_correction(config.correction, likelihood_spec, limber_likelihood)
        likelihood = Debiaser(likelihood_spec, limber_likelihood).build_corrected_likelihood(stored_point, excess)
    elif fiducial or config.fiducial:
        debiaser = Debiaser(likelihood_spec, limber_likelihood)
        exact_likelihood = replace(limber_likelihood, data_vector_model=debiaser.data_vector_model)
        point = select_expansion_point(exact_likelihood, fiducial)
        likelihood = debiaser.build_corrected_likelihood(point, debiaser.compute_excess(point))
    else:
        raise InputError("projection: debiased needs `fiducial`, or the `correction` that `heft debias` writes.")
    if likelihood.parameter_map.mode_count > likelihood.parameter_map.exact_mode_count:
        likelihood = linearise_nuisances(
            likelihood,
            model,
            select_expansion_point(likelihood, fiducial),
            is_response_fixed=config.fiducial is not None,
        )
    log_determinant = signal.compute_log_determinant(likelihood)
    return BuiltLikelihood(likelihood, likelihood_spec, parameters, fiducial, log_determinant)


def resolve_stated_point(
    likelihood_spec: LikelihoodSpec,
    parameters: Parameters,
    fiducial: str | Mapping[str, float] | None = None,
    solve_cosmology: CosmologySolver | None = None,
) -> ParameterPoint:
    """Return the point that `fiducial` states; for None and `auto`, the reference point."""
    marginalised_names = [name for prior in likelihood_spec.priors for name in prior.scalar_names]
    values = {} if fiducial is None or fiducial == "auto" else fiducial
    return resolve_fiducial(
        values, parameters, likelihood_spec.model, likelihood_spec.parameter_ranges, marginalised_names, solve_cosmology
    )


def _select_data(config: LikelihoodOptions, source: Dataset | Survey) -> LikelihoodData:
    """Return `source` with the spectra that `config` selects, and its stored priors."""
    kinds = {name: tracer.kind for name, tracer in source.tracers.items()}
    if config.data is not None:
        kinds = read_tracer_kinds(config.data, config.kinds)
    name, priors = (source.source, source.priors) if isinstance(source, Dataset) else (SURVEY_OPTION_PATH, ())
    if isinstance(source, Dataset):  # options may remain for a tracer whose data `heft predict` or `blind` omitted
        tracers = {
            key: options for key, options in config.tracers.items() if not options or key not in source.unused_tracers
        }
        config = config.model_copy(update={"tracers": tracers})
    selection = select_spectra(
        config,
        kinds,
        [spectrum.key for spectrum in source.spectra],
        name,
        {type(spectrum) for spectrum in source.spectra},
    )
    source_names = tuple(name for name, tracer in source.tracers.items() if tracer.z is not None)
    selection = replace(selection, source_names=source_names)
    return LikelihoodData(source, selection, convert_stored_priors(priors), {"stored": priors})


def _build_spec(
    config: LikelihoodOptions, data: LikelihoodData, model: SpectraModel, parameters: Parameters
) -> LikelihoodSpec:
    """Assign each nuisance to the run's parameters or to a marginalised prior."""
    amplitude_priors = build_bin_amplitude_priors(
        config, data.selection, data.source.tracers, data.bin_amplitude_priors
    )
    mode_names = [name for prior in amplitude_priors if prior.is_sampled for name in prior.mode_names]
    if missing_names := [name for name in mode_names if name not in parameters.input_names]:
        raise InputError(f"The sampled n(z) prior needs the unit normal {missing_names[0]} under `params`.")
    known_names = {*collect_nuisances(data.selection), *mode_names}
    parameter_ranges = {name: parameters.compute_range(name) for name in parameters.input_names if name in known_names}
    priors = resolve_priors(
        config, data.selection, data.source.tracers, amplitude_priors, data.priors, parameter_ranges
    )
    return LikelihoodSpec(config, data.selection, model, parameter_ranges, priors)


def _fit_expansion_point(
    likelihood: Likelihood, likelihood_spec: LikelihoodSpec, parameters: Parameters, start: ParameterPoint
) -> ParameterPoint:
    """Return a typical point of the posterior of `likelihood` alone, with its response fixed at `start`."""
    linearised = linearise_nuisances(
        likelihood, likelihood_spec.model, start, is_response_fixed=True, is_validated=False
    )
    posterior = parameters.build_posterior(likelihood_spec.model, {likelihood.data.source: linearised})
    values = dict(zip(posterior.names, find_expansion_point(posterior, find_best_fit(posterior)).tolist(), strict=True))
    log.info("fiducial: %s", ", ".join(f"{name} = {value:.4g}" for name, value in values.items()))
    return resolve_stated_point(likelihood_spec, parameters, values)
