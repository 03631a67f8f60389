"""Covariances and windows that are stored sparse when they are large, so that memory is linear in the data points."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from scipy.sparse.csgraph import connected_components

Matrix: TypeAlias = NDArray | sparse.sparray
"""Both forms support `diagonal()`, `sum(axis)`, `@`, scaling and `extract_submatrix`."""

MAX_DENSE_SIZE = 1000  # rows; below this a dense matrix is small, and faster
_MAX_SPARSE_FILL = 0.25  # the fraction of non-zero entries above which a matrix counts as one dense block


def build_diagonal(values: NDArray) -> Matrix:
    """Return the square matrix with `values` on its diagonal."""
    return np.diag(values) if len(values) <= MAX_DENSE_SIZE else sparse.diags_array(values, format="csr")


def build_block_diagonal(blocks: Sequence[NDArray]) -> Matrix:
    """Return the matrix with the square `blocks` along its diagonal."""
    size = sum(map(len, blocks))
    if size <= MAX_DENSE_SIZE or sum(block.size for block in blocks) > _MAX_SPARSE_FILL * size**2:
        return linalg.block_diag(*blocks)
    return sparse.csr_array(sparse.block_diag([sparse.coo_array(block) for block in blocks]))


def convert_to_dense(matrix: Matrix) -> NDArray:
    """Return `matrix` as a NumPy array."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def extract_submatrix(matrix: Matrix, rows: NDArray, columns: NDArray | slice) -> Matrix:
    """Return `rows` and `columns`, given as indices or masks. Contiguous ranges give a view, which saves memory."""
    indexers = []
    for size, selection in zip(matrix.shape, (rows, columns), strict=True):
        index = np.arange(size)[selection]
        indexers.append(slice(index[0], index[-1] + 1) if len(index) and (np.diff(index) == 1).all() else index)
    if not isinstance(matrix, np.ndarray):
        return matrix.tocsr()[indexers[0]][:, indexers[1]]
    if any(isinstance(indexer, slice) for indexer in indexers):
        return matrix[indexers[0], indexers[1]]
    return matrix[np.ix_(*indexers)]


def find_non_finite_rows(matrix: Matrix) -> NDArray:
    """Return a mask of the rows that hold NaN or infinity."""
    if isinstance(matrix, np.ndarray):
        return np.logical_not(np.isfinite(matrix).all(axis=1))
    entries = matrix.tocoo()
    return np.isin(np.arange(matrix.shape[0]), entries.row[~np.isfinite(entries.data)])


def find_independent_groups(covariance: Matrix) -> list[NDArray]:
    """Return the ascending indices of each set of points that is uncorrelated with all others."""
    is_correlated = covariance != 0
    if (
        isinstance(is_correlated, np.ndarray)
        and np.count_nonzero(is_correlated) > _MAX_SPARSE_FILL * is_correlated.size
    ):
        return [np.arange(len(is_correlated))]
    _, labels = connected_components(sparse.csr_array(is_correlated), directed=False)
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def iterate_blocks(covariance: Matrix, groups: Sequence[NDArray]) -> Iterator[tuple[NDArray, NDArray]]:
    """Yield each of `groups` with its dense block of `covariance`. The groups must be mutually uncorrelated."""
    if isinstance(covariance, np.ndarray):
        yield from ((group, extract_submatrix(covariance, group, group)) for group in groups)
        return
    # Indexing a sparse matrix once per group would take seconds for a diagonal one.
    order = np.concatenate(groups)
    permuted = sparse.csr_array(extract_submatrix(covariance, order, order))
    permuted.eliminate_zeros()
    entries, start = permuted.tocoo(), 0
    for group in groups:
        entry_slice = slice(permuted.indptr[start], permuted.indptr[start + len(group)])
        block = np.zeros((len(group), len(group)))
        block[entries.row[entry_slice] - start, entries.col[entry_slice] - start] = entries.data[entry_slice]
        yield group, block
        start += len(group)


def multiply_by_cholesky(covariance: Matrix, vector: NDArray) -> NDArray:
    """Return L `vector`, where L is the lower Cholesky factor of `covariance`."""
    product = np.empty(len(vector))
    for group, block in iterate_blocks(covariance, find_independent_groups(covariance)):
        product[group] = np.linalg.cholesky(block) @ vector[group]
    return product
