"""The sampler that wrote a Cobaya chain, possibly before `post`, and whether it met its convergence criteria."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from heft_likelihoods.chains.chain_files import ChainFile, read_cobaya_files
from heft_likelihoods.chains.comparison import Flag
from heft_likelihoods.chains.recorded_run import read_record
from heft_likelihoods.inference.samplers.convergence import MIN_DRAW_COUNT, compute_diagnostics, select_varying_columns

METROPOLIS_BURN_IN = 0.3

_UNFINISHED_TAG = "did not finish"
_ROUNDING_TOLERANCE = 1e-4  # the sampler evaluated its criteria on draws that the files round to 8 digits


@dataclass(frozen=True, eq=False)
class RecordedSampler:
    """A sampler's entry in the records of a run."""

    name: str  # its class in lower case; empty if no record names it
    options: Mapping[str, Any]
    record_path: Path | None  # the `updated.yaml` of the run that sampled, unless a post-processed chain lacks it
    is_post_processed: bool = False
    is_burn_in_skipped: bool = False  # by the `skip` of a `post` block

    @classmethod
    def read(cls, record_path: Path) -> "RecordedSampler":
        """Return the sampler of the chain whose `updated.yaml` is `record_path`."""
        info = read_record(record_path)
        input_path = _get_sibling_path(record_path, "input.yaml")
        # `post` writes its own block and the original sampler only to `input.yaml`.
        if not info.get("sampler") and input_path.is_file():
            info = read_record(input_path) | info
        name, options = next(iter((info.get("sampler") or {"": None}).items()))
        options = options or {}
        sampler = cls(str(options.get("class") or name).rpartition(".")[2].lower(), options, record_path)
        if name and not info.get("post"):
            return sampler
        original_stem, separator, _ = record_path.name.rpartition(".post.")
        original_path = record_path.with_name(f"{original_stem}.updated.yaml" if original_stem else "updated.yaml")
        original = cls.read(original_path) if separator and original_path.is_file() else None
        # A second `post` records no sampler, and another sampler's run may have replaced the original since.
        sampler = original if original and sampler.name in ("", original.name) else replace(sampler, record_path=None)
        is_skipped = sampler.is_burn_in_skipped or bool((info.get("post") or {}).get("skip"))
        return replace(sampler, is_post_processed=True, is_burn_in_skipped=is_skipped)

    @property
    def default_burn_in(self) -> float:
        """The fraction of each file to discard. A chain of an unknown sampler may have burn-in too."""
        return METROPOLIS_BURN_IN if self.name in ("mcmc", "") and not self.is_burn_in_skipped else 0.0

    @property
    def temperature(self) -> float:
        """The temperature of the stored samples, which `post` resets."""
        return 1.0 if self.is_post_processed else self.options.get("temperature") or 1.0

    @property
    def is_markov_chain(self) -> bool:
        return self.options.get("sampler_type", "mcmc") == "mcmc"

    def check_completion(self, files: Sequence[ChainFile]) -> list[Flag]:
        """Return a flag if the run that wrote the chain `files` stopped before converging, or if that is unknown."""
        if self.record_path is None:
            return [Flag("The original run's files are missing, so whether it finished is unchecked.")]
        if self.name == "evaluate":
            return [Flag("Not a posterior: `evaluate` draws its points from `ref`.", "not a posterior")]
        if self.name == "mcmc":
            reason = self._check_checkpoint(_get_sibling_path(self.record_path, "checkpoint"))
        elif "Rhat_stop" in self.options:
            files = read_cobaya_files(self.record_path) if self.is_post_processed else files
            reason = self._check_convergence_criteria(files) if files else None
        else:
            reason = None
        if not reason:
            return []
        return [Flag(f"The run {_UNFINISHED_TAG}: {reason}. Continue it with --resume.", _UNFINISHED_TAG)]

    def _check_checkpoint(self, path: Path) -> str | None:
        """Return why Cobaya's `mcmc` has not converged, according to its checkpoint."""
        if not path.is_file():
            return None
        state = next(iter((read_record(path).get("sampler") or {"": {}}).values()))
        if state.get("converged"):
            return None
        last_value, threshold = state.get("Rminus1_last", np.inf), self.options.get("Rminus1_stop")
        return f"{path.name} has converged: false, at R - 1 = {float(last_value):.2g} for Rminus1_stop = {threshold}"

    def _check_convergence_criteria(self, files: Sequence[ChainFile]) -> str | None:
        """Return how the chains of `Transport` or `NUTS` fail the convergence criteria of their run."""
        draw_count = min(len(file.table) for file in files)
        if draw_count < MIN_DRAW_COUNT:
            return f"the shortest chain has {draw_count} draws"
        assert self.record_path is not None
        parameter_names = read_record(self.record_path)["params"]
        names = [name for name in files[0].names if name in parameter_names]
        samples = np.array([[file.get_column(name)[-draw_count:] for name in names] for file in files]).swapaxes(1, 2)
        is_varying = select_varying_columns(samples)
        if not is_varying.any():
            return "every parameter is constant"
        rhat, effective_samples = compute_diagnostics(samples[..., is_varying])
        max_rhat, min_effective_samples = self.options["Rhat_stop"], self.options["effective_samples"]
        if (
            rhat.max() < max_rhat + _ROUNDING_TOLERANCE
            and effective_samples.min() >= (1 - _ROUNDING_TOLERANCE) * min_effective_samples
        ):
            return None
        return (
            f"R-hat = {rhat.max():.3f} with {effective_samples.min():.0f} effective samples, for "
            f"Rhat_stop = {max_rhat} and effective_samples = {min_effective_samples}"
        )


def _get_sibling_path(record_path: Path, suffix: str) -> Path:
    return record_path.with_name(record_path.name.removesuffix("updated.yaml") + suffix)
