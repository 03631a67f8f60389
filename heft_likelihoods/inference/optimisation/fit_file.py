"""The best-fit file of `heft fit`, and its proposal covariance file."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import yaml
from heft_likelihoods.core.configuration import parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input, write_atomically

FIT_FORMAT = 1
_MIN_VARIANCE_RATIO = 1e-12  # to the largest variance; smaller parameters are written as uncorrelated


def write_fit(path: Path, summary: Mapping[str, Any]) -> None:
    """Write the best-fit file."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(yaml.safe_dump(dict(summary), sort_keys=False), encoding="utf-8")


def write_covmat(path: Path, names: Collection[str], covariance: NDArray) -> None:
    """Write a proposal covariance as Cobaya reads it."""
    # Cobaya tests the eigenvalues, which rounding dominates if a parameter as small as As is correlated.
    if np.linalg.eigvals(covariance).real.min() <= 0:
        is_well_scaled = np.diag(covariance) > _MIN_VARIANCE_RATIO * covariance.max()
        covariance = covariance * (np.outer(is_well_scaled, is_well_scaled) | np.eye(len(is_well_scaled), dtype=bool))
    with write_atomically(path) as temporary_path:
        np.savetxt(temporary_path, covariance, header=" ".join(names))


def read_fit(path: Path) -> dict[str, float]:
    """Return the expansion point in a best-fit file, or the contents of a YAML file that maps names to values."""
    try:
        contents = yaml.safe_load(register_input(path).read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    if isinstance(contents, dict) and "format" in contents:
        if contents["format"] != FIT_FORMAT:
            raise InputError(f"{path}: best-fit format {contents['format']} is unknown. Upgrade heft_likelihoods.")
        values: dict[str, float] = {}
        for block in "derived", "params", "expansion_point":
            values |= parse_options(dict[str, float], contents.get(block, {}), f"{path}.{block}")
        return values
    return parse_options(dict[str, float], contents, str(path))
