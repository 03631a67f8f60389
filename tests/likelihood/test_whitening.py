"""Block-wise whitening and scale cuts against dense linear algebra."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from heft_likelihoods.likelihood.scale_cuts import select_points_within_tolerance
from heft_likelihoods.likelihood.whitening import Whitening


def build_shuffled_block_covariance(sizes):
    """Return a covariance whose independent blocks are interleaved, with variances over 20 decades."""
    rng = np.random.default_rng(0)
    roots = [rng.normal(size=(size, size + 2)) for size in sizes]
    order, scale = rng.permutation(sum(sizes)), 10 ** rng.uniform(-10, 0, sum(sizes))
    return block_diag(*(root @ root.T for root in roots))[np.ix_(order, order)] * np.outer(scale, scale)


@pytest.mark.parametrize(
    ("sizes", "block_count"), [([1], 1), ([1] * 9, 9), ([7, 5, 7, 1, 6, 7], 6), ([320], 1), ([20] + [1] * 25, 1)]
)
def test_whitening_equals_inverse_cholesky_factor(x64, sizes, block_count):
    covariance = build_shuffled_block_covariance(sizes)
    lower, whitening = np.linalg.cholesky(covariance), Whitening.from_covariance(covariance)
    assert len(whitening.block_indices) == block_count
    whitened = np.random.default_rng(1).normal(size=(len(lower), 3))
    np.testing.assert_allclose(whitening @ (lower @ whitened), whitened, atol=1e-9)
    np.testing.assert_allclose(whitening @ (lower @ whitened[:, 0]), whitened[:, 0], atol=1e-9)
    rows = whitening.whiten_rows((lower @ whitened).T)
    np.testing.assert_allclose(rows[:, whitening.padded_indices], whitened.T, atol=1e-9)
    np.testing.assert_allclose(rows @ rows.T, whitened.T @ whitened, atol=1e-8)
    for is_nonzero in whitened[:, 0] > 0.5, np.zeros(len(lower), bool):
        sparse_rows = (lower @ whitened).T * is_nonzero
        np.testing.assert_allclose(
            whitening.restrict_columns(is_nonzero).whiten_rows(sparse_rows),
            whitening.whiten_rows(sparse_rows),
            atol=1e-9,
        )


def test_blockwise_cut_matches_dense_chi2():
    covariance, rng = build_shuffled_block_covariance([7, 5, 7, 1, 6, 7]), np.random.default_rng(2)
    error, order = 0.2 * np.sqrt(np.diag(covariance)) * rng.normal(size=33), rng.permutation(33)
    prefixes = (order[:length] for length in range(1, 34))
    chi2 = np.array(
        [error[prefix] @ np.linalg.solve(covariance[np.ix_(prefix, prefix)], error[prefix]) for prefix in prefixes]
    )
    assert 3 < (chi2 < 1).sum() < 30
    np.testing.assert_array_equal(select_points_within_tolerance(error, covariance, order)[order], chi2 < 1)
