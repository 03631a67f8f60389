"""Gravitational lensing: cosmic shear, magnification and the lensing of the CMB."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec
from heft_likelihoods.tracers.redshifts import REDSHIFT_PARAMETERS
from heft_likelihoods.tracers.terms import BesselFactor, RadialContext, TracerTerm

SHEAR_CALIBRATION = ParameterSpec("m", linearity="first_order", minimum=-1.0, minimum_reason="the shear changes sign")
MAGNIFICATION_SLOPE = ParameterSpec(
    "smag", neutral=0.4, prior={"min": -0.5, "max": 2.5}, step=0.05, label="s_{%s}", typical=1.0
)

# Weights of a cell's two nodes in the integral from each of them to the cell's far edge, per Gauss weight.
_PARTIAL_CELL_WEIGHTS = np.array([[0.5, 0.5 + 1 / np.sqrt(3)], [0.5 - 1 / np.sqrt(3), 0.5]])


class ConvergenceTerm(TracerTerm):
    """A term that is the angular Laplacian of a potential."""

    bessel = BesselFactor(power=2)

    def compute_angular_factor(self, ell: NDArray) -> NDArray:
        return ell * (ell + 1)


class SpinTwoTerm(TracerTerm):
    """A term that is the E mode of the trace-free second derivatives of a potential."""

    bessel = BesselFactor(power=2)

    def compute_angular_factor(self, ell: NDArray) -> NDArray:
        return np.sqrt(((ell + 2) * (ell + 1) * ell * (ell - 1)).clip(min=0)) * (ell >= 2)


class Shear(SpinTwoTerm):
    """The lensing shear of a tracer's sources."""

    parameters = (SHEAR_CALIBRATION, *REDSHIFT_PARAMETERS)

    def compute_kernel(self, context: RadialContext) -> Array:
        return _compute_source_lensing_kernel(context) * (1 + context.get_values(SHEAR_CALIBRATION))


class Magnification(ConvergenceTerm):
    """The change of number counts by lensing: 5s − 2 times the convergence."""

    parameters = (MAGNIFICATION_SLOPE, *REDSHIFT_PARAMETERS)
    switch = MAGNIFICATION_SLOPE

    def compute_kernel(self, context: RadialContext) -> Array:
        return _compute_source_lensing_kernel(context)

    def compute_amplitude(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        return 5 * MAGNIFICATION_SLOPE.get_values(nuisances, tracer_count) - 2


class CmbLensing(ConvergenceTerm):
    """The convergence of sources at last scattering."""

    def compute_kernel(self, context: RadialContext) -> Array:
        return _compute_lensing_kernel(context, 1 - context.background.chi / context.background.chi_star)


def _compute_lensing_kernel(context: RadialContext, efficiency: Array) -> Array:
    """Return the convergence kernel in h/Mpc, given the mean of 1 − χ/χ' over the sources behind each node."""
    background = context.background
    return 1.5 * background.omega_m / HUBBLE_DISTANCE**2 * (1 + context.z) * background.chi * efficiency


def _compute_source_lensing_kernel(context: RadialContext) -> Array:
    """Return the convergence kernel of each tracer's n(z)."""
    fractions, chi = jnp.asarray(context.node_fractions), context.background.chi
    cells = jnp.stack([fractions, fractions / chi]).reshape(2, len(fractions), -1, 2)
    near_node, far_node = cells[..., 0], cells[..., 1]
    sum_beyond_cell = jnp.cumsum((near_node + far_node)[..., ::-1], axis=-1)[..., ::-1] - near_node - far_node
    sum_within_cell = (
        near_node[..., None] * _PARTIAL_CELL_WEIGHTS[:, 0] + far_node[..., None] * _PARTIAL_CELL_WEIGHTS[:, 1]
    )
    sum_beyond_node = sum_beyond_cell[..., None] + sum_within_cell
    source_fraction, mean_inverse_distance = sum_beyond_node.reshape(2, len(fractions), -1)
    return _compute_lensing_kernel(context, source_fraction - chi * mean_inverse_distance)
