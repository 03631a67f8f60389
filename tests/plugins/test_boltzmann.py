import jax
import numpy as np
import pytest
from cobaya import run

from heft_likelihoods import load_emulator
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.boltzmann_spectra import BoltzmannOutput, BoltzmannSpectraModel
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.plugins.theories.pure import SPECTRA_REQUIREMENT
from heft_likelihoods.workflows.predict.prediction import predict_dataset

pytest.importorskip("velocileptors")

POINT = {"H0": 58.0, "ombh2": 0.021, "omch2": 0.11, "As": 2.4e-9, "ns": 0.95, "mnu": 0.24, "w": -0.8, "wa": -0.6}
CLASS_SETTINGS = {"N_ncdm": 1, "deg_ncdm": 3, "N_ur": 0.00441, "Omega_Lambda": 0, "non_linear": "none"}
CLASS_NAMES = {"ombh2": "omega_b", "omch2": "omega_cdm", "mnu": "m_ncdm"}
CAMB_SETTINGS = {"num_massive_neutrinos": 3, "dark_energy_model": "ppf"}
SURVEY = {
    "f_sky": 0.4,
    "bands": {"min": 30, "max": 500, "count": 6},
    "tracers": {
        "g": {"kind": "galaxies", "nz": {"gaussian": {"mean": 0.7, "sigma": 0.1}}, "per_deg2": 300},
        "kappa": {"kind": "cmb_lensing", "noise": 1e-7},
    },
}
LIKELIHOOD_OPTIONS = {
    "data": {"survey": SURVEY},
    "spectra": [{"tracers": pair} for pair in (["g", "g"], ["g", "kappa"], ["kappa", "kappa"])],
    "projection": "limber",
    "extrapolate": True,
}
BIAS = {"b1_g": 1.1, "b2_g": 0.5, "bs_g": -0.3, "smag_g": 1.0, "bk2_matter": 0, "R_matter": 2}
Z = np.array([0.0, 0.4, 1.0, 2.0, 6.0, 500.0])


def build_theory_run(code, params=POINT, extra_args=None, **options):
    pytest.importorskip(code)
    if code == "classy":
        params = {CLASS_NAMES.get(name, name): value / 3 if name == "mnu" else value for name, value in params.items()}
    settings = {"classy": CLASS_SETTINGS, "camb": CAMB_SETTINGS}[code] if extra_args is None else extra_args
    theory = {code: {"extra_args": dict(settings)}, "heft_likelihoods.Boltzmann": options}
    return {"theory": theory, "params": dict(params), "likelihood": {"one": None}}


def compute_spectrum_grid(info):
    """Return the power spectrum grid at `Z`, or None if the point is rejected."""
    model = open_model(
        info | {"likelihood": {"any": {"external": lambda _self: 0, "requires": {SPECTRA_REQUIREMENT: None}}}}
    )
    theory = model.theory["heft_likelihoods.Boltzmann"]
    with jax.enable_x64(True):
        return theory.compute_power_spectra(theory.get_heft_tables(), Z) if np.isfinite(model.loglike({})[0]) else None


def compute_galaxy_power(basis):
    weights, (i, j) = np.array([0, 1, 1.1, 0.25, -0.3]), np.tril_indices(5)
    return np.einsum("p,zpk->zk", (2 - (i == j)) * weights[i] * weights[j], basis)


@pytest.fixture(scope="module")
def camb_grid():
    return compute_spectrum_grid(build_theory_run("camb"))


def test_linear_amplitude_propagates_through_loop_terms():
    model, cosmology, k = BoltzmannSpectraModel.from_file(), Cosmology(**POINT), WAVENUMBERS[WAVENUMBERS < 3]
    linear = model.emulator.linear_spectra(POINT, model.z, k)
    baseline, amplified = (
        model.compute_state(cosmology, BoltzmannOutput(None, 0, 0, 0, 0, 0, model.z, k, factor * linear)).basis[0]
        for factor in (1, 1.01)
    )
    np.testing.assert_allclose(baseline[:3], model.emulator.basis_spectra(POINT, 0, WAVENUMBERS)[0, :3], rtol=2e-4)
    log_slope = np.log(amplified / baseline)[:, : len(k)] / np.log(1.01)
    np.testing.assert_allclose(log_slope[0, k < 0.01], 1, atol=0.02)  # linear theory
    np.testing.assert_allclose(log_slope[9, k < 0.1], 2, atol=0.05)  # δ² × δ²
    assert 1.3 < np.interp(0.8, k, log_slope[0]) < 2


def test_classy_and_camb_agree(camb_grid):
    class_grid = compute_spectrum_grid(build_theory_run("classy"))
    k_mask = (WAVENUMBERS > 0.005) & (WAVENUMBERS < 0.95)
    np.testing.assert_allclose(class_grid.basis[:, :3, k_mask], camb_grid.basis[:, :3, k_mask], rtol=0.003)
    np.testing.assert_allclose(
        compute_galaxy_power(class_grid.basis)[:, k_mask], compute_galaxy_power(camb_grid.basis)[:, k_mask], rtol=0.003
    )
    np.testing.assert_allclose(class_grid.potential, camb_grid.potential, rtol=0.01)


def test_basis_spectra_match_heft(camb_grid):
    matter_mask = WAVENUMBERS > 0.005
    galaxy_mask = matter_mask & (WAVENUMBERS < 0.95)
    expected = load_emulator().basis_spectra(POINT, Z, WAVENUMBERS)
    np.testing.assert_allclose(camb_grid.basis[:, :3, matter_mask], expected[:, :3, matter_mask], rtol=0.006)
    np.testing.assert_allclose(
        compute_galaxy_power(camb_grid.basis)[:, galaxy_mask],
        compute_galaxy_power(expected)[:, galaxy_mask],
        rtol=0.006,
    )


@pytest.mark.slow
def test_band_powers_match_heft():
    likelihood = {"likelihood": {"heft_likelihoods.AngularSpectra": LIKELIHOOD_OPTIONS}, "params": POINT | BIAS}
    actual = predict_dataset(open_model(build_theory_run("camb") | likelihood))
    expected = predict_dataset(open_model({"theory": {"heft_likelihoods.HEFT": None}} | likelihood))
    np.testing.assert_allclose(actual.values, expected.values, rtol=0.004)


@pytest.mark.slow
@pytest.mark.parametrize(("code", "extra_args"), [("camb", {}), ("classy", {"non_linear": "none"})])
def test_linear_theory_with_massless_neutrinos(code, extra_args):
    params = {name: POINT[name] for name in ("H0", "ombh2", "omch2", "As", "ns")}
    actual = compute_spectrum_grid(
        build_theory_run(code, params | ({"mnu": 0} if code == "camb" else {}), extra_args, nonlinear=False)
    )
    expected = load_emulator().linear_spectra(params | {"mnu": 0}, Z, WAVENUMBERS)[1]
    k_mask = (WAVENUMBERS > 0.005) & (WAVENUMBERS < 0.5)
    np.testing.assert_allclose(actual.basis[:, 2, k_mask], expected[:, k_mask], rtol=0.003)
    assert not np.any(actual.basis[:, 6:])


@pytest.mark.parametrize(
    ("code", "params", "extra_args", "message"),
    [
        ("camb", {"omk": 0.01}, CAMB_SETTINGS, "omk = 0.01.*curvature"),
        ("camb", {"nnu": {"prior": {"min": 2, "max": 4}}}, CAMB_SETTINGS, "nnu varies.*N_eff"),
        ("camb", {}, {"dark_energy_model": "ppf"}, "1 massive neutrinos.*num_massive_neutrinos: 3"),
        ("camb", {}, CAMB_SETTINGS | {"neutrino_hierarchy": "normal"}, r"\(normal\)"),
        ("camb", {"H0": {"prior": {"min": 40, "max": 100}}}, CAMB_SETTINGS, "prior on H0 lies outside"),
        ("classy", {"Omega_k": {"prior": {"min": -0.1, "max": 0.1}}}, CLASS_SETTINGS, "Omega_k varies.*curvature"),
        ("classy", {}, CLASS_SETTINGS | {"deg_ncdm": 1, "N_ur": 2.0328}, "1 massive neutrinos.*deg_ncdm: 3"),
        ("classy", {}, {"N_ncdm": 1, "deg_ncdm": 3, "Omega_Lambda": 0}, "N_eff = 6.08"),
        ("classy", {}, {"N_ncdm": 1, "deg_ncdm": 3, "N_ur": 0.00441}, "Omega_Lambda: 0"),
        ("classy", {"nrun": 0.01}, CLASS_SETTINGS, "running"),
    ],
)
def test_unsupported_settings_are_rejected(code, params, extra_args, message):
    with pytest.raises(InputError, match=message):
        compute_spectrum_grid(build_theory_run(code, POINT | params, extra_args))


def test_nonstandard_expansion_history_is_rejected():
    pytest.importorskip("classy")
    with pytest.raises(Exception, match=r"H\(z\) is .* from that of flat w0waCDM"):
        compute_spectrum_grid(build_theory_run("classy", POINT, CLASS_SETTINGS | {"T_ncdm": 0.8}))


def test_out_of_bounds_point_is_rejected():
    assert compute_spectrum_grid(build_theory_run("camb", POINT | {"w": -0.1, "wa": -0.1})) is None


def test_boltzmann_code_is_required():
    with pytest.raises(InputError, match="needs one of classy and camb"):
        open_model({"theory": {"heft_likelihoods.Boltzmann": None}, "likelihood": {"one": None}})


def compute_mock_cmb_loglike(_self):
    """A likelihood of the amplitude of the first acoustic peak."""
    return -(((_self.provider.get_Cl(ell_factor=True)["tt"][220] - 5700) / 200) ** 2) / 2


@pytest.mark.parametrize("code", ["camb", pytest.param("classy", marks=pytest.mark.slow)])
def test_solver_call_is_shared_with_cmb_likelihood(code):
    theta, scale = {"camb": ("cosmomc_theta", 0.01), "classy": ("theta_s_100", 1)}[code]
    params = {"ombh2": 0.0224, "omch2": 0.12, "As": 2.1e-9, "ns": 0.965, "mnu": 0.06, "w": -1, "tau": 0.054}
    params |= {theta: {"prior": {"min": 1.03 * scale, "max": 1.05 * scale}}, "H0": None, "S8": None, **BIAS}
    info = build_theory_run(code, params) | {"sampler": {"evaluate": {"N": 2, "seed": 0}}, "timing": True}
    info["likelihood"] = {
        "heft_likelihoods.AngularSpectra": LIKELIHOOD_OPTIONS | {"fiducial": {"H0": 67.4}},
        "cmb": {"external": compute_mock_cmb_loglike, "requires": {"Cl": {"tt": 300}}},
    }
    _, sampler = run(info)
    points = sampler.products()["sample"]
    assert np.isfinite(points["chi2"]).all() and np.all(abs(points["S8"] - 0.83) < 0.06)
    assert np.ptp(points["H0"]) > 0.1 and np.ptp(points["chi2__heft_likelihoods.AngularSpectra"]) > 0
    assert sampler.model.theory[code].timer.n == 2
