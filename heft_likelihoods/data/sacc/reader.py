"""Reading angular power spectra from SACC files."""

import io
import logging
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import Matrix, build_block_diagonal, build_diagonal, extract_submatrix
from heft_likelihoods.data.dataset import Dataset, Tracer
from heft_likelihoods.data.dataset_builder import (
    MAX_POINTS,
    assemble_dataset,
    build_unbinned_spectrum,
    format_pair,
    validate_size,
    validate_tracer_names,
)
from heft_likelihoods.data.sacc.formats import describe_unsupported_format
from heft_likelihoods.data.sacc.kinds import SaccStatistic, has_redshifts, select_usable_statistics
from heft_likelihoods.data.sacc.priors import read_priors
from heft_likelihoods.data.text_tables.readers import build_redshift_tracer
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.tracers.kinds import Kind

BLINDING_METADATA_KEY = "heft_blinded"
"""The metadata key of a file that `heft blind` wrote."""
_MAX_FILE_BYTES = 8.5 * MAX_POINTS**2  # a dense float64 covariance, with a margin for the other contents

log = logging.getLogger(__name__)


def read_sacc(path: Path, kinds: Mapping[str, Kind | None], source: str) -> Dataset:
    """Read every usable spectrum of a SACC file, in order of first appearance.

    Args:
        path: The file.
        kinds: Tracer kinds that override or complete those of the file. None excludes a tracer.
        source: The name of the file in error messages.
    """
    file = load_sacc(path, source)
    statistics = list_statistics(file)
    distinct_statistics = dict.fromkeys(statistics)
    validate_tracer_names(source, [*kinds, *(name for _, names in distinct_statistics for name in names)], file.tracers)
    usable_statistics, tracer_kinds = select_usable_statistics(source, file.tracers, distinct_statistics, kinds)
    if not usable_statistics:
        raise InputError(f"{source}: {_describe_unusable_file(distinct_statistics)}")
    rows_by_pair = _group_rows_by_pair(file.data, statistics, usable_statistics)
    rows = np.concatenate(list(rows_by_pair.values()))
    validate_size(source, point_count=len(rows), tracer_count=len(tracer_kinds))
    if file.covariance is None:
        raise InputError(f"{source}: the file has no covariance. Add one with Sacc.add_covariance.")
    excluded_summary = ""
    if len(rows) < len(file.data):
        description = _describe_statistics(
            [statistic for statistic in distinct_statistics if statistic not in usable_statistics], tracer_kinds
        )
        excluded_summary = (
            f"{len(file.data) - len(rows)} of {len(file.data)} data points: {description or 'exact duplicates'}"
        )
        log.info("%s: excluded %s.", source, excluded_summary)
    if BLINDING_METADATA_KEY in file.metadata:
        log.info("%s: these data are blinded.", source)

    tracers = {
        name: _convert_tracer(file.tracers[name], kind, f"{source}: {name}") for name, kind in tracer_kinds.items()
    }
    window_cache: dict[tuple, tuple[NDArray, NDArray]] = {}
    spectra = [
        _build_spectrum(pair, [file.data[i] for i in indices], source, window_cache)
        for pair, indices in rows_by_pair.items()
    ]
    covariance = _select_covariance(file.covariance, rows)
    values = np.array([file.data[i].value for i in rows], dtype=float)
    dataset = assemble_dataset(source, tracers, spectra, values, covariance, list(read_priors(source, file, tracers)))
    measured_names = {name for _, names in distinct_statistics for name in names}
    unused_tracers = tuple(name for name in file.tracers if name not in measured_names)
    return replace(dataset, excluded_summary=excluded_summary, unused_tracers=unused_tracers)


def list_statistics(file: Any) -> list[SaccStatistic]:
    """Return the data type and the tracers of each point of a `sacc.Sacc`."""
    return [(point.data_type, tuple(name for name in point.tracers if name)) for point in file.data]


def load_sacc(path: Path, source: str) -> Any:
    """Return the `sacc.Sacc` at `path`. Error messages name it `source`."""
    import sacc

    if (byte_count := path.stat().st_size) > _MAX_FILE_BYTES:
        raise InputError(
            f"{source}: {byte_count / 1e9:.1f} GB exceeds the size for the limit of {MAX_POINTS:,} data points."
        )
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):  # sacc prints advice about old formats
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", message=".*truncated")
            file = sacc.Sacc.load(str(path))
    except ModuleNotFoundError as error:
        package = {"qp": "qp-prob"}.get(str(error.name), error.name)
        raise InputError(f"{source}: reading it requires the package {error.name}: pip install {package}") from None
    except Exception as error:  # sacc, astropy, h5py and gzip each fail in many ways on a corrupt file
        cause = " ".join(str(error).split()).rstrip(".") if byte_count else "it is empty"
        problem = describe_unsupported_format(path) or f"not a complete SACC file ({cause:.200})."
        raise InputError(f"{source}: {problem}") from None
    if not file.data and (format_description := describe_unsupported_format(path)):
        raise InputError(f"{source}: {format_description}")
    for point in file.data:  # astropy masks the NaN of a FITS table
        point.value = np.nan if point.value is np.ma.masked else point.value
        point.tags = {tag: np.nan if value is np.ma.masked else value for tag, value in point.tags.items()}
    return file


def _describe_unusable_file(statistics: Collection[SaccStatistic]) -> str:
    if not statistics:
        return "the file has no data points."
    if all("xi" in data_type.split("_") for data_type, _ in statistics):
        return "the file contains real-space correlation functions, expected angular power spectra."
    return (
        f"no angular power spectrum of galaxies, shear or CMB lensing among its {_describe_statistics(statistics, ())}."
    )


def _describe_statistics(statistics: Collection[SaccStatistic], used_names: Collection[str]) -> str:
    """Return the data types of `statistics`, and those of their tracers that are not in `used_names`."""
    data_types = ", ".join(dict.fromkeys(data_type for data_type, _ in statistics))
    names = ", ".join(dict.fromkeys(name for _, pair in statistics for name in pair if name not in used_names))
    return f"{data_types} (tracers {names})" if names else data_types


def _group_rows_by_pair(
    points: Sequence[Any], statistics: Sequence[SaccStatistic], usable_statistics: Collection[SaccStatistic]
) -> dict[tuple[str, str], list[int]]:
    """Return the row indices of each tracer pair. A band power stored under both orders of its pair counts once."""
    rows_by_pair: dict[tuple[str, str], dict[tuple[float, float], int]] = {}
    for row, (point, statistic) in enumerate(zip(points, statistics, strict=True)):
        if statistic in usable_statistics:
            a, b = statistic[1]
            rows = rows_by_pair[b, a] if (b, a) in rows_by_pair else rows_by_pair.setdefault((a, b), {})
            rows.setdefault((point.tags["ell"], point.value), row)
    return {pair: list(rows.values()) for pair, rows in rows_by_pair.items()}


def _convert_tracer(sacc_tracer: Any, kind: Kind, location: str) -> Tracer:
    if kind in ("galaxies", "shear") or (kind == "custom" and has_redshifts(sacc_tracer)):
        return build_redshift_tracer(kind, sacc_tracer.z, sacc_tracer.nz, location)
    if np.allclose(getattr(sacc_tracer, "beam", 1), 1, rtol=0, atol=1e-6):
        return Tracer(kind)
    order = np.argsort(sacc_tracer.ell)
    return Tracer(kind, beam=(sacc_tracer.ell[order].astype(float), sacc_tracer.beam[order].astype(float)))


def _select_covariance(sacc_covariance: Any, rows: NDArray) -> Matrix:
    if sacc_covariance.type_name == "full":  # `get_block` would copy it twice
        return np.asarray(extract_submatrix(sacc_covariance.covmat, rows, rows), dtype=float)
    if sacc_covariance.type_name == "diagonal":
        return build_diagonal(np.asarray(sacc_covariance.diag, dtype=float)[rows])
    blocks = [np.asarray(block, dtype=float) for block in sacc_covariance.blocks]
    return extract_submatrix(build_block_diagonal(blocks), rows, rows)


def _build_spectrum(
    pair: tuple[str, str], points: Sequence[Any], source: str, window_cache: dict[tuple, tuple[NDArray, NDArray]]
) -> BandPowers:
    """Return the band powers of one pair. `window_cache` shares window matrices between pairs."""
    ell = np.array([point.tags["ell"] for point in points], dtype=float)
    if all(point.tags.get("window") is None for point in points):
        return build_unbinned_spectrum(pair, ell)
    key = tuple((id(point.tags.get("window")), point.tags.get("window_ind"), point.tags["ell"]) for point in points)
    if key not in window_cache:
        window_cache[key] = _build_window_matrix(
            [_read_window(point.tags, f"{source}: {format_pair(pair)}") for point in points]
        )
    window_ell, window = window_cache[key]
    return BandPowers(pair, ell, window_ell, window)


def _build_window_matrix(windows: Sequence[tuple[NDArray, NDArray]]) -> tuple[NDArray, NDArray]:
    """Return the union of the windows' multipoles, and the weights on it, shape (band_count, ell_count)."""
    grids = {id(ell): ell for ell, _ in windows}  # bands usually share one
    window_ell = np.unique(np.concatenate(list(grids.values())).astype(float))
    columns = {key: np.searchsorted(window_ell, ell) for key, ell in grids.items()}
    return window_ell, np.stack([np.bincount(columns[id(ell)], weights, len(window_ell)) for ell, weights in windows])


def _read_window(tags: Mapping[str, Any], location: str) -> tuple[NDArray, NDArray]:
    """Return the multipoles and weights of one band."""
    window, ell = tags.get("window"), float(tags["ell"])
    window_type = getattr(window, "type_name", "").lower()
    if window is None:
        return np.array([ell]), np.ones(1)
    if window_type == "standard":
        return window.values, window.weight
    if window_type == "bandpower" and 0 <= tags.get("window_ind", -1) < window.nv:
        return window.values, window.weight[:, tags["window_ind"]]
    if window_type not in ("tophat", "logtophat"):
        raise InputError(f"{location}: the band at ell = {ell:g} refers to a window that is not in the file.")
    validate_size(location, max_ell=window.max - 1)
    if not 0 <= window.min <= window.max:
        raise InputError(f"{location}: the band at ell = {ell:g} has a top-hat from {window.min:g} to {window.max:g}.")
    min_ell = max(np.ceil(window.min), 1) if window_type == "logtophat" else np.ceil(window.min)
    window_ell = np.arange(min_ell, window.max)  # SACC excludes the upper edge
    if not window_ell.size:
        return np.array([ell]), np.ones(1)
    weights = 1 / window_ell if window_type == "logtophat" else np.ones(len(window_ell))
    return window_ell, weights / weights.sum()
