"""The Gaussian likelihood of two-point data, with nuisances marginalised analytically.

With T the response of the data vector to the unit-normal modes, marginalising replaces C by C' = C + T Tᵀ
(Hadzhiyska et al. 2020; Ruiz-Zapatero et al. 2023). The log-likelihood is −½ rᵀ C'⁻¹ r − ½ ln(det C' / det C).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve
from numpy.typing import NDArray

from heft_likelihoods.core.pytrees import register_pytree
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.likelihood.parameter_map import ParameterMap
from heft_likelihoods.likelihood.terms import GaussianTerm, Params, TheoryState
from heft_likelihoods.likelihood.whitening import SparseWhitening, Whitening
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.statistics.band_powers import SHOT_NOISE

_MIN_SINGULAR_VALUE = 3e-4  # in σ of the data; dropping a smaller singular value changes χ² by a fraction below 1e-7


@register_pytree("left_vectors", "woodbury_factor")
@dataclass(frozen=True, eq=False)
class _TruncatedSVD:
    """The truncated SVD of L⁻¹ T for a fixed T. Hundreds of n(z) bin amplitudes reduce to a rank of a few dozen."""

    left_vectors: NDArray  # (padded point count, rank)
    singular_values: NDArray
    right_vectors: NDArray  # (rank, mode_count)
    woodbury_factor: NDArray  # V, where (1 + L⁻¹ T Tᵀ L⁻ᵀ)⁻¹ = 1 − V Vᵀ


@register_pytree("data_vector_model", "whitening", "fixed_response", "correction", "_fixed_svd", "_template_whitenings")
@dataclass(frozen=True, eq=False)
class Likelihood(GaussianTerm):
    """A data set's likelihood, as a function of a power spectrum grid at `z` and `values` of `parameter_map.names`.

    Attributes:
        data: The data after scale cuts.
        data_vector_model: The model of `data.values`.
        parameter_map: The map from `values` and `modes` to the model's nuisances.
        whitening: The whitening of `data.covariance`.
        fixed_response: T of the linearised modes at a fiducial point. If None, T is computed at every evaluation.
        correction: A pytree that computes a term to add to the prediction.
    """

    data: Dataset
    data_vector_model: DataVectorModel
    parameter_map: ParameterMap
    whitening: Whitening
    fixed_response: NDArray | None = None
    correction: Callable[[PowerSpectrumGrid, Array, Array | None], Array] | None = None
    _fixed_svd: _TruncatedSVD | None = field(init=False)
    _template_whitenings: list[SparseWhitening] = field(init=False)  # for each of `_list_template_groups`

    def __post_init__(self) -> None:
        scales, is_nonzero = self.parameter_map.amplitudes.mode_jacobian.T, self.data_vector_model.is_nonzero[:, 1:]
        groups = self._list_template_groups()
        whitenings = [self.whitening.restrict_columns(is_nonzero @ scales[group].any(axis=0)) for group in groups]
        vars(self).update(_fixed_svd=self._decompose_fixed_response(), _template_whitenings=whitenings)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return self.parameter_map.names

    @property
    def degrees_of_freedom(self) -> int:
        priors = self.parameter_map.marginalised_priors
        noise_scales = [prior.root.max() for prior in priors if prior.nuisances[0].spec is SHOT_NOISE]
        return len(self.data.values) - int(sum(scale >= SHOT_NOISE.marginal_scale for scale in noise_scales))

    def compute_loglike(self, state: TheoryState, params: Params) -> Array:
        return self.evaluate_loglike(*self.compute_arguments(state, params))

    def compute_residuals(self, state: TheoryState, params: Params) -> Array:
        return self.evaluate_residuals(*self.compute_arguments(state, params))

    def is_physical(self, params: Params) -> Array | bool:
        return self.parameter_map.is_physical(self._stack_values(params))

    def compute_arguments(self, state: TheoryState, params: Params) -> tuple[PowerSpectrumGrid, Array]:
        """Return the `power_grid` and `values` arguments of the other methods."""
        return state.model.compute_power_spectra(state.cosmology, self.z), self._stack_values(params)

    @property
    def z(self) -> NDArray:
        """The redshifts of the power spectrum grid."""
        return self.data_vector_model.grid.nodes

    def predict_data(self, power_grid: PowerSpectrumGrid, values: Array, modes: Array | None = None) -> Array:
        """Return the data vector; without `modes`, marginalised parameters are at their prior means."""
        return self._compute_corrected_prediction(power_grid, values, modes)[0]

    def compute_response(self, power_grid: PowerSpectrumGrid, values: Array) -> Array:
        """Return T of the linearised modes, shape (point_count, linearised_mode_count)."""
        exact_modes = jnp.zeros(self.parameter_map.exact_mode_count)
        linearised_modes = jnp.zeros(self.parameter_map.mode_count - len(exact_modes))
        compute_jacobian = jax.jacfwd(
            lambda modes: self.predict_data(power_grid, values, jnp.append(exact_modes, modes))
        )
        return compute_jacobian(linearised_modes)

    def evaluate_loglike(self, power_grid: PowerSpectrumGrid, values: Array) -> Array:
        """Return the log-likelihood, without the constant −½ ln det 2πC; −∞ for unphysical nuisances."""
        gram_matrix = self._compute_gram_matrix(self._compute_whitened_rows(power_grid, values))
        # The factor's last pivot is the Schur complement 1 + χ², and the others give det(1 + Tᵀ C⁻¹ T).
        pivots = jnp.diag(jnp.linalg.cholesky(gram_matrix, symmetrize_input=False))
        fixed_log_determinant = np.log1p(self._fixed_svd.singular_values**2).sum() if self._fixed_svd else 0.0
        loglike = -(pivots[-1] ** 2 - 1 + fixed_log_determinant) / 2 - jnp.log(pivots[:-1]).sum()
        return jnp.where(self.parameter_map.is_physical(values), loglike, -jnp.inf)

    def evaluate_residuals(self, power_grid: PowerSpectrumGrid, values: Array) -> Array:
        """Return the whitened residuals at the best-fit modes, followed by those modes. Its squared norm is χ²."""
        rows = self._compute_whitened_rows(power_grid, values)
        gram_matrix = self._compute_gram_matrix(rows)
        modes = cho_solve(cho_factor(gram_matrix[:-1, :-1]), gram_matrix[:-1, -1])
        residual = rows[-1] - modes @ rows[:-1]
        if svd := self._fixed_svd:
            coefficients = residual @ svd.left_vectors * (svd.singular_values / (1 + svd.singular_values**2))
            residual = residual - svd.left_vectors @ (svd.singular_values * coefficients)
            modes = jnp.append(modes, coefficients @ svd.right_vectors)
        return jnp.append(residual[self.whitening.padded_indices], modes)

    def get_best_fit_modes(self, residuals: NDArray) -> NDArray:
        """Return the best-fit value of every mode, given the result of `evaluate_residuals`."""
        return residuals[len(self.data.values) :]

    def _stack_values(self, params: Params) -> Array:
        return jnp.array([params[name] for name in self.parameter_map.names], dtype=float)

    def _decompose_fixed_response(self) -> _TruncatedSVD | None:
        if self.fixed_response is None:
            return None
        left, singular_values, right = np.linalg.svd(self.whitening @ self.fixed_response, full_matrices=False)
        is_retained = singular_values > _MIN_SINGULAR_VALUE
        singular_values = singular_values[is_retained]
        left_vectors = np.zeros((self.whitening.block_indices.size, len(singular_values)))
        left_vectors[self.whitening.padded_indices] = left[:, is_retained]
        woodbury_factor = left_vectors * (singular_values / np.hypot(1, singular_values))
        return _TruncatedSVD(left_vectors, singular_values, right[is_retained], woodbury_factor)

    def _compute_gram_matrix(self, rows: Array) -> Array:
        """Return 1 + [T, r]ᵀ C⁻¹ [T, r] from whitened `rows`, where C includes the modes of `fixed_response`."""
        gram_matrix = rows @ rows.T + np.eye(len(rows))
        if not self._fixed_svd:
            return gram_matrix
        projections = rows @ self._fixed_svd.woodbury_factor
        return gram_matrix - projections @ projections.T

    def _compute_whitened_rows(self, power_grid: PowerSpectrumGrid, values: Array) -> Array:
        """Return the rows of (L⁻¹ [T, r])ᵀ, without the modes of `fixed_response`."""
        prediction, templates = self._compute_corrected_prediction(power_grid, values, None)
        has_varying_response = (
            self.fixed_response is None and self.parameter_map.mode_count > self.parameter_map.exact_mode_count
        )
        response_rows = [self.compute_response(power_grid, values).T] if has_varying_response else []
        dense_rows = jnp.vstack([*response_rows, self.data.values - prediction])
        return jnp.vstack([*self._whiten_templates(templates), self.whitening.whiten_rows(dense_rows)])

    def _whiten_templates(self, templates: Array) -> list[Array]:
        """Return L⁻¹ T of the exact modes per tracer, since each is non-zero only at that tracer's data points."""
        response = self.parameter_map.amplitudes.mode_jacobian[:, : self.parameter_map.exact_mode_count].T @ templates.T
        groups = zip(self._list_template_groups(), self._template_whitenings, strict=True)
        return [whitening.whiten_rows(response[group]) for group, whitening in groups]

    def _list_template_groups(self) -> list[slice]:
        """Return the range of each tracer's exact modes."""
        tracer_names = [
            prior.nuisances[0].tracers[0] for prior in self.parameter_map.marginalised_priors if prior.is_exact
        ]
        ends = np.cumsum([0, *(len(list(group)) for _, group in groupby(tracer_names))])
        return [slice(start, end) for start, end in pairwise(ends)]

    def _compute_corrected_prediction(
        self, power_grid: PowerSpectrumGrid, values: Array, modes: Array | None
    ) -> tuple[Array, Array]:
        prediction, templates = compute_prediction_and_templates(
            self.data_vector_model, self.parameter_map, power_grid, values, modes
        )
        return prediction + self.correction(power_grid, values, modes) if self.correction else prediction, templates


def compute_prediction_and_templates(
    data_model: DataVectorModel,
    parameter_map: ParameterMap,
    power_grid: PowerSpectrumGrid,
    values: Array,
    modes: Array | None,
) -> tuple[Array, Array]:
    """Return the data vector, and its derivatives with respect to `data_model.amplitudes`."""
    columns = data_model(power_grid, parameter_map.compute_nuisances(values, modes))
    return columns[:, 0] + columns[:, 1:] @ parameter_map.amplitudes(values, modes), columns[:, 1:]
