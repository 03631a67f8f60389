"""Tables and plots of an emulator's errors. `errors` always has shape (cosmology, z, pair, k)."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.emulator.channels import FieldPairs

_PERCENTILES = (68, 95)
_TABLE_WAVENUMBERS = (0.1, 0.3, 0.6, 1.0)  # h/Mpc
_ERROR_DEFINITION = (
    "Errors are in percent, at the 68th / 95th percentile. Among m, cb and delta they are relative to the spectrum\n"
    "itself; for other pairs, which cross zero, to the geometric mean of the two fields' auto-spectra."
)


def format_markdown_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table with aligned columns."""
    cells = [list(map(str, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def save_figure(figure: Figure, path: str | Path) -> None:
    """Write `figure` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)


def format_cross_validation_report(errors: NDArray, fields: tuple[str, ...], z: NDArray, k: NDArray) -> str:
    """Format the errors on held-out simulations: by pair and k, and for cb x cb by z and k."""
    cb_index = FieldPairs(fields).names.index(("cb", "cb"))
    z_labels = [f"{redshift:.3g}" for redshift in z]
    redshift_table = _format_error_table("z", z_labels, errors[:, :, cb_index].swapaxes(0, 1), k)
    return (
        f"## Cross-validation errors\n\n{_ERROR_DEFINITION}\nThey include the noise of the held-out simulation.\n\n"
        f"{format_errors_by_pair(errors, fields, k)}\n\ncb x cb, by redshift:\n\n{redshift_table}"
    )


def format_errors_by_pair(errors: NDArray, fields: tuple[str, ...], k: NDArray) -> str:
    """Format a table by pair and k of the error percentiles over all cosmologies and redshifts."""
    errors_by_pair = np.moveaxis(errors, 2, 0).reshape(errors.shape[2], -1, len(k))
    return _format_error_table("pair", _format_pair_labels(fields), errors_by_pair, k)


def plot_errors(errors: NDArray, fields: tuple[str, ...], z: NDArray, k: NDArray) -> Figure:
    """Plot the errors of each pair that contains cb against k, and those of cb x cb against k and z."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    k_axes, z_axes = figure.subplots(1, 2)
    percent_errors, names = 100 * abs(errors), FieldPairs(fields).names
    for index, label in enumerate(_format_pair_labels(fields)):
        if "cb" in names[index]:
            percentile_68, percentile_95 = np.percentile(percent_errors[:, :, index], _PERCENTILES, axis=(0, 1))
            (line,) = k_axes.loglog(k, percentile_68, label=label)
            k_axes.loglog(k, percentile_95, ":", color=line.get_color())
    k_axes.set(xlabel="k [h/Mpc]", ylabel="held-out error [%]", title="68th percentile; dotted: 95th")
    k_axes.set_ylim(bottom=max(k_axes.get_ylim()[0], 0.005))
    figure.legend(loc="outside left center", fontsize="small")
    mesh = z_axes.pcolormesh(k, z, np.percentile(percent_errors[:, :, names.index(("cb", "cb"))], 68, axis=0), vmin=0)
    z_axes.set(xscale="log", xlabel="k [h/Mpc]", ylabel="z", title="cb x cb, 68th percentile", ylim=z[[0, -1]])
    figure.colorbar(mesh, label="held-out error [%]")
    return figure


def _format_pair_labels(fields: tuple[str, ...]) -> list[str]:
    """Format a label such as "cb x delta" for each pair."""
    return [f"{second} x {first}" for first, second in FieldPairs(fields).names]


def _format_error_table(heading: str, labels: Sequence[str], errors: NDArray, k: NDArray) -> str:
    """Format the percentiles of `errors` (row, sample, k) near `_TABLE_WAVENUMBERS`, and their maximum over k."""
    k_indices = np.unique([abs(k - target).argmin() for target in _TABLE_WAVENUMBERS])
    percentiles = np.percentile(100 * abs(errors), _PERCENTILES, axis=1)
    cells = np.concatenate([percentiles[..., k_indices], percentiles.max(-1, keepdims=True)], -1).transpose(1, 2, 0)
    rows = [[label, *(f"{p68:.2f} / {p95:.2f}" for p68, p95 in row)] for label, row in zip(labels, cells, strict=True)]
    return format_markdown_table([heading, *(f"k = {wavenumber:.2f}" for wavenumber in k[k_indices]), "worst k"], rows)
