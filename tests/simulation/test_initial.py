import jax
import numpy as np
import pytest

from heft_likelihoods.simulation.initial import compute_lpt_displacements, linear_modes, white_noise
from heft_likelihoods.simulation.mesh import resize_modes, to_field, transform_to_modes
from heft_likelihoods.simulation.shells import Shells


def test_noise_is_independent_of_mesh_and_precision():
    coarse = white_noise(1, 9)
    np.testing.assert_allclose(resize_modes(white_noise(1, 32), 9), coarse, atol=1e-6)
    with jax.enable_x64(True):
        np.testing.assert_allclose(white_noise(1, 9), coarse, atol=1e-6)
    assert abs(np.vdot(white_noise(1, 32), white_noise(2, 32))) < 4 * np.sqrt(32**3 / 2)


def test_linear_modes_are_gaussian_with_input_spectrum():
    modes = linear_modes(white_noise(3, 32), 200.0, lambda k: 50 / k)
    np.testing.assert_allclose(transform_to_modes(to_field(modes)), modes, atol=1e-7)
    shells = Shells(200.0, 32, 15)
    power = shells.compute_spectra(shells.select_modes(modes[None]))[0, 0]
    pulls = (power * shells.k / 50 - 1) * np.sqrt(shells.mode_counts / 2)
    assert 0.5 < np.sqrt(np.mean(pulls**2)) < 1.5
    assert np.mean(abs(shells.select_modes(white_noise(3, 32))) ** 4) == pytest.approx(2, abs=0.15)


def test_fixed_amplitudes_preserve_phases():
    gaussian, fixed = white_noise(3, 32), white_noise(3, 32, fixed=True)
    np.testing.assert_allclose(fixed * abs(gaussian), gaussian, atol=1e-5)


def test_lpt_residuals_scale_with_next_order():
    """In Einstein-de Sitter, g = ∇x satisfies J tr[g⁻¹ (D² g'' + 3D g'/2)] = 3(J − 1)/2, and gᵀg' is symmetric."""
    modes = resize_modes(white_noise(1, 9), 32)  # band-limited, so that no product is aliased
    displacements = np.reshape(
        compute_lpt_displacements(modes / to_field(modes).std(), 2 * np.pi), (3, 32, 32, 32, 3)
    ).astype(float)
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(32, 1 / 32)] * 3, indexing="ij"), -1)
    displacement_modes = np.fft.fftn(displacements, axes=(1, 2, 3))
    gradients = np.fft.ifftn(1j * displacement_modes[..., None] * k[..., None, :], axes=(1, 2, 3)).real

    def compute_residuals(order, growth_factor):
        n = np.arange(1, order + 1)
        g, rate, force = (
            np.tensordot(coefficient * growth_factor**n, gradients[:order], 1) for coefficient in (1, n, n * (n + 0.5))
        )
        g += np.eye(3)
        jacobian, cauchy_matrix = np.linalg.det(g), g.mT @ rate
        poisson_residual = jacobian * np.trace(np.linalg.solve(g, force), axis1=-2, axis2=-1) - 1.5 * (jacobian - 1)
        return np.array([poisson_residual.std(), (cauchy_matrix - cauchy_matrix.mT).std()])

    slopes = np.array([np.log2(compute_residuals(order, 0.2) / compute_residuals(order, 0.1)) for order in (1, 2, 3)])
    np.testing.assert_allclose(slopes[:, 0], [2, 3, 4], atol=0.1)
    np.testing.assert_allclose(slopes[1:, 1], [3, 4], atol=0.1)
