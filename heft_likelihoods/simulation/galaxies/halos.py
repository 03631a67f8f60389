"""Catalogues of host halos in a periodic box, and their virial radii and velocities."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import compute_expansion_rate
from heft_likelihoods.cosmology.parameters import Cosmology

CRITICAL_DENSITY = 2.77536627e11  # today, in (M_sun/h) / (Mpc/h)³
GRAVITATIONAL_CONSTANT = 4.30091727e-9  # Newton's constant, in Mpc (km/s)² / M_sun
MIN_HALO_PARTICLE_COUNT = 20
"""The minimum number of particles in a halo."""

COLUMNS = ("mass", "position", "velocity", "concentration")

_compute_expansion_rate = compile_function(compute_expansion_rate, call_count="few")


@dataclass(frozen=True, eq=False)
class Epoch:
    """A periodic box at one redshift."""

    cosmology: Cosmology
    box: float  # Mpc/h
    z: float

    @cached_property
    def hubble(self) -> float:
        """H(z), in km/s per Mpc/h."""
        return 100 * float(_compute_expansion_rate(self.cosmology, self.z))

    @property
    def density(self) -> float:
        """The mean comoving density of cold matter, in (M_sun/h) / (Mpc/h)³."""
        return CRITICAL_DENSITY * float(self.cosmology.omega_cb)

    @property
    def virial_overdensity(self) -> float:
        """A virialised halo's density over the mean (Bryan & Norman 1998, arXiv:astro-ph/9710107)."""
        omega_cb_z = float(self.cosmology.omega_cb) * (1 + self.z) ** 3 * (100 / self.hubble) ** 2
        return (18 * np.pi**2 + 82 * (omega_cb_z - 1) - 39 * (omega_cb_z - 1) ** 2) / omega_cb_z

    def compute_virial_radius(self, mass: ArrayLike) -> NDArray:
        """Compute the comoving virial radius in Mpc/h, for a virial `mass` in M_sun/h."""
        return np.cbrt(np.divide(mass, 4 * np.pi / 3 * self.virial_overdensity * self.density))

    def compute_virial_velocity(self, mass: NDArray) -> NDArray:
        """Compute the circular velocity at the virial radius in km/s, for a virial `mass` in M_sun/h."""
        return np.sqrt(GRAVITATIONAL_CONSTANT * mass * (1 + self.z) / self.compute_virial_radius(mass))


@dataclass(frozen=True, eq=False)
class Halos:
    """A catalogue of host halos, without subhalos."""

    epoch: Epoch
    mass: NDArray  # M_sun/h
    position: NDArray  # (halo, 3), comoving Mpc/h, within the box
    velocity: NDArray  # (halo, 3), peculiar, km/s
    concentration: NDArray  # measured; only its rank at fixed mass is used, for assembly bias

    def __len__(self) -> int:
        return len(self.mass)

    def select_above_mass(self, min_mass: float) -> "Halos":
        """Select the halos of at least `min_mass` in M_sun/h."""
        return replace(self, **{name: getattr(self, name)[self.mass >= min_mass] for name in COLUMNS})


def compute_particle_mass(omega_cb: float, box: float, particles: int) -> float:
    """Compute the particle mass in M_sun/h, for `particles`³ particles in a box of side `box` in Mpc/h."""
    return CRITICAL_DENSITY * omega_cb * (box / particles) ** 3


def wrap_positions(positions: ArrayLike, box: float) -> NDArray:
    """Wrap `positions` into [0, box), as float64."""
    wrapped_positions = np.asarray(positions, float) % box
    # The remainder of a tiny negative number rounds up to `box`.
    wrapped_positions[wrapped_positions == box] = 0
    return wrapped_positions
