"""Simulation settings, and estimates of the memory that they require."""

import os
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from heft_likelihoods.core.batch import get_cpu_count
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.control_variates import Surrogate
from heft_likelihoods.simulation.growth import MAX_START_REDSHIFT
from heft_likelihoods.simulation.weights import DEFAULT_CUTOFF, compute_field_mesh_size

TRAINING_REDSHIFTS = (0.0, 0.25, 0.5, 0.8, 1.15, 1.6, 2.2, 3.0)

_GB = 1e9
_USABLE_MEMORY_FRACTION = 0.9
_CONVERGED_NYQUIST_FRACTION = 3 / 8
_PARTICLE_STEP = 8  # granularity of the suggested --particles
# Peak memory in bytes, as measured by benchmarks/speed.py.
_BASE_BYTES = 0.7 * _GB
_FORCE_BYTES_PER_CELL, _FORCE_BYTES_PER_PARTICLE = 16, 60
_MEASUREMENT_BYTES_PER_CELL, _MEASUREMENT_BYTES_PER_PARTICLE = 60, 135


@dataclass(frozen=True)
class Settings:
    """All inputs of a simulation except the cosmology and the seed."""

    box: float = 500.0  # Mpc/h
    particles: int = 256  # per dimension
    z: tuple[float, ...] = TRAINING_REDSHIFTS
    mesh: int | None = None  # force mesh cells per dimension; by default twice `particles`
    steps: int = 12
    order: int = 3  # LPT order of the initial conditions
    z_start: float = 12.0
    fixed: bool = True  # every mode has exactly its expected amplitude
    paired: bool = True  # average with a second run, whose linear field has the opposite sign
    cutoff: float = DEFAULT_CUTOFF  # of the filter on the linear field, h/Mpc
    control_variates: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "z", tuple(sorted(set(np.ravel(self.z).astype(float).tolist()))))
        _validate_range("box", self.box, 10, 20_000)
        _validate_range("particles", self.particles, 8, 100_000)
        _validate_range("mesh", self.force_mesh, self.particles, 200_000)
        _validate_range("steps", self.steps, 1, 10_000)
        _validate_range("order", self.order, 1, 3)
        _validate_range("z_start", self.z_start, 1, MAX_START_REDSHIFT)
        _validate_range("filter cutoff", self.cutoff, 0.01, 10)
        _validate_range("redshift count", len(self.z), 1, 1000)
        for z in self.z:
            _validate_range("z", z, 0, self.z_start)
        if self.force_mesh % self.particles:
            raise InputError(
                f"mesh = {self.mesh} is incommensurate with the lattice of particles = {self.particles}. "
                f"Use a multiple of {self.particles}, such as {2 * self.particles}."
            )
        Surrogate(self.box, self.particles, self.cutoff)  # validates the shell count

    @property
    def force_mesh(self) -> int:
        """Cells per dimension of the force mesh."""
        return 2 * self.particles if self.mesh is None else self.mesh

    @property
    def field_mesh(self) -> int:
        """Nodes per dimension of the linear field. It exceeds `particles` if the filter requires a finer mesh."""
        return compute_field_mesh_size(self.box, self.particles, self.cutoff)

    @property
    def converged_kmax(self) -> float:
        """The k up to which P_cb,cb is accurate to about 2%: 0.6 h/Mpc by default."""
        return _CONVERGED_NYQUIST_FRACTION * np.pi / self.box * min(self.particles, self.force_mesh / 2)

    @property
    def memory(self) -> float:
        """Estimated peak memory of one run, in bytes."""
        return _estimate_memory(self.particles, self.force_mesh, self.field_mesh)


def get_memory_limit() -> float:
    """Return the accelerator's memory in bytes, or else the minimum of the physical memory and the cgroup limits."""
    if limit := (jax.devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    cgroup_file = Path("/proc/self/cgroup")
    process_cgroup = Path(cgroup_file.read_text().rpartition(":")[2].strip() if cgroup_file.exists() else "/")
    for cgroup in process_cgroup, *process_cgroup.parents:
        if (path := Path(f"/sys/fs/cgroup{cgroup}/memory.max")).exists() and path.read_text().strip() != "max":
            limits.append(int(path.read_text()))
    return min(limits)


def get_usable_memory() -> float:
    """Return the number of bytes that a computation may allocate."""
    return _USABLE_MEMORY_FRACTION * get_memory_limit()


def compute_max_concurrent_runs(settings: Settings, required_count: int = 1, limit: float | None = None) -> int:
    """Compute how many runs fit in memory concurrently.

    Args:
        settings: Settings of each run.
        required_count: Minimum acceptable number of concurrent runs.
        limit: Available bytes. The default is `get_usable_memory()`.

    Raises:
        InputError: Fewer than `required_count` runs fit. The message gives options that would fit.
    """
    limit = get_usable_memory() if limit is None else limit
    if (run_count := int(limit // settings.memory)) >= required_count:
        return run_count
    required_text = (
        f"{settings.particles}³ particles on a {settings.force_mesh}³ mesh need {settings.memory / _GB:.3g} GB"
    )
    available_text = f"and {limit / _GB:.3g} GB can be used"
    if run_count:
        raise InputError(
            f"{required_text} for each of {required_count} workers, {available_text}. Use --workers {run_count}."
        )
    raise InputError(f"{required_text}, {available_text}. {_format_memory_hint(settings, limit)}")


def get_default_worker_count(settings: Settings) -> int:
    """Return the number of processors, limited to the number of runs that fit in memory."""
    return min(compute_max_concurrent_runs(settings), get_processor_count())


def get_processor_count() -> int:
    """Return the number of CPU cores, or 1 if JAX's default backend is an accelerator."""
    return get_cpu_count() if jax.default_backend() == "cpu" else 1


def _validate_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{name} = {value:g} must lie between {low:g} and {high:g}.")


def _format_memory_hint(settings: Settings, limit: float) -> str:
    """Format the options of the largest run that fits in `limit` bytes."""
    mesh_ratio = settings.force_mesh // settings.particles
    sizes = range(_PARTICLE_STEP, settings.particles + 1, _PARTICLE_STEP)
    field_mesh_sizes = {size: compute_field_mesh_size(settings.box, size, settings.cutoff) for size in sizes}
    feasible_sizes = [
        size for size in sizes if _estimate_memory(size, mesh_ratio * size, field_mesh_sizes[size]) <= limit
    ]
    if feasible_sizes:
        return f"The largest that fits is --particles {feasible_sizes[-1]} --mesh {mesh_ratio * feasible_sizes[-1]}."
    # The mesh that resolves the filter exceeds the limit at any particle count, so lower the cutoff too.
    candidate_sizes = [*sizes, settings.particles]
    feasible_sizes = [size for size in candidate_sizes if _estimate_memory(size, mesh_ratio * size, size) <= limit]
    if feasible_sizes:
        cutoff = Surrogate(settings.box, feasible_sizes[-1], settings.cutoff).cutoff
        return (
            f"The filter requires a {settings.field_mesh}³ mesh in this box. The largest that fits is --particles "
            f"{feasible_sizes[-1]} --mesh {mesh_ratio * feasible_sizes[-1]} --filter {np.floor(100 * cutoff) / 100:g}."
        )
    return f"The minimum of {_PARTICLE_STEP}³ particles doesn't fit either."


def _estimate_memory(particles: int, force_mesh: int, field_mesh: int) -> float:
    force_bytes = _FORCE_BYTES_PER_CELL * force_mesh**3 + _FORCE_BYTES_PER_PARTICLE * particles**3
    measurement_bytes = _MEASUREMENT_BYTES_PER_PARTICLE * particles**3 + _MEASUREMENT_BYTES_PER_CELL * field_mesh**3
    return _BASE_BYTES + max(force_bytes, measurement_bytes)
