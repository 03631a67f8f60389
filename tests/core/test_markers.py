import gzip
import warnings
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
import sacc
from matplotlib.figure import Figure
from matplotlib.image import imread
from PIL import Image

import yaml
from heft_likelihoods.core.output_markers import add_marker, has_marker
from heft_likelihoods.data.sacc.writer import save_sacc

LABEL = "Written by `heft sbi simulate` with arguments 01234567"


def mark_file(path):
    assert not has_marker(path, LABEL)
    add_marker(path, LABEL)
    assert has_marker(path, LABEL)
    assert not has_marker(path, "Written by `heft sbi simulate`")


@pytest.mark.parametrize("name", ["data.sacc", "data.fits.gz", "data.hdf5", "data.hdf5.gz"])
def test_marked_sacc_loads_without_warnings_and_resaving_drops_marker(tmp_path, name):
    original = sacc.Sacc()
    original.add_tracer("Misc", "a")
    original.add_ell_cl("cl_00", "a", "a", [10.0, 20.0], [1.0, 2.0])
    save_sacc(original, tmp_path / name)
    mark_file(tmp_path / name)
    with warnings.catch_warnings(action="error"):
        loaded = sacc.Sacc.load(str(tmp_path / name))
    assert loaded == original
    save_sacc(loaded, tmp_path / name)
    assert not has_marker(tmp_path / name, LABEL)


def test_marked_archives_keep_their_contents(tmp_path):
    np.savez(tmp_path / "a.npz", k=[1.0, 2.0])
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"1 2"))
    mark_file(tmp_path / "a.npz")
    mark_file(tmp_path / "a.gz")
    assert np.load(tmp_path / "a.npz")["k"].tolist() == [1, 2]
    assert gzip.decompress((tmp_path / "a.gz").read_bytes()) == b"1 2"


def test_marked_figures_stay_valid(tmp_path):
    figure = Figure(figsize=(1, 1))
    figure.add_subplot().plot([0, 1])
    for name in "plain.png", "a.png", "a.svg", "a.pdf":
        figure.savefig(tmp_path / name)
    for name in "a.png", "a.svg", "a.pdf":
        mark_file(tmp_path / name)
    with Image.open(tmp_path / "a.png") as image:
        image.verify()
    np.testing.assert_array_equal(imread(tmp_path / "a.png"), imread(tmp_path / "plain.png"))
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert (tmp_path / "a.pdf").read_bytes().endswith(f"%%EOF\n% {LABEL}\n".encode())


@pytest.mark.parametrize("template", ["{}b: 2\n", "b: 2\n{}"])
def test_editing_a_text_file_invalidates_its_marker(tmp_path, template):
    path = tmp_path / "best.yaml"
    path.write_text("a: 1\n")
    mark_file(path)
    assert yaml.safe_load(path.read_text()) == {"a": 1}
    path.write_text(template.format(path.read_text()))
    assert not has_marker(path, LABEL)


def test_empty_file_has_no_marker(tmp_path):
    (tmp_path / "empty").touch()
    assert not has_marker(tmp_path / "empty", LABEL)
