"""`heft sbi`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from heft_likelihoods.cli import sbi_simulate
from heft_likelihoods.cli.shared_options import IMAGE_SUFFIXES, INPUT_FILE, build_output_option, pass_outputs
from heft_likelihoods.cli.train import parse_parameter_overrides
from heft_likelihoods.core.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs
    from heft_likelihoods.sbi.flows.ensemble import Ensemble
    from heft_likelihoods.sbi.validation.calibration import PosteriorEstimates

_DEFAULT_SAMPLE_COUNT, _REWEIGHTED_SAMPLE_COUNT = 20_000, 400_000

_seed_option = click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Random seed.")
_cache_option = click.option(
    "--cache",
    type=click.Path(file_okay=False),
    default="heft-cache",
    help="Cache directory, from which an interrupted search resumes.",
)


def _split_commas(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """Flatten the comma-separated values of a repeatable option."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


@click.group("sbi", short_help="Infer a cosmology from mocks, with normalising flows.")
def command() -> None:
    """Simulation-based inference, following SimBIG (arXiv:2310.15243).

    \b
    Example:
      heft sbi simulate yaml/sbi/boxes.yaml -o mocks
      heft sbi train mocks/training.npz -o flows.npz
      heft sbi validate flows.npz mocks/training.npz --folds 5
      heft sbi infer flows.npz observed.npz -o chains/sbi
    """


command.add_command(sbi_simulate.command)


@command.command()
@click.argument("table", type=INPUT_FILE)
@build_output_option("The file of flows, an .npz.", suffixes=(".npz",))
@click.option(
    "--params", multiple=True, callback=_split_commas, help="Columns or arrays of parameters.  [default: theta]"
)
@click.option("--names", multiple=True, callback=_split_commas, help="A name for each parameter.")
@click.option(
    "--summaries", multiple=True, callback=_split_commas, help="Blocks of summaries.  [default: the other arrays]"
)
@click.option("--groups", help="The column of simulation labels.  [default: group rows with equal cosmologies]")
@click.option(
    "--prior", type=(str, float, float), multiple=True, metavar="NAME LOW HIGH", help="A uniform training prior."
)
@click.option(
    "--normal-prior",
    type=(str, float, float, float, float),
    multiple=True,
    metavar="NAME LOW HIGH MEAN SIGMA",
    help="A truncated normal training prior.",
)
@click.option("--trials", type=click.IntRange(min=1), default=30, help="Flows to train per stage; five are retained.")
@_seed_option
@_cache_option
@pass_outputs
def train(
    table: Path,
    output: Path,
    prior: Sequence[Any],
    normal_prior: Sequence[Any],
    trials: int,
    seed: int,
    cache: str,
    outputs: "Outputs",
    **column_options: Any,
) -> None:
    """Train an ensemble of flows on a TABLE of mocks: from `heft sbi simulate`, or any text, .npy, .npz or HDF5 file.

    Select columns by name, by a pattern such as 'p_*', or by a slice such as 'p0[:99]'. Separate several with commas.
    Name cosmological parameters as in a run: omegam, omegab, h, ns, sigma8. An interrupted search resumes.

    \b
    Examples:
      heft sbi train mocks/training.npz --summaries P0,Q0,nbar -o flows.npz
      heft sbi train quijote.hdf5 --params 'theta[:5]' --names omegam,omegab,h,ns,sigma8 --summaries p0,p2 -o flows.npz
      heft sbi train table.csv --params omegam,sigma8 --summaries 'p_*' --prior sigma8 0.6 1 -o flows.npz
    """
    from heft_likelihoods.core.outputs import Overwrite
    from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
    from heft_likelihoods.sbi.flows.priors import assign_priors
    from heft_likelihoods.sbi.flows.summary_tables import build_table_schema, read_summary_table
    from heft_likelihoods.sbi.flows.training import format_training_report, train_ensemble
    from heft_likelihoods.sbi.flows.training_set import Prior

    outputs.declare_files(output, overwrite=Overwrite.SAME_ARGUMENTS)
    summary_table = read_summary_table(table)
    schema, priors = build_table_schema(summary_table, **column_options)
    priors |= {name: Prior(*values) for name, *values in (*prior, *normal_prior)}
    mocks = assign_priors(schema.read_mocks(summary_table), priors)
    provenance = summary_table.training_set.provenance if summary_table.training_set else {}
    mocks = replace(mocks, provenance={"table": str(table), **provenance})
    ensemble = replace(train_ensemble(mocks, SearchOptions(trials, seed, cache)), schema=schema)
    ensemble.save(output)
    outputs.commit_files()
    click.echo(f"{format_training_report(ensemble, mocks)}\nWrote {output}. Check it with `heft sbi validate`.")


@command.command()
@click.argument("flows", type=INPUT_FILE)
@click.argument("table", type=INPUT_FILE, required=False)
@click.option("--folds", type=click.IntRange(min=2), help="Cross-validate on TABLE, retraining for each of the folds.")
@click.option(
    "--challenge",
    type=INPUT_FILE,
    multiple=True,
    help="Mocks at one cosmology. Repeatable; the first is the reference.",
)
@click.option(
    "--truth",
    multiple=True,
    callback=parse_parameter_overrides,
    metavar="NAME=VALUE",
    help="True value of a parameter, for challenge files that lack it.",
)
@click.option("--all-params", is_flag=True, help="Test the galaxies' parameters as well as the cosmology.")
@build_output_option(
    "The plot. The challenge plot adds -challenge to its name.", suffixes=IMAGE_SUFFIXES, default="validation.png"
)
@_cache_option
@pass_outputs
def validate(
    flows: Path,
    table: Path | None,
    folds: int | None,
    challenge: Sequence[Path],
    truth: Mapping[str, float],
    all_params: bool,
    output: Path,
    cache: str,
    outputs: "Outputs",
) -> None:
    """Test whether FLOWS are calibrated on a TABLE of mocks from their prior, and robust in a mock challenge.

    Mocks that the flows were fitted to are excluded. With --folds, every mock is tested, by new flows that are trained
    with the same options but without its cosmology.

    \b
    Examples:
      heft sbi validate flows.npz mocks/training.npz --folds 5 -o ranks.png
      heft sbi validate flows.npz --challenge mocks/test0.npz --challenge mocks/test1.npz
    """
    from heft_likelihoods.sbi.flows.ensemble import load_ensemble
    from heft_likelihoods.sbi.validation.calibration import compute_estimates, format_calibration_report
    from heft_likelihoods.sbi.validation.challenge import format_challenge_report, read_challenge_mocks
    from heft_likelihoods.sbi.validation.figures import plot_calibration, plot_challenge

    if not table and (folds or not challenge):
        raise click.UsageError("Give a TABLE of mocks, or only --challenge.")
    challenge_plot = output.with_stem(f"{output.stem}-challenge")
    plot_paths = [path for path, source in [(output, table), (challenge_plot, challenge)] if source]
    outputs.declare_files(*plot_paths)
    ensemble = load_ensemble(flows)
    if unknown_names := truth.keys() - set(ensemble.names):
        name = min(unknown_names)
        raise InputError(f"--truth: the flows have no {name!r}. {format_suggestion(name, ensemble.names)}")
    challenge_sets = {str(path): read_challenge_mocks(ensemble, path, truth) for path in challenge}
    if table:
        estimates = _compute_calibration(ensemble, table, folds, cache, is_first_stage_only=not all_params)
        plot_calibration(output, estimates)
        click.echo(format_calibration_report(estimates))
    if challenge_sets:
        challenge_estimates = {
            label: compute_estimates(ensemble, mocks, is_first_stage_only=not all_params)
            for label, mocks in challenge_sets.items()
        }
        plot_challenge(challenge_plot, challenge_estimates)
        click.echo(format_challenge_report(challenge_estimates))
    outputs.commit_files()
    click.echo(f"Wrote {' and '.join(map(str, plot_paths))}.")


@command.command()
@click.argument("flows", type=INPUT_FILE)
@click.argument("observation", type=INPUT_FILE)
@build_output_option("The chain's prefix, as in Cobaya.")
@click.option("--row", type=click.IntRange(min=0), help="Index of the measurement, if the file contains several.")
@click.option("--bbn", is_flag=True, help="Add the prior ombh2 = 0.02268 ± 0.00038, by importance sampling.")
@click.option(
    "--ombh2",
    type=(float, click.FloatRange(0, min_open=True)),
    metavar="MEAN SIGMA",
    help="Add a normal prior on ombh2 with these values instead.",
)
@click.option(
    "--samples",
    type=click.IntRange(100, 10**7),
    help="Number of samples.  [default: 20,000; 400,000 with a prior on ombh2]",
)
@_seed_option
@pass_outputs
def infer(
    flows: Path,
    observation: Path,
    output: Path,
    row: int | None,
    bbn: bool,
    ombh2: tuple[float, float] | None,
    samples: int | None,
    seed: int,
    outputs: "Outputs",
) -> None:
    """Write the posterior of an OBSERVATION as a chain for GetDist and `heft compare`.

    OBSERVATION is a file from `heft bispectrum`, one with the training table's columns, or the summaries as one
    vector. It is rejected if its binning differs from the mocks', or if it is an outlier.

    \b
    Example:
      heft sbi infer flows.npz observed.npz --bbn -o chains/sbi
    """
    from heft_likelihoods.sbi.flows.chain_writer import BBN, sample_posterior, validate_output_prefix
    from heft_likelihoods.sbi.flows.ensemble import load_ensemble

    validate_output_prefix(output)
    outputs.declare_files(Path(f"{output}.1.txt"), Path(f"{output}.updated.yaml"))
    ensemble, ombh2_prior = load_ensemble(flows), ombh2 or (BBN if bbn else None)
    sample_count = samples or (_REWEIGHTED_SAMPLE_COUNT if ombh2_prior else _DEFAULT_SAMPLE_COUNT)
    posterior = sample_posterior(ensemble, ensemble.read_observation(observation, row), sample_count, seed, ombh2_prior)
    posterior.save(output, {"flows": str(flows), "observation": str(observation), "row": row})
    outputs.commit_files()
    click.echo(
        f"{posterior.format_summary()}\nWrote {output}.1.txt, with {posterior.effective_sample_size:.0f} effective "
        f"samples of {sample_count}."
    )


def _compute_calibration(
    ensemble: "Ensemble", table: Path, fold_count: int | None, cache: str, is_first_stage_only: bool
) -> "PosteriorEstimates":
    """Return estimates for the mocks in `table`: cross-validated, or else for those outside the training split."""
    from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
    from heft_likelihoods.sbi.flows.priors import assign_priors
    from heft_likelihoods.sbi.flows.summary_tables import read_summary_table
    from heft_likelihoods.sbi.validation.calibration import (
        compute_estimates,
        cross_validate,
        find_matching_mocks,
        validate_cosmology_count,
    )

    mocks = ensemble.schema.read_mocks(read_summary_table(table))
    if fold_count:
        search = SearchOptions(ensemble.training_metadata["trials"], ensemble.training_metadata["seed"], cache)
        mocks = assign_priors(mocks, ensemble.priors)
        return cross_validate(mocks, fold_count, search, is_first_stage_only=is_first_stage_only)
    test_mocks = mocks.select_rows(~find_matching_mocks(mocks, ensemble, ensemble.training_theta))
    validate_cosmology_count(test_mocks, ensemble, str(table))
    estimates = compute_estimates(ensemble, test_mocks, is_first_stage_only=is_first_stage_only)
    if validation_count := find_matching_mocks(test_mocks, ensemble, ensemble.validation_theta).sum():
        click.echo(
            f"{validation_count} of these mocks were used to select the flows. --folds gives an independent test."
        )
    return estimates
