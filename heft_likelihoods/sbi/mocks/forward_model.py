"""The forward model, from a cosmology to halos, galaxies and their bispectrum, as a resumable batch."""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.batch import Item, Result, build_cache_path, run_batch
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.sbi.bispectrum import Bispectrum, box_bispectrum
from heft_likelihoods.sbi.catalogues import Catalogue
from heft_likelihoods.sbi.flows.training_set import TrainingSet
from heft_likelihoods.sbi.mocks.jobs import MockSetSpec
from heft_likelihoods.sbi.mocks.options import TRAINING, MockSettings, SurveyOptions
from heft_likelihoods.sbi.mocks.priors import build_cosmology
from heft_likelihoods.sbi.survey import Weighting, survey_bispectrum
from heft_likelihoods.simulation.galaxies.halo_finders import FINDERS
from heft_likelihoods.simulation.galaxies.halos import COLUMNS, Epoch, Halos
from heft_likelihoods.simulation.galaxies.hod import HOD, Galaxies, populate_halos
from heft_likelihoods.simulation.galaxies.rockstar import read_rockstar
from heft_likelihoods.simulation.galaxies.survey_geometry import SurveyOrientation, observe_galaxies, orient_survey
from heft_likelihoods.simulation.initial import white_noise
from heft_likelihoods.simulation.linear import compute_spectra_with_sigma8
from heft_likelihoods.simulation.solver import evolve

SUMMARY_NAMES = ("P0", "Q0", "B0", "nbar")
BINNING_NAMES = ("triangles", "k", "dk", "box", "grid", "fiducial_omegam", "fkp_power", "density_column", "fkp_column")
"""The arrays that an observation must share with the mocks. Only surveys have the last four."""

_HALO_KIND, _VERSION = "halos", 1


def make_mocks(
    settings: MockSettings, spec: MockSetSpec, cache: str | Path, executor: Executor | None = None
) -> TrainingSet:
    """Make the mocks of `spec`, excluding those with too few galaxies. Halos and summaries are stored in `cache`.

    That cut is on the data, so it doesn't change the posterior of an observation that passes it.
    """
    batch = run_batch(partial(_measure_simulation, Path(cache)), spec.items, "mocks", cache, executor)
    if batch.failures:
        failed_index, cause = next(iter(batch.failures.items()))
        raise InputError(
            f"{len(batch.failures)} of {len(spec.items)} simulations of {spec.name!r} failed, and excluding them "
            f"would change the prior. Repeat the command to retry them. Simulation {failed_index}: {cause}"
        )
    results = {i: result for i, result in batch.results.items() if "kept" in result}
    if not results:
        raise InputError(f"No mock of {spec.name!r} has min_galaxies = {settings.min_galaxies}. Lower it, or logMmin.")
    rows = [
        spec.items[i]["halos"]["cosmology"] | spec.items[i]["hods"][j]
        for i, result in results.items()
        for j in result["kept"]
    ]
    varied_priors = {name: prior for name, prior in spec.priors.items() if prior.low < prior.high}
    parameter_names = varied_priors if spec.name == TRAINING else spec.priors
    return TrainingSet(
        parameters={name: np.array([row[name] for row in rows]) for name in parameter_names},
        summaries={name: np.concatenate([result[name] for result in results.values()]) for name in SUMMARY_NAMES},
        groups=np.repeat(list(results), [len(result["kept"]) for result in results.values()]),
        priors=varied_priors,
        binning=_extract_binning(results[min(results)]),
        provenance={
            "set": spec.name,
            "settings": settings.model_dump(mode="json", exclude_unset=True),
            "log_mass": spec.log_mass,
            "min_galaxies": settings.min_galaxies,
            "drawn": sum(len(item["hods"]) for item in spec.items),
        },
    )


def load_halos(source: Item, cache: str | Path) -> Halos:
    """Load the halos of a batch item's "halos" entry from `cache`. On a miss they are simulated or read first."""
    cosmology, path = build_cosmology(source["cosmology"]), build_cache_path(cache, _HALO_KIND, source)
    if not path.exists():
        halos = read_rockstar(source["rockstar"][0], cosmology) if "rockstar" in source else _simulate_halos(source)
        arrays = {name: getattr(halos, name).astype(np.float32) for name in COLUMNS}
        save_result(path, _HALO_KIND, _VERSION, arrays, {"box": halos.epoch.box, "z": halos.epoch.z, "source": source})
    arrays, header = load_result(path, _HALO_KIND, _VERSION)
    return Halos(Epoch(cosmology, header["box"], header["z"]), *(arrays[name].astype(float) for name in COLUMNS))


def draw_randoms(survey: SurveyOptions, z: NDArray, rng: np.random.Generator) -> Catalogue:
    """Draw randoms that fill the footprint, with redshifts resampled from the galaxies' `z`, as in BOSS."""
    ra, dec = _draw_random_directions(survey)
    return Catalogue(ra, dec, rng.choice(z, survey.randoms))


def _simulate_halos(source: Item) -> Halos:
    """Run the N-body solver and the halo finder."""
    solver, point = source["solver"], source["cosmology"]
    linear = compute_spectra_with_sigma8(build_cosmology(point), point["sigma8"])
    noise = white_noise(np.uint32(source["phases"]), solver["particles"])
    (snapshot,) = evolve(linear, noise, solver["box"], [solver["z"]], mesh=solver["mesh"], steps=solver["steps"])
    epoch = Epoch(linear.cosmology, solver["box"], solver["z"])
    return FINDERS[source["finder"]](epoch, snapshot.positions, snapshot.velocities)


def _measure_simulation(cache: Path, item: Item) -> Result:
    """Return the summaries and binning of the HODs with enough galaxies, and their indices under "kept"; or {}."""
    halos = load_halos(item["halos"], cache).select_above_mass(10 ** item["log_mass"])
    measure_galaxies: Callable[[Item, Galaxies, np.random.Generator], Bispectrum | None] = _measure_box
    if item["survey"]:
        survey = SurveyOptions(**item["survey"])
        orientation = orient_survey(survey, halos.epoch.cosmology, halos.epoch.box)
        measure_galaxies = partial(_measure_survey, survey, orientation)
    measurements = {}
    for j, hod in enumerate(item["hods"]):
        rng = np.random.default_rng([item["seed"], 1 + j])
        if bispectrum := measure_galaxies(item, populate_halos(halos, HOD(**hod), rng), rng):
            measurements[j] = bispectrum.to_arrays()
    if not measurements:
        return {}
    summaries = {
        name: np.vstack([result[name] for result in measurements.values()], dtype=np.float32) for name in SUMMARY_NAMES
    }
    return {"kept": np.array(list(measurements)), **summaries, **_extract_binning(measurements[min(measurements)])}


def _extract_binning(arrays: Result) -> Result:
    """Return those of the `BINNING_NAMES` that `arrays` has."""
    return {name: arrays[name] for name in BINNING_NAMES if name in arrays}


def _measure_box(item: Item, galaxies: Galaxies, rng: np.random.Generator) -> Bispectrum | None:
    """Measure a periodic box in redshift space. Return None if it has too few galaxies."""
    if len(galaxies.host_indices) < item["min_galaxies"]:
        return None
    positions = galaxies.compute_redshift_space_positions()
    return box_bispectrum(positions, **item["bispectrum"] | {"box": galaxies.epoch.box})


def _measure_survey(
    survey: SurveyOptions, orientation: SurveyOrientation, item: Item, galaxies: Galaxies, rng: np.random.Generator
) -> Bispectrum | None:
    """Apply the survey's selection and measure the result. Return None if it has too few galaxies."""
    ra, dec, z = observe_galaxies(galaxies, orientation, rng)
    if len(z) < item["min_galaxies"]:
        return None
    weighting = Weighting(survey.omegam, survey.fkp_power)
    randoms = draw_randoms(survey, z, rng)
    return survey_bispectrum(Catalogue(ra, dec, z), randoms, **item["bispectrum"], weighting=weighting)


@lru_cache(maxsize=1)
def _draw_random_directions(survey: SurveyOptions) -> tuple[NDArray, NDArray]:
    """Draw the randoms' RA and Dec, which all mocks of a survey share."""
    return survey.sample_directions(survey.randoms, np.random.default_rng(0))
