"""The disk cache of compiled programs.

JAX's own cache is a process-wide setting, which a library must not change. An entry's key covers all its dependencies,
including the program's constants, so it can't become stale. Those constants include measured data, so an entry is
readable only by its owner.
"""

import hashlib
import os
import platform
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.extend.core import Literal
from jax.stages import Compiled, Traced
from platformdirs import user_cache_path

from heft_likelihoods.core.files import write_atomically

MAX_CACHE_BYTES = 2**29
_MIN_COMPILE_SECONDS = 0.05  # faster compilations are not cached
_ENTRY_MODE, _DIRECTORY_MODE = 0o600, 0o700
_CPU_INFO = Path("/proc/cpuinfo")
# The model and instruction set on x86, ARM and POWER. Other fields, such as the clock rate, vary on one machine.
_CPU_FIELDS = {
    "vendor_id",
    "cpu family",
    "model",
    "model name",
    "flags",
    "CPU implementer",
    "CPU part",
    "Features",
    "cpu",
}
_IS_WRITE_ENABLED = ContextVar("is_cache_write_enabled", default=True)


@contextmanager
def disable_cache_writes() -> Iterator[None]:
    """Store none of the programs that are compiled in the block, for example because they hold unblinded data."""
    token = _IS_WRITE_ENABLED.set(False)
    try:
        yield
    finally:
        _IS_WRITE_ENABLED.reset(token)


def load_or_compile(traced: Traced, options: Mapping[str, Any]) -> Compiled:
    """Return `traced` compiled, using the cache in `$HEFT_CACHE` (default: the user cache; empty: disabled)."""
    program = traced.lower()
    directory = os.environ.get("HEFT_CACHE", user_cache_path("heft_likelihoods"))
    if not directory:
        return program.compile(dict(options))
    directory = Path(directory).expanduser().absolute()
    _restrict_permissions(directory)
    program_text = program.as_text()
    # A callback is a Python object of this process: it can't be serialised, and the text doesn't identify it.
    if re.search(r"custom_call @xla_\w*python_\w*callback", program_text):
        return program.compile(dict(options))
    path = directory / f"{_compute_cache_key(traced, program_text, options)}.xla"
    with suppress(OSError, zlib.error, jax.errors.JaxRuntimeError):
        if _is_owned_by_user(path):  # an entry is machine code, so other users' entries are never loaded
            serialised = zlib.decompress(path.read_bytes())
            with suppress(OSError):
                path.touch()
            return deserialize_and_load(
                serialised, program.in_tree, program.out_tree, execution_devices=jax.devices()[:1]
            )
    start_time = time.perf_counter()
    executable = program.compile(dict(options))
    if _IS_WRITE_ENABLED.get() and time.perf_counter() - start_time > _MIN_COMPILE_SECONDS:
        with suppress(OSError, ValueError, NotImplementedError):  # read-only directory, or no serialisation
            _write_entry(path, serialize(executable)[0])
    return executable


def _compute_cache_key(traced: Traced, program_text: str, options: Mapping[str, Any]) -> str:
    """Return a digest of the program, the compiler and the processor, since cluster nodes share a home directory."""
    device = jax.devices()[0]
    processor = _describe_processor(), device.device_kind, os.cpu_count()
    compiler = jax.__version__, jaxlib.__version__, device.client.platform_version, os.environ.get("XLA_FLAGS")
    environment = processor, compiler, platform.python_version(), dict(options)
    digest = hashlib.sha256(f"{environment}{program_text}".encode())
    for constant in _iterate_constants(traced.jaxpr):  # newer versions of JAX leave them out of the text
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()[:32]


def _describe_processor() -> list[str]:
    """Return the CPU's model and features, for which XLA generates code; the host name where they aren't listed."""
    try:
        with _CPU_INFO.open() as stream:
            first_core = list(takewhile(str.strip, stream))
    except OSError:
        first_core = []
    fields = [line for line in first_core if line.partition(":")[0].strip() in _CPU_FIELDS]
    return [platform.machine(), *(fields or [platform.node()])]


def _iterate_constants(jaxpr: Any) -> Iterator[Any]:
    """Yield every constant array of a traced program, recursively."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (operand.val for operand in equation.invars if isinstance(operand, Literal))
        for parameter in jax.tree.leaves(list(equation.params.values())):
            if hasattr(parameter, "eqns"):
                yield from _iterate_constants(parameter)


def _is_owned_by_user(path: Path) -> bool:
    return not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()


def _list_user_entries(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*.xla") if _is_owned_by_user(path)]


@cache
def _restrict_permissions(directory: Path) -> None:
    """Make existing entries private, and `directory` too unless it also holds other files, as /tmp does."""
    with suppress(OSError):
        entries = _list_user_entries(directory)
        for entry in entries:
            with suppress(FileNotFoundError):  # evicted by another process
                entry.chmod(_ENTRY_MODE)
        other_paths = set(directory.iterdir()) - set(entries) - set(directory.glob(".partial-*"))
        if not other_paths and _is_owned_by_user(directory):
            directory.chmod(_DIRECTORY_MODE)


def _write_entry(path: Path, contents: bytes) -> None:
    """Write an entry, and evict the least recently used entries beyond `MAX_CACHE_BYTES`."""
    path.parent.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.touch(_ENTRY_MODE)
        temporary_path.write_bytes(zlib.compress(contents, 1))
    entries = sorted(_list_user_entries(path.parent), key=lambda entry: -entry.stat().st_mtime)
    for entry, cumulative_bytes in zip(entries, np.cumsum([entry.stat().st_size for entry in entries]), strict=True):
        if cumulative_bytes > MAX_CACHE_BYTES:
            entry.unlink()
