"""Galaxies in Gaussian clumps with analytic spectra, and survey geometries for them."""

import numpy as np
from scipy.integrate import cumulative_trapezoid

MEAN_MEMBER_COUNT, CLUMP_RADIUS = 8, 2.0  # mean galaxy count per clump, and the clump's standard deviation in Mpc/h
_Z = np.linspace(0, 1, 2001)
_CHI = 2997.92458 * cumulative_trapezoid((0.31 * (1 + _Z) ** 3 + 0.69) ** -0.5, _Z, initial=0)


def sample_clumps(rng, clump_count, box):
    """Sample the galaxy positions of `clump_count` clumps in a periodic box."""
    centres = np.repeat(rng.uniform(0, box, (clump_count, 3)), rng.poisson(MEAN_MEMBER_COUNT, clump_count), axis=0)
    return (centres + rng.normal(0, CLUMP_RADIUS, centres.shape)) % box


def convert_to_sky_coordinates(positions):
    """Convert positions in Mpc/h to RA, Dec and z, for Ω_m = 0.31."""
    x, y, z = positions.T
    chi = np.linalg.norm(positions, axis=1)
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arcsin(z / chi)), np.interp(chi, _CHI, _Z)


def sample_cone(rng, point_count, min_distance=300, max_distance=500):
    """Sample RA, Dec and z uniformly in a wedge of `CONE_AREA` square degrees, and return them with its volume."""
    chi = np.cbrt(rng.uniform(min_distance**3, max_distance**3, point_count))
    columns = rng.uniform(-20, 20, point_count) % 360, np.degrees(np.arcsin(rng.uniform(0, 0.5, point_count)))
    return (*columns, np.interp(chi, _CHI, _Z)), np.radians(40) * 0.5 * (max_distance**3 - min_distance**3) / 3


CONE_AREA = 40 * np.degrees(0.5)
