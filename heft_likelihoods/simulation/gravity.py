"""The particle-mesh force."""

from itertools import product

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from heft_likelihoods.simulation.mesh import (
    compute_assignment_stencil,
    compute_assignment_window,
    compute_table_wavenumbers,
    compute_wavevectors,
    expand_radial_table,
    get_chunk_length,
    invert_nonzero,
    paint_particles,
)

MESH_SHIFTS = 0.5 - 12**-0.5, 0.5 + 12**-0.5
"""Mesh offsets in cells, for alternate steps. At these two Gauss points, a weakly displaced lattice has the same
assignment window as randomly placed particles, to second order in k."""

# The softening scale k_s, fitted to this solver's runs with eight times the particles.
_MAX_SOFTENING_SCALE = 0.8  # in units of the mesh's Nyquist frequency
_MIN_SOFTENING_SCALE, _SOFTENING_AMPLITUDE = 0.9, 1.42  # in units of the lattice's Nyquist frequency
_SOFTENING_EXPONENT = 0.15


def compute_softening(size: int, particles: int, variance: float) -> NDArray:
    """Compute the force relative to Newtonian gravity, exp(−(k/k_s)⁴), at `compute_table_wavenumbers`.

    k_s stays below the mesh's Nyquist frequency, so that deconvolving the window doesn't amplify aliases. While the
    lattice is weakly perturbed, an unsoftened force would resolve single particles, so k_s grows with `variance`.

    Args:
        size: Mesh cells per dimension.
        particles: Particles per dimension.
        variance: Linear Δ² at the lattice's Nyquist frequency.
    """
    lattice_scale = max(_MIN_SOFTENING_SCALE, _SOFTENING_AMPLITUDE * variance**_SOFTENING_EXPONENT)
    scale = np.pi * min(_MAX_SOFTENING_SCALE, lattice_scale * particles / size)
    return np.exp(-((compute_table_wavenumbers(size, size) / scale) ** 4))


def compute_acceleration(
    positions: Array, box: float, size: int, strength: Array | NDArray, shift: float = 0.0
) -> Array:
    """Compute −∇φ at the particles, where ∇²φ = δ × `strength`.

    One inverse FFT gives the potential, whose central differences are interpolated to the particles. The Green's
    function deconvolves those differences along k, and the assignment window twice.

    Args:
        positions: Shape (particle_count, 3), in the units of `box`.
        box: Side length of the periodic box.
        size: Mesh cells per dimension.
        strength: Force relative to Newtonian gravity, tabulated at `compute_table_wavenumbers`.
        shift: Offset of the particles along each axis, in cells.
    """
    # k sin k to fourth order, but without its zero at the Nyquist frequency, where the particles' lattice has power.
    x, y, z = (k**2 * jnp.exp(-(k**2) / 6) for k in compute_wavevectors(size, size))
    denominator = (x + y + z) * compute_assignment_window(size) ** 2
    green_function = expand_radial_table(strength, size) * invert_nonzero(denominator)
    counts = paint_particles(positions, box, size, shift=shift)
    potential_modes = jnp.fft.rfftn(counts) * (green_function * (box * size**2 / len(positions)))
    negative_potential = jnp.fft.irfftn(potential_modes, counts.shape)
    return _interpolate_gradient(_pad_periodically(negative_potential), positions, box, size, shift)


def _pad_periodically(mesh: Array) -> Array:
    """Pad `mesh` periodically by one node before and two after. `jnp.pad(mode="wrap")` would copy it three times."""
    size, padded = len(mesh), jnp.pad(mesh, (1, 2))
    for axis in range(3):
        padded = lax.dynamic_update_slice_in_dim(padded, lax.slice_in_dim(padded, size, size + 1, axis=axis), 0, axis)
        padded = lax.dynamic_update_slice_in_dim(padded, lax.slice_in_dim(padded, 1, 3, axis=axis), size + 1, axis)
    return padded


def _interpolate_gradient(padded: Array, positions: Array, box: float, size: int, shift: float) -> Array:
    """Interpolate the gradient per cell from the block of 4³ nodes around each particle."""

    def compute_gradient(position: Array) -> Array:
        first_node, weights = compute_assignment_stencil(position, box, size, shift)
        dimension_numbers = lax.GatherDimensionNumbers((0, 1, 2), (), (0, 1, 2))
        # Gathering whole blocks first is five times faster than a gather fused into each use.
        block = lax.optimization_barrier(
            lax.gather(padded, first_node, dimension_numbers, (4, 4, 4), mode="promise_in_bounds")
        )
        corners = [
            (weights[0, i] * weights[1, j] * weights[2, k], np.array([i, j, k]) + 1)
            for i, j, k in product((0, 1), repeat=3)
        ]
        differences = [
            sum(weight * (block[*(node + offset)] - block[*(node - offset)]) for weight, node in corners)
            for offset in np.eye(3, dtype=int)
        ]
        return jnp.stack(differences) / 2

    return lax.map(compute_gradient, positions, batch_size=get_chunk_length(len(positions)))
