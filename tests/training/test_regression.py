import subprocess
import sys
from math import comb

import numpy as np
import pytest
from numpy.polynomial import Legendre
from scipy.signal import savgol_filter

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.emulator.ratio import Ratio, deserialise_ratio, serialise_ratio
from heft_likelihoods.training.fits.chaospy_basis import generate_chaospy_coefficients
from heft_likelihoods.training.fits.regression import RECIPES, build_recipe, fit_expansion


def compute_smooth_curves(inputs, k):
    return (np.sin(inputs[..., :1] * k) + inputs[..., 1:2] ** 2 * inputs[..., 2:3] * k**2)[:, :, None]


@pytest.fixture
def without_chaospy(monkeypatch):
    monkeypatch.setitem(sys.modules, "chaospy", None)
    generate_chaospy_coefficients.cache_clear()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("simulation_count", [6, 40], ids=["underdetermined", "overdetermined"])
def test_paper_recipe_matches_chaospy_regression(simulation_count):
    chaospy = pytest.importorskip("chaospy")
    rng, k = np.random.default_rng(0), np.linspace(0, 2, 30)
    inputs, test_inputs = rng.uniform(1, 2, (simulation_count, 2, 3)), rng.uniform(1, 2, (5, 3))
    curves = compute_smooth_curves(inputs, k) + rng.normal(0, 0.01, (simulation_count, 2, 1, 30))

    rows, smoothed = inputs.reshape(-1, 3), savgol_filter(curves.reshape(-1, 30), 11, 3)
    components = np.linalg.svd(smoothed - smoothed.mean(0))[2][:10]
    scaled = [2 * (points - rows.min(0)) / np.ptp(rows, axis=0) - 1 for points in (rows, test_inputs)]
    polynomials = chaospy.generate_expansion(3, chaospy.Iid(chaospy.Uniform(-1, 1), 3))
    model = chaospy.fit_regression(polynomials, scaled[0].T, (smoothed - smoothed.mean(0)) @ components.T)

    actual = fit_expansion(inputs, curves, RECIPES["paper"])(test_inputs)[:, 0]
    np.testing.assert_allclose(actual, smoothed.mean(0) + model(*scaled[1].T).T @ components, atol=1e-7)


@pytest.mark.parametrize("allow_chaospy", [True, False])
def test_basis_matches_numpy_legendre(allow_chaospy):
    if allow_chaospy:
        pytest.importorskip("chaospy")
    inputs = np.random.default_rng(0).uniform(1, 2, (50, 2, 2))
    basis = fit_expansion(inputs, np.zeros((50, 2, 1, 11)), build_recipe("paper", order=8), allow_chaospy).basis

    x = 2 * (inputs - inputs.min((0, 1))) / np.ptp(inputs, axis=(0, 1)) - 1
    monic = np.array([Legendre.basis(degree)(x) * 2**degree / comb(2 * degree, degree) for degree in range(9)])
    expected = monic[basis.exponents[:, 0], ..., 0] * monic[basis.exponents[:, 1], ..., 1]
    assert len(np.unique(basis.exponents, axis=0)) == 45
    np.testing.assert_allclose(basis(inputs), np.moveaxis(expected, 0, -1), atol=1e-13)


def test_exported_fit_evaluates_without_chaospy(request):
    pytest.importorskip("chaospy")
    inputs, k = np.random.default_rng(0).uniform(1, 2, (40, 2, 3)), np.linspace(0.1, 2, 30)
    expansion = fit_expansion(inputs, compute_smooth_curves(inputs, k), RECIPES["paper"])
    arrays, header = serialise_ratio(Ratio(("cb",), k, 3.0, "parameters", expansion))

    request.getfixturevalue("without_chaospy")
    np.testing.assert_allclose(deserialise_ratio(arrays, header).expansion(inputs), expansion(inputs), atol=1e-5)
    del arrays["ratio.polynomials"]
    np.testing.assert_allclose(deserialise_ratio(arrays, header).expansion(inputs), expansion(inputs), atol=1e-5)


def test_only_paper_recipe_requires_chaospy(without_chaospy):
    inputs, curves = np.random.default_rng(0).random((5, 2, 10)), np.ones((5, 2, 1, 11))
    with pytest.raises(InputError, match=r"chaospy, of the extra heft_likelihoods\[train\]"):
        fit_expansion(inputs, curves, RECIPES["paper"])
    np.testing.assert_allclose(fit_expansion(inputs, curves, RECIPES["best"])(inputs), curves)


def test_chaospy_import_preserves_warnings():
    pytest.importorskip("chaospy")
    script = (
        "import logging\n"
        "from heft_likelihoods.training.fits.chaospy_basis import generate_chaospy_coefficients\n"
        "generate_chaospy_coefficients(3)\n"
        "logging.getLogger('heft_likelihoods').warning('a job failed')"
    )
    assert "a job failed" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_fixed_input_is_excluded_from_basis():
    pytest.importorskip("chaospy")
    inputs = np.random.default_rng(1).uniform(1, 2, (30, 3, 4))
    inputs[..., 3] = -1
    curves = (inputs[..., :1] * inputs[..., 1:2] ** 2 * np.arange(12))[:, :, None]
    expansion = fit_expansion(inputs, curves, RECIPES["paper"])
    assert len(expansion.basis.exponents) == 20
    np.testing.assert_allclose(expansion(np.array([1.5, 1.2, 1.1, -1]))[0], 1.5 * 1.2**2 * np.arange(12), atol=1e-8)


def test_ridge_penalty_adapts_to_noise():
    rng, k = np.random.default_rng(2), np.linspace(0, 1, 8)
    inputs, test_inputs = rng.uniform(0, 0.3, (40, 5, 10)), rng.uniform(0, 0.3, (200, 1, 10))
    noiseless_fit = fit_expansion(inputs, compute_smooth_curves(inputs, k), RECIPES["best"])
    assert np.std(noiseless_fit(test_inputs) - compute_smooth_curves(test_inputs, k)) < 2e-4
    noise_fit = fit_expansion(inputs, rng.normal(size=(40, 1, 1, 8)).repeat(5, axis=1), RECIPES["best"])
    assert np.std(noise_fit(test_inputs)) < 0.6  # 250 terms could interpolate the noise exactly


def test_invalid_settings_raise():
    inputs, curves = np.random.default_rng(0).random((5, 2, 9)), np.zeros((5, 2, 1, 8))
    with pytest.raises(InputError, match=r"--window 11 .* k bins \(8\)"):
        fit_expansion(inputs, curves, RECIPES["paper"])
    with pytest.raises(InputError, match="24310 terms"):
        fit_expansion(inputs, curves, build_recipe("paper", order=8, window=0))
    with pytest.raises(InputError, match="keeps every term"):
        build_recipe("paper", terms=10)
