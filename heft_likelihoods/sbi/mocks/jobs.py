"""The batch items of a run. All settings are validated here, before any simulation runs."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from heft_likelihoods.core.batch import Item
from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.data.text_tables.files import get_file_signature
from heft_likelihoods.sbi.bispectrum import build_bispectrum_shells, estimate_bispectrum_memory
from heft_likelihoods.sbi.mocks.options import TRAINING, MockSetOptions, MockSettings, SurveyOptions
from heft_likelihoods.sbi.mocks.priors import (
    HOD_NAMES,
    SIMBIG_PRIORS,
    Priors,
    build_cosmology,
    build_priors,
    compute_quantiles,
    list_cosmologies,
    validate_table_prior,
)
from heft_likelihoods.sbi.survey import compute_fiducial_distances
from heft_likelihoods.simulation.galaxies.footprint import compute_unit_vectors
from heft_likelihoods.simulation.galaxies.halos import Epoch, compute_particle_mass
from heft_likelihoods.simulation.galaxies.rockstar import read_header
from heft_likelihoods.simulation.galaxies.survey_geometry import orient_survey
from heft_likelihoods.simulation.settings import compute_max_concurrent_runs, get_processor_count, get_usable_memory

_REDSHIFT_TOLERANCE = 0.01
_CATALOGUE_BYTES = 0.5e9  # for a million halos and their galaxies
_FOOTPRINT_POINT_COUNT = 100_000  # sampled to measure a survey's extent
_MIN_CUBE_MARGIN, _SUGGESTED_CUBE_MARGIN = 1.005, 1.01  # over that extent, which sampling underestimates


@dataclass(frozen=True)
class MockSetSpec:
    """One set of mocks. Each of `items` is a simulation with its HODs, and contains every input of their summaries."""

    name: str
    priors: Priors
    items: list[Item]
    log_mass: float  # of the lightest halo that may host galaxies
    memory: float  # peak bytes per worker


@dataclass(frozen=True)
class _Simulation:
    """One simulation of a set."""

    source: Item  # every input of its halos
    epoch: Epoch
    unit_particle_mass: float  # at omegam = 1


def build_mock_specs(settings: MockSettings, location: str = "settings") -> dict[str, MockSetSpec]:
    """Build the specs of the training set and of each test, by name. `location` names the settings in errors."""
    priors = build_priors(settings.training, SIMBIG_PRIORS, f"{location}.{TRAINING}")
    training_simulations = _list_simulations(settings, TRAINING, priors, f"{location}.{TRAINING}")
    if settings.training.table:
        cosmologies = [simulation.source["cosmology"] for simulation in training_simulations]
        validate_table_prior(priors, cosmologies, settings.training.table)
    # One mass limit for all cosmologies: a limit proportional to the particle mass would encode omegam.
    max_unit_particle_mass = max(simulation.unit_particle_mass for simulation in training_simulations)
    max_particle_mass = priors["omegam"].high * max_unit_particle_mass
    log_mass = float(np.ceil(100 * np.log10(settings.min_particles * max_particle_mass)) / 100)
    if "logMmin" not in settings.training.params:
        priors["logMmin"] = replace(priors["logMmin"], low=max(priors["logMmin"].low, log_mass))

    specs = {}
    for name, options in settings.sets.items():
        label = f"{location}.{name}" if name == TRAINING else f"{location}.tests.{name}"
        set_priors = priors if name == TRAINING else build_priors(options, priors, label)
        simulations = training_simulations if name == TRAINING else _list_simulations(settings, name, set_priors, label)
        _validate_resolution(settings, set_priors, simulations, log_mass, label)
        _validate_geometry(settings, simulations, training_simulations[0].epoch, label)
        items = [
            _build_item(settings, options, set_priors, simulation.source, log_mass, _derive_seed(settings, name, i))
            for i, simulation in enumerate(simulations)
        ]
        memory = _estimate_worker_memory(settings, options, training_simulations[0].epoch.box)
        specs[name] = MockSetSpec(name, set_priors, items, log_mass, memory)
    return specs


def select_worker_count(specs: list[MockSetSpec], requested_count: int | None = None) -> int:
    """Return `requested_count` if it fits in memory. The default is one worker per processor, as memory allows."""
    worker_bytes, available_bytes = max(spec.memory for spec in specs), get_usable_memory()
    max_count = max(1, int(available_bytes // worker_bytes))
    if requested_count and requested_count > max_count:
        raise InputError(
            f"Each of {requested_count} workers needs {worker_bytes / 1e9:.3g} GB, and {available_bytes / 1e9:.3g} GB "
            f"can be used. Use --workers {max_count}."
        )
    return requested_count or min(max_count, get_processor_count())


def _estimate_worker_memory(settings: MockSettings, options: MockSetOptions, box: float) -> float:
    """Estimate one worker's peak memory in bytes."""
    binning, random_count = settings.bispectrum, settings.survey.randoms if settings.survey else 0
    shells = build_bispectrum_shells(binning.box or box, binning.kmax, binning.dk, binning.grid)
    bispectrum_bytes = estimate_bispectrum_memory(shells.size, shells.bounds[-1], shells.count, random_count)
    measurement_bytes = _CATALOGUE_BYTES + bispectrum_bytes
    return measurement_bytes if options.rockstar else max(measurement_bytes, settings.solver.build_settings().memory)


def _derive_seed(settings: MockSettings, name: str, *counters: int) -> int:
    """Derive an independent seed for a set or a simulation, which doesn't change when others are added."""
    seed_sequence = np.random.SeedSequence(settings.seed, spawn_key=(zlib.crc32(name.encode()), *counters))
    return int(seed_sequence.generate_state(1)[0])


def _list_simulations(settings: MockSettings, name: str, priors: Priors, location: str) -> list[_Simulation]:
    """List the simulations of the set `name`: solver runs, or Rockstar files."""
    options, solver = settings.sets[name], settings.solver
    points = list_cosmologies(options, priors, _derive_seed(settings, name), location)
    if options.rockstar is None:
        import_optional("classy", "train")
        solver_settings = solver.build_settings()
        compute_max_concurrent_runs(solver_settings)
        shared_source = {"solver": solver.model_dump() | {"mesh": solver_settings.force_mesh}, "finder": options.finder}
        return [
            _Simulation(
                {"cosmology": point, "phases": _derive_seed(settings, name, i), **shared_source},
                Epoch(build_cosmology(point), solver.box, solver.z),
                compute_particle_mass(1, solver.box, solver.particles),
            )
            for i, point in enumerate(points)
        ]
    simulations = []
    for path, point in zip(_expand_path_pattern(options.rockstar, len(points), location), points, strict=True):
        header = read_header(get_file_signature(path)[0])
        source = {"cosmology": point, "rockstar": _build_file_cache_key(path)}
        epoch = header.build_epoch(build_cosmology(point))
        simulations.append(_Simulation(source, epoch, header.particle_mass / header.omega_m))
    return simulations


def _expand_path_pattern(pattern: str, simulation_count: int, location: str) -> list[str]:
    """Return the Rockstar path of each simulation."""
    try:
        paths = [pattern.format(i) for i in range(simulation_count)]
    except (ValueError, LookupError, AttributeError):
        paths = []
    if len(set(paths)) != simulation_count:
        raise InputError(f"{location}: rockstar = {pattern!r} needs one {{}} or {{:03}}, for the simulation's index.")
    return paths


def _build_file_cache_key(path: str) -> list:
    """Return a file's resolved path and version, as a JSON list for a cache key."""
    resolved_path, *file_stats = get_file_signature(path)
    return [str(resolved_path), *file_stats]


def _validate_resolution(
    settings: MockSettings, priors: Priors, simulations: list[_Simulation], log_mass: float, location: str
) -> None:
    """Check that the prior of logMmin starts at resolved halos, and that `simulations` resolve `log_mass`."""
    if not log_mass <= (prior := priors["logMmin"]).low <= prior.high:
        raise InputError(
            f"{location}: logMmin starts at {min(prior.low, prior.high):g}, but the training simulations resolve "
            f"{settings.min_particles} particles only from log M = {log_mass:g}. Raise logMmin, or the resolution."
        )
    max_particle_mass = max(
        simulation.unit_particle_mass * simulation.source["cosmology"]["omegam"] for simulation in simulations
    )
    if (particle_count := 10**log_mass / max_particle_mass) < settings.min_particles:
        raise InputError(
            f"{location}: the lightest halos of the training set, log M = {log_mass:g}, would have "
            f"{particle_count:.1f} particles here, fewer than min_particles = {settings.min_particles}. Use "
            "simulations of higher resolution."
        )


def _validate_geometry(
    settings: MockSettings, simulations: list[_Simulation], reference_epoch: Epoch, location: str
) -> None:
    """Check that all snapshots match the redshift of `reference_epoch` and, without a survey, its box."""
    for i, epoch in enumerate(simulation.epoch for simulation in simulations):
        has_other_box = settings.survey is None and epoch.box != reference_epoch.box
        if abs(epoch.z - reference_epoch.z) > _REDSHIFT_TOLERANCE or has_other_box:
            raise InputError(
                f"{location}: simulation {i} has a box of {epoch.box:g} Mpc/h at z = {epoch.z:.3g}, but the first of "
                f"the training set has {reference_epoch.box:g} at z = {reference_epoch.z:.3g}. Use snapshots that "
                "match."
            )
    if settings.survey and settings.bispectrum.box:
        _validate_survey(settings.survey, settings.bispectrum.box, simulations, reference_epoch, location)


def _validate_survey(
    survey: SurveyOptions, cube_size: float, simulations: list[_Simulation], reference_epoch: Epoch, location: str
) -> None:
    """Check that the survey fits the estimator's cube and the simulation box, and contains the snapshots' redshift."""
    survey.compute_completeness(np.array(survey.z))
    ra, dec = survey.sample_directions(_FOOTPRINT_POINT_COUNT, np.random.default_rng(0))
    unit_vectors = compute_unit_vectors(ra, dec)
    distance_range = compute_fiducial_distances(np.array(survey.z), survey.omegam)
    span = np.ptp(np.multiply.outer(distance_range, unit_vectors), axis=(0, 1)).max()
    if cube_size < _MIN_CUBE_MARGIN * span:
        raise InputError(
            f"{location}: the survey doesn't fit bispectrum.box = {cube_size:g}. Use "
            f"{_SUGGESTED_CUBE_MARGIN * span:.0f} or more."
        )
    if not survey.z[0] - _REDSHIFT_TOLERANCE <= reference_epoch.z <= survey.z[1] + _REDSHIFT_TOLERANCE:
        raise InputError(
            f"{location}: the snapshots' z = {reference_epoch.z:.3g} lies outside the survey's {list(survey.z)}."
        )
    # The survey's comoving size is largest at the lowest omegam.
    epoch = min(
        (simulation.epoch for simulation in simulations), key=lambda epoch: (epoch.box, float(epoch.cosmology.omega_m))
    )
    if (repeat_count := orient_survey(survey, epoch.cosmology, epoch.box).mean_repeat_count) > survey.repeats:
        raise InputError(
            f"{location}: for omegam = {epoch.cosmology.omega_m:.3g} the survey doesn't fit a box of {epoch.box:g} "
            f"Mpc/h: each part of it appears {repeat_count:.2g} more times, on average. Reduce its volume, or raise "
            "survey.repeats."
        )


def _build_item(
    settings: MockSettings, options: MockSetOptions, priors: Priors, source: Item, log_mass: float, seed: int
) -> Item:
    """Build the batch item of one simulation, which is also its cache key."""
    survey = settings.survey
    files = [] if survey is None else [*survey.files, *filter(None, [survey.nz])]
    probabilities = np.random.default_rng(seed).random((options.hods, len(HOD_NAMES)))
    return {
        "halos": source,
        "hods": compute_quantiles(priors, HOD_NAMES, probabilities),
        "seed": seed,
        "log_mass": log_mass,
        "min_galaxies": settings.min_galaxies,
        "survey": survey and survey.model_dump(mode="json"),
        "files": [_build_file_cache_key(path) for path in files],
        "bispectrum": settings.bispectrum.model_dump(),
    }
