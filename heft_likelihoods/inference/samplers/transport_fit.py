"""The fit of a transport map to samples, with only the terms that are significant at their effective sample size."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from heft_likelihoods.inference.samplers.transport_map import (
    CLIP_LIMIT,
    KNOTS,
    MAX_DEGREE,
    MAX_TERM_COUNT,
    TransportMap,
)

_MIN_DELTA_CHI2 = 12.0  # for a term to be included
_CANDIDATE_COUNT = 24  # products that each step of the forward selection tests
_WEIGHTED_FIT_ITERATIONS = 2
_MAX_LOG_SCALE_TERMS = 3
_LOG_SCALE_FLOOR = 0.1  # added to each squared residual, in units of their variance
_LOG_SCALE_RESPONSE = 0.72  # of the floored ln |residual| to the ln scale of a normal distribution
_MIN_TAIL_SAMPLE_SIZE = 8  # beyond a knot whose quantile is estimated from the samples
_MIN_EMPIRICAL_RANGE = 0.5  # in σ; the quantiles of the knots within it are always estimated
_SHRINKAGE_SAMPLE_SIZE = 100  # at which the empirical and the normal quantiles have equal weights


def fit_transport_map(samples: NDArray, effective_sample_size: float) -> TransportMap:
    """Fit the map to the distribution of `samples`.

    Args:
        samples: Shape (sample_count, parameter_count).
        effective_sample_size: That of `samples`. It sets the significance of each term.
    """
    centre, scale = samples.mean(axis=0), samples.std(axis=0)
    standardised = (samples - centre) / scale
    order = _order_parameters(standardised, effective_sample_size)
    y = np.column_stack([standardised[:, order], np.ones(len(samples))])
    rows = [_fit_conditional(y, index, effective_sample_size) for index in range(len(order))]
    arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return TransportMap(order=order, centre=centre[order], scale=scale[order], **arrays)


def _order_parameters(y: NDArray, effective_sample_size: float) -> NDArray:
    """Return the parameter indices, ending with those that a quadratic function of the others predicts best."""
    correlation = y.T @ y / len(y)
    third_moments = np.array([(y.T * column) @ y for column in y.T]) / len(y)
    product_variances = (y**2).T @ y**2 / len(y) - correlation**2
    remaining, dependent_indices = list(range(y.shape[1])), []
    while len(remaining) > 1:
        precision = np.linalg.inv(correlation[np.ix_(remaining, remaining)])
        residual_weights = precision / np.sqrt(np.diag(precision))[:, None]
        covariances = np.tensordot(residual_weights, third_moments[np.ix_(remaining, remaining, remaining)], 1)
        explained_variances = covariances**2 / product_variances[np.ix_(remaining, remaining)]
        diagonal = np.arange(len(remaining))
        explained_variances[diagonal, diagonal], explained_variances[diagonal, :, diagonal] = 0, 0
        if explained_variances.max() * effective_sample_size < _MIN_DELTA_CHI2:
            break
        # Of two non-linearly related parameters, the one with the smaller conditional variance is the dependent one.
        scores = explained_variances.max(axis=(1, 2)) * np.sqrt(np.diag(precision))
        dependent_indices.append(remaining.pop(scores.argmax()))
    return np.array(remaining + dependent_indices[::-1])


def _fit_conditional(y: NDArray, index: int, effective_sample_size: float) -> dict[str, NDArray]:
    """Return row `index` of the map's coefficient arrays, by field name. The last column of `y` is 1."""
    predictors, clipped = [*range(index), -1], y.clip(-CLIP_LIMIT, CLIP_LIMIT)
    factor_indices = _select_terms(y, index, effective_sample_size)
    design = np.column_stack([y[:, predictors], clipped[:, factor_indices].prod(axis=-1)])
    linear_coefficients, log_scale_coefficients = np.zeros((2, y.shape[1]))
    for _ in range(_WEIGHTED_FIT_ITERATIONS):
        precision = np.exp(-2 * clipped @ log_scale_coefficients)
        coefficients = np.linalg.solve((design.T * precision) @ design, (design.T * precision) @ y[:, index])
        residuals = y[:, index] - design @ coefficients
        log_scale_coefficients[predictors] = _fit_log_scale(clipped[:, predictors], residuals, effective_sample_size)
    linear_coefficients[predictors], term_coefficients = np.split(coefficients, [index + 1])
    padding = (0, MAX_TERM_COUNT - len(term_coefficients))
    scaled_residuals = residuals * np.exp(-clipped @ log_scale_coefficients)
    return {
        "linear_coefficients": linear_coefficients,
        "factor_indices": np.pad(factor_indices, (padding, (0, 0)), constant_values=-1),
        "term_coefficients": np.pad(term_coefficients, padding),
        "log_scale_coefficients": log_scale_coefficients,
        "residual_quantiles": _fit_quantiles(scaled_residuals, effective_sample_size),
    }


def _select_terms(y: NDArray, index: int, effective_sample_size: float) -> NDArray:
    """Select monomials of the preceding parameters for parameter `index`. Each extends a parent by one factor."""
    clipped = y[:, :index].clip(-CLIP_LIMIT, CLIP_LIMIT)
    basis = np.column_stack([y[:, :index], y[:, -1]])
    basis = basis @ np.linalg.inv(np.linalg.cholesky(basis.T @ basis)).T
    residuals = y[:, index] - basis @ (basis.T @ y[:, index])
    parents, parent_values = [[factor] for factor in range(index)], clipped
    terms: list[list[int]] = []
    while parents and len(terms) < MAX_TERM_COUNT:
        scores = ((parent_values.T * residuals) @ clipped) ** 2 / ((parent_values**2).T @ clipped**2)
        parent_indices, factors = np.unravel_index(np.argsort(-scores, axis=None)[:_CANDIDATE_COUNT], scores.shape)
        products = parent_values[:, parent_indices] * clipped[:, factors]
        orthogonal = products - basis @ (basis.T @ products)
        orthogonal /= np.sqrt((orthogonal**2).sum(axis=0) + 1e-9 * len(y))
        best_index = abs(residuals @ orthogonal).argmax()
        new_residuals = residuals - orthogonal[:, best_index] * (residuals @ orthogonal[:, best_index])
        if effective_sample_size * np.log((residuals @ residuals) / (new_residuals @ new_residuals)) < _MIN_DELTA_CHI2:
            break
        basis, residuals = np.column_stack([basis, orthogonal[:, best_index]]), new_residuals
        terms.append([*parents[parent_indices[best_index]], factors[best_index]])
        if len(terms[-1]) < MAX_DEGREE:
            parents, parent_values = [*parents, terms[-1]], np.column_stack([parent_values, products[:, best_index]])
    return np.array([term + [-1] * (MAX_DEGREE - len(term)) for term in terms], dtype=int).reshape(-1, MAX_DEGREE)


def _fit_log_scale(predictors: NDArray, residuals: NDArray, effective_sample_size: float) -> NDArray:
    """Return the significant slopes of the ln scale of `residuals` on the columns of `predictors`."""
    log_scales = np.log(residuals**2 + _LOG_SCALE_FLOOR * residuals.var()) / 2
    log_scales = (log_scales - log_scales.mean()) / _LOG_SCALE_RESPONSE
    slopes = np.zeros(predictors.shape[1])
    for _ in range(_MAX_LOG_SCALE_TERMS):
        covariances = log_scales @ predictors / len(log_scales)
        best_index = abs(covariances).argmax()
        if effective_sample_size * covariances[best_index] ** 2 < _MIN_DELTA_CHI2 * log_scales.var():
            break
        slopes[best_index] += covariances[best_index]
        log_scales = log_scales - covariances[best_index] * predictors[:, best_index]
    return slopes


def _fit_quantiles(residuals: NDArray, effective_sample_size: float) -> NDArray:
    """Return the residual at each knot: empirical quantiles, extrapolated with tails no lighter than normal ones."""
    max_knot = KNOTS[ndtr(-KNOTS) * effective_sample_size > _MIN_TAIL_SAMPLE_SIZE].max(initial=_MIN_EMPIRICAL_RANGE)
    empirical_knots = KNOTS[abs(KNOTS) <= max_knot]
    empirical = np.quantile(residuals, ndtr(empirical_knots))
    tail_offsets = KNOTS - KNOTS.clip(empirical_knots[0], empirical_knots[-1])
    end_slopes = np.array([empirical[2] - empirical[0], empirical[-1] - empirical[-3]]) / (KNOTS[2] - KNOTS[0])
    lower_slope, upper_slope = np.maximum(end_slopes, residuals.std())
    tails = np.where(tail_offsets < 0, lower_slope, upper_slope) * tail_offsets
    quantiles = np.interp(KNOTS, empirical_knots, empirical) + tails
    # The quantiles of few samples are noisy, so they are shrunk towards those of a normal distribution.
    weight = effective_sample_size / (effective_sample_size + _SHRINKAGE_SAMPLE_SIZE)
    return weight * quantiles + (1 - weight) * (residuals.mean() + residuals.std() * KNOTS)
