"""Analytic redshift distributions, and their division into tomographic bins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator
from scipy.integrate import cumulative_trapezoid
from scipy.special import gammainccinv, ndtr

from heft_likelihoods.core.configuration import Options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset_builder import MAX_TRACERS

_NEGLIGIBLE_FRACTION = 1e-6  # of a distribution's maximum or area
_INTEGRATION_SAMPLE_COUNT = 8001
_GAUSSIAN_HALF_WIDTH = 5  # in standard deviations
_MAX_REDSHIFT = 100


@dataclass(frozen=True)
class RedshiftDistribution:
    """An unnormalised dN/dz between `z_min` and `z_max`."""

    density: Callable[[NDArray], NDArray]
    z_min: float
    z_max: float

    def tabulate_density(self, sample_count: int = _INTEGRATION_SAMPLE_COUNT) -> tuple[NDArray, NDArray]:
        """Return `sample_count` evenly spaced redshifts, and dN/dz at each."""
        z = np.linspace(self.z_min, self.z_max, sample_count)
        return z, self.density(z)

    @property
    def area(self) -> float:
        z, nz = self.tabulate_density()
        return float(np.trapezoid(nz, z))


class GaussianOptions(Options):
    """dN/dz ∝ exp[−(z − mean)² / (2 sigma²)]."""

    mean: PositiveFloat
    sigma: PositiveFloat

    def compute_density(self, z: NDArray) -> NDArray:
        return np.exp(-0.5 * ((z - self.mean) / self.sigma) ** 2)


class SmailOptions(Options):
    """dN/dz ∝ z^power exp[−(z/z0)^alpha]."""

    z0: PositiveFloat
    alpha: PositiveFloat
    power: NonNegativeFloat = 2

    def compute_density(self, z: NDArray) -> NDArray:
        return z**self.power * np.exp(-((z / self.z0) ** self.alpha))


class AnalyticDistributionOptions(Options):
    """The `nz` option of a survey's tracer, as a formula."""

    gaussian: GaussianOptions | None = None
    smail: SmailOptions | None = None
    zmax: PositiveFloat | None = None

    def build_distribution(self, location: str) -> RedshiftDistribution:
        """Return the distribution, truncated at `zmax` or else where its tail is negligible."""
        if (gaussian := self.gaussian) and not self.smail:
            half_width = _GAUSSIAN_HALF_WIDTH * gaussian.sigma
            z_min, z_max = max(gaussian.mean - half_width, 0), gaussian.mean + half_width
            density = gaussian.compute_density
        elif (smail := self.smail) and not self.gaussian:
            max_exponent = gammainccinv((smail.power + 1) / smail.alpha, _NEGLIGIBLE_FRACTION)
            z_min, z_max = 0, smail.z0 * max_exponent ** (1 / smail.alpha)
            density = smail.compute_density
        else:
            raise InputError(f"{location}.nz: set either `gaussian` or `smail`.")
        z_max = min(z_max, self.zmax or np.inf)
        if not z_min < z_max <= _MAX_REDSHIFT:
            raise InputError(
                f"{location}.nz: its range is z = {z_min:.3g} to {z_max:.3g}, expected an interval below "
                f"z = {_MAX_REDSHIFT}. Check its parameters and `zmax`."
            )
        return RedshiftDistribution(density, z_min, z_max)


class BinningOptions(Options):
    """Bins in measured redshift, whose Gaussian scatter is `sigma_z` (1 + z) and `smoothing` in quadrature."""

    edges: list[NonNegativeFloat] | None = Field(None, min_length=2, max_length=MAX_TRACERS + 1)
    count: int | None = Field(None, ge=1, le=MAX_TRACERS)
    min: NonNegativeFloat | None = None
    max: PositiveFloat | None = None
    spacing: Literal["equal_counts", "linear"] = "equal_counts"
    sigma_z: NonNegativeFloat = 0
    smoothing: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        has_spacing_options = bool(self.model_fields_set & {"count", "min", "max", "spacing"})
        if (self.edges and has_spacing_options) or not (self.edges or self.count):
            raise ValueError("set either `edges`, or `count` with any of `min`, `max` and `spacing`.")
        return self

    def compute_edges(self, parent: RedshiftDistribution) -> NDArray:
        """Return the bin edges. Equal counts refer to true redshifts, as in LSST's science requirements."""
        if self.edges:
            return np.array(self.edges)
        limits = [self.min or parent.z_min, self.max or parent.z_max]
        if self.spacing == "linear":
            return np.linspace(limits[0], limits[1], (self.count or 1) + 1)
        z, nz = parent.tabulate_density()
        cumulative_counts = np.maximum.accumulate(cumulative_trapezoid(nz, z, initial=0))
        first_count, last_count = np.interp(limits, z, cumulative_counts)
        inner_edges = np.interp(np.linspace(first_count, last_count, (self.count or 1) + 1)[1:-1], cumulative_counts, z)
        return np.array([limits[0], *inner_edges, limits[1]])

    def split_distribution(self, parent: RedshiftDistribution, location: str) -> list[RedshiftDistribution]:
        """Return the distribution of true redshifts in each bin."""
        edges = self.compute_edges(parent)
        if (np.diff(edges) <= 0).any():
            raise InputError(
                f"{location}.bins: the edges must increase; found {', '.join(f'{edge:g}' for edge in edges)}."
            )
        return [self._select_bin(parent, edges[i], edges[i + 1], location) for i in range(len(edges) - 1)]

    def _select_bin(
        self, parent: RedshiftDistribution, z_min: float, z_max: float, location: str
    ) -> RedshiftDistribution:
        def compute_density(z: NDArray) -> NDArray:
            if not (self.sigma_z or self.smoothing):
                return parent.density(z) * ((z >= z_min) & (z <= z_max))
            scatter = np.hypot(self.sigma_z * (1 + z), self.smoothing)
            return parent.density(z) * (ndtr((z_max - z) / scatter) - ndtr((z_min - z) / scatter))

        z = np.union1d(parent.tabulate_density()[0], np.clip([z_min, z_max], parent.z_min, parent.z_max))
        nz = compute_density(z)
        support = z[nz > _NEGLIGIBLE_FRACTION * nz.max()]
        if len(support) < 2 or np.trapezoid(nz, z) < _NEGLIGIBLE_FRACTION * parent.area:
            raise InputError(f"{location}.bins: there are no galaxies between z = {z_min:g} and {z_max:g}.")
        return RedshiftDistribution(compute_density, support[0], support[-1])
