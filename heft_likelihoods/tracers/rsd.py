"""Linear redshift-space distortions, which vanish in Limber's approximation."""

import jax.numpy as jnp
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid
from heft_likelihoods.tracers.fields import ColdField, RedshiftInterpolator
from heft_likelihoods.tracers.terms import BesselFactor, RadialContext, TracerTerm

_RATE_STEP = 0.1  # relative, in 1 + z


class VelocityField(ColdField):
    """The velocity divergence of cold matter, in units of −aH."""

    def compute_linear_power(
        self, power_spectra: PowerSpectrumGrid, mean_z: NDArray, interpolate_at: RedshiftInterpolator
    ) -> Array:
        growth = power_spectra.background.growth
        power = power_spectra.linear_cb / growth[:, None] ** 2
        # Where neutrinos cluster, the growth rate exceeds the background's.
        earlier_z, later_z = ((1 + mean_z) * (1 + step) - 1 for step in (_RATE_STEP, -_RATE_STEP))
        ln_growth_change = interpolate_at(later_z, jnp.log(growth)) - interpolate_at(earlier_z, jnp.log(growth))
        ln_power_change = jnp.log(interpolate_at(later_z, power) / interpolate_at(earlier_z, power))
        rate_ratio = 1 + ln_power_change / (2 * ln_growth_change[:, None])
        return interpolate_at(mean_z, power) * rate_ratio**2

    def compute_growth(self, background: Background) -> Array:
        return background.growth * background.growth_rate


class RedshiftSpaceDistortions(TracerTerm):
    """The change of number counts by the radial gradient of peculiar velocities (Kaiser 1987)."""

    field = VelocityField()
    bessel = BesselFactor(is_second_derivative=True)

    def compute_kernel(self, context: RadialContext) -> Array:
        return context.source_density
