"""The first-order expansion of the parameters that are marginalised by linearisation, and its validation."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray
from scipy.special import ndtri

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid, SpectraModel
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.parameter_map import Prior
from heft_likelihoods.likelihood.spec import ParameterPoint

MAX_LINEARISATION_CHI2 = 1.0
_DRAW_COUNT = 24
_MIN_MODES_FOR_OPTIMISED_JVP = 200  # for fewer modes, optimising the compiled JVP costs more than it saves

log = logging.getLogger("heft_likelihoods")


def linearise_prediction(
    likelihood: Likelihood, model: SpectraModel, point: ParameterPoint
) -> tuple[Callable[[NDArray], NDArray], NDArray]:
    """Return the data vector at `point` as a function of all modes, and its derivative at zero."""
    values: Any = point.stack_values(likelihood.parameter_map)
    zero_modes = np.zeros(likelihood.parameter_map.mode_count)
    power_grid = compile_function(
        lambda cosmology: model.compute_power_spectra(cosmology, likelihood.z), call_count="few"
    )(point.cosmology)

    def compute_jvp(likelihood: Likelihood, power_grid: PowerSpectrumGrid, modes: Array, direction: Array) -> Any:
        return jax.jvp(partial(likelihood.predict_data, power_grid, values), (modes,), (direction,))

    call_count: Literal["few", "many"] = "few" if len(zero_modes) < _MIN_MODES_FOR_OPTIMISED_JVP else "many"
    compiled_jvp = compile_function(Partial(compute_jvp, likelihood), call_count=call_count)
    response = np.array([compiled_jvp(power_grid, zero_modes, direction)[1] for direction in np.eye(len(zero_modes))])
    response = response.reshape(len(zero_modes), len(likelihood.data.values)).T
    return lambda modes: compiled_jvp(power_grid, modes, zero_modes)[0], response


def linearise_nuisances(
    likelihood: Likelihood,
    model: SpectraModel,
    point: ParameterPoint,
    *,
    is_response_fixed: bool,
    is_validated: bool = True,
) -> Likelihood:
    """Expand `likelihood` to first order in its linearised modes.

    Args:
        likelihood: The likelihood to expand.
        model: The theory's spectra.
        point: The expansion point.
        is_response_fixed: Whether to store T at `point`, instead of computing it at every evaluation.
        is_validated: Whether to raise `InputError` if the linearisation error at `point` is significant.
    """
    parameter_map = likelihood.parameter_map
    if parameter_map.mode_count == parameter_map.exact_mode_count:
        return likelihood
    predict_data, response = linearise_prediction(likelihood, model, point)
    if is_validated:
        error_chi2 = validate_linearity(likelihood, predict_data, response)
        mode_count = parameter_map.mode_count - parameter_map.exact_mode_count
        log.info("The linearisation error of %d modes has chi2 = %.2g.", mode_count, error_chi2)
    if not is_response_fixed:
        return likelihood
    return replace(likelihood, fixed_response=response[:, parameter_map.exact_mode_count :])


def validate_linearity(likelihood: Likelihood, predict_data: Callable[[NDArray], NDArray], response: NDArray) -> float:
    """Return the χ² of the linearisation error, averaged over the prior.

    The χ² uses the marginalised covariance, since an error that is degenerate with the modes biases nothing.

    Args:
        likelihood: The likelihood whose marginalised modes are tested.
        predict_data: Maps all modes to the data vector.
        response: The derivative of `predict_data` at zero, shape (point_count, mode_count).

    Raises:
        InputError: If the χ² is at least `MAX_LINEARISATION_CHI2`.
    """
    parameter_map = likelihood.parameter_map
    whitening = likelihood.whitening
    whitened_response = whitening @ response
    mean_prediction = predict_data(np.zeros(parameter_map.mode_count))
    draws = _draw_stratified_normals(parameter_map.mode_count)
    priors_by_mode = [prior for prior in parameter_map.marginalised_priors for _ in prior.root.T]

    def compute_error_chi2(priors: list[Prior]) -> float:
        modes = draws * np.array([prior in priors for prior in priors_by_mode])
        error = whitening @ np.transpose([predict_data(draw) - mean_prediction - response @ draw for draw in modes])
        shift = np.linalg.solve(
            whitened_response.T @ whitened_response + np.eye(parameter_map.mode_count), whitened_response.T @ error
        )
        return float((np.sum((error - whitened_response @ shift) ** 2) + np.sum(shift**2)) / _DRAW_COUNT)

    remaining_priors = [prior for prior in parameter_map.marginalised_priors if not prior.is_exact]
    total_chi2 = compute_error_chi2(remaining_priors)
    if total_chi2 < MAX_LINEARISATION_CHI2:
        return total_chi2
    remaining_priors.sort(key=lambda prior: compute_error_chi2([prior]))
    nonlinear_priors = [remaining_priors.pop()]
    while not compute_error_chi2(remaining_priors) < MAX_LINEARISATION_CHI2:
        nonlinear_priors.append(remaining_priors.pop())
    raise InputError(
        f"marginalise: the prediction is non-linear in {', '.join(prior.name for prior in nonlinear_priors)}: "
        f"over the priors, the linearisation error has chi2 = {total_chi2:.3g}, expected < {MAX_LINEARISATION_CHI2:g}. "
        "Sample them instead: move them to params, or set `sample: true` for n(z) bin amplitudes."
    )


def _draw_stratified_normals(mode_count: int) -> NDArray:
    """Return seeded, stratified draws of unit normals, shape (_DRAW_COUNT, mode_count)."""
    quantiles = ndtri((np.arange(_DRAW_COUNT) + 0.5) / _DRAW_COUNT)
    return np.random.default_rng(0).permuted(np.tile(quantiles[:, None], mode_count), axis=0)
