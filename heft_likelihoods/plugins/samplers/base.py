"""The base class of `Transport` and `NUTS`: chain files, convergence criteria, MPI and resuming."""

import math
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from cobaya import mpi
from cobaya.collection import SampleCollection
from cobaya.model import LogPosterior
from cobaya.sampler import Sampler
from numpy.typing import NDArray
from pydantic import Field
from tqdm import tqdm

from heft_likelihoods.core.batch import get_cpu_count
from heft_likelihoods.core.configuration import Options, parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.optimisation.goodness import validate_fit
from heft_likelihoods.inference.samplers.convergence import MIN_DRAW_COUNT, compute_diagnostics, select_varying_columns
from heft_likelihoods.inference.samplers.mode_search import find_modes
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.posterior import build_model_posterior

_MIN_BATCH_SIZE = 25  # draws of each chain between convergence checks, and between writes
_BATCH_GROWTH_DIVISOR = 10  # a batch lengthens the chains by at least its inverse
MAX_UNVISITED_WEIGHT = 0.02  # estimated posterior mass of the modes that converged chains may omit


class SamplerOptions(Options):
    """The YAML options of both samplers."""

    chains: int = Field(ge=1)
    effective_samples: float = Field(gt=0)
    Rhat_stop: float = Field(gt=1)
    max_samples: int = Field(ge=MIN_DRAW_COUNT)


class ChainSampler(Sampler, ABC):
    """Markov chains of a run whose theories and likelihoods are this package's JAX components."""

    _is_abstract = True
    sampler_type = "mcmc"
    _at_resume_prefer_new = (*Sampler._at_resume_prefer_new, "effective_samples", "Rhat_stop", "max_samples")
    _rng: np.random.Generator
    _options_class: ClassVar[type[SamplerOptions]] = SamplerOptions

    @abstractmethod
    def create_chains(self, modes: Modes | None) -> None:
        """Create this rank's chains, which jump between `modes` if there are several."""

    @abstractmethod
    def run_warm_up(self, fit: Fit) -> Iterable[object]:
        """Start this rank's chains near `fit`, and yield after each draw."""

    @abstractmethod
    def resume_chains(self, stored_draws: NDArray) -> bool:
        """Continue from `stored_draws`, shape (chain_count, draw_count, parameter_count); False if they are too few."""

    @abstractmethod
    def draw_samples(self) -> tuple[NDArray, NDArray]:
        """Advance this rank's chains, and return the parameters and the `Posterior.compute_record` of each."""

    def write_checkpoint(self) -> None:
        """Write the state that `resume_chains` needs besides the chains."""

    def get_thread_count(self) -> int:
        """Return the number of CPUs available to this rank, or 1 with an accelerator. All ranks must call it."""
        cpu_set = platform.node(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        process_count = mpi.allgather(cpu_set).count(cpu_set)
        return get_cpu_count(process_count) if jax.default_backend() == "cpu" else 1

    def initialize(self) -> None:
        with convert_input_errors(self.log):
            options = {name: getattr(self, name) for name in self._options_class.model_fields}
            self.settings: Any = parse_options(self._options_class, options, type(self).__name__)
            self.posterior = build_model_posterior(self.model)
            if not self.posterior.names:
                raise InputError(f"{type(self).__name__} needs at least one sampled parameter.")
            self._validate_derived_params()
        chain_count = math.ceil(self.settings.chains / mpi.size())
        self.first_chain_index = mpi.rank() * chain_count
        self.collections = [self._open_chain(str(1 + self.first_chain_index + index)) for index in range(chain_count)]
        # With a seed, a resumed run would otherwise repeat the first one's random numbers.
        self._rng = np.random.default_rng([int(self._rng.integers(2**63)), sum(map(len, self.collections))])
        self.rhat_by_name: dict[str, float] = {}
        self.sample_sizes_by_name: dict[str, float] = {}
        self.modes: Modes | None = None
        self._unvisited_weight = 0.0

    def run(self) -> None:
        disable_progress = None if mpi.is_main_process() else True  # None: only without a terminal
        with convert_input_errors(self.log):
            modes = mpi.share(find_modes(self.posterior, self.get_thread_count()))
            best_mode = min(modes.fits, key=lambda fit: fit.chi2)
            self.mpi_info("Best fit: chi2 = %.1f.", best_mode.chi2)
            self._validate_best_fit(best_mode)
            stored_draws = self._get_stored_draws(self.posterior.names)
            if len(modes.fits) > 1:
                self.modes = modes
                names = ", ".join(np.compress(modes.is_separated, self.posterior.names))
                self.mpi_info("Found %d separated modes, which differ in %s.", len(modes.fits), names)
                _validate_stored_modes(modes, np.concatenate(mpi.allgather(stored_draws)))
            self.create_chains(self.modes)
            if not all(mpi.allgather(self.resume_chains(stored_draws))):
                warm_up_draws = self.run_warm_up(modes.fits[0])
                for _ in tqdm(warm_up_draws, desc="warm-up", unit=" draws", disable=disable_progress):
                    pass
        target_sample_size = self.settings.effective_samples
        with tqdm(total=target_sample_size, desc="effective samples", disable=disable_progress) as progress:
            while (draw_count := self._update_diagnostics()) < self.settings.max_samples and not self.converged:
                min_sample_size = min(self.sample_sizes_by_name.values(), default=0)
                progress.update(round(min(target_sample_size, min_sample_size)) - progress.n)
                batch_size = max(_MIN_BATCH_SIZE, draw_count // _BATCH_GROWTH_DIVISOR)
                self._extend_chains(min(batch_size, self.settings.max_samples - draw_count))
        if self.converged:
            self.mpi_info("The run has converged.")
        else:
            self.mpi_warning(
                "NOT CONVERGED: stopped at max_samples=%d with %s. Do not use these chains as a posterior. "
                "Raise max_samples and continue with --resume.",
                self.settings.max_samples,
                "; ".join(self._list_unmet_criteria()),
            )

    @property
    def converged(self) -> bool:
        return not self._list_unmet_criteria()

    def samples(self, combined: bool = True, skip_samples: float = 0, to_getdist: bool = False) -> Any:
        """Return the concatenated chains, which contain no warm-up draws.

        Args:
            combined: Whether to include the chains of the other MPI ranks.
            skip_samples: The number of initial draws of each chain to discard, or their fraction if below 1.
            to_getdist: Whether to return GetDist's `MCSamples`, of all ranks, instead of a `SampleCollection`.
        """
        chains_by_rank = mpi.allgather(self.collections) if combined or to_getdist else [self.collections]
        collection, *other_chains = (
            chain.skip_samples(skip_samples, inplace=False) for chains in chains_by_rank for chain in chains
        )
        if to_getdist:
            return collection.to_getdist(combine_with=other_chains)
        for chain in other_chains:
            collection._append(chain)
        return collection

    def products(self, **options: Any) -> dict[str, Any]:
        """Return the `sample`, whether it has `converged`, and each parameter's `Rhat` and `effective_samples`."""
        return {
            "sample": self.samples(**options),
            "converged": self.converged,
            "Rhat": self.rhat_by_name,
            "effective_samples": self.sample_sizes_by_name,
        }

    @classmethod
    def output_files_regexps(cls, output: Any, info: Any = None, minimal: bool = False) -> list[tuple[Any, None]]:
        return [(output.collection_regexp(name=None), None)]

    def _validate_derived_params(self) -> None:
        """Reject a derived parameter that the compiled posterior does not compute."""
        chi2_names = [f"chi2__{kind}" for likelihood in self.model.likelihood.values() for kind in likelihood.type_list]
        supported_names = {*self.posterior.derived_names, *chi2_names}
        if unsupported_names := self.model.parameterization.derived_params().keys() - supported_names:
            raise InputError(
                f"params.{min(unsupported_names)}: {type(self).__name__} cannot compute this derived parameter. "
                "Add it with Cobaya's `post`."
            )

    def _validate_best_fit(self, fit: Fit) -> None:
        """Apply `validate_fit` to the two-point likelihoods that do not set `allow_poor_fit`."""
        checked_terms = {
            name: self.posterior.likelihoods[name]
            for name, likelihood in self.model.likelihood.items()
            if isinstance(likelihood, AngularSpectra) and not likelihood.options.allow_poor_fit
        }
        if checked_terms:
            chi2 = fit.chi2 - sum(
                vector @ vector for name, vector in fit.residuals.items() if name not in checked_terms
            )
            validate_fit(replace(self.posterior, likelihoods=checked_terms), replace(fit, chi2=chi2))

    def _list_unmet_criteria(self) -> list[str]:
        """Return a description of each convergence criterion that the chains do not meet."""
        if not self.rhat_by_name:
            return ["too few draws for diagnostics"]
        settings, criteria = self.settings, []
        name, rhat = max(self.rhat_by_name.items(), key=lambda item: item[1])
        if rhat >= settings.Rhat_stop:
            criteria.append(f"R-hat={rhat:.3f} for {name}, expected < {settings.Rhat_stop:g}")
        name, sample_size = min(self.sample_sizes_by_name.items(), key=lambda item: item[1])
        if sample_size < settings.effective_samples:
            criteria.append(
                f"{sample_size:.0f} effective samples of {name}, expected >= {settings.effective_samples:g}"
            )
        if self._unvisited_weight > MAX_UNVISITED_WEIGHT:
            criteria.append(f"no draws in modes that contain about {self._unvisited_weight:.0%} of the posterior")
        return criteria

    def _open_chain(self, name: str) -> SampleCollection:
        """Return a new chain, or the stored one without an incomplete last line."""
        path = Path(self.output.prepare_collection(name)[0]) if self.output and self.output.is_resuming() else None
        content = path.read_bytes() if path and path.is_file() else b""
        if is_resuming := content.count(b"\n") > 1:
            os.truncate(str(path), content.rindex(b"\n") + 1)
        return SampleCollection(self.model, self.output, name=name, resuming=is_resuming)

    def _get_stored_draws(self, names: Iterable[str]) -> NDArray:
        """Return this rank's last draws, shape (chain_count, length of the shortest chain of any rank, len(names))."""
        draw_count = min(mpi.allgather(min(map(len, self.collections))))
        return np.array(
            [chain.data[list(names)].to_numpy(float)[len(chain) - draw_count :] for chain in self.collections]
        )

    def _extend_chains(self, draw_count: int) -> None:
        """Append `draw_count` draws to each chain, and write them."""
        posterior, output_names = self.posterior, list(self.model.parameterization.derived_params())
        section_ends = np.cumsum([1, 1 + len(posterior.priors.external), len(posterior.likelihoods)])
        for _ in range(draw_count):
            for chain, x, record in zip(self.collections, *self.draw_samples(), strict=True):
                _, logpriors, loglikes, values = (section.tolist() for section in np.split(record, section_ends))
                derived = dict(zip(posterior.derived_names, values, strict=True))
                for loglike, likelihood in zip(loglikes, self.model.likelihood.values(), strict=True):
                    for kind in likelihood.type_list:
                        derived[f"chi2__{kind}"] = derived.get(f"chi2__{kind}", 0.0) - 2 * loglike
                outputs = [derived[name] for name in output_names]
                chain.add(x, logpost=LogPosterior(logpriors=logpriors, loglikes=loglikes, derived=outputs))
        self.write_checkpoint()
        for chain in self.collections:
            chain.out_update()

    def _update_diagnostics(self) -> int:
        """Update the diagnostics over all ranks, and return the length of the shortest chain."""
        names = [*self.posterior.names, *self.model.parameterization.derived_params()]
        samples = np.concatenate(mpi.allgather(self._get_stored_draws(names)))
        if (draw_count := samples.shape[1]) < MIN_DRAW_COUNT:
            return draw_count
        sampled_columns = slice(len(self.posterior.names))
        is_checked = select_varying_columns(samples)
        is_checked[sampled_columns] = True  # a constant sampled parameter must fail the criteria
        checked_names = np.compress(is_checked, names).tolist()
        rhat, sample_sizes = compute_diagnostics(samples[..., is_checked])
        if self.modes:
            # The distance between modes dominates a variance, and would hide slow mixing within them.
            folded_samples = self.modes.fold_points(samples[..., sampled_columns])
            folded_rhat, folded_sample_sizes = compute_diagnostics(folded_samples)
            rhat[sampled_columns] = np.maximum(rhat[sampled_columns], folded_rhat)
            sample_sizes[sampled_columns] = np.minimum(sample_sizes[sampled_columns], folded_sample_sizes)
            self._unvisited_weight = self.modes.compute_unvisited_weight(samples[..., sampled_columns])
        self.rhat_by_name = dict(zip(checked_names, rhat.tolist(), strict=True))
        self.sample_sizes_by_name = dict(zip(checked_names, sample_sizes.tolist(), strict=True))
        self.mpi_info(
            "%d draws per chain: R-hat <= %.3f, effective samples >= %.0f.", draw_count, rhat.max(), sample_sizes.min()
        )
        return draw_count


def _validate_stored_modes(modes: Modes, stored_draws: NDArray) -> None:
    """Reject `stored_draws` that were sampled without jumps between `modes`."""
    if not stored_draws.size:
        return
    weight = modes.compute_unvisited_weight(stored_draws)
    if weight > modes.predict_unvisited_weight(stored_draws[..., 0].size) + MAX_UNVISITED_WEIGHT:
        raise InputError(
            f"The stored chains have no draws in modes that contain about {weight:.0%} of the posterior, so continuing "
            "them would give wrong weights. Start a new run with another `output`, or with --force."
        )
