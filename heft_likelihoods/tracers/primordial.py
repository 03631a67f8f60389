"""The scale-dependent bias from local primordial non-Gaussianity (Dalal et al. 2008)."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.cosmology.power_spectra import K_MAX, K_MIN, WAVENUMBERS, PowerSpectrumGrid, interpolate_spectra
from heft_likelihoods.tracers.fields import ColdField, Field, RedshiftInterpolator
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec
from heft_likelihoods.tracers.terms import RadialContext, TracerTerm

NON_GAUSSIANITY = ParameterSpec("fNL", scope="global", typical=100.0)
UNIVERSALITY_OFFSET = ParameterSpec("p", neutral=1.0)

_COLLAPSE_THRESHOLD = 1.686


class PotentialField(ColdField):
    """The primordial potential: the cold field over M = √(P_lin / P_Φ)."""

    has_transfer = True
    linear_wavenumber_power = -2

    def compute_transfer(self, power_spectra: PowerSpectrumGrid, k: Array) -> Array:
        # k²/M is flat at low k, so the interpolation keeps the k⁻² of the scale-dependent bias exact.
        k2_over_m = WAVENUMBERS**2 * jnp.sqrt(power_spectra.potential / power_spectra.linear_cb)
        clipped_k = jnp.clip(k, K_MIN, K_MAX)
        return interpolate_spectra(k2_over_m[:, None], clipped_k)[0] / jnp.minimum(k, clipped_k) ** 2

    def compute_linear_power(
        self, power_spectra: PowerSpectrumGrid, mean_z: NDArray, interpolate_at: RedshiftInterpolator
    ) -> Array:
        return jnp.broadcast_to(WAVENUMBERS**4 * power_spectra.potential, (len(mean_z), len(WAVENUMBERS)))

    def compute_growth(self, background: Background) -> float:
        return 1.0


class PrimordialBias(TracerTerm):
    """The response 2 δ_c (b − p) of galaxies with the bias of `density_field` to the primordial potential."""

    parameters = (UNIVERSALITY_OFFSET, NON_GAUSSIANITY)
    field = PotentialField()
    switch = NON_GAUSSIANITY

    def __init__(self, density_field: Field) -> None:
        self._density_field = density_field

    def compute_kernel(self, context: RadialContext) -> Array:
        return context.source_density * self.compute_response(context.nuisances, context.bias_evolution)

    def compute_amplitude(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        return NON_GAUSSIANITY.get_values(nuisances, tracer_count)

    def compute_response(self, nuisances: Nuisances, bias_evolution: NDArray) -> Array | NDArray:
        """Return Δb × M at unit amplitude, given each tracer's b(z) table: shape (tracer_count, redshift_count)."""
        tracer_count = len(bias_evolution)
        bias = self._density_field.compute_linear_weight(nuisances, tracer_count)[:, None] * bias_evolution
        return 2 * _COLLAPSE_THRESHOLD * (bias - UNIVERSALITY_OFFSET.get_values(nuisances, tracer_count)[:, None])
