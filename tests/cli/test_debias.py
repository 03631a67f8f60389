"""`heft debias`, and runs that read its correction."""

import copy
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from cli_support import build_file_run, run_failing_command, run_heft, run_with_mpi, write_run
from runs import LENS, build_survey_run, build_uniform_param, get_likelihood_term

from heft_likelihoods import load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.samplers.nuts import NUTSSampler
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.workflows.predict.prediction import predict_dataset

pytestmark = pytest.mark.slow

LIKELIHOOD = "heft_likelihoods.AngularSpectra"
TRACERS = {"g": LENS | {"per_deg2": 1e4, "bins": {"edges": [0.45, 0.55, 0.65, 0.75], "smoothing": 0.015}}}
OPTIONS = {"tracers": {f"g{i}": {"bias": "linear"} for i in range(3)}, "every_spectrum": True}
FIXED_PARAMS = {f"{name}_g{i}": value for name, value in {"b": 1.8, "smag": 1.0, "sn": 0}.items() for i in range(3)}
TRUTH = {"omch2": 0.12, "As": 2.1e-9, "ns": 0.96, "fNL": 0.0, "b_g0": 1.8}
OFFSET_PRIORS = {
    "omch2": build_uniform_param(0.05, 0.2, 0.132),
    "As": build_uniform_param(1e-9, 4e-9, 1.89e-9),
    "ns": build_uniform_param(0.7, 1.2, 1.056),
    "fNL": build_uniform_param(-500, 500, 30),
    "b_g0": build_uniform_param(0, 4, 1.62),
}


@pytest.fixture(scope="module")
def debiased_run(tmp_path_factory):
    """A debiased run on an exact mock, the directory of its correction, and the output of `heft debias`."""
    directory = tmp_path_factory.mktemp("debias")
    options = OPTIONS | {"projection": "debiased", "correction": str(directory / "alpha.npz"), "fiducial": TRUTH}
    run = build_survey_run(TRACERS, FIXED_PARAMS | OFFSET_PRIORS, "Halofit", (2, 200, 10), 0.7, **options)
    output = run_heft("debias", write_run(directory / "run.yaml", run), "-o", directory / "alpha.npz", "--points", 10)
    return run, directory, output


def test_debiased_fit_recovers_truth_despite_limber_bias(debiased_run):
    _, directory, output = debiased_run
    assert 2 <= output.count("Step ") <= 5
    rows = {name: np.array(re.search(rf"^{name} +(.*)", output, re.M)[1].split(), dtype=float) for name in TRUTH}
    for name, (debiased, sigma, *_) in rows.items():
        assert abs(debiased - TRUTH[name]) < 0.1 * sigma
    assert max(abs(shift) for *_, shift in rows.values()) > 2
    assert float(re.search(r"scatters by (\S+)\.\n", output)[1]) < 0.1
    assert {"alpha.png", "alpha.covmat"} <= {path.name for path in directory.iterdir()}
    assert load_result(directory / "alpha.npz", "correction", 1)[0]["alpha"].shape == (60,)


def test_run_reads_correction(debiased_run):
    run = load_likelihood(debiased_run[0])
    assert get_likelihood_term(run).data_vector_model.non_limber is None
    assert run.loglike(TRUTH) > -0.02


@pytest.mark.parametrize(
    ("key_path", "change", "message"),
    [
        ((), {"tracers": OPTIONS["tracers"] | {"g2": None}}, r"other tracers: it has g2 \(linear galaxies\), where"),
        (("data", "survey", "bands"), {"max": 150}, "other spectra or cuts: it has g0 x g0 in 10 bands from ell = 2"),
        (("data", "survey", "tracers", "g", "bins"), {"smoothing": 0.0151}, r"other n\(z\)"),
        ((), {"rsd": False}, "it has rsd: true, where this run has rsd: false"),
        ((), {"correction": "missing.npz"}, "no file missing.npz. Create it with `heft debias"),
    ],
)
def test_correction_for_another_run_is_rejected(debiased_run, key_path, change, message):
    run = copy.deepcopy(debiased_run[0])
    block = run["likelihood"][LIKELIHOOD]
    block["mock"] = "limber"
    for key in key_path:
        block = block[key]
    block |= change
    if "tracers" in change:
        run["params"] = {name: value for name, value in run["params"].items() if not name.endswith("_g2")}
    with pytest.raises(InputError, match=message):
        load_likelihood(run)


def test_correction_requires_same_windows_and_fixed_values(debiased_run, tmp_path):
    run, directory, _ = debiased_run
    limber_run = copy.deepcopy(run)
    limber_run["likelihood"][LIKELIHOOD] |= {"projection": "limber", "correction": None}
    data = get_likelihood_term(load_likelihood(limber_run)).data
    first_spectrum, *other_spectra = data.spectra
    write_sacc(data, tmp_path / "same.fits")
    write_sacc(
        replace(data, spectra=(replace(first_spectrum, window=0.99 * first_spectrum.window), *other_spectra)),
        tmp_path / "other.fits",
    )

    def load_debiased_run(name, params=(), **options):
        options = OPTIONS | {"projection": "debiased", "correction": str(directory / "alpha.npz")} | options
        load_likelihood(build_file_run(tmp_path / name, run["params"] | dict(params), run["theory"], **options))

    with pytest.raises(InputError, match="made for other windows"):
        load_debiased_run("other.fits")
    with pytest.raises(InputError, match=r"has smag_g1 = 1, which this run fixes at 0\.4"):
        load_debiased_run("same.fits", {"smag_g1": 0.4})
    with pytest.raises(InputError, match="needs `fiducial`, or the `correction`"):
        load_debiased_run("same.fits", correction=None)
    with pytest.raises(InputError, match="mock: exact requires a survey description"):
        load_debiased_run("same.fits", mock="exact")


def test_failure_to_converge_is_an_error(debiased_run, tmp_path):
    arguments = "debias", debiased_run[1] / "run.yaml", "-o", tmp_path / "alpha.npz", "--steps", 1
    assert "did not converge in 1 steps" in run_failing_command(tmp_path, *arguments)


def test_debiased_and_exact_chains_agree_on_noisy_data(tmp_path):
    """Weighted by the posteriors' ratio, the debiased chain is an exact one, without a second Monte Carlo error."""
    mock = build_survey_run(TRACERS, FIXED_PARAMS | TRUTH, "Halofit", (2, 200, 10), 0.7, **OPTIONS, projection="exact")
    data = predict_dataset(open_model(mock))
    noise = np.linalg.cholesky(data.covariance) @ np.random.default_rng(0).standard_normal(len(data.values))
    write_sacc(replace(data, values=data.values + noise), tmp_path / "noisy.fits")

    def build_run(**options):
        return build_file_run(
            tmp_path / "noisy.fits", FIXED_PARAMS | OFFSET_PRIORS, mock["theory"], **OPTIONS, **options
        )

    debiased_info = build_run(projection="debiased", correction=str(tmp_path / "alpha.npz"))
    run_heft("debias", write_run(tmp_path / "run.yaml", debiased_info), "-o", tmp_path / "alpha.npz", "--points", 0)
    debiased, exact = (load_likelihood(info).posterior for info in (debiased_info, build_run(projection="exact")))
    sampler = NUTSSampler(debiased, np.random.default_rng(0))
    list(sampler.run_warm_up(find_best_fit(debiased), 2, 50, 0.8))
    points = np.concatenate([sampler.draw_samples().x for _ in range(300)])
    compute_log_ratio = compile_function(lambda x: exact.log_density(x) - debiased.log_density(x))
    weights = np.exp([compute_log_ratio(x) for x in points])
    assert weights.sum() ** 2 / (weights**2).sum() > 0.9 * len(points)
    width = np.sqrt(np.diag(np.cov(points.T, aweights=weights)))
    assert (abs(np.average(points, axis=0, weights=weights) - points.mean(axis=0)) < 0.1 * width).all()
    assert points.std(axis=0, ddof=1) / width == pytest.approx(1, abs=0.05)


def test_fiducial_auto_is_identical_across_ranks_and_resume(tmp_path):
    tracers, options = {"g": LENS | {"per_deg2": 1e4}}, {"tracers": {"g": {"bias": "linear"}}}
    fixed_params = {"b_g": 1.8, "smag_g": 1.0, "sn_g": 0}
    mock = build_survey_run(tracers, fixed_params, "Halofit", (2, 200, 10), 0.7, **options, projection="exact")
    write_sacc(predict_dataset(open_model(mock)), tmp_path / "exact.fits")
    sampled_params = {name: OFFSET_PRIORS[name] | {"proposal": TRUTH[name] / 100} for name in ("omch2", "As")}
    options |= {"projection": "debiased", "fiducial": "auto"}
    run = build_file_run(tmp_path / "exact.fits", fixed_params | sampled_params, mock["theory"], **options)

    def run_chains(max_samples, *flags):
        sampler = {"mcmc": {"max_samples": max_samples, "Rminus1_stop": 0, "measure_speeds": False}}
        write_run(tmp_path / "run.yaml", run | {"sampler": sampler, "output": "c"})
        run_with_mpi(2, sys.executable, "-m", "cobaya", "run", "run.yaml", *flags, cwd=tmp_path)
        return [np.genfromtxt(tmp_path / f"c.{rank}.txt", names=True) for rank in (1, 2)]

    initial_chains, resumed_chains = run_chains(30), run_chains(60, "--resume")
    likelihood = load_likelihood(run)
    assert likelihood.loglike({name: TRUTH[name] for name in sampled_params}) > -1e-3
    for initial, resumed in zip(initial_chains, resumed_chains, strict=True):
        assert len(resumed) > len(initial) and resumed[: len(initial)].tolist() == initial.tolist()
        expected = [-2 * likelihood.loglike({name: row[name] for name in sampled_params}) for row in resumed]
        assert resumed["chi2"] == pytest.approx(expected, abs=2e-3, rel=1e-5)
