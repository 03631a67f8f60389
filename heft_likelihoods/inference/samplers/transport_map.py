"""A triangular map from a standard normal to a posterior (after Parno & Marzouk 2018, arXiv:1412.5492).

Each parameter is a polynomial of the preceding ones, plus a residual with an arbitrary distribution and a variable
scale. The polynomials describe the curved degeneracies of quadratic bias. The residuals' quantile functions describe
prior bounds and secondary modes.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

MAX_DEGREE = 4
MAX_TERM_COUNT = 12  # non-linear terms of one polynomial
KNOTS = np.linspace(-3, 3, 25)  # the standard normal quantiles at which a residual's quantile function is tabulated
CLIP_LIMIT = 15.0  # in σ, for the inputs of the non-linear terms; prevents overflow


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TransportMap:
    """The coefficients of a map. Row i of each array describes parameter `order[i]`.

    Attributes:
        order: The parameter indices, in the order of conditioning.
        centre: The offset that standardises each parameter.
        scale: The scale that standardises each parameter. The arrays below are in standardised units.
        linear_coefficients: The slopes of the conditional mean on the preceding parameters, then its intercept, shape
            (parameter_count, parameter_count + 1).
        factor_indices: The parameters that each non-linear term multiplies, with −1 for the constant 1, shape
            (parameter_count, MAX_TERM_COUNT, MAX_DEGREE).
        term_coefficients: The coefficient of each non-linear term, shape (parameter_count, MAX_TERM_COUNT).
        log_scale_coefficients: As `linear_coefficients`, for the logarithm of the residual's scale.
        residual_quantiles: The residual at each of `KNOTS`, shape (parameter_count, knot_count).
    """

    order: NDArray
    centre: NDArray
    scale: NDArray
    linear_coefficients: NDArray
    factor_indices: NDArray
    term_coefficients: NDArray
    log_scale_coefficients: NDArray
    residual_quantiles: NDArray

    @classmethod
    def from_gaussian(cls, mean: NDArray, covariance: NDArray) -> "TransportMap":
        """Return the map to a normal distribution."""
        parameter_count, scale = len(mean), np.sqrt(np.diag(covariance))
        cholesky = np.linalg.cholesky(covariance / np.outer(scale, scale))
        slopes = np.tril(-np.diag(cholesky)[:, None] * np.linalg.inv(cholesky), -1)
        return cls(
            order=np.arange(parameter_count),
            centre=mean,
            scale=scale,
            linear_coefficients=np.pad(slopes, ((0, 0), (0, 1))),
            factor_indices=np.full((parameter_count, MAX_TERM_COUNT, MAX_DEGREE), -1),
            term_coefficients=np.zeros((parameter_count, MAX_TERM_COUNT)),
            log_scale_coefficients=np.zeros((parameter_count, parameter_count + 1)),
            residual_quantiles=np.outer(np.diag(cholesky), KNOTS),
        )

    def map_to_parameters(self, z: Array) -> tuple[Array, Array]:
        """Return the parameters at the standard normal vector `z`, and ln |dx/dz| up to a constant."""
        knots = jnp.broadcast_to(KNOTS, self.residual_quantiles.shape)
        residuals, log_jacobian = _interpolate_rows(z, knots, self.residual_quantiles)

        def set_parameter(y: Array, row: tuple[Any, ...]) -> tuple[Array, Array]:
            index, residual, coefficients = row
            mean, log_scale = _compute_conditional_moments(y, coefficients)
            return y.at[index].set(mean + jnp.exp(log_scale) * residual), log_scale

        rows = jnp.arange(len(z)), residuals, self._coefficients
        y, log_scales = jax.lax.scan(set_parameter, jnp.append(jnp.zeros_like(z), 1.0), rows)
        return jnp.zeros_like(z).at[self.order].set(self.centre + self.scale * y[:-1]), log_jacobian + log_scales.sum()

    def map_to_reference(self, x: Array) -> tuple[Array, Array]:
        """Return the standard normal vector of the parameters `x`, and the same ln |dx/dz|."""
        y = jnp.append((x[self.order] - self.centre) / self.scale, 1.0)
        means, log_scales = _compute_conditional_moments(y, self._coefficients)
        residuals = (y[:-1] - means) * jnp.exp(-log_scales)
        knots = jnp.broadcast_to(KNOTS, self.residual_quantiles.shape)
        z, log_jacobian = _interpolate_rows(residuals, self.residual_quantiles, knots)
        return z, log_scales.sum() - log_jacobian

    @property
    def _coefficients(self) -> tuple[NDArray, ...]:
        return self.linear_coefficients, self.factor_indices, self.term_coefficients, self.log_scale_coefficients


def _compute_conditional_moments(y: Array, coefficients: tuple[NDArray, ...]) -> tuple[Array, Array]:
    """Return the conditional mean and ln scale of one parameter, or of all, given the standardised parameters `y`."""
    linear_coefficients, factor_indices, term_coefficients, log_scale_coefficients = coefficients
    clipped = y.clip(-CLIP_LIMIT, CLIP_LIMIT)
    mean = (linear_coefficients * y).sum(-1) + (clipped[factor_indices].prod(-1) * term_coefficients).sum(-1)
    return mean, (log_scale_coefficients * clipped).sum(-1)


def _interpolate_rows(points: Array, knots: Array | NDArray, values: Array | NDArray) -> tuple[Array, Array]:
    """Interpolate or extrapolate each row linearly at its element of `points`. Also return the sum of ln slope."""
    segments = jnp.arange(len(points)), (points[:, None] > knots[:, 1:-1]).sum(axis=1)
    slopes = (jnp.diff(values) / jnp.diff(knots))[segments]
    return jnp.asarray(values)[segments] + slopes * (points - jnp.asarray(knots)[segments]), jnp.log(slopes).sum()
