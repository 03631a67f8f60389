"""Shared code of the speed benchmarks: timers, subprocess measurement and run configurations."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from cobaya.yaml import yaml_load_file

import yaml

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("HEFT_DATA", ROOT.parent / "shared" / "data"))
_PUBLIC_DATA_DIRECTORIES = {"DESILRGxPlanck": "desi_lrg_planck", "DESY1Shear": "desy1_shear"}
# A small intermediate process, since a child's peak memory starts at its parent's.
_MEASURE_PROGRAM = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024e-9)
"""
_FIRST_VALUE_PROGRAM = """
import sys, time
from cobaya import get_model
model = get_model(sys.argv[1], debug=40)
point = dict(zip(model.prior.params, model.prior.reference(random_state=0)))
assert model.loglike(point, return_derived=False) > -1e300
print(time.time())
times = []
while len(times) < 9 or sum(times) < 0.5:
    start = time.perf_counter()
    model.loglike(point, cached=False)
    times.append(time.perf_counter() - start)
print(1e3 * sorted(times)[len(times) // 2])
print(sum(len(component.term.data.values) for component in model.likelihood.values()))
"""


_MIN_CALL_COUNT = 5
_TIME_SLICE_SECONDS = 0.05


class Reference(NamedTuple):
    """Another code's result for the same work, in the same unit."""

    name: str
    value: float


class Row(NamedTuple):
    """A row of the speed table, with optional targets."""

    label: str
    value: float
    unit: str
    max_value: float | None = None
    min_value: float | None = None
    reference: Reference | None = None
    min_speedup: float | None = None  # over `reference`

    def format_value(self, value):
        digits = f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"
        return f"{digits}{'' if self.unit in '×' else ' '}{self.unit}"

    def __str__(self):
        targets, reference_cells = [], ["", ""]
        if self.max_value:
            targets.append((f"≤ {self.max_value:g}", self.value <= self.max_value))
        if self.min_value:
            targets.append((f"≥ {self.min_value:,g}", self.value >= self.min_value))
        if self.reference:
            speedup = self.reference.value / self.value
            reference_cells = [
                f"{self.reference.name}: {self.format_value(self.reference.value)}",
                f"{speedup:.{0 if speedup >= 10 else 1}f}×",
            ]
            if self.min_speedup:
                targets.append((f"≥ {self.min_speedup:g}×", speedup >= self.min_speedup))
        status = ", ".join(text if is_met else f"{text}: **missed**" for text, is_met in targets)
        return "| " + " | ".join([self.label, self.format_value(self.value), *reference_cells, status]) + " |"


class CommandUsage(NamedTuple):
    seconds: float  # wall time
    gigabytes: float  # peak memory
    output: str


class StartupCost(NamedTuple):
    cold_seconds: float  # to the first value, with an empty compilation cache
    warm_seconds: float  # the same with a populated cache
    gigabytes: float
    step_ms: float
    point_count: int


def measure_median_ms(*calls, min_seconds=1.0):
    """Measure the median time of each `call(step)` in ms, after a warm-up. Calls are interleaved to cancel drift."""
    times, step = [[] for _ in calls], 0
    for call in calls:
        call(step)
    while len(times[0]) < _MIN_CALL_COUNT or max(map(sum, times)) < min_seconds:
        for call, durations in zip(calls, times, strict=True):
            slice_start = time.perf_counter()
            while True:
                start = time.perf_counter()
                call(step := step + 1)
                durations.append(time.perf_counter() - start)
                if time.perf_counter() > slice_start + _TIME_SLICE_SECONDS:
                    break
    return [1e3 * np.median(durations) for durations in times]


def measure_seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextmanager
def create_workspace():
    """Yield an empty directory, and use an empty compilation cache in this process and its subprocesses."""
    with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, HEFT_CACHE=f"{directory}/cache"):
        yield Path(directory)


def measure_command(*command, core_count=1, cwd=None):
    """Run `command` on `core_count` cores, and return its wall time, peak memory and output."""
    cpu_list = ",".join(map(str, sorted(os.sched_getaffinity(0))[-core_count:]))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    arguments = ["taskset", "-c", cpu_list, sys.executable, "-S", "-c", _MEASURE_PROGRAM, *map(str, command)]
    process = subprocess.run(
        arguments, cwd=cwd, env=os.environ | {"PATH": path}, capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{process.stdout}{process.stderr}")
    *output, usage_line = process.stdout.splitlines()
    wall_seconds, gigabytes = map(float, usage_line.split())
    return CommandUsage(seconds=wall_seconds, gigabytes=gigabytes, output="\n".join(output))


def measure_startup(info):
    """Measure a cold and then a warm start of a run, to its first likelihood value through Cobaya, on one core."""
    with create_workspace() as directory:
        write_run(directory / "run.yaml", info)
        start_times, runs = [], []
        for _ in range(2):
            start_times.append(time.time())
            runs.append(measure_command("python", "-c", _FIRST_VALUE_PROGRAM, directory / "run.yaml"))
    first_value_times, step_times, point_counts = np.array([run.output.split()[-3:] for run in runs], dtype=float).T
    cold_seconds, warm_seconds = first_value_times - start_times
    return StartupCost(cold_seconds, warm_seconds, runs[0].gigabytes, step_times.min(), int(point_counts[0]))


def write_run(path, info):
    path.write_text(yaml.safe_dump(json.loads(json.dumps(info)), sort_keys=False))
    return path


def load_example(name, **options):
    """Load a run from yaml/ with local data paths, and override its likelihood's `options`."""
    info = yaml_load_file(str(ROOT / "yaml" / f"{name}.yaml"))
    ((key, block),) = info["likelihood"].items()
    directory = _PUBLIC_DATA_DIRECTORIES.get(key.rpartition(".")[2])
    info["likelihood"][key] = (block or {}) | ({"path": str(DATA / directory)} if directory else {}) | options
    return {block: info[block] for block in ("theory", "likelihood", "params", "sampler")}


def get_likelihood_options(info):
    return next(iter(info["likelihood"].values()))
