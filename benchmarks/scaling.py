"""Measure how the likelihood's cost scales with tracers, band powers, n(z) samples and multipoles.

python benchmarks/scaling.py [-o docs/figures/scaling.png] [CURVE ...]
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import matplotlib.pyplot as plt
import numpy as np
from timing import create_workspace, get_likelihood_options, measure_command, measure_startup, write_run

from heft_likelihoods.data.reader import read_dataset
from heft_likelihoods.data.sacc.writer import write_sacc


def build_forecast_config(tracer_count=10, band_count=20, sample_count=200, max_ell=2000, has_shifts=False):
    """Build a 3×2pt forecast with equal numbers of lens and source bins, HEFT bias and default astrophysics."""
    parent_nz, bin_count = {"smail": {"z0": 0.26, "alpha": 0.94}, "zmax": 3.5}, tracer_count // 2
    lens = {
        "kind": "galaxies",
        "per_arcmin2": 18,
        "bins": {"count": bin_count, "min": 0.2, "max": 1.2, "sigma_z": 0.03},
    }
    source = {"kind": "shear", "per_arcmin2": 10, "sigma_e": 0.26, "bins": {"count": bin_count, "sigma_z": 0.05}}
    tracers = {
        name: tracer | {"nz": parent_nz, "samples": sample_count} for name, tracer in {"g": lens, "s": source}.items()
    }
    spacing = "log" if band_count <= 50 else "linear"
    data = {
        "f_sky": 0.4,
        "bands": {"min": 20, "max": max_ell, "count": band_count, "spacing": spacing},
        "tracers": tracers,
    }
    params = {"omch2": {"prior": {"min": 0.11, "max": 0.13}}, "As": 2.1e-9, "H0": 67.4, "ombh2": 0.0224, "ns": 0.965}
    if has_shifts:
        params |= {
            f"dz_{name}{i}": {"prior": {"min": -0.01, "max": 0.01}} for name in tracers for i in range(bin_count)
        }
    options = {"data": {"survey": data}, "projection": "limber", "extrapolate": True}
    return {
        "theory": {"heft_likelihoods.HEFT": None},
        "likelihood": {"heft_likelihoods.AngularSpectra": options},
        "params": params,
    }


def use_dense_covariance(info, directory):
    """Point `info` at a synthetic SACC file with a dense covariance."""
    measure_command("heft", "predict", write_run(directory / "run.yaml", info), "-o", directory / "data.sacc")
    data = read_dataset(str(directory / "data.sacc"), {})
    errors = np.sqrt(np.diag(data.covariance))
    write_sacc(replace(data, covariance=data.covariance + 1e-3 * np.outer(errors, errors)), directory / "data.sacc")
    get_likelihood_options(info)["data"] = str(directory / "data.sacc")
    return info


class Curve(NamedTuple):
    label: str
    values: tuple[int, ...]
    build_config: Callable  # of one value and a working directory


BAND_COUNTS = (2, 6, 20, 70, 220)
CURVES = {
    "tracers": Curve("tracers", (2, 4, 10, 20, 30), lambda count, _: build_forecast_config(tracer_count=count)),
    "bands": Curve(
        "band powers, Gaussian covariance", BAND_COUNTS, lambda count, _: build_forecast_config(band_count=count)
    ),
    "dense": Curve(
        "band powers, dense covariance",
        BAND_COUNTS,
        lambda count, directory: use_dense_covariance(build_forecast_config(band_count=count), directory),
    ),
    "samples": Curve(
        "samples of each n(z), shifts free",
        (20, 200, 3000),
        lambda count, _: build_forecast_config(sample_count=count, has_shifts=True),
    ),
    "ell": Curve("highest ℓ", (500, 2000, 10000), lambda ell, _: build_forecast_config(max_ell=ell)),
}


def plot_curves(results, path):
    figure, axes = plt.subplots(
        3, len(results), figsize=(2.6 * len(results), 6), sharex="col", sharey="row", squeeze=False
    )
    for column, (name, (x, runs)) in zip(axes.T, results.items(), strict=True):
        cold_seconds, warm_seconds, gigabytes, step_ms, _ = np.transpose(runs)
        column[0].loglog(x, step_ms, "o-")
        column[1].loglog(x, cold_seconds, "o-", label="first start")
        column[1].loglog(x, warm_seconds, "s--", label="second start")
        column[2].loglog(x, gigabytes, "o-")
        column[2].set_xlabel(CURVES[name].label)
        column[2].set_xticks(x, map(str, x))
    for row, label in zip(axes, ("step, ms", "to the first value, s", "memory, GB"), strict=True):
        row[0].set_ylabel(label)
        row[0].yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
        row[0].yaxis.set_major_formatter("{x:g}")
        row[0].yaxis.set_minor_formatter("")
        for panel in row:
            panel.grid(alpha=0.3)
            panel.xaxis.set_minor_formatter("")
    axes[1, 0].legend()
    figure.tight_layout()
    figure.savefig(path, dpi=90)


@click.command()
@click.argument("curves", nargs=-1, type=click.Choice(list(CURVES)))
@click.option("-o", "--output", type=Path, help="Path of the output plot.")
def main(curves, output):
    print("| Varied | Value | Points | Step, ms | First start, s | Second start, s | Memory, GB |\n" + "|---" * 7 + "|")
    results = {}
    for name in curves or CURVES:
        curve = CURVES[name]
        runs = []
        for value in curve.values:
            with create_workspace() as directory:
                startup = measure_startup(curve.build_config(value, directory))
            runs.append(startup)
            cells = f"{startup.step_ms:.2f} | {startup.cold_seconds:.1f} | {startup.warm_seconds:.1f}"
            print(
                f"| {curve.label} | {value} | {startup.point_count} | {cells} | {startup.gigabytes:.2f} |", flush=True
            )
        results[name] = [startup.point_count for startup in runs] if curve.values is BAND_COUNTS else curve.values, runs
    if output:
        plot_curves(results, output)


if __name__ == "__main__":
    main()
