"""`LikelihoodSpec`: the options, selection, theory and priors that define a likelihood."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import yaml
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.data.dataset import Tracer
from heft_likelihoods.data.text_tables.readers import TableColumn, read_table_column
from heft_likelihoods.likelihood.config import LikelihoodOptions, Selection
from heft_likelihoods.likelihood.nuisances import BUILT_IN_PARAMETERS, build_default_definition, collect_nuisances
from heft_likelihoods.likelihood.parameter_map import ParameterMap, Prior, build_parameter_map
from heft_likelihoods.projection.data_vector import DataVectorModel, build_data_vector_model
from heft_likelihoods.statistics.base import Statistic
from heft_likelihoods.tracers.baryons import BARYON_MODELS
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.parameters import Nuisance, Nuisances, ParameterSpec
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES, REDSHIFT_PARAMETERS, STRETCH
from heft_likelihoods.tracers.terms import TracerTerm

_PRIOR_RANGE_SIGMAS = 2  # the half-width of the range of a marginalised parameter
_NZ_EXTENT_SIGMAS = 3  # the distance from the mean of an n(z) at which a stretch is converted to a shift
_MAX_UNCOVERED_FRACTION = 1e-3  # of an n(z), outside its bias table


@dataclass(frozen=True)
class ParameterPoint:
    """A cosmology, and the values of nuisances by name."""

    cosmology: Cosmology
    params: Mapping[str, float]

    def stack_values(self, parameter_map: ParameterMap) -> NDArray:
        """Return the values of `parameter_map.names`, as a vector."""
        return np.array([self.params[name] for name in parameter_map.names], dtype=float)


@dataclass(frozen=True, eq=False)
class LikelihoodSpec:
    """Everything that defines a likelihood, except its data."""

    options: LikelihoodOptions
    selection: Selection
    model: SpectraModel
    parameter_ranges: Mapping[str, tuple[float, float]]  # of each nuisance that is an input parameter of the run
    priors: Sequence[Prior]

    def build_models(
        self, tracers: Mapping[str, Tracer], spectra: Sequence[Statistic], *, has_exact_grid: bool = False
    ) -> tuple[DataVectorModel, ParameterMap]:
        """Return the data vector model of `spectra` in Limber's approximation, and its parameter map."""
        models = {name: self._build_tracer_model(name, tracers[name]) for name in self.selection.tracers}
        data_model = build_data_vector_model(models, spectra, self.selection.modifiers, has_exact_grid=has_exact_grid)
        names, nuisances = list(self.parameter_ranges), collect_nuisances(self.selection)
        return data_model, build_parameter_map(data_model, list(models), names, nuisances, self.priors)

    def compute_typical_params(self) -> dict[str, float]:
        """Return each nuisance's `typical` value by name, else its neutral value.

        An extension's term may vanish where a parameter is zero, so half of the largest value in the run replaces zero.
        """
        params = {}
        for name, nuisance in collect_nuisances(self.selection).items():
            params[name] = nuisance.spec.typical or nuisance.spec.neutral
            limits = self.parameter_ranges.get(name)
            if not params[name] and limits and nuisance.spec not in BUILT_IN_PARAMETERS:
                params[name] = float(np.clip(max(limits, key=abs) / 2, *limits))
        return params

    def compute_extension_nuisances(self, parameter_map: ParameterMap) -> Nuisances:
        """Return the parameters of the extensions' terms at `compute_typical_params`, or at their prior means."""
        params = self.compute_typical_params()
        nuisances = parameter_map.compute_nuisances(np.array([params.get(name, 0.0) for name in parameter_map.names]))
        terms = [term for terms in self.selection.terms.values() for term in terms]
        specs = {spec for term in terms for spec in (*term.field.parameters, *term.parameters)}
        return {spec.name: nuisances[spec.name] for spec in specs - set(BUILT_IN_PARAMETERS) if spec.name in nuisances}

    def _build_tracer_model(self, name: str, tracer: Tracer) -> TracerModel:
        terms = tuple(term for term in self.selection.terms[name] if self._is_active(term, name))
        if not terms:
            raise InputError(f"tracers.{name}: every term is disabled. Add the `switch` of one under `params`.")
        if tracer.z is None or tracer.nz is None:
            return TracerModel(terms, beam=tracer.beam)
        has_free_amplitudes = any(Nuisance(BIN_AMPLITUDES, (name,)) in prior.nuisances for prior in self.priors)
        model = TracerModel(terms, tracer.z, tracer.nz, beam=tracer.beam, has_free_amplitudes=has_free_amplitudes)
        shift, stretch = (self._compute_max_deviation(Nuisance(spec, (name,))) for spec in REDSHIFT_PARAMETERS)
        table = self.selection.tracers[name].bz
        return replace(
            model,
            bias_table=_read_bias_table(table, model) if table else None,
            has_shift_or_stretch=any(self._has_parameter(spec, name) for spec in REDSHIFT_PARAMETERS),
            max_shift=shift + _NZ_EXTENT_SIGMAS * stretch * model.z_width,
        )

    def _has_parameter(self, spec: ParameterSpec, tracer: str) -> bool:
        """Return whether the run samples, fixes or marginalises `spec` for `tracer`."""
        names = {*self.parameter_ranges, *(scalar for prior in self.priors for scalar in prior.scalar_names)}
        return not names.isdisjoint([Nuisance(spec).name, Nuisance(spec, (tracer,)).name])

    def _is_active(self, term: TracerTerm, tracer: str) -> bool:
        """Return whether the theory has the term's field, and the run its `switch`."""
        has_field = set(term.field.basis_fields) <= set(self.model.fields)
        return has_field and (term.switch is None or self._has_parameter(term.switch, tracer))

    def _compute_max_deviation(self, nuisance: Nuisance) -> float:
        """Return the largest deviation of `nuisance` from its neutral value within its range."""
        limits = self.parameter_ranges.get(nuisance.name, (nuisance.spec.neutral,) * 2)
        for prior in self.priors:
            if nuisance in prior.nuisances:
                row = prior.nuisances.index(nuisance)
                limits = prior.mean[row] + _PRIOR_RANGE_SIGMAS * np.array([-1, 1]) * np.linalg.norm(prior.root[row])
        return max(abs(limit - nuisance.spec.neutral) for limit in limits)


def validate_theory(likelihood_spec: LikelihoodSpec) -> None:
    """Raise `InputError` for terms or parameters whose fields the theory lacks, and for invalid prior ranges."""
    fields = likelihood_spec.model.fields
    for name, terms in likelihood_spec.selection.terms.items():
        unsupported_terms = [term for term in terms if not set(term.field.basis_fields) <= set(fields)]
        for term in unsupported_terms:
            if term.switch is None:
                message = term.field.missing_fields_message.format(tracer=name)
                raise InputError(f"{message} Its fields are {', '.join(fields)}.")
            switch, neutral = Nuisance(term.switch, (name,)).name, term.switch.neutral
            if likelihood_spec.parameter_ranges.get(switch, (neutral, neutral)) != (neutral, neutral):
                raise InputError(
                    f"{type(term).__name__} needs the fields {', '.join(term.field.basis_fields)}, but the theory has "
                    f"{', '.join(fields)}. Fix {switch} at {neutral:g}."
                )
    for modifier in likelihood_spec.selection.modifiers:
        if modifier not in BARYON_MODELS.values() and not set(modifier.basis_pair) <= set(fields):
            raise InputError(
                f"{type(modifier).__name__} has basis_pair = {modifier.basis_pair}, but the theory has "
                f"{', '.join(fields)}."
            )
    for name, nuisance in collect_nuisances(likelihood_spec.selection).items():
        spec, limits = nuisance.spec, likelihood_spec.parameter_ranges.get(name)
        if spec is STRETCH and limits and limits[0] <= spec.minimum:
            raise InputError(f"params.{name}: the range extends to {limits[0]:g}. {spec.describe_minimum()}")
        if spec.basis_field and spec.basis_field not in fields and any(limits or ()):
            raise InputError(
                f"{name} needs an emulator with the field {spec.basis_field}; this one has {', '.join(fields)}."
            )
        if spec.basis_field in fields and not limits:
            definition = yaml.safe_dump(build_default_definition(nuisance), default_flow_style=True, width=np.inf)
            raise InputError(
                f"The emulator has the field {spec.basis_field}, so the model needs {name}. Under `params`, add "
                f"`{name}: {definition.strip()}`, or fix it with `{name}: {spec.neutral:g}`."
            )


def _read_bias_table(table: str | TableColumn, tracer: TracerModel) -> tuple[NDArray, NDArray]:
    """Read z and b(z), which must be finite and cover the n(z) of `tracer`."""
    path = table.file if isinstance(table, TableColumn) else table
    z, bias = read_table_column(table, "bias")
    if not np.isfinite(z + bias).all():
        raise InputError(f"{path}: the bias table contains NaN or infinity.")
    uncovered_integral = np.trapezoid(abs(tracer.nz) * ((tracer.z < z.min()) | (tracer.z > z.max())), tracer.z)
    if uncovered_integral > _MAX_UNCOVERED_FRACTION * np.trapezoid(tracer.nz, tracer.z):
        raise InputError(f"{path}: the range of b(z), z = {z.min():g} to {z.max():g}, doesn't cover the n(z).")
    return z, bias
