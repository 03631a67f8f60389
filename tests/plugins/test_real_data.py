"""The public data against reference values computed by other codes."""

import json
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cobaya.yaml import yaml_load_file
from des_y1 import read_3x2pt
from runs import NO_ASTROPHYSICS, build_desi_run, get_likelihood_term

from heft_likelihoods import load_likelihood
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.inference.optimisation.fit import find_best_fit

ROOT = Path(__file__).parents[2]


def read_example(name, data_directory):
    info = yaml_load_file(str(ROOT / "yaml" / f"{name}.yaml"))
    next(iter(info["likelihood"].values()))["path"] = str(data_directory)
    return info


def test_desi_band_powers_match_reference(shared):
    points = json.loads((shared / "desi_lrg_planck" / "reference_bandpowers.json").read_text())
    likelihood = load_likelihood(build_desi_run(shared, points[0]["params"]))
    spectra = get_likelihood_term(likelihood).data.spectra
    assert [",".join(spectrum.tracers) for spectrum in spectra] == list(points[0]["bandpowers"])
    for point in points:
        expected = np.concatenate(list(point["bandpowers"].values()))
        assert len(expected) == 92
        np.testing.assert_allclose(likelihood.predict(point["params"]), expected, rtol=5e-3)


@pytest.mark.slow
def test_desi_best_fit_chi2_matches_reference(shared):
    likelihood = load_likelihood(read_example("desi_lrg_planck", shared / "desi_lrg_planck"))
    fit = find_best_fit(likelihood.posterior, restart_count=8)
    # The quadratic biases give several modes within 2 in χ², one of which is the reference's.
    assert 78.2 - 2 < fit.chi2 < 78.2 + 0.5


def test_des_3x2pt_chi2_matches_pyccl(shared, tmp_path):
    write_sacc(read_3x2pt(shared), tmp_path / "des.sacc")
    lens_biases = {f"lens{index}": bias for index, bias in enumerate((1.50, 1.83, 1.80, 2.19, 2.24))}
    params = {"omegam": 0.3, "sigma8": 0.78, "omegab": 0.05, "h": 0.67, "ns": 0.96, "mnu": 0} | NO_ASTROPHYSICS
    for name, bias in lens_biases.items():
        params |= {f"b_{name}": bias, f"smag_{name}": 0.4, f"sn_{name}": 0}
    options = {
        "data": str(tmp_path / "des.sacc"),
        "tracers": {name: {"bias": "linear"} for name in lens_biases},
        "projection": "limber",
        "extrapolate": True,
    }
    likelihood = load_likelihood(
        {
            "theory": {"heft_likelihoods.Halofit": None},
            "likelihood": {"heft_likelihoods.AngularSpectra": options},
            "params": params,
        }
    )
    assert len(get_likelihood_term(likelihood).data.values) == 475
    assert -2 * likelihood.loglike({}) == pytest.approx(508, abs=3)


@pytest.mark.slow
def test_desi_posterior_matches_reference(shared):
    info = read_example("desi_lrg_planck", shared / "desi_lrg_planck")
    info["sampler"] = {name: {"seed": 1, "effective_samples": 2500} for name in info["sampler"]}
    chain = cobaya.run(info, output=False)[1].samples(to_getdist=True)
    assert chain.getGelmanRubin() < 0.02
    for name, mean, width in ("S8", 0.771, 0.023), ("omegam", 0.301, 0.018):
        assert chain.mean(name) == pytest.approx(mean, abs=0.2 * width)
        assert chain.std(name) == pytest.approx(width, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "omegam", "s8"),
    [
        ("fixed", (0.333, 0.056), (0.753, 0.015)),
        ("analytic", (0.308, 0.055), (0.755, 0.015)),
        ("sampled", (0.312, 0.057), (0.755, 0.015)),
    ],
)
def test_des_shear_posteriors_match_reference(shared, method, omegam, s8):
    info = read_example(f"desy1_shear_{method}", shared / "desy1_shear")
    info["sampler"] = {name: (options or {}) | {"seed": 1} for name, options in info["sampler"].items()}
    chain = cobaya.run(info, output=False)[1].samples(skip_samples=0.2, to_getdist=True)
    for name, (mean, width) in ("omegam", omegam), ("S8", s8):
        assert chain.mean(name) == pytest.approx(mean, abs=0.25 * width)
        assert chain.std(name) == pytest.approx(width, rel=0.15)
