"""The plot of a fit."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.statistics.band_powers import BandPowers

_MIN_ROW_LENGTH = 4  # panels, if there are that many
_MIN_LOG_AXIS_RATIO = 20
_MAX_DPI = 120
_MAX_WIDTH_PIXELS = 3000


def plot_fit(path: Path, fits: Sequence[tuple[Dataset, NDArray]]) -> None:
    """Draw each spectrum's data and model, above its residuals in σ.

    Args:
        path: The image file.
        fits: Each likelihood's data, and its best-fit data vector.
    """
    panels = [
        (spectrum, data.values[rows], np.sqrt(data.covariance.diagonal())[rows], model[rows])
        for data, model in fits
        for spectrum, rows in zip(data.spectra, data.slices, strict=True)
    ]
    column_count = min(len(panels), max(_MIN_ROW_LENGTH, math.ceil(math.sqrt(len(panels)))))
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(figsize=(3.3 * column_count, 3 * row_count))
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=0.3 / column_count,
        right=0.98,
        bottom=0.18 / row_count,
        top=1 - 0.12 / row_count,
        wspace=0.35,
        hspace=0.4,
    )
    for cell, (spectrum, values, errors, model) in zip(grid, panels, strict=False):  # type: ignore[call-overload]
        data_axes, residual_axes = cell.subgridspec(2, 1, height_ratios=(3, 1), hspace=0).subplots(sharex=True)
        x, is_harmonic = spectrum.coordinate, isinstance(spectrum, BandPowers)
        x_label = r"$\ell$" if is_harmonic else f"{spectrum.coordinate_name} {spectrum.coordinate_unit}"
        y_label = r"$\ell\,C_\ell$" if is_harmonic else f"{spectrum.coordinate_name} × {spectrum.name}"
        data_axes.errorbar(x, x * values, x * errors, fmt=".", color="black", linewidth=0.8)
        data_axes.plot(x, x * model, color="tab:red")
        data_axes.set(xscale="log" if x[-1] > _MIN_LOG_AXIS_RATIO * x[0] else "linear", ylabel=y_label)
        data_axes.set_title(" × ".join(spectrum.tracers), parse_math=False, fontsize=10, loc="right")
        data_axes.ticklabel_format(axis="y", scilimits=(0, 0))
        residual_axes.axhspan(-1, 1, color="0.9")
        residual_axes.plot(x, (values - model) / errors, ".", color="black")
        residual_axes.set(xlabel=x_label, ylabel=r"$\Delta/\sigma$")
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=min(_MAX_DPI, _MAX_WIDTH_PIXELS / figure.get_figwidth()))
