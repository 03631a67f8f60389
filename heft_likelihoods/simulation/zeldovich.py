"""The ensemble mean of the basis spectra in the Zel'dovich approximation, to all orders in the displacement.

P_ab(k) = ∫d³q exp(i k·q) ⟨O_a(0) O_b(q) exp(i k·Δ)⟩, with Δ = ψ(q) − ψ(0). For Gaussian fields the last factor gives
exp(−⟨(k·Δ)²⟩/2) and shifts each field g by i⟨g k·Δ⟩; Wick's theorem does the rest. The tide is split into its five
components s_m about q, which are uncorrelated with each other.
"""

from functools import lru_cache
from math import comb, factorial

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from numpy.typing import NDArray
from scipy.special import roots_legendre, spherical_jn

from heft_likelihoods.simulation.initial import Spectrum
from heft_likelihoods.simulation.weights import WEIGHTED_FIELDS, compute_filter_window

_MAX_SEPARATION = 500.0  # Mpc/h; beyond it only linear terms matter, and those are added exactly
_TAPER_SCALE = 0.7 * _MAX_SEPARATION
_MAX_PHASE_STEP, _MAX_SPACING = 0.75, 2.0  # limits on cutoff × Δq, and on Δq in Mpc/h
_K_NODES_PER_RADIAN, _EXTRA_K_NODE_COUNT = 0.6, 100
_MULTIPOLE_COUNT = 28
_MU, _MU_WEIGHTS = (values[_MULTIPOLE_COUNT // 2 :] for values in leggauss(_MULTIPOLE_COUNT))

# Each field but s² is a normal-ordered power of (∇²)ⁿδ: name → (n, power).
_SCALAR_FIELDS = {"cb": (0, 0), "delta": (0, 1), "delta2": (0, 2), "delta3": (0, 3), "nabla2": (1, 1)}


def compute_zeldovich_spectra(k: NDArray, spectrum: Spectrum, cutoff: float) -> NDArray:
    """Compute the mean spectra of `WEIGHTED_FIELDS`, shape (field_count, field_count, k_count), in (Mpc/h)³.

    Args:
        k: Wavenumbers in h/Mpc.
        spectrum: Unfiltered linear spectrum.
        cutoff: Cutoff in h/Mpc of the filter, which applies to both weights and displacements.
    """
    q, nodes, weights, bessel = _build_radial_quadrature(cutoff)
    measure = weights * spectrum(nodes) * (compute_filter_window(nodes, cutoff) * nodes) ** 2 / (2 * np.pi**2)
    correlations = _Correlations(np.einsum("lqk,nk->lnq", bessel, measure * nodes ** np.arange(-2, 5)[:, None]))
    displacement_variance = measure @ nodes**-2 / 3
    linear = spectrum(k) * compute_filter_window(k, cutoff) ** 2

    spectra = np.empty((len(WEIGHTED_FIELDS), len(WEIGHTED_FIELDS), len(k)))
    for n, fourier_weights in enumerate(_build_fourier_weights(tuple(k), tuple(q))):
        asymptotic_damping = np.exp(-(k[n] ** 2) * displacement_variance)
        exponent = correlations.compute_displacement_correlation(k[n])
        damping = np.exp(exponent - k[n] ** 2 * displacement_variance)
        linear_kernels = {"cb": 1, "delta": 1, "nabla2": -(k[n] ** 2)}
        for i, j in zip(*np.tril_indices(len(WEIGHTED_FIELDS)), strict=True):
            a, b = WEIGHTED_FIELDS[i], WEIGHTED_FIELDS[j]
            integrand = damping * correlations.compute_moment(a, b, k[n])
            if a in linear_kernels and b in linear_kernels:
                linear_term = 1 + exponent if a == b == "cb" else correlations.compute_linear_term(a, b, k[n])
                integrand = integrand - asymptotic_damping * linear_term
            tree_level = asymptotic_damping * linear[n] * linear_kernels.get(a, 0) * linear_kernels.get(b, 0)
            spectra[i, j, n] = spectra[j, i, n] = tree_level + (fourier_weights * integrand).sum().real
    return spectra


class _Correlations:
    """Two-point functions of the linear fields, as arrays over (q, μ), where μ is the cosine between k and q."""

    def __init__(self, table: NDArray) -> None:
        self._table = table

    def get_xi(self, ell: int, power: int) -> NDArray:
        """Return ξ_ℓ(q) = ∫ d³k/(2π)³ P(k) k^power j_ℓ(kq)."""
        return self._table[ell, power + 2, :, None]

    def compute_displacement_correlation(self, k: float) -> NDArray:
        """Compute ⟨k·ψ(0) k·ψ(q)⟩."""
        return k**2 * ((self.get_xi(0, -2) + self.get_xi(2, -2)) / 3 - _MU**2 * self.get_xi(2, -2))

    def compute_linear_term(self, a: str, b: str, k: float) -> NDArray:
        """Compute the part of `compute_moment` that is linear in P, for pairs of cb, δ and ∇²δ other than (cb, cb)."""
        n = _SCALAR_FIELDS[a][0] + _SCALAR_FIELDS[b][0]
        return self._compute_shift(n, k) if "cb" in (a, b) else (-1) ** n * self.get_xi(0, 2 * n)

    def compute_moment(self, a: str, b: str, k: float) -> NDArray:
        """Compute ⟨O_a(0) O_b(q)⟩ of the shifted fields."""
        if "s2" in (a, b):
            return self._compute_tidal_moment(a if b == "s2" else b, k)
        (n, p), (m, r) = _SCALAR_FIELDS[a], _SCALAR_FIELDS[b]
        contraction = (-1) ** (n + m) * self.get_xi(0, 2 * (n + m))
        shift_a = self._compute_shift(n, k)
        shift_b = self._compute_shift(m, k)
        multiplicities = [comb(p, c) * comb(r, c) * factorial(c) for c in range(min(p, r) + 1)]
        return np.sum(
            [
                multiplicity * contraction**c * shift_a ** (p - c) * shift_b ** (r - c)
                for c, multiplicity in enumerate(multiplicities)
            ],
            axis=0,
        )

    def _compute_shift(self, n: int, k: float) -> NDArray:
        """Compute the shift i⟨g k·Δ⟩ of the field g = (∇²)ⁿδ."""
        return -1j * k * _MU * (-1) ** n * self.get_xi(1, 2 * n - 1)

    def _compute_tidal_moment(self, other_field: str, k: float) -> NDArray:
        """Compute ⟨s²(0) O(q)⟩ of the shifted fields, where O is `other_field`."""
        s0_shift = -1j * k * _MU * np.sqrt(3 / 2) * (4 / 15 * self.get_xi(1, -1) - 2 / 5 * self.get_xi(3, -1))
        s1_shift_squared = -2 * k**2 * (1 - _MU**2) * ((self.get_xi(1, -1) + self.get_xi(3, -1)) / 5) ** 2
        shift_squared = s0_shift**2 + s1_shift_squared
        if other_field == "s2":
            multipoles = [self.get_xi(ell, 0) for ell in (0, 2, 4)]
            s0, s1, s2 = np.tensordot([[14, -20, 36], [14, -10, -24], [14, 20, 6]], multipoles, 1) / 105
            return (
                shift_squared**2 + 4 * (s0 * s0_shift**2 + s1 * s1_shift_squared) + 2 * (s0**2 + 2 * s1**2 + 2 * s2**2)
            )
        n, p = _SCALAR_FIELDS[other_field]
        contraction, shift = -np.sqrt(2 / 3) * (-1) ** n * self.get_xi(2, 2 * n), self._compute_shift(n, k)
        terms = [shift_squared, 2 * p * s0_shift * contraction, p * (p - 1) * contraction**2]
        return np.sum([term * shift ** (p - c) for c, term in enumerate(terms[: p + 1])], axis=0)


@lru_cache(maxsize=2)
def _build_radial_quadrature(cutoff: float) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Build the separations q, the quadrature nodes and weights in k, and j_ℓ(kq) for ℓ ≤ 4."""
    spacing = min(_MAX_PHASE_STEP / cutoff, _MAX_SPACING)
    q = np.arange(spacing, _MAX_SEPARATION, spacing)
    nodes, weights = roots_legendre(int(_K_NODES_PER_RADIAN * cutoff * _MAX_SEPARATION) + _EXTRA_K_NODE_COUNT)
    nodes, weights = (nodes + 1) * cutoff / 2, weights * cutoff / 2
    return q, nodes, weights, spherical_jn(np.arange(5)[:, None, None], np.outer(q, nodes))


@lru_cache(maxsize=2)
def _build_fourier_weights(k: tuple[float, ...], q: tuple[float, ...]) -> NDArray:
    """Build weights over (k, q, μ > 0) for ∫d³q exp(i k·q) f, exact in μ for ℓ < `_MULTIPOLE_COUNT`."""
    ell, radius = np.arange(_MULTIPOLE_COUNT), np.array(q)
    bessel = spherical_jn(ell, np.outer(k, radius)[..., None])
    angular = bessel @ ((2 * ell + 1) * 1j**ell * legvander(_MU, _MULTIPOLE_COUNT - 1) * _MU_WEIGHTS[:, None]).T
    # A sharp truncation would cause ringing in k, since the displacement correlation falls only as 1/q².
    taper = np.exp(-((radius / _TAPER_SCALE) ** 8))
    return angular * (4 * np.pi * radius[0] * radius**2 * taper)[:, None]
