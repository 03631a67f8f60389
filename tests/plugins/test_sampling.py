"""`Transport` and `NUTS` as Cobaya samplers."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from cli_support import build_file_run, run_with_mpi, write_run
from cobaya import run
from cobaya.log import LoggedError
from getdist import loadMCSamples
from runs import LENS, NO_ASTROPHYSICS, SOURCE, build_normal_param, build_survey_run, build_uniform_param

from heft_likelihoods import load_likelihood
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.plugins.samplers import base

# The prior bound of m truncates its likelihood, so that the posterior is far from normal.
PARAMS = NO_ASTROPHYSICS | {
    "m_s": build_uniform_param(0, 0.5, 0.01),
    "A_IA": build_normal_param(0.3, 0.5),
    "twice_m": {"derived": "lambda m_s: 2 * m_s"},
    "partly_infinite": {"derived": "lambda A_IA: np.log(np.maximum(A_IA, 0))"},
    "omegam": None,  # a constant
}


def build_shear_run(sampler="NUTS", **options):
    info = build_survey_run({"s": SOURCE}, PARAMS, "Halofit", f_sky=0.01)
    return info | {"sampler": {f"heft_likelihoods.{sampler}": options}}


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:getdist")
@pytest.mark.parametrize(("name", "options"), [("NUTS", {"warmup": 60}), ("Transport", {"threads": 2})])
def test_chains_match_grid_after_resuming_from_incomplete_line(tmp_path, name, options):
    info = build_shear_run(name, seed=1, chains=2, max_samples=100, **options) | {"output": str(tmp_path / "run")}
    initial_samples = run(info)[1].samples()
    with (tmp_path / "run.2.txt").open("a") as stream:
        stream.write("  1  3.25  0.0")
    info["sampler"][f"heft_likelihoods.{name}"] |= {"max_samples": 5000, "effective_samples": 700}
    sampler = run(info, resume=True)[1]
    assert max(sampler.products()["Rhat"].values()) < 1.02
    chain = loadMCSamples(str(tmp_path / "run"), no_cache=True)
    np.testing.assert_allclose(chain["m_s"][:100], initial_samples["m_s"][:100], rtol=1e-6)
    np.testing.assert_allclose(chain["twice_m"], 2 * chain["m_s"], rtol=1e-6)

    likelihood = load_likelihood(build_shear_run())
    last_point = {name: chain[name][-1] for name in likelihood.names}
    assert chain["chi2"][-1] == pytest.approx(-2 * likelihood.loglike(last_point), abs=1e-4)
    m, alignment = np.meshgrid((np.arange(50) + 0.5) * 0.005, np.linspace(-1.7, 2.3, 21))
    loglike = np.vectorize(lambda m, a: likelihood.loglike({"m_s": m, "A_IA": a}))(m, alignment)
    weights = np.exp(loglike - ((alignment - 0.3) / 0.5) ** 2 / 2)
    for name, values in ("m_s", m), ("A_IA", alignment):
        mean = np.average(values, weights=weights)
        width = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        assert chain.mean(name) == pytest.approx(mean, abs=0.12 * width)
        assert chain.std(name) == pytest.approx(width, rel=0.1)


def test_resumed_seeded_run_draws_new_random_numbers(tmp_path):
    for max_samples in 100, 200, 300:
        info = build_shear_run("Transport", seed=1, chains=1, max_samples=max_samples, effective_samples=1e9)
        chain = run(info | {"output": str(tmp_path / "run")}, resume=True)[1].samples()
    _, second_batch, third_batch = chain["A_IA"].to_numpy().reshape(3, 100)
    assert abs(np.corrcoef(second_batch, third_batch)[0, 1]) < 0.35


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"params": {"m_s": {"prior": {"dist": "laplace", "loc": 0, "scale": 0.01}}}}, "m_s: a 'laplace' prior"),
        ({"likelihood": {"external": "lambda m_s: -m_s**2"}}, "external can't be differentiated"),
        ({"prior": {"branch": "lambda m_s: 0 if m_s > 0 else -1"}}, "'branch' can't be differentiated"),
        ({"prior": {"gap": "lambda m_s: np.log(1.0 * (m_s > 0.1))"}}, "a function under `prior` vanishes"),
    ],
)
def test_non_differentiable_component_is_rejected(change, message):
    info = build_shear_run()
    with pytest.raises(LoggedError, match=message):
        run(info | {block: info.get(block, {}) | entries for block, entries in change.items()})


def test_unsupported_derived_parameter_is_rejected():
    info = build_shear_run()
    info["likelihood"]["heft_likelihoods.AngularSpectra"]["type"] = "shear"
    info["params"]["half"] = {"derived": "lambda chi2__shear: chi2__shear / 2"}
    with pytest.raises(LoggedError, match=r"params\.half: NUTS cannot compute"):
        run(info)


def build_two_sign_run(sampler="Transport", **options):
    """Return a run on g x g alone, whose likelihood is even in b_g. The prior favours b_g = 2 over -2 by a factor e."""
    params = {"b_g": build_normal_param(1, 2) | {"ref": 2.0}, "smag_g": 0.4}
    info = build_survey_run({"g": LENS}, params, "Halofit", tracers={"g": {"bias": "linear"}})
    return info | {"sampler": {f"heft_likelihoods.{sampler}": {"seed": 1, "chains": 4} | options}}


POSITIVE_BIAS_WEIGHT = np.e / (1 + np.e)


@pytest.mark.parametrize(
    ("name", "options"), [pytest.param("NUTS", {"warmup": 30}, marks=pytest.mark.slow), ("Transport", {})]
)
def test_bias_sign_weights_match_prior_after_resume(tmp_path, name, options):
    output = {"output": str(tmp_path / "run")}
    initial_sampler = run(build_two_sign_run(name, max_samples=25, **options) | output)[1]
    assert not initial_sampler.products()["converged"]
    products = run(build_two_sign_run(name, effective_samples=1000, **options) | output, resume=True)[1].products()
    assert products["converged"]
    bias = products["sample"]["b_g"].to_numpy()
    assert np.mean(bias > 0) == pytest.approx(POSITIVE_BIAS_WEIGHT, abs=0.04)
    assert -bias[bias < 0].mean() == pytest.approx(bias[bias > 0].mean(), abs=0.3 * bias[bias > 0].std())


@pytest.mark.slow
def test_chain_without_jumps_neither_converges_nor_resumes(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(Modes, "apply_jumps", lambda self, x, records, *arguments: (x, records))
    monkeypatch.setattr(base.ChainSampler, "mpi_warning", lambda self, text, *values: warnings.append(text % values))
    info = build_two_sign_run(chains=1, effective_samples=50, max_samples=300) | {"output": str(tmp_path / "run")}
    assert not run(info)[1].converged
    assert warnings[-1].startswith("NOT CONVERGED")
    assert "no draws in modes that contain about 27% of the posterior" in warnings[-1]
    stored_content = (tmp_path / "run.1.txt").read_bytes()
    with pytest.raises(LoggedError, match="The stored chains have no draws in modes that contain about 27%"):
        run(info, resume=True)
    assert (tmp_path / "run.1.txt").read_bytes() == stored_content


@pytest.mark.slow
@pytest.mark.parametrize("name", ["NUTS", "Transport"])
def test_mpi_ranks_with_one_chain_each_sample_both_signs(tmp_path, name):
    write_run(tmp_path / "run.yaml", build_two_sign_run(name, chains=2, effective_samples=2000) | {"output": "run"})
    run_with_mpi(2, sys.executable, "-m", "cobaya", "run", "run.yaml", cwd=tmp_path)
    for rank in (1, 2):
        bias = np.genfromtxt(tmp_path / f"run.{rank}.txt", names=True)["b_g"]
        assert np.mean(bias > 0) == pytest.approx(POSITIVE_BIAS_WEIGHT, abs=0.05)


@pytest.mark.slow
def test_poor_fit_needs_allow_poor_fit_at_start_and_resume(tmp_path, monkeypatch):
    (data,) = load_likelihood(build_two_sign_run()).data.values()
    offsets = 20 * np.sqrt(data.covariance.diagonal()) * (-1) ** np.arange(len(data.values))
    write_sacc(replace(data, values=data.values + offsets), tmp_path / "data.sacc")

    def build_run(sampler, **options):
        params, theory = {"b_g": build_uniform_param(0, 4, 2), "smag_g": 0.4}, {"heft_likelihoods.Halofit": None}
        info = build_file_run(tmp_path / "data.sacc", params, theory, tracers={"g": {"bias": "linear"}}, **options)
        return info | {"sampler": {f"heft_likelihoods.{sampler}": {"max_samples": 25}}}

    message = r"chi2 = \d{4}.*allow_poor_fit"
    with pytest.raises(LoggedError, match=message):
        run(build_run("NUTS"))
    assert len(run(build_run("Transport", allow_poor_fit=True))[1].samples()) == 16 * 25
    info = build_run("Transport") | {"output": str(tmp_path / "run")}
    with monkeypatch.context() as patch:
        patch.setattr(base, "validate_fit", lambda posterior, fit: None)
        run(info)
    with pytest.raises(LoggedError, match=message):
        run(info, resume=True)
