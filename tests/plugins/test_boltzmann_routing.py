"""Under `Boltzmann`, the Boltzmann code receives every parameter, and mocks have that code's cosmology."""

import numpy as np
import pytest
from cli_support import TRUE_BIAS
from runs import COSMOLOGY, KAPPA, LENS, build_survey_run, build_uniform_param

from heft_likelihoods import InputError
from heft_likelihoods.plugins.run import get_spectra_likelihood, open_model
from heft_likelihoods.workflows.predict.prediction import predict_dataset

pytest.importorskip("velocileptors")
pytest.importorskip("classy")

LINEAR_BIAS = {"b_g": 2.0, "smag_g": 0.4}
MASSLESS_CLASS = {"classy": {"extra_args": {"non_linear": "none"}}}


def build_run(solver, params, nonlinear=False, **options):
    if not nonlinear:
        options["tracers"] = {"g": {"bias": "linear"}}
    run = build_survey_run({"g": LENS, "kappa": KAPPA}, (TRUE_BIAS if nonlinear else LINEAR_BIAS) | params, **options)
    return run | {"theory": solver | {"heft_likelihoods.Boltzmann": {"nonlinear": nonlinear}}}


def compute_chi2(model, point):
    likelihood = get_spectra_likelihood(model)
    return -2 * model.loglikes(point, return_derived=False)[0] - likelihood.built.log_determinant


@pytest.mark.slow
def test_class_receives_claimed_density():
    params = {
        "ombh2": None,
        "omch2": None,
        "mnu": None,
        "omega_b": 0.0224,
        "omega_cdm": build_uniform_param(0.1, 0.14, 0.11),
    }
    run = build_run({"solver": MASSLESS_CLASS["classy"] | {"class": "classy"}}, params)
    run["likelihood"]["bbn"] = "lambda omega_b, omega_cdm: 0.0"
    model = open_model(run)
    assert get_spectra_likelihood(model).resolve_point().cosmology.omch2 == pytest.approx(0.11, rel=1e-4)
    actual = compute_chi2(model, [0.135]) - compute_chi2(model, [0.11])

    emulator_run = build_survey_run({"g": LENS, "kappa": KAPPA}, LINEAR_BIAS | {"mnu": 0, "omch2": params["omega_cdm"]})
    emulator_run["likelihood"]["heft_likelihoods.AngularSpectra"]["tracers"] = {"g": {"bias": "linear"}}
    emulator_model = open_model(emulator_run | {"theory": {"heft_likelihoods.HEFT": {"nonlinear": False}}})
    expected = compute_chi2(emulator_model, [0.135]) - compute_chi2(emulator_model, [0.11])
    assert expected > 10 and actual == pytest.approx(expected, rel=0.03)


def test_non_class_parameter_name_is_rejected():
    run = build_run(MASSLESS_CLASS, {"ombh2": None, "omch2": None, "omega_b": 0.0224, "omega_cdm": 0.12, "mnu": 0.2})
    run["likelihood"]["laboratory"] = "lambda mnu: 0.0"
    with pytest.raises(InputError, match=r"params\.mnu doesn't reach classy"):
        open_model(run)


def test_curvature_claimed_by_another_likelihood_is_rejected():
    densities = {"ombh2": None, "omch2": None, "mnu": None, "omega_b": 0.0224, "omega_cdm": 0.12}
    run = build_run(MASSLESS_CLASS, densities | {"omk": build_uniform_param(-0.1, 0.1, 0)})
    run["likelihood"]["distance"] = "lambda omk: 0.0"
    with pytest.raises(InputError, match=r"omk varies.*curvature"):
        open_model(run)


def test_mock_cosmology_follows_extra_args_theta_and_pivot():
    extra_args = {"num_massive_neutrinos": 3, "mnu": 0.3, "w": -0.9, "pivot_scalar": 0.002}
    params = {"mnu": None, "H0": None, "cosmomc_theta": build_uniform_param(0.0102, 0.0106, 0.0104)}
    model = open_model(build_run({"camb": {"extra_args": extra_args}}, params))
    cosmology = get_spectra_likelihood(model).resolve_point().cosmology
    assert (cosmology.mnu, cosmology.w) == pytest.approx((0.3, -0.9), rel=3e-3)
    assert cosmology.As == pytest.approx(2.1e-9 * (0.05 / 0.002) ** (0.96 - 1), rel=5e-3)
    assert 55 < cosmology.H0 < 65
    assert compute_chi2(model, [0.0104]) == pytest.approx(0, abs=0.3)


@pytest.mark.slow
def test_single_minimal_mass_neutrino_changes_spectra_as_in_hmcode():
    """One massive neutrino gives 0.3 to 0.6% less power than three of the same total mass."""
    camb = pytest.importorskip("camb")
    assert COSMOLOGY["mnu"] == 0.06

    def compute_spectra(neutrino_count):
        """Return g x g, and CAMB's non-linear cold spectrum at the mean redshift of g."""
        settings, z = {"num_massive_neutrinos": neutrino_count}, LENS["nz"]["gaussian"]["mean"]
        data = predict_dataset(open_model(build_run({"camb": {"extra_args": settings}}, {}, nonlinear=True)))
        options = {"redshifts": [z, 0], "kmax": 10, "NonLinear": "NonLinear_pk", "WantCls": False}
        results = camb.get_results(camb.set_params(**COSMOLOGY, **settings, **options, halofit_version="mead2020"))
        power = results.get_matter_power_interpolator(
            var1="delta_nonu", var2="delta_nonu", hubble_units=False, k_hunit=False
        )
        return data.values[data.slices[0]], power.P(
            z, (data.spectra[0].ell + 0.5) / results.comoving_radial_distance(z)
        )

    actual, expected = np.divide(compute_spectra(1), compute_spectra(3))
    assert expected.max() < 0.998
    np.testing.assert_allclose(actual, expected, rtol=0.0015)
