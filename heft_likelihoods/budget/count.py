"""The number of simulations that an emulator needs, from its learning curve on surrogate simulations."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, comb
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from heft_likelihoods.budget.surrogate import SurrogateSet, SurrogateSource
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES
from heft_likelihoods.training.boxes import TIER_2, ParameterBounds, is_within_bounds
from heft_likelihoods.training.designs import DESIGN_BUILDERS, build_design
from heft_likelihoods.training.fits.ratio import MIN_SAMPLE_COUNT
from heft_likelihoods.training.fits.regression import Recipe, fit_expansion
from heft_likelihoods.training.report import format_markdown_table
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K, SURROGATE_Z, draw_noise

SAFETY_FACTORS = {"physical": 2.0, "parameters": 1.1}
"""The required ratio of N-body to surrogate simulations, by `Recipe.inputs`; see `docs/guides/budget.md`."""
MIN_N_BODY_COUNT = 12
"""With fewer simulations, the error of a fit to Aemulus ν in tier 1 exceeds 1%."""
MIN_VALIDATED_ERRORS = {"narrow": 0.002, "wide": 0.007}
"""The smallest errors measured on N-body results: Kun, whose bounds resemble tier 2, and Aemulus ν in tier 1."""

_TEST_POINT_COUNT = 256
_TEST_Z_MASK = SURROGATE_Z <= 2.1  # at higher z, 1-loop theory is sufficient (Bartlett et al. 2025, section 3.5)
_MIN_FINAL_COUNT = 32  # the learning curve always extends to this size, to show the gain from more simulations
_ASYMPTOTIC_COUNT = 512  # above this size, no recipe's learning curve steepens
_RELATIVE_COUNT_TOLERANCE = 0.05
_MAX_LN_ERROR = 10  # prevents overflow where a fit is ill-conditioned


@dataclass(frozen=True, eq=False)
class ErrorTarget:
    """An upper limit on an emulator's error at test cosmologies.

    Attributes:
        error: The limit: a fraction of P at every k, or, with `response`, a multiple of σ in every band power.
        percentile: The percentile over the test cosmologies to which the limit applies.
        kmax: The largest wavenumber, in h/Mpc.
        response: The derivative of a survey's band powers with respect to ln P, in units of σ, shape
            (band power, `SURROGATE_Z`, `SURROGATE_K`).
    """

    error: float
    percentile: float = 68
    kmax: float = 1.0
    response: NDArray | None = None

    @property
    def bin_count(self) -> int:
        """The number of `SURROGATE_K` up to `kmax`."""
        return int(np.count_nonzero(self.kmax * (1 + 1e-9) >= SURROGATE_K))

    def compute_metric(self, errors: NDArray) -> float:
        """Reduce fractional `errors` (cosmology, `SURROGATE_Z`, k ≤ kmax) to the number that `error` limits."""
        if self.response is None:
            return float(np.percentile(abs(errors[:, _TEST_Z_MASK]), self.percentile, axis=(0, 1)).max())
        # An emulator is extrapolated from its last k bin, so its error is constant beyond kmax.
        padded = np.pad(errors, [(0, 0), (0, 0), (0, len(SURROGATE_K) - errors.shape[2])], "edge")
        band_power_errors = np.tensordot(padded, self.response, ((1, 2), (1, 2)))
        return float(np.percentile(abs(band_power_errors), self.percentile, axis=0).max())

    def is_met_by(self, error: float) -> bool:
        """Return whether a constant fractional `error` at every z and k meets the target."""
        return self.compute_metric(np.full((1, len(SURROGATE_Z), self.bin_count), error)) <= self.error


@dataclass(frozen=True, eq=False)
class TrainingExperiment:
    """Repeated training of an emulator on noisy surrogate simulations.

    Attributes:
        parameter_bounds: The bounds of the training and test cosmologies.
        recipe: The settings of the fit.
        source: Computes the noiseless surrogate simulations.
        design_kind: A key of `DESIGN_BUILDERS`.
        design_count: The number of independent designs at each suite size.
        box_size: The simulations' box size in Mpc/h, which determines the noise.
        seed: The seed of the designs and of the noise.
    """

    parameter_bounds: ParameterBounds
    recipe: Recipe
    source: SurrogateSource
    design_kind: str = "maximin"
    design_count: int = 5
    box_size: float = 1000.0
    seed: int = 0

    @property
    def interpolation_threshold(self) -> int | None:
        """The number of polynomial terms in the cosmology alone: least squares is ill-conditioned at this size."""
        varying_count = sum(self.parameter_bounds[name][0] < self.parameter_bounds[name][1] for name in PARAMETER_NAMES)
        return comb(varying_count + self.recipe.order, varying_count) if self.recipe.inputs == "parameters" else None

    def compute_errors(
        self, simulation_count: int, bin_count: int = len(SURROGATE_K), has_noise: bool = True
    ) -> NDArray:
        """Train on the first `bin_count` k bins, and return fractional errors (design, test cosmology, z, k)."""
        test_set, test_inputs = self._test_data
        errors = []
        for index in range(self.design_count):
            rng = np.random.default_rng([self.seed, index])
            design_seed = int(rng.integers(2**31))
            points = DESIGN_BUILDERS[self.design_kind](self.parameter_bounds, simulation_count, design_seed)
            suite = self.source(points)
            ln_ratio = suite.ln_ratio + draw_noise(suite.linear_cb, self.box_size, rng) if has_noise else suite.ln_ratio
            inputs, curves = suite.compute_inputs(self.recipe.inputs), ln_ratio[:, :, None, :bin_count]
            expansion = fit_expansion(inputs, curves, self.recipe, allow_chaospy=False)  # `heft budget` needs no extra
            ln_errors = expansion(test_inputs)[:, :, 0] - test_set.ln_ratio[..., :bin_count]
            errors.append(np.expm1(ln_errors.clip(max=_MAX_LN_ERROR)))
        return np.array(errors)

    @cached_property
    def _test_data(self) -> tuple[SurrogateSet, NDArray]:
        """The noiseless test set and its regression inputs."""
        test_set = self.source(build_design(self.parameter_bounds, _TEST_POINT_COUNT, 2**31 + self.seed, "sobol"))
        return test_set, test_set.compute_inputs(self.recipe.inputs)


@dataclass(frozen=True)
class LearningCurve:
    """The error against the suite size, and the required sizes, which are None if the target is unreachable.

    Attributes:
        target_error: The value of `ErrorTarget.error`.
        errors: The error of each design, by suite size.
        safety_factor: The entry of `SAFETY_FACTORS`.
        interpolation_threshold: The suite size near which the error of ordinary least squares is largest.
        limiting_factor: The reason why the target is unreachable, if it is.
        min_validated_error: The entry of `MIN_VALIDATED_ERRORS`, if the target is smaller.
    """

    target_error: float
    errors: dict[int, list[float]]
    safety_factor: float
    interpolation_threshold: int | None
    limiting_factor: str | None = None
    min_validated_error: float | None = None

    @property
    def surrogate_count(self) -> int | None:
        """The minimum number of surrogate simulations with which the median design meets the target."""
        return self._find_min_count(percentile=50)

    @property
    def surrogate_count_range(self) -> tuple[int | None, int | None]:
        """The same number for the best design and for the worst design."""
        return self._find_min_count(percentile=0), self._find_min_count(percentile=100)

    @property
    def n_body_count(self) -> int | None:
        """The recommended number of N-body simulations."""
        if self.surrogate_count is None:
            return None
        return max(ceil(self.safety_factor * self.surrogate_count - 1e-9), MIN_N_BODY_COUNT)

    @property
    def is_at_minimum(self) -> bool:
        """Whether the smallest trainable suite meets the target, so that the curve does not cross it."""
        return self.surrogate_count == MIN_SAMPLE_COUNT

    def build_summary(self) -> dict[str, Any]:
        """Build the output of `heft budget count --json`."""
        return {
            "simulations": self.n_body_count,
            "stand_in_simulations": self.surrogate_count,
            "spread": self.surrogate_count_range,
            "at_floor": self.is_at_minimum,
            "status": "unreachable" if self.limiting_factor else "met",
            "fewest_real": MIN_N_BODY_COUNT,
            "goal": self.target_error,
            "errors": self.errors,
            "margin": self.safety_factor,
            "cliff": self.interpolation_threshold,
            "limit": self.limiting_factor,
            "unconfirmed_below": self.min_validated_error,
        }

    def format_report(self, is_in_sigma: bool = False) -> str:
        """Format the table of errors and the recommendation. Errors are in σ if `is_in_sigma`, else in percent."""

        def format_error(error: float) -> str:
            return f"{error:.2f} σ" if is_in_sigma else f"{100 * error:.3g}%"

        rows = [
            [count, *map(format_error, np.percentile(errors, [50, 0, 100]))] for count, errors in self.errors.items()
        ]
        table = format_markdown_table(["surrogate simulations", "median error", "best design", "worst design"], rows)
        if self.limiting_factor:
            return (
                f"{table}\n\nThe target of {format_error(self.target_error)} is unreachable. "
                f"It is limited by {self.limiting_factor}."
            )
        best_count, worst_count = self.surrogate_count_range
        lines = [
            f"{table}\n\n{self.surrogate_count} surrogate simulations meet the target of "
            f"{format_error(self.target_error)} ({best_count} for the best design, "
            f"{worst_count or f'over {max(self.errors)}'} for all)."
        ]
        if self.is_at_minimum:
            lines.append(f"{MIN_SAMPLE_COUNT} is the minimum for heft train; the table includes larger suites.")
        if self.interpolation_threshold:
            lines.append(
                f"Avoid about {self.interpolation_threshold} simulations, where this recipe's fit is ill-conditioned."
            )
        lines.append(
            f"Learning curves on N-body results require {self.safety_factor:g} times as many, and at least "
            f"{MIN_N_BODY_COUNT}: {self.n_body_count} N-body simulations."
        )
        if self.min_validated_error:
            lines.append(
                "For such parameter bounds, those curves are validated only down to "
                f"{self.min_validated_error:.1%}. The target is smaller, so the count is based on HMcode only: run "
                "that many simulations, check the report of heft train, and extend the suite."
            )
        return "\n".join(lines)

    def _find_min_count(self, percentile: float) -> int | None:
        """Find the smallest suite size at which `percentile` of the designs' errors meets the target."""
        if self.limiting_factor:
            return None
        errors_by_count = {count: np.percentile(errors, percentile) for count, errors in self.errors.items()}
        counts = (count for count, error in errors_by_count.items() if error <= self.target_error)
        return min(counts, default=None)


def count_simulations(
    experiment: TrainingExperiment, target: ErrorTarget, max_count: int = 2048, source_error: float = 0.0
) -> LearningCurve:
    """Find the smallest suite that meets `target`, to within 5%.

    Args:
        experiment: The training setup.
        target: The error to meet.
        max_count: The largest suite size to try.
        source_error: The fractional error of `experiment.source`. A target below twice this is unreachable.
    """
    errors: dict[int, list[float]] = {}
    curve = LearningCurve(
        target.error, errors, SAFETY_FACTORS[experiment.recipe.inputs], experiment.interpolation_threshold
    )

    def measure_errors(count: int, has_noise: bool = True) -> list[float]:
        progress.set_description(f"training on {count}")
        progress.update()
        errors_by_design = experiment.compute_errors(count, target.bin_count, has_noise)
        return [target.compute_metric(design_errors) for design_errors in errors_by_design]

    limiting_factor = None
    with tqdm(disable=None, leave=False, unit=" sizes") as progress:
        for count in _list_suite_sizes(max_count):
            errors[count] = measure_errors(count)
            is_met = max(errors[count]) <= target.error
            if (is_met and count >= _MIN_FINAL_COUNT) or _has_plateaued(errors, target.error, max_count):
                break
        while sufficient_count := curve.surrogate_count:  # bisection
            gap = sufficient_count - max((size for size in errors if size < sufficient_count), default=sufficient_count)
            if gap <= max(1, _RELATIVE_COUNT_TOLERANCE * sufficient_count):
                break
            errors[sufficient_count - gap // 2] = measure_errors(sufficient_count - gap // 2)
        if not sufficient_count:
            noiseless_errors = measure_errors(count, has_noise=False)
            limiting_factor = _describe_limiting_factor(experiment, count, errors[count], noiseless_errors, max_count)
    if sufficient_count and not target.is_met_by(2 * source_error):
        limiting_factor = f"the {source_error:.2%} error of the surrogate fit to HMcode. Use --direct"
    is_narrow = is_within_bounds(experiment.parameter_bounds, TIER_2)
    min_validated_error = MIN_VALIDATED_ERRORS["narrow" if is_narrow else "wide"]
    return replace(
        curve,
        errors=dict(sorted(errors.items())),
        limiting_factor=limiting_factor,
        min_validated_error=None if target.is_met_by(min_validated_error) else min_validated_error,
    )


def _list_suite_sizes(max_count: int) -> list[int]:
    """List sizes from `MIN_SAMPLE_COUNT` to `max_count`, in steps of a factor √2."""
    return sorted(
        {min(max_count, round(MIN_SAMPLE_COUNT * 2 ** (step / 2))) for step in range(2 * max_count.bit_length())}
    )


def _has_plateaued(errors: dict[int, list[float]], target_error: float, max_count: int) -> bool:
    """Return whether the power law of the last doubling, extrapolated to `max_count`, exceeds `target_error`."""
    counts = list(errors)
    if counts[-1] < _ASYMPTOTIC_COUNT:
        return False
    previous_error, last_error = np.median(errors[counts[-3]]), np.median(errors[counts[-1]])
    return bool(last_error * min(last_error / previous_error, 1) ** np.log2(max_count / counts[-1]) > target_error)


def _describe_limiting_factor(
    experiment: TrainingExperiment, count: int, noisy_errors: list[float], noiseless_errors: list[float], max_count: int
) -> str:
    """Describe the dominant source of error at `count`, the largest suite size that was tried."""
    if np.median(noiseless_errors) ** 2 < np.median(noisy_errors) ** 2 / 2:
        return f"the sample variance of boxes of {experiment.box_size:g} Mpc/h, after control variates. Increase --side"
    if count == max_count < _ASYMPTOTIC_COUNT:
        return f"the maximum of {max_count} simulations. Increase --most"
    return "the recipe's polynomial, whose error is similar without noise. Narrow the parameter bounds, or lower --kmax"
