"""Band powers: an angular spectrum weighted by window functions."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.matrices import Matrix, extract_submatrix
from heft_likelihoods.statistics.base import Statistic
from heft_likelihoods.tracers.parameters import ParameterSpec

__all__ = ["SHOT_NOISE", "BandPowers"]

SHOT_NOISE = ParameterSpec("sn", scope="pair", linearity="exact", marginal_scale=1.0)
"""White noise in steradians. Its default prior is flat for any real sample."""


@dataclass(frozen=True, eq=False)
class BandPowers(Statistic):
    """The band powers of one pair of tracers: entry b is Σ_i window[b, i] C(window_ell[i]), plus noise.

    Attributes:
        tracers: The names of the two tracers.
        ell: The nominal ℓ of each band power, ascending.
        window_ell: The ascending ℓ of the windows; equal to `ell` for data without windows.
        window: Shape (len(ell), len(window_ell)); sparse only for many band powers that each have one weight.
    """

    name = "cl"
    coordinate_name = "ell"
    parameters = (SHOT_NOISE,)
    templates_need_clustering = True

    tracers: tuple[str, str]
    ell: NDArray
    window_ell: NDArray
    window: Matrix

    @property
    def coordinate(self) -> NDArray:
        return self.ell

    @property
    def multipoles(self) -> NDArray:
        return self.window_ell

    @property
    def matrix(self) -> Matrix:
        return self.window

    @property
    def effective_multipoles(self) -> NDArray:
        return self.ell

    @property
    def has_sparse_window(self) -> bool:
        """Whether `window` is a sparse array."""
        return not isinstance(self.window, np.ndarray)

    @property
    def weights(self) -> NDArray:
        """Each band power's row of `window`; of a sparse window, only its one weight."""
        return self.window.sum(axis=1)[:, None] if self.has_sparse_window else self.window

    def select_points(self, mask: NDArray) -> Self:
        return replace(self, ell=self.ell[mask], window=extract_submatrix(self.window, mask, slice(None)))

    def compute_templates(self) -> Mapping[ParameterSpec, NDArray]:
        return {SHOT_NOISE: self.window.sum(axis=1)}
