"""The systematic weights of a catalogue, by the conventions of BOSS, eBOSS and DESI. No column is silently dropped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.catalogue_files import Columns, Role, matches_role

WEIGHT: Role = (
    r".*(WEIGHT|WGH?T|FKP).*|WT?|WT?_.*|.*_WT?|VETO.*",
    r"WT?(SYS|TOT|COMP|COL|CP|FC|RF|NOZ|ZFAIL|STAR|SEE|IM).*",
)
"""Every name that suggests a weight."""

_SDSS_FACTORS = ("WEIGHT_SYSTOT", "WEIGHT_NOZ")
_COLLISION_COLUMN = "WEIGHT_CP"
_SYSTOT_FACTORS = {"WEIGHT_STAR", "WEIGHT_SEEING"}  # BOSS's WEIGHT_SYSTOT is their product
_DESI_FACTORS = {"WEIGHT_COMP", "WEIGHT_SYS", "WEIGHT_ZFAIL"}
_PRODUCT_TOLERANCE = 1e-3  # relative; covers values that were rounded for printing


@dataclass(frozen=True)
class Weights:
    """One weight for each row, or None for equal weights, and their formula in terms of the columns."""

    values: NDArray | None
    formula: str


def multiply_weights(table: Columns, columns: Sequence[str]) -> Weights:
    """Return the product of `columns`."""
    formula = " × ".join(columns) or "unweighted"
    if has_omitted_collisions(table, columns):
        formula += f"; {_COLLISION_COLUMN} omitted"
    return Weights(table.multiply_columns(columns), formula)


def has_omitted_collisions(table: Columns, columns: Sequence[str]) -> bool:
    """Return whether the table has collision weights that are not among `columns`, or within their total WEIGHT."""
    indices = {table.find_index(column) for column in columns}
    collision_index = table.find_index(_COLLISION_COLUMN)
    return collision_index is not None and not indices & {collision_index, table.find_index("WEIGHT")}


def has_additive_weights(galaxies: Columns) -> bool:
    """Return whether WEIGHT_NOZ and WEIGHT_CP are BOSS's, which count neighbours, and not eBOSS's, which multiply."""
    return not any(
        (galaxies[name] % 1).any() for name in ("WEIGHT_NOZ", _COLLISION_COLUMN) if _has_column(galaxies, name)
    )


def compute_weights_with_collisions(table: Columns, is_additive: bool) -> Weights:
    """Return the total weights of BOSS (Reid et al. 2016) if `is_additive`, or else of eBOSS (Ross et al. 2020)."""
    systot, noz, collisions = (table[name] for name in (*_SDSS_FACTORS, _COLLISION_COLUMN))
    if is_additive:
        return Weights(systot * (noz + collisions - 1), "WEIGHT_SYSTOT × (WEIGHT_NOZ + WEIGHT_CP − 1)")
    return Weights(systot * noz * collisions, "WEIGHT_SYSTOT × WEIGHT_NOZ × WEIGHT_CP")


def has_sdss_weights(table: Columns) -> bool:
    """Return whether the table has the three weights of BOSS and eBOSS."""
    return all(_has_column(table, name) for name in (*_SDSS_FACTORS, _COLLISION_COLUMN))


def find_weight_columns(table: Columns, used_columns: Collection[str]) -> list[str]:
    """Return the upper-case names that suggest a weight, except those of `used_columns`."""
    used_indices = {table.find_index(column) for column in used_columns}
    return [name.upper() for i, name in enumerate(table.names) if i not in used_indices and matches_role(name, WEIGHT)]


def select_default_columns(table: Columns, used_columns: Collection[str]) -> list[str]:
    """Return WEIGHT, or else the systematic weights of BOSS and eBOSS. Any other weight column is an error.

    Args:
        table: The catalogue.
        used_columns: Columns that have another role, such as the FKP weight.
    """
    names = find_weight_columns(table, used_columns)
    factors = [name for name in names if name not in {"WEIGHT", _COLLISION_COLUMN}]
    if "WEIGHT_SYSTOT" in factors:
        factors = [name for name in factors if name not in _SYSTOT_FACTORS]
    is_sdss = set(factors) <= set(_SDSS_FACTORS)
    if "WEIGHT" not in names and is_sdss:
        return [name for name in _SDSS_FACTORS if name in factors]
    # DESI's WEIGHT includes its factors, with a normalisation that varies over the sky.
    if "WEIGHT" in names and (not factors or set(factors) >= _DESI_FACTORS or _is_total_weight(table, factors)):
        return ["WEIGHT"]
    raise InputError(f"{table.path}: has weight columns {', '.join(names)}. Select them with --weights, or pass none.")


def _is_total_weight(table: Columns, factors: Sequence[str]) -> bool:
    """Return whether WEIGHT is proportional to the product of `factors`, with or without the collision weights."""
    candidates = [np.prod([table[name] for name in factors], axis=0)]
    if _has_column(table, _COLLISION_COLUMN):
        candidates.append(candidates[0] * table[_COLLISION_COLUMN])
    if has_sdss_weights(table) and set(factors) == set(_SDSS_FACTORS):
        candidates.append(compute_weights_with_collisions(table, is_additive=True).values)
    total_weights = table["WEIGHT"]
    return any(
        np.allclose(total_weights * np.sum(product), product * total_weights.sum(), _PRODUCT_TOLERANCE, 0)
        for product in candidates
    )


def _has_column(table: Columns, name: str) -> bool:
    """Return whether the table has the column `name`."""
    return table.find_index(name) is not None
