"""Growth to second order, and the BullFrog time steps that reproduce it (Rampf, List & Hahn, arXiv:2409.19049)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, compute_background
from heft_likelihoods.cosmology.parameters import Cosmology

MAX_START_REDSHIFT = 200.0

_LN_A = np.linspace(-np.log1p(1000), 0, 400)


class Step(NamedTuple):
    """A drift-kick-drift step.

    Each drift covers `length` / 2. The kick sets v = dx/dD to `velocity_weight` × v + `kick` × (−∇∇⁻²δ).
    """

    length: float  # in D
    velocity_weight: float
    kick: float
    z: float  # of the kick


class Growth:
    """Growth of cold matter on scales where neutrinos don't cluster. The time variable is D, with D = 1 at z = 0."""

    def __init__(self, cosmology: Cosmology) -> None:
        growth, rate, expansion = _compute_growth_history(cosmology)
        ln_d = np.log(growth)
        self._ln_d, self._ln_a = CubicSpline(_LN_A, ln_d), CubicSpline(ln_d, _LN_A)
        self._velocity_scale = CubicSpline(_LN_A, 100 * np.exp(_LN_A) * expansion * rate * growth)
        source_term = CubicSpline(ln_d, 1.5 * float(cosmology.omega_cb) * np.exp(-3 * _LN_A) / (expansion * rate) ** 2)

        def compute_derivatives(t: float, state: NDArray) -> list[float]:
            ratio, slope = state  # E / D² and (dE/dD) / D
            return [slope - 2 * ratio, source_term(t) * (ratio - 1 - slope) - slope]

        solution = solve_ivp(compute_derivatives, ln_d[[0, -1]], [-3 / 7, -6 / 7], t_eval=ln_d, rtol=1e-8, atol=1e-10)
        self._second_order = CubicSpline(ln_d, solution.y.T)

    def compute_factor(self, z: float) -> float:
        """Compute the linear growth factor D at redshift `z`."""
        return float(np.exp(self._ln_d(-np.log1p(z))))

    def compute_redshift(self, growth_factor: float) -> float:
        """Compute the redshift at which D = `growth_factor`."""
        return float(np.expm1(-self._ln_a(np.log(growth_factor))))

    def compute_velocity_scale(self, z: float) -> float:
        """Compute a dD/dt, which converts dx/dD in Mpc/h to a peculiar velocity in km/s."""
        return float(self._velocity_scale(-np.log1p(z)))

    def compute_second_order(self, growth_factor: float) -> tuple[float, float]:
        """Compute the second-order growth factor E ≈ −3D²/7 and dE/dD at D = `growth_factor`."""
        ratio, slope = self._second_order(np.log(growth_factor))
        return float(ratio * growth_factor**2), float(slope * growth_factor)

    def build_step(self, start: float, end: float) -> Step:
        """Build the step from D = `start` to D = `end` that is exact for a second-order LPT trajectory."""
        (second_order, slope), length, midpoint = self.compute_second_order(start), end - start, (start + end) / 2
        force = (second_order + slope * length / 2) / midpoint - midpoint
        velocity_weight = (self.compute_second_order(end)[1] - force) / (slope - force)
        return Step(
            length=length,
            velocity_weight=velocity_weight,
            kick=(1 - velocity_weight) / midpoint,
            z=self.compute_redshift(midpoint),
        )

    def build_step_schedule(self, z: Sequence[float], min_step_count: int) -> list[list[Step]]:
        """Build the steps of each interval between the descending redshifts `z`.

        No step is longer than 1 / `min_step_count` of the total range in D.
        """
        factors = [self.compute_factor(redshift) for redshift in z]
        schedule = []
        for start, end in pairwise(factors):
            step_count = (
                int(np.ceil(min_step_count * (end - start) / (factors[-1] - factors[0]) - 1e-9)) if end > start else 0
            )
            step_edges = np.linspace(start, end, step_count + 1).tolist()
            schedule.append([self.build_step(*bounds) for bounds in pairwise(step_edges)])
        return schedule


@compile_function
def _compute_growth_history(cosmology: Cosmology) -> Array:
    """Compute D, the growth rate f and H/H0 at `_LN_A`."""
    background = compute_background(cosmology, np.expm1(-_LN_A))
    return jnp.stack([background.growth, background.growth_rate, background.hubble * HUBBLE_DISTANCE])
