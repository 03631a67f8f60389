"""Survey catalogues cut from a periodic box of galaxies.

The survey volume is cut from the periodic replications of the box, in the orientation that minimises duplication. If a
volume-preserving cuboid (Carlson & White 2010, arXiv:1003.3178) contains the survey, an orientation without any exists.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator
from scipy.interpolate import CubicSpline
from scipy.ndimage import map_coordinates
from scipy.signal import correlate
from scipy.spatial.transform import Rotation

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.configuration import Options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, compute_background
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.data.text_tables.columns import ColumnOptions, select_columns
from heft_likelihoods.data.text_tables.files import load_table
from heft_likelihoods.data.text_tables.headers import normalise_name
from heft_likelihoods.data.text_tables.readers import build_redshift_tracer
from heft_likelihoods.simulation.galaxies.footprint import (
    Footprint,
    compute_sky_coordinates,
    compute_unit_vectors,
    sample_fibre_collisions,
)
from heft_likelihoods.simulation.galaxies.hod import Galaxies
from heft_likelihoods.simulation.galaxies.masks import ARCSECOND

SPEED_OF_LIGHT = 100 * HUBBLE_DISTANCE  # km/s

_Z = np.expm1(np.linspace(0, np.log(21), 256))
_Probability = Annotated[float, Field(ge=0, le=1)]
_Redshift = Annotated[float, Field(ge=0, le=10)]
_VOXEL_COUNT = 64  # per dimension of the overlap mesh
_ROTATION_COUNT = 4000
_MAX_BOX_COUNT = 8  # along the survey's longest side
_FOOTPRINT_SAMPLE_COUNT = 50_000
_EXTENT_MARGIN = 0.1  # fraction of the survey's size
_BIN_EXTENSION = 0.5001  # in bin widths, with a margin for rounding errors
_compute_distances = compile_function(lambda cosmology: compute_background(cosmology, _Z).chi, call_count="few")


class Collisions(Options):
    """Fibre collisions. The defaults are BOSS's."""

    angle: float = Field(default=62.0, gt=0, le=600)  # arcseconds
    share: _Probability = 0.6  # probability that a pair closer than `angle` loses one galaxy


class Selection(Footprint):
    """The angular and radial selection function of a survey."""

    z: tuple[_Redshift, _Redshift]
    nz: str | None = None  # a table of z and the comoving number density, of which only the shape is imposed
    collisions: Collisions | None = Collisions()

    @model_validator(mode="after")
    def _validate_redshifts(self) -> Self:
        if self.z[0] >= self.z[1]:
            raise ValueError(f"z = {list(self.z)} is an empty range. Give it as [from, to].")
        return self

    def compute_completeness(self, z: NDArray) -> NDArray:
        """Compute the selection probability at the observed redshift `z`, which is 1 at the maximum of n(z)."""
        is_in_range = (z >= self.z[0]) & (z < self.z[1])
        if self.nz is None:
            return is_in_range * 1.0
        nodes, density = _read_number_density(self.nz)
        # Tables often give the centres of bins.
        covered_range = nodes[[0, -1]] + _BIN_EXTENSION * (nodes[[0, -1]] - nodes[[1, -2]])
        max_density = np.interp(np.clip(nodes, *self.z), nodes, density).max()
        if covered_range[0] > self.z[0] or covered_range[1] < self.z[1] or max_density <= 0:
            raise InputError(
                f"{self.nz}: covers z = {nodes[0]:g} to {nodes[-1]:g}, but must give a number density throughout "
                f"the survey's z = {list(self.z)}."
            )
        return is_in_range * np.interp(z, nodes, density).clip(min=0) / max_density


@dataclass(frozen=True, eq=False)
class SurveyOrientation:
    """The orientation of a survey in the periodic box of one cosmology."""

    selection: Selection
    distance: CubicSpline  # comoving distance in Mpc/h, as a function of z
    rotation: NDArray  # the matrix from box coordinates to equatorial coordinates
    extent: NDArray  # (2, 3): the corners of the survey's bounding box, in box coordinates
    mean_repeat_count: float  # the mean number of periodic images of a survey point that also lie in the survey


def build_distance_spline(cosmology: Cosmology) -> CubicSpline:
    """Build a spline of the comoving distance in Mpc/h, for redshifts up to 20."""
    return CubicSpline(_Z, _compute_distances(cosmology))


def orient_survey(selection: Selection, cosmology: Cosmology, box: float) -> SurveyOrientation:
    """Find the orientation, among random rotations, that minimises duplication of a box of side `box` in Mpc/h."""
    distance, unit_vectors = build_distance_spline(cosmology), _sample_unit_vectors(selection)
    min_distance, max_distance = distance(selection.z)
    boundary_points = np.concatenate([min_distance * unit_vectors, max_distance * unit_vectors])
    if (size := np.ptp(boundary_points, axis=0).max()) > _MAX_BOX_COUNT * box:
        raise InputError(
            f"The survey is {size:.0f} Mpc/h across for omegam = {cosmology.omega_m:.3g}, and would repeat a box of "
            f"{box:g} many times. Use a larger box or a smaller survey."
        )
    overlap, voxel_size = _compute_self_overlap(selection, boundary_points, min_distance, max_distance)
    max_offset = int(np.linalg.norm(np.ptp(boundary_points, axis=0)) / box) + 1
    offsets = range(-max_offset, max_offset + 1)
    images = box * np.array([offset for offset in product(offsets, repeat=3) if offset > (0, 0, 0)])
    rotations = Rotation.random(_ROTATION_COUNT, np.random.default_rng(0)).as_matrix()
    repeat_counts = [
        2 * map_coordinates(overlap, rotation @ images.T / voxel_size + _VOXEL_COUNT - 1, order=1).sum()
        for rotation in rotations
    ]
    rotation = rotations[np.argmin(repeat_counts)]
    # The sampled directions are sparse, so the survey extends slightly beyond their bounding box.
    box_points = boundary_points @ rotation
    margin = _EXTENT_MARGIN * size
    extent = np.array([box_points.min(axis=0) - margin, box_points.max(axis=0) + margin])
    return SurveyOrientation(selection, distance, rotation, extent, float(min(repeat_counts)))


def observe_galaxies(
    galaxies: Galaxies, orientation: SurveyOrientation, rng: np.random.Generator
) -> tuple[NDArray, NDArray, NDArray]:
    """Return the RA, Dec and observed redshift of the selected galaxies, for a random observer position in the box."""
    selection, box = orientation.selection, galaxies.epoch.box
    redshift_spline = CubicSpline(orientation.distance(_Z), _Z)
    max_doppler_shift = np.linalg.norm(galaxies.velocity, axis=1).max(initial=0) / SPEED_OF_LIGHT
    cosmological_z_range = (1 + np.array(selection.z)) / [1 + max_doppler_shift, 1 - max_doppler_shift] - 1
    min_distance, max_distance = orientation.distance(cosmological_z_range)
    margin = np.abs([min_distance, max_distance] - orientation.distance(selection.z)).max()
    low, high = orientation.extent + np.array([[-margin], [margin]])
    first_image = (galaxies.position - rng.uniform(0, box, 3) - low) % box + low
    columns_by_image = []
    for image in np.ndindex(*np.ceil((high - low) / box).astype(int)):
        position = first_image + box * np.array(image)
        r = np.sqrt(np.einsum("ij,ij->i", position, position))
        indices = np.flatnonzero((r > min_distance) & (r < max_distance))
        position, r = position[indices], r[indices]
        radial_velocity = np.einsum("ij,ij->i", position, galaxies.velocity[indices]) / r
        observed_z = (1 + redshift_spline(r)) * (1 + radial_velocity / SPEED_OF_LIGHT) - 1
        columns_by_image.append([*compute_sky_coordinates(position @ orientation.rotation.T), observed_z])
    ra, dec, z = np.concatenate(columns_by_image, axis=1)
    is_observed = rng.random(len(z)) < selection.compute_completeness(z)
    is_observed[is_observed] = selection.compute_coverage_mask(ra[is_observed], dec[is_observed])
    if collisions := selection.collisions:
        is_observed[is_observed] = ~sample_fibre_collisions(
            ra[is_observed], dec[is_observed], collisions.angle * ARCSECOND, collisions.share, rng
        )
    return ra[is_observed], dec[is_observed], z[is_observed]


def _read_number_density(path: str) -> tuple[NDArray, NDArray]:
    """Read z in ascending order and the comoving number density. Raise `InputError` for a column of counts."""
    table = load_table(path)
    density_names = [name for name in table.names if re.match("nbar|(comoving)?(number)?density", normalise_name(name))]
    columns = select_columns(table, ColumnOptions(column=density_names[0] if len(density_names) == 1 else None), "nz")
    if re.match("dndz|counts?|ngal|number$|pz|pdf", normalise_name(columns.name)):
        raise InputError(
            f"{path}: column {columns.name!r} counts galaxies, but `nz` is a comoving number density. Divide it by the "
            "comoving volume of each bin, and name it nbar."
        )
    tracer = build_redshift_tracer("galaxies", columns.get_centres(), columns.values, path)
    return np.asarray(tracer.z), np.asarray(tracer.nz)


@lru_cache(maxsize=2)
def _sample_unit_vectors(selection: Selection) -> NDArray:
    """Sample unit vectors uniformly over the footprint, ignoring vetoes."""
    ra, dec = _remove_vetoes(selection).sample_directions(_FOOTPRINT_SAMPLE_COUNT, np.random.default_rng(0))
    return compute_unit_vectors(ra, dec)


def _remove_vetoes(selection: Selection) -> Footprint:
    return Footprint(ra=selection.ra, dec=selection.dec, mask=selection.mask)


def _compute_self_overlap(
    selection: Selection, boundary_points: NDArray, min_distance: float, max_distance: float
) -> tuple[NDArray, NDArray]:
    """Compute the survey volume's normalised autocorrelation on a mesh centred on zero lag, and the voxel size."""
    voxel_size = np.ptp(boundary_points, axis=0) / _VOXEL_COUNT
    centres = boundary_points.min(axis=0) + (np.indices((_VOXEL_COUNT,) * 3).reshape(3, -1).T + 0.5) * voxel_size
    r = np.linalg.norm(centres, axis=1)
    is_inside = (r > min_distance) & (r < max_distance)
    is_inside[is_inside] = _remove_vetoes(selection).compute_coverage_mask(*compute_sky_coordinates(centres[is_inside]))
    occupancy = is_inside.reshape((_VOXEL_COUNT,) * 3) * 1.0
    return correlate(occupancy, occupancy, method="fft").round() / max(occupancy.sum(), 1), voxel_size[:, None]
