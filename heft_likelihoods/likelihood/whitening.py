"""L⁻¹, where L Lᵀ is a covariance, applied with its block and triangular sparsity.

A forecast's Gaussian covariance couples only band powers of equal ℓ, so it has many blocks. A measured one has one.
"""

from dataclasses import dataclass
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.linalg import cholesky, lapack

from heft_likelihoods.core.matrices import Matrix, find_independent_groups, iterate_blocks
from heft_likelihoods.core.pytrees import register_pytree

_MAX_STRIP_COUNT, _MIN_STRIP_WIDTH = 8, 150
_MAX_PADDING_FACTOR = 4  # padded rows per data point, above which small blocks are merged


@register_pytree("roots")
@dataclass(frozen=True, eq=False)
class SparseWhitening:
    """The part of a `Whitening` that acts on rows which vanish outside some data points."""

    block_indices: NDArray  # (block_count, used column count)
    roots: NDArray  # (block_count, used column count, block size − offset)
    offset: int

    def whiten_rows(self, rows: Array) -> Array:
        """Return the same result as `Whitening.whiten_rows`."""
        blocks = _split_into_blocks(rows, self.block_indices) @ self.roots
        return _join_blocks(jnp.pad(blocks, ((0, 0), (0, 0), (self.offset, 0))))


@register_pytree("strips")
@dataclass(frozen=True, eq=False)
class Whitening:
    """The matrix L⁻¹: `whitening @ columns` in NumPy, or `whiten_rows` in JAX, which returns padded block order."""

    block_indices: NDArray  # (block_count, block size): the data points of each block, padded with point_count
    roots: NDArray  # (block_count, block size, block size): the transpose of each block of L⁻¹, padded with zeros
    strips: tuple[NDArray, ...]  # views of `roots` by ranges of columns, which skip most of its triangle of zeros

    @classmethod
    def from_covariance(cls, covariance: Matrix) -> "Whitening":
        """Factorise a positive definite `covariance`."""
        groups, point_count = find_independent_groups(covariance), covariance.shape[0]
        if len(groups) * max(map(len, groups)) > _MAX_PADDING_FACTOR * point_count:
            groups = _merge_small_groups(groups)
        if len(groups) * max(map(len, groups)) ** 2 > point_count**2 / 2:  # padding would cost more than it saves
            groups = [np.arange(point_count)]
        size = max(map(len, groups))
        block_indices, roots = np.full((len(groups), size), point_count), np.zeros((len(groups), size, size))
        for indices, root, (group, block) in zip(block_indices, roots, iterate_blocks(covariance, groups), strict=True):
            indices[: len(group)] = group
            lower = cholesky(block, lower=True)
            root[: len(group), : len(group)] = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0].T
        ends = np.linspace(0, size, min(_MAX_STRIP_COUNT, 1 + size // _MIN_STRIP_WIDTH) + 1).astype(int)
        return cls(block_indices, roots, tuple(roots[:, :end, start:end] for start, end in pairwise(ends)))

    @property
    def padded_indices(self) -> NDArray:
        """The index of each data point in a result of `whiten_rows`."""
        return np.argsort(self.block_indices, axis=None)[: np.count_nonzero(self.roots.diagonal(axis1=1, axis2=2))]

    def __matmul__(self, columns: NDArray) -> NDArray:
        padded = np.pad(columns.reshape(len(columns), -1), ((0, 1), (0, 0)))
        blocks = self.roots.swapaxes(1, 2) @ padded[self.block_indices]
        return blocks.reshape(self.block_indices.size, -1)[self.padded_indices].reshape(columns.shape)

    def whiten_rows(self, rows: Array) -> Array:
        """Whiten `rows`, shape (row_count, point_count). The result has the shape (row_count, block_indices.size)."""
        blocks = _split_into_blocks(rows, self.block_indices)
        return _join_blocks(jnp.concatenate([blocks[..., : strip.shape[1]] @ strip for strip in self.strips], axis=-1))

    def restrict_columns(self, is_nonzero: NDArray) -> SparseWhitening:
        """Return the whitening of rows that vanish outside the mask of data points `is_nonzero`."""
        used_columns = np.flatnonzero(np.append(is_nonzero, False)[self.block_indices].any(axis=0))
        offset = used_columns.min(initial=self.block_indices.shape[1])
        return SparseWhitening(self.block_indices[:, used_columns], self.roots[:, used_columns, offset:], offset)


def _merge_small_groups(groups: list[NDArray]) -> list[NDArray]:
    """Concatenate consecutive groups up to the size of the largest."""
    max_size, merged_groups = max(map(len, groups)), [groups[0]]
    for group in groups[1:]:
        if len(merged_groups[-1]) + len(group) <= max_size:
            merged_groups[-1] = np.append(merged_groups[-1], group)
        else:
            merged_groups.append(group)
    return merged_groups


def _split_into_blocks(rows: Array, block_indices: NDArray) -> Array:
    return jnp.pad(rows, ((0, 0), (0, 1)))[:, block_indices].swapaxes(0, 1)


def _join_blocks(blocks: Array) -> Array:
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1)
