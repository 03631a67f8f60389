import json

import numpy as np
import pytest
from astropy.table import Table
from click.testing import CliRunner
from clumps import sample_clumps, sample_cone

from heft_likelihoods.cli import main
from heft_likelihoods.sbi.bispectrum import box_bispectrum
from heft_likelihoods.sbi.catalogues import Catalogue
from heft_likelihoods.sbi.survey import Weighting, survey_bispectrum


def run_command(arguments):
    return CliRunner().invoke(main, ["bispectrum", *arguments.split()])


@pytest.fixture(autouse=True)
def points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    positions = sample_clumps(np.random.default_rng(0), 500, 1000)
    np.save("cat.npy", positions)
    return positions


def test_box_output_matches_library(points):
    assert run_command("cat.npy --box 1000 --kmax 0.2 --dk 0.02 -o out.npz").exit_code == 0
    saved, expected = np.load("out.npz"), box_bispectrum(points, 1000, 0.2, 0.02)
    assert saved["triangles"][-1].tolist() == [10, 10, 10]
    for name in "triangles", "B0", "Q0", "k", "P0", "nbar":
        np.testing.assert_array_equal(saved[name], getattr(expected, name))


def test_weighted_box_on_coarse_grid(points):
    weights = np.linspace(1, 2, len(points))
    np.savetxt("cat.txt", np.c_[weights, points], header="mass x y z")
    result = run_command("cat.txt --weights mass --box 1000 --kmax 0.06 --grid 24 -o out.npz")
    assert "may contain wrapped triangles" in result.output
    expected = box_bispectrum(points, 1000, 0.06, grid=24, weights=weights)
    np.testing.assert_array_equal(np.load("out.npz")["B0"], expected.B0)


def test_survey_output_matches_library():
    rng, catalogues = np.random.default_rng(1), []
    for name, object_count in ("data", 500), ("randoms", 5000):
        columns = np.array([*sample_cone(rng, object_count)[0], rng.uniform(1, 2, object_count)])
        Table(columns.T, names=["RA", "DEC", "ZOBS", "WEIGHT"]).write(f"{name}.fits")
        catalogues.append(Catalogue(*columns[:, columns[2] < 0.16]))
    options = "--column z=ZOBS --zmax 0.16 --omegam 0.25 --fkp-power 2e4"
    result = run_command(f"data.fits --randoms randoms.fits {options} --box 400 --kmax 0.25 --dk 0.05 -o out.npz")
    assert "measured from the randoms, and FKP weights are 1 / (1 + 20000 n)" in result.output
    expected = survey_bispectrum(*catalogues, 400, 0.25, 0.05, weighting=Weighting(0.25, 2e4))
    np.testing.assert_array_equal(np.load("out.npz")["B0"], expected.B0)
    assert (np.load("out.npz")["fiducial_omegam"], np.load("out.npz")["fkp_power"]) == (0.25, 2e4)
    assert json.loads(str(np.load("out.npz")["header"]))["zmax"] == 0.16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--zmin 0.4", "--zmin applies to a survey"),
        ("--column z", "ROLE=NAME"),
        ("-o out.txt", "must end in .npz"),
        ("--randoms missing.fits", "missing.fits: No such file"),
        ("--grid 50000", "GB can be used"),
    ],
)
def test_invalid_option_writes_no_file(options, message, tmp_path):
    result = run_command(f"cat.npy --box 1000 --kmax 0.06 -o out.npz {options}")
    assert result.exit_code
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["cat.npy"]
