"""The examples of the guide to extending, run as a user would."""

import importlib
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pyccl
import pytest
import sacc
from cli_support import run_heft, write_run
from numpy.testing import assert_allclose
from runs import COSMOLOGY, KAPPA, build_survey_run, build_uniform_param
from scipy import stats

import yaml
from heft_likelihoods import Dataset, InputError, Parameters, build_likelihood, load_emulator, load_likelihood
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.statistics.band_powers import BandPowers

GUIDE = Path(__file__).parents[1] / "docs" / "guides" / "extending.md"
EXAMPLE_FILES = dict(re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', GUIDE.read_text(encoding="utf-8"), re.M | re.S))
Z = np.linspace(0.05, 1.6, 200)
NZ = np.exp(-(((Z - 0.7) / 0.2) ** 2) / 2)
ELL = np.array([6, 10, 16, 25, 40, 60])
TRUE_BIAS, TRUE_AMPLITUDE = 1.7, 1.3
NO_BARYONS = {"baryons": "none", "every_spectrum": True}


@pytest.fixture(autouse=True)
def example_directory(tmp_path, monkeypatch):
    for name, text in EXAMPLE_FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    yield
    for name in EXAMPLE_FILES:
        sys.modules.pop(Path(name).stem, None)


def write_isw_data(*, is_limber):
    """Write pyccl's g x g and g x T to isw.sacc, and return them."""
    h_squared = 0.67**2
    cosmology = pyccl.Cosmology(
        Omega_c=0.12 / h_squared, Omega_b=0.0224 / h_squared, h=0.67, sigma8=0.81, n_s=0.96,
        transfer_function="eisenstein_hu",
    )  # fmt: skip
    galaxies = pyccl.NumberCountsTracer(
        cosmology, has_rsd=not is_limber, dndz=(Z, NZ), bias=(Z, np.full_like(Z, TRUE_BIAS))
    )
    options = {} if is_limber else {"l_limber": 100, "fkem_chi_min": 1.0, "fkem_Nchi": 2000}
    tracers = galaxies, pyccl.ISWTracer(cosmology)
    auto, cross = (pyccl.angular_cl(cosmology, galaxies, tracer, ELL, **options) for tracer in tracers)
    data = sacc.Sacc()
    data.add_tracer("NZ", "g", Z, NZ, quantity="galaxy_density")
    data.add_tracer("Map", "T", 0, [0, 1000], [1, 1], quantity="cmb_temperature")
    data.add_ell_cl("cl_00", "g", "g", ELL, auto)
    data.add_ell_cl("cl_00", "g", "T", ELL, TRUE_AMPLITUDE * cross)
    data.add_covariance(np.diag((0.05 * data.mean) ** 2))
    data.save_fits("isw.sacc")
    return data.mean


def read_isw_run(**options):
    run = yaml.safe_load(EXAMPLE_FILES["isw.yaml"])
    run["likelihood"]["heft_likelihoods.AngularSpectra"] |= options
    return run


def test_isw_example_is_under_60_lines():
    assert len((EXAMPLE_FILES["isw.py"] + EXAMPLE_FILES["isw.yaml"]).splitlines()) < 60


@pytest.mark.parametrize(("projection", "tolerance"), [("limber", 3e-3), ("exact", 1e-2)])
def test_isw_spectra_match_pyccl(projection, tolerance):
    expected = write_isw_data(is_limber=projection == "limber")
    likelihood = load_likelihood(read_isw_run(projection=projection))
    assert_allclose(likelihood.predict({"b_g": TRUE_BIAS, "A_ISW": TRUE_AMPLITUDE}), expected, rtol=tolerance)


def test_fit_of_guide_run_recovers_isw_amplitude():
    write_isw_data(is_limber=False)
    run_heft("fit", "isw.yaml", "-o", "best.yaml")
    summary = yaml.safe_load(Path("best.yaml").read_text())
    for name, expected in {"b_g": TRUE_BIAS, "A_ISW": TRUE_AMPLITUDE}.items():
        assert summary["params"][name] == pytest.approx(expected, abs=0.3 * summary["errors"][name])
    assert summary["errors"]["A_ISW"] < 0.1


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([], "needs `terms`"),
        (["isw.Missing"], "'isw.Missing' can't be imported"),
        (["damping.GaussianDamping"], "not a subclass of heft_likelihoods.TracerTerm"),
        (["heft_likelihoods.TracerTerm"], "must implement compute_kernel"),
    ],
)
def test_invalid_term_is_rejected(terms, message):
    write_isw_data(is_limber=True)
    with pytest.raises(InputError, match=message):
        load_likelihood(read_isw_run(tracers={"T": {"kind": "custom", "terms": terms}}))


def test_power_modifier_matches_pyccl():
    params = {"As": None, "sigma8": 0.81, "mnu": 0.0}
    run = build_survey_run(
        {"kappa": KAPPA}, params, "Halofit", power_modifiers=["damping.GaussianDamping"], **NO_BARYONS
    )
    likelihood = load_likelihood(run)
    actual = likelihood.predict({"damping_length": 1.5}) / likelihood.predict({"damping_length": 0.0})

    cosmology = pyccl.Cosmology(
        Omega_c=0.12 / 0.67**2, Omega_b=0.0224 / 0.67**2, h=0.67, sigma8=0.81, n_s=0.96,
        transfer_function="eisenstein_hu",
    )  # fmt: skip
    cosmology.compute_nonlin_power()
    power, kappa = cosmology.get_nonlin_power(), pyccl.CMBLensingTracer(cosmology, z_source=1090)
    a, ln_k, values = power.get_spline_arrays()
    damping = np.exp(-((np.exp(ln_k) / 0.67 * 1.5) ** 2).clip(max=50))
    damped_power = pyccl.Pk2D(a_arr=a, lk_arr=ln_k, pk_arr=np.log(values * damping))
    ((band_powers,),) = (data.spectra for data in likelihood.data.values())
    damped, undamped = (
        band_powers.window @ pyccl.angular_cl(cosmology, kappa, kappa, band_powers.window_ell, p_of_k_a=spectrum)
        for spectrum in (damped_power, power)
    )
    assert actual[-1] < 0.95
    assert_allclose(actual, damped / undamped, rtol=2e-3)


@pytest.mark.parametrize("extrapolate", [True, False])
def test_two_statistics_share_a_tracer_pair(monkeypatch, x64, extrapolate):
    monkeypatch.syspath_prepend(Path.cwd())
    variance = importlib.import_module("smoothed_variance").SmoothedVariance(("g", "g"), np.array([2.0, 30.0, 60.0]))
    ell = variance.multipoles
    band_powers = BandPowers(("g", "g"), ell[:200], ell[:200], np.eye(200))
    parameters = Parameters({"b_g": stats.uniform(0, 3)}, {"b_g": 1.5}, COSMOLOGY | {"smag_g": 0.4})
    config = {"projection": "limber", "tracers": {"g": {"bias": "linear"}}, "allow_poor_fit": True}

    def predict_data(spectra, errors, **options):
        data = Dataset("mock", {"g": Tracer("galaxies", Z, NZ)}, spectra, 0 * errors, np.diag(errors**2))
        built_likelihood = build_likelihood(config | options, data, load_emulator(), parameters)
        posterior, likelihood = built_likelihood.build_posterior(), built_likelihood.term
        compute_arguments = jax.jit(lambda x: posterior.compute_arguments(likelihood, posterior.compute_params(x)))
        arguments = compute_arguments(np.array([1.5]))
        return likelihood.data.spectra, np.asarray(jax.jit(likelihood.predict_data)(*arguments))

    full_range = replace(band_powers, ell=ell, window_ell=ell, window=np.eye(len(ell)))
    c_ell = predict_data((full_range,), np.ones(len(ell)), extrapolate=True)[1]
    expected = variance.matrix @ c_ell
    spectra, actual = predict_data(
        (band_powers, variance), np.append(c_ell[:200], 0.02 * expected), extrapolate=extrapolate
    )
    first_index = 0 if extrapolate else 1  # the narrowest beam depends on k > kmax
    assert [spectrum.name for spectrum in spectra] == ["cl", "variance"]
    assert spectra[1].coordinate.tolist() == variance.coordinate[first_index:].tolist()
    assert_allclose(actual, np.append(c_ell[: spectra[0].size], expected[first_index:]), rtol=1e-3)


def test_likelihood_term_is_fitted_and_equals_cobaya_logp(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    run = build_survey_run(
        {"kappa": KAPPA}, {"As": None, "sigma8": build_uniform_param(0.7, 0.9, 0.81)}, "Halofit", **NO_BARYONS
    )
    run_heft("fit", write_run(Path("single.yaml"), run), "-o", "single_fit.yaml")
    run["likelihood"]["sigma8_prior.Sigma8Prior"] = None
    run_heft("fit", write_run(Path("joint.yaml"), run), "-o", "joint_fit.yaml")
    single_fit, joint_fit = (yaml.safe_load(Path(f"{name}_fit.yaml").read_text()) for name in ("single", "joint"))
    weights = np.array([single_fit["errors"]["sigma8"], 0.01]) ** -2
    assert joint_fit["params"]["sigma8"] == pytest.approx(np.average([0.81, 0.78], weights=weights), abs=5e-4)

    likelihood = load_likelihood(run)
    value, gradient = likelihood.value_and_grad({"sigma8": 0.81})
    assert value == pytest.approx(likelihood.model.loglike({"sigma8": 0.81}, return_derived=False), abs=1e-5)
    assert gradient["sigma8"] == pytest.approx(-0.03 / 0.01**2, rel=1e-3)
