"""The commented run file that `heft init` writes."""

import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import yaml
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.reader import read_dataset
from heft_likelihoods.data.sacc.kinds import UnknownKindError
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.likelihood.config import format_tracer_pairs
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.tracers.bias import FIRST_ORDER_BIAS, LINEAR_BIAS
from heft_likelihoods.tracers.kinds import Kind
from heft_likelihoods.tracers.lensing import SHEAR_CALIBRATION
from heft_likelihoods.tracers.parameters import Nuisance, format_tracer_suffix
from heft_likelihoods.tracers.redshifts import SHIFT
from heft_likelihoods.workflows.init.initial_config import BIAS_RANGE, InitialConfig, build_initial_config

_SHIFT_PRIOR_WIDTHS = {"galaxies": 0.005, "shear": 0.01}  # times 1 + z
_CALIBRATION_PRIOR_WIDTH = 0.01
_MAX_TRANSPORT_DIMENSION = 50  # runs with more sampled parameters use NUTS
_LOG_AMPLITUDE_MARGIN = 0.01  # keeps the rounded prior on logA within the emulator bounds
_PROPOSAL_WIDTHS = {"logA": 0.01, "omch2": 0.001, "H0": 0.5, "ns": 0.005}
_BIAS_PROPOSAL_WIDTH = 0.02
_LATEX_LABELS = {"omch2": r"\Omega_c h^2", "H0": "H_0", "ns": "n_s"}
_MAX_ELL_DECIMALS = 7
_COMMENT_WIDTH = 118


class _PlaceholderPrior(NamedTuple):
    """A zero-mean Gaussian prior on a calibration parameter, which the user must replace."""

    name: str
    scale: float
    is_marginalised: bool


def write_initial_config(
    source: Path, output: Path, kinds: Mapping[str, Kind | None], has_beam: bool | None
) -> list[str]:
    """Write a run file for a SACC file, after checking that the run initialises.

    Args:
        source: The SACC file.
        output: The run file.
        kinds: Tracer kinds that override or complete those of the file. None excludes a tracer.
        has_beam: Whether the band powers include the stored beams, or None if unknown.

    Returns:
        The notes for the user, which are also the run file's leading comments.
    """
    data, unknown_tracers = _read_known_tracers(source, kinds)
    model = load_emulator()
    excluded_tracers = [name for name, kind in kinds.items() if kind is None] + unknown_tracers
    run_file = _RunFile(
        data=data,
        config=build_initial_config(data, model, has_beam),
        bounds=model.box,
        source=source.resolve(),
        path=output.resolve(),
        unknown_tracers=unknown_tracers,
        excluded_tracers=excluded_tracers,
        has_beam=has_beam,
    )
    try:
        parameter_count, band_power_count = run_file.initialise_run()
    except InputError:  # the linearisation in dz and m is too inaccurate for these data
        run_file = replace(run_file, is_calibration_marginalised=False)
        parameter_count, band_power_count = run_file.initialise_run()
    sampler = "Transport" if parameter_count <= _MAX_TRANSPORT_DIMENSION else "NUTS"
    run_file = replace(run_file, sampler=sampler, band_power_count=band_power_count)
    run_file.write_file()
    return list(run_file.iterate_notes())


def _read_known_tracers(source: Path, kinds: Mapping[str, Kind | None]) -> tuple[Dataset, list[str]]:
    """Return the data without the tracers whose kind can't be inferred, and the names of those tracers."""
    unknown_tracers: list[str] = []
    while True:
        try:
            return read_dataset(source, {**kinds, **dict.fromkeys(unknown_tracers)}), unknown_tracers
        except UnknownKindError as error:
            unknown_tracers.append(error.tracer)
        except InputError as error:
            if unknown_tracers:
                raise InputError(f"{error} {_format_kind_hint(unknown_tracers)}") from None
            raise InputError(str(error)) from None


def _format_kind_hint(unknown_tracers: list[str]) -> str:
    return (
        f"The file doesn't specify the kind of {', '.join(map(repr, unknown_tracers))}. To use it, run `heft init` "
        f"with --kind {unknown_tracers[0]!r} cmb_lensing, or galaxies, or shear."
    )


@dataclass(frozen=True, eq=False)
class _RunFile:
    """The contents of a run file, and their formatting as YAML."""

    data: Dataset
    config: InitialConfig
    bounds: Mapping[str, tuple[float, float]]
    source: Path
    path: Path
    unknown_tracers: list[str]  # whose kind can't be inferred
    excluded_tracers: list[str]  # those, and any that the user excluded
    has_beam: bool | None
    is_calibration_marginalised: bool = True  # of shear
    sampler: str = "Transport"
    band_power_count: int = 0  # after the scale cuts of the initialised run

    def initialise_run(self) -> tuple[int, int]:
        """Initialise the run in a temporary directory, and return its counts of sampled parameters and band powers."""
        with tempfile.TemporaryDirectory() as directory:
            trial_file = replace(self, path=Path(directory, "trial.yaml"))
            trial_file.write_file()
            model = open_model(trial_file.path)
        (likelihood,) = model.likelihood.values()
        return model.prior.d(), len(likelihood.term.data.values)

    def write_file(self) -> None:
        header_lines = _format_comment(
            f"Initial run file for {self.source.name}, written by `heft init`. Run it with cobaya-run."
        )
        note_lines = [line for note in self.iterate_notes() for line in _format_comment(f"- {note}")]
        lines = [
            *header_lines,
            *note_lines,
            "theory:",
            "  heft_likelihoods.HEFT:",
            *self._format_likelihood(),
            *self._format_params(),
        ]
        lines += ["sampler:", f"  heft_likelihoods.{self.sampler}:  # or Cobaya's `mcmc:`"]
        lines += [f"output: {_quote_yaml('chains/' + format_tracer_suffix(self.path.stem))}"]
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text("\n".join([*lines, ""]), encoding="utf-8")

    def iterate_notes(self) -> Iterator[str]:
        """Yield the warnings, and the notes on excluded data and placeholders."""
        yield from self.config.warnings
        if self.unknown_tracers:
            yield f"Excluded: {_format_kind_hint(self.unknown_tracers)}"
        if self.data.excluded_summary:
            yield f"Excluded, as they aren't E-mode spectra of the run's tracers: {self.data.excluded_summary}."
        for reason in dict.fromkeys(self.config.exclusion_reasons.values()):
            pairs = [pair for pair, pair_reason in self.config.exclusion_reasons.items() if pair_reason == reason]
            yield f"Excluded, as they are {reason}: {format_tracer_pairs(pairs)}."
        cut_note = " The comment on each spectrum lists its cuts and their reasons." if self.config.cut_reasons else ""
        yield f"The run uses {self.band_power_count} of {len(self.data.values)} band powers.{cut_note}"
        beam_tracers = [name for name in self.config.tracer_models if self.data.tracers[name].beam]
        if beam_tracers and self.has_beam is None:
            yield (
                f"The file stores a beam for {', '.join(beam_tracers)}, but not whether it was deconvolved, so only "
                "the band powers insensitive to it are used. For the others, run `heft init` with --beam or --no-beam."
            )
        if nside := _infer_nside(self.data):
            yield (
                f"The windows end at ell = {3 * nside - 1}, as NaMaster's do for maps of nside {nside}. Set "
                f"`nside: {nside}` for each tracer whose pixel window is not deconvolved from the band powers."
            )
        if list(self._iterate_placeholder_priors()):
            yield "The priors on dz and m are PLACEHOLDERS. Replace them with your survey's calibration."

    def _format_likelihood(self) -> Iterator[str]:
        yield from ("likelihood:", "  heft_likelihoods.AngularSpectra:", f"    data: {_quote_yaml(self.source)}")
        yield "    tracers:  # also: kmax, nside"
        for name, tracer in self.data.tracers.items():
            options = self.config.tracers.get(name)
            bias = f", bias: {options.bias}" if options and options.bias else ""
            beam = f", beam: {str(bool(self.has_beam)).lower()}" if tracer.beam else ""
            is_linear = options is not None and options.bias == "linear"
            comment = "  # too much of its n(z) is above the maximum redshift of HEFT bias" if is_linear else ""
            yield f"      {_quote_yaml(name)}: {{kind: {tracer.kind}{bias}{beam}}}{comment}"
        yield from (f"      {_quote_yaml(name)}: null" for name in self.excluded_tracers)
        yield "    spectra:"
        for spectrum in self.data.spectra:
            pair = spectrum.tracers
            entry = f"tracers: [{_quote_yaml(pair[0])}, {_quote_yaml(pair[1])}]"
            if pair in self.config.ell_ranges:
                low, high = self.config.ell_ranges[pair]
                low_text, high_text = _format_ell_range(spectrum.ell, low, high)
                entry += f", ell: [{low_text}, {high_text if self.config.has_upper_limits else 'null'}]"
                if pair in self.config.normalise_windows:
                    entry += f", normalise_windows: {str(self.config.normalise_windows[pair]).lower()}"
                cut_reasons = self.config.cut_reasons.get(pair)
                comment = f"  # cut: {'; '.join(cut_reasons)}" if cut_reasons else ""
                yield f"      - {{{entry}}}{comment}"
        yield "    projection: auto  # Limber's approximation wherever its error is negligible"
        marginalised_priors = [prior for prior in self._iterate_placeholder_priors() if prior.is_marginalised]
        if marginalised_priors or self.data.priors:
            yield "    fiducial: auto  # expand the marginalised calibration about the best fit"
        yield "    marginalise:  # shot noise and HEFT's counterterms are marginalised by default"
        for prior in marginalised_priors:
            yield f"      {prior.name}: {{loc: 0, scale: {prior.scale:.2g}}}  # PLACEHOLDER"
        if self.data.priors:
            yield "      # The n(z) uncertainties that the file stores are also marginalised."

    def _iterate_placeholder_priors(self) -> Iterator[_PlaceholderPrior]:
        """Yield the placeholder priors. Those of galaxies are sampled, since narrow n(z) aren't linear in dz."""
        names_with_priors = {name for prior in self.data.priors for name in prior.tracers}
        for name, tracer_model in self.config.tracer_models.items():
            kind = self.data.tracers[name].kind
            is_marginalised = self.is_calibration_marginalised and kind == "shear"
            if kind in _SHIFT_PRIOR_WIDTHS and name not in names_with_priors:
                scale = _SHIFT_PRIOR_WIDTHS[kind] * (1 + tracer_model.mean_z)
                yield _PlaceholderPrior(Nuisance(SHIFT, (name,)).name, scale, is_marginalised)
            if kind == "shear":
                calibration_name = Nuisance(SHEAR_CALIBRATION, (name,)).name
                yield _PlaceholderPrior(calibration_name, _CALIBRATION_PRIOR_WIDTH, is_marginalised)

    def _format_params(self) -> Iterator[str]:
        low, high = np.log(1e10 * np.array(self.bounds["As"])).round(2)
        log_bounds = low + _LOG_AMPLITUDE_MARGIN, high - _LOG_AMPLITUDE_MARGIN
        prior = _format_uniform_prior(log_bounds, float(np.log(1e10 * PLANCK.As)), _PROPOSAL_WIDTHS["logA"])
        yield "params:"
        yield "  # The uniform priors span the emulator bounds; the prior on ombh2 is from nucleosynthesis."
        yield rf"  logA: {{{prior}, drop: true, latex: '\ln(10^{{10}} A_s)'}}"
        yield "  As: {value: 'lambda logA: 1e-10 * np.exp(logA)', derived: false}"
        for name, latex in _LATEX_LABELS.items():
            prior = _format_uniform_prior(self.bounds[name], getattr(PLANCK, name), _PROPOSAL_WIDTHS[name])
            yield f"  {name}: {{{prior}, latex: '{latex}'}}"
        yield rf"  ombh2: {{prior: {{dist: norm, loc: {PLANCK.ombh2}, scale: 0.0005}}, latex: '\Omega_b h^2'}}"
        yield from ("  mnu: 0.06", "  w: -1", "  wa: 0")
        if self.config.biases:
            yield "  # Each `ref` is fitted to the data at Planck's cosmology. b1 is Lagrangian: Eulerian bias - 1."
        for name, bias in self.config.biases.items():
            spec, offset = (FIRST_ORDER_BIAS, 1) if self.config.tracers[name].bias == "heft" else (LINEAR_BIAS, 0)
            bias_bounds = BIAS_RANGE[0] - offset, BIAS_RANGE[1] - offset
            prior = _format_uniform_prior(bias_bounds, round(bias - offset, 3), _BIAS_PROPOSAL_WIDTH)
            yield f"  {Nuisance(spec, (name,)).name}: {{{prior}}}"
        for name, scale, is_marginalised in self._iterate_placeholder_priors():
            if not is_marginalised:
                yield f"  {name}: {{prior: {{dist: norm, loc: 0, scale: {scale:.2g}}}}}  # PLACEHOLDER"
        yield "  # Higher-order biases, magnification, alignments and baryons are also sampled, unless fixed here."
        yield from (r"  omegam: {latex: '\Omega_m'}", r"  sigma8: {latex: '\sigma_8'}", "  S8: {latex: S_8}")


def _format_uniform_prior(bounds: tuple[float, float], centre: float, width: float) -> str:
    low, high = bounds
    return f"prior: {{min: {low:g}, max: {high:g}}}, ref: [{centre:.4g}, {width:g}], proposal: {width:g}"


def _infer_nside(data: Dataset) -> int | None:
    """Return the HEALPix resolution at whose band limit, 3 nside − 1, the windows end."""
    nside = (max(spectrum.window_ell[-1] for spectrum in data.spectra) + 1) / 3
    return int(nside) if nside > 1 and np.log2(nside).is_integer() else None


def _format_ell_range(ell: np.ndarray, low: float, high: float) -> tuple[str, str]:
    """Return ℓ limits, with the minimum number of decimals, that select exactly the `ell` from `low` to `high`."""
    for scale in 10.0 ** np.arange(_MAX_ELL_DECIMALS + 1):
        limits = np.floor(low * scale) / scale, np.ceil(high * scale) / scale
        if np.array_equal((ell >= limits[0]) & (ell <= limits[1]), (ell >= low) & (ell <= high)):
            return f"{limits[0]:.15g}", f"{limits[1]:.15g}"
    return f"{low:.17g}", f"{high:.17g}"


def _quote_yaml(text: str | Path) -> str:
    return yaml.safe_dump(str(text), default_style='"', width=np.inf).strip()


def _format_comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        printable, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
    )
