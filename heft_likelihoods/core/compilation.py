"""Compilation of the numerical core: in float64 regardless of the caller's setting, and cached between runs."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax.tree_util import Partial

from heft_likelihoods.core.compile_cache import load_or_compile
from heft_likelihoods.core.forking import record_backend_use, validate_not_forked

_MIN_ARGUMENT_SIZE = 2**18  # elements; the compiler would copy a larger constant several times
_EMBEDDING_OPTION = "jax_embedded_constants_max_bytes"
_TRACE_LOCK = threading.RLock()


def compile_function(
    function: Callable[..., Any], *, call_count: Literal["many", "few"] = "many"
) -> Callable[..., Any]:
    """Compile `function` at its first call with each signature.

    Args:
        function: A JAX function. If it is a `jax.tree_util.Partial` or a method of a pytree, the large arrays in its
            bound arguments are passed to the program at run time. All other arrays become constants.
        call_count: The expected number of calls. "few" compiles faster and runs slower.

    Returns:
        A function that computes in float64 and returns NumPy arrays.
    """
    options = {"xla_backend_optimization_level": 0} if call_count == "few" else {"xla_cpu_prefer_vector_width": 512}
    if inspect.ismethod(function):
        function = Partial(function.__func__, function.__self__)
    programs: dict[Any, Callable[..., Any]] = {}

    def call_program(*arguments: Any) -> Any:
        validate_not_forked()
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, *((getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
        with jax.enable_x64(True):
            if signature not in programs:
                # By default a GPU rounds the factors of float32 products to TF32, which has a 10-bit mantissa.
                with _TRACE_LOCK, _embed_constants(), jax.default_matmul_precision("highest"):
                    if signature not in programs:
                        programs[signature] = _compile_program(function, arguments, options)
            return jax.tree.map(np.asarray, programs[signature](*arguments))

    return call_program


def _compile_program(function: Callable[..., Any], arguments: Sequence[Any], options: dict[str, int]) -> Any:
    """Return `function` compiled for `arguments`, with its large leaves bound as device arrays."""
    record_backend_use()
    leaves, structure = jax.tree.flatten(function)
    large_leaves = {index: leaf for index, leaf in enumerate(leaves) if getattr(leaf, "size", 0) >= _MIN_ARGUMENT_SIZE}

    def evaluate_function(traced_leaves: dict[int, Any], *traced_arguments: Any) -> Any:
        merged_leaves = [traced_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, merged_leaves)(*traced_arguments)

    # With its unused arguments dropped, a program's text, which is its cache key, would not identify them.
    traced = jax.jit(evaluate_function, keep_unused=True).trace(large_leaves, *arguments)
    with jax.ensure_compile_time_eval():  # in case the caller is being traced
        return partial(load_or_compile(traced, options), jax.device_put(large_leaves))


@contextmanager
def _embed_constants() -> Iterator[None]:
    """Keep constants in the program. JAX 0.12 would pass them as arguments, which makes a call 1.5 times slower."""
    if _EMBEDDING_OPTION not in jax.config.values:
        yield
        return
    previous_limit = jax.config.values[_EMBEDDING_OPTION]
    jax.config.update(_EMBEDDING_OPTION, -1)
    try:
        yield
    finally:
        jax.config.update(_EMBEDDING_OPTION, previous_limit)
