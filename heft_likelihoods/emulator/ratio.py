"""1-loop basis spectra, corrected by a fit to simulations (Bartlett et al. 2025, section 5)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, get_pair_index
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.emulator.one_loop import OneLoop
from heft_likelihoods.emulator.polynomial import PolynomialBasis, PolynomialExpansion, compute_legendre_coefficients
from heft_likelihoods.emulator.ratio_inputs import INPUT_FUNCTIONS

LOOP_K = WAVENUMBERS[WAVENUMBERS < 10]

_COMPOSITE_FIELDS = {"delta2", "s2", "delta3"}
_LOOP_FIELDS = ("cb", "delta", "delta2", "s2")
_EXPANSION_ARRAYS = ("coefficients", "components", "mean")


@dataclass(frozen=True, eq=False)
class OneLoopTemplate:
    """1-loop spectra, and the encoding of other spectra as a correction to them.

    For pairs of m, cb and δ the correction is ln(P / P_1-loop). Other spectra cross zero or vanish at one loop, so
    their correction is (P_ij − P_ij,1-loop) / √(S_i S_j), where S_i is the magnitude of field i's auto-spectrum.

    Attributes:
        fields: A subset of `FIELDS`.
        one_loop: P_ij,1-loop, shape (..., pair, k).
        scale: √(S_i S_j), of the same shape.
    """

    fields: tuple[str, ...]
    one_loop: NDArray
    scale: NDArray

    def extract_correction(self, spectra: NDArray) -> NDArray:
        """Express `spectra` (..., pair, k) as a correction to `one_loop`."""
        positive_pairs = np.s_[..., : FieldPairs(self.fields).positive_count, :]
        correction = (spectra - self.one_loop) / self.scale
        correction[positive_pairs] = np.log(spectra[positive_pairs] / self.one_loop[positive_pairs])
        return correction

    def apply_correction(self, correction: NDArray) -> NDArray:
        """Compute the corrected spectra: the inverse of `extract_correction`."""
        is_logarithmic = np.arange(correction.shape[-2])[:, None] < FieldPairs(self.fields).positive_count
        return self.one_loop + np.where(is_logarithmic, self.one_loop * np.expm1(correction), self.scale * correction)


def build_template(fields: tuple[str, ...], z: NDArray, k: NDArray, linear: NDArray) -> OneLoopTemplate:
    """Build the 1-loop template of `fields`.

    Args:
        fields: A subset of `FIELDS`.
        z: Ascending redshifts.
        k: Output wavenumbers in h/Mpc.
        linear: Linear spectra in (Mpc/h)³, shape (m and cb, z, `WAVENUMBERS`).
    """
    # Neutrinos make the shape depend weakly on z, so the loops are integrated at the intermediate redshift z = 1.
    reference = np.exp(CubicSpline(np.log1p(z), np.log(linear[1]))(np.log(2).clip(*np.log1p(z[[0, -1]]))))
    p_m, p_cb = linear[..., : len(LOOP_K)]
    loops = OneLoop(WAVENUMBERS, reference)
    loop_spectra = loops.compute_spectra(LOOP_K, p_cb, None, _LOOP_FIELDS)
    auto_spectra = {name: loop_spectra[:, get_pair_index(i, i)] for i, name in enumerate(_LOOP_FIELDS)}
    variance = p_cb @ (LOOP_K**3 * np.exp(-(LOOP_K**2)) * np.gradient(np.log(LOOP_K)))[:, None] / (2 * np.pi**2)
    auto_spectra["m"] = auto_spectra["cb"]
    auto_spectra["delta3"] = variance * auto_spectra["delta2"]
    auto_spectra["nabla2"] = LOOP_K**4 * auto_spectra["delta"]
    pairs = FieldPairs(fields).names
    scale = np.stack([np.sqrt(abs(auto_spectra[first] * auto_spectra[second])) for first, second in pairs], axis=1)
    spline = CubicSpline(np.log(LOOP_K), [loops.compute_spectra(LOOP_K, p_cb, p_m, fields), scale], axis=-1)
    one_loop, scale = spline(np.log(k))
    return OneLoopTemplate(fields, one_loop, scale)


@dataclass(frozen=True, eq=False)
class Ratio:
    """The fitted correction to 1-loop spectra at `k`, for 0 ≤ z ≤ `zmax`."""

    fields: tuple[str, ...]
    k: NDArray
    zmax: float
    inputs: str  # a key of `INPUT_FUNCTIONS`
    expansion: PolynomialExpansion

    def compute_correction(self, cosmology: Cosmology, z: NDArray, linear_cb: NDArray, k: NDArray) -> NDArray:
        """Compute the correction (z, pair, k), given `linear_cb` (z, `WAVENUMBERS`).

        Below the fitted range it scales as k², like the leading counterterm. For two composite fields it is white
        noise, and so is constant.
        """
        fitted = self.expansion(INPUT_FUNCTIONS[self.inputs](cosmology, z, linear_cb))
        k_clipped = k.clip(self.k[0], self.k[-1])
        is_white_noise = np.array([[set(pair) <= _COMPOSITE_FIELDS] for pair in FieldPairs(self.fields).names])
        taper = np.where(is_white_noise, 1, np.minimum(k / k_clipped, 1) ** 2)
        return taper * CubicSpline(np.log(self.k), fitted, axis=-1)(np.log(k_clipped))

    def compute_spectra(self, cosmology: Cosmology, z: NDArray, linear: NDArray, k: NDArray) -> NDArray:
        """Compute the basis spectra (z, pair, k), given `linear` (m and cb, z, `WAVENUMBERS`) at ascending `z`."""
        template = build_template(self.fields, z, k, linear)
        return template.apply_correction(self.compute_correction(cosmology, z, linear[1], k))


def serialise_ratio(ratio: Ratio) -> tuple[dict[str, NDArray], dict[str, Any]]:
    """Convert `ratio` to the arrays and header entries of a file."""
    arrays = {"k": ratio.k, **vars(ratio.expansion.basis)}
    arrays |= {name: getattr(ratio.expansion, name).astype(np.float32) for name in _EXPANSION_ARRAYS}
    header = {"fields": ratio.fields, "zmax": ratio.zmax, "inputs": ratio.inputs}
    return {f"ratio.{name}": array for name, array in arrays.items()}, {"ratio": header}


def deserialise_ratio(arrays: Mapping[str, NDArray], header: Mapping[str, Any]) -> Ratio:
    """Build a ratio from the `arrays` and `header` of a file. `ratio.polynomials` defaults to monic Legendre."""
    exponents = arrays["ratio.exponents"]
    polynomials = arrays.get("ratio.polynomials", compute_legendre_coefficients(int(exponents.max())))
    basis = PolynomialBasis(arrays["ratio.centre"], arrays["ratio.half_width"], exponents, polynomials)
    expansion = PolynomialExpansion(basis, **{name: arrays[f"ratio.{name}"] for name in _EXPANSION_ARRAYS})
    metadata = header["ratio"]
    return Ratio(tuple(metadata["fields"]), arrays["ratio.k"], metadata["zmax"], metadata["inputs"], expansion)
