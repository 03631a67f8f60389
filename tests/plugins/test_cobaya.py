"""Cobaya's built-in samplers and tools, on `AngularSpectra`."""

import os
import signal
import subprocess
import sys
import time

import cobaya
import numpy as np
import pytest
from cli_support import run_heft, run_with_mpi, write_run
from numpy.testing import assert_allclose
from runs import NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param

from heft_likelihoods import load_likelihood
from heft_likelihoods.chains.reader import read_chain

COBAYA_RUN = [sys.executable, "-m", "cobaya", "run"]
TRUTH = {"omegam": 0.3, "sigma8": 0.8}
SAMPLERS = {
    "mcmc": {"output_every": 10, "learn_every": 20, "Rminus1_stop": 0, "measure_speeds": False},
    "heft_likelihoods.NUTS": {"warmup": 20, "effective_samples": 1e9},
    "heft_likelihoods.Transport": {"chains": 4, "effective_samples": 1e9},
}


def build_shear_run(**options):
    params = {"omch2": None, "As": None, "S8": {"latex": "S_8"}}
    params |= {
        "omegam": build_uniform_param(0.27, 0.33, [0.3, 0.003]),
        "sigma8": build_uniform_param(0.72, 0.88, [0.8, 0.003]),
    }
    return build_survey_run({"s": SOURCE}, NO_ASTROPHYSICS | params, **options)


@pytest.fixture(scope="module")
def likelihood():
    return load_likelihood(build_shear_run())


def read_rows(path):
    return np.genfromtxt(path, names=True, ndmin=1)


def assert_chi2_matches(chain, likelihood):
    expected = [-2 * likelihood.loglike({name: row[name] for name in TRUTH}) for row in chain]
    assert_allclose(chain["chi2"], expected, atol=2e-3)


def test_evaluate_sampler_matches_loglike(likelihood):
    point = {"omegam": 0.31, "sigma8": 0.77}
    _, sampler = cobaya.run(build_shear_run() | {"sampler": {"evaluate": {"override": point}}})
    (row,) = sampler.products()["sample"].data.to_dict("records")
    assert row["chi2"] == pytest.approx(-2 * likelihood.loglike(point), abs=1e-3)
    assert row["S8"] == pytest.approx(0.77 * (0.31 / 0.3) ** 0.5)


def test_minimize_recovers_truth_and_feeds_fiducial(tmp_path, likelihood):
    cobaya.run(
        build_shear_run() | {"sampler": {"minimize": {"best_of": 1, "seed": 1}}, "output": str(tmp_path / "best")}
    )
    (minimum,) = read_rows(tmp_path / "best.minimum.txt")
    assert minimum["chi2"] < 0.02
    assert minimum["S8"] == pytest.approx(0.8, abs=0.003)
    run = build_shear_run(fiducial=str(tmp_path / "best.minimum.txt"))
    (mock,) = load_likelihood(run).data.values()
    assert_allclose(mock.values, likelihood.predict({name: minimum[name] for name in TRUTH}), rtol=1e-5)


@pytest.mark.slow
def test_post_reweights_chain_for_compare(tmp_path):
    prefix = str(tmp_path / "chain")
    cobaya.run(build_shear_run() | {"sampler": {"mcmc": {"max_samples": 600, "seed": 1}}, "output": prefix})
    (options,) = build_survey_run({"t": SOURCE}, fiducial=TRUTH)["likelihood"].values()
    addition = {
        "likelihood": {"second": options | {"class": "heft_likelihoods.AngularSpectra"}},
        "params": {"rdrag": None},
    }
    cobaya.run({"output": prefix, "post": {"suffix": "twice", "add": addition}})
    reweighted_rows = read_rows(f"{prefix}.post.twice.1.txt")
    assert_allclose(reweighted_rows["chi2__second"], reweighted_rows["chi2"] / 2, atol=2e-3)
    assert ((reweighted_rows["rdrag"] > 130) & (reweighted_rows["rdrag"] < 165)).all()
    errors = [
        chain.compute_moments(chain.columns["S8"])[1] for chain, _ in map(read_chain, [prefix, f"{prefix}.post.twice"])
    ]
    assert errors[1] / errors[0] == pytest.approx(0.5**0.5, abs=0.1)
    assert "chain.post.twice" in run_heft(
        "compare", prefix, f"{prefix}.post.twice", "--truth", "-o", tmp_path / "plot.png"
    )


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_four_mpi_ranks_share_one_likelihood(tmp_path, sampler):
    run = build_shear_run(fiducial="auto", marginalise={"dz_s": {"scale": 0.01}})
    write_run(
        tmp_path / "run.yaml", run | {"sampler": {sampler: SAMPLERS[sampler] | {"max_samples": 60}}, "output": "c"}
    )
    run_with_mpi(4, *COBAYA_RUN, "run.yaml", cwd=tmp_path)
    chains, likelihood = [read_rows(tmp_path / f"c.{rank}.txt") for rank in (1, 2, 3, 4)], load_likelihood(run)
    assert len({chain["sigma8"][-1] for chain in chains}) == 4
    for chain in chains:
        assert_chi2_matches(chain, likelihood)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "is_checkpoint_truncated"), [*((name, False) for name in SAMPLERS), ("mcmc", True)]
)
def test_killed_run_resumes(tmp_path, likelihood, sampler, is_checkpoint_truncated):
    def write_run_file(max_samples):
        options = SAMPLERS[sampler] | {"max_samples": max_samples}
        write_run(tmp_path / "run.yaml", build_shear_run() | {"sampler": {sampler: options}, "output": "c"})

    write_run_file(10**6)
    chain_path, deadline = tmp_path / "c.1.txt", time.monotonic() + 600
    with subprocess.Popen([*COBAYA_RUN, "run.yaml"], cwd=tmp_path) as process:
        while process.poll() is None and time.monotonic() < deadline:
            if chain_path.exists() and chain_path.read_text().count("\n") > 120:
                # Cobaya rewrites its own checkpoint files in place. Avoid a kill during that write.
                process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, os.WSTOPPED)
                if all(file.stat().st_size for file in tmp_path.glob("c.c*")):
                    break
                process.send_signal(signal.SIGCONT)
            time.sleep(0.05)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    if is_checkpoint_truncated:  # such a kill leaves empty files; the tutorial says to delete the covmat
        (tmp_path / "c.checkpoint").write_text("")
        (tmp_path / "c.covmat").unlink()
    written_rows = read_rows(chain_path)
    write_run_file(len(written_rows) + 100)
    subprocess.run([*COBAYA_RUN, "run.yaml", "--resume"], cwd=tmp_path, check=True)
    resumed_rows = read_rows(chain_path)
    assert len(resumed_rows) > len(written_rows) >= 120
    assert resumed_rows[: len(written_rows)].tolist() == written_rows.tolist()
    assert_chi2_matches(resumed_rows, likelihood)
