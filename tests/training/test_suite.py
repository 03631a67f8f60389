from dataclasses import replace

import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.training.suite import Suite, combine_suites, load_suite

PARAMS = [67.0, 0.022, 0.12, 2.1e-9, 0.96, 0.06, -1.0, 0.0]
SPECTRA = np.arange(1.0, 31).reshape(2, 3, 5)
SINGLE_SUITE = Suite(PARAMS, [0, 1], np.linspace(0.1, 0.5, 5), ("m", "cb"), "gaussian 2 h/Mpc", SPECTRA, SPECTRA / 100)


def test_combined_suite_round_trips(tmp_path):
    SINGLE_SUITE.save(tmp_path / "a.npz")
    replace(SINGLE_SUITE, spectra=2 * SPECTRA).save(tmp_path / "b.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npz")["spectra"], SPECTRA)

    combine_suites([load_suite(tmp_path / name) for name in ("a.npz", "b.npz")]).save(tmp_path / "both.npz")
    combined = load_suite(tmp_path / "both.npz")
    np.testing.assert_array_equal(combined.spectra, [SPECTRA, 2 * SPECTRA])
    np.testing.assert_array_equal(combined.select_simulations([1]).errors, [SPECTRA / 100])
    assert (combined.fields, combined.filter, combined.cosmologies[1].As) == (("m", "cb"), "gaussian 2 h/Mpc", 2.1e-9)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"filter": "gaussian 1 h/Mpc"}, "filter 'gaussian 1 h/Mpc'.*'gaussian 2 h/Mpc'"),
        ({"fields": ("cb", "delta")}, "has the fields"),
        ({"z": [0, 2]}, "differ in z"),
        ({"k": np.linspace(0.1, 0.6, 5)}, "differ in k"),
    ],
)
def test_combining_incompatible_suites_raises(overrides, message):
    with pytest.raises(InputError, match=message):
        combine_suites([SINGLE_SUITE, replace(SINGLE_SUITE, **overrides)])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fields": ("cb", "m")}, "follow the order"),
        ({"spectra": SPECTRA[:, :2]}, r"spectra has shape \(1, 2, 2, 5\)"),
        ({"spectra": np.where(SPECTRA == 7, np.nan, SPECTRA)}, r"spectra\[0, 0, 1, 1\] is not finite"),
        ({"z": [1, 0]}, "z must be strictly increasing"),
        ({"params": [0.67, *PARAMS[1:]]}, "H0 = 0.67"),
        ({"params": [*PARAMS[:3], 2.1, *PARAMS[4:]]}, "As = 2.1"),
        ({"k_linear": [1e-3, 10], "linear_cb": np.ones((2, 2))}, "lack linear_m"),
        ({"k_linear": [1e-2, 1], "linear_cb": np.ones((2, 2)), "linear_m": np.ones((2, 2))}, "loop integrals require"),
    ],
)
def test_invalid_suite_raises(overrides, message):
    with pytest.raises(InputError, match=message):
        replace(SINGLE_SUITE, **overrides)


def test_non_suite_file_raises(tmp_path):
    np.savez(tmp_path / "plain.npz", k=[1.0])
    with pytest.raises(InputError, match="not a complete suite file"):
        load_suite(tmp_path / "plain.npz")
