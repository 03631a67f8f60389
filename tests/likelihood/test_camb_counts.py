"""The exact spectra against CAMB, and CAMB as the reference of a debiased run."""

from itertools import pairwise

import numpy as np
import pytest
from bessel import build_exact_model, compile_spectra, compute_max_error, unpack_spectra
from runs import KAPPA, NO_ASTROPHYSICS, SOURCE, build_survey_run
from scipy.interpolate import CubicSpline
from scipy.special import erf, ndtr

from heft_likelihoods import load_emulator, load_likelihood
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import LinearTheory
from heft_likelihoods.likelihood.limber_correction.camb_counts import compute_camb_excess
from heft_likelihoods.tracers.kinds import build_tracer_model

camb = pytest.importorskip("camb")

COSMOLOGY = {"H0": 67.0, "ombh2": 0.022445, "omch2": 0.1206, "As": 2.12605e-9, "ns": 0.96, "mnu": 0.06}
CAMB_MULTIPOLES = np.array(
    [*range(2, 12), *range(15, 40, 4), *range(40, 91, 5), 110, 130, 150, 175, *range(200, 451, 50)]
)
LINEAR_THEORY = {"heft_likelihoods.HEFT": {"nonlinear": False}}


def compute_newtonian_spectra(z, counts, bias, slope, fnl, max_ell):
    """Return CAMB's spectra of density, redshift-space distortions and magnification, with its own T(k) and D(z)."""
    params = camb.set_params(**COSMOLOGY, num_massive_neutrinos=3)
    params.set_matter_power(redshifts=np.linspace(1.5, 0, 16), kmax=3, silent=True)
    results = camb.get_results(params)
    k = np.geomspace(2e-5, 3, 200)  # 1/Mpc
    power = results.get_matter_power_interpolator(False, "delta_nonu", "delta_nonu", False, False, extrap_kmax=4)
    potential = 9 / 25 * 2 * np.pi**2 / k**3 * params.scalar_power(k)

    params = camb.set_params(**COSMOLOGY, num_massive_neutrinos=3, lmax=max_ell, lens_potential_accuracy=0)
    params.Want_CMB = params.Want_CMB_lensing = params.DoLensing = False
    terms = params.SourceTerms
    terms.limber_windows, terms.counts_lensing = False, True
    terms.counts_velocity = terms.counts_radial = terms.counts_timedelay = False
    terms.counts_ISW = terms.counts_potential = False
    params.SourceWindows = [
        camb.sources.SplinedSourceWindow(
            z=z_nodes,
            W=nz,
            dlog10Ndm=tracer_slope,
            k_bias=k,
            bias_kz=tracer_bias + 2 * 1.686 * fnl * (tracer_bias - 1) * np.sqrt(potential / power.P(z_nodes, k)).T,
        )
        for z_nodes, nz, tracer_bias, tracer_slope in zip(z, counts, bias, slope, strict=True)
    ]
    spectra = camb.get_results(params).get_source_cls_dict(lmax=max_ell, raw_cl=True)
    indices = range(1, len(z) + 1)
    return np.transpose([[spectra[f"W{i}xW{j}"] for j in indices] for i in indices])


@pytest.mark.slow
def test_density_rsd_and_magnification_match_camb(tmp_path):
    edges = [(0.67, 0.75, 0.007), (0.75, 0.86, 0.007), (0.5, 0.9, 0.1)]
    z = [np.linspace(low - 4 * width, high + 4 * width, 300) for low, high, width in edges]
    counts = [
        erf((z_nodes - low) / width) - erf((z_nodes - high) / width)
        for z_nodes, (low, high, width) in zip(z, edges, strict=True)
    ]
    bias, slope, survey_tracers = [0.9, 2.0, 2.5], [0.0, 1.0, 1.2], {}
    for index, table in enumerate(zip(z, counts, strict=True)):
        np.savetxt(tmp_path / f"{index}.txt", np.transpose(table))
        survey_tracers[f"g{index}"] = {"kind": "galaxies", "nz": str(tmp_path / f"{index}.txt"), "per_deg2": 1000}
    params = {f"{name}_g{i}": values[i] for name, values in {"b": bias, "smag": slope}.items() for i in range(3)}
    tracer_options = {name: {"bias": "linear"} for name in survey_tracers}
    run = build_survey_run(
        survey_tracers,
        COSMOLOGY | params | {"fNL": 0},
        bands=(10, 301, 10),
        projection="exact",
        tracers=tracer_options,
        every_spectrum=True,
    )
    likelihood = load_likelihood(run | {"theory": LINEAR_THEORY})
    (data,) = likelihood.data.values()
    for fnl in (0, 20, -20):
        expected = np.tensordot(
            data.spectra[0].window, compute_newtonian_spectra(z, counts, bias, slope, fnl, 300)[10:], 1
        )
        assert compute_max_error(unpack_spectra(likelihood.predict({"fNL": fnl}), 3), expected) < 5e-3


def test_ska2_table_is_spline_between_camb_multipoles(shared):
    spectra = np.load(shared / "ska2" / "camb_exact_bins2to15.npz")["cl"]
    scaled = spectra * (np.arange(501) * np.arange(1, 502))[:, None, None]
    ell, intermediate_ell = np.append(CAMB_MULTIPOLES, 500), np.arange(200, 351)
    assert compute_max_error(CubicSpline(ell, scaled[ell])(intermediate_ell), scaled[intermediate_ell]) < 1e-3


@pytest.mark.slow
def test_camb_reference_reproduces_ska2_spectra(shared):
    ell = CAMB_MULTIPOLES
    published, tracers = np.load(shared / "ska2" / "camb_exact_bins2to15.npz"), []
    for low, high in pairwise(published["edges"][1:]):
        z = np.linspace(low - 0.025, high + 0.025, 256)
        nz = z**1.736 * np.exp(-5.424 * z) * (ndtr((z - low) / 0.005) - ndtr((z - high) / 0.005))
        tracers.append(build_tracer_model("galaxies", z, nz, "linear", bias_table=(z, 0.554 * np.exp(0.783 * z))))
    model, data_model = LinearTheory(load_emulator()), build_exact_model(tracers, ell)
    cosmology, nuisances = Cosmology(**COSMOLOGY), {"smag": np.zeros(14)}
    actual = compile_spectra(model, data_model)(cosmology, nuisances)
    assert compute_max_error(actual, published["cl"][ell]) > 0.02
    actual += unpack_spectra(compute_camb_excess(data_model, model, cosmology, nuisances, rsd=True), 14)
    assert compute_max_error(actual, published["cl"][ell]) < 5e-3


@pytest.mark.slow
def test_camb_excess_is_small_for_lensing_cross_spectra():
    lens = {"kind": "galaxies", "nz": {"gaussian": {"mean": 0.6, "sigma": 0.08}}, "per_deg2": 300}
    params = COSMOLOGY | NO_ASTROPHYSICS | {"b1_g": 1.5, "b2_g": 0, "bs_g": 0, "smag_g": 1.0, "fNL": 50, "dz_g": 0.03}
    params |= {"A_IA": 1.0, "m_s": 0.05, "wz_g": 1.2}
    run = build_survey_run(
        {"g": lens, "s": SOURCE, "k": KAPPA}, params, bands=(10, 100, 5), every_spectrum=True, projection="debiased"
    )
    run["likelihood"]["heft_likelihoods.AngularSpectra"] |= {"reference": "camb", "mock": "exact"}
    likelihood = load_likelihood(run)
    (data,) = likelihood.data.values()
    assert 1e-5 < compute_max_error(unpack_spectra(likelihood.predict({}), 3), unpack_spectra(data.values, 3)) < 5e-3
