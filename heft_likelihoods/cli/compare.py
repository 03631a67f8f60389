"""`heft compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from heft_likelihoods.cli.shared_options import IMAGE_SUFFIXES, build_output_option, get_side_paths, pass_outputs
from heft_likelihoods.cosmology.names import list_aliases

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs

_PREFERRED_PLOT_PARAMETERS = ("omegam", "sigma8", "S8", "w", "wa", "mnu")
_MAX_PLOT_PARAMETERS = 6


@click.command("compare", short_help="Plot and tabulate chains of Cobaya or MontePython.")
@click.argument("paths", metavar="CHAIN...", nargs=-1, required=True)
@build_output_option(
    "The triangle plot: .png, .pdf or .svg. The LaTeX table has the same stem, with the suffix .tex.",
    suffixes=IMAGE_SUFFIXES,
    default="compare.png",
)
@click.option("--params", multiple=True, help="The parameters to show, separated by commas.")
@click.option("--labels", multiple=True, help="A name for each chain, separated by commas.")
@click.option(
    "--truth",
    "show_truth",
    is_flag=True,
    help="Mark the `fiducial` of the first run that has one, and report shifts from it.",
)
@click.option(
    "--burn-in",
    type=click.FloatRange(0, 1, max_open=True),
    help="The fraction of rows to discard.  [default: 0.3 of a Metropolis chain, else 0]",
)
@pass_outputs
def command(
    paths: Sequence[str],
    output: Path,
    params: Sequence[str],
    labels: Sequence[str],
    show_truth: bool,
    burn_in: float | None,
    outputs: "Outputs",
) -> None:
    """Print the means, errors and shifts of each CHAIN, with its convergence and the bounds that truncate it.

    A CHAIN is the `output` of a Cobaya run, or a MontePython output directory. By default the table has every parameter
    that all chains vary, and the plot has the main cosmological ones.

    \b
    Example:
      heft compare chains/quickstart --truth --params omegam,sigma8,S8 -o chains/quickstart.png
    """
    import logging
    from dataclasses import replace

    import matplotlib

    from heft_likelihoods.chains.comparison import select_parameters
    from heft_likelihoods.chains.comparison_reports import build_triangle_plot, format_latex_table, format_text_report
    from heft_likelihoods.chains.reader import read_chain
    from heft_likelihoods.core.errors import InputError
    from heft_likelihoods.core.files import write_atomically

    (table_path,) = get_side_paths(output, ".tex")
    outputs.declare_files(output, table_path)
    labels = labels if len(labels) == len(paths) else _split_items(labels)
    if labels and len(labels) != len(paths):
        raise click.BadParameter(f"got {len(labels)} labels for {len(paths)} chains.", param_hint="--labels")
    logging.basicConfig(handlers=[logging.NullHandler()])  # suppresses GetDist's warnings about smoothing
    loaded_chains, runs = zip(*(read_chain(path, burn_in) for path in paths), strict=True)
    outputs.validate_paths()
    if not labels:
        default_labels = [chain.label for chain in loaded_chains]
        labels = default_labels if len(set(default_labels)) == len(paths) else paths
    chains = [replace(chain, label=label) for chain, label in zip(loaded_chains, labels, strict=True)]
    truth: dict[str, float] = {}
    if show_truth:
        truth = next((point for run in runs if run and (point := run.compute_truth())), {})
        if not truth:
            raise InputError("--truth: none of these runs has a `fiducial` point or mocks a survey.")

    names = select_parameters(chains, _split_items(params))
    plot_names = names if params else _select_plot_parameters(names)
    click.echo(format_text_report(chains, names, truth))
    matplotlib.use("Agg")
    with write_atomically(output) as temporary_path:
        build_triangle_plot(chains, plot_names, truth).savefig(temporary_path, dpi=130, bbox_inches="tight")
    with write_atomically(table_path) as temporary_path:
        temporary_path.write_text(format_latex_table(chains, names, truth), encoding="utf-8")
    outputs.commit_files()
    click.echo(f"\nWrote {output} and {table_path}.")


def _select_plot_parameters(names: Sequence[str]) -> list[str]:
    """Return the preferred parameters among `names`, followed by the others if there are fewer than two."""
    from heft_likelihoods.tracers.primordial import NON_GAUSSIANITY

    preferred_names = (*_PREFERRED_PLOT_PARAMETERS, NON_GAUSSIANITY.name)
    plot_names = [alias for name in preferred_names for alias in list_aliases(name) if alias in names]
    if len(plot_names) < 2:
        plot_names = list(dict.fromkeys([*plot_names, *names]))
    return plot_names[:_MAX_PLOT_PARAMETERS]


def _split_items(values: Sequence[str]) -> list[str]:
    """Return the comma-separated items of all `values`."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]
