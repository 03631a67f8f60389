"""The encoding of each basis spectrum as a smooth channel y of order one.

With A = σ8²(z) of the cb field, and g = A/(A + 0.001), which makes the high-redshift limit exact:

- pairs of m, cb and δ, which are positive: P = P_tree exp(g y)
- other pairs of fields that exist in linear theory: P = P_tree (1 + g y)
- the rest, which may cross zero: P = y A²
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

_POSITIVE_FIELDS = {"m", "cb", "delta"}
_LINEAR_FIELDS = _POSITIVE_FIELDS | {"nabla2"}
_TRANSITION_VARIANCE = 1e-3  # the A at which g = 1/2


@dataclass(frozen=True)
class FieldPairs:
    """The pairs of `fields`, in the order of `get_pair_index`.

    In the methods, spectra and channels have shape (z, pair, k), `linear` has shape (m and cb, z, k), and `variance`
    is A(z).
    """

    fields: tuple[str, ...]

    @property
    def names(self) -> list[tuple[str, str]]:
        """The two field names of each pair."""
        return [(first, second) for i, first in enumerate(self.fields) for second in self.fields[: i + 1]]

    @property
    def positive_count(self) -> int:
        """The number of pairs of m, cb and δ only. They precede the other pairs."""
        return sum(set(pair) <= _POSITIVE_FIELDS for pair in self.names)

    @property
    def has_tree_level(self) -> NDArray:
        """Whether each pair is non-zero in linear theory."""
        return np.array([set(pair) <= _LINEAR_FIELDS for pair in self.names])

    def count_field(self, name: str) -> NDArray:
        """Count the occurrences (0, 1 or 2) of the field `name` in each pair."""
        return np.array([pair.count(name) for pair in self.names])

    def compute_tree_level(self, k: NDArray, linear: NDArray | Array) -> NDArray | Array:
        """Compute the basis spectra of linear theory."""
        p_m, p_cb = linear[0][:, None], linear[1][:, None]
        matter_count, laplacian_count = self.count_field("m")[:, None], self.count_field("nabla2")[:, None]
        factor = (self.has_tree_level[:, None] * (-(k**2)) ** laplacian_count).astype(linear.dtype)
        p_cross = linear.__array_namespace__().sqrt(p_m * p_cb)
        return factor * ((matter_count == 0) * p_cb + (matter_count == 1) * p_cross + (matter_count == 2) * p_m)

    def decode_channels(self, channels: Array, k: NDArray, linear: Array, variance: Array) -> Array:
        """Convert `channels` to basis spectra of the same dtype."""
        tree_level = self.compute_tree_level(k, linear.astype(channels.dtype))
        scaled = channels * self._compute_scale(variance).astype(channels.dtype)
        positive_spectra = tree_level[:, : self.positive_count] * jnp.exp(scaled[:, : self.positive_count])
        signed_spectra = jnp.where(self.has_tree_level[:, None], tree_level * (1 + scaled), scaled)
        return jnp.concatenate([positive_spectra, signed_spectra[:, self.positive_count :]], axis=1)

    def encode_spectra(self, spectra: NDArray, k: NDArray, linear: NDArray, variance: NDArray) -> NDArray:
        """Convert basis `spectra` to channels: the inverse of `decode_channels`."""
        has_tree_level = self.has_tree_level[:, None]
        scaled = spectra / np.where(has_tree_level, self.compute_tree_level(k, linear), 1) - has_tree_level
        scaled[:, : self.positive_count] = np.log1p(scaled[:, : self.positive_count])
        return scaled / self._compute_scale(variance)

    def _compute_scale(self, variance: NDArray | Array) -> NDArray | Array:
        """Compute the factor of y: g for pairs with a tree level, and A² for the others."""
        amplitude, has_tree_level = variance[:, None, None], self.has_tree_level[:, None]
        return has_tree_level * (amplitude / (amplitude + _TRANSITION_VARIANCE)) + ~has_tree_level * amplitude**2
