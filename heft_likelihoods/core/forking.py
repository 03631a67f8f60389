"""Detection of a process that was forked after JAX started its threads, where any JAX computation deadlocks."""

import os

_backend_process_id: int | None = None


class ForkError(RuntimeError):
    """A JAX computation was requested in a process that inherited JAX's backend through `fork`."""


def record_backend_use() -> None:
    """Record that this process has started JAX's backend."""
    global _backend_process_id
    _backend_process_id = os.getpid()


def validate_not_forked() -> None:
    """Raise `ForkError` if this process was forked from one in which the package had used JAX."""
    if _backend_process_id not in (None, os.getpid()):
        raise ForkError(
            "JAX deadlocks in a process created by fork after JAX was initialised. "
            'Use the "spawn" start method: multiprocessing.get_context("spawn").Pool().'
        )
