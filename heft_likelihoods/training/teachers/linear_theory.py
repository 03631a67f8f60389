"""The spectra of a cosmology that need no simulation, and the argument of a teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import K_MIN
from heft_likelihoods.cosmology.variance import compute_sigma8_weights
from heft_likelihoods.emulator.linear import LinearModel
from heft_likelihoods.emulator.neural_emulator import FINE_K, FINE_Z, compute_redshift_weights
from heft_likelihoods.emulator.one_loop import OneLoop
from heft_likelihoods.training.teachers.hmcode import compute_hmcode_spectrum, extrapolate_linear_spectra

__all__ = ["Lesson", "Teacher", "TheorySpectra"]

_SIGMA8_WEIGHTS = compute_sigma8_weights(FINE_K)
_LOOP_REDSHIFT = np.array([1.0])  # at which the loop integrals are evaluated
_LESSON_K_COUNT = 500


class TheorySpectra:
    """One cosmology's linear, 1-loop and HMcode-2020 spectra in (Mpc/h)³, at any z and any k in h/Mpc.

    Attributes:
        model: The emulator of linear theory.
        cosmology: The parameters, which are not validated against the bounds of `model`.
    """

    def __init__(self, model: LinearModel, cosmology: Cosmology) -> None:
        self.model, self.cosmology = model, cosmology
        self._linear = _compute_fine_linear(model, cosmology)
        self._ln_hmcode_by_z: dict[float, NDArray] = {}
        self._ln_variance = CubicSpline(np.log1p(FINE_Z), np.log(self._linear[0] @ _SIGMA8_WEIGHTS))

    def compute_sigma8(self, z: ArrayLike) -> NDArray:
        """Compute σ8(z) of linear total matter."""
        return np.exp(self._ln_variance(np.log1p(z)) / 2)

    def compute_linear(self, z: NDArray, k: NDArray) -> NDArray:
        """Compute the linear spectra of total matter and of cb, shape (2, z, k)."""
        return extrapolate_linear_spectra(FINE_K, self._interpolate_linear(z), float(self.cosmology.ns), k)

    def compute_one_loop(self, z: NDArray, k: NDArray, fields: Sequence[str]) -> NDArray:
        """Compute the 1-loop basis spectra of `fields`, shape (z, pair, k)."""
        p_m, p_cb = self.compute_linear(z, k)
        return OneLoop(FINE_K, self._interpolate_linear(_LOOP_REDSHIFT)[1, 0]).compute_spectra(k, p_cb, p_m, fields)

    def compute_hmcode(self, z: NDArray, k: NDArray) -> NDArray:
        """Compute the non-linear P_mm, P_m,cb and P_cb,cb, shape (z, 3, k), with linear neutrinos."""
        if uncached_z := [redshift for redshift in z if redshift not in self._ln_hmcode_by_z]:
            p_m, p_cb = self._interpolate_linear(np.array(uncached_z))
            excess = compute_hmcode_spectrum(self.cosmology, np.array(uncached_z), FINE_K, p_m, p_cb) - p_m
            f_cb = float(self.cosmology.omega_cb / self.cosmology.omega_m)
            spectra = [p_m + excess, np.sqrt(p_m * p_cb) + excess / f_cb, p_cb + excess / f_cb**2]
            self._ln_hmcode_by_z.update(zip(uncached_z, np.log(np.stack(spectra, axis=1)), strict=True))
        ln_p = CubicSpline(np.log(FINE_K), [self._ln_hmcode_by_z[redshift] for redshift in z], axis=-1)
        ln_k_clipped = np.log(k.clip(FINE_K[0], FINE_K[-1]))
        return np.exp(ln_p(ln_k_clipped) + ln_p(ln_k_clipped, 1) * (np.log(k) - ln_k_clipped))

    def build_lesson(self, z: NDArray, kmax: float, fields: Sequence[str]) -> "Lesson":
        """Build the argument for a teacher of `fields`."""
        k = np.geomspace(K_MIN, kmax, _LESSON_K_COUNT)
        p_m, p_cb = self.compute_linear(z, k)
        return Lesson(self, z, k, p_m, p_cb, self.compute_one_loop(z, k, fields))

    def _interpolate_linear(self, z: NDArray) -> NDArray:
        """Interpolate the linear spectra to `z`, shape (2, z, `FINE_K`)."""
        return compute_redshift_weights(z) @ self._linear


@dataclass(frozen=True)
class Lesson:
    """The argument of a teacher: the output grid, and perturbative spectra on it in (Mpc/h)³.

    Attributes:
        universe: The cosmology, as `universe.cosmology`, and its spectra on other grids.
        z: Ascending redshifts.
        k: Log-spaced wavenumbers from 1e-4 h/Mpc to the teacher's kmax.
        linear_m: The linear total matter spectrum, shape (z, k).
        linear_cb: The linear cb spectrum, shape (z, k).
        one_loop: The 1-loop basis spectra, shape (z, pair, k).
    """

    universe: TheorySpectra
    z: NDArray
    k: NDArray
    linear_m: NDArray
    linear_cb: NDArray
    one_loop: NDArray

    def truncate_redshifts(self, z_count: int) -> "Lesson":
        """Return a copy with only the first `z_count` redshifts."""
        arrays = {name: getattr(self, name)[:z_count] for name in ("z", "linear_m", "linear_cb", "one_loop")}
        return replace(self, **arrays)


Teacher = Callable[[Lesson], NDArray]
"""A picklable function that returns an emulator's training spectra, shape (z, pair, k)."""


@compile_function
def _compute_fine_linear(model: LinearModel, cosmology: Cosmology) -> Array:
    """Compute the linear spectra at `FINE_Z` and `FINE_K`."""
    return model.compute_spectra(cosmology, FINE_Z, FINE_K)
