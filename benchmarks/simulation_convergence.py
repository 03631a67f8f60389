"""Measure the convergence of P_cb,cb with steps, mesh, particles and initial conditions, in a 125 Mpc/h box.

Also compare the large-scale growth of a low-amplitude field with linear theory.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.mesh import compute_interlaced_modes
from heft_likelihoods.simulation.shells import Shells
from heft_likelihoods.simulation.solver import evolve

K_INDICES = [1, 5, 11, 19]  # of the shells at k = 0.1, 0.3, 0.6 and 1 h/Mpc
DEFAULT_OPTIONS = {"particles": 64, "mesh": 128, "steps": 12}
OVERRIDES = [
    *({"steps": steps} for steps in (3, 6, 48)),
    *({"mesh": mesh} for mesh in (64, 192)),
    {"particles": 128, "mesh": 256},
    *({"order": order} for order in (1, 2)),
    {"z_start": 24.0},
]


def measure_power(modes, box, shell_count):
    shells = Shells(box, len(modes), shell_count)
    return shells.compute_spectra(shells.select_modes(modes[None]))[0, 0]


def simulate_spectra(linear, box, z, shell_count, particles, sign=1, **options):
    snapshots = evolve(linear, sign * white_noise(1, particles, True), box, z, **options)
    return np.array(
        [
            measure_power(compute_interlaced_modes(snapshot.positions, box, particles), box, shell_count)
            for snapshot in snapshots
        ]
    )


np.set_printoptions(precision=2, suppress=True)
run_case = partial(simulate_spectra, linear_spectra(PLANCK), 125.0, [0.5], 20)
default_power = run_case(**DEFAULT_OPTIONS)[0]
print(f"% change from {DEFAULT_OPTIONS} at z = 0.5 and k = 0.1, 0.3, 0.6, 1")
for override in OVERRIDES:
    print(override, 100 * (run_case(**DEFAULT_OPTIONS | override)[0] / default_power - 1)[K_INDICES], flush=True)

print("% deviation of that default from 128³ particles, a 384³ mesh and 30 steps, at z = 3, 2, 1, 0.5, 0")
run_case = partial(simulate_spectra, linear_spectra(PLANCK), 125.0, [3, 2, 1, 0.5, 0], 20)
print(100 * (run_case(**DEFAULT_OPTIONS) / run_case(128, mesh=384, steps=30) - 1)[:, K_INDICES], flush=True)

print("% deviation from linear theory at z = 3, 1, 0, maximum over k <= 0.05 in a 500 Mpc/h box")
for override in {"w": -0.6, "wa": 0.25}, {"mnu": 0.5}:
    linear, noise = linear_spectra(replace(PLANCK, As=1e-10, **override)), white_noise(1, 128, True)
    expected = [measure_power(linear_modes(noise, 500.0, partial(linear.cold, z)), 500.0, 4) for z in (3, 1, 0)]
    # Pairing cancels the second-order terms, which are significant even at this amplitude.
    actual = np.mean(
        [simulate_spectra(linear, 500.0, [3, 1, 0], 4, 128, sign, mesh=256, steps=12) for sign in (1, -1)], axis=0
    )
    print(override, 100 * abs(actual / expected - 1).max(1))
