"""Training of one masked autoregressive flow, with FlowJAX and Optax."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.sbi.flows.autoregressive import Flow, bound_log_scale, compute_normal_log_density

BATCH_SIZE = 50
EARLY_STOPPING_EPOCHS = 20
_MAX_EPOCHS = 1000
_BATCHES_PER_CALL = 64  # a fixed shape, so that one compilation serves tables of any length
_AVERAGED_EPOCHS = 2
_MAX_GRADIENT_NORM = 5.0


class Architecture(NamedTuple):
    """A flow's number of transforms, and the number and width of the hidden layers in each."""

    transforms: int
    depth: int
    width: int


class FlowDataset(NamedTuple):
    """Points `x` (row_count, size), each with its `context` (row_count, context_size)."""

    x: NDArray
    context: NDArray


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of one training run."""

    architecture: Architecture
    learning_rate: float
    dropout: float
    weight_decay: float
    seed: int


def fit_flow(
    training: FlowDataset, validation: FlowDataset, hyperparameters: Hyperparameters, context_mask: NDArray
) -> tuple[Flow, float]:
    """Return the flow of the epoch with the lowest validation loss, and that loss.

    Training starts from a unit normal, and stops after `EARLY_STOPPING_EPOCHS` without improvement. The loss is that
    of a moving average of the weights, which is far less noisy. The flow ignores the context entries where
    `context_mask` is false.
    """
    size, rng = training.x.shape[1], np.random.default_rng(hyperparameters.seed)
    architecture, dropout = hyperparameters.architecture, hyperparameters.dropout
    shapes = _get_layer_shapes(size, len(context_mask), architecture)
    initialise_state, run_steps = _build_trainer(size, len(context_mask), architecture)
    rows = np.hstack([training.x, training.context * context_mask]).astype(np.float32)
    step_count = -(-len(rows) // BATCH_SIZE)
    averaging_rate = 1 / (_AVERAGED_EPOCHS * step_count)
    rates = np.array([hyperparameters.learning_rate, hyperparameters.weight_decay, averaging_rate], np.float32)
    weights = _initialise_weights(shapes, rng)
    _split_layers(weights, shapes)[0][..., size:] *= context_mask  # their gradient is zero, so these weights stay zero
    state = initialise_state(weights)
    best_flow, best_loss, epochs_since_best = _build_flow(weights, shapes), np.inf, 0
    for epoch in range(_MAX_EPOCHS):
        # Epoch 0 takes no step. It scores the unit normal, and sets the masked weights to zero.
        order = np.resize(rng.permutation(len(rows)), (step_count, BATCH_SIZE))
        for batches in np.split(order, range(_BATCHES_PER_CALL, step_count, _BATCHES_PER_CALL)):
            is_active = rng.random((_BATCHES_PER_CALL, *architecture), np.float32) >= dropout
            dropout_masks = is_active / np.float32(1 - dropout)
            padded_batches = rows[np.resize(batches, (_BATCHES_PER_CALL, BATCH_SIZE))]
            state, mean_weights = run_steps(state, padded_batches, dropout_masks, len(batches) if epoch else 0, rates)
        flow = _build_flow(np.asarray(mean_weights), shapes)
        loss = float(-flow.compute_log_density(validation.x, validation.context).mean())
        if loss < best_loss:
            best_flow, best_loss, epochs_since_best = flow, loss, 0
        else:
            epochs_since_best += 1
        if epochs_since_best == EARLY_STOPPING_EPOCHS:
            break
    return best_flow, best_loss


def build_transform(layers: list[Array], size: int, dropout_masks: Array | None = None) -> Any:
    """Build FlowJAX's masked autoregressive bijection.

    Args:
        layers: The weights and biases of each layer, alternating.
        size: The length of x.
        dropout_masks: Factors on the outputs of the hidden layers, shape (depth, width).
    """
    bijections, eqx, paramax = (import_optional(name, "sbi") for name in ("flowjax.bijections", "equinox", "paramax"))
    scale = paramax.Parameterize(lambda raw: jnp.exp(bound_log_scale(raw)), jnp.zeros(()))
    template = bijections.MaskedAutoregressive(
        jax.random.key(0),
        transformer=eqx.tree_at(lambda affine: affine.scale, bijections.Affine(), scale),
        dim=size,
        cond_dim=layers[0].shape[1] - size,
        nn_width=layers[0].shape[0],
        nn_depth=len(layers) // 2 - 1,
        nn_activation=jnp.tanh,
    )
    layers = list(layers)
    if dropout_masks is not None:
        layers[2::2] = [weights * mask for weights, mask in zip(layers[2::2], dropout_masks, strict=True)]
    trainable, fixed = eqx.partition(template, eqx.is_inexact_array)
    return paramax.unwrap(eqx.combine(jax.tree.unflatten(jax.tree.structure(trainable), layers), fixed))


@cache
def _build_trainer(size: int, context_size: int, architecture: Architecture) -> tuple[Callable, Callable]:
    """Return a function that initialises the optimiser state from flat weights, and one that takes Adam steps."""
    optax, shapes = import_optional("optax", "sbi"), _get_layer_shapes(size, context_size, architecture)
    adam = optax.chain(optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.scale_by_adam())

    def compute_loss(weights: Array, batch: Array, dropout_masks: Array) -> Array:
        def apply_transform(x: Array, parameters: tuple[list[Array], Array]) -> tuple[Array, Array]:
            layers, masks = parameters
            x, log_det = jax.vmap(build_transform(layers, size, masks).transform_and_log_det)(x, batch[:, size:])
            return x[:, ::-1], log_det

        x, log_dets = jax.lax.scan(apply_transform, batch[:, :size], (_split_layers(weights, shapes), dropout_masks))
        return -(compute_normal_log_density(x) + log_dets.sum(axis=0)).mean()

    def mask_layers(layers: list[Array]) -> list[Array]:
        return [leaf for leaf in jax.tree.leaves(build_transform(layers, size)) if isinstance(leaf, Array)]

    @jax.default_matmul_precision("highest")  # FlowJAX's layers would use TF32 on a GPU
    def run_steps(
        state: Any, batches: Array, dropout_masks: Array, step_count: Array, rates: Array
    ) -> tuple[Any, Array]:
        learning_rate, weight_decay, averaging_rate = rates

        def take_step(i: Array, state: Any) -> Any:
            weights, mean_weights, moments = state
            direction, moments = adam.update(jax.grad(compute_loss)(weights, batches[i], dropout_masks[i]), moments)
            weights = weights - learning_rate * (direction + weight_decay * weights)
            return weights, mean_weights + averaging_rate * (weights - mean_weights), moments

        state = jax.lax.fori_loop(0, step_count, take_step, state)
        masked_layers = jax.vmap(mask_layers)(_split_layers(state[1], shapes))
        return state, jnp.concatenate([layer.ravel() for layer in masked_layers])

    use_float32 = jax.enable_x64(False)
    initialise_state = jax.jit(lambda weights: (weights, weights, adam.init(weights)))
    return use_float32(initialise_state), use_float32(jax.jit(run_steps))


def _get_layer_shapes(size: int, context_size: int, architecture: Architecture) -> list[tuple[int, ...]]:
    """Return the shapes of each layer's weights and biases, alternating."""
    transforms, depth, width = architecture
    sizes = pairwise([size + context_size, *[width] * depth, 2 * size])
    return [shape for inputs, outputs in sizes for shape in ((transforms, outputs, inputs), (transforms, outputs))]


def _split_layers(weights: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    """Split flat `weights` into arrays of these `shapes`."""
    ranges = pairwise(np.cumsum([0, *map(np.prod, shapes)]))
    return [weights[start:stop].reshape(shape) for (start, stop), shape in zip(ranges, shapes, strict=True)]


def _initialise_weights(shapes: list[tuple[int, ...]], rng: np.random.Generator) -> NDArray:
    """Return flat weights with a zero output layer, which make every transform the identity."""
    hidden_weights = [rng.uniform(-1, 1, np.prod(shape)) / np.sqrt(shape[-1]) for shape in shapes[:-2]]
    return np.concatenate([*hidden_weights, np.zeros(sum(map(np.prod, shapes[-2:])))], dtype=np.float32)


def _build_flow(weights: NDArray, shapes: list[tuple[int, ...]]) -> Flow:
    """Build a `Flow` from flat `weights`."""
    layers = _split_layers(weights, shapes)
    return Flow(layers[0::2], layers[1::2])
