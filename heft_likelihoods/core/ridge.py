"""Ridge regression at many penalties for the cost of one eigendecomposition."""

import numpy as np
from numpy.typing import NDArray


class RidgeSolver:
    """Solves (XᵀX + λ) w = Xᵀy, given `gram` = XᵀX of shape (feature_count, feature_count)."""

    def __init__(self, gram: NDArray) -> None:
        self._eigenvalues, self._eigenvectors = np.linalg.eigh(gram)

    def solve_weights(self, moments: NDArray, penalty: NDArray | float) -> NDArray:
        """Return the weights w, shape (..., feature_count, target_count).

        Args:
            moments: Xᵀy, shape (feature_count, target_count).
            penalty: λ, which broadcasts to the shape (..., 1, target_count).
        """
        return self._eigenvectors @ (self._eigenvectors.T @ moments / (self._eigenvalues[:, None] + penalty))

    def compute_leverages(self, design: NDArray, penalties: NDArray) -> list[NDArray]:
        """Return X_g (XᵀX + λ)⁻¹ X_gᵀ at each penalty, for groups of rows X_g: (group_count, row_count, features)."""
        rotated = design @ self._eigenvectors
        return [(rotated / (self._eigenvalues + penalty)) @ rotated.mT for penalty in penalties]
