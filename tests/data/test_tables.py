import numpy as np
import pytest
from numpy.testing import assert_array_equal

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.text_tables.readers import build_redshift_tracer, read_table, read_tracer


@pytest.mark.parametrize(
    "text",
    [
        "0.1 2\n0.3 -4e-2\n",
        "0.1, 2\n0.3, -0.04",
        "z\tn(z)\n0.1\t2\n\n0.3\t-0.04\n",
        "\ufeffDES Y1, bin 2\r\nz;nz\r\n0.1;2\r\n;\r\n0.3;-0.04\r\n",
        "\ufeff0.1 2\r0.3 -0.04\r",
        '"z","n"\n"0.1","2",\n"0.3","-0.04",\n',
        "# z, n\n  .1   +2  # first\n  .3  -.04\n",
        "1.0D-01 2.0d+00\n3.0D-01 -4D-2\n",
        "0,1\n0.1,2.0\n0.3,−0.04\n",
        ",z,n\n7,0.1,2\n9,0.3,-0.04\n",
        '"z" "n"\n"1" 0.1 2\n"2" 0.3 -0.04\n',
        "  z    n\n--- ----\n0.1    2\n0.3 -0.04\n",
    ],
)
def test_dialects_match_clean_table(tmp_path, text):
    (tmp_path / "nz.txt").write_bytes(text.encode())
    assert_array_equal(read_table(tmp_path / "nz.txt"), [[0.1, 2], [0.3, -0.04]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("z;n\n0,1;2\n0,3;4\n", r"line 2: .*'0,1'.*decimal points"),
        ("0,1\t2,5\n0,3\t4,5\n", "line 1"),
        ("# z n\n0.1 2\n\n0.3\n0.5 1\n", "line 4: the number of columns changed"),
        ("0.1 two\n0.3 4\n", "line 1: .*'two'"),
        ("0.1,,2\n0.3,1,4\n", "line 1"),
        (",2\n0.3,4\n", "line 1"),
        ("0,1\n0.5,2\n1,2.5\n", "line 1: '0,1' is either pandas' default header or a data row"),
        ("z n\n0,1 2,5\n0,3 4,5\n", "line 2"),
        ("z,n,note\n0.1,2,x\n0.3,4,y\n", "'note' contains text"),
        ("z,n,note\nn/a,2,x\n0.3,4,y\n", "line 2: mixes words and numbers"),
        ("z\tn\nabout 0.1\t2\n0.3\t4\n", "line 2: mixes words and numbers"),
        ("z,n\nn/a,2\n0.3,4\n", "line 2: mixes words and numbers"),
        ("0.1,2\n#DIV/0!,3\n0.3,4\n", "line 2"),
        ("z n\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_malformed_table_error_names_line(tmp_path, text, cause):
    (tmp_path / "nz.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / "nz.txt")


def test_first_row_of_nan_is_not_a_header(tmp_path):
    (tmp_path / "cov.txt").write_text("nan nan\nnan 1\n")
    assert read_table(tmp_path / "cov.txt").shape == (2, 2)


def test_npy_files_and_unreadable_paths(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1, 2], dtype=">f4"))
    table = read_table(tmp_path / "a.npy")
    assert (table.dtype, table.tolist()) == (np.float64, [[1], [2]])
    (tmp_path / "truncated.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-3])
    for name, cause in ("truncated.npy", "not a complete"), ("absent.txt", "No such file"), (".", "directory"):
        with pytest.raises(InputError, match=cause):
            read_table(tmp_path / name)


def test_table_is_cached_until_file_changes(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("1 2\n")
    assert read_table(path) is read_table(path)
    path.write_text("1 2.5\n")
    assert read_table(path).tolist() == [[1, 2.5]]


def test_descending_big_endian_nz_preserves_amplitudes():
    tracer = build_redshift_tracer("shear", np.array([2, 0.5, 0], ">f4"), np.array([-0.25, 8, 1], ">f4"), "nz")
    assert (tracer.z.tolist(), tracer.nz.tolist(), tracer.z.dtype) == ([0, 0.5, 2], [1, 8, -0.25], np.float64)


@pytest.mark.parametrize(
    ("z", "nz", "cause"),
    [
        ([0.5], [1], "two or more samples"),
        ([0, 1], [1, np.nan], "not finite in row 1"),
        ([-0.1, 1], [1, 1], "z = -0.1"),
        ([0, 1, 1], [1, 1, 2], "two samples at z = 1"),
        ([0, 3, 5, 1], [0.1, 0.2, 0.3, 0.4], "Put z in the first column"),
        ([0, 1], [0, 0], "positive area"),
    ],
)
def test_invalid_distributions_are_rejected(z, nz, cause):
    with pytest.raises(InputError, match=cause):
        build_redshift_tracer("shear", z, nz, "nz")


def test_multi_bin_table_requires_column(tmp_path):
    path = tmp_path / "bins.txt"
    path.write_text("0 1 2\n1 3 4\n")
    assert read_tracer("shear", path, 2).nz.tolist() == [2, 4]
    for column, cause in (None, r"Select the n\(z\) with `column`"), (3, "no column 3"):
        with pytest.raises(InputError, match=cause):
            read_tracer("shear", path, column)
