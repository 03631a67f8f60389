"""Catalogues of galaxies or randoms, and their readers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.data.catalogue_files import CARTESIAN, DEC, RA, Columns, Role, matches_role, read_columns
from heft_likelihoods.sbi.catalogue_weights import (
    WEIGHT,
    compute_weights_with_collisions,
    find_weight_columns,
    has_additive_weights,
    has_omitted_collisions,
    has_sdss_weights,
    multiply_weights,
    select_default_columns,
)
from heft_likelihoods.simulation.galaxies.box_extent import validate_box_extent

__all__ = ["Catalogue", "Selection", "read_points", "read_survey"]

ROLES: dict[str, Role] = {
    "ra": RA,
    "dec": DEC,
    "z": ("Z|REDSHIFT", "Z_?(SPEC|OBS|RSD|RED|COSMO|TRUE)"),
    "fkp": ("WEIGHT_FKP", "(WT?_?)?FKP(_?WEIGHTS?)?"),
    "density": ("NX", "NZ", "NBAR", "N_Z|N_BAR|NOFZ"),
}
"""The column name patterns of each quantity of a survey."""

_COORDINATES = ("ra", "dec", "z")
_VALID_RANGES = {
    "ra": (-360, 360),
    "dec": (-90, 90),
    "z": (0, 20),
    "weights": (0, np.inf),
    "fkp": (0, np.inf),
    "density": (0, np.inf),
}


@dataclass(frozen=True)
class Catalogue:
    """Objects on the sky. Every array has shape (object_count,).

    Attributes:
        ra: Right ascension in degrees.
        dec: Declination in degrees.
        z: Redshift.
        weights: Systematic weights, excluding the FKP weight. The default is equal weights.
        fkp: FKP weights.
        density: Expected density of weighted galaxies at each object, in (h/Mpc)³.
        source: Label of the catalogue in messages.
    """

    ra: NDArray
    dec: NDArray
    z: NDArray
    weights: NDArray | None = None
    fkp: NDArray | None = None
    density: NDArray | None = None
    source: str = "catalogue"

    def __post_init__(self) -> None:
        for name, (low, high) in _VALID_RANGES.items():
            if (raw_values := getattr(self, name)) is None:
                continue
            values = np.asarray(raw_values, float)
            object.__setattr__(self, name, values)
            if values.shape != (len(self),):
                raise InputError(f"{self.source}: {name} has shape {values.shape}, but ra has {len(self)} entries.")
            if (is_invalid := ~(np.isfinite(values) & (values >= low) & (values <= high))).any():
                raise InputError(
                    f"{self.source}: {name} = {values[is_invalid.argmax()]:g} must be finite and from {low} to {high}; "
                    f"{is_invalid.sum()} of {len(self)} objects are invalid. Check the columns, or remove those rows."
                )
        if len(self) < 3 or not self.systematic_weights.sum() > 0:
            raise InputError(
                f"{self.source}: expected at least 3 objects and a positive total weight; found {len(self)} objects."
            )

    def __len__(self) -> int:
        return np.size(self.ra)

    @property
    def systematic_weights(self) -> NDArray:
        """The `weights`, or ones."""
        return np.ones(len(self)) if self.weights is None else self.weights


@dataclass(frozen=True)
class Selection:
    """The columns and rows to read from a survey's files.

    Attributes:
        names: The column for any of the `ROLES`. "none" ignores an optional column.
        weights: Columns to multiply. The default is WEIGHT, or else the systematic weights of BOSS and eBOSS.
        has_collision_weights: Whether the default weights include WEIGHT_CP.
        z_range: Redshift range, ends included.
    """

    names: Mapping[str, str] | None = None
    weights: Sequence[str] | None = None
    has_collision_weights: bool = False
    z_range: tuple[float, float] = (-np.inf, np.inf)


def read_points(path: str | Path, weights: Sequence[str] | None = None) -> tuple[NDArray, NDArray | None, str]:
    """Read the points of a periodic box.

    Args:
        path: A table with the columns x, y and z. Without column names they are the first three.
        weights: Columns to multiply. The default is WEIGHT, or else the systematic weights of BOSS and eBOSS.

    Returns:
        Positions in Mpc/h, shape (point_count, 3); the weights, or None for equal weights; and their formula.
    """
    table = read_columns(path, CARTESIAN, [*RA, *DEC, *WEIGHT, *map(re.escape, weights or ())])
    if table.find_name(RA) and not table.find_name(CARTESIAN[0]):
        raise InputError(f"{path}: has ra, not x, y and z. A survey needs --randoms.")
    if not table.names and len(table.arrays) != 3 and (weights is None or len(table.arrays) < 3):
        raise InputError(
            f"{path}: has {len(table.arrays)} unnamed columns; expected x, y, z. Name the columns, or pass --weights "
            "with the 0-based indices of the weight columns, or none."
        )
    columns = {axis: table.locate_role(CARTESIAN[index], index) for index, axis in enumerate("xyz")}
    positions = np.stack([table.read_length(column) for column in columns.values()], axis=-1)
    if weights is None:
        weights = select_default_columns(table, list(filter(None, [table.find_name(ROLES["fkp"])])))
    _validate_weight_columns(table, weights, columns)
    product = multiply_weights(table, weights)
    return positions, product.values, product.formula


def validate_extent(path: str | Path, positions: NDArray, box: float) -> str:
    """Check that `positions` fill the `box`. Return a notice if they extend beyond it, or else ""."""
    validate_box_extent(path, positions, box)
    span = np.ptp(positions, axis=0).max()
    return f"The points span {span:.4g} Mpc/h, and are wrapped into the box of {box:g}." if span > box else ""


def read_survey(data: str | Path, randoms: str | Path, selection: Selection) -> tuple[Catalogue, Catalogue]:
    """Read the galaxies from `data` and the randoms from `randoms`, which may lack any column but ra, dec and z.

    Each catalogue's `source` includes the formula of its weights.
    """
    if unknown_roles := set(selection.names or {}) - set(ROLES):
        raise InputError(f"Unknown column role {min(unknown_roles)!r}. {format_suggestion(min(unknown_roles), ROLES)}")
    if selection.has_collision_weights and selection.weights is not None:
        raise InputError("--collision-weights modifies the default BOSS weights, so it can't be used with --weights.")
    user_columns = [*(selection.names or {}).values(), *(selection.weights or ())]
    optional_names = [*WEIGHT, *ROLES["density"], *map(re.escape, user_columns)]
    roles = [ROLES[role] for role in _COORDINATES]
    galaxy_table, random_table = (read_columns(path, roles, optional_names) for path in (data, randoms))
    is_additive = has_additive_weights(galaxy_table)
    galaxies, density_scale = _build_catalogue(galaxy_table, selection, is_additive, is_galaxy_table=True)
    random_points, _ = _build_catalogue(random_table, selection, is_additive, is_galaxy_table=False)
    return _scale_density(galaxies, density_scale), _scale_density(random_points, density_scale)


def _build_catalogue(
    table: Columns, selection: Selection, is_additive: bool, is_galaxy_table: bool
) -> tuple[Catalogue, float]:
    """Return the selected rows, and the ratio of their weight to the weight that includes WEIGHT_CP."""
    columns = _locate_columns(table, selection, is_galaxy_table)
    arrays = {role: table[column] for role, column in columns.items()}
    arrays["ra"], arrays["dec"] = table.read_sky_coordinates(columns["ra"], columns["dec"])
    weight_columns = _select_weight_columns(table, selection, columns, is_galaxy_table)
    weights = multiply_weights(table, weight_columns)
    if selection.has_collision_weights and (is_galaxy_table or has_sdss_weights(table)):
        weights = compute_weights_with_collisions(table, is_additive)
    if weights.values is not None:
        arrays["weights"] = weights.values
    low, high = selection.z_range
    is_selected = ~((arrays["z"] < low) | (arrays["z"] > high))
    if not is_selected.any():
        raise InputError(
            f"{table.path}: no redshifts from {low:g} to {high:g}; they span {arrays['z'].min():g} to "
            f"{arrays['z'].max():g}."
        )
    source = f"{table.path} ({weights.formula})"
    catalogue = Catalogue(**{role: values[is_selected] for role, values in arrays.items()}, source=source)
    if not (has_sdss_weights(table) and has_omitted_collisions(table, weight_columns)):
        return catalogue, 1.0
    total_weights = np.asarray(compute_weights_with_collisions(table, is_additive).values)
    return catalogue, catalogue.systematic_weights.sum() / total_weights[is_selected].sum()


def _scale_density(catalogue: Catalogue, scale: float) -> Catalogue:
    """Return the catalogue with its density times `scale`: the NZ of BOSS and eBOSS counts the collided galaxies."""
    return catalogue if catalogue.density is None else replace(catalogue, density=scale * catalogue.density)


def _locate_columns(table: Columns, selection: Selection, is_galaxy_table: bool) -> dict[str, str]:
    """Return the column of each of the `ROLES` that the table has."""
    user_columns = dict(selection.names or {})
    if not table.names and len(table.arrays) > 3 and not user_columns and selection.weights is None:
        raise InputError(
            f"{table.path}: has {len(table.arrays)} unnamed columns. Name them in a header, or select those after ra, "
            "dec and z by index, as in --weights 3 --column density=4."
        )
    columns = {}
    for index, (role, patterns) in enumerate(ROLES.items()):
        column = user_columns.get(role)
        if role in _COORDINATES:
            columns[role] = column or table.locate_role(patterns, index)
        elif column is None:
            if name := table.find_name(patterns):
                columns[role] = name
        elif column.lower() != "none" and (is_galaxy_table or table.find_index(column) is not None):
            columns[role] = column
        if column and column.isdecimal() and int(column) < len(table.names):
            name = table.names[int(column)]
            has_known_role = any(matches_role(name, other_role) for other_role in ROLES.values())
            if not matches_role(name, patterns) and has_known_role:
                raise InputError(f"{table.path}: --column {role}={column} selects {name!r}. Select it by name.")
    return columns


def _select_weight_columns(
    table: Columns, selection: Selection, columns: Mapping[str, str], is_galaxy_table: bool
) -> Sequence[str]:
    """Return the columns whose product is the systematic weight. `columns` are those that have other roles."""
    fkp_names = [name for name in table.names if matches_role(name, ROLES["fkp"])]
    used_columns = [*columns.values(), *fkp_names]
    if selection.weights is None:
        return select_default_columns(table, used_columns)
    weights = [column for column in selection.weights if is_galaxy_table or table.find_index(column) is not None]
    if selection.weights and not weights and (unused_columns := find_weight_columns(table, used_columns)):
        raise InputError(
            f"{table.path}: has {', '.join(unused_columns)}, but none of --weights {','.join(selection.weights)}. "
            "Use the same names in both files."
        )
    _validate_weight_columns(table, weights, columns)
    return weights


def _validate_weight_columns(table: Columns, weights: Sequence[str], columns: Mapping[str, str]) -> None:
    """Reject a weight that is also one of `columns`, which would apply FKP weights twice, for instance."""
    roles_by_index = {table.find_index(column): role for role, column in columns.items()}
    for column in weights:
        if (index := table.find_index(column)) is not None and index in roles_by_index:
            raise InputError(
                f"{table.path}: --weights includes column {column}, which is already used as {roles_by_index[index]}. "
                "Remove it from --weights; column indices start at 0."
            )
