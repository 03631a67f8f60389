"""Loading a user's class by its import path."""

import inspect
import pkgutil
import sys
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input

T = TypeVar("T")


def load_extension(import_path: str, base_class: type[T]) -> T:
    """Return an instance of the class `module.Class`, the same one for every call.

    The module is searched in the working directory, then on `sys.path`. Its file counts as an input of the run.

    Raises:
        InputError: If the class can't be imported or instantiated, or isn't a subclass of `base_class`.
    """
    sys.path.insert(0, working_directory := str(Path.cwd()))
    try:
        extension_class = pkgutil.resolve_name(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{import_path!r} can't be imported: {error}. Expected `module.Class`.") from None
    finally:
        sys.path.remove(working_directory)
    if not (inspect.isclass(extension_class) and issubclass(extension_class, base_class)):
        raise InputError(f"{import_path!r} is not a subclass of heft_likelihoods.{base_class.__name__}.")
    if inspect.isabstract(extension_class):
        missing_methods = sorted(vars(extension_class)["__abstractmethods__"])
        raise InputError(f"{import_path!r} must implement {', '.join(missing_methods)}.")
    try:
        inspect.signature(extension_class).bind()
    except TypeError as error:
        raise InputError(f"{import_path!r} can't be instantiated without arguments: {error}.") from None
    if source_path := getattr(inspect.getmodule(extension_class), "__file__", None):
        register_input(source_path)
    return _get_instance(cast(Any, extension_class))


@cache
def _get_instance(extension_class: Any) -> Any:
    return extension_class()
