"""Periodic meshes: Fourier modes and mass assignment.

A field's `modes` are rfftn(field) / size³, so that P = V |mode|² on any mesh. Node (i, j, k) of a mesh lies at
(i, j, k) × box / size. Meshes and particles are float32. The assignment kernel is a B-spline over `order` nodes per
axis: 2 is cloud-in-cell, and 4 is the piecewise cubic spline.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from heft_likelihoods.cosmology.parameters import Scalar

__all__ = ["to_field", "transform_to_modes"]

_CPU_CHUNK_LENGTH = 2048  # particles; small enough for the CPU cache
_ACCELERATOR_CHUNK_LENGTH = 2**21


def compute_mode_numbers(size: int) -> tuple[Array, Array, Array]:
    """Compute k / k_fundamental along each axis, shaped to broadcast over the modes of a mesh."""
    signed_numbers = (jnp.arange(size, dtype=jnp.int32) + size // 2) % size - size // 2
    return (
        signed_numbers[:, None, None],
        signed_numbers[None, :, None],
        jnp.arange(size // 2 + 1, dtype=jnp.int32)[None, None, :],
    )


def compute_wavevectors(size: int, box: float) -> list[Array]:
    """Compute the components of k, shaped to broadcast over the modes of a mesh."""
    return [n.astype(jnp.float32) * (2 * np.pi / box) for n in compute_mode_numbers(size)]


def compute_squared_norm(components: list[Array] | tuple[Array, ...]) -> Array:
    """Compute the sum of the squares of three `components`."""
    x, y, z = components
    return x**2 + y**2 + z**2


def invert_nonzero(values: Array) -> Array:
    """Compute 1 / `values`, with zero where `values` is zero."""
    return jnp.where(values == 0, 0, 1 / values)


def compute_table_wavenumbers(size: int, box: float) -> NDArray:
    """Compute |k| for every integer squared mode number: the nodes of the tables of `expand_radial_table`."""
    return 2 * np.pi / box * np.sqrt(np.arange(3 * (size // 2) ** 2 + 1))


def expand_radial_table(table: Array | NDArray, size: int) -> Array:
    """Evaluate a function of |k|, tabulated at `compute_table_wavenumbers`, at every mode of a mesh."""
    squared_mode_numbers = compute_squared_norm(compute_mode_numbers(size))
    return jnp.asarray(table, jnp.float32).at[squared_mode_numbers].get(mode="promise_in_bounds")


def transform_to_modes(field: Array) -> Array:
    """Transform a real field of shape (..., size, size, size) to its Fourier modes, rfftn(field) / size³."""
    return jnp.fft.rfftn(field, axes=(-3, -2, -1), norm="forward")


def to_field(modes: Array) -> Array:
    """Transform Fourier modes of shape (..., size, size, size // 2 + 1) to a real field."""
    return jnp.fft.irfftn(modes, (modes.shape[-2],) * 3, (-3, -2, -1), norm="forward")


def build_nyquist_mask(size: int) -> Array:
    """Build the mask of the modes off the Nyquist planes, which have well-defined derivatives."""
    x, y, z = (2 * abs(n) < size for n in compute_mode_numbers(size))
    return x & y & z


def resize_modes(modes: Array, size: int) -> Array:
    """Truncate or zero-pad `modes` to a mesh of `size`, dropping the Nyquist planes of the smaller mesh."""
    if len(modes) == size:
        return modes * build_nyquist_mask(size)
    max_mode_number = (min(size, len(modes)) - 1) // 2
    common_numbers = np.arange(-max_mode_number, max_mode_number + 1)
    index = common_numbers[:, None], common_numbers, slice(max_mode_number + 1)
    return jnp.zeros((size, size, size // 2 + 1), modes.dtype).at[index].set(modes[index])


def build_lattice(size: int, box: float) -> Array:
    """Build the node positions, shape (size³, 3), in the order of a flattened field."""
    return jnp.indices((size,) * 3, jnp.float32).reshape(3, -1).T * (box / size)


def compute_assignment_window(size: int, order: int = 2) -> Array:
    """Compute the Fourier transform of the assignment kernel at each mode."""
    x, y, z = (jnp.sinc(n.astype(jnp.float32) / size) ** order for n in compute_mode_numbers(size))
    return x * y * z


def get_chunk_length(particle_count: int) -> int:
    """Return the number of particles to process at once on the default backend."""
    return min(particle_count, _CPU_CHUNK_LENGTH if jax.default_backend() == "cpu" else _ACCELERATOR_CHUNK_LENGTH)


def compute_assignment_stencil(
    positions: Array, box: float, size: int, shift: Scalar, order: int = 2
) -> tuple[Array, Array]:
    """Compute the first node of each particle's stencil, and its weights on each axis, shape (..., 3, order).

    Particles are first offset by `shift` cells along every axis.
    """
    cells = positions * (size / box) + shift
    cell_floor = jnp.floor(cells)
    t = cells - cell_floor
    s = 1 - t
    weights = {2: [s, t], 4: [s**3 / 6, 2 / 3 - t**2 * (1 - t / 2), 2 / 3 - s**2 * (1 - s / 2), t**3 / 6]}[order]
    return (cell_floor.astype(jnp.int32) - (order // 2 - 1)) % size, jnp.stack(weights, axis=-1)


def paint_particles(
    positions: Array, box: float, size: int, weights: Array | None = None, shift: Scalar = 0.0, order: int = 2
) -> Array:
    """Assign weighted particles to a periodic mesh.

    Args:
        positions: Shape (particle_count, 3). They may lie outside the box.
        box: Side length of the box, in the units of `positions`.
        size: Mesh nodes per dimension.
        weights: Shape (particle_count, ...). The default is 1 for each particle.
        shift: Offset of the particles along each axis, in cells.
        order: Order of the assignment kernel, 2 or 4.

    Returns:
        Summed weights, shape (size, size, size, ...).
    """
    particle_count, channel_shape = len(positions), () if weights is None else weights.shape[1:]
    chunk_size = get_chunk_length(particle_count)
    dimension_numbers = lax.ScatterDimensionNumbers(tuple(range(1, 4 + len(channel_shape))), (), (0, 1, 2))

    def add_chunk(chunk_index: Array, mesh: Array) -> Array:
        # The last chunk overlaps the previous one, and its duplicated particles get zero weight.
        start = jnp.minimum(chunk_index * chunk_size, particle_count - chunk_size)
        first_nodes, axis_weights = compute_assignment_stencil(
            lax.dynamic_slice_in_dim(positions, start, chunk_size), box, size, shift, order
        )
        if particle_count % chunk_size:
            is_new_particle = start + jnp.arange(chunk_size) >= chunk_index * chunk_size
            axis_weights = axis_weights.at[:, 0].multiply(is_new_particle[:, None])
        stencils = (
            axis_weights[:, 0, :, None, None] * axis_weights[:, 1, None, :, None] * axis_weights[:, 2, None, None, :]
        )
        if weights is not None:
            outer_product = partial(jnp.tensordot, axes=0, precision="highest")
            stencils = jax.vmap(outer_product)(stencils, lax.dynamic_slice_in_dim(weights, start, chunk_size))
        return lax.scatter_add(mesh, first_nodes, stencils, dimension_numbers, mode="promise_in_bounds")

    # With padding on each axis a stencil is one contiguous block, which scatters much faster than single nodes.
    padding = order - 1
    empty_mesh = jnp.zeros((size + padding,) * 3 + channel_shape, jnp.float32)
    mesh = lax.fori_loop(0, -(-particle_count // chunk_size), add_chunk, empty_mesh)
    mesh = mesh.at[:padding].add(mesh[size:])
    mesh = mesh.at[:, :padding].add(mesh[:, size:])
    return mesh.at[:, :, :padding].add(mesh[:, :, size:])[:size, :size, :size]


@partial(jax.jit, static_argnames=("size", "order"))
def compute_interlaced_modes(
    positions: Array, box: float, size: int, weights: Array | None = None, order: int = 2
) -> Array:
    """Compute the mean over particles of weight × exp(−i k·x), shape (..., size, size, size // 2 + 1).

    Two meshes half a cell apart cancel the odd aliases (Sefusatti et al. 2016), and the assignment window is
    deconvolved. The arguments are those of `paint_particles`.
    """

    def add_shifted_mesh(total: Array, shift: Array) -> tuple[Array, None]:
        mesh = jnp.moveaxis(paint_particles(positions, box, size, weights, shift, order), (0, 1, 2), (-3, -2, -1))
        x, y, z = (jnp.exp(1j * k * shift) for k in compute_wavevectors(size, size))
        return total + jnp.fft.rfftn(mesh, axes=(-3, -2, -1)) * (x * y * z), None

    # Neither shift puts a particle lattice on the nodes, where the cloud-in-cell kernel isn't differentiable.
    channel_shape = () if weights is None else weights.shape[1:]
    initial_total = jnp.zeros((*channel_shape, size, size, size // 2 + 1), jnp.complex64)
    total = lax.scan(add_shifted_mesh, initial_total, jnp.array([0.25, 0.75], jnp.float32))[0]
    return total / (2.0 * len(positions) * compute_assignment_window(size, order))
