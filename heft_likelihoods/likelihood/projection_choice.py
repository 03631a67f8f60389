"""Select Limber's or exact spectra at initialisation, and the ℓ of the transition between them."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.likelihood.assembly import build_typical_point, predict_data_vector
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.nuisances import collect_nuisances
from heft_likelihoods.likelihood.spec import LikelihoodSpec, ParameterPoint
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.projection.non_limber import NonLimberProjection

log = logging.getLogger("heft_likelihoods")

NEGLIGIBLE_CHI2 = 0.05  # of Limber's error; its square root bounds the shift of any parameter, in σ
MAX_TRANSITION_CHI2 = 0.01  # of Limber's error above the transition
MAX_TRANSITION_FRACTION = 1e-3  # the same error over the auto-spectra; bounds it however noisy the data are


def select_projection(
    likelihood_spec: LikelihoodSpec, limber_likelihood: Likelihood, truth: ParameterPoint | None = None
) -> Likelihood:
    """Return the likelihood under `projection: limber`, `exact` or `auto`.

    If `auto` selects Limber's spectra, a mock made at `truth` is recomputed with them, so that a fit recovers `truth`.
    """
    if likelihood_spec.options.projection == "limber":
        return limber_likelihood
    data_model, chi2 = build_exact_model(likelihood_spec, limber_likelihood)
    if likelihood_spec.options.projection == "auto" and chi2 < NEGLIGIBLE_CHI2:
        log.info("projection: limber, whose error has chi2 = %.2g.", chi2)
        if truth is None or likelihood_spec.options.mock:
            return limber_likelihood
        values = predict_data_vector(
            limber_likelihood.data_vector_model, limber_likelihood.parameter_map, likelihood_spec.model, truth
        )
        return replace(limber_likelihood, data=replace(limber_likelihood.data, values=values))
    ell_range = (
        f"up to ell = {data_model.transition_ell:.0f}"
        if data_model.transition_ell < data_model.ell[-1]
        else "at every ell"
    )
    log.info("projection: exact %s. Limber's error has chi2 = %.3g.", ell_range, chi2)
    return replace(limber_likelihood, data_vector_model=data_model)


def build_exact_model(likelihood_spec: LikelihoodSpec, limber_likelihood: Likelihood) -> tuple[DataVectorModel, float]:
    """Return the exact model with the lowest transition ℓ that the data allow, and the χ² of Limber's error."""
    data, rsd = limber_likelihood.data, likelihood_spec.options.rsd
    data_model = likelihood_spec.build_models(data.tracers, data.spectra, has_exact_grid=True)[0]
    max_ell = 2 * max(spectrum.effective_multipoles.max() for spectrum in data.spectra) + 2
    alpha, scale = _compute_limber_error(data_model, max_ell, likelihood_spec, limber_likelihood)

    def compute_chi2(error: NDArray) -> float:
        return float(np.sum((limber_likelihood.whitening @ error) ** 2))

    total_error = data_model.apply_taper(alpha, max_ell)
    transition_ell, max_error = max_ell, MAX_TRANSITION_FRACTION * abs(data_model.apply_taper(scale, np.inf))
    for ell in data_model.ell[(data_model.ell >= 2) & (data_model.ell < max_ell)][::-1]:
        error = total_error - data_model.apply_taper(alpha, ell)
        if compute_chi2(error) > MAX_TRANSITION_CHI2 or (abs(error) > max_error).any():
            break
        transition_ell = ell
    return data_model.add_non_limber(transition_ell, rsd=rsd), compute_chi2(total_error)


def _compute_limber_error(
    data_model: DataVectorModel, max_ell: float, likelihood_spec: LikelihoodSpec, limber_likelihood: Likelihood
) -> tuple[NDArray, NDArray]:
    """Return α and the geometric mean of the linear auto-spectra at a typical point, shape (pair_count, ell_count)."""
    auto_pairs = tuple((index, index) for index in range(len(data_model.tracers)))
    extended_model = replace(data_model, pairs=data_model.pairs + auto_pairs)
    non_limber = extended_model.add_non_limber(max_ell, rsd=likelihood_spec.options.rsd).non_limber
    assert non_limber is not None
    point = _build_worst_case_point(likelihood_spec, limber_likelihood)
    nuisances = limber_likelihood.parameter_map.compute_nuisances(point.stack_values(limber_likelihood.parameter_map))

    def compute_spectra(projection: NonLimberProjection, cosmology: Cosmology) -> Any:
        power_grid = likelihood_spec.model.compute_power_spectra(cosmology, data_model.grid.nodes)
        return projection.compute_spectra(power_grid, nuisances)

    compiled_spectra = compile_function(Partial(compute_spectra, non_limber), call_count="few")
    exact_spectra, limber_spectra = compiled_spectra(point.cosmology)
    pair_count = len(data_model.pairs)
    first_auto, second_auto = exact_spectra[pair_count + np.transpose(data_model.pairs)]
    return (exact_spectra - limber_spectra)[:pair_count], np.sqrt(abs(first_auto * second_auto))


def _build_worst_case_point(likelihood_spec: LikelihoodSpec, limber_likelihood: Likelihood) -> ParameterPoint:
    """Return Planck's cosmology with typical nuisances, each clipped to its range in the run."""
    specs = {name: nuisance.spec for name, nuisance in collect_nuisances(likelihood_spec.selection).items()}
    reference = likelihood_spec.compute_typical_params()
    point, ranges = build_typical_point(limber_likelihood, likelihood_spec, reference), likelihood_spec.parameter_ranges
    params = {name: float(np.clip(point.params.get(name, 0.0), *limits)) for name, limits in ranges.items()}
    for name in params.keys() & specs.keys():  # a global parameter may be large only when negative
        if specs[name].scope == "global" and (magnitude := specs[name].typical):
            params[name] = max(params[name], float(np.clip(-magnitude, *ranges[name])), key=abs)
    return replace(point, params=params)
