"""Readers of users' tables: matrices, functions of z or ℓ, and n(z)."""

from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.data.text_tables.columns import ColumnOptions, is_strictly_monotonic, select_columns
from heft_likelihoods.data.text_tables.files import load_table
from heft_likelihoods.data.text_tables.headers import Quantity, has_bin_edge_name, normalise_name, parse_histogram_name
from heft_likelihoods.data.text_tables.histograms import convert_histogram, has_equal_widths
from heft_likelihoods.tracers.kinds import Kind


class TableColumn(ColumnOptions):
    """The option `{file, column, coordinate_column}`: a function of z or ℓ in a table."""

    file: Path


class RedshiftOptions(ColumnOptions):
    """The conventions of an n(z) table that its header doesn't specify."""

    z_convention: Literal["centre", "lower_edge", "upper_edge"] | None = None
    histogram: Literal["counts", "density"] | None = None


def read_table(path: str | Path) -> NDArray:
    """Return the numbers in a table, without its header and row index, as a read-only float64 array.

    The array has two or more dimensions: a vector is one column. `load_table` lists the formats.
    """
    table = load_table(path)
    if table.text_columns:
        raise InputError(f"{path}: column {table.names[table.text_columns[0]]!r} contains text. Expected only numbers.")
    return table.values


def read_table_column(option: str | Path | TableColumn, quantity: Quantity | None = None) -> tuple[NDArray, NDArray]:
    """Read a function of z or ℓ.

    Args:
        option: A path, or a path with the columns to use.
        quantity: What the header is checked against: "bias", "factor" (a beam or transfer function) or "noise".
            None accepts a bias or a factor.

    Returns:
        The coordinate in ascending order, and the values. Bins given by their edges are at their midpoints.
    """
    entry = option if isinstance(option, TableColumn) else TableColumn(file=Path(option))
    columns = select_columns(load_table(entry.file), entry, quantity)
    if quantity == "noise" and columns.is_scaled_spectrum:
        raise InputError(f"{entry.file}: the header declares the noise as N_ell times a factor in ell. Divide it out.")
    coordinate = columns.get_centres()
    order = np.argsort(coordinate, kind="stable")
    is_repeated = np.diff(coordinate[order]) == 0
    if is_repeated.any() and (np.diff(coordinate) < 0).any():  # in ascending rows, a repeat is a step
        raise InputError(
            f"{entry.file}: two rows have the coordinate {coordinate[order][is_repeated.argmax()]:g}. Remove one, or "
            "select another `coordinate_column`."
        )
    return coordinate[order], columns.values[order]


def read_tracer(kind: Kind, path: str | Path, options: RedshiftOptions | int | str | None = None) -> Tracer:
    """Read an n(z), given as samples or as a histogram.

    Args:
        kind: The tracer's kind.
        path: The table.
        options: The columns and conventions that the header doesn't determine, or only the value column.
    """
    options = options if isinstance(options, RedshiftOptions) else RedshiftOptions(column=options)
    columns = select_columns(load_table(path), options, "nz")
    if options.z_convention:
        columns = columns.replace_position(options.z_convention)
    positions = set(columns.coordinate_indices)
    if positions == {"edge"}:
        raise InputError(f"{path}: the z column contains bin edges. Set `z_convention` to lower_edge or upper_edge.")
    z_name = normalise_name(columns.table.get_name(min(columns.coordinate_indices.values())))
    is_declared = options.z_convention or options.coordinate_column is not None or "mid" in z_name or "cen" in z_name
    is_undeclared = positions == {"centre"} and not is_declared
    if is_undeclared and (comment := next(filter(has_bin_edge_name, columns.table.preamble), None)):
        raise InputError(
            f"{path}: the header mentions bin edges in {comment.strip()!r:.80}. Set `z_convention` to lower_edge, "
            "upper_edge or centre."
        )
    if {"lower_edge", "upper_edge"} <= positions or "centre" not in positions:
        return convert_histogram(kind, columns, options.histogram)
    z = columns.get_centres()
    is_counts = (options.histogram or parse_histogram_name(columns.name)) == "counts"
    if is_counts and not has_equal_widths(np.diff(np.sort(z))):
        raise InputError(
            f"{path}: counts at unevenly spaced z need bin edges. Add edge columns or set `z_convention`, or set "
            "`histogram: density` if the values are per unit redshift."
        )
    return build_redshift_tracer(kind, z, columns.values, str(path))


def build_redshift_tracer(kind: Kind, z: ArrayLike, nz: ArrayLike, location: str) -> Tracer:
    """Return a tracer with this n(z) in ascending z. Its amplitudes are unchanged, including negative ones."""
    z, nz = np.asarray(z, dtype=float), np.asarray(nz, dtype=float)
    if z.ndim != 1 or z.shape != nz.shape or len(z) < 2:
        raise InputError(f"{location}: an n(z) requires two or more samples, each with one z; found shape {nz.shape}.")
    if (is_nonfinite := ~np.isfinite(z + nz)).any():
        row = is_nonfinite.argmax()
        raise InputError(f"{location}: the n(z) is not finite in row {row}: z = {z[row]:g}, n = {nz[row]:g}.")
    if len(z) > 3 and is_strictly_monotonic(nz) and not is_strictly_monotonic(z):
        raise InputError(f"{location}: the n(z) is monotonic but its z is not. Put z in the first column.")
    rows = np.argsort(z, kind="stable")
    z, nz = z[rows], nz[rows]
    if z[0] < 0:
        raise InputError(f"{location}: the n(z) starts at z = {z[0]:g}. Remove the samples below z = 0.")
    if (is_repeated := np.diff(z) == 0).any():
        raise InputError(f"{location}: the n(z) has two samples at z = {z[is_repeated.argmax()]:g}. Remove one.")
    if (area := np.trapezoid(nz, z)) <= 0:
        raise InputError(f"{location}: the n(z) must have a positive area; found {area:g}.")
    return Tracer(kind, z, nz, rows=rows)
