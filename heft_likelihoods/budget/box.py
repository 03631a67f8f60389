"""The box size, resolution and cost of one simulation (Bartlett et al. 2025, section 4)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import cumulative_trapezoid

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.inputs import TARGET_PARAMETERS, build_validated_cosmology
from heft_likelihoods.cosmology.power_spectra import K_MAX, K_MIN, WAVENUMBERS, get_pair_index
from heft_likelihoods.cosmology.variance import build_top_hat_matrix
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.teachers.surrogate_simulations import (
    compute_control_variate_factor,
    compute_sample_variance,
)

FIDUCIAL = {"H0": 68.0, "omegab": 0.04933, "omegam": 0.3027, "sigma8": 0.82, "ns": 0.96, "mnu": 0.0}
"""The fiducial cosmology of Bartlett et al. 2025."""

_BOX_SIZES = np.array([250, 500, 750, 1000, 1500, 2000, 3000, 4000, 6000, 8000])  # candidates, in Mpc/h
_RELATIVE_BIN_WIDTH = 0.2  # Δk/k
_MAX_K_JOIN = 0.05  # h/Mpc; at higher k, 1-loop theory needs a counterterm that only a simulation can measure
_CRITICAL_DENSITY = 2.77536627e11  # h² M_sun/Mpc³
_MIN_BOX_SIZE = 500  # Mpc/h; the integrands of the basis spectra extend to 160 Mpc/h, which must be below box_size/π
_REFERENCE_SPACING, _REFERENCE_START_Z = 1.0, 12.0  # at which third-order initial conditions converge (section 4.3)
_REFERENCE_ERROR = 0.01  # of P(k = 1 h/Mpc), with one particle per Mpc/h
_REFERENCE_PARTICLE_COUNT, _REFERENCE_NODE_HOURS = 1400.0**3, 100.0  # a run of a tree code (section 4.2)
_GIGABYTES_PER_PARTICLE = 24e-9  # single-precision position and velocity


@dataclass(frozen=True)
class SimulationSpec:
    """The specification of one simulation. The attributes are the keys of `heft budget box --json`.

    Attributes:
        side: The box size in Mpc/h.
        limited_by: The criterion that determines `side`.
        particles_per_side: The cube root of `particles`.
        particles: The number of particles.
        particle_mass: In M_sun/h.
        start_redshift: For third-order initial conditions.
        k_two_loop: The largest k in h/Mpc at which 1-loop theory is accurate enough, by eq. 2.2.
        k_join: The k below which the emulator uses 1-loop theory: min(`k_two_loop`, 0.05 h/Mpc).
        sample_variance: The largest fractional error between `k_join` and kmax, with control variates.
        raw_sample_variance: The same without control variates.
        side_without_control_variates: The box size required without them, or None if it exceeds every candidate.
        sigma_miss: The rms of the linear modes that are longer than the box.
        simulations: The number of simulations.
        tree_node_hours: The cost of all simulations with a tree code.
        snapshot_gigabytes: The size of one snapshot of single-precision positions and velocities.
    """

    side: float
    limited_by: str
    particles_per_side: int
    particles: int
    particle_mass: float
    start_redshift: float
    k_two_loop: float
    k_join: float
    sample_variance: float
    raw_sample_variance: float
    side_without_control_variates: float | None
    sigma_miss: float
    simulations: int
    tree_node_hours: float
    snapshot_gigabytes: float

    def format_report(self) -> str:
        """Format the specification for the terminal."""
        raw_box_size = self.side_without_control_variates
        lines = {
            "Box": f"{self.side:g} Mpc/h, set by {self.limited_by}",
            "  without control variates": f"{raw_box_size:g} Mpc/h" if raw_box_size else f"over {_BOX_SIZES[-1]} Mpc/h",
            "Particles": f"{self.particles_per_side}^3 = {self.particles:.2g}, of {self.particle_mass:.2g} M_sun/h",
            "Initial conditions": f"z = {self.start_redshift:.1f}, in third-order Lagrangian theory",
            "1-loop theory is valid": f"below k = {self.k_two_loop:.2g} h/Mpc, by the 2-loop estimate",
            "  and is used": f"below k = {self.k_join:.2g} h/Mpc, at most {_MAX_K_JOIN} (Bartlett et al. 2025)",
            "Sample variance": f"at most {self.sample_variance:.2%} above that k, for dk/k = {_RELATIVE_BIN_WIDTH}",
            "  with no control variates": f"{self.raw_sample_variance:.2%}",
            "Missing power": f"sigma_miss = {self.sigma_miss:.2%}",
            "Cost": f"{self.tree_node_hours:.3g} node-hours of a tree code for {self.simulations} simulation(s)",
            "Snapshot": f"{self.snapshot_gigabytes:.3g} GB",
        }
        return "\n".join(f"{name:28}{value}" for name, value in lines.items())


def override_fiducial(overrides: Mapping[str, float]) -> dict[str, float]:
    """Apply `overrides` to `FIDUCIAL`. Each replaces the entry for the same parameter, as `As` replaces `sigma8`."""
    overridden_targets = {TARGET_PARAMETERS.get(name) for name in overrides}
    defaults = {name: value for name, value in FIDUCIAL.items() if TARGET_PARAMETERS[name] not in overridden_targets}
    return defaults | dict(overrides)


class FiniteBoxErrors:
    """The errors of a finite simulation box, for the cosmology `params` and the lowest output redshift `z`."""

    def __init__(self, params: Mapping[str, float], z: float = 0.0) -> None:
        self._emulator, self._params = load_emulator(), params
        self._omega_cb = build_validated_cosmology(params, self._emulator).omega_cb
        self.k = np.geomspace(K_MIN, K_MAX, 1201)
        self._linear = self._emulator.linear_spectra(params, z, self.k)[1, 0]
        self._boost = self._emulator.basis_spectra(params, z, self.k)[0, get_pair_index(1, 1)] / self._linear
        linear_cb = self._emulator.linear_spectra(params, z, WAVENUMBERS)[1, 0]
        self._control_variate_factor = compute_control_variate_factor(self.k, linear_cb)

    def compute_sample_variance(self, box_size: float, has_control_variates: bool = True) -> NDArray:
        """Compute the fractional error of P at `k`, in bins of Δk/k = 0.2, for `box_size` in Mpc/h (eq. 4.1)."""
        error = compute_sample_variance(self.k, _RELATIVE_BIN_WIDTH * self.k, box_size)
        return error * self._control_variate_factor if has_control_variates else error

    def compute_sigma_miss(self, box_size: float) -> float:
        """Compute the rms of the linear modes with k < 2π/`box_size` (eq. 4.2)."""
        variance = cumulative_trapezoid(self.k**3 * self._linear / (2 * np.pi**2), np.log(self.k), initial=0)
        return float(np.sqrt(np.interp(2 * np.pi / box_size, self.k, variance)))

    def compute_two_loop_error(self) -> NDArray:
        """Compute the running maximum over `k` of the error of 1-loop theory (eq. 2.2).

        The emulator replaces the 1-loop spectrum with a counterterm; the two are equal wherever this error is small.
        """
        return np.maximum.accumulate((self._boost - 1) ** 2)

    def compute_start_redshift(self, spacing: float) -> float:
        """Compute the z at which σ(R = `spacing`) equals the fiducial σ(R = 1 Mpc/h) at z = 12."""
        z = np.geomspace(2, 200, 100) - 1
        linear = self._emulator.linear_spectra(self._params, z, self.k)[1]
        sigma = np.sqrt(linear @ build_top_hat_matrix(self.k, np.array([spacing])))
        reference_linear = self._emulator.linear_spectra(FIDUCIAL, _REFERENCE_START_Z, self.k)[1, 0]
        reference_sigma = np.sqrt(reference_linear @ build_top_hat_matrix(self.k, np.array([_REFERENCE_SPACING])))
        return float(np.interp(-np.log(reference_sigma[0]), -np.log(sigma[:, 0]), z))

    def plan_simulation(
        self, error: float = 0.01, kmax: float = 1.0, box_size: float | None = None, simulation_count: int = 1
    ) -> SimulationSpec:
        """Specify the smallest simulation that meets an error target.

        Args:
            error: The target fractional error of P(k). Sample variance and the 2-loop terms are each limited to a
                third of it, and `sigma_miss` to all of it.
            kmax: The largest wavenumber, in h/Mpc.
            box_size: A box size in Mpc/h to use instead of the smallest sufficient one.
            simulation_count: The number of simulations in the cost estimate.
        """
        k_two_loop = float(self.k[self.compute_two_loop_error() <= error / 3].max(initial=K_MIN))
        k_join = min(k_two_loop, _MAX_K_JOIN)
        is_simulated = (self.k >= k_join) & (self.k <= kmax)

        def compute_max_variance(size: float, has_control_variates: bool) -> float:
            return float(self.compute_sample_variance(size, has_control_variates)[is_simulated].max())

        def find_min_box_size(has_control_variates: bool) -> tuple[float | None, str]:
            masks: dict[str, list[bool]] = {
                "sample variance": [
                    compute_max_variance(size, has_control_variates) <= error / 3 for size in _BOX_SIZES
                ],
                "missing power": [self.compute_sigma_miss(size) <= error for size in _BOX_SIZES],
                "the correlation length": [size >= _MIN_BOX_SIZE for size in _BOX_SIZES],
            }
            strictest_criterion = min(masks, key=lambda name: sum(masks[name]))
            sufficient_sizes = _BOX_SIZES[masks[strictest_criterion]].astype(float).tolist()
            return min(sufficient_sizes, default=None), strictest_criterion

        box_size, criterion = find_min_box_size(has_control_variates=True) if box_size is None else (box_size, "--side")
        if box_size is None:
            raise InputError(
                f"An error of {error:.3%} is unreachable: {criterion} requires a box size above {_BOX_SIZES[-1]} Mpc/h."
            )
        # The discreteness error is proportional to (k × particle spacing)².
        particles_per_side = int(np.ceil(box_size * kmax * np.sqrt(_REFERENCE_ERROR / error) - 1e-6))
        particle_count = particles_per_side**3
        reference_cost = _REFERENCE_PARTICLE_COUNT * np.log(_REFERENCE_PARTICLE_COUNT)
        node_hours = float(_REFERENCE_NODE_HOURS * particle_count * np.log(particle_count) / reference_cost)
        return SimulationSpec(
            side=box_size,
            limited_by=criterion,
            particles_per_side=particles_per_side,
            particles=particle_count,
            particle_mass=float(_CRITICAL_DENSITY * self._omega_cb * box_size**3 / particle_count),
            start_redshift=self.compute_start_redshift(box_size / particles_per_side),
            k_two_loop=k_two_loop,
            k_join=k_join,
            sample_variance=compute_max_variance(box_size, has_control_variates=True),
            raw_sample_variance=compute_max_variance(box_size, has_control_variates=False),
            side_without_control_variates=find_min_box_size(has_control_variates=False)[0],
            sigma_miss=self.compute_sigma_miss(box_size),
            simulations=simulation_count,
            tree_node_hours=simulation_count * node_hours,
            snapshot_gigabytes=_GIGABYTES_PER_PARTICLE * particle_count,
        )
