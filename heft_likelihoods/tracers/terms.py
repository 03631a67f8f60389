"""`TracerTerm`: one contribution to a map on the sky."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.tracers.fields import MATTER, Field
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec

__all__ = ["BesselFactor", "RadialContext", "TracerTerm"]


class BesselFactor(NamedTuple):
    """The Bessel factor of a kernel's integral: j_ℓ(x) / x^`power` with x = kχ, or −j_ℓ''(x)."""

    power: int = 0
    is_second_derivative: bool = False

    def compute_limber_factor(self, ell: NDArray) -> NDArray:
        """Return its ratio to j_ℓ in Limber's approximation."""
        return np.zeros(len(ell)) if self.is_second_derivative else (ell + 0.5) ** -self.power


@dataclass(frozen=True, eq=False)
class RadialContext:
    """The inputs of radial kernels. Arrays have the shape (tracer_count, node_count), or broadcast to it.

    Attributes:
        z: The redshifts of the radial nodes.
        background: Distances, expansion and growth at those nodes.
        nuisances: The values of the nuisance parameters.
        node_fractions: The fraction of each tracer's sources at each node; zero for a tracer without an n(z).
        node_weights: The integration weight dz of each node.
        unresolved_square: The part of (dN/dz)² that the nodes do not resolve, as a mean over each cell.
        bias_evolution: Each tracer's table b(z), or 1.
    """

    z: NDArray
    background: Background
    nuisances: Nuisances
    node_fractions: Array | NDArray
    node_weights: NDArray
    unresolved_square: Array | NDArray
    bias_evolution: NDArray

    @cached_property
    def source_density(self) -> Array:
        """dN/dχ of unit area, in h/Mpc."""
        return self.node_fractions * (self.background.hubble / self.node_weights)

    def get_values(self, spec: ParameterSpec) -> Array | NDArray:
        """Return a parameter's value for every tracer, shape (tracer_count, 1)."""
        return spec.get_values(self.nuisances, len(self.node_fractions))[:, None]


class TracerTerm(ABC):
    """One contribution to a map: f_ℓ × amplitude × ∫ dχ W(χ) k^n B_ℓ(kχ) × a 3D field.

    To add an effect, subclass this, implement `compute_kernel`, and list the class under a tracer's `terms`. One
    instance is shared by all tracers that have the term: its methods compute a row for every tracer of the run, and the
    projection takes the rows that it needs.

    Attributes:
        parameters: The nuisance parameters that its methods read.
        field: The 3D field that it traces.
        bessel: The Bessel factor B_ℓ.
        wavenumber_power: The power n of k, in h/Mpc.
        switch: A parameter at whose neutral value the term vanishes. A run that lacks it skips the term.
        is_clustering: Whether W follows the n(z) and dominates the signal, so that the grids must resolve it.
        is_template: Whether the data are linear in the term's amplitudes, which `list_amplitudes` gives.
    """

    parameters: Sequence[ParameterSpec] = ()
    field: Field = MATTER
    bessel: BesselFactor = BesselFactor()
    wavenumber_power: int = 0
    switch: ParameterSpec | None = None
    is_clustering: bool = False
    is_template: bool = False

    @abstractmethod
    def compute_kernel(self, context: RadialContext) -> Array:
        """Return W in h/Mpc, shape (tracer_count, node_count) or (node_count,)."""

    def compute_angular_factor(self, ell: NDArray) -> NDArray:
        """Return f_ℓ."""
        return np.ones(len(ell))

    def compute_amplitude(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray | None:
        """Return a factor on W that the Limber correction keeps exact, shape (tracer_count,); None for 1."""
        return None

    def compute_unresolved_square(self, context: RadialContext) -> Array | None:
        """Return the part of W² that the nodes don't resolve, which keeps auto-spectra smooth under shifts."""
        return None

    def list_amplitudes(self, other: "TracerTerm") -> Sequence[ParameterSpec]:
        """Return the parameters whose sum multiplies a template's spectrum with the term `other`."""
        return ()

    @property
    def kernel_term(self) -> "TracerTerm":
        """The term whose kernel this one has. Terms that share a kernel share its products too."""
        return self
