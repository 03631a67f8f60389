"""Intrinsic alignments of galaxy shapes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from heft_likelihoods.tracers.lensing import SHEAR_CALIBRATION, SpinTwoTerm
from heft_likelihoods.tracers.parameters import ParameterSpec
from heft_likelihoods.tracers.terms import RadialContext

ALIGNMENT_AMPLITUDE = ParameterSpec(
    "A_IA", scope="shared", prior={"min": -5.0, "max": 5.0}, step=0.05, label=r"A_\mathrm{IA}%s", typical=1.0
)
ALIGNMENT_SLOPE = ParameterSpec(
    "eta_IA", scope="shared", prior={"min": -5.0, "max": 5.0}, step=0.2, label=r"\eta_\mathrm{IA}%s"
)
ALIGNMENT_PARAMETERS = (ALIGNMENT_AMPLITUDE, ALIGNMENT_SLOPE)

_NORMALISATION = 0.0139  # C̄₁ ρ_crit of Bridle & King 2007
_PIVOT_ONE_PLUS_Z = 1.62


class NonLinearAlignments(SpinTwoTerm):
    """Shapes that follow the tidal field of the non-linear matter density (Bridle & King 2007)."""

    parameters = (*ALIGNMENT_PARAMETERS, SHEAR_CALIBRATION)

    def compute_kernel(self, context: RadialContext) -> Array:
        background = context.background
        evolution = jnp.exp(context.get_values(ALIGNMENT_SLOPE) * np.log((1 + context.z) / _PIVOT_ONE_PLUS_Z))
        amplitude = context.get_values(ALIGNMENT_AMPLITUDE) * (1 + context.get_values(SHEAR_CALIBRATION))
        return -amplitude * _NORMALISATION * background.omega_m / background.growth * evolution * context.source_density
