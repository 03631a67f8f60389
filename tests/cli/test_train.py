from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from cobaya import run
from runs import COSMOLOGY, KAPPA, LENS, build_survey_run, build_uniform_param

import yaml
from heft_likelihoods import load_emulator, load_likelihood
from heft_likelihoods.cli import main
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.training.kun import read_kun
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import (
    SURROGATE_K,
    SURROGATE_Z,
    compute_surrogate_simulation,
)
from heft_likelihoods.workflows.predict.prediction import predict_dataset

pytest.importorskip("velocileptors")


def run_train(*arguments):
    return CliRunner().invoke(main, ["train", *map(str, arguments), "--workers", "1"], catch_exceptions=False)


@pytest.fixture(scope="module")
def kun(shared):
    return read_kun(shared / "kun" / "kun_heft_83.npz")


@pytest.fixture(scope="module")
def emulator_path(shared, tmp_path_factory):
    """An emulator of Kun, within the bounds of the built-in linear spectra so that CLASS does not run."""
    pytest.importorskip("optax")
    output_directory = tmp_path_factory.mktemp("kun")
    range_options = "--range", "ombh2", 0.02, 0.025, "--range", "omch2", 0.1, 0.14
    settings = "--effort", "quick", "--folds", 2, "--cache", output_directory
    result = run_train(
        "--kun", shared / "kun" / "kun_heft_83.npz", "-o", output_directory / "kun.npz", *range_options, *settings
    )
    assert result.exit_code == 0, result.output
    return str(output_directory / "kun.npz")


def build_run(path, tracers, params):
    return build_survey_run(tracers, params) | {"theory": {"heft_likelihoods.HEFT": {"emulator": path}}}


def test_single_simulation_files_produce_report_and_plot(kun, tmp_path):
    for index in range(8):
        replace(kun.select_simulations([index]), kmax=0.6 + index).save(tmp_path / f"run{index}.npz")
    result = run_train(*tmp_path.glob("run*"), "-o", tmp_path / "emulator.npz", "--report-only")
    report = (tmp_path / "emulator.md").read_text(encoding="utf-8")
    assert result.exit_code == 0 and "simulations: 8" in report and "k = 1.01" not in report
    assert 0 < float(report.split("| cb x cb")[1].split("|")[3].split("/")[0]) < 1.5
    assert (tmp_path / "emulator.png").stat().st_size > 5000 and not (tmp_path / "emulator.npz").exists()


def test_invalid_arguments_print_error(kun, tmp_path):
    kun.select_simulations(range(4)).save(suite := tmp_path / "suite.npz")
    for arguments, message in [
        ((), "exactly one of"),
        ((suite, "--stand-in", 5), "exactly one of"),
        ((tmp_path / "absent.npz",), "No such file"),
        (("--kun", suite), "not a complete file of the Kun"),
        ((suite, "--tier", 1), "too far beyond the simulations"),
    ]:
        result = run_train(*arguments, "-o", tmp_path / "out.npz")
        assert result.exit_code and message in result.stderr
    assert "is an input" in run_train(suite, "-o", suite).stderr
    assert list(tmp_path.iterdir()) == [suite]


@pytest.mark.slow
def test_emulator_reproduces_training_simulation(kun, emulator_path):
    emulator, k_mask = load_emulator(emulator_path), kun.k < 0.6
    actual = emulator.basis_spectra(dict(zip(PARAMETER_NAMES, kun.params[0], strict=True)), kun.z, kun.k[k_mask])
    assert emulator.fields == ("cb", "delta", "delta2", "s2", "delta3", "nabla2")
    np.testing.assert_allclose(actual[:, :3], kun.spectra[0][:, :3, k_mask], rtol=0.02)


@pytest.mark.slow
def test_clustering_chain_recovers_input_with_b3(emulator_path):
    params = {
        "smag_g": 0.4,
        "b1_g": build_uniform_param(0, 2, 1.0),
        "b2_g": 0.3,
        "bs_g": 0.0,
        "bk2_g": 0.0,
        "sn_g": 0.0,
    }
    with pytest.raises(InputError, match="the model needs b3_g") as error_info:
        load_likelihood(build_run(emulator_path, {"g": LENS}, params))
    info = build_run(emulator_path, {"g": LENS}, params | yaml.safe_load(str(error_info.value).split("`")[3]))
    likelihood = load_likelihood(info)
    assert likelihood.names == ["b1_g", "b3_g"]
    assert abs(likelihood.predict({"b3_g": 1}) / likelihood.predict({}) - 1).max() > 0.02

    _, sampler = run(info | {"sampler": {"mcmc": {"seed": 1, "Rminus1_stop": 0.05, "Rminus1_cl_stop": 1}}})
    chain = sampler.products(skip_samples=0.3, to_getdist=True)["sample"]
    for name, truth, prior_width in ("b1_g", 1, 0.58), ("b3_g", 0, 3):
        assert abs(chain.mean(name) - truth) < chain.std(name) < prior_width / 2


@pytest.mark.slow
def test_lensing_without_total_matter_raises(emulator_path):
    with pytest.raises(InputError, match="kappa is a lensing map, but the theory has no total matter"):
        load_likelihood(build_run(emulator_path, {"kappa": KAPPA, "g": LENS}, {}))
    with pytest.raises(InputError, match=r"Fix smag_g at 0\.4"):
        load_likelihood(build_run(emulator_path, {"g": LENS}, {}))


@pytest.mark.slow
def test_boltzmann_matches_heft_with_same_file(emulator_path):
    info = build_run(emulator_path, {"g": LENS}, {"smag_g": 0.4, "b1_g": 1.0, "b3_g": 0.2})
    theory = {
        "camb": {"extra_args": {"num_massive_neutrinos": 3}},
        "heft_likelihoods.Boltzmann": {"emulator": emulator_path},
    }
    emulated, direct = (predict_dataset(open_model(config)).values for config in (info, info | {"theory": theory}))
    np.testing.assert_allclose(direct, emulated, rtol=0.01)


@pytest.mark.slow
def test_emulator_reproduces_surrogate_simulation(tmp_path):
    pytest.importorskip("optax")
    settings = "--model", "lcdm", "--tier", 2, "--effort", "quick", "--cache", tmp_path
    assert run_train("--stand-in", 12, "-o", tmp_path / "surrogate.npz", *settings).exit_code == 0
    cosmology = Cosmology(**COSMOLOGY)
    expected = compute_surrogate_simulation(cosmology, compute_linear_spectra(cosmology, SURROGATE_Z, WAVENUMBERS))
    actual = load_emulator(tmp_path / "surrogate.npz").basis_spectra(COSMOLOGY, SURROGATE_Z, SURROGATE_K)[:, 0]
    np.testing.assert_allclose(actual, expected["one_loop"][:, 0] * np.exp(expected["ln_ratio"]), rtol=0.015)
