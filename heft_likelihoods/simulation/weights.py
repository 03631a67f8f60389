"""The Lagrangian fields by which particles are weighted."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.fft import next_fast_len

from heft_likelihoods.simulation.initial import compute_deformation_tensor
from heft_likelihoods.simulation.mesh import (
    compute_squared_norm,
    compute_table_wavenumbers,
    compute_wavevectors,
    expand_radial_table,
    resize_modes,
    to_field,
    transform_to_modes,
)

WEIGHTED_FIELDS = ("cb", "delta", "delta2", "s2", "delta3", "nabla2")
"""The fields that are painted, in the order of `cosmology.power_spectra.FIELDS`."""

DEFAULT_CUTOFF = 1.5
"""The default k, in h/Mpc, at which the filter reaches zero."""

PASSBAND_FRACTION = 0.75
"""The fraction of the cutoff up to which the filter is exactly 1."""

_MAX_NYQUIST_FRACTION = 15 / 16


def compute_filter_window(k: NDArray, cutoff: float) -> NDArray:
    """Compute the linear field's filter: 1 up to `PASSBAND_FRACTION` × `cutoff`, then a squared cosine down to 0."""
    return np.cos(np.pi / 2 * np.clip((k / cutoff - PASSBAND_FRACTION) / (1 - PASSBAND_FRACTION), 0, 1)) ** 2


def format_filter_name(cutoff: float) -> str:
    """Format the description of the filter that suite files record."""
    return f"cosine taper from {PASSBAND_FRACTION * cutoff:g} to {cutoff:g} h/Mpc"


def compute_max_cutoff(box: float, size: int) -> float:
    """Compute the largest cutoff, in h/Mpc, for which quadratic fields don't alias onto large scales."""
    return _MAX_NYQUIST_FRACTION * np.pi * size / box


def compute_field_mesh_size(box: float, particles: int, cutoff: float) -> int:
    """Compute the mesh size for the weights: `particles`, or a larger size if that can't resolve `cutoff`."""
    min_size = cutoff / compute_max_cutoff(box, 1) * (1 - 1e-9)
    return particles if particles >= min_size else 2 * next_fast_len(int(np.ceil(min_size / 2)), real=True)


def filter_modes(modes: Array, box: float, size: int, cutoff: float) -> Array:
    """Filter `modes` at `cutoff`, and resize them to a mesh of `size`."""
    return _apply_window(modes, size, compute_filter_window(compute_table_wavenumbers(size, box), cutoff))


@partial(jax.jit, static_argnames="particles")
def compute_lagrangian_weights(modes: Array, box: float, particles: int) -> Array:
    """Compute 1, δ, δ² − σ², s² − 2σ²/3, δ³ − 3σ²δ and ∇²δ at the lattice sites, shape (particles³, 6).

    `modes` are those of the filtered linear δ, and σ² is its variance. If their mesh is finer than the lattice, each
    field is truncated to the lattice's modes to avoid aliasing.
    """
    tensor = compute_deformation_tensor(modes)
    delta = tensor[0, 0] + tensor[1, 1] + tensor[2, 2]
    variance = (delta**2).mean()
    tidal_square = sum(component**2 for component in tensor.values()) - delta**2 / 3
    laplacian = to_field(-compute_squared_norm(compute_wavevectors(len(modes), box)) * modes)
    fields = [delta, delta**2 - variance, tidal_square - 2 / 3 * variance, delta**3 - 3 * variance * delta, laplacian]
    if len(modes) != particles:
        fields = [to_field(resize_modes(transform_to_modes(field), particles)) for field in fields]
    return jnp.stack([jnp.ones_like(fields[0]), *fields], axis=-1).reshape(-1, len(WEIGHTED_FIELDS))


@partial(jax.jit, static_argnames="size")
def _apply_window(modes: Array, size: int, window: NDArray) -> Array:
    return resize_modes(modes, size) * expand_radial_table(window, size)
