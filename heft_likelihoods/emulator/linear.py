"""Linear spectra, σ8 and the sound horizon, as fitted to CLASS."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.cosmology.background import compute_background
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, compute_potential_spectrum
from heft_likelihoods.cosmology.variance import compute_sigma8_weights
from heft_likelihoods.emulator.network import Z_NODES, Network, compute_node_weights

_DRAG_EPOCH = 1060.0  # approximate 1 + z_drag


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearModel:
    """An emulator of linear theory. The primordial spectrum and the growth factor are exact.

    Attributes:
        sound_horizon: ln r_drag, as a quadratic form in `compute_sound_horizon_features`.
        network: Predicts ln(T²) and ln(P_m/P_cb).
    """

    sound_horizon: NDArray
    network: Network

    def compute_rdrag(self, cosmology: Cosmology) -> Array:
        """Compute the sound horizon at the drag epoch, in Mpc."""
        features = compute_sound_horizon_features(cosmology)
        return jnp.exp((features[:, None] * self.sound_horizon * features).sum())

    def compute_sigma8(self, cosmology: Cosmology) -> Array:
        """Compute σ8 of total matter at z = 0."""
        p_m = self.compute_node_spectra(cosmology, WAVENUMBERS)[0, 0]
        return jnp.sqrt(p_m @ compute_sigma8_weights(WAVENUMBERS))

    def compute_wavenumber_scale(self, cosmology: Cosmology) -> Array:
        """Compute x/k = r_drag / (100 Mpc/h), which converts k to the networks' coordinate x."""
        return self.compute_rdrag(cosmology) * cosmology.h / 100

    def compute_node_spectra(self, cosmology: Cosmology, k: NDArray) -> Array:
        """Compute P_m and P_cb divided by the squared growth factor at `Z_NODES`, shape (2, node, k)."""
        x = k * self.compute_wavenumber_scale(cosmology)
        channels = self.network(compute_node_features(cosmology), x)
        transfer = jnp.exp(jnp.stack([channels[:, 0] + channels[:, 1], channels[:, 0]]))
        return transfer * compute_baseline_spectrum(cosmology, k, x)

    def compute_spectra(self, cosmology: Cosmology, z: NDArray, k: NDArray) -> Array:
        """Compute P_m and P_cb in (Mpc/h)³ at concrete `z` and at `k` in h/Mpc, shape (2, z, k)."""
        weights = compute_background(cosmology, z).growth[:, None] ** 2 * compute_node_weights(z, len(Z_NODES))
        p_m, p_cb = self.compute_node_spectra(cosmology, k)
        return jnp.stack([weights @ p_m, weights @ p_cb])


def compute_sound_horizon_features(cosmology: Cosmology) -> Array:
    """Compute the inputs of the r_drag fit: 1, ln ω_b, ln ω_cb, mnu and ρ_DE/ρ_cb at the drag epoch."""
    exponent = 3 * (cosmology.w + cosmology.wa) * np.log(_DRAG_EPOCH) - 3 * cosmology.wa
    dark_energy = (1 / cosmology.omega_cb - 1) * jnp.exp(exponent)
    ln_baryons, ln_matter = jnp.log(cosmology.ombh2 / 0.022), jnp.log((cosmology.ombh2 + cosmology.omch2) / 0.14)
    return jnp.stack([jnp.ones(()), ln_baryons, ln_matter, jnp.asarray(cosmology.mnu), dark_energy])


def compute_node_features(cosmology: Cosmology) -> Array:
    """Compute the inputs of the linear network at `Z_NODES`, shape (node, feature)."""
    background = compute_background(cosmology, Z_NODES)
    a = 1 / (1 + Z_NODES)
    features = [
        jnp.log(cosmology.ombh2),
        jnp.log(cosmology.ombh2 + cosmology.omch2),
        cosmology.mnu,
        jnp.log(jnp.hypot(cosmology.mnu, 0.03)),  # the free-streaming wavenumber is proportional to the mass
        jnp.log(cosmology.h),
        cosmology.w + cosmology.wa * (1 - a),
        cosmology.wa * a,
        jnp.exp(2 * (cosmology.w + cosmology.wa)),
        np.log(a),
        a,
        jnp.log(background.growth / background.growth[-1] / a),
        background.growth_rate,
    ]
    return jnp.stack(jnp.broadcast_arrays(*features), axis=1)


def compute_baseline_spectrum(cosmology: Cosmology, k: NDArray, x: NDArray | Array) -> Array:
    """Compute an approximate linear spectrum at z = 0, with the exact dependence on As, ns and the growth factor."""
    growth = 1 / compute_background(cosmology, Z_NODES).growth[-1]
    return compute_potential_spectrum(cosmology, k) * (30 * growth * x**2 / (x**2 + 0.03**2)) ** 2
