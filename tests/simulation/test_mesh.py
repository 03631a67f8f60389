import jax.numpy as jnp
import numpy as np
import pytest

from heft_likelihoods.simulation.mesh import (
    build_lattice,
    compute_interlaced_modes,
    paint_particles,
    resize_modes,
    to_field,
    transform_to_modes,
)
from heft_likelihoods.simulation.shells import Shells

BOX = 100.0


@pytest.fixture(scope="module")
def points():
    """Positions, many outside the box, and weights. They fill two chunks and part of a third."""
    rng = np.random.default_rng(0)
    return rng.uniform(-BOX, 2 * BOX, (5000, 3)).astype("f4"), rng.normal(size=(5000, 2)).astype("f4")


def test_painting_matches_direct_sum(points):
    positions, weights = points
    distance = (positions[:, :, None] * 9 / BOX - np.arange(9) + 4.5) % 9 - 4.5
    x, y, z = np.clip(1 - abs(distance), 0, None).swapaxes(0, 1)
    expected = np.einsum("pi,pj,pk,pc->ijkc", x, y, z, weights, optimize=True)
    np.testing.assert_allclose(paint_particles(jnp.array(positions), BOX, 9, jnp.array(weights)), expected, atol=1e-4)


def test_interlaced_modes_match_direct_fourier_sum(points):
    positions, weights = points
    modes = compute_interlaced_modes(positions, BOX, 32, weights)
    # Without interlacing, the last two would be off by 11% and 22% of the noise.
    for n, tolerance in ((1, 0, 0), 0.003), ((-2, 3, 1), 0.015), ((8, 0, 0), 0.06), ((0, -10, 3), 0.1):
        expected = np.exp(-2j * np.pi / BOX * positions @ n) @ weights / len(positions)
        assert abs(modes[:, *n] - expected).max() < tolerance / np.sqrt(len(positions))


def test_resize_preserves_plane_wave():
    def build_plane_wave(size):
        return np.cos(2 * np.pi / BOX * np.asarray(build_lattice(size, BOX)) @ [2, -3, 1] + 0.4).reshape((size,) * 3)

    np.testing.assert_allclose(
        to_field(resize_modes(transform_to_modes(build_plane_wave(8)), 11)), build_plane_wave(11), atol=1e-5
    )


def test_shells_match_full_fft_averages():
    fields = np.random.default_rng(1).normal(size=(2, 16, 16, 16))
    shells = Shells(BOX, 16, 7)
    spectra = shells.compute_spectra(shells.select_modes(transform_to_modes(fields)))
    a, b = np.fft.fftn(fields, axes=(1, 2, 3), norm="forward")
    n = np.linalg.norm(np.meshgrid(*[np.fft.fftfreq(16, 1 / 16)] * 3), axis=0)
    shell_masks = [(n + 0.5).astype(int) == i for i in range(1, 8)]
    np.testing.assert_array_equal(shells.mode_counts, [mask.sum() for mask in shell_masks])
    np.testing.assert_allclose(shells.k, [2 * np.pi / BOX * n[mask].mean() for mask in shell_masks])
    np.testing.assert_allclose(spectra[0, 1], [BOX**3 * (a * b.conj())[mask].real.mean() for mask in shell_masks], 1e-4)
