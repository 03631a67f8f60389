"""Optuna's search for the flows with the lowest validation loss."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from heft_likelihoods.core.errors import import_optional
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.sbi.flows.autoregressive import Flow
from heft_likelihoods.sbi.flows.fitting import Architecture, FlowDataset, Hyperparameters, fit_flow

MEMBER_COUNT = 5
# Each architecture costs a compilation, so there are few. The values are minimum numbers of training rows.
_MIN_ROWS_BY_ARCHITECTURE = {
    Architecture(3, 1, 32): 0,
    Architecture(4, 2, 48): 1000,
    Architecture(6, 2, 96): 10_000,
    Architecture(8, 3, 128): 15_000,
}
_STARTUP_TRIAL_COUNT = 8
_SEED_STRIDE = 1_000_003  # keeps the trial seeds of different searches distinct
_KIND, _VERSION = "sbi trial", 1


@dataclass(frozen=True)
class SearchOptions:
    """The options of a search. Each trial is saved in `cache`, so an interrupted search resumes to the same result."""

    trial_count: int = 30
    seed: int = 0
    cache: str | Path | None = None


def search_flows(
    training: FlowDataset, validation: FlowDataset, component_ranks: NDArray, search: SearchOptions, label: str
) -> tuple[list[Flow], list[float]]:
    """Return the best `MEMBER_COUNT` flows and their validation losses.

    A trial selects the architecture, the learning rate, the dropout, the weight decay, and the highest of the
    `component_ranks` among the context entries that the flow uses. `label` titles the progress bar.
    """
    optuna = import_optional("optuna", "sbi")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=search.seed, n_startup_trials=_STARTUP_TRIAL_COUNT)
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    architectures = [
        architecture for architecture, min_rows in _MIN_ROWS_BY_ARCHITECTURE.items() if len(training.x) >= min_rows
    ]
    data_digest = hashlib.sha256(b"".join(array.tobytes() for array in (*training, *validation))).hexdigest()
    max_rank = int(component_ranks.max())
    flows, losses = [], []
    for trial_index in tqdm(range(search.trial_count), desc=label, unit="flow", disable=None, leave=False):
        trial = study.ask()
        hyperparameters = Hyperparameters(
            architecture=architectures[trial.suggest_int("architecture", 0, len(architectures) - 1)],
            learning_rate=trial.suggest_float("learning_rate", 5e-4, 1e-2, log=True),
            dropout=trial.suggest_float("dropout", 1e-3, 0.3, log=True),
            weight_decay=trial.suggest_float("weight_decay", 1e-3, 0.3, log=True),
            seed=_SEED_STRIDE * search.seed + trial_index,
        )
        context_mask = component_ranks <= trial.suggest_int("components", min(1, max_rank), max_rank)
        cache_key = _compute_cache_key(data_digest, hyperparameters, context_mask)
        path = None if search.cache is None else Path(search.cache, f"flow-{cache_key}.npz")
        if path and path.exists():
            arrays, header = load_result(path, _KIND, _VERSION)
            flow, loss = Flow.from_arrays(arrays), header["loss"]
        else:
            flow, loss = fit_flow(training, validation, hyperparameters, context_mask)
            if path:
                save_result(path, _KIND, _VERSION, flow.to_arrays(), {"loss": loss, "trial": trial.params})
        study.tell(trial, loss)
        flows.append(flow)
        losses.append(loss)
    best_indices = np.argsort(losses, kind="stable")[:MEMBER_COUNT]
    return [flows[i] for i in best_indices], [losses[i] for i in best_indices]


def _compute_cache_key(data_digest: str, hyperparameters: Hyperparameters, context_mask: NDArray) -> str:
    """Hash all inputs of a trial. Any change to the hashed text invalidates existing caches."""
    fields = ", ".join(f"{name}={value!r}" for name, value in vars(hyperparameters).items())
    return hashlib.sha256(f"{data_digest} Recipe({fields}) {context_mask.tolist()}".encode()).hexdigest()[:24]
