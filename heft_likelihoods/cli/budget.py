"""`heft budget`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from heft_likelihoods.cli.shared_options import (
    IMAGE_SUFFIXES,
    INPUT_FILE,
    OUTPUT_FILE,
    build_output_option,
    build_suffix_validator,
    packages_path_option,
    pass_outputs,
)
from heft_likelihoods.cli.train import (
    batch_options,
    bounds_options,
    combine_options,
    hmcode_option,
    parse_parameter_overrides,
    recipe_option,
    seed_option,
)

if TYPE_CHECKING:
    from heft_likelihoods.budget.surveys import Forecast
    from heft_likelihoods.core.outputs import Outputs

DEFAULT_ERRORS = {1: 0.02, 2: 0.01}  # the target of `count`, by tier
PRESET_NAMES = "des-bgs, so-lrg, roman, steel, lsst-lrg"


def _parse_fraction(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    """Parse a fraction written as 0.02 or as 2%: a click callback."""
    if text is None:
        return None
    number_text: Any = text.removesuffix("%")
    value = click.FLOAT.convert(number_text, option, context) / (100 if text.endswith("%") else 1)
    if not 0 < value < 0.5:
        raise click.BadParameter(f"{text} is not a fraction between 0 and 0.5. Two percent is 0.02 or 2%.")
    return value


design_option = click.option(
    "--design",
    "design_kind",
    type=click.Choice(["maximin", "sobol"]),
    default="maximin",
    help="The space-filling design.",
)
output_options = combine_options(
    click.option(
        "--plot",
        type=OUTPUT_FILE,
        callback=build_suffix_validator(IMAGE_SUFFIXES),
        help="Write a plot of the result to this file.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one JSON object."),
    pass_outputs,
)


@click.group("budget", short_help="Plan the number, size and cosmologies of a suite of simulations.")
def command() -> None:
    """Plan the training simulations of an emulator.

    \b
    Example:
      heft budget count --tier 2 --survey so-lrg
    """


@command.command(short_help="Find the smallest suite that meets an error target.")
@bounds_options
@click.option(
    "--error", callback=_parse_fraction, help="Target error of P(k).  [default: 0.02 in tier 1, 0.01 in tier 2]"
)
@click.option("--survey", help=f"Target 1/2 (tier 1) or 1/3 (tier 2) of σ for a run file or a preset: {PRESET_NAMES}.")
@click.option("--percentile", type=click.FloatRange(1, 99), default=68, help="Percentile of the test errors.")
@click.option("--kmax", type=click.FloatRange(0.2, 1), default=1.0, help="The largest k, in h/Mpc.")
@recipe_option
@design_option
@click.option(
    "--repeats", "design_count", type=click.IntRange(1, 100), default=5, help="Number of designs per suite size."
)
@click.option(
    "--side", "box_size", type=click.FloatRange(100, 1e5), default=1000, help="Simulation box size, in Mpc/h."
)
@click.option("--most", "max_count", type=click.IntRange(8, 8192), default=2048, help="The maximum suite size.")
@click.option("--direct", is_flag=True, help="Run HMcode and velocileptors instead of the precomputed fit.")
@hmcode_option
@seed_option
@batch_options
@packages_path_option
@output_options
def count(
    tier: int,
    error: float | None,
    survey: str | None,
    plot: Path | None,
    as_json: bool,
    outputs: "Outputs",
    **options: Any,
) -> None:
    """Train emulators on increasingly large suites of HMcode-2020 surrogates, until the test error meets the target.

    \b
    Examples:
      heft budget count --model wcdm+mnu --tier 2 --error 0.005 --plot count.png
      heft budget count --survey yaml/quickstart.yaml --recipe paper --json
    """
    from functools import partial

    from heft_likelihoods.budget import surrogate
    from heft_likelihoods.budget.count import ErrorTarget, TrainingExperiment, count_simulations
    from heft_likelihoods.budget.figures import plot_learning_curves
    from heft_likelihoods.budget.surveys import SIGMA_FRACTIONS
    from heft_likelihoods.core.batch import open_executor
    from heft_likelihoods.training.boxes import TIER_1, build_model_bounds, is_within_bounds, validate_ranges
    from heft_likelihoods.training.fits.regression import RECIPES
    from heft_likelihoods.training.report import save_figure

    if error and survey:
        raise click.UsageError("--error and --survey both set the target. Specify only one of them.")
    parameter_bounds = build_model_bounds(options["model"], tier, validate_ranges(options["ranges"]))
    percentile, kmax = options["percentile"], options["kmax"]
    _declare_plot(plot, outputs)
    if survey:
        forecast = build_forecast(survey, options["packages_path"], outputs)
        target = forecast.build_target(SIGMA_FRACTIONS[tier], percentile, kmax)
    else:
        target = ErrorTarget(error or DEFAULT_ERRORS[tier], percentile, kmax)
    is_direct = options["direct"] or options["hmcode"] != "own" or not is_within_bounds(parameter_bounds, TIER_1)
    with ExitStack() as stack:
        source: surrogate.SurrogateSource = surrogate.emulate_surrogates
        if is_direct:
            executor = stack.enter_context(open_executor(options["workers"], options["mpi"]))
            source = partial(
                surrogate.run_surrogates, cache=options["cache"], executor=executor, code=options["hmcode"]
            )
        experiment = TrainingExperiment(
            parameter_bounds,
            RECIPES[options["recipe"]],
            source,
            design_kind=options["design_kind"],
            design_count=options["design_count"],
            box_size=options["box_size"],
            seed=options["seed"],
        )
        source_error = 0 if is_direct else surrogate.SURROGATE_FIT_ERROR
        curve = count_simulations(experiment, target, options["max_count"], source_error)
    if plot:
        save_figure(plot_learning_curves({options["recipe"]: curve}, bool(survey)), plot)
        outputs.commit_files()
    source_name = "direct runs" if is_direct else "surrogate"
    settings = {"tier": tier, "survey": survey, "box": parameter_bounds, "source": source_name}
    settings |= {name: options[name] for name in ("model", "recipe", "hmcode", "percentile", "kmax", "seed")}
    click.echo(json.dumps(curve.build_summary() | settings) if as_json else curve.format_report(bool(survey)))


@command.command(short_help="Write the cosmologies of a suite.")
@click.argument("count", type=click.IntRange(1, 20_000))
@bounds_options
@click.option("--in-tier-2", type=click.IntRange(min=0), default=0, help="Number of new cosmologies in tier 2.")
@click.option("--extend", type=INPUT_FILE, help="An existing design table, whose rows are copied unchanged.")
@design_option
@seed_option
@build_output_option("The design table.  [default: standard output]", default=None)
@pass_outputs
def design(
    count: int, in_tier_2: int, extend: Path | None, output: Path | None, outputs: "Outputs", **options: Any
) -> None:
    """Write a table of COUNT cosmologies, those of --extend included.

    \b
    Examples:
      heft budget design 40 --in-tier-2 15 -o suite.txt
      heft budget design 60 --extend suite.txt -o larger.txt
    """
    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.training.boxes import build_model_bounds, validate_ranges
    from heft_likelihoods.training.design_file import format_design, read_design, write_design
    from heft_likelihoods.training.designs import build_two_tier_design

    if output:
        outputs.declare_files(output, overwrite=Overwrite.NEVER)
    parameter_bounds = build_model_bounds(options["model"], options["tier"], validate_ranges(options["ranges"]))
    existing = read_design(extend) if extend else []
    points = build_two_tier_design(
        parameter_bounds, count, in_tier_2, options["design_kind"], options["seed"], existing
    )
    if output:
        write_design(output, points)
        outputs.commit_files()
    click.echo(f"Wrote {len(points)} cosmologies to {output}." if output else format_design(points).rstrip())


@command.command(short_help="Estimate the size, resolution and cost of each simulation.")
@click.option("--error", callback=_parse_fraction, default="0.01", help="Target fractional error of P(k).")
@click.option("--kmax", type=click.FloatRange(0.1, 10), default=1.0, help="The largest k, in h/Mpc.")
@click.option("--z", type=click.FloatRange(0, 5), default=0.0, help="The lowest output redshift.")
@click.option("--side", "box_size", type=click.FloatRange(50, 2e4), help="Evaluate this box size, in Mpc/h, instead.")
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=parse_parameter_overrides,
    metavar="NAME=VALUE",
    help="Override a parameter of the fiducial cosmology of Bartlett et al. 2025.",
)
@click.option("--simulations", type=click.IntRange(min=1), default=1, help="Number of simulations in the cost.")
@output_options
def box(
    error: float,
    kmax: float,
    z: float,
    box_size: float | None,
    plot: Path | None,
    as_json: bool,
    outputs: "Outputs",
    **options: Any,
) -> None:
    """Find the minimum box size and particle count for spectra that are accurate to --error up to --kmax.

    \b
    Example:
      heft budget box --error 0.005 --param sigma8=0.9 --simulations 40
    """
    from dataclasses import asdict

    from heft_likelihoods.budget.box import FiniteBoxErrors, override_fiducial
    from heft_likelihoods.budget.figures import plot_box_errors
    from heft_likelihoods.training.report import save_figure

    _declare_plot(plot, outputs)
    box_errors = FiniteBoxErrors(override_fiducial(options["params"]), z)
    simulation = box_errors.plan_simulation(error, kmax, box_size, options["simulations"])
    if plot:
        save_figure(plot_box_errors(box_errors, simulation.side), plot)
        outputs.commit_files()
    click.echo(json.dumps(asdict(simulation)) if as_json else simulation.format_report())


@command.command(short_help="Compare a survey's statistical errors with its systematic shifts.")
@click.option("--survey", default="lsst-lrg", help=f"A run file, or one of: {PRESET_NAMES}.")
@click.option("--source-dz", type=click.FloatRange(-0.05, 0.05), default=0.015, help="The shift of each shear n(z).")
@click.option("--lens-dz", type=click.FloatRange(-0.05, 0.05), default=0.005, help="The shift of each galaxy n(z).")
@click.option("--alignment", type=click.FloatRange(-10, 10), default=1.0, help="The change in A_IA.")
@click.option("--feedback", type=click.FloatRange(0, 1), default=0.1, help="Unmodelled fraction of the feedback.")
@click.option("--spk", is_flag=True, help="Add the feedback of SP(k), from pyspk.")
@packages_path_option
@output_options
def systematics(
    survey: str, plot: Path | None, as_json: bool, packages_path: Path | None, outputs: "Outputs", **amplitudes: Any
) -> None:
    """Compare the statistical errors of a survey with the shifts from photo-z, alignments, feedback and linear bias.

    \b
    Example:
      heft budget systematics --survey lsst-lrg --spk --plot systematics.png
    """
    from heft_likelihoods.budget.figures import plot_systematics
    from heft_likelihoods.budget.systematics import SystematicAmplitudes, compute_shifts, format_shifts, tabulate_shifts
    from heft_likelihoods.training.report import save_figure

    _declare_plot(plot, outputs)
    forecast = build_forecast(survey, packages_path, outputs)
    data = forecast.likelihood.data
    signal, shifts = compute_shifts(forecast, SystematicAmplitudes(**amplitudes))
    if plot:
        save_figure(plot_systematics(data, signal, shifts), plot)
        outputs.commit_files()
    click.echo(json.dumps(tabulate_shifts(data, signal, shifts)) if as_json else format_shifts(data, signal, shifts))


def _declare_plot(plot: Path | None, outputs: "Outputs") -> None:
    """Declare the file of `--plot`, if any, as an output."""
    if plot:
        outputs.declare_files(plot)


def build_forecast(survey: str, packages_path: Path | None = None, outputs: "Outputs | None" = None) -> "Forecast":
    """Build the `Forecast` of a preset or a run file, at its `fiducial` or else at the point of `heft predict`."""
    from heft_likelihoods.budget import surveys
    from heft_likelihoods.cli.run_files import open_run, prepare_run
    from heft_likelihoods.core.errors import InputError, format_suggestion
    from heft_likelihoods.plugins.run import get_spectra_likelihood, open_model

    if survey not in surveys.PRESETS and not Path(survey).is_file():
        raise InputError(
            f"--survey {survey} is neither a run file nor a preset. {format_suggestion(survey, surveys.PRESETS)}"
        )
    run = surveys.build_preset_run(survey) if survey in surveys.PRESETS else prepare_run(Path(survey), packages_path)
    model = open_run(run, outputs) if outputs else open_model(run)
    likelihood = get_spectra_likelihood(model)
    return surveys.Forecast(
        likelihood.term, likelihood.theory.model, likelihood.resolve_point(likelihood.options.fiducial)
    )
