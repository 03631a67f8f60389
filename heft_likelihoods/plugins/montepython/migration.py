"""The migration of runs that version 0.1.0 exported to MontePython, which users can't edit in place."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.run import find_component_class
from heft_likelihoods.tracers.alignments import ALIGNMENT_PARAMETERS
from heft_likelihoods.tracers.baryons import NON_LINEAR_AMPLITUDE
from heft_likelihoods.tracers.bias import CUBIC_BIAS
from heft_likelihoods.tracers.parameters import Nuisance


def migrate_exported_run(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return `run` with the options and parameters that version 0.1.0 inferred. A current run keeps its meaning."""
    migrated_run = deepcopy(dict(run))
    params = migrated_run.setdefault("params", {})
    emulator_paths = [block["emulator"] for block in migrated_run["theory"].values() if (block or {}).get("emulator")]
    has_cubic_bias = any(CUBIC_BIAS.basis_field in load_emulator(path).fields for path in emulator_paths)
    for name, block in migrated_run["likelihood"].items():
        component_class = find_component_class(name, block, "likelihood")
        if not (isinstance(component_class, type) and issubclass(component_class, AngularSpectra)):
            continue
        block = migrated_run["likelihood"][name] = block or {}
        if NON_LINEAR_AMPLITUDE.name in params and not block.get("baryons"):
            block["baryons"] = "amod"
        for options in (block.get("tracers") or {}).values():
            if options and options.get("bz"):
                options["bias"] = "linear"
        stated_names = {*params, *(block.get("params") or ())}
        selection = component_class.select_spectra(component_class.read_options(component_class.get_defaults() | block))
        source_names = [tracer for tracer, kind in selection.kinds.items() if kind == "shear"]
        implied_params: dict[str, Any] = {
            spec.name: spec.neutral
            for spec in ALIGNMENT_PARAMETERS
            if source_names and all(Nuisance(spec, (source,)).name in stated_names for source in source_names)
        }
        for tracer, options in selection.tracers.items():
            if has_cubic_bias and options.bias == "heft":
                implied_params[Nuisance(CUBIC_BIAS, (tracer,)).name] = {"prior": CUBIC_BIAS.prior}
        params |= {key: value for key, value in implied_params.items() if key not in stated_names}
    return migrated_run
