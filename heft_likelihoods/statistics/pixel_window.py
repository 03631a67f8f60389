"""The HEALPix pixel window, from the geometry of Górski et al. 2005."""

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

_SPLINE_NODE_COUNT = 64
_DIRECTION_COUNT = 16
_GAUSS_ORDER = 8


def compute_pixel_window(nside: int, ell: NDArray) -> NDArray:
    """Compute the rms Fourier transform of the pixels, each approximated by a flat parallelogram.

    Args:
        nside: The HEALPix resolution parameter.
        ell: The multipoles.

    Returns:
        The factor on a map's a_ℓm, with the shape of `ell`.
    """
    x = np.sqrt(ell * (ell + 1)) * np.pi / (4 * nside)
    nodes = np.linspace(0, max(x.max(), 1.0), _SPLINE_NODE_COUNT)
    edges, weights = _compute_pixel_edges()
    angle = (np.arange(_DIRECTION_COUNT) + 0.5) * np.pi / _DIRECTION_COUNT
    phase = edges @ [np.cos(angle), np.sin(angle)]  # (pixel, edge, direction)
    power = (np.sinc(nodes[:, None, None, None] * phase / (2 * np.pi)).prod(axis=2) ** 2).mean(axis=2) @ weights
    return CubicSpline(nodes, np.sqrt(power))(x)


def _compute_pixel_edges() -> tuple[NDArray, NDArray]:
    """Return the (east, north) edge vectors of typical pixels in units of π/(4 nside), and their sky fractions."""
    gauss_nodes, gauss_weights = np.polynomial.legendre.leggauss(_GAUSS_ORDER)
    sign = np.array([1, -1])
    # In the equatorial belt, cos θ is uniform on (0, 2/3).
    sin_theta = np.sqrt(1 - ((gauss_nodes + 1) / 3) ** 2)[:, None]
    belt_edges = np.stack([sin_theta * abs(sign), 8 / (3 * np.pi) * sign / sin_theta], axis=-1)
    # In a cap, cos θ = 1 − σ²/3, and a pixel is sheared by its longitude within the quadrant, from −1 to 1.
    sigma, shear = (values.reshape(-1, 1) for values in np.meshgrid((gauss_nodes + 1) / 2, gauss_nodes))
    sin_theta = np.sqrt(1 - (1 - sigma**2 / 3) ** 2)
    cap_edges = np.stack([sin_theta * (1 + shear * sign) / sigma, 8 / (3 * np.pi) * sigma * sign / sin_theta], axis=-1)
    cap_fractions = np.outer(gauss_weights, gauss_weights).ravel() * sigma.ravel() / 6
    return np.concatenate([belt_edges, cap_edges]), np.append(gauss_weights / 3, cap_fractions)
