from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from heft_likelihoods import load_emulator
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, get_pair_index
from heft_likelihoods.emulator.ratio import build_template
from heft_likelihoods.training.fits.ratio import add_linear_spectra, compute_corrections
from heft_likelihoods.training.fits.regression import RECIPES
from heft_likelihoods.training.kun import read_kun
from heft_likelihoods.training.suite_emulator import compute_suite_bounds

pytest.importorskip("velocileptors")


@pytest.fixture(scope="module")
def suite(shared):
    return read_kun(shared / "kun" / "kun_heft_83.npz")


@pytest.fixture(scope="module")
def corrections(suite):
    return compute_corrections(suite)


def test_kun_conversion_matches_conventions(suite, corrections):
    # The parameters reproduce the linear spectrum, and at z = 3 each pair is close to its 1-loop spectrum.
    params = dict(zip(PARAMETER_NAMES, suite.params[0], strict=True))
    np.testing.assert_allclose(
        load_emulator().linear_spectra(params, 0, WAVENUMBERS)[1, 0], corrections.linear_cb[0, 0], 0.02
    )
    high_z_curves = corrections.curves[:, -1][..., corrections.k < 0.2]
    assert abs(high_z_curves[:, :3]).max() < 0.03
    # Kun's filter lowers these spectra; a wrong weight or order would change them by a factor of 2.
    assert abs(high_z_curves[:, 3:10]).max() < 0.2
    white_noise = suite.spectra[0, :, get_pair_index(4, 4), 5]
    np.testing.assert_allclose(
        white_noise[0] / white_noise[-1],
        (corrections.linear_cb[0, 0, 80] / corrections.linear_cb[0, -1, 80]) ** 3,
        0.05,
    )


def test_best_recipe_has_smaller_error_than_published_fits(corrections):
    pytest.importorskip("chaospy")
    cb_corrections = replace(corrections, curves=corrections.curves[:, :, :1])
    errors = {
        name: cb_corrections.compute_held_out_errors(recipe, 83)[..., abs(corrections.k - 0.58).argmin()]
        for name, recipe in RECIPES.items()
    }
    assert np.percentile(abs(errors["best"]), 68) < 0.002  # 0.43% in Zhou et al. 2025
    assert np.percentile(abs(errors["paper"]), 68) == pytest.approx(0.02, rel=0.2)


def test_prediction_is_independent_of_held_out_simulation(corrections):
    cb_corrections = replace(corrections, curves=corrections.curves[:, :, :1].copy())
    baseline_errors = cb_corrections.compute_held_out_errors(RECIPES["best"], 2)[0]
    cb_corrections.curves[0] += 1
    np.testing.assert_allclose(
        cb_corrections.compute_held_out_errors(RECIPES["best"], 2)[0], baseline_errors - 1, atol=1e-12
    )


def test_ratio_predicts_held_out_simulation_and_tends_to_one_loop(suite, corrections):
    training_suite = suite.select_simulations(range(1, 83))
    training_set = replace(
        corrections, suite=training_suite, linear_cb=corrections.linear_cb[1:], curves=corrections.curves[1:]
    )
    ratio = training_set.fit_ratio(RECIPES["best"])
    cosmology, linear = suite.cosmologies[0], np.stack([corrections.linear_cb[0]] * 2)
    actual = ratio.compute_spectra(cosmology, suite.z, linear, corrections.k)
    expected = suite.spectra[0][..., -len(corrections.k) :]
    positive_indices = [0, 1, 2, get_pair_index(2, 2), get_pair_index(4, 4)]
    np.testing.assert_allclose(actual[:, positive_indices], expected[:, positive_indices], rtol=0.01)
    # δ² × s² changes sign at z = 3.
    np.testing.assert_allclose(
        actual[-1, get_pair_index(3, 2)], expected[-1, get_pair_index(3, 2)], rtol=0.01, atol=0.01
    )

    low_k = np.array([0.002, 0.004])
    actual = ratio.compute_spectra(cosmology, suite.z, linear, low_k)
    np.testing.assert_allclose(
        actual[:, :3], build_template(suite.fields, suite.z, low_k, linear).one_loop[:, :3], rtol=2e-4
    )
    # δ³ × δ³ vanishes at one loop, but is white noise, which is constant at low k.
    np.testing.assert_allclose(
        actual[:, get_pair_index(4, 4), 0], suite.spectra[0, :, get_pair_index(4, 4), 0], rtol=0.1
    )


@pytest.mark.parametrize(
    ("modify_suite", "message"),
    [
        (lambda suite: suite.select_simulations([0, 1, 2]), "at least 4 simulations; got 3"),
        (lambda suite: replace(suite, z=suite.z + 0.5), "starts at z = 0.5"),
        (lambda suite: replace(suite, spectra=-suite.spectra), "cb x cb of simulation 0.*not positive"),
        (lambda suite: replace(suite, spectra=suite.spectra / 0.7**3), "2.9. times its 1-loop spectrum"),
    ],
)
def test_invalid_suite_raises(suite, modify_suite, message):
    with pytest.raises(InputError, match=message):
        compute_corrections(modify_suite(suite.select_simulations(range(4))))


def test_suite_bounds_follow_simulation_span(suite):
    parameter_bounds = compute_suite_bounds(suite, {"ns": (0.95, 0.98)})
    assert parameter_bounds["ns"] == (0.95, 0.98) and parameter_bounds["ombh2"][1] == suite.params[:, 1].max()
    assert 0.2 < parameter_bounds["omega_m"][0] < 0.24 and 0.4 < parameter_bounds["omega_m"][1] < 0.43
    with pytest.raises(InputError, match="of wa extends too far beyond"):
        compute_suite_bounds(suite, {"wa": (-2, 0)})


@pytest.mark.slow
def test_class_supplies_missing_linear_spectra(suite):
    pytest.importorskip("classy")
    min_mnu_suite = suite.select_simulations([suite.params[:, PARAMETER_NAMES.index("mnu")].argmin()])
    with ThreadPoolExecutor(1) as executor:
        class_suite = add_linear_spectra(replace(min_mnu_suite, k_linear=None, linear_cb=None), executor=executor)
    k = np.geomspace(0.3, 1, 5)
    actual, expected = (
        np.interp(np.log(k), np.log(source.k_linear), np.log(source.linear_cb[0, 3]))
        for source in (class_suite, min_mnu_suite)
    )
    np.testing.assert_allclose(actual, expected, atol=0.005)
