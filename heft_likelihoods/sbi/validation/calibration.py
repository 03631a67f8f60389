"""Simulation-based calibration (Talts et al. 2018, arXiv:1804.06788): true values rank uniformly among samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from tqdm import tqdm

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.compression import assign_folds
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions
from heft_likelihoods.sbi.flows.parameter_names import compute_derived_parameters
from heft_likelihoods.sbi.flows.training import train_ensemble
from heft_likelihoods.sbi.flows.training_set import TrainingSet

FALSE_POSITIVE_RATE = 0.01
_SAMPLE_COUNT = 200  # posterior samples per mock
_LEGENDRE_ORDER = 4
_MIN_DECISIVE_GROUP_COUNT = 200
_MIN_GROUP_COUNT = 30  # the test's χ² is at most the number of groups, so with fewer it has almost no power


@dataclass(frozen=True, eq=False)
class PosteriorEstimates:
    """Posterior statistics of test mocks. Mappings are keyed by parameter, and every array has shape (mock_count,).

    Attributes:
        mean: Posterior mean.
        sigma: Posterior standard deviation.
        truth: True value, for the parameters where it is known.
        rank: Posterior probability below the true value.
        groups: Simulation label.
        is_outlier: Whether the `OutlierDetector` rejects the mock.
    """

    mean: Mapping[str, NDArray]
    sigma: Mapping[str, NDArray]
    truth: Mapping[str, NDArray]
    rank: Mapping[str, NDArray]
    groups: NDArray
    is_outlier: NDArray

    @cached_property
    def p_values(self) -> dict[str, float]:
        """The p-value of each parameter's rank uniformity."""
        return {name: compute_uniformity_p_value(ranks, self.groups) for name, ranks in self.rank.items()}

    @property
    def failures(self) -> list[str]:
        """The parameters with non-uniform ranks, at a family-wise error rate of `FALSE_POSITIVE_RATE`."""
        return [name for name, p in self.p_values.items() if p < FALSE_POSITIVE_RATE / len(self.rank)]

    def compute_rms_error(self, name: str) -> float:
        """Return the root-mean-square error of the posterior mean."""
        return float(np.sqrt(np.mean((self.mean[name] - self.truth[name]) ** 2)))

    def compute_coverage(self, name: str, level: float) -> float:
        """Return the fraction of true values within the central credible interval of probability `level`."""
        return float(np.mean(np.abs(self.rank[name] - 0.5) < level / 2))


def compute_estimates(
    ensemble: Ensemble, mocks: TrainingSet, seed: int = 0, *, is_first_stage_only: bool = True
) -> PosteriorEstimates:
    """Summarise the posterior of each mock. S8 is added, since its ranks test the correlation of Ω_m and σ8."""
    rng = np.random.default_rng(seed)
    theta = ensemble.sample_parameters(mocks.summaries, _SAMPLE_COUNT, rng, is_first_stage_only=is_first_stage_only)
    samples = dict(zip(ensemble.names, np.moveaxis(theta, -1, 0), strict=False))
    samples |= compute_derived_parameters(samples, ["S8"])
    true_parameters = {**mocks.parameters, **compute_derived_parameters(mocks.parameters, ["S8"])}
    truth = {name: true_parameters[name] for name in samples if name in true_parameters}
    # Adding uniform noise to each count makes the ranks of a true posterior exactly uniform.
    counts = {name: np.sum(samples[name] < truth[name][:, None], axis=1) + rng.random(len(mocks)) for name in truth}
    return PosteriorEstimates(
        mean={name: values.mean(axis=1) for name, values in samples.items()},
        sigma={name: values.std(axis=1, ddof=1) for name, values in samples.items()},
        truth=truth,
        rank={name: count / (_SAMPLE_COUNT + 1) for name, count in counts.items()},
        groups=mocks.groups,
        is_outlier=ensemble.outlier_detector.find_outliers(mocks.summaries),
    )


def cross_validate(
    mocks: TrainingSet, fold_count: int, search: SearchOptions, *, is_first_stage_only: bool = True
) -> PosteriorEstimates:
    """Return the estimates for every mock, each from an ensemble that was trained without its group."""
    if fold_count > (group_count := len(np.unique(mocks.groups))):
        raise InputError(f"{fold_count} folds need at least {fold_count} simulations, but there are {group_count}.")
    folds, fold_estimates = assign_folds(mocks.groups, fold_count, search.seed + 1), []
    for fold in tqdm(range(fold_count), unit="fold", disable=None, leave=False):
        training_mocks, test_mocks = mocks.select_rows(folds != fold), mocks.select_rows(folds == fold)
        seed = search.seed + fold
        ensemble = train_ensemble(training_mocks, replace(search, seed=seed), is_first_stage_only=is_first_stage_only)
        fold_estimates.append(compute_estimates(ensemble, test_mocks, seed, is_first_stage_only=is_first_stage_only))
    fields = {
        name: _concatenate_folds([getattr(estimates, name) for estimates in fold_estimates])
        for name in vars(fold_estimates[0])
    }
    return PosteriorEstimates(**fields)


def find_matching_mocks(mocks: TrainingSet, ensemble: Ensemble, reference_theta: NDArray) -> NDArray:
    """Return a mask of the mocks whose first-stage parameters equal a row of `reference_theta`."""
    theta = np.stack([mocks.parameters[name] for name in ensemble.first_stage_names], axis=1)
    reference_rows = set(map(tuple, reference_theta.astype(np.float32).tolist()))
    return np.array([tuple(row) in reference_rows for row in theta.astype(np.float32).tolist()])


def validate_cosmology_count(mocks: TrainingSet, ensemble: Ensemble, source: str) -> None:
    """Reject `mocks` with too few distinct cosmologies for a rank test."""
    theta = np.transpose([mocks.parameters[name] for name in ensemble.first_stage_names])
    if (cosmology_count := len(np.unique(theta, axis=0))) < _MIN_GROUP_COUNT:
        raise InputError(
            f"{source} has {cosmology_count} cosmologies that the flows weren't fitted to; the rank test needs "
            f"{_MIN_GROUP_COUNT} or more from the prior. Use --folds, or for mocks at one cosmology, --challenge."
        )


def compute_uniformity_p_value(ranks: NDArray, groups: NDArray) -> float:
    """Return the p-value of Neyman's smooth test that `ranks` are uniform on [0, 1].

    Legendre polynomials of uniform ranks have mean zero: the first tests the posteriors' centres, the second their
    widths, and the next two their skew and tails. Mocks of one group share their truth and their cosmic variance, so
    the covariance of these means is taken from the scatter between groups.
    """
    terms = np.polynomial.legendre.legvander(2 * ranks - 1, _LEGENDRE_ORDER)[:, 1:]
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sums = np.transpose([np.bincount(group_indices, term) for term in terms.T])
    total = group_sums.sum(axis=0)
    return float(stats.chi2.sf(total @ np.linalg.pinv(group_sums.T @ group_sums) @ total, _LEGENDRE_ORDER))


def format_calibration_report(estimates: PosteriorEstimates) -> str:
    """Return a table of errors, coverage and uniformity, and the test's result."""
    name_width = max(map(len, estimates.rank))
    lines = [f"{'':{name_width}}  rms error     rms σ     prior  in 68%  in 95%  p(uniform)"]
    for name, p_value in estimates.p_values.items():
        rms_sigma = np.sqrt(np.mean(estimates.sigma[name] ** 2))
        errors = estimates.compute_rms_error(name), rms_sigma, estimates.truth[name].std()
        error_cells = "".join(f"{error:#10.3g}" for error in errors)
        coverage_cells = "".join(f"{estimates.compute_coverage(name, level):8.0%}" for level in (0.68, 0.95))
        lines.append(f"{name:{name_width}} {error_cells}{coverage_cells}{p_value:12.2g}")
    simulation_count = len(np.unique(estimates.groups))
    is_decisive = simulation_count >= _MIN_DECISIVE_GROUP_COUNT
    if estimates.failures:
        status = f"FAILS for {', '.join(estimates.failures)}"
    else:
        status = "passes" if is_decisive else "is UNDECIDED"
    lines.append(
        f"Calibration {status}, on {len(estimates.groups)} mocks from {simulation_count} simulations. "
        f"Each p must exceed {FALSE_POSITIVE_RATE / len(estimates.rank):.2g}."
    )
    if not is_decisive:
        lines.append(
            f"With fewer than {_MIN_DECISIVE_GROUP_COUNT} simulations the test detects only large errors. Test more "
            "of them, as --folds does."
        )
    lines.append(f"The outlier check rejects {estimates.is_outlier.sum()} of them.")
    return "\n".join(lines)


def _concatenate_folds(parts: Sequence[Any]) -> Any:
    """Concatenate arrays, or mappings of arrays key by key."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {name: np.concatenate([part[name] for part in parts]) for name in first}
    return np.concatenate(parts)
