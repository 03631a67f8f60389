"""Noiseless surrogate simulations, from a precomputed fit to HMcode-2020 in tier 1 or from direct runs.

`python -m heft_likelihoods.budget.surrogate` regenerates that fit.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.batch import open_executor
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.emulator.ratio import Ratio, deserialise_ratio, serialise_ratio
from heft_likelihoods.emulator.ratio_inputs import compute_regression_inputs
from heft_likelihoods.training.boxes import TIER_1
from heft_likelihoods.training.designs import Params, build_design
from heft_likelihoods.training.fits.regression import Recipe, fit_expansion
from heft_likelihoods.training.teachers.linear_spectra import compute_linear_spectra
from heft_likelihoods.training.teachers.surrogate_simulations import SURROGATE_K, SURROGATE_Z, run_surrogate_batch

SURROGATE_FIT_PATH = Path(__file__).with_name("surrogate.npz")
SURROGATE_FIT_ERROR = 4e-4
"""The 68th percentile error of the fit against direct runs, at the worst k."""

_RUN_COUNT, _SEED = 1024, 2020
_RECIPE = Recipe("physical", order=7, terms=800, components=12, window=0)


@dataclass(frozen=True, eq=False)
class SurrogateSet:
    """The noiseless matter spectra of several cosmologies."""

    cosmologies: list[Cosmology]
    linear_cb: NDArray  # (cosmology, `SURROGATE_Z`, `WAVENUMBERS`)
    ln_ratio: NDArray  # ln(P_HMcode / P_1-loop), (cosmology, `SURROGATE_Z`, `SURROGATE_K`)

    def compute_inputs(self, name: str) -> NDArray:
        """Compute the regression inputs of `INPUT_FUNCTIONS[name]`, shape (cosmology, z, input)."""
        return compute_regression_inputs(name, self.cosmologies, SURROGATE_Z, self.linear_cb)


SurrogateSource = Callable[[Sequence[Params]], SurrogateSet]


def emulate_surrogates(points: Sequence[Params]) -> SurrogateSet:
    """Evaluate the precomputed fit at `points` in tier 1, in under a millisecond each."""
    cosmologies = [Cosmology(**point) for point in points]
    linear_cb = np.array([compute_linear_spectra(cosmology, SURROGATE_Z, WAVENUMBERS)[1] for cosmology in cosmologies])
    ratio = _load_surrogate_fit()
    inputs = compute_regression_inputs(ratio.inputs, cosmologies, SURROGATE_Z, linear_cb)
    return SurrogateSet(cosmologies, linear_cb, ratio.expansion(inputs)[:, :, 0])


def run_surrogates(
    points: Sequence[Params], cache: str | Path | None = None, executor: Executor | None = None, code: str = "own"
) -> SurrogateSet:
    """Run velocileptors and the HMcode implementation `code` at `points`. Points that fail are dropped."""
    runs = run_surrogate_batch(points, cache, executor, code)
    linear, ln_ratio = (np.array([run[name] for run in runs.values()]) for name in ("linear", "ln_ratio"))
    return SurrogateSet([Cosmology(**points[i]) for i in runs], linear[:, 1], ln_ratio)


def write_surrogate_fit(path: Path, cache: str | Path | None = None, executor: Executor | None = None) -> None:
    """Fit direct runs in tier 1, and write the fit to `path`."""
    runs = run_surrogates(build_design(TIER_1, _RUN_COUNT, _SEED, "edges"), cache, executor)
    expansion = fit_expansion(runs.compute_inputs(_RECIPE.inputs), runs.ln_ratio[:, :, None], _RECIPE)
    arrays, header = serialise_ratio(Ratio(("m",), SURROGATE_K, SURROGATE_Z[-1], _RECIPE.inputs, expansion))
    provenance = {"runs": _RUN_COUNT, "seed": _SEED, **vars(_RECIPE)}
    save_result(path, "ratio", 1, arrays, {**header, "made_from": provenance})


@lru_cache(maxsize=1)
def _load_surrogate_fit() -> Ratio:
    """Read `SURROGATE_FIT_PATH`."""
    arrays, header = load_result(SURROGATE_FIT_PATH, "ratio", 1)
    return deserialise_ratio(arrays, header)


if __name__ == "__main__":
    with open_executor() as process_pool:
        write_surrogate_fit(SURROGATE_FIT_PATH, "heft-cache", process_pool)
