"""Exact spectra of tracers whose n(z) doesn't vanish at z = 0."""

from dataclasses import replace

import numpy as np
import pytest
from bessel import build_exact_model, compile_spectra, compute_direct_spectra, compute_max_error
from scipy.interpolate import CubicSpline
from scipy.special import spherical_jn

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, LinearTheory
from heft_likelihoods.tracers.kinds import build_tracer_model

LINEAR_THEORY = LinearTheory(HalofitModel())
MASSLESS_PLANCK = replace(PLANCK, mnu=0.0)


@pytest.mark.parametrize("max_redshift", [0.0025, 0.02])
def test_shallow_flat_galaxies_and_shear_match_bessel_sums(max_redshift):
    z, ell, nuisances = np.array([0, max_redshift]), [2, 3], {"A_IA": np.ones(2)}
    tracers = [build_tracer_model("galaxies", z, np.ones(2), "linear"), build_tracer_model("shear", z, np.ones(2))]
    kmax = 0.24 / max_redshift
    expected = compute_direct_spectra(
        LINEAR_THEORY, MASSLESS_PLANCK, tracers, nuisances, ell, kmax=kmax, step=0.8 / kmax
    )
    actual = compile_spectra(LINEAR_THEORY, build_exact_model(tracers, ell))(MASSLESS_PLANCK, nuisances)
    assert compute_max_error(actual, expected) < 5e-3


def compute_density_spectrum(tracer, ell):
    """Return C_ℓ of the density alone, by a sum over x = kχ that resolves the observer's neighbourhood at every k."""
    power_spectra = compile_function(
        lambda cosmology: LINEAR_THEORY.compute_power_spectra(cosmology, tracer.z), call_count="few"
    )(MASSLESS_PLANCK)
    background = power_spectra.background
    kernel = tracer.nz / np.trapezoid(tracer.nz, tracer.z) * background.hubble * background.growth
    k, step = np.geomspace(1e-4, 1e5, 2000), 0.2
    x = np.arange(step / 2, 700, step)
    tapered_bessel = spherical_jn(ell, x) * np.exp(-((x / 500) ** 8)) * step
    transforms = np.array(
        [
            (np.interp(x / wavenumber, background.chi, kernel) * tapered_bessel)
            @ np.clip((wavenumber * background.chi[-1] - x) / step + 0.5, 0, 1)
            for wavenumber in k
        ]
    )
    k_in_table = k.clip(max=WAVENUMBERS[-1])
    ln_power = CubicSpline(np.log(WAVENUMBERS), np.log(power_spectra.linear_cb[0]))(np.log(k_in_table))
    return 2 / np.pi * np.trapezoid(k * np.exp(ln_power) * (k_in_table / k) ** 3 * transforms**2, np.log(k))


@pytest.mark.parametrize(
    ("z", "nz"),
    [([0, 0.3], [1, 1]), ([0, 0.002, 0.004, 0.2, 0.3, 0.4], [1, 1, 0, 0, 1, 0])],
    ids=["flat", "spike_at_observer"],
)
def test_deep_tracer_with_sources_at_observer_matches_bessel_sum(z, nz):
    fine_z = np.linspace(0, z[-1], 401)
    tracer, ell = build_tracer_model("galaxies", fine_z, np.interp(fine_z, z, nz), "linear"), [3, 20]
    actual = compile_spectra(LINEAR_THEORY, build_exact_model([tracer], ell, rsd=False))(MASSLESS_PLANCK, {})[:, 0, 0]
    assert actual == pytest.approx([compute_density_spectrum(tracer, multipole) for multipole in ell], rel=2e-3)
