"""The adaptive transport-map sampler as a Cobaya component."""

from collections.abc import Iterable

from cobaya import mpi
from numpy.typing import NDArray
from pydantic import Field

from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.samplers.metropolis import TransportSampler
from heft_likelihoods.inference.samplers.modes import Modes
from heft_likelihoods.plugins.samplers.base import ChainSampler, SamplerOptions

__all__ = ["Transport"]


class _TransportOptions(SamplerOptions):
    """The options of `Transport.yaml`."""

    threads: int | None = Field(ge=1)


class Transport(ChainSampler):
    """Metropolis–Hastings through a transport map, for up to about fifty parameters."""

    _options_class = _TransportOptions
    _at_resume_prefer_new = (*ChainSampler._at_resume_prefer_new, "threads")

    def get_thread_count(self) -> int:
        return self.settings.threads or super().get_thread_count()

    def create_chains(self, modes: Modes | None) -> None:
        chain_count, thread_count = len(self.collections), self.get_thread_count()
        self._sampler = TransportSampler(self.posterior, self._rng, chain_count, thread_count, mpi.allgather, modes)

    def run_warm_up(self, fit: Fit) -> Iterable[object]:
        return self._sampler.run_warm_up(fit, self.settings.max_samples, self.first_chain_index)

    def resume_chains(self, stored_draws: NDArray) -> bool:
        return self._sampler.resume_chains(stored_draws)

    def draw_samples(self) -> tuple[NDArray, NDArray]:
        return self._sampler.draw_samples()
