"""Validate and log that every nuisance parameter of the model is sampled, fixed or marginalised."""

from collections.abc import Collection

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.likelihood.nuisances import BARYON_PARAMETERS, build_default_params, collect_nuisances
from heft_likelihoods.likelihood.spec import LikelihoodSpec
from heft_likelihoods.tracers.alignments import ALIGNMENT_PARAMETERS
from heft_likelihoods.tracers.baryons import FEEDBACK_AMPLITUDE, FEEDBACK_RADIUS, NON_LINEAR_AMPLITUDE
from heft_likelihoods.tracers.bias import LINEAR_BIAS
from heft_likelihoods.tracers.parameters import Nuisance
from heft_likelihoods.tracers.primordial import NON_GAUSSIANITY, UNIVERSALITY_OFFSET

_PREREQUISITES = {UNIVERSALITY_OFFSET: NON_GAUSSIANITY, FEEDBACK_RADIUS: FEEDBACK_AMPLITUDE}


def validate_nuisances(likelihood_spec: LikelihoodSpec, parameters: Parameters) -> None:
    """Raise `InputError` if the parameters and options describe different models, or a nuisance is missing."""
    _validate_derived_names(likelihood_spec, parameters)
    _validate_bias_tables(likelihood_spec, parameters)
    _validate_baryons(likelihood_spec, parameters)
    _validate_alignments(likelihood_spec, parameters)
    missing_names = [
        name
        for name in build_default_params(likelihood_spec.options, likelihood_spec.selection)
        if name not in likelihood_spec.parameter_ranges and not _is_shadowed(name, likelihood_spec)
    ]
    if missing_names:
        raise InputError(f"The model needs {', '.join(missing_names)}. Sample or fix each under `params`.")


def format_nuisance_table(likelihood_spec: LikelihoodSpec, sampled_names: Collection[str]) -> str:
    """Return one line per treatment (sampled, fixed, marginalised), listing its nuisance parameters."""
    nuisances = collect_nuisances(likelihood_spec.selection)
    entries: dict[str, list[str]] = {"sampled": [], "fixed": []}
    for name, (low, high) in likelihood_spec.parameter_ranges.items():
        if name in nuisances:
            if name not in sampled_names and low == high:
                entries["fixed"].append(f"{name} = {low:g}")
            else:
                entries["sampled"].append(name)
    for prior in likelihood_spec.priors:
        treatment = "marginalised exactly" if prior.is_exact else "marginalised to first order"
        detail = f"{prior.root.shape[1]} modes"
        if len(prior.mean) == 1:
            detail = f"{prior.mean[0]:.3g} +- {np.linalg.norm(prior.root):.2g}"
        entries.setdefault("sampled" if prior.is_sampled else treatment, []).append(f"{prior.name} ({detail})")
    listed_names = {
        *likelihood_spec.parameter_ranges,
        *(name for prior in likelihood_spec.priors for name in prior.scalar_names),
    }
    entries["fixed by default"] = [
        f"{name} = {nuisance.spec.neutral:g}"
        for name, nuisance in nuisances.items()
        if name not in listed_names and _is_in_model(nuisance, likelihood_spec)
    ]
    return "\n".join(f"  {treatment + ':':29}{', '.join(names)}" for treatment, names in entries.items() if names)


def _is_in_model(nuisance: Nuisance, likelihood_spec: LikelihoodSpec) -> bool:
    """Return whether the default value of a nuisance that the run omits affects the prediction."""
    spec = nuisance.spec
    if spec.scope == "shared":
        return not nuisance.tracers and not _is_shadowed(nuisance.name, likelihood_spec)
    return not spec.basis_field and (
        spec not in _PREREQUISITES or _PREREQUISITES[spec].name in likelihood_spec.parameter_ranges
    )


def _is_shadowed(name: str, likelihood_spec: LikelihoodSpec) -> bool:
    """Return whether `name` is a shared parameter that every tracer overrides."""
    nuisances = collect_nuisances(likelihood_spec.selection)
    if name not in nuisances or nuisances[name].spec.scope != "shared":
        return False
    overrides = [key for key, nuisance in nuisances.items() if nuisance.spec is nuisances[name].spec and key != name]
    return not nuisances[name].tracers and all(key in likelihood_spec.parameter_ranges for key in overrides)


def _validate_derived_names(likelihood_spec: LikelihoodSpec, parameters: Parameters) -> None:
    for name in collect_nuisances(likelihood_spec.selection):
        if name in parameters.derived and name not in parameters.input_names:
            raise InputError(
                f"params.{name} is `derived`, so it is only an output and is not passed to the likelihood. "
                "Write `value` for `derived`, or rename it."
            )


def _validate_bias_tables(likelihood_spec: LikelihoodSpec, parameters: Parameters) -> None:
    for name, options in likelihood_spec.options.tracers.items():
        linear_bias = Nuisance(LINEAR_BIAS, (name,)).name
        is_implicit = options and options.bz and not options.bias and name in likelihood_spec.selection.tracers
        if is_implicit and linear_bias in parameters.defaulted:
            raise InputError(
                f"tracers.{name}: bz is a table of linear bias, but the default bias model is HEFT. "
                "Add `bias: linear`, whose default kmax is 0.1 h/Mpc, or remove bz."
            )


def _validate_baryons(likelihood_spec: LikelihoodSpec, parameters: Parameters) -> None:
    baryons, ranges = likelihood_spec.options.baryons, likelihood_spec.parameter_ranges
    if baryons == "none" and (baryon_names := [spec.name for spec in BARYON_PARAMETERS if spec.name in ranges]):
        raise InputError(f"params.{baryon_names[0]} is a baryon parameter, but the likelihood has `baryons: none`.")
    amplitude, radius = FEEDBACK_AMPLITUDE.name, FEEDBACK_RADIUS.name
    if baryons is None and NON_LINEAR_AMPLITUDE.name in ranges and parameters.defaulted & {amplitude, radius}:
        raise InputError(
            f"params.{NON_LINEAR_AMPLITUDE.name}: the default baryon model is the counterterm. Add `baryons: amod` to "
            "the likelihood's options, or `baryons: counterterm` to apply both."
        )
    if baryons == "amod" and amplitude in parameters.defaulted:
        raise InputError(
            f"The likelihood has `baryons: amod`, but the run also samples {amplitude}, which acts on every instance. "
            f"Give all instances the same `baryons`; `counterterm` with {NON_LINEAR_AMPLITUDE.name} under `params` "
            "applies both."
        )
    if radius in ranges and amplitude not in ranges:
        raise InputError(f"params.{radius} has no effect without {amplitude}. Add {amplitude}, or remove {radius}.")


def _validate_alignments(likelihood_spec: LikelihoodSpec, parameters: Parameters) -> None:
    nuisances = collect_nuisances(likelihood_spec.selection)
    names = [
        name
        for name in likelihood_spec.parameter_ranges
        if name in nuisances and nuisances[name].spec in ALIGNMENT_PARAMETERS
    ]
    if likelihood_spec.options.alignments == "none" and names:
        raise InputError(f"params.{names[0]} is an alignment parameter, but the likelihood has `alignments: none`.")
    unused_names = [name for name in names if name in parameters.defaulted and _is_shadowed(name, likelihood_spec)]
    if unused_names:
        raise InputError(
            f"{' and '.join(unused_names)} would be sampled without effect, since every source bin has an override. "
            f"Under `params`, add {' and '.join(f'`{name}: 0`' for name in unused_names)}."
        )
