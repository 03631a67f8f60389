"""The parameter types and options that several commands share."""

import zlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

# These parameters do not change a command's result, or only select among its files.
_EXECUTION_PARAMETERS = ("force", "output", "cache", "workers", "mpi", "only")


class UserPath(click.Path):
    """A `Path` with `~` expanded, which a shell does not expand in quotes or after `--output=`."""

    def __init__(self, *, is_input: bool, **path_options: Any) -> None:
        super().__init__(path_type=Path, **path_options)
        self.is_input = is_input

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return super().convert(Path(value).expanduser(), param, ctx)


INPUT_FILE = UserPath(is_input=True, dir_okay=False)
OUTPUT_FILE = UserPath(is_input=False, dir_okay=False)
DIRECTORY = UserPath(is_input=False, file_okay=False)
IMAGE_SUFFIXES = (".png", ".pdf", ".svg")

likelihood_option = click.option("--likelihood", help="The name of the likelihood, if the run has several.")
packages_path_option = click.option(
    "-p",
    "--packages-path",
    type=UserPath(is_input=False, exists=True, file_okay=False),
    help="The installation directory of cobaya-install. Overrides the run's `packages_path`.",
)


def build_output_option(description: str, *, suffixes: tuple[str, ...] = (), **settings: Any) -> Callable:
    """Return the `-o/--output` option, which is required unless `settings` has a default.

    Args:
        description: The option's help text.
        suffixes: The accepted file name suffixes; any if empty.
        settings: Further arguments of `click.option`.
    """
    settings = {"type": OUTPUT_FILE, "required": "default" not in settings, **settings}
    return click.option("-o", "--output", help=description, callback=build_suffix_validator(suffixes), **settings)


def build_suffix_validator(suffixes: tuple[str, ...]) -> Callable:
    """Return a click callback that rejects a path whose suffix is not among `suffixes`, if there are any."""

    def validate_suffix(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
        if path and suffixes and path.suffix not in suffixes:
            suffix_list = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
            raise click.BadParameter(f"{path} must end in {suffix_list}.")
        return path

    return validate_suffix


def get_side_paths(output: Path, *suffixes: str) -> list[Path]:
    """Return the paths of the side files that differ from `output` by their suffix."""
    if output.suffix in suffixes:
        message = f"{output} is the name of a side file: {' and '.join(suffixes)} are also written. Use another suffix."
        raise click.BadParameter(message, param_hint="--output")
    return [output.with_suffix(suffix) for suffix in suffixes]


def pass_outputs(callback: Callable) -> Callable:
    """Add `--force` to a command, run it under the output policy, and pass it the keyword argument `outputs`."""

    @wraps(callback)
    def run_command(force: bool, **arguments: Any) -> None:
        from heft_likelihoods.core.outputs import enforce_output_policy

        context = click.get_current_context()
        command = context.command_path.removeprefix(context.find_root().command_path)
        settings = sorted((name, value) for name, value in arguments.items() if name not in _EXECUTION_PARAMETERS)
        with enforce_output_policy(f"heft{command}", f"{zlib.crc32(repr(settings).encode()):08x}", force) as outputs:
            _register_input_arguments(context)
            callback(outputs=outputs, **arguments)

    description = "Replace existing files. An input is never replaced."
    return click.option("--force", is_flag=True, help=description)(run_command)


def _register_input_arguments(context: click.Context) -> None:
    from heft_likelihoods.core.files import register_input

    for parameter in context.command.params:
        if isinstance(parameter.type, UserPath) and parameter.type.is_input:
            value = context.params[parameter.name or ""]
            for path in filter(None, value if isinstance(value, tuple) else [value]):
                register_input(path)
