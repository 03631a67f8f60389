import re
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sacc
from cli_support import (
    TRUE_BIAS,
    TRUE_COSMOLOGY,
    build_file_run,
    build_mock_dataset,
    run_failing_command,
    run_heft,
    write_run,
)
from numpy.testing import assert_allclose, assert_array_equal

from heft_likelihoods import InputError, load_emulator, load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.data.sacc.reader import BLINDING_METADATA_KEY
from heft_likelihoods.data.sacc.writer import convert_to_sacc, save_sacc
from heft_likelihoods.workflows.blind.sacc_file import blind_sacc, write_unblinded_sacc
from heft_likelihoods.workflows.blind.shift import DEFAULT_WIDTHS, draw_hidden_cosmology

PASSPHRASE = "correct horse"
FORMAT_1_FILE = Path(__file__).parents[1] / "fixtures" / "stored_files" / "blinded.sacc"


@pytest.fixture(scope="module")
def blinding_result(tmp_path_factory):
    """A directory with data, a run that cuts most of them and the blinded data; and the output of `heft blind`."""
    directory, file = tmp_path_factory.mktemp("blind"), convert_to_sacc(build_mock_dataset())
    file.covariance = None
    file.add_ell_cl("cl_0b", "g", "kappa", [100.0], [1e-9])
    file.add_tracer("Map", "y", 0, [0, 1], [1, 1], quantity="cmb_tSZ")
    file.add_tracer("NZ", "other", [0, 1, 2], [0, 1, 0], quantity="galaxy_density")
    file.add_ell_cl("cl_00", "g", "y", [100.0], [2.1e-9])
    file.add_ell_cl("cl_00", "other", "kappa", [100.0], [3.1e-9])
    file.add_theta_xi("galaxy_density_xi", "g", "g", [10.0], [4.1e-3])
    for point in file.data:
        point.tags["raw_value"] = float(point.value)
    file.add_covariance([build_mock_dataset().covariance, np.eye(4)])
    file.reorder(np.random.default_rng(0).permutation(len(file)))
    file.save_fits(str(directory / "data.sacc"))
    spectra = [{"tracers": pair, "ell": [50, 300]} for pair in (["g", "g"], ["kappa", "g"])]
    options = {"spectra": spectra, "tracers": {"other": {"kind": "galaxies"}}}
    run = write_run(
        directory / "run.yaml", build_file_run(directory / "data.sacc", TRUE_COSMOLOGY | TRUE_BIAS, **options)
    )
    return directory, run_heft("blind", run, "-o", directory / "blind.sacc", stdin_text=f"{PASSPHRASE}\n{PASSPHRASE}\n")


def load_file(directory, name):
    return sacc.Sacc.load(str(directory / name))


def test_blinded_data_match_hidden_cosmology(blinding_result):
    hidden_cosmology = draw_hidden_cosmology(PLANCK, load_emulator(), DEFAULT_WIDTHS, PASSPHRASE)
    params = TRUE_COSMOLOGY | TRUE_BIAS | {"bk2_matter": 0.0, "R_matter": 2.0}
    params |= {"omch2": hidden_cosmology.omch2, "As": hidden_cosmology.As}
    spectra = [{"tracers": spectrum.tracers} for spectrum in build_mock_dataset().spectra]
    likelihood = load_likelihood(build_file_run(blinding_result[0] / "blind.sacc", params, spectra=spectra))
    (data,) = likelihood.data.values()
    assert_allclose(data.values, likelihood.predict({}), rtol=2e-4)
    assert abs(np.sort(data.values) / np.sort(build_mock_dataset().values) - 1).max() > 0.02


def test_output_contains_no_unblinded_value(blinding_result):
    directory, output_text = blinding_result
    original, blinded = load_file(directory, "data.sacc"), load_file(directory, "blind.sacc")
    is_modelled = np.array(
        [point.data_type == "cl_00" and {*point.tracers} <= {"g", "kappa"} for point in original.data]
    )
    assert len(blinded) == is_modelled.sum() == 30
    assert_array_equal(blinded.covariance.dense, original.covariance.dense[np.ix_(is_modelled, is_modelled)])
    assert (blinded.mean != original.mean[is_modelled]).all()
    assert all(text in output_text for text in ("cl_0b", "g x y", "other x kappa", "galaxy_density_xi", "raw_value"))
    assert load_likelihood(build_file_run(directory / "blind.sacc", tracers={"other": {"kmax": 0.3}})).names
    assert PASSPHRASE not in output_text
    assert not re.search(r"\d\.\d", output_text.replace(str(directory), ""))
    (metadata,) = (blinded.metadata[key] for key in blinded.metadata if key not in original.metadata)
    stored_bytes = (directory / "blind.sacc").read_bytes() + b64decode(metadata.split(":")[-1])
    for value in original.mean:
        assert all(np.array(value, dtype=dtype).tobytes() not in stored_bytes for dtype in ("<f8", ">f8"))


@pytest.mark.parametrize("name", ["restored.sacc", "restored.hdf5"])
def test_undo_is_bit_exact(blinding_result, tmp_path, name):
    directory, original = blinding_result[0], load_file(blinding_result[0], "data.sacc")
    blinded_file, copy_path = load_file(directory, "blind.sacc"), tmp_path / f"copy.{name}"
    save_file = blinded_file.save_hdf5 if "hdf5" in name else blinded_file.save_fits
    save_file(str(copy_path))
    run_heft("blind", "--undo", copy_path, "-o", tmp_path / name, "--passphrase-file", "-", stdin_text=PASSPHRASE)
    assert_array_equal(load_file(tmp_path, name).mean, original.mean)
    assert load_file(tmp_path, name) == original
    if name == "restored.sacc":
        assert (tmp_path / name).read_bytes() == (directory / "data.sacc").read_bytes()


@pytest.mark.parametrize("has_b_modes", [False, True])
def test_round_trip_with_block_covariance(tmp_path, has_b_modes):
    file, shift = convert_to_sacc(build_mock_dataset()), replace(build_mock_dataset(), values=np.full(30, 1e-9))
    if has_b_modes:
        file.covariance = None
        file.add_ell_cl("cl_0b", "g", "kappa", [100.0], [1e-9])
        file.add_covariance([build_mock_dataset().covariance, np.eye(1)])
    original = file.copy()
    assert bool(blind_sacc(file, None, {}, shift, PASSPHRASE)) == has_b_modes
    save_sacc(file, tmp_path / "blind.sacc")
    assert_array_equal(load_file(tmp_path, "blind.sacc").mean, build_mock_dataset().values + 1e-9)
    run_heft("blind", "--undo", tmp_path / "blind.sacc", "-o", tmp_path / "out.fits.gz", stdin_text=PASSPHRASE)
    assert_array_equal(load_file(tmp_path, "out.fits.gz").mean, original.mean)
    assert_array_equal(load_file(tmp_path, "out.fits.gz").covariance.dense, original.covariance.dense)


def test_invalid_inputs_are_rejected(blinding_result, tmp_path):
    directory = blinding_result[0]

    def get_error(*arguments, passphrase=PASSPHRASE, output=tmp_path / "out.sacc"):
        return run_failing_command(
            tmp_path, "blind", *arguments, "-o", output, "--passphrase-file", "-", stdin_text=passphrase
        )

    assert "wrong passphrase" in get_error("--undo", directory / "blind.sacc", passphrase="correct house")
    assert "is empty" in get_error("--undo", directory / "blind.sacc", passphrase="\n")
    assert "nothing to undo" in get_error("--undo", directory / "data.sacc")
    assert "requires a run" in get_error(directory / "data.sacc")
    assert "input of this run" in get_error(directory / "run.yaml", output=directory / "data.sacc")
    truncated_file = load_file(directory, "blind.sacc")
    truncated_file.remove_indices([0])
    truncated_file.save_fits(str(tmp_path / "truncated.sacc"))
    assert "has changed" in get_error("--undo", tmp_path / "truncated.sacc")
    assert "already blinded" in get_error(write_run(tmp_path / "twice.yaml", build_file_run(directory / "blind.sacc")))


@pytest.mark.parametrize("version", ["1", "2"])
def test_undo_detects_wrong_passphrase_and_modified_file(tmp_path, version):
    if version == "1":
        file, passphrase = sacc.Sacc.load(str(FORMAT_1_FILE)), "stored files"
    else:
        file, passphrase = convert_to_sacc(build_mock_dataset()), PASSPHRASE
        blind_sacc(file, None, {}, replace(build_mock_dataset(), values=np.full(30, 1e-9)), passphrase)
    metadata = file.metadata[BLINDING_METADATA_KEY]
    assert metadata.startswith(f"{version}:")
    prefix, _, ciphertext = metadata.rpartition(":")
    altered_ciphertext = ("B" if ciphertext[0] == "A" else "A") + ciphertext[1:]

    def get_undo_error(metadata=metadata, passphrase=passphrase):
        file.metadata[BLINDING_METADATA_KEY] = metadata
        with pytest.raises(InputError) as error:
            write_unblinded_sacc(file, passphrase, "blind.sacc", tmp_path / "out.sacc")
        assert not any(tmp_path.iterdir())
        return str(error.value)

    assert "wrong passphrase" in get_undo_error(passphrase="other")
    assert "original in its metadata is corrupt" in get_undo_error(f"{prefix}:{altered_ciphertext}")
    assert "metadata are corrupt" in get_undo_error(metadata[:-1])
    assert "metadata are corrupt" in get_undo_error(prefix)
    assert "format 9 is unknown" in get_undo_error("9" + metadata[1:])
    file.data[0].value *= 1.001
    assert "has changed" in get_undo_error()


def test_hidden_cosmology_is_deterministic_and_spans_widths():
    model = load_emulator()
    first, repeated, *other_draws = (
        draw_hidden_cosmology(PLANCK, model, DEFAULT_WIDTHS, passphrase) for passphrase in "aabcdef"
    )
    assert first == repeated
    compute_sigma8 = compile_function(model.compute_sigma8, call_count="few")
    shifts = np.array(
        [
            [draw.omega_m - PLANCK.omega_m, compute_sigma8(draw) - compute_sigma8(PLANCK)]
            for draw in [first, *other_draws]
        ]
    )
    shifts /= [0.03, 0.05]
    assert abs(shifts).max() < 1
    assert (np.ptp(shifts, axis=0) > 0.7).all()
    with pytest.raises(InputError, match=r"could be outside the theory's bounds.* sigma8=0\.3"):
        draw_hidden_cosmology(PLANCK, model, {"sigma8": 0.3}, "a")
    with pytest.raises(InputError, match="every width is 0"):
        draw_hidden_cosmology(PLANCK, model, {"omegam": 0.0, "sigma8": 0.0}, "a")


def test_blinding_stores_no_compiled_program(blinding_result, tmp_path, monkeypatch):
    monkeypatch.setenv("HEFT_CACHE", str(tmp_path / "cache"))
    run_heft(
        "blind",
        blinding_result[0] / "run.yaml",
        "-o",
        tmp_path / "blind.sacc",
        stdin_text=f"{PASSPHRASE}\n{PASSPHRASE}\n",
    )
    assert not (tmp_path / "cache").exists()
