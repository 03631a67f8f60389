"""Training of an ensemble of flows on a table of mocks, following SimBIG (Hahn et al. 2023, arXiv:2310.15243)."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError, import_optional
from heft_likelihoods.sbi.flows.baseline import Baseline, fit_baseline, standardise_parameters
from heft_likelihoods.sbi.flows.compression import Compression, assign_folds, fit_compressions
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.fitting import FlowDataset
from heft_likelihoods.sbi.flows.hyperparameter_search import SearchOptions, search_flows
from heft_likelihoods.sbi.flows.outliers import fit_outlier_detector
from heft_likelihoods.sbi.flows.parameter_names import is_cosmological
from heft_likelihoods.sbi.flows.priors import estimate_prior, find_prior_mismatches
from heft_likelihoods.sbi.flows.training_set import Prior, TrainingSet

MIN_GROUP_COUNT = 30
_VALIDATION_FOLD_COUNT = 10  # one of them is the validation split
_MIN_BASELINE_WIDTH = 1e-4


def train_ensemble(mocks: TrainingSet, search: SearchOptions, *, is_first_stage_only: bool = False) -> Ensemble:
    """Train a posterior on `mocks`. A tenth of their groups are held out, to stop the training and rank the flows.

    Args:
        mocks: The training set. A missing prior is estimated from the parameter's values.
        search: The options of each stage's hyperparameter search.
        is_first_stage_only: Whether to train only the cosmology's stage.

    Returns:
        The ensemble. Its `training_metadata` lists the parameters with an estimated prior under "guessed", and those
        whose values don't follow their prior under "unlike".
    """
    for module in "flowjax", "optax", "optuna":
        import_optional(module, "sbi")
    names = sorted(mocks.parameters, key=lambda name: not is_cosmological(name))
    mocks = replace(mocks, parameters={name: mocks.parameters[name] for name in names})
    _validate_mocks(mocks)
    priors = {name: mocks.priors.get(name) or estimate_prior(x, mocks.groups) for name, x in mocks.parameters.items()}
    is_validation = assign_folds(mocks.groups, _VALIDATION_FOLD_COUNT, search.seed) == 0
    training_mocks, validation_mocks = mocks.select_rows(~is_validation), mocks.select_rows(is_validation)
    stage_edges = sorted({0, sum(map(is_cosmological, names)), len(names)})
    first_stage_size = stage_edges[1]
    compression, training_context, baseline = _fit_compression_and_baseline(training_mocks, priors, first_stage_size)
    context = np.empty((len(mocks), training_context.shape[1]))
    context[~is_validation], context[is_validation] = training_context, compression(validation_mocks.summaries)
    if baseline.width.min() < _MIN_BASELINE_WIDTH:
        name = names[baseline.width.argmin()]
        raise InputError(f"{name} is determined exactly by the other columns. Remove it from --params.")
    x, _ = baseline.transform_to_normal(mocks.theta, context[:, : len(names)])

    stages, losses = [], []
    for start, stop in pairwise(stage_edges[:2] if is_first_stage_only else stage_edges):
        stage_x = x[:, start:stop].astype(np.float32)
        stage_context = np.hstack([context, x[:, :start]]).astype(np.float32)
        training = FlowDataset(stage_x[~is_validation], stage_context[~is_validation])
        validation = FlowDataset(stage_x[is_validation], stage_context[is_validation])
        component_ranks = np.pad(compression.component_ranks, (0, start))
        label = f"{names[start]} to {names[stop - 1]}"
        flows, stage_losses = search_flows(training, validation, component_ranks, search, label)
        stages.append(flows)
        losses.append(stage_losses)
    return Ensemble(
        priors=priors,
        compression=compression,
        baseline=baseline,
        stages=stages,
        outlier_detector=fit_outlier_detector(training_mocks.summaries, compression.blocks),
        training_theta=np.unique(training_mocks.theta[:, :first_stage_size], axis=0),
        validation_theta=np.unique(validation_mocks.theta[:, :first_stage_size], axis=0),
        training_metadata={
            "trials": search.trial_count,
            "seed": search.seed,
            "losses": losses,
            "guessed": [name for name in names if name not in mocks.priors],
            "unlike": find_prior_mismatches(mocks, priors),
            "made_from": mocks.provenance,
        },
    )


def format_training_report(ensemble: Ensemble, mocks: TrainingSet) -> str:
    """Describe the mocks and the priors that `ensemble` was trained with."""
    name_width = max(map(len, ensemble.names))
    blocks = ", ".join(f"{name} ({values.shape[1]})" for name, values in mocks.summaries.items())
    lines = [f"{len(mocks)} mocks from {len(np.unique(mocks.groups))} simulations. Summaries: {blocks}.", "Priors:"]
    for name, prior in ensemble.priors.items():
        line = f"  {name:{name_width}}  {prior}"
        if name in ensemble.training_metadata["guessed"]:
            line += "; not stated, so estimated from the table"
        if name in ensemble.training_metadata["unlike"]:
            line += "; the table's values AREN'T independent draws from it"
        lines.append(line)
    cosmology = ", ".join(filter(is_cosmological, ensemble.names)) or "none"
    lines.append(
        f"Recognised as cosmological: {cosmology}. To add others, give --names such as omegam,omegab,h,ns,sigma8."
    )
    return "\n".join(lines)


def _fit_compression_and_baseline(
    mocks: TrainingSet, priors: Mapping[str, Prior], first_stage_size: int
) -> tuple[Compression, NDArray, Baseline]:
    """Return the compression, the context and the baseline, in the cosmology or its logarithm, whichever fits better.

    Logarithms linearise power-law degeneracies, such as that of constant S8.
    """
    low, high = np.transpose([(prior.low, prior.high) for prior in priors.values()])
    is_positive_cosmology = (low > 0) & [is_cosmological(name) for name in priors]
    log_masks = [np.zeros_like(is_positive_cosmology)]
    if is_positive_cosmology.any():
        log_masks.append(is_positive_cosmology)
    theta, simulation_count = mocks.theta, len(np.unique(mocks.groups))
    target_sets = [standardise_parameters(theta, log_mask) for log_mask in log_masks]
    compressions = fit_compressions(mocks.summaries, target_sets, mocks.groups)
    candidates, mean_log_densities = [], []
    for log_mask, (compression, context) in zip(log_masks, compressions, strict=True):
        prediction = context[:, : len(priors)]
        baseline = fit_baseline(theta, prediction, low, high, simulation_count, log_mask)
        candidates.append((compression, context, baseline))
        mean_log_densities.append(baseline.transform_to_normal(theta[:, :first_stage_size], prediction)[1].mean())
    return candidates[mean_log_densities.index(max(mean_log_densities))]


def _validate_mocks(mocks: TrainingSet) -> None:
    """Reject a set with too few simulations, or with a constant parameter or block."""
    if (group_count := len(np.unique(mocks.groups))) < MIN_GROUP_COUNT:
        raise InputError(
            f"The {len(mocks)} mocks come from {group_count} simulations, and training needs {MIN_GROUP_COUNT} or "
            "more. If there are more, select the column of simulation labels with --groups."
        )
    for name, values in mocks.parameters.items():
        if not np.ptp(values):
            raise InputError(f"{name} is {values[0]:g} in every mock. Remove it from --params.")
    for name, values in mocks.summaries.items():
        if not np.ptp(values, axis=0).any():
            raise InputError(f"{name} is the same in every mock. Remove it from --summaries.")
