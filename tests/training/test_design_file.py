import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.training.design_file import read_design


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("67 0.022 0.12\n", "columns H0, ombh2"),
        ("2e-9 0.96 67 -1 0 0.022 0.12 0.06\n", "H0 = 2e-09"),
        ("# H0 wb wc As ns mnu wa w0\n67 0.022 0.12 2e-9 0.96 0.06 -0.5 -1\n", "line 1: has wa before w"),
    ],
)
def test_wrong_columns_raise(tmp_path, text, message):
    (tmp_path / "suite.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_design(tmp_path / "suite.txt")


@pytest.mark.parametrize(
    "names",
    ["As,ns,H0,wa,w,ombh2,omch2,mnu", "AS,NS,H0,WA,W,OMBH2,OMCH2,MNU", "# A_s n_s H0 w_a w0 ombh2 omch2 m_nu [eV]"],
)
def test_header_sets_column_order(tmp_path, names):
    (tmp_path / "suite.csv").write_text(f"{names}\n2e-9,0.96,67,-0.5,-1,0.022,0.12,0.06\n")
    expected = {"H0": 67, "ombh2": 0.022, "omch2": 0.12, "As": 2e-9, "ns": 0.96, "mnu": 0.06, "w": -1, "wa": -0.5}
    assert read_design(tmp_path / "suite.csv") == [expected]


@pytest.mark.parametrize(
    ("names", "remark", "encoding"),
    [("wa w", "", "utf-16"), ("wa_fld w0_fld", "", "utf-8"), ("wa w remark", " rerun", "utf-8")],
)
def test_header_orders_wa_and_w_in_any_table_format(tmp_path, names, remark, encoding):
    path = tmp_path / "design.txt"
    path.write_text(f"H0 ombh2 omch2 As ns mnu {names}\n67 0.022 0.12 2e-9 0.96 0.06 -0.7 -0.9{remark}\n", encoding)
    (point,) = read_design(path)
    assert (point["w"], point["wa"]) == (-0.9, -0.7)
