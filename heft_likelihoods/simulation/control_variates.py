"""Zel'dovich control variates (*Simulation budgeting for hybrid effective field theories*, section 4.1, appendix C).

The estimator is P_N − β (P_Z − ⟨P_Z⟩), where P_Z is measured from the same linear field as the N-body P_N.
"""

from dataclasses import dataclass

import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.initial import Spectrum, compute_zeldovich_displacement
from heft_likelihoods.simulation.mesh import build_lattice, compute_interlaced_modes
from heft_likelihoods.simulation.shells import Shells
from heft_likelihoods.simulation.weights import (
    PASSBAND_FRACTION,
    compute_lagrangian_weights,
    compute_max_cutoff,
    filter_modes,
)
from heft_likelihoods.simulation.zeldovich import compute_zeldovich_spectra

# Midpoint and width of the transition in β(k), in h/Mpc (Kokron et al. 2022, arXiv:2205.15327).
_BETA_MIDPOINT, _BETA_WIDTH = 0.618, 0.167


@dataclass(frozen=True, eq=False)
class Estimate:
    """Measured spectra in (Mpc/h)³, with and without control variates.

    The errors are those of one run with Gaussian amplitudes, in the disconnected approximation.

    Attributes:
        k: Mean wavenumber of each shell in h/Mpc.
        spectra: Spectra with control variates, shape (..., k_count).
        errors: Standard deviations of `spectra`.
        raw: Spectra without control variates.
        raw_errors: Standard deviations of `raw`.
    """

    k: NDArray
    spectra: NDArray
    errors: NDArray
    raw: NDArray
    raw_errors: NDArray


@dataclass(frozen=True)
class Surrogate:
    """The control variate of a simulation: `size`³ particles with Zel'dovich displacements."""

    box: float
    size: int
    requested_cutoff: float  # h/Mpc

    def __post_init__(self) -> None:
        if self._shell_count < 2:
            raise InputError(
                f"{self.size}³ particles in a box of {self.box:g} Mpc/h, filtered at {self.requested_cutoff:g} h/Mpc, "
                "give fewer than two shells of k. Increase --box, --particles or --filter."
            )

    @property
    def cutoff(self) -> float:
        """The surrogate's filter cutoff in h/Mpc. The analytic mean is valid only if the lattice resolves it."""
        return min(self.requested_cutoff, compute_max_cutoff(self.box, self.size))

    @property
    def _shell_count(self) -> int:
        return int(PASSBAND_FRACTION * self.cutoff * self.box / (2 * np.pi))

    def build_shells(self) -> Shells:
        """Build the shells within the filter's passband."""
        return Shells(self.box, self.size, self._shell_count)

    def compute_field_modes(self, modes: Array) -> Array:
        """Compute the modes of the advected `WEIGHTED_FIELDS` from the `modes` of the linear δ."""
        filtered_modes = filter_modes(modes, self.box, self.size, self.cutoff)
        positions = build_lattice(self.size, self.box) + compute_zeldovich_displacement(filtered_modes, self.box)
        weights = compute_lagrangian_weights(filtered_modes, self.box, self.size)
        return compute_interlaced_modes(positions, self.box, self.size, weights)

    def compute_mean_spectra(self, k: NDArray, spectrum: Spectrum) -> NDArray:
        """Compute the ensemble mean of the fields' spectra, shape (field_count, field_count, k_count)."""
        return compute_zeldovich_spectra(k, spectrum, self.cutoff)


def compute_beta(k: NDArray) -> NDArray:
    """Compute the control variate coefficient β at `k` in h/Mpc."""
    return (1 - np.tanh((k - _BETA_MIDPOINT) / _BETA_WIDTH)) / 2


def compute_disconnected_covariances(spectra: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Compute Var P_N, Cov(P_N, P_Z) and Var P_Z for a single mode (equations C.3 and C.4).

    Args:
        spectra: Shape (2n, 2n, k_count), among n simulated fields followed by their Zel'dovich counterparts.

    Returns:
        Three arrays of shape (n, n, k_count).
    """

    def compute_covariance(block: NDArray) -> NDArray:
        auto_spectra = np.einsum("iik->ik", block)
        return auto_spectra[:, None] * auto_spectra + block * block.swapaxes(0, 1)

    n = len(spectra) // 2
    return compute_covariance(spectra[:n, :n]), compute_covariance(spectra[:n, n:]), compute_covariance(spectra[n:, n:])


def apply_control_variates(shells: Shells, spectra: NDArray, zeldovich_mean: NDArray, coefficient: NDArray) -> Estimate:
    """Apply the control variates to measured spectra.

    Args:
        shells: The shells in which `spectra` were measured.
        spectra: Shape (2n, 2n, k_count), among n simulated fields followed by their Zel'dovich counterparts.
        zeldovich_mean: ⟨P_Z⟩, shape (n, n, k_count).
        coefficient: β, broadcastable to (n, n, k_count).
    """
    n = len(zeldovich_mean)
    simulated_variance, covariance, surrogate_variance = (
        per_mode / shells.mode_counts for per_mode in compute_disconnected_covariances(spectra)
    )
    variance = (simulated_variance - 2 * coefficient * covariance + coefficient**2 * surrogate_variance).clip(min=0)
    raw = spectra[:n, :n]
    return Estimate(
        k=shells.k,
        spectra=raw - coefficient * (spectra[n:, n:] - zeldovich_mean),
        errors=np.sqrt(variance),
        raw=raw,
        raw_errors=np.sqrt(simulated_variance),
    )
