"""`Statistic`: data points that are linear in the angular spectrum of two tracers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from heft_likelihoods.core.matrices import Matrix
from heft_likelihoods.tracers.parameters import ParameterSpec

__all__ = ["Statistic", "StatisticKey"]


class StatisticKey(NamedTuple):
    """The identifier of a statistic in a data set: its type's name and its two tracers."""

    statistic: str
    tracers: tuple[str, str]

    def __str__(self) -> str:
        pair = " x ".join(self.tracers)
        return pair if self.statistic == "cl" else f"{self.statistic} of {pair}"


class Statistic(ABC):
    """The data points of one type for one pair of tracers: `matrix` times C_ℓ at `multipoles`, plus templates.

    To add a type, subclass this and put instances into a `Dataset`. Scale cuts, marginalisation and every projection
    then apply to it, and it may share a pair of tracers with other types.

    Attributes:
        name: The type's name, which the option `statistic` selects.
        coordinate_name: The name of `coordinate` in messages and plots.
        coordinate_unit: Its unit, if any.
        parameters: The parameters of `compute_templates`, of scope "pair" and linearity "exact".
        templates_need_clustering: Whether only pairs of tracers that count clustering sources have the templates.
        tracers: The names of the two tracers.
    """

    name: ClassVar[str]
    coordinate_name: ClassVar[str]
    coordinate_unit: ClassVar[str] = ""
    parameters: ClassVar[Sequence[ParameterSpec]] = ()
    templates_need_clustering: ClassVar[bool] = False
    tracers: tuple[str, str]

    @property
    def key(self) -> StatisticKey:
        """Its type and tracers."""
        return StatisticKey(self.name, self.tracers)

    @property
    def size(self) -> int:
        """The number of data points."""
        return len(self.coordinate)

    @property
    @abstractmethod
    def coordinate(self) -> NDArray:
        """The ascending scale of each data point, shape (size,)."""

    @property
    @abstractmethod
    def multipoles(self) -> NDArray:
        """The ascending ℓ of the columns of `matrix`."""

    @property
    @abstractmethod
    def matrix(self) -> Matrix:
        """The map from C_ℓ to the data points, shape (size, len(multipoles)). If sparse, it is diagonal."""

    @property
    def effective_multipoles(self) -> NDArray:
        """The ℓ that contributes most to each data point, shape (size,)."""
        weights = abs(self.matrix) / (self.multipoles + 1)  # a typical spectrum falls as 1/ℓ
        return weights @ self.multipoles / weights.sum(axis=1)

    @abstractmethod
    def select_points(self, mask: NDArray) -> Self:
        """Return the statistic of the data points where `mask` is true."""

    def compute_templates(self) -> Mapping[ParameterSpec, NDArray]:
        """Return the data points' derivative with respect to each of `parameters`, shape (size,)."""
        return {}

    def format_point(self, index: int) -> str:
        """Return a data point's name for messages."""
        return f"{self.key} at {self.coordinate_name} = {self.coordinate[index]:g} {self.coordinate_unit}".rstrip()
