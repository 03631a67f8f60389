"""The No-U-Turn sampler as a Cobaya component."""

import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from cobaya import mpi
from numpy.typing import NDArray
from pydantic import Field

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.inference.samplers.nuts import NUTSSampler, Tuning
from heft_likelihoods.plugins.cobaya_logging import convert_input_errors
from heft_likelihoods.plugins.samplers.base import ChainSampler, SamplerOptions

__all__ = ["NUTS"]

_TUNING_FORMAT = "NUTS tuning"
_TUNING_VERSION = 1


class _NUTSOptions(SamplerOptions):
    """The options of `NUTS.yaml`."""

    warmup: int = Field(ge=10)
    target_acceptance: float = Field(gt=0, lt=1)
    max_doublings: int = Field(ge=1, le=15)


class NUTS(ChainSampler):
    """The No-U-Turn sampler, for many parameters."""

    _options_class = _NUTSOptions

    def initialize(self) -> None:
        super().initialize()
        self._compute_record = compile_function(self.posterior.compute_record)
        with convert_input_errors(self.log):
            self._compute_record(self.posterior.reference)  # raises for a function that JAX cannot trace
        suffix = f"tuning.{1 + mpi.rank()}.npz"
        self._tuning_path = Path(self.output.add_suffix(suffix, separator=".")) if self.output else None
        self.divergence_count = 0

    def create_chains(self, modes: Modes | None) -> None:
        self._sampler = NUTSSampler(self.posterior, self._rng, self.settings.max_doublings, modes)

    def run_warm_up(self, fit: Fit) -> Iterable[object]:
        settings, chain_count = self.settings, len(self.collections)
        return self._sampler.run_warm_up(
            fit, chain_count, settings.warmup, settings.target_acceptance, self.first_chain_index
        )

    def resume_chains(self, stored_draws: NDArray) -> bool:
        if not (stored_draws.size and self._tuning_path and self._tuning_path.is_file()):
            return False
        arrays, header = load_result(self._tuning_path, _TUNING_FORMAT, _TUNING_VERSION)
        self.divergence_count = header["divergences"]
        tuning = Tuning(arrays["centre"], arrays["root"], float(arrays["step"]))
        self._sampler.resume_chains(tuning, stored_draws[:, -1])
        return True

    def draw_samples(self) -> tuple[NDArray, NDArray]:
        draw = self._sampler.draw_samples()
        self.divergence_count += int(draw.is_divergent.sum())
        return draw.x, np.array([self._compute_record(x) for x in draw.x])

    def write_checkpoint(self) -> None:
        if self._tuning_path:
            header = {"divergences": self.divergence_count}
            save_result(self._tuning_path, _TUNING_FORMAT, _TUNING_VERSION, asdict(self._sampler.tuning), header)

    def run(self) -> None:
        super().run()
        counts_by_rank = mpi.allgather((sum(map(len, self.collections)), self.divergence_count))
        draw_count, divergence_count = np.sum(counts_by_rank, axis=0)
        if divergence_count:
            self.mpi_warning(
                "%d of %d transitions diverged. Divergences at the theory's parameter bounds are harmless; otherwise "
                "raise target_acceptance.",
                divergence_count,
                draw_count,
            )
        else:
            self.mpi_info("No divergences in %d transitions.", draw_count)

    def products(self, **options: Any) -> dict[str, Any]:
        """Return the entries of `ChainSampler.products`, and the number of `divergences`."""
        return super().products(**options) | {"divergences": self.divergence_count}

    @classmethod
    def output_files_regexps(cls, output: Any, info: Any = None, minimal: bool = False) -> list[tuple[Any, None]]:
        tuning_pattern = re.compile(output.prefix_regexp_str + r"tuning\.\d+\.npz$")
        return [*super().output_files_regexps(output), *([] if minimal else [(tuning_pattern, None)])]
