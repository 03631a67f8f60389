"""Reproduce the posterior table of Ruiz-Zapatero et al. 2023: n(z) fixed, marginalised analytically, and sampled.

    python benchmarks/desy1_table.py DATA_DIRECTORY

Chains are written to chains/photoz, and completed ones are reused. Contours are written to docs/figures/photoz.png.
The authors' code, LimberJack.jl, truncates its integrals at k = 7/Mpc. Each chain is also reweighted to that cutoff.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from cobaya import run
from cobaya.yaml import yaml_load_file
from getdist import loadMCSamples, plots
from matplotlib.lines import Line2D

from heft_likelihoods import load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.halofit import HalofitModel
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS

ROOT = Path(__file__).parents[1]
CHAIN_DIRECTORY = ROOT / "chains" / "photoz"
SOURCES = [f"src{index}" for index in range(4)]
SHIFT_ERRORS = dict(zip(SOURCES, (0.017, 0.017, 0.013, 0.015), strict=True))
METHODS = ("fixed", "analytic", "sampled")
COLOURS = ("0.6", "tab:blue", "tab:red")
KMAX, TAPER_WIDTH = 7, 0.2  # of LimberJack's truncation: in 1/Mpc, and in ln k


class Moments(NamedTuple):
    omegam_mean: float
    omegam_std: float
    s8_mean: float
    s8_std: float

    def __str__(self):
        return f"{self.omegam_mean:.3f} ± {self.omegam_std:.3f}; {self.s8_mean:.3f} ± {self.s8_std:.4f}"


# (data set, n(z) model) → the moments for each of METHODS.
PUBLISHED = {
    ("desy1_shear", "shifts"): [
        Moments(0.333, 0.055, 0.753, 0.015),
        Moments(0.300, 0.056, 0.756, 0.015),
        Moments(0.306, 0.055, 0.756, 0.015),
    ],
    ("desy1_shear", "amplitudes"): [
        Moments(0.333, 0.056, 0.753, 0.015),
        Moments(0.308, 0.055, 0.755, 0.015),
        Moments(0.312, 0.057, 0.755, 0.015),
    ],
    ("lsstlike_shear", "shifts"): [
        Moments(0.311, 0.011, 0.838, 0.002),
        Moments(0.317, 0.020, 0.838, 0.005),
        Moments(0.317, 0.020, 0.838, 0.006),
    ],
    ("lsstlike_shear", "amplitudes"): [
        Moments(0.311, 0.011, 0.838, 0.002),
        Moments(0.317, 0.020, 0.837, 0.006),
        Moments(0.317, 0.021, 0.837, 0.006),
    ],
}


def build_run_config(data_directory: Path, dataset_name: str, nz_model: str, method: str, work_directory: Path) -> dict:
    """Build the Cobaya configuration of one table row from the examples in yaml/."""
    info = yaml_load_file(str(ROOT / "yaml" / f"desy1_shear_{method}.yaml"))
    likelihood = info["likelihood"]["heft_likelihoods.DESY1Shear"]
    # The LSST-like data share the DES n(z) and their errors.
    merged_directory = work_directory / dataset_name
    merged_directory.mkdir(parents=True, exist_ok=True)
    for source in [*(data_directory / dataset_name).glob("wlwl_Nzs_40*"), data_directory / "desy1_shear" / "nz40"]:
        (merged_directory / source.name).unlink(missing_ok=True)
        (merged_directory / source.name).symlink_to(source.resolve())
    likelihood["path"] = str(merged_directory)
    if nz_model == "shifts" and method != "fixed":
        likelihood["marginalise"] = None
    if nz_model == "shifts" and method == "sampled":
        info["params"] |= {
            f"dz_{name}": {"prior": {"dist": "norm", "loc": 0, "scale": error}} for name, error in SHIFT_ERRORS.items()
        }
    return info


class TruncatedHalofit(HalofitModel):
    """Halofit truncated at `KMAX`, with the narrowest taper that the k grid resolves."""

    def compute_power_spectra(self, cosmology, z):
        spectrum_grid = super().compute_power_spectra(cosmology, z)
        taper = 1 - jnp.tanh(np.log(WAVENUMBERS / KMAX) / TAPER_WIDTH + jnp.log(cosmology.h) / TAPER_WIDTH)
        return replace(spectrum_grid, basis=spectrum_grid.basis * taper / 2)


def compute_truncated_weights(chain, info):
    """Compute the importance weights that convert `chain` to the posterior under `TruncatedHalofit`."""
    posterior = load_likelihood(info).posterior
    truncated = replace(posterior, model=TruncatedHalofit())
    compute_loglike = compile_function(lambda x: truncated.compute_loglikes(truncated.compute_params(x)).sum())
    points = np.transpose([chain[name] for name in posterior.names])
    log_ratio = np.array([compute_loglike(x) for x in points]) + chain["chi2"] / 2
    return chain.weights * np.exp(log_ratio - log_ratio.max())


def compute_moments(chain, weights):
    """Compute the weighted means and standard deviations of Ω_m and S8."""
    values = np.array([chain["omegam"], chain["S8"]])
    means = np.average(values, axis=1, weights=weights)
    stds = np.average((values - means[:, None]) ** 2, axis=1, weights=weights) ** 0.5
    return Moments(omegam_mean=means[0], omegam_std=stds[0], s8_mean=means[1], s8_std=stds[1])


def main(data_directory: Path) -> None:
    plotter = plots.get_subplot_plotter(subplot_size=3.5)
    plotter.make_figure(4, nx=2)
    print("| Data, model | Method | Result | Result to k = 7/Mpc | Published | CPU time, s | Effective samples of S8 |")
    print("|---" * 7 + "|")
    for panel_index, ((dataset_name, nz_model), rows) in enumerate(PUBLISHED.items()):
        title, chains = f"{'DES Y1' if dataset_name == 'desy1_shear' else 'LSST-like'}, {nz_model}", []
        for method, published in zip(METHODS, rows, strict=True):
            info = build_run_config(data_directory, dataset_name, nz_model, method, CHAIN_DIRECTORY)
            prefix = CHAIN_DIRECTORY / "_".join([dataset_name, *([nz_model] if method != "fixed" else []), method])
            timing_path = prefix.with_suffix(".json")
            if not timing_path.exists():
                start = time.process_time()
                run(info, output=str(prefix), force=True, debug=30)
                timing_path.write_text(json.dumps({"seconds": time.process_time() - start}))
            chain = loadMCSamples(
                str(prefix), settings={"ignore_rows": 0 if method == "sampled" else 0.2}, no_cache=True
            )
            chains.append(chain)
            results = (
                compute_moments(chain, chain.weights),
                compute_moments(chain, compute_truncated_weights(chain, info)),
                published,
            )
            cells = " | ".join(map(str, results))
            seconds = json.loads(timing_path.read_text())["seconds"]
            effective_sample_size = chain.getEffectiveSamples(chain.index["S8"])
            print(f"| {title} | {method} | {cells} | {seconds:.0f} | {effective_sample_size:.0f} |", flush=True)
        axes = plotter.get_axes((panel_index // 2, panel_index % 2))
        plotter.plot_2d(chains, "omegam", "S8", filled=[True, True, False], colors=list(COLOURS), ax=axes)
        axes.set_title(title)
    plotter.get_axes((0, 0)).legend([Line2D([], [], color=colour) for colour in COLOURS], METHODS, loc="lower left")
    plotter.gridspec.update(wspace=0.35, hspace=0.35)
    plotter.fig.savefig(ROOT / "docs" / "figures" / "photoz.png", dpi=100, bbox_inches="tight")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
