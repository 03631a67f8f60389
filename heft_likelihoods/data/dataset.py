"""Measured band powers, independent of their file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.matrices import Matrix, convert_to_dense, extract_submatrix
from heft_likelihoods.tracers.kinds import Kind

__all__ = ["Dataset", "DenseDataset", "RedshiftPrior", "Tracer"]


@dataclass(frozen=True, eq=False)
class Tracer:
    """A projected field. Its n(z) is linear between the samples, zero outside them, and not normalised."""

    kind: Kind
    z: NDArray | None = None  # ascending, float64, not negative; None for CMB lensing
    nz: NDArray | None = None
    beam: tuple[NDArray, NDArray] | None = None  # ℓ and values as the file stores them; None where it is 1
    rows: NDArray | None = None  # input row index of each sample; None if the order is unchanged
    row_factors: NDArray | None = None  # for a histogram, each sample divided by its input value; None for 1


@dataclass(frozen=True, eq=False)
class RedshiftPrior:
    """A Gaussian prior on the shifts, stretches or bin amplitudes of some tracers' n(z)."""

    quantity: str  # the name of `SHIFT`, `STRETCH` or `BIN_AMPLITUDES`
    tracers: tuple[str, ...]
    mean: NDArray  # offsets from the input n(z): one per tracer, or for bin amplitudes one per sample of each
    root: NDArray  # (len(mean), modes); root @ root.T is the covariance
    correlation_group: str | None = None  # priors of one group are correlated: their roots act on the same unit normals


@dataclass(frozen=True, eq=False)
class Dataset:
    """Band powers and their covariance, ordered spectrum by spectrum."""

    source: str  # the name of the data in error messages
    tracers: Mapping[str, Tracer]
    spectra: tuple[Any, ...]  # `Statistic` instances; the readers return `BandPowers`
    values: NDArray
    covariance: Matrix
    priors: tuple[RedshiftPrior, ...] = field(default=())  # as stored with the data
    excluded_summary: str = ""  # describes the source's data points that are not modelled
    unused_tracers: tuple[str, ...] = ()  # declared by the source, but without any data point

    @property
    def slices(self) -> list[slice]:
        """The index range of each spectrum in `values`."""
        ends = np.cumsum([spectrum.size for spectrum in self.spectra])
        return [slice(end - spectrum.size, end) for spectrum, end in zip(self.spectra, ends, strict=True)]

    def select_points(self, mask: NDArray) -> "Dataset":
        """Return the data points where `mask` is true. Empty spectra are dropped, and all tracers are retained."""
        spectra = tuple(
            spectrum.select_points(mask[rows])
            for spectrum, rows in zip(self.spectra, self.slices, strict=True)
            if mask[rows].any()
        )
        return replace(
            self, spectra=spectra, values=self.values[mask], covariance=extract_submatrix(self.covariance, mask, mask)
        )


class DenseDataset(Dataset):
    """A `Dataset` for users: its `covariance` is always a NumPy array, which is built on first access."""

    @property
    def covariance(self) -> NDArray:
        vars(self)["covariance"] = covariance = convert_to_dense(vars(self)["covariance"])
        return covariance

    @covariance.setter
    def covariance(self, matrix: Matrix) -> None:
        vars(self)["covariance"] = matrix
