import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from scipy import stats

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.footprint import Footprint, sample_fibre_collisions


def test_sampling_is_uniform_across_ra_zero():
    ra, dec = Footprint(ra=(-25, 28), dec=(-6, 70)).sample_directions(20_000, np.random.default_rng(0))
    low, high = np.sin(np.radians([-6, 70]))
    assert stats.kstest((ra + 180) % 360 - 180, stats.uniform(-25, 53).cdf).pvalue > 0.01
    assert stats.kstest(np.sin(np.radians(dec)), stats.uniform(low, high - low).cdf).pvalue > 0.01
    is_covered = Footprint(ra=(335, 28)).compute_coverage_mask(np.array([334.0, 336, -1, 27, 29]), np.zeros(5))
    assert is_covered.tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("suffix", [".txt", ".ply"])
def test_mask_and_vetoes_match_angular_separations(tmp_path, suffix):
    def write_mask(name, circles):
        text = "".join(f"{ra} {dec} {3600 * radius}\n" for ra, dec, radius in circles)
        if suffix == ".ply":
            pytest.importorskip("pymangle")
            text = f"{len(circles)} polygons\n"
            for i, (ra, dec, radius) in enumerate(circles):
                x, y, z = SkyCoord(ra, dec, unit="deg").cartesian.xyz.value
                cap_height = 1 - np.cos(np.radians(radius))
                text += f"polygon {i} ( 1 caps, 0.9 weight, 0 pixel, {2 * np.pi * cap_height} str):\n"
                text += f" {x} {y} {z} {cap_height}\n"
        (path := tmp_path / f"{name}{suffix}").write_text(text)
        return str(path)

    field, stars = (0, 60, 10), [(355, 58, 2), (8, 64, 1)]
    footprint = Footprint(
        mask=write_mask("field", [field]), veto=[write_mask("first", stars[:1]), write_mask("second", stars[1:])]
    )
    ra, dec = Footprint(ra=(-30, 30), dec=(45, 75)).sample_directions(5000, np.random.default_rng(0))
    coordinates = SkyCoord(ra, dec, unit="deg")
    is_in_field, is_in_first_veto, is_in_second_veto = (
        coordinates.separation(SkyCoord(*circle[:2], unit="deg")).deg < circle[2] for circle in [field, *stars]
    )
    assert is_in_first_veto.any() and is_in_second_veto.any()
    np.testing.assert_array_equal(
        footprint.compute_coverage_mask(ra, dec), is_in_field & ~is_in_first_veto & ~is_in_second_veto
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mask.txt", "1 2\n", "three columns"),
        ("mask.txt", "1 2 3\n10 95 3\n", "row 2"),
        ("mask.txt", "1 2 3\n", "less than 0.1%"),
        ("mask.ply", "1 2 3\n", "not a file of mangle polygons"),
    ],
)
def test_invalid_masks_are_rejected(tmp_path, name, text, message):
    if name.endswith("ply"):
        pytest.importorskip("pymangle")
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        Footprint(mask=str(path)).sample_directions(10, np.random.default_rng(0))


def test_collision_rate_matches_probability():
    rng = np.random.default_rng(0)
    first = SkyCoord(*np.reshape(np.meshgrid(np.arange(0, 360, 2), np.arange(-80, 80)), (2, -1)), unit="deg")
    separations = rng.choice([1, 61.9, 62.1], len(first))
    second = first.directional_offset_by(rng.uniform(0, 6.3, len(first)), np.radians(separations / 3600))
    ra, dec = np.append(first.ra.deg, second.ra.deg), np.append(first.dec.deg, second.dec.deg)
    is_collided = sample_fibre_collisions(ra, dec, 62 / 3600, 0.6, rng).reshape(2, -1)
    assert not is_collided[:, separations > 62].any() and not is_collided.all(axis=0).any()
    for separation in 1, 61.9:
        assert is_collided[:, separations == separation].mean(axis=1) == pytest.approx([0.3, 0.3], abs=0.015)
    assert sample_fibre_collisions(np.zeros(5), np.zeros(5), 62 / 3600, 1.0, rng).sum() == 4
