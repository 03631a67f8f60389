import numpy as np
import pytest
import sacc
from cli_support import write_run
from click.testing import CliRunner
from cobaya import run as run_cobaya
from runs import COSMOLOGY, NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param, get_likelihood_term

import yaml
from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.cli import main

TRACERS = {"near": SOURCE | {"nz": {"gaussian": {"mean": 0.5, "sigma": 0.15}}}, "far": SOURCE}
PARAMS = NO_ASTROPHYSICS | {
    "As": build_uniform_param(1.5e-9, 2.8e-9, 2.1e-9),
    "ns": build_uniform_param(0.8, 1.1, 0.96),
    "sigma8": {"derived": True},
}
PRIORS = {"m_far": {"loc": 0.02, "scale": 0.01}}


def invoke_heft(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def build_file_run(data, params=PARAMS, **options):
    info = build_survey_run(TRACERS, params, "Halofit", **options)
    info["likelihood"]["heft_likelihoods.AngularSpectra"]["data"] = str(data)
    return info


@pytest.fixture(scope="module")
def mock_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    run = write_run(directory / "run.yaml", build_survey_run(TRACERS, PARAMS, "Halofit", marginalise=PRIORS))
    assert invoke_heft("predict", run, "-o", directory / "mock.sacc", "--standalone").exit_code == 0
    return run, directory / "mock.sacc"


def test_standalone_prediction_includes_marginalised_modes(mock_paths):
    data, file = get_likelihood_term(load_likelihood(mock_paths[0])).data, sacc.Sacc.load_fits(str(mock_paths[1]))
    np.testing.assert_allclose(file.mean, data.values, rtol=1e-6)
    response = 0.01 / 1.02 * np.repeat([0, 1, 2], 6) * data.values
    np.testing.assert_allclose(file.covariance.dense, data.covariance + np.outer(response, response), rtol=1e-5)


def test_noise_is_seeded_draw_from_covariance(mock_paths, tmp_path):
    invoke_heft("predict", mock_paths[0], "-o", tmp_path / "noisy.sacc", "--noise", "--seed", 3)
    clean, noisy = (sacc.Sacc.load_fits(str(path)) for path in (mock_paths[1], tmp_path / "noisy.sacc"))
    whitened = np.linalg.solve(np.linalg.cholesky(clean.covariance.dense), noisy.mean - clean.mean)
    np.testing.assert_allclose(whitened, np.random.default_rng(3).standard_normal(18), atol=1e-6)


@pytest.mark.slow
def test_fit_recovers_truth_and_outputs_are_reusable(mock_paths, tmp_path):
    offset_params = PARAMS | {
        "As": build_uniform_param(1.5e-9, 2.8e-9, 2.6e-9),
        "ns": build_uniform_param(0.8, 1.1, 0.85),
    }
    run = write_run(tmp_path / "run.yaml", build_file_run(mock_paths[1], offset_params, marginalise=PRIORS))
    assert "near x far" in invoke_heft("fit", run, "-o", tmp_path / "best.yaml").stdout
    best_fit = yaml.safe_load((tmp_path / "best.yaml").read_text())
    for name in "As", "ns":
        assert best_fit["params"][name] == pytest.approx(COSMOLOGY[name], abs=0.02 * best_fit["errors"][name])
    assert best_fit["marginalised"]["m_far"] == pytest.approx(0.02, abs=2e-4)
    assert best_fit["chi2"] == {"chi2": pytest.approx(0, abs=1e-3), "dof": 16, "probability": pytest.approx(1)}
    assert (tmp_path / "best.png").stat().st_size > 10_000

    sampler = {"mcmc": {"covmat": str(tmp_path / "best.covmat"), "seed": 1, "max_samples": 3000, "Rminus1_stop": 1e-6}}
    info = build_file_run(mock_paths[1], marginalise=PRIORS, fiducial=str(tmp_path / "best.yaml"))
    info["sampler"] = sampler
    chain = run_cobaya(info)[1].samples(to_getdist=True)
    for name in "As", "ns", "sigma8":
        assert chain.std(name) == pytest.approx(best_fit["errors"][name], rel=0.15)

    extended_params = PARAMS | {"H0": build_uniform_param(60, 70, 67)}
    with pytest.raises(InputError, match="lacks H0, which this run samples"):
        load_likelihood(build_file_run(mock_paths[1], extended_params, fiducial=str(tmp_path / "best.yaml")))


def test_input_is_never_overwritten(mock_paths, tmp_path):
    run, original_bytes = write_run(tmp_path / "run.yaml", build_file_run(mock_paths[1])), mock_paths[1].read_bytes()
    for command, output in ("predict", mock_paths[1]), ("fit", run):
        result = invoke_heft(command, run, "-o", output)
        assert (result.exit_code, "is an input of this run" in result.stderr) == (1, True)
    assert mock_paths[1].read_bytes() == original_bytes


@pytest.mark.parametrize(
    "text", [None, "likelihood: [", "params: {}", "likelihood: {heft_likelihoods.AngularSpectra: {}}"]
)
def test_invalid_run_file_gives_one_line_error_and_no_output(tmp_path, text):
    if text:
        (tmp_path / "run.yaml").write_text(text)
    result = invoke_heft("predict", tmp_path / "run.yaml", "-o", tmp_path / "out.sacc")
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert not (tmp_path / "out.sacc").exists()
