"""Unusual and invalid inputs, from a user's files to the likelihood. `tests/data` tests the readers alone."""

import re
from typing import NamedTuple

import numpy as np
import pytest
import sacc
from cli_support import build_file_run, run_failing_command, write_run
from numpy.testing import assert_allclose
from runs import COSMOLOGY, KAPPA, LENS, NO_ASTROPHYSICS, SOURCE, build_survey_run, build_uniform_param
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import RectBivariateSpline

from heft_likelihoods import InputError, load_emulator, load_likelihood
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.workflows.predict.prediction import predict_dataset

LINEAR_THEORY = {"heft_likelihoods.HEFT": {"nonlinear": False}}
MASSLESS_COSMOLOGY = COSMOLOGY | {"mnu": 0.0}
ELL = np.array([30.0, 100.0, 300.0])
WINDOW_ELL = np.arange(0, 401)
Z, NZ = np.array([0.3, 0.45, 0.6, 0.9]), np.array([0.0, 3.0, 2.0, 0.0])


def compute_brute_force_spectrum(z_table, nz_table, ell, is_shear=False):
    """Return the linear Limber auto-spectrum of a tracer with unit bias, on 6,000 steps in z."""
    z = max(z_table) * np.linspace(0, 1, 6001)[1:] ** 2
    omega_m = (COSMOLOGY["ombh2"] + COSMOLOGY["omch2"]) / (COSMOLOGY["H0"] / 100) ** 2
    hubble = np.sqrt(omega_m * (1 + z) ** 3 + 9.3e-5 * ((1 + z) ** 4 - 1) + 1 - omega_m) / 2997.92458
    chi = z[0] / hubble[0] + cumulative_trapezoid(1 / hubble, z, initial=0)
    counts = np.interp(z, z_table, nz_table, left=0, right=0)
    kernel = counts * hubble / np.trapezoid(counts, z)
    if is_shear:
        kernel_integral, inverse_distance_integral = (
            cumulative_trapezoid(integrand[::-1], -chi[::-1], initial=0)[::-1] for integrand in (kernel, kernel / chi)
        )
        kernel = 1.5 * omega_m / 2997.92458**2 * (1 + z) * chi * (kernel_integral - chi * inverse_distance_integral)
    nodes, k = np.expm1(np.linspace(0, 2, 40)), np.geomspace(1e-4, 100, 600)
    table = RectBivariateSpline(
        nodes, np.log(k), np.log(load_emulator().linear_spectra(MASSLESS_COSMOLOGY, nodes, k)[0])
    )
    limber_k = (ell[:, None] + 0.5) / chi
    power = np.exp(table.ev(z, np.log(limber_k.clip(1e-4, 100)))) * np.minimum(1, 100 / limber_k) ** 3
    spin_factor = (ell + 2) * (ell + 1) * ell * (ell - 1) / (ell + 0.5) ** 4 if is_shear else 1
    return spin_factor * np.trapezoid(kernel**2 * power / chi**2, chi)


def build_distributions():
    rng, z, extended_z = np.random.default_rng(4), np.linspace(0, 1.5, 61), np.linspace(0, 6, 100)
    uneven_z = np.sort(np.append(Z, rng.uniform(0.3, 0.9, 9)))
    return {
        "one sample": (z, 1.0 * (np.arange(61) == 20)),
        "coarse-histogram": (Z, np.array([1.0, 4.0, 3.0, 2.0])),
        "noisy.negative": (z, np.exp(-(((z - 0.7) / 0.15) ** 2)) + 0.03 * rng.normal(size=61) * (z > 0.2)),
        "unnormalised": (Z, 1e9 * NZ),
        "uneven": (uneven_z, np.interp(uneven_z, Z, NZ)),
        "descending": (Z[::-1], NZ[::-1]),
        "big endian": (Z.astype(">f4"), NZ.astype(">f4")),
        "from zero": (z, z**2 * np.exp(-z / 0.1)),
        "low source": (z[:12], z[:12] * np.exp(-((z[:12] / 0.1) ** 2))),
        "tail source": (extended_z, extended_z**2 * np.exp(-extended_z / 0.2) + 1e-3 * (extended_z > 1)),
    }


def build_windows():
    top_hats = np.array([(low <= WINDOW_ELL) & (high > WINDOW_ELL) for low, high in [(20, 40), (90, 110), (110, 400)]])
    means = top_hats / top_hats.sum(axis=1, keepdims=True)
    return {"sum08": 0.8 * means, "tails": means + 1e-300, "from2": means, "tophat": means, "namaster": means - 1e-5}


def compute_gaussian_beam(ell):
    return np.exp(-((ell / 400) ** 2))


@pytest.fixture(scope="module")
def predict_edge_cases(tmp_path_factory):
    """A function that predicts, by pair, the band powers of a file with every kind of n(z), window and instrument."""
    directory, sacc_file = tmp_path_factory.mktemp("edge_cases"), sacc.Sacc()
    np.savetxt(directory / "smooth.txt", np.column_stack([WINDOW_ELL, compute_gaussian_beam(WINDOW_ELL)]))

    def add_auto_spectrum(name, table=(Z, NZ), window=None):
        sacc_file.add_tracer("NZ", name, *table)
        sacc_file.add_ell_cl("cl_ee" if "source" in name else "cl_00", name, name, ELL, np.zeros(3), window=window)

    for name, table in build_distributions().items():
        add_auto_spectrum(name, table)
    for name, weights in build_windows().items():
        start = 2 if name == "from2" else 0
        top_hats = [sacc.TopHatWindow(*edges) for edges in [(20, 40), (90, 110), (110, 400)]]
        add_auto_spectrum(
            name, window=top_hats if name == "tophat" else sacc.BandpowerWindow(WINDOW_ELL[start:], weights.T[start:])
        )
    for name in "plain", "beam", "pixels", "transfer":
        add_auto_spectrum(name)
    sacc_file.add_ell_cl("cl_00", "plain", "beam", ELL, np.zeros(3))
    for name in "convolved", "deconvolved":
        sacc_file.add_tracer("Map", name, 0, WINDOW_ELL, compute_gaussian_beam(WINDOW_ELL), quantity="cmb_convergence")
        sacc_file.add_ell_cl("cl_00", "plain", name, ELL, np.zeros(3))
    sacc_file.add_covariance(np.ones(len(sacc_file)))
    sacc_file.save_fits(str(directory / "data.sacc"))

    galaxies = [name for name in sacc_file.tracers if "source" not in name and name not in ("convolved", "deconvolved")]
    tracers = {name: {"bias": "linear"} for name in galaxies}
    tracers |= {"convolved": {"beam": True}, "deconvolved": {"beam": False}}
    tracers["beam"]["beam"], tracers["pixels"]["nside"] = str(directory / "smooth.txt"), 128
    spectra = {pair: {"tracers": list(map(str, pair))} for pair in sacc_file.get_tracer_combinations()}
    spectra["transfer", "transfer"]["transfer"] = str(directory / "smooth.txt")
    spectra["namaster", "namaster"]["ell"] = [100, 300]
    run = build_file_run(
        directory / "data.sacc",
        MASSLESS_COSMOLOGY | NO_ASTROPHYSICS,
        LINEAR_THEORY,
        tracers=tracers,
        spectra=list(spectra.values()),
        marginalise={"sn_plain_beam": {"loc": 0, "scale": 1e-6}},
    )
    likelihood = load_likelihood(run)
    (data,) = likelihood.data.values()

    def predict_by_pair(**params):
        values = likelihood.predict(params)
        return {spectrum.tracers: values[rows] for spectrum, rows in zip(data.spectra, data.slices, strict=True)}

    return predict_by_pair


@pytest.mark.parametrize("name", build_distributions())
def test_redshift_distribution_matches_brute_force(predict_edge_cases, name):
    z, nz = (np.asarray(column, dtype=float) for column in build_distributions()[name])
    expected = compute_brute_force_spectrum(np.sort(z), nz[np.argsort(z)], ELL, is_shear="source" in name)
    assert_allclose(predict_edge_cases()[name, name], expected, rtol=2e-3)


@pytest.mark.parametrize("name", build_windows())
def test_windows_match_brute_force(predict_edge_cases, name):
    expected = build_windows()[name] @ compute_brute_force_spectrum(Z, NZ, WINDOW_ELL.astype(float))
    assert_allclose(predict_edge_cases()[name, name], expected[1:] if name == "namaster" else expected, rtol=2e-3)


def test_beams_pixel_windows_and_transfer_multiply_signal(predict_edge_cases):
    spectra = predict_edge_cases()
    plain = spectra["plain", "plain"]
    assert_allclose(spectra["beam", "beam"], compute_gaussian_beam(ELL) ** 2 * plain, rtol=1e-6)
    assert_allclose(spectra["plain", "beam"], compute_gaussian_beam(ELL) * plain, rtol=1e-6)
    assert_allclose(spectra["transfer", "transfer"], compute_gaussian_beam(ELL) * plain, rtol=1e-6)
    assert_allclose(
        spectra["plain", "convolved"], compute_gaussian_beam(ELL) * spectra["plain", "deconvolved"], rtol=1e-6
    )
    healpix = np.array([0.97161, 0.76883])  # from HEALPix's table for nside 128, at ℓ = 100 and 300
    assert_allclose((spectra["pixels", "pixels"] / plain)[1:] ** 0.5, healpix, rtol=1e-3)


def test_shot_noise_is_windowed_without_beam(predict_edge_cases):
    noise = {f"sn_{name}": 1e-6 for name in ("beam", "pixels", "sum08")} | {"sn_plain_beam": 3e-7}
    noise_by_pair = {pair: values - predict_edge_cases()[pair] for pair, values in predict_edge_cases(**noise).items()}
    expected = {("beam",) * 2: 1e-6, ("pixels",) * 2: 1e-6, ("sum08",) * 2: 0.8e-6, ("plain", "beam"): 3e-7}
    for pair, values in noise_by_pair.items():
        assert_allclose(values, expected.get(pair, 0), rtol=1e-9, atol=1e-20, err_msg=str(pair))


def test_tracer_names_are_sanitised_in_parameter_names(predict_edge_cases):
    doubled = predict_edge_cases(b_one_sample=2.0, b_coarse_histogram=2.0, b_noisy_negative=2.0)
    for name in "one sample", "coarse-histogram", "noisy.negative":
        assert_allclose(doubled[name, name], 4 * predict_edge_cases()[name, name], rtol=1e-6)


def compute_shuffled_loglike(path, seed=None, mock_count=None):
    """Return ln L of fixed data on 11 tracers. `seed` shuffles their order, and rescales their units and n(z)."""
    data_rng, rng = np.random.default_rng(0), np.random.default_rng(seed)
    rows = [
        (a, b, band) for a, b in [*((i, i) for i in range(11)), (0, 1), (10, 1), (2, 9), (1, 3)] for band in range(3)
    ]
    sigma = np.array([3e-10 if a % 2 and b % 2 else 1e-7 for a, b, _ in rows])
    root = sigma[:, None] * (np.eye(len(rows)) + 0.1 * data_rng.normal(size=(len(rows),) * 2))
    values = sigma * (5 + data_rng.normal(size=len(rows)))
    units = np.ones(len(rows)) if seed is None else 10 ** rng.uniform(-5, 5, len(rows))

    def shuffle_items(items):
        return items if seed is None else [items[i] for i in rng.permutation(len(items))]

    sacc_file, order = sacc.Sacc(), shuffle_items(list(range(len(rows))))
    for index in shuffle_items(list(range(11))):
        sacc_file.add_tracer("NZ", str(index), Z + 0.03 * index, NZ * (1 if seed is None else 10 ** rng.uniform(-9, 9)))
    for row in order:
        pair, band = shuffle_items(rows[row][:2]), rows[row][2]
        window = sacc.BandpowerWindow(WINDOW_ELL, units[row] * build_windows()["from2"].T)
        spins = "".join("0e"[index % 2] for index in pair)
        value = units[row] * values[row]
        sacc_file.add_data_point(
            f"cl_{spins}", tuple(map(str, pair)), value, ell=ELL[band], window=window, window_ind=band
        )
    scaled = (units[:, None] * root)[order]
    sacc_file.add_covariance(
        scaled @ scaled.T * (1 if mock_count is None else (mock_count - len(rows) - 2) / (mock_count - 1))
    )
    sacc_file.save_fits(str(path))
    spectra = shuffle_items([{"tracers": list(map(str, shuffle_items(row[:2])))} for row in rows[::3]])
    biases = {f"b1_{index}": 0.1 * index for index in range(0, 11, 2)}
    return load_likelihood(build_file_run(path, biases, spectra=spectra, n_mocks=mock_count)).loglike({})


@pytest.fixture(scope="module")
def ordered_loglike(tmp_path_factory):
    return compute_shuffled_loglike(tmp_path_factory.mktemp("ordered") / "data.sacc")


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 4))])
def test_loglike_is_invariant_to_order_units_and_hartlap_factor(ordered_loglike, tmp_path, seed):
    assert ordered_loglike < -100
    assert_allclose(compute_shuffled_loglike(tmp_path / "data.sacc", seed, mock_count=100), ordered_loglike, rtol=1e-6)


ALL_PARAMS = {
    **COSMOLOGY,
    **{"w": -1.0, "wa": 0.0, "fNL": 20.0, "bk2_matter": 0.3, "R_matter": 2.0, "A_IA": 0.5, "eta_IA": 0.5},
    **{"b1_g": 1.0, "b2_g": 0.3, "bs_g": 0.2, "bk2_g": 0.3, "bk2x_g": 0.3, "sn_g": 1e-6, "smag_g": 0.8, "p_g": 1.0},
    **{"dz_g": 0.0, "wz_g": 1.0, "dz_s": 0.0, "wz_s": 1.0, "m_s": 0.0},
}


@pytest.fixture(scope="module")
def full_likelihood():
    return load_likelihood(build_survey_run({"g": LENS, "s": SOURCE, "kappa": KAPPA}, ALL_PARAMS))


@pytest.mark.parametrize("name", ALL_PARAMS)
def test_every_parameter_changes_prediction(full_likelihood, name):
    perturbed = full_likelihood.predict({name: ALL_PARAMS[name] * 1.03 or 0.03})
    assert abs(perturbed / full_likelihood.predict({}) - 1).max() > 2e-5


@pytest.mark.parametrize(
    "invalid_point", [{"H0": 200.0}, {"omch2": -0.1}, {"As": 0.0}, {"w": -0.2, "wa": 0.3}, {"wz_g": 0.0}]
)
def test_rejected_point_does_not_affect_later_evaluations(full_likelihood, invalid_point):
    first, rejected, third = (full_likelihood.loglike(point) for point in ({"b1_g": 1.1}, invalid_point, {"b1_g": 1.1}))
    assert first == third > -np.inf
    assert rejected == -np.inf


@pytest.mark.parametrize("theory", ["Halofit", pytest.param("Boltzmann", marks=pytest.mark.slow)])
def test_theories_agree_at_extreme_h_with_massless_neutrinos(theory):
    def predict_data(name):
        params = NO_ASTROPHYSICS | {"H0": build_uniform_param(54, 82, 67), "mnu": 0.0, "smag_g": 0.4, "b_g": 1.0}
        run = build_survey_run({"g": LENS, "s": SOURCE}, params, name, tracers={"g": {"bias": "linear"}})
        run["theory"] = {f"heft_likelihoods.{name}": {"nonlinear": False}}
        if name != "Boltzmann":
            likelihood = load_likelihood(run)
            return [likelihood.predict({"H0": H0}) for H0 in (55.0, 82.0)]
        run["theory"]["camb"] = None
        return [predict_dataset(open_model(run | {"params": run["params"] | {"H0": H0}})).values for H0 in (55.0, 82.0)]

    # Eisenstein & Hu's transfer function has errors of up to 5%; a wrong power of h would give 20% or more.
    assert_allclose(predict_data(theory), predict_data("HEFT"), rtol={"Halofit": 0.05, "Boltzmann": 3e-3}[theory])


def write_small_sacc(path, names=("g", "kappa"), covariance=None, beam=1.0, values=1e-6):
    sacc_file = sacc.Sacc()
    sacc_file.add_tracer("Map", names[-1], 0, ELL, np.full(3, beam), quantity="cmb_convergence")
    for name in names[:-1]:
        sacc_file.add_tracer("NZ", name, Z, NZ)
        for other in name, names[-1]:
            sacc_file.add_ell_cl("cl_00", name, other, ELL, np.ones(3) * values)
    sacc_file.add_covariance(1e-14 * (np.eye(len(sacc_file)) if covariance is None else covariance))
    sacc_file.save_fits(str(path))
    return path


def build_covariance(*entries):
    """Return the 6 × 6 identity, with each (row, column, value) of `entries` set."""
    covariance = np.eye(6)
    for row, column, value in entries:
        covariance[row, column] = value
    return covariance


GALAXY_AUTO_ENTRY = {"tracers": ["g", "g"]}


class InvalidInput(NamedTuple):
    """The arguments of `write_small_sacc`, the run's options, and the expected error message."""

    contents: dict
    options: dict
    message: str


INVALID_INPUTS = {
    "absent tracer": InvalidInput(
        {}, {"spectra": [{"tracers": ["g", "kapa"]}]}, "no tracer named 'kapa'. Valid names: kappa, g"
    ),
    "absent spectrum": InvalidInput({}, {"spectra": [{"tracers": ["kappa"] * 2}]}, "It has: g x g, g x kappa"),
    "empty cut": InvalidInput(
        {}, {"spectra": [GALAXY_AUTO_ENTRY | {"ell": [400, 500]}]}, "every data point of g x g, whose range is 30 to"
    ),
    "asymmetric": InvalidInput(
        {"covariance": build_covariance((0, 1, 0.5))}, {}, "data.sacc: the covariance is not symmetric"
    ),
    "indefinite": InvalidInput(
        {"covariance": build_covariance((0, 1, 2), (1, 0, 2))}, {}, "not positive definite after cuts"
    ),
    "NaN covariance": InvalidInput(
        {"covariance": build_covariance((4, 4, np.nan))}, {}, "covariance contains NaN .* g x kappa at ell = 100"
    ),
    "NaN value": InvalidInput({"values": [1, np.nan, 1]}, {}, "data vector contains NaN .* g x g at ell = 100"),
    "colliding names": InvalidInput({"names": ["a.1", "a-1", "kappa"]}, {}, "would share the suffix _a_1"),
    "reserved name": InvalidInput({"names": ["matter", "kappa"]}, {}, "would share the suffix _matter"),
    "option": InvalidInput({}, {"marginalize": {}}, "marginalise"),
    "nested option": InvalidInput({}, {"tracers": {"g": {"kmx": 0.3}}}, "Did you mean 'kmax'"),
    "parameter": InvalidInput({}, {"params": {"b1_gg": 1}}, "Did you mean 'b1_g'"),
    "cosmological parameter": InvalidInput({}, {"params": {"mnuu": 0.1}}, "Did you mean 'mnu'"),
    "marginalised parameter": InvalidInput({}, {"marginalise": {"dz_h": {"scale": 0.1}}}, "Did you mean 'dz_g'"),
    "beam without option": InvalidInput({"beam": 0.9}, {}, "kappa has a beam that differs from 1.* `beam: true`"),
    "absent beam": InvalidInput({}, {"tracers": {"kappa": {"beam": True}}}, "stores no beam"),
    "absent transfer": InvalidInput(
        {}, {"spectra": [GALAXY_AUTO_ENTRY | {"transfer": "absent.txt"}]}, "absent.txt: No such file"
    ),
    "few mocks": InvalidInput({}, {"n_mocks": 8}, "too small for 6 data points"),
    "absent data": InvalidInput({}, {"data": "absent.sacc"}, "absent.sacc: No such file"),
    "prior outside bounds": InvalidInput(
        {}, {"params": {"H0": build_uniform_param(40, 90, 67)}}, "prior on H0 lies outside"
    ),
    "many tracers": InvalidInput({"names": [*map(str, range(201)), "kappa"]}, {}, "exceed the limit of 200"),
}


@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_gives_one_line_error(tmp_path, case):
    contents, options, message = INVALID_INPUTS[case]
    options = {"data": write_small_sacc(tmp_path / "data.sacc", **contents)} | options
    run = write_run(tmp_path / "run.yaml", build_file_run(**options))
    assert re.search(message, run_failing_command(tmp_path, "predict", run, "-o", tmp_path / "out.sacc"))


@pytest.mark.parametrize("command", [["predict"], ["fit"], ["blind", "--passphrase-file", "-"]])
@pytest.mark.parametrize(
    "text", [None, b"", b"likelihood: [", b"- 1", b"\xff\xfe", b"likelihood: {heft_likelihoods.Angular: }"]
)
def test_invalid_run_file_is_rejected(tmp_path, command, text):
    if text is not None:
        (tmp_path / "run.yaml").write_bytes(text)
    line = run_failing_command(tmp_path, *command, tmp_path / "run.yaml", "-o", tmp_path / "out", stdin_text="secret")
    assert "run.yaml" in line or "Angular" in line


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cosmosis_forecast_fid.sacc", "no data points"),
        ("firecrown_sacc_data.hdf5", "real-space"),
        ("sacc_old_qp_sacc.fits", "pip install qp-prob"),
        ("sacc_dummy_v2.1.2.hdf5", "'map'"),
    ],
)
def test_unsupported_sacc_file_is_rejected(shared, tmp_path, name, cause):
    path = shared / "sacc_files" / name
    run = write_run(tmp_path / "run.yaml", build_file_run(path))
    assert cause in run_failing_command(tmp_path, "predict", run, "-o", tmp_path / "out.sacc")
    assert cause in run_failing_command(tmp_path, "init", path, "-o", tmp_path / "first.yaml")


def build_two_instance_run(first, second, params=()):
    run = build_file_run(None, params)
    (options,) = run["likelihood"].values()
    options["class"] = "heft_likelihoods.AngularSpectra"
    return run | {"likelihood": {"first": options | first, "second": options | second}}


def test_cut_invalid_entries_are_ignored_and_instances_are_independent(tmp_path):
    invalid_path = write_small_sacc(
        tmp_path / "faulty.sacc", covariance=build_covariance((0, 1, 2), (1, 0, 2), (3, 3, np.nan))
    )
    valid_path = write_small_sacc(tmp_path / "clean.sacc", names=["h", "kappa"])
    first, second = (
        {"data": str(path), "spectra": [{"tracers": [name, other], "ell": [50, None]} for other in (name, "kappa")]}
        for path, name in [(invalid_path, "g"), (valid_path, "h")]
    )
    model = open_model(build_two_instance_run(first, second))
    point = dict(read_parameters(model).reference)
    original, changed = (model.loglikes(point | change, return_derived=False) for change in ({}, {"b1_h": 0.5}))
    assert original[0] == pytest.approx(original[1], rel=1e-9)
    assert changed[0] == original[0] > -np.inf
    assert changed[1] != original[1]


@pytest.mark.parametrize(("pair", "shared_item"), [(["g", "g"], "g x g"), (["kappa", "g"], "bk2_g")])
def test_instances_sharing_spectrum_or_marginalised_parameter_are_rejected(tmp_path, pair, shared_item):
    data = {"data": str(write_small_sacc(tmp_path / "data.sacc"))}
    with pytest.raises(InputError, match=f"second and first share .*{shared_item}") as error_info:
        load_likelihood(
            build_two_instance_run(data | {"spectra": [GALAXY_AUTO_ENTRY]}, data | {"spectra": [{"tracers": pair}]})
        )
    assert "Use one instance" in str(error_info.value)
