from dataclasses import replace
from itertools import product

import camb
import jax
import jax.numpy as jnp
import numpy as np
import pyccl
import pytest
from numpy.testing import assert_allclose

from heft_likelihoods.cosmology.eisenstein_hu import compute_transfer_function
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS

pytestmark = pytest.mark.usefixtures("x64")

MODEL = HalofitModel()
Z = np.array([0, 0.5, 1, 2, 3, 8, 15, 30, 1200])
compute_spectra = jax.jit(lambda cosmology: MODEL.compute_power_spectra(cosmology, Z))
compute_sigma8 = jax.jit(MODEL.compute_sigma8)


@pytest.mark.parametrize(
    "changes", [{}, {"w": -0.7, "wa": -1.0, "omch2": 0.15, "H0": 55.0}, {"w": -1.3, "wa": 0.5, "H0": 82.0, "ns": 1.05}]
)
def test_massless_neutrinos_match_pyccl(changes):
    cosmology = replace(PLANCK, mnu=0.0, **changes)
    densities = {"Omega_c": cosmology.omch2 / cosmology.h**2, "Omega_b": cosmology.ombh2 / cosmology.h**2}
    expected = pyccl.Cosmology(
        **densities,
        h=cosmology.h,
        sigma8=float(compute_sigma8(cosmology)),
        n_s=cosmology.ns,
        w0=cosmology.w,
        wa=cosmology.wa,
        transfer_function="eisenstein_hu",
    )
    k, a, actual = WAVENUMBERS[WAVENUMBERS < 30], 1 / (1 + Z[:5]), compute_spectra(cosmology)
    assert_allclose(
        actual.linear_m[:5, : len(k)], expected.linear_matter_power(k * cosmology.h, a) * cosmology.h**3, rtol=1e-4
    )
    for pair in range(3):
        assert_allclose(
            actual.basis[:5, pair, : len(k)],
            expected.nonlin_matter_power(k * cosmology.h, a) * cosmology.h**3,
            rtol=1e-3,
        )


def test_ccl_benchmark_spectrum(shared):
    k, expected = np.loadtxt(shared / "ccl_benchmarks" / "model1_pk_eh.txt").T
    cosmology = Cosmology(70.0, 0.05 * 0.49, 0.25 * 0.49, 2.1e-9, 0.96, mnu=0.0, T_cmb=2.725)
    pivot_k = WAVENUMBERS[40:41]
    shape = jax.jit(
        lambda cosmology: (
            compute_transfer_function(cosmology, np.append(k, pivot_k)) ** 2 * np.append(k, pivot_k) ** cosmology.ns
        )
    )(cosmology)
    amplitude = compute_spectra(cosmology).linear_m[0, 40] * (0.8 / compute_sigma8(cosmology)) ** 2
    assert_allclose(amplitude * shape[:-1] / shape[-1], expected, rtol=1e-4)


def test_amplitude_neutrinos_and_sound_horizon_match_camb():
    is_compared = (WAVENUMBERS > 3e-3) & (WAVENUMBERS < 3)
    ratios = []
    for mnu in 0.0, 0.3:
        cosmology = replace(PLANCK, mnu=mnu)
        params = {name: getattr(cosmology, name) for name in PARAMETER_NAMES}
        options = {"redshifts": [2, 0], "kmax": 10, "halofit_version": "takahashi", "WantCls": False}
        expected = camb.get_results(camb.set_params(**params, **options, num_massive_neutrinos=3))
        actual = compute_spectra(cosmology)
        spectra = [
            expected.get_matter_power_interpolator(nonlinear, field, field).P([0, 2], WAVENUMBERS[is_compared])
            for nonlinear, field in [(False, "delta_tot"), (False, "delta_nonu"), (True, "delta_tot")]
        ]
        ratios.append(
            np.array([actual.linear_m, actual.linear_cb, actual.basis[:, 0]])[:, [0, 3]][..., is_compared] / spectra
        )
        assert_allclose(compute_sigma8(cosmology), expected.get_sigma8_0(), rtol=0.015)
        assert_allclose(MODEL.compute_rdrag(cosmology), expected.get_derived_params()["rdrag"], rtol=1e-3)
    assert_allclose(ratios[0], 1, rtol=0.06)  # the error of Eisenstein & Hu 1998, at the first acoustic peak
    assert_allclose(ratios[1], ratios[0], rtol=0.01)  # of a suppression of 15 to 20%


def test_small_scale_matter_power_scales_with_cold_fraction():
    cosmology = replace(PLANCK, mnu=0.3)
    cold_fraction = cosmology.omega_cb / cosmology.omega_m
    matter, cross, cold = compute_spectra(cosmology).basis[0, :, -20]
    assert_allclose([matter, cross], [cold_fraction**2 * cold, cold_fraction * cold], rtol=1e-5)


def test_high_redshift_spectra_are_linear():
    power_spectra = compute_spectra(PLANCK)
    assert_allclose(power_spectra.basis[-2:, 0], power_spectra.linear_m[-2:], rtol=1e-12)
    assert_allclose(power_spectra.basis[-2:, 2], power_spectra.linear_cb[-2:], rtol=1e-12)


def compute_mean_log_power(values):
    return jnp.log(jnp.abs(MODEL.compute_power_spectra(Cosmology(*values), Z).basis)).mean()


def test_gradients_match_finite_differences_and_are_finite_at_bounds():
    compute_value_and_grad = jax.jit(jax.value_and_grad(compute_mean_log_power))
    centre = np.array([getattr(PLANCK, name) for name in PARAMETER_NAMES])
    steps = 1e-5 * np.where(centre == 0, 1, centre)
    differences = [
        compute_value_and_grad(centre + step)[0] - compute_value_and_grad(centre - step)[0] for step in np.diag(steps)
    ]
    assert_allclose(compute_value_and_grad(centre)[1], np.array(differences) / (2 * steps), rtol=1e-5)

    for corner in map(np.array, product(*(MODEL.box[name] for name in PARAMETER_NAMES))):
        corner[-1] = min(corner[-1], MODEL.box["w + wa"][1] - corner[-2])
        assert np.isfinite(np.append(*compute_value_and_grad(corner))).all(), corner
