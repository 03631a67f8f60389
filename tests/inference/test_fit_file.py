import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.fit_file import read_fit


def test_error_names_empty_block(tmp_path):
    path = tmp_path / "best.yaml"
    path.write_text("format: 1\nparams:\nderived: {S8: 0.8}\n")
    with pytest.raises(InputError, match=r"best\.yaml\.params"):
        read_fit(path)
