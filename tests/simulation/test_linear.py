import sys
from dataclasses import replace

import numpy as np
import pyccl
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PLANCK, Cosmology
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.simulation.linear import compute_spectra_with_sigma8, get_parameters, linear_spectra, planck_with
from heft_likelihoods.training.teachers.linear_spectra import is_class_required


def test_aliases_override_base_parameters(x64):
    cosmology = planck_with({"sigma8": 1.0, "omegam": 0.3, "h": 0.7})
    assert (cosmology.omega_m, cosmology.H0, cosmology.ns) == pytest.approx((0.3, 70, PLANCK.ns))
    assert load_emulator().compute_sigma8(cosmology) == pytest.approx(1, rel=3e-4)


def test_interpolated_spectra_match_emulator(planck):
    k = np.geomspace(0.002, 8, 30)
    np.testing.assert_allclose(
        planck(0.37, k), load_emulator().linear_spectra(get_parameters(PLANCK), 0.37, k)[:, 0], 3e-4
    )


def test_class_is_continuous_at_emulator_bounds():
    pytest.importorskip("classy")
    k = np.geomspace(0.005, 5, 30)
    emulator_spectra, class_spectra = (linear_spectra(replace(PLANCK, H0=value)) for value in (81.999, 82.001))
    assert not is_class_required(emulator_spectra.cosmology) and is_class_required(class_spectra.cosmology)
    np.testing.assert_allclose(class_spectra(0.5, k), emulator_spectra(0.5, k), rtol=3e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sigma_8": 0.8}, "Did you mean 'sigma8'"),
        ({"sigma8": 0.8, "As": 2e-9}, "both set As"),
        ({"sigma8": -0.8}, "positive"),
        ({"As": 2.1}, "As = 2.1 can't be simulated"),
        ({"w": float("nan")}, "w = nan"),
        ({"H0": 90}, r"52 <= H0 <= 82.*\[train\]"),
    ],
)
def test_invalid_cosmologies_are_rejected(changes, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "classy", None)
    with pytest.raises(InputError, match=message):
        planck_with(changes)


def test_sigma8_scaled_spectra_match_camb():
    pytest.importorskip("classy")
    ccl = pyccl.Cosmology(Omega_c=0.1, Omega_b=0.06, h=0.8, n_s=0.85, sigma8=0.95)
    linear = compute_spectra_with_sigma8(Cosmology(80.0, 0.06 * 0.64, 0.1 * 0.64, 2e-9, 0.85, mnu=0.0), 0.95)
    k = np.geomspace(0.01, 3, 20)
    np.testing.assert_allclose(linear.cold(0.5, k), ccl.linear_matter_power(0.8 * k, 1 / 1.5) * 0.8**3, rtol=0.01)
