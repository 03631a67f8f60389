import shlex

import pytest

from heft_likelihoods.core.errors import InputError, import_optional


def test_missing_extra_error_has_install_command():
    with pytest.raises(InputError, match=r"needs absent, of the extra heft_likelihoods\[mpi\]") as error:
        import_optional("absent.module", "mpi")
    (package,) = shlex.split(str(error.value).partition("pip install ")[2])
    assert package.startswith("mpi4py>=")
