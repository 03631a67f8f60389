"""Headers that change the meaning of a table, and headers that only appear to."""

import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.text_tables.dataset import read_plain_tables
from heft_likelihoods.data.text_tables.readers import RedshiftOptions, read_table_column, read_tracer

LOWER_EDGES = np.arange(0, 2, 0.05)
Z = LOWER_EDGES + 0.025
NZ, OTHER_NZ = np.exp(-((Z - 0.7) ** 2) / 0.05), np.exp(-((Z - 1.1) ** 2) / 0.05)
ELL = np.array([750.0, 850.0, 950.0, 1050.0])
CL = 1e-4 / ELL


def write_table(path, header, *columns):
    np.savetxt(path, np.transpose(columns), header=header)
    return path


def compute_mean_redshift(tracer):
    return np.trapezoid(tracer.z * tracer.nz, tracer.z) / np.trapezoid(tracer.nz, tracer.z)


def read_spectrum(directory, header, *columns, covariance=(CL / 10) ** 2, **options):
    np.savetxt(directory / "cov.txt", covariance)
    spectrum = {"tracers": ["k", "k"], "file": write_table(directory / "cl.txt", header, *columns), **options}
    tracers = {"k": {"kind": "cmb_lensing"}}
    return read_plain_tables({"tracers": tracers, "spectra": [spectrum], "covariance": directory / "cov.txt"}, {})


@pytest.mark.parametrize("name", ["z_inf", "lower", "left", "start", "z_lower_bound", "lower_bound", "z_lowlim"])
def test_lower_edge_names_give_bin_centres(tmp_path, name):
    path = write_table(tmp_path / "nz.txt", f"{name} nz", LOWER_EDGES, NZ)
    assert compute_mean_redshift(read_tracer("galaxies", path)) == pytest.approx(0.7, abs=1e-4)


@pytest.mark.parametrize(
    "header",
    ["z (lower edge) n(z)", "z is the left edge of each bin\nz nz", "1 Z_LOW\n2 BIN1", "col1=z_min col2=n(z)"],
)
def test_edges_in_comments_require_z_convention(tmp_path, header):
    path = write_table(tmp_path / "nz.txt", header, LOWER_EDGES, NZ)
    with pytest.raises(InputError, match="z_convention"):
        read_tracer("galaxies", path)
    tracer = read_tracer("galaxies", path, RedshiftOptions(z_convention="lower_edge"))
    assert compute_mean_redshift(tracer) == pytest.approx(0.7, abs=1e-4)


@pytest.mark.parametrize("header", ["z_min = 0.1\nz nz", "lower edge of the first bin is 0\nz_mid nz", "A table"])
def test_other_comments_leave_samples_unchanged(tmp_path, header):
    np.testing.assert_array_equal(read_tracer("galaxies", write_table(tmp_path / "nz.txt", header, Z, NZ)).z, Z)


@pytest.mark.parametrize(
    ("header", "column"),
    [("z CMASS LOWZ", "LOWZ"), ("z CMASS LOWZ", 2), ("z low_z high_z", 2), ("z z_spec z_phot", "z_phot")],
)
def test_sample_named_like_a_coordinate_is_read(tmp_path, header, column):
    tracer = read_tracer("galaxies", write_table(tmp_path / "nz.txt", header, Z, OTHER_NZ, NZ), column)
    np.testing.assert_array_equal([tracer.z, tracer.nz], [Z, NZ])


@pytest.mark.parametrize(
    ("name", "values"), [("1+z", 1 + Z), ("a", 1 / (1 + Z)), ("ln(1+z)", np.log1p(Z)), ("bin", np.arange(len(Z)))]
)
def test_other_coordinate_is_rejected(tmp_path, name, values):
    with pytest.raises(InputError, match=r"column 0 is named .* expected z"):
        read_tracer("galaxies", write_table(tmp_path / "nz.txt", f"{name} nz", values, NZ))


@pytest.mark.parametrize("name", ["cdf", "N(<z)", "log10_nz"])
def test_transformed_values_are_rejected(tmp_path, name):
    with pytest.raises(InputError, match="value column is not determined"):
        read_tracer("galaxies", write_table(tmp_path / "nz.txt", f"z {name}", Z, NZ.cumsum()))


def test_noise_column_is_preferred_to_signal(tmp_path):
    _, noise = read_table_column(write_table(tmp_path / "nl.txt", "ell cl nl", ELL, CL, 3 * CL), "noise")
    np.testing.assert_array_equal(noise, 3 * CL)


@pytest.mark.parametrize("header", ["ell cl_th cl_obs", "ell theory data"])
def test_theory_column_is_not_the_default(tmp_path, header):
    with pytest.raises(InputError, match="value column is not determined"):
        read_spectrum(tmp_path, header, ELL, 1.1 * CL, CL)
    np.testing.assert_array_equal(read_spectrum(tmp_path, header, ELL, 1.1 * CL, CL, column=2).values, CL)


@pytest.mark.parametrize("name", ["lCl", "ell_cl", "D_kk"])
def test_scaled_spectrum_is_rejected(tmp_path, name):
    with pytest.raises(InputError, match="times a factor in ell"):
        read_spectrum(tmp_path, f"ell {name}", ELL, ELL * CL)


def test_numbered_edges_are_not_a_power_of_ell(tmp_path):
    data = read_spectrum(tmp_path, "l1 l2 cl", ELL - 50, ELL + 50, CL)
    np.testing.assert_array_equal([data.spectra[0].ell, data.values], [ELL, CL])


def test_thousands_point_in_ell_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"ell=1\.050 follows ell=950"):
        read_spectrum(tmp_path, "ell cl", [750, 850, 950, 1.050], CL)


def test_correlation_matrix_is_rejected(tmp_path):
    with pytest.raises(InputError, match="correlation matrix"):
        read_spectrum(tmp_path, "ell cl", ELL, CL, covariance=0.9 * np.eye(4) + 0.1)
