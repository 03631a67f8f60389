"""`heft fit` on a mock whose truth lies beyond the emulator's bounds, or far from a fixed parameter."""

import re

import cobaya
import numpy as np
import pytest
from cli_support import build_file_run, run_heft, write_run
from runs import NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param

import yaml
from heft_likelihoods import load_emulator, load_likelihood
from heft_likelihoods.inference.optimisation.fit_file import read_fit


@pytest.fixture(scope="module")
def mock_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mock")
    run = build_survey_run({"s": SOURCE}, NO_ASTROPHYSICS | {"As": 3.2e-9}, "Halofit")
    run_heft("predict", write_run(directory / "run.yaml", run), "-o", directory / "mock.sacc")
    return directory / "mock.sacc"


def run_fit(directory, run):
    output = run_heft("fit", write_run(directory / "run.yaml", run), "-o", directory / "best.yaml", "--restarts", 0)
    return output, yaml.safe_load((directory / "best.yaml").read_text())


@pytest.mark.slow
def test_fit_on_emulator_bound_is_flagged_and_its_files_are_usable(mock_path, tmp_path):
    max_amplitude = load_emulator().box["As"][1]
    params = {"logA": build_uniform_param(2, 4, 3.3) | {"drop": True}, "As": "lambda logA: 1e-10 * np.exp(logA)"}
    run = build_file_run(mock_path, NO_ASTROPHYSICS | params)
    output, summary = run_fit(tmp_path, run)
    assert summary["on_bounds"] == [f"As <= {max_amplitude:g} (theory)"]
    assert summary["errors"] == {"logA": None, "As": None}
    assert re.search(r"logA +3.43\d+ +on a bound: no Fisher error\n", output)
    assert f"WARNING: {summary['warnings'][-1]}" in output
    assert read_fit(tmp_path / "best.yaml")["As"] == pytest.approx(max_amplitude, rel=1e-4, abs=0)

    likelihood = load_likelihood(run)
    grid = np.log(1e10 * max_amplitude) - np.linspace(1e-6, 0.3, 600)
    loglikes = np.array([likelihood.loglike({"logA": value}) for value in grid])
    weights = np.exp(loglikes - loglikes.max())
    mean, error = np.average(grid, weights=weights), np.sqrt(np.cov(grid, aweights=weights, ddof=0))
    assert summary["expansion_point"]["logA"] == pytest.approx(mean, abs=0.4 * error)

    run["params"]["logA"]["ref"] = summary["expansion_point"]["logA"]  # so that the chain needs no burn-in
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["allow_poor_fit"] = True  # the truth is out of bounds
    options = {"covmat": str(tmp_path / "best.covmat"), "learn_proposal": False, "Rminus1_stop": 1e-9}
    sampler = cobaya.run(run | {"sampler": {"mcmc": options | {"seed": 1, "max_samples": 300}}})[1]
    assert sampler.samples().mean()[0] == pytest.approx(mean, abs=0.4 * error)


def test_poor_fit_is_reported_in_table_and_file(mock_path, tmp_path):
    params = NO_ASTROPHYSICS | {"As": 1e-9, "ns": build_uniform_param(0.9, 1.0, 0.96)}
    output, summary = run_fit(tmp_path, build_file_run(mock_path, params, {"heft_likelihoods.Halofit": None}))
    expected_warning = (
        f"The model does not describe the data: chi2 = {summary['chi2']['chi2']:.1f} for 5 degrees of freedom"
    )
    assert f"WARNING: {expected_warning}" in output
    assert summary["warnings"][0].startswith(expected_warning)
