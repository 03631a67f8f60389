import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.redshift_priors import build_bin_amplitude_prior
from heft_likelihoods.data.text_tables.readers import RedshiftOptions, read_tracer
from heft_likelihoods.projection.grids import build_radial_grid
from heft_likelihoods.tracers.kinds import build_tracer_model
from heft_likelihoods.tracers.redshifts import compute_node_fractions

EDGES = np.linspace(0, 2, 41)
LOWER, UPPER, CENTRES = EDGES[:-1], EDGES[1:], (EDGES[:-1] + EDGES[1:]) / 2
COUNTS = 1e4 * CENTRES**2 * np.exp(-CENTRES / 0.2)


@pytest.fixture
def histogram_reader(tmp_path):
    def read_columns(header, *columns, **options):
        np.savetxt(tmp_path / "nz.txt", np.column_stack(columns), header=header)
        return read_tracer("galaxies", tmp_path / "nz.txt", RedshiftOptions(**options))

    return read_columns


def compute_area_and_mean(tracer):
    z = np.linspace(tracer.z[0], tracer.z[-1], 400_001)
    nz = np.interp(z, tracer.z, tracer.nz)
    return np.trapezoid(nz, z), np.trapezoid(nz * z, z) / np.trapezoid(nz, z)


@pytest.mark.parametrize(
    ("header", "columns", "options"),
    [
        ("# binstart, density", (LOWER, COUNTS), {}),
        ("z_low z_high count", (LOWER[::-1], UPPER[::-1], COUNTS[::-1]), {}),
        ("z_low z_high number of galaxies", (LOWER, UPPER, COUNTS), {}),
        ("Z_LOW Z_MID Z_HIGH BIN1 BIN2", (LOWER, CENTRES, UPPER, COUNTS**2, COUNTS), {"column": "BIN2"}),
        ("N zmax", (COUNTS, UPPER), {}),
        ("", (LOWER, CENTRES, UPPER, COUNTS), {}),
        ("", (LOWER, COUNTS), {"z_convention": "lower_edge"}),
    ],
)
def test_equal_bins_are_interpolated_between_centres(histogram_reader, header, columns, options):
    tracer = histogram_reader(header, *columns, **options)
    assert_allclose(np.interp(CENTRES, tracer.z, tracer.nz), COUNTS)
    assert_allclose(
        compute_area_and_mean(tracer), [0.05 * COUNTS.sum(), np.average(CENTRES, weights=COUNTS)], rtol=5e-5
    )


@pytest.mark.parametrize(
    ("lower", "upper", "counts"),
    [
        ([0.1, 0.2, 0.5], [0.2, 0.5, 1.4], [3, 8, 2]),
        ([0.2, 0.4, 0.6], [0.4, 0.6, 0.8], [5, 4, 1]),
        ([0.2, 0.3, 0.4], [0.3, 0.4, 0.5], [0, 1, 0]),
        ([0.2, 0.9], [0.4, 1.0], [1, 1]),
        ([0.5], [0.7], [4]),
    ],
)
def test_coarse_histogram_preserves_counts_and_mean(histogram_reader, lower, upper, counts):
    lower, upper, counts = np.array([lower, upper, counts])
    mean = np.average((lower + upper) / 2, weights=counts)
    for name, values in ("count", counts), ("dndz", counts / (upper - lower)):
        tracer = histogram_reader(f"z_low z_high {name}", lower, upper, values)
        area, actual_mean = compute_area_and_mean(tracer)
        assert actual_mean == pytest.approx(mean, abs=1e-5)
        assert_allclose(
            np.interp(0.1 * lower + 0.9 * upper, tracer.z, tracer.nz) * (upper - lower) / area,
            counts / counts.sum(),
            rtol=1e-4,
        )
    tracer_models = [build_tracer_model("galaxies", tracer.z, tracer.nz, "linear")]
    grid = build_radial_grid(tracer_models, False)
    assert compute_node_fractions(tracer_models, grid.edges, {})[0] @ grid.z == pytest.approx(mean, abs=1e-5)
    assert len(grid.edges) < 150


def test_unequal_bins_require_histogram_option(histogram_reader):
    columns = [0, 1], [1, 4], [1, 1]
    with pytest.raises(InputError, match="`histogram: counts`"):
        histogram_reader("zmin zmax nz", *columns)
    for value_type, expected in ("counts", [2, 1.5]), ("density", [4, 2]):
        tracer = histogram_reader("zmin zmax nz", *columns, histogram=value_type)
        assert_allclose(compute_area_and_mean(tracer), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (([0, 0.5], [1, 1.5], [1, 1]), "invalid bin from z=0 to 1"),
        (([-0.5, 0.5], [0.5, 1.5], [1, 1]), "invalid bin from z=-0.5"),
        (([0, np.nan], [1, 2], [1, 1]), "invalid bin"),
        (([0, 1], [1, 2], [1, np.nan]), "must be finite"),
    ],
)
def test_invalid_histograms_are_rejected(histogram_reader, columns, cause):
    with pytest.raises(InputError, match=cause):
        histogram_reader("zmin zmax count", *columns)


def test_bin_amplitude_prior_has_one_entry_per_bin(histogram_reader, tmp_path):
    tracer = histogram_reader("zmin zmax count", [1, 0], [3, 1], [50, 100])
    tracers = {"a": tracer, "b": tracer}
    np.savetxt(tmp_path / "variances.txt", [4, 9, 16, 25])
    root = build_bin_amplitude_prior(tracers, ["a", "b"], cov=tmp_path / "variances.txt").root
    for tracer_root, expected in zip(np.split(root, 2), [4 + 9, 16 + 25], strict=True):
        assert (np.trapezoid(tracer_root, tracer.z, axis=0) ** 2).sum() == pytest.approx(expected)  # of the total count
    np.savetxt(tmp_path / "draws.txt", [[48, 102], [52, 98]])
    root = build_bin_amplitude_prior(tracers, ["a"], realisations=tmp_path / "draws.txt").root
    assert_allclose((root**2).sum(axis=1), [8, 8, 8 / 4, 8 / 4])


def test_kids_first_bin_has_mean_of_its_bin_centres(shared, histogram_reader):
    table = Table.read(shared / "kids1000" / "xipm_kids1000.fits", hdu="NZ_SOURCE")
    expected = np.average(table["Z_MID"], weights=table["BIN1"])
    assert expected == pytest.approx(0.257, abs=1e-3)
    from_lower_edges = histogram_reader("# binstart, density", table["Z_LOW"], table["BIN1"])
    from_all_columns = histogram_reader(" ".join(table.colnames), *table.columns.values(), column="BIN1")
    for tracer in from_lower_edges, from_all_columns:
        assert compute_area_and_mean(tracer)[1] == pytest.approx(expected, abs=1e-4)
