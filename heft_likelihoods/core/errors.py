"""The exception for invalid user input, and shared parts of its messages."""

import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import requires
from types import ModuleType


class InputError(ValueError):
    """A file, option or parameter that can't be used. The message is one line, and names the cause."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists `valid_names` if none is close."""
    names = list(valid_names)
    matches = get_close_matches(name, names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Valid names: {', '.join(names)}."


def import_optional(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise `InputError` with the command that installs the packages of `extra`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        # Naming the extra's own packages works for every installation source: a checkout, a wheel or a git URL.
        requirements = (line.partition(";") for line in requires("heft_likelihoods") or ())
        command = shlex.join(["pip", "install", *(name for name, _, marker in requirements if f'"{extra}"' in marker)])
        raise InputError(
            f"This feature needs {error.name}, of the extra heft_likelihoods[{extra}]. Install it with: {command}"
        ) from None
    except (ImportError, RuntimeError) as error:  # a missing shared library; mpi4py raises RuntimeError for it
        cause = str(error).partition("\n")[0]
        raise InputError(f"{module_name} is installed but fails to load: {cause}") from None
