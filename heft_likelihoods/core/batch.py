"""Resumable batches of independent jobs, on any `concurrent.futures` executor."""

import hashlib
import json
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tqdm import tqdm

from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.core.mpi_launcher import validate_mpi_launch

Item = Mapping[str, Any]
Result = dict[str, NDArray]

_FORMAT_VERSION = 1
_MAX_FAILURE_FRACTION = 0.05
_log = logging.getLogger(__name__)

PROCESS_CPU_VARIABLES = ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")
JOB_CPU_VARIABLES = ("SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN", "NSLOTS", "LSB_DJOB_NUMPROC")  # Slurm, PBS, SGE, LSF


@dataclass(frozen=True)
class Batch:
    """The results and error messages of a batch, keyed by item index in ascending order."""

    results: dict[int, Result]
    failures: dict[int, str]

    def get_validated_results(self) -> dict[int, Result]:
        """Return `results`. Raise `InputError` if so many items failed that a fit would not cover their range."""
        item_count = len(self.results) + len(self.failures)
        if len(self.failures) > _MAX_FAILURE_FRACTION * item_count:
            raise InputError(
                f"{len(self.failures)} of {item_count} cosmologies failed, the first with "
                f"{next(iter(self.failures.values())).rstrip('.')}. Narrow the parameter bounds to exclude them."
            )
        return self.results


def get_cpu_count(process_count: int = 1) -> int:
    """Return the number of CPUs that this process may use, which is at least 1.

    Args:
        process_count: The number of processes that share the CPU affinity, the cgroup quota and `JOB_CPU_VARIABLES`.
            `PROCESS_CPU_VARIABLES` apply to each of them.
    """
    import joblib  # which sets an environment variable, so importing this package must not import it

    shared_count = min([joblib.cpu_count(), *_read_cpu_limits(JOB_CPU_VARIABLES)])
    return min([max(1, shared_count // process_count), *_read_cpu_limits(PROCESS_CPU_VARIABLES)])


def _read_cpu_limits(names: Sequence[str]) -> list[int]:
    """Return the positive integers among the environment variables `names`; of an OpenMP list, the first."""
    values = [os.environ.get(name, "").partition(",")[0].strip() for name in names]
    return [int(value) for value in values if value.isdecimal() and int(value) > 0]


@contextmanager
def open_executor(worker_count: int | None = None, mpi: bool = False) -> Iterator[Executor]:
    """Yield `worker_count` single-threaded processes (default: `get_cpu_count`), or with `mpi` the MPI ranks.

    Only rank 0 enters the block. The other ranks execute its jobs, and exit at the end of the block.
    """
    if not mpi:
        worker_count = worker_count or get_cpu_count()  # before `_limit_thread_count` sets OMP_NUM_THREADS
        # JAX's threads make forking unsafe.
        with _limit_thread_count(), ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
            yield pool
        return
    validate_mpi_launch()
    with _limit_thread_count(), import_optional("mpi4py.futures", "mpi").MPICommExecutor() as mpi_executor:
        if mpi_executor is not None:
            yield mpi_executor
    if mpi_executor is None:
        raise SystemExit(0)


def run_batch(
    job: Callable[[Item], Result],
    items: Sequence[Item],
    name: str,
    cache_directory: str | Path | None = None,
    executor: Executor | None = None,
) -> Batch:
    """Apply `job` to each of `items`. A job that raises is logged, and retried by the next call.

    Args:
        job: A picklable function of one item.
        items: JSON-serialisable mappings.
        name: The batch's name. With an item it forms the cache key, so the two must determine the result.
        cache_directory: The directory in which each result is stored on completion; None disables caching.
        executor: The executor of the jobs; by default `open_executor()`.

    Raises:
        InputError: If a worker process terminates, or all jobs fail.
    """
    paths = {}
    if cache_directory is not None:
        paths = {i: build_cache_path(cache_directory, name, item) for i, item in enumerate(items)}
    results = {i: load_result(path, name, _FORMAT_VERSION)[0] for i, path in paths.items() if path.exists()}
    failures = {}
    with open_executor() if executor is None else nullcontext(executor) as pool:
        indices_by_future = {pool.submit(job, item): i for i, item in enumerate(items) if i not in results}
        try:
            for future in tqdm(as_completed(indices_by_future), name, len(items), initial=len(results), disable=None):
                i = indices_by_future[future]
                error = future.exception()
                if isinstance(error, BrokenExecutor):
                    raise InputError(
                        f"A worker process terminated after {len(results)} of {len(items)} jobs of {name!r}, possibly "
                        "out of memory. Run again, with fewer workers, to resume."
                    )
                if error is not None:
                    failures[i] = " ".join(f"{type(error).__name__}: {error}".split())
                    _log.warning("%s failed for %s: %s", name, dict(items[i]), failures[i])
                    continue
                results[i] = future.result()
                if paths:
                    save_result(paths[i], name, _FORMAT_VERSION, results[i], {"item": dict(items[i])})
        finally:
            for future in indices_by_future:
                future.cancel()
    if failures and not results:
        raise InputError(f"All {len(items)} jobs of {name!r} failed, the first with {failures[min(failures)]}")
    return Batch(dict(sorted(results.items())), dict(sorted(failures.items())))


def build_cache_path(cache_directory: str | Path, name: str, item: Item) -> Path:
    """Return the path of the cached result of `item` in the batch `name`."""
    digest = hashlib.sha256(json.dumps(dict(item), sort_keys=True).encode()).hexdigest()
    return Path(cache_directory, name, f"{digest[:24]}.npz")


@contextmanager
def _limit_thread_count() -> Iterator[None]:
    """Limit CLASS and the BLAS of new processes to one thread inside the block, unless OMP_NUM_THREADS is set."""
    is_user_set = "OMP_NUM_THREADS" in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        yield
    finally:
        if not is_user_set:
            del os.environ["OMP_NUM_THREADS"]
