"""The text files of a chain: one row per sample, which starts with its weight and −ln of its posterior.

`cobaya.load_samples` is not used: it accepts a NaN parameter, and fails on an empty file or on a last line that ends
within a number, as those of a running sampler may.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input


@dataclass(frozen=True, eq=False)
class ChainFile:
    """The complete rows of one file, which may still be growing."""

    path: Path
    names: Sequence[str]
    table: NDArray  # (row, column)
    line_numbers: Sequence[int]  # of each row, from 1

    def get_column(self, name: str) -> NDArray:
        """Return the column `name`."""
        return self.table[:, self.names.index(name)]

    def describe_non_finite(self, names: Collection[str]) -> str | None:
        """Return the location of the first NaN or infinity in the columns `names`, or None if there is none."""
        rows, columns = np.nonzero(~np.isfinite(self.table) & np.isin(self.names, list(names)))
        if not len(rows):
            return None
        return f"{self._locate_row(rows[0])}: {self.names[columns[0]]} is {self.table[rows[0], columns[0]]}"

    def validate_samples(self, required_names: Collection[str]) -> None:
        """Reject a negative weight, or a weight, log-posterior or value of `required_names` that is not finite."""
        if location := self.describe_non_finite([*self.names[:2], *required_names]):
            raise InputError(f"{location}. Remove that line, or run the chain again.")
        if len(rows := np.flatnonzero(self.table[:, 0] < 0)):
            raise InputError(f"{self._locate_row(rows[0])}: the weight is negative ({self.table[rows[0], 0]:g}).")

    def _locate_row(self, row: int) -> str:
        return f"{self.path}, line {self.line_numbers[row]} (row {row + 1} of the samples)"


def read_input_text(path: Path) -> str:
    """Return the text of a file that belongs to a chain."""
    try:
        return register_input(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text.") from None


def read_cobaya_files(record_path: Path) -> list[ChainFile]:
    """Return the numbered chain files of the run whose `updated.yaml` is `record_path`."""
    stem = record_path.name.removesuffix("updated.yaml")
    return read_chain_files(record_path.parent, re.escape(stem) + r"\d+\.txt")


def read_chain_files(directory: Path, pattern: str, names: Sequence[str] | None = None) -> list[ChainFile]:
    """Return the files of `directory` whose names match `pattern`, including those that have no row yet.

    Args:
        directory: The run's output directory.
        pattern: A regular expression for the whole file name.
        names: The columns. By default, each file's first line gives them.
    """
    return [_read_chain_file(path, names) for path in sorted(directory.iterdir()) if re.fullmatch(pattern, path.name)]


def _read_chain_file(path: Path, names: Sequence[str] | None) -> ChainFile:
    lines = read_input_text(path).split("\n")[:-1]  # a sampler may still be writing the unterminated last line
    rows = {number: line for number, line in enumerate(lines, 1) if line.strip() and not line.startswith("#")}
    if names is None:
        if rows and not lines[0].startswith("#"):
            raise InputError(f"{path}: not a chain. Line 1 must name the columns: '# weight minuslogpost ...'.")
        names = lines[0].lstrip("#").split() if lines else []
    table = np.empty((len(rows), len(names)))
    for index, (number, line) in enumerate(rows.items()):
        fields = line.split()
        if len(fields) != len(names):
            raise InputError(
                f"{path}, line {number}: not a chain row of {len(names)} space-separated values (found {len(fields)})."
            )
        try:
            table[index] = fields
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not a chain row ({error}).") from None
    return ChainFile(path, names, table, list(rows))
