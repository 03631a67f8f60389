"""Space-filling designs: sets of cosmologies within parameter bounds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

import numpy as np
from numpy.typing import NDArray
from scipy.stats import qmc

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.inputs import evaluate_bounds, format_parameter_bounds
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK
from heft_likelihoods.training.boxes import TIER_2, ParameterBounds

Params = dict[str, float]

DESIGN_KINDS = ("latin", "sobol", "edges", "faces")

_DERIVED_NAMES = ("w + wa", "omega_m")
_MAX_OVERSAMPLING = 1000  # draws per requested point, before the derived bounds are considered infeasible
_SWAP_COUNT = 400
_SEED_STRIDE = 1_000_003
_EDGE_CONCENTRATION = 0.6  # of the "edges" design: 0 is uniform, and at 1 the density diverges at the bounds


def build_design(
    parameter_bounds: ParameterBounds, point_count: int, seed: int = 0, kind: str = "latin"
) -> list[Params]:
    """Sample `point_count` points within `parameter_bounds`.

    Args:
        parameter_bounds: The range of each parameter. Bounds on "w + wa" and "omega_m" are applied by rejection.
        point_count: The number of points.
        seed: The random seed.
        kind: "latin" is a Latin hypercube. "sobol" is a scrambled Sobol sequence, so a smaller design is a prefix of a
            larger one. "edges" is that sequence with a higher density near the bounds, where fits are least accurate.
            "faces" puts half of all values on a bound.
    """
    if kind not in DESIGN_KINDS:
        raise InputError(f"Unknown kind of design {kind!r}. {format_suggestion(kind, DESIGN_KINDS)}")
    names = [name for name in parameter_bounds if name not in _DERIVED_NAMES]
    low, high = np.transpose([parameter_bounds[name] for name in names])
    derived_bounds = {name: parameter_bounds[name] for name in _DERIVED_NAMES if name in parameter_bounds}
    draw_count = point_count
    while draw_count <= _MAX_OVERSAMPLING * point_count:
        values = low + (high - low) * _sample_unit_cube(len(names), draw_count, seed, kind)
        if derived_bounds:
            cosmologies = replace(PLANCK, **dict(zip(names, values.T, strict=True)))
            masks = (is_valid for *_, is_valid in evaluate_bounds(cosmologies, derived_bounds))
            values = values[reduce(and_, masks, np.full(draw_count, True))]
        if len(values) >= point_count:
            return [dict(zip(names, row, strict=True)) for row in values[:point_count].tolist()]
        draw_count += draw_count // 8 + 1
    constraints = " and ".join(format_parameter_bounds(name, parameter_bounds) for name in derived_bounds)
    raise InputError(f"Fewer than 1 in {_MAX_OVERSAMPLING} points within the parameter bounds satisfy {constraints}.")


def build_maximin_design(
    parameter_bounds: ParameterBounds, point_count: int, seed: int = 0, existing: Sequence[Params] = ()
) -> list[Params]:
    """Build a Latin hypercube of `point_count` points with a large minimum distance to each other and to `existing`.

    The point with the nearest neighbour swaps one coordinate with a random point. The swap is accepted if both
    points' nearest-neighbour distances then exceed that minimum.
    """
    seed += _SEED_STRIDE * len(existing)  # otherwise, doubling a suite would start from the same hypercube
    values = convert_to_rows([*build_design(parameter_bounds, point_count, seed, "latin"), *existing])
    widths = np.array([parameter_bounds[name][1] - parameter_bounds[name][0] for name in PARAMETER_NAMES])
    scale = np.divide(1, widths, out=np.zeros(len(PARAMETER_NAMES)), where=widths > 0)
    max_early_w = parameter_bounds.get("w + wa", (0, np.inf))[1]

    def compute_separation(i: int) -> float:
        """Compute the squared distance from point `i` to its nearest neighbour."""
        squared_distances = (((values - values[i]) * scale) ** 2).sum(1)
        squared_distances[i] = np.inf
        return squared_distances.min()

    rng = np.random.default_rng(seed)
    # An entry may be stale. It is recomputed when it is next the minimum.
    separations = np.array([compute_separation(i) for i in range(point_count)])
    partners, columns = rng.integers(point_count, size=_SWAP_COUNT), rng.choice(np.flatnonzero(widths), _SWAP_COUNT)
    for j, column in zip(partners, columns, strict=True):
        i = int(separations.argmin())
        separations[i] = compute_separation(i)
        values[[i, j], column] = values[[j, i], column]
        trial_separations = compute_separation(i), compute_separation(j)
        if min(trial_separations) > separations[i] and values[[i, j], -2:].sum(1).max() <= max_early_w:
            separations[[i, j]] = trial_separations
        else:
            values[[i, j], column] = values[[j, i], column]
    return convert_to_points(values[:point_count])


def build_sobol_design(
    parameter_bounds: ParameterBounds, point_count: int, seed: int = 0, existing: Sequence[Params] = ()
) -> list[Params]:
    """Return the first `point_count` points of a scrambled Sobol sequence that are not in `existing`."""
    existing_rows = set(map(tuple, convert_to_rows(existing).astype(np.float32)))
    sequence = build_design(parameter_bounds, point_count + len(existing), seed, "sobol")
    rows = convert_to_rows(sequence).astype(np.float32)
    return [point for point, row in zip(sequence, rows, strict=True) if tuple(row) not in existing_rows][:point_count]


DESIGN_BUILDERS = {"maximin": build_maximin_design, "sobol": build_sobol_design}


def build_two_tier_design(
    parameter_bounds: ParameterBounds,
    total_count: int,
    tier_2_count: int,
    kind: str,
    seed: int,
    existing: Sequence[Params] = (),
) -> list[Params]:
    """Extend `existing` to `total_count` points, of which the first `tier_2_count` new ones are within tier 2."""
    new_count = total_count - len(existing)
    if new_count < 1:
        raise InputError(
            f"The suite already has {len(existing)} simulations. COUNT={total_count} is the total; increase it."
        )
    if tier_2_count > new_count:
        raise InputError(f"--in-tier-2 {tier_2_count} exceeds the number of new simulations, {new_count}.")
    tier_2_bounds = {
        **parameter_bounds,
        **{name: _intersect_ranges(parameter_bounds[name], TIER_2[name]) for name in PARAMETER_NAMES},
    }
    disjoint_names = [name for name in PARAMETER_NAMES if tier_2_bounds[name][0] > tier_2_bounds[name][1]]
    if tier_2_count and disjoint_names:
        raise InputError(f"--in-tier-2 {tier_2_count}: the range of {disjoint_names[0]} does not overlap tier 2.")
    points = list(existing)
    for tier_bounds, point_count in (tier_2_bounds, tier_2_count), (parameter_bounds, new_count - tier_2_count):
        if point_count:
            points += DESIGN_BUILDERS[kind](tier_bounds, point_count, seed, points)
    return points


def convert_to_points(rows: NDArray) -> list[Params]:
    """Convert `rows`, shape (point, `PARAMETER_NAMES`), to dictionaries."""
    return [dict(zip(PARAMETER_NAMES, row, strict=True)) for row in rows.tolist()]


def convert_to_rows(points: Sequence[Params]) -> NDArray:
    """Convert `points` to an array of shape (point, `PARAMETER_NAMES`)."""
    return np.array([[point[name] for name in PARAMETER_NAMES] for point in points]).reshape(-1, len(PARAMETER_NAMES))


def _sample_unit_cube(dimension: int, point_count: int, seed: int, kind: str) -> NDArray:
    """Sample a design of `kind` in the unit cube, shape (point_count, dimension)."""
    if kind == "latin":
        return qmc.LatinHypercube(dimension, seed=seed).random(point_count)
    points = qmc.Sobol(dimension, seed=seed).random_base2(int(point_count).bit_length())[:point_count]
    if kind == "faces":
        return (2 * points - 0.5).clip(0, 1)
    return points if kind == "sobol" else points - _EDGE_CONCENTRATION * np.sin(2 * np.pi * points) / (2 * np.pi)


def _intersect_ranges(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    """Intersect two ranges, unless `first` is a fixed value."""
    return first if first[0] == first[1] else (max(first[0], second[0]), min(first[1], second[1]))
