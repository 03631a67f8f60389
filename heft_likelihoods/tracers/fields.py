"""The 3D fields that tracer terms trace, as weights on the theory's basis fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec

__all__ = ["COLD", "MATTER", "ColdField", "Field", "MatterField", "RedshiftInterpolator"]

RedshiftInterpolator = Callable[[NDArray, Array], Array]
"""Interpolates an array over the spectra's redshifts to one redshift per tracer, giving a row for each tracer."""


class Field(ABC):
    """A 3D field: a weighted sum of basis fields, with its linear theory for projection beyond Limber.

    Attributes:
        basis_fields: The basis fields that it needs of a theory.
        missing_fields_message: The error message for a theory without them, with `{tracer}` for the tracer's name.
        parameters: The nuisance parameters that its methods read.
        default_kmax: The default maximum wavenumber of validity, in h/Mpc.
        is_biased: Whether it needs the theory's bias spectra, which end at a lower k and z than matter's.
        has_transfer: Whether `compute_transfer` is implemented.
        linear_wavenumber_power: The power of k that multiplies the square root of `compute_linear_power`.
    """

    basis_fields: Sequence[str]
    missing_fields_message: str
    parameters: Sequence[ParameterSpec] = ()
    default_kmax: float = 5.0
    is_biased: bool = False
    has_transfer: bool = False
    linear_wavenumber_power: int = 0

    def compute_weights(self, nuisances: Nuisances, tracer_count: int, z: NDArray) -> Mapping[str, Array | NDArray]:
        """Return the weight of each basis field, shape (tracer_count,) or (tracer_count, len(z))."""
        return {name: np.ones(tracer_count) for name in self.basis_fields}

    def compute_transfer(self, power_spectra: PowerSpectrumGrid, k: Array) -> Array:
        """Return a factor on the field at `k`, which has a row for each redshift of `power_spectra`."""
        raise NotImplementedError

    def compute_linear_weight(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        """Return the field's amplitude in linear theory, shape (tracer_count,)."""
        return np.ones(tracer_count)

    @abstractmethod
    def compute_linear_power(
        self, power_spectra: PowerSpectrumGrid, mean_z: NDArray, interpolate_at: RedshiftInterpolator
    ) -> Array:
        """Return its linear spectrum at unit amplitude, without `compute_growth`, shape (tracer_count, k)."""

    def compute_growth(self, background: Background) -> Array | float:
        """Return its linear growth at the redshifts of `background`."""
        return background.growth

    def compute_typical_values(self, linear_bias: float, has_bias_table: bool) -> Mapping[ParameterSpec, float]:
        """Return the parameter values that give a tracer the large-scale bias `linear_bias`."""
        return {}


class MatterField(Field):
    """The density contrast of total matter."""

    basis_fields = ("m",)
    missing_fields_message = "{tracer} is a lensing map, but the theory has no total matter."

    def compute_linear_power(
        self, power_spectra: PowerSpectrumGrid, mean_z: NDArray, interpolate_at: RedshiftInterpolator
    ) -> Array:
        return interpolate_at(mean_z / 2, power_spectra.linear_m / power_spectra.background.growth[:, None] ** 2)


class ColdField(Field):
    """The density contrast of cold dark matter and baryons."""

    basis_fields: Sequence[str] = ("cb",)
    missing_fields_message = "{tracer} traces cold matter, but the theory has no such field."

    def compute_linear_power(
        self, power_spectra: PowerSpectrumGrid, mean_z: NDArray, interpolate_at: RedshiftInterpolator
    ) -> Array:
        return interpolate_at(mean_z, power_spectra.linear_cb / power_spectra.background.growth[:, None] ** 2)


MATTER, COLD = MatterField(), ColdField()
