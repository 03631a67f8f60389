"""Large data sets whose covariance and windows are stored sparse."""

import re
import tracemalloc

import numpy as np
import pytest
import sacc
from cli_support import build_file_run, run_heft, write_run
from runs import NO_ASTROPHYSICS, build_uniform_param, get_likelihood_term
from scipy import sparse
from scipy.linalg import block_diag

from heft_likelihoods import InputError, load_likelihood
from heft_likelihoods.core import matrices
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.data.dataset_builder import assemble_dataset, build_unbinned_spectrum
from heft_likelihoods.data.sacc.reader import read_sacc
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.likelihood.scale_cuts import select_points_within_tolerance, validate_covariance
from heft_likelihoods.likelihood.whitening import Whitening

POINT_COUNT = 6000
MAX_BYTES = POINT_COUNT**2  # one square matrix of booleans
ELL = np.linspace(100, 1000, POINT_COUNT)
VALUES = 2e-7 / ELL
VARIANCES = (30 * VALUES) ** 2
Z = np.linspace(0.2, 1.6, 50)
NZ = np.exp(-(((Z - 0.9) / 0.25) ** 2) / 2)
BLOCK_SIZE = 20
CORRELATION = 0.3 + 0.7 * np.eye(BLOCK_SIZE)
BLOCKS = [CORRELATION * np.outer(sigma, sigma) for sigma in np.sqrt(VARIANCES).reshape(-1, BLOCK_SIZE)]


def write_data(directory, data_format):
    """Write the large data set, and return the run's `data` option."""
    if data_format == "tables":
        for name, table in {"nz": [Z, NZ], "cl": [ELL, VALUES], "variances": VARIANCES}.items():
            np.savetxt(directory / name, np.transpose(table))
        return {
            "tracers": {"s": {"kind": "shear", "nz": str(directory / "nz")}},
            "spectra": [{"tracers": ["s", "s"], "file": str(directory / "cl")}],
            "covariance": str(directory / "variances"),
        }
    sacc_file = sacc.Sacc()
    sacc_file.add_tracer("NZ", "s", Z, NZ, quantity="galaxy_shear")
    sacc_file.add_ell_cl("cl_ee", "s", "s", ELL, VALUES)
    sacc_file.add_covariance(VARIANCES if data_format == "sacc_diagonal" else BLOCKS)
    sacc_file.save_fits(str(directory / "data.fits"))
    return str(directory / "data.fits")


def build_run(data, params=(), **options):
    run = build_file_run(
        "", NO_ASTROPHYSICS | dict(params), {"heft_likelihoods.Halofit": None}, extrapolate=False, **options
    )
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["data"] = data
    return run


def measure_peak_bytes(function):
    """Return the result of `function`, and the peak of its Python and NumPy allocations."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "data_format", ["tables", "sacc_diagonal", pytest.param("sacc_blocks", marks=pytest.mark.slow)]
)
def test_large_data_memory_and_chi2(tmp_path, data_format):
    run = build_run(write_data(tmp_path, data_format))
    likelihood, peak_bytes = measure_peak_bytes(lambda: load_likelihood(run))
    assert peak_bytes < MAX_BYTES
    residuals = ((VALUES - likelihood.predict({})) / np.sqrt(VARIANCES)).reshape(-1, BLOCK_SIZE)
    inverse = np.linalg.inv(CORRELATION) if data_format == "sacc_blocks" else np.eye(BLOCK_SIZE)
    assert likelihood.loglike({}) == pytest.approx(-np.sum(residuals @ inverse * residuals) / 2, rel=1e-6)


@pytest.mark.slow
def test_predict_and_fit_run_in_linear_memory(tmp_path):
    params = {"As": build_uniform_param(1e-9, 4e-9, 2.1e-9) | {"proposal": 1e-10}}
    write_run(tmp_path / "predict.yaml", build_run(write_data(tmp_path, "tables"), params))
    write_run(tmp_path / "fit.yaml", build_run(str(tmp_path / "mock.fits"), params))
    commands = [
        ("predict", tmp_path / "predict.yaml", "-o", tmp_path / "mock.fits", "--noise"),
        ("fit", tmp_path / "fit.yaml", "-o", tmp_path / "fit_result.yaml"),
    ]
    outputs, peak_bytes = measure_peak_bytes(lambda: [run_heft(*command) for command in commands])
    assert peak_bytes < 2 * MAX_BYTES
    chi2, _, _ = re.search(r"^s x s +(.*)$", outputs[1], re.MULTILINE)[1].split()
    assert float(chi2) == pytest.approx(POINT_COUNT, abs=4 * np.sqrt(2 * POINT_COUNT))


def test_public_covariance_is_dense_after_cuts(tmp_path):
    run = build_run(write_data(tmp_path, "tables"), spectra=[{"tracers": ["s", "s"], "ell": [None, 110]}])
    likelihood = load_likelihood(run)
    assert sparse.issparse(get_likelihood_term(likelihood).data.covariance)
    (data,) = likelihood.data.values()
    np.testing.assert_array_equal(data.covariance, np.diag(VARIANCES[ELL <= 110]), strict=True)


@pytest.fixture
def dense_covariance():
    """Blocks of unequal size, two of them interleaved."""
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(size, size + 2)) for size in [8, 3, 2, *[1] * 30]]
    order = np.r_[0:8, 8, 11, 9, 12, 10, 13:43]
    return block_diag(*(factor @ factor.T for factor in factors))[np.ix_(order, order)]


def build_kappa_dataset(covariance):
    ell = np.arange(10.0, 10 + covariance.shape[0])
    return assemble_dataset(
        "data", {"k": Tracer("cmb_lensing")}, [build_unbinned_spectrum(("k", "k"), ell)], 1 / ell, covariance
    )


def test_sparse_algebra_matches_dense(dense_covariance):
    covariance, lower = sparse.csr_array(dense_covariance), np.linalg.cholesky(dense_covariance)
    rng = np.random.default_rng(1)
    vector, order = rng.normal(size=43), rng.permutation(43)
    np.testing.assert_allclose(matrices.multiply_by_cholesky(covariance, vector), lower @ vector)
    whitening = Whitening.from_covariance(covariance)
    assert whitening.block_indices.shape == (6, 8)
    np.testing.assert_allclose(whitening @ (lower @ vector), vector)
    error = 0.2 * lower @ vector
    chi2 = np.cumsum(np.linalg.solve(np.linalg.cholesky(dense_covariance[np.ix_(order, order)]), error[order]) ** 2)
    assert 3 < (chi2 < 1).sum() < 40
    np.testing.assert_array_equal(select_points_within_tolerance(error, covariance, order)[order], chi2 < 1)


def test_sparse_dataset_round_trips_through_sacc(tmp_path, monkeypatch, dense_covariance):
    monkeypatch.setattr(matrices, "MAX_DENSE_SIZE", 10)
    write_sacc(build_kappa_dataset(sparse.csr_array(dense_covariance)), tmp_path / "data.fits")
    assert sacc.Sacc.load(str(tmp_path / "data.fits")).covariance.block_sizes == [8, 5, *[1] * 30]
    data = read_sacc(tmp_path / "data.fits", {}, "data")
    np.testing.assert_array_equal(data.covariance.toarray(), dense_covariance)
    np.testing.assert_array_equal(data.spectra[0].window.toarray(), np.eye(43))


@pytest.mark.parametrize(
    ("entries", "value", "message"),
    [
        (([0], [1]), 99.0, r"not symmetric: entry \(1, 0\)"),
        (([1, 2], [2, 1]), np.nan, "NaN or infinity, at data point k x k at ell = 11"),
        (([1, 2], [2, 1]), 99.0, "not positive definite after cuts, at data point k x k at ell = 12"),
    ],
)
def test_invalid_sparse_covariance_raises(dense_covariance, entries, value, message):
    dense_covariance[entries] = value
    with pytest.raises(InputError, match=message):
        validate_covariance(build_kappa_dataset(sparse.csr_array(dense_covariance)))
