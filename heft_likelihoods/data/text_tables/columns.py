"""Selecting a table's coordinate and value columns by its header and the user's options."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from heft_likelihoods.core.configuration import Options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.text_tables.files import Table
from heft_likelihoods.data.text_tables.headers import (
    Axis,
    Position,
    Quantity,
    has_scaled_spectrum_name,
    is_auxiliary_name,
    is_other_axis_name,
    is_theory_name,
    normalise_name,
    parse_coordinate_name,
    parse_quantity_name,
)

EDGE_TOLERANCE = 1e-3  # of a bin's width, for edges to count as shared
_AXES: dict[Quantity, Axis] = {"nz": "z", "bias": "z", "cl": "ell", "noise": "ell", "factor": "ell"}
_DESCRIPTIONS: dict[Quantity | None, str] = {
    "nz": "n(z)",
    "cl": "C_ell",
    "noise": "noise spectrum",
    "bias": "bias",
    "factor": "beam or transfer function",
    None: "values",
}


class ColumnOptions(Options):
    """Columns by name, or by index from 0. Those that are omitted come from the header."""

    column: NonNegativeInt | str | None = None
    coordinate_column: NonNegativeInt | str | None = None


@dataclass(frozen=True, eq=False)
class SelectedColumns:
    """One value column of a table, and its coordinate."""

    table: Table
    value_index: int
    coordinate_indices: dict[Position, int]
    has_alternatives: bool  # whether another column could be the values

    @property
    def values(self) -> NDArray:
        return self.table.values[:, self.value_index]

    @property
    def name(self) -> str:
        return self.table.get_name(self.value_index)

    @property
    def is_scaled_spectrum(self) -> bool:
        """Whether the header declares that the values include a factor such as ℓ(ℓ + 1)/2π."""
        names = self.table.names if self.name else ()
        comments = [line for line in self.table.preamble if not (names and all(name in line for name in names))]
        has_header = any(map(parse_coordinate_name, names)) or bool(names and len(self.coordinate_indices) > 1)
        return any(map(has_scaled_spectrum_name, [self.name, *(comments if has_header else self.table.preamble)]))

    def get_coordinate(self, position: Position) -> NDArray | None:
        """Return the coordinate column for `position` within each bin, or None if there is none."""
        index = self.coordinate_indices.get(position)
        return None if index is None else self.table.values[:, index]

    def get_centres(self) -> NDArray:
        """Return the coordinate of each row: the centre column, or else the midpoint of the edges."""
        if (centres := self.get_coordinate("centre")) is not None:
            return centres
        lower, upper = self.get_coordinate("lower_edge"), self.get_coordinate("upper_edge")
        if lower is not None and upper is not None:
            return (lower + upper) / 2
        name = self.table.get_name(min(self.coordinate_indices.values()))
        raise InputError(
            f"{self.table.source}: column {name!r} has only one edge of each bin. Add the other edge or the centre, or "
            f"set `coordinate_column: {name}` if the values apply at that coordinate."
        )

    def replace_position(self, position: Literal["centre", "lower_edge", "upper_edge"]) -> "SelectedColumns":
        """Return the same columns with the only coordinate column taken as `position`."""
        if len(self.coordinate_indices) > 1:
            raise InputError(
                f"{self.table.source}: has several coordinate columns. Remove `z_convention`, or select one with "
                "`coordinate_column`."
            )
        return replace(self, coordinate_indices={position: min(self.coordinate_indices.values())})


def select_columns(table: Table, options: ColumnOptions, quantity: Quantity | None) -> SelectedColumns:
    """Select the coordinate and value columns, and reject a selection that the header contradicts.

    Args:
        table: A table with one row per coordinate value.
        options: The user's choices. A column that is selected by name is not checked against `quantity`.
        quantity: What the values should be, or None for a bias, a beam or a transfer function.

    Returns:
        The selected columns.
    """
    if table.values.ndim != 2 or table.values.shape[1] < 2:
        raise InputError(
            f"{table.source}: expected a coordinate column and a value column; found shape {table.values.shape}."
        )
    if options.coordinate_column is None:
        table = replace(table, names=()) if _has_title_as_header(table) else table
        coordinates = _find_coordinates(table, _AXES[quantity] if quantity else None)
    else:
        coordinates = {"centre": _find_column(table, options.coordinate_column, "coordinate_column")}
    unusable_indices = {*coordinates.values(), *table.text_columns}
    candidates = [
        index
        for index in range(table.values.shape[1])
        if index not in unusable_indices and not _is_other_quantity(table, index, quantity)
    ]
    if options.column is None:
        index = _select_default_column(table, candidates, max(coordinates.values()) + 1, quantity)
    else:
        index = _find_column(table, options.column, "column")
        if index in unusable_indices or (index not in candidates and isinstance(options.column, int)):
            content = "a coordinate" if index in coordinates.values() else "another quantity"
            raise InputError(
                f"{table.source}: `column: {options.column}` selects {table.get_name(index) or index!r}, which is "
                f"{content}, not the {_DESCRIPTIONS[quantity]}. Set `column` by name. {_describe_columns(table)}"
            )
    return SelectedColumns(table, index, coordinates, len(candidates) > 1)


def _find_column(table: Table, column: int | str, option: str) -> int:
    """Return the index of the column that the value `column` of `option` selects."""
    column_count = table.values.shape[1]
    if isinstance(column, int):
        is_default_label = column < column_count and table.get_name(column) == str(column)
        if table.had_row_index and 1 < column < column_count and not is_default_label:
            raise InputError(
                f"{table.source}: `{option}: {column}` is ambiguous, since the file starts with a row index. "
                f"Set it by name. {_describe_columns(table)}"
            )
        matches = [column] if column < column_count else []
    else:
        matches = [index for index, name in enumerate(table.names) if name == column] or [
            index for index, name in enumerate(table.names) if normalise_name(name) == normalise_name(column)
        ]
        if not matches and column.isdecimal():
            return _find_column(table, int(column), option)
    if len(matches) != 1:
        problem = "several columns are named" if matches else "no column"
        raise InputError(f"{table.source}: {problem} {column!r} (option `{option}`). {_describe_columns(table)}")
    if matches[0] in table.text_columns:
        raise InputError(f"{table.source}: `{option}: {column}` selects a column of text. {_describe_columns(table)}")
    return matches[0]


def _has_title_as_header(table: Table) -> bool:
    """Return whether the values show that a line such as `Source redshift distribution` names no columns."""
    indices = [index for index, name in enumerate(table.names) if parse_coordinate_name(name)]
    if len(indices) != 1 or indices == [0] or parse_quantity_name(table.names[0]):
        return False
    first_column, named_column = table.values[:, 0], table.values[:, indices[0]]
    is_possible_row_index = len(table.names) > 2 and (first_column % 1 == 0).all()
    return is_strictly_monotonic(first_column) and not is_strictly_monotonic(named_column) and not is_possible_row_index


def _parse_coordinate_column(table: Table, index: int) -> tuple[Axis | None, Position] | None:
    """Classify a column by its name, unless its values show that it is a sample's n(z), as `LOWZ` is after `z`."""
    parsed, values = parse_coordinate_name(table.names[index]), table.values[:, index]
    has_z_first = parse_coordinate_name(table.names[0]) == ("z", "centre") and is_strictly_monotonic(table.values[:, 0])
    return None if has_z_first and np.isfinite(values).all() and not is_strictly_monotonic(values) else parsed


def _has_other_axis_first(table: Table) -> bool:
    """Return whether the header declares that column 0 is a bin number or a coordinate other than z and ℓ."""
    if not any(map(parse_quantity_name, table.names[1:])):  # the header may be a title
        return False
    is_bin_number = normalise_name(table.names[0]) in ("bin", "band", "i", "index", "id")
    return is_other_axis_name(table.names[0]) or (is_bin_number and bool((np.diff(table.values[:, 0]) == 1).all()))


def _find_coordinates(table: Table, axis: Axis | None) -> dict[Position, int]:
    """Return the indices of the centre and edge columns, from the header or else from the values."""
    parsed_by_index = {
        index: parsed for index in range(len(table.names)) if (parsed := _parse_coordinate_column(table, index))
    }
    allowed_axes = {axis, None} if axis else {"z", "ell", None}
    positions_by_index = {
        index: position for index, (named_axis, position) in parsed_by_index.items() if named_axis in allowed_axes
    }
    if not positions_by_index and (0 in parsed_by_index or _has_other_axis_first(table)):
        raise InputError(
            f"{table.source}: column 0 is named {table.names[0]!r}, expected {axis or 'z or ell'}. "
            "Set `coordinate_column` to select or confirm the coordinate."
        )
    if axis == "z" and table.names[:1] == ("",) and np.array_equal(table.values[:, 0], np.arange(len(table.values))):
        raise InputError(f"{table.source}: column 0 is a row index, and no column contains z. Add one.")
    # Reversed, so that the first column of each position is selected.
    coordinates = {position: index for index, position in reversed(positions_by_index.items())}
    for index, position in positions_by_index.items():
        if not np.array_equal(table.values[:, index], table.values[:, coordinates[position]], equal_nan=True):
            raise InputError(
                f"{table.source}: columns {coordinates[position]} and {index} are different coordinates. "
                f"Select one with `coordinate_column`. {_describe_columns(table)}"
            )
    return coordinates if len(coordinates) > 1 else _infer_edges(table, coordinates or {"centre": 0}, axis)


def _infer_edges(table: Table, coordinates: dict[Position, int], axis: Axis | None) -> dict[Position, int]:
    """Return the edge columns if the values show that the coordinate starts contiguous bins, or else `coordinates`."""
    (first_index,) = coordinates.values()
    rows = table.values[np.argsort(table.values[:, first_index]), first_index:]
    for offset in range(1, min(3, rows.shape[1] - 1) if len(rows) > 2 else 0):
        lower, upper = rows[:, 0], rows[:, offset]
        gaps, widths = lower[1:] - upper[:-1], upper - lower
        is_contiguous = (abs(gaps) <= EDGE_TOLERANCE * widths[:-1]).all() or (axis != "z" and (gaps == 1).all())
        if (
            is_contiguous
            and (widths > 0).all()
            and (offset == 1 or ((lower < rows[:, 1]) & (rows[:, 1] < upper)).all())
        ):
            edges: dict[Position, int] = {"lower_edge": first_index, "upper_edge": first_index + offset}
            return edges if offset == 1 else {**edges, "centre": first_index + 1}
    return coordinates


def _is_other_quantity(table: Table, index: int, quantity: Quantity | None) -> bool:
    """Return whether the header declares that a column contains something other than `quantity`."""
    if not any(map(parse_coordinate_name, table.names)):  # the header may be a title
        return False
    name = table.names[index]
    compatible_quantities = {"noise": {"noise", "cl"}, None: {"bias", "factor"}}.get(quantity, {quantity})
    is_other_quantity = parse_quantity_name(name) not in {None, *compatible_quantities}
    return is_other_quantity or is_auxiliary_name(name) or _parse_coordinate_column(table, index) is not None


def _select_default_column(table: Table, candidates: list[int], next_index: int, quantity: Quantity | None) -> int:
    """Return the only candidate, or else the one that its name and its index both allow."""
    named_indices = [index for index in candidates if parse_quantity_name(table.get_name(index))]
    exact_matches = [index for index in named_indices if parse_quantity_name(table.get_name(index)) == quantity]
    if len(candidates) == 1:
        return candidates[0]
    if quantity == "noise" and len(exact_matches) == 1 and next_index in named_indices:  # such as `ell cl nl`
        return exact_matches[0]
    if len(named_indices) == 1 and (next_index not in candidates or named_indices == [next_index]):
        return named_indices[0]
    if (
        quantity != "nz"
        and next_index in (named_indices or candidates[:1])
        and not is_theory_name(table.get_name(next_index))
    ):
        return next_index
    raise InputError(
        f"{table.source}: the value column is not determined. Select the {_DESCRIPTIONS[quantity]} with "
        f"`column`. {_describe_columns(table)}"
    )


def is_strictly_monotonic(values: NDArray) -> bool:
    """Return whether `values` only increase or only decrease."""
    return abs(np.sign(np.diff(values)).sum()) == len(values) - 1


def _describe_columns(table: Table) -> str:
    if any(table.names):
        return f"The columns are {', '.join(map(repr, table.names)):.300}."
    return f"It has {table.values.shape[1]} unnamed columns, counted from 0."
