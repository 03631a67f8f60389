"""The map from a flat vector of parameter values to the nuisances that the projection reads.

Every nuisance is affine in two vectors: the `values` of the run's input parameters, and the `modes`, unit
normals in which the marginalised parameters are expressed. Exact modes come first, then the linearised ones.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.projection.data_vector import DataVectorModel
from heft_likelihoods.tracers.modifiers import PowerModifier
from heft_likelihoods.tracers.parameters import Nuisance, ParameterSpec
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES


@dataclass(frozen=True, eq=False)
class Prior:
    """A Gaussian prior on scalar nuisances, or on the bin amplitudes of some n(z)."""

    name: str
    nuisances: tuple[Nuisance, ...]
    mean: NDArray
    root: NDArray  # (len(mean), mode_count); the covariance is root @ root.T
    is_sampled: bool = False  # whether its modes are parameters of the run

    @property
    def mode_names(self) -> list[str]:
        """The parameter names of its unit-normal modes."""
        return [f"{self.name}_{mode}" for mode in range(self.root.shape[1])]

    @property
    def scalar_names(self) -> list[str]:
        """The names of its parameters, in the order of `mean`; empty for n(z) bin amplitudes."""
        return [nuisance.name for nuisance in self.nuisances if nuisance.spec is not BIN_AMPLITUDES]

    @property
    def value_names(self) -> list[str]:
        """The names under which users set its values: `scalar_names`, or `mode_names` for n(z) bin amplitudes."""
        return self.scalar_names or self.mode_names

    @property
    def is_exact(self) -> bool:
        """Whether the data are exactly linear in its parameters."""
        return self.nuisances[0].spec.linearity == "exact"


@dataclass(frozen=True, eq=False)
class _AffineMap:
    """An affine function of `values` and `modes`."""

    offset: NDArray
    value_jacobian: NDArray
    mode_jacobian: NDArray

    def __call__(self, values: Array | NDArray, modes: Array | NDArray | None) -> Array | NDArray:
        # A constant result stays a NumPy array, so that whatever depends only on it is computed once.
        result = self.offset + self.value_jacobian @ values if self.value_jacobian.any() else self.offset
        return result + self.mode_jacobian @ modes if modes is not None and self.mode_jacobian.any() else result


@dataclass(frozen=True, eq=False)
class ParameterMap:
    """The affine maps from the input and the marginalised parameters to the nuisances."""

    names: tuple[str, ...]  # of `values`
    marginalised_priors: tuple[Prior, ...]  # in the order of `modes`
    affine_maps: Mapping[ParameterSpec, _AffineMap]
    amplitudes: _AffineMap  # those of `DataVectorModel.amplitudes`
    modifiers: Sequence[PowerModifier]  # which may constrain their parameters

    @property
    def exact_mode_count(self) -> int:
        """The number of modes in which the data are exactly linear."""
        return sum(prior.root.shape[1] for prior in self.marginalised_priors if prior.is_exact)

    @property
    def mode_count(self) -> int:
        """The number of marginalised modes."""
        return sum(prior.root.shape[1] for prior in self.marginalised_priors)

    def compute_nuisances(
        self, values: Array | NDArray, modes: Array | NDArray | None = None
    ) -> dict[str, Array | NDArray]:
        """Return the nuisances; without `modes`, the marginalised ones are at their prior means."""
        arrays = {spec: affine_map(values, modes) for spec, affine_map in self.affine_maps.items()}
        return {spec.name: array[0] if spec.scope == "global" else array for spec, array in arrays.items()}

    def evaluate_constraints(self, values: Array, modes: Array | None = None) -> dict[str, Any]:
        """Return whether each physical constraint on the nuisances holds, keyed by its description."""
        nuisances = self.compute_nuisances(values, modes)
        constraints: dict[str, Any] = {
            f"{spec.name} > {spec.minimum:g}, or {spec.minimum_reason}": (nuisances[spec.name] > spec.minimum).all()
            for spec in self.affine_maps
            if np.isfinite(spec.minimum)
        }
        for modifier in self.modifiers:
            if modifier.is_active(nuisances):
                constraints |= modifier.evaluate_constraints(modifier.complete_nuisances(nuisances))
        return constraints

    def is_physical(self, values: Array) -> Array | bool:
        """Return whether the nuisances at `values` satisfy all their constraints."""
        return reduce(operator.and_, self.evaluate_constraints(values).values(), True)

    def validate_params(self, params: Mapping[str, float], location: str) -> None:
        """Raise `InputError` if `params`, which has all `names` and any marginalised ones, violates a constraint."""
        values: Any = np.array([params[name] for name in self.names], dtype=float)
        modes: Any = self.solve_modes(params)
        for constraint, is_satisfied in self.evaluate_constraints(values, modes).items():
            if not is_satisfied:
                raise InputError(f"{location}: the nuisance parameters must satisfy {constraint}.")

    def solve_modes(self, params: Mapping[str, float]) -> NDArray:
        """Return the most probable modes that reproduce the marginalised parameters in `params`."""
        modes = [np.zeros(0)]
        for prior in self.marginalised_priors:
            if not prior.scalar_names:
                modes.append(np.array([params.get(name, 0.0) for name in prior.mode_names]))
                continue
            rows = [row for row, name in enumerate(prior.scalar_names) if name in params]
            offsets = np.array([params[prior.scalar_names[row]] for row in rows]) - prior.mean[rows]
            modes.append(np.linalg.pinv(prior.root[rows]) @ offsets)
        return np.concatenate(modes)

    def convert_modes(self, modes: NDArray) -> dict[str, float]:
        """Return the marginalised parameters at `modes` by name: the inverse of `solve_modes`."""
        params: dict[str, float] = {}
        for prior, prior_modes in self.split_modes(modes):
            values = prior.mean + prior.root @ prior_modes if prior.scalar_names else prior_modes
            params |= dict(zip(prior.value_names, values.tolist(), strict=True))
        return params

    def split_modes(self, modes: NDArray) -> list[tuple[Prior, NDArray]]:
        """Return each marginalised prior with its part of `modes`."""
        ends = np.cumsum([prior.root.shape[1] for prior in self.marginalised_priors], dtype=int)
        return list(zip(self.marginalised_priors, np.split(modes, ends), strict=False))


def _get_sort_key(prior: Prior) -> tuple[bool, str]:
    """Return a key that sorts exact priors first, grouped by tracer."""
    return not prior.is_exact, prior.nuisances[0].tracers[0] if prior.is_exact else ""


def build_parameter_map(
    model: DataVectorModel,
    tracer_names: Sequence[str],
    names: Sequence[str],
    nuisances: Mapping[str, Nuisance],
    priors: Sequence[Prior],
) -> ParameterMap:
    """Build the parameter map of a data vector model.

    Args:
        model: The data vector model.
        tracer_names: The names of `model.tracers`.
        names: The input parameters: keys of `nuisances`, or modes of sampled `priors`.
        nuisances: Every scalar nuisance of the selection, by name.
        priors: The priors that are marginalised, or sampled through their modes.
    """
    marginalised_priors = sorted((prior for prior in priors if not prior.is_sampled), key=_get_sort_key)
    mode_count = sum(prior.root.shape[1] for prior in marginalised_priors)
    bin_ends = np.cumsum([0, *(len(tracer.z) for tracer in model.tracers)])

    def build_neutral_map(size: int, neutral: float) -> _AffineMap:
        return _AffineMap(np.full(size, neutral), np.zeros((size, len(names))), np.zeros((size, mode_count)))

    # A scale cut may remove the only spectrum that an amplitude acts on. It then maps to a dummy last row.
    amplitudes = build_neutral_map(len(model.amplitudes) + 1, 0.0)
    affine_maps: dict[ParameterSpec, _AffineMap] = {}

    def locate_nuisance(nuisance: Nuisance) -> tuple[_AffineMap, list[int]]:
        """Return the affine map of `nuisance`, and its rows in that map."""
        spec, indices = nuisance.spec, [tracer_names.index(name) for name in nuisance.tracers or tracer_names]
        if spec.linearity == "exact":
            return amplitudes, [[*model.amplitudes, nuisance].index(nuisance)]
        if spec.scope == "bins":
            size, rows = bin_ends[-1], list(range(bin_ends[indices[0]], bin_ends[indices[0] + 1]))
        else:
            size, rows = (1, [0]) if spec.scope == "global" else (len(tracer_names), indices)
        return affine_maps.setdefault(spec, build_neutral_map(size, spec.neutral)), rows

    # Shared parameters come first, so that per-tracer parameters override them.
    for name in sorted(set(names) & set(nuisances), key=lambda name: (len(nuisances[name].tracers), name)):
        affine_map, rows = locate_nuisance(nuisances[name])
        affine_map.offset[rows], affine_map.value_jacobian[rows] = 0.0, [other == name for other in names]

    first_mode = 0
    for prior in [*marginalised_priors, *(prior for prior in priors if prior.is_sampled)]:
        prior_mode_count, start = prior.root.shape[1], 0
        for affine_map, rows in map(locate_nuisance, prior.nuisances):
            prior_rows = slice(start, start + len(rows))
            start = prior_rows.stop
            affine_map.offset[rows] = prior.mean[prior_rows]
            if prior.is_sampled:
                columns = [names.index(name) for name in prior.mode_names]
                affine_map.value_jacobian[np.ix_(rows, columns)] = prior.root[prior_rows]
            else:
                affine_map.mode_jacobian[rows, first_mode : first_mode + prior_mode_count] = prior.root[prior_rows]
        first_mode += prior_mode_count
    used_amplitudes = _AffineMap(amplitudes.offset[:-1], amplitudes.value_jacobian[:-1], amplitudes.mode_jacobian[:-1])
    return ParameterMap(tuple(names), tuple(marginalised_priors), affine_maps, used_amplitudes, model.limber.modifiers)
