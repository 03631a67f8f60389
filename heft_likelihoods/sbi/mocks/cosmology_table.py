"""The table that lists the cosmology of each of a user's simulations."""

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.catalogue_files import read_columns
from heft_likelihoods.sbi.flows.parameter_names import NAME_PATTERNS, find_formula, find_standard_name

COSMOLOGY_NAMES = ("omegam", "omegab", "h", "ns", "sigma8")

_ASSUMED_VALUES = {"mnu": 0, "w": -1, "wa": 0, "omk": 0}


def read_cosmologies(path: str) -> NDArray:
    """Return the parameters `COSMOLOGY_NAMES` of each row, with shape (row_count, 5).

    Named columns are converted to these parameters. Unnamed columns must be in that order.
    """
    table = read_columns(path, [[NAME_PATTERNS[name]] for name in COSMOLOGY_NAMES], NAME_PATTERNS.values())
    if not table.names and len(table.arrays) != len(COSMOLOGY_NAMES):
        raise InputError(f"{path}: has {len(table.arrays)} unnamed columns; expected {', '.join(COSMOLOGY_NAMES)}.")
    # In these tables omega_b is the fraction, like omega_m. CLASS's Ω_b h² lies outside the prior, and is rejected.
    header_names = ["omegab" if name == "omega_b" else find_standard_name(name) for name in table.names]
    names = header_names or list(COSMOLOGY_NAMES)
    if repeated_names := [name for name in COSMOLOGY_NAMES if names.count(name) > 1]:
        raise InputError(f"{path}: several columns contain {repeated_names[0]}. Remove all but one.")

    def read_parameter(name: str) -> NDArray | None:
        if not (formula := find_formula(name, names)):
            return None
        return formula.evaluate({source: table[str(names.index(source))] for source in formula.arguments})

    for name, expected in _ASSUMED_VALUES.items():
        if (values := read_parameter(name)) is not None and (values != expected).any():
            raise InputError(
                f"{path}: has {name} = {values[values != expected][0]:g}, but the mocks assume {expected}."
            )
    columns = []
    for name in COSMOLOGY_NAMES:
        if (values := read_parameter(name)) is None:
            raise InputError(f"{path}: no column gives {name}. The header names {', '.join(table.names):.200}.")
        columns.append(values)
    return np.column_stack(columns)
