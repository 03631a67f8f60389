"""One spectrum of a plain-table data set: its band powers and their windows."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset_builder import build_unbinned_spectrum, format_pair, validate_size
from heft_likelihoods.data.text_tables.columns import SelectedColumns
from heft_likelihoods.data.text_tables.headers import is_error_name
from heft_likelihoods.data.text_tables.readers import TableColumn, read_table
from heft_likelihoods.statistics.band_powers import BandPowers

MAX_ERROR_RATIO = 3.0  # between a table's error column and the covariance; different estimators agree far better

TEB_COMPONENT_COUNT = 7  # NaMaster's is_teb order: TT, TE, TB, EE, EB, BE, BB
TEB_INDEX_BY_SHEAR_COUNT = {0: 0, 1: 1, 2: 3}


class SpectrumTable(TableColumn):
    """An entry of `data.spectra`."""

    tracers: tuple[str, str]
    quantity: Literal["cl", "dl"] | None = None
    window: Path | None = None
    window_ell_min: NonNegativeInt = 0
    band_weights: Literal["uniform", "modes"] | None = None
    check_errors: bool = True


def build_spectrum(entry: SpectrumTable, columns: SelectedColumns, shear_count: int) -> tuple[BandPowers, NDArray]:
    """Build the band powers of one table.

    Args:
        entry: The spectrum's options.
        columns: Its selected columns.
        shear_count: The number of its tracers that are shear.

    Returns:
        The spectrum, and the factor that converts each tabulated value to a band power of C_ℓ.
    """
    ell = columns.get_centres()
    if ell.max() < 1:
        index = min(columns.coordinate_indices.values())
        raise InputError(
            f"{entry.file}: column {index} must contain ell, but its largest value is {ell.max():g}. "
            "Set `coordinate_column`."
        )
    if (is_grouped := (ell[:-1] >= 100) & (ell[1:] >= 1) & (ell[1:] < 2)).any():
        index = int(is_grouped.argmax())
        raise InputError(
            f"{entry.file}: ell={ell[index + 1]:.3f} follows ell={ell[index]:g}. Remove the thousands separators."
        )
    if entry.quantity is None and columns.is_scaled_spectrum:
        raise InputError(
            f"{entry.file}: the header declares the values of {format_pair(entry.tracers)} as C_ell times a factor "
            "in ell. Set `quantity: dl` if the values and covariance are of ell(ell+1)C_ell/2pi, or `quantity: cl` to "
            "compare them with the windowed C_ell unchanged."
        )
    if entry.window is not None and entry.band_weights is not None:
        raise InputError(f"{entry.file}: set either `window` or `band_weights`.")
    if entry.window is not None:
        spectrum = _read_window(entry, entry.window, ell, shear_count)
    elif entry.band_weights is not None:
        spectrum = _build_top_hats(entry, columns)
    else:
        spectrum = build_unbinned_spectrum(entry.tracers, ell)
    return _convert_from_dl(spectrum) if entry.quantity == "dl" else (spectrum, np.ones(len(ell)))


def validate_errors(entry: SpectrumTable, columns: SelectedColumns, variances: NDArray) -> None:
    """Raise `InputError` if `variances` contradict the table's error column, as those of a misordered covariance do."""
    table, error_index = columns.table, columns.value_index + 1
    if not (entry.check_errors and error_index < len(table.names) and is_error_name(table.names[error_index])):
        return
    # In a header such as `ell gg gk err_gg err_gk`, the next column is the error of another spectrum.
    if any(map(is_error_name, table.names[error_index + 1 : error_index + 2])):
        return
    errors = table.values[:, error_index]
    is_valid = np.isfinite(errors + variances) & (errors > 0) & (variances > 0)
    ratios = np.sqrt(variances[is_valid]) / errors[is_valid]
    if is_valid.any() and np.median(np.maximum(ratios, 1 / ratios)) > MAX_ERROR_RATIO:
        raise InputError(
            f"{entry.file}: the covariance gives {format_pair(entry.tracers)} standard deviations {ratios.min():.2g} "
            f"to {ratios.max():.2g} times those in column {table.names[error_index]!r}. Check that it has variances "
            "in the order of `data.spectra`, or set `check_errors: false`."
        )


def _read_window(entry: SpectrumTable, path: Path, ell: NDArray, shear_count: int) -> BandPowers:
    window = read_table(path)
    if window.ndim == 4 and window.shape[0] == window.shape[2]:  # NaMaster's (component, band, component, ℓ)
        component = TEB_INDEX_BY_SHEAR_COUNT[shear_count] if len(window) == TEB_COMPONENT_COUNT else 0
        window = window[component, :, component]
    if window.ndim != 2 or len(window) != len(ell):
        raise InputError(
            f"{path}: the window of {format_pair(entry.tracers)} needs a row for each of its {len(ell)} bands, and "
            f"a column for each ell from {entry.window_ell_min}; found shape {window.shape}."
        )
    return BandPowers(entry.tracers, ell, entry.window_ell_min + np.arange(window.shape[1]), window)


def _build_top_hats(entry: SpectrumTable, columns: SelectedColumns) -> BandPowers:
    """Return bands that average between the table's edges. An edge that two bands share belongs to the upper one."""
    lower, upper = columns.get_coordinate("lower_edge"), columns.get_coordinate("upper_edge")
    if lower is None or upper is None or not np.isfinite(lower + upper).all():
        raise InputError(f"{entry.file}: `band_weights` requires finite columns of band edges, such as lmin and lmax.")
    validate_size(str(entry.file), max_ell=abs(np.append(lower, upper)).max())
    stop = upper if np.isin(upper, lower[lower < upper]).any() else np.floor(upper) + 1
    window_ell = np.arange(np.ceil(lower.min()), stop.max())
    weights = 2 * window_ell + 1 if entry.band_weights == "modes" else 1.0
    window = ((window_ell >= lower[:, None]) & (window_ell < stop[:, None])) * weights
    if (is_empty := ~window.any(axis=1)).any():
        raise InputError(f"{entry.file}: the band from ell={lower[is_empty][0]:g} contains no integer multipole.")
    return BandPowers(entry.tracers, columns.get_centres(), window_ell, window / window.sum(axis=1, keepdims=True))


def _convert_from_dl(spectrum: BandPowers) -> tuple[BandPowers, NDArray]:
    """Return windows on C_ℓ, with unchanged sums, that are equivalent to these windows on ℓ(ℓ + 1)C_ℓ/2π."""
    window = spectrum.window * (spectrum.window_ell * (spectrum.window_ell + 1) / (2 * np.pi))
    sums, scaled_sums = spectrum.window.sum(axis=1), window.sum(axis=1)
    factors = np.divide(sums, scaled_sums, out=np.ones(len(sums)), where=sums * scaled_sums > 0)
    return replace(spectrum, window=factors[:, None] * window), factors
