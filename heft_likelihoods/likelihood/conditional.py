"""The Gaussian distribution of the marginalised parameters, given the data and the sampled parameters."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.linalg import solve_triangular

from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.likelihood.gaussian import Likelihood, compute_prediction_and_templates


@dataclass(frozen=True, eq=False)
class ConditionalModes:
    """The unit-normal modes' conditional mean, and an upper triangular root R of their precision RᵀR."""

    mean: NDArray
    precision_root: NDArray

    def draw_modes(self, rng: np.random.Generator, draw_count: int) -> NDArray:
        """Return random draws, shape (draw_count, mode_count)."""
        return self.mean + solve_triangular(self.precision_root, rng.standard_normal((len(self.mean), draw_count))).T


def compute_mode_response(likelihood: Likelihood, power_grid: PowerSpectrumGrid, values: Array) -> tuple[Array, Array]:
    """Return the data vector at the prior means, and the likelihood's response T, shape (point_count, mode_count)."""
    parameter_map = likelihood.parameter_map
    _, templates = compute_prediction_and_templates(
        likelihood.data_vector_model, parameter_map, power_grid, values, None
    )
    exact_response = templates @ parameter_map.amplitudes.mode_jacobian[:, : parameter_map.exact_mode_count]
    linearised_response = (
        likelihood.compute_response(power_grid, values)
        if likelihood.fixed_response is None
        else likelihood.fixed_response
    )
    return likelihood.predict_data(power_grid, values), jnp.hstack([exact_response, linearised_response])


def condition_modes(likelihood: Likelihood, prediction: NDArray, response: NDArray) -> ConditionalModes:
    """Return the distribution of the modes, given the results of `compute_mode_response`."""
    whitened_columns = likelihood.whitening @ np.column_stack([response, likelihood.data.values - prediction])
    mode_count = response.shape[1]
    # QR of the stacked data and prior avoids squaring the condition number, which wide shot-noise priors make large.
    r_factor: Any = np.linalg.qr(np.vstack([whitened_columns, np.eye(mode_count, mode_count + 1)]), mode="r")
    root = r_factor[:mode_count, :mode_count]
    return ConditionalModes(solve_triangular(root, r_factor[:mode_count, -1]), root)
