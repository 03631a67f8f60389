"""From a `LikelihoodSpec` to a mock, a prediction, or a likelihood in Limber's approximation."""

from collections.abc import Mapping
from dataclasses import replace

from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import clip_planck_to_bounds
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.surveys.description import Survey
from heft_likelihoods.likelihood import scale_cuts
from heft_likelihoods.likelihood.gaussian import Likelihood, compute_prediction_and_templates
from heft_likelihoods.likelihood.instrument import apply_hartlap_factor, apply_instrument_response
from heft_likelihoods.likelihood.limber_correction.camb_counts import compute_camb_excess
from heft_likelihoods.likelihood.parameter_map import ParameterMap
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint, validate_theory
from heft_likelihoods.likelihood.whitening import Whitening
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.tracers.parameters import Nuisance


def build_mock(likelihood_spec: LikelihoodSpec, survey: Survey, truth: ParameterPoint) -> Dataset:
    """Return the selected spectra of `survey`, without noise, at `truth`."""
    validate_theory(likelihood_spec)
    has_beam = any(tracer.beam or tracer.nside for tracer in likelihood_spec.selection.tracers.values())
    if has_beam or any(entry.transfer for entry in likelihood_spec.selection.spectra.values()):
        raise InputError("beam, nside and transfer don't apply to a survey description. Include them in its noise.")
    tracers = {name: tracer for name, tracer in survey.tracers.items() if name in likelihood_spec.selection.tracers}
    spectra = tuple(spectrum for spectrum in survey.spectra if set(spectrum.tracers) <= set(tracers))
    projection, rsd = likelihood_spec.options.mock_projection, likelihood_spec.options.rsd
    data_model, parameter_map = likelihood_spec.build_models(tracers, spectra, has_exact_grid=projection != "limber")
    mock_model = data_model if projection == "limber" else data_model.add_non_limber(rsd=rsd)
    signal = predict_data_vector(mock_model, parameter_map, likelihood_spec.model, truth)
    if projection == "camb":
        modes = parameter_map.solve_modes(truth.params)
        nuisances = parameter_map.compute_nuisances(truth.stack_values(parameter_map), modes)
        signal = signal + compute_camb_excess(data_model, likelihood_spec.model, truth.cosmology, nuisances, rsd)
    selected_pairs = [key.tracers for key in likelihood_spec.selection.spectra]
    return replace(survey, tracers=tracers, spectra=spectra).build_mock(signal, selected_pairs)


def predict_data_vector(
    data_model: DataVectorModel, parameter_map: ParameterMap, model: SpectraModel, point: ParameterPoint
) -> NDArray:
    """Return the data vector at `point`."""

    def predict_data(data_model: DataVectorModel, cosmology: Cosmology, values: Array, modes: Array) -> Array:
        power_grid = model.compute_power_spectra(cosmology, data_model.grid.nodes)
        return compute_prediction_and_templates(data_model, parameter_map, power_grid, values, modes)[0]

    compiled_predict = compile_function(Partial(predict_data, data_model), call_count="few")
    return compiled_predict(point.cosmology, point.stack_values(parameter_map), parameter_map.solve_modes(point.params))


def assemble_likelihood(likelihood_spec: LikelihoodSpec, data: Dataset) -> Likelihood:
    """Apply the scale cuts to `data`, and return its likelihood in Limber's approximation."""
    validate_theory(likelihood_spec)
    selection = likelihood_spec.selection
    data = apply_instrument_response(scale_cuts.apply_range_cuts(data, selection), selection)
    if not likelihood_spec.options.extrapolate:
        if selection.has_default_ranges:
            unlimited_spectra = {
                key: entry.model_copy(update={"ell": (None, None)}) for key, entry in selection.spectra.items()
            }
            selection = replace(selection, spectra=unlimited_spectra)
        uncut_model, uncut_map = likelihood_spec.build_models(data.tracers, data.spectra)
        nuisances = likelihood_spec.compute_extension_nuisances(uncut_map)
        data = scale_cuts.apply_kmax_cuts(data, selection, uncut_model, likelihood_spec.model, nuisances)
    if likelihood_spec.options.n_mocks:
        data = apply_hartlap_factor(data, likelihood_spec.options.n_mocks)
    scale_cuts.validate_covariance(data)
    data_model, parameter_map = likelihood_spec.build_models(data.tracers, data.spectra)
    return Likelihood(data, data_model, parameter_map, Whitening.from_covariance(data.covariance))


def build_typical_point(
    likelihood: Likelihood, likelihood_spec: LikelihoodSpec, reference: Mapping[str, float]
) -> ParameterPoint:
    """Return Planck's cosmology, with typical biases and the other parameters at `reference`."""
    cosmology = clip_planck_to_bounds(likelihood_spec.model.box)
    tracer_values = scale_cuts.compute_typical_values(likelihood.data_vector_model.tracers, cosmology)
    typical_values = {
        Nuisance(spec, (name,)).name: value
        for name, values in zip(likelihood_spec.selection.tracers, tracer_values, strict=True)
        for spec, value in values.items()
    }
    return ParameterPoint(cosmology, {**reference, **typical_values})
