"""The plots of `heft budget`."""

from collections.abc import Mapping
from math import ceil, sqrt

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from heft_likelihoods.budget.box import FiniteBoxErrors
from heft_likelihoods.budget.count import LearningCurve
from heft_likelihoods.data.dataset import Dataset


def plot_learning_curves(curves: Mapping[str, LearningCurve], is_in_sigma: bool = False) -> Figure:
    """Plot the median and the range of the designs' errors against the suite size, for each labelled curve."""
    figure, axes = _create_figure()
    scale = 1 if is_in_sigma else 100
    for label, curve in curves.items():
        sizes, errors = list(curve.errors), scale * np.array(list(curve.errors.values()))
        (line,) = axes.loglog(sizes, np.median(errors, axis=1), ".-", label=label)
        axes.fill_between(sizes, errors.min(1), errors.max(1), color=line.get_color(), alpha=0.2, linewidth=0)
        axes.axhline(scale * curve.target_error, color="grey", linestyle=":")
    ylabel = "error in the worst band power [σ]" if is_in_sigma else "error at the worst k [%]"
    axes.set(xlabel="surrogate simulations", ylabel=ylabel)
    axes.legend()
    return figure


def plot_box_errors(errors: FiniteBoxErrors, box_size: float) -> Figure:
    """Plot the sample variance near `box_size`, and the 2-loop error (Bartlett et al. 2025, figures 1 and 9)."""
    figure, axes = _create_figure()
    for size in box_size / 2, box_size, 2 * box_size:
        (line,) = axes.loglog(errors.k, 100 * errors.compute_sample_variance(size), label=f"{size:g} Mpc/h")
        raw_variance = errors.compute_sample_variance(size, has_control_variates=False)
        axes.loglog(errors.k, 100 * raw_variance, "--", color=line.get_color())
    axes.loglog(errors.k, 100 * errors.compute_two_loop_error(), "k", label="neglected 2-loop terms")
    axes.set(xlim=(0.01, 1), ylim=(0.01, 30), xlabel="k [h/Mpc]", ylabel="error of P(k) [%]")
    axes.legend(title="dashed: no control variates", loc="upper right", framealpha=1)
    return figure


def plot_systematics(data: Dataset, signal: NDArray, shifts: Mapping[str, NDArray]) -> Figure:
    """Plot each spectrum's statistical error and `shifts`, as fractions of `signal`."""
    column_count = ceil(sqrt(len(data.spectra)))
    row_count = ceil(len(data.spectra) / column_count)
    figure = Figure(figsize=(max(3.6 * column_count, 6.4), 2.6 * row_count + 1), layout="constrained")
    sigma, handles = np.sqrt(np.diag(data.covariance)), {}
    for index, (spectrum, rows) in enumerate(zip(data.spectra, data.slices, strict=True)):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        scale = 100 / abs(signal[rows])
        handles["statistical"] = axes.fill_between(spectrum.ell, 0.01, scale * sigma[rows], color="0.87")
        for colour_index, (name, shift) in enumerate(shifts.items()):
            if shift[rows].any():
                (handles[name],) = axes.loglog(spectrum.ell, scale * abs(shift[rows]), f"C{colour_index}")  # type: ignore[assignment]
        axes.set(xscale="log", yscale="log", ylim=(0.03, 100), xlabel="ℓ", ylabel="fraction of the signal [%]")
        axes.set_title(" × ".join(spectrum.tracers), parse_math=False)
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=3)
    return figure


def _create_figure() -> tuple[Figure, Axes]:
    """Create a figure with one panel."""
    figure = Figure(figsize=(6.4, 4.2), layout="constrained")
    return figure, figure.add_subplot()
