"""Every run in yaml/ starts its sampler, and reproduces the values of release 0.1.0."""

import shutil

import numpy as np
import pytest
from cobaya.sampler import get_sampler
from example_runs import (
    EXAMPLE_NAMES,
    RECORD_DIRECTORY,
    ROOT,
    create_packages_directory,
    evaluate_points,
    read_example,
)
from numpy.testing import assert_allclose

from heft_likelihoods import load_likelihood

TOLERANCE = 1e-6


def test_desi_loglike_matches_recorded_values(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    likelihood = load_likelihood(read_example("desi_lrg_planck", create_packages_directory(tmp_path, shared)))
    with np.load(RECORD_DIRECTORY / "desi_lrg_planck.npz") as record:
        names, points, expected = record["names"].tolist(), record["points"], record["loglike"]
    actual = [likelihood.loglike(dict(zip(names, point.tolist(), strict=True))) for point in points]
    assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLE_NAMES)
def test_example_matches_recorded_values(shared, tmp_path, monkeypatch, name):
    shutil.copytree(ROOT / "yaml", tmp_path / "yaml")
    monkeypatch.chdir(tmp_path)
    run = read_example(name, create_packages_directory(tmp_path / "packages", shared))
    if "heft_likelihoods.Boltzmann" in run["theory"]:
        pytest.importorskip("velocileptors")
        monkeypatch.setattr(pytest.importorskip("camb").config, "AccuracyTarget", 1)  # pyccl changes this default
    likelihood = load_likelihood(run)
    with np.load(RECORD_DIRECTORY / f"{name}.npz") as archive:
        expected = dict(archive)
    names, points, steps = (expected.pop(key) for key in ("names", "points", "steps"))
    assert likelihood.reference == pytest.approx(dict(zip(names, points[0], strict=True)), rel=1e-12, abs=1e-20)

    actual = evaluate_points(likelihood, names.tolist(), points)
    assert actual.keys() >= expected.keys()
    errors = np.concatenate([np.sqrt(data.covariance.diagonal()) for data in likelihood.data.values()])
    scales = {"loglike": max(1, abs(expected["loglike"]).max())}
    scales["prediction"] = np.maximum(abs(expected["prediction"]), errors)
    if "gradient" in expected:  # the largest change of ln L over one step, per step of each parameter
        scales["gradient"] = max(1, abs(expected["gradient"] * steps).max()) / steps
    for key, scale in scales.items():
        assert_allclose(actual[key] / scale, expected[key] / scale, rtol=0, atol=TOLERANCE, err_msg=key)

    get_sampler(run["sampler"], likelihood.model)
    assert np.isfinite(likelihood.model.logpost(likelihood.reference))
