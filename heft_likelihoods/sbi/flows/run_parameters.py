"""Match the parameters of trained flows to those of a Cobaya run, so that none is ignored or defaulted."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.parameter_names import (
    COSMOLOGY_TARGETS,
    Formula,
    find_formula,
    find_standard_name,
    is_cosmological,
)
from heft_likelihoods.tracers.primordial import NON_GAUSSIANITY

# Flows don't record what their mocks held fixed. Each of these may only have its ΛCDM value; None is any constant.
_EXTENSIONS = {"w": -1, "wa": 0, "omk": 0, NON_GAUSSIANITY.name: 0, "nrun": 0, **dict.fromkeys(["mnu", "nnu", "N_ur"])}
# CLASS receives only the parameters that no other component claims.
_CLASS_EXTENSIONS = re.compile(r"omk|Omega_k|nnu|N_eff|N_ur|nrun|tau|tau_reio|YHe|T_cmb")


@dataclass(frozen=True)
class RunParameters:
    """The names that a run defines."""

    inputs: frozenset[str]  # passed to components, whether sampled or constant
    provided: frozenset[str]  # computed by a cosmological theory
    dropped: frozenset[str]  # defined, but passed to no component
    constants: Mapping[str, float]  # fixed inputs, and the numbers among a theory's `extra_args`

    @property
    def defined(self) -> frozenset[str]:
        """The parameters whose values are known without a theory."""
        return self.inputs | frozenset(self.constants)


def is_theory_parameter(name: str) -> bool:
    """Return whether a Boltzmann code may need the parameter `name`."""
    return is_cosmological(name) or bool(_CLASS_EXTENSIONS.fullmatch(name))


def match_parameters(ensemble: Ensemble, run: RunParameters, path: str) -> dict[str, Formula]:
    """Find how each parameter of the flows follows from those of the run.

    Args:
        ensemble: The trained flows.
        run: What the run defines.
        path: The flows' file, for messages.

    Returns:
        Formulas by the flows' names. Parameters without one are to be marginalised. A formula needs `mnu` that the
        run lacks only to convert between `omch2` and `omegam`, and only if the flows don't vary it.
    """
    sources = [run.defined, run.defined | run.provided]
    if not _is_varied_in_flows("mnu", ensemble) and "m_ncdm" not in run.defined:
        sources.append(run.defined | {"mnu"})
    formulas = {}
    for name in ensemble.names:
        if formula := next(filter(None, (find_formula(name, source) for source in sources)), None):
            formulas[name] = formula
    used_names = {name for formula in formulas.values() for name in formula.arguments}
    for name in ensemble.names:
        if name not in formulas:
            _validate_marginalised(name, run, (run.inputs | run.dropped) - used_names)
    if not formulas:
        raise InputError(f"The run has none of the parameters of {path}: {', '.join(ensemble.names)}.")
    _validate_fixed_in_mocks(ensemble, run, path)
    return formulas


def _is_varied_in_flows(name: str, ensemble: Ensemble) -> bool:
    """Return whether the flows have `name` under any spelling, counting m_ncdm as mnu for any number of species."""
    return find_formula(name, [*map(find_standard_name, ensemble.names), "deg_ncdm"]) is not None


def _validate_marginalised(name: str, run: RunParameters, unused_names: Collection[str]) -> None:
    """Reject marginalising the flows' parameter `name` if the run gives that quantity a value."""
    if name in run.dropped:
        raise InputError(
            f"The run's {name} is dropped or derived, so the flows would ignore it. Make it an input: remove `drop`, "
            "or define it with `value`."
        )
    standard_name = find_standard_name(name)
    is_misnamed = standard_name != name
    if is_misnamed and find_formula(standard_name, run.defined | run.provided | run.dropped):
        raise InputError(
            f"The flows' {name} is not a recognised cosmological name, so they would ignore the run's {standard_name}. "
            f"Define {name} in `params` with a lambda, or train with --names."
        )
    target = COSMOLOGY_TARGETS.get(standard_name, name)
    if conflicts := sorted(other for other in unused_names if COSMOLOGY_TARGETS.get(other, other) == target):
        raise InputError(
            f"The run sets {conflicts[0]}, but the flows' {name} doesn't follow from its parameters. "
            f"Sample {name}, or add a theory that derives it."
        )
    if run.provided and any(find_formula(extension, [standard_name]) for extension in _EXTENSIONS):
        raise InputError(
            f"The flows vary {name}, but the run leaves it at its theory's default. Sample or fix {name} in `params`."
        )


def _validate_fixed_in_mocks(ensemble: Ensemble, run: RunParameters, path: str) -> None:
    """Reject a run that varies or changes a parameter that the mocks held fixed."""
    expected_values = {name: value for name, value in _EXTENSIONS.items() if not _is_varied_in_flows(name, ensemble)}
    if "mnu" in expected_values:
        expected_values["m_ncdm"] = None
    # `heft sbi simulate` records its settings, in which a single number fixes a parameter.
    settings = ensemble.training_metadata.get("made_from", {}).get("settings", {}).get("training", {}).get("params", {})
    expected_values |= {
        name: value for name, value in settings.items() if is_cosmological(name) and isinstance(value, int | float)
    }
    for name, expected in expected_values.items():
        if not (formula := find_formula(name, run.defined) or find_formula(name, run.defined | run.provided)):
            continue
        if not formula.arguments <= run.constants.keys():
            raise InputError(f"The run varies {name}, but the mocks of {path} didn't. Fix it in `params`.")
        if expected is not None and abs((actual := formula.evaluate(run.constants)) - expected) > 1e-4 * abs(expected):
            raise InputError(f"The run has {name} = {actual:g}, but the flows assume {expected}.")
