"""Measure the halo abundances and convergence of the built-in solver's mocks.

    python benchmarks/mock_accuracy.py SETTINGS CACHE

With the cache of that run, only four boxes with eight times the particles remain to be simulated.
"""

import sys
from dataclasses import replace

import numpy as np
import pyccl

from heft_likelihoods.core.batch import open_executor
from heft_likelihoods.sbi.mocks.forward_model import load_halos, make_mocks
from heft_likelihoods.sbi.mocks.jobs import build_mock_specs
from heft_likelihoods.sbi.mocks.options import MockSettings, read_mock_settings
from heft_likelihoods.simulation.galaxies.halos import Epoch
from heft_likelihoods.simulation.galaxies.nfw import compute_mean_concentration

BOX_COUNTS = {"test0": 20, "test1": 20, "training": 32}


def compute_tinker_counts(point, epoch: Epoch, log_mass):
    """Compute the halo counts above each `log_mass`, from Tinker et al. (2008) at 200 times the mean density."""
    omegam, omegab, h, ns, sigma8 = point.values()
    cosmology = pyccl.Cosmology(
        Omega_c=omegam - omegab, Omega_b=omegab, h=h, n_s=ns, sigma8=sigma8, transfer_function="eisenstein_hu"
    )
    grid = np.linspace(log_mass, 16, 200)
    density = pyccl.halos.MassFuncTinker08(mass_def="200m")(cosmology, 10 ** grid.ravel() / h, 1 / (1 + epoch.z))
    return np.trapezoid(density.reshape(grid.shape), grid, axis=0) * (epoch.box / h) ** 3


def print_abundances(settings: MockSettings, cache):
    specs_by_name = build_mock_specs(settings)
    min_log_mass = specs_by_name["training"].log_mass
    log_mass = np.array([min_log_mass, *(value for value in (13.0, 13.5, 14.0, 14.5) if value > min_log_mass)])
    print("log M above", log_mass)
    for name, spec in specs_by_name.items():
        sources = [item["halos"] for item in spec.items[: BOX_COUNTS[name]]]
        catalogues = [load_halos(source, cache) for source in sources]
        counts = np.array([[len(halos.select_above_mass(mass)) for mass in 10**log_mass] for halos in catalogues])
        expected = np.array(
            [
                compute_tinker_counts(source["cosmology"], halos.epoch, log_mass)
                for source, halos in zip(sources, catalogues, strict=True)
            ]
        )
        print(name, "halos / Tinker", counts.sum(0) / expected.sum(0), "±", counts.sum(0) ** 0.5 / expected.sum(0))
        print("  per box, 16th to 84th percentile", np.percentile((counts / expected)[:, 0], [16, 84]))
        concentrations = [
            np.concatenate([halos.select_above_mass(mass).concentration for halos in catalogues])
            for mass in 10**log_mass
        ]
        print("  median concentration", np.array([np.median(values) for values in concentrations]))
    mean_concentration = compute_mean_concentration(10**log_mass, settings.solver.z)
    print("mean concentration at that mass (Dutton & Macciò 2014)", mean_concentration)


def print_convergence(settings: MockSettings, cache):
    """Print the ratios of summaries at two resolutions, with the same phases and HODs."""
    fine_solver = settings.solver.model_copy(update={"particles": 2 * settings.solver.particles})
    fine_settings = settings.model_copy(update={"solver": fine_solver, "min_particles": 8 * settings.min_particles})
    mock_sets = []
    with open_executor(1) as executor:
        for variant in settings, fine_settings:
            spec = build_mock_specs(variant)["test0"]
            mock_sets.append(make_mocks(variant, replace(spec, items=spec.items[:4]), cache, executor))
    coarse, fine = ({name: values.mean(axis=0) for name, values in mocks.summaries.items()} for mocks in mock_sets)
    k, longest_shell_indices = mock_sets[0].binning["k"], mock_sets[0].binning["triangles"][:, 0] - 1
    print("ratio to the finer resolution: density", coarse["nbar"] / fine["nbar"])
    print("  k ", k)
    print("  P0", coarse["P0"] / fine["P0"])
    for name in "B0", "Q0":
        ratio = np.bincount(longest_shell_indices, coarse[name]) / np.bincount(longest_shell_indices, fine[name])
        print(f"  {name}", ratio, "by longest side")


if __name__ == "__main__":
    np.set_printoptions(precision=3, suppress=True, linewidth=160)
    print_abundances(read_mock_settings(sys.argv[1]), sys.argv[2])
    print_convergence(read_mock_settings(sys.argv[1]), sys.argv[2])
