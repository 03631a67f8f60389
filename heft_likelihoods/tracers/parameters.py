"""Nuisance parameters: their declaration, and their names in a run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

__all__ = ["Nuisance", "Nuisances", "ParameterSpec", "format_tracer_suffix", "stack_tracer_values"]

Nuisances = Mapping[str, Array | NDArray]
"""Values by `ParameterSpec.name`: a scalar for a global parameter, else one per tracer. An absent one is neutral."""


@dataclass(frozen=True, eq=False)
class ParameterSpec:
    """One nuisance parameter, declared beside the term or modifier that uses it.

    Attributes:
        name: Its name, which no other `ParameterSpec` may have. A tracer's own parameter is `<name>_<tracer>`.
        neutral: The value at which it has no effect.
        scope: "tracer" for one per tracer; "shared" for one that all tracers share unless they have their own;
            "global" for a single one; "pair" for one per pair of tracers; "bins" for one per n(z) bin.
        prior: Its default prior in Cobaya's form. With one, it is sampled unless the run overrides it.
        step: The width of its default `ref`, about `neutral`, and of its `proposal`.
        label: Its LaTeX label, with `%s` for the tracer.
        linearity: "exact" for the amplitude of a template, "first_order" if it may be linearised; None if it can't be
            marginalised analytically, as for the scope "shared".
        marginal_scale: The width of the normal prior about zero under which it is marginalised by default, if it
            belongs to one tracer or auto-spectrum.
        minimum: Points at or below this value are rejected.
        minimum_reason: The reason for `minimum`, as a clause for error messages.
        typical: The value at which the error of Limber's approximation is measured, if the run allows it. For an
            extension's term it also sets the signal that `kmax` cuts on.
        basis_field: The field of the theory that it weights, if a theory may lack that field.
    """

    name: str
    neutral: float = 0.0
    scope: Literal["tracer", "shared", "global", "pair", "bins"] = "tracer"
    prior: Mapping[str, Any] | None = None
    step: float | None = None
    label: str | None = None
    linearity: Literal["exact", "first_order"] | None = None
    marginal_scale: float | None = None
    minimum: float = -np.inf
    minimum_reason: str = ""
    typical: float | None = None
    basis_field: str | None = None

    def describe_minimum(self) -> str:
        """Return a sentence that explains `minimum`."""
        return f"At {self.name} <= {self.minimum:g} {self.minimum_reason}; the neutral value is {self.neutral:g}."

    def get_values(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        """Return its value for every tracer, shape (tracer_count,)."""
        values = nuisances.get(self.name, np.array(self.neutral))
        return values * np.ones(tracer_count) if np.ndim(values) == 0 else values


class Nuisance(NamedTuple):
    """A parameter of a run: a `ParameterSpec` and its tracer, its pair of tracers, or none if it is shared."""

    spec: ParameterSpec
    tracers: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Its name in the run."""
        return "_".join([self.spec.name, *map(format_tracer_suffix, dict.fromkeys(self.tracers))])


def stack_tracer_values(values: Sequence[Mapping[ParameterSpec, float]]) -> dict[str, NDArray]:
    """Return `Nuisances` from each tracer's values. A tracer that lacks a parameter has its neutral value."""
    specs = dict.fromkeys(spec for tracer_values in values for spec in tracer_values)
    return {spec.name: np.array([tracer_values.get(spec, spec.neutral) for tracer_values in values]) for spec in specs}


def format_tracer_suffix(tracer: str) -> str:
    """Return a tracer's name as a parameter suffix: every character except letters and digits becomes `_`."""
    return re.sub(r"[^A-Za-z0-9]", "_", tracer)
