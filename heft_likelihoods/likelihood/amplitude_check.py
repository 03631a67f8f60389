"""Compare measured data with a typical theory, to detect wrong units and conventions."""

from dataclasses import dataclass

import numpy as np
from jax import Array
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.likelihood.gaussian import Likelihood, compute_prediction_and_templates
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.projection.data_vector import DataVectorModel

MAX_AMPLITUDE_RATIO = 100.0  # no bias, alignment or cosmology within ordinary priors gives this factor
MIN_SIGNIFICANCE = 5.0  # in σ
_RANK_TOLERANCE = 1e-6  # below this singular value, signal and white noise are degenerate


@dataclass(frozen=True, eq=False)
class TypicalSignal:
    """The data vector in Limber's approximation, at Planck's cosmology and typical biases.

    Attributes:
        values: The data points without shot noise, shape (point_count,).
        templates: Their derivatives with respect to `DataVectorModel.amplitudes`, shape (point_count, amplitude_count).
    """

    values: NDArray
    templates: NDArray

    def compute_log_determinant(self, likelihood: Likelihood) -> float:
        """Return ln(det C' / det C) of the exactly marginalised modes and of those with a fixed response."""
        parameter_map = likelihood.parameter_map
        response = self.templates @ parameter_map.amplitudes.mode_jacobian[:, : parameter_map.exact_mode_count]
        if likelihood.fixed_response is not None:
            response = np.hstack([response, likelihood.fixed_response])
        if not response.size:
            return 0.0
        return float(np.log1p(np.linalg.svd(likelihood.whitening @ response, compute_uv=False) ** 2).sum())


def compute_typical_signal(likelihood: Likelihood, model: SpectraModel, point: ParameterPoint) -> TypicalSignal:
    """Return the prediction of `likelihood` at `point`, with its linear amplitudes set to zero."""
    parameter_map, values = likelihood.parameter_map, point.stack_values(likelihood.parameter_map)

    def predict_data(data_model: DataVectorModel, cosmology: Cosmology, values: Array) -> tuple[Array, Array]:
        power_grid = model.compute_power_spectra(cosmology, likelihood.z)
        return compute_prediction_and_templates(data_model, parameter_map, power_grid, values, None)

    compiled_predict = compile_function(Partial(predict_data, likelihood.data_vector_model), call_count="few")
    prediction, templates = compiled_predict(point.cosmology, values)
    return TypicalSignal(prediction - templates @ parameter_map.amplitudes(values, None), templates)


def validate_amplitudes(likelihood: Likelihood, signal: TypicalSignal) -> None:
    """Raise `InputError` if a spectrum's amplitude differs significantly from `signal` by `MAX_AMPLITUDE_RATIO`."""
    data = likelihood.data
    errors = np.sqrt(data.covariance.diagonal())
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        first, second = spectrum.tracers
        kinds = {data.tracers[first].kind, data.tracers[second].kind}
        if "custom" in kinds or (first != second and "galaxies" in kinds and "cmb_lensing" not in kinds):
            continue  # no typical amplitude is known, since magnification and alignments can dominate or cancel
        columns = [signal.values[rows]]
        if first == second:
            columns.append(spectrum.matrix.sum(axis=1))  # white noise
        design = np.transpose(columns) / errors[rows, None]
        norms = np.linalg.norm(design, axis=0)
        if not norms.all() or np.linalg.matrix_rank(design / norms, tol=_RANK_TOLERANCE) < len(columns):
            continue
        weights = np.linalg.pinv(design / norms)[0] / norms[0]
        ratio, margin = weights @ (data.values / errors)[rows], MIN_SIGNIFICANCE * np.linalg.norm(weights)
        if abs(ratio) - margin > MAX_AMPLITUDE_RATIO or abs(ratio) + margin < 1 / MAX_AMPLITUDE_RATIO:
            raise InputError(
                f"{data.source}: {spectrum.key} has {ratio:.3g} times the amplitude of a typical theory. "
                "Band powers must be C_ell in steradians, not ell (ell + 1) C_ell / 2 pi; check the columns and the "
                "windows too. To skip this check, set `allow_poor_fit: true`."
            )
