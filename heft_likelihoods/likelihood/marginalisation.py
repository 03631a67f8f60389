"""Select the nuisances that are marginalised, and their priors.

The order of precedence is `params`, `marginalise`, the priors stored with the data, and the defaults.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.data.dataset import RedshiftPrior, Tracer
from heft_likelihoods.data.redshift_priors import build_bin_amplitude_prior
from heft_likelihoods.likelihood.config import LikelihoodOptions, PriorOptions, Selection
from heft_likelihoods.likelihood.nuisances import collect_nuisances
from heft_likelihoods.likelihood.parameter_map import Prior
from heft_likelihoods.tracers.parameters import Nuisance, format_tracer_suffix
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES, REDSHIFT_PARAMETERS

_REDSHIFT_SPECS = {spec.name: spec for spec in (*REDSHIFT_PARAMETERS, BIN_AMPLITUDES)}


def build_scalar_prior(nuisance: Nuisance, loc: float, scale: float) -> Prior:
    """Return a normal prior on one parameter."""
    return Prior(nuisance.name, (nuisance,), np.array([loc]), np.array([[scale]]))


def convert_stored_priors(stored_redshift_priors: Sequence[RedshiftPrior]) -> list[Prior]:
    """Convert the priors stored with the data, and merge those that are correlated."""
    groups: dict[object, list[RedshiftPrior]] = {}
    for prior in stored_redshift_priors:
        groups.setdefault(prior.correlation_group or prior, []).append(prior)
    priors = []
    for group in groups.values():
        nuisances = tuple(
            Nuisance(_REDSHIFT_SPECS[prior.quantity], (name,)) for prior in group for name in prior.tracers
        )
        mean = np.concatenate([prior.mean + _REDSHIFT_SPECS[prior.quantity].neutral for prior in group])
        name = "+".join(nuisance.name for nuisance in nuisances)
        priors.append(Prior(name, nuisances, mean, np.concatenate([prior.root for prior in group])))
    return priors


def list_bin_amplitude_entries(
    options: LikelihoodOptions, selection: Selection
) -> dict[str, tuple[tuple[str, ...], PriorOptions]]:
    """Return the tracers and the options of each entry of `marginalise` that is a prior on n(z) bin amplitudes."""
    tracers_by_parameter = {
        Nuisance(BIN_AMPLITUDES, (name,)).name: (name,)
        for name, kind in selection.kinds.items()
        if kind != "cmb_lensing"
    }
    entries = {}
    for name, prior in options.marginalise.items():
        if prior is None or prior.scale is not None or _has_removed_tracer(name, options):
            continue
        if prior.tracers and not (name.startswith(BIN_AMPLITUDES.name) and name.isidentifier()):
            raise InputError(
                f"marginalise.{name}: a joint prior on n(z) bin amplitudes must be named `{BIN_AMPLITUDES.name}` or "
                f"`{BIN_AMPLITUDES.name}_<word>`."
            )
        if not prior.tracers and name not in tracers_by_parameter:
            raise InputError(
                f"marginalise.{name}: a prior on n(z) bin amplitudes must be named {BIN_AMPLITUDES.name}_<tracer>, "
                "or have `tracers`. " + format_suggestion(name, tracers_by_parameter)
            )
        entries[name] = (prior.tracers or tracers_by_parameter[name], prior)
    return entries


def build_bin_amplitude_priors(
    options: LikelihoodOptions,
    selection: Selection,
    tracers: Mapping[str, Tracer],
    priors_by_source: Mapping[str, Sequence[RedshiftPrior]],
) -> list[Prior]:
    """Build the priors on n(z) bin amplitudes that `options.marginalise` lists.

    Args:
        options: The likelihood's options.
        selection: The tracers in use.
        tracers: The data's tracers.
        priors_by_source: The priors supplied with the data, under the keys "stored", "full" and "diagonal".
    """
    priors: list[Prior] = []
    for name, (names, entry) in list_bin_amplitude_entries(options, selection).items():
        if not (entry.cov or entry.realisations):
            candidates = priors_by_source.get(entry.published or "stored", ())
            matches = [
                prior
                for prior in candidates
                if prior.quantity == BIN_AMPLITUDES.name and set(prior.tracers) == set(names)
            ]
            if not matches:
                raise InputError(
                    f"marginalise.{name}: the data contain no such covariance for {list(names)}. Set `cov: FILE`."
                )
            redshift_prior = matches[0]
        else:
            redshift_prior = build_bin_amplitude_prior(tracers, names, cov=entry.cov, realisations=entry.realisations)
        prior = replace(convert_stored_priors([redshift_prior])[0], name=name, is_sampled=entry.sample)
        for other in priors:
            if shared_tracers := [nuisance.tracers[0] for nuisance in prior.nuisances if nuisance in other.nuisances]:
                raise InputError(f"marginalise: {other.name} and {name} both cover the n(z) of {shared_tracers[0]}.")
        priors.append(prior)
    return priors


def resolve_priors(
    options: LikelihoodOptions,
    selection: Selection,
    tracers: Mapping[str, Tracer],
    amplitude_priors: Sequence[Prior],
    data_priors: Sequence[Prior],
    input_names: Collection[str],
) -> list[Prior]:
    """Return the priors of every nuisance that is marginalised, or sampled through its modes.

    Args:
        options: The likelihood's options.
        selection: The tracers and spectra in use.
        tracers: The data's tracers.
        amplitude_priors: The result of `build_bin_amplitude_priors`.
        data_priors: The priors stored with the data.
        input_names: The nuisances under `params`, which are not marginalised.
    """
    nuisances = collect_nuisances(selection)
    scalar_priors = []
    for name, entry in options.marginalise.items():
        if entry and entry.scale and not _has_removed_tracer(name, options):
            nuisance = _get_marginalisable_nuisance(name, nuisances)
            scalar_priors.append(build_scalar_prior(nuisance, _resolve_loc(name, entry, nuisance), entry.scale))
    known_names = {
        *nuisances,
        *(Nuisance(BIN_AMPLITUDES, (name,)).name for name in tracers),
        *(nuisance.name for prior in data_priors for nuisance in prior.nuisances),
    }
    overridable_names = {*input_names, *(nuisance.name for prior in data_priors for nuisance in prior.nuisances)}
    for name, entry in options.marginalise.items():
        if entry is None and name not in known_names and not _has_removed_tracer(name, options):
            raise InputError(
                f"marginalise.{name}: there is no such parameter to remove. {format_suggestion(name, known_names)}"
            )
        if (
            entry is None
            and name in nuisances
            and _has_default_prior(nuisances[name])
            and name not in overridable_names
        ):
            raise InputError(
                f"marginalise.{name}: null removes a prior stored with the data, but there is none. "
                f"To disable {name}, add `{name}: 0` under `params`."
            )

    # Bin amplitudes describe the total error of an n(z), so they replace every stored prior on that n(z).
    replaced_names = {
        Nuisance(spec, nuisance.tracers).name
        for prior in amplitude_priors
        for nuisance in prior.nuisances
        for spec in _REDSHIFT_SPECS.values()
    }
    priors = [
        _remove_parameters(prior, input_names, selection, tracers) for prior in [*scalar_priors, *amplitude_priors]
    ]
    priors += [
        _remove_parameters(prior, {*input_names, *options.marginalise, *replaced_names}, selection, tracers)
        for prior in data_priors
    ]
    assigned_names = {*input_names, *(nuisance.name for prior in priors for nuisance in prior.nuisances)}
    priors += [
        build_scalar_prior(nuisance, 0.0, nuisance.spec.marginal_scale or 0.0)
        for name, nuisance in nuisances.items()
        if _has_default_prior(nuisance) and name not in assigned_names
    ]
    return [prior for prior in priors if prior.nuisances]


def _has_default_prior(nuisance: Nuisance) -> bool:
    """Return whether `nuisance` is marginalised by default."""
    return bool(nuisance.spec.marginal_scale) and len(set(nuisance.tracers)) == 1


def _get_marginalisable_nuisance(name: str, nuisances: Mapping[str, Nuisance]) -> Nuisance:
    allowed_names = [other for other, nuisance in nuisances.items() if nuisance.spec.linearity]
    if name in allowed_names:
        return nuisances[name]
    if name in nuisances:
        spec_names = dict.fromkeys([*(nuisances[other].spec.name for other in allowed_names), BIN_AMPLITUDES.name])
        raise InputError(f"marginalise.{name}: only {', '.join(spec_names)} can be marginalised. Sample it.")
    raise InputError(
        f"marginalise.{name}: these spectra have no such parameter. {format_suggestion(name, allowed_names)}"
    )


def _resolve_loc(name: str, entry: PriorOptions, nuisance: Nuisance) -> float:
    """Return the validated mean of a scalar prior, by default the neutral value."""
    spec = nuisance.spec
    loc = spec.neutral if entry.loc is None else entry.loc
    if loc <= spec.minimum:
        raise InputError(f"marginalise.{name}: loc = {loc:g}. {spec.describe_minimum()}")
    return loc


def _has_removed_tracer(name: str, options: LikelihoodOptions) -> bool:
    """Return whether the parameter `name` belongs to a tracer that `options.tracers` sets to null."""
    return any(
        name.partition("_")[2] == format_tracer_suffix(tracer)
        for tracer, tracer_options in options.tracers.items()
        if tracer_options is None
    )


def _remove_parameters(
    prior: Prior, names: Collection[str], selection: Selection, tracers: Mapping[str, Tracer]
) -> Prior:
    """Return `prior` without the parameters `names`, and without those that the selected spectra lack."""
    nuisances = collect_nuisances(selection)
    is_retained = [
        nuisance.name not in names
        and (nuisance.tracers[0] in selection.kinds if nuisance.spec is BIN_AMPLITUDES else nuisance.name in nuisances)
        for nuisance in prior.nuisances
    ]
    sizes = [
        np.size(tracers[nuisance.tracers[0]].z) if nuisance.spec is BIN_AMPLITUDES else 1  # type: ignore[arg-type]
        for nuisance in prior.nuisances
    ]
    rows = np.repeat(is_retained, sizes)
    retained_nuisances = tuple(compress(prior.nuisances, is_retained))
    return replace(prior, nuisances=retained_nuisances, mean=prior.mean[rows], root=prior.root[rows])
