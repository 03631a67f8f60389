"""The fourteen parameters of mock galaxies: their priors, and draws from them."""

from collections.abc import Mapping
from dataclasses import MISSING, fields

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.inputs import resolve_cosmology
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.sbi.flows.priors import is_drawn_from_prior
from heft_likelihoods.sbi.flows.training_set import Prior
from heft_likelihoods.sbi.mocks.cosmology_table import COSMOLOGY_NAMES, read_cosmologies
from heft_likelihoods.sbi.mocks.options import MockSetOptions, PriorOption, TruncatedNormalOptions
from heft_likelihoods.simulation.galaxies.hod import HOD
from heft_likelihoods.training.designs import build_design

Priors = dict[str, Prior]
"""Priors by name. `low == high` fixes a parameter."""

HOD_NAMES = tuple(field.name for field in fields(HOD))

SIMBIG_PRIORS: Priors = {
    "omegam": Prior(0.1, 0.5),
    "omegab": Prior(0.03, 0.07),
    "h": Prior(0.5, 0.9),
    "ns": Prior(0.8, 1.2),
    "sigma8": Prior(0.6, 1.0),
    "logMmin": Prior(12.0, 14.0),
    "sigma_logM": Prior(0.1, 0.6),
    "logM0": Prior(13.0, 15.0),
    "logM1": Prior(13.0, 15.0),
    "alpha": Prior(0.0, 1.5),
    "A_bias": Prior(-1.0, 1.0, loc=0.0, scale=0.2),
    "eta_conc": Prior(0.2, 2.0),
    "eta_cen": Prior(0.0, 0.7),
    "eta_sat": Prior(0.2, 2.0),
}

_VALID_RANGES = {
    "omegam": (0.05, 0.99),
    "omegab": (0.01, 0.2),
    "h": (0.3, 1.2),
    "ns": (0.6, 1.4),
    "sigma8": (0.1, 2.0),
    **dict.fromkeys(["logMmin", "logM0", "logM1"], (8.0, 18.0)),
    "sigma_logM": (0.001, 3.0),
    "alpha": (0.0, 3.0),
    "A_bias": (-1.0, 1.0),
    "eta_conc": (0.01, 10.0),
    **dict.fromkeys(["eta_cen", "eta_sat"], (0.0, 10.0)),
}
_SIMPLE_HOD_VALUES = {field.name: field.default for field in fields(HOD) if field.default is not MISSING}


def build_priors(options: MockSetOptions, inherited_priors: Priors, location: str) -> Priors:
    """Return `inherited_priors`, overridden by the `params` and the `hod` of a set."""
    fixed_values = _SIMPLE_HOD_VALUES if options.hod == "simple" else {}
    if conflicts := [name for name in fixed_values if name in options.params]:
        raise InputError(f"{location}: the simple HOD has no {conflicts[0]}. Remove it, or use `hod: full`.")
    overrides = {name: _build_prior(name, option, location) for name, option in (options.params | fixed_values).items()}
    priors = inherited_priors | overrides
    if priors["omegab"].high >= priors["omegam"].low and options.table is None:
        raise InputError(
            f"{location}: omegab extends up to {priors['omegab'].high:g} and omegam down to {priors['omegam'].low:g}, "
            "which leaves no dark matter. Narrow one of them."
        )
    return priors


def compute_quantiles(priors: Priors, names: tuple[str, ...], probabilities: NDArray) -> list[dict[str, float]]:
    """Map `probabilities`, of shape (point_count, name_count), through the priors' inverse CDFs."""
    columns = [
        prior.distribution.ppf(column) if (prior := priors[name]).low < prior.high else np.full(len(column), prior.low)
        for name, column in zip(names, probabilities.T, strict=True)
    ]
    return [dict(zip(names, row, strict=True)) for row in np.transpose(columns).tolist()]


def list_cosmologies(options: MockSetOptions, priors: Priors, seed: int, location: str) -> list[dict[str, float]]:
    """Return each simulation's cosmology: a row of the table, or a point of a Sobol sequence, which can be extended."""
    if options.table is not None:
        return _read_table_points(options.table, options.simulations, priors)
    if options.rockstar and (free_names := [name for name in COSMOLOGY_NAMES if priors[name].low < priors[name].high]):
        raise InputError(
            f"{location}: the catalogues' {free_names[0]} is unknown. Give a `table`, or fix it under `params`."
        )
    points = build_design(dict.fromkeys(COSMOLOGY_NAMES, (0.0, 1.0)), options.simulations or 0, seed, "sobol")
    return compute_quantiles(priors, COSMOLOGY_NAMES, np.array([list(point.values()) for point in points]))


def validate_table_prior(priors: Priors, points: list[dict[str, float]], table: str) -> None:
    """Reject a training table that doesn't follow its stated prior, which a likelihood would wrongly divide out."""
    for name in COSMOLOGY_NAMES:
        values = np.array([point[name] for point in points])
        is_varied = priors[name].low < priors[name].high
        if is_varied and not is_drawn_from_prior(priors[name], values, np.arange(len(values))):
            raise InputError(
                f"{table}: {name} ranges from {min(values):g} to {max(values):g}, and isn't drawn from its prior "
                f"({priors[name]}). State the simulations' prior under `params`."
            )


def build_cosmology(point: Mapping[str, float]) -> Cosmology:
    """Build flat ΛCDM with massless neutrinos, as in Quijote. Its amplitude is arbitrary, not normalised to σ8."""
    shape_parameters = {name: point[name] for name in COSMOLOGY_NAMES if name != "sigma8"}
    return resolve_cosmology(shape_parameters | {"mnu": 0.0}, lambda _: point["sigma8"])


def _build_prior(name: str, option: PriorOption, location: str) -> Prior:
    """Convert an entry of `params` to a prior, and check its range."""
    if name not in SIMBIG_PRIORS:
        raise InputError(f"{location}: unknown parameter {name!r}. {format_suggestion(name, SIMBIG_PRIORS)}")
    if isinstance(option, TruncatedNormalOptions):
        prior = Prior(option.min, option.max, option.loc, option.scale)
    else:
        prior = Prior(low=option[0], high=option[1]) if isinstance(option, tuple) else Prior(option, option)
    low, high = _VALID_RANGES[name]
    if not low <= prior.low <= prior.high <= high:
        raise InputError(
            f"{location}: {name} ranges from {prior.low:g} to {prior.high:g}; expected within {low:g} to {high:g}."
        )
    return prior


def _read_table_points(path: str, row_count: int | None, priors: Priors) -> list[dict[str, float]]:
    """Read the first `row_count` cosmologies of a table, and check that they lie within the `priors`."""
    table = read_cosmologies(path)
    if len(table) < (row_count or 1):
        raise InputError(
            f"{path}: has shape {table.shape}, but needs {row_count} rows of {', '.join(COSMOLOGY_NAMES)}."
        )
    points = [dict(zip(COSMOLOGY_NAMES, row, strict=True)) for row in table[:row_count].tolist()]
    for row, point in enumerate(points, 1):
        for name, value in point.items():
            if not priors[name].low <= value <= priors[name].high:
                raise InputError(
                    f"{path}: row {row} has {name} = {value:g}, outside its prior ({priors[name]}). Unnamed columns "
                    f"are {', '.join(COSMOLOGY_NAMES)}; `params` changes a prior."
                )
    return points
