"""An emulator's relative errors against independent results, for the tests and for benchmarks/emulator_accuracy.py."""

import jax
import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.inputs import evaluate_bounds
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.training.teachers.class_runs import CLASS_REDSHIFTS, build_class_parameters

Z = np.linspace(0, 2, 9)
LRG_BIASES = (1.0, 0.3, -0.2)  # b1, b2, bs
ABACUS_COSMOLOGY = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "As": 2.083e-9, "ns": 0.9649}


def compute_observables(basis, biases=LRG_BIASES):
    """Contract `basis` (..., 15 pairs, k) to (..., P_mm P_gg P_gm, k)."""
    b1, b2, bs = biases
    weights = np.array([0, 1, b1, b2 / 2, bs])
    i, j = np.tril_indices(5)
    return np.array([i == 0, weights[i] * weights[j] * (2 - (i == j)), weights[i] * (j == 0)]) @ basis


def compute_aemulus_errors(emulator, aemulus, points):
    """Return k and the errors (point, z, P_mm P_gg P_gm, k), against the networks with Aemulus ν's σ8(z)."""
    k_mask = (aemulus.k > 0.05) & (aemulus.k < 0.95)
    actual = [emulator.basis_spectra(point, Z, aemulus.k[k_mask]) for point in points]
    expected = [aemulus.compute_spectra(point, aemulus.compute_sigma8(point, Z))[..., k_mask] for point in points]
    return aemulus.k[k_mask], compute_observables(np.array(actual)) / compute_observables(np.array(expected)) - 1


def compute_kun_errors(emulator, shared):
    """Return k and the errors (simulation, z, P_cb,cb and P_gg at b1 = 1, k) of the Kun runs within the bounds."""
    kun = dict(np.load(shared / "kun" / "kun_heft_83.npz"))
    z_mask, k_mask = kun["z"] <= 2, kun["k"] < 0.6
    z, k, errors = kun["z"][z_mask], kun["k"][k_mask], []
    for (omega_b, omega_cb, h, ns, amplitude, w, wa, mnu), spectra, linear in zip(
        kun["params"], kun["P"], kun["P_lin_cb"], strict=True
    ):
        point = {"H0": 100 * h, "ombh2": omega_b * h**2, "omch2": (omega_cb - omega_b) * h**2, "As": 1e-9 * amplitude}
        point |= {"ns": ns, "mnu": mnu, "w": w, "wa": wa}
        if all(is_valid for *_, is_valid in evaluate_bounds(Cosmology(**point), emulator.box)):
            # Kun has one massive neutrino, and the emulator has three.
            neutrino_correction = (
                _resample_spectra(kun["k_lin"], linear[z_mask], k) / emulator.linear_spectra(point, z, k)[1]
            )
            emulated = emulator.basis_spectra(point, z, k)[:, [2, 4, 5]] * neutrino_correction[:, None]
            bias_weights = np.array([[1, 0, 0], [1, 2, 1]])
            errors.append(bias_weights @ emulated / (bias_weights @ spectra[z_mask][:, [0, 1, 6]][..., k_mask]) - 1)
    return k, np.array(errors)


def compute_class_errors(emulator, points, runs):
    """Return k and the errors of the linear spectra (point, z, m and cb, k), and those of σ8 and of r_drag."""
    k, z_mask = np.geomspace(1e-4, 1, 200), CLASS_REDSHIFTS <= 2
    spectra, sigma8, rdrag = [], [], []
    for point, run in zip(points, runs, strict=True):
        expected = _resample_spectra(run["k"], np.stack([run["linear_m"], run["linear_cb"]])[:, z_mask], k)
        spectra.append((emulator.linear_spectra(point, CLASS_REDSHIFTS[z_mask], k) / expected - 1).swapaxes(0, 1))
        with jax.enable_x64(True):
            sigma8.append(float(emulator.compute_sigma8(Cosmology(**point))) / run["sigma8"] - 1)
            rdrag.append(float(emulator.compute_rdrag(Cosmology(**point))) / run["rdrag"] - 1)
    return k, np.array(spectra), np.array(sigma8), np.array(rdrag)


def compute_background_errors(points):
    """Return the errors (point, distance and H, z), out to last scattering."""
    z, errors = np.geomspace(0.01, 1090, 24), []
    jitted_background = jax.jit(lambda cosmology: compute_background(cosmology, z))
    for point in points:
        cosmology, solver = Cosmology(**point), import_optional("classy", "train").Class()
        solver.set(build_class_parameters(cosmology))
        solver.compute(["background"])
        with jax.enable_x64(True):
            background = jax.tree.map(np.asarray, jitted_background(cosmology))
        errors.append(np.array([background.chi / cosmology.h, background.hubble * cosmology.h]) / solver.z_of_r(z) - 1)
    return np.array(errors)


def fit_abacus_mock(emulator, shared, is_quadratic):
    """Return k, the mock's P_gg and P_g,cb, and the errors of the best joint fit for 0.05 < k < 0.6."""
    k, auto = np.loadtxt(shared / "abacus_mocks" / "pk_gg_abacus_avg.txt").T
    _, cross = np.loadtxt(shared / "abacus_mocks" / "pk_gm_abacus_avg.txt").T
    k_mask = (k > 0.05) & (k < 0.6)
    k, data = k[k_mask], np.array([auto, cross])[:, k_mask]
    spectra = np.zeros((5, 5, len(k)))
    i, j = np.tril_indices(5)
    spectra[i, j] = spectra[j, i] = emulator.basis_spectra(ABACUS_COSMOLOGY, 0.5, k)[0]

    def predict_heft(shot_noise, b1, b2, bs, bk2):
        weights = np.array([0, 1, b1, b2 / 2, bs])
        p_cross = weights @ spectra[1]
        p_auto = weights @ (weights @ spectra) - 2 * bk2 * k**2 * p_cross + shot_noise
        return p_auto, p_cross - bk2 * k**2 * spectra[1, 1]

    def predict_linear_bias(shot_noise, b):
        return b**2 * spectra[1, 1] + shot_noise, b * spectra[1, 1]

    model, initial_values = (predict_heft, [1000, 1, 0, 0, 0]) if is_quadratic else (predict_linear_bias, [1000, 2])
    result = least_squares(lambda values: (model(*values) / data - 1).ravel(), initial_values, x_scale="jac")
    return k, data, result.fun.reshape(data.shape)


def compute_percentiles(errors):
    """Return the 68th and 95th percentiles of the absolute `errors`, in percent."""
    return 100 * np.percentile(abs(errors), [68, 95])


def _resample_spectra(k, spectra, k_new):
    return np.exp(CubicSpline(np.log(k), np.log(spectra), axis=-1)(np.log(k_new)))
