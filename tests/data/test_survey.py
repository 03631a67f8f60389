import numpy as np
import pytest
from numpy.testing import assert_allclose

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.reader import read_tracer_kinds
from heft_likelihoods.data.surveys.description import read_survey

GALAXIES = {"kind": "galaxies", "nz": {"gaussian": {"mean": 0.6, "sigma": 0.1}}, "per_deg2": 311}
SHEAR = {"kind": "shear", "nz": {"smail": {"z0": 0.13, "alpha": 0.78}}, "per_arcmin2": 10, "sigma_e": 0.26}
KAPPA = {"kind": "cmb_lensing", "noise": 5e-8}


def build_description(tracers=None, bands=None, f_sky=0.4):
    tracers = tracers or {"g": GALAXIES, "s": SHEAR, "k": KAPPA}
    return {"survey": {"f_sky": f_sky, "bands": bands or {"edges": [2, 5, 9]}, "tracers": tracers}}


def test_noise_is_in_steradians():
    survey = read_survey(build_description())
    assert_allclose(survey.compute_noise("g", [10, 20]), 4 * np.pi / (311 * 41252.96), rtol=1e-6)
    assert_allclose(survey.compute_noise("s", [10]), 0.26**2 / 10 * 8.461595e-8, rtol=1e-6)


def test_mock_covariance_matches_monte_carlo():
    survey = read_survey(build_description(f_sky=1))
    factor = np.array([[3, 0, 0], [0.05, 0.03, 0], [0.1, 0.1, 0.1]]) * 1e-3
    signal = factor @ factor.T
    pairs, tracer_indices = [("k", "g"), ("g", "g"), ("s", "s"), ("s", "k")], {"g": 0, "s": 1, "k": 2}
    band_powers = [
        signal[tracer_indices[a], tracer_indices[b]] * np.ones(2)
        for a, b in (spectrum.tracers for spectrum in survey.spectra)
    ]
    mock = survey.build_mock(np.concatenate(band_powers), pairs)
    assert [spectrum.tracers for spectrum in mock.spectra] == pairs

    noise = np.diag([survey.compute_noise(name, 2) for name in tracer_indices])
    harmonic_coefficients = np.random.default_rng(0).multivariate_normal(
        np.zeros(3), signal + noise, size=(20_000, 9**2 - 2**2)
    )
    measured = [
        (modes[..., tracer_indices[a]] * modes[..., tracer_indices[b]]).mean(axis=1)
        - noise[tracer_indices[a], tracer_indices[b]]
        for a, b in pairs
        for modes in np.split(harmonic_coefficients, [5**2 - 2**2], axis=1)
    ]
    whitened = np.linalg.solve(np.linalg.cholesky(mock.covariance), np.array(measured) - mock.values[:, None])
    assert_allclose(whitened.mean(axis=1), 0, atol=0.03)
    assert_allclose(np.cov(whitened), np.eye(8), atol=0.04)
    half_sky_mock = read_survey(build_description(f_sky=0.5)).build_mock(np.concatenate(band_powers), pairs)
    assert_allclose(half_sky_mock.covariance, 2 * mock.covariance)


def test_windows_have_equal_weight_per_mode():
    log_spectrum = read_survey(build_description(bands={"min": 2, "max": 32, "count": 4})).spectra[0]
    assert log_spectrum.ell.tolist() == [2.5, 5.5, 11.5, 23.5]
    assert_allclose(log_spectrum.window[0], np.append([5 / 12, 7 / 12], np.zeros(28)))
    linear_bands = {"min": 25, "max": 125, "count": 2, "spacing": "linear"}
    linear_spectrum = read_survey(build_description(bands=linear_bands)).spectra[0]
    assert linear_spectrum.ell.tolist() == [49.5, 99.5]


@pytest.mark.parametrize(
    ("file", "z0", "alpha", "bins"),
    [
        ("lens_bins_y1", 0.26, 0.94, {"count": 5, "min": 0.2, "max": 1.2, "spacing": "linear", "sigma_z": 0.03}),
        ("lens_bins_y10", 0.28, 0.90, {"edges": np.linspace(0.2, 1.2, 11).tolist(), "sigma_z": 0.03}),
        ("source_bins_y1", 0.13, 0.78, {"count": 5, "sigma_z": 0.05}),
        ("source_bins_y10", 0.11, 0.68, {"count": 5, "sigma_z": 0.05}),
    ],
)
def test_bins_match_lsst_science_requirements(shared, file, z0, alpha, bins):
    z, *expected = np.loadtxt(shared / "survey_specs" / "lsst_srd" / f"srd_{file}.txt").T
    sample = GALAXIES | {"nz": {"smail": {"z0": z0, "alpha": alpha}, "zmax": 3.5}, "bins": bins}
    survey = read_survey(build_description({"g": sample}))
    for tracer, expected_nz in zip(survey.tracers.values(), expected, strict=True):
        actual_nz = np.interp(z, tracer.z, tracer.nz, left=0, right=0)
        assert_allclose(actual_nz * expected_nz.sum() / actual_nz.sum(), expected_nz, atol=2e-3 * expected_nz.max())


def test_ska2_bins_have_reference_edges_and_equal_counts(shared):
    edges = np.load(shared / "ska2" / "camb_exact_bins2to15.npz")["edges"]
    nz, bins = {"smail": {"z0": 1 / 5.424, "alpha": 1, "power": 1.736}}, {"count": 15, "min": 0.001, "max": 1.04}
    sample = {"kind": "galaxies", "nz": nz, "per_deg2": 32458, "bins": bins}
    sharp_survey = read_survey(build_description({"g": sample}))
    assert_allclose(
        [tracer.z[[0, -1]] for tracer in sharp_survey.tracers.values()], np.c_[edges[:-1], edges[1:]], atol=2e-4
    )
    smoothed_survey = read_survey(build_description({"g": sample | {"bins": bins | {"smoothing": 0.005}}}))
    z = np.linspace(0.001, 1.04, 1000)
    density_per_bin = np.trapezoid(10**6.319 * z**1.736 * np.exp(-5.424 * z), z) / 15 * (180 / np.pi) ** 2
    for survey in sharp_survey, smoothed_survey:
        assert_allclose([survey.compute_noise(f"g{i}", 10) for i in range(15)], 1 / density_per_bin, rtol=2e-3)


def test_tabulated_distributions_and_noise(tmp_path):
    np.savetxt(tmp_path / "nz.txt", [[0, 9, 0], [1, 9, 2]])
    np.savetxt(tmp_path / "noise.txt", [[8, 0, 4], [2, 0, 1]])
    galaxies = GALAXIES | {"nz": str(tmp_path / "nz.txt"), "column": 2}
    tracers = {
        "unbinned": galaxies,
        "binned": galaxies | {"bins": {"edges": [0, 0.5, 1]}, "samples": 40},
        "k": KAPPA | {"noise": {"file": str(tmp_path / "noise.txt"), "column": 2}},
    }
    survey = read_survey(build_description(tracers))
    assert (survey.tracers["unbinned"].nz.tolist(), len(survey.tracers["binned1"].z)) == ([0, 2], 40)
    assert_allclose(
        [survey.compute_noise("unbinned", 2) / survey.compute_noise(f"binned{i}", 2) for i in (0, 1)],
        [0.25, 0.75],
        rtol=1e-3,
    )
    assert survey.compute_noise("k", [2, 5]).tolist() == [1, 2.5]
    with pytest.raises(InputError, match="tabulated from ell = 2 to 8"):
        survey.compute_noise("k", [9])


def test_survey_tracer_kinds():
    assert read_tracer_kinds(build_description(), {"s": None, "g": "galaxies"}) == {"g": "galaxies", "k": "cmb_lensing"}
    with pytest.raises(InputError, match="kind=shear contradicts kind=galaxies"):
        read_tracer_kinds(build_description(), {"g": "shear"})


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        (build_description(f_sky=40), "data.survey.f_sky: should be less than or equal to 1; found 40"),
        (build_description({"g": GALAXIES | {"per_arcmin2": 1}}), "either as `per_arcmin2` or"),
        (build_description({"g": GALAXIES | {"sigma_e": 0.3}}), "`sigma_e` does not apply"),
        (build_description({"s": SHEAR | {"sigma_e": None}}), "requires `sigma_e`"),
        (build_description({"g": GALAXIES | {"nz": {"gauss": {}}}}), "tracers.g.nz: .*Did you mean 'gaussian'"),
        (build_description({"g": GALAXIES | {"nz": {"smail": {"z0": 1}}}}), "nz.smail: 'alpha' is required"),
        (build_description({"g": GALAXIES | {"nz": {}}}), "either `gaussian` or `smail`"),
        (build_description({"g": GALAXIES | {"bins": {"edges": [2, 3]}}}), "no galaxies between z = 2 and 3"),
        (build_description({"g": GALAXIES | {"bins": {"edges": [1, 0.5]}}}), "edges must increase"),
        (build_description({"g": GALAXIES | {"bins": {"edges": [0, 1], "count": 2}}}), "either `edges`, or `count`"),
        (build_description({"g": GALAXIES | {"bins": {"count": 2}}, "g1": KAPPA}), "two tracers are named 'g1'"),
        (build_description(bands={"min": 2, "max": 20, "count": 30}), "contains no multipole"),
        (build_description(bands={"min": 2, "max": 1e9, "count": 30}), "limit of 100,000"),
        (build_description(bands={"min": 2, "max": 1e5, "count": 10_000, "spacing": "linear"}), "exceed the limit"),
        (build_description(bands={"min": 2, "count": 30}), "either `edges`, or"),
        (build_description({f"k{i}": KAPPA for i in range(201)}), "limit of 200"),
    ],
)
def test_invalid_descriptions_are_rejected(description, cause):
    with pytest.raises(InputError, match=cause):
        read_survey(description)


def test_point_limit_applies_to_selected_pairs():
    survey = read_survey(build_description({f"k{i}": KAPPA for i in range(200)}))
    signal = np.ones(2 * len(survey.spectra))
    assert survey.build_mock(signal, [("k7", "k3")]).covariance.shape == (2, 2)
    with pytest.raises(InputError, match="40,200 data points"):
        survey.build_mock(signal, [spectrum.tracers for spectrum in survey.spectra])
