"""Logging and error reporting through Cobaya's logger."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from cobaya.log import LoggedError

from heft_likelihoods.core.errors import InputError


def silence_jax_logging() -> None:
    """Suppress JAX's INFO messages about unavailable accelerator backends."""
    logging.getLogger("jax").setLevel(logging.WARNING)


@contextmanager
def convert_input_errors(log: logging.Logger) -> Iterator[None]:
    """Convert an `InputError` to Cobaya's `LoggedError`, which logs one line to `log` and stops the run."""
    try:
        yield
    except InputError as error:
        raise LoggedError(log, "%s", error) from None
