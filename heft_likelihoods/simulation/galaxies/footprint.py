"""Angular footprints and fibre collisions. Angles are in degrees."""

from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator
from scipy.spatial import KDTree

from heft_likelihoods.core.configuration import Options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.masks import is_polygon_file, read_circles, read_polygons

_Declination = Annotated[float, Field(ge=-90, le=90)]
_BATCH_SIZE = 2**18
_MIN_COVERAGE = 1e-3  # fraction of the RA and Dec ranges


class Footprint(Options):
    """The directions within the `ra` and `dec` ranges and within `mask`, and outside every `veto`.

    A file contains mangle polygons or a table of circles (RA, Dec, radius). A polygon of weight 0 is excluded from a
    `mask`, but is applied in a `veto`.
    """

    ra: tuple[float, float] = (0.0, 360.0)  # eastwards from the first value to the second; the range may include 0
    dec: tuple[_Declination, _Declination] = (-90.0, 90.0)
    mask: str | None = None
    veto: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.ra[0] == self.ra[1] or self.dec[0] >= self.dec[1]:
            raise ValueError(
                f"ra = {list(self.ra)} and dec = {list(self.dec)} have zero area. Give each as [from, to]."
            )
        return self

    @property
    def files(self) -> list[str]:
        """The paths of the mask and veto files."""
        return [*filter(None, [self.mask]), *self.veto]

    @property
    def ra_width(self) -> float:
        """The extent of the RA range in degrees."""
        return (self.ra[1] - self.ra[0]) % 360 or 360.0

    def compute_coverage_mask(self, ra: NDArray, dec: NDArray) -> NDArray:
        """Compute a boolean mask of the directions that lie in the footprint."""
        is_covered = ((ra - self.ra[0]) % 360 <= self.ra_width) & (dec >= self.dec[0]) & (dec <= self.dec[1])
        for path, is_veto in [(self.mask, False), *((path, True) for path in self.veto)]:
            if path is not None and is_covered.any():
                is_covered[is_covered] = _compute_file_mask(path, ra[is_covered], dec[is_covered], is_veto) != is_veto
        return is_covered

    def sample_directions(self, count: int, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Sample the RA and Dec of `count` directions uniformly over the footprint."""
        low, high = np.sin(np.radians(self.dec))
        batches: list[NDArray] = []
        while (accepted_count := sum(batch.shape[1] for batch in batches)) < count:
            if accepted_count < (len(batches) - 1) * _BATCH_SIZE * _MIN_COVERAGE:
                raise InputError(
                    f"The masks {', '.join(self.files)} cover less than {_MIN_COVERAGE:.1%} of ra = {list(self.ra)}, "
                    f"dec = {list(self.dec)}. Narrow those ranges to the survey."
                )
            ra = (self.ra[0] + self.ra_width * rng.random(_BATCH_SIZE)) % 360
            dec = np.degrees(np.arcsin(rng.uniform(low, high, _BATCH_SIZE)))
            batches.append(np.stack([ra, dec])[:, self.compute_coverage_mask(ra, dec)])
        ra, dec = np.concatenate(batches, axis=1)[:, :count]
        return ra, dec


def compute_unit_vectors(ra: ArrayLike, dec: ArrayLike) -> NDArray:
    """Convert RA and Dec to unit vectors, shape (direction_count, 3)."""
    ra, dec = np.radians(ra), np.radians(dec)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)


def compute_sky_coordinates(vectors: NDArray) -> tuple[NDArray, NDArray]:
    """Compute the RA and Dec of `vectors`, shape (point_count, 3)."""
    x, y, z = vectors.T
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


def sample_fibre_collisions(
    ra: NDArray, dec: NDArray, angle: float, probability: float, rng: np.random.Generator
) -> NDArray:
    """Sample a boolean mask of the galaxies that receive no fibre.

    Each pair closer than `angle` loses one random member with `probability`.
    """
    pairs = KDTree(compute_unit_vectors(ra, dec)).query_pairs(_compute_chord_length(angle), output_type="ndarray")
    first, second = pairs[rng.random(len(pairs)) < probability].T
    # A common priority order for all pairs keeps at least one member of every collision group.
    priority, is_collided = rng.random(len(ra)), np.zeros(len(ra), bool)
    is_collided[np.where(priority[first] < priority[second], first, second)] = True
    return is_collided


def _compute_chord_length(angle: ArrayLike) -> NDArray:
    return 2 * np.sin(np.radians(angle) / 2)


def _compute_file_mask(path: str, ra: NDArray, dec: NDArray, is_veto: bool) -> NDArray:
    """Compute a boolean mask of the directions within the polygons or circles of the file at `path`."""
    if is_polygon_file(path):
        polygons = read_polygons(path)
        return polygons.find_vetoed(ra, dec) if is_veto else polygons.find_observed(ra, dec)
    circles = read_circles(path)
    tree = KDTree(compute_unit_vectors(ra, dec), balanced_tree=False)
    indices_by_circle = tree.query_ball_point(
        compute_unit_vectors(*circles[:, :2].T), _compute_chord_length(circles[:, 2]), return_sorted=False
    )
    is_inside = np.zeros(len(ra), bool)
    for point_indices in filter(None, indices_by_circle):
        is_inside[point_indices] = True
    return is_inside
