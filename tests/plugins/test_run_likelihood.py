"""The marginalised parameters of `load_likelihood`, and its use from other processes."""

import multiprocessing
import pickle

import numpy as np
import pytest
from cli_support import TRUE_BIAS, TRUE_COSMOLOGY, build_file_run, build_mock_dataset
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, SOURCE, build_normal_param, build_survey_run

from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.data.sacc.writer import write_sacc

MARGINALISED = {"sn_g": 2e-6, "bk2_g": 1.5, "bk2x_g": -0.3}


@pytest.fixture(scope="module")
def likelihood():
    return load_likelihood(
        build_survey_run(
            {"g": LENS, "kappa": KAPPA}, TRUE_BIAS | {"b1_g": build_normal_param(1.2, 0.1)}, fiducial=MARGINALISED
        )
    )


def compute_chi2(likelihood, params):
    (data,) = likelihood.data.values()
    residuals = data.values - likelihood.predict(params)
    return residuals @ np.linalg.solve(data.covariance, residuals)


def solve_least_squares(likelihood, scales):
    """Return the mean and covariance of parameters with zero-mean priors of `scales`, by dense linear algebra."""
    (data,), baseline = likelihood.data.values(), likelihood.predict({})
    steps = {name: 1e-4 * scale for name, scale in scales.items()}
    response = np.transpose([(likelihood.predict({name: step}) - baseline) / 1e-4 for name, step in steps.items()])
    weighted_response = np.linalg.solve(data.covariance, response)
    covariance = np.linalg.inv(response.T @ weighted_response + np.eye(len(scales)))
    mean = covariance @ weighted_response.T @ (data.values - baseline)
    prior_scales = np.array([*scales.values()])
    return prior_scales * mean, covariance * np.outer(prior_scales, prior_scales)


def test_conditional_means_and_draws_match_least_squares(likelihood):
    scales = {"sn_g": 1.0, "bk2_g": 6.0, "bk2x_g": 1.0}
    mean, covariance = solve_least_squares(likelihood, scales)
    errors, estimate = np.sqrt(covariance.diagonal()), likelihood.estimate_marginalised({})
    assert_allclose([estimate[name] for name in scales] / errors, mean / errors, atol=1e-3)
    assert compute_chi2(likelihood, {}) > 100 and compute_chi2(likelihood, estimate) < 0.5

    draws = np.array([[draw[name] for name in scales] for draw in likelihood.draw_marginalised({}, 4000, seed=1)])
    assert_allclose((draws.mean(axis=0) - mean) / errors, 0, atol=0.06)
    assert_allclose((np.cov(draws.T) - covariance) / np.outer(errors, errors), 0, atol=0.08)


@pytest.mark.slow
def test_conditional_nz_modes_reproduce_data(tmp_path):
    z = np.linspace(0.05, 2, 12)
    np.savetxt(tmp_path / "nz.txt", np.transpose([z, np.exp(-(((z - 0.9) / 0.3) ** 2) / 2)]))
    np.savetxt(tmp_path / "cov.txt", 0.02**2 * np.eye(len(z)))
    options = {"baryons": "none", "alignments": "none", "marginalise": {"nz_s": {"cov": str(tmp_path / "cov.txt")}}}
    source = SOURCE | {"nz": str(tmp_path / "nz.txt")}
    likelihood = load_likelihood(
        build_survey_run({"s": source}, {}, "Halofit", fiducial={"As": 2.2e-9}, bands=(30, 500, 4), **options)
    )
    estimate = likelihood.estimate_marginalised({})
    assert list(estimate) == [f"nz_s_{index}" for index in range(len(z))]
    marginal_chi2 = 2 * (likelihood.loglike({"As": 2.2e-9}) - likelihood.loglike({}))
    joint_chi2 = compute_chi2(likelihood, estimate) + sum(value**2 for value in estimate.values())
    assert compute_chi2(likelihood, {}) > 2 * marginal_chi2
    assert joint_chi2 == pytest.approx(marginal_chi2, rel=0.1)


def test_spawned_pool_gives_the_same_values(likelihood):
    points = [{"b1_g": value} for value in (1.1, 1.2, 1.3)]
    expected = list(map(likelihood.loglike, points))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map_async(likelihood.loglike, points, chunksize=1).get(timeout=300) == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:os.fork")
def test_forked_pool_fails_fast(likelihood):
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="spawn"):
        pool.map_async(likelihood.loglike, [{}]).get(timeout=60)


def test_unpickling_resolves_relative_paths_and_rejects_changed_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sacc(build_mock_dataset(), "data.sacc")
    first_pickle, second_pickle = (
        pickle.dumps(load_likelihood(build_file_run("data.sacc", TRUE_COSMOLOGY))) for _ in range(2)
    )
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(first_pickle).names == ["b1_g", "b2_g", "bs_g", "smag_g"]
    assert pickle.loads(first_pickle) is pickle.loads(first_pickle)
    write_sacc(build_mock_dataset().select_points(np.arange(30) > 0), tmp_path / "data.sacc")
    with pytest.raises(InputError, match=r"data\.sacc has changed"):
        pickle.loads(second_pickle).loglike({})
