"""Rows of the speed table for simulations and the bispectrum."""

from importlib.util import find_spec

import jax
import numpy as np
from astropy.table import Table
from scipy import fft
from timing import Reference, Row, create_workspace, measure_command, measure_median_ms, measure_seconds

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.sbi.bispectrum import build_bispectrum_shells, estimate_bispectrum_memory
from heft_likelihoods.sbi.triangles import compute_triangle_sums, list_triangle_bins
from heft_likelihoods.simulation.gravity import compute_acceleration, compute_softening
from heft_likelihoods.simulation.initial import white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.settings import Settings
from heft_likelihoods.simulation.shells import Shells
from heft_likelihoods.simulation.solver import evolve

MESH_SIZE = 128  # force mesh cells per dimension
BOX, KMAX, GRID, GALAXY_COUNT, RANDOM_COUNT = 1800.0, 0.5, 360, 110_000, 4_000_000  # as in SimBIG
SAMPLE_SHELL_COUNT = 4  # outermost shells on which the direct method is timed


def time_simulation():
    with create_workspace() as directory:
        command = "heft simulate --box 500 --particles 256 --z 0.5 --seed 1 -o out.npz"
        usage = measure_command(*command.split(), core_count=2, cwd=directory)
    yield Row("**`heft simulate`**, a pair with 256³ particles", usage.seconds, "s", 240)
    yield Row("Memory", usage.gigabytes, "GB", round(min(6, Settings(500, 256).memory / 1e9), 1))

    # One particle per cell, with the clustering of z = 0.5. Lengths are in cells.
    (snapshot,) = evolve(linear_spectra(PLANCK), white_noise(1, MESH_SIZE), 250.0, [0.5], mesh=MESH_SIZE, steps=4)
    positions = snapshot.positions * (MESH_SIZE / 250)
    strength = compute_softening(MESH_SIZE, MESH_SIZE, 1.0).astype(np.float32)
    compute_heft_force = jax.jit(lambda x, table: compute_acceleration(x, MESH_SIZE, MESH_SIZE, table))
    calls = [lambda _: compute_heft_force(positions, strength).block_until_ready()]
    if find_spec("jaxpm"):
        from jaxpm.pm import pm_forces

        compute_jaxpm_force = jax.jit(lambda x: pm_forces(x, (MESH_SIZE,) * 3))
        cube = positions.reshape(MESH_SIZE, MESH_SIZE, MESH_SIZE, 3)
        calls.append(lambda _: compute_jaxpm_force(cube).block_until_ready())
    heft_ms, *jaxpm_ms = measure_median_ms(*calls, min_seconds=3)
    reference = Reference("JaxPM", jaxpm_ms[0]) if jaxpm_ms else None
    yield Row(
        f"One force, {MESH_SIZE}³ particles and cells",
        heft_ms,
        "ms",
        reference=reference,
        min_speedup=2 if jaxpm_ms else None,
    )


def time_bispectrum():
    shells, rng = build_bispectrum_shells(BOX, KMAX, grid=GRID), np.random.default_rng(0)
    with create_workspace() as directory:
        write_catalogue(directory / "data.fits", GALAXY_COUNT, rng)
        write_catalogue(directory / "randoms.fits", RANDOM_COUNT, rng)
        command = f"heft bispectrum data.fits --randoms randoms.fits --box {BOX} --kmax {KMAX} -o out.npz --grid {GRID}"
        usage = measure_command(*command.split(), core_count=2, cwd=directory)
    estimated_gigabytes = (
        estimate_bispectrum_memory(GRID, shells.bounds[-1], shells.count, GALAXY_COUNT + RANDOM_COUNT) / 1e9
    )
    yield Row("**`heft bispectrum`**, the size of SimBIG", usage.seconds, "s", 60)
    yield Row("Memory", usage.gigabytes, "GB", round(min(8, estimated_gigabytes), 1))
    selected_modes = rng.standard_normal(shells.mode_counts.sum(), np.float32).view(np.complex64)
    direct_method = Reference("one product for each triangle", estimate_direct_seconds(shells, selected_modes))
    yield Row(
        "Its sums over triangles",
        measure_seconds(lambda: compute_triangle_sums(shells, selected_modes)),
        "s",
        reference=direct_method,
        min_speedup=10,
    )


def write_catalogue(path, point_count, rng):
    """Write unclustered points in SimBIG's range of RA, Dec and z. Clustering doesn't affect the cost."""
    dec = np.degrees(np.arcsin(rng.uniform(*np.sin(np.radians([-6, 36])), point_count)))
    columns = {
        "RA": rng.uniform(-25, 28, point_count) % 360,
        "DEC": dec,
        "Z": rng.triangular(0.45, 0.5, 0.6, point_count),
    }
    Table(columns | {"WEIGHT_SYSTOT": rng.uniform(0.9, 1.1, point_count)}).write(path)


def estimate_direct_seconds(shells: Shells, selected_modes):
    """Estimate the seconds for one FFT per shell and one `einsum` per triangle, from a sample of shells."""
    fields = []

    def add_field(indices, values):
        modes = np.zeros((GRID, GRID, GRID // 2 + 1), np.complex64)
        modes[indices] = values
        fields.append(fft.irfftn(modes, (GRID,) * 3, norm="forward").ravel())

    all_shells = list(zip(shells.get_mode_indices(), shells.split_modes(selected_modes), strict=True))
    sample_shells = all_shells[-SAMPLE_SHELL_COUNT:]
    sample_seconds = measure_seconds(lambda: [add_field(indices, values) for indices, values in sample_shells])
    transform_seconds = sample_seconds / SAMPLE_SHELL_COUNT
    (product_ms,) = measure_median_ms(
        lambda step: np.einsum("i,i,i", *(fields[(step + i) % SAMPLE_SHELL_COUNT] for i in range(3)))
    )
    return transform_seconds * shells.count + product_ms / 1e3 * len(list_triangle_bins(shells.count))
