"""Fitting a `Network` to functions of wavenumber."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.ndimage import spline_filter1d
from tqdm import trange

from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.emulator.network import Network, compute_final_layer_inputs, evaluate_perceptron

_BATCH_SIZE = 512
_STEPS_PER_CALL = 100  # of the compiled training loop
_RELATIVE_RIDGE = 1e-9  # keeps the final layer's weights small enough for single precision
_MAX_LEARNING_RATE = 5e-3
_MOMENTUM_DECAY, _VARIANCE_DECAY = 0.95, 0.99
_EIGENBASIS_INTERVAL = 40  # steps between eigendecompositions


@dataclass(frozen=True)
class Architecture:
    """The size of a network and the length of its training.

    Attributes:
        widths: The width of each hidden layer.
        components: The number of principal components per channel.
        steps: The number of optimiser steps.
    """

    widths: tuple[int, ...]
    components: int
    steps: int


def fit_network(
    features: NDArray,
    targets: NDArray,
    sample_weights: NDArray,
    x_weights: NDArray,
    architecture: Architecture,
    seed: int = 0,
) -> Network:
    """Fit a network by minimising the sum of squared weighted errors.

    Args:
        features: Inputs, shape (sample, input).
        targets: Outputs, shape (sample, channel, `X_GRID`).
        sample_weights: Factors of the errors, shape (sample, channel).
        x_weights: Factors of the errors, shape (channel, `X_GRID`).
        architecture: The network's size.
        seed: The seed of the initial weights and of the mini-batches.
    """
    mean, std = features.mean(0), features.std(0)
    std = np.where(std > 1e-9, std, 1)  # a fixed parameter has no variance
    inputs = ((features - mean) / std).astype(np.float32)

    scores_by_channel, components = [], []
    for channel, weight in enumerate(x_weights):
        values = targets[:, channel] * weight
        weighted = values * sample_weights[:, channel, None]
        eigenvectors = np.linalg.eigh(weighted.T @ weighted)[1][:, : -architecture.components - 1 : -1]
        scores_by_channel.append(values @ eigenvectors)
        components.append(spline_filter1d(eigenvectors / weight[:, None], axis=0))
    scores = np.stack(scores_by_channel, axis=1)

    layers = _train_layers(inputs, scores, sample_weights, architecture, seed)
    final_inputs = np.asarray(compute_final_layer_inputs(layers, jnp.asarray(inputs)), dtype=float)
    layers[-1] = _fit_affine_layer(final_inputs, scores, sample_weights)
    return Network(mean, std, [np.asarray(layer, np.float32) for layer in layers], np.stack(components, 1, dtype="f4"))


def _fit_affine_layer(inputs: NDArray, targets: NDArray, sample_weights: NDArray) -> NDArray:
    """Fit an affine layer to `targets` (sample, channel, component) by weighted ridge regression."""
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    blocks = []
    for channel, weight in enumerate(sample_weights.T):
        weighted = inputs.T * weight**2
        gram = weighted @ inputs
        ridge = _RELATIVE_RIDGE * np.mean(gram.diagonal()) * np.eye(len(gram))
        blocks.append(np.linalg.solve(gram + ridge, weighted @ targets[:, channel]))
    return np.hstack(blocks)


def _train_layers(
    inputs: NDArray, targets: NDArray, sample_weights: NDArray, architecture: Architecture, seed: int
) -> list:
    """Fit a perceptron to the residuals of a linear fit, by stochastic gradient descent."""
    optax = import_optional("optax", "train")
    linear = _fit_affine_layer(inputs, targets, sample_weights)
    residual = targets - (inputs @ linear[:-1] + linear[-1]).reshape(targets.shape)
    residual /= np.sqrt(np.mean(np.sum((residual * sample_weights[..., None]) ** 2, axis=(1, 2)))) + 1e-30
    data = [jnp.asarray(array, dtype=jnp.float32) for array in (inputs, residual, sample_weights)]

    rng = np.random.default_rng(seed)
    sizes = [inputs.shape[1], *architecture.widths]
    layers = [
        rng.normal(0, fan_in**-0.5, (fan_in + 1, fan_out)).astype(np.float32) for fan_in, fan_out in pairwise(sizes)
    ]
    layers.append(np.zeros((sizes[-1] + sizes[0] + 1, targets[0].size), np.float32))
    optimiser = _build_soap_optimiser(optax, architecture.steps)

    def compute_loss(layers: list, x: Array, y: Array, weight: Array) -> Array:
        error = (evaluate_perceptron(layers, x).reshape(y.shape) - y) * weight[..., None]
        return jnp.sqrt(jnp.sum(error**2) / len(x) + 1e-20)

    @jax.jit
    def run_steps(carry: Any, batches: Array, data: list[Array]) -> Any:
        def run_step(carry: Any, indices: Array) -> Any:
            layers, state = carry
            loss, gradient = jax.value_and_grad(compute_loss)(layers, *(array[indices] for array in data))
            updates, state = optimiser.update(gradient, state, layers)
            return (optax.apply_updates(layers, updates), state), loss

        return jax.lax.scan(run_step, carry, batches)

    carry = layers, optimiser.init(layers)
    progress = trange(ceil(architecture.steps / _STEPS_PER_CALL), desc="fitting", disable=None)
    for _ in progress:
        carry, losses = run_steps(carry, rng.integers(len(inputs), size=(_STEPS_PER_CALL, _BATCH_SIZE)), data)
        progress.set_postfix(error=float(losses.mean()))
    return carry[0]


def _build_soap_optimiser(optax: ModuleType, step_count: int) -> Any:
    """Build SOAP: Adam in the eigenbasis of each layer's gradients (Vyas et al. 2024, arXiv:2409.11321).

    At equal cost it converges to smaller errors than optax's optimisers.
    """
    schedule = optax.warmup_cosine_decay_schedule(0, _MAX_LEARNING_RATE, step_count // 50, step_count)

    def initialise_state(layers: list) -> Any:
        bases = [tuple(jnp.eye(size, dtype=layer.dtype) for size in layer.shape) for layer in layers]
        zeros_like = optax.tree.zeros_like
        layer_states = zip(zeros_like(layers), zeros_like(layers), zeros_like(bases), bases, strict=True)
        return jnp.zeros((), jnp.int32), list(layer_states)

    def update_layer(step: Array, gradient: Array, state: Any) -> Any:
        momentum, variance, (row_gram, column_gram), basis = state
        grams = (
            _VARIANCE_DECAY * row_gram + gradient @ gradient.T,
            _VARIANCE_DECAY * column_gram + gradient.T @ gradient,
        )
        is_refresh_step = step % _EIGENBASIS_INTERVAL == 1
        u, v = jax.lax.cond(is_refresh_step, lambda: tuple(jnp.linalg.eigh(gram)[1] for gram in grams), lambda: basis)
        momentum = _MOMENTUM_DECAY * momentum + (1 - _MOMENTUM_DECAY) * gradient
        variance = _VARIANCE_DECAY * variance + (1 - _VARIANCE_DECAY) * (u.T @ gradient @ v) ** 2
        rotated_momentum = u.T @ momentum @ v / (1 - _MOMENTUM_DECAY**step)
        direction = rotated_momentum / (jnp.sqrt(variance / (1 - _VARIANCE_DECAY**step)) + 1e-9)
        return -schedule(step) * u @ direction @ v.T, (momentum, variance, grams, (u, v))

    def update_layers(gradients: list, state: Any, layers: list) -> Any:
        step = state[0] + 1
        results = [
            update_layer(step, gradient, layer_state) for gradient, layer_state in zip(gradients, state[1], strict=True)
        ]
        updates, layer_states = zip(*results, strict=True)
        return list(updates), (step, list(layer_states))

    return optax.GradientTransformation(initialise_state, update_layers)
