"""The `fiducial` option: values written in the run, the file of `heft fit`, or the result of Cobaya's `minimize`."""

import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input
from heft_likelihoods.cosmology.inputs import SPECIES_NAMES, TARGET_PARAMETERS, build_validated_cosmology
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import SpectraModel
from heft_likelihoods.inference.optimisation.fit_file import read_fit
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.likelihood.config import build_unknown_parameter_error
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.tracers.redshifts import BIN_AMPLITUDES

CosmologySolver = Callable[[Mapping[str, float]], Mapping[str, float]]
"""Maps a run's inputs to the fields of `Cosmology`, for a theory whose inputs don't give them directly."""
_CONSISTENCY_TOLERANCE = 0.01  # relative; allows for values that were rounded to three digits


def resolve_fiducial(
    fiducial: str | Mapping[str, float],
    parameters: Parameters,
    model: SpectraModel,
    nuisance_names: Collection[str] = (),
    marginalised_names: Collection[str] = (),
    solve_cosmology: CosmologySolver | None = None,
) -> ParameterPoint:
    """Return the point that `fiducial` describes. A parameter that it omits is at its reference value.

    Args:
        fiducial: Parameter values, or the path of a best-fit file. A file must contain every sampled parameter on
            which the cosmology and `nuisance_names` depend, except the modes of an n(z).
        parameters: The run's parameters.
        model: The theory's spectra model, whose bounds the point must respect.
        nuisance_names: The likelihood's input parameters.
        marginalised_names: The marginalised parameters, which `fiducial` may set too.
        solve_cosmology: Computes the cosmology, if `parameters.cosmology_names` don't give it directly.
    """
    if isinstance(fiducial, str):
        values = _read_best_fit(fiducial)
        required_names = [
            name for name in (*parameters.cosmology_names, *nuisance_names) if not name.startswith(BIN_AMPLITUDES.name)
        ]
        sampled_names = parameters.find_sampled_dependencies([name for name in required_names if name not in values])
        if missing_names := [name for name in sampled_names if name not in values]:
            raise InputError(
                f"{fiducial} lacks {missing_names[0]}, which this run samples. Regenerate it with `heft fit`."
            )
    else:
        values = dict(fiducial)
        valid_names = {*parameters.input_names, *TARGET_PARAMETERS, *SPECIES_NAMES, *marginalised_names}
        if unknown_names := sorted(values.keys() - valid_names):
            raise build_unknown_parameter_error(unknown_names[0], valid_names, "fiducial")
    params = {
        name: float(value) for name, value in parameters.compute_inputs({**parameters.reference, **values}).items()
    }
    try:
        inputs = _select_cosmology(values, params, parameters, solve_cosmology)
        cosmology = build_validated_cosmology(inputs, model)
        if not isinstance(fiducial, str):  # a file also lists derived values, whose definitions may differ
            redundant_names = [
                name for name in values if name in TARGET_PARAMETERS and name not in parameters.input_names
            ]
            _validate_consistency(redundant_names, values, inputs, cosmology, model)
    except InputError as error:
        raise InputError(f"fiducial: {error}") from None
    return ParameterPoint(cosmology, params)


def _select_cosmology(
    values: Mapping[str, float],
    params: Mapping[str, float],
    parameters: Parameters,
    solve_cosmology: CosmologySolver | None,
) -> dict[str, float]:
    """Return the theory's cosmological parameters at `params`, with any that `values` set under another name.

    An alternative name, such as sigma8 where the run samples As, applies unless `values` also sets the run's name.
    """
    inputs = parameters.cosmology_names
    cosmology = dict(solve_cosmology(params)) if solve_cosmology else {name: params[name] for name in inputs}
    determined_targets = {
        TARGET_PARAMETERS.get(name) for name in inputs if parameters.find_dependencies([name]) & values.keys()
    }
    for name in values:
        if name in TARGET_PARAMETERS and TARGET_PARAMETERS[name] not in determined_targets:
            determined_targets.add(TARGET_PARAMETERS[name])
            cosmology = _substitute_parameter(cosmology, name, values)
    return cosmology


def _substitute_parameter(inputs: Mapping[str, float], name: str, values: Mapping[str, float]) -> dict[str, float]:
    """Return `inputs` with `values[name]` instead of the input that sets the same field of `Cosmology`."""
    other_inputs = {
        key: value for key, value in inputs.items() if TARGET_PARAMETERS.get(key) != TARGET_PARAMETERS[name]
    }
    return other_inputs | {key: values[key] for key in (name, *SPECIES_NAMES) if key in values}


def _validate_consistency(
    names: Collection[str],
    values: Mapping[str, float],
    inputs: Mapping[str, float],
    cosmology: Cosmology,
    model: SpectraModel,
) -> None:
    """Raise `InputError` if the entry in `values` of one of `names` contradicts `cosmology`, built from `inputs`."""
    for name in names:
        if inputs.get(name) == values[name]:
            continue
        target = TARGET_PARAMETERS[name]
        implied = getattr(build_validated_cosmology(_substitute_parameter(inputs, name, values), model), target)
        if not math.isclose(implied, actual := getattr(cosmology, target), rel_tol=_CONSISTENCY_TOLERANCE):
            raise InputError(
                f"{name} = {values[name]:g} gives {target} = {implied:.4g}, but another entry gives {actual:.4g}. "
                "Keep one of them."
            )


def _read_best_fit(name: str) -> dict[str, float]:
    """Return the parameter values in a file of `heft fit` or of Cobaya's `minimize`."""
    path = register_input(name)
    if not path.is_file():
        raise InputError(f"fiducial: there is no file {name}. Give parameter values, a file or `auto`.")
    if Path(name).suffix.lower() != ".txt":
        return read_fit(Path(name).expanduser())
    try:
        table = np.genfromtxt(path, names=True, ndmin=1, deletechars="", encoding="utf-8-sig", loose=False)
        (row,) = table
    except (ValueError, IndexError):
        raise InputError(f"{name}: expected the one row of a minimum.txt or bestfit.txt from Cobaya.") from None
    return dict(zip(table.dtype.names or (), row.tolist(), strict=True))
