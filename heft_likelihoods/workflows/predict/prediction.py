"""The data set that `heft predict` writes."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cobaya.model import Model
from jax import Array
from jax.tree_util import Partial

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import convert_to_dense, multiply_by_cholesky
from heft_likelihoods.cosmology.inputs import build_validated_cosmology
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.instrument import apply_hartlap_factor
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.run import get_spectra_likelihood
from heft_likelihoods.plugins.theories.pure import PureTheory


def predict_dataset(
    model: Model, likelihood_name: str | None = None, *, standalone: bool = False, noise_seed: int | None = None
) -> Dataset:
    """Return the band powers after scale cuts, at the run's fixed values and `ref` centres.

    Args:
        model: The run.
        likelihood_name: The likelihood to predict, if the run has several.
        standalone: Whether the windows, beams and covariance include the run's options and linearised modes.
            Otherwise they and the n(z) priors are those of the run's input, so the result can replace that input.
        noise_seed: If given, the seed of a draw from the `standalone` covariance that is added to the band powers.
    """
    likelihood, parameters = get_spectra_likelihood(model, likelihood_name), read_parameters(model)
    gaussian_likelihood, theory = likelihood.term, likelihood.theory
    inputs = parameters.compute_inputs(parameters.reference)
    if not np.isfinite(model.loglike(dict(parameters.reference), return_derived=False)):
        if isinstance(theory, PureTheory):
            build_validated_cosmology({name: float(inputs[name]) for name in theory.input_params}, theory.model)
        raise InputError("The log-likelihood is not finite at the run's fixed values and the centres of its `ref`.")

    def compute_prediction_and_response(term: Likelihood, *arguments: Any) -> tuple[Array, Array]:
        return term.predict_data(*arguments), term.compute_response(*arguments)

    evaluate_at_state = partial(likelihood.evaluate_at_state, compute_prediction_and_response)
    predict_at_state = compile_function(Partial(evaluate_at_state, gaussian_likelihood), call_count="few")
    values, response = predict_at_state(theory.get_heft_tables(), likelihood.stack_nuisances(inputs))
    covariance = gaussian_likelihood.data.covariance
    # The modes would fill a sparse covariance, so unless it is written their noise is drawn separately.
    if response.size and (standalone or isinstance(covariance, np.ndarray)):
        covariance, response = convert_to_dense(covariance) + response @ response.T, response[:, :0]
    if noise_seed is not None:
        rng = np.random.default_rng(noise_seed)
        values = values + multiply_by_cholesky(covariance, rng.standard_normal(len(values)))
        values = values + response @ rng.standard_normal(response.shape[1])
    if not standalone:
        return replace(_select_input_band_powers(likelihood), values=values)
    used_names = {name for spectrum in gaussian_likelihood.data.spectra for name in spectrum.tracers}
    tracers = {
        name: replace(tracer, rows=None)
        for name, tracer in gaussian_likelihood.data.tracers.items()
        if name in used_names
    }
    return replace(gaussian_likelihood.data, tracers=tracers, values=values, covariance=covariance, priors=())


def _select_input_band_powers(likelihood: AngularSpectra) -> Dataset:
    """Return the band powers that pass the scale cuts, before the likelihood applies its other options."""
    source, data = likelihood.read_data()[0], likelihood.term.data
    if isinstance(source, Dataset):
        selected_ell = {spectrum.tracers: spectrum.ell for spectrum in data.spectra}
        masks = [np.isin(spectrum.ell, selected_ell.get(spectrum.tracers, [])) for spectrum in source.spectra]
        return source.select_points(np.concatenate(masks))
    # Hartlap's factor is the only such option that a survey description accepts.
    if mock_count := likelihood.options.n_mocks:
        hartlap_factor = apply_hartlap_factor(replace(data, covariance=np.ones(1)), mock_count).covariance
        return replace(data, covariance=data.covariance / hartlap_factor)
    return data
