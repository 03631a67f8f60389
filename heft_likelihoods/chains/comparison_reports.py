"""A comparison of chains as text, as a LaTeX table and as a triangle plot."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from heft_likelihoods.chains.comparison import Chain, Estimate, compute_estimates, find_flags, list_flag_messages
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.likelihood.nuisances import format_upright_latex

if TYPE_CHECKING:
    from getdist import MCSamples
    from matplotlib.figure import Figure

_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MIN_FIXED_POINT, _MAX_FIXED_POINT = 1e-3, 1e5  # other magnitudes are written with an exponent


def format_text_report(chains: Sequence[Chain], names: Sequence[str], truth: Mapping[str, float]) -> str:
    """Return the table of the parameters `names`, then each chain's convergence, goodness of fit and flags."""
    rows = _build_rows(
        chains,
        names,
        truth,
        format_heading=str,
        format_name=str,
        format_estimate=_format_text_estimate,
        format_number="{:.5g}".format,
    )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if truth or len(chains) > 1:
        reference = "the truth, in each chain's sigma" if truth else f"{chains[0].label}, in its sigma"
        lines.append(f"In brackets: the shift from {reference}.")
    for chain in chains:
        convergence = f"R - 1 = {chain.r_minus_1:.2g}, " if chain.is_markov_chain else ""
        lines += ["", f"{chain.label}: {convergence}{chain.effective_samples:.0f} effective samples."]
        lines += [f"  {message}" for message in [*chain.goodness_of_fit, *list_flag_messages(chain)]]
    return "\n".join(lines)


def format_latex_table(chains: Sequence[Chain], names: Sequence[str], truth: Mapping[str, float]) -> str:
    """Return the table of `names` as a `tabular` that needs no package, with each chain's χ² and flags below it."""
    rows = _build_rows(
        chains,
        names,
        truth,
        format_heading=_escape_latex,
        format_name=lambda name: f"${_find_latex_label(chains, name)}$",
        format_estimate=_format_latex_estimate,
        format_number=_format_latex_number,
    )
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    column_count = len(rows[0])
    full_width_cell = rf"\multicolumn{{{column_count}}}{{p{{0.9\linewidth}}}}"
    footnotes = [
        rf"{full_width_cell}{{\footnotesize {_escape_latex(f'{chain.label}: {message}')}}} \\"
        for chain in chains
        for message in [*(fit for fit in chain.goodness_of_fit if fit.data_point_count), *list_flag_messages(chain)]
    ]
    footer = [r"\hline", *footnotes] if footnotes else []
    preamble = rf"\begin{{tabular}}{{{'l' * column_count}}}"
    return "\n".join([preamble, header, r"\hline", *body, *footer, r"\end{tabular}", ""])


def build_triangle_plot(chains: Sequence[Chain], names: Sequence[str], truth: Mapping[str, float]) -> "Figure":
    """Draw the 68% and 95% contours of `names`, with dashed lines at `truth` and each chain's tags in the legend."""
    from getdist import chains as getdist_chains
    from getdist import plots
    from matplotlib import pyplot

    keys = {name: f"p{index}" for index, name in enumerate(names)}  # GetDist reserves some characters of names
    getdist_chains.print_load_details = False
    sample_sets = [samples for chain in chains if (samples := _convert_to_getdist(chain, keys, chains))]
    plotter = plots.get_subplot_plotter(subplot_size=2.2 if len(names) > 2 else 3.2)
    plotter.settings.axes_fontsize = 11
    plotter.settings.axes_labelsize = 15
    plotter.settings.legend_fontsize = 13
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            plotter.triangle_plot(
                sample_sets,
                list(keys.values()),
                filled=True,
                legend_labels=[samples.label.replace("$", r"\$") for samples in sample_sets],
                legend_loc="upper right",
                markers={keys[name]: truth[name] for name in names if name in truth},
                marker_args={"color": "black", "lw": 1},
            )
        except np.linalg.LinAlgError:
            raise InputError("The chains have too few distinct samples for a plot. Run them for longer.") from None
    pyplot.close(plotter.fig)
    return plotter.fig


def _convert_to_getdist(chain: Chain, keys: Mapping[str, str], chains: Sequence[Chain]) -> "MCSamples | None":
    """Return the parameters of `keys` that vary in `chain`, named by their keys and labelled from `chains`."""
    from getdist import MCSamples

    column_names = {name: column_name for name in keys if (column_name := chain.find_varying_column(name))}
    if not column_names:
        return None
    bounds = {name: (samples.low, samples.high) for name, samples in chain.theory_bounds.items()}
    for name, (low, high) in chain.ranges.items():
        theory_low, theory_high = bounds.get(name, (low, high))
        bounds[name] = max(low, theory_low), min(high, theory_high)
    return MCSamples(
        samples=np.transpose([chain.columns[name] for name in column_names.values()]),
        weights=chain.weights,
        names=[keys[name] for name in column_names],
        labels=[_find_latex_label(chains, name) for name in column_names],
        ranges={
            keys[name]: [bound if np.isfinite(bound) else None for bound in bounds.get(column_name, (-np.inf, np.inf))]
            for name, column_name in column_names.items()
        },
        label="\n".join([chain.label, *_list_tags(chain)]),
        sampler="mcmc" if chain.is_markov_chain else "nested",
    )


def _build_rows(
    chains: Sequence[Chain],
    names: Sequence[str],
    truth: Mapping[str, float],
    *,
    format_heading: Callable[[str], str],
    format_name: Callable[[str], str],
    format_estimate: Callable[[Estimate], str],
    format_number: Callable[[float], str],
) -> list[list[str]]:
    """Return the cells of a table: the chains' labels, their tags, and one row for each of `names`."""
    leading_headings = ["", "truth"] if truth else [""]
    rows = [leading_headings + [format_heading(chain.label) for chain in chains]]
    for tags in zip_longest(*map(_list_tags, chains), fillvalue=""):
        rows.append([""] * len(leading_headings) + [format_heading(tag) for tag in tags])
    for name in names:
        row, row_estimates = [format_name(name)], compute_estimates(chains, name, truth.get(name))
        if name in truth:
            row.append(format_number(truth[name]))
        elif truth:
            row.append("-")
            row_estimates = [replace(estimate, shift=None) if estimate else None for estimate in row_estimates]
        rows.append(row + [format_estimate(estimate) if estimate else "-" for estimate in row_estimates])
    return rows


def _list_tags(chain: Chain) -> list[str]:
    """Return the distinct tags of the flags that disqualify `chain` as a result."""
    return list(dict.fromkeys(flag.tag.upper() for flag in find_flags(chain) if flag.tag))


def _round_estimate(estimate: Estimate) -> tuple[str, str, int]:
    """Return the mean and the error, rounded to the error's second digit, and their common decimal exponent."""
    magnitude = max(abs(estimate.mean), estimate.error)
    exponent = 0 if _MIN_FIXED_POINT <= magnitude < _MAX_FIXED_POINT else int(np.floor(np.log10(magnitude)))
    mean, error = estimate.mean / 10.0**exponent, estimate.error / 10.0**exponent
    decimal_count = max(0, 1 - int(np.floor(np.log10(error))))
    return f"{mean:.{decimal_count}f}", f"{error:.{decimal_count}f}", exponent


def _format_text_estimate(estimate: Estimate) -> str:
    mean, error, exponent = _round_estimate(estimate)
    text = f"({mean} +- {error})e{exponent}" if exponent else f"{mean} +- {error}"
    return text if estimate.shift is None else f"{text} [{estimate.shift:+.2f}]"


def _format_latex_estimate(estimate: Estimate) -> str:
    mean, error, exponent = _round_estimate(estimate)
    text = rf"$({mean} \pm {error}) \times 10^{{{exponent}}}$" if exponent else rf"${mean} \pm {error}$"
    return text if estimate.shift is None else rf"{text} $[{estimate.shift:+.2f}\sigma]$"


def _format_latex_number(value: float) -> str:
    return "$" + re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", f"{value:.5g}") + "$"


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)


def _find_latex_label(chains: Sequence[Chain], name: str) -> str:
    """Return the first `latex` label of `name` that matplotlib can parse, or else the name as upright text."""
    from matplotlib.mathtext import MathTextParser

    for chain in chains:
        if label := chain.latex_labels.get(chain.find_column_name(name) or ""):
            try:
                MathTextParser("path").parse(f"${label}$")
            except ValueError:
                continue
            return label
    return format_upright_latex(name)
