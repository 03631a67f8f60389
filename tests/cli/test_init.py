import re
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice

import cobaya
import numpy as np
import pipelines
import pytest
from cli_support import (
    TRUE_BIAS,
    TRUE_COSMOLOGY,
    build_file_run,
    build_mock_dataset,
    run_failing_command,
    run_heft,
    write_run,
)
from cobaya.log import LoggedError
from runs import LENS, build_survey_run

import yaml
from heft_likelihoods import load_likelihood
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import RedshiftPrior
from heft_likelihoods.data.reader import read_dataset
from heft_likelihoods.data.sacc.writer import convert_to_sacc
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.samplers.metropolis import TransportSampler
from heft_likelihoods.workflows.init.config_writer import _infer_nside, write_initial_config

TRACER_NAME = 'it\'s: "g" #1, ${HOME}'


def write_irregular_sacc(path, window_sum=1.0, value_factor=1.0, beam=None, priors=()):
    """Write the mock with special characters in a name, a NaN band power, B modes, an empty bin and an unknown map."""
    data = build_mock_dataset()
    spectra = [
        replace(
            spectrum,
            tracers=tuple(TRACER_NAME if name == "g" else name for name in spectrum.tracers),
            window=window_sum * spectrum.window,
        )
        for spectrum in data.spectra
    ]
    tracers = {TRACER_NAME: data.tracers["g"], "kappa": replace(data.tracers["kappa"], beam=beam)}
    values = np.append(np.nan, value_factor * data.values[1:])
    file = convert_to_sacc(replace(data, tracers=tracers, spectra=spectra, values=values, priors=priors))
    file.covariance = None
    file.add_tracer("Map", "y", 0, [0, 3000], [1, 1])
    file.add_ell_cl("cl_00", TRACER_NAME, "y", [100.0], [0.0])
    file.add_ell_cl("cl_0b", TRACER_NAME, "kappa", [100.0], [0.0])
    file.add_tracer("NZ", "empty", [0, 1], [0, 0])
    file.add_ell_cl("cl_00", "empty", "empty", [100.0], [0.0])
    file.add_covariance([value_factor**2 * data.covariance, np.eye(3)])
    file.save_fits(str(path))
    return path


def run_init(directory, *options, **file_options):
    """Return what `heft init` prints, the run that it writes, and its likelihood's options."""
    path = write_irregular_sacc(directory / "my data.sacc", **file_options)
    output_text = run_heft("init", path, "-o", directory / "run.yaml", "--without", "empty", *options)
    run = yaml.safe_load((directory / "run.yaml").read_text())
    return output_text, run, run["likelihood"]["heft_likelihoods.AngularSpectra"]


@pytest.fixture(scope="module")
def init_result(tmp_path_factory):
    directory, ell = tmp_path_factory.mktemp("init"), np.arange(3000.0)
    return directory, *run_init(directory, window_sum=30, beam=(ell, np.exp(-((ell / 600) ** 2))))


def get_initial_bias(run):
    (block,) = (block for name, block in run["params"].items() if name.startswith("b1_"))
    return block["ref"][0]


def test_unnormalised_windows_are_normalised(init_result):
    directory, output_text, run, options = init_result
    assert "windows sum to 30" in output_text
    assert [spectrum["normalise_windows"] for spectrum in options["spectra"]] == [True, True]
    assert get_initial_bias(run) == pytest.approx(TRUE_BIAS["b1_g"], abs=0.01)
    likelihood = load_likelihood(directory / "run.yaml")
    (data,) = likelihood.data.values()
    assert abs((likelihood.predict({}) - data.values) / np.sqrt(data.covariance.diagonal())).max() < 0.5


def test_cuts_exclude_nan_small_scales_and_undeclared_beam(init_result):
    _, output_text, _, options = init_result
    ell = build_mock_dataset().spectra[0].ell
    auto, cross = options["spectra"]
    assert (auto["tracers"], cross["tracers"]) == ([TRACER_NAME, TRACER_NAME], [TRACER_NAME, "kappa"])
    assert ell[0] < auto["ell"][0] <= ell[1]
    assert 400 < auto["ell"][1] < 0.6 * 1560  # kmax times the distance to z = 0.6
    assert cross["ell"][0] <= ell[0]
    assert cross["ell"][1] < 250  # where the beam reaches 15%
    assert "--beam or --no-beam" in output_text


def test_comments_list_exclusions_and_placeholders(init_result):
    directory, _, run, options = init_result
    text = (directory / "run.yaml").read_text()
    comments = " ".join(line.lstrip("# ") for line in text.splitlines() if line.startswith("#"))
    for note in "cl_0b", "kappa x kappa", "--kind 'y' cmb_lensing", "divided by its sum":
        assert note in comments
    assert options["tracers"]["y"] is options["tracers"]["empty"] is None
    assert all("PLACEHOLDER" in line for line in text.splitlines() if line.strip().startswith("dz_"))
    assert list(run["sampler"]) == ["heft_likelihoods.Transport"]
    assert {"S8", "dz_it_s___g___1____HOME_"} <= set(run["params"])


def test_nside_is_inferred_from_window_band_limit():
    data = build_mock_dataset()
    assert _infer_nside(data) is None
    assert _infer_nside(replace(data, spectra=[replace(data.spectra[0], window_ell=np.arange(3 * 512))])) == 512


def test_existing_run_requires_force(init_result):
    directory = init_result[0]
    assert "--force" in run_failing_command(directory, "init", directory / "my data.sacc", "-o", directory / "run.yaml")


def test_ambiguous_window_normalisation_is_rejected(tmp_path):
    path = write_irregular_sacc(tmp_path / "data.sacc", window_sum=9, value_factor=3)
    message = run_failing_command(tmp_path, "init", path, "-o", tmp_path / "run.yaml", "--without", "empty")
    assert "The windows sum to 9" in message
    assert "does not determine `normalise_windows`" in message


def test_mismatched_windows_are_rejected(shared, tmp_path):
    message = run_failing_command(
        tmp_path, "init", shared / "sacc_files" / "sacc_dummy_v0.2.0.fits", "-o", tmp_path / "run.yaml"
    )
    assert "the window of the band at ell=2.0202 is centred on ell=0.0" in message


@pytest.mark.slow
def test_init_selects_all_band_powers_from_predict(tmp_path):
    """The band powers that pass the kmax check of `predict` have delta_chi2=0.9, against a limit of 1."""
    band_options = {"min": 40, "max": 1240, "count": 150, "spacing": "linear"}
    run = build_survey_run({"g": LENS}, TRUE_COSMOLOGY | TRUE_BIAS, f_sky=0.23, extrapolate=False)
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["data"]["survey"]["bands"] = band_options
    run_heft("predict", write_run(tmp_path / "mock.yaml", run), "-o", tmp_path / "mock.sacc")
    band_power_count = len(read_dataset(tmp_path / "mock.sacc", {}).values)
    assert band_power_count < band_options["count"]
    output = run_heft("init", tmp_path / "mock.sacc", "-o", tmp_path / "run.yaml")
    assert f"uses {band_power_count} of {band_power_count} band powers" in output


@pytest.mark.slow
def test_consistent_window_scale_and_stored_priors_are_preserved(tmp_path):
    prior = RedshiftPrior("dz", (TRACER_NAME,), np.zeros(1), np.full((1, 1), 0.002))
    output_text, run, options = run_init(tmp_path, window_sum=30, value_factor=30, priors=[prior])
    assert "applied as given" in output_text
    assert [spectrum["normalise_windows"] for spectrum in options["spectra"]] == [False, False]
    assert get_initial_bias(run) == pytest.approx(TRUE_BIAS["b1_g"], abs=0.01)
    assert "PLACEHOLDER" not in (tmp_path / "run.yaml").read_text()


@pytest.mark.slow
def test_wrong_units_give_warning(tmp_path):
    assert "Check their units" in run_init(tmp_path, value_factor=20)[0]


def sample_first_draws(directory, path, draw_count=50):
    """Return the first draws, (chain, draw), of `cobaya-run` on what `heft init` writes, and the band power count."""
    output_text = run_heft("init", path, "-o", directory / "run.yaml")
    last_chain_path = directory / "chains" / "run.16.txt"
    with subprocess.Popen([sys.executable, "-m", "cobaya", "run", "run.yaml"], cwd=directory) as process:
        deadline = time.monotonic() + 1800
        while process.poll() is None and time.monotonic() < deadline:
            if last_chain_path.exists() and last_chain_path.read_text().count("\n") > draw_count:
                break
            time.sleep(0.5)
        process.kill()
    chains = np.array(
        [np.genfromtxt(file, names=True, max_rows=draw_count) for file in last_chain_path.parent.glob("run.*.txt")]
    )
    acceptance_rate = np.mean(np.diff(chains["minuslogpost"]) != 0)
    print(f"{path.name}: acceptance {acceptance_rate:.0%}; S8 = {chains['S8'].mean():.3f} +- {chains['S8'].std():.3f}")
    assert acceptance_rate > 0.5
    assert np.isfinite(chains["minuslogpost"] + chains["S8"]).all()
    return chains, int(re.search(r"uses (\d+) of", output_text)[1])


def parse_best_fit_chi2(capfd):
    output_text = capfd.readouterr().out
    print(output_text)
    return float(re.search(r"Best fit: chi2 = (\S+)\.", output_text)[1])


@pytest.mark.slow
@pytest.mark.parametrize("write_file", [pipelines.write_txpipe_file, pipelines.write_cosmotheka_file])
def test_pipeline_layouts_recover_ccl_cosmology(tmp_path, capfd, write_file):
    chains, band_power_count = sample_first_draws(tmp_path, write_file(tmp_path))
    assert abs(parse_best_fit_chi2(capfd) - band_power_count) < 3 * np.sqrt(2 * band_power_count)
    assert abs(chains["S8"].mean() - pipelines.S8) < 2.5 * chains["S8"].std() < 0.08


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["soliket_des_s-act_kappa.toy-sim.sacc.fits", "soliket_unwise_g-so_kappa.sim.sacc.fits"]
)
def test_soliket_noiseless_mocks_have_low_chi2(shared, tmp_path, capfd, name):
    _, band_power_count = sample_first_draws(tmp_path, shared / "sacc_files" / name)
    assert parse_best_fit_chi2(capfd) < band_power_count / 5


@pytest.mark.slow
def test_poor_fit_prevents_sampling(shared, tmp_path):
    with pytest.raises((InputError, LoggedError), match="allow_poor_fit: true"):
        write_initial_config(
            shared / "sacc_files" / "firecrown_old_format_harmonic.sacc", tmp_path / "run.yaml", {}, None
        )
        cobaya.run(tmp_path / "run.yaml", output=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_calibrated"),
    [
        ("firecrown_bug_398.sacc.gz", True),
        ("firecrown_srd_v1.fits", True),
        ("cosmotheka_linear_halofit_5x2pt.fits.gz", False),
    ],
)
def test_large_files_warm_up_from_best_fit(shared, tmp_path, name, is_calibrated):
    """The full warm-up takes many minutes, so only its first 2,400 steps are run."""
    output_text = run_heft("init", shared / "sacc_files" / name, "-o", tmp_path / "run.yaml")
    posterior = load_likelihood(tmp_path / "run.yaml").posterior
    fit, sampler = find_best_fit(posterior), TransportSampler(posterior, np.random.default_rng(0), chain_count=16)
    positions = np.array([sampler._x for _ in islice(sampler.run_warm_up(fit, max_draw_count=100), 15)])
    acceptance_rate = np.diff(positions, axis=0).any(axis=2).mean()
    band_power_count = int(re.search(r"uses (\d+) of", output_text)[1])
    print(f"{name}: acceptance {acceptance_rate:.0%}; chi2 = {fit.chi2:.1f} for {band_power_count} band powers")
    assert (fit.chi2 < band_power_count) == is_calibrated == ("Check their units" not in output_text)
    assert acceptance_rate > 0.3


@pytest.mark.slow
def test_theory_matches_cosmotheka_mock_at_large_shifts(shared):
    # From its script, mk_data_Linear.py. It has CAMB's halofit, which is accurate to a few per cent.
    params = {"ombh2": 0.05 * 0.67**2, "omch2": 0.26 * 0.67**2, "As": 2.1265e-9, "mnu": 0.15}
    params |= {"b_gc0": 1.2, "b_gc1": 1.4, "dz_gc0": 0.1, "dz_gc1": 0.15, "A_IA": 0.1, "eta_IA": 1.0}
    for index, (shift, calibration) in enumerate([(0.2, 0.1), (0.4, 0.3), (0.6, 0.5)]):
        params |= {f"dz_sh{index}": shift, f"m_sh{index}": calibration}
    pairs = [("gc0", "gc0"), ("gc1", "kp"), ("gc0", "sh2"), ("sh0", "sh1"), ("sh2", "kp")]
    run = build_file_run(
        shared / "sacc_files" / "cosmotheka_linear_halofit_5x2pt.fits.gz",
        params,
        tracers={"gc0": {"bias": "linear"}, "gc1": {"bias": "linear"}},
        spectra=[{"tracers": pair, "ell": [20, 300]} for pair in pairs],
    )
    likelihood = load_likelihood(run)
    (data,) = likelihood.data.values()
    np.testing.assert_allclose(likelihood.predict({}), data.values, rtol=0.05)
