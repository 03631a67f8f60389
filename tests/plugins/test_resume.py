"""A chain resumes only with the inputs that produced it."""

import shutil
import sys
from dataclasses import replace

import cobaya
import numpy as np
import pytest
from cli_support import TRUE_BIAS, TRUE_COSMOLOGY, build_file_run, build_mock_dataset
from cobaya.input import update_info
from cobaya.log import LoggedError
from runs import COSMOLOGY, KAPPA, LENS, build_desi_run, build_survey_run, build_uniform_param

import yaml
from heft_likelihoods import AngularSpectra, InputError, load_emulator
from heft_likelihoods.core.files import hash_file
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.plugins.provenance import ProvenanceRecorder
from heft_likelihoods.plugins.run import open_model

LIKELIHOOD = "heft_likelihoods.AngularSpectra"
PARAMS = TRUE_COSMOLOGY | TRUE_BIAS | {"b1_g": build_uniform_param(1.0, 1.4, [1.2, 0.01])}
SAMPLERS = {
    "mcmc": {"max_samples": 20, "measure_speeds": False, "seed": 1},
    "heft_likelihoods.Transport": {"max_samples": 30, "chains": 2, "seed": 1},
    "heft_likelihoods.NUTS": {"max_samples": 10, "warmup": 10, "chains": 1, "seed": 1},
}
EXTENSION_SOURCE = """
from heft_likelihoods import PowerModifier


class Identity(PowerModifier):
    def modify_power(self, power, k, power_spectra, nuisances):
        return power
"""


def build_run(directory, sampler="mcmc", **options):
    write_sacc(build_mock_dataset(), directory / "data.sacc")
    run = build_file_run(directory / "data.sacc", PARAMS, **options)
    return run | {"sampler": {sampler: dict(SAMPLERS[sampler])}, "output": str(directory / "chain")}


def rescale_data(path):
    write_sacc(replace(build_mock_dataset(), values=1.15 * build_mock_dataset().values), path)


@pytest.mark.parametrize("sampler", ["mcmc", *(pytest.param(name, marks=pytest.mark.slow) for name in [*SAMPLERS][1:])])
def test_resume_rejects_changed_data(tmp_path, sampler):
    run, data_path, chain_path = build_run(tmp_path, sampler), tmp_path / "data.sacc", tmp_path / "chain.1.txt"
    cobaya.run(run)
    record = yaml.safe_load((tmp_path / "chain.updated.yaml").read_text())["likelihood"][LIKELIHOOD]["version"]
    assert record["sha256"] == [f"{hash_file(data_path)}  data.sacc"]
    original_data, original_chain = data_path.read_bytes(), chain_path.read_text()

    rescale_data(data_path)
    for source in run, run, run["output"]:  # a rejected resume must not replace the record
        with pytest.raises(LoggedError, match=r"contents of data\.sacc have changed"):
            cobaya.run(source, resume=True)
    assert chain_path.read_text() == original_chain

    data_path.write_bytes(original_data)
    run["sampler"][sampler]["max_samples"] *= 2
    cobaya.run(run, resume=True)
    assert chain_path.read_text().startswith(original_chain) and chain_path.read_text() != original_chain

    rescale_data(data_path)
    cobaya.run(run, force=True, test=True)


def test_resume_rejects_retargeted_symlink(tmp_path):
    run, link = build_run(tmp_path), tmp_path / "data.sacc"
    link.symlink_to(link.rename(tmp_path / "blinded.sacc"))
    cobaya.run(run)
    rescale_data(tmp_path / "unblinded.sacc")
    link.unlink()
    link.symlink_to(tmp_path / "unblinded.sacc")
    with pytest.raises(LoggedError, match=r"unblinded\.sacc have changed"):
        cobaya.run(run, resume=True)


def test_resume_rejects_changed_transfer_or_emulator(tmp_path):
    transfer_path, emulator_path = tmp_path / "transfer.txt", tmp_path / "emulator.npz"
    np.savetxt(transfer_path, [[0, 1.0], [5000, 1.0]])
    load_emulator().save(emulator_path)
    spectra = [{"tracers": ["g", "g"]}, {"tracers": ["g", "kappa"], "transfer": str(transfer_path)}]
    run = build_run(tmp_path, spectra=spectra, theory={"heft_likelihoods.HEFT": {"emulator": str(emulator_path)}})
    cobaya.run(run)
    shutil.copy(transfer_path, tmp_path / "backup.txt")
    np.savetxt(transfer_path, [[0, 1.1], [5000, 1.1]])
    with pytest.raises(LoggedError, match=r"transfer\.txt have changed"):
        cobaya.run(run, resume=True)
    shutil.copy(tmp_path / "backup.txt", transfer_path)
    replace(load_emulator(), zmax=2.5).save(emulator_path)
    with pytest.raises(LoggedError, match=r"emulator\.npz have changed"):
        cobaya.run(run, resume=True)


def test_power_modifiers_option_is_declared_but_not_stored_when_empty(tmp_path):
    assert "power_modifiers" in AngularSpectra.get_defaults()
    updated_info = update_info(build_run(tmp_path))
    assert "power_modifiers" not in updated_info["likelihood"][LIKELIHOOD]  # as in the chains of version 0.1.0


@pytest.mark.parametrize("is_public_data", [False, True])
def test_extension_source_is_recorded_and_checked(tmp_path, monkeypatch, request, is_public_data):
    monkeypatch.chdir(tmp_path)
    source_path = tmp_path / "identity_modifier.py"
    source_path.write_text(EXTENSION_SOURCE)
    request.addfinalizer(lambda: sys.modules.pop(source_path.stem, None))
    options = {"power_modifiers": ["identity_modifier.Identity"]}
    if is_public_data:
        run = build_desi_run(request.getfixturevalue("shared"), COSMOLOGY, **options)
    else:
        run = build_run(tmp_path, **options)
    (likelihood,) = open_model(run).likelihood.values()
    record = likelihood.get_version()
    assert f"{hash_file(source_path)}  identity_modifier.py" in record["sha256"]

    source_path.write_text(EXTENSION_SOURCE + "# edited\n")
    run["likelihood"][likelihood.get_name()]["version"] = record
    with pytest.raises(InputError, match=r"contents of identity_modifier\.py have changed"):
        open_model(run)


def test_input_replaced_by_copy_of_another_is_rejected(tmp_path):
    paths = [tmp_path / f"nz{index}.txt" for index in range(3)]
    for path, text in zip(paths, "aab", strict=True):
        path.write_text(text)
    recorder = ProvenanceRecorder()
    recorder.record_provenance(paths)
    recorder.version = recorder.get_version()
    paths[1].write_text("b")
    with pytest.raises(InputError, match=r"contents of nz1\.txt have changed"):
        recorder.record_provenance(paths)


def test_resume_rejects_changed_mock_truth(tmp_path):
    run = build_survey_run({"g": LENS, "kappa": KAPPA}, PARAMS)
    run |= {"sampler": {"mcmc": dict(SAMPLERS["mcmc"])}, "output": str(tmp_path / "chain")}
    cobaya.run(run)
    cobaya.run(run, resume=True)
    run["params"]["b1_g"]["ref"] = [1.3, 0.01]
    with pytest.raises(LoggedError, match="not compatible"):
        cobaya.run(run, resume=True)
