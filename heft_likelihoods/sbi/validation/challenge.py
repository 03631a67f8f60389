"""The mock challenge: a comparison of the posterior means of mocks from different forward models, at one cosmology.

Ranks needn't be uniform at fixed true values, and the prior biases every mean. So each set is compared with the first,
which should come from the training set's forward model.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.summary_tables import read_summary_table
from heft_likelihoods.sbi.flows.training_set import TrainingSet
from heft_likelihoods.sbi.validation.calibration import PosteriorEstimates

_SIGNIFICANCE_THRESHOLD = 3  # standard errors


def read_challenge_mocks(ensemble: Ensemble, path: Path, truth: Mapping[str, float]) -> TrainingSet:
    """Read the mocks in a file. `truth` supplies the parameters that it lacks."""
    mocks = ensemble.schema.read_mocks(read_summary_table(path), is_unlabelled=True)
    if len(np.unique(mocks.groups)) < 2:
        raise InputError(f"{path} contains one simulation. A challenge needs several, to measure their scatter.")
    truth_columns = {name: np.full(len(mocks), value) for name, value in truth.items()}
    return replace(mocks, parameters={**truth_columns, **mocks.parameters})


def compute_mean_offsets(estimates_by_set: Mapping[str, PosteriorEstimates], name: str) -> dict[str, NDArray]:
    """Return each set's posterior means of the parameter `name`, minus its true value if every set has that."""
    if all(name in estimates.truth for estimates in estimates_by_set.values()):
        return {label: estimates.mean[name] - estimates.truth[name] for label, estimates in estimates_by_set.items()}
    return {label: estimates.mean[name] for label, estimates in estimates_by_set.items()}


def compute_mean_and_error(values: NDArray, groups: NDArray) -> tuple[float, float]:
    """Return the mean of `values` and its standard error, given that only different groups are independent."""
    group_sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - values.mean())
    variance_of_sum = group_sums @ group_sums * len(group_sums) / (len(group_sums) - 1)
    return float(values.mean()), float(np.sqrt(variance_of_sum) / len(values))


def format_challenge_report(estimates_by_set: Mapping[str, PosteriorEstimates]) -> str:
    """Return a table of each set's mean posterior, and of its shift from the first set in units of that set's σ."""
    reference_label, reference = next(iter(estimates_by_set.items()))
    lines, significant_shifts = [], []
    for label, estimates in estimates_by_set.items():
        is_reference = label == reference_label
        header = f"  {'':10}     truth      mean   scatter    mean σ  in 68%"
        lines += [
            f"{label}: {len(estimates.groups)} mocks from {len(np.unique(estimates.groups))} simulations; "
            f"the outlier check rejects {estimates.is_outlier.sum()}.",
            header if is_reference else f"{header}  shift/σ",
        ]
        for name, means in estimates.mean.items():
            has_truth = name in estimates.truth
            truth = f"{estimates.truth[name].mean():#10.4g}" if has_truth else f"{'-':>10}"
            coverage = f"{estimates.compute_coverage(name, 0.68):8.0%}" if has_truth else f"{'-':>8}"
            mean_sigma = estimates.sigma[name].mean()
            line = f"  {name:10}{truth}{means.mean():#10.4g}{means.std():#10.2g}{mean_sigma:#10.2g}{coverage}"
            if not is_reference:
                offsets, sigma = compute_mean_offsets(estimates_by_set, name), reference.sigma[name].mean()
                mean, error = compute_mean_and_error(offsets[label], estimates.groups)
                reference_mean, reference_error = compute_mean_and_error(offsets[reference_label], reference.groups)
                shift, shift_error = mean - reference_mean, np.hypot(error, reference_error)
                line += f"  {shift / sigma:+.2f} ± {shift_error / sigma:.2f}"
                if abs(shift) > _SIGNIFICANCE_THRESHOLD * shift_error:
                    significant_shifts.append(f"{name} in {label}")
            lines.append(line)
    if len(estimates_by_set) > 1:
        lines.append(
            f"Shifts from {reference_label} of more than {_SIGNIFICANCE_THRESHOLD} standard errors: "
            f"{', '.join(significant_shifts) or 'none'}."
        )
    return "\n".join(lines)
