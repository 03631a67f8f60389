"""Cobaya's `post` adds `AngularSpectra` to a chain, or adds it again, and gives the posterior of a direct run."""

import cobaya
import numpy as np
import pytest
from cli_support import TRUE_BIAS
from cobaya.log import LoggedError
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, SOURCE, build_normal_param, build_survey_run, build_uniform_param

from heft_likelihoods import load_likelihood
from heft_likelihoods.plugins.run import open_model

LIKELIHOOD = "heft_likelihoods.AngularSpectra"
CAMB_PARAMS = {
    "cosmomc_theta": build_uniform_param(0.005, 0.1, [0.010409, 2e-5]),
    "omch2": build_uniform_param(0.001, 0.99, [0.12, 0.002]),  # Planck's priors, which exceed the emulator's bounds
    "ombh2": 0.0224,
    "As": 2.1e-9,
    "ns": 0.965,
    "mnu": 0.06,
    "H0": None,
    "omegam": None,
}


def read_rows(path):
    return np.genfromtxt(path, names=True, ndmin=1, deletechars="")


def write_camb_chain(prefix, params=(), point_count=3):
    """Write draws from `ref` as a chain whose one likelihood needs only CAMB's background."""
    run = {
        "theory": {"camb": None},
        "likelihood": {"sound_horizon": {"external": "lambda rdrag: -((rdrag - 147) / 2)**2 / 2"}},
        "params": CAMB_PARAMS | dict(params),
        "sampler": {"evaluate": {"N": point_count, "seed": 1}},
        "output": str(prefix),
    }
    cobaya.run(run)
    return run


def build_addition(theory):
    likelihood = build_survey_run({"g": LENS, "kappa": KAPPA}, f_sky=0.01)["likelihood"]
    return {"theory": theory, "likelihood": likelihood, "params": dict(TRUE_BIAS)}


@pytest.mark.parametrize("is_camb_repeated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_post_adds_boltzmann_to_theta_sampled_chain(tmp_path, is_camb_repeated):
    pytest.importorskip("velocileptors")
    run = write_camb_chain(prefix := tmp_path / "chain")
    addition = build_addition({"heft_likelihoods.Boltzmann": None} | ({"camb": None} if is_camb_repeated else {}))
    cobaya.run({"output": str(prefix), "post": {"suffix": "heft", "add": addition}})
    rows = read_rows(f"{prefix}.post.heft.1.txt")

    direct_run = {block: run[block] | addition[block] for block in ("theory", "likelihood", "params")}
    direct_run["params"]["omch2"] = build_uniform_param(0.1, 0.14, 0.12)
    model = open_model(direct_run)
    expected = np.array([model.loglikes([row["cosmomc_theta"], row["omch2"]], return_derived=False) for row in rows])
    assert len(rows) == 3 and np.ptp(expected[:, 1]) > 0.01
    assert_allclose(rows[f"chi2__{LIKELIHOOD}"], -2 * expected[:, 1], atol=2e-3)
    weights = np.exp(expected[:, 1])
    assert_allclose(rows["weight"] / rows["weight"].sum(), weights / weights.sum(), rtol=2e-3)


def test_post_raises_at_out_of_bounds_point(tmp_path):
    pytest.importorskip("velocileptors")
    write_camb_chain(
        prefix := tmp_path / "chain", {"omch2": build_uniform_param(0.001, 0.99, [0.17, 0.001])}, point_count=2
    )
    addition = build_addition({"heft_likelihoods.Boltzmann": None})
    addition["likelihood"][LIKELIHOOD]["fiducial"] = {"omch2": 0.12}
    with pytest.raises(LoggedError, match=r"A point has (H0|omch2) = .*Narrow the prior"):
        cobaya.run({"output": str(prefix), "post": {"suffix": "heft", "add": addition}})


@pytest.mark.parametrize(
    ("theory", "removal", "message"),
    [
        ("HEFT", None, "would ignore camb"),
        ("HEFT", {"theory": "camb"}, "omk varies.*curvature"),
        ("Boltzmann", None, "omk varies.*curvature"),
    ],
)
def test_post_rejects_chain_with_curvature(tmp_path, theory, removal, message):
    pytest.importorskip("velocileptors")
    write_camb_chain(
        prefix := tmp_path / "chain", {"omk": build_normal_param(0, 0.001), "nnu": build_normal_param(3.044, 0.05)}
    )
    post = {"suffix": "heft", "add": build_addition({f"heft_likelihoods.{theory}": None}), "remove": removal}
    with pytest.raises(LoggedError, match=message):
        cobaya.run({"output": str(prefix), "post": post})


def test_post_rejects_ignored_likelihood_params(tmp_path):
    run, prefix = build_survey_run({"g": LENS, "kappa": KAPPA}, {"b2_g": 0.5}), str(tmp_path / "chain")
    run["likelihood"][LIKELIHOOD]["params"] = {"b1_g": build_uniform_param(0, 3, [1.2, 0.01]), "dz_g": 0.01}
    cobaya.run(run | {"sampler": {"evaluate": {"N": 2, "seed": 1}}, "output": prefix})

    def replace_likelihood(suffix):
        post = {"suffix": suffix, "remove": {"likelihood": LIKELIHOOD}, "add": {"likelihood": run["likelihood"]}}
        cobaya.run({"output": prefix, "post": post})

    replace_likelihood("same")
    assert_allclose(read_rows(f"{prefix}.post.same.1.txt")["chi2"], read_rows(f"{prefix}.1.txt")["chi2"], atol=2e-3)
    run["likelihood"][LIKELIHOOD]["params"]["dz_g"] = 0.02
    with pytest.raises(LoggedError, match=r"chain's definition of dz_g.*post\.add\.params"):
        replace_likelihood("shifted")


@pytest.mark.slow
def test_post_with_replaced_likelihood_matches_direct_run(tmp_path):
    params = {
        "As": None,
        "sigma8": build_uniform_param(0.7, 0.9, [0.8, 0.005]),
        "A_mod": build_uniform_param(0.6, 1.2, [0.9, 0.02]),
    }
    options = {"baryons": "amod", "alignments": "none", "fiducial": "auto", "marginalise": {"dz_s": {"scale": 0.01}}}
    run = build_survey_run({"s": SOURCE}, params, bands=(30, 2000, 6), f_sky=0.02, **options)
    run["params"] |= {"As": {"derived": True}, "omegam": {"derived": True}, "S8": {"derived": True}}
    prefix = str(tmp_path / "chain")
    cobaya.run(run | {"sampler": {"mcmc": {"max_samples": 4000, "Rminus1_stop": 0, "seed": 1}}, "output": prefix})

    run["likelihood"][LIKELIHOOD]["data"]["survey"]["f_sky"] = 0.04
    post = {
        "suffix": "wider",
        "skip": 0.1,
        "remove": {"likelihood": LIKELIHOOD},
        "add": {"likelihood": run["likelihood"]},
    }
    cobaya.run({"output": prefix, "post": post})
    rows, direct_run = read_rows(f"{prefix}.post.wider.1.txt"), load_likelihood(run)
    expected = [-2 * direct_run.loglike({name: row[name] for name in direct_run.names}) for row in rows[:20]]
    assert_allclose(rows["chi2"][:20], expected, atol=2e-3)

    sigma8, a_mod = np.linspace(0.7, 0.9, 41), np.linspace(0.6, 1.2, 21)
    density = np.exp([[direct_run.loglike({"sigma8": x, "A_mod": y}) for y in a_mod] for x in sigma8])
    marginal = np.trapezoid(density, a_mod)
    expected_mean = np.average(sigma8, weights=marginal)
    expected_error = np.sqrt(np.cov(sigma8, aweights=marginal, ddof=0))
    assert np.average(rows["sigma8"], weights=rows["weight"]) == pytest.approx(expected_mean, abs=0.2 * expected_error)
    assert np.sqrt(np.cov(rows["sigma8"], aweights=rows["weight"])) == pytest.approx(expected_error, rel=0.1)
