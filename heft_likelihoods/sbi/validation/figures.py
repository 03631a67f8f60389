"""The plots of `heft sbi validate`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.sbi.flows.parameter_names import LATEX
from heft_likelihoods.sbi.validation.calibration import PosteriorEstimates
from heft_likelihoods.sbi.validation.challenge import compute_mean_and_error, compute_mean_offsets

_BIN_COUNT = 10
_CHALLENGE_BIN_COUNT = 14
_MAX_COLUMN_COUNT = 6


def plot_calibration(path: Path, estimates: PosteriorEstimates) -> None:
    """Draw each parameter's ranks, with errors from the scatter between groups, above its estimates and truths."""
    figure, panels = _create_panels(len(estimates.rank), panels_per_parameter=2)
    for (name, ranks), (rank_panel, estimate_panel) in zip(estimates.rank.items(), panels, strict=True):
        is_in_bin = (_BIN_COUNT * ranks).astype(int) == np.arange(_BIN_COUNT)[:, None]
        bin_fractions = [compute_mean_and_error(row, estimates.groups) for row in is_in_bin]
        densities, errors = _BIN_COUNT * np.transpose(bin_fractions)
        bin_centres = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
        rank_panel.bar(bin_centres, densities, 1 / _BIN_COUNT, yerr=errors, color="C0", alpha=0.6)
        rank_panel.axhline(1, color="black", linestyle="--", linewidth=1)
        rank_panel.set(xlim=(0, 1), ylim=(0, max(2, 1.2 * densities.max())), xlabel="rank of the truth")
        rank_panel.set_title(f"{_format_label(name)}:  p = {estimates.p_values[name]:.2g}")
        truth = estimates.truth[name]
        marker_size = min(4, 60 / np.sqrt(len(truth)))
        estimate_panel.plot(truth, estimates.mean[name], ".", markersize=marker_size, alpha=0.6, rasterized=True)
        estimate_panel.axline((truth.mean(), truth.mean()), slope=1, color="black", linewidth=1)
        limits = truth.min(), truth.max()
        estimate_panel.set(xlim=limits, ylim=limits, xlabel=f"true {_format_label(name)}")
        estimate_panel.set_title(f"rms error {estimates.compute_rms_error(name):.2g}", fontsize="medium")
    panels[0][0].set_ylabel("density")
    panels[0][1].set_ylabel("posterior mean")
    _save_figure(figure, path)


def plot_challenge(path: Path, estimates_by_set: Mapping[str, PosteriorEstimates]) -> None:
    """Draw the distribution of each set's posterior means, over the first set's typical ±1σ."""
    reference = next(iter(estimates_by_set.values()))
    figure, panels = _create_panels(len(reference.mean), panels_per_parameter=1)
    for name, (panel,) in zip(reference.mean, panels, strict=True):
        values = compute_mean_offsets(estimates_by_set, name)
        has_truth = all(name in estimates.truth for estimates in estimates_by_set.values())
        edges = np.histogram_bin_edges(np.concatenate(list(values.values())), _CHALLENGE_BIN_COUNT)
        outlines = [panel.hist(x, edges, density=True, histtype="step", linewidth=1.5)[2][0] for x in values.values()]
        centre, sigma = 0 if has_truth else reference.mean[name].mean(), reference.sigma[name].mean()
        sigma_span = panel.axvspan(centre - sigma, centre + sigma, color="0.92", zorder=0)
        label = f"mean {_format_label(name)}"
        panel.set(xlabel=f"{label} − truth" if has_truth else label, yticks=[])
        panel.locator_params(axis="x", nbins=4)
    labels = [*(label.replace("$", r"\$") for label in estimates_by_set), "the posterior's ±1σ"]
    figure.legend([*outlines, sigma_span], labels, loc="outside upper center", ncols=4, frameon=False)
    _save_figure(figure, path)


def _create_panels(parameter_count: int, panels_per_parameter: int) -> tuple[Figure, list]:
    """Return a figure, and a column of panels for each parameter."""
    column_count = min(parameter_count, _MAX_COLUMN_COUNT)
    row_count = panels_per_parameter * -(-parameter_count // _MAX_COLUMN_COUNT)
    figure = Figure(figsize=(max(2.3 * column_count, 5), 2.3 * row_count + 0.3), layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    grid_indices = [divmod(i, column_count) for i in range(parameter_count)]
    panels = [
        [figure.add_subplot(grid[panels_per_parameter * y + row, x]) for row in range(panels_per_parameter)]
        for y, x in grid_indices
    ]
    return figure, panels


def _format_label(name: str) -> str:
    """Return the LaTeX label of a parameter, or else its name."""
    return f"${LATEX[name]}$" if name in LATEX else name


def _save_figure(figure: Figure, path: Path) -> None:
    """Write the figure atomically."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)
