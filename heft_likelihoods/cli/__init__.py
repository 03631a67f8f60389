"""The `heft` command. Each module here defines one `command`, and imports its implementation only when that runs."""

import pkgutil
from importlib import import_module
from typing import Any

import click

from heft_likelihoods.core.errors import InputError


class _CommandGroup(click.Group):
    """A group that reports input errors in one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, OSError) as error:
            raise click.ClickException(str(error)) from None


main = _CommandGroup(
    "heft",
    commands={
        module.name: import_module(f"{__name__}.{module.name}").command
        for module in pkgutil.iter_modules(__path__)
        if "_" not in module.name  # the others are helpers, or subcommands that their group adds
    },
    help="Predict, fit and prepare hybrid effective field theory analyses.",
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
