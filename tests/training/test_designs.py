import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.training.boxes import TIER_1, TIER_2, WIDE_BOUNDS, build_model_bounds, validate_ranges
from heft_likelihoods.training.design_file import read_design, write_design
from heft_likelihoods.training.designs import (
    DESIGN_BUILDERS,
    DESIGN_KINDS,
    build_design,
    build_maximin_design,
    build_two_tier_design,
)


@pytest.mark.parametrize("kind", DESIGN_KINDS)
def test_points_span_bounds_and_satisfy_derived_bounds(kind):
    parameter_bounds = {**WIDE_BOUNDS, "ns": (0.96, 0.96), "omega_m": (0.2, 0.5)}
    points = build_design(parameter_bounds, 500, kind=kind)
    values = {name: np.array([point[name] for point in points]) for name in TIER_1}
    values |= {"omega_m": Cosmology(**values).omega_m}
    assert len(points) == 500
    assert -0.4 < max(values["w"] + values["wa"]) <= -0.3
    for name, column in values.items():
        low, high = parameter_bounds[name]
        assert low <= column.min() <= low + 0.05 * (high - low)
        assert high >= column.max() >= high - 0.05 * (high - low)


def test_latin_hypercube_has_one_point_per_stratum():
    assert sorted(int(point["H0"]) for point in build_design({"H0": (52, 82)}, 30)) == list(range(52, 82))


def test_smaller_sobol_design_is_prefix_of_larger():
    assert build_design(WIDE_BOUNDS, 100, kind="edges")[:37] == build_design(WIDE_BOUNDS, 37, kind="edges")
    assert build_design(WIDE_BOUNDS, 5, seed=1, kind="edges") != build_design(WIDE_BOUNDS, 5, seed=2, kind="edges")


def test_infeasible_bounds_and_unknown_kind_raise():
    with pytest.raises(InputError, match=r"satisfy -5 <= w \+ wa <= -0.3"):
        build_design({**WIDE_BOUNDS, "w": (-0.1, 0), "wa": (0, 0.5)}, 4)
    with pytest.raises(InputError, match="Did you mean 'sobol'"):
        build_design(WIDE_BOUNDS, 4, kind="sobel")


def scale_to_unit_cube(points, parameter_bounds=TIER_1):
    low, high = np.transpose([parameter_bounds[name] for name in PARAMETER_NAMES])
    rows = np.array([[point[name] for name in PARAMETER_NAMES] for point in points])
    return (rows - low) / (high - low)


def test_maximin_design_is_latin_with_larger_min_distance_than_random():
    points = scale_to_unit_cube(build_maximin_design(TIER_1, 40))
    np.testing.assert_array_equal(np.sort((40 * points).astype(int), axis=0).T, [np.arange(40)] * 8)
    random_min_distances = [pdist(scale_to_unit_cube(build_design(TIER_1, 40, seed))).min() for seed in range(100)]
    assert pdist(points).min() > max(random_min_distances)


@pytest.mark.parametrize("kind", DESIGN_BUILDERS)
def test_extension_preserves_existing_points_and_separation(kind, tmp_path):
    write_design(tmp_path / "old.txt", existing := build_two_tier_design(TIER_1, 16, 0, kind, 0))
    extended_points = build_two_tier_design(TIER_1, 32, 0, kind, 0, read_design(tmp_path / "old.txt"))
    assert extended_points[:16] == existing and len(extended_points) == 32
    assert not np.isin(scale_to_unit_cube(extended_points[16:]), scale_to_unit_cube(existing)).any()
    min_distance = cdist(scale_to_unit_cube(existing), scale_to_unit_cube(extended_points[16:])).min()
    assert min_distance > {"maximin": 0.65, "sobol": 0.3}[kind]


def test_two_tier_design_has_requested_tier_2_count():
    points = scale_to_unit_cube(build_two_tier_design(TIER_1, 20, 8, "maximin", 0), TIER_2)
    assert ((points >= 0) & (points <= 1)).all(1).tolist() == [True] * 8 + [False] * 12


def test_model_fixes_parameters_unless_overridden():
    points = build_two_tier_design(build_model_bounds("lcdm", 1, {"w": (-1.2, -0.8)}), 10, 3, "maximin", 0)
    assert {(point["mnu"], point["wa"]) for point in points} == {(0.06, 0)}
    assert len({point["w"] for point in points}) == 10


def test_early_w_is_bounded():
    points = build_maximin_design(build_model_bounds(ranges={"wa": (-1, 1)}), 50)
    assert -0.5 < max(point["w"] + point["wa"] for point in points) <= -0.3


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([("omch", 0.1, 0.2)], "Did you mean 'omch2'"),
        ([("H0", 80, 60)], "LOW <= HIGH"),
        ([("As", 1, 3)], "expected 1e-10 <= LOW"),
    ],
)
def test_invalid_ranges_raise(ranges, message):
    with pytest.raises(InputError, match=message):
        validate_ranges(ranges)
