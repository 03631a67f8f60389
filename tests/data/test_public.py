import hashlib
from dataclasses import replace

import numpy as np
import pytest
from des_y1 import read_3x2pt
from loopback import read_pinned_files, serve_files
from numpy.testing import assert_allclose, assert_array_equal

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.public import DES_Y1_SHEAR, DESI_LRG_PLANCK, des_height_priors, desi_shot_noise


@pytest.fixture
def server(monkeypatch):
    with serve_files(monkeypatch) as running_server:
        yield running_server


@pytest.mark.parametrize(
    ("public_data", "directory_name"), [(DESI_LRG_PLANCK, "desi_lrg_planck"), (DES_Y1_SHEAR, "desy1_shear")]
)
def test_pinned_download_is_readable(shared, server, tmp_path, public_data, directory_name):
    server.files.update(read_pinned_files(shared, directory_name))
    assert not public_data.is_installed(tmp_path)
    public_data.download_files(tmp_path, server.url)
    assert public_data.is_installed(tmp_path)
    assert {name: tracer.kind for name, tracer in public_data.read(tmp_path).tracers.items()} == public_data.kinds


def test_failed_download_leaves_no_partial_file_and_resumes(server, tmp_path):
    contents = {"a": b"first", "b": b"second"}
    public_data = replace(
        DES_Y1_SHEAR, sha256={name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    )
    first_path, second_path = (public_data.get_url(name, "") for name in contents)
    for served_files, cause in ({first_path: b"first"}, "404"), ({second_path: b"sec"}, "checksum"):
        server.files.update(served_files)
        with pytest.raises(InputError, match=cause):
            public_data.download_files(tmp_path, server.url)
        assert [path.name for path in tmp_path.iterdir()] == ["a"]
    server.files[second_path] = b"second"
    public_data.download_files(tmp_path, server.url)
    assert server.requests == [first_path, second_path, second_path, second_path]
    (tmp_path / "a").write_text("corrupt")
    assert not public_data.is_installed(tmp_path)
    public_data.download_files(tmp_path, server.url)
    assert (tmp_path / "a").read_bytes() == b"first"


def test_downloaded_file_has_default_permissions(server, tmp_path):
    public_data = replace(DES_Y1_SHEAR, sha256={"nz40/a": hashlib.sha256(b"first").hexdigest()})
    server.files[public_data.get_url("nz40/a", "")] = b"first"
    public_data.download_files(tmp_path, server.url)
    (tmp_path / "reference").touch()
    assert (tmp_path / "nz40" / "a").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_desi_matches_its_files(shared):
    directory = shared / "desi_lrg_planck"
    data = DESI_LRG_PLANCK.read(directory)
    assert [spectrum.tracers for spectrum in data.spectra[4:6]] == [("lrg3", "lrg3"), ("lrg3", "kappa")]
    assert_array_equal(data.values[80:120], np.loadtxt(directory / "lrg_s03_cls.txt")[:, 1:].T.ravel())
    covariance = np.loadtxt(directory / "lrg_multi_cov.txt-namaster")
    assert_array_equal(data.covariance, (covariance + covariance.T) / 2)
    for spectrum, name in zip(data.spectra[4:6], ["wla", "wlx"], strict=True):
        expected = np.loadtxt(directory / f"lrg_s03_{name}.txt") @ (1 / (1 + np.arange(6144)))
        assert_allclose(spectrum.window @ (1 / (1 + spectrum.window_ell)), expected)
    assert desi_shot_noise(directory) == {
        "lrg1": 4.019633e-6,
        "lrg2": 2.242553e-6,
        "lrg3": 2.069106e-6,
        "lrg4": 2.26365e-6,
    }


def test_des_shear_matches_3x2pt_subset(shared):
    shear, full_data = DES_Y1_SHEAR.read(shared / "desy1_shear"), read_3x2pt(shared)
    assert (len(shear.values), len(full_data.values), shear.priors) == (240, 475, ())
    assert [spectrum.tracers for spectrum in shear.spectra] == [
        spectrum.tracers for spectrum in full_data.spectra[-10:]
    ]
    assert_allclose(shear.values, full_data.values[-240:])
    lsst = DES_Y1_SHEAR.read(shared / "lsstlike_shear")
    assert (lsst.covariance.diagonal() < shear.covariance.diagonal()).all()


def test_des_bin_amplitude_priors_match_stored_covariance(shared):
    directory = shared / "desy1_shear"
    archive = np.load(directory / "nz40" / "nz_DESwl__2.npz")
    assert_array_equal(DES_Y1_SHEAR.read(directory).tracers["src2"].nz, archive["dndz"])
    for diagonal, expected in (False, archive["cov"]), (True, np.diag(np.diag(archive["cov"]))):
        prior = des_height_priors(directory, diagonal)[2]
        assert prior.tracers == ("src2",)
        assert_allclose(prior.root @ prior.root.T, expected, atol=1e-15)


@pytest.mark.parametrize(
    "read_directory", [DESI_LRG_PLANCK.read, DES_Y1_SHEAR.read, desi_shot_noise, des_height_priors]
)
def test_empty_directory_is_rejected(tmp_path, read_directory):
    with pytest.raises(InputError, match="No such file"):
        read_directory(tmp_path)
