"""Spherical shells of Fourier modes, and the spectra of fields within them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.simulation.mesh import compute_mode_numbers


@dataclass(frozen=True)
class Shells:
    """Shells 1 to `count` of the modes of a mesh of `size`³ nodes. Shell i contains those with int(k / Δk + 0.5) = i.

    Δk is `width` times the fundamental wavenumber, 2π / `box`.
    """

    box: float
    size: int
    count: int
    width: float = 1.0

    @property
    def bounds(self) -> NDArray:
        """The |k| / k_fundamental at which shells 1 to `count` + 1 start."""
        # A mode on a boundary belongs to the outer shell, regardless of rounding errors in `width`.
        return (np.arange(self.count + 1) + 0.5) * self.width * (1 - 1e-12)

    @cached_property
    def _sorted_modes(self) -> tuple[NDArray, NDArray]:
        """The flat index and the |k| / k_fundamental of one of each pair of opposite modes, by increasing k."""
        x, y, z = map(np.asarray, compute_mode_numbers(self.size))
        squared_norms = (x**2 + y**2 + z**2).ravel()
        is_independent = (z > 0) | (y > 0) | ((y == 0) & (x > 0))
        min_squared_norm, max_squared_norm = np.ceil(self.bounds[[0, -1]] ** 2).astype(squared_norms.dtype)
        is_in_shells = is_independent.ravel() & (squared_norms >= min_squared_norm) & (squared_norms < max_squared_norm)
        index = np.flatnonzero(is_in_shells)
        index = index[np.argsort(squared_norms[index], kind="stable")]
        return index, np.sqrt(squared_norms[index])

    @cached_property
    def _offsets(self) -> NDArray:
        return np.searchsorted(self._sorted_modes[1], self.bounds)

    @property
    def mode_counts(self) -> NDArray:
        """The number of modes in each shell, counting k and −k separately."""
        return 2 * np.diff(self._offsets)

    @property
    def k(self) -> NDArray:
        """The mean |k| of each shell."""
        norm_sums = np.add.reduceat(self._sorted_modes[1], self._offsets[:-1])
        return 2 * np.pi / self.box * norm_sums / np.diff(self._offsets)

    def get_mode_indices(self) -> list[tuple[NDArray, ...]]:
        """Return the mesh indices (x, y, z) of each shell's modes, in the order of `select_modes`."""
        shape = self.size, self.size, self.size // 2 + 1
        return [np.unravel_index(index, shape) for index in self.split_modes(self._sorted_modes[0])]

    def split_modes(self, selected_modes: NDArray) -> list[NDArray]:
        """Split the result of `select_modes`, shape (..., mode_count), into one array per shell."""
        return np.split(selected_modes, self._offsets[1:-1], axis=-1)

    def select_modes(self, modes: Array) -> NDArray:
        """Select the modes in the shells, shape (..., mode_count), from shape (..., size, size, size // 2 + 1)."""
        return np.asarray(modes).reshape(*modes.shape[:-3], -1).take(self._sorted_modes[0], axis=-1)

    def compute_spectra(self, selected_modes: NDArray) -> NDArray:
        """Compute the spectra, shape (field_count, field_count, count), from the result of `select_modes`."""
        real_views = (shell.astype(complex).view(float) for shell in self.split_modes(selected_modes))
        return self.box**3 * np.stack([view @ view.T for view in real_views], axis=-1) / np.diff(self._offsets)
