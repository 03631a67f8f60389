from pathlib import Path

import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.footprint import Footprint
from heft_likelihoods.simulation.galaxies.survey_geometry import Selection

RA, DEC = np.array([0.0, 8.0, 30.0, 60.0]), np.zeros(4)


def write_caps(directory, caps):
    """Write polygons that are circles on the equator, from their RA, radius in degrees and weight."""
    pytest.importorskip("pymangle")
    lines = [f"{len(caps)} polygons"]
    for index, (ra, radius, weight) in enumerate(caps):
        height = 1 - np.cos(np.radians(radius))
        lines.append(f"polygon {index} ( 1 caps, {weight} weight, 0 pixel, {2 * np.pi * height} str):")
        lines.append(f" {np.cos(np.radians(ra))} {np.sin(np.radians(ra))} 0 {height}")
    (path := directory / "caps.ply").write_text("\n".join([*lines, ""]))
    return str(path)


@pytest.mark.parametrize("weight", [0, 1])
def test_veto_polygons_apply_at_any_weight(tmp_path, weight):
    footprint = Footprint(veto=[write_caps(tmp_path, [(0, 2, weight), (30, 2, weight)])])
    assert footprint.compute_coverage_mask(RA, DEC).tolist() == [False, True, False, True]


def test_mixed_weights_are_rejected_only_in_vetoes(tmp_path):
    path = write_caps(tmp_path, [(0, 10, 1), (30, 2, 0)])
    assert Footprint(mask=path).compute_coverage_mask(RA, DEC).tolist() == [True, True, False, False]
    with pytest.raises(InputError, match="ambiguous as a `veto`"):
        Footprint(veto=[path]).compute_coverage_mask(RA, DEC)


def test_concatenated_polygon_files_are_rejected(tmp_path):
    path = Path(write_caps(tmp_path, [(0, 10, 1)]))
    path.write_text(2 * path.read_text())
    with pytest.raises(InputError, match="contains 2 polygons, but its header declares 1"):
        Footprint(veto=[str(path)]).compute_coverage_mask(RA, DEC)


def test_hole_overlapping_mask_is_rejected(tmp_path):
    with pytest.raises(InputError, match="weight 0 overlap"):
        Footprint(mask=write_caps(tmp_path, [(0, 10, 1), (8, 1, 0)])).compute_coverage_mask(RA, DEC)


@pytest.mark.parametrize(
    "text",
    [
        "dec ra radius\n0.5 30 3600\n",
        "# ra dec radius_deg mag\n30 0.5 1 7\n",
        "radius [arcmin],RA,Dec\n60,30,0.5\n",
        "# RA, Dec and radius in degrees\n30 0.5 1\n",
    ],
)
def test_circle_header_determines_order_and_units(tmp_path, text):
    (path := tmp_path / "stars.txt").write_text(text)
    is_observed = Footprint(veto=[str(path)]).compute_coverage_mask(np.full(3, 30.0), np.array([-0.51, -0.49, 1.49]))
    assert is_observed.tolist() == [True, False, False]


@pytest.mark.parametrize(("text", "message"), [("30 0 0.02\n", "median radius"), ("3 0.5 60\n" * 20, "radians")])
def test_circles_in_undeclared_units_are_rejected(tmp_path, text, message):
    (path := tmp_path / "stars.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        Footprint(veto=[str(path)]).compute_coverage_mask(RA, DEC)


def test_nz_selects_density_column_and_rejects_counts(tmp_path):
    rows = "0.45,0.4,0.5,4e-4,0.2\n0.55,0.5,0.6,1e-4,0.5\n"
    (path := tmp_path / "nbar.txt").write_text("# zcen,zlow,zhigh,nbar,wfkp\n" + rows)
    selection = Selection(z=(0.4, 0.6), nz=str(path))
    np.testing.assert_allclose(selection.compute_completeness(np.array([0.45, 0.5, 0.55])), [1, 0.625, 0.25])
    path.write_text("z dN/dz\n0.4 100\n0.6 200\n")
    with pytest.raises(InputError, match="counts galaxies"):
        selection.compute_completeness(np.array([0.5]))
