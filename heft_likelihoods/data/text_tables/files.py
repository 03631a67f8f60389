"""Loading a text or .npy table with its column names."""

import csv
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input
from heft_likelihoods.data.text_tables.headers import parse_coordinate_name

MIN_ROWS_FOR_DEFAULT_LABELS = 10  # in whitespace-separated text, where a first row `0 1` may be data

_WORD = re.compile(r"""["'(\[$\\%\s]*(?!(nan?|inf|infinity)\b)[^\W\d]""", re.IGNORECASE)
_NUMBER = re.compile(r"""[\s"']*[-+]?(\.?\d|(nan|inf)\b)""", re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+!)")  # but not a spreadsheet's #VALUE!, which would hide its row
_FORTRAN_EXPONENT = re.compile(r"[dD](?=[-+]?\d)")
_HEADER_PREFIX = re.compile(r"^[#%\s]*(col(umn)?s?\s*:)?", re.IGNORECASE)
_UNITS = re.compile(r"\[.*?\]|\s\(.*?\)")
_PROSE = re.compile(r"=|:\s|\s(vs\.?|versus|of|and|the|for|in|at|from)\s", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    """The contents of a table file."""

    source: str  # the path as the user specified it
    values: NDArray  # read-only float64 with two or more dimensions; NaN in `text_columns`
    names: tuple[str, ...] = ()  # one per column, or none
    preamble: tuple[str, ...] = ()  # the lines above the first data row
    text_columns: tuple[int, ...] = ()
    had_row_index: bool = False  # whether pandas' or R's row index was removed

    def get_name(self, index: int) -> str:
        """Return the name of a column, or an empty string."""
        return self.names[index] if self.names else ""


class FileSignature(NamedTuple):
    """The key under which a file's contents are cached."""

    path: Path  # absolute
    byte_count: int
    modification_time_ns: int


def get_file_signature(path: str | Path) -> FileSignature:
    """Register `path` as an input and return its signature. Raise `InputError` if it is inaccessible."""
    try:
        absolute_path = register_input(path)
        status = absolute_path.stat()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Relative paths start from {Path.cwd()}.") from None
    return FileSignature(absolute_path, status.st_size, status.st_mtime_ns)


def load_table(path: str | Path) -> Table:
    """Load a .npy array or a text table. The result is cached until the file changes.

    Args:
        path: A .npy file, plain or structured; or UTF-8 or UTF-16 text, optionally named *.gz, *.bz2 or *.xz, whose
            columns are separated by whitespace, commas or semicolons.

    Returns:
        The table. A vector is one column.
    """
    return _load_table_cached(str(path), get_file_signature(path))


@lru_cache(maxsize=64)
def _load_table_cached(source: str, signature: FileSignature) -> Table:
    path = signature.path
    if not signature.byte_count:
        raise InputError(f"{source}: no rows of numbers: the file is empty.")
    try:
        if path.suffix.lower() == ".npy":
            table = _load_array(source, path)
        else:
            with np.lib.npyio.DataSource().open(str(path), "rb") as stream:
                content = stream.read()
            table = _parse_text(source, content.decode(json.detect_encoding(content), errors="replace"))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{source}: {getattr(error, 'strerror', None) or error}.") from None
    table.values.flags.writeable = False
    return table


def _load_array(source: str, path: Path) -> Table:
    try:
        array = np.load(path)
        names = array.dtype.names or ()
        values = (structured_to_unstructured(array) if names else array).astype(float, casting="same_kind")
    except (ValueError, TypeError, EOFError, AttributeError):
        raise InputError(f"{source}: not a complete .npy file of real numbers.") from None
    if not values.size:
        raise InputError(f"{source}: the array is empty, with shape {values.shape}.")
    values = values if values.ndim > 1 else values.reshape(-1, 1)
    return Table(source, values, names if values.shape[1:] == (len(names),) else ())


def _parse_text(source: str, text: str) -> Table:
    """Split `text` into its preamble and its rows, and parse both."""
    if text.startswith("SIMPLE  =") or "\0" in text[:100]:
        raise InputError(f"{source}: a FITS or other binary file. Expected a text table, or an array named *.npy.")
    lines = text.replace("−", "-").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    uncommented_lines = (_COMMENT.split(line, maxsplit=1)[0].strip() for line in lines)
    rows = [(line_number, line) for line_number, line in enumerate(uncommented_lines, 1) if line.strip(',;" \t')]
    start = next((index for index, (_, line) in enumerate(rows) if _is_data_row(line)), None)
    if start is None:
        raise InputError(f"{source}: no rows of numbers. Each data row must start with a number.")
    headings, rows = rows[:start], rows[start:]
    # One separator for the whole file, so that a decimal comma is rejected rather than split into two numbers.
    separator = next((delimiter for delimiter in ";," if delimiter in rows[0][1]), None)
    first_cells = _split_cells(rows[0][1], separator)
    if headings and _is_corrupt_row(_split_cells(headings[-1][1], separator), first_cells):
        raise InputError(f"{source}, line {headings[-1][0]}: mixes words and numbers. If a heading, start it with #.")

    names = _find_names(lines[: rows[0][0] - 1], len(first_cells))
    is_named = any(map(parse_coordinate_name, names))
    if not is_named and _has_default_labels(source, lines[rows[0][0] - 1], rows, separator):
        label_cells, rows = first_cells, rows[1:]
        first_cells = _split_cells(rows[0][1], separator)
        names = [""] * (len(first_cells) - len(label_cells)) + label_cells
    last_cells = _split_cells(rows[-1][1], separator)
    named_cells = enumerate(zip(names, first_cells, last_cells, strict=False))
    text_columns = tuple(index for index, (name, *cells) in named_cells if name and all(map(_WORD.match, cells)))
    values = _parse_rows(source, rows, separator, text_columns)
    return _drop_row_index(Table(source, values, tuple(names), tuple(lines[: rows[0][0] - 1]), text_columns))


def _parse_rows(
    source: str, rows: Sequence[tuple[int, str]], separator: str | None, text_columns: Sequence[int]
) -> NDArray:
    """Return the numbers in `rows`, which are pairs of a line number and a line."""
    line_number = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal line_number
        for line_number, line in rows:  # noqa: B007  (the error message reads it)
            yield _FORTRAN_EXPONENT.sub("e", line.rstrip(separator))

    converters: dict[int | str, Callable[[str], float]] = dict.fromkeys(text_columns, lambda cell: np.nan)
    try:
        return np.loadtxt(
            iterate_lines(), delimiter=separator, comments=None, quotechar='"', converters=converters or None, ndmin=2
        )
    except ValueError as error:
        cause = re.sub(r" at row \d+.*", "", str(error))
        raise InputError(
            f"{source}, line {line_number}: {cause:.120}. Rows must have equal length, and contain numbers with "
            "decimal points. A column of text needs a name in the header."
        ) from None


def _split_cells(line: str, separator: str | None) -> list[str]:
    """Return the unquoted cells of a line, without trailing empty ones."""
    line = line.rstrip(f"{separator} \t") if separator else " ".join(line.split())
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))]
    except csv.Error:  # a cell beyond the module's size limit
        return [line]


def _is_data_row(line: str) -> bool:
    """Return whether an uncommented line is data, and not a title, a header or a rule such as `-----`."""
    return not _WORD.match(line.lstrip(',;"')) and bool(re.search(r"\d|\b(nan|inf)\b", line, re.IGNORECASE))


def _is_corrupt_row(cells: Sequence[str], next_cells: Sequence[str]) -> bool:
    """Return whether a line that starts with a word is a data row with an invalid first cell."""
    tail_length = len(next_cells) - 1
    if not 0 < tail_length < len(cells) or parse_coordinate_name(cells[0]):
        return False
    is_number = [bool(_NUMBER.match(cell)) for cell in cells[-tail_length:]]
    return any(is_number) and is_number == [bool(_NUMBER.match(cell)) for cell in next_cells[1:]]


def _find_names(preamble: Sequence[str], column_count: int) -> list[str]:
    """Return the column names in the last line of `preamble` that names a coordinate, or else that fits the table."""
    full_headers, partial_headers = [], []
    for raw_line in preamble:
        line = _UNITS.sub("", _HEADER_PREFIX.sub("", raw_line) if "#" in raw_line or "%" in raw_line else raw_line)
        separator = next((delimiter for delimiter in ";,\t" if delimiter in line.strip()), None)
        cells = _split_cells(line, separator)
        if len(cells) != column_count and separator == "\t":
            cells = _split_cells(line, None)
        first_coordinate = parse_coordinate_name(cells[0]) if cells else None
        is_setting = first_coordinate and first_coordinate[1] != "centre" and any(map(_NUMBER.match, cells))
        if is_setting or "=" in line:  # such as `lmax 3000`
            continue
        is_prose = separator is None and _PROSE.search(line)
        is_index_omittable = "#" not in raw_line and (raw_line[:1].isspace() or any(map(parse_coordinate_name, cells)))
        if len(cells) == column_count and not is_prose:
            full_headers.append(cells)
        elif len(cells) == column_count - 1 > 0 and is_index_omittable:
            full_headers.append(["", *cells])
        elif separator and len(cells) > column_count and any(map(parse_coordinate_name, cells[:column_count])):
            partial_headers.append(cells[:column_count])  # the last columns are empty
        elif first_coordinate and first_coordinate[1] != "centre" and len(cells) > 1:  # such as `z_low number density`
            leading_cells = cells[: 2 if parse_coordinate_name(cells[1]) else 1]
            partial_headers.append((leading_cells + [""] * column_count)[:column_count])
    coordinate_headers = [cells for cells in full_headers if any(map(parse_coordinate_name, cells))]
    return (coordinate_headers or partial_headers or full_headers or [[]])[-1]


def _has_default_labels(source: str, raw_line: str, rows: Sequence[tuple[int, str]], separator: str | None) -> bool:
    """Return whether the first of `rows` is pandas' default header `0,1,…`, and not data.

    pandas writes every cell of a float column with a decimal point or an exponent, so a bare integer above them is a
    label.
    """
    labels = _split_cells(rows[0][1], separator)
    has_index_label = labels[0] == ""
    labels = labels[has_index_label:]
    if len(rows) < 2 or not labels or labels != [str(index) for index in range(len(labels))]:
        return False
    body = [_split_cells(line, separator) for _, line in rows[1:]]
    if has_index_label or (len(body[0]) == len(labels) + 1 and raw_line[0].isspace()):
        return True
    is_integer = [[bool(_INTEGER.fullmatch(cell)) for cell in column] for column in zip(*body, strict=False)]
    if all(map(all, is_integer)) or (all(is_integer[0]) and body[0][0] == "1"):  # such as a beam from ℓ = 0
        return False
    has_uniform_columns = all(len(set(column)) == 1 for column in is_integer)
    is_delimited = separator is not None or "\t" in raw_line
    if has_uniform_columns and (is_delimited or len(body) >= MIN_ROWS_FOR_DEFAULT_LABELS):
        return True
    if has_uniform_columns or is_delimited:
        raise InputError(
            f"{source}, line {rows[0][0]}: {rows[0][1]!r:.40} is either pandas' default header or a data row. Replace "
            "it by column names if it is a header, or write 0.0 for 0 if it is data."
        )
    return False


def _drop_row_index(table: Table) -> Table:
    """Remove the first column if it is an unnamed row index."""
    first_column = table.values[:, 0]
    if not table.names or table.names[0]:
        return table
    is_row_number = np.array_equal(first_column, np.arange(len(first_column)))
    has_coordinate = any(map(parse_coordinate_name, table.names))
    has_integer_labels = (first_column % 1 == 0).all() and len(np.unique(first_column)) == len(first_column) > 1
    if len(table.names) > 2 and (is_row_number or (has_coordinate and has_integer_labels)):
        text_columns = tuple(index - 1 for index in table.text_columns)
        return replace(
            table, values=table.values[:, 1:], names=table.names[1:], text_columns=text_columns, had_row_index=True
        )
    # Otherwise the index is the coordinate, or the header is a title.
    return replace(table, names=()) if has_coordinate else table
