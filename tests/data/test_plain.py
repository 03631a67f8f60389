import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.reader import read_dataset, read_tracer_kinds

WINDOW = np.array([[0, 0, 0, 0.4, 0.4, 1e-300], [0, 0.5, 0.5, 0, 0, 0]])
COVARIANCE = (np.eye(4) + 0.1) * np.outer([1, 2, 1e-10, 2e-10], [1, 2, 1e-10, 2e-10])


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Two spectra in descending ell."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("nz.txt", [[0, 0], [0.5, 1], [1, 0]])
    np.savetxt("cl.txt", [[3.5, 10, 30], [1.5, 20, 40]])
    np.savetxt("w.txt", WINDOW)
    np.savetxt("cov.txt", COVARIANCE)
    return {
        "tracers": {"g": {"kind": "galaxies", "nz": "nz.txt"}, "kappa": {"kind": "cmb_lensing"}},
        "spectra": [
            {"tracers": ["g", "g"], "file": "cl.txt"},
            {"tracers": ["kappa", "g"], "file": "cl.txt", "column": 2, "window": "w.txt"},
        ],
        "covariance": "cov.txt",
    }


def test_values_windows_and_covariance_are_sorted_together(data):
    dataset = read_dataset(data, {})
    auto, cross = dataset.spectra
    assert dataset.values.tolist() == [20, 10, 40, 30]
    assert_allclose(dataset.covariance, COVARIANCE[[1, 0, 3, 2]][:, [1, 0, 3, 2]], rtol=1e-15)
    assert_array_equal(auto.window @ auto.window_ell**2, [1.5**2, 3.5**2])
    assert_allclose(cross.window @ cross.window_ell**2, [2.5, 10])


def test_namaster_window_uses_first_component(data):
    windows = np.ones((2, 2, 2, 6))
    windows[0, :, 0] = WINDOW
    np.save("w.npy", windows)
    data["spectra"][1]["window"] = "w.npy"
    assert_array_equal(read_dataset(data, {}).spectra[1].window, WINDOW[::-1, 1:])


def test_user_kinds_complete_override_and_exclude(data):
    del data["tracers"]["kappa"]["kind"]
    with pytest.raises(InputError, match="kappa: set its `kind`"):
        read_dataset(data, {})
    assert read_tracer_kinds(data, {"kappa": "cmb_lensing", "g": "shear"}) == {"g": "shear", "kappa": "cmb_lensing"}
    galaxy_dataset = read_dataset(data, {"kappa": None})
    assert (list(galaxy_dataset.tracers), galaxy_dataset.covariance.diagonal().tolist()) == (["g"], [4.4, 1.1])
    with pytest.raises(InputError, match=r"no tracer named 'k'\. Valid names: g, kappa"):
        read_dataset(data, {"k": "shear"})


def test_variance_vector_preserves_nan(data):
    np.savetxt("cov.txt", [1, np.nan, 3, 4])
    assert_array_equal(read_dataset(data, {}).covariance, np.diag([np.nan, 1, 4, 3]))


@pytest.mark.parametrize(
    ("file", "table", "cause"),
    [
        ("cov.txt", np.eye(3), "wrong size. Expected 4 x 4.*found 3 x 3"),
        ("cov.txt", COVARIANCE * (1 + np.diag([0, 0, 0.1], 1)), r"not symmetric: entry \(3, 2\)"),
        ("w.txt", WINDOW.T, "a row for each of its 2 bands"),
        ("w.txt", 0 * WINDOW, "zero everywhere"),
        ("cl.txt", [[2, 1, 1], [2, 3, 3]], "two different bands at ell = 2"),
        ("cl.txt", [[1e-7, 1, 20], [2e-7, 3, 40]], "column 0 must contain ell"),
        ("cl.txt", [[2, 1, 1], [np.nan, 3, 3]], "ell = nan"),
        ("cl.txt", [[2, 1, 1], [100_001, 3, 3]], "limit of 100,000"),
        ("cl.txt", np.ones((10_001, 3)), "20,002 data points.*limit of 20,000"),
    ],
)
def test_invalid_tables_are_rejected(data, file, table, cause):
    np.savetxt(file, table)
    with pytest.raises(InputError, match=cause):
        read_dataset(data, {})


def test_invalid_descriptions_are_rejected(data):
    duplicate_spectra = [data["spectra"][1], {"tracers": ["g", "kappa"], "file": "cl.txt"}]
    for overrides, cause in [
        ({"spectra": duplicate_spectra}, "g x kappa is specified twice"),
        ({"covariance": None}, "data.covariance"),
        ({"covarience": "cov.txt"}, "Did you mean 'covariance'"),
        ({"tracers": {"g": data["tracers"]["g"]}}, "no tracer named 'kappa'"),
        ({"tracers": data["tracers"] | {"g": {"kind": "shear"}}}, "requires `nz`"),
        ({"tracers": {f"g{i}": {} for i in range(201)}}, "limit of 200"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_dataset(data | overrides, {})
