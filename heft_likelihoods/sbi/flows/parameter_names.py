"""Conversions between the names that a table of mocks and a run may use for cosmological parameters."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from heft_likelihoods.cosmology.inputs import TARGET_PARAMETERS
from heft_likelihoods.cosmology.names import STANDARD_NAMES
from heft_likelihoods.cosmology.parameters import NEUTRINO_MASS_PER_DENSITY, compute_s8

LATEX = {
    "omegam": r"\Omega_\mathrm{m}",
    "omegab": r"\Omega_\mathrm{b}",
    "ombh2": r"\Omega_\mathrm{b} h^2",
    "H0": "H_0",
    "h": "h",
    "ns": r"n_\mathrm{s}",
    "sigma8": r"\sigma_8",
    "S8": "S_8",
}
COSMOLOGY_TARGETS = TARGET_PARAMETERS | dict.fromkeys(("sigma_8", "S8", "S_8"), "As")
"""Every cosmological name, and the parameter of `Cosmology` that it determines."""


class _Rule(NamedTuple):
    """The parameter `result` as a `function` of the parameters `arguments`."""

    result: str
    arguments: tuple[str, ...]
    function: Callable[..., Any]


_RULES = [
    *(_Rule(name, (alias,), lambda x: x) for pair in STANDARD_NAMES.items() for name, alias in (pair, pair[::-1])),
    _Rule("h", ("H0",), lambda hubble: hubble / 100),
    _Rule("H0", ("h",), lambda h: 100 * h),
    _Rule("mnu", ("m_ncdm", "deg_ncdm"), lambda mass, species_count: species_count * mass),
    _Rule("omegab", ("ombh2", "h"), lambda ombh2, h: ombh2 / h**2),
    _Rule("ombh2", ("omegab", "h"), lambda omegab, h: omegab * h**2),
    _Rule("omch2", ("Omega_cdm", "h"), lambda omegac, h: omegac * h**2),
    _Rule(
        "omegam",
        ("ombh2", "omch2", "mnu", "h"),
        lambda ombh2, omch2, mnu, h: (ombh2 + omch2 + mnu / NEUTRINO_MASS_PER_DENSITY) / h**2,
    ),
    _Rule("S8", ("sigma8", "omegam"), compute_s8),
    _Rule("sigma8", ("S8", "omegam"), lambda s8, omegam: s8 / compute_s8(1, omegam)),
]
NAME_PATTERNS = {
    "omegam": "(o|om|omega)_?m(atter)?_?0?",
    "omegab": "(o|om|omega)_?b(aryon)?_?0?",
    "ombh2": "(o|om|omega)_?b_?h2",
    "omch2": "(o|om|omega)_?c(dm)?_?h2",
    "h": "h_?0?|hubble",
    "ns": "n_?s",
    "sigma8": "(s|sig|sigma)_?8",
    "mnu": "(sum_?)?m_?nu",
    "w": "w_?0?",
    "wa": "w_?a",
    "omk": "(o|om|omega)_?k",
}
"""Patterns for the names in users' tables, in any case. The s8 of simulation suites is σ8."""


@dataclass(frozen=True)
class Formula:
    """A parameter as a function of a mapping that contains the parameters `arguments`."""

    arguments: frozenset[str]
    evaluate: Callable[[Mapping[str, Any]], Any]


def is_cosmological(name: str) -> bool:
    """Return whether a parameter belongs to the cosmology, rather than to the galaxies."""
    return name in COSMOLOGY_TARGETS


def find_standard_name(name: str) -> str:
    """Return the cosmological parameter that an unrecognised `name` such as Om or w0 spells, or else `name`."""
    letters = re.sub(r"\W", "", name)
    matches = (standard for standard, pattern in NAME_PATTERNS.items() if re.fullmatch(pattern, letters, re.IGNORECASE))
    return name if is_cosmological(name) else next(matches, name)


def find_formula(name: str, known_names: Collection[str], _pending: frozenset[str] = frozenset()) -> Formula | None:
    """Return the formula for `name` in terms of `known_names`, or None if they don't determine it."""
    if name in known_names:
        return Formula(frozenset([name]), lambda values: values[name])
    for rule in _RULES:
        if rule.result == name and not _pending.intersection(rule.arguments):
            candidates = (find_formula(argument, known_names, _pending | {name}) for argument in rule.arguments)
            argument_formulas = [formula for formula in candidates if formula]
            if len(argument_formulas) == len(rule.arguments):
                return _compose_formulas(rule.function, argument_formulas)
    return None


def find_formula_arguments(names: Collection[str]) -> set[str]:
    """Return `names`, and every name that a formula for one of them can need."""
    arguments = {argument for rule in _RULES if rule.result in names for argument in rule.arguments}
    return set(names) if arguments <= set(names) else find_formula_arguments({*names, *arguments})


def compute_derived_parameters(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Compute those of `names` that `values` determine but don't contain."""
    formulas = {name: find_formula(name, values) for name in names if name not in values}
    return {name: formula.evaluate(values) for name, formula in formulas.items() if formula}


def _compose_formulas(function: Callable[..., Any], formulas: list[Formula]) -> Formula:
    """Return the formula that applies `function` to the results of `formulas`."""
    arguments = frozenset().union(*(formula.arguments for formula in formulas))
    return Formula(arguments, lambda values: function(*[formula.evaluate(values) for formula in formulas]))
