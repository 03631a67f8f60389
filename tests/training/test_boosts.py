import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.training.teachers import boosts
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_Z

LOW_MNU = Cosmology(H0=66.0, ombh2=0.0224, omch2=0.12, As=2.3e-9, ns=0.96, mnu=0.06, w=-0.7, wa=-0.8)
HIGH_MNU = Cosmology(H0=62.0, ombh2=0.0224, omch2=0.11, As=2.1e-9, ns=0.96, mnu=0.3, w=-0.7, wa=-0.8)


@pytest.mark.parametrize(
    ("code", "package", "cosmology"),
    [
        ("camb", "camb", LOW_MNU),
        ("camb", "camb", HIGH_MNU),
        ("pyhmcode", "pyhmcode", LOW_MNU),
        ("pyhmcode", "pyhmcode", HIGH_MNU),
        pytest.param("class", "classy", LOW_MNU, marks=pytest.mark.slow),
    ],
)
def test_built_in_hmcode_matches_public_codes(code, package, cosmology):
    pytest.importorskip(package)
    linear = compute_linear_spectra(cosmology, SURROGATE_Z, WAVENUMBERS)
    built_in_boost = boosts.BOOST_FUNCTIONS["own"](cosmology, SURROGATE_Z, linear)
    public_boost = boosts.BOOST_FUNCTIONS[code](cosmology, SURROGATE_Z, linear)
    assert built_in_boost[0, -1] > 5
    np.testing.assert_allclose(public_boost[:, boosts.BOOST_K < 1], built_in_boost[:, boosts.BOOST_K < 1], rtol=3e-3)


def test_missing_package_raises(monkeypatch):
    monkeypatch.setattr(boosts, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pyhmcode: the package is not installed"):
        boosts.validate_hmcode_package("pyhmcode")
