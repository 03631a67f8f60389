"""Files that release 0.1.0 wrote load completely and give the values that it recorded. See fixtures/README.md."""

import json
import re
import shutil
from pathlib import Path

import cobaya
import numpy as np
import pytest
import sacc
from cli_support import run_heft
from fake_montepython import evaluate_point, start_export
from numpy.testing import assert_allclose, assert_array_equal
from runs import LENS, SOURCE, build_survey_run

from heft_likelihoods import InputError, load_emulator, load_likelihood
from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.boltzmann_spectra import BoltzmannSpectraModel
from heft_likelihoods.plugins.montepython.migration import migrate_exported_run
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.sbi.flows.training_set import Prior, load_training_set
from heft_likelihoods.training.suite import load_suite

STORED_FILES = Path(__file__).parent / "fixtures" / "stored_files"
EXPECTED = json.loads((STORED_FILES / "expected.json").read_text())
LOGLIKE_TOLERANCE = 1e-4  # relative; the float32 networks round differently on each processor


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_FILES, tmp_path / "stored_files"))


def upgrade_run(path):
    """Return a stored run, with the line that its error message requests if it relied on an inferred option."""
    run = cobaya.yaml.yaml_load_file(path)
    try:
        open_model(run)
    except InputError as error:
        (line, *_) = re.findall(r"[Aa]dd `(.+?)`", str(error))
        block = (
            run["params"] if "Under `params`" in str(error) else run["likelihood"]["heft_likelihoods.AngularSpectra"]
        )
        block |= cobaya.yaml.yaml_load(line)
    return run


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_run_on_stored_files_gives_recorded_loglike(name):
    """The runs read the emulator, the blinded data, the best fit, the correction and the flows."""
    expected = EXPECTED["runs"][name]
    likelihood = load_likelihood(upgrade_run(f"{name}.yaml"))
    assert set(likelihood.names) == set(expected["point"])
    assert likelihood.loglike(expected["point"]) == pytest.approx(expected["loglike"], rel=LOGLIKE_TOLERANCE)


def test_emulator_gives_recorded_spectra_and_ratio():
    expected = EXPECTED["emulator"]
    cosmology, z, k = expected["cosmology"], np.array(expected["z"]), np.array(expected["k"])
    emulator = load_emulator("emulator.npz")
    assert emulator.fields == ("m", "cb", "delta", "delta2", "s2", "delta3")
    assert_allclose(emulator.basis_spectra(cosmology, z, k).ravel(), expected["basis_spectra"], rtol=1e-4)
    linear_cb = emulator.linear_spectra(cosmology, z, WAVENUMBERS)[1]
    ratio = BoltzmannSpectraModel.from_file("emulator.npz").ratio
    correction = ratio.compute_correction(Cosmology(**cosmology), z, linear_cb, k)
    assert_allclose(correction.ravel(), expected["ratio_correction"], atol=1e-5)


def test_suite_has_every_stored_array():
    suite = load_suite("suite.npz")
    assert (len(suite), len(suite.fields), suite.filter, suite.kmax) == (2, 6, "none", 0.6)
    with np.load("suite.npz") as archive:
        for name in set(archive) - {"header"}:
            assert_array_equal(getattr(suite, name), archive[name], err_msg=name)


def test_training_set_has_every_stored_array():
    mocks = load_training_set("training_set.npz")
    assert mocks.priors["sigma8"] == Prior(0.6, 1.0, loc=0.8, scale=0.1)
    assert (list(mocks.priors), mocks.provenance) == (["omegam", "sigma8", "bias"], {"seed": 0})
    with np.load("training_set.npz") as archive:
        assert_array_equal(mocks.groups, archive["groups"])
        for key in set(archive) - {"header", "groups"}:
            section, name = key.split("/")
            assert_array_equal(getattr(mocks, section)[name], archive[key], err_msg=key)


def test_blinding_is_undone_bit_for_bit():
    run_heft(
        "blind", "--undo", "blinded.sacc", "-o", "restored.sacc", "--passphrase-file", "-", stdin_text="stored files"
    )
    original, blinded, restored = (sacc.Sacc.load(f"{name}.sacc") for name in ("galaxies", "blinded", "restored"))
    assert (blinded.mean != original.mean).all()
    assert_array_equal(restored.mean, original.mean)
    assert_array_equal(restored.covariance.dense, original.covariance.dense)


def test_compare_reads_chains_of_every_sampler():
    output = run_heft("compare", *(f"samples/{name}" for name in EXPECTED["chain_means"]), "--params", "A_mod")
    for name, expected_means in EXPECTED["chain_means"].items():
        assert name in output
        chain, _ = read_chain(f"samples/{name}")
        means = {key: chain.compute_moments(column)[0] for key, column in chain.columns.items()}
        assert means == pytest.approx(expected_means, rel=1e-9)


@pytest.mark.parametrize("name", EXPECTED["chain_means"])
def test_chain_resumes_on_the_same_likelihood(name):
    path = Path(f"samples/{name}.1.txt")
    stored_rows = np.loadtxt(path)
    run = upgrade_run(f"shear_{name}.yaml")
    (options,) = run["sampler"].values()
    options["max_samples"] += 10
    _, sampler = cobaya.run(run, resume=True)
    rows = np.loadtxt(path)
    assert len(rows) == len(stored_rows) + 10
    assert_array_equal(rows[: len(stored_rows)], stored_rows)
    columns = path.read_text().partition("\n")[0].lstrip("#").split()
    for row in stored_rows[-1], rows[-1]:
        values = dict(zip(columns, row, strict=True))
        loglike = sampler.model.loglike({key: values[key] for key in ("A_mod", "A_IA")}, return_derived=False)
        assert -2 * loglike == pytest.approx(values["chi2"], abs=1e-3)


def test_montepython_export_gives_recorded_loglike():
    expected = EXPECTED["runs"]["galaxies"]
    run, data = start_export(Path("exported"), Path("exported.param").read_text(), Path("montepython_chains"))
    prior_term = -((expected["point"]["b3_g"] / 3) ** 2) / 2  # the default prior of b3 is 0 ± 3
    actual = evaluate_point(run, data, expected["point"])
    assert actual == pytest.approx(expected["loglike"] + prior_term, rel=LOGLIKE_TOLERANCE)


def test_migrated_run_keeps_sampled_parameters(tmp_path):
    np.savetxt(tmp_path / "bias.txt", [[0, 1], [3, 3]])
    params = {"A_mod": 0.9, "A_IA_s": 0.5}
    run = build_survey_run({"g": LENS, "s": SOURCE}, params, tracers={"g": {"bz": str(tmp_path / "bias.txt")}})
    sampled_params = open_model(migrate_exported_run(run)).parameterization.sampled_params()
    assert set(sampled_params) == {"b_g", "smag_g", "eta_IA"}
