"""The comparison of chains: means and shifts, convergence, and the bounds that truncate a posterior."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.names import get_standard_name
from heft_likelihoods.inference.optimisation.goodness import describe_misfit

MAX_R_MINUS_1 = 0.1
MIN_EFFECTIVE_SAMPLES = 100
_REFERENCE_SAMPLE_SIZE = 400  # independent samples; the R − 1 that they give by chance is accepted
_MIN_SEGMENT_COUNT = 4  # for R − 1
_MIN_AUTOCORRELATION_ROWS = 20
_MAX_LAG_DIVISOR = 10  # of the row count, as in GetDist
# A Gaussian that is truncated 2.1σ from its mode has this fraction of its weight within this many σ of the bound.
_MAX_BOUNDARY_WEIGHT = 0.01
_BOUNDARY_WIDTH = 0.2
_TAIL_QUANTILE = 0.16  # 1σ below the median
_MAX_BOUND_RATIO = 3  # a positive bound does not truncate samples that all exceed it by this factor
_CONSTANT_TOLERANCE = 1e-6  # relative; a fixed quantity inherits the rounding errors of the stored parameters
_MAX_PRIOR_PULL = 2  # in σ of the prior
_MAX_PRIOR_WIDTH_RATIO = 0.9
_MAX_LISTED_ITEMS = 24


@dataclass(frozen=True, eq=False)
class BoundedSamples:
    """The bounds of a quantity, and weighted samples of it."""

    low: float
    high: float
    values: NDArray
    weights: NDArray


@dataclass(frozen=True)
class Flag:
    """A warning about a chain."""

    message: str
    tag: str | None = None  # shown with the chain's label, if the flag disqualifies the chain as a result


@dataclass(frozen=True)
class GoodnessOfFit:
    """The lowest χ² of a likelihood among a chain's samples; −2 ln L if the run recorded no `data_point_count`."""

    likelihood: str
    chi2: float
    data_point_count: int | None

    def __str__(self) -> str:
        if self.data_point_count is None:
            return f"{self.likelihood}: lowest chi2 (-2 ln L) = {self.chi2:.1f}; the number of data points is unknown."
        return f"{self.likelihood}: lowest chi2 = {self.chi2:.1f} for {self.data_point_count} data points."


@dataclass(frozen=True, eq=False)
class Chain:
    """The samples of one run after burn-in, with its files concatenated.

    Attributes:
        label: The name in tables and plots.
        columns: The values of each sampled and derived parameter, shape (sample_count,).
        weights: The weight of each sample.
        file_offsets: The index of the first sample of each file; empty unless the samples are Markov chains.
        ranges: The support of each sampled parameter's prior.
        normal_priors: The mean and σ of each normal prior.
        theory_bounds: Each quantity that the theory bounds.
        latex_labels: The LaTeX symbol of each parameter that has one.
        file_flags: The warnings from reading the files.
        goodness_of_fit: That of each likelihood.
    """

    label: str
    columns: Mapping[str, NDArray]
    weights: NDArray
    file_offsets: NDArray
    ranges: Mapping[str, tuple[float, float]]
    normal_priors: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    theory_bounds: Mapping[str, BoundedSamples] = field(default_factory=dict)
    latex_labels: Mapping[str, str] = field(default_factory=dict)
    file_flags: Sequence[Flag] = ()
    goodness_of_fit: Sequence[GoodnessOfFit] = ()

    @property
    def is_markov_chain(self) -> bool:
        return len(self.file_offsets) > 0

    def find_column_name(self, name: str) -> str | None:
        """Return the name of the column that holds the parameter `name`, which may be CAMB's or CLASS's."""
        aliases = [alias for alias in self.columns if get_standard_name(alias) == get_standard_name(name)]
        return name if name in aliases else next(iter(aliases), None)

    def find_varying_column(self, name: str) -> str | None:
        """Return the result of `find_column_name`, or None if that column is constant."""
        column_name = self.find_column_name(name)
        return column_name if column_name and np.ptp(self.columns[column_name]) > 0 else None

    def compute_moments(self, values: NDArray) -> tuple[float, float]:
        """Return the weighted mean and standard deviation of `values`, shape (sample_count,)."""
        mean = values[0] + np.average(values - values[0], weights=self.weights)
        return float(mean), float(np.sqrt(np.average((values - mean) ** 2, weights=self.weights)))

    @property
    def r_minus_1_limit(self) -> float:
        """The maximum R − 1 of a converged run. It grows with the number of parameters, as the sampling noise does."""
        degrees_of_freedom = len(self._segments) - 1
        # The largest eigenvalue of a Wishart matrix is near the upper limit of the Marchenko–Pastur distribution.
        eigenvalue = (len(self.ranges) ** 0.5 + degrees_of_freedom**0.5) ** 2 * (1 + 1 / degrees_of_freedom)
        return max(MAX_R_MINUS_1, eigenvalue / _REFERENCE_SAMPLE_SIZE)

    @cached_property
    def r_minus_1(self) -> float:
        """GetDist's Gelman–Rubin R − 1 in the worst direction, over four or more segments of the files."""
        from getdist.chains import Chains, WeightedSamples

        x, segments = self._sampled_values, self._segments
        if min(map(len, segments)) < 2 or not np.ptp(x, axis=0).all():
            return np.inf
        x = x / x.std(axis=0)  # the eigendecomposition fails for parameters whose scales differ greatly
        chains = [WeightedSamples(samples=x[rows], weights=self.weights[rows]) for rows in segments]
        eigenvalues = Chains(samples=x, weights=self.weights).getGelmanRubinEigenvalues(x.shape[1], chains)
        return np.inf if eigenvalues is None else float(eigenvalues.max())

    @cached_property
    def effective_samples(self) -> float:
        """The minimum effective sample size of the sampled parameters, from GetDist's autocorrelation length."""
        from getdist.chains import WeightedSamples

        if not self.is_markov_chain:
            return self.weights.sum() ** 2 / (self.weights**2).sum()
        x = self._sampled_values
        if len(x) < _MIN_AUTOCORRELATION_ROWS or not np.ptp(x, axis=0).all():
            return 1.0
        samples, lengths = WeightedSamples(samples=x, weights=self.weights), []
        for index in range(x.shape[1]):
            # GetDist sums up to the first small autocorrelation, and treats samples without one as independent.
            autocorrelation = np.append(samples.getAutocorrelation(index, len(x) // _MAX_LAG_DIVISOR), 0.0)
            lengths.append(samples.getCorrelationLength(index, corr=autocorrelation))
        return min(len(x), self.weights.sum() / max(lengths))

    @property
    def _sampled_values(self) -> NDArray:
        return np.transpose([self.columns[name] for name in self.ranges])

    @property
    def _segments(self) -> list[NDArray]:
        indices_by_file = np.split(np.arange(len(self.weights)), self.file_offsets[1:])
        segments_per_file = math.ceil(_MIN_SEGMENT_COUNT / len(indices_by_file))
        return [segment for indices in indices_by_file for segment in np.array_split(indices, segments_per_file)]


@dataclass(frozen=True)
class Estimate:
    """A parameter's mean and error in one chain, and its shift in σ from the reference, if it has one."""

    mean: float
    error: float
    shift: float | None


def select_parameters(chains: Sequence[Chain], requested_names: Sequence[str] = ()) -> list[str]:
    """Return `requested_names`, each of which must vary in some chain; by default, the parameters that vary in all."""
    valid_names = dict.fromkeys(name for chain in chains for name in chain.columns if chain.find_varying_column(name))
    for name in requested_names:
        if not any(chain.find_varying_column(name) for chain in chains):
            raise InputError(f"No chain varies a parameter {name!r}. {format_suggestion(name, valid_names)}")
    if requested_names:
        return list(dict.fromkeys(requested_names))
    names = [name for name in chains[0].columns if all(chain.find_varying_column(name) for chain in chains)]
    if not names:
        raise InputError(f"No parameter varies in all chains. Select among these: {', '.join(valid_names)}.")
    return names


def compute_estimates(chains: Sequence[Chain], name: str, truth: float | None = None) -> list[Estimate | None]:
    """Return each chain's estimate of the parameter `name`, or None where it does not vary.

    A shift is from `truth` in each chain's σ. Without `truth`, it is from the first chain's mean in that chain's σ.
    """
    estimates: list[Estimate | None] = []
    for chain in chains:
        column_name = chain.find_column_name(name)
        mean, error = chain.compute_moments(chain.columns[column_name]) if column_name else (0.0, 0.0)
        if not error:
            estimates.append(None)
        elif truth is not None:
            estimates.append(Estimate(mean, error, (mean - truth) / error))
        else:
            reference = estimates[0] if estimates else None
            estimates.append(Estimate(mean, error, (mean - reference.mean) / reference.error if reference else None))
    return estimates


def list_flag_messages(chain: Chain) -> list[str]:
    """Return the message of each of `find_flags`."""
    return [flag.message for flag in find_flags(chain)]


def find_flags(chain: Chain) -> list[Flag]:
    """Return the warnings about the files, goodness of fit, convergence, bounds and priors of `chain`."""
    flags = list(chain.file_flags)
    for fit in chain.goodness_of_fit:
        # The best sample's χ² exceeds the minimum by about the number of parameters, so none are subtracted.
        if fit.data_point_count and (misfit := describe_misfit(fit.chi2, fit.data_point_count, "data points")):
            flags.append(Flag(misfit, "bad fit"))
    if chain.is_markov_chain and chain.r_minus_1 > chain.r_minus_1_limit:
        flags.append(Flag(f"Not converged: R - 1 is above {chain.r_minus_1_limit:.2g}.", "not converged"))
    if chain.effective_samples < MIN_EFFECTIVE_SAMPLES:
        flags.append(Flag(f"Too short: fewer than {MIN_EFFECTIVE_SAMPLES} effective samples.", "too short"))
    if bounds := list(_find_truncating_bounds(chain.theory_bounds)):
        message = f"Truncated by the theory's parameter bounds: {_format_items(bounds)}."
        flags.append(Flag(message, "truncated by theory bounds"))
    return flags + _find_prior_flags(chain)


def _find_prior_flags(chain: Chain) -> list[Flag]:
    """Return the warnings about priors that truncate, conflict with or dominate the posterior."""
    prior_bounds = {
        name: BoundedSamples(low, high, chain.columns[name], chain.weights)
        for name, (low, high) in chain.ranges.items()
    }
    tensions, prior_dominated_names = [], []
    for name, (loc, scale) in chain.normal_priors.items():
        mean, error = chain.compute_moments(chain.columns[name])
        if abs(pull := (mean - loc) / scale) > _MAX_PRIOR_PULL:
            tensions.append(f"{name} ({pull:+.1f} sigma)")
        if error / scale > _MAX_PRIOR_WIDTH_RATIO:
            prior_dominated_names.append(name)
    items_by_heading = {
        "Truncated by a prior bound": list(_find_truncating_bounds(prior_bounds)),
        "In tension with a normal prior": tensions,
        "Dominated by a normal prior": prior_dominated_names,
    }
    return [Flag(f"{heading}: {_format_items(items)}.") for heading, items in items_by_heading.items() if items]


def _find_truncating_bounds(samples_by_name: Mapping[str, BoundedSamples]) -> Iterator[str]:
    """Yield each bound that truncates its samples, as an inequality."""
    for name, samples in samples_by_name.items():
        if np.ptp(samples.values) <= _CONSTANT_TOLERANCE * abs(samples.values).max():
            continue
        if _is_truncated_below(samples.values, samples.weights, samples.low):
            yield f"{name} >= {samples.low:g}"
        if _is_truncated_below(-samples.values, samples.weights, -samples.high):
            yield f"{name} <= {samples.high:g}"


def _is_truncated_below(values: NDArray, weights: NDArray, bound: float) -> bool:
    """Return whether the density of `values` is significant at their lower `bound`."""
    if np.isinf(bound) or 0 < _MAX_BOUND_RATIO * bound < values.min():
        return False
    distances = values - bound
    # The σ of a skewed distribution is set by its far tail, and can exceed the distance of its mode from the bound.
    tail_distance = np.quantile(distances, _TAIL_QUANTILE, weights=weights, method="inverted_cdf")
    scale = min(np.sqrt(np.cov(values, aweights=weights, ddof=0)), tail_distance)
    return bool(np.average(distances <= _BOUNDARY_WIDTH * max(scale, 0), weights=weights) > _MAX_BOUNDARY_WEIGHT)


def _format_items(items: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_ITEMS` of `items`, and count the rest."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return ", ".join(items[:_MAX_LISTED_ITEMS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
