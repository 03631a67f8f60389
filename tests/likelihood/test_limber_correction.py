"""The first-order correction to Limber's spectra against the exact spectra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import (
    COSMOLOGY,
    KAPPA,
    LENS,
    NO_ASTROPHYSICS,
    SOURCE,
    build_survey_run,
    build_uniform_param,
    get_likelihood_term,
)

from heft_likelihoods import load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.likelihood.limber_correction.correction import Debiaser
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.plugins.run import get_spectra_likelihood, open_model
from heft_likelihoods.projection.non_limber import NonLimberProjection
from heft_likelihoods.workflows.predict.prediction import predict_dataset


def compute_chi2(likelihood, difference):
    return np.sum((get_likelihood_term(likelihood).whitening @ difference) ** 2)


@pytest.mark.slow
def test_correction_derivative_matches_exact_for_every_nuisance(monkeypatch):
    compute_integrals = NonLimberProjection.compute_integrals

    def compute_integrals_with_b2(projection, power_grid, nuisances):
        """Add a dependence of the integrals on a nuisance that they don't otherwise read."""
        return [terms * (1 + nuisances["b2"].sum()) for terms in compute_integrals(projection, power_grid, nuisances)]

    monkeypatch.setattr(NonLimberProjection, "compute_integrals", compute_integrals_with_b2)
    params = NO_ASTROPHYSICS | {"b1_g": 1.0, "b2_g": 0.2, "bs_g": 0.1, "smag_g": 0.9, "p_g": 0.8, "wz_g": 1.0}
    params |= {"fNL": 30.0, "A_IA": 1.0, "eta_IA": 0.5, "dz_s": 0.0}
    marginalise = {"dz_g": {"scale": 0.002}, "m_s": {"scale": 0.02}}
    run = build_survey_run(
        {"g": LENS, "s": SOURCE}, params, bands=(2, 30, 3), marginalise=marginalise, every_spectrum=True
    )
    component = get_spectra_likelihood(open_model(run))
    debiaser, parameter_map = Debiaser(component.likelihood_spec, component.term), component.term.parameter_map
    point = ParameterPoint(PLANCK, dict.fromkeys(parameter_map.names, 0.0) | params)
    correction = debiaser.build_corrected_likelihood(point, debiaser.compute_excess(point)).correction

    def compute_alphas(cosmology, inputs):
        values, modes = jnp.split(inputs, [len(parameter_map.names)])
        model, data_model = component.likelihood_spec.model, debiaser.data_vector_model
        power_grid = model.compute_power_spectra(cosmology, data_model.grid.nodes)
        exact = data_model.apply_taper(
            data_model.non_limber.compute_difference(power_grid, parameter_map.compute_nuisances(values, modes))
        )
        return correction(model.compute_power_spectra(cosmology, component.term.z), values, modes), exact

    inputs = np.append(point.stack_values(parameter_map), np.zeros(parameter_map.mode_count))
    actual, expected = compile_function(jax.jacfwd(compute_alphas, 1), call_count="few")(PLANCK, inputs)
    assert expected[:, parameter_map.names.index("b2_g")].all()
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-20)


@pytest.mark.slow
def test_correction_matches_exact_under_parameter_changes(tmp_path):
    survey_tracers = {
        "g": LENS | {"nz": {"gaussian": {"mean": 0.6, "sigma": 0.03}}, "samples": 30},
        "s": SOURCE,
        "k": KAPPA,
    }
    np.savetxt(tmp_path / "cov.txt", np.diag(np.full(30, 1e-6)))
    params = NO_ASTROPHYSICS | {"b1_g": 1.0, "b2_g": 0, "bs_g": 0, "smag_g": 0.4, "fNL": 0, "w": -1, "A_IA": 1.0}
    params |= {"wz_g": build_uniform_param(0.9, 1.1, 1.0), "p_g": 1.0}
    marginalise = {"dz_g": {"scale": 0.005}, "m_s": {"scale": 0.02}, "nz_g": {"cov": str(tmp_path / "cov.txt")}}
    options = {"bands": (2, 200, 10), "f_sky": 0.8, "mock": "exact", "marginalise": marginalise}
    limber, debiased, exact = (
        load_likelihood(build_survey_run(survey_tracers, params, projection=projection, **options))
        for projection in ("limber", "debiased", "exact")
    )
    alpha = exact.predict({}) - limber.predict({})
    assert compute_chi2(exact, debiased.predict({}) - exact.predict({})) < 1e-3 < 10 < compute_chi2(exact, alpha)
    assert debiased.loglike({}) == pytest.approx(exact.loglike({}), abs=0.01)
    changes = [
        *({name: 1.03 * COSMOLOGY[name]} for name in ("H0", "ombh2", "omch2", "As", "ns")),
        *({"mnu": 0.12}, {"w": -0.9}, {"dz_g": 0.005}, {"wz_g": 1.03}),
        {"b1_g": 2.0, "smag_g": 1.5},
        {"fNL": 200, "b1_g": 1.1, "p_g": 0.9, "omch2": 0.123},
    ]
    chi2_by_change = {}
    for change in changes:
        expected = exact.predict(change)
        constant_alpha_chi2 = compute_chi2(exact, limber.predict(change) + alpha - expected)
        debiased_chi2 = compute_chi2(exact, debiased.predict(change) - expected)
        chi2_by_change[str(change)] = debiased_chi2, constant_alpha_chi2
    assert all(
        debiased_chi2 < 0.02 * constant_alpha_chi2 + 1e-3
        for debiased_chi2, constant_alpha_chi2 in chi2_by_change.values()
    ), chi2_by_change


@pytest.mark.slow
def test_boltzmann_supports_exact_and_debiased_projection():
    pytest.importorskip("camb")
    pytest.importorskip("velocileptors")

    def predict_data(projection, **theory):
        params = {"b1_g": 1.0, "b2_g": 0, "bs_g": 0, "smag_g": 1.0}
        run = build_survey_run({"g": LENS, "k": KAPPA}, params, bands=(2, 60, 5), projection=projection)
        run["likelihood"]["heft_likelihoods.AngularSpectra"] |= {"fiducial": {"omch2": 0.117}, "mock": "limber"}
        return predict_dataset(open_model(run | theory)).values

    camb = {"camb": {"extra_args": {"num_massive_neutrinos": 3}}, "heft_likelihoods.Boltzmann": None}
    emulated = predict_data("exact")
    for projection in ("exact", "debiased"):
        assert predict_data(projection, theory=camb) == pytest.approx(emulated, rel=5e-3)
