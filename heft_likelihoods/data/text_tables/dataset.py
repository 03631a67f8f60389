"""Measurements as plain tables: n(z), band powers, windows and a covariance."""

from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from pydantic import Field

from heft_likelihoods.core.configuration import Options, parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import Matrix, build_diagonal, extract_submatrix
from heft_likelihoods.data.dataset import Dataset, Tracer
from heft_likelihoods.data.dataset_builder import assemble_dataset, format_pair, validate_size, validate_tracer_names
from heft_likelihoods.data.text_tables.band_powers import SpectrumTable, build_spectrum, validate_errors
from heft_likelihoods.data.text_tables.columns import SelectedColumns, select_columns
from heft_likelihoods.data.text_tables.files import load_table
from heft_likelihoods.data.text_tables.headers import is_error_name
from heft_likelihoods.data.text_tables.readers import RedshiftOptions, read_table, read_tracer
from heft_likelihoods.tracers.kinds import Kind


class _TracerTableOptions(RedshiftOptions):
    kind: Kind | None = None
    nz: Path | None = None


class _PlainTableOptions(Options):
    tracers: dict[str, _TracerTableOptions]
    spectra: list[SpectrumTable] = Field(min_length=1)
    covariance: Path


def read_plain_tables(description: Mapping, kinds: Mapping[str, Kind | None], source: str = "data") -> Dataset:
    """Read a data set from text or .npy tables.

    Args:
        description: The `data` option, with the keys `tracers`, `spectra` and `covariance`.
        kinds: Tracer kinds that override or complete those of `description`. None excludes a tracer.
        source: The name of the data in error messages.
    """
    options = parse_options(_PlainTableOptions, description, source)
    validate_size(source, tracer_count=len(options.tracers))
    validate_tracer_names(source, list(kinds), options.tracers)
    for entry in options.spectra:
        validate_tracer_names(f"{source}.spectra", entry.tracers, options.tracers)
    tables = [(entry, select_columns(load_table(entry.file), entry, "cl")) for entry in options.spectra]
    _validate_distinct_columns(tables)
    point_counts = [len(columns.values) for _, columns in tables]
    validate_size(source, point_count=sum(point_counts))

    is_included = [all(kinds.get(name, True) for name in entry.tracers) for entry in options.spectra]
    tables = list(compress(tables, is_included))
    if not tables:
        raise InputError(f"{source}: every spectrum involves an excluded tracer.")
    used_names = {name for entry, _ in tables for name in entry.tracers}
    tracers = {
        name: _build_tracer(entry, kinds.get(name) or entry.kind, f"{source}.tracers.{name}")
        for name, entry in options.tracers.items()
        if name in used_names
    }
    rows = np.repeat(is_included, point_counts)
    covariance = extract_submatrix(read_covariance(options.covariance, len(rows)), rows, rows)
    if (abs(covariance.diagonal() - 1) < 1e-6).all() and (covariance != 0).sum() > rows.sum():
        raise InputError(
            f"{options.covariance}: the diagonal is 1, as in a correlation matrix. Multiply its rows and its columns "
            "by the standard deviations."
        )

    spectra, factors = [], np.zeros(0)
    for entry, columns in tables:
        shear_count = sum(tracers[name].kind == "shear" for name in entry.tracers)
        spectrum, band_factors = build_spectrum(entry, columns, shear_count)
        validate_errors(entry, columns, covariance.diagonal()[len(factors) : len(factors) + len(band_factors)])
        spectra.append(spectrum)
        factors = np.append(factors, band_factors)
    if (factors != 1).any():
        covariance = covariance * factors * factors[:, None]
    values = factors * np.concatenate([columns.values for _, columns in tables])
    return assemble_dataset(source, tracers, spectra, values, covariance)


def read_covariance(path: str | Path, size: int) -> Matrix:
    """Return the covariance of `size` numbers from a square table, or from one row or column of variances."""
    table, names = read_table(path), load_table(path).names
    if table.shape == (size, 2) and names[:1] == ("",):  # a pandas Series with its index
        table, names = table[:, 1:], names[1:]
    if table.shape in ((size, 1), (1, size)):
        if len(names) == 1 and is_error_name(names[0]) and "2" not in names[0] and "²" not in names[0]:
            raise InputError(
                f"{path}: column {names[0]!r} contains standard deviations, expected variances. Square them, and name "
                "the column `variance`."
            )
        return build_diagonal(table.ravel())
    if table.shape != (size, size):
        raise InputError(
            f"{path}: the covariance has the wrong size. Expected {size} x {size}, or {size} variances; "
            f"found {' x '.join(map(str, table.shape))}."
        )
    return table


def _validate_distinct_columns(tables: Sequence[tuple[SpectrumTable, SelectedColumns]]) -> None:
    """Raise `InputError` if two spectra read the same column of a multi-column table because `column` is omitted."""
    entries_by_column: dict[tuple[Path, int], SpectrumTable] = {}
    for entry, columns in tables:
        first_entry = entries_by_column.setdefault((entry.file, columns.value_index), entry)
        if first_entry is not entry and columns.has_alternatives and None in (first_entry.column, entry.column):
            raise InputError(
                f"{entry.file}: {format_pair(first_entry.tracers)} and {format_pair(entry.tracers)} both read column "
                f"{columns.name or columns.value_index!r}. Set `column` for each."
            )


def _build_tracer(entry: _TracerTableOptions, kind: Kind | None, location: str) -> Tracer:
    if kind is None:
        raise InputError(f"{location}: set its `kind`: galaxies, shear or cmb_lensing.")
    if kind == "cmb_lensing" or (kind == "custom" and entry.nz is None):
        return Tracer(kind)
    if entry.nz is None:
        raise InputError(f"{location}: a tracer of kind {kind} requires `nz`, a table of z and dN/dz.")
    return read_tracer(kind, entry.nz, entry)
