"""Halo catalogues in the text format of Rockstar (Behroozi et al. 2013, arXiv:1110.4372)."""

import gzip
import re
import warnings
import zlib
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.simulation.galaxies.box_extent import validate_box_extent
from heft_likelihoods.simulation.galaxies.halo_finders import select_host_indices
from heft_likelihoods.simulation.galaxies.halos import Epoch, Halos, wrap_positions

_REQUIRED_COLUMNS = ("mvir", "rvir", "rs", "x", "y", "z", "vx", "vy", "vz")
_HEADER_LABELS = {
    "scale_factor": "a =",
    "omega_m": "Om =",
    "h": "h =",
    "box": "Box size:",
    "particle_mass": "Particle mass:",
}
_NUMBER_PATTERN = r"\s*(\d+\.?\d*(e[-+]?\d+)?)(?![^\s;])"
# A pattern for the text before a stated unit, and the unit that the reader assumes.
_UNITS = {
    r"Box size:\s*\S+": "Mpc/h",
    r"Particle mass:\s*\S+": "Msun/h",
    r"Units: Masses in": "Msun/h",
    r"Units: Positions in": "Mpc/h (comoving)",
    r"Units: Velocities in": "km/s (physical, peculiar)",
    r"Units:.*Radii in": "kpc/h (comoving)",
}
_READ_ERRORS = (OSError, EOFError, ValueError, zlib.error)
_COSMOLOGY_TOLERANCE = 1e-3  # absolute, on Ω and h
_MAX_SCALE_FACTOR = 1.01
_MAX_RADIUS_RATIO = 2  # to the virial radius; other overdensity definitions differ by less
_MAX_CENTRE_DISTANCE = 0.51  # along each axis, in box lengths
_MIN_SCALE_RADIUS = 1e-3  # kpc/h


@dataclass(frozen=True)
class Header:
    """The metadata in the leading comment lines of a catalogue."""

    path: Path
    columns: list[str]  # in lower case
    scale_factor: float
    omega_m: float
    h: float
    box: float  # Mpc/h
    particle_mass: float  # M_sun/h

    def build_epoch(self, cosmology: Cosmology) -> Epoch:
        """Build the catalogue's `Epoch`. Raise `InputError` if its Ω_m or h differs from that of `cosmology`."""
        if max(abs(self.omega_m - float(cosmology.omega_m)), abs(self.h - float(cosmology.h))) > _COSMOLOGY_TOLERANCE:
            raise InputError(
                f"{self.path}: was made with Om = {self.omega_m:g} and h = {self.h:g}, but is listed with omegam = "
                f"{cosmology.omega_m:g} and h = {cosmology.h:g}. Check the order of the table's rows and columns."
            )
        return Epoch(cosmology, self.box, 1 / self.scale_factor - 1)


def read_header(path: str | Path) -> Header:
    """Read the header of a catalogue, which may be gzipped."""
    try:
        with _open_catalogue(path) as stream:
            lines = [line for line in takewhile(lambda line: line.strip()[:1] in "#", stream) if line.strip()]
    except _READ_ERRORS as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or 'not a text catalogue'}.") from None
    # Column names may carry their index, as in "mvir(10)".
    candidate_columns = (re.sub(r"\(\d+\)|\0", "", line).strip().lstrip("#").lower().split() for line in lines)
    columns = max(candidate_columns, key=lambda words: len(set(words) & set(_REQUIRED_COLUMNS)), default=[])
    if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in columns]:
        raise InputError(
            f"{path}: its header names no column {missing_columns[0]}. Keep Rockstar's lines that start with #."
        )
    if duplicate_columns := [name for name in (*_REQUIRED_COLUMNS, "pid") if columns.count(name) > 1]:
        raise InputError(f"{path}: the header names column {duplicate_columns[0]} twice. Rename one.")
    _validate_units(path, "".join(lines))
    values = {}
    for name, label in _HEADER_LABELS.items():
        match = re.search(r"[#;]\s*" + label.replace(" ", r"\s+") + _NUMBER_PATTERN, "".join(lines), re.IGNORECASE)
        if not match or not float(match[1]):
            raise InputError(f"{path}: its header lacks a positive '{label} ...'. Add the line as Rockstar writes it.")
        values[name] = float(match[1])
    if values["scale_factor"] > _MAX_SCALE_FACTOR:
        raise InputError(f"{path}: a = {values['scale_factor']:g}; expected a scale factor of at most 1.")
    omega_lambda = re.search(r"[#;]\s*Ol\s+=" + _NUMBER_PATTERN, "".join(lines), re.IGNORECASE)
    if omega_lambda and abs(flatness_error := values["omega_m"] + float(omega_lambda[1]) - 1) > _COSMOLOGY_TOLERANCE:
        raise InputError(f"{path}: Om + Ol = {1 + flatness_error:g}, but only flat cosmologies are supported.")
    return Header(Path(path), columns, **values)


def read_rockstar(path: str | Path, cosmology: Cosmology) -> Halos:
    """Read the host halos of a catalogue.

    Hosts have PID = −1. Without a PID column, they are the halos centred outside every larger halo.
    """
    header = read_header(path)
    epoch, table = header.build_epoch(cosmology), _read_columns(header)
    has_mass = table["mvir"] > 0  # Rockstar assigns zero mass to halos without bound particles
    if not has_mass.any():
        raise InputError(f"{path}: contains no halos.")
    table = {name: column[has_mass] for name, column in table.items()}
    mass, radius = table["mvir"], table["rvir"] / 1000
    position = np.column_stack([table[name] for name in ("x", "y", "z")])
    velocity = np.column_stack([table[name] for name in ("vx", "vy", "vz")])
    if not 1 / _MAX_RADIUS_RATIO < (ratio := np.median(radius / epoch.compute_virial_radius(mass))) < _MAX_RADIUS_RATIO:
        raise InputError(f"{path}: Rvir is {ratio:.3g} times what Mvir implies. Give them in kpc/h and Msun/h.")
    if np.abs(position / epoch.box - 0.5).max() > _MAX_CENTRE_DISTANCE:
        raise InputError(
            f"{path}: positions range from {position.min():g} to {position.max():g}, in a box of {epoch.box:g} Mpc/h. "
            "Give them in Mpc/h, from 0."
        )
    validate_box_extent(path, position, epoch.box)
    position = wrap_positions(position, epoch.box)
    host_indices = (
        np.flatnonzero(table["pid"] == -1) if "pid" in table else select_host_indices(position, radius, epoch.box)
    )
    if not len(host_indices):
        raise InputError(f"{path}: no halo has PID = -1, which marks a host.")
    concentration = table["rvir"] / np.maximum(table["rs"], _MIN_SCALE_RADIUS)
    return Halos(epoch, mass[host_indices], position[host_indices], velocity[host_indices], concentration[host_indices])


def _validate_units(path: str | Path, header_text: str) -> None:
    """Raise `InputError` if the header declares units other than Rockstar's defaults."""
    for prefix, expected in _UNITS.items():
        if match := re.search(prefix + r"[ \t]+(.*\S)", header_text, re.IGNORECASE):
            actual_words, expected_words = (set(re.findall(r"\w+", text.lower())) for text in (match[1], expected))
            unit_words = set(re.findall(r"\w+", expected.partition(" ")[0].lower()))
            if not unit_words <= actual_words <= expected_words:
                raise InputError(f"{path}: the header states {match[0]!r:.100}; expected {expected}. Convert the file.")


def _open_catalogue(path: str | Path) -> TextIO:
    open_file = gzip.open if Path(path).suffix == ".gz" else open
    return open_file(register_input(path), "rt", encoding="utf-8-sig")


def _read_columns(header: Header) -> dict[str, NDArray]:
    """Read `_REQUIRED_COLUMNS`, and PID if present, by name."""
    names = [name for name in (*_REQUIRED_COLUMNS, "pid") if name in header.columns]
    # Unused columns are parsed as one byte each, so that the column count of every row is validated.
    row_dtype = [(f"{i}", float if name in names else "S1") for i, name in enumerate(header.columns)]
    try:
        with _open_catalogue(header.path) as stream, warnings.catch_warnings(action="ignore", category=UserWarning):
            rows = np.loadtxt(stream, row_dtype, ndmin=1)
    except _READ_ERRORS as error:
        raise InputError(
            f"{header.path}: {str(error).partition(';')[0].rstrip('.'):.120}. Each row needs the header's "
            f"{len(row_dtype)} numbers, separated by whitespace."
        ) from None
    table = np.transpose([rows[f"{header.columns.index(name)}"] for name in names])
    if (non_finite_indices := np.argwhere(~np.isfinite(table))).size:
        row_index, column = non_finite_indices[0]
        raise InputError(f"{header.path}: {names[column]} is not finite in row {row_index + 1}. Remove that halo.")
    return dict(zip(names, table.T, strict=True))
