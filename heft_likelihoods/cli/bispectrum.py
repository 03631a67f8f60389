"""`heft bispectrum`."""

from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from heft_likelihoods.cli.shared_options import INPUT_FILE, build_output_option, pass_outputs

if TYPE_CHECKING:
    from heft_likelihoods.core.outputs import Outputs
    from heft_likelihoods.sbi.bispectrum import Bispectrum


def _parse_column_options(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Parse the ROLE=NAME values of --column."""
    if invalid_values := [value for value in values if not all(value.partition("="))]:
        raise click.BadParameter(f"{invalid_values[0]!r} must be ROLE=NAME, such as z=Z_COSMO.")
    return {role.lower(): name for role, _, name in (value.partition("=") for value in values)}


@click.command("bispectrum", short_help="Measure the power spectrum and bispectrum of a box or a survey.")
@click.argument("catalogue", type=INPUT_FILE)
@build_output_option("An .npz file.", suffixes=(".npz",))
@click.option(
    "--box", type=float, required=True, help="Side of the periodic box, or of a cube enclosing the survey, in Mpc/h."
)
@click.option("--kmax", type=float, required=True, help="Upper limit of the shell centres, in h/Mpc.")
@click.option("--dk", type=float, help="Shell width in h/Mpc.  [default: three fundamentals, 6π / box]")
@click.option("--grid", type=int, help="Mesh cells per side.  [default: enough to avoid wrapped triangles]")
@click.option("--weights", metavar="A,B", help="Columns to multiply, or none.  [default: WEIGHT, or else BOSS's]")
@click.option("--randoms", type=INPUT_FILE, help="Random catalogue of a survey. The options below require it.")
@click.option(
    "--column",
    multiple=True,
    callback=_parse_column_options,
    metavar="ROLE=NAME",
    help="Name or 0-based index of the column for ra, dec, z, fkp or density.",
)
@click.option("--collision-weights", is_flag=True, help="Include BOSS's WEIGHT_CP. Omit if mocks model the collisions.")
@click.option("--zmin", type=float, help="Minimum redshift.")
@click.option("--zmax", type=float, help="Maximum redshift.")
@click.option("--omegam", type=float, default=0.31, help="Ω_m of the flat ΛCDM that converts redshifts to distances.")
@click.option("--fkp-power", type=float, help="P in 1 / (1 + n P).  [default: the files' weights, or else 10000]")
@click.option("--area", type=float, help="Footprint area in deg², for n(z).  [default: measured from the randoms]")
@pass_outputs
def command(
    catalogue: Path,
    output: Path,
    box: float,
    kmax: float,
    dk: float | None,
    grid: int | None,
    weights: str | None,
    randoms: Path | None,
    outputs: "Outputs",
    **survey_options: Any,
) -> None:
    """Measure P0, B0 and Q0 of CATALOGUE, with shot noise subtracted.

    CATALOGUE is a .npy, text or FITS table: x, y, z in Mpc/h for a periodic box, or with --randoms ra, dec in degrees
    and redshift. The output holds `triangles` (the shells i ≥ j ≥ l), `B0`, `Q0`, and each shell's `k` and `P0`.

    \b
    Examples:
      heft bispectrum cat.npy --box 1000 --kmax 0.2 --dk 0.02 -o out.npz
      heft bispectrum galaxies.fits --randoms randoms.fits --zmin 0.45 --zmax 0.6 --box 1800 --kmax 0.5 -o out.npz
    """
    from heft_likelihoods.sbi.bispectrum import build_bispectrum_shells
    from heft_likelihoods.sbi.triangles import find_wrapped_bins

    get_source = click.get_current_context().get_parameter_source
    explicit_options = [name for name in survey_options if get_source(name) is not ParameterSource.DEFAULT]
    if explicit_options and not randoms:
        flag = f"--{explicit_options[0].replace('_', '-')}"
        raise click.UsageError(f"{flag} applies to a survey. Pass --randoms, or omit {flag}.")
    shells = build_bispectrum_shells(box, kmax, dk, grid)
    outputs.declare_files(output)

    weight_columns: list[str] | None = None
    if weights is not None:
        weight_columns = [] if weights.lower() == "none" else weights.replace(",", " ").split()
    estimator_options = {"box": box, "kmax": kmax, "dk": dk, "grid": grid, "progress": True}
    if randoms:
        result, provenance = _measure_survey(catalogue, randoms, weight_columns, estimator_options, survey_options)
    else:
        result, provenance = _measure_box(catalogue, weight_columns, estimator_options)
    result.save(output, provenance)
    outputs.commit_files()
    if wrapped_count := find_wrapped_bins(shells).sum():
        click.echo(f"{wrapped_count} bins may contain wrapped triangles, which dilute B0. The default --grid has none.")
    click.echo(
        f"Wrote {output}: {len(result.B0)} triangles of {shells.count} shells, to k = {result.k[-1]:.3g} h/Mpc, on a "
        f"{shells.size}³ grid."
    )


def _measure_box(
    path: Path, weight_columns: list[str] | None, estimator_options: dict[str, Any]
) -> tuple["Bispectrum", dict[str, Any]]:
    """Return the bispectrum of a periodic box, and its provenance."""
    from heft_likelihoods.sbi.bispectrum import box_bispectrum
    from heft_likelihoods.sbi.catalogues import read_points, validate_extent

    positions, weights, formula = read_points(path, weight_columns)
    extent_notice = validate_extent(path, positions, estimator_options["box"])
    click.echo(f"{len(positions)} points in {path} ({formula}). {extent_notice}".strip())
    return box_bispectrum(positions, weights=weights, **estimator_options), {"catalogue": str(path), "weights": formula}


def _measure_survey(
    path: Path,
    random_path: Path,
    weight_columns: list[str] | None,
    estimator_options: dict[str, Any],
    options: dict[str, Any],
) -> tuple["Bispectrum", dict[str, Any]]:
    """Return the bispectrum of a survey, and its provenance."""
    from heft_likelihoods.sbi.catalogues import Selection, read_survey
    from heft_likelihoods.sbi.survey import Weighting, survey_bispectrum

    weighting = Weighting(options["omegam"], options["fkp_power"], options["area"])
    z_range = -inf if options["zmin"] is None else options["zmin"], inf if options["zmax"] is None else options["zmax"]
    selection = Selection(options["column"], weight_columns, options["collision_weights"], z_range)
    data, randoms = read_survey(path, random_path, selection)
    has_density_column, has_fkp_column = weighting.get_column_usage(data, randoms)
    click.echo(f"{len(data)} galaxies in {data.source}; {len(randoms)} randoms in {randoms.source}.")
    density_source = "read from the files" if has_density_column else "measured from the randoms"
    fkp_source = "read from the files" if has_fkp_column else f"1 / (1 + {weighting.effective_fkp_power:g} n)"
    click.echo(f"n(z) is {density_source}, and FKP weights are {fkp_source}.")
    provenance = {"catalogue": data.source, "randoms": randoms.source, **options}
    return survey_bispectrum(data, randoms, weighting=weighting, **estimator_options), provenance
