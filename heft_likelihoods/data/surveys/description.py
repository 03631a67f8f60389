"""Survey descriptions, and their mock band powers with a Gaussian covariance."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from heft_likelihoods.core.configuration import Options, parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Dataset, Tracer
from heft_likelihoods.data.dataset_builder import MAX_POINTS, validate_size, validate_tracer_names
from heft_likelihoods.data.surveys.distributions import (
    AnalyticDistributionOptions,
    BinningOptions,
    RedshiftDistribution,
)
from heft_likelihoods.data.text_tables.readers import (
    RedshiftOptions,
    TableColumn,
    build_redshift_tracer,
    read_table_column,
    read_tracer,
)
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.tracers.kinds import Kind

SURVEY_OPTION_PATH = "data.survey"
_DEG2_PER_STERADIAN = (180 / np.pi) ** 2
_ARCMIN2_PER_DEG2 = 3600

Noise = float | tuple[NDArray, NDArray]  # white, or tabulated in ℓ


@dataclass(frozen=True, eq=False)
class Survey:
    """Tracers on one footprint, with the same ℓ bands for every pair."""

    tracers: Mapping[str, Tracer]
    spectra: tuple[BandPowers, ...]  # every pair (a, b), with a <= b in the order of `tracers`
    f_sky: float
    noise_by_tracer: Mapping[str, Noise]

    def compute_noise(self, name: str, ell: ArrayLike) -> NDArray:
        """Return the noise spectrum of a tracer at `ell`, in steradians."""
        validate_tracer_names(SURVEY_OPTION_PATH, [name], self.tracers)
        noise, ell = self.noise_by_tracer[name], np.asarray(ell)
        if not isinstance(noise, tuple):
            return np.full(ell.shape, noise)
        table_ell, table_noise = noise
        if ell.min() < table_ell[0] or ell.max() > table_ell[-1]:
            raise InputError(
                f"{SURVEY_OPTION_PATH}: the noise of {name} is tabulated from ell = {table_ell[0]:g} to "
                f"{table_ell[-1]:g}, but is required from {ell.min():g} to {ell.max():g}. Narrow the range of `bands`."
            )
        return np.interp(ell, table_ell, table_noise)

    def build_mock(self, signal: NDArray, pairs: Sequence[Sequence[str]]) -> Dataset:
        """Build noise-subtracted mock data with a Gaussian covariance.

        Cov(ab, cd) = (C_ac C_bd + C_ad C_bc) / [f_sky Σ(2ℓ + 1)] within a band, with noise in the auto-spectra.

        Args:
            signal: The band powers of all of `spectra`, concatenated.
            pairs: The tracer pairs to include, in order.
        """
        spectrum = self.spectra[0]
        band_count, names = len(spectrum.ell), list(self.tracers)
        validate_tracer_names(SURVEY_OPTION_PATH, [name for pair in pairs for name in pair], self.tracers)
        validate_size(SURVEY_OPTION_PATH, point_count=len(pairs) * band_count)
        a, b = np.array([[names.index(name) for name in pair] for pair in pairs], dtype=int).reshape(-1, 2).T
        power = np.empty((band_count, len(names), len(names)))
        i, j = np.triu_indices(len(names))
        power[:, i, j] = power[:, j, i] = np.reshape(signal, (len(self.spectra), band_count)).T
        values = power[:, a, b].T.ravel()
        for index in {*a, *b}:
            power[:, index, index] += spectrum.window @ self.compute_noise(names[index], spectrum.window_ell)

        mode_counts = self.f_sky * (spectrum.window > 0) @ (2 * spectrum.window_ell + 1)
        covariance = np.zeros((len(values), len(values)))
        for band_index, total_power in enumerate(power):
            products = (
                total_power[np.ix_(a, a)] * total_power[np.ix_(b, b)]
                + total_power[np.ix_(a, b)] * total_power[np.ix_(b, a)]
            )
            covariance[band_index::band_count, band_index::band_count] = products / mode_counts[band_index]
        spectra = tuple(replace(spectrum, tracers=(first, second)) for first, second in pairs)
        return Dataset(SURVEY_OPTION_PATH, self.tracers, spectra, values, covariance)


class _SampleOptions(RedshiftOptions):
    kind: Kind
    nz: Path | AnalyticDistributionOptions | None = None
    bins: BinningOptions | None = None
    samples: int = Field(256, ge=8, le=10_000)
    per_arcmin2: PositiveFloat | None = None
    per_deg2: PositiveFloat | None = None
    sigma_e: NonNegativeFloat | None = None
    noise: NonNegativeFloat | TableColumn | None = None

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        specified_keys = {name for name in self.model_fields_set if getattr(self, name) is not None} - {"kind"}
        required_keys = {
            "galaxies": {"nz"},
            "shear": {"nz", "sigma_e"},
        }.get(self.kind, {"noise"})
        allowed_keys = set(required_keys)
        if "nz" in required_keys:
            allowed_keys |= {"bins", "per_arcmin2", "per_deg2"}
            allowed_keys |= set(RedshiftOptions.model_fields) if isinstance(self.nz, Path) else set()
            allowed_keys |= {"samples"} if self.bins or not isinstance(self.nz, Path) else set()
            if (self.per_arcmin2 is None) == (self.per_deg2 is None):
                raise ValueError("set its density either as `per_arcmin2` or as `per_deg2`.")
        if required_keys - specified_keys:
            raise ValueError(f"a tracer of kind {self.kind} requires `{min(required_keys - specified_keys)}`.")
        if specified_keys - allowed_keys:
            raise ValueError(f"`{min(specified_keys - allowed_keys)}` does not apply to this tracer. Remove it.")
        return self


class _BandOptions(Options):
    edges: list[PositiveFloat] | None = Field(None, min_length=2)
    min: PositiveFloat | None = None
    max: PositiveFloat | None = None
    count: PositiveInt | None = None
    spacing: Literal["log", "linear"] = "log"


class _SurveyOptions(Options):
    f_sky: float = Field(gt=0, le=1)
    bands: _BandOptions
    tracers: dict[str, _SampleOptions] = Field(min_length=1)


class _DataOptions(Options):
    survey: _SurveyOptions


def read_survey(description: Mapping) -> Survey:
    """Return the survey of a `data` option `{survey: …}`, or of the value of its `survey` key."""
    has_survey_key = isinstance(description, Mapping) and "survey" in description
    survey = parse_options(_DataOptions, description if has_survey_key else {"survey": description}, "data").survey
    tracers, noise_by_tracer = {}, {}
    for sample_name, sample in survey.tracers.items():
        for name, tracer, noise in _build_tracers(sample_name, sample):
            if name in tracers:
                raise InputError(
                    f"{SURVEY_OPTION_PATH}: two tracers are named {name!r}, since `bins` appends each bin's index."
                )
            tracers[name], noise_by_tracer[name] = tracer, noise
            validate_size(SURVEY_OPTION_PATH, tracer_count=len(tracers))
    ell, window_ell, window = _build_top_hats(_compute_band_edges(survey.bands))
    spectra = (BandPowers(pair, ell, window_ell, window) for pair in combinations_with_replacement(tracers, 2))
    return Survey(tracers, tuple(spectra), survey.f_sky, noise_by_tracer)


def _build_tracers(name: str, sample: _SampleOptions) -> Iterator[tuple[str, Tracer, Noise]]:
    """Yield the name, tracer and noise of each of a sample's bins."""
    if sample.nz is None:
        noise = sample.noise or 0.0
        yield name, Tracer(sample.kind), _read_noise_table(noise) if isinstance(noise, TableColumn) else noise
        return
    location = f"{SURVEY_OPTION_PATH}.tracers.{name}"
    density = (sample.per_deg2 or _ARCMIN2_PER_DEG2 * (sample.per_arcmin2 or 0)) * _DEG2_PER_STERADIAN
    white_noise = (1 if sample.sigma_e is None else sample.sigma_e**2) / density
    if isinstance(sample.nz, Path):
        tracer = read_tracer(sample.kind, sample.nz, sample)
        if sample.bins is None:
            yield name, tracer, white_noise
            return
        z, nz = np.asarray(tracer.z), np.asarray(tracer.nz)
        distribution = RedshiftDistribution(lambda query_z: np.interp(query_z, z, nz), z[0], z[-1])
    else:
        distribution = sample.nz.build_distribution(location)
    bin_distributions = sample.bins.split_distribution(distribution, location) if sample.bins else [distribution]
    for index, bin_distribution in enumerate(bin_distributions):
        bin_z, bin_nz = bin_distribution.tabulate_density(sample.samples)
        tracer = build_redshift_tracer(sample.kind, bin_z, bin_nz, location)
        yield f"{name}{index}" if sample.bins else name, tracer, white_noise * distribution.area / bin_distribution.area


def _read_noise_table(entry: TableColumn) -> tuple[NDArray, NDArray]:
    ell, noise = read_table_column(entry, "noise")
    if (is_invalid := ~(np.isfinite(ell + noise) & (noise >= 0))).any():
        raise InputError(
            f"{entry.file}: the noise is {noise[is_invalid][0]:g} at ell = {ell[is_invalid][0]:g}. Remove that row."
        )
    return ell, noise


def _compute_band_edges(bands: _BandOptions) -> NDArray:
    """Return the band edges. Each band includes its lower edge and excludes its upper edge."""
    location = f"{SURVEY_OPTION_PATH}.bands"
    if bands.edges and bands.model_fields_set == {"edges"}:
        edges = np.ceil(bands.edges)
    elif bands.min and bands.max and bands.count and not bands.edges:
        validate_size(location, point_count=bands.count)
        space_edges = np.geomspace if bands.spacing == "log" else np.linspace
        edges = np.round(space_edges(bands.min, bands.max, bands.count + 1))
    else:
        raise InputError(f"{location}: set either `edges`, or `min`, `max` and `count`.")
    validate_size(location, point_count=len(edges) - 1, max_ell=edges.max() - 1)
    if (element_count := (len(edges) - 1) * np.ptp(edges)) > MAX_POINTS**2:
        raise InputError(
            f"{location}: windows of {element_count:.1e} elements exceed the limit of {MAX_POINTS**2:.0e}. Merge bands."
        )
    if edges.min() < 2:
        raise InputError(f"{location}: the first edge must be ell >= 2; found {edges.min():g}.")
    if (is_empty := np.diff(edges) <= 0).any():
        start = edges[is_empty.argmax()]
        raise InputError(
            f"{location}: the band from ell = {start:g} contains no multipole. Use fewer bands, ascending in ell."
        )
    return edges


def _build_top_hats(edges: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Return the bands' centres, their multipoles, and windows with equal weight per mode."""
    ell = np.arange(edges[0], edges[-1])
    window = ((ell >= edges[:-1, None]) & (ell < edges[1:, None])) * (2 * ell + 1)
    window /= window.sum(axis=1, keepdims=True)
    return (edges[:-1] + edges[1:] - 1) / 2, ell, window
