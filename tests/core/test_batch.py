import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from heft_likelihoods.core.batch import (
    JOB_CPU_VARIABLES,
    PROCESS_CPU_VARIABLES,
    get_cpu_count,
    open_executor,
    run_batch,
)
from heft_likelihoods.core.errors import InputError

ITEMS = [{"x": x} for x in (4.0, 0.0, 2.0, 5.0)]


def compute_inverse(item):
    return {"y": np.array(1 / item["x"])}


def test_failure_is_logged_and_results_stay_ordered(caplog):
    batch = run_batch(compute_inverse, ITEMS, "inverse", executor=ThreadPoolExecutor(3))
    assert [(i, result["y"]) for i, result in batch.results.items()] == [(0, 0.25), (2, 0.5), (3, 0.2)]
    assert list(batch.failures) == [1]
    assert "{'x': 0.0}: ZeroDivisionError" in caplog.text


def test_resume_runs_only_missing_items(tmp_path):
    run_batch(compute_inverse, ITEMS[:3], "inverse", tmp_path, ThreadPoolExecutor(1))
    submitted_items = []

    def record_item(item):
        submitted_items.append(item)
        return compute_inverse(item)

    batch = run_batch(record_item, ITEMS[::-1], "inverse", tmp_path, ThreadPoolExecutor(1))
    assert submitted_items == [{"x": 5.0}, {"x": 0.0}]
    assert {i: result["y"] for i, result in batch.results.items()} == {0: 0.2, 1: 0.5, 3: 0.25}


def test_killed_process_keeps_completed_results(tmp_path):
    script = (
        "import os, pathlib, sys, time, concurrent.futures as futures\n"
        "from heft_likelihoods.core.batch import run_batch\n"
        "def run_job(item):\n"
        "    while item['x'] == 2:\n"
        "        if len(list(pathlib.Path(sys.argv[1]).glob('inverse/*.npz'))): os._exit(9)\n"
        "        time.sleep(0.01)\n"
        "    return {'y': 1 / item['x']}\n"
        "run_batch(run_job, [{'x': 4.0}, {'x': 2.0}], 'inverse', sys.argv[1], futures.ThreadPoolExecutor(1))\n"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], timeout=60).returncode == 9
    batch = run_batch(lambda item: {"y": np.array(-1)}, ITEMS[::2], "inverse", tmp_path, ThreadPoolExecutor(1))
    assert [result["y"] for result in batch.results.values()] == [0.25, -1]


def test_cache_is_keyed_by_batch_name(tmp_path):
    run_batch(compute_inverse, ITEMS, "inverse", tmp_path, ThreadPoolExecutor(1))
    assert run_batch(dict, ITEMS, "copy", tmp_path).results == dict(enumerate(ITEMS))


def test_batch_without_results_raises():
    with pytest.raises(InputError, match="All 1 jobs of 'inverse' failed, the first with ZeroDivisionError"):
        run_batch(compute_inverse, ITEMS[1:2], "inverse", executor=ThreadPoolExecutor(1))


def test_failure_fraction_limit():
    batch = run_batch(compute_inverse, [{"x": x} for x in range(20)], "inverse", executor=ThreadPoolExecutor(1))
    assert len(batch.get_validated_results()) == 19
    with pytest.raises(InputError, match="1 of 4 cosmologies failed, the first with ZeroDivisionError"):
        run_batch(compute_inverse, ITEMS, "inverse", executor=ThreadPoolExecutor(1)).get_validated_results()


def test_terminated_worker_aborts_batch():
    with pytest.raises(InputError, match="A worker process terminated after 0 of 1 jobs"), open_executor(1) as executor:
        executor.submit(os._exit, 9)
        run_batch(dict, ITEMS[:1], "copy", executor=executor)


def test_workers_are_single_threaded_and_environment_is_restored(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with open_executor(1) as executor:
        assert executor.submit(os.getenv, "OMP_NUM_THREADS").result() == "1"
    assert "OMP_NUM_THREADS" not in os.environ


@pytest.fixture
def sixteen_cpus(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 16)
    for name in (*JOB_CPU_VARIABLES, *PROCESS_CPU_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environment", "process_count", "expected"),
    [
        ({}, 1, 16),
        ({}, 4, 4),
        ({}, 32, 1),
        ({"OMP_NUM_THREADS": "1"}, 1, 1),
        ({"OMP_NUM_THREADS": "3,2"}, 4, 3),
        ({"OMP_NUM_THREADS": "99"}, 1, 16),
        ({"OMP_NUM_THREADS": "", "NCPUS": "0"}, 1, 16),
        ({"SLURM_CPUS_PER_TASK": "2", "SLURM_CPUS_ON_NODE": "8"}, 2, 2),
        ({"NSLOTS": "6"}, 2, 3),
    ],
)
def test_cpu_count_respects_affinity_and_job_limits(sixteen_cpus, monkeypatch, environment, process_count, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert get_cpu_count(process_count) == expected


def test_default_worker_count_is_the_job_limit(sixteen_cpus, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    with open_executor() as executor:
        assert executor._max_workers == 3
