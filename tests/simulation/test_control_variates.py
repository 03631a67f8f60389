import numpy as np
import pytest

from heft_likelihoods.simulation.runs import run_simulation
from heft_likelihoods.simulation.settings import Settings


@pytest.fixture(scope="module")
def ensemble(planck):
    settings = Settings(500.0, 64, (0.5,), steps=4, fixed=False, paired=False, cutoff=0.37)
    runs = [run_simulation(planck, settings, seed)[0] for seed in range(20)]
    is_large_scale = runs[0].k < 0.1
    return {name: np.array([vars(run)[name][..., is_large_scale] for run in runs]) for name in vars(runs[0])}


def test_control_variates_reduce_scatter(ensemble):
    scatter_reduction = np.median(ensemble["raw"].std(0) / ensemble["spectra"].std(0), axis=1)
    assert np.all(scatter_reduction[:-1] > 5)
    assert scatter_reduction[-1] > 4  # ⟨∇²δ ∇²δ⟩ depends on the smallest scales, where the Zel'dovich error is largest


def test_control_variates_are_unbiased(ensemble, planck):
    shift = ensemble["spectra"] - ensemble["raw"]
    pulls = shift.mean(0) / shift.std(0) * np.sqrt(19)
    assert np.sqrt(np.mean(pulls**2)) < 1.5
    assert np.all(abs(pulls.mean(1)) < 4 / np.sqrt(pulls.shape[1]))
    # With reduced variance, linear scales give a much tighter test of the mean.
    actual, expected = ensemble["spectra"][:, 2, :2].mean(0), planck.cold(0.5, ensemble["k"][0, :2])
    np.testing.assert_allclose(actual, expected, rtol=0.01)


def test_errors_match_scatter(ensemble):
    for values_name, errors_name in ("spectra", "errors"), ("raw", "raw_errors"):
        ratio = ensemble[values_name].std(0, ddof=1) / np.sqrt(np.mean(ensemble[errors_name] ** 2, 0))
        np.testing.assert_allclose(ratio[:6].mean(1), 1, atol=0.25)
