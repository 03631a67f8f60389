"""Basis spectra measured from simulations: the input of `heft train`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS

__all__ = ["Suite", "load_suite"]

PLAUSIBLE_RANGES = {
    "H0": (30, 120),
    "ombh2": (0.005, 0.06),
    "omch2": (0.02, 0.6),
    "As": (1e-10, 2e-8),
    "ns": (0.6, 1.4),
    "mnu": (0, 3),
    "w": (-3, 0.5),
    "wa": (-5, 3),
}
"""Ranges outside which a value indicates a wrong unit or column order."""

_KIND, _VERSION = "suite", 1
_NDIM_PER_SIMULATION = {"params": 1, "spectra": 3, "errors": 3, "linear_cb": 2, "linear_m": 2}
_GRID_NAMES = ("z", "k", "k_linear")
_MAX_FIRST_K_LINEAR, _MIN_LAST_K_LINEAR = 1.1e-3, 9  # h/Mpc: 0.001 to 10, with a 10% tolerance


@dataclass(frozen=True, eq=False)
class Suite:
    """Simulations that share their redshifts, k bins, fields and filter.

    Wavenumbers are in h/Mpc and spectra in (Mpc/h)³. The arrays of a single simulation may omit the leading axis.

    Attributes:
        params: H0, ombh2, omch2, As, ns, mnu, w and wa, shape (simulation, 8).
        z: Ascending redshifts.
        k: The mean wavenumber of each bin.
        fields: A subset of `FIELDS`, in its order, that includes "cb".
        filter: A label for the smoothing of the linear field, such as "gaussian 2 h/Mpc".
        spectra: ⟨O_i O_j⟩, shape (simulation, z, pair, k). The pair i ≥ j has the index i(i + 1)/2 + j.
        errors: The standard deviations of `spectra`.
        k_linear: The wavenumbers of the linear spectra. If None, CLASS is run with three degenerate neutrinos.
        linear_cb: The linear cb spectra, shape (simulation, z, k_linear).
        linear_m: The linear total matter spectra, of the same shape.
        kmax: The largest k at which the spectra have converged, if it is below the last bin.
        source: The suite's name in messages and reports.
    """

    params: NDArray
    z: NDArray
    k: NDArray
    fields: tuple[str, ...]
    filter: str
    spectra: NDArray
    errors: NDArray | None = None
    k_linear: NDArray | None = None
    linear_cb: NDArray | None = None
    linear_m: NDArray | None = None
    kmax: float | None = None
    source: str = "suite"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(self.fields))
        for name, array in self._get_arrays().items():
            ndim = _NDIM_PER_SIMULATION.get(name, 0) + 1
            object.__setattr__(self, name, np.array(array, float, copy=None, ndmin=ndim))
        if message := self._format_shape_error() or self._format_value_error():
            raise InputError(f"{self.source}: {message}")

    def __len__(self) -> int:
        return len(self.params)

    @property
    def cosmologies(self) -> list[Cosmology]:
        """The cosmology of each simulation."""
        return [Cosmology(*row) for row in self.params.tolist()]

    def select_simulations(self, indices: ArrayLike) -> "Suite":
        """Return the subset of simulations given by `indices`, an integer array or a boolean mask."""
        indices = np.asarray(indices)
        arrays = {name: array[indices] for name, array in self._get_arrays().items() if name in _NDIM_PER_SIMULATION}
        return replace(self, **arrays)

    def save(self, path: str | Path) -> None:
        """Write a suite file. The arrays of a single simulation are written without the leading axis."""
        arrays = {
            name: array[0] if len(self) == 1 and name in _NDIM_PER_SIMULATION else array
            for name, array in self._get_arrays().items()
        }
        header = {
            "names": PARAMETER_NAMES,
            "fields": self.fields,
            "filter": self.filter,
            "kmax": self.kmax,
            "source": self.source,
        }
        save_result(path, _KIND, _VERSION, arrays, header)

    def _get_arrays(self) -> dict:
        """Return the arrays that are not None, by name."""
        names = (*_NDIM_PER_SIMULATION, *_GRID_NAMES)
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def _format_shape_error(self) -> str | None:
        """Describe the first inconsistency among the fields and array shapes, if there is one."""
        if list(self.fields) != [name for name in FIELDS if name in self.fields] or "cb" not in self.fields:
            return f"the fields must include 'cb' and follow the order {', '.join(FIELDS)}; got {self.fields}."
        arrays = self._get_arrays()
        linear_names = {"k_linear", "linear_cb", *(["linear_m"] if "m" in self.fields else [])}
        missing_names = linear_names - arrays.keys()
        if missing_names and missing_names != linear_names:
            return f"the linear spectra lack {' and '.join(sorted(missing_names))}. Specify all of them, or none."
        pair_count = len(self.fields) * (len(self.fields) + 1) // 2
        spectra_shape = (len(self), self.z.size, pair_count, self.k.size)
        linear_shape = (len(self), self.z.size, np.size(self.k_linear))  # type: ignore[arg-type]
        expected_shapes = {
            "params": (len(self), len(PARAMETER_NAMES)),
            "spectra": spectra_shape,
            "errors": spectra_shape,
        }
        for name, array in arrays.items():
            shape = (array.size,) if name in _GRID_NAMES else expected_shapes.get(name, linear_shape)
            if array.shape != shape or not array.size:
                return f"{name} has shape {array.shape}, expected {shape} for the grids and {pair_count} field pairs."
        return None

    def _format_value_error(self) -> str | None:
        """Describe the first invalid value, if there is one."""
        for name, array in self._get_arrays().items():
            if not np.isfinite(array).all():
                return f"{name}{np.argwhere(~np.isfinite(array))[0].tolist()} is not finite."
            if name in _GRID_NAMES and (np.any(np.diff(array) <= 0) or array[0] < 0):
                return f"{name} must be strictly increasing and non-negative."
            if "linear" in name and array.min() <= 0:
                return f"{name} must be positive; got {array.min():g}."
        k = self.k_linear
        if k is not None and (k[0] > _MAX_FIRST_K_LINEAR or k[-1] < _MIN_LAST_K_LINEAR):
            return f"k_linear spans {k[0]:g} to {k[-1]:g}; the loop integrals require 0.001 to 10 h/Mpc."
        return format_range_error(self.params)


def format_range_error(params: NDArray) -> str | None:
    """Describe the first value of `params` (cosmology, 8) that is outside `PLAUSIBLE_RANGES`, if there is one."""
    for name, values in zip(PARAMETER_NAMES, params.T, strict=True):
        low, high = PLAUSIBLE_RANGES[name]
        invalid_values = values[~((values >= low) & (values <= high))]
        if invalid_values.size:
            return (
                f"{name} = {invalid_values[0]:g} is outside {low:g} to {high:g}. "
                f"The expected parameter order is {', '.join(PARAMETER_NAMES)}."
            )
    return None


def load_suite(path: str | Path) -> Suite:
    """Read a file written by `Suite.save`."""
    arrays, header = load_result(path, _KIND, _VERSION)
    return Suite(**arrays, fields=header["fields"], filter=header["filter"], kmax=header.get("kmax"), source=str(path))


def combine_suites(suites: Sequence[Suite]) -> Suite:
    """Concatenate the simulations of `suites`.

    Raises:
        InputError: If their filters, fields or grids differ.
    """
    first, *others = suites
    for other in others:
        _validate_compatibility(first, other)
    arrays: dict = {}
    for name in _NDIM_PER_SIMULATION:
        blocks = [getattr(suite, name) for suite in suites]
        arrays[name] = None if any(block is None for block in blocks) else np.concatenate(blocks)
    kmax = min((suite.kmax for suite in suites if suite.kmax), default=None)
    source = f"{first.source} and {len(others)} more" if others else first.source
    return replace(first, **arrays, kmax=kmax, source=source)


def _validate_compatibility(first: Suite, other: Suite) -> None:
    """Raise an `InputError` unless two suites have the same filter, fields and grids."""
    for name in "filter", "fields":
        if getattr(other, name) != getattr(first, name):
            raise InputError(
                f"{other.source} has the {name} {getattr(other, name)!r}, but {first.source} has "
                f"{getattr(first, name)!r}. Their basis spectra differ: train on them separately."
            )
    for name in _GRID_NAMES:
        expected, actual = (suite._get_arrays().get(name, np.empty(0)) for suite in (first, other))
        if expected.shape != actual.shape or not np.allclose(expected, actual, rtol=1e-6):
            raise InputError(f"{other.source} and {first.source} differ in {name}. Measure them on the same grid.")
