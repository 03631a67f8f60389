import numpy as np
import pytest
from numpy.testing import assert_allclose

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.data.redshift_priors import build_bin_amplitude_prior, compute_covariance_root
from heft_likelihoods.data.text_tables.readers import build_redshift_tracer

TRACERS = {
    "ascending": build_redshift_tracer("shear", [0, 1, 2], [10, 40, 10], "ascending"),
    "descending": build_redshift_tracer("shear", [3, 2, 1, 0], [0, 1, 2, 0], "descending"),
    "kappa": Tracer("cmb_lensing"),
}
SORTED_ROWS = [3, 2, 1, 0, 4, 5, 6]  # input rows in ascending z, of the tracers descending and ascending


def compute_covariance(prior):
    return prior.root @ prior.root.T


def test_covariance_root_preserves_rank_and_small_entries():
    factor = np.random.default_rng(0).normal(size=(8, 3)) * np.append(np.logspace(0, -12, 7), 0)[:, None]
    root = compute_covariance_root(factor @ factor.T, "cov")
    assert root.shape == (8, 3)
    assert_allclose(root @ root.T, factor @ factor.T, rtol=1e-9)


def test_covariance_root_reproduces_singular_des_covariances(shared):
    for path in sorted((shared / "desy1_shear" / "nz100").iterdir()):
        expected = np.load(path)["cov"]
        root = compute_covariance_root(expected, path.name)
        assert_allclose(root @ root.T, expected, atol=1e-10 * expected.max())


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[1, 2], [2, 1]], "not positive semi-definite"),
        ([[1, 0], [0, -1]], "negative variance"),
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1, 0], [0, np.nan]], "NaN"),
    ],
)
def test_invalid_covariances_are_rejected(matrix, cause):
    with pytest.raises(InputError, match=cause):
        compute_covariance_root(np.array(matrix, dtype=float), "cov")


def test_joint_covariance_follows_input_row_order(tmp_path):
    factor = np.random.default_rng(1).normal(size=(7, 2))
    np.savetxt(tmp_path / "cov.txt", factor @ factor.T, fmt="%.5e")
    prior = build_bin_amplitude_prior(TRACERS, ["descending", "ascending"], cov=tmp_path / "cov.txt")
    assert_allclose(compute_covariance(prior), factor[SORTED_ROWS] @ factor[SORTED_ROWS].T, atol=1e-4)


def test_variance_vector_is_the_diagonal(tmp_path):
    np.savetxt(tmp_path / "cov.txt", [0, 1, 2, 3])
    prior = build_bin_amplitude_prior(TRACERS, ["descending"], cov=tmp_path / "cov.txt")
    assert_allclose(compute_covariance(prior), np.diag([3, 2, 1, 0]))


def test_ensemble_covariance_is_independent_of_normalisation(tmp_path):
    rng = np.random.default_rng(2)
    amplitudes, mode = rng.normal(size=50), np.array([0, 0.1, -0.1, 0, 1, 0, -1])  # preserves both areas
    ensemble = np.array([0, 1, 2, 0, 10, 40, 10]) + np.outer(amplitudes, mode)
    np.save(tmp_path / "draws.npy", ensemble * np.repeat(rng.uniform(1, 9, (50, 2)), [4, 3], axis=1))
    prior = build_bin_amplitude_prior(TRACERS, ["descending", "ascending"], realisations=tmp_path / "draws.npy")
    assert_allclose(
        compute_covariance(prior), amplitudes.var(ddof=1) * np.outer(mode, mode)[SORTED_ROWS][:, SORTED_ROWS], atol=1e-9
    )


def test_invalid_prior_options_are_rejected(tmp_path):
    path = tmp_path / "table.txt"
    np.savetxt(path, [[0, 2, 1, 0], [0, 2.01, 1, 0]])
    for names, files, cause in [
        (["descending"], {"realisations": path}, "must scatter about that n"),
        (["ascending"], {"realisations": path}, "a row of 3 bin amplitudes"),
        (["ascending"], {"cov": path}, "Expected 3 x 3"),
        (["ascending"], {"cov": path, "realisations": path}, "either"),
        (["ascending", "ascending"], {"cov": path}, "once"),
        (["kappa"], {"cov": path}, "kappa has no n"),
        (["absent"], {"cov": path}, "no tracer named 'absent'"),
    ]:
        with pytest.raises(InputError, match=cause):
            build_bin_amplitude_prior(TRACERS, names, **files)
