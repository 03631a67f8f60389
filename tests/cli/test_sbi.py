import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cli_support import run_failing_command, run_heft
from getdist import loadMCSamples
from known_posterior import CENTRE, compute_exact_posterior, compute_summaries, draw_mocks, train_linear_ensemble

from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.sbi.flows.ensemble import load_ensemble
from heft_likelihoods.sbi.flows.training_set import TrainingSet


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_linear_ensemble().save("flows.npz")
    np.savez("observed.npz", x=compute_summaries(CENTRE)["x"][0], k=np.arange(20) / 100)
    return tmp_path


def test_train_and_cross_validate_text_table():
    table = draw_mocks(400, seed=8)
    header = ",".join([*table.parameters, *(f"p_{i}" for i in range(20))])
    np.savetxt("table.csv", np.hstack([table.theta, table.summaries["x"]]), delimiter=",", header=header, comments="")
    priors = ["--prior", "h", 0.5, 0.9, "--normal-prior", "sigma8", 0.6, 1, 0.8, 0.05]
    columns = ["--params", "omegam,h,sigma8", "--summaries", "p_*"]
    output = run_heft("sbi", "train", "table.csv", *columns, *priors, "--trials", 2, "-o", "trained.npz")
    assert "400 mocks from 400 simulations. Summaries: p_* (20)." in output
    assert re.findall(r"(\w+) .*not stated", output) == ["omegam"]
    assert load_ensemble("trained.npz").priors["sigma8"] == table.priors["sigma8"]

    output = run_heft("sbi", "validate", "trained.npz", "table.csv")
    assert "40 of these mocks were used to select" in output
    assert "UNDECIDED, on 40 mocks" in output
    output = run_heft("sbi", "validate", "trained.npz", "table.csv", "--folds", 3, "-o", "ranks.png")
    assert "Calibration passes, on 400 mocks" in output
    assert float(re.search(r"omegam +(\S+)", output)[1]) == pytest.approx(0.028, rel=0.2)
    assert Path("ranks.png").is_file()


def test_challenge_detects_shifted_model():
    rng = np.random.default_rng(0)
    for name, shift in ("same", 0), ("replica", 0), ("other", 0.03):
        x = compute_summaries(CENTRE + np.array([shift, 0, 0, 0]))["x"] + rng.normal(size=(200, 20))
        TrainingSet({"h": np.full(200, 0.7)}, {"x": x}, np.arange(200)).save(f"{name}.npz")
    challenge_arguments = [
        argument for name in ("same", "replica", "other") for argument in ("--challenge", f"{name}.npz")
    ]
    output = run_heft("sbi", "validate", "flows.npz", *challenge_arguments, "--truth", "omegam=0.3")
    sigma = np.sqrt(compute_exact_posterior(CENTRE)[1][0, 0])
    shifts = [float(text) for text in re.findall(r"omegam +0.3000 .* (\S+) ±", output)]
    assert shifts == pytest.approx([0, 0.03 / sigma], abs=0.25)
    assert "errors: omegam in other.npz" in output
    assert Path("validation-challenge.png").is_file()


def test_chain_matches_posterior_in_getdist_and_compare():
    run_heft("sbi", "infer", "flows.npz", "observed.npz", "-o", "chains/sbi")
    mean, covariance = compute_exact_posterior(CENTRE)
    chain, samples = read_chain("chains/sbi")[0], loadMCSamples("chains/sbi", no_cache=True)
    assert chain.compute_moments(chain.columns["h"]) == pytest.approx((mean[1], covariance[1, 1] ** 0.5), rel=0.05)
    assert chain.columns["S8"] == pytest.approx(chain.columns["sigma8"] * (chain.columns["omegam"] / 0.3) ** 0.5)
    assert samples.mean("H0") == pytest.approx(70, abs=0.2)
    assert (samples.getLower("sigma8"), samples.getUpper("sigma8")) == pytest.approx((0.6, 1))
    assert "20000 effective samples" in run_heft("compare", "chains/sbi", "--params", "omegam,S8")


def test_bbn_prior_reweights_samples():
    ensemble = train_linear_ensemble()
    # In these units, the known posterior is of omegab = 0.045 ± 0.0045.
    scale = np.array([0.15, 1, 1, 1])
    baseline = {name: getattr(ensemble.baseline, name) * scale for name in ("low", "high", "centre", "unit")}
    priors = {"omegab": replace(ensemble.priors["omegam"], low=0.015, high=0.075), **ensemble.priors}
    del priors["omegam"]
    replace(ensemble, priors=priors, baseline=replace(ensemble.baseline, **baseline)).save("flows.npz")
    output = run_heft("sbi", "infer", "flows.npz", "observed.npz", "--bbn", "--samples", 40_000, "-o", "bbn")
    chain = read_chain("bbn")[0]
    assert chain.compute_moments(chain.columns["ombh2"]) == pytest.approx((0.02268, 0.00038), abs=3e-5)
    assert f"with {chain.effective_samples:.0f} effective samples of 40000" in output
    assert loadMCSamples("./bbn", no_cache=True).std("ombh2") == pytest.approx(0.00038, rel=0.05)
    distant_prior = ["--ombh2", 0.06, 0.0004, "--samples", 1000]
    assert "effective samples of 1000" in run_failing_command(
        Path(), "sbi", "infer", "flows.npz", "observed.npz", *distant_prior, "-o", "far"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("infer flows.npz outlier.npz -o out", "times as"),
        ("infer flows.npz rebinned.npz -o out", "mocks' binning"),
        ("infer flows.npz observed.npz --bbn --samples 100 -o out", "requires ombh2, or omegab and h"),
        ("infer flows.npz observed.npz -o mcmc", "belongs to a Cobaya run"),
        ("infer small.npz observed.npz -o out", "expected a file of kind 'sbi flows'"),
        ("train small.npz -o small.npz", "is an input"),
        ("train small.npz -o out", "must end in .npz"),
        ("train small.npz -o out.npz", "training needs 30"),
        ("train observed.npz -o out.npz", "give --params, out of x, k"),
        ("validate flows.npz", "Give a TABLE"),
        ("validate flows.npz small.npz", "has 20 cosmologies"),
        ("validate flows.npz small.npz --folds 21", "21 folds"),
        ("validate flows.npz --challenge observed.npz", "contains one simulation"),
        ("validate flows.npz --challenge small.npz --truth omega_m=0.3", "Did you mean 'omegam'"),
    ],
)
def test_invalid_input_gives_one_line_error(working_directory, arguments, message):
    draw_mocks(20, seed=9).save("small.npz")
    np.savez("outlier.npz", x=np.full(20, 30))
    np.savez("rebinned.npz", x=np.zeros(20), k=np.arange(20) / 50)
    Path("mcmc.updated.yaml").write_text("sampler: {mcmc: }")
    assert message in run_failing_command(working_directory, "sbi", *arguments.split())


def test_missing_extra_gives_install_hint(working_directory, monkeypatch):
    draw_mocks(50, seed=9).save("mocks.npz")
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "heft_likelihoods[sbi]" in run_failing_command(
        working_directory, "sbi", "train", "mocks.npz", "-o", "out.npz"
    )
