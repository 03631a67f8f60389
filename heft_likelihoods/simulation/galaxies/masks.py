"""Mask files: mangle polygons, and tables of circles."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.data.catalogue_files import DEC, RA, Role, read_columns
from heft_likelihoods.data.text_tables.files import get_file_signature

ARCSECOND = 1 / 3600  # degrees

_RADIUS: Role = ("RADIUS", r"R|RAD|(MASK|VETO)_?(R|RADIUS)")


@dataclass(frozen=True)
class Polygons:
    """Mangle polygons. `holes` contains those of weight 0, if the file also has positive weights."""

    path: str
    mangle: Any
    holes: Any | None

    def find_observed(self, ra: NDArray, dec: NDArray) -> NDArray:
        """Return a boolean mask of the directions, in degrees, that lie in a polygon of positive weight."""
        is_observed = self.mangle.weight(ra, dec) > 0
        # pymangle uses the first polygon that contains a point, whereas mangle uses the last.
        if self.holes is not None and (self.holes.polyid(ra, dec)[is_observed] >= 0).any():
            raise InputError(
                f"{self.path}: polygons of weight 0 overlap others. Resolve them with mangle's balkanize, or move them "
                "to a `veto` file."
            )
        return is_observed

    def find_vetoed(self, ra: NDArray, dec: NDArray) -> NDArray:
        """Return a boolean mask of the directions, in degrees, that lie in any polygon."""
        if self.holes is not None:
            raise InputError(
                f"{self.path}: has polygons of weight 0 and of positive weight, so it is ambiguous as a `veto`. Keep "
                "only the polygons to exclude."
            )
        return self.mangle.polyid(ra, dec) >= 0


def is_polygon_file(path: str) -> bool:
    """Return whether `path` has the suffix of a mangle polygon file."""
    return Path(path).suffix.lower() in (".ply", ".pol")


def read_polygons(path: str) -> Polygons:
    """Read a mangle polygon file. The result is cached until the file changes."""
    return _read_polygons(path, get_file_signature(path))


def read_circles(path: str) -> NDArray:
    """Return the RA, Dec and radius of each circle in degrees, with shape (circle_count, 3).

    A radius without a declared unit is in arcseconds.
    """
    roles = RA, DEC, _RADIUS
    table = read_columns(path, roles)
    if not table.names and len(table.arrays) != len(roles):
        raise InputError(
            f"{path}: has {len(table.arrays)} unnamed columns. Circles need three columns: RA, Dec and the radius in "
            "arcseconds. Mangle polygons go in a file named *.ply."
        )
    ra_column, dec_column, radius_column = (table.locate_role(role, index) for index, role in enumerate(roles))
    ra, dec = table.read_sky_coordinates(ra_column, dec_column)
    unit = table.get_degrees_per_unit(radius_column)
    radius = table[radius_column] * (unit or ARCSECOND)
    circles = np.column_stack([ra, dec, radius])
    if not (is_valid := np.isfinite(ra) & (abs(dec) <= 90) & (radius > 0) & (radius <= 180)).all():
        row = is_valid.argmin()
        raise InputError(
            f"{path}: row {row + 1}, {circles[row].tolist()} in degrees, is not a valid RA, Dec and radius."
        )
    if unit is None and np.median(radius) < ARCSECOND:
        raise InputError(
            f"{path}: the median radius is {np.median(radius) / ARCSECOND:.3g} arcseconds. Name the column radius_deg, "
            "radius_arcmin or radius_arcsec."
        )
    return circles


@lru_cache(maxsize=16)
def _read_polygons(name: str, file_signature: tuple[Path, int, int]) -> Polygons:
    load_mangle = import_optional("pymangle", "mangle").Mangle
    try:
        mangle = load_mangle(str(file_signature[0]))
    except OSError:
        raise InputError(f"{name}: not a file of mangle polygons. Convert it with mangle's poly2poly.") from None
    header, *polygons = re.split(rb"(?m)^[ \t]*(?=polygon\s)", file_signature[0].read_bytes())
    if len(polygons) > mangle.npoly:
        raise InputError(
            f"{name}: contains {len(polygons)} polygons, but its header declares {mangle.npoly}. Merge files with "
            "mangle's poly2poly, or list them separately."
        )
    is_hole = mangle.weights <= 0
    if is_hole.all() or not is_hole.any():
        return Polygons(name, mangle, None)
    header = re.sub(rb"\d+(?=\s+polygons)", b"%d" % is_hole.sum(), header)
    with TemporaryDirectory() as directory:
        path = Path(directory, "holes.ply")
        path.write_bytes(header + b"".join(polygons[index] for index in np.flatnonzero(is_hole)))
        return Polygons(name, mangle, load_mangle(str(path)))
