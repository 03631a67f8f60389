"""The plot of a debiasing correction."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.data.dataset import Dataset

_MAX_LABELLED_CURVES = 8


def plot_correction(path: Path, data: Dataset, alpha: NDArray) -> None:
    """Draw α in units of each band power's error: auto-spectra on the left, cross-spectra on the right."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True)
    significance = alpha / np.sqrt(data.covariance.diagonal())
    for axes, title in zip(panels, ("Auto-spectra", "Cross-spectra"), strict=True):
        curves = [
            (spectrum, significance[rows])
            for spectrum, rows in zip(data.spectra, data.slices, strict=True)
            if (spectrum.tracers[0] == spectrum.tracers[1]) == (title == "Auto-spectra")
        ]
        largest_curves = sorted(curves, key=lambda curve: -np.linalg.norm(curve[1]))[:_MAX_LABELLED_CURVES]
        for spectrum, values in curves:
            axes.plot(spectrum.ell, values, color="0.8", linewidth=0.7)
        colours = colormaps["tab10"](range(_MAX_LABELLED_CURVES))
        for (spectrum, values), colour in zip(largest_curves, colours, strict=False):
            axes.plot(spectrum.ell, values, ".-", color=colour, label=" × ".join(spectrum.tracers).replace("$", r"\$"))
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set(xscale="log", xlabel=r"$\ell$", ylabel=r"$\alpha / \sigma$", title=title)
        if largest_curves:
            axes.legend(fontsize=8, title="Largest corrections" if len(curves) > _MAX_LABELLED_CURVES else None)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
