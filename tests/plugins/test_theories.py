"""`HEFT` and `Halofit` as Cobaya components."""

import numpy as np
import pytest
from cobaya import get_model
from cobaya.log import LoggedError
from runs import COSMOLOGY, build_normal_param, build_uniform_param

Z = np.array([0.0, 0.5, 2.0])
STENCIL_Z = np.array([0.48, 0.52])
PRODUCTS = ("Hubble", "angular_diameter_distance", "comoving_radial_distance", "sigma8_z", "fsigma8")
PAIRS = [("delta_tot", "delta_tot"), ("delta_nonu", "delta_nonu")]


def build_model(params, theory="heft_likelihoods.HEFT", requires=None, **options):
    def compute_constant_loglike(_self=None):
        return 0.0

    likelihood = {"external": compute_constant_loglike, "requires": requires or {"rdrag": None}}
    return get_model({"theory": {theory: options}, "likelihood": {"constant": likelihood}, "params": params})


def test_products_match_camb():
    params = COSMOLOGY | {"H0": 60.0, "mnu": 0.2, "w": -0.7, "wa": -0.9}
    spectra = {"z": Z, "k_max": 2, "nonlinear": [False, True], "vars_pairs": PAIRS}
    settings = {"num_massive_neutrinos": 3, "dark_energy_model": "ppf", "halofit_version": "mead2020"}
    providers = []
    for theory, options in ("heft_likelihoods.HEFT", {}), ("camb", {"extra_args": settings, "path": "global"}):
        requires = {name: {"z": [*Z, *STENCIL_Z]} for name in PRODUCTS} | {
            "rdrag": None,
            "Pk_interpolator": dict(spectra),
        }
        model = build_model(params, theory, requires, **options)
        model.loglike({})
        providers.append(model.provider)
    heft_provider, camb_provider = providers

    # The emulator follows CLASS, whose spectra may differ from CAMB's by 0.3%, and so σ8 by half of that.
    for name, tolerance in zip(PRODUCTS[:4], (2e-4, 2e-4, 2e-4, 1.5e-3), strict=True):
        np.testing.assert_allclose(
            *(getattr(provider, f"get_{name}")(Z) for provider in providers), rtol=tolerance, atol=1e-9
        )
    # fσ8 is dσ8/d ln a of total matter, as in CLASS. CAMB's own comes from the velocities of cold matter.
    expected_fsigma8 = -(1 + Z[1]) * np.diff(camb_provider.get_sigma8_z(STENCIL_Z))[0] / np.diff(STENCIL_Z)[0]
    assert heft_provider.get_fsigma8(Z[1])[0] == pytest.approx(expected_fsigma8, rel=3e-3)
    assert heft_provider.get_param("rdrag") == pytest.approx(camb_provider.get_param("rdrag"), rel=5e-4)
    k = np.geomspace(1e-3, 0.5, 60)
    # CAMB's non-linear spectrum is HMcode, which is accurate to 2.5% rms.
    for pair, nonlinear, tolerance in (PAIRS[0], False, 4e-3), (PAIRS[1], False, 4e-3), (PAIRS[0], True, 0.05):
        actual, expected = (provider.get_Pk_interpolator(pair, nonlinear).P(Z, k) for provider in providers)
        np.testing.assert_allclose(actual, expected, rtol=tolerance)


def test_desi_bao_reproduces_published_omegam(shared, tmp_path):
    (bao_directory := tmp_path / "data" / "bao_data").mkdir(parents=True)
    (bao_directory / "desi_bao_dr2").symlink_to(shared / "bao_data" / "desi_bao_dr2")
    (bao_directory / "version.dat").write_text("99")  # as `cobaya-install` writes it, above any minimum version
    params = COSMOLOGY | {
        "omegam": build_uniform_param(0.2, 0.4, 0.3),
        "H0": build_uniform_param(60, 78, 68),
        "rdrag": None,
    }
    del params["omch2"]
    info = {"theory": {"heft_likelihoods.HEFT": None}, "likelihood": {"bao.desi_dr2": None}, "params": params}
    model = get_model(info, packages_path=str(tmp_path))
    omegam, hubble = np.linspace(0.26, 0.34, 33), np.linspace(66, 71.5, 40)
    results = [[model.loglike({"omegam": density, "H0": h0}) for h0 in hubble] for density in omegam]
    loglike = np.array([[value for value, _ in row] for row in results])
    # DESI's prior is flat in h r_drag.
    h0_rdrag = hubble * np.array([[derived[0] for _, derived in row] for row in results])
    marginal_density = np.trapezoid(np.exp(loglike - loglike.max()), h0_rdrag)
    mean = np.average(omegam, weights=marginal_density)
    assert mean == pytest.approx(0.2975, abs=3e-4)
    assert np.sqrt(np.average((omegam - mean) ** 2, weights=marginal_density)) == pytest.approx(0.0086, abs=2e-4)


def test_parameter_aliases_give_same_cosmology():
    requirements = {"Hubble": {"z": Z}, "sigma8_z": {"z": Z}}
    reference_model = build_model(
        COSMOLOGY | {"w": -0.9, "wa": -0.2, "sigma8": None, "omegam": None, "S8": None}, requires=dict(requirements)
    )
    sigma8, omegam, s8 = reference_model.loglike({})[1]
    assert s8 == pytest.approx(sigma8 * np.sqrt(omegam / 0.3))
    assert omegam == pytest.approx((0.1424 + 0.06 / 93.14) / 0.67**2)
    class_params = {
        "h": 0.67,
        "omega_b": 0.0224,
        "omega_cdm": 0.12,
        "ln_A_s_1e10": np.log(21),
        "n_s": 0.96,
        "m_ncdm": 0.02,
    }
    class_params["deg_ncdm"] = 3
    late_time_params = {"H0": 67, "omegab": 0.0224 / 0.67**2, "omegam": omegam, "sigma8": sigma8, "ns": 0.96}
    for params in class_params | {"w0_fld": -0.9, "wa_fld": -0.2}, late_time_params | {"w": -0.9, "wa": -0.2}:
        alias_model = build_model(params, requires=dict(requirements))
        alias_model.loglike({})
        np.testing.assert_allclose(
            alias_model.provider.get_Hubble(Z), reference_model.provider.get_Hubble(Z), rtol=1e-10
        )
        np.testing.assert_allclose(
            alias_model.provider.get_sigma8_z(Z), reference_model.provider.get_sigma8_z(Z), rtol=1e-5
        )


def test_out_of_bounds_points_are_rejected_and_counted():
    model = build_model(COSMOLOGY | {"w": build_uniform_param(-1.5, 0, -1), "wa": build_uniform_param(-3, 0.5, 0)})
    assert [model.loglike(point)[0] for point in ([-1, 0], [-0.2, 0.1], [-0.2, -1])] == [0, -np.inf, 0]
    assert model.theory["heft_likelihoods.HEFT"].rejected_count == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"H0": build_uniform_param(40, 80, 67)},
            r"^30.0% of the prior on H0 lies outside the theory's parameter bounds, 52 <= H0 <= 82\.$",
        ),
        ({"ns": build_normal_param(0.96, 0.012)}, r"0.6% of the prior on ns lies outside .* 0.93 <= ns <= 1.01"),
        ({"mnu": 0.7}, "mnu = 0.7 lies outside"),
        ({"sigma8": 0.8}, "both set As"),
        ({"ns": None}, "lacks ns"),
    ],
)
def test_invalid_cosmology_raises_at_initialisation(overrides, message):
    with pytest.raises(LoggedError, match=message):
        build_model({name: value for name, value in (COSMOLOGY | overrides).items() if value is not None})


def test_negligible_prior_mass_out_of_bounds_is_accepted():
    assert build_model(COSMOLOGY | {"ns": build_normal_param(0.9649, 0.008)}).loglike([0.96])[0] == 0


def test_boltzmann_code_with_heft_is_rejected():
    with pytest.raises(LoggedError, match=r"would ignore camb\. Use heft_likelihoods\.Boltzmann"):
        get_model(
            {"theory": {"camb": None, "heft_likelihoods.HEFT": None}, "likelihood": {"one": None}, "params": COSMOLOGY}
        )


def test_linear_theory_has_no_non_linear_power():
    requires = {"Pk_grid": {"z": Z, "k_max": 2, "nonlinear": [False, True]}}
    model = build_model(COSMOLOGY, "heft_likelihoods.Halofit", requires, nonlinear=False)
    model.loglike({})
    np.testing.assert_allclose(
        *(model.provider.get_Pk_grid(nonlinear=is_nonlinear)[2] for is_nonlinear in (True, False)), rtol=1e-10
    )
