"""Limber spectra against CCL, its published benchmarks, and dense sums."""

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import pyccl
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline, RectBivariateSpline

from heft_likelihoods import load_emulator
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, compute_background
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid
from heft_likelihoods.projection.data_vector import build_data_vector_model
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.tracers.baryons import BARYON_MODELS
from heft_likelihoods.tracers.kinds import build_tracer_model

PARAMS = {"H0": 70.0, "ombh2": 0.0225, "omch2": 0.125, "As": 2.0e-9, "ns": 0.96, "mnu": 0.0, "w": -0.9}
COSMOLOGY = Cosmology(**PARAMS)
ELL = np.array([10.0, 40.0, 150.0, 400.0, 1000.0, 3000.0])


def build_unbinned_spectrum(a, b, ell=ELL):
    return BandPowers((a, b), ell, ell, np.eye(len(ell)))


def compute_columns(tracers, spectra, compute_power_spectra, nuisances):
    """Return the data vector model of `spectra`, and its columns."""
    vector_model = build_data_vector_model(tracers, spectra, list(BARYON_MODELS.values()))
    nuisances = {name: np.asarray(value, dtype=float) for name, value in nuisances.items()}
    return vector_model, compile_function(
        lambda: vector_model(compute_power_spectra(vector_model.grid.nodes), nuisances), call_count="few"
    )()


def compute_halofit_spectra(z):
    return HalofitModel().compute_power_spectra(COSMOLOGY, z)


def build_gaussian_tracer(kind, mean, sigma, bias=None):
    z = np.linspace(max(0, mean - 6 * sigma), mean + 6 * sigma, 400)
    return build_tracer_model(kind, z, np.exp(-(((z - mean) / sigma) ** 2) / 2), bias)


@pytest.fixture(scope="module")
def ccl_cosmology():
    sigma8 = float(compile_function(HalofitModel().compute_sigma8, call_count="few")(COSMOLOGY))
    return pyccl.Cosmology(
        Omega_c=0.125 / 0.49, Omega_b=0.0225 / 0.49, h=0.7, sigma8=sigma8, n_s=0.96, w0=-0.9,
        transfer_function="eisenstein_hu",
    )  # fmt: skip


def test_all_tracer_pairs_match_pyccl(ccl_cosmology):
    tracers = {
        "near": build_gaussian_tracer("galaxies", 0.4, 0.05, "linear"),
        "far": build_gaussian_tracer("galaxies", 0.8, 0.12, "linear"),
        "low": build_gaussian_tracer("shear", 0.25, 0.1),
        "high": build_gaussian_tracer("shear", 1.0, 0.3),
        "kappa": build_tracer_model("cmb_lensing"),
    }
    nuisances = {
        "b": [1.4, 2.1, 1, 1, 1],
        "smag": [0.1, 1.0, 0.4, 0.4, 0.4],
        "A_IA": [0, 0, -1.5, 0.8, 0],
        "eta_IA": [0, 0, 2.0, -1.0, 0],
        "m": [0, 0, 0.03, -0.02, 0],
    }
    ccl_tracers = {"kappa": pyccl.CMBLensingTracer(ccl_cosmology, z_source=1090)}
    for index, (name, tracer) in enumerate(list(tracers.items())[:4]):
        z, tracer_values = tracer.z, {quantity: values[index] + 0 * tracer.z for quantity, values in nuisances.items()}
        if tracer.has_clustering:
            ccl_tracers[name] = pyccl.NumberCountsTracer(
                ccl_cosmology,
                has_rsd=False,
                dndz=(z, tracer.nz),
                bias=(z, tracer_values["b"]),
                mag_bias=(z, tracer_values["smag"]),
            )
        else:
            # CCL's constant is 5e-14 ρ_crit = 0.013877.
            alignment = tracer_values["A_IA"] * ((1 + z) / 1.62) ** tracer_values["eta_IA"] * 0.0139 / 0.013877
            ccl_tracers[name] = pyccl.WeakLensingTracer(
                ccl_cosmology, dndz=(z, tracer.nz), ia_bias=(z, alignment), n_samples=1024
            )
    pairs = list(combinations_with_replacement(tracers, 2))
    calibration = dict(zip(tracers, 1 + np.array(nuisances["m"]), strict=True))
    expected = [
        calibration[a] * calibration[b] * pyccl.angular_cl(ccl_cosmology, ccl_tracers[a], ccl_tracers[b], ELL)
        for a, b in pairs
    ]

    _, columns = compute_columns(
        tracers, [build_unbinned_spectrum(*pair) for pair in pairs], compute_halofit_spectra, nuisances
    )
    actual = columns[:, 0].reshape(len(pairs), -1)
    for pair, actual_spectrum, expected_spectrum in zip(pairs, actual, expected, strict=True):
        np.testing.assert_allclose(actual_spectrum, expected_spectrum, rtol=3e-3, err_msg=str(pair))


def test_ccl_benchmarks(shared):
    directory = shared / "ccl_benchmarks"
    cosmology = Cosmology(H0=70.0, ombh2=0.0, omch2=0.3 * 0.49, As=1.0, ns=0.96, mnu=0.0, T_cmb=0.0)

    def compute_bbks_power(k):
        q = k / (0.3 * 0.7)
        shape = 1 + 3.89 * q + (16.1 * q) ** 2 + (5.46 * q) ** 3 + (6.71 * q) ** 4
        return k**0.96 * (np.log1p(2.34 * q) / (2.34 * q)) ** 2 / np.sqrt(shape)

    k = np.geomspace(1e-4, 100, 20000)
    window = 3 * (np.sin(8 * k) - 8 * k * np.cos(8 * k)) / (8 * k) ** 3
    power_today = (
        compute_bbks_power(WAVENUMBERS)
        * 0.8**2
        / np.trapezoid(compute_bbks_power(k) * (k * window) ** 2 / (2 * np.pi**2), k)
    )

    def compute_bbks_spectra(z):
        node_background = compute_background(cosmology, z)
        power = node_background.growth[:, None] ** 2 * power_today
        return PowerSpectrumGrid(
            node_background, power, power, power_today, power[:, None].repeat(3, axis=1), ("m", "cb")
        )

    tracers = {"c": build_tracer_model("cmb_lensing")}
    for index in "12":
        z, nz = np.loadtxt(directory / f"bin{index}_histo.txt")[1:].T
        tracers |= {
            f"d{index}": build_tracer_model("galaxies", z, nz, "linear"),
            f"l{index}": build_tracer_model("shear", z, nz),
        }
    file_names = {
        ("d1", "d1"): "b1b1histo_log_cl_dd", ("d1", "d2"): "b1b2histo_log_cl_dd", ("d1", "c"): "b1b1histo_log_cl_dc",
        ("d1", "l1"): "b1b1histo_log_cl_dl", ("d1", "l2"): "b1b2histo_log_cl_dl", ("l1", "c"): "b1b1histo_log_cl_lc",
        ("l1", "l1"): "b1b1histo_log_cl_ll", ("l1", "l2"): "b1b2histo_log_cl_ll",
    }  # fmt: skip
    ell = np.unique(np.geomspace(2, 3000, 120).round())
    pairs = [*file_names, ("c", "c"), ("d2", "d2"), ("l2", "l2")]
    columns = compute_columns(
        tracers, [build_unbinned_spectrum(*pair, ell) for pair in pairs], compute_bbks_spectra, {}
    )[1]
    actual = dict(zip(pairs, columns[:, 0].reshape(len(pairs), -1), strict=True))

    spin = np.sqrt((ell + 2) * (ell + 1) * ell * (ell - 1))
    factors = {"dl": (ell + 0.5) ** 2 / spin, "ll": (ell + 0.5) ** 4 / spin**2, "lc": ell * (ell + 1) / spin}
    for (a, b), name in file_names.items():
        table = np.loadtxt(directory / f"run_{name}.txt")
        expected = np.interp(ell, *table.T)
        cosmic_variance = np.sqrt((actual[a, a] * actual[b, b] + expected**2) / (2 * ell + 1))
        deviation = abs(actual[a, b] * factors.get(name[-2:], 1) - expected) / cosmic_variance
        assert deviation.max() < 0.1, name

    # The file for κκ is 0.8% below both pyccl and a dense sum at ℓ = 3000, and CCL's own test omits it.
    ccl_cosmology = pyccl.Cosmology(
        Omega_c=0.3, Omega_b=0, Omega_g=0, Neff=0, h=0.7, sigma8=0.8, n_s=0.96, T_CMB=2.7,
        transfer_function="bbks", matter_power_spectrum="linear",
    )  # fmt: skip
    kappa = pyccl.CMBLensingTracer(ccl_cosmology, z_source=1090)
    expected = pyccl.angular_cl(ccl_cosmology, kappa, kappa, ell[::4])
    assert (abs(actual["c", "c"][::4] / expected - 1) < 0.1 * np.sqrt(2 / (2 * ell[::4] + 1))).all()


class DenseSum:
    """Limber's integrals on 12,000 steps in z, with no interpolation in ℓ."""

    def __init__(self, zmax, power):
        self.z = z = zmax * np.linspace(0, 1, 12001)[1:] ** 2
        coarse_log1p_z = np.linspace(0, np.log1p(zmax), 200)
        node_background = compile_function(
            lambda cosmology: compute_background(cosmology, np.expm1(coarse_log1p_z)), call_count="few"
        )(COSMOLOGY)
        self.chi, self.hubble = (
            CubicSpline(coarse_log1p_z, values)(np.log1p(z)) for values in (node_background.chi, node_background.hubble)
        )
        self.chi_star, self.power = node_background.chi_star, power

    def compute_source_density(self, tracer, dz=0.0, wz=1.0):
        n = np.interp(self.z, tracer.z, tracer.nz, left=0, right=0)
        mean = np.trapezoid(n * self.z, self.z) / np.trapezoid(n, self.z)
        n = np.interp(mean + (self.z - dz - mean) / wz, tracer.z, tracer.nz, left=0, right=0)
        return n / np.trapezoid(n, self.z) * self.hubble

    def compute_lensing_kernel(self, source_density=None):
        efficiency = 1 - self.chi / self.chi_star
        if source_density is not None:
            tail_integrals = [
                cumulative_trapezoid(integrand[::-1], -self.chi[::-1], initial=0)[::-1]
                for integrand in (source_density, source_density / self.chi)
            ]
            efficiency = tail_integrals[0] - self.chi * tail_integrals[1]
        return 1.5 * COSMOLOGY.omega_m / HUBBLE_DISTANCE**2 * (1 + self.z) * self.chi * efficiency

    def __call__(self, kernel, ell, power=None):
        k = (np.asarray(ell)[:, None] + 0.5) / self.chi
        spectrum = (power or self.power)(k.clip(max=100), self.z) * np.minimum(1, 100 / k) ** 3
        return np.trapezoid(kernel * spectrum / self.chi**2, self.chi)


@pytest.fixture(scope="module")
def dense_sum():
    z = np.expm1(np.linspace(0, np.log(7.1), 80))
    power = compile_function(lambda: compute_halofit_spectra(z).basis[:, 0], call_count="few")()
    spline = RectBivariateSpline(z, np.log(WAVENUMBERS), np.log(power))
    return DenseSum(7.0, lambda k, z: np.exp(spline.ev(z, np.log(k))))


def build_irregular_distributions():
    rng, z = np.random.default_rng(1), np.linspace(0, 2, 101)
    extended_z, uneven_z = np.linspace(0, 6, 121), np.sort(np.append(rng.uniform(0.2, 1.4, 30), [0.2, 1.4]))
    return {
        "one sample": (z, 7.0 * (np.arange(101) == 25)),
        "coarse histogram": (np.array([0.3, 0.5, 0.7, 0.9]), np.array([2.0, 5.0, 4.0, 1.0])),
        "noisy and negative": (z, np.exp(-(((z - 0.7) / 0.1) ** 2) / 2) + 0.05 * rng.standard_normal(101) * (z > 0.1)),
        "uneven": (uneven_z, 1e6 * np.exp(-(((uneven_z - 0.7) / 0.2) ** 2))),
        "non-zero at z = 0": (z[:30], np.exp(-((z[:30] / 0.2) ** 2))),
        "tail to z = 6": (extended_z, extended_z**2 * np.exp(-extended_z / 0.15) + 1e-3 * (extended_z > 1)),
    }


@pytest.mark.parametrize("name", build_irregular_distributions())
def test_irregular_distributions_match_dense_sum(dense_sum, name):
    z, nz = build_irregular_distributions()[name]
    tracers = {
        "g": build_tracer_model("galaxies", z, nz, "linear"),
        "s": build_tracer_model("shear", z, nz),
        "k": build_tracer_model("cmb_lensing"),
    }
    pairs = [("g", "g"), ("g", "s"), ("s", "s"), ("g", "k"), ("s", "k")]
    ell = ELL[1:-1]
    _, columns = compute_columns(
        tracers, [build_unbinned_spectrum(*pair, ell) for pair in pairs], compute_halofit_spectra, {}
    )
    actual = columns[:, 0].reshape(5, -1)
    source_density = dense_sum.compute_source_density(tracers["g"])
    kernels = {
        "g": source_density,
        "s": dense_sum.compute_lensing_kernel(source_density),
        "k": dense_sum.compute_lensing_kernel(),
    }
    spin = {
        "g": 1,
        "s": np.sqrt((ell + 2) * (ell + 1) * ell * (ell - 1)) / (ell + 0.5) ** 2,
        "k": 1 - 0.25 / (ell + 0.5) ** 2,
    }
    for (a, b), actual_spectrum in zip(pairs, actual, strict=True):
        np.testing.assert_allclose(
            actual_spectrum, spin[a] * spin[b] * dense_sum(kernels[a] * kernels[b], ell), rtol=2e-3, err_msg=a + b
        )


def test_shift_and_stretch_match_dense_sum(dense_sum):
    tracer = replace(build_gaussian_tracer("galaxies", 0.5, 0.04, "linear"), max_shift=0.12)
    actual = compute_columns(
        {"g": tracer}, [build_unbinned_spectrum("g", "g")], compute_halofit_spectra, {"dz": [0.08], "wz": [1.3]}
    )[1][:, 0]
    np.testing.assert_allclose(
        actual, dense_sum(dense_sum.compute_source_density(tracer, dz=0.08, wz=1.3) ** 2, ELL), rtol=1e-3
    )


def test_wide_band_powers_match_sum_over_multipoles(dense_sum):
    tracer, ell = build_gaussian_tracer("galaxies", 0.3, 0.01, "linear"), np.arange(0.0, 401)
    window = (
        np.array([0.8 * (ell < 30) / 30, (ell >= 30) * (2 * ell + 1) / 1e5, np.exp(-((ell - 120) ** 2) / 8)]) + 1e-300
    )
    columns = compute_columns(
        {"g": tracer}, [BandPowers(("g", "g"), np.array([15.0, 100, 120]), ell, window)], compute_halofit_spectra, {}
    )[1]
    np.testing.assert_allclose(
        columns[:, 0], window @ dense_sum(dense_sum.compute_source_density(tracer) ** 2, ell), rtol=1e-3
    )
    np.testing.assert_allclose(columns[:, 1], window.sum(axis=1))


def test_heft_bias_and_counterterms_match_dense_sum():
    emulator = load_emulator()
    z, k = np.linspace(0, 1.6, 33), np.geomspace(1e-4, 100, 1500)
    basis = emulator.basis_spectra(PARAMS, z, k)
    matrix = np.zeros((5, 5, len(z), len(k)))
    i, j = np.tril_indices(5)
    matrix[i, j] = matrix[j, i] = basis.transpose(1, 0, 2)
    dense_sum = DenseSum(1.6, None)

    def integrate_spectrum(kernel, table):
        spline = RectBivariateSpline(z, np.log(k), table)
        return dense_sum(kernel, ELL[1:-1], lambda k, z: spline.ev(z, np.log(k)))

    tracers = {
        "a": build_gaussian_tracer("galaxies", 0.7, 0.08, "heft"),
        "b": build_gaussian_tracer("galaxies", 0.8, 0.1, "heft"),
    }
    nuisances = {"b1": [0.8, 1.3, 0], "b2": [1.5, -0.9, 0], "bs": [-0.7, 0.6, 0], "smag": [0.9, 0.1, 0.4]}
    amplitudes = {("bk2", "a"): 0.6, ("bk2", "b"): -0.4, ("bk2x", "a"): 0.3, ("bk2x", "b"): 0.5, ("sn", "a", "a"): 1e-6}
    pairs = [("a", "a"), ("a", "b"), ("a", "k")]
    vector_model, columns = compute_columns(
        tracers | {"k": build_tracer_model("cmb_lensing")},
        [build_unbinned_spectrum(*pair, ELL[1:-1]) for pair in pairs],
        lambda z: emulator.compute_power_spectra(COSMOLOGY, z),
        nuisances,
    )
    actual = columns @ [1, *(amplitudes.get((spec.name, *names), 0) for spec, names in vector_model.amplitudes)]

    bias_weights = {"a": np.array([0, 1, 0.8, 1.5 / 2, -0.7]), "b": np.array([0, 1, 1.3, -0.9 / 2, 0.6])}
    field_cross_power = {name: np.tensordot(weights, matrix, 1) for name, weights in bias_weights.items()}
    matter_cross_power = {
        name: field_cross_power[name][0] - (amplitudes["bk2", name] + amplitudes["bk2x", name]) * k**2 * matrix[1, 0]
        for name in bias_weights
    }
    source_density = {name: dense_sum.compute_source_density(tracer) for name, tracer in tracers.items()}
    lensing = {
        "a": 2.5 * dense_sum.compute_lensing_kernel(source_density["a"]),
        "b": -1.5 * dense_sum.compute_lensing_kernel(source_density["b"]),
        "k": dense_sum.compute_lensing_kernel(),
    }
    expected = []
    for a, b in pairs:
        total = integrate_spectrum(source_density[a] * lensing[b], matter_cross_power[a])
        total += integrate_spectrum(lensing[a] * lensing[b], matrix[0, 0])
        if b != "k":
            counterterm = (
                amplitudes["bk2", a] * field_cross_power[b][1] + amplitudes["bk2", b] * field_cross_power[a][1]
            )
            total += integrate_spectrum(
                source_density[a] * source_density[b],
                np.tensordot(bias_weights[b], field_cross_power[a], 1) - k**2 * counterterm,
            )
            total += integrate_spectrum(lensing[a] * source_density[b], matter_cross_power[b])
            total += amplitudes.get(("sn", a, b), 0)
        expected += list(total)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


@pytest.mark.parametrize("nuisances", [{"bk2_matter": 0.7, "R_matter": 1.8}, {"A_mod": 0.8}])
def test_baryon_models_match_dense_sum(dense_sum, nuisances):
    tracer, z = build_gaussian_tracer("shear", 0.8, 0.2), np.linspace(0, 7, 141)
    linear = RectBivariateSpline(
        z,
        np.log(WAVENUMBERS),
        np.log(compile_function(lambda: compute_halofit_spectra(z).linear_m, call_count="few")()),
    )

    def compute_power(k, z):
        if "A_mod" in nuisances:
            return 0.2 * np.exp(linear.ev(z, np.log(k))) + 0.8 * dense_sum.power(k, z)
        return dense_sum.power(k, z) * (1 - 0.7 * k**2 / (1 + (1.8 * k) ** 2))

    _, columns = compute_columns(
        {"s": tracer}, [build_unbinned_spectrum("s", "s", ELL[2:])], compute_halofit_spectra, nuisances
    )
    kernel = dense_sum.compute_lensing_kernel(dense_sum.compute_source_density(tracer))
    np.testing.assert_allclose(columns[:, 0], dense_sum(kernel**2, ELL[2:], compute_power), rtol=1e-3)
