"""CPU seconds of the forward model: taskset -c 0 python benchmarks/mock_cost.py [boxes] [survey]

`boxes` is yaml/sbi/boxes.yaml. `survey` has the size of SimBIG: a million synthetic halos in a Rockstar file of
1 Gpc/h, 100,000 circular vetoes, 4 million randoms and 10,052 triangles.
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from heft_likelihoods.sbi.mocks.forward_model import load_halos, make_mocks
from heft_likelihoods.sbi.mocks.jobs import build_mock_specs
from heft_likelihoods.sbi.mocks.options import MockSettings, read_mock_settings
from heft_likelihoods.simulation.galaxies.footprint import Footprint

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))


@contextmanager
def report_cost(label):
    start = time.process_time()
    yield
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{label}: {time.process_time() - start:.1f} s; peak memory {memory:.1f} GB", flush=True)


def time_stages(settings: MockSettings, simulation_count):
    """Time the first `simulation_count` simulations of the training set. The first includes compilation."""
    spec = build_mock_specs(settings)["training"]
    for item in spec.items[:simulation_count]:
        with report_cost("halos"):
            halos = load_halos(item["halos"], "cache")
        with report_cost(f"{len(item['hods'])} HODs in {len(halos)} halos"), ThreadPoolExecutor(1) as executor:
            mocks = make_mocks(settings, replace(spec, items=[item]), "cache", executor)
        print(f"  {mocks.summaries['Q0'].shape[1]} triangles, median density {np.median(mocks.summaries['nbar']):.2g}")


def time_boxes():
    time_stages(read_mock_settings(ROOT / "yaml" / "sbi" / "boxes.yaml"), 2)


def time_survey():
    from synthetic_halos import QUIJOTE, build_epoch, format_rockstar_catalogue, sample_halos

    rng, sky_ranges = np.random.default_rng(0), {"ra": (-25, 28), "dec": (-6, 30)}
    halos = replace(sample_halos(build_epoch(1000.0), 10**6), mass=2.7e12 * (1 + rng.pareto(1.3, 10**6)).clip(max=1000))
    Path("0.list").write_text(format_rockstar_catalogue(halos))
    veto_circles = np.transpose([*Footprint(**sky_ranges).sample_directions(100_000, rng), np.full(100_000, 92)])
    np.savetxt("stars.txt", veto_circles)
    hod = {"logMmin": 13.0, "sigma_logM": 0.4, "logM0": 13.3, "logM1": 14.1, "alpha": 0.8}
    training = {"rockstar": "{}.list", "simulations": 1, "hods": 2, "params": QUIJOTE | hod}
    selection = sky_ranges | {"z": (0.45, 0.6), "veto": ["stars.txt"]}
    settings = MockSettings(training=training, survey=selection, bispectrum={"box": 1800, "kmax": 0.5, "grid": 360})
    time_stages(settings, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in sys.argv[1:] or ["boxes", "survey"]:
            {"boxes": time_boxes, "survey": time_survey}[name]()
