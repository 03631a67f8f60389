"""`TracerModel`: a map on the sky, as a list of terms and a redshift distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.tracers.parameters import ParameterSpec
from heft_likelihoods.tracers.terms import TracerTerm

__all__ = ["TracerModel", "interpolate_bias_tables"]

_MIN_EDGE_FRACTION = 0.05  # of the maximum of an n(z), at either end
_MIN_EDGE_SLOPE = 3.0  # in maxima per standard deviation; a Gaussian has 0.6


@dataclass(frozen=True, eq=False)
class TracerModel:
    """The model of one tracer.

    Attributes:
        terms: Its contributions. The first has the field that the tracer's `kmax` applies to.
        z: The ascending redshifts of its n(z). Without any, its kernels extend to last scattering.
        nz: The n(z), which is linear between those redshifts, zero outside them, and not normalised.
        bias_table: z and b(z), which the linear bias scales.
        beam: ℓ and the factor on the map's signal.
        has_shift_or_stretch: Whether the run shifts or stretches its n(z), even by a fixed amount.
        max_shift: The maximum displacement in z of the n(z) under the priors of those parameters.
        has_free_amplitudes: Whether nuisances change the n(z) bin by bin, so that empty bins may become non-zero.
    """

    terms: tuple[TracerTerm, ...]
    z: NDArray = field(default_factory=lambda: np.zeros(0))
    nz: NDArray = field(default_factory=lambda: np.zeros(0))
    bias_table: tuple[NDArray, NDArray] | None = None
    beam: tuple[NDArray, NDArray] | None = None
    has_shift_or_stretch: bool = False
    max_shift: float = 0.0
    has_free_amplitudes: bool = False

    @property
    def has_sources(self) -> bool:
        """Whether it has an n(z)."""
        return len(self.z) > 0

    @property
    def has_clustering(self) -> bool:
        """Whether it counts discrete sources that cluster."""
        return any(term.is_clustering for term in self.terms)

    @property
    def has_moving_edge(self) -> bool:
        """Whether its clustering has a step in n(z), as a top hat or a histogram does, that `max_shift` can move."""
        if not (self.max_shift > 0 and self.has_clustering):
            return False
        relative_nz = self.nz / self.nz.max()
        is_steep = abs(np.diff(relative_nz)) * self.z_width > _MIN_EDGE_SLOPE * np.diff(self.z)
        return bool(is_steep.any() or relative_nz[[0, -1]].max() > _MIN_EDGE_FRACTION)

    @property
    def mean_z(self) -> float:
        """The exact mean of the n(z)."""
        z, n = self.z, self.nz
        moment = np.diff(z) * (n[:-1] * (2 * z[:-1] + z[1:]) + n[1:] * (z[:-1] + 2 * z[1:])) / 6
        return float(moment.sum() / np.trapezoid(n, z))

    @property
    def z_width(self) -> float:
        """The approximate standard deviation of the n(z), including the sample spacing at its mode."""
        variance = np.trapezoid(abs(self.nz) * (self.z - self.mean_z) ** 2, self.z) / np.trapezoid(self.nz, self.z)
        return float(np.sqrt(variance + np.gradient(self.z)[self.nz.argmax()] ** 2 / 6))

    def convert_linear_bias(self, linear_bias: float) -> Mapping[ParameterSpec, float]:
        """Return the parameter values that give it `linear_bias`. A table b(z) is left unscaled."""
        return self.terms[0].field.compute_typical_values(linear_bias, self.bias_table is not None)


def interpolate_bias_tables(tracers: Sequence[TracerModel], z: NDArray) -> NDArray:
    """Return each tracer's b(z) table at `z`, or 1 if it has none: shape (tracer_count, len(z))."""
    return np.array([np.interp(z, *tracer.bias_table) if tracer.bias_table else np.ones_like(z) for tracer in tracers])
