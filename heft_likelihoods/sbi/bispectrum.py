"""The monopoles of the power spectrum and bispectrum of points or of a field, by Scoccimarro's estimator.

With F(k) = Σ w exp(−i k·x) and G(k) = Σ w² exp(−i k·x), and ⟨⟩ a mean over a shell or over closed triangles
(Scoccimarro 2015, arXiv:1506.02729),

    I₂ P0 = ⟨|F|²⟩ − Σ w²
    I₃ B0 = ⟨F F F⟩ − ⟨F G*⟩_i − ⟨F G*⟩_j − ⟨F G*⟩_l + 2 Σ w³

where I_n is the volume integral of the nth power of the expected weighted density.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import save_result
from heft_likelihoods.sbi.triangles import (
    SLAB_CELL_COUNT,
    compute_triangle_sums,
    count_triangles,
    find_alias_free_size,
    get_thread_count,
    list_triangle_bins,
)
from heft_likelihoods.simulation.mesh import compute_interlaced_modes, transform_to_modes
from heft_likelihoods.simulation.settings import get_usable_memory
from heft_likelihoods.simulation.shells import Shells

__all__ = ["Bispectrum", "box_bispectrum", "field_bispectrum"]

_ASSIGNMENT_ORDER = 4  # at 2/3 of the Nyquist frequency, interlacing leaves aliases of 5^(−order)
_MAX_SHELL_COUNT = 200  # 0.7 million bins
_MIN_PADDING_BITS = 15  # point counts are padded to a multiple of at least 2^15
_SIGNIFICANT_BITS = 4  # of a larger padded point count
_BASE_BYTES = 0.5e9
_BYTES_PER_POINT = 200
_BYTES_PER_MODE_CELL = 130  # times the cube of the largest mode number


@dataclass(frozen=True)
class Bispectrum:
    """Measured monopoles, with shot noise subtracted. Shell i is entry i − 1 of `k`, `P0` and `modes`.

    Attributes:
        triangles: Shell numbers i ≥ j ≥ l of each bin, shape (bin_count, 3).
        B0: Bispectrum monopole in (Mpc/h)⁶, shape (bin_count,).
        Q0: Reduced bispectrum, B0 / (P_i P_j + P_j P_l + P_l P_i).
        counts: Number of closed triples of modes in each bin.
        B0_shot: Shot noise that was subtracted from `B0`.
        k: Mean |k| of each shell in h/Mpc, shape (shell_count,).
        P0: Power spectrum monopole in (Mpc/h)³.
        modes: Number of modes in each shell.
        P0_shot: Shot noise that was subtracted from `P0`.
        nbar: 1 / `P0_shot`, which for equal weights in a box is the number density; 0 for a field.
        box: Side length in Mpc/h.
        dk: Shell width in h/Mpc.
        grid: Number of mesh cells per side.
        weighting: For a survey, the settings of its distances and weights.
    """

    triangles: NDArray
    B0: NDArray
    Q0: NDArray
    counts: NDArray
    B0_shot: NDArray
    k: NDArray
    P0: NDArray
    modes: NDArray
    P0_shot: float
    nbar: float
    box: float
    dk: float
    grid: int
    weighting: Mapping[str, float] = field(default_factory=dict)

    def to_arrays(self) -> dict[str, NDArray]:
        """Return every field as an array, keyed as in the saved file."""
        arrays = {**vars(self), **self.weighting}
        return {name: np.asarray(value) for name, value in arrays.items() if name != "weighting"}

    def save(self, path: str | Path, provenance: Mapping[str, object]) -> None:
        """Write an .npz file with one array for each field, and `provenance` in its header."""
        save_result(path, "bispectrum", 1, self.to_arrays(), provenance)


def box_bispectrum(
    positions: ArrayLike,
    box: float,
    kmax: float,
    dk: float | None = None,
    grid: int | None = None,
    weights: ArrayLike | None = None,
    progress: bool = False,
) -> Bispectrum:
    """Measure P0, B0 and Q0 of points in a periodic box.

    Args:
        positions: Coordinates in Mpc/h, shape (point_count, 3). Points outside the box are wrapped.
        box: Side length in Mpc/h.
        kmax: Upper limit of the shell centres, in h/Mpc.
        dk: Shell width in h/Mpc. The default is three times the fundamental, 2π / `box`.
        grid: Mesh cells per side. The default is the smallest fast FFT size without wrapped triangles.
        weights: Weight of each point, shape (point_count,). The default is equal weights.
        progress: Whether to show a progress bar.
    """
    shells = build_bispectrum_shells(box, kmax, dk, grid)
    points = np.asarray(positions, float)
    if points.shape[1:] != (3,) or len(points) < 3:
        raise InputError(f"positions must have shape (points, 3), with at least 3 points; found {points.shape}.")
    w = np.ones(len(points)) if weights is None else np.asarray(weights, float)
    if w.shape != (len(points),):
        raise InputError(f"weights must have shape ({len(points)},), one for each point; found {w.shape}.")
    if (is_invalid := ~np.isfinite(points.sum(axis=1) + w)).any():
        row = is_invalid.argmax()
        raise InputError(f"Point {row} is not finite: position {points[row].tolist()}, weight {w[row]:g}.")
    if not (total_weight := w.sum()) > 0:
        raise InputError(f"The weights must have a positive sum; found {total_weight:g}.")
    return measure_point_bispectrum(shells, points, w, (total_weight**2 / box**3, total_weight**3 / box**6), progress)


def field_bispectrum(contrast: ArrayLike, box: float, kmax: float, dk: float | None = None) -> Bispectrum:
    """Measure P0, B0 and Q0 of a density field. No assignment window or shot noise is removed.

    Args:
        contrast: Density contrast at the nodes of a periodic mesh, shape (n, n, n).
        box: Side length in Mpc/h.
        kmax: Upper limit of the shell centres, in h/Mpc.
        dk: Shell width in h/Mpc. The default is three times the fundamental, 2π / `box`.
    """
    delta = np.asarray(contrast, np.float32)
    if delta.ndim != 3 or len(set(delta.shape)) > 1 or not np.isfinite(delta).all():
        raise InputError(f"contrast must be a cube of finite numbers; found shape {delta.shape}.")
    input_shells = build_bispectrum_shells(box, kmax, dk, len(delta))
    shells = build_bispectrum_shells(box, kmax, dk)
    # Both meshes list the same modes in the same order, so a coarse field too is free of wrapped triangles.
    shell_modes = input_shells.select_modes(transform_to_modes(jnp.asarray(delta)))
    power = shells.compute_spectra(shell_modes[None])[0, 0]
    sums = compute_triangle_sums(shells, shell_modes) * box**6
    return replace(_build_bispectrum(shells, sums, power, 0.0, np.zeros(shells.count)), grid=input_shells.size)


def measure_point_bispectrum(
    shells: Shells, positions: NDArray, weights: NDArray, integrals: tuple[float, float], show_progress: bool = False
) -> Bispectrum:
    """Measure points whose `weights` may have either sign, normalised by the `integrals` I₂ and I₃."""
    _validate_memory(shells.size, shells.bounds[-1], shells.count, len(weights))
    max_weight = abs(weights).max()  # masses, squared and summed, would overflow float32
    w, i2, i3 = weights / max_weight, integrals[0] / max_weight**2, integrals[1] / max_weight**3
    shell_modes = _compute_point_modes(shells, positions, [w] if (w == 1).all() else [w, w**2])
    spectra = shells.compute_spectra(shell_modes)[0] / shells.box**3
    sums = compute_triangle_sums(shells, shell_modes[0], show_progress) / i3
    side_noise = (spectra[-1] - 2 / 3 * np.sum(w * w * w)) / i3
    return _build_bispectrum(shells, sums, spectra[0] / i2, float(w @ w / i2), side_noise)


@lru_cache(maxsize=4)
def build_bispectrum_shells(box: float, kmax: float, dk: float | None = None, grid: int | None = None) -> Shells:
    """Build the shells whose centres i × `dk` are at most `kmax`, on a mesh of `grid` cells per side.

    By default `dk` is three fundamentals, and `grid` is the smallest fast FFT size without wrapped triangles.
    """
    for name, value in ("box", box), ("kmax", kmax), ("dk", dk), ("grid", grid):
        if value is not None and not 0 < value < np.inf:
            raise InputError(f"{name} = {value:g} must be positive and finite.")
    fundamental = 2 * np.pi / box
    dk = dk or 3 * fundamental
    if not 1 <= (kmax_over_dk := kmax / dk * (1 + 1e-9)) < _MAX_SHELL_COUNT + 1:
        raise InputError(
            f"kmax = {kmax:g} and dk = {dk:g} h/Mpc give {kmax_over_dk // 1:g} shells. Use 1 to {_MAX_SHELL_COUNT}."
        )
    shell_count, width = int(kmax_over_dk), dk / fundamental
    max_mode_number = max(shell_count + 0.5, kmax_over_dk) * width
    _validate_memory(grid or 3 * max_mode_number, max_mode_number, shell_count)
    shells = Shells(box, grid or max(8, find_alias_free_size(max_mode_number)), shell_count, width)
    if shells.size <= (max_invalid_size := 2 * int(shells.bounds[-1])):
        raise InputError(
            f"The last shell ends at k = {shells.bounds[-1] * fundamental:.3g} h/Mpc, beyond the Nyquist frequency "
            f"of a {shells.size}³ grid. Lower kmax, or use a grid above {max_invalid_size}."
        )
    if not shells.mode_counts.all():
        raise InputError(
            f"dk = {dk:g} h/Mpc leaves shell {shells.mode_counts.argmin() + 1} without modes. Use at least the box's "
            f"fundamental, {fundamental:.4g}."
        )
    return shells


def estimate_bispectrum_memory(size: float, max_mode_number: float, shell_count: int, point_count: int = 0) -> float:
    """Estimate the peak memory of a measurement to |k| = `max_mode_number` fundamentals, on a mesh of `size`³."""
    size, max_mode_number = min(size, 1e9), min(max_mode_number, 1e9)
    product_size = min(size, 3 * max_mode_number)
    assignment_bytes, counting_bytes = 26 * size**3, (shell_count / 6 + 6) * product_size**3
    slab_cell_count = min(product_size**3, get_thread_count() * max(SLAB_CELL_COUNT, product_size**2))
    summation_bytes = slab_cell_count * (4 * shell_count + 24) + 24 * get_thread_count() * shell_count**3
    persistent_bytes = _BASE_BYTES + _BYTES_PER_POINT * point_count + _BYTES_PER_MODE_CELL * max_mode_number**3
    return persistent_bytes + max(assignment_bytes, counting_bytes, summation_bytes)


def _validate_memory(size: float, max_mode_number: float, shell_count: int, point_count: int = 0) -> None:
    """Raise `InputError` if the estimated peak memory exceeds the available memory."""
    required_bytes = estimate_bispectrum_memory(size, min(max_mode_number, size / 2), shell_count, point_count)
    if required_bytes > (available_bytes := get_usable_memory()):
        raise InputError(
            f"{shell_count} shells on a grid of {size:.0f}³ need {required_bytes / 1e9:.3g} GB, and "
            f"{available_bytes / 1e9:.3g} GB can be used. "
            "Lower kmax, the box, the grid or the number of points; lengths are in Mpc/h and k in h/Mpc."
        )


def _compute_point_modes(shells: Shells, positions: NDArray, weight_sets: list[NDArray]) -> NDArray:
    """Compute Σ w exp(−i k·x) for each of the `weight_sets`, shape (set_count, mode_count)."""
    wrapped_positions = (positions % shells.box).astype(np.float32)
    # Sorting by (x, y) cell gives the mass assignment cache locality.
    cell_indices = (wrapped_positions[:, :2] * (255 / shells.box)).astype(np.uint16)
    order = np.argsort(cell_indices[:, 0] * 256 + cell_indices[:, 1], kind="stable")
    # Padding with zero-weight points lets catalogues of similar size share one compiled function.
    padding = 0, -len(order) % 2 ** max(_MIN_PADDING_BITS, len(order).bit_length() - _SIGNIFICANT_BITS)
    points = jnp.asarray(np.pad(wrapped_positions[order], (padding, (0, 0))))
    padded_weights = (np.pad(w[order].astype(np.float32), padding) for w in weight_sets)
    mean_modes = [
        shells.select_modes(compute_interlaced_modes(points, float(shells.box), shells.size, w, _ASSIGNMENT_ORDER))
        for w in padded_weights
    ]
    return np.stack(mean_modes) * len(points)


def _build_bispectrum(shells: Shells, sums: NDArray, power: NDArray, p0_shot: float, side_noise: NDArray) -> Bispectrum:
    """Average `sums` over triangles, and subtract `p0_shot` from `power` and each side's `side_noise` from B0."""
    counts = count_triangles(shells)
    has_triangles = counts > 0
    triangles = list_triangle_bins(shells.count)[has_triangles]
    b0_shot = side_noise[triangles - 1].sum(axis=1)
    b0, p0 = sums[has_triangles] / counts[has_triangles] - b0_shot, power - p0_shot
    side_power = p0[triangles - 1]
    return Bispectrum(
        triangles=triangles,
        B0=b0,
        Q0=b0 / (side_power * np.roll(side_power, 1, axis=1)).sum(axis=1),
        counts=counts[has_triangles],
        B0_shot=b0_shot,
        k=shells.k,
        P0=p0,
        modes=shells.mode_counts,
        P0_shot=p0_shot,
        nbar=1 / p0_shot if p0_shot else 0.0,
        box=float(shells.box),
        dk=shells.width * 2 * np.pi / shells.box,
        grid=shells.size,
    )
