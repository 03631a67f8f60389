"""Conversion of a fitted `Ratio` to an emulator file for both `HEFT` and `Boltzmann`."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.emulator.neural_emulator import Emulator
from heft_likelihoods.emulator.ratio import Ratio, build_template, serialise_ratio
from heft_likelihoods.training.boxes import MAX_EARLY_W, ParameterBounds
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.distil import Effort, distil, linear_model_for
from heft_likelihoods.training.suite import Suite
from heft_likelihoods.training.teachers.linear_theory import Lesson, TheorySpectra

_MIN_PADDING = 0.1  # as a fraction of the suite's span


@dataclass(frozen=True)
class RatioTeacher:
    """A `Teacher` that applies `ratio` to 1-loop spectra."""

    ratio: Ratio

    def __call__(self, lesson: Lesson) -> NDArray:
        linear = lesson.universe.compute_linear(lesson.z, WAVENUMBERS)
        return self.ratio.compute_spectra(lesson.universe.cosmology, lesson.z, linear, lesson.k)


def compute_suite_bounds(suite: Suite, ranges: ParameterBounds | None = None) -> ParameterBounds:
    """Compute the bounds of an emulator of `suite`: `ranges`, and the suite's span in the other parameters.

    Ω_m is bounded too, because a suite designed in other parameters does not sample the corners of those bounds.

    Raises:
        InputError: If `ranges` extend far beyond the suite's span.
    """
    spans = {
        name: (low, high)
        for name, low, high in zip(PARAMETER_NAMES, suite.params.min(0), suite.params.max(0), strict=True)
    }
    ranges = {name: limits for name, limits in (ranges or {}).items() if name in PARAMETER_NAMES}
    padding = max(_MIN_PADDING, 2 / len(suite))  # n simulations leave about 1/n of a range unsampled at each end
    for name, (low, high) in ranges.items():
        min_value, max_value = _pad_range(spans[name], padding)
        if low < min_value or high > max_value:
            raise InputError(
                f"The range {low:g} to {high:g} of {name} extends too far beyond the simulations of {suite.source}, "
                f"which span {spans[name][0]:g} to {spans[name][1]:g}. Narrow the range."
            )
    ranges = spans | ranges
    early_w = suite.params[:, PARAMETER_NAMES.index("w")] + suite.params[:, PARAMETER_NAMES.index("wa")]
    max_early_w = min(ranges["w"][1] + ranges["wa"][1], max(early_w.max(), MAX_EARLY_W))
    ranges["w + wa"] = ranges["w"][0] + ranges["wa"][0], max_early_w
    omega_m = [float(cosmology.omega_m) for cosmology in suite.cosmologies]
    ranges["omega_m"] = _pad_range((min(omega_m), max(omega_m)), padding)
    return {name: (float(low), float(high)) for name, (low, high) in ranges.items()}


def distil_ratio(
    ratio: Ratio,
    parameter_bounds: ParameterBounds,
    effort: Effort,
    cache: str | Path | None = None,
    executor: Executor | None = None,
) -> Emulator:
    """Train a neural emulator on `ratio`. CLASS runs only if `parameter_bounds` exceed the built-in emulator's."""
    teacher, linear = RatioTeacher(ratio), linear_model_for(parameter_bounds, load_emulator())
    return distil(teacher, parameter_bounds, ratio.fields, ratio.k[-1], ratio.zmax, effort, linear, cache, executor)


def compute_distillation_errors(emulator: Emulator, ratio: Ratio, z: NDArray, point_count: int = 24) -> NDArray:
    """Compute the errors of `emulator` against `ratio` at test cosmologies, shape (cosmology, z, pair, `ratio.k`)."""
    errors = []
    for point in build_design(emulator.box, point_count, seed=2, kind="sobol"):
        linear = TheorySpectra(emulator.linear, Cosmology(**point)).compute_linear(z, WAVENUMBERS)
        spectra = emulator.basis_spectra(point, z, ratio.k)
        emulated_correction = build_template(ratio.fields, z, ratio.k, linear).extract_correction(spectra)
        errors.append(emulated_correction - ratio.compute_correction(Cosmology(**point), z, linear[1], ratio.k))
    return np.array(errors)


def save_emulator(path: str | Path, emulator: Emulator, ratio: Ratio, provenance: Mapping[str, Any]) -> None:
    """Write `emulator` and `ratio` to one file, with `provenance` as the header entry `made_from`."""
    arrays, header = serialise_ratio(ratio)
    emulator.save(path, arrays, {**header, "made_from": dict(provenance)})


def _pad_range(span: tuple[float, float], fraction: float) -> tuple[float, float]:
    """Extend `span` at each end by `fraction` of its width, plus a rounding tolerance."""
    padding = fraction * (span[1] - span[0]) + 1e-9 * max(map(abs, span))
    return span[0] - padding, span[1] + padding
