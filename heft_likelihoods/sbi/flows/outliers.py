"""Outlier detection for observations. The flows' posterior is invalid outside the distribution of the mocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.compression import BlockTransform, fit_block

_RESIDUAL_NEIGHBOUR_COUNT = 50
_ISOLATION_NEIGHBOUR_COUNT = 20
_ISOLATION_QUANTILE = 0.99
_EMBEDDING_COMPONENT_COUNT = 3  # of each block, in the neighbour search
_MIN_RESIDUAL = 1e-3
_MIN_NEIGHBOUR_DISTANCE = 0.05
_MIN_COMPONENT_RANGE = 2  # standard deviations on each side
_MARGIN, _MAX_MARGIN = 1.5, 3.0
_MESSAGES = {
    "range": "has a principal component {:.1f} times as large as the limit",
    "residual": "has a residual beyond the mocks' principal components {:.1f} times as large as the limit",
    "isolation": "lies {:.1f} times as far from the nearest mocks as the limit",
}


@dataclass(frozen=True, eq=False)
class OutlierDetector:
    """The mocks' leading principal `components` in each block, and their rms `residuals` beyond those.

    Noise can differ tenfold across a prior, so a residual is compared only with those of the nearest mocks. A local
    outlier factor detects blocks that are each in range but jointly inconsistent.
    """

    blocks: Mapping[str, BlockTransform]
    components: Mapping[str, NDArray]
    residuals: Mapping[str, NDArray]

    def compute_outlier_scores(self, summaries: Mapping[str, NDArray]) -> dict[tuple[str, str], NDArray]:
        """Return every row's statistic over its limit, keyed by block and test. A score above 1 is an outlier.

        The limit is `_MARGIN` times the mocks' extreme; for a residual, more if the mocks' residuals are heavy-tailed.
        """
        components, residuals = _decompose_summaries(self.blocks, summaries)
        distances, neighbours = self._find_neighbours(_build_embedding(components), _RESIDUAL_NEIGHBOUR_COUNT)
        scores = {}
        for name in self.blocks:
            # Each side has a separate limit, since the distribution may be skewed.
            low = np.minimum(self.components[name].min(axis=0), -_MIN_COMPONENT_RANGE)
            high = np.maximum(self.components[name].max(axis=0), _MIN_COMPONENT_RANGE)
            extremes = np.where(components[name] > 0, high, low)
            scores[name, "range"] = np.max(components[name] / extremes, axis=1, initial=0) / _MARGIN
            median, maximum = np.quantile(self.residuals[name][neighbours], [0.5, 1], axis=1).clip(min=_MIN_RESIDUAL)
            scores[name, "residual"] = residuals[name] / (maximum * np.clip(maximum / median, _MARGIN, _MAX_MARGIN))
        mock_radii, max_isolation = self._isolation_reference
        nearest = slice(_ISOLATION_NEIGHBOUR_COUNT)
        isolation = _compute_isolation(distances[:, nearest], neighbours[:, nearest], mock_radii)
        scores[" with ".join(self.blocks), "isolation"] = isolation / max_isolation
        return scores

    def find_outliers(self, summaries: Mapping[str, NDArray]) -> NDArray:
        """Return a mask of the rows that fail any test."""
        return np.any([score > 1 for score in self.compute_outlier_scores(summaries).values()], axis=0)

    def validate_observation(self, observation: Mapping[str, NDArray], source: str) -> None:
        """Raise `InputError`, naming `source`, if the observation is an outlier."""
        for (name, test), (score,) in self.compute_outlier_scores(observation).items():
            if score > 1:
                raise InputError(
                    f"{source} is far outside the training set: {name} {_MESSAGES[test].format(score)}. "
                    "Check its units, order and shot noise, or simulate mocks that cover it."
                )

    def _find_neighbours(self, embedding: NDArray, neighbour_count: int) -> tuple[NDArray, NDArray]:
        """Return the distances and indices of the mocks nearest to each row of `embedding`."""
        mock_embedding = _build_embedding(self.components)
        return KDTree(mock_embedding).query(embedding, k=range(1, min(neighbour_count, len(mock_embedding)) + 1))

    @cached_property
    def _isolation_reference(self) -> tuple[NDArray, float]:
        """Each mock's distance to its farthest neighbour, and the limit of the local outlier factor."""
        distances, neighbours = self._find_neighbours(_build_embedding(self.components), _ISOLATION_NEIGHBOUR_COUNT + 1)
        distances, neighbours = distances[:, 1:], neighbours[:, 1:]  # the first is the mock itself
        radii = distances[:, -1].clip(min=_MIN_NEIGHBOUR_DISTANCE)
        isolation = _compute_isolation(distances, neighbours, radii)
        return radii, _MARGIN * max(np.quantile(isolation, _ISOLATION_QUANTILE), 1)


def fit_outlier_detector(
    summaries: Mapping[str, NDArray], blocks: Mapping[str, BlockTransform] | None = None
) -> OutlierDetector:
    """Fit a detector to the mocks' `summaries`. Without `blocks`, these are fitted too, assuming independent rows."""
    blocks = blocks or {name: fit_block(values, len(values))[0] for name, values in summaries.items()}
    components, residuals = _decompose_summaries(blocks, summaries)
    return OutlierDetector(blocks, components, residuals)


def _decompose_summaries(
    blocks: Mapping[str, BlockTransform], summaries: Mapping[str, NDArray]
) -> tuple[dict[str, NDArray], dict[str, NDArray]]:
    """Return each block's leading principal components, and the rms residual beyond them."""
    components, residuals = {}, {}
    for name, block in blocks.items():
        standardised = block.standardise_values(summaries[name])
        components[name] = block.compute_components(standardised).astype(np.float32)
        standardised -= components[name] @ (block.axes * block.spread).T.astype(np.float32)
        residuals[name] = np.sqrt(np.einsum("ij,ij->i", standardised, standardised) / standardised.shape[1])
    return components, residuals


def _compute_isolation(distances: NDArray, neighbours: NDArray, mock_radii: NDArray) -> NDArray:
    """Return a local outlier factor: the distance to the farthest of the `neighbours`, over their median radius."""
    return distances[:, -1] / np.median(mock_radii[neighbours], axis=1)


def _build_embedding(components: Mapping[str, NDArray]) -> NDArray:
    """Concatenate the first components of all blocks, as coordinates for the neighbour search."""
    embedding = np.hstack([values[:, :_EMBEDDING_COMPONENT_COUNT] for values in components.values()])
    return embedding if embedding.size else np.zeros((len(embedding), 1))
