import jax
import numpy as np

from heft_likelihoods.simulation.gravity import MESH_SHIFTS, compute_acceleration, compute_softening
from heft_likelihoods.simulation.mesh import build_lattice

compute_acceleration_jit = jax.jit(compute_acceleration, static_argnums=2)


def test_plane_wave_acceleration_equals_displacement():
    """The relation is exact at any amplitude before shell crossing."""
    q, n = np.asarray(build_lattice(32, 100.0)), np.array([1, -1, 0])
    displacement = 3 * n * np.sin(2 * np.pi / 100 * q @ n)[:, None]
    softening = compute_softening(64, 32, 1.0)
    actual = np.mean(
        [compute_acceleration_jit(q + displacement, 100.0, 64, softening, shift) for shift in MESH_SHIFTS], axis=0
    )
    assert abs(np.vdot(actual, displacement) / np.vdot(displacement, displacement) - 1) < 0.003


def test_pair_force_is_newtonian_and_conserves_momentum():
    rng, radial_accelerations = np.random.default_rng(0), []
    for direction in rng.normal(size=(20, 3)):
        direction /= np.linalg.norm(direction)
        position = rng.uniform(0, 64, 3)
        positions = np.array([position, position + 7 * direction], "f4")
        accelerations = np.asarray(compute_acceleration_jit(positions, 64.0, 64, compute_softening(64, 64, 1.0)))
        assert abs(accelerations.sum(0)).max() < 1e-3 * abs(accelerations).max()
        radial_accelerations.append(accelerations[0] @ direction)
    # Half the mass of the box, minus the uniform background within the separation.
    assert abs(np.mean(radial_accelerations) / (64**3 / 2 / (4 * np.pi * 7**2) - 7 / 6) - 1) < 0.02
