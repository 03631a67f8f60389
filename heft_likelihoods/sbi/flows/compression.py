"""Compression of thousands of summaries to the few dozen numbers on which the flows are conditioned.

Each block is transformed by an asinh and standardised. Ridge regression on it predicts the parameters, and a second
regression combines the blocks. The flows' context is that prediction, and each block's leading principal components.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag

from heft_likelihoods.core.ridge import RidgeSolver

_MAX_COMPONENT_COUNT = 12  # of each block, in the context
_MIN_SIMULATIONS_PER_COMPONENT = 10
_MIN_COMPONENT_STD = 1e-4
_MAX_RANK = 512  # of each block, in the regression
_FOLD_COUNT = 5
_MAX_SCORE_BIAS = 0.05  # the fraction by which in-sample scores on an axis may exceed out-of-sample ones
_CONSTANT_COLUMN_STD = 1e-6  # small, so that any change in a constant column is an outlier
_SOFTENING_FACTORS = (100, 3, 1, 0.3, 0.1, 0.01)  # times a column's median magnitude: from linear to logarithmic
_SOFTENING_ROW_COUNT = 500  # the subsample that selects among them
_PENALTIES = np.logspace(-8, 3, 34)
_CHUNK_SIZE = 2**22  # array elements


@dataclass(frozen=True, eq=False)
class BlockTransform:
    """The standardisation and principal components of one block. The field names are keys of the saved file.

    Attributes:
        softening: The scale s in asinh(x / s), shape (column_count,).
        mean: Mean of asinh(x / s) over the mocks.
        std: Its standard deviation.
        axes: Leading principal axes, shape (column_count, component_count).
        spread: Standard deviation of the mocks' scores on each axis.
    """

    softening: NDArray
    mean: NDArray
    std: NDArray
    axes: NDArray
    spread: NDArray

    def standardise_values(self, values: NDArray) -> NDArray:
        """Scale `values`, of shape (row_count, column_count), so that the mocks' columns have unit variance."""
        return _map_chunks(values, lambda rows: (np.arcsinh(rows / self.softening) - self.mean) / self.std)

    def compute_components(self, standardised: NDArray) -> NDArray:
        """Return the leading principal components, in units of the mocks' standard deviation."""
        return standardised @ self.axes / self.spread


@dataclass(frozen=True, eq=False)
class Compression:
    """The map from summaries to the flows' context: the predicted parameters, then each block's components."""

    blocks: Mapping[str, BlockTransform]
    regressions: Mapping[str, NDArray]  # (columns, parameters) for each block

    @property
    def component_ranks(self) -> NDArray:
        """For each context entry, its 1-based rank among its block's components; 0 for a prediction."""
        block_ranks = [np.arange(1, len(block.spread) + 1) for block in self.blocks.values()]
        return np.concatenate([np.zeros(next(iter(self.regressions.values())).shape[1], int), *block_ranks])

    def __call__(self, summaries: Mapping[str, NDArray]) -> NDArray:
        predictions, components = [], []
        for name, block in self.blocks.items():
            standardised = block.standardise_values(summaries[name])
            predictions.append(standardised @ self.regressions[name])
            components.append(block.compute_components(standardised))
        return np.hstack([np.sum(predictions, axis=0), *components])


def fit_block(values: NDArray, independent_count: int) -> tuple[BlockTransform, NDArray, NDArray]:
    """Return a block's transform, all the principal axes that regression uses, and the mocks' scores on them.

    The transform retains only the leading axes that `independent_count` simulations constrain. Any other is overfitted
    to these mocks' noise, and new mocks would score lower on it.
    """
    row_stride = -(-len(values) // _SOFTENING_ROW_COUNT)
    softening = _fit_softening(values[::row_stride].astype(float))
    mean = np.mean([np.arcsinh(rows / softening).mean(axis=0) for rows in _split_chunks(values)], axis=0)
    standardised = _map_chunks(values, lambda rows: np.arcsinh(rows / softening) - mean)
    std = np.sqrt(np.einsum("ij,ij->j", standardised, standardised, dtype=float) / len(values))
    std = np.where(std > 1e-12, std, _CONSTANT_COLUMN_STD)
    standardised /= std.astype(np.float32)
    axes, scores = _compute_principal_axes(standardised)
    score_std = scores.std(axis=0)
    residual_variance = np.sum(std != _CONSTANT_COLUMN_STD) - np.cumsum(score_std**2)
    is_constrained = residual_variance < _MAX_SCORE_BIAS * independent_count * score_std**2
    is_constrained &= score_std > _MIN_COMPONENT_STD
    max_count = min(_MAX_COMPONENT_COUNT, independent_count // _MIN_SIMULATIONS_PER_COMPONENT)
    component_count = int(np.cumprod(is_constrained)[:max_count].sum())
    return BlockTransform(softening, mean, std, axes[:, :component_count], score_std[:component_count]), axes, scores


def fit_compressions(
    summaries: Mapping[str, NDArray], target_sets: Iterable[NDArray], groups: NDArray
) -> list[tuple[Compression, NDArray]]:
    """Fit one compression for each of the `target_sets`.

    Args:
        summaries: Blocks by name, each of shape (row_count, column_count).
        target_sets: Alternative regression targets, each of shape (row_count, parameter_count).
        groups: Simulation label of each row.

    Returns:
        For each set, the mean of the cross-validation fits, and the context of these mocks. Its predictions are
        out-of-fold, including the choice of penalties, so their errors match a new observation's and flows trained on
        them aren't overconfident.
    """
    block_fits = {name: fit_block(values, len(np.unique(groups))) for name, values in summaries.items()}
    return [_fit_regression(block_fits, targets, groups) for targets in target_sets]


def _fit_regression(
    block_fits: Mapping[str, tuple[BlockTransform, NDArray, NDArray]], targets: NDArray, groups: NDArray
) -> tuple[Compression, NDArray]:
    """Return the compression that predicts `targets`, and the mocks' out-of-fold context."""
    blocks, block_axes, block_scores = zip(*block_fits.values(), strict=True)
    scores, offsets = np.hstack(block_scores), np.cumsum([0, *(x.shape[1] for x in block_scores)])
    block_slices = [slice(start, stop) for start, stop in pairwise(offsets)]
    component_matrix = block_diag(
        *(np.eye(x.shape[1], len(block.spread)) / block.spread for x, block in zip(block_scores, blocks, strict=True))
    )
    folds = assign_folds(groups, _FOLD_COUNT, seed=0)
    prediction, weights = np.empty(targets.shape), np.zeros((offsets[-1], 1))
    for fold in range(_FOLD_COUNT):
        is_training = folds != fold
        inner_folds = assign_folds(groups[is_training], _FOLD_COUNT, fold)
        fold_weights = _fit_stacked_ridge(
            scores[is_training], targets[is_training], inner_folds, block_slices, component_matrix
        )
        prediction[~is_training] = scores[~is_training] @ fold_weights
        weights = weights + fold_weights / _FOLD_COUNT
    regressions = {
        name: (axes @ weights[block_slice]).astype(np.float32)
        for name, axes, block_slice in zip(block_fits, block_axes, block_slices, strict=True)
    }
    compression = Compression(dict(zip(block_fits, blocks, strict=True)), regressions)
    return compression, np.hstack([prediction, scores @ component_matrix])


def assign_folds(groups: NDArray, fold_count: int, seed: int) -> NDArray:
    """Return each row's fold, drawn so that no group is split and the folds have equally many groups."""
    labels, group_indices = np.unique(groups, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(labels))[group_indices] % fold_count


def _fit_softening(values: NDArray) -> NDArray:
    """Return the scale s that maximises the normal likelihood of the columns of asinh(x/s) (Box & Cox 1964)."""
    magnitude = np.median(np.abs(values), axis=0)
    magnitude = np.where(magnitude > 0, magnitude, np.abs(values).max(axis=0) + (~values.any(axis=0)))
    is_varying = np.ptp(values, axis=0) > 1e-9 * magnitude
    x = (values / magnitude)[:, is_varying]
    losses = [
        np.log(np.arcsinh(x / s).std(axis=0)).sum() + np.log(np.hypot(x, s)).sum() / len(x) for s in _SOFTENING_FACTORS
    ]
    return _SOFTENING_FACTORS[np.argmin(losses)] * magnitude


def _compute_principal_axes(x: NDArray) -> tuple[NDArray, NDArray]:
    """Return up to `_MAX_RANK` principal axes and the scores on them, by subspace iteration (arXiv:0909.4061)."""
    basis = np.random.default_rng(0).standard_normal((x.shape[1], min(_MAX_RANK, *x.shape)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(x.T @ (x @ basis))[0]
    scores = (x @ basis).astype(float)
    rotation = np.linalg.eigh(scores.T @ scores)[1][:, ::-1]
    return (basis @ rotation).astype(np.float32), scores @ rotation


def _fit_stacked_ridge(
    scores: NDArray, targets: NDArray, folds: NDArray, block_slices: list[slice], component_matrix: NDArray
) -> NDArray:
    """Return weights from `scores` to `targets`: a ridge per block, then one on their predictions and components."""
    weights, predictions = zip(*(_fit_ridge(scores[:, block], targets, folds) for block in block_slices), strict=True)
    features, target_indices = np.hstack([*predictions, scores @ component_matrix]), np.arange(targets.shape[1])
    # Only a correction to each target's best block is penalised, so a pure-noise block adds negligible error.
    best_blocks = np.argmin([np.sum((prediction - targets) ** 2, axis=0) for prediction in predictions], axis=0)
    selection_matrix = np.eye(features.shape[1])[:, best_blocks * len(target_indices) + target_indices]
    correction, _ = _fit_ridge(features, targets - features @ selection_matrix, folds)
    return np.hstack([block_diag(*weights), component_matrix]) @ (selection_matrix + correction)


def _fit_ridge(x: NDArray, y: NDArray, folds: NDArray) -> tuple[NDArray, NDArray]:
    """Return ridge weights, with each target's penalty cross-validated, and the out-of-fold predictions."""
    gram, moments = x.T @ x, x.T @ y
    penalties = _PENALTIES[:, None, None] * max(np.trace(gram), len(x))
    predictions = np.empty((len(penalties), *y.shape))
    for fold in np.unique(folds):
        validation_x = x[folds == fold]
        solver = RidgeSolver(gram - validation_x.T @ validation_x)
        weights = solver.solve_weights(moments - validation_x.T @ y[folds == fold], penalties)
        predictions[:, folds == fold] = validation_x @ weights
    penalty_indices, target_indices = np.sum((predictions - y) ** 2, axis=1).argmin(axis=0), np.arange(y.shape[1])
    weights = RidgeSolver(gram).solve_weights(moments, penalties)
    return weights[penalty_indices, :, target_indices].T, predictions[penalty_indices, :, target_indices].T


def _split_chunks(values: NDArray) -> list[NDArray]:
    """Split `values` by rows into chunks of about `_CHUNK_SIZE` elements."""
    return np.array_split(values, min(-(-values.size // _CHUNK_SIZE), len(values)))


def _map_chunks(values: NDArray, function: Callable[[NDArray], NDArray]) -> NDArray:
    """Apply `function` to `values` in chunks and return float32, to avoid a full float64 copy."""
    return np.concatenate([function(rows).astype(np.float32) for rows in _split_chunks(values)])
