"""A catalogue's columns, by name and in their declared units, from FITS, .npy and text tables."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.data.text_tables.files import Table, get_file_signature, load_table

Role = Sequence[str]
"""Patterns for the name of one quantity's column, in any case and without a unit, from the most to the least usual."""

RA: Role = ("RA", r"RA_?(J?2000|ICRS)|RIGHT_?ASCENSION|ALPHA(_?J2000)?|\w+_RA")
DEC: Role = ("DEC", r"DEC?_?(J?2000|ICRS)|DECL?(INATION)?|DE|DELTA(_?J2000)?|\w+_DEC")
CARTESIAN: Sequence[Role] = [(axis, f"(P|POS|POSITION)_?{axis}|{axis}_?POS") for axis in "XYZ"]
MIN_ROWS_FOR_RADIAN_CHECK = 20

_MAX_RADIAN_RA, _MAX_RADIAN_DEC = 6.3, 1.58  # 2π and π/2, rounded up
_COORDINATE = "RA|DEC|[XYZ]|REDSHIFT"
_OTHER_COORDINATE = r"[LB]|G?(LON|LAT)(G?ITUDE)?|PHI|THETA|V_?[XYZ]|[XYZ]_\w+|C?Z(SPEC|OBS)?"
_DEGREES_PER_UNIT = {
    "DEG(REES?)?|°": 1.0,
    "RAD(IANS?)?": 180 / np.pi,
    "ARCMIN(UTES?)?": 1 / 60,
    "ARCSEC(ONDS?)?": 1 / 3600,
    "HOURS?|HOURANGLE|HRS?|H": 15.0,
}
_MPC_PER_UNIT = {"KPC": 1e-3, "MPC": 1.0, "GPC": 1e3}
_UNIT_SUFFIX = re.compile(rf"(?<=\w\w)[_ /]?({'|'.join(_DEGREES_PER_UNIT)})$|[_ /]C?[KMG]PC.*", re.IGNORECASE)
_UNIT_CELL = re.compile(rf"\W*({'|'.join(_DEGREES_PER_UNIT)}|C?[KMG]PC.*)\W*", re.IGNORECASE)
_BRACKETS = r"\s*[\[(](.*)[\])]$"


@dataclass(frozen=True)
class Columns:
    """A file's columns, which are selected by name in any case, or by index from 0."""

    path: str | Path
    arrays: Sequence[NDArray]
    names: Sequence[str] = ()  # one for each array, or none
    units: Sequence[str] = ()  # one for each name; "" where the file declares none

    def find_index(self, column: str) -> int | None:
        """Return the index of the column with this name or index, if the file has it."""
        indices = [index for index, name in enumerate(self.names) if name.upper() == column.upper()]
        if len(indices) > 1:
            indices = [index for index in indices if self.names[index] == column]
            if len(indices) != 1:
                raise InputError(f"{self.path}: several columns are named {column!r}. Rename all but one.")
        if not indices and column.isdecimal() and int(column) < len(self.arrays):
            return int(column)
        return indices[0] if indices else None

    def find_name(self, role: Role) -> str | None:
        """Return the name of the column that holds `role`, if the file has one."""
        for pattern in role:
            names = [name for name in self.names if matches_role(name, [pattern])]
            if len(names) > 1:
                raise InputError(f"{self.path}: columns {' and '.join(names)} are ambiguous. Select or remove one.")
            if names:
                return names[0]
        return None

    def locate_role(self, role: Role, default_index: int) -> str:
        """Return the column that holds `role`: by its name, or at `default_index` in a table without names."""
        return (self.find_name(role) or role[0]) if self.names else str(default_index)

    def __getitem__(self, column: str) -> NDArray:
        if (index := self.find_index(column)) is None:
            valid_names = [name.upper() for name in self.names] or map(str, range(len(self.arrays)))
            raise InputError(
                f"{self.path}: no column {column!r}. {format_suggestion(column.upper(), valid_names):.300}"
            )
        values = self.arrays[index]
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise InputError(f"{self.path}: column {column!r} must hold one number in each row.")
        return np.asarray(np.ma.filled(values.astype(float), np.nan))

    def get_unit(self, column: str) -> str:
        """Return the unit that the header declares for a column, in upper case, or an empty string."""
        if (index := self.find_index(column)) is None or not self.names:
            return ""
        suffix = _UNIT_SUFFIX.search(self.names[index])
        return (self.units[index] or (suffix[0] if suffix else "")).upper()

    def get_degrees_per_unit(self, column: str) -> float | None:
        """Return the size of the column's angular unit, if the header declares one."""
        words = re.findall(r"[A-Z°]+", self.get_unit(column))
        return next(
            (size for unit, size in _DEGREES_PER_UNIT.items() if any(re.fullmatch(unit, word) for word in words)), None
        )

    def read_sky_coordinates(self, ra_column: str, dec_column: str) -> tuple[NDArray, NDArray]:
        """Return RA and Dec in degrees. Without a declared unit, values that could be radians are an error."""
        ra, dec = self[ra_column], self[dec_column]
        ra_unit, dec_unit = self.get_degrees_per_unit(ra_column), self.get_degrees_per_unit(dec_column)
        is_declared = (ra_unit and dec_unit) or 1.0 in (ra_unit, dec_unit)
        has_enough_rows = len(ra) >= MIN_ROWS_FOR_RADIAN_CHECK
        if not is_declared and has_enough_rows and abs(ra).max() < _MAX_RADIAN_RA and abs(dec).max() < _MAX_RADIAN_DEC:
            raise InputError(
                f"{self.path}: RA spans {ra.min():.3g} to {ra.max():.3g} and Dec {dec.min():.3g} to {dec.max():.3g}, "
                "which suggests radians. Convert them to degrees, or name the columns ra_rad and dec_rad (or ra_deg "
                "and dec_deg)."
            )
        return ra * (ra_unit or 1.0), dec * (dec_unit or 1.0)

    def read_length(self, column: str) -> NDArray:
        """Return a column of lengths in Mpc/h, the unit that is assumed where the header declares none."""
        unit = self.get_unit(column)
        scale = next((size for name, size in _MPC_PER_UNIT.items() if name in unit), 1.0)
        if "PC" in unit and "H" not in unit.replace("PHYS", ""):
            raise InputError(
                f"{self.path}: column {column!r} has the unit {unit.strip('_ /').title()}; expected Mpc/h."
            )
        return self[column] * scale

    def multiply_columns(self, columns: Sequence[str]) -> NDArray | None:
        """Return the product of `columns`, if there are any."""
        return np.prod([self[column] for column in columns], axis=0) if columns else None


def matches_role(name: str, role: Role) -> bool:
    """Return whether a column's `name`, with or without a unit as its suffix, fits one of the patterns of `role`."""
    stems = {name, _UNIT_SUFFIX.sub("", name)}
    return any(re.fullmatch(pattern, stem.replace(" ", "_"), re.IGNORECASE) for pattern in role for stem in stems)


def read_columns(path: str | Path, roles: Sequence[Role], other_names: Collection[str] = ()) -> Columns:
    """Read a FITS table, a .npy array, plain or structured, or a text table.

    Args:
        path: The file.
        roles: The quantities that are required, in the order of a table without names.
        other_names: Patterns for optional columns. A line above the numbers is a header, and not a title, if it has
            one word for each column and one of these fits a role, an optional column or any coordinate.
    """
    resolved_path = get_file_signature(path)[0]
    if {".fits", ".fit"} & {suffix.lower() for suffix in resolved_path.suffixes}:
        columns = _read_fits_columns(path, resolved_path)
    elif resolved_path.suffix.lower() == ".npy":
        columns = _read_array_columns(path, resolved_path)
    else:
        columns = _parse_text_columns(load_table(path), roles, other_names)
    if not any(map(len, columns.arrays)):
        raise InputError(f"{path}: has no rows.")
    return columns


def split_columns(table: Table) -> list[NDArray]:
    """Return the columns of a text table. Non-numeric columns have a string type, so that using one is an error."""
    return [values.astype(str) if i in table.text_columns else values for i, values in enumerate(table.values.T)]


def _read_fits_columns(path: str | Path, resolved_path: Path) -> Columns:
    """Read the table in the first extension of a FITS file."""
    from astropy.table import Table as AstropyTable

    try:
        table = AstropyTable.read(resolved_path, format="fits", hdu=1, memmap=True, unit_parse_strict="silent")
    except (OSError, ValueError, TypeError, EOFError):
        raise InputError(f"{path}: not a complete FITS file with a table in its first extension.") from None
    columns = table.columns.values()
    return Columns(
        path, [column.data for column in columns], table.colnames, [str(column.unit or "") for column in columns]
    )


def _read_array_columns(path: str | Path, resolved_path: Path) -> Columns:
    """Memory-map a plain or structured .npy array."""
    try:
        array = np.lib.format.open_memmap(resolved_path, "r")
    except (OSError, ValueError, EOFError):
        raise InputError(f"{path}: not a complete .npy file of numbers.") from None
    if (names := array.dtype.names) and array.ndim:
        return Columns(path, [array[name] for name in names], names, [""] * len(names))
    if array.ndim != 2 or array.shape[1] > max(100, len(array)):
        raise InputError(f"{path}: expected one row for each object, as (objects, 3); found shape {array.shape}.")
    return Columns(path, list(array.T))


def _parse_text_columns(table: Table, roles: Sequence[Role], other_names: Collection[str]) -> Columns:
    """Return the columns of a text table, with the names and units that the lines above its numbers give them."""
    arrays = split_columns(table)
    if table.had_row_index and len(table.values) == 1:  # one integer doesn't identify a row index
        raise InputError(f"{table.source}: the header must give each of {len(arrays) + 1} columns one name.")
    preamble = "\n".join(table.preamble)
    known_patterns = [_COORDINATE, _OTHER_COORDINATE, *other_names, *(pattern for role in roles for pattern in role)]
    names = [re.sub(_BRACKETS, "", name) for name in table.names]
    if not any(matches_role(name, known_patterns) for name in names if not name.isdecimal()):
        names = _find_names_in_comments(table.source, preamble, roles, other_names, len(arrays))
    unit_row = _find_unit_row(table.preamble, names)
    units = [_find_unit(name, preamble) or unit for name, unit in zip(names, unit_row, strict=True)]
    return Columns(table.source, arrays, names, units)


def _find_names_in_comments(
    source: str, preamble: str, roles: Sequence[Role], other_names: Collection[str], column_count: int
) -> list[str]:
    """Return the column names if comments list every role in order. Any other listing is an error."""
    mentions: list[tuple[int | None, str]] = []
    words = re.findall(r"(?<![\w/])[^\W\d]\w*(?!\w|\s*=)", re.sub(r"\[.*?\]", " ", preamble))
    for word in words:
        index = next((index for index, role in enumerate(roles) if matches_role(word, role)), None)
        if index is not None or matches_role(word, [_COORDINATE]):
            mentions = [mention for mention in mentions if mention[0] != index or index is None] + [(index, word)]
    if len(mentions) < 2:
        return []
    indices, names = [index for index, _ in mentions], [name for _, name in mentions]
    is_ordered = indices == [index for index in range(len(roles)) if index in indices]
    role_patterns = [pattern for role in roles for pattern in role]
    optional_names = [
        word for word in words if matches_role(word, [*other_names]) and not matches_role(word, role_patterns)
    ]
    if column_count != len(roles) or optional_names or not is_ordered:
        raise InputError(
            f"{source}: the header mentions {' '.join(names + optional_names)!r:.80}, but must give each of "
            f"{column_count} columns one name, on one line."
        )
    return names if len(names) == column_count else []


def _find_unit_row(preamble: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the cells of a line that holds the columns' units, or else one empty string for each name."""
    for line in preamble:
        cells = re.split(r" *[,;\t] *" if re.search(r"[,;\t]", line) else " +", line.strip("# \r\n"))
        unit_count = sum(bool(_UNIT_CELL.fullmatch(cell)) for cell in cells)
        if len(cells) == len(names) and unit_count > 1:
            return cells
    return [""] * len(names)


def _find_unit(name: str, preamble: str) -> str:
    """Return the unit that follows `name`, as in `ra [deg]`, `ra (deg)`, `ra in deg` or ECSV's `ra, unit: deg`."""
    pattern = rf"(?<!\w){re.escape(name)}(?: *[\[(]([^\])\n]*)|, unit: ([^,}}\n]+)| in (\S+))"
    matches = re.findall(pattern, preamble, re.IGNORECASE) if name else []
    return "".join(matches[-1]) if matches else ""
