"""The instrument response: windows, beams, pixel windows and transfer functions."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.matrices import extract_submatrix
from heft_likelihoods.data.dataset import Dataset, Tracer
from heft_likelihoods.data.dataset_builder import has_unusual_windows
from heft_likelihoods.data.text_tables.readers import TableColumn, read_table_column
from heft_likelihoods.data.windows import find_window_mismatch, has_unnormalised_windows
from heft_likelihoods.likelihood.config import Selection, SpectrumOptions, format_tracer_pairs
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.statistics.pixel_window import compute_pixel_window


def apply_instrument_response(data: Dataset, selection: Selection) -> Dataset:
    """Return `data` with `normalise_windows` and `transfer` in its windows, and pixel windows in its beams."""
    tracers = {name: _apply_beam(data, name, selection) for name in selection.tracers}
    spectra = tuple(
        _prepare_windows(spectrum, selection, data.source) if isinstance(spectrum, BandPowers) else spectrum
        for spectrum in data.spectra
    )
    return replace(data, tracers=tracers, spectra=spectra)


def apply_hartlap_factor(data: Dataset, mock_count: int) -> Dataset:
    """Scale a covariance estimated from `mock_count` mocks so that its inverse is unbiased (Hartlap et al. 2007)."""
    point_count = len(data.values)
    if mock_count <= point_count + 2:
        raise InputError(
            f"n_mocks = {mock_count} is too small for {point_count} data points, expected n_mocks > {point_count + 2}."
        )
    return replace(data, covariance=data.covariance * (mock_count - 1) / (mock_count - point_count - 2))


def _apply_beam(data: Dataset, name: str, selection: Selection) -> Tracer:
    """Return the tracer `name` with the product of its `beam` option and its pixel window as its beam."""
    tracer, options = data.tracers[name], selection.tracers[name]
    if tracer.beam is not None and options.beam is None:
        raise InputError(
            f"{data.source}: {name} has a beam that differs from 1. Under tracers.{name}, set `beam: true` if it is "
            "still in the band powers, or `beam: false` if it was divided out."
        )
    if options.beam is True and tracer.beam is None:
        raise InputError(f"tracers.{name}: `beam: true`, but {data.source} stores no beam. Set `beam: FILE`.")
    if not (options.beam or options.nside):
        return replace(tracer, beam=None)

    spectra = [spectrum for spectrum in data.spectra if name in spectrum.tracers]
    ell = np.unique(np.concatenate([spectrum.multipoles for spectrum in spectra]))
    beam = compute_pixel_window(options.nside, ell) if options.nside else np.ones(len(ell))
    stored_beam = tracer.beam if options.beam else None
    table = read_table_column(options.beam, "factor") if isinstance(options.beam, str | TableColumn) else stored_beam
    if table:
        data_ell = np.concatenate([spectrum.effective_multipoles for spectrum in spectra])
        beam = beam * _interpolate_table(table, ell, data_ell, f"tracers.{name}.beam")
    return replace(tracer, beam=(ell, beam))


def _prepare_windows(spectrum: BandPowers, selection: Selection, source: str) -> BandPowers:
    """Validate the windows of one spectrum, then apply its `normalise_windows` and `transfer` options."""
    options, location = selection.spectra[spectrum.key], f"{source}: {format_tracer_pairs([spectrum.tracers])}"
    if not np.isfinite(spectrum.weights).all():
        raise InputError(f"{source}: the windows of {format_tracer_pairs([spectrum.tracers])} contain NaN or infinity.")
    if options.check_window_ell:
        _validate_window_ell(spectrum, options, location)
    transferred_spectrum = _apply_transfer(spectrum, options.transfer)
    is_normalisation_requested = _resolve_normalise_windows(options, selection)
    window_sums = spectrum.window.sum(axis=1)
    is_unnormalised = has_unnormalised_windows(spectrum)
    is_normalised_by_transfer = is_unnormalised and not has_unusual_windows(transferred_spectrum)
    if is_normalisation_requested is None and is_unnormalised and not is_normalised_by_transfer:
        sum_range = (
            f"{window_sums[0]:.3g}"
            if np.allclose(window_sums, window_sums[0])
            else f"{window_sums.min():.3g} to {window_sums.max():.3g}"
        )
        raise InputError(
            f"{location}: the windows sum to {sum_range}, expected 1. In its `spectra` entry or under `tracers`, set "
            "`normalise_windows: true` if the band powers are weighted means, or `normalise_windows: false` to apply "
            "the windows as given."
        )
    if not is_normalisation_requested:
        return transferred_spectrum
    if is_normalised_by_transfer:
        raise InputError(
            f"{location}: `transfer` already divides by the window sums. Remove it or `normalise_windows`."
        )
    if (is_invalid := window_sums <= 0).any():
        raise InputError(
            f"{location}: `normalise_windows` needs positive sums, but the window at "
            f"ell={spectrum.ell[is_invalid][0]:g} sums to {window_sums[is_invalid][0]:g}. "
            "Exclude that band power with `ell`."
        )
    return replace(transferred_spectrum, window=transferred_spectrum.window / window_sums[:, None])


def _validate_window_ell(spectrum: BandPowers, options: SpectrumOptions, location: str) -> None:
    """Raise `InputError` if the windows contradict the nominal ℓ of the band powers within `options.ell`."""
    low, high = options.ell
    is_selected = (spectrum.ell >= (low or 0)) & (spectrum.ell <= (np.inf if high is None else high))
    window = extract_submatrix(spectrum.window, is_selected, slice(None))
    if mismatch := find_window_mismatch(replace(spectrum, ell=spectrum.ell[is_selected], window=window)):
        raise InputError(
            f"{location}: {mismatch}. Check the windows' order and first multipole (`window_ell_min` for a table). "
            "If they are correct, set `check_window_ell: false` in the `spectra` entry."
        )


def _resolve_normalise_windows(options: SpectrumOptions, selection: Selection) -> bool | None:
    """Return the spectrum's `normalise_windows`, else that of its tracers, else None."""
    if options.normalise_windows is not None:
        return options.normalise_windows
    values = {selection.tracers[name].normalise_windows for name in options.tracers} - {None}
    if len(values) > 1:
        raise InputError(
            f"The tracers of {format_tracer_pairs([options.tracers])} disagree on `normalise_windows`. "
            "Set it in the `spectra` entry."
        )
    return values.pop() if values else None


def _apply_transfer(spectrum: BandPowers, transfer: str | TableColumn | None) -> BandPowers:
    if transfer is None:
        return spectrum
    path = transfer if isinstance(transfer, str) else str(transfer.file)
    factor = _interpolate_table(read_table_column(transfer, "factor"), spectrum.ell, spectrum.ell, path)
    return replace(spectrum, window=spectrum.window * factor[:, None])


def _interpolate_table(table: tuple[NDArray, NDArray], ell: NDArray, data_ell: NDArray, location: str) -> NDArray:
    """Interpolate `table` at `ell`. It must cover `data_ell`, and is extrapolated as a constant."""
    x, y = (column[np.argsort(table[0])] for column in table)
    if not np.isfinite(x + y).all():
        raise InputError(f"{location}: the table contains NaN or infinity.")
    if data_ell.min() < x[0] - 1 or data_ell.max() > x[-1] + 1:
        raise InputError(
            f"{location}: the table covers ell = {x[0]:g} to {x[-1]:g}, but the data need ell = {data_ell.min():g} to "
            f"{data_ell.max():g}."
        )
    return np.interp(ell, x, y)
