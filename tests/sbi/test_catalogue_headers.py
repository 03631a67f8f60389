import numpy as np
import pytest
from astropy.table import Table
from clumps import sample_cone

from heft_likelihoods import InputError
from heft_likelihoods.core.files import record_inputs
from heft_likelihoods.sbi.catalogues import Selection, read_points, read_survey

RA, DEC, Z = sample_cone(np.random.default_rng(0), 30)[0]
RA_RAD, DEC_RAD = np.radians([RA, DEC])


def write_text(directory, header, columns, **options):
    np.savetxt(path := directory / "catalogue.txt", np.transpose(columns), header=header, **options)
    return path


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("dec_deg ra_deg z", [DEC, RA, Z]),
        ("redshift DEJ2000 RAJ2000", [Z, DEC, RA]),
        ("delta alpha zspec", [DEC, RA, Z]),
        ("ra_rad dec_rad z", [RA_RAD, DEC_RAD, Z]),
        ("DEC [rad] RA [rad] Z", [DEC_RAD, RA_RAD, Z]),
        ("ra(hours) dec(deg) z", [RA / 15, DEC, Z]),
        ("Galaxies: RA (radians), Dec (radians) and redshift", [RA_RAD, DEC_RAD, Z]),
        ("ra dec z\nhour deg -", [RA / 15, DEC, Z]),
        ("Mock galaxy catalogue", [RA, DEC, Z]),
        ("", [RA, DEC, Z]),
    ],
)
def test_text_header_determines_order_and_units(tmp_path, header, columns):
    path = write_text(tmp_path, header, columns)
    with record_inputs() as inputs:
        galaxies, _ = read_survey(path, path, Selection())
    np.testing.assert_allclose([galaxies.ra, galaxies.dec, galaxies.z], [RA, DEC, Z], rtol=1e-14)
    assert inputs == [path]


@pytest.mark.parametrize("suffix", [".fits", ".ecsv"])
def test_astropy_units_are_converted(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    Table([DEC_RAD, RA_RAD, Z], names=["dec", "ra", "z"], units=["rad", "rad", None]).write(path)
    galaxies, _ = read_survey(path, path, Selection())
    np.testing.assert_allclose([galaxies.ra, galaxies.dec], [RA, DEC], rtol=1e-14)


def test_small_field_is_accepted_with_declared_degrees(tmp_path):
    path = write_text(tmp_path, "ra_deg dec_deg z", [RA_RAD, DEC_RAD, Z])
    np.testing.assert_array_equal(read_survey(path, path, Selection())[0].ra, RA_RAD)


@pytest.mark.parametrize(
    ("header", "columns", "selection", "message"),
    [
        ("ra dec z", [RA_RAD, DEC_RAD, Z], Selection(), "suggests radians"),
        ("", [RA_RAD, DEC_RAD, Z], Selection(), "suggests radians"),
        ("lat lon zs", [DEC, RA, Z], Selection(), "no column 'RA'"),
        ("column 1: Dec\ncolumn 2: RA\ncolumn 3: redshift", [DEC, RA, Z], Selection(), "mentions 'Dec RA redshift'"),
        ("ra dec z redshift", [RA, DEC, Z + 18, Z], Selection(), "z and redshift are ambiguous"),
        ("ra dec z_cosmo z_rsd", [RA, DEC, Z, Z], Selection(), "z_cosmo and z_rsd are ambiguous"),
        ("dec ra z", [DEC, RA, Z], Selection({"ra": "0", "dec": "1"}), "ra=0 selects 'dec'"),
        ("ra dec z nz", [RA, DEC, Z, Z], Selection(weights=["3"]), "already used as density"),
        ("", [RA, DEC, Z, Z], Selection(weights=["2"]), "already used as z"),
    ],
)
def test_contradictory_or_ambiguous_columns_are_rejected(tmp_path, header, columns, selection, message):
    path = write_text(tmp_path, header, columns)
    with pytest.raises(InputError, match=message):
        read_survey(path, path, selection)


def test_pandas_index_and_text_columns_are_skipped(tmp_path):
    rows = [f"{index},{z},{ra},{dec},LRG" for index, (ra, dec, z) in enumerate(zip(RA, DEC, Z, strict=True))]
    (path := tmp_path / "a.csv").write_text("\n".join([",z,ra,dec,type", *rows]))
    galaxies, _ = read_survey(path, path, Selection())
    np.testing.assert_array_equal([galaxies.ra, galaxies.dec, galaxies.z], [RA, DEC, Z])


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("pos_z pos_y pos_x", [3000, 2000, 1000]),
        ("x [kpc/h] y [kpc/h] z [kpc/h]", [1, 2, 3]),
        ("x(h^-1Mpc) y(h^-1Mpc) z(h^-1Mpc)", [1000, 2000, 3000]),
    ],
)
def test_box_header_determines_order_and_units(tmp_path, header, expected):
    positions, _, _ = read_points(write_text(tmp_path, header, [[1000, 0], [2000, 0], [3000, 0]]))
    assert positions[0].tolist() == expected


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("x [Mpc] y [Mpc] z [Mpc]", "has the unit Mpc; expected Mpc/h"),
        ("x_Mpc y_Mpc z_Mpc", "has the unit Mpc; expected Mpc/h"),
        ("x y z\nMpc Mpc Mpc", "has the unit Mpc; expected Mpc/h"),
        ("x y z mass_wgt", "mentions 'x y z mass_wgt'"),
        ("vx vy vz", "no column 'X'"),
        ("ra_deg dec_deg z", "needs --randoms"),
        ("x y z sys_weight", "has weight columns SYS_WEIGHT"),
    ],
)
def test_box_with_other_quantities_is_rejected(tmp_path, header, message):
    columns = [RA, DEC, Z, Z] if "weight" in header else [RA, DEC, Z]
    with pytest.raises(InputError, match=message):
        read_points(write_text(tmp_path, header, columns))
