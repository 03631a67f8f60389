"""Integrals of radial kernels against spherical Bessel functions, by FFTLog (Hamilton 2000; Fang et al. 2020).

A kernel is expanded in powers χ^s with s = tilt + iη, whose integrals are known. Distances are in units of the far
edge of the radial grid, so nothing that is set up here depends on the cosmology. The frequency η is k∥χ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.fft import next_fast_len
from scipy.special import loggamma

from heft_likelihoods.core.pytrees import register_pytree

_MIN_WAVENUMBER = 0.2  # kχ at the far edge; lower values contribute 1e-4 of the quadrupole
_OVERSAMPLING = 2  # of the kernels, to suppress the aliasing of sharp edges
_TAPER_FRACTION = 0.25  # of the frequency range, to suppress ringing
_WRAP_SLOPE, _WRAP_OFFSET = 0.3, 3  # below kχ = slope × (ℓ − offset), a transform is only wrap-around from high k


class BesselKernel(NamedTuple):
    """The factor j_ℓ(x) / x^`power`, or −j_ℓ''(x) if `is_second_derivative`, and its FFTLog `tilt`."""

    tilt: float
    power: int = 0
    is_second_derivative: bool = False


@register_pytree("mellin")
@dataclass(frozen=True, eq=False)
class BesselTransform:
    """The Bessel integrals of radial kernels, each with its own `BesselKernel`, at a few ℓ.

    Attributes:
        knots: The distances at which the kernels are sampled, uniform in ln χ.
        wavenumbers: The k of the transforms.
        tilts: The tilt of each kernel, shape (kernel_count, 1).
        mellin_indices: Each kernel's index on the second axis of `mellin`, shape (kernel_count,).
        mellin: The Mellin transforms of the distinct Bessel factors, shape (ℓ, factor, frequency).
        min_wavenumbers: The k below which a transform is only wrap-around from high k, shape (ℓ,).
    """

    knots: NDArray
    wavenumbers: NDArray
    tilts: NDArray
    mellin_indices: NDArray
    mellin: NDArray
    min_wavenumbers: NDArray

    def compute_spectra(self, weights: Array, chi: Array, dchi: Array, transfer: Array) -> Array:
        """Return (2/π) ∫ k² dk Δ_a Δ_b with Δ = T(k) ∫ dχ W(χ) j_ℓ(kχ), shape (ℓ, kernels, kernels).

        `weights` is W dχ at the Gauss nodes `chi`, whose weights `dchi` sum to 1; `transfer` is T at `wavenumbers`.
        """
        k, sample_count = self.wavenumbers, len(self.wavenumbers)
        uniform_kernels = _deposit_on_knots(weights, chi, dchi, self.knots) * self.knots[1:-1] ** -self.tilts
        modes = jnp.fft.rfft(uniform_kernels, _OVERSAMPLING * sample_count)[:, : sample_count // 2 + 1].conj()
        measure = transfer * (k ** (1.5 - self.tilts) * np.sqrt(2 / np.pi * np.log(k[1] / k[0])))

        def compute_multipole(row: tuple[Array, Array]) -> Array:
            mellin, min_k = row
            integrals = jnp.fft.irfft(modes * mellin[self.mellin_indices], sample_count) * measure * (k > min_k)
            return integrals @ integrals.T

        # One ℓ at a time fits in the CPU cache, which is several times faster than all at once.
        return jax.lax.map(jax.checkpoint(compute_multipole), (self.mellin, self.min_wavenumbers))


def build_bessel_transform(
    bessel_kernels: Sequence[BesselKernel], ell: NDArray, min_chi: float, max_k: float, max_frequency: float
) -> BesselTransform:
    """Precompute the cosmology-independent parts of the Bessel integrals.

    Args:
        bessel_kernels: The Bessel factor of each radial kernel.
        ell: The multipoles.
        min_chi: The lower limit of the integrals, whose upper limit is χ = 1.
        max_k: The maximum wavenumber.
        max_frequency: The η up to which frequencies are untapered.
    """
    period = np.log(max_k / _MIN_WAVENUMBER)
    sample_count = 2 * next_fast_len(int(period * max_frequency / (1 - _TAPER_FRACTION) / (2 * np.pi)) + 1, real=True)
    step = period / (_OVERSAMPLING * sample_count)
    knots = np.exp(step * np.arange(int(np.log(min_chi) / step), 2))
    eta = 2 * np.pi / period * np.arange(sample_count // 2 + 1)
    taper = np.sin(np.pi / 2 * np.clip((1 - eta / eta[-1]) / _TAPER_FRACTION, 0, 1)) ** 2
    phase_factor = (_MIN_WAVENUMBER * knots[1]) ** (-1j * eta)

    def compute_mellin(bessel_kernel: BesselKernel) -> NDArray:
        s = bessel_kernel.tilt + 1j * eta
        upper_term, lower_term = (np.expm1((s + 1) * h) / np.expm1(h) for h in (step, -step))
        assignment_window = (upper_term - lower_term) / (s * (s + 1) * step)  # of linear assignment to knots
        return np.conj(
            _integrate_power_law(bessel_kernel, ell, s)
            * (taper * phase_factor * sample_count / period / assignment_window)
        )

    distinct_kernels = list(dict.fromkeys(bessel_kernels))
    return BesselTransform(
        knots=knots,
        wavenumbers=_MIN_WAVENUMBER * np.exp(period * np.arange(sample_count) / sample_count),
        tilts=np.array([[bessel_kernel.tilt] for bessel_kernel in bessel_kernels]),
        mellin_indices=np.array([distinct_kernels.index(bessel_kernel) for bessel_kernel in bessel_kernels]),
        mellin=np.stack([compute_mellin(bessel_kernel) for bessel_kernel in distinct_kernels], axis=1),
        min_wavenumbers=_WRAP_SLOPE * (ell - _WRAP_OFFSET),
    )


def _integrate_power_law(bessel_kernel: BesselKernel, ell: NDArray, s: NDArray) -> NDArray:
    """Return ∫ dx x^(s − 1) times the Bessel factor, shape (ℓ, s) (DLMF 10.22.43)."""
    order = np.where(ell < 1, 0, ell)[:, None]  # j_ℓ'' is too singular at the origin for 0 < ℓ < 1
    t = s - bessel_kernel.power - 2 * bessel_kernel.is_second_derivative
    integral = np.sqrt(np.pi) * np.exp((t - 2) * np.log(2) + loggamma((order + t) / 2) - loggamma((3 + order - t) / 2))
    return -(s - 1) * (s - 2) * integral if bessel_kernel.is_second_derivative else integral


def _deposit_on_knots(weights: Array, chi: Array, dchi: Array, knots: NDArray) -> Array:
    """Return ∫ W dχ assigned linearly to the inner `knots`.

    In each Gauss cell, W is linear with the cell's area and mean. The result is the second difference
    of W's second integral.
    """
    near_node, far_node = weights[:, ::2], weights[:, 1::2]
    width = dchi[::2] + dchi[1::2]
    area = near_node + far_node
    moment = (far_node * dchi[::2] - near_node * dchi[1::2]) * ((chi[1::2] - chi[::2]) / width**2)
    start, first_integral = _compute_exclusive_cumsum(width), _compute_exclusive_cumsum(area)
    second_integral = _compute_exclusive_cumsum(width * (first_integral + area / 2 - moment))
    cell = jnp.searchsorted(start, knots, method="scan_unrolled") - 1
    t = (knots - start[cell]) / width[cell]
    u = jnp.minimum(t, 1)
    increment = (
        first_integral[:, cell] * t + area[:, cell] * (u**2 / 2 + t - u) + moment[:, cell] * (u**2 * (2 * u - 3))
    )
    return jnp.diff(jnp.diff(second_integral[:, cell] + width[cell] * increment) / np.diff(knots))


def _compute_exclusive_cumsum(values: Array) -> Array:
    return jnp.cumsum(values, axis=-1) - values
