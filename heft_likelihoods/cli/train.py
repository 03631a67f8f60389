"""`heft train`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from heft_likelihoods.cli.shared_options import INPUT_FILE, build_output_option, get_side_paths, pass_outputs

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from heft_likelihoods.core.outputs import Outputs
    from heft_likelihoods.training.boxes import ParameterBounds
    from heft_likelihoods.training.fits.regression import Recipe
    from heft_likelihoods.training.suite import Suite

MODELS = ("lcdm", "lcdm+mnu", "wcdm+mnu", "w0wacdm+mnu")
HMCODE_IMPLEMENTATIONS = ("own", "camb", "class", "pyhmcode")


def combine_options(*decorators: Callable) -> Callable:
    """Combine the click option `decorators` into one decorator."""

    def add_options(function: Callable) -> Callable:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return add_options


def parse_parameter_overrides(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, float]:
    """Parse repeated NAME=VALUE options: a click callback."""
    overrides = {}
    for name, separator, value in (assignment.partition("=") for assignment in values):
        if not separator or name.strip() in overrides:
            raise click.BadParameter(f"{name!r}: specify each parameter once, as NAME=VALUE.")
        overrides[name.strip()] = click.FLOAT.convert(value, option, context)  # type: ignore[arg-type]
    return overrides


bounds_options = combine_options(
    click.option("--model", type=click.Choice(MODELS), default=MODELS[-1], help="The cosmological model."),
    click.option(
        "--tier",
        type=click.IntRange(1, 2),
        default=1,
        help="The wide (1) or narrow (2) parameter bounds of Bartlett et al. 2025.",
    ),
    click.option(
        "--range",
        "ranges",
        type=(str, float, float),
        multiple=True,
        metavar="NAME LOW HIGH",
        help="Override a parameter's bounds; LOW = HIGH fixes it. May be repeated.",
    ),
)
batch_options = combine_options(
    click.option(
        "--cache",
        type=click.Path(file_okay=False),
        default="heft-cache",
        help="Cache directory, from which an interrupted run resumes.",
    ),
    click.option("--workers", type=click.IntRange(min=1), help="Number of worker processes.  [default: one per core]"),
    click.option("--mpi", is_flag=True, help="Use the MPI ranks of mpirun as workers."),
)
hmcode_option = click.option(
    "--hmcode",
    type=click.Choice(HMCODE_IMPLEMENTATIONS),
    default="own",
    help="HMcode-2020 implementation of the surrogates.",
)
recipe_option = click.option(
    "--recipe", type=click.Choice(["best", "paper"]), default="best", help="Regression method for the ratio."
)
seed_option = click.option(
    "--seed", type=click.IntRange(min=0), default=0, help="Random seed of the designs and noise."
)


@click.command("train", short_help="Train an emulator on a suite of simulations.")
@click.argument("suites", nargs=-1, type=INPUT_FILE)
@build_output_option("The emulator file; a report and a plot are written to the same directory.", suffixes=(".npz",))
@click.option("--kun", type=INPUT_FILE, help="Train on the Kun simulations in this file.")
@click.option(
    "--stand-in",
    "surrogate_count",
    type=click.IntRange(4, 10_000),
    help="Train on this many HMcode-2020 surrogate simulations.",
)
@hmcode_option
@bounds_options
@seed_option
@recipe_option
@click.option("--order", type=click.IntRange(1, 8), help="Polynomial order.  [default: best 6, paper 3]")
@click.option("--terms", type=click.IntRange(min=1), help="Number of terms for `best`.  [default: 250]")
@click.option("--components", type=click.IntRange(min=1), help="Number of principal components.  [default: 10]")
@click.option("--window", type=click.IntRange(min=0), help="Savitzky-Golay window.  [default: best 0, paper 11]")
@click.option("--window-order", type=click.IntRange(min=0), help="Savitzky-Golay order.  [default: 3]")
@click.option(
    "--join", type=click.FloatRange(1e-3, 0.3), default=0.05, help="Use 1-loop theory below this k, in h/Mpc."
)
@click.option("--kmax", type=click.FloatRange(0.15, 3), help="The largest k to fit.  [default: the suite's, or 1.05]")
@click.option("--folds", type=click.IntRange(min=2), default=20, help="Number of cross-validation folds.")
@click.option(
    "--effort",
    type=click.Choice(["quick", "standard", "thorough"]),
    default="standard",
    help="Size of the distillation's training sets and networks.",
)
@click.option("--report-only", is_flag=True, help="Stop after the report, and write no emulator.")
@batch_options
@pass_outputs
def command(
    suites: tuple[Path, ...],
    output: Path,
    kun: Path | None,
    surrogate_count: int | None,
    outputs: "Outputs",
    **options: Any,
) -> None:
    """Fit the ratio of SUITES to 1-loop spectra, and distil CLASS, 1-loop theory and that ratio into an emulator.

    Specify suite files, --kun or --stand-in. The emulator's parameter bounds are the span of the simulations, unless
    --model, --tier or --range set them; these options also bound the surrogate simulations of --stand-in. HEFT and
    Boltzmann read the output as `emulator: FILE`.

    \b
    Examples:
      heft train suite.npz -o mine.npz
      heft train --kun kun_heft_83.npz -o kun.npz
      heft train --stand-in 200 --tier 2 --recipe paper -o paper.npz --report-only
    """
    from heft_likelihoods.core.batch import open_executor
    from heft_likelihoods.core.errors import import_optional
    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.training.boxes import build_model_bounds, validate_ranges
    from heft_likelihoods.training.designs import build_maximin_design
    from heft_likelihoods.training.fits.chaospy_basis import generate_chaospy_coefficients
    from heft_likelihoods.training.fits.regression import build_recipe
    from heft_likelihoods.training.kun import read_kun
    from heft_likelihoods.training.suite import combine_suites, load_suite
    from heft_likelihoods.training.teachers.surrogate_simulations import build_surrogate_suite

    if bool(suites) + bool(kun) + bool(surrogate_count) != 1:
        raise click.UsageError("Specify exactly one of: suite files, --kun FILE, --stand-in COUNT.")
    emulator_paths, report_paths = [] if options["report_only"] else [output], get_side_paths(output, ".md", ".png")
    outputs.declare_files(*emulator_paths, overwrite=Overwrite.SAME_ARGUMENTS)
    outputs.declare_files(*report_paths)
    import_optional("velocileptors", "train")
    if not options["report_only"]:
        import_optional("optax", "train")
    settings = {name: options[name] for name in ("order", "terms", "components", "window", "window_order")}
    recipe, ranges = build_recipe(options["recipe"], **settings), validate_ranges(options["ranges"])
    if options["recipe"] == "paper":
        generate_chaospy_coefficients(recipe.order)  # reports a missing chaospy before the batches run
    get_source = click.get_current_context().get_parameter_source
    if surrogate_count or any(get_source(name) is not click.core.ParameterSource.DEFAULT for name in ("model", "tier")):
        ranges = build_model_bounds(options["model"], options["tier"], ranges)
    with open_executor(options["workers"], options["mpi"]) as executor:
        if surrogate_count:
            points = build_maximin_design(ranges, surrogate_count, options["seed"])
            suite = build_surrogate_suite(
                points, seed=options["seed"], cache=options["cache"], executor=executor, code=options["hmcode"]
            )
        else:
            suite = read_kun(kun) if kun else combine_suites([load_suite(path) for path in suites])
        _train_emulator(suite, recipe, ranges, output, executor, options)
        outputs.commit_files()
        click.echo(f"Wrote {', '.join(map(str, emulator_paths + report_paths))}.")


def _train_emulator(
    suite: "Suite",
    recipe: "Recipe",
    ranges: "ParameterBounds",
    output: Path,
    executor: "Executor",
    options: dict[str, Any],
) -> None:
    """Cross-validate `recipe`, distil the emulator unless `--report-only`, and write the report and the plot."""
    from heft_likelihoods.core.files import write_atomically
    from heft_likelihoods.training.distil import EFFORTS
    from heft_likelihoods.training.fits.ratio import (
        DEFAULT_KMAX,
        add_linear_spectra,
        compute_corrections,
        select_k_bins,
    )
    from heft_likelihoods.training.report import (
        format_cross_validation_report,
        format_errors_by_pair,
        plot_errors,
        save_figure,
    )
    from heft_likelihoods.training.suite_emulator import (
        compute_distillation_errors,
        compute_suite_bounds,
        distil_ratio,
        save_emulator,
    )

    def add_section(section: str) -> None:
        click.echo(section + "\n")
        sections.append(section)

    sections: list[str] = []
    k_join, kmax = options["join"], options["kmax"] or min(suite.kmax or DEFAULT_KMAX, DEFAULT_KMAX)
    select_k_bins(suite, k_join, kmax)  # validates the suite before CLASS runs
    parameter_bounds = compute_suite_bounds(suite, ranges)
    corrections = compute_corrections(add_linear_spectra(suite, options["cache"], executor), k_join, kmax)
    errors = corrections.compute_held_out_errors(recipe, options["folds"])
    provenance = {"suite": suite.source, "simulations": len(errors), "filter": suite.filter, **vars(recipe)}
    provenance_text = ", ".join(f"{key}: {value}" for key, value in provenance.items())
    bounds_text = ", ".join(f"{low:.4g} <= {name} <= {high:.4g}" for name, (low, high) in parameter_bounds.items())
    add_section(f"# {output.name}\n\n{provenance_text}.\n\nParameter bounds: {bounds_text}.")
    add_section(format_cross_validation_report(errors, suite.fields, suite.z, corrections.k))
    if not options["report_only"]:
        ratio = corrections.fit_ratio(recipe)
        emulator = distil_ratio(ratio, parameter_bounds, EFFORTS[options["effort"]], options["cache"], executor)
        save_emulator(output, emulator, ratio, provenance)
        distillation_errors = compute_distillation_errors(emulator, ratio, suite.z)
        table = format_errors_by_pair(distillation_errors, suite.fields, corrections.k)
        add_section(
            "## Distillation errors\n\n"
            f"The neural emulator against the 1-loop spectra times the ratio, at test cosmologies.\n\n{table}"
        )
    save_figure(plot_errors(errors, suite.fields, suite.z, corrections.k), output.with_suffix(".png"))
    with write_atomically(output.with_suffix(".md")) as temporary_path:
        temporary_path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
