from functools import partial

import numpy as np

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.simulation.initial import linear_modes, white_noise
from heft_likelihoods.simulation.linear import linear_spectra
from heft_likelihoods.simulation.mesh import build_lattice, resize_modes, transform_to_modes
from heft_likelihoods.simulation.weights import compute_field_mesh_size, compute_lagrangian_weights, filter_modes


def test_weights_match_analytic_plane_waves():
    q, (a, b) = np.asarray(build_lattice(8, 2 * np.pi)), np.array([[1, 0, 0], [1, 1, 0]])
    first_wave, second_wave = np.cos(q @ a), 0.5 * np.sin(q @ b)
    delta, variance = first_wave + second_wave, 0.625
    tidal_square = 2 / 3 * (first_wave**2 + second_wave**2) + 2 * (1 / 2 - 1 / 3) * first_wave * second_wave
    expected = [delta**0, delta, delta**2 - variance, tidal_square - 2 / 3 * variance, delta**3 - 3 * variance * delta]
    actual = compute_lagrangian_weights(transform_to_modes(delta.reshape(8, 8, 8)), 2 * np.pi, 8)
    np.testing.assert_allclose(actual.T, [*expected, -first_wave - 2 * second_wave], atol=1e-5)


def test_weights_are_independent_of_lattice_size():
    box, spectrum = 62.5, partial(linear_spectra(PLANCK).cold, 0.5)

    def compute_large_scale_modes(particles):
        size = compute_field_mesh_size(box, particles, 1.5)
        modes = filter_modes(linear_modes(white_noise(1, size), box, spectrum), box, size, 1.5)
        fields = compute_lagrangian_weights(modes, box, particles).T.reshape(6, *[particles] * 3)
        return np.array([resize_modes(transform_to_modes(field), 9).ravel() for field in fields])

    coarse, fine = compute_large_scale_modes(16), compute_large_scale_modes(48)
    errors = np.linalg.norm(coarse - fine, axis=1) / np.linalg.norm(fine, axis=1)
    assert np.all(errors < [1e-5, 1e-5, 1e-3, 1e-3, 0.15, 1e-4])  # only δ³ is aliased
