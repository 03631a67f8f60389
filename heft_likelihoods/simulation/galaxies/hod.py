"""The nine-parameter halo occupation distribution of SimBIG (Hahn et al., arXiv:2211.00660)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import erf

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.halos import Epoch, Halos, wrap_positions
from heft_likelihoods.simulation.galaxies.nfw import (
    compute_enclosing_radius,
    compute_mean_concentration,
    compute_velocity_dispersion,
)

_MASS_BIN_WIDTH = 0.05  # dex, within which concentrations are ranked
_MAX_SATELLITE_COUNT = 1e8


@dataclass(frozen=True)
class HOD:
    """The five parameters of Zheng et al. (2007), with masses in M_sun/h. The other four default to no effect."""

    logMmin: float
    sigma_logM: float
    logM0: float
    logM1: float
    alpha: float
    A_bias: float = 0.0  # assembly bias, from −1 to 1: the preference for the more concentrated half of the halos
    eta_conc: float = 1.0  # the satellites' concentration over the halo's
    eta_cen: float = 0.0  # the centrals' velocity dispersion along an axis, over the virial velocity
    eta_sat: float = 1.0  # the satellites' velocity dispersion over that of equilibrium

    def compute_mean_occupation(self, mass: NDArray) -> tuple[NDArray, NDArray]:
        """Compute the mean numbers of centrals and of satellites in halos of `mass` in M_sun/h."""
        mean_centrals = (1 + erf((np.log10(mass) - self.logMmin) / self.sigma_logM)) / 2
        excess = np.maximum(mass - 10**self.logM0, 0) / 10**self.logM1
        return mean_centrals, np.where(excess > 0, mean_centrals * excess**self.alpha, 0)


@dataclass(frozen=True, eq=False)
class Galaxies:
    """Galaxies in a periodic box: centrals, then satellites."""

    epoch: Epoch
    position: NDArray  # (galaxy, 3), comoving Mpc/h, within the box
    velocity: NDArray  # (galaxy, 3), peculiar, km/s
    host_indices: NDArray  # the index of each galaxy's halo
    central_count: int

    def compute_redshift_space_positions(self, axis: int = 2) -> NDArray:
        """Compute the redshift-space positions in Mpc/h, for a plane-parallel line of sight along `axis`."""
        shift = self.velocity * np.eye(3)[axis] * (1 + self.epoch.z) / self.epoch.hubble
        return wrap_positions(self.position + shift, self.epoch.box)


def populate_halos(halos: Halos, hod: HOD, rng: np.random.Generator) -> Galaxies:
    """Sample galaxies in `halos`. As in SimBIG, satellite profiles use the mean concentration at the halo's mass."""
    mean_centrals, mean_satellites = hod.compute_mean_occupation(halos.mass)
    if not (expected_count := mean_satellites.sum()) < _MAX_SATELLITE_COUNT:
        raise InputError(
            f"{hod} gives {expected_count:.3g} satellites, more than {_MAX_SATELLITE_COUNT:g}. Increase logM1."
        )
    # Decorated HOD (Hearin et al. 2016, arXiv:1512.03050): A_bias times the largest allowed change in each mean.
    assembly_bias = hod.A_bias * _compute_concentration_signs(halos, rng)
    central_probability = mean_centrals + assembly_bias * np.minimum(mean_centrals, 1 - mean_centrals)
    central_hosts = np.flatnonzero(rng.random(len(halos)) < central_probability)
    satellite_hosts = np.repeat(np.arange(len(halos)), rng.poisson(mean_satellites * (1 + assembly_bias)))

    concentration = compute_mean_concentration(halos.mass[satellite_hosts], halos.epoch.z)
    radius = compute_enclosing_radius(rng.random(len(satellite_hosts)), hod.eta_conc * concentration)
    sigma_v = hod.eta_sat * compute_velocity_dispersion(radius, concentration, hod.eta_conc * concentration)

    host_indices = np.append(central_hosts, satellite_hosts)
    host_mass = halos.mass[host_indices]
    radius = np.append(np.zeros(len(central_hosts)), radius) * halos.epoch.compute_virial_radius(host_mass)
    virial_velocity = halos.epoch.compute_virial_velocity(host_mass)
    sigma_v = np.append(np.full(len(central_hosts), hod.eta_cen), sigma_v) * virial_velocity
    direction, velocity_noise = rng.normal(size=(2, len(host_indices), 3))
    position = halos.position[host_indices] + direction * (radius / np.linalg.norm(direction, axis=1))[:, None]
    velocity = halos.velocity[host_indices] + sigma_v[:, None] * velocity_noise
    return Galaxies(halos.epoch, wrap_positions(position, halos.epoch.box), velocity, host_indices, len(central_hosts))


def _compute_concentration_signs(halos: Halos, rng: np.random.Generator) -> NDArray:
    """Compute the sign of each halo's concentration rank relative to the median of its mass bin: −1, 0 or 1."""
    bins = np.floor(np.log10(halos.mass) / _MASS_BIN_WIDTH)
    permutation = rng.permutation(len(halos))  # so that ties don't follow the catalogue's order
    order = permutation[np.lexsort((halos.concentration[permutation], bins[permutation]))]
    _, bin_starts, bin_counts = np.unique(bins[order], return_index=True, return_counts=True)
    signs = np.empty(len(halos))
    signs[order] = np.sign(np.arange(len(halos)) - np.repeat(bin_starts + (bin_counts - 1) / 2, bin_counts))
    return signs
