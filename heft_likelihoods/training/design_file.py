"""The design table, which `heft budget design` writes and `heft simulate` reads."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.cosmology.names import list_aliases
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.data.text_tables.files import Table, load_table
from heft_likelihoods.training.designs import Params, convert_to_points
from heft_likelihoods.training.suite import format_range_error

_NAMES_BY_ALIAS = {alias.lower().replace("_", ""): name for name in PARAMETER_NAMES for alias in list_aliases(name)}
_NAMES_BY_ALIAS["w0"] = "w"


def write_design(path: str | Path, points: Sequence[Params]) -> None:
    """Write the table of `format_design` to `path`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(format_design(points), encoding="utf-8")


def format_design(points: Sequence[Params]) -> str:
    """Format `points` as a table with a header line and one full-precision row for each point."""
    rows = [" ".join(f"{point[name]!r:>23}" for name in PARAMETER_NAMES) for point in points]
    return "\n".join(["#" + " ".join(f"{name:>23}" for name in PARAMETER_NAMES)[1:], *rows]) + "\n"


def read_design(path: str | Path) -> list[Params]:
    """Read a table whose columns are `PARAMETER_NAMES`, in the order of its header line if it has one."""
    table = load_table(path)
    values = np.delete(table.values, table.text_columns, axis=1) if table.text_columns else table.values
    if values.shape[1:] != (len(PARAMETER_NAMES),):
        raise InputError(f"{path}: has shape {values.shape}, expected the columns {', '.join(PARAMETER_NAMES)}.")
    columns = _find_column_order(table)
    values = values[:, [columns.index(name) for name in PARAMETER_NAMES]]
    if message := format_range_error(values):
        raise InputError(f"{path}: {message}")
    return convert_to_points(values)


def _find_column_order(table: Table) -> list[str]:
    """Return `PARAMETER_NAMES` in the order of the first header line with all of them, or else unchanged."""
    lines = [line.lower().replace("_", "") for line in table.preamble or [" ".join(table.names)]]
    names_by_line = [
        [_NAMES_BY_ALIAS[word] for word in re.findall(r"\w+", line) if word in _NAMES_BY_ALIAS] for line in lines
    ]
    if header_lines := [names for names in names_by_line if sorted(names) == sorted(PARAMETER_NAMES)]:
        return header_lines[0]
    # Swapping any other two columns is detected by `format_range_error`.
    for line_number, names in enumerate(names_by_line, 1):
        if [name for name in names if name in ("w", "wa")] == ["wa", "w"]:
            raise InputError(
                f"{table.source}, line {line_number}: has wa before w. "
                f"Name all the columns: {', '.join(PARAMETER_NAMES)}."
            )
    return list(PARAMETER_NAMES)
