import logging
from itertools import combinations_with_replacement

import h5py
import numpy as np
import pipelines
import pytest
import sacc
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import block_diag

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.reader import read_dataset, read_tracer_kinds
from heft_likelihoods.data.sacc.writer import write_sacc

Z, NZ, ELL = np.array([0, 0.5, 1]), np.array([0, 1.0, 0]), np.array([10.0, 30.0])


def build_sacc(spectra=(("cl_00", "g", "g"),), **quantities):
    """Return a file without a covariance. Tracers are generic unless given; those named k… are maps."""
    file = sacc.Sacc()
    for name in dict.fromkeys([*quantities, *(name for _, *pair in spectra for name in pair)]):
        tracer_type, arguments = ("Map", (0, ELL, np.ones(2))) if name.startswith("k") else ("NZ", (Z, NZ))
        file.add_tracer(tracer_type, name, *arguments, quantity=quantities.get(name, "generic"))
    for data_type, a, b in spectra:
        file.add_ell_cl(data_type, a, b, ELL, len(file) + np.arange(2.0))
    return file


@pytest.fixture
def sacc_writer(tmp_path):
    def write_file(file):
        if file.covariance is None:
            file.add_covariance(1.0 + np.arange(len(file)))
        path = str(tmp_path / f"{len(list(tmp_path.iterdir()))}.sacc")
        file.save_fits(path)
        return path

    return write_file


def apply_window(spectrum):
    return spectrum.window @ (1 + spectrum.window_ell) ** -2.0


def test_chi2_is_invariant_under_row_and_tracer_order(sacc_writer):
    rng = np.random.default_rng(0)
    names = [str(i) for i in range(11)]
    spin = {name: "e" if int(name) % 2 else "0" for name in names}
    window = sacc.BandpowerWindow(np.arange(2, 50), rng.uniform(size=(48, 2)) / 30)
    rows = [(*pair, band) for pair in combinations_with_replacement(names, 2) for band in range(2)]
    values, factor = rng.normal(size=len(rows)), rng.normal(size=(len(rows), 2 * len(rows)))
    theory = [(1 + int(a)) * (1 + int(b)) * window.weight[:, i] @ (1 + window.values) ** -2.0 for a, b, i in rows]
    expected = (values - theory) @ np.linalg.solve(factor @ factor.T, values - theory)

    file, order = build_sacc((), **dict.fromkeys(sorted(names), "generic")), rng.permutation(len(rows))
    for row in order:
        a, b = map(str, rng.permutation(rows[row][:2]))
        band = rows[row][2]
        file.add_data_point(
            f"cl_{spin[a]}{spin[b]}", (a, b), values[row], ell=ELL[band], window=window, window_ind=band
        )
    file.add_covariance(factor[order] @ factor[order].T)
    data = read_dataset(sacc_writer(file), {})
    predictions = [
        (1 + int(spectrum.tracers[0])) * (1 + int(spectrum.tracers[1])) * apply_window(spectrum)
        for spectrum in data.spectra
    ]
    residual = data.values - np.concatenate(predictions)
    assert_allclose(residual @ np.linalg.solve(data.covariance, residual), expected, rtol=1e-10)
    assert all((spectrum.ell == ELL).all() for spectrum in data.spectra)
    assert [data.tracers[name].kind == "shear" for name in names] == [spin[name] == "e" for name in names]


def test_block_covariance_follows_interleaved_descending_rows(sacc_writer):
    file = build_sacc((), g="galaxy_density", h="galaxy_density")
    for value, (name, ell) in enumerate([("g", 30), ("h", 30), ("g", 10), ("h", 10)]):
        file.add_ell_cl("cl_00", name, name, ell, value)
    blocks = [np.array([[1, 0.1], [0.1, 2]]), np.array([[3, 0.2], [0.2, 4]])]
    file.add_covariance(blocks)
    data = read_dataset(sacc_writer(file), {})
    assert data.values.tolist() == [2, 0, 3, 1]
    assert_array_equal(data.covariance, block_diag(*blocks)[[2, 0, 3, 1]][:, [2, 0, 3, 1]])


def test_window_types_give_expected_mean_ell(sacc_writer):
    file = build_sacc((), g="galaxy_density")
    windows = [
        sacc.TopHatWindow(2, 5),
        sacc.LogTopHatWindow(4.5, 7),
        sacc.TopHatWindow(7.2, 7.8),
        sacc.Window([12, 10, 11], [0.2, 0.6, 1e-300]),
        None,
    ]
    for ell, window in zip([3, 5.5, 7.5, 11, 20.5], windows, strict=True):
        file.add_ell_cl("cl_00", "g", "g", ell, 1.0, window=window)
    (spectrum,) = read_dataset(sacc_writer(file), {}).spectra
    assert_allclose(spectrum.window @ spectrum.window_ell, [3, 2 / (1 / 5 + 1 / 6), 7.5, 8.4, 20.5])


def test_unsupported_statistics_are_logged_once_and_read_is_cached(sacc_writer, caplog):
    spectra = [("cl_bb", "s", "s"), ("cl_ee", "s", "s"), ("cl_eb", "s", "s"), ("cl_0e", "ky", "s")]
    path = sacc_writer(build_sacc(spectra, ky="cmb_tSZ"))
    with caplog.at_level(logging.INFO):
        data = read_dataset(path, {})
        assert read_dataset(path, {}) is data
    assert (data.values.tolist(), data.covariance.diagonal().tolist()) == ([2, 3], [3, 4])
    assert caplog.messages == [f"{path}: excluded 6 of 8 data points: cl_bb, cl_eb, cl_0e (tracers ky)."]


def test_transposed_pair_is_deduplicated_only_if_equal(sacc_writer):
    file = build_sacc([("cl_0e", "g", "s"), ("cl_e0", "s", "g")])
    with pytest.raises(InputError, match="g x s has two different bands"):
        read_dataset(sacc_writer(file), {})
    file.mean = [5.0, 6, 5, 6]
    assert read_dataset(sacc_writer(file), {}).values.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("spectra", "user_kinds", "expected"),
    [
        ([("galaxy_shearDensity_cl_e", "a", "b")], {}, {"a": "shear", "b": "galaxies"}),
        ([("galaxy_shearDensity_cl_e", "a", "b"), ("cl_00", "a", "a")], {}, {"a": "galaxies", "b": "shear"}),
        ([("cmbGalaxy_convergenceShear_cl_e", "a", "k")], {}, {"a": "shear", "k": "cmb_lensing"}),
        ([("cl_00", "a", "k")], {"k": "cmb_lensing"}, {"a": "galaxies", "k": "cmb_lensing"}),
        ([("galaxy_density_cl", "a", "b")], {"b": "cmb_lensing"}, {"a": "galaxies", "b": "cmb_lensing"}),
        ([("cl_00", "a", "a"), ("cl_00", "a", "k")], {"k": None}, {"a": "galaxies"}),
        ([("cl_00", "a", "a"), ("cl_ee", "a", "a")], {"a": "shear"}, {"a": "shear"}),
        ([("cl_00", "a", "a"), ("cl_00", "a", "k")], {}, "kind of tracer 'k' is required"),
        ([("cl_00", "a", "a"), ("cl_ee", "a", "a")], {}, "both as galaxies and as shear"),
        ([("cl_00", "a", "a")], {"a": "shear"}, "can't be of kind shear, since its data are cl_00"),
        ([("cl_00", "a", "k")], {"k": "galaxies"}, "no n.z. for it"),
        ([("cl_00", "a", "a")], {"b": "shear"}, "no tracer named 'b'. Valid names: a"),
        ([("cl_bb", "a", "a")], {}, "no angular power spectrum .* cl_bb"),
    ],
)
def test_kinds_are_inferred_from_data_types(sacc_writer, spectra, user_kinds, expected):
    path = sacc_writer(build_sacc(spectra))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_tracer_kinds(path, user_kinds)
    else:
        assert read_tracer_kinds(path, user_kinds) == expected


def build_sacc_with_uncertainties():
    """Return a file with every type of n(z) uncertainty, each also covering an unused tracer, and their roots."""
    file = build_sacc([("cl_ee", "a", "b")], unused="galaxy_shear")
    file.add_tracer("NZ", "b", Z[::-1], NZ)
    rng, names = np.random.default_rng(3), ["b", "unused", "a"]
    shift = np.tril(rng.normal(size=(3, 3)))
    shift_stretch = np.tril(rng.normal(size=(6, 6)))
    linear = rng.random((9, 2))
    file.add_tracer_uncertainty_object(sacc.NZShiftUncertainty("s", names, [0.1, 0.2, 0.3], shift))
    file.add_tracer_uncertainty_object(
        sacc.NZShiftStretchUncertainty("t", names, [0, 1.1, 0, 1, 0.02, 0.9], shift_stretch)
    )
    file.add_tracer_uncertainty_object(sacc.NZLinearUncertainty("u", names, linear))
    return file, [shift[[0, 2]], shift_stretch[[0, 4]], shift_stretch[[1, 5]], linear[[2, 1, 0, 6, 7, 8]]]


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_stored_uncertainties_become_priors(sacc_writer, tmp_path, is_rewritten):
    file, roots = build_sacc_with_uncertainties()
    data = read_dataset(sacc_writer(file), {})
    if is_rewritten:
        write_sacc(data, tmp_path / "rewritten.sacc")
        data = read_dataset(tmp_path / "rewritten.sacc", {})
    assert [(prior.quantity, prior.correlation_group) for prior in data.priors] == [
        ("dz", None),
        ("dz", "t"),
        ("wz", "t"),
        ("nz", None),
    ]
    for prior, root, mean in zip(data.priors, roots, [[0.1, 0.3], [0, 0.02], [0.1, -0.1], np.zeros(6)], strict=True):
        assert prior.tracers == ("b", "a")
        assert_allclose(prior.mean, mean)
        assert_allclose(prior.root @ prior.root.T, root @ root.T)
    assert_allclose(data.priors[1].root @ data.priors[2].root.T, roots[1] @ roots[2].T)


def test_shift_stretch_uncertainty_in_block_order(sacc_writer):
    file = build_sacc([("cl_ee", "a", "b")])
    file.add_tracer_uncertainty_object(sacc.NZShiftStretchUncertainty("t", ["a", "b"], [0, 0, 1, 1], [1.0, 2, 3, 4]))
    assert [prior.root.sum(1).tolist() for prior in read_dataset(sacc_writer(file), {}).priors] == [[1, 2], [3, 4]]
    file.tracer_uncertainties["t"].mean[:] = 0
    with pytest.raises(InputError, match="mean stretch near 1"):
        read_dataset(sacc_writer(file), {})


def test_missing_covariance_and_oversized_data_are_rejected(sacc_writer, tmp_path):
    build_sacc().save_fits(str(tmp_path / "no_covariance.sacc"))
    with pytest.raises(InputError, match="no covariance"):
        read_dataset(tmp_path / "no_covariance.sacc", {})
    many_points_file, wide_window_file = build_sacc(), build_sacc()
    many_points_file.add_ell_cl("cl_00", "g", "g", 100.0 + np.arange(20_000), np.ones(20_000))
    wide_window_file.add_ell_cl("cl_00", "g", "g", 100.0, 1.0, window=sacc.TopHatWindow(50, 1e12))
    for file, limit in (many_points_file, "20,000"), (wide_window_file, "100,000"):
        with pytest.raises(InputError, match=f"limit of {limit}"):
            read_dataset(sacc_writer(file), {})


@pytest.mark.parametrize("name", ["data.sacc", "data.hdf5", "data.fits.gz"])
def test_truncated_file_is_rejected_at_any_offset(sacc_writer, tmp_path, name):
    path = tmp_path / name
    write_sacc(read_dataset(sacc_writer(build_sacc([("cl_00", "g", "g"), ("cl_ee", "s", "s")])), {}), path)
    content = path.read_bytes()
    end = len(content) - (2 * 2880 if name == "data.sacc" else 100)  # the last two blocks contain only provenance
    for size in [*range(0, end, 2880), *range(7, end, 2000)]:
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"^.*(not a complete SACC file|no data points).*$"):
            read_dataset(path, {})


@pytest.mark.parametrize("name", ["out.sacc", "out.hdf5", "out.fits.gz"])
@pytest.mark.parametrize("band_slice", [slice(None), slice(1, None, 20), slice(1)])
def test_write_read_round_trip(shared, tmp_path, name, band_slice):
    data = read_dataset(shared / "sacc_files" / "soliket_des_s-act_kappa.toy-sim.sacc.fits", {})
    data = data.select_points(np.isin(np.arange(80), np.arange(80)[band_slice]))
    write_sacc(data, tmp_path / name)
    reloaded = read_dataset(tmp_path / name, {})
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert_array_equal(reloaded.values, data.values)
    assert_array_equal(reloaded.covariance, data.covariance)
    for expected, actual in zip(data.spectra, reloaded.spectra, strict=True):
        assert (expected.tracers, expected.ell.tolist()) == (actual.tracers, actual.ell.tolist())
        assert_allclose(apply_window(actual), apply_window(expected))
    assert_array_equal(reloaded.tracers["ck_act"].beam, data.tracers["ck_act"].beam)
    assert_array_equal(reloaded.tracers["gs_des_bin1"].nz, data.tracers["gs_des_bin1"].nz)


def test_special_characters_in_tracer_names_round_trip(sacc_writer, tmp_path):
    names = ["DES-Y3.bin 1", "O'Neil", "k a"]
    data = read_dataset(sacc_writer(build_sacc([("cl_00", name, names[0]) for name in names])), {"k a": "cmb_lensing"})
    write_sacc(data, tmp_path / "out.sacc")
    reloaded = read_dataset(tmp_path / "out.sacc", {})
    assert sorted(reloaded.tracers) == names
    assert reloaded.tracers["k a"].beam is None


@pytest.mark.filterwarnings("ignore:You are using an older SACC")
@pytest.mark.parametrize(
    ("name", "kinds", "beams"),
    [
        ("cosmotheka_linear_halofit_5x2pt.fits.gz", "cggsss", []),
        ("firecrown_bug_398.sacc.gz", "gggggsssss", []),
        ("firecrown_old_format_harmonic.sacc", "sg", []),
        ("firecrown_srd_v1.fits", "sssssggggg", []),
        ("soliket_des_s-act_kappa.toy-sim.sacc.fits", "cssss", ["ck_act"]),
        ("soliket_unwise_g-so_kappa.sim.sacc.fits", "cg", ["ck_so"]),
    ],
)
def test_external_files_match_sacc_selection(shared, capsys, name, kinds, beams):
    path = str(shared / "sacc_files" / name)
    data = read_dataset(path, {})
    assert not capsys.readouterr().out
    assert "".join(tracer.kind[0] for tracer in data.tracers.values()) == kinds
    assert [name for name, tracer in data.tracers.items() if tracer.beam] == beams
    file = sacc.Sacc.load(path)
    assert len(data.values) == len(file)
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        index = file.indices(tracers=spectrum.tracers)
        assert_array_equal(data.values[rows], file.mean[index])
        assert_allclose(data.covariance[rows, rows], file.covariance.get_block(index), rtol=1e-12)
        if "window" in file.data[0].tags:
            window = file.get_bandpower_windows(index)
            assert_allclose(apply_window(spectrum), (1 + window.values) ** -2.0 @ window.weight)


@pytest.mark.parametrize(
    ("write_file", "kinds", "band_count"),
    [(pipelines.write_txpipe_file, "gssc", 70), (pipelines.write_cosmotheka_file, "sgc", 96)],
)
def test_pipeline_layouts_give_expected_chi2(tmp_path, write_file, kinds, band_count):
    data = read_dataset(write_file(tmp_path), {})
    assert "".join(tracer.kind[0] for tracer in data.tracers.values()) == kinds
    names = {stored_name: name for name, stored_name in pipelines.COSMOTHEKA_NAMES.items()}
    theory = []
    for spectrum in data.spectra:
        pair = frozenset(names.get(name, name) for name in spectrum.tracers)
        theory.append(spectrum.window @ pipelines.compute_ccl_spectra()[pair][spectrum.window_ell.astype(int)])
    residual = data.values - np.concatenate(theory)
    noise = np.random.default_rng(0).standard_normal(band_count)
    assert residual @ np.linalg.solve(data.covariance, residual) == pytest.approx(noise @ noise)


def test_sacc_0_2_file_gives_one_spectrum(shared):
    (spectrum,) = read_dataset(shared / "sacc_files" / "sacc_dummy_v0.2.0.fits", {}).spectra
    assert (spectrum.tracers, len(spectrum.ell)) == (("nz", "nz"), 100)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cosmosis_forecast_fid.sacc", "no data points"),
        ("firecrown_sacc_data.hdf5", "real-space"),
        ("sacc_dummy_v2.1.2.hdf5", "kind of tracer 'map'"),
        ("sacc_old_qp_sacc.fits", "pip install qp-prob"),
    ],
)
def test_unusable_files_are_rejected_by_cause(shared, name, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_dataset(shared / "sacc_files" / name, {})


def test_large_covariance_asymmetry_is_averaged_or_rejected(sacc_writer):
    def read_covariance(difference):
        file, covariance = build_sacc((), g="galaxy_density"), np.eye(600)
        file.add_ell_cl("cl_00", "g", "g", 2.0 + np.arange(600), np.ones(600))
        covariance[590, 300] = difference
        file.add_covariance(covariance)
        return read_dataset(sacc_writer(file), {}).covariance

    expected = np.eye(600)
    expected[590, 300] = expected[300, 590] = 1e-6
    assert_array_equal(read_covariance(2e-6), expected)
    with pytest.raises(InputError, match=r"entry \(590, 300\) is 0.01, and \(300, 590\) is 0\."):
        read_covariance(0.01)


def test_intact_files_of_other_formats_are_identified(shared, tmp_path):
    with h5py.File(tmp_path / "old.sacc", "w") as file:
        file.create_group("tracers").attrs["tracer_list"] = ["lens0"]
    causes = {
        tmp_path / "old.sacc": "SACC format 0.1 .*too old",
        shared / "kids1000" / "bp_kids1000.fits": "a CosmoSIS 2point FITS file, not SACC",
        shared / "survey_specs" / "des_y1" / "y1_redshift_distributions_v1.fits": "a FITS file, but not SACC",
        shared / "quijote_hod_pk" / "bias_fid_HOD_data.hdf5": "an HDF5 file, but not SACC",
        shared / "survey_specs" / "nz_lsst_5sbins.txt": "a text file, not SACC",
    }
    for path, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_dataset(path, {})
