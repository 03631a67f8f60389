"""Measure the effect of control variates on the scatter and mean of 20 unpaired Gaussian runs at z = 0.5.

python benchmarks/simulation_variance.py [--box 500 --particles 256]
"""

import click
import numpy as np

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.cosmology.power_spectra import FIELDS
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.runs import run_simulation
from heft_likelihoods.simulation.settings import Settings


@click.command()
@click.option("--box", default=250.0)
@click.option("--particles", default=128)
@click.option("--seeds", "seed_count", default=20)
def main(box, particles, seed_count):
    linear, settings = linear_spectra(PLANCK), Settings(box, particles, (0.5,), fixed=False, paired=False)
    runs = [run_simulation(linear, settings, seed)[0] for seed in range(seed_count)]
    spectra, raw, errors = (np.array([vars(run)[name] for run in runs]) for name in ("spectra", "raw", "errors"))
    k, scatter = runs[0].k, spectra.std(0, ddof=1)
    bias = (spectra - raw).mean(0) / (spectra - raw).std(0, ddof=1) * np.sqrt(seed_count)
    k_masks = [(low < k) & (k <= high) for low, high in ((0, 0.1), (0.1, 0.3), (0.3, 0.6))]
    print("For k < 0.1, 0.1 to 0.3, 0.3 to 0.6: median gain | rms shift of the mean in σ | scatter / quoted error")
    for pair, names in enumerate(FieldPairs(FIELDS).names):
        if "m" not in names:
            scatter_reduction = raw.std(0, ddof=1)[pair] / scatter[pair]
            scatter_over_error = scatter[pair] / errors[:, pair].mean(0)
            columns = [
                [
                    np.median(scatter_reduction[mask]),
                    np.mean(bias[pair, mask] ** 2) ** 0.5,
                    np.median(scatter_over_error[mask]),
                ]
                for mask in k_masks
            ]
            cells = [" ".join(f"{value:5.1f}" for value in column) for column in np.transpose(columns)]
            print(f"{' x '.join(names):16}", " | ".join(cells))


if __name__ == "__main__":
    main()
