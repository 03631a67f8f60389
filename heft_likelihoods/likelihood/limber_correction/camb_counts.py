"""CAMB's number counts (Challinor & Lewis 2011), which add the Doppler and potential terms to the exact spectra.

The non-Limber spectra that are subtracted use CAMB's linear power. Otherwise the difference would include the 0.3% by
which that differs from the theory's: CAMB's bias multiplies the cold dark matter alone, without the baryons.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid, SpectraModel
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.tracers.alignments import ALIGNMENT_AMPLITUDE
from heft_likelihoods.tracers.kinds import BUILT_IN_TERMS
from heft_likelihoods.tracers.lensing import MAGNIFICATION_SLOPE, SHEAR_CALIBRATION
from heft_likelihoods.tracers.model import TracerModel, interpolate_bias_tables
from heft_likelihoods.tracers.parameters import Nuisances
from heft_likelihoods.tracers.primordial import PrimordialBias
from heft_likelihoods.tracers.redshifts import REDSHIFT_PARAMETERS, compute_node_fractions

MAX_MULTIPOLE = 500  # CAMB's excess is tapered above this; its terms fall as ℓ⁻², and its cost rises
_CELL_COUNT = 400
_REDSHIFTS = np.geomspace(21, 1, 30) - 1
_MAX_WAVENUMBER = 5.0
_KMAX_PADDING = 1.1  # so that CAMB's interpolator covers `_MAX_WAVENUMBER`
_MIN_CAMB_LMAX = 10
_WINDOW_MARGIN = 0.01  # of the n(z)'s range; CAMB needs a window that falls to zero


class _SourceWindow(NamedTuple):
    """A tracer in CAMB's form. Its fields are hashable, so that `_run_camb` can be cached."""

    source_type: str
    z: tuple[float, ...]
    counts: tuple[float, ...]
    slope: float
    bias: tuple[tuple[float, ...], ...]  # at each of `WAVENUMBERS`, or in one row without fNL


def compute_camb_excess(
    data_model: DataVectorModel, model: SpectraModel, cosmology: Cosmology, nuisances: Nuisances, rsd: bool
) -> NDArray:
    """Return CAMB's linear data vector minus that of the non-Limber projection; zero for pairs without galaxies."""
    data_model = data_model.add_non_limber(MAX_MULTIPOLE, rsd=rsd)
    if any(term not in BUILT_IN_TERMS for tracer in data_model.tracers for term in tracer.terms):
        raise InputError("CAMB doesn't support a tracer's custom `terms`. Use `exact` instead of `camb`.")
    non_limber = data_model.non_limber
    assert non_limber is not None
    has_clustering = np.array([tracer.has_clustering for tracer in data_model.tracers])
    a, b = np.transpose(data_model.pairs)
    is_corrected = (has_clustering[a] | has_clustering[b])[:, None] & (non_limber.ell >= 2)
    if not is_corrected.any():
        return data_model.apply_taper(0.0 * is_corrected)

    power_grid = compile_function(
        lambda cosmology: model.compute_power_spectra(cosmology, data_model.grid.nodes), call_count="few"
    )(cosmology)
    power_grid = _substitute_camb_power(power_grid, cosmology)
    camb_nuisances = {
        name: value
        for name, value in nuisances.items()
        if name not in (ALIGNMENT_AMPLITUDE.name, SHEAR_CALIBRATION.name)
    }
    exact_spectra = compile_function(
        lambda power_grid: non_limber.compute_spectra(power_grid, camb_nuisances)[0], call_count="few"
    )(power_grid)
    camb_spectra = _compute_camb_spectra(
        data_model.tracers, power_grid, cosmology, camb_nuisances, non_limber.ell.clip(min=2), rsd
    )
    return data_model.apply_taper(is_corrected * (camb_spectra[a, b] - exact_spectra))


def _substitute_camb_power(power_grid: PowerSpectrumGrid, cosmology: Cosmology) -> PowerSpectrumGrid:
    """Return `power_grid` with CAMB's linear spectra, extrapolated to high k and z with a constant ratio."""
    params = build_camb_parameters(cosmology)
    params.WantCls = False
    params.set_matter_power(_REDSHIFTS, kmax=_KMAX_PADDING * _MAX_WAVENUMBER * cosmology.h, silent=True)
    results = import_optional("camb", "train").get_results(params)
    z, k = np.asarray(power_grid.background.z), WAVENUMBERS[WAVENUMBERS < _MAX_WAVENUMBER]
    z = z[z < _REDSHIFTS[0]]

    def rescale_power(power: Any, field: str) -> Any:
        ratio = results.get_matter_power_interpolator(False, field, field).P(z, k) / power[: len(z), : len(k)]
        return power * np.pad(ratio, [(0, len(power) - len(z)), (0, len(WAVENUMBERS) - len(k))], mode="edge")

    return replace(
        power_grid,
        linear_cb=rescale_power(power_grid.linear_cb, "delta_cdm"),
        linear_m=rescale_power(power_grid.linear_m, "delta_tot"),
    )


def _compute_camb_spectra(
    tracers: Sequence[TracerModel],
    power_grid: PowerSpectrumGrid,
    cosmology: Cosmology,
    nuisances: Nuisances,
    ell: NDArray,
    rsd: bool,
) -> NDArray:
    """Return CAMB's linear spectra at `ell` ≥ 2, shape (tracer_count, tracer_count, len(ell))."""
    source_indices = [index for index, tracer in enumerate(tracers) if len(tracer.z)]
    windows = tuple(_build_window(tracers, index, power_grid, nuisances) for index in source_indices)
    max_ell = max(int(np.ceil(ell.max())), _MIN_CAMB_LMAX)
    spectra = _run_camb(cosmology, windows, max_ell, rsd, len(source_indices) < len(tracers))
    names = [f"W{source_indices.index(index) + 1}" if index in source_indices else "P" for index in range(len(tracers))]
    interpolated_spectra = CubicSpline(
        np.arange(2, max_ell + 1), [[spectra[f"{a}x{b}"][2:] for b in names] for a in names], axis=-1
    )(ell)
    # CAMB gives the convergence of source bins, and the potential of the CMB's lenses.
    angular_factors = [tracer.terms[0].compute_angular_factor(ell) for tracer in tracers]
    factor = np.array(
        [
            values if tracer.has_clustering else values / (ell * (ell + 1) if tracer.has_sources else 2)
            for tracer, values in zip(tracers, angular_factors, strict=True)
        ]
    )
    return interpolated_spectra * factor[:, None] * factor


def _build_window(
    tracers: Sequence[TracerModel], index: int, power_grid: PowerSpectrumGrid, nuisances: Nuisances
) -> _SourceWindow:
    """Return the source window of `tracers[index]`, with its n(z) shifted and stretched."""
    tracer = tracers[index]
    slope, shift, stretch = (
        float(spec.get_values(nuisances, len(tracers))[index]) for spec in (MAGNIFICATION_SLOPE, *REDSHIFT_PARAMETERS)
    )
    low, high = tracer.mean_z + shift + stretch * (tracer.z[[0, -1]] - tracer.mean_z)
    margin = _WINDOW_MARGIN * (high - low)
    edges = np.linspace(max(low - margin, 0), high + margin, _CELL_COUNT + 1)
    with np.errstate(invalid="ignore", divide="ignore"):  # other tracers may have no galaxies in this range
        counts = np.reshape(compute_node_fractions(tracers, edges, nuisances)[index], (-1, 2)).sum(axis=1)
    z = (edges[1:] + edges[:-1]) / 2
    evolution = interpolate_bias_tables(tracers, z)
    bias = np.asarray(tracer.terms[0].field.compute_linear_weight(nuisances, len(tracers)))[index] * evolution[[index]]
    primordial_terms = [term for term in tracer.terms if isinstance(term, PrimordialBias)]
    for term in primordial_terms:
        response = (
            term.compute_amplitude(nuisances, len(tracers))[index] * term.compute_response(nuisances, evolution)[index]
        )
        if response.any():
            inverse_transfer = np.sqrt(power_grid.potential / power_grid.linear_cb)
            bias = bias + response * CubicSpline(power_grid.background.z, inverse_transfer)(z).T
    return _SourceWindow(
        "counts" if tracer.has_clustering else "lensing", tuple(z), tuple(counts), slope, tuple(map(tuple, bias))
    )


def build_camb_parameters(cosmology: Cosmology) -> Any:
    """Return `cosmology` as a `CAMBparams`."""
    values = {name: getattr(cosmology, name) for name in PARAMETER_NAMES}
    return import_optional("camb", "train").set_params(**values, num_massive_neutrinos=3, dark_energy_model="ppf")


@lru_cache(maxsize=1)
def _run_camb(
    cosmology: Cosmology, windows: tuple[_SourceWindow, ...], max_ell: int, rsd: bool, has_cmb_lensing: bool
) -> dict[str, NDArray]:
    """Return CAMB's source spectra up to `max_ell`, keyed as in `get_source_cls_dict`."""
    camb, params = import_optional("camb", "train"), build_camb_parameters(cosmology)
    params.set_for_lmax(max_ell, lens_potential_accuracy=0)
    params.Want_CMB = params.Want_CMB_lensing = params.DoLensing = has_cmb_lensing
    params.NonLinear = "NonLinear_none"
    # Before version 2.1, CAMB by default computes every 50th ℓ, and its spline misses acoustic peaks by up to 4%.
    params.Accuracy.lSampleBoost = 3
    terms = params.SourceTerms
    terms.limber_windows, terms.counts_evolve, terms.counts_redshift = False, False, rsd
    for name in ("density", "lensing", "velocity", "radial", "timedelay", "ISW", "potential"):
        setattr(terms, f"counts_{name}", True)

    def build_source_window(window: _SourceWindow) -> object:
        k = WAVENUMBERS * cosmology.h
        bias = {"k_bias": k, "bias_kz": np.array(window.bias)} if len(window.bias) > 1 else {"bias_z": window.bias[0]}
        return camb.sources.SplinedSourceWindow(
            z=window.z, W=window.counts, source_type=window.source_type, dlog10Ndm=window.slope, **bias
        )

    params.SourceWindows = [build_source_window(window) for window in windows]
    return camb.get_results(params).get_source_cls_dict(lmax=max_ell, raw_cl=True)
