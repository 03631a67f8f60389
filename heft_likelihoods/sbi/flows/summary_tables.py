"""Parameters and summaries in users' tables: text, .npy, .npz or HDF5."""

import csv
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.data.catalogue_files import split_columns
from heft_likelihoods.data.text_tables.files import get_file_signature, load_table
from heft_likelihoods.sbi.flows.parameter_names import is_cosmological
from heft_likelihoods.sbi.flows.training_set import KIND, Prior, TrainingSet, load_training_set

_UNNAMED_ARRAY = "table"
_SURVEY_KEY = "fiducial_omegam"
_SELECTOR = re.compile(r"(?P<pattern>.+?)(\[(?P<start>-?\d*):(?P<stop>-?\d*)\])?")
_UNITS = re.compile(r"\s(\[.*?\]|\(.*?\))")
_BINNING_TOLERANCE = 1e-4  # relative


class ColumnRange(NamedTuple):
    """Columns `start` to `stop` of the array `name`, which has `width` columns for each mock."""

    name: str
    width: int
    start: int
    stop: int


@dataclass(frozen=True)
class SummaryTable:
    """A file's arrays by name. `training_set` is set if `heft sbi simulate` wrote the file."""

    path: str
    arrays: Mapping[str, NDArray]
    training_set: TrainingSet | None = None

    def select_columns(self, selector: str) -> list[ColumnRange]:
        """Return the columns that a name or a pattern such as `p*` selects, cut by a slice such as `[:5]`."""
        match = _SELECTOR.fullmatch(selector)
        pattern = selector if selector in self.arrays or not match else match["pattern"]
        names = [pattern] if pattern in self.arrays else [name for name in self.arrays if fnmatchcase(name, pattern)]
        if not names or not match:
            raise InputError(f"{self.path} has no array {pattern!r}. {format_suggestion(pattern, self.arrays):.300}")
        start, stop = (int(match[end]) if match[end] and pattern != selector else None for end in ("start", "stop"))
        widths = [int(np.prod(self.arrays[name].shape[1:])) for name in names]
        start, stop, _ = slice(start, stop).indices(sum(widths))
        if start >= stop:
            raise InputError(f"{self.path}: {selector} is empty, since {pattern} has {sum(widths)} columns.")
        offsets = np.cumsum([0, *widths]).tolist()
        column_ranges = [
            ColumnRange(name, width, max(start - offset, 0), min(stop - offset, width))
            for name, width, offset in zip(names, widths, offsets, strict=False)
        ]
        return [column_range for column_range in column_ranges if column_range.start < column_range.stop]

    def has_array(self, column_range: ColumnRange) -> bool:
        """Return whether the file has the array of `column_range`, for one mock or for many."""
        array = self.arrays.get(column_range.name)
        return array is not None and column_range.width in (array.size, np.prod(array.shape[1:]))

    def read_columns(self, column_ranges: Sequence[ColumnRange]) -> NDArray:
        """Return the concatenated `column_ranges`, with shape (row_count, column_count)."""
        parts = [self._read_range(column_range) for column_range in column_ranges]
        for column_range, part in zip(column_ranges, parts, strict=True):
            if len(part) != len(parts[0]):
                raise InputError(
                    f"{self.path}: {column_range.name} has {len(part)} rows, but {column_ranges[0].name} has "
                    f"{len(parts[0])}."
                )
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def _read_range(self, column_range: ColumnRange) -> NDArray:
        """Return the values of one range, after checking their type, shape and finiteness."""
        name, width, start, stop = column_range
        if name not in self.arrays:
            raise InputError(f"{self.path} lacks {name!r}. {format_suggestion(name, self.arrays):.300}")
        array = self.arrays[name]
        if array.dtype.kind not in "iuf":
            raise InputError(f"{self.path}: {name} has dtype {array.dtype}; expected real numbers.")
        if not self.has_array(column_range):
            raise InputError(
                f"{self.path}: {name} has shape {array.shape}, but each mock had {width} values. "
                "Measure it with the mocks' binning."
            )
        values = array.reshape(-1, width)[:, start:stop]
        if not (is_finite := np.isfinite(values)).all():
            row, column = np.argwhere(~is_finite)[0]
            raise InputError(
                f"{self.path}: {name} is {values[row, column]} in row {row}, column {start + column}, "
                "counting from 0. Exclude that row or that column."
            )
        return values


@dataclass(frozen=True)
class TableSchema:
    """The columns of each parameter and block of summaries, and their binning. Field names are saved with flows."""

    parameters: Mapping[str, ColumnRange]
    summaries: Mapping[str, Sequence[ColumnRange]]
    groups: ColumnRange | None
    binning: Mapping[str, Any]
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of one mock's part of each array

    @classmethod
    def from_json(cls, header: Mapping[str, Any]) -> "TableSchema":
        """Build a schema from its fields as they are stored in a file's header."""
        parameters = {name: ColumnRange(*column_range) for name, column_range in header["parameters"].items()}
        summaries = {
            name: [ColumnRange(*column_range) for column_range in column_ranges]
            for name, column_ranges in header["summaries"].items()
        }
        groups = header["groups"] and ColumnRange(*header["groups"])
        return cls(parameters, summaries, groups, header["binning"], header.get("shapes", {}))

    def read_mocks(self, table: SummaryTable, *, is_unlabelled: bool = False) -> TrainingSet:
        """Read the mocks in `table`. With `is_unlabelled`, it may lack parameters."""
        blocks = self.read_blocks(table)
        parameter_ranges = {
            name: column_range
            for name, column_range in self.parameters.items()
            if table.has_array(column_range) or not is_unlabelled
        }
        parameters = {
            name: table.read_columns([column_range])[:, 0].astype(float)
            for name, column_range in parameter_ranges.items()
        }
        if self.groups and table.has_array(self.groups):
            labels = table.arrays[self.groups.name].reshape(-1, self.groups.width)[:, self.groups.start]
        elif is_unlabelled:
            labels = np.arange(len(next(iter(blocks.values()))))
        else:
            group_names = select_group_parameters(list(parameter_ranges))
            labels = table.read_columns([parameter_ranges[name] for name in group_names])
        try:
            return TrainingSet(parameters, blocks, np.unique(labels, axis=0, return_inverse=True)[1].ravel())
        except InputError as error:
            raise InputError(f"{table.path}: {error}") from None

    def read_blocks(self, table: SummaryTable) -> dict[str, NDArray]:
        """Read each block of summaries, shape (row_count, column_count). The binning must be that of the mocks."""
        self._validate_binning(table)
        widths = [
            sum(column_range.stop - column_range.start for column_range in column_ranges)
            for column_ranges in self.summaries.values()
        ]
        if list(table.arrays) == [_UNNAMED_ARRAY] and not table.has_array(next(iter(self.summaries.values()))[0]):
            _validate_shape(table, _UNNAMED_ARRAY, [sum(widths)])
            values = table.read_columns([ColumnRange(_UNNAMED_ARRAY, sum(widths), 0, sum(widths))])
            return dict(zip(self.summaries, np.split(values, np.cumsum(widths)[:-1], axis=1), strict=True))
        for name in self.shapes.keys() & table.arrays.keys():
            _validate_shape(table, name, self.shapes[name])
        return {name: table.read_columns(column_ranges) for name, column_ranges in self.summaries.items()}

    def read_observation(self, path: str | Path, row: int | None = None) -> dict[str, NDArray]:
        """Read the summaries of one measurement, each of shape (1, column_count). `row` selects it among many."""
        blocks = self.read_blocks(read_summary_table(path))
        if len(row_counts := {len(block) for block in blocks.values()}) > 1:
            raise InputError(f"{path}: {' and '.join(blocks)} have different numbers of rows, {sorted(row_counts)}.")
        row_count = row_counts.pop()
        if not (row_count == 1 if row is None else 0 <= row < row_count):
            raise InputError(f"{path} contains {row_count} measurements. Set `row`, from 0 to {row_count - 1}.")
        return {name: block[[row or 0]] for name, block in blocks.items()}

    def _validate_binning(self, table: SummaryTable) -> None:
        """Check that the binning arrays of `table` equal the mocks'."""
        for name, expected in self.binning.items():
            if name in table.arrays:
                _validate_equal(table.path, name, table.arrays[name], np.array(expected))
        if {"triangles", "grid"} <= self.binning.keys() & table.arrays.keys():  # both are from `heft bispectrum`
            if (_SURVEY_KEY in self.binning) != (_SURVEY_KEY in table.arrays):
                raise InputError(
                    f"{table.path} and the mocks differ in geometry: one is a survey, and the other a periodic box."
                )
            if missing_names := [name for name in self.binning if name not in table.arrays]:
                name = missing_names[0]
                raise InputError(f"{table.path} lacks {name}. Measure it with the mocks' {self.binning[name]!s:.40}.")


def select_group_parameters(names: Sequence[str]) -> Sequence[str]:
    """Return the parameters whose values identify a simulation: the cosmology, or else the first."""
    return [name for name in names if is_cosmological(name)] or names[:1]


def build_table_schema(
    table: SummaryTable,
    params: Sequence[str] = (),
    names: Sequence[str] = (),
    summaries: Sequence[str] = (),
    groups: str | None = None,
) -> tuple[TableSchema, dict[str, Prior]]:
    """Resolve the options of `heft sbi train` to columns.

    Args:
        table: The table of mocks.
        params: Selectors of the parameters.
        names: A name for each parameter. The default is the columns' names.
        summaries: One selector for each block of summaries.
        groups: Selector of the column of simulation labels.

    Returns:
        The schema, and the priors that the file stores for its parameters.
    """
    training_set = table.training_set
    if not params:
        if training_set:
            params = [name for name, values in training_set.parameters.items() if np.ptp(values)]
        elif "theta" in table.arrays:
            params = ["theta"]
        else:
            raise InputError(f"{table.path}: give --params, out of {', '.join(table.arrays):.300}.")
    column_ranges = [
        column_range._replace(start=column, stop=column + 1)
        for selector in params
        for column_range in table.select_columns(selector)
        for column in range(column_range.start, column_range.stop)
    ]
    parameters = _name_parameters(table.path, column_ranges, names)
    row_count = len(table.read_columns(column_ranges))
    group_ranges = table.select_columns(groups or "groups") if groups or training_set else []
    if sum(column_range.stop - column_range.start for column_range in group_ranges) > 1:
        raise InputError(f"{table.path}: --groups {groups} selects several columns; expected one.")
    blocks = {
        selector: table.select_columns(selector)
        for selector in summaries or _select_default_blocks(table, column_ranges + group_ranges, row_count)
    }
    for selector, block in blocks.items():
        for name, column_range in parameters.items():
            if any(
                block_range.name == column_range.name and block_range.start <= column_range.start < block_range.stop
                for block_range in block
            ):
                raise InputError(f"{table.path}: the summaries {selector} include the parameter {name}. Narrow them.")
    binning = (
        training_set.binning
        if training_set
        else {name: array for name, array in table.arrays.items() if array.ndim and len(array) != row_count}
    )
    json_binning = {
        name: np.asarray(array).tolist() for name, array in binning.items() if np.asarray(array).dtype.kind in "biufU"
    }
    stored_priors = {
        name: training_set.priors[column_range.name]
        for name, column_range in parameters.items()
        if training_set and column_range.name in training_set.priors
    }
    shapes = {
        column_range.name: table.arrays[column_range.name].shape[1:]
        for block in blocks.values()
        for column_range in block
    }
    return TableSchema(parameters, blocks, next(iter(group_ranges), None), json_binning, shapes), stored_priors


def read_summary_table(path: str | Path) -> SummaryTable:
    """Read a file's arrays. Each named column of a text file is one array; unnamed columns are the array `table`."""
    resolved_path = get_file_signature(path)[0]
    try:
        if resolved_path.suffix == ".npz":
            return replace(_read_archive(resolved_path), path=str(path))
        if resolved_path.suffix in (".h5", ".hdf5", ".hdf"):
            with h5py.File(resolved_path) as file:
                names: list[str] = []
                file.visit(names.append)
                datasets = {name: np.asarray(file[name]) for name in names if isinstance(file[name], h5py.Dataset)}
                return SummaryTable(str(path), datasets)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{path}: not a complete {resolved_path.suffix} file of plain arrays.") from None
    table = load_table(path)
    header = _parse_header(table.preamble, table.values.shape[1]) or list(table.names)
    if len(header) < 2 or header == [str(index) for index in range(len(header))]:  # pandas' default labels
        return SummaryTable(str(path), {_UNNAMED_ARRAY: table.values})
    if len(set(header)) < len(header):
        raise InputError(f"{path}: its header has {max(header, key=header.count)!r} twice. Rename one.")
    return SummaryTable(str(path), dict(zip(header, split_columns(table), strict=True)))


def _read_archive(path: Path) -> SummaryTable:
    """Read an .npz file, which may be a saved `TrainingSet`."""
    with np.load(path) as archive:
        if f'"kind": "{KIND}"' not in str(archive.get("header")):
            return SummaryTable(str(path), {name: archive[name] for name in archive if name != "header"})
    training_set = load_training_set(path)
    binning = {name: np.asarray(values) for name, values in training_set.binning.items()}
    arrays = {**training_set.parameters, **training_set.summaries, **binning, "groups": training_set.groups}
    return SummaryTable(str(path), arrays, training_set)


def _parse_header(preamble: Sequence[str], column_count: int) -> list[str]:
    """Return the words of the last line that has one for each column, with brackets such as those of P(k=0.1)."""
    for line in reversed(preamble):
        separator = next((delimiter for delimiter in ";,\t" if delimiter in line), " ")
        line = _UNITS.sub("", line) if separator == " " else line
        cells = next(csv.reader([line.strip("# \t\n" + separator)], delimiter=separator, skipinitialspace=True), [])
        has_index = separator != " " and line.lstrip('"').startswith(separator) and len(cells) == column_count - 1
        if (has_index or len(cells) == column_count) and all(cells):
            return ["index", *map(str.strip, cells)][-column_count:]
    return []


def _name_parameters(path: str, column_ranges: Sequence[ColumnRange], names: Sequence[str]) -> dict[str, ColumnRange]:
    """Return the parameters by name, with the cosmology first."""
    names = names or [
        column_range.name if column_range.width == 1 else f"{column_range.name}_{column_range.start}"
        for column_range in column_ranges
    ]
    if len(names) != len(column_ranges):
        raise InputError(f"{path}: there are {len(column_ranges)} parameters, but --names has {len(names)}.")
    column_names = [column_range.name for column_range in column_ranges]
    for name, column_range in zip(names, column_ranges, strict=True):
        if name != column_range.name and name in column_names and column_range.width == 1:
            raise InputError(
                f"{path}: --names would rename column {column_range.name!r} to {name!r}, which is the name of another. "
                f"List --names in the order of the columns: {', '.join(column_names)}."
            )
        if not name.isidentifier() or names.count(name) > 1:
            raise InputError(
                f"{path}: invalid parameter name {name!r}. Give distinct --names, of letters, digits and _."
            )
    return dict(sorted(zip(names, column_ranges, strict=True), key=lambda item: not is_cosmological(item[0])))


def _select_default_blocks(table: SummaryTable, used_ranges: Sequence[ColumnRange], row_count: int) -> list[str]:
    """Return the names of the summary arrays to use without --summaries."""
    if table.training_set:  # B0 is determined by P0 and Q0
        return [
            name for name in table.training_set.summaries if name != "B0" or "Q0" not in table.training_set.summaries
        ]
    used_names = {column_range.name for column_range in used_ranges}
    blocks = [
        name
        for name, array in table.arrays.items()
        if array.ndim > 1 and len(array) == row_count and name not in used_names
    ]
    if not blocks:
        raise InputError(f"{table.path}: give --summaries, out of {', '.join(table.arrays):.300}.")
    return blocks


def _validate_shape(table: SummaryTable, name: str, mock_shape: Sequence[int]) -> None:
    """Reject an array with one mock's number of values on other axes, which flattening would put in another order."""
    actual, expected = ([size for size in shape if size > 1] for shape in (table.arrays[name].shape, mock_shape))
    for axes in actual, actual[1:]:
        if len(axes) > 1 and np.prod(axes) == np.prod(expected) and axes != expected:
            raise InputError(
                f"{table.path}: {name} has shape {table.arrays[name].shape}, but each mock had {tuple(mock_shape)}. "
                "Transpose or flatten it to match."
            )


def _validate_equal(path: str, name: str, actual: NDArray, expected: NDArray) -> None:
    """Check that the binning array `name` has the mocks' shape and values."""
    if actual.shape != expected.shape:
        difference = f"has shape {actual.shape}, but the mocks have {expected.shape}"
    else:
        is_numeric = actual.dtype.kind in "iuf" and expected.dtype.kind in "iuf"
        is_equal = np.ravel(np.isclose(actual, expected, _BINNING_TOLERANCE, 0) if is_numeric else actual == expected)
        if is_equal.all():
            return
        index = is_equal.argmin()
        difference = f"contains {actual.flat[index]} where the mocks have {expected.flat[index]}"
    raise InputError(f"{path}: {name} {difference}. Measure it with the mocks' binning.")
