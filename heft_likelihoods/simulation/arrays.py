"""Validation of arrays from external N-body codes."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.initial import Spectrum
from heft_likelihoods.simulation.mesh import transform_to_modes
from heft_likelihoods.simulation.shells import Shells

_MAX_SHELL_COUNT = 12  # enough modes for a 2% test, on scales that smoothing doesn't affect
_MIN_MESH_SIZE = 8
_POWER_TOLERANCE = 0.02  # relative, in addition to sample variance
_MAX_DEVIATION_SIGMAS = 5


def validate_positions(positions: ArrayLike, name: str) -> Array:
    """Validate that `positions` is finite with shape (particle_count, 3), and return it as float32."""
    array = np.asarray(positions, np.float32)
    if array.shape[1:] != (3,) or not array.size:
        raise InputError(f"{name} must have shape (particles, 3); found {array.shape}.")
    if not np.isfinite(array).all():
        raise InputError(f"{name}: particle {np.argwhere(~np.isfinite(array))[0, 0]} is not finite.")
    return jnp.asarray(array)


def validate_linear_field(field: ArrayLike, box: float, spectrum: Spectrum) -> Array:
    """Validate that `field` is a realisation of `spectrum`, and return its Fourier modes.

    A mismatch in power would bias the control variates.
    """
    array = np.asarray(field, np.float32)
    if not 0 < box < np.inf:
        raise InputError(f"box = {box:g} must be a positive length in Mpc/h.")
    if array.ndim != 3 or len(set(array.shape)) > 1 or len(array) < _MIN_MESH_SIZE:
        raise InputError(
            f"linear_field must be a cube with at least {_MIN_MESH_SIZE} nodes per axis; got {array.shape}."
        )
    if not np.isfinite(array).all():
        raise InputError(f"linear_field{np.argwhere(~np.isfinite(array))[0].tolist()} is not finite.")
    modes = transform_to_modes(jnp.asarray(array)).at[0, 0, 0].set(0)
    shells = Shells(box, len(array), min(_MAX_SHELL_COUNT, len(array) // 4))
    measured_power = shells.compute_spectra(shells.select_modes(modes[None]))[0, 0]
    power_ratio = np.average(measured_power / spectrum(shells.k), weights=shells.mode_counts)
    if not abs(power_ratio - 1) < _POWER_TOLERANCE + _MAX_DEVIATION_SIGMAS * np.sqrt(2 / shells.mode_counts.sum()):
        raise InputError(
            f"linear_field has {power_ratio:.3g} times the power of its linear spectrum. Give both at the snapshot's "
            "redshift, with lengths in Mpc/h."
        )
    return modes
