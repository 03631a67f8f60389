import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.mocks.cosmology_table import read_cosmologies


@pytest.mark.parametrize(
    "text",
    [
        "0.3 0.05 0.7 0.96 0.8\n",
        "#Omega_m Omega_b h n_s sigma_8\n0.3 0.05 0.7 0.96 0.8\n",
        "# id Om s8 Ob ns h Mnu\n0 0.3 0.8 0.05 0.96 0.7 0\n",
        "omega_m,omega_b,H0,sigma8,ns\n0.3,0.05,70,0.8,0.96\n",
        "omegam ombh2 h ns S8\n0.3 0.0245 0.7 0.96 0.8\n",
    ],
)
def test_header_determines_the_parameters(tmp_path, text):
    (path := tmp_path / "table.txt").write_text(text)
    np.testing.assert_allclose(read_cosmologies(str(path)), [[0.3, 0.05, 0.7, 0.96, 0.8]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("omegam omegab h ns w\n0.3 0.05 0.7 0.96 -0.9\n", "w = -0.9, but the mocks assume -1"),
        ("omegam omegab h ns As\n0.3 0.05 0.7 0.96 2\n", "no column gives sigma8"),
        ("# The order is omegam omegab sigma8 ns h\n0.3 0.05 0.8 0.96 0.7\n", "mentions 'omegam omegab sigma8 ns h'"),
        ("0 0.3 0.05 0.7 0.96 0.8\n", "6 unnamed columns"),
    ],
)
def test_other_parameters_are_rejected(tmp_path, text, message):
    (path := tmp_path / "table.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cosmologies(str(path))
