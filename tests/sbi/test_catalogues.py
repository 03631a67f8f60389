import numpy as np
import pytest
from astropy.table import Table

from heft_likelihoods import InputError
from heft_likelihoods.sbi.catalogues import Catalogue, Selection, read_points, read_survey, validate_extent

SKY = {"RA": [10.0, 20, 350, 5], "DEC": [-5.0, 0, 5, 9], "Z": [0.4, 0.5, 0.55, 0.7]}
BOSS = {"WEIGHT_SYSTOT": [0.9, 1, 1.1, 1], "WEIGHT_NOZ": [1, 2, 2, 1], "WEIGHT_CP": [2, 1, 2, 1]}
FKP = {"WEIGHT_FKP": [0.2, 0.3, 0.4, 0.5], "NZ": [4e-4, 3e-4, 2e-4, 1e-4]}


def write_table(path, columns):
    table = Table(columns)
    if path.suffix == ".npy":
        np.save(path, table.as_array())
    else:
        table.write(path, format={".txt": "ascii.commented_header", ".csv": "ascii.csv"}.get(path.suffix, "fits"))
    return path


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz", ".npy", ".txt", ".csv"])
def test_boss_columns_are_read_in_any_order_and_format(tmp_path, suffix):
    data = write_table(tmp_path / f"data{suffix}", FKP | BOSS | SKY)
    randoms = write_table(tmp_path / f"randoms{suffix}", {name.lower(): values for name, values in (SKY | FKP).items()})
    galaxies, random_points = read_survey(data, randoms, Selection())
    for catalogue in galaxies, random_points:
        np.testing.assert_array_equal(
            [catalogue.ra, catalogue.dec, catalogue.z, catalogue.fkp], [*SKY.values(), FKP["WEIGHT_FKP"]]
        )
        np.testing.assert_allclose(catalogue.density, np.multiply(FKP["NZ"], 6.1 / 8.1))  # NZ counts WEIGHT_CP
    np.testing.assert_allclose(galaxies.weights, [0.9, 2, 2.2, 1])
    assert "WEIGHT_CP omitted" in galaxies.source
    assert random_points.weights is None
    galaxies, random_points = read_survey(data, randoms, Selection(has_collision_weights=True, z_range=(0.4, 0.6)))
    np.testing.assert_allclose(galaxies.weights, [1.8, 2, 3.3])
    assert random_points.density.tolist() == FKP["NZ"][:3]


def test_columns_are_selected_by_name_or_index(tmp_path):
    named_path = write_table(
        tmp_path / "a.fits", SKY | FKP | {"zobs": [1, 2, 3, 4], "w": [4, 3, 2, 1], "label": list("abcd")}
    )
    data, _ = read_survey(named_path, named_path, Selection({"z": "ZOBS", "fkp": "none"}, ["w", "w"]))
    assert (data.z.tolist(), data.weights.tolist(), data.fkp) == ([1, 2, 3, 4], [16, 9, 4, 1], None)
    five_column_path = tmp_path / "a.txt"
    np.savetxt(five_column_path, np.transpose([*(SKY | FKP).values()]), header="five columns of a survey")
    np.save(three_column_path := tmp_path / "b.npy", np.transpose([*SKY.values()]))
    data, randoms = read_survey(five_column_path, three_column_path, Selection({"density": "4"}, ["3"]))
    assert (data.density.tolist(), data.weights.tolist()) == (FKP["NZ"], FKP["WEIGHT_FKP"])
    assert (randoms.z.tolist(), randoms.weights) == (SKY["Z"], None)
    with pytest.raises(InputError, match="5 unnamed columns"):
        read_survey(five_column_path, three_column_path, Selection())


@pytest.mark.parametrize(
    ("extra_columns", "selection", "message"),
    [
        ({}, Selection({"z": "ZZ"}), "no column 'ZZ'. Did you mean 'Z'"),
        ({}, Selection({"decl": "DEC"}), "Did you mean 'dec'"),
        ({}, Selection({"dec": "RA"}), "dec = 350"),
        ({}, Selection(has_collision_weights=True), "no column 'WEIGHT_SYSTOT'"),
        ({}, Selection(weights=[], has_collision_weights=True), "can't be used with --weights"),
        ({}, Selection(z_range=(1, 2)), "they span 0.4 to 0.7"),
        ({}, Selection(z_range=(0.6, 2)), "found 1 objects"),
        ({"WEIGHT_SYS": [1] * 4}, Selection(), "has weight columns WEIGHT_SYS. Select them"),
        ({"WEIGHT": [1, np.nan, 1, 1]}, Selection(), "weights = nan"),
        ({"WEIGHT": np.ones((4, 2))}, Selection(), "one number in each row"),
    ],
)
def test_invalid_survey_is_rejected(tmp_path, extra_columns, selection, message):
    path = write_table(tmp_path / "a.fits", SKY | extra_columns)
    with pytest.raises(InputError, match=message):
        read_survey(path, path, selection)


def test_unequal_column_lengths_are_rejected():
    with pytest.raises(InputError, match="z has shape"):
        Catalogue([1, 2, 3], [1, 2, 3], [1, 2])


@pytest.mark.parametrize(
    "text",
    [
        "1 2 3\n4 5 6\n",
        "# Three good points\n1,2,3\n4,5,6\n",
        '\ufeff"Z";"Y";"X"\r\n3;2;1\r\n6;5;4\r\n',
        "Halos in x\n# id z [Mpc/h] x [Mpc/h] y [Mpc/h]\n# a = 0.66\n\n7 3 1 2\n8 6 4 5\n",
    ],
)
def test_box_text_formats(tmp_path, text):
    (path := tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert read_points(path)[0].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 2 3 4\n", "4 unnamed columns"),
        ("a.txt", "x y z\n1 2 3 4\n", "each of 4 columns one name"),
        ("a.txt", "ra dec z\n1 2 3\n", "needs --randoms"),
        ("a.fits", "1 2 3\n", "not a complete FITS file"),
        ("a.npy", "1 2 3\n", "not a complete .npy"),
    ],
)
def test_invalid_box_file_is_rejected(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(path)


def test_transposed_or_misscaled_points_are_rejected(tmp_path):
    points = np.random.default_rng(0).uniform(0, 100, (200, 3))
    np.save(path := tmp_path / "a.npy", points.T)
    with pytest.raises(InputError, match=r"found shape \(3, 200\)"):
        read_points(path)
    assert not validate_extent(path, points - 50, 100)
    assert "wrapped" in validate_extent(path, points * [1, 1, 1.05], 100)
    for scale in 0.5, 1 / 0.6711, 1000:
        with pytest.raises(InputError, match="Give both in Mpc/h"):
            validate_extent(path, points * scale, 100)
