import gzip
from dataclasses import replace

import numpy as np
import pytest
from synthetic_halos import build_epoch, format_rockstar_catalogue, sample_halos

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.simulation.galaxies.halos import COLUMNS
from heft_likelihoods.simulation.galaxies.rockstar import read_header, read_rockstar

EPOCH = build_epoch(1000.0)
HALOS = replace(
    sample_halos(EPOCH, 4),
    mass=np.array([1e15, 1e14, 1e13, 1e12]),
    position=np.array([[0.1, 5, 5], [500, 500, 500], [0.1, 5, 9], [999.5, 5, 5]]),  # the last is a subhalo of the first
)
TEXT = format_rockstar_catalogue(HALOS, [-1, -1, -1, 0])
PARTIAL_BOX = replace(sample_halos(build_epoch(500.0), 200), epoch=EPOCH)
ROCKSTAR_UNITS = """#Units: Masses in Msun / h
#Units: Positions in Mpc / h (comoving)
#Units: Velocities in km / s (physical, peculiar)
#Units: Halo Distances, Lengths, and Radii in kpc / h (comoving)
"""


def write_and_read_catalogue(tmp_path, text, name="out.list"):
    (path := tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    return read_rockstar(path, EPOCH.cosmology)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TEXT, "out.list"),
        (TEXT, "out.list.gz"),
        (format_rockstar_catalogue(HALOS), "no_parents.list"),
        (TEXT.replace("Mvir", "mvir(2)").replace("#FOF", ROCKSTAR_UNITS + "#FOF"), "hlist.list"),
        ("\ufeff\n" + TEXT.replace("\n", "\r\n\r\n").replace(" ", "\t").lower(), "resaved.txt"),
    ],
    ids=["plain", "gzip", "no parents", "numbered columns", "resaved"],
)
def test_hosts_are_read_and_converted(tmp_path, text, name):
    with record_inputs() as inputs:
        halos = write_and_read_catalogue(tmp_path, text, name)
    assert inputs == [tmp_path / name]
    for column in COLUMNS:
        np.testing.assert_allclose(getattr(halos, column), getattr(HALOS, column)[:3], rtol=1e-6)
    assert [halos.epoch.box, halos.epoch.z] == pytest.approx([1000, 0.5], abs=1e-5)
    assert read_header(tmp_path / name).particle_mass == pytest.approx(8.2066e10, rel=1e-4)


def test_pid_column_determines_hosts(tmp_path):
    halos = write_and_read_catalogue(tmp_path, format_rockstar_catalogue(HALOS, [-1, 0, 0, -1]))
    assert halos.mass.tolist() == [1e15, 1e12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no column mvir"),
        (TEXT.replace(" VZ", " W"), "names no column vz"),
        (TEXT.replace("#Box size", "#Side"), "lacks a positive 'Box size"),
        (TEXT.replace("0.666667", "0,666667"), "lacks a positive 'a ="),
        (TEXT.replace("0.317500; Ol = 0.682500", "0.3; Ol = 0.7"), "made with Om = 0.3 .* omegam = 0.3175"),
        (TEXT[: TEXT.index("\n0 ")], "contains no halos"),
        (TEXT[:-5], "needs the header's 16 numbers"),
        (TEXT.replace(" Vmax", ""), "needs the header's 15 numbers"),
        (TEXT.replace("1e+14", "nan"), "mvir is not finite in row 2"),
        (TEXT.replace("e+1", "e+0"), "Give them in kpc/h and Msun/h"),
        (TEXT.replace(" 500 ", " 500000 "), "Give them in Mpc/h"),
        (TEXT.replace("Mpc/h", "Mpc"), "Box size: 1000.000000 Mpc'; expected Mpc/h"),
        (TEXT.replace("comoving", "physical"), "expected kpc/h .comoving"),
        (TEXT.replace("#FOF", "#Units: Masses in Msun\n#FOF"), "expected Msun/h"),
        (TEXT.replace("Vmax", "Mvir"), "mvir twice"),
        (TEXT.replace("Ol = 0.68", "Ol = 0.78"), "only flat"),
        (TEXT.replace("a = 0.666667", "a = 1.5"), "at most 1"),
        (format_rockstar_catalogue(PARTIAL_BOX), "the positions span"),
        (format_rockstar_catalogue(HALOS, [0] * 4), "no halo has PID = -1"),
    ],
    ids=lambda value: value[-30:],
)
def test_malformed_files_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=f"out.list: .*{message}"):
        write_and_read_catalogue(tmp_path, text)


def test_binary_files_are_rejected(tmp_path):
    (path := tmp_path / "halos_0.0.bin").write_bytes(np.random.default_rng(0).bytes(1000))
    with pytest.raises(InputError, match=r"halos_0\.0\.bin: .*text"):
        read_header(path)
