"""Sums over the closed triangles of three shells of modes.

With D_i(x) the field of shell i's modes, the sum of δ(k₁) δ(k₂) δ(k₃) over k₁ + k₂ + k₃ = 0 is the mean of D_i D_j D_l
over a mesh (Scoccimarro 2015, arXiv:1506.02729). The fields are computed in slabs of a few planes, to bound memory.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray
from scipy import fft, sparse
from tqdm import tqdm

from heft_likelihoods.core.batch import get_cpu_count
from heft_likelihoods.simulation.shells import Shells

SLAB_CELL_COUNT = 2**19  # per task of a thread
_BLOCK_CELL_COUNT = 1024  # the products of one block fit in a core's cache
_GROUP_SHELL_COUNT = 16  # values of j that share a matrix product, with every l up to the last of them
_MAX_THREAD_COUNT = 8
_ALIGNMENT_BYTES = 64


def list_triangle_bins(shell_count: int) -> NDArray:
    """List the shell numbers with `shell_count` ≥ i ≥ j ≥ l ≥ max(1, i − j), shape (bin_count, 3), l fastest."""
    first, second, third = np.ogrid[: shell_count + 1, : shell_count + 1, : shell_count + 1]
    return np.argwhere((first >= second) & (second >= third) & (third >= np.maximum(1, first - second)))


def find_alias_free_size(max_mode_number: float) -> int:
    """Find the smallest fast FFT size at which three modes up to `max_mode_number` can't sum to an alias."""
    return fft.next_fast_len(int(3 * max_mode_number) + 1, real=True)


def find_wrapped_bins(shells: Shells) -> NDArray:
    """Return a mask of the triangle bins whose sides are long enough to sum to an alias on the mesh."""
    return shells.bounds.astype(int)[list_triangle_bins(shells.count)].sum(axis=1) >= shells.size


def get_thread_count() -> int:
    """Return the number of threads that process slabs."""
    return min(_MAX_THREAD_COUNT, get_cpu_count())


@lru_cache(maxsize=8)
def count_triangles(shells: Shells) -> NDArray:
    """Count the closed triples of modes in each triangle bin, exactly.

    The fields of unit modes have the symmetry of a cube, so one cell in 48 is enough.
    """
    size = _get_product_mesh_size(shells)
    half_indices = np.arange(size // 2 + 1)
    multiplicity = np.where(2 * half_indices % size, 2, 1)  # of a node or mode number, under reflection
    cosines = multiplicity * np.cos(2 * np.pi / size * np.outer(half_indices, half_indices))
    is_sorted = (half_indices[:, None, None] >= half_indices[:, None]) & (half_indices[:, None] >= half_indices)
    x, y, z = wedge = np.nonzero(is_sorted)
    permutation_counts = np.array([6, 3, 1])[(x == y).astype(int) + (y == z)]
    cell_multiplicity = multiplicity[x] * multiplicity[y] * multiplicity[z] * permutation_counts
    cell_weights = np.cbrt(cell_multiplicity / size**3)
    cell_indices = np.ravel_multi_index(wedge, (len(half_indices),) * 3)

    fields = _allocate_fields(shells.count, len(cell_indices), float)
    for field, inner, outer in zip(fields, shells.bounds, shells.bounds[1:], strict=False):
        squares = half_indices[: int(outer) + 1] ** 2
        squares = squares[:, None, None] + squares[:, None] + squares
        octant = ((squares >= inner**2) & (squares < outer**2)).astype(float)
        for _ in range(3):
            octant = np.tensordot(octant, cosines[:, : len(squares)], (0, 1))
        field[: len(cell_indices)] = octant.take(cell_indices) * cell_weights
    counts = np.rint(_compute_triple_products(fields)).astype(np.int64)
    counts.flags.writeable = False
    return counts


def compute_triangle_sums(shells: Shells, shell_modes: NDArray, show_progress: bool = False) -> NDArray:
    """Sum δ(k₁) δ(k₂) δ(k₃) over the closed triples of each triangle bin.

    Args:
        shells: The shells. On a mesh below `find_alias_free_size`, wrapped triangles are included.
        shell_modes: δ at the modes within the shells, shape (mode_count,).
        show_progress: Whether to show a progress bar.
    """
    size = _get_product_mesh_size(shells)
    scale = float(abs(shell_modes).max()) or 1.0  # keeps cubes within float32's range
    mode_matrices = _build_mode_matrices(shells, (shell_modes / scale).astype(np.complex64), size)
    slabs = np.array_split(np.arange(size), min(size, -(-(size**3) // SLAB_CELL_COUNT)))
    thread_state = threading.local()  # allocating for every slab would cost as much as its transforms

    def sum_slab(x: NDArray) -> NDArray:
        if not hasattr(thread_state, "fields"):
            thread_state.fields = _allocate_fields(shells.count, len(slabs[0]) * size**2, np.float32)
        cell_count = len(x) * size**2
        thread_state.fields[:, cell_count:] = 0
        phases = np.exp(2j * np.pi / size * np.outer(np.arange(size), x)).astype(np.complex64)
        for field, matrix in zip(thread_state.fields, mode_matrices, strict=True):
            lines = fft.ifft((matrix @ phases).reshape(size, -1, len(x)), axis=0, norm="forward", overwrite_x=True)
            field[:cell_count] = fft.irfft(lines, size, axis=1, norm="forward").ravel()
        return _compute_triple_products(thread_state.fields)

    with ThreadPoolExecutor(get_thread_count()) as pool:
        slab_sums = pool.map(sum_slab, slabs)
        progress_bar = tqdm(
            slab_sums, "Triangles", len(slabs), leave=False, unit="slab", delay=1, disable=not show_progress
        )
        total = sum(progress_bar)
    return np.asarray(total) * (scale / size) ** 3


def _get_product_mesh_size(shells: Shells) -> int:
    """Return the mesh size for the products. One above `find_alias_free_size` would give the same sums."""
    return min(shells.size, find_alias_free_size(int(shells.bounds[-1])))


def _build_mode_matrices(shells: Shells, shell_modes: NDArray, size: int) -> list[sparse.csr_array]:
    """Return each shell's modes as a matrix (k_y and k_z, k_x), which times exp(i k_x x) gives those of a plane."""
    product_indices = np.rint(fft.fftfreq(shells.size, 1 / shells.size)).astype(np.int32) % size
    matrices = []
    for (x, y, z), values in zip(shells.get_mode_indices(), shells.split_modes(shell_modes), strict=True):
        kz_count = z.max() + 1
        # The real transform supplies each mode's opposite, except at k_z = 0, where it keeps the real part.
        entries = np.where(z == 0, 2 * values, values), (product_indices[y] * kz_count + z, product_indices[x])
        matrices.append(sparse.csr_array(entries, shape=(size * kz_count, size)))
    return matrices


def _allocate_fields(shell_count: int, cell_count: int, dtype: type) -> NDArray:
    """Allocate zeros (shell, cell), padded to whole blocks and aligned so that JAX on a CPU needn't copy them."""
    byte_count = shell_count * (cell_count + -cell_count % _BLOCK_CELL_COUNT) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _ALIGNMENT_BYTES :][:byte_count].view(dtype).reshape(shell_count, -1)


def _compute_triple_products(fields: NDArray) -> NDArray:
    """Compute Σ D_i D_j D_l over the cells of `fields`, from `_allocate_fields`, for each triangle bin."""
    with jax.enable_x64(True):
        return np.asarray(_sum_blocks(jax.device_put(fields)))


@jax.jit
def _sum_blocks(fields: Array) -> Array:
    """Contract the products D_i D_j with every D_l by matrix products, accumulating blocks of cells in float64."""
    bins = list_triangle_bins(len(fields)) - 1
    pairs, pair_indices = np.unique(bins[:, [1, 0]], axis=0, return_inverse=True)
    stops = range(_GROUP_SHELL_COUNT, len(fields) + _GROUP_SHELL_COUNT, _GROUP_SHELL_COUNT)
    groups = np.split(pairs, np.searchsorted(pairs[:, 0], stops[:-1]))

    def add_block(block_index: Array, totals: list[Array]) -> list[Array]:
        block = lax.dynamic_slice_in_dim(fields, block_index * _BLOCK_CELL_COUNT, _BLOCK_CELL_COUNT, axis=1)
        block = jnp.pad(block, ((0, stops[-1] - len(fields)), (0, 0)))
        return [
            total + jnp.matmul(block[group[:, 0]] * block[group[:, 1]], block[:stop].T, precision="highest")
            for total, group, stop in zip(totals, groups, stops, strict=True)
        ]

    initial_totals = [jnp.zeros((len(group), stop), float) for group, stop in zip(groups, stops, strict=True)]
    totals = lax.fori_loop(0, fields.shape[1] // _BLOCK_CELL_COUNT, add_block, initial_totals)
    padded_totals = [jnp.pad(total, ((0, 0), (0, stops[-1] - total.shape[1]))) for total in totals]
    return jnp.concatenate(padded_totals)[pair_indices, bins[:, 2]]
