import re
from dataclasses import replace
from itertools import product

import camb
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from heft_likelihoods.cosmology.background import LAST_SCATTERING_REDSHIFT, compute_background, compute_expansion_rate
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology

pytestmark = pytest.mark.usefixtures("x64")

Z = np.array([0.01, 0.1, 0.5, 1, 2, 5, 30, 300, 1100])
compute_test_background = jax.jit(lambda cosmology: compute_background(cosmology, Z))
CORNERS = [
    replace(PLANCK, H0=H0, omch2=omch2, mnu=mnu, w=w, wa=wa)
    for (H0, omch2), mnu, (w, wa) in product(
        [(52.0, 0.16), (82.0, 0.08)],
        [0.0, 0.06, 1.0],
        [(-1.6, -3.0), (-1.6, 0.5), (0.0, -3.0), (0.0, -0.3), (-0.8, 0.5)],
    )
]


@pytest.mark.parametrize(("model_index", "w", "wa"), [(1, -1.0, 0.0), (2, -0.9, 0.0), (3, -0.9, 0.1)])
def test_ccl_benchmark_distances_and_growth(shared, model_index, w, wa):
    chi, growth = (np.loadtxt(shared / "ccl_benchmarks" / f"{name}_model1-5.txt").T for name in ("chi", "growth"))
    cosmology = Cosmology(70.0, 0.05 * 0.49, 0.25 * 0.49, 2.1e-9, 0.96, mnu=0.0, w=w, wa=wa, T_cmb=0.0)
    assert_allclose(compute_background(cosmology, chi[0]).chi, chi[model_index], rtol=1e-4, atol=1e-9)
    assert_allclose(
        compute_background(cosmology, growth[0]).growth, growth[model_index] / growth[model_index, 0], rtol=1e-4
    )


def test_distances_and_expansion_match_camb():
    for cosmology in CORNERS:
        params = {name: getattr(cosmology, name) for name in ("H0", "ombh2", "omch2", "mnu", "w", "wa")}
        parameters = camb.set_params(**params, num_massive_neutrinos=3, dark_energy_model="ppf")
        expected, actual = camb.get_background(parameters, no_thermo=True), compute_test_background(cosmology)
        distances = expected.comoving_radial_distance(np.append(Z, LAST_SCATTERING_REDSHIFT), tol=1e-7)
        assert_allclose(np.append(actual.chi, actual.chi_star) / cosmology.h, distances, rtol=2e-4, err_msg=str(params))
        assert_allclose(actual.hubble * cosmology.h, expected.h_of_z(Z), rtol=2e-4, err_msg=str(params))


def test_growth_and_rate_match_ode_integration():
    ln_a, output_ln_a = np.linspace(np.log(1e-8), 0, 20_000), np.append(-np.log1p(Z[5::-1]), 0)
    compute_expansion = jax.jit(compute_expansion_rate)
    for cosmology in CORNERS:
        if cosmology.w + cosmology.wa > -0.5:
            continue  # dark energy matters before recombination, where the growing mode is ambiguous
        a2_expansion = np.exp(2 * ln_a) * np.asarray(compute_expansion(cosmology, np.expm1(-ln_a)))

        def compute_derivatives(x, state, a2_expansion=a2_expansion, omega_cb=cosmology.omega_cb):
            """Return the derivatives of δ and of the momentum a² E dδ/dln a."""
            current_a2_expansion = np.interp(x, ln_a, a2_expansion)
            return state[1] / current_a2_expansion, 1.5 * omega_cb * np.exp(x) * state[0] / current_a2_expansion

        delta, momentum = solve_ivp(
            compute_derivatives, ln_a[[0, -1]], [1, 0], t_eval=output_ln_a, rtol=1e-7, atol=1e-14
        ).y
        actual = compute_test_background(cosmology)
        assert_allclose(actual.growth[5::-1], delta[:-1] / delta[-1], rtol=1e-4, err_msg=str(cosmology))
        rate = momentum / delta / np.interp(output_ln_a, ln_a, a2_expansion)
        assert_allclose(actual.growth_rate[5::-1], rate[:-1], rtol=0, atol=1e-4, err_msg=str(cosmology))


def compute_log_growth(values):
    return jax.numpy.log(compute_background(Cosmology(*values), Z).growth).sum()


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_vmap_matches_loop_without_batched_lapack(differentiate):
    centre = np.array([getattr(PLANCK, name) for name in PARAMETER_NAMES])
    points = centre * np.random.default_rng(0).uniform(0.8, 1.2, (64, len(PARAMETER_NAMES)))
    compute_outputs = jax.jit(lambda values: (compute_log_growth(values), differentiate(compute_log_growth)(values)))
    program = jax.jit(jax.vmap(compute_outputs)).lower(points)
    # A batched LAPACK call can deadlock, so the program is checked before it runs.
    assert not re.search(r"custom_call @lapack.*tensor<64x", program.as_text())
    values, gradients = program.compile()(points)
    expected_values, expected_gradients = zip(*map(compute_outputs, points), strict=True)
    assert_allclose(values, expected_values, rtol=1e-10)
    assert_allclose(gradients, expected_gradients, rtol=1e-10, atol=1e-10)
