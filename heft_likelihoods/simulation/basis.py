"""Measurement of HEFT basis spectra from the particles of the built-in solver or of an external N-body code."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.simulation.arrays import validate_linear_field, validate_positions
from heft_likelihoods.simulation.control_variates import Estimate, Surrogate, apply_control_variates, compute_beta
from heft_likelihoods.simulation.initial import compute_zeldovich_displacement
from heft_likelihoods.simulation.mesh import build_lattice, compute_interlaced_modes, resize_modes
from heft_likelihoods.simulation.shells import Shells
from heft_likelihoods.simulation.weights import (
    DEFAULT_CUTOFF,
    compute_field_mesh_size,
    compute_lagrangian_weights,
    compute_max_cutoff,
    filter_modes,
)

__all__ = ["LinearSpectraFunction", "measure_basis"]

LinearSpectraFunction = Callable[[NDArray], NDArray]
"""Maps k to the linear spectra of total matter and cb, shape (2, k_count), or (k_count,) without neutrinos."""

_MAX_MISALIGNMENT = 0.2  # in lattice spacings
_MIN_CORRELATION = 0.5  # between the measured and the Zel'dovich displacements
_MIN_GROWTH_RATIO, _MAX_GROWTH_RATIO = 0.6, 1.2  # of the measured to the Zel'dovich displacements


def measure_basis(
    positions: ArrayLike,
    linear_field: ArrayLike,
    box: float,
    linear: LinearSpectraFunction,
    cutoff: float = DEFAULT_CUTOFF,
) -> Estimate:
    """Measure the basis spectra of `FIELDS` in one snapshot of any N-body code.

    Args:
        positions: Shape (n³, 3), in Mpc/h, sorted by initial lattice site with the last axis fastest.
        linear_field: Linear δ_cb at the snapshot's redshift, shape (m, m, m), with node [0, 0, 0] at the first
            particle's lattice site.
        box: Side length of the periodic box in Mpc/h.
        linear: Expected spectra of the linear field at the snapshot's redshift.
        cutoff: Wavenumber in h/Mpc at which the filter of the linear field reaches zero.

    Returns:
        Spectra and errors with and without control variates, each of shape (pair_count, k_count).

    Raises:
        InputError: The arrays are inconsistent in order, sign, units, alignment or redshift.
    """
    positions = validate_positions(positions, "positions")
    size = round(len(positions) ** (1 / 3))
    if size**3 != len(positions):
        raise InputError(f"positions: {len(positions)} particles don't form a cubic lattice. Give every particle.")
    modes = validate_linear_field(linear_field, box, lambda k: _evaluate_linear_spectra(linear, k)[1])
    if cutoff > (max_cutoff := compute_max_cutoff(box, len(modes))):
        raise InputError(
            f"linear_field: a {len(modes)}³ mesh can't resolve cutoff = {cutoff:g} h/Mpc. Give a finer mesh, or "
            f"cutoff={np.floor(100 * max_cutoff) / 100:g} for the whole suite."
        )
    surrogate = Surrogate(box, size, cutoff)
    shells = surrogate.build_shells()
    aligned_positions = _align_with_lattice(positions, resize_modes(modes, size), box)
    spectra = compute_joint_spectra(aligned_positions, modes, surrogate, shells)
    return estimate_basis_spectra(spectra, surrogate, shells, linear)


def compute_joint_spectra(positions: Array, modes: Array, surrogate: Surrogate, shells: Shells) -> NDArray:
    """Compute the spectra, shape (12, 12, k_count), of the six simulated and then the six Zel'dovich fields."""
    box, size, cutoff = surrogate.box, surrogate.size, surrogate.requested_cutoff
    field_mesh_size = compute_field_mesh_size(box, size, cutoff)
    weights = compute_lagrangian_weights(filter_modes(modes, box, field_mesh_size, cutoff), box, size)
    simulated_modes = shells.select_modes(compute_interlaced_modes(positions, box, size, weights))
    del weights
    surrogate_modes = shells.select_modes(surrogate.compute_field_modes(modes))
    return shells.compute_spectra(np.concatenate([simulated_modes, surrogate_modes]))


def estimate_basis_spectra(
    spectra: NDArray, surrogate: Surrogate, shells: Shells, linear: LinearSpectraFunction
) -> Estimate:
    """Estimate the spectra of `FIELDS`, shape (pair_count, k_count), from the result of `compute_joint_spectra`.

    The total matter field is the cb field times the linear δ_m / δ_cb.
    """
    k = shells.k
    zeldovich_mean = surrogate.compute_mean_spectra(k, lambda k: _evaluate_linear_spectra(linear, k)[1])
    estimate = apply_control_variates(shells, spectra, zeldovich_mean, compute_beta(k))
    i, j = np.tril_indices(len(FIELDS))
    transfer = np.sqrt(np.divide(*_evaluate_linear_spectra(linear, k))) ** np.add(i == 0, j == 0, dtype=int)[:, None]
    # Total matter (field 0) is derived from cb, which is the first painted field.
    pairs = (i - 1).clip(min=0), (j - 1).clip(min=0)
    return Estimate(
        k=k,
        spectra=transfer * estimate.spectra[pairs],
        errors=transfer * estimate.errors[pairs],
        raw=transfer * estimate.raw[pairs],
        raw_errors=transfer * estimate.raw_errors[pairs],
    )


def _evaluate_linear_spectra(linear: LinearSpectraFunction, k: NDArray) -> NDArray:
    """Evaluate the spectra of total matter and cb, shape (2, k_count)."""
    return np.broadcast_to(linear(k), (2, len(k)))


def _align_with_lattice(positions: Array, modes: Array, box: float) -> Array:
    """Validate `positions` against the Zel'dovich displacements of `modes`, and subtract their lattice's offset."""
    displacements = (positions - build_lattice(len(modes), box) + box / 2) % box - box / 2
    offset, expected = displacements.mean(0), compute_zeldovich_displacement(modes, box)
    overlap = float(jnp.mean((displacements - offset) * expected))
    correlation = overlap / float(jnp.std(displacements - offset) * jnp.std(expected))
    if not correlation > _MIN_CORRELATION:
        raise InputError(
            f"positions: the displacements have a correlation of {correlation:.2f} with the linear field's, not about "
            "0.9. Check the particles' order, their units, and the field's sign and axes."
        )
    if not _MIN_GROWTH_RATIO < (growth_ratio := overlap / float(jnp.var(expected))) < _MAX_GROWTH_RATIO:
        raise InputError(
            f"positions: the displacements are {growth_ratio:.3g} times the linear field's. Scale that field, and its "
            "spectrum, to the snapshot's redshift."
        )
    # Estimate the shift as the vertex of a parabola through the overlaps at shifts of −1, 0 and +1 sites.
    expected_grid, actual_grid = (
        vectors.reshape(*[len(modes)] * 3, 3) for vectors in (expected, displacements - offset)
    )
    for axis in range(3):
        overlap_before, overlap_after = (
            float(jnp.mean(actual_grid * jnp.roll(expected_grid, shift, axis))) for shift in (1, -1)
        )
        if abs(overlap_after - overlap_before) > 2 * _MAX_MISALIGNMENT * (2 * overlap - overlap_before - overlap_after):
            raise InputError(
                f"linear_field is shifted from the particles' sites along axis {axis}. Sample it so that its node "
                "[0, 0, 0] lies at the first particle's site."
            )
    return positions - offset
