"""Simulation of one cosmology, or of a design of many, into a suite of basis spectra."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from heft_likelihoods.core.batch import Item, Result, run_batch
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import FIELDS, WAVENUMBERS
from heft_likelihoods.simulation.basis import compute_joint_spectra, estimate_basis_spectra
from heft_likelihoods.simulation.control_variates import Estimate, Surrogate
from heft_likelihoods.simulation.growth import Growth
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import LinearSpectra, get_parameters, linear_spectra, validate_cosmology
from heft_likelihoods.simulation.mesh import resize_modes
from heft_likelihoods.simulation.settings import Settings, compute_max_concurrent_runs
from heft_likelihoods.simulation.solver import evolve
from heft_likelihoods.simulation.weights import format_filter_name
from heft_likelihoods.training.suite import Suite

_SEED_COUNT = 2**32


def run_simulation(linear: LinearSpectra, settings: Settings, seed: int, progress: bool = False) -> list[Estimate]:
    """Run a simulation, or a pair, and return the spectra of `FIELDS` at each redshift in `settings.z`."""
    _validate_seed(seed)
    compute_max_concurrent_runs(settings)
    box, signs = settings.box, [1, -1] if settings.paired else [1]
    surrogate = Surrogate(box, settings.particles, settings.cutoff)
    shells, noise = surrogate.build_shells(), white_noise(np.uint32(seed), settings.field_mesh, settings.fixed)
    schedule = Growth(linear.cosmology).build_step_schedule([settings.z_start, *settings.z[::-1]], settings.steps)
    spectra_by_redshift: dict[float, list] = {z: [] for z in settings.z}
    work_unit_count = len(signs) * sum(len(interval_steps) + 1 for interval_steps in schedule)
    with tqdm(desc="steps and outputs", total=work_unit_count, disable=None if progress else True) as progress_bar:
        for sign in signs:
            particle_noise = sign * resize_modes(noise, settings.particles)
            snapshots = evolve(
                linear,
                particle_noise,
                box,
                settings.z,
                mesh=settings.force_mesh,
                steps=settings.steps,
                order=settings.order,
                z_start=settings.z_start,
                on_step=progress_bar.update,
            )
            for snapshot in snapshots:
                z, positions = snapshot.z, snapshot.positions
                del snapshot
                modes = linear_modes(sign * noise, box, partial(linear.cold, z))
                spectra_by_redshift[z].append(compute_joint_spectra(positions, modes, surrogate, shells))
                del positions, modes
                progress_bar.update()
    return [
        estimate_basis_spectra(np.mean(spectra_by_redshift[z], 0), surrogate, shells, partial(linear, z))
        for z in settings.z
    ]


def simulate_cosmology(cosmology: Cosmology, settings: Settings, seed: int = 0, progress: bool = False) -> Suite:
    """Simulate one cosmology, and return a suite with one row. `progress` enables a progress bar."""
    return _build_suite([_compute_result(cosmology, settings, seed, progress)], settings, f"seed {seed}")


def simulate_design(
    points: Sequence[Mapping[str, float]],
    settings: Settings,
    seed: int = 0,
    cache: str | Path | None = None,
    executor: Executor | None = None,
) -> Suite:
    """Simulate each point of a design, and return the suite of those that succeed.

    Args:
        points: Cosmological parameters by name, for each simulation.
        settings: Settings common to all simulations.
        seed: Seed of the first point. Point i uses `seed` + i.
        cache: Directory of completed results, from which an interrupted design resumes.
        executor: Executor that runs the simulations.
    """
    validate_design(points, seed)
    settings_values = asdict(replace(settings, mesh=settings.force_mesh))
    items = [{"params": dict(point), "settings": settings_values, "seed": seed + i} for i, point in enumerate(points)]
    results = run_batch(_run_batch_item, items, "simulation", cache, executor).results
    return _build_suite(list(results.values()), settings, f"seeds from {seed}")


def validate_design(points: Sequence[Mapping[str, float]], seed: int) -> None:
    """Raise `InputError` if the cosmology or seed of any point is invalid."""
    for i, point in enumerate(points):
        try:
            _validate_seed(seed + i)
            validate_cosmology(Cosmology(**point))
        except InputError as error:
            raise InputError(f"Row {i + 1} of the design: {error}") from None


def _validate_seed(seed: int) -> None:
    if not 0 <= seed < _SEED_COUNT:
        raise InputError(f"seed = {seed} must lie between 0 and {_SEED_COUNT - 1}.")


def _run_batch_item(item: Item) -> Result:
    return _compute_result(Cosmology(**item["params"]), Settings(**item["settings"]), item["seed"], progress=False)


def _compute_result(cosmology: Cosmology, settings: Settings, seed: int, progress: bool) -> Result:
    linear = linear_spectra(cosmology)
    results_by_redshift = run_simulation(linear, settings, seed, progress)
    spectra_and_errors = [
        (estimate.spectra, estimate.errors) if settings.control_variates else (estimate.raw, estimate.raw_errors)
        for estimate in results_by_redshift
    ]
    spectra, errors = np.stack(spectra_and_errors, axis=1)
    linear_m, linear_cb = np.stack([linear(z, WAVENUMBERS) for z in settings.z], axis=1)
    params = np.array([get_parameters(cosmology)[name] for name in PARAMETER_NAMES])
    return {
        "k": results_by_redshift[0].k,
        "params": params,
        "spectra": spectra,
        "errors": errors,
        "linear_m": linear_m,
        "linear_cb": linear_cb,
    }


def _build_suite(results: Sequence[Result], settings: Settings, seed_description: str) -> Suite:
    arrays: dict = {name: np.stack([result[name] for result in results]) for name in results[0] if name != "k"}
    options = asdict(replace(settings, mesh=settings.force_mesh))
    description = ", ".join(f"{name} {value}" for name, value in options.items() if name not in ("z", "cutoff"))
    source = f"particle mesh ({description}, {seed_description})"
    grids = {"z": np.array(settings.z), "k": results[0]["k"], "k_linear": WAVENUMBERS}
    return Suite(
        **arrays,
        **grids,
        fields=FIELDS,
        filter=format_filter_name(settings.cutoff),
        kmax=settings.converged_kmax,
        source=source,
    )
