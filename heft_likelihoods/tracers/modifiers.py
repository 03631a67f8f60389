"""`PowerModifier`: a change to one of the 3D power spectra."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from jax import Array

from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec

__all__ = ["PowerModifier"]


class PowerModifier(ABC):
    """A change to one basis spectrum, such as feedback on the matter spectrum.

    To add one, subclass this, implement `modify_power`, and list the class under the likelihood's `power_modifiers`.

    Attributes:
        parameters: The nuisance parameters that it reads, of scope "global". It is skipped in a run that has none
            of them; otherwise those that the run omits are neutral.
        basis_pair: The two basis fields whose spectrum it changes.
    """

    parameters: Sequence[ParameterSpec] = ()
    basis_pair: tuple[str, str] = ("m", "m")

    @abstractmethod
    def modify_power(self, power: Array, k: Array, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> Array:
        """Return the modified `power`.

        Args:
            power: The spectrum in (Mpc/h)³, shape (redshift_count, wavenumber_count).
            k: Its wavenumbers in h/Mpc, of the same shape.
            power_spectra: The theory's spectra and background, whose `background.z` are the redshifts.
            nuisances: The values of the nuisance parameters.
        """

    def evaluate_constraints(self, nuisances: Nuisances) -> Mapping[str, Any]:
        """Return whether each physical constraint on its parameters holds, keyed by the constraint's description."""
        return {}

    def complete_nuisances(self, nuisances: Nuisances) -> Nuisances:
        """Return `nuisances`, with the neutral value of each of its parameters that they lack."""
        neutral_values: dict[str, Any] = {spec.name: spec.neutral for spec in self.parameters}
        return {**neutral_values, **nuisances}

    def is_active(self, nuisances: Nuisances) -> bool:
        """Return whether `nuisances` has any of its parameters, or it has none."""
        return not self.parameters or any(spec.name in nuisances for spec in self.parameters)
