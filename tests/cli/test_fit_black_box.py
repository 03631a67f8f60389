"""`heft fit` on a run with other packages' likelihoods."""

import numpy as np
import pytest
from cli_support import TRUE_BIAS, run_heft, write_run
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, build_survey_run, build_uniform_param

import yaml
from heft_likelihoods.likelihood.black_box import BlackBoxLikelihoods
from heft_likelihoods.plugins.run import open_model

MEAN, PRECISION = np.array([0.2, -0.1]), np.array([[30.0, 12.0], [12.0, 8.0]])


@pytest.mark.parametrize("upper_limit", [np.inf, 1.0 + 1e-9])
def test_derivatives_match_gaussian_near_rejected_region(upper_limit):
    def compute_loglikes(x):
        offset = x[[0, 2]] - MEAN
        return {"gaussian": -offset @ PRECISION @ offset / 2 if x[0] + x[2] <= upper_limit else -np.inf}

    x = np.array([0.4, 7.0, 0.6])
    gradient, hessian = BlackBoxLikelihoods(compute_loglikes, [0, 2]).compute_derivatives(x, np.array([1.0, 5.0, 0.3]))
    assert_allclose(gradient, np.insert(PRECISION @ (x[[0, 2]] - MEAN), 1, 0), rtol=1e-6)
    assert_allclose(hessian, [[30, 0, 12], [0, 0, 0], [12, 0, 8]], rtol=1e-6)


@pytest.mark.slow
def test_fit_includes_cobaya_bao_from_the_packages_path(shared, tmp_path):
    (directory := tmp_path / "packages" / "data" / "bao_data").mkdir(parents=True)
    (directory / "desi_bao_dr2").symlink_to(shared / "bao_data" / "desi_bao_dr2")
    (directory / "version.dat").write_text("99")  # `cobaya-install` writes this file; 99 exceeds any minimum version
    params = TRUE_BIAS | {
        "omch2": None,
        "omegam": build_uniform_param(0.25, 0.36, 0.31),
        "H0": build_uniform_param(62, 74, 68),
    }
    run = build_survey_run({"g": LENS, "kappa": KAPPA}, params | {"sn_g": 0, "bk2_g": 0, "bk2x_g": 0}, f_sky=0.002)
    run["likelihood"]["bao.desi_dr2"] = None
    path = write_run(tmp_path / "run.yaml", run)
    output = run_heft("fit", path, "-o", tmp_path / "best.yaml", "-p", tmp_path / "packages", "--restarts", 0)
    fit = yaml.safe_load((tmp_path / "best.yaml").read_text())
    assert "bao.desi_dr2" in output
    assert fit["other_likelihoods"]["bao.desi_dr2"] == pytest.approx(10.3, abs=0.5)  # DESI DR2's best fit in ΛCDM

    model = open_model(run | {"packages_path": str(tmp_path / "packages")})
    grids = {name: value + np.linspace(-4.5, 4.5, 25) * fit["errors"][name] for name, value in fit["params"].items()}
    density = np.exp([[model.loglike({"omegam": x, "H0": y})[0] for y in grids["H0"]] for x in grids["omegam"]])
    for name, weights in ("omegam", density.sum(axis=1)), ("H0", density.sum(axis=0)):
        error = np.sqrt(np.cov(grids[name], aweights=weights, ddof=0))
        assert fit["params"][name] == pytest.approx(np.average(grids[name], weights=weights), abs=0.1 * error)
        assert fit["errors_without_flat_priors"][name] == pytest.approx(error, rel=0.03)
