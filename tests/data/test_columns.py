"""Tables whose header, not the position of their columns, determines the result."""

import bz2
import gzip
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import yaml
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.reader import read_dataset
from heft_likelihoods.data.surveys.description import read_survey
from heft_likelihoods.data.text_tables.readers import (
    RedshiftOptions,
    TableColumn,
    read_table,
    read_table_column,
    read_tracer,
)
from heft_likelihoods.likelihood.config import LikelihoodOptions, select_spectra
from heft_likelihoods.likelihood.instrument import apply_instrument_response

Z = np.linspace(0.25, 1.75, 13)
NZ = np.exp(-(((Z - 0.9) / 0.3) ** 2))
EDGES = np.array([100, 200, 400, 600, 700])
ELL = (EDGES[1:] + EDGES[:-1]) / 2
CL = 1e-4 / ELL
SIGMA = 0.1 * CL


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_table(header, *columns, path="table.txt"):
    np.savetxt(path, np.column_stack(columns), header=header)
    return path


def read_spectra(*entries, variances=SIGMA**2):
    """Read `table.txt` as the spectra g x g, g x s and s x s, as many as there are entries."""
    write_table("z nz", Z, NZ, path="nz.txt")
    np.savetxt("cov.txt", variances)
    pairs = ["g", "g"], ["g", "s"], ["s", "s"]
    spectra = [{"tracers": pair, "file": "table.txt", **entry} for pair, entry in zip(pairs, entries, strict=False)]
    tracers = {"g": {"kind": "galaxies", "nz": "nz.txt"}, "s": {"kind": "shear", "nz": "nz.txt"}}
    return read_dataset({"tracers": tracers, "spectra": spectra, "covariance": "cov.txt"}, {})


def apply_instrument(dataset, **options):
    kinds = {name: tracer.kind for name, tracer in dataset.tracers.items()}
    return apply_instrument_response(
        dataset, select_spectra(LikelihoodOptions.model_validate(options), kinds, [dataset.spectra[0].key], "data")
    )


@pytest.mark.parametrize("names", [None, ["z", "nz"], ["x", "y"]])
@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("separator", [",", "\t", " ", ";"])
def test_pandas_exports_match_clean_table(names, index, separator):
    pd.DataFrame(np.column_stack([Z, NZ]), columns=names).to_csv("nz.csv", index=index, sep=separator)
    tracer = read_tracer("shear", "nz.csv")
    assert_array_equal([tracer.z, tracer.nz], [Z, NZ])


def test_pandas_series_and_matrices_match_clean_tables():
    pd.Series(NZ, index=Z).to_csv("nz.csv")
    assert_array_equal(read_table("nz.csv"), np.column_stack([Z, NZ]))
    pd.Series(NZ).to_csv("without_z.csv")
    with pytest.raises(InputError, match="column 0 is a row index"):
        read_tracer("shear", "without_z.csv")
    for index in True, False:
        pd.DataFrame(np.outer(CL, CL)).to_csv(f"{index}.csv", index=index)
        assert_array_equal(read_table(f"{index}.csv"), np.outer(CL, CL))


def test_first_data_row_of_zero_and_one_is_not_a_header():
    for name, text in [("a", "0,1\n1,0.9\n2,0.8\n"), ("b", "0 1\n1.5 2\n3 2.5\n"), ("c", "z,b\n0,1\n0.5,1.5\n1.5,2.5")]:
        Path(name).write_text(text)
        assert read_table(name)[0].tolist() == [0, 1]


def test_column_index_is_ambiguous_after_row_index():
    pd.DataFrame({"z": Z, "bin1": NZ, "bin2": NZ**2}).to_csv("nz.csv")
    with pytest.raises(InputError, match=r"`column: 2` is ambiguous.*'bin1', 'bin2'"):
        read_tracer("shear", "nz.csv", 2)
    assert_array_equal(read_tracer("shear", "nz.csv", "BIN2").nz, NZ**2)


def test_encodings_compression_and_structured_arrays():
    text = "z\tnz\r\n0.5\t1\r\n1.5\t2\r\n"
    contents = {
        "a.txt": text.encode("utf-16"),
        "b.gz": gzip.compress(text.encode()),
        "c.bz2": bz2.compress(text.encode()),
    }
    for name, content in contents.items():
        Path(name).write_bytes(content)
        assert read_table(name).tolist() == [[0.5, 1], [1.5, 2]]
    np.save("nz.npy", np.rec.fromarrays([NZ, Z], names=["nz", "z"]))
    assert_array_equal(read_tracer("shear", "nz.npy").nz, NZ)


def test_empty_and_binary_files_are_rejected_by_cause():
    np.save("empty.npy", np.zeros((0, 2)))
    Path("zero.npy").touch()
    Path("truncated.gz").write_bytes(gzip.compress(b"1 2\n" * 100)[:-12])
    Path("nz.fits").write_bytes(b"SIMPLE  =                    T")
    causes = {
        "empty.npy": "array is empty",
        "zero.npy": "file is empty",
        "truncated.gz": "ended before",
        "nz.fits": "FITS",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            read_tracer("shear", name)


@pytest.mark.parametrize(
    ("header", "columns", "options"),
    [
        ("nz z", (NZ, Z), {}),
        ("nz, z, remarks", (NZ, Z), {}),
        ("id redshift dN/dz nz_err", (np.arange(13), Z, NZ, 0.1 * NZ), {}),
        ("Columns: z [-], n(z) (per deg2)\nmade with lmax 3000", (Z, NZ), {}),
        ("source redshift", (Z, NZ), {}),
        ("Source redshift distribution", (Z, NZ**2, NZ), {"column": 2}),
        ("zmax 3", (Z, NZ), {}),
        ("binstart, density", (Z, NZ), {"z_convention": "centre"}),
        ("z 1 2", (Z, NZ**2, NZ), {"column": "2"}),
        ("z nz z nz", (2 * Z, NZ**2, Z, NZ), {"coordinate_column": 2, "column": 3}),
    ],
)
def test_redshift_columns_follow_header(header, columns, options):
    tracer = read_tracer("shear", write_table(header, *columns), RedshiftOptions(**options))
    assert_array_equal([tracer.z, tracer.nz], [Z, NZ])


@pytest.mark.parametrize(
    ("header", "columns", "column", "cause"),
    [
        ("Z_LOW Z_MID Z_HIGH BIN1", (Z, Z + 0.0625, Z + 0.125, NZ), 1, "`column: 1` selects 'Z_MID'.*'BIN1'"),
        ("", (Z, Z + 0.125, NZ), 1, "is a coordinate"),
        ("z bias nz", (Z, 1 + Z, NZ), 1, "selects 'bias', which is another quantity"),
        ("z nz z nz", (2 * Z, NZ**2, Z, NZ), 3, "`coordinate_column`"),
        ("ell cl", (Z, NZ), None, "named 'ell', expected z"),
        ("z_edges nz", (Z, NZ), None, "`z_convention`"),
        ("z count", (Z**2, NZ), None, "`histogram: density`"),
        ("z bin1 bin2", (Z, NZ, NZ), "bin3", "no column 'bin3'.*'bin1', 'bin2'"),
    ],
)
def test_contradictory_redshift_headers_are_rejected(header, columns, column, cause):
    with pytest.raises(InputError, match=cause):
        read_tracer("shear", write_table(header, *columns), column)


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("lmin lmax cl", (EDGES[:-1], EDGES[1:], CL)),
        ("", (EDGES[:-1], EDGES[1:], CL)),
        ("", (EDGES[:-1] + 0.5, EDGES[1:] - 0.5, CL)),
        ("L_min L_max L_av C_L Error", (EDGES[:-1] - 9, EDGES[1:], ELL, CL, SIGMA)),
        ("bin ell cl", (np.arange(4), ELL, CL)),
        ("ell sigma signal", (ELL, SIGMA, CL)),
        ("ell nl_gg cl_gg", (ELL, SIGMA, CL)),
        ("$C_\\ell$ $\\ell_{eff}$", (CL, ELL)),
        ("3D lensing\nell cl dl", (ELL, CL, ELL**2 * CL)),
    ],
)
def test_band_power_columns_follow_header(header, columns):
    write_table(header, *columns)
    dataset = read_spectra({})
    assert_array_equal([dataset.spectra[0].ell, dataset.values], [ELL, CL])


@pytest.mark.parametrize(
    ("header", "columns", "entry", "cause"),
    [
        ("lmin lmax cl", (EDGES[:-1], EDGES[1:], CL), {"column": 1}, "selects 'lmax'"),
        ("lmin cl", (EDGES[:-1], CL), {}, "`coordinate_column: lmin`"),
        ("theta xi", (ELL, CL), {}, "named 'theta', expected ell"),
        ("ell EE EB BB", (ELL, CL, CL, CL), {"column": 3}, "selects 'BB'"),
        ("ell auto cl_gk", (ELL, CL, CL), {}, "with `column`"),
        ("ell cl", (ELL, CL), {"band_weights": "modes"}, "requires finite columns of band edges"),
    ],
)
def test_contradictory_band_power_headers_are_rejected(header, columns, entry, cause):
    write_table(header, *columns)
    with pytest.raises(InputError, match=cause):
        read_spectra(entry)


@pytest.mark.parametrize("upper_edge_offset", [0, 1])
def test_band_weights_average_between_edges(upper_edge_offset):
    write_table("lmin lmax cl", EDGES[:-1], EDGES[1:] - upper_edge_offset, CL)
    multipoles = [np.arange(low, high) for low, high in itertools.pairwise(EDGES)]
    for name, slope in ("uniform", 0), ("modes", 2):
        (spectrum,) = read_spectra({"band_weights": name}).spectra
        expected = [np.average(1 / ell, weights=slope * ell + 1) for ell in multipoles]
        assert_allclose(spectrum.window @ (1 / spectrum.window_ell), expected)


@pytest.mark.parametrize(
    "header",
    ["ell D_ell", "l Dl", "ell DlGG", "l l(l+1)Cl/2pi", "ell  ell (ell + 1) C_ell / 2 pi", "L, L^2 C_L", "D_ℓ\nell cl"],
)
def test_scaled_spectrum_header_requires_quantity(header):
    write_table(header, ELL, CL)
    with pytest.raises(InputError, match="`quantity: dl`"):
        read_spectra({})
    assert_array_equal(read_spectra({"quantity": "cl"}).values, CL)


@pytest.mark.parametrize("has_window", [False, True])
def test_quantity_dl_preserves_residuals(has_window):
    ell = np.arange(700)
    window = (ell >= EDGES[:-1, None]) * (ell < EDGES[1:, None]) / np.diff(EDGES)[:, None]
    np.save("window.npy", window)
    dl_theory = (ell + 1) * 1e-4 / (2 * np.pi)  # of C = 1e-4/ℓ
    dl_band_powers = window @ dl_theory if has_window else dl_theory[ELL.astype(int)]
    write_table("ell D_ell", ELL, 1.2 * dl_band_powers)
    entry = {"quantity": "dl", "window": "window.npy" if has_window else None}
    dataset = apply_instrument(read_spectra(entry, variances=(0.1 * dl_band_powers) ** 2))
    residuals = dataset.values - dataset.spectra[0].window @ (1e-4 / dataset.spectra[0].window_ell)
    assert_allclose(residuals / np.sqrt(dataset.covariance.diagonal()), 2)
    assert_allclose(dataset.spectra[0].window.sum(axis=1), 1)


def test_two_spectra_cannot_default_to_one_column():
    write_table("ell gg gs", ELL, CL, 2 * CL)
    with pytest.raises(InputError, match="both read column 'gg'"):
        read_spectra({}, {}, variances=np.ones(8))
    assert_array_equal(read_spectra({}, {"column": "gs"}, variances=np.ones(8)).values, [*CL, *(2 * CL)])


def test_covariance_is_checked_against_error_columns():
    write_table("ell gg gg_err gs gs_err", ELL, CL, SIGMA, CL, SIGMA / 10)
    entries, variances = ({"column": "gg"}, {"column": "gs"}), np.append(SIGMA, SIGMA / 10) ** 2
    assert_array_equal(read_spectra(*entries, variances=variances).covariance.diagonal(), variances)
    for wrong_variances in np.roll(variances, 4), np.sqrt(variances):
        with pytest.raises(InputError, match=r"'gg_err'.*order of `data.spectra`"):
            read_spectra(*entries, variances=wrong_variances)
    assert read_spectra(entries[0] | {"check_errors": False}, variances=SIGMA).covariance[0, 0] == SIGMA[0]


def test_is_teb_workspace_component_follows_tracer_kinds():
    windows = np.zeros((7, 4, 7, 700))
    for component in range(7):
        windows[component, range(4), component, ELL.astype(int)] = 1 - 0.01 * component
    np.save("teb.npy", windows)
    write_table("ell cl", ELL, CL)
    dataset = read_spectra(*[{"window": "teb.npy"}] * 3, variances=np.ones(12))
    assert [spectrum.window.max() for spectrum in dataset.spectra] == [1, 0.99, 0.97]  # TT, TE, EE


def test_bias_beam_transfer_and_noise_follow_header():
    path = write_table("zmin zmax nz b", Z - 0.0625, Z + 0.0625, NZ, 1 + Z, path="bias.txt")
    assert_array_equal(read_table_column(path, "bias"), [Z, 1 + Z])
    with pytest.raises(InputError, match="with `column`"):
        read_table_column(write_table("z nz", Z, NZ, path="nz.txt"), "bias")
    with pytest.raises(InputError, match=r"two rows have the coordinate 0\.25"):
        read_table_column(write_table("z b", np.tile(Z, 2), np.append(Z, 2 * Z), path="stacked.txt"), "bias")
    with pytest.raises(InputError, match="factor in ell"):
        read_table_column(TableColumn(file=write_table("L L(L+1)N_L/2pi", ELL, CL, path="scaled.txt")), "noise")

    write_table("ell cl", ELL, CL)
    path = write_table("act planck mc ell", ELL / 900, ELL / 800, ELL / 300, ELL, path="factors.txt")
    spectra = [{"tracers": ["g", "g"], "transfer": {"file": path, "column": "mc"}}]
    dataset = apply_instrument(
        read_spectra({}), tracers={"g": {"beam": {"file": path, "column": "planck"}}}, spectra=spectra
    )
    assert_allclose(dataset.tracers["g"].beam[1], ELL / 800)
    assert_allclose(dataset.spectra[0].window.diagonal(), ELL / 300)

    noise = {"file": write_table("L TT MV", ELL, CL, SIGMA, path="noise.txt"), "column": "mv"}
    tracers = {"kappa": {"kind": "cmb_lensing", "noise": noise}}
    survey = read_survey({"f_sky": 0.1, "bands": {"edges": [200, 300]}, "tracers": tracers})
    assert_allclose(survey.compute_noise("kappa", ELL), SIGMA)


def test_namaster_recipe_applies_pixel_window():
    manual = (Path(__file__).parents[2] / "docs" / "guides" / "data.md").read_text(encoding="utf-8")
    recipe = yaml.safe_load(re.search(r"### From NaMaster.*?```yaml\n(.*?)```", manual, re.S)[1])
    write_table("ell cl", ELL + 100, CL)
    ell, beam = apply_instrument(read_spectra({}), tracers=recipe["tracers"]).tracers["g"].beam
    assert beam[ell == 600] ** 2 == pytest.approx(0.88, abs=0.005)  # HEALPix's table for nside 512
