"""Validation of a whole run, for errors that Cobaya ignores, or reports without the parameter's name."""

import builtins
import dis
import re
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

from cobaya.log import LoggedError, NoLogging
from cobaya.tools import get_external_function
from cobaya.typing import InputDict
from cobaya.yaml import yaml_load_file

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import COSMOLOGY_NAMES
from heft_likelihoods.inference.posterior import DERIVED_FUNCTIONS
from heft_likelihoods.likelihood.config import LikelihoodOptions
from heft_likelihoods.likelihood.nuisances import BUILT_IN_PARAMETERS

_COBAYA_KEYS = tuple(InputDict.__annotations__)
_SUGGESTED_KEYS = (*_COBAYA_KEYS, *LikelihoodOptions.model_fields)
_MIN_KEY_SIMILARITY = 0.8  # of a misspelt key to a suggested one
_COMPONENT_OPTIONS = {
    *LikelihoodOptions.model_fields,
    *("path", "kmax", "emulator", "nonlinear", "extra_args", "flows", "observation", "row"),
    *("chains", "effective_samples", "Rhat_stop", "Rminus1_stop", "max_samples", "covmat", "seed"),
    *("add", "remove", "suffix", "skip", "thin"),
}
_COMPONENT_NAME = re.compile(r"\w+\.\w.*|camb|classy|mcmc")
_NUISANCE_NAME = re.compile(rf"({'|'.join(spec.name for spec in BUILT_IN_PARAMETERS)})(_\w+)?")
_NUMBER = re.compile(r"[-+−]?[\d.,\s]+([eEdD][-+]?\d+)?")


def validate_run(run: Mapping[str, Any]) -> None:
    """Raise `InputError` for a misplaced or misspelt top-level key, or a value that is not a number or function."""
    for key in map(str, run):
        if key not in _COBAYA_KEYS:
            _validate_top_level_key(key)
    post_block = run.get("post")
    for blocks in run, post_block.get("add") if isinstance(post_block, Mapping) else None:
        for name, definition in _get_block(blocks, "params").items():
            _validate_parameter(f"params.{name}", definition)
        for name, definition in _get_block(blocks, "prior").items():
            _validate_function(f"prior.{name}", definition)


def validate_command_line_run() -> None:
    """Apply `validate_run` to the input file of `cobaya-run`. Cobaya passes a component only its own block."""
    program = Path(sys.argv[0]) if sys.argv else Path()
    if program.stem in ("cobaya-run", "cobaya") or program.parts[-2:] == ("cobaya", "__main__.py"):
        for argument in sys.argv[1:]:
            if argument.endswith((".yaml", ".yml")) and Path(argument).is_file():
                validate_run(yaml_load_file(argument))


def _get_block(blocks: Any, name: str) -> Mapping[str, Any]:
    block = blocks.get(name) if isinstance(blocks, Mapping) else None
    return block if isinstance(block, Mapping) else {}


def _validate_top_level_key(key: str) -> None:
    """Reject a key that Cobaya ignores if it resembles a run option. Other keys may hold YAML anchors."""
    if key in _COMPONENT_OPTIONS or _COMPONENT_NAME.fullmatch(key):
        advice = "Indent it under the block or the component that it belongs to."
    elif key in COSMOLOGY_NAMES or key in DERIVED_FUNCTIONS or _NUISANCE_NAME.fullmatch(key):
        advice = "Indent it under `params`."
    elif close_matches := get_close_matches(key.lower(), _SUGGESTED_KEYS, 1, cutoff=_MIN_KEY_SIMILARITY):
        advice = f"Did you mean `{close_matches[0]}`?"
    else:
        return
    raise InputError(f"The run has `{key}` at its top level, where Cobaya would ignore it. {advice}")


def _validate_parameter(key_path: str, definition: Any) -> None:
    fields = definition if isinstance(definition, Mapping) else {"value": definition}
    if isinstance(fields.get("value"), bool):
        raise InputError(f"{key_path}: expected a number, found {fields['value']}.")
    if "prior" in fields and fields.get("value") is not None:
        raise InputError(f"{key_path} has both a prior and a value. Give one of them.")
    for key in "value", "derived":
        _validate_function(key_path, fields.get(key))
    for key in "prior", "ref", "proposal":
        entry = fields.get(key)
        for name, value in entry.items() if isinstance(entry, Mapping) else [(key, entry)]:
            items = value if isinstance(value, list) else [value]
            if name != "dist" and any(isinstance(item, str) for item in items):
                raise _build_number_error(f"{key_path}.{key}", value)


def _validate_function(key_path: str, text: Any) -> None:
    """Reject text that isn't a function, or a function that uses an undefined name."""
    if not isinstance(text, str):
        return
    if _NUMBER.fullmatch(text):
        raise _build_number_error(key_path, text)
    try:
        with NoLogging("CRITICAL"):
            function = get_external_function(text)
    except LoggedError as error:
        raise InputError(
            f"{key_path}: {text!r} is not a number or a function. {' '.join(str(error).split())}"
        ) from None
    instructions = list(dis.get_instructions(function)) if text.lstrip().startswith("lambda") else []
    for instruction, next_instruction in pairwise(instructions):
        name = instruction.argval
        if instruction.opname != "LOAD_GLOBAL" or hasattr(builtins, name):
            continue
        if name not in function.__globals__:
            raise InputError(f"{key_path}: {name!r} in {text!r} is not one of the function's arguments.")
        is_attribute = next_instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and not hasattr(function.__globals__[name], next_instruction.argval):
            raise InputError(f"{key_path}: there is no {name}.{next_instruction.argval}, in {text!r}.")


def _build_number_error(key_path: str, value: Any) -> InputError:
    return InputError(f"{key_path}: {value!r} is text. Write a number without quotes, and with a decimal point.")
