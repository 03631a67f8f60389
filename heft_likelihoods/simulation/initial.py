"""Initial conditions: random linear fields, and Lagrangian perturbation theory up to third order."""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.simulation.mesh import (
    build_nyquist_mask,
    compute_mode_numbers,
    compute_squared_norm,
    compute_table_wavenumbers,
    compute_wavevectors,
    expand_radial_table,
    invert_nonzero,
    to_field,
    transform_to_modes,
)

__all__ = ["Spectrum", "linear_modes", "white_noise"]

Spectrum = Callable[[NDArray], NDArray]
"""A power spectrum in (Mpc/h)³, as a function of k in h/Mpc."""

Tensor = dict[tuple[int, int], Array]

_CYCLIC_PERMUTATIONS = (0, 1, 2), (1, 2, 0), (2, 0, 1)


@partial(jax.jit, static_argnames=("size", "fixed"))
def white_noise(seed: int | np.uint32, size: int, fixed: bool = False) -> Array:
    """Draw the Fourier modes of a real white noise field.

    Each mode depends only on `seed` and its three mode numbers, so meshes of any size agree on their common modes.

    Args:
        seed: Random seed, from 0 to 2³² − 1.
        size: Mesh nodes per dimension.
        fixed: Give every mode unit modulus instead of unit variance. The phases are unchanged.

    Returns:
        Complex modes, shape (size, size, size // 2 + 1), which are zero at k = 0 and on the Nyquist planes.
    """
    x, y, z = compute_mode_numbers(size)
    # Hermitian symmetry: in the plane z = 0, the mode at −k is the conjugate of the mode at k.
    sign = jnp.where((z == 0) & ((y < 0) | ((y == 0) & (x < 0))), -1, 1).astype(jnp.int32)
    key = jax.random.key(seed, impl="threefry2x32")

    def draw_mode(x: Array, y: Array, z: Array) -> Array:
        mode_key = jax.random.fold_in(jax.random.fold_in(key, x), (y << 16) + z)
        power_quantile, phase_fraction = jax.random.uniform(mode_key, (2,), jnp.float32)
        return (1 if fixed else jnp.sqrt(-jnp.log1p(-power_quantile))) * jnp.exp(2j * np.pi * phase_fraction)

    modes = jnp.vectorize(draw_mode)(sign * x, sign * y, z)
    return (jnp.where(sign < 0, modes.conj(), modes) * build_nyquist_mask(size)).at[0, 0, 0].set(0)


def linear_modes(noise: Array, box: float, spectrum: Spectrum) -> Array:
    """Scale white noise to the Fourier modes of a density contrast.

    Args:
        noise: Modes from `white_noise`.
        box: Side length of the periodic box in Mpc/h.
        spectrum: Power spectrum in (Mpc/h)³, as a function of k in h/Mpc.

    Returns:
        Modes with the shape of `noise`.
    """
    return _scale_modes(noise, np.sqrt(np.append(0, spectrum(compute_table_wavenumbers(len(noise), box)[1:])) / box**3))


@jax.jit
def compute_zeldovich_displacement(modes: Array, box: float) -> Array:
    """Compute ψ with ∇·ψ = −δ, shape (size³, 3), from the `modes` of δ."""
    return _build_vector_field(_compute_longitudinal_modes(-modes, compute_wavevectors(len(modes), box)))


@partial(jax.jit, static_argnames="order")
def compute_lpt_displacements(modes: Array, box: float, order: int = 3) -> list[Array]:
    """Compute the displacement of each order up to `order`, shape (size³, 3), from the `modes` of the linear δ.

    The kernels are those of an Einstein-de Sitter universe, where order n grows as Dⁿ (Rampf 2012, arXiv:1205.5274):
    ∇·ψ₂ = −3/7 μ₂(ψ₁, ψ₁), ∇·ψ₃ = −10/9 μ₂(ψ₁, ψ₂) − det(∇ψ₁)/3 and ∇×ψ₃ = Σₖ ∇ψ₁ₖ × ∇ψ₂ₖ / 3.
    """
    k, nyquist_mask = compute_wavevectors(len(modes), box), build_nyquist_mask(len(modes))
    first_tensor = compute_deformation_tensor(-modes)
    divergence = -3 / 7 * transform_to_modes(_compute_second_invariant(first_tensor, first_tensor)) * nyquist_mask
    second_tensor = compute_deformation_tensor(divergence)

    cofactors = [
        first_tensor[1, j] * first_tensor[2, m] - first_tensor[1, m] * first_tensor[2, j]
        for _, j, m in _CYCLIC_PERMUTATIONS
    ]
    determinant = sum(first_tensor[0, i] * cofactors[i] for i in range(3))
    source = (
        transform_to_modes(-10 / 9 * _compute_second_invariant(first_tensor, second_tensor) - determinant / 3)
        * nyquist_mask
    )
    curl = [
        transform_to_modes(
            sum(first_tensor[n, j] * second_tensor[n, m] - first_tensor[n, m] * second_tensor[n, j] for n in range(3))
            / jnp.float32(3)
        )
        for _, j, m in _CYCLIC_PERMUTATIONS
    ]
    transverse = [
        1j * (k[j] * curl[m] - k[m] * curl[j]) * invert_nonzero(compute_squared_norm(k)) * nyquist_mask
        for _, j, m in _CYCLIC_PERMUTATIONS
    ]
    third_order_modes = [
        longitudinal_part + transverse_part
        for longitudinal_part, transverse_part in zip(_compute_longitudinal_modes(source, k), transverse, strict=True)
    ]
    # Dead-code elimination removes the orders that aren't returned.
    displacement_modes = [
        _compute_longitudinal_modes(-modes, k),
        _compute_longitudinal_modes(divergence, k),
        third_order_modes,
    ]
    return [_build_vector_field(psi) for psi in displacement_modes[:order]]


def compute_deformation_tensor(modes: Array) -> Tensor:
    """Compute the symmetric tensor field ∂ᵢ∂ⱼ∇⁻²δ from the `modes` of δ."""
    k = compute_wavevectors(len(modes), 1.0)
    potential = modes * invert_nonzero(compute_squared_norm(k))
    upper_triangle = {(i, j): to_field(k[i] * k[j] * potential) for i, j in combinations_with_replacement(range(3), 2)}
    return upper_triangle | {(j, i): field for (i, j), field in upper_triangle.items()}


@jax.jit
def _scale_modes(modes: Array, table: NDArray) -> Array:
    return modes * expand_radial_table(table, len(modes))


def _compute_second_invariant(a: Tensor, b: Tensor) -> Array:
    """Compute μ₂ = (tr a tr b − tr ab) / 2."""
    terms = [a[i, i] * b[j, j] - a[i, j] * b[i, j] for i, j in a if i != j]
    return sum(terms[1:], terms[0]) / 2


def _compute_longitudinal_modes(divergence: Array, k: list[Array]) -> list[Array]:
    """Compute the modes of the curl-free vector field with the given `divergence`."""
    return [-1j * component * invert_nonzero(compute_squared_norm(k)) * divergence for component in k]


def _build_vector_field(components: list[Array]) -> Array:
    """Transform three components' modes to real space, shape (size³, 3)."""
    return jnp.stack([to_field(modes).ravel() for modes in components], axis=1)
