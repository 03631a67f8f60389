"""The surveys of Bartlett et al. 2025 as run files, and the response of band powers to the power spectrum."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline

from heft_likelihoods.budget.box import FIDUCIAL
from heft_likelihoods.budget.count import ErrorTarget
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid, SpectraModel
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.tracers.bias import FIRST_ORDER_BIAS, SECOND_ORDER_BIAS, TIDAL_BIAS
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K, SURROGATE_Z

SIGMA_FRACTIONS = {1: 1 / 2, 2: 1 / 3}
"""The allowed emulator error as a fraction of the statistical error, by tier (section 6)."""

_SHAPE_NOISE = 0.26
_MIN_ELL = 30


@dataclass(frozen=True)
class SurveyPreset:
    """The sky fraction, the ℓ at which the binning ends, and the tracer pairs of a survey."""

    f_sky: float
    ell_max: int
    pairs: list[tuple[str, str]]


def _build_tracer_config(kind: str, mean: float, sigma: float, **density: float) -> dict[str, Any]:
    """Describe a tracer whose n(z) is a Gaussian of `mean` and `sigma`."""
    shape_noise = {"sigma_e": _SHAPE_NOISE} if kind == "shear" else {}
    return {"kind": kind, "nz": {"gaussian": {"mean": mean, "sigma": sigma}}, **density, **shape_noise}


# Each n(z) has the mean and width of the corresponding bin of Bartlett et al. 2025.
_TRACERS = {
    "bgs": _build_tracer_config("galaxies", mean=0.3, sigma=0.2, per_deg2=800),
    "lrg": _build_tracer_config("galaxies", mean=0.633, sigma=0.077, per_deg2=311),
    "des": _build_tracer_config("shear", mean=0.975, sigma=0.092, per_arcmin2=1.6),
    # The rms of two equal areas of 4.1 and 1.3 per arcmin², which is equivalent where shape noise dominates.
    "roman": _build_tracer_config("shear", mean=2.61, sigma=0.38, per_arcmin2=3.04),
    "steel_lens": _build_tracer_config("galaxies", mean=0.35, sigma=0.10, per_arcmin2=1),
    "steel_source": _build_tracer_config("shear", mean=1.16, sigma=0.16, per_arcmin2=1),
    "lsst3": _build_tracer_config("shear", mean=1.16, sigma=0.16, per_arcmin2=5.54),
    "lsst4": _build_tracer_config("shear", mean=1.80, sigma=0.36, per_arcmin2=5.54),
}
_LRG_BIAS = {
    f"{FIRST_ORDER_BIAS.name}_lrg": 1.0,
    f"{SECOND_ORDER_BIAS.name}_lrg": 0.026,
    f"{TIDAL_BIAS.name}_lrg": -0.27,
}
PRESETS = {
    "des-bgs": SurveyPreset(f_sky=0.1, ell_max=3000, pairs=[("bgs", "des")]),
    # The galaxy auto-spectrum sets a stricter target than the cross-spectrum with CMB lensing.
    "so-lrg": SurveyPreset(f_sky=0.35, ell_max=3000, pairs=[("lrg", "lrg")]),
    "roman": SurveyPreset(f_sky=0.12, ell_max=3000, pairs=[("roman", "roman")]),
    "steel": SurveyPreset(f_sky=0.35, ell_max=3000, pairs=[("steel_lens", "steel_source")]),
    "lsst-lrg": SurveyPreset(
        f_sky=0.35, ell_max=1500, pairs=[("lrg", "lrg"), ("lrg", "lsst3"), ("lsst3", "lsst3"), ("lsst3", "lsst4")]
    ),
}
"""The four surveys of section 6, and that of figure 7."""


def build_preset_run(name: str) -> dict[str, Any]:
    """Build the run of `PRESETS[name]`, with the bin widths of Bartlett et al. 2025, Δℓ = √(900 + 10ℓ)."""
    preset = PRESETS[name]
    edges = [_MIN_ELL]
    while edges[-1] < preset.ell_max:
        edges.append(round(edges[-1] + np.sqrt(900 + 10 * edges[-1])))
    tracers = {tracer: _TRACERS[tracer] for pair in preset.pairs for tracer in pair}
    likelihood = {
        "data": {"survey": {"f_sky": preset.f_sky, "bands": {"edges": edges}, "tracers": tracers}},
        "spectra": [{"tracers": list(pair)} for pair in preset.pairs],
        "extrapolate": True,
        "projection": "limber",
    }
    return {
        "theory": {"heft_likelihoods.HEFT": None},
        "likelihood": {"heft_likelihoods.AngularSpectra": likelihood},
        "params": FIDUCIAL | (_LRG_BIAS if "lrg" in tracers else {}),
    }


@dataclass(frozen=True, eq=False)
class Forecast:
    """A likelihood's band powers in the Limber approximation, at one parameter point."""

    likelihood: Likelihood
    model: SpectraModel
    point: ParameterPoint

    @property
    def sigma(self) -> NDArray:
        """The statistical error of each band power."""
        return np.sqrt(np.diag(self.likelihood.data.covariance))

    @cached_property
    def grid(self) -> PowerSpectrumGrid:
        """The 3D power spectra at `point`."""
        compute_grid = compile_function(
            lambda cosmology: self.model.compute_power_spectra(cosmology, self.likelihood.z), call_count="few"
        )
        return compute_grid(self.point.cosmology)

    @cached_property
    def nuisances(self) -> dict[str, Any]:
        """The nuisance parameters at `point`."""
        parameter_map = self.likelihood.parameter_map
        return parameter_map.compute_nuisances(self.point.stack_values(parameter_map))

    @cached_property
    def response(self) -> NDArray:
        """d(band power)/d ln P for a common factor of all basis spectra: (band power, `SURROGATE_Z`, `WAVENUMBERS`)."""
        z_weights = _compute_interpolation_matrix(np.log1p(SURROGATE_Z), np.log1p(self.likelihood.z))

        def compute_vjp(cotangent: Array, grid: PowerSpectrumGrid) -> Array:
            def compute_signal(perturbation: Array) -> Array:
                perturbed_grid = replace(grid, basis=grid.basis * (1 + z_weights @ perturbation)[:, None])
                return self.likelihood.data_vector_model(perturbed_grid, self.nuisances)[:, 0] @ cotangent

            return jax.grad(compute_signal)(np.zeros((len(SURROGATE_Z), len(WAVENUMBERS))))

        compiled_vjp = compile_function(compute_vjp, call_count="few")
        return np.array([compiled_vjp(cotangent, self.grid) for cotangent in np.eye(len(self.sigma))])

    @property
    def median_k(self) -> NDArray:
        """The median wavenumber of each band power's response, in h/Mpc."""
        cumulative = np.cumsum(abs(self.response.sum(1)), axis=1)
        return WAVENUMBERS[(cumulative >= cumulative[:, -1:] / 2).argmax(1)]

    def build_target(self, sigma_fraction: float, percentile: float, kmax: float) -> ErrorTarget:
        """Build a target of `sigma_fraction` × `sigma` in the band powers with `median_k` ≤ `kmax`."""
        is_selected = self.median_k <= kmax
        if not is_selected.any():
            raise InputError(
                f"Every band power has a median k above --kmax {kmax:g} h/Mpc; "
                f"the smallest is {self.median_k.min():.2g}."
            )
        # Below the fitted range an emulator tends to 1-loop theory, and its error scales as k².
        taper = np.minimum(WAVENUMBERS / SURROGATE_K[0], 1)[:, None] ** 2
        k_weights = _compute_interpolation_matrix(SURROGATE_K, WAVENUMBERS) * taper
        response = self.response @ k_weights / self.sigma[:, None, None]
        return ErrorTarget(sigma_fraction, percentile, kmax, response[is_selected])


def _compute_interpolation_matrix(nodes: NDArray, x: NDArray) -> NDArray:
    """Compute the matrix (x, node) of linear interpolation, with constant extrapolation."""
    return make_interp_spline(nodes, np.eye(len(nodes)), k=1)(x.clip(nodes[0], nodes[-1]))
