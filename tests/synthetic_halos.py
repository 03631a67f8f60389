"""Synthetic halo catalogues, and their Rockstar text representation."""

import numpy as np

from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.simulation.galaxies.halos import Epoch, Halos

QUIJOTE = {"omegam": 0.3175, "omegab": 0.049, "h": 0.6711, "ns": 0.9624, "sigma8": 0.834}


def build_epoch(box, z=0.5, omegam=0.3175, h=0.6711):
    return Epoch(Cosmology(100 * h, 0.049 * h**2, (omegam - 0.049) * h**2, 2.13e-9, 0.9624, mnu=0.0), box, z)


def sample_halos(epoch, halo_count, log_mass=(13, 14.5), velocity_dispersion=300, seed=0):
    """Sample halos with uniform positions and log-uniform masses."""
    rng = np.random.default_rng(seed)
    mass, position = 10 ** rng.uniform(*log_mass, halo_count), rng.uniform(0, epoch.box, (halo_count, 3))
    velocity = rng.normal(0, velocity_dispersion, (halo_count, 3))
    return Halos(epoch, mass, position, velocity, rng.uniform(3, 9, halo_count))


def format_rockstar_catalogue(halos, parents=None, particles=1024):
    """Format `halos` as a Rockstar catalogue. `parents` adds the PID column of Rockstar's find_parents."""
    epoch, halo_count = halos.epoch, len(halos)
    omegam, radius = epoch.cosmology.omega_m, 1000 * epoch.compute_virial_radius(halos.mass)
    columns = [np.arange(halo_count), -np.ones(halo_count), halos.mass, *np.full((2, halo_count), 400), radius]
    columns += [
        radius / halos.concentration,
        np.full(halo_count, 100),
        *halos.position.T,
        *halos.velocity.T,
        np.zeros(halo_count),
    ]
    rows = np.transpose(columns if parents is None else [*columns, parents])
    return "\n".join(
        [
            "#ID DescID Mvir Vmax Vrms Rvir Rs Np X Y Z VX VY VZ Spin" + ("" if parents is None else " PID"),
            f"#a = {1 / (1 + epoch.z):f}",
            f"#Om = {omegam:f}; Ol = {1 - omegam:f}; h = {epoch.cosmology.h:f}",
            "#FOF linking length: 0.280000",
            f"#Particle mass: {2.77537e11 * omegam * (epoch.box / particles) ** 3:.5e} Msun/h",
            f"#Box size: {epoch.box:f} Mpc/h",
            "#Units: Radii in kpc / h (comoving)",
            *(" ".join(f"{value:.8g}" for value in row) for row in rows),
            "",
        ]
    )
