"""Separated posterior modes, and the exact Metropolis–Hastings jumps between them.

Each point belongs to one mode. An affine map takes the neighbourhood of the first mode to that of each other, so
all modes share one proposal distribution. A move within a mode is rejected if it ends in another mode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.inference.optimisation.fit import Fit

JUMPS_PER_DRAW = 3
MIN_SEPARATION = 2.0  # see `compute_separations`; two points of a flat direction are up to √3 apart
MIN_INITIAL_WEIGHT = 0.05  # relative to the largest weight, for a mode in which chains start
MIN_CORRELATION_MISMATCH = 0.01  # that changes the orientation of a parameter
MAX_AUTOCORRELATION_TIME = 10  # of the mode index, in draws, if jumps are accepted


def compute_separations(first: Fit, second: Fit) -> NDArray:
    """Return the distance between two fits in each parameter, divided by the sum of their errors."""
    return abs(first.x - second.x) / (first.errors + second.errors)


def select_separated_parameters(first: Fit, second: Fit) -> NDArray:
    """Return a mask of the parameters that distinguish two fits. It has at least one."""
    separations = compute_separations(first, second)
    return separations >= min(MIN_SEPARATION, separations.max())


@dataclass(frozen=True, eq=False)
class Modes:
    """Local maxima of a posterior.

    Attributes:
        fits: The fit at each maximum. Folded coordinates are those of the first.
        log_weights: Laplace estimates of ln posterior mass, up to a constant. Sampled weights do not depend on them.
    """

    fits: Sequence[Fit]
    log_weights: NDArray

    @cached_property
    def weights(self) -> NDArray:
        weights = np.exp(self.log_weights - self.log_weights.max())
        return weights / weights.sum()

    @cached_property
    def centres(self) -> NDArray:
        return np.array([fit.x for fit in self.fits])

    @cached_property
    def matrices(self) -> NDArray:
        """The linear part of `unfold_points`, shape (mode_count, parameter_count, parameter_count)."""
        first, *other_fits = self.fits
        return np.array([np.eye(len(first.x)), *(_compute_mode_matrix(first, fit) for fit in other_fits)])

    @cached_property
    def is_separated(self) -> NDArray:
        """A mask of the parameters that distinguish any mode from the first."""
        return np.any([select_separated_parameters(self.fits[0], fit) for fit in self.fits[1:]], axis=0)

    def find_indices(self, x: NDArray) -> NDArray:
        """Return the index of the mode to which each point of `x`, shape (..., parameter_count), belongs."""
        # Correlations are ignored, because a curved degeneracy is many σ from the ellipsoid of its own mode.
        distances = [(((x - fit.x) / fit.errors)[..., self.is_separated] ** 2).sum(axis=-1) for fit in self.fits]
        return np.argmin(distances, axis=0)

    def fold_points(self, x: NDArray) -> NDArray:
        """Map each point of `x`, shape (..., parameter_count), from its own mode to the first mode."""
        indices, folded = self.find_indices(x), np.empty_like(x)
        for index in np.unique(indices):
            offsets = x[indices == index] - self.centres[index]
            folded[indices == index] = self.centres[0] + offsets @ self._inverse_matrices[index].T
        return folded

    def unfold_points(self, folded: NDArray, indices: NDArray) -> NDArray:
        """Map the points `folded`, shape (..., parameter_count), from the first mode to the modes `indices`."""
        return self.centres[indices] + np.matvec(self.matrices[indices], folded - self.centres[0])

    def select_initial_indices(self, first_chain_index: int, chain_count: int) -> NDArray:
        """Return the mode in which each chain starts. Chains that cannot jump then fail the R̂ criterion."""
        candidates = np.flatnonzero(self.weights >= MIN_INITIAL_WEIGHT * self.weights.max())
        return candidates[(first_chain_index + np.arange(chain_count)) % len(candidates)]

    def apply_jumps(
        self,
        x: NDArray,
        records: NDArray,
        compute_record: Callable[[NDArray], NDArray],
        rng: np.random.Generator,
        temperature: float = 1.0,
    ) -> tuple[NDArray, NDArray]:
        """Make `JUMPS_PER_DRAW` Metropolis–Hastings steps that change the mode and keep the folded coordinates.

        Args:
            x: The state of each chain, shape (chain_count, parameter_count).
            records: `compute_record` at each row of `x`.
            compute_record: Returns a vector whose first element is the log-posterior.
            rng: The source of random numbers.
            temperature: The target is the posterior to the power 1 / `temperature`.

        Returns:
            The new `x` and `records`.
        """
        x, records, indices, folded = x.copy(), records.copy(), self.find_indices(x), self.fold_points(x)
        log_proposals = (self.log_weights - self.log_weights.max()) / 2  # flatter than the approximate weights
        log_factors = self._log_determinants - log_proposals
        for _ in range(JUMPS_PER_DRAW):
            targets = (log_proposals + rng.gumbel(size=(len(x), len(self.fits)))).argmax(axis=1)
            proposals = self.unfold_points(folded, targets)
            for chain in np.flatnonzero((targets != indices) & (self.find_indices(proposals) == targets)):
                record = compute_record(proposals[chain])
                threshold = log_factors[indices[chain]] - log_factors[targets[chain]] - rng.exponential()
                if record[0] > records[chain, 0] + temperature * threshold:
                    x[chain], records[chain], indices[chain] = proposals[chain], record, targets[chain]
        return x, records

    def compute_occupancies(self, x: NDArray) -> NDArray:
        """Return the fraction of the points `x`, shape (..., parameter_count), in each mode."""
        indices = self.find_indices(x).ravel()
        return np.bincount(indices, minlength=len(self.fits)) / len(indices)

    def compute_unvisited_weight(self, x: NDArray) -> float:
        """Return the estimated posterior mass of the modes that contain none of the points `x`."""
        return float(self.weights[self.compute_occupancies(x) == 0].sum())

    def predict_unvisited_weight(self, draw_count: int) -> float:
        """Return an upper estimate of `compute_unvisited_weight` after `draw_count` draws with accepted jumps."""
        return float(self.weights @ np.exp(-self.weights * draw_count / MAX_AUTOCORRELATION_TIME))

    @cached_property
    def _inverse_matrices(self) -> NDArray:
        errors = self.fits[0].errors  # parameters differ in scale by orders of magnitude
        return errors[:, None] * np.linalg.inv(self.matrices * errors / errors[:, None]) / errors

    @cached_property
    def _log_determinants(self) -> NDArray:
        return np.linalg.slogdet(self.matrices)[1]


def _compute_mode_matrix(source: Fit, target: Fit) -> NDArray:
    """Return a matrix that maps the covariance of `source` to that of `target`: a reflection, for mirror images."""
    source_correlation, target_correlation = (
        fit.covariance / np.outer(fit.errors, fit.errors) for fit in (source, target)
    )
    # Reflect the separated parameters, then change each sign where that matches the correlations better.
    signs = np.where(select_separated_parameters(source, target), -1.0, 1.0)
    agreement = source_correlation * target_correlation - np.eye(len(signs))
    for index in np.tile(np.argsort(compute_separations(source, target)), 2):
        if signs[index] * (agreement[index] @ signs) < -MIN_CORRELATION_MISMATCH:
            signs[index] *= -1
    matrix = (_compute_matrix_power(target_correlation, 0.5) * signs) @ _compute_matrix_power(source_correlation, -0.5)
    return target.errors[:, None] * matrix / source.errors


def _compute_matrix_power(matrix: NDArray, exponent: float) -> NDArray:
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return (eigenvectors * eigenvalues**exponent) @ eigenvectors.T
