"""The base distribution of the flows: a normal about the predicted parameters, truncated at the prior bounds.

It maps the prior's support onto all real numbers, so the flows' density is zero outside the prior and normalised.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

_MIN_TAIL_PROBABILITY = 1e-9  # the flows' correction is constant in tails with less probability
_WIDTH_BOUNDS = (1e-5, 10.0)  # in units of a parameter's standard deviation; the widest is effectively uniform
# Prior σ of the weights. A prediction needs little correction, but an earlier parameter's error may propagate fully.
_PREDICTION_WEIGHT_SIGMA, _DEFAULT_WEIGHT_SIGMA = 0.1, 1.0
_LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)


@dataclass(frozen=True, eq=False)
class Baseline:
    """An autoregressive truncated normal. Its methods take all parameters, or only the first few.

    Each parameter's mean is linear in the prediction of every parameter and in the parameters before it. The field
    names are keys of the saved file.

    Attributes:
        low: Lower prior bounds, shape (parameter_count,).
        high: Upper prior bounds.
        logarithmic: Mask of the parameters for which ln θ, and not θ, is normal.
        centre: Mean that standardisation subtracts.
        unit: Standard deviation that standardisation divides by.
        offset: Intercept of the standardised mean.
        on_prediction: Weights of the prediction in the mean, shape (parameter_count, parameter_count).
        on_earlier: Weights of the preceding parameters in the mean; strictly lower triangular.
        width: Standardised σ before truncation.
    """

    low: NDArray
    high: NDArray
    logarithmic: NDArray
    centre: NDArray
    unit: NDArray
    offset: NDArray
    on_prediction: NDArray
    on_earlier: NDArray
    width: NDArray

    def transform_to_normal(self, theta: NDArray, prediction: NDArray) -> tuple[NDArray, NDArray]:
        """Return x, which is a unit normal under this density, and the log-density of each row of `theta`."""
        active = slice(theta.shape[-1])
        is_log, unit, width = self.logarithmic[active], self.unit[active], self.width[active]
        values = _apply_log(theta, is_log)
        scaled = (values - self.centre[active]) / unit
        mean = self._predict_mean(active, prediction) + scaled @ self.on_earlier[active, active].T
        sign, log_upper_cdf, cdf_ratio = _reflect_interval(*self._compute_bound_scores(active, mean))
        y = (scaled - mean) / width
        cdf = (np.exp(log_ndtr(sign * y) - log_upper_cdf) - cdf_ratio) / (1 - cdf_ratio)
        log_density = -0.5 * y**2 - log_upper_cdf - np.log((1 - cdf_ratio) * width * unit) - _LOG_ROOT_2PI
        x = sign * ndtri(cdf.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
        return x, (log_density - is_log * values).sum(axis=-1)

    def transform_from_normal(self, x: NDArray, prediction: NDArray) -> NDArray:
        """Invert `transform_to_normal`, for `x` of shape (row_count, parameter_count)."""
        active, scaled = slice(x.shape[-1]), np.zeros(x.shape)
        means = self._predict_mean(active, prediction)
        for i in range(x.shape[-1]):
            mean = means[:, i] + scaled @ self.on_earlier[i, active]
            sign, log_upper_cdf, cdf_ratio = _reflect_interval(*self._compute_bound_scores(i, mean))
            cdf = ndtr(sign * x[:, i]).clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
            log_untruncated_cdf = log_upper_cdf + np.log(cdf_ratio + cdf * (1 - cdf_ratio))
            scaled[:, i] = mean + sign * self.width[i] * ndtri_exp(log_untruncated_cdf)
        theta = self.centre[active] + self.unit[active] * scaled
        return np.exp(theta, out=theta, where=self.logarithmic[active]).clip(self.low[active], self.high[active])

    def _predict_mean(self, active: slice, prediction: NDArray) -> NDArray:
        """Return the part of the standardised mean that doesn't depend on preceding parameters."""
        return self.offset[active] + prediction @ self.on_prediction[active].T

    def _compute_bound_scores(self, index: slice | int, mean: NDArray) -> list[NDArray]:
        """Return the z-scores of the lower and the upper prior bound."""
        return [(bound[index] - mean) / self.width[index] for bound in self._standardised_bounds]

    @cached_property
    def _standardised_bounds(self) -> NDArray:
        return (_apply_log(np.array([self.low, self.high]), self.logarithmic) - self.centre) / self.unit


def standardise_parameters(theta: NDArray, is_log: NDArray | bool = False) -> NDArray:
    """Scale each column of `theta`, or its logarithm where `is_log`, to zero mean and unit variance."""
    values = _apply_log(theta, is_log)
    return (values - values.mean(axis=0)) / values.std(axis=0)


def fit_baseline(
    theta: NDArray,
    prediction: NDArray,
    low: NDArray,
    high: NDArray,
    independent_count: int,
    is_log: NDArray | bool = False,
) -> Baseline:
    """Fit a `Baseline`, with its widths scaled to those expected on new rows (Akaike's final prediction error).

    Args:
        theta: Parameters, shape (row_count, parameter_count).
        prediction: Estimate of `standardise_parameters(theta, is_log)`, of the same shape.
        low: Lower prior bounds, shape (parameter_count,).
        high: Upper prior bounds.
        independent_count: Number of independent rows.
        is_log: Mask of the parameters to fit in logarithms.
    """
    size = theta.shape[1]
    log_mask = np.full(size, is_log)
    values, scaled = _apply_log(theta, log_mask), standardise_parameters(theta, log_mask)
    centre, unit = values.mean(axis=0), values.std(axis=0)
    bounds = (_apply_log(np.array([low, high]), log_mask) - centre) / unit
    weights, widths = np.zeros((size, 2 * size + 1)), np.empty(size)
    features = np.column_stack([np.ones(len(theta)), prediction, scaled - prediction])
    for i in range(size):
        prior_sigma = np.repeat([_DEFAULT_WEIGHT_SIGMA, _PREDICTION_WEIGHT_SIGMA, _DEFAULT_WEIGHT_SIGMA], [1, size, i])
        feature_count = len(prior_sigma)
        prior_mean = np.eye(feature_count)[i + 1]
        weights[i, :feature_count], widths[i] = _fit_truncated_normal(
            features[:, :feature_count], scaled[:, i], bounds[:, i], prior_mean, prior_sigma
        )
    weights_per_row = np.minimum((size + 1 + np.arange(size)) / independent_count, 0.5)
    widths *= np.sqrt((1 + weights_per_row) / (1 - weights_per_row))
    offset, prediction_weights, error_weights = np.split(weights, [1, size + 1], axis=1)
    return Baseline(
        low=low,
        high=high,
        logarithmic=log_mask,
        centre=centre,
        unit=unit,
        offset=offset[:, 0],
        on_prediction=prediction_weights - error_weights,
        on_earlier=error_weights,
        width=widths,
    )


def _apply_log(theta: NDArray, is_log: NDArray | bool) -> NDArray:
    """Return `theta` with its logarithm in the columns where `is_log`."""
    return np.log(theta, out=theta.astype(float), where=is_log)


def _reflect_interval(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the sign that reflects [a, b] into the lower tail, where Φ is accurate; and there, ln Φ(b), Φ(a)/Φ(b)."""
    log_upper_cdf = log_ndtr(np.minimum(b, -a))
    return np.where(a + b > 0, -1.0, 1.0), log_upper_cdf, np.exp(log_ndtr(np.minimum(a, -b)) - log_upper_cdf)


def _fit_truncated_normal(
    features: NDArray, values: NDArray, bounds: NDArray, prior_mean: NDArray, prior_sigma: NDArray
) -> tuple[NDArray, float]:
    """Return the weights of a truncated normal's mean, and its width. The weights have a normal prior."""
    noise = max(np.std(values - features @ np.linalg.lstsq(features, values)[0]), _WIDTH_BOUNDS[0])
    # The optimiser starts from least squares, in coordinates that whiten that fit's errors.
    precision = features.T @ features / noise**2 + np.diag(prior_sigma**-2)
    initial_weights = prior_mean + np.linalg.solve(precision, features.T @ (values - features @ prior_mean)) / noise**2
    step_basis = np.linalg.inv(np.linalg.cholesky(precision / len(values))).T

    def compute_loss_and_gradient(point: NDArray) -> tuple[float, NDArray]:
        # Truncation shrinks the mean by about 1 + width². Dividing that out keeps the weights near least squares.
        weights, width = initial_weights + step_basis @ point[:-1], np.exp(point[-1])
        shrinkage = 1 + width**2
        mean = shrinkage * (features @ weights)
        y, a, b = ((value - mean) / width for value in (values, *bounds))
        _, log_upper_cdf, cdf_ratio = _reflect_interval(a, b)
        log_mass = log_upper_cdf + np.log1p(-cdf_ratio)
        pdf_a, pdf_b = (np.exp(-0.5 * bound**2 - _LOG_ROOT_2PI - log_mass) for bound in (a, b))
        prior_residuals = (weights - prior_mean) / prior_sigma
        mean_gradient = (pdf_a - pdf_b - y) / width
        weight_gradient = shrinkage * mean_gradient @ features + prior_residuals / prior_sigma
        width_gradient = np.sum(1 - y**2 + a * pdf_a - b * pdf_b + mean_gradient * mean * 2 * width**2 / shrinkage)
        loss = np.sum(0.5 * y**2 + point[-1] + log_mass) + 0.5 * prior_residuals @ prior_residuals
        return loss / len(values), np.append(weight_gradient @ step_basis, width_gradient) / len(values)

    search_bounds = [(None, None)] * len(initial_weights) + [np.log(_WIDTH_BOUNDS)]
    initial_point = np.append(np.zeros(len(initial_weights)), np.log(noise))
    point = minimize(compute_loss_and_gradient, initial_point, jac=True, bounds=search_bounds).x
    width = np.exp(point[-1])
    return (1 + width**2) * (initial_weights + step_basis @ point[:-1]), width
