"""A neural network whose outputs are functions of wavenumber, and its grids.

Wavenumbers enter as x = k r_drag / (100 Mpc/h), in which the acoustic peaks are nearly independent of cosmology.
The network is evaluated at fixed redshifts, `Z_NODES`, and interpolated between them by a spline.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.cosmology.background import MAX_REDSHIFT
from heft_likelihoods.cosmology.power_spectra import K_COUNT, WAVENUMBERS, compute_grid_index

_NODE_SCALE_FACTORS = np.array(
    [1, 0.88, 0.76, 0.64, 0.53, 0.43, 0.335, 0.25, 0.17, 0.1, 0.05, 0.02, 8e-3, 3.5e-3, 1.6e-3]
)
Z_NODES = np.append(1 / _NODE_SCALE_FACTORS - 1, MAX_REDSHIFT)
"""The redshifts at which the networks are evaluated."""

_GRID_PADDING, _GRID_OVERSAMPLING = 4, 1.6  # of `X_GRID`, relative to the indices of `WAVENUMBERS`


def interpolate_wavenumbers(indices: NDArray) -> NDArray:
    """Interpolate `WAVENUMBERS` to fractional `indices`."""
    return np.exp(CubicSpline(np.arange(K_COUNT), np.log(WAVENUMBERS))(indices))


X_GRID = interpolate_wavenumbers(np.arange(-_GRID_PADDING, K_COUNT - 1 + _GRID_PADDING, 1 / _GRID_OVERSAMPLING))
"""The x at which a network's principal components are stored."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Network:
    """A perceptron that predicts the coefficients of principal components. It computes in the dtype of its weights.

    Attributes:
        centre: Mean of each input over the training set.
        spread: Standard deviation of each input.
        layers: Weights of shape (input_count + 1, output_count), with the biases in the last row. The final layer
            also receives the network's inputs.
        components: Coefficients of cubic B-splines, shape (`X_GRID`, channel, component).
    """

    centre: NDArray
    spread: NDArray
    layers: list[NDArray]
    components: NDArray

    def __call__(self, features: Array, x: Array) -> Array:
        """Evaluate the channels (node, channel, x) for `features` (node, input). They are constant beyond `X_GRID`."""
        dtype, (grid_size, channel_count, component_count) = self.components.dtype, self.components.shape
        scores = evaluate_perceptron(self.layers, ((features - self.centre) / self.spread).astype(dtype))
        position = jnp.clip((compute_grid_index(x) + _GRID_PADDING) * _GRID_OVERSAMPLING, 1, grid_size - 2.001)
        index = position.astype(jnp.int32)
        t = (position - index).astype(dtype)[:, None, None]
        s = 1 - t
        b_splines = [s**3 / 6, 2 / 3 - t**2 * (1 - t / 2), 2 / 3 - s**2 * (1 - s / 2), t**3 / 6]
        coefficients = jnp.asarray(self.components)
        components = sum(
            weight * coefficients.at[index + i - 1].get(mode="promise_in_bounds") for i, weight in enumerate(b_splines)
        )
        scores = scores.reshape(-1, channel_count, component_count)
        return jnp.einsum("ncp,xcp->ncx", scores, components, precision="highest")


def evaluate_perceptron(layers: list, inputs: Array) -> Array:
    """Evaluate `layers` on standardised `inputs`, shape (sample, input)."""
    return _apply_affine_layer(compute_final_layer_inputs(layers, inputs), layers[-1])


def compute_final_layer_inputs(layers: list, inputs: Array) -> Array:
    """Concatenate the activations of the last hidden layer and `inputs`."""
    hidden = inputs
    for layer in layers[:-1]:
        hidden = _apply_affine_layer(hidden, layer)
        hidden *= (1 + jnp.tanh(hidden)) / 2
    return jnp.concatenate([hidden, inputs], axis=1)


def _apply_affine_layer(inputs: Array, layer: NDArray) -> Array:
    """Apply the weights and biases of `layer`, in full precision: GPUs default to a 10-bit mantissa."""
    return jnp.dot(inputs, layer[:-1], precision="highest") + layer[-1]


def compute_node_weights(z: NDArray, node_count: int) -> NDArray:
    """Compute the interpolation matrix (z, node) for the first `node_count` of `Z_NODES`; constant beyond them."""
    node_times, times = (_compute_time_variable(redshifts) for redshifts in (Z_NODES[:node_count], z))
    spline = CubicSpline(node_times, np.eye(node_count), bc_type=("not-a-knot", "clamped"))
    return spline(np.minimum(times, node_times[-1]))


def _compute_time_variable(z: NDArray) -> NDArray:
    """Compute a coordinate in which `Z_NODES` are nearly evenly spaced."""
    return np.log1p(z) - 4 / (1 + z)
