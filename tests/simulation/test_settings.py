import re

import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.settings import Settings, compute_max_concurrent_runs


def test_memory_error_suggests_largest_mesh():
    with pytest.raises(InputError, match=r"1024³ particles on a 2048³ mesh need \d+ GB, and 16 GB") as exception_info:
        compute_max_concurrent_runs(Settings(particles=1024), limit=16e9)
    particles, mesh = map(int, re.findall(r"--\w+ (\d+)", str(exception_info.value)))
    assert compute_max_concurrent_runs(Settings(particles=particles, mesh=mesh), limit=16e9) == 1
    assert Settings(particles=particles + 8).memory > 16e9


def test_memory_error_suggests_lower_cutoff():
    with pytest.raises(InputError, match="--filter") as exception_info:
        compute_max_concurrent_runs(Settings(box=4000, particles=128), limit=16e9)
    particles, mesh, cutoff = re.findall(r"--\w+ (\d+\.?\d+)", str(exception_info.value))
    assert compute_max_concurrent_runs(Settings(4000, int(particles), mesh=int(mesh), cutoff=float(cutoff)), limit=16e9)


def test_memory_error_suggests_worker_count():
    with pytest.raises(InputError, match="Use --workers 2"):
        compute_max_concurrent_runs(Settings(), 8, limit=2.5 * Settings().memory)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"z": (13,)}, "z = 13 must lie between 0 and 12"),
        ({"z": (float("nan"),)}, "z = nan"),
        ({"box": -1}, "box = -1"),
        ({"order": 4}, "order = 4"),
        ({"steps": 0}, "steps = 0"),
        ({"mesh": 384}, "multiple"),
        ({"cutoff": 0.02}, "fewer than two shells"),
    ],
)
def test_invalid_settings_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        Settings(**options)
