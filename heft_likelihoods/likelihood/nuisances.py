"""The nuisance parameters of a selection, and the default priors of those that are sampled."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.likelihood.config import LikelihoodOptions, Selection
from heft_likelihoods.statistics.band_powers import SHOT_NOISE
from heft_likelihoods.tracers.alignments import ALIGNMENT_PARAMETERS
from heft_likelihoods.tracers.baryons import BARYON_MODELS, DEFAULT_BARYON_MODEL
from heft_likelihoods.tracers.fields import MATTER
from heft_likelihoods.tracers.kinds import BUILT_IN_TERMS
from heft_likelihoods.tracers.parameters import Nuisance, ParameterSpec
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES, REDSHIFT_PARAMETERS
from heft_likelihoods.tracers.terms import TracerTerm

BARYON_PARAMETERS = tuple(spec for model in BARYON_MODELS.values() for spec in model.parameters)
BUILT_IN_PARAMETERS = (
    *dict.fromkeys(spec for term in BUILT_IN_TERMS for spec in (*term.field.parameters, *term.parameters)),
    *BARYON_PARAMETERS,
    SHOT_NOISE,
    BIN_AMPLITUDES,
)
_UNIT_NORMAL = {"dist": "norm", "loc": 0.0, "scale": 1.0}
_MODE_REF_SCALE = 0.1
_MODE_PROPOSAL = 0.5


def collect_nuisances(selection: Selection) -> dict[str, Nuisance]:
    """Return every scalar nuisance that acts on `selection`, by name."""
    _validate_extension_parameters(selection)
    nuisances: dict[str, Nuisance] = {}
    for nuisance in _iterate_nuisances(selection):
        if nuisances.setdefault(nuisance.name, nuisance) != nuisance:
            raise InputError(
                f"Two parameters would be named {nuisance.name}. Rename one, or one of {nuisance.tracers}."
            )
    return nuisances


def build_default_params(options: LikelihoodOptions, selection: Selection) -> dict[str, Any]:
    """Return the nuisances that are sampled by default, in the form of Cobaya's `params`."""
    disabled_specs: set[ParameterSpec] = {
        *BARYON_PARAMETERS,
        *(ALIGNMENT_PARAMETERS if options.alignments == "none" else ()),
    }
    baryon_model = BARYON_MODELS.get(options.baryons or DEFAULT_BARYON_MODEL)
    if baryon_model and _has_matter_spectrum(selection):
        disabled_specs -= set(baryon_model.parameters)
    return {
        name: build_default_definition(nuisance)
        for name, nuisance in collect_nuisances(selection).items()
        if nuisance.spec.prior and nuisance.spec not in disabled_specs and not nuisance.spec.basis_field
        if not (nuisance.spec.scope == "shared" and nuisance.tracers)
        if not (nuisance.spec.linearity and options.marginalise.get(name))
    }


def build_default_definition(nuisance: Nuisance) -> dict[str, Any]:
    """Return Cobaya's definition of a nuisance under its default prior."""
    spec = nuisance.spec
    definition: dict[str, Any] = {"prior": dict(spec.prior or {})}
    if spec.step:
        # See `is_inherited_ref` for the order of the keys.
        definition |= {"ref": {"scale": spec.step, "loc": spec.neutral, "dist": "norm"}, "proposal": spec.step}
    if spec.label:
        definition["latex"] = spec.label.replace("%s", "".join(map(format_upright_latex, nuisance.tracers)))
    return definition


def is_inherited_ref(ref: Any, default_ref: Any) -> bool:
    """Return whether `ref` is a copy of `default_ref`, as opposed to a user's `ref` with the same values.

    The reversed key order of a default marks it. That order survives Cobaya's merging and `.updated.yaml`, and unlike
    an extra key it doesn't affect the comparison with a stored chain.
    """
    return isinstance(ref, Mapping) and ref == default_ref and list(ref) == list(default_ref)


def build_mode_params(names: Collection[str]) -> dict[str, Any]:
    """Return the unit-normal modes `names` of a sampled n(z) prior, in the form of Cobaya's `params`."""
    return {
        name: {
            "prior": dict(_UNIT_NORMAL),
            "ref": _UNIT_NORMAL | {"scale": _MODE_REF_SCALE},
            "proposal": _MODE_PROPOSAL,
            "latex": format_upright_latex(name),
        }
        for name in names
    }


def format_upright_latex(name: str) -> str:
    """Format `name` as upright text that both LaTeX and matplotlib render."""
    return r"\mathrm{" + re.sub(r"[^A-Za-z0-9]", r"\\_", name) + "}"


def _iterate_nuisances(selection: Selection) -> Iterator[Nuisance]:
    for name, terms in selection.terms.items():
        for spec in (spec for term in terms for spec in (*term.field.parameters, *term.parameters)):
            if spec.scope != "global":
                yield Nuisance(spec, (name,))
            if spec.scope != "tracer":
                yield Nuisance(spec)
        if name in selection.source_names:
            yield from (Nuisance(spec, (name,)) for spec in REDSHIFT_PARAMETERS)
    for key in selection.spectra:
        statistic_type = selection.statistic_types[key.statistic]
        if not statistic_type.templates_need_clustering or all(map(selection.has_clustering, key.tracers)):
            yield from (Nuisance(spec, key.tracers) for spec in statistic_type.parameters)
    yield from (Nuisance(spec) for modifier in selection.modifiers for spec in modifier.parameters)


def _validate_extension_parameters(selection: Selection) -> None:
    """Raise `InputError` for a parameter that the model would ignore, or confuse with another of the same name."""
    specs_by_name = {spec.name: spec for spec in BUILT_IN_PARAMETERS}
    for owner, spec, problem in _iterate_declarations(selection):
        if specs_by_name.setdefault(spec.name, spec) is not spec:
            raise InputError(
                f"{owner}: the parameter name {spec.name!r} is already in use. Rename it, or import the existing "
                "ParameterSpec to share it."
            )
        if problem:
            raise InputError(f"{owner}: the parameter {spec.name} {problem}.")


def _iterate_declarations(selection: Selection) -> Iterator[tuple[str, ParameterSpec, str | None]]:
    """Yield the name of each declaring class, each of its parameters, and the reason why that is invalid, if any."""
    for term in dict.fromkeys(term for terms in selection.terms.values() for term in terms):
        for spec in (*term.field.parameters, *term.parameters):
            yield type(term).__name__, spec, _describe_term_problem(term, spec)
    for modifier in selection.modifiers:
        for spec in modifier.parameters:
            is_valid = spec.scope == "global" and spec.linearity != "exact"
            problem = "must have scope='global', and linearity='first_order' or None"
            yield type(modifier).__name__, spec, None if is_valid else problem
    for statistic_type in selection.statistic_types.values():
        for spec in statistic_type.parameters:
            is_valid = (spec.scope, spec.linearity) == ("pair", "exact")
            yield statistic_type.__name__, spec, None if is_valid else "must have scope='pair' and linearity='exact'"


def _describe_term_problem(term: TracerTerm, spec: ParameterSpec) -> str | None:
    """Return the reason why `term` can't have the parameter `spec`, or None if it can."""
    if spec.scope not in ("tracer", "shared", "global"):
        return "must have the scope 'tracer', 'shared' or 'global'"
    if spec.scope == "shared" and spec.linearity:
        return "has scope='shared', so it can't be marginalised. Remove its `linearity`"
    if spec.linearity == "exact" and not (term.is_template and spec.scope == "tracer"):
        return "has linearity='exact', which requires `is_template` and scope='tracer'. Use 'first_order'"
    if term.is_template and spec in term.parameters and all(other.linearity != "exact" for other in term.parameters):
        return "belongs to a template, whose amplitude must have scope='tracer' and linearity='exact'"
    return None


def _has_matter_spectrum(selection: Selection) -> bool:
    """Return whether the selection has cosmic shear or a pair of lensing maps, which baryonic feedback affects."""
    lensing_names = {name for name, terms in selection.terms.items() if terms[0].field is MATTER}
    return "shear" in selection.kinds.values() or any(set(key.tracers) <= lensing_names for key in selection.spectra)
