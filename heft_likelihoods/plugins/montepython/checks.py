"""Validation of MontePython's `Data`: each setting in a .param file must take effect, or raise `InputError`."""

import re
from collections.abc import Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.posterior import Priors

BOLTZMANN_ADVICE = "export a run whose theory is heft_likelihoods.Boltzmann with classy"
_EXPORT_ADVICE = "Edit the run, and run `heft montepython` again."


def validate_class_is_unused(data: Any, experiment: str) -> None:
    """Reject all inputs and outputs of CLASS, which stays at its default cosmology under an emulated theory.

    Every other experiment is rejected: those listed after `experiment` don't exist yet, and MontePython's importance
    sampling evaluates them without calling `experiment`, so their use of CLASS can't be inspected later.
    """
    if other_experiments := [name for name in data.experiments if name != experiment]:
        raise InputError(
            f"data.experiments has {', '.join(other_experiments)}, but the theory of {experiment} leaves CLASS at its "
            f"default cosmology. To combine likelihoods, {BOLTZMANN_ADVICE}."
        )
    if class_inputs := [*data.get_mcmc_parameters(["cosmo"]), *data.cosmo_arguments]:
        raise InputError(
            f"{', '.join(class_inputs)} would be passed to CLASS, which this run's theory ignores. Set the cosmology "
            f"under the run's params, or {BOLTZMANN_ADVICE}."
        )
    if class_outputs := data.get_mcmc_parameters(["derived"]):
        raise InputError(
            f"{', '.join(class_outputs)} has the role 'derived', so it would come from CLASS at its default "
            f"cosmology. Derive it under the run's params, or {BOLTZMANN_ADVICE}."
        )


def validate_sampled_parameters(data: Any, roles_by_name: Mapping[str, str], priors: Priors) -> None:
    """Reject a sampled parameter that is missing, has another role, or has a range that exceeds its prior.

    Args:
        data: MontePython's `Data`.
        roles_by_name: `cosmo` or `nuisance`, by MontePython's name, in the order of `priors`.
        priors: The run's priors.
    """
    for (name, role), low, high in zip(roles_by_name.items(), priors.low, priors.high, strict=True):
        entry = data.mcmc_parameters.get(name)
        if entry is None or entry["role"] != role:
            raise InputError(f"The run samples {name}, so the .param file must define it as a {role!r} parameter.")
        start, minimum, maximum, _ = entry["initial"]
        if entry["status"] == "fixed":
            minimum = maximum = start
        limits = np.array([-np.inf if minimum is None else minimum, np.inf if maximum is None else maximum])
        limits = limits * entry["scale"]
        if not np.allclose(limits.clip(low, high), limits, rtol=1e-12, atol=0):
            raise InputError(
                f"{name} ranges from {limits[0]:g} to {limits[1]:g}, beyond the run's prior of {low:g} to {high:g}. "
                "Widen it in the run, and run `heft montepython` again."
            )


def validate_added_parameters(
    data: Any, sampled_names: Collection[str], derived_names: Collection[str], model_names: Collection[str]
) -> None:
    """Reject a `nuisance` or `derived_lkl` parameter that the exported likelihood would ignore.

    Args:
        data: MontePython's `Data`.
        sampled_names: The parameters that the likelihood reads from MontePython.
        derived_names: The parameters that it returns.
        model_names: Every parameter of the run or of its model. Others may belong to another experiment.
    """
    has_other_experiments = len(data.experiments) > 1
    for name, entry in data.mcmc_parameters.items():
        if has_other_experiments and name not in model_names:
            continue
        if entry["role"] == "nuisance" and name not in sampled_names:
            raise InputError(
                f"The run doesn't sample {name}, so its value in the .param file would be ignored. {_EXPORT_ADVICE}"
            )
        if entry["role"] == "derived_lkl" and name not in derived_names:
            raise InputError(f"The run doesn't derive {name}, so its column would be constant. {_EXPORT_ADVICE}")


def validate_fixed_class_parameters(data: Any, names: Collection[str]) -> None:
    """Reject a .param file without a number for each of `names`, which the run fixes and its lambdas may use."""
    cosmo_names = data.get_mcmc_parameters(["cosmo"])
    for name in names:
        if name not in cosmo_names and not isinstance(data.cosmo_arguments.get(name), Real):
            raise InputError(
                f"The run fixes {name}, but data.cosmo_arguments has {name}={data.cosmo_arguments.get(name)!r}, "
                f"expected a number. {_EXPORT_ADVICE}"
            )


def validate_likelihood_options(data: Any, likelihood_directory: Path) -> None:
    """Reject `NAME.option = ...` in the .param file or in NAME.data, by which other likelihoods are configured."""
    experiment = likelihood_directory.name
    data_file = (likelihood_directory / f"{experiment}.data").read_text(encoding="utf-8")
    options = set(re.findall(rf"^{experiment}\.(\w+)", data_file, re.MULTILINE))
    if hasattr(data, experiment):
        options |= set(vars(getattr(data, experiment)))
    if ignored_options := sorted(options - {"checksum"}):
        raise InputError(
            f"{experiment}.{ignored_options[0]} would be ignored: the options are the run's. {_EXPORT_ADVICE}"
        )
