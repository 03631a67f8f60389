"""Training at the size of Hahn et al. 2023, on mocks with a known error, and the cost of a call of `FlowPosterior`.

taskset -c 1 python benchmarks/sbi_speed.py [--trials 30]
"""

import resource
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import jax
import numpy as np

from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.summary_tables import ColumnRange, TableSchema
from heft_likelihoods.sbi.flows.training import train_ensemble
from heft_likelihoods.sbi.flows.training_set import Prior, TrainingSet
from heft_likelihoods.sbi.validation.calibration import compute_estimates, format_calibration_report

COSMOLOGY_NAMES = ["omegam", "omegab", "h", "ns", "sigma8"]
NAMES = [*COSMOLOGY_NAMES, *(f"hod{i}" for i in range(9))]
ERROR = 0.05  # of each parameter, whose prior is uniform on [0, 1]


def draw_mocks(cosmology_count, hod_count, response, rng):
    """Return summaries that are linear in the parameters, with unit noise of which a simulation's HODs share half."""
    cosmologies = rng.random((cosmology_count, 5)).repeat(hod_count, axis=0)
    theta = np.hstack([cosmologies, rng.random((cosmology_count * hod_count, 9))])
    x = rng.standard_normal((cosmology_count, hod_count, response.shape[1]), np.float32)
    x += rng.standard_normal((cosmology_count, 1, response.shape[1]), np.float32)
    x = x.reshape(len(theta), -1) / np.float32(np.sqrt(2))
    x += (theta - 0.5).astype(np.float32) @ response
    priors = dict.fromkeys(NAMES, Prior(0.0, 1.0))
    groups = np.arange(cosmology_count).repeat(hod_count)
    return TrainingSet(dict(zip(NAMES, theta.T, strict=True)), {"Q0": x}, groups, priors)


def measure_call_times(directory, names):
    """Return the CPU seconds per call of Cobaya's `loglike`, and of the likelihood within it, each at a new point."""
    options = {"flows": str(directory / "flows.npz"), "observation": str(directory / "observed.npz")}
    params = {name: {"prior": {"min": 0, "max": 1}} for name in names}
    model = open_model({"likelihood": {"heft_likelihoods.FlowPosterior": options}, "params": params})
    points, times = np.random.default_rng(0).uniform(0.4, 0.6, (300, len(names))), []
    for function in model.loglike, next(iter(model.likelihood.values())).marginal:
        function(points[0])
        start = time.process_time()
        for point in points:
            function(point)
        times.append((time.process_time() - start) / len(points))
    return times


@click.command()
@click.option("--cosmologies", default=2000)
@click.option("--columns", default=10_052)
@click.option("--trials", default=3)
def main(cosmologies, columns, trials):
    rng = np.random.default_rng(0)
    response = (np.linalg.qr(rng.normal(size=(columns, len(NAMES))))[0].T / ERROR).astype(np.float32)
    training, test = draw_mocks(cosmologies, 10, response, rng), draw_mocks(1000, 1, response, rng)
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    ensemble = train_ensemble(training, SearchOptions(trials))
    print(
        f"{len(training)} x {columns}, {trials} trials in each stage, on {jax.default_backend()}: "
        f"{time.process_time() - cpu_start:.0f} s of CPU, {time.perf_counter() - wall_start:.0f} s of wall time, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
    )
    report = format_calibration_report(compute_estimates(ensemble, test))
    print(f"On new mocks, whose likelihood has a width of {ERROR}:\n{report}")
    with tempfile.TemporaryDirectory() as directory:
        schema = TableSchema({}, {"Q0": [ColumnRange("Q0", columns, 0, columns)]}, None, {})
        replace(ensemble, schema=schema).save(Path(directory, "flows.npz"))
        np.savez(Path(directory, "observed.npz"), Q0=rng.normal(size=columns))
        for names in COSMOLOGY_NAMES, NAMES, ["omegam", "sigma8"], [*COSMOLOGY_NAMES, "hod0"]:
            cobaya_time, marginal_time = measure_call_times(Path(directory), names)
            print(
                f"FlowPosterior of {len(names)} parameters: {1e3 * marginal_time:.2f} ms; "
                f"{1e3 * cobaya_time:.2f} ms through Cobaya"
            )


if __name__ == "__main__":
    main()
