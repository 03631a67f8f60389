from dataclasses import replace
from itertools import product

import jax
import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator import BUILT_IN_PATH, load_emulator

EMULATOR = load_emulator()
POINT = {name: getattr(PLANCK, name) for name in PARAMETER_NAMES}
Z = np.array([0, 0.001, 0.37, 1.5, 3, 12, 1090])


@pytest.fixture(scope="module")
def compute_grid():
    jitted_grid = jax.jit(lambda cosmology: EMULATOR.compute_power_spectra(cosmology, Z))

    def evaluate_grid(**overrides):
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, jitted_grid(replace(PLANCK, **overrides)))

    return evaluate_grid


def test_grid_matches_basis_spectra(compute_grid):
    grid, basis = compute_grid(), EMULATOR.basis_spectra(POINT, Z, WAVENUMBERS)
    assert basis.dtype == float
    assert grid.basis[:, :6, WAVENUMBERS < 30] == pytest.approx(basis[:, :6, WAVENUMBERS < 30], rel=1e-3)
    assert np.all(abs(grid.basis - basis) <= 1e-3 * abs(basis).max(-1, keepdims=True))
    linear = EMULATOR.linear_spectra(POINT, Z[:-1], WAVENUMBERS)
    assert np.stack([grid.linear_m, grid.linear_cb])[:, :-1] == pytest.approx(linear, rel=3e-5)


def test_spectra_are_finite_and_linear_at_low_k_at_all_corners(compute_grid):
    dark_energy = [(-1.56, -3.0), (-1.56, 0.5), (-0.8, 0.5), (0.0, -0.3), (0.0, -3.0)]
    for *values, (w, wa) in product(*(EMULATOR.box[name] for name in PARAMETER_NAMES[:6]), dark_energy):
        corner = compute_grid(**dict(zip(PARAMETER_NAMES[:6], values, strict=True)), w=w, wa=wa)
        assert np.isfinite(corner.basis).all()
        boost = corner.basis[:, 0] / corner.linear_m
        assert boost[:, WAVENUMBERS < 0.02] == pytest.approx(1, abs=0.03)


def test_single_precision_gradients_match_finite_differences(x64):
    widths = np.array([np.ptp(EMULATOR.box[name]) for name in PARAMETER_NAMES])

    def compute_spectra(emulator, x):
        basis = emulator.compute_power_spectra(Cosmology(*x), Z[:4]).basis[:, [0, 5, 8], 50:90:4]
        return basis, basis

    jitted_jacobian, jitted_spectra = jax.jit(jax.jacfwd(compute_spectra, 1, has_aux=True)), jax.jit(compute_spectra)
    double_emulator = EMULATOR.in_double_precision()
    for mnu in 0.0, 0.2:
        x = np.array(list((POINT | {"mnu": mnu}).values()))
        gradient, value = map(np.asarray, jitted_jacobian(EMULATOR, x))
        steps = [
            jitted_spectra(double_emulator, x + step)[0] - jitted_spectra(double_emulator, x - step)[0]
            for step in 1e-5 * np.diag(widths)
        ]
        differences = np.stack(steps, axis=-1) / 2e-5 / value[..., None]
        assert gradient * widths / value[..., None] == pytest.approx(differences, abs=1e-3)
        assert np.all(abs(differences).max(axis=(0, 1, 2)) > 0.05)
        assert value == pytest.approx(np.asarray(jitted_spectra(double_emulator, x)[0]), rel=2e-5)


def test_grid_growth_rate_matches_background_for_massless_neutrinos(x64):
    z = np.add.outer([0.005, 0.3, 1, 2.5, 5], [-0.005, 0, 0.005]).ravel()
    jitted_grid = jax.jit(lambda cosmology: EMULATOR.compute_power_spectra(cosmology, z))
    grid = jitted_grid(replace(PLANCK, mnu=0.0, w=-0.7, wa=-1.0))
    ln_p = np.log(grid.linear_cb[:, np.searchsorted(WAVENUMBERS, 0.1)])
    rate = -(1 + z[1::3]) * (ln_p[2::3] - ln_p[::3]) / 0.02
    assert rate == pytest.approx(np.asarray(grid.background.growth_rate[1::3]), rel=1e-3)


def test_sigma8_scales_with_amplitude_and_is_finite_outside_bounds(x64):
    scaled_sigma8 = EMULATOR.compute_sigma8(replace(PLANCK, As=4 * PLANCK.As))
    assert scaled_sigma8 / EMULATOR.compute_sigma8(PLANCK) == pytest.approx(2, rel=1e-12)
    invalid_cosmology = Cosmology(H0=90.0, ombh2=0.035, omch2=0.25, As=5e-9, ns=1.1, mnu=1.0, w=0.1, wa=-0.2)
    assert np.isfinite([EMULATOR.compute_sigma8(invalid_cosmology), EMULATOR.compute_rdrag(invalid_cosmology)]).all()


def test_sigma8_input_sets_amplitude():
    k = np.geomspace(1e-4, 100, 4000)
    point = {"h": 0.7, "omega_b": 0.022, "omegam": 0.3, "n_s": 0.96, "sigma8": 0.75}
    window = 3 * (np.sin(8 * k) - 8 * k * np.cos(8 * k)) / (8 * k) ** 3
    variance = np.trapezoid(EMULATOR.linear_spectra(point, 0, k)[0, 0] * (k * window) ** 2, k) / (2 * np.pi**2)
    assert np.sqrt(variance) == pytest.approx(0.75, rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "z", "k", "message"),
    [
        ({"H0": 90}, 0, 0.1, "H0 = 90 .* 52 <= H0 <= 82"),
        ({"w": -0.2, "wa": 0}, 0, 0.1, r"w \+ wa = -0.2"),
        ({"omch": 0.1}, 0, 0.1, "Did you mean 'omch2'"),
        ({}, [0, -0.1], 0.1, "z = -0.1"),
        ({}, 2000, 0.1, "z = 2000"),
        ({}, 0, [0.1, 200], "k = 200"),
        ({}, 0, [np.nan], "k = nan"),
        ({}, [], 0.1, "z must be"),
    ],
)
def test_out_of_bounds_request_raises(overrides, z, k, message):
    with pytest.raises(InputError, match=message):
        EMULATOR.basis_spectra(POINT | overrides, z, k)


def test_save_round_trip_ignores_extra_entries(tmp_path):
    EMULATOR.save(tmp_path / "copy.npz", {"ratio.mean": np.ones(3)}, {"ratio": {"order": 3}})
    copy = load_emulator(tmp_path / "copy.npz")
    assert np.array_equal(copy.basis_spectra(POINT, Z, 0.3), EMULATOR.basis_spectra(POINT, Z, 0.3))
    assert (copy.box, copy.kmax, copy.zmax) == (EMULATOR.box, EMULATOR.kmax, EMULATOR.zmax)


def test_incomplete_file_raises(tmp_path):
    arrays, header = load_result(BUILT_IN_PATH, "emulator", 1)
    del arrays["nonlinear.components"]
    save_result(tmp_path / "part.npz", "emulator", 1, arrays, header)
    with pytest.raises(InputError, match=r"part\.npz: .* lacks 'nonlinear\.components'"):
        load_emulator(tmp_path / "part.npz")
