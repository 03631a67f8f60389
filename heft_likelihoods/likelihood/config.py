"""The options of `AngularSpectra`, and the tracers and spectra that they select."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from heft_likelihoods.core.configuration import Options
from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.core.extensions import load_extension
from heft_likelihoods.data.dataset_builder import validate_tracer_names
from heft_likelihoods.data.text_tables.readers import TableColumn
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.statistics.base import Statistic, StatisticKey
from heft_likelihoods.tracers.baryons import BARYON_MODELS
from heft_likelihoods.tracers.kinds import BiasModel, Kind, get_terms
from heft_likelihoods.tracers.modifiers import PowerModifier
from heft_likelihoods.tracers.parameters import format_tracer_suffix
from heft_likelihoods.tracers.terms import TracerTerm

TracerPair = tuple[str, str]


class TracerOptions(Options):
    """The options of one entry of `tracers`."""

    kind: Kind | None = None
    terms: tuple[str, ...] = ()  # import paths of further `TracerTerm` classes
    bias: BiasModel | None = None
    kmax: PositiveFloat | None = None
    bz: str | TableColumn | None = None
    beam: bool | str | TableColumn | None = None
    nside: PositiveInt | None = None
    normalise_windows: bool | None = None  # the default for every spectrum of this tracer


class SpectrumOptions(Options):
    """The options of one entry of `spectra`."""

    tracers: TracerPair
    statistic: str | None = None  # None selects every statistic of the pair
    ell: tuple[float | None, float | None] = (None, None)
    range: tuple[float | None, float | None] = (None, None)  # on the coordinate of any other statistic
    transfer: str | TableColumn | None = None
    normalise_windows: bool | None = None
    check_window_ell: bool = True

    def get_range(self, statistic: Statistic) -> tuple[float | None, float | None]:
        """Return the limits on the coordinate of `statistic`."""
        return self.ell if isinstance(statistic, BandPowers) else self.range


class PriorOptions(Options):
    """A Gaussian prior: `loc` and `scale` for one parameter, or a covariance source for n(z) bin amplitudes."""

    loc: float | None = None
    scale: PositiveFloat | None = None
    cov: str | None = None
    realisations: str | None = None
    published: Literal["full", "diagonal"] | None = None
    tracers: tuple[str, ...] | None = None
    sample: bool = False

    @model_validator(mode="after")
    def _validate_prior_source(self) -> Self:
        source_count = sum(value is not None for value in (self.scale, self.cov, self.realisations, self.published))
        # `sample` alone selects the prior stored with the data.
        if source_count > 1 or not (source_count or self.sample):
            raise ValueError("give exactly one of scale, cov, realisations and published.")
        if self.scale is None and self.loc is not None:
            raise ValueError("loc requires scale; the mean of the n(z) bin amplitudes is the n(z) itself.")
        if self.scale is not None and (self.sample or self.tracers):
            raise ValueError(
                "sample and tracers apply only to n(z) bin amplitudes. To sample a parameter, move it to params."
            )
        return self


class LikelihoodOptions(Options):
    """The options of `AngularSpectra`."""

    data: str | dict[str, Any] | None = None
    tracers: dict[str, TracerOptions | None] = {}  # noqa: RUF012  (pydantic copies defaults)
    spectra: tuple[SpectrumOptions, ...] | None = None
    every_spectrum: bool = False
    baryons: Literal["counterterm", "amod", "none"] | None = None  # None is the counterterm, not stated by the user
    power_modifiers: tuple[str, ...] = ()  # import paths of `PowerModifier` classes
    alignments: Literal["nla", "none"] = "nla"
    projection: Literal["auto", "limber", "exact", "debiased"] = "auto"
    rsd: bool = True
    reference: Literal["exact", "camb"] = "exact"
    correction: str | None = None
    mock: Literal["limber", "exact", "camb"] | None = None
    extrapolate: bool = False
    allow_poor_fit: bool = False
    n_mocks: PositiveInt | None = None
    fiducial: str | dict[str, float] | None = None
    marginalise: dict[str, PriorOptions | None] = {}  # noqa: RUF012

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.projection != "debiased" and (self.correction or self.reference != "exact"):
            raise ValueError(
                f"correction and reference require `projection: debiased`; this run has {self.projection}."
            )
        if self.every_spectrum and self.spectra is not None:
            raise ValueError("give either spectra or every_spectrum.")
        return self

    @property
    def mock_projection(self) -> str:
        """The projection of a survey's mock: `mock`, else "limber" under `projection: limber`, else `reference`."""
        return self.mock or ("limber" if self.projection == "limber" else self.reference)

    @property
    def kinds(self) -> dict[str, Kind | None]:
        """The kinds that the user stated, and None for each tracer that they removed."""
        return {
            name: tracer.kind if tracer else None for name, tracer in self.tracers.items() if not tracer or tracer.kind
        }


@dataclass(frozen=True)
class Selection:
    """The tracers and spectra that a likelihood uses, before scale cuts."""

    kinds: Mapping[str, Kind]
    tracers: Mapping[str, TracerOptions]  # `bias` is set for all galaxies
    spectra: Mapping[StatisticKey, SpectrumOptions]  # keyed and ordered as in the data
    terms: Mapping[str, tuple[TracerTerm, ...]]  # of each tracer
    modifiers: tuple[PowerModifier, ...]
    statistic_types: Mapping[str, type[Statistic]]  # by name
    has_default_ranges: bool = False  # whether the ranges of ℓ are a data set's defaults, which kmax may shorten
    source_names: tuple[str, ...] = ()  # the tracers with an n(z), whose shift and stretch apply to any term

    def has_clustering(self, name: str) -> bool:
        """Return whether the tracer `name` counts sources that cluster."""
        return any(term.is_clustering for term in self.terms[name])


def select_spectra(
    options: LikelihoodOptions,
    kinds: Mapping[str, Kind],
    keys: Sequence[StatisticKey],
    source: str,
    statistic_types: Collection[type[Statistic]] = (BandPowers,),
) -> Selection:
    """Select tracers and spectra from a data set.

    Args:
        options: The likelihood's options.
        kinds: The kind of each tracer in the data.
        keys: The statistics in the data, in order.
        source: The data's name in error messages.
        statistic_types: The classes of those statistics.
    """
    removed_tracers = {name for name, tracer in options.tracers.items() if tracer is None}
    entries = [spectrum for spectrum in options.spectra or () if removed_tracers.isdisjoint(spectrum.tracers)]
    referenced_tracers = [*options.tracers, *(name for spectrum in entries for name in spectrum.tracers)]
    validate_tracer_names(source, [name for name in referenced_tracers if name not in removed_tracers], kinds)
    keys = [key for key in keys if removed_tracers.isdisjoint(key.tracers)]
    if options.spectra is None:
        entries_by_key = {
            key: SpectrumOptions(tracers=key.tracers)
            for key in keys
            if options.every_spectrum or _is_used_by_default(key.tracers, kinds)
        }
    else:
        entries_by_key = _match_entries(entries, keys, source)
    spectra = {key: entries_by_key[key] for key in keys if key in entries_by_key}
    if not spectra:
        available_keys = ", ".join(map(str, keys))
        raise InputError(f"{source}: no spectrum is selected. List some under `spectra`. It has: {available_keys}.")

    used_kinds = {name: kind for name, kind in kinds.items() if any(name in key.tracers for key in spectra)}
    _validate_suffixes(used_kinds, source)
    tracers = {
        name: _resolve_tracer_options(name, kind, options.tracers.get(name)) for name, kind in used_kinds.items()
    }
    terms = {
        name: (*get_terms(used_kinds[name], tracer.bias), *(load_extension(path, TracerTerm) for path in tracer.terms))  # type: ignore[type-abstract]
        for name, tracer in tracers.items()
    }
    extensions = (load_extension(path, PowerModifier) for path in options.power_modifiers)  # type: ignore[type-abstract]
    types_by_name = {statistic_type.name: statistic_type for statistic_type in statistic_types}
    return Selection(used_kinds, tracers, spectra, terms, (*BARYON_MODELS.values(), *extensions), types_by_name)


def format_tracer_pairs(pairs: Collection[TracerPair]) -> str:
    """Format tracer pairs for messages, as in "a x b, a x c"."""
    return ", ".join(f"{first} x {second}" for first, second in pairs)


def _is_used_by_default(pair: TracerPair, kinds: Mapping[str, Kind]) -> bool:
    """Return whether the spectrum of `pair` is selected when the option `spectra` is absent."""
    first, second = (kinds[name] for name in pair)
    return not ({first, second} <= {"cmb_lensing", "custom"} or (first == second == "galaxies" and pair[0] != pair[1]))


def _match_entries(
    entries: Sequence[SpectrumOptions], keys: Sequence[StatisticKey], source: str
) -> dict[StatisticKey, SpectrumOptions]:
    """Return the entry of `spectra` that selects each of `keys`."""
    entries_by_key: dict[StatisticKey, SpectrumOptions] = {}
    for entry in entries:
        matches = [
            key for key in keys if set(key.tracers) == set(entry.tracers) and entry.statistic in (None, key.statistic)
        ]
        if not matches:
            missing_key = StatisticKey(entry.statistic or BandPowers.name, entry.tracers)
            raise InputError(f"{source} has no spectrum {missing_key}. It has: {', '.join(map(str, keys))}.")
        if repeated_keys := [key for key in matches if key in entries_by_key]:
            raise InputError(f"spectra: {repeated_keys[0]} is listed twice.")
        _validate_entry_options(entry, matches)
        entries_by_key |= dict.fromkeys(matches, entry)
    return entries_by_key


def _validate_entry_options(entry: SpectrumOptions, keys: Sequence[StatisticKey]) -> None:
    """Raise `InputError` if `entry` has an option that applies to none of the statistics `keys`."""
    is_band_powers = [key.statistic == BandPowers.name for key in keys]
    stated_names = entry.model_dump(exclude_defaults=True).keys() - {"tracers", "statistic"}
    if all(is_band_powers) and "range" in stated_names:
        raise InputError(f"spectra: {keys[0]} has band powers, whose limits are set by `ell`, not `range`.")
    if not any(is_band_powers) and (unused_names := sorted(stated_names - {"range"})):
        raise InputError(f"spectra: `{unused_names[0]}` applies only to band powers. For {keys[0]}, set `range`.")


def _validate_suffixes(names: Collection[str], source: str) -> None:
    """Raise `InputError` if two tracers would have the same suffix in parameter names."""
    owners = {"matter": "the baryon parameters"}
    for name in names:
        suffix = format_tracer_suffix(name)
        if (owner := owners.setdefault(suffix, repr(name))) != repr(name):
            raise InputError(f"{source}: {name!r} and {owner} would share the suffix _{suffix}. Rename the tracer.")


def _resolve_tracer_options(name: str, kind: Kind, options: TracerOptions | None) -> TracerOptions:
    """Return validated `options` with `kind` and, for galaxies, `bias` set."""
    options = options or TracerOptions()
    if kind != "galaxies" and (options.bias or options.bz):
        raise InputError(f"tracers.{name}: bias and bz are for galaxies, and this tracer is {kind}.")
    if kind == "custom" and not options.terms:
        raise InputError(f"tracers.{name}: a tracer of kind custom needs `terms`, a list of import paths.")
    if options.bz and options.bias == "heft":
        raise InputError(f"tracers.{name}: bz is a table of linear bias. Set `bias: linear`.")
    bias = options.bias or ("linear" if options.bz else "heft")
    return options.model_copy(update={"kind": kind, "bias": bias if kind == "galaxies" else None})


def build_unknown_parameter_error(name: str, valid_names: Collection[str], location: str) -> InputError:
    """Return the error for the parameter `name`, which is not among `valid_names`."""
    return InputError(f"{location}: unknown parameter {name!r}. {format_suggestion(name, valid_names)}")
