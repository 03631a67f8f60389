"""Basis spectra at one loop, from velocileptors' IR-resummed, k-expanded Lagrangian theory (RKECLEFT)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d

from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.cosmology.power_spectra import FIELDS, get_pair_index
from heft_likelihoods.emulator.channels import FieldPairs

# RKECLEFT's column for each pair of (cb, δ, δ², s²), and the factor that converts it to ⟨O_i O_j⟩.
_RKECLEFT_COLUMNS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
_RKECLEFT_FACTORS = np.array([1, 1 / 2, 1, 1, 1, 4, 1 / 2, 1 / 2, 1, 1])[:, None]
_IS_WHITE_NOISE = np.isin(np.arange(10), [5, 8, 9])[:, None]  # pairs of quadratic fields tend to a constant at low k
_LOOP_FIELD_INDICES = {"m": 0, "cb": 0, "delta": 1, "delta2": 2, "s2": 3, "delta3": 0, "nabla2": 1}

_K = np.geomspace(1e-3, 10, 600)  # the Hankel transforms ring outside this range
_AMPLITUDE_PIVOT = 0.2  # h/Mpc; each redshift's amplitude is averaged around this k
_SMOOTHING_WIDTH = 0.3  # in ln k


class OneLoop:
    """The loop integrals of one cosmology.

    They are computed once and rescaled to each redshift. Scale-dependent growth is exact at tree level.

    Args:
        k: Wavenumbers that cover at least 1e-3 to 10 h/Mpc.
        reference: The linear cb spectrum at `k` and any one redshift, in (Mpc/h)³.
    """

    def __init__(self, k: NDArray, reference: NDArray) -> None:
        self._ln_reference = CubicSpline(np.log(k), np.log(reference))
        k_dense = np.geomspace(k[0], k[-1], 1000)
        linear = np.exp(self._ln_reference(np.log(k_dense)))
        cleft_module = import_optional("velocileptors.EPT.cleft_kexpanded_resummed_fftw", "train")
        theory = cleft_module.RKECLEFT(k_dense, linear, pnw=remove_wiggles(k_dense, linear), N=2048)
        self._displacement_variance = theory.sigma_squared_bao
        terms = []
        for cleft in theory.cleft, theory.cleft_nw:
            tree_level, with_loops = (
                cleft.make_ptable(1, order, _K[0], _K[-1], len(_K))[:, _RKECLEFT_COLUMNS].T for order in (0, 1)
            )
            terms += [_RKECLEFT_FACTORS * tree_level, _RKECLEFT_FACTORS * (with_loops - tree_level)]
        self._term_spline = CubicSpline(np.log(_K), terms, axis=-1)

    def compute_spectra(
        self, k: NDArray, linear_cb: NDArray, linear_m: NDArray | None = None, fields: Sequence[str] = FIELDS[:5]
    ) -> NDArray:
        """Compute the 1-loop basis spectra.

        Total matter is the cb field times √(linear_m / linear_cb), ∇²δ is −k² δ, and the normal-ordered δ³ vanishes
        at one loop.

        Args:
            k: Wavenumbers ≤ 10 h/Mpc. They must sample 0.05 to 0.5 h/Mpc, where each redshift's amplitude is
                measured.
            linear_cb: The linear cb spectrum, shape (z, k).
            linear_m: The linear total matter spectrum, shape (z, k). Defaults to `linear_cb`.
            fields: A subset of `FIELDS`.

        Returns:
            Spectra in (Mpc/h)³, shape (z, pair, k).
        """
        ln_growth = np.log(linear_cb) - self._ln_reference(np.log(k))
        weight = np.exp(-2 * np.log(k / _AMPLITUDE_PIVOT) ** 2) * np.gradient(np.log(k))
        amplitude = np.exp(ln_growth @ weight / weight.sum())[:, None, None]

        k_clipped = np.maximum(k, _K[0])
        tree_level, loop, smooth_tree_level, smooth_loop = self._term_spline(np.log(k_clipped))
        wiggles, loop_wiggles = tree_level - smooth_tree_level, loop - smooth_loop
        exponent = k**2 * amplitude * self._displacement_variance / 2
        damping = np.exp(-exponent)
        correction = amplitude**2 * (smooth_loop + damping * loop_wiggles)
        correction += amplitude * wiggles * (damping * (1 + exponent) - 1)
        cb_spectra = correction * np.where(_IS_WHITE_NOISE, 1, (k / k_clipped) ** 2)
        cb_spectra[:, :3] += linear_cb[:, None]

        matter_factor = 1.0 if linear_m is None else np.sqrt(linear_m / linear_cb)
        field_factors = {"m": matter_factor, "delta3": 0.0, "nabla2": -(k**2)}
        spectra = []
        for first, second in FieldPairs(tuple(fields)).names:
            index = get_pair_index(_LOOP_FIELD_INDICES[first], _LOOP_FIELD_INDICES[second])
            spectra.append(field_factors.get(first, 1.0) * field_factors.get(second, 1.0) * cb_spectra[:, index])
        return np.stack(spectra, axis=1)


def remove_wiggles(k: NDArray, linear: NDArray) -> NDArray:
    """Remove the acoustic oscillations from `linear` (..., k), on log-spaced `k`.

    The filter preserves cubics of ln P in ln k. velocileptors' decomposition searches for extrema, so it is
    discontinuous in the cosmological parameters.
    """
    width = _SMOOTHING_WIDTH / np.log(k[1] / k[0])
    padding = int(8 * width)
    padded = np.pad(np.log(linear), [(0, 0)] * (linear.ndim - 1) + [(padding, padding)], "reflect", reflect_type="odd")
    smoothed = gaussian_filter1d(padded, width)
    return np.exp(2 * smoothed - gaussian_filter1d(smoothed, width))[..., padding:-padding]
