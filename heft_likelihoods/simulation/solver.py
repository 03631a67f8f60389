"""The particle-mesh solver: from white noise to the positions and velocities of cold matter."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, cycle

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.simulation.gravity import MESH_SHIFTS, compute_acceleration, compute_softening
from heft_likelihoods.simulation.growth import Growth, Step
from heft_likelihoods.simulation.initial import compute_lpt_displacements, linear_modes
from heft_likelihoods.simulation.linear import LinearSpectra
from heft_likelihoods.simulation.mesh import build_lattice, compute_table_wavenumbers

__all__ = ["Snapshot", "evolve"]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Particles at one redshift, in the order of their initial lattice sites.

    Attributes:
        z: Redshift.
        positions: Comoving positions in Mpc/h, shape (particle_count, 3). They aren't wrapped into the box.
        velocities: Peculiar velocities in km/s, shape (particle_count, 3).
    """

    z: float
    positions: Array
    velocities: Array


def evolve(
    linear: LinearSpectra,
    noise: Array,
    box: float,
    z: Sequence[float],
    *,
    mesh: int,
    steps: int,
    order: int = 3,
    z_start: float = 12.0,
    on_step: Callable[[], object] = lambda: None,
) -> Iterator[Snapshot]:
    """Run a particle-mesh simulation.

    Neutrinos source the force as in linear theory, in phase with the cold matter. The initial field is the linear
    field at the last output, rescaled with the solver's linear growth.

    Args:
        linear: Linear spectra and cosmology.
        noise: Modes from `white_noise`. There is one particle for each node of its mesh.
        box: Side length of the periodic box in Mpc/h.
        z: Output redshifts.
        mesh: Force mesh cells per dimension.
        steps: Minimum number of time steps to the last output.
        order: LPT order of the initial conditions: 1, 2 or 3.
        z_start: Redshift of the initial conditions.
        on_step: Callback invoked after each time step.

    Yields:
        A snapshot at each output, in order of decreasing redshift.
    """
    output_redshifts, growth = sorted(z, reverse=True), Growth(linear.cosmology)
    schedule, start = growth.build_step_schedule([z_start, *output_redshifts], steps), growth.compute_factor(z_start)

    def compute_initial_spectrum(k: NDArray) -> NDArray:
        linear_growth = _compute_linear_growth(linear, start, list(chain(*schedule)), k)
        return linear.cold(output_redshifts[-1], k) / linear_growth**2

    second_order = -7 / 3 * np.array(growth.compute_second_order(start))
    factors = np.array([[start, 1], second_order, [start**3, 3 * start**2]], np.float32)[:order]
    positions, velocities = _compute_initial_state(linear_modes(noise, box, compute_initial_spectrum), box, factors)
    k, nyquist = compute_table_wavenumbers(mesh, box).clip(min=2 * np.pi / box), np.array([np.pi * len(noise) / box])
    shifts = cycle(MESH_SHIFTS)
    for redshift, interval_steps in zip(output_redshifts, schedule, strict=True):
        for step in interval_steps:
            variance = (nyquist**3 * linear.cold(step.z, nyquist)).item() / (2 * np.pi**2)
            softening = compute_softening(mesh, len(noise), variance)
            strength = (softening * _compute_force_ratio(linear, step.z, k)).astype(np.float32)
            positions, velocities = jax.block_until_ready(
                _advance_particles(positions, velocities, box, mesh, strength, next(shifts), step)
            )
            on_step()
        # The next step donates the buffers of `positions` and `velocities`, so yield copies.
        yield Snapshot(redshift, positions.copy(), velocities * growth.compute_velocity_scale(redshift))


def _compute_force_ratio(linear: LinearSpectra, z: float, k: NDArray) -> NDArray:
    """Compute δρ_m / δρ_cb, the factor by which neutrinos enhance the force."""
    return float(linear.cosmology.omega_m / linear.cosmology.omega_cb) * linear.compute_total_to_cold_ratio(z, k)


def _compute_linear_growth(linear: LinearSpectra, start: float, steps: Sequence[Step], k: NDArray) -> NDArray:
    """Compute the amplitude of a linear mode after `steps`, starting from the growth factor `start`."""
    amplitude, velocity = np.full_like(k, start), np.ones_like(k)
    for step in steps:
        amplitude = amplitude + velocity * step.length / 2
        velocity = step.velocity_weight * velocity + step.kick * _compute_force_ratio(linear, step.z, k) * amplitude
        amplitude = amplitude + velocity * step.length / 2
    return amplitude


@jax.jit
def _compute_initial_state(modes: Array, box: float, factors: NDArray) -> tuple[Array, Array]:
    """Compute x and dx/dD. Row n of `factors` is the growth factor of order n + 1 and its derivative in D."""
    positions, velocities = build_lattice(len(modes), box), jnp.zeros((), jnp.float32)
    for (factor, slope), psi in zip(factors, compute_lpt_displacements(modes, box, len(factors)), strict=True):
        positions, velocities = positions + factor * psi, velocities + slope * psi
    return positions, velocities


@partial(jax.jit, static_argnames="mesh", donate_argnames=("positions", "velocities"))
def _advance_particles(
    positions: Array, velocities: Array, box: float, mesh: int, strength: NDArray, shift: float, step: Step
) -> tuple[Array, Array]:
    """Apply one drift-kick-drift step."""
    positions += step.length / 2 * velocities
    acceleration = compute_acceleration(positions, box, mesh, strength, shift)
    velocities = step.velocity_weight * velocities + step.kick * acceleration
    return positions + step.length / 2 * velocities, velocities
