"""The output of `heft predict`, as the `data` of the same run, gives chi2 = 0 and the same likelihood."""

import numpy as np
import pytest
import sacc
from cli_support import build_file_run, run_heft, write_run
from numpy.testing import assert_allclose
from runs import NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param, get_likelihood_term

from heft_likelihoods import load_likelihood

PARAMS = NO_ASTROPHYSICS | {"As": build_uniform_param(1.5e-9, 2.8e-9, 2.1e-9)}
CALIBRATION = {"m_a": {"loc": 0.02, "scale": 0.01}}
Z = np.linspace(2, 0.05, 16)  # descending, so that a prior on the n(z) depends on the row order
ELL = np.array([100.0, 200, 300, 400])


def write_data(path):
    file, nz = sacc.Sacc(), np.exp(-(((Z - 0.8) / 0.3) ** 2))
    for name in "a", "b", "excluded":
        file.add_tracer("NZ", name, Z, nz, quantity="galaxy_shear")
    file.add_tracer("Map", "kappa", 0, np.array([0, 1000]), np.array([1, 0.5]), quantity="cmb_convergence")
    for data_type, *pair in (
        ("cl_ee", "a", "a"),
        ("cl_ee", "b", "b"),
        ("cl_e0", "a", "kappa"),
        ("cl_ee", "a", "excluded"),
    ):
        file.add_ell_cl(data_type, *pair, ELL, 8e-9 * 100 / ELL)
    file.add_covariance((0.1 * file.mean) ** 2)
    file.add_tracer_uncertainty_object(sacc.NZLinearUncertainty("nz", ["b"], np.diag(0.05 * nz * Z)))
    file.save_fits(str(path))
    return nz


def assert_same_likelihood(original, reloaded):
    """Assert that `reloaded` has noiseless data, and the model, covariance and priors of `original`."""
    assert_allclose(get_likelihood_term(reloaded).data.values, original.predict({}), rtol=1e-6)
    assert_allclose(reloaded.predict({"As": 2.4e-9}), original.predict({"As": 2.4e-9}), rtol=1e-6)
    assert_allclose(
        get_likelihood_term(reloaded).data.covariance, get_likelihood_term(original).data.covariance, rtol=1e-12
    )
    priors = [get_likelihood_term(likelihood).parameter_map.marginalised_priors for likelihood in (reloaded, original)]
    for actual, expected in zip(*priors, strict=True):
        assert_allclose(actual.root @ actual.root.T, expected.root @ expected.root.T, atol=1e-14)


@pytest.mark.slow
def test_options_are_applied_once(tmp_path):
    nz = write_data(tmp_path / "data.sacc")
    np.savetxt(tmp_path / "transfer.txt", [[0, 1.1], [1000, 1.1]])
    np.savetxt(tmp_path / "cov.txt", np.diag(0.03 * nz * Z + 1e-4) ** 2)
    options = {
        "theory": {"heft_likelihoods.Halofit": None},
        "tracers": {"kappa": {"beam": True}, "a": {"nside": 256}, "excluded": None},
        "spectra": [
            {"tracers": ["a", "a"], "ell": [150, 400], "transfer": str(tmp_path / "transfer.txt")},
            {"tracers": ["b", "b"]},
            {"tracers": ["kappa", "a"]},
        ],
        "marginalise": CALIBRATION | {"nz_a": {"cov": str(tmp_path / "cov.txt")}},
        "n_mocks": 30,
    }
    run = write_run(tmp_path / "run.yaml", build_file_run(tmp_path / "data.sacc", PARAMS, **options))
    assert "Wrote 11 band powers" in run_heft("predict", run, "-o", tmp_path / "mock.sacc")
    original = load_likelihood(run)
    reloaded = load_likelihood(build_file_run(tmp_path / "mock.sacc", PARAMS, **options))
    assert_same_likelihood(original, reloaded)

    # At chi2 = 0 only the determinant of the marginalised modes remains.
    run_heft("predict", run, "-o", tmp_path / "standalone.sacc", "--standalone")
    total_covariance = sacc.Sacc.load(str(tmp_path / "standalone.sacc")).covariance.dense
    determinant_ratio = np.linalg.det(np.linalg.solve(get_likelihood_term(original).data.covariance, total_covariance))
    assert reloaded.loglike({}) == pytest.approx(-np.log(determinant_ratio) / 2, abs=1e-5)


@pytest.mark.slow
def test_hartlap_factor_of_a_survey_is_applied_once(tmp_path):
    run = build_survey_run({"a": SOURCE}, PARAMS, "Halofit", marginalise=CALIBRATION, n_mocks=30)
    run_heft("predict", write_run(tmp_path / "run.yaml", run), "-o", tmp_path / "mock.sacc")
    original = load_likelihood(run)
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["data"] = str(tmp_path / "mock.sacc")
    reloaded = load_likelihood(run)
    assert_same_likelihood(original, reloaded)
    assert reloaded.loglike({"As": 2.2e-9}) == pytest.approx(original.loglike({"As": 2.2e-9}), rel=1e-4)
