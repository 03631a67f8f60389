"""Trained masked autoregressive flows (Papamakarios et al. 2017, arXiv:1705.07057), as plain matrices.

Evaluation uses none of the training libraries, so a saved flow doesn't depend on their versions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_LOG_SCALE = 3.0
_CHUNK_ROW_COUNT = 4096


@dataclass(frozen=True, eq=False)
class Flow:
    """A conditional density of x, given a context vector.

    Each transform passes (x, context) through a tanh network whose outputs alternate between a shift and a log-scale,
    applies these to x, and reverses its order. After the last, x is a unit normal. The network's layers have `weights`
    (transforms, outputs, inputs) and `biases` (transforms, outputs). Their zeros make x[i] depend only on x[:i].
    """

    weights: Sequence[NDArray]
    biases: Sequence[NDArray]

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray]) -> "Flow":
        """Build a flow from the result of `to_arrays`."""
        layers = range(len(arrays) // 2)
        return cls([arrays[f"weights{i}"] for i in layers], [arrays[f"biases{i}"] for i in layers])

    def to_arrays(self) -> dict[str, NDArray]:
        """Return the weights and biases, keyed as in a saved file."""
        return {f"{kind}{i}": array for kind, arrays in vars(self).items() for i, array in enumerate(arrays)}

    @property
    def size(self) -> int:
        """The length of x."""
        return self.biases[-1].shape[-1] // 2

    def compute_log_density(self, x: Any, context: Any) -> Any:
        """Return the log-density of each row of `x`, which may be a NumPy or a JAX array."""
        xp, log_determinant = x.__array_namespace__(), 0
        for transform_index in range(len(self.weights[0])):
            offset = self._compute_context_offset(transform_index, context)
            shift, log_scale = self._compute_affine_parameters(transform_index, x, offset)
            x, log_determinant = (x * xp.exp(log_scale) + shift)[..., ::-1], log_determinant + log_scale.sum(axis=-1)
        return log_determinant + compute_normal_log_density(x)

    def transform_from_normal(self, z: NDArray, context: NDArray) -> NDArray:
        """Invert the flow: return the x that it maps to `z`."""
        for transform_index in reversed(range(len(self.weights[0]))):
            target, z, offset = z[:, ::-1], np.zeros_like(z), self._compute_context_offset(transform_index, context)
            for i in range(self.size):
                shift, log_scale = self._compute_affine_parameters(transform_index, z, offset, slice(2 * i, 2 * i + 2))
                z[:, i] = (target[:, i] - shift[:, 0]) * np.exp(-log_scale[:, 0])
        return z

    def _compute_context_offset(self, transform_index: int, context: Any) -> Any:
        """Return the first layer's bias plus its term in `context`."""
        context_weights = self.weights[0][transform_index, :, self.size :]
        return _apply_weights(context_weights, context) + self.biases[0][transform_index]

    def _compute_affine_parameters(
        self, transform_index: int, x: Any, offset: Any, outputs: slice = slice(None)
    ) -> tuple[Any, Any]:
        """Return the shift and the log-scale that one transform applies to `x`."""
        xp = x.__array_namespace__()
        hidden = xp.tanh(_apply_weights(self.weights[0][transform_index, :, : self.size], x) + offset)
        for weights, biases in zip(self.weights[1:-1], self.biases[1:-1], strict=True):
            hidden = xp.tanh(_apply_weights(weights[transform_index], hidden) + biases[transform_index])
        output_weights = self.weights[-1][transform_index, outputs]
        affine_parameters = _apply_weights(output_weights, hidden) + self.biases[-1][transform_index, outputs]
        return affine_parameters[..., 0::2], bound_log_scale(affine_parameters[..., 1::2])


def _apply_weights(weights: NDArray, x: Any) -> Any:
    """Return x @ weights.T in full precision: on a GPU, JAX's default rounds float32 operands to TF32."""
    if isinstance(x, np.ndarray):
        return x @ weights.T
    return x.__array_namespace__().matmul(x, weights.T, precision="highest")


def bound_log_scale(log_scale: Any) -> Any:
    """Limit a network's log-scale smoothly to ±`MAX_LOG_SCALE`."""
    return MAX_LOG_SCALE * log_scale.__array_namespace__().tanh(log_scale / MAX_LOG_SCALE)


def compute_normal_log_density(x: Any) -> Any:
    """Return the log-density of a unit normal over the last axis."""
    return -0.5 * (x**2 + float(np.log(2 * np.pi))).sum(axis=-1)


def compute_log_mean_exp(terms: Any) -> Any:
    """Return the logarithm of the mean of exp(`terms`) over the first axis."""
    xp, max_term = terms.__array_namespace__(), terms.max(axis=0)
    return max_term + xp.log(xp.exp(terms - max_term).mean(axis=0))


def compute_mixture_log_density(flows: Sequence[Flow], x: Any, context: Any) -> Any:
    """Return the log-density of an equally weighted mixture of `flows`."""
    return compute_log_mean_exp(x.__array_namespace__().stack([flow.compute_log_density(x, context) for flow in flows]))


def sample_mixture(flows: Sequence[Flow], context: NDArray, rng: np.random.Generator) -> NDArray:
    """Return one draw from an equally weighted mixture of `flows` for each row of `context`."""
    x = rng.standard_normal((len(context), flows[0].size), np.float32)
    member_indices = rng.integers(len(flows), size=len(context))
    for index, flow in enumerate(flows):
        rows = np.flatnonzero(member_indices == index)
        for chunk in np.split(rows, range(_CHUNK_ROW_COUNT, len(rows), _CHUNK_ROW_COUNT)):
            x[chunk] = flow.transform_from_normal(x[chunk], context[chunk])
    return x
