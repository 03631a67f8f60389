from collections import namedtuple

import numpy as np
import pyccl
import pytest
from synthetic_halos import QUIJOTE, build_epoch

from heft_likelihoods.simulation.galaxies.halo_finders import FINDERS, find_fof_halos, find_overdensity_halos
from heft_likelihoods.simulation.galaxies.halos import compute_particle_mass
from heft_likelihoods.simulation.galaxies.nfw import compute_enclosing_radius
from heft_likelihoods.simulation.initial import white_noise
from heft_likelihoods.simulation.linear import linear_spectra, planck_with
from heft_likelihoods.simulation.solver import evolve

InjectedHalo = namedtuple("InjectedHalo", "centre particle_count concentration velocity")


def compute_separations(a, b, box):
    return np.linalg.norm((a - b + box / 2) % box - box / 2, axis=-1)


def test_fof_groups_match_brute_force():
    rng, box = np.random.default_rng(1), 20.0
    centres = np.vstack([[0, 0, 10], rng.uniform(0, box, (11, 3))])
    positions = centres[rng.integers(12, size=1000)] + rng.normal(0, 0.45, (1000, 3))
    velocities = rng.normal(0, 300, (1000, 3))
    is_linked = compute_separations(positions[:, None], positions, box) <= 0.2 * box / 10
    labels = np.arange(1000)
    while ((min_labels := np.where(is_linked, labels, 1000).min(axis=1)) != labels).any():
        labels = min_labels
    groups = [labels == label for label in np.unique(labels) if np.sum(labels == label) >= 20]

    halos = find_fof_halos(build_epoch(box), positions, velocities)
    assert len(halos) == len(groups) > 8
    np.testing.assert_allclose(halos.mass / compute_particle_mass(0.3175, box, 10), [group.sum() for group in groups])
    np.testing.assert_allclose(halos.velocity, [velocities[group].mean(axis=0) for group in groups])
    for centre, group in zip(halos.position, groups, strict=True):
        assert abs(((positions[group] - centre + box / 2) % box - box / 2).mean(axis=0)).max() < 1e-9


def test_overdensity_recovers_injected_halos_without_subhalos():
    rng, box, particle_count = np.random.default_rng(0), 32.0, 32**3
    injected_halos = [
        InjectedHalo(centre=[0.1, 31.9, 5], particle_count=4000, concentration=8.0, velocity=100),
        InjectedHalo(centre=[16, 16, 16], particle_count=1500, concentration=3.0, velocity=-200),
        InjectedHalo(centre=[17.2, 16, 16], particle_count=40, concentration=30.0, velocity=-200),
    ]
    member_positions, member_velocities = [], []
    for centre, member_count, concentration, velocity in injected_halos:
        mass_fractions = (np.arange(member_count) + 0.5) / member_count
        radii = np.cbrt(3 * member_count / (400 * np.pi)) * compute_enclosing_radius(mass_fractions, concentration)
        vectors = rng.normal(size=(member_count, 3))
        member_positions.append(centre + vectors * (radii / np.linalg.norm(vectors, axis=1))[:, None])
        member_velocities.append(np.full((member_count, 3), velocity))
    background_count = particle_count - sum(map(len, member_positions))
    positions = np.vstack([*member_positions, rng.uniform(0, box, (background_count, 3))]).astype(np.float32)

    velocities = np.vstack([*member_velocities, np.zeros((background_count, 3))])
    halos = find_overdensity_halos(build_epoch(box), positions, velocities)
    np.testing.assert_allclose(halos.mass / compute_particle_mass(0.3175, box, 32), [4000, 1540], rtol=0.02)
    assert compute_separations(halos.position, [injected_halos[0].centre, injected_halos[1].centre], box).max() < 0.15
    np.testing.assert_allclose(halos.concentration, [8, 3], rtol=0.15)
    np.testing.assert_allclose(halos.velocity[:, 0], [100, -200], rtol=0.02)


@pytest.mark.parametrize("finder", FINDERS.values())
def test_uniform_lattice_has_no_halos(finder):
    positions = np.indices((8, 8, 8), np.float32).reshape(3, -1).T
    halos = finder(build_epoch(8.0), positions, 0 * positions)
    assert len(halos) == 0 and halos.position.shape == halos.velocity.shape == (0, 3)


def test_mass_function_matches_tinker():
    box, linear = 100.0, linear_spectra(planck_with(QUIJOTE | {"mnu": 0.0}))
    (snapshot,) = evolve(linear, white_noise(1, 64, fixed=True), box, [0.5], mesh=128, steps=12)
    ccl = pyccl.Cosmology(
        Omega_c=0.2685, Omega_b=0.049, h=0.6711, n_s=0.9624, sigma8=0.834, transfer_function="eisenstein_hu"
    )
    for finder in FINDERS.values():
        halos = finder(build_epoch(box), snapshot.positions, snapshot.velocities)
        for min_log_mass in 12.9, 13.4:
            log_mass = np.linspace(min_log_mass, 16, 100)
            tinker = pyccl.halos.MassFuncTinker08(mass_def="200m")(ccl, 10**log_mass / 0.6711, 1 / 1.5)
            expected = np.trapezoid(tinker, log_mass) * (box / 0.6711) ** 3
            halo_count = len(halos.select_above_mass(10**min_log_mass))
            assert halo_count == pytest.approx(expected, abs=0.1 * expected + 2 * expected**0.5)
