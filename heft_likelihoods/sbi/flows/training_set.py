"""A training set: the mocks' parameters, their summaries, and the prior that they were drawn from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result

KIND, VERSION = "sbi training set", 1


@dataclass(frozen=True)
class Prior:
    """One parameter's training prior: uniform on [low, high], or with `scale`, a normal truncated to that range."""

    low: float
    high: float
    loc: float = 0.0
    scale: float | None = None

    @cached_property
    def distribution(self) -> Any:
        """The frozen SciPy distribution."""
        if self.scale is None:
            return stats.uniform(self.low, self.high - self.low)
        a, b = (np.array([self.low, self.high]) - self.loc) / self.scale
        return stats.truncnorm(a, b, loc=self.loc, scale=self.scale)

    def compute_log_density(self, x: Any) -> Any:
        """Return the log-density at an `x` within [low, high]. SciPy's `logpdf` is a hundred times slower."""
        return self._log_norm if self.scale is None else self._log_norm - 0.5 * ((x - self.loc) / self.scale) ** 2

    @cached_property
    def _log_norm(self) -> float:
        midpoint = (self.low + self.high) / 2
        return float(self.distribution.logpdf(midpoint)) + 0.5 * ((midpoint - self.loc) / (self.scale or np.inf)) ** 2

    def __str__(self) -> str:
        bounds = f"{self.low:.6g} to {self.high:.6g}"
        return f"uniform, {bounds}" if self.scale is None else f"normal, {self.loc:g} ± {self.scale:g}, within {bounds}"


@dataclass(frozen=True)
class TrainingSet:
    """A table with one row per mock.

    Attributes:
        parameters: Values by name, each of shape (row_count,).
        summaries: Blocks by name, each of shape (row_count, column_count).
        groups: Simulation label of each row. A group is never split between training and testing.
        priors: Training priors by name. Some may be missing, as in a test set at a fixed cosmology.
        binning: The arrays that an observation must share with the mocks, keyed as in the observation's file.
        provenance: The origin of the mocks, stored as `made_from` in the file's header.
    """

    parameters: Mapping[str, NDArray]
    summaries: Mapping[str, NDArray]
    groups: NDArray
    priors: Mapping[str, Prior] = field(default_factory=dict)
    binning: Mapping[str, ArrayLike] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, values in (*self.parameters.items(), *self.summaries.items()):
            if len(values) != len(self):
                raise InputError(f"{name} has {len(values)} rows, but there are {len(self)} mocks.")

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def theta(self) -> NDArray:
        """The parameters, with shape (rows, parameters)."""
        return np.stack(list(self.parameters.values()), axis=-1)

    def select_rows(self, selection: NDArray) -> "TrainingSet":
        """Return the rows that a mask or an array of indices selects."""
        return replace(
            self,
            parameters={name: values[selection] for name, values in self.parameters.items()},
            summaries={name: values[selection] for name, values in self.summaries.items()},
            groups=self.groups[selection],
        )

    def save(self, path: str | Path) -> None:
        """Write the file that `heft sbi train` and `heft sbi validate` read."""
        arrays = {
            "groups": self.groups,
            **{f"parameters/{name}": values for name, values in self.parameters.items()},
            **{f"summaries/{name}": np.reshape(values, (len(self), -1)) for name, values in self.summaries.items()},
            **{f"binning/{name}": values for name, values in self.binning.items()},
        }
        priors = {name: asdict(prior) for name, prior in self.priors.items()}
        save_result(path, KIND, VERSION, arrays, {"priors": priors, "made_from": self.provenance})


def load_training_set(path: str | Path) -> TrainingSet:
    """Return the training set that `TrainingSet.save` wrote."""
    arrays, header = load_result(path, KIND, VERSION)
    return TrainingSet(
        parameters=extract_section(arrays, "parameters"),
        summaries=extract_section(arrays, "summaries"),
        groups=arrays["groups"],
        priors={name: Prior(**prior) for name, prior in header["priors"].items()},
        binning=extract_section(arrays, "binning"),
        provenance=header["made_from"],
    )


def extract_section(arrays: Mapping[str, NDArray], prefix: str) -> dict[str, NDArray]:
    """Return the arrays named `prefix/NAME`, keyed by NAME and in order."""
    return {name.removeprefix(f"{prefix}/"): values for name, values in arrays.items() if name.startswith(f"{prefix}/")}
