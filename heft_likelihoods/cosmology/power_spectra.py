"""The power spectra that the projection reads, and the interface of the theories that compute them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from scipy.optimize import newton

from heft_likelihoods.cosmology.background import Background
from heft_likelihoods.cosmology.parameters import PIVOT_WAVENUMBER, Cosmology

FIELDS = ("m", "cb", "delta", "delta2", "s2", "delta3", "nabla2")
"""Every field that basis spectra may hold, in order. A theory has a subset."""

K_MIN, K_MAX, K_COUNT = 1e-4, 100.0, 128
_REFINEMENT_STRENGTH = 11
_REFINEMENT_K = 0.2  # h/Mpc


def _compute_grid_coordinate(k: Array | NDArray) -> Array | NDArray:
    """Return a coordinate that is logarithmic at both ends, and five times as fine across the acoustic peaks."""
    xp = k.__array_namespace__()
    return xp.log(k) + _REFINEMENT_STRENGTH * k / (k + _REFINEMENT_K)


_MIN_COORDINATE, _MAX_COORDINATE = np.asarray(_compute_grid_coordinate(np.array([K_MIN, K_MAX])))


def compute_grid_index(k: Array | NDArray) -> Array | NDArray:
    """Return the fractional index of `k` in `WAVENUMBERS`."""
    return (_compute_grid_coordinate(k) - _MIN_COORDINATE) * ((K_COUNT - 1) / (_MAX_COORDINATE - _MIN_COORDINATE))


def _build_wavenumbers() -> NDArray:
    """Return the k at which the fractional grid index is an integer."""
    index, dense_k = np.arange(K_COUNT), np.geomspace(K_MIN, K_MAX, 1000)
    initial_ln_k = np.interp(index, compute_grid_index(dense_k), np.log(dense_k))
    return np.exp(newton(lambda ln_k: compute_grid_index(np.exp(ln_k)) - index, initial_ln_k))


WAVENUMBERS = _build_wavenumbers()
"""The k of every tabulated spectrum, in h/Mpc."""


def get_pair_index(i: int, j: int) -> int:
    """Return the index of the basis spectrum of a theory's fields `i` and `j`."""
    i, j = max(i, j), min(i, j)
    return i * (i + 1) // 2 + j


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PowerSpectrumGrid:
    """One cosmology's spectra at `background.z` and `WAVENUMBERS`, in (Mpc/h)³.

    Attributes:
        background: Distances and growth at the redshifts of the spectra.
        linear_m: The linear spectrum of total matter, shape (z, k).
        linear_cb: The linear spectrum of cold matter and baryons, shape (z, k).
        potential: The spectrum of the primordial potential Φ in matter domination, shape (k,).
            √(linear_cb / potential) ∝ k² T D.
        basis: ⟨O_i O_j⟩ in the order of `get_pair_index`, shape (z, pair, k). It may be float32.
        fields: The names of the fields O_i.
    """

    background: Background
    linear_m: Array
    linear_cb: Array
    potential: Array
    basis: Array
    fields: tuple[str, ...] = field(metadata={"static": True})


class SpectraModel(Protocol):
    """A differentiable map from cosmology to `PowerSpectrumGrid`. Call its methods inside `jax.enable_x64(True)`."""

    @property
    def fields(self) -> tuple[str, ...]:
        """Its subset of `FIELDS`."""

    @property
    def box(self) -> Mapping[str, tuple[float, float]]:
        """The bounds of validity of each parameter of `Cosmology`, and of "w + wa"."""

    @property
    def kmax(self) -> Mapping[str, float]:
        """The maximum valid k in h/Mpc, for "bias" spectra and for "matter" (fields m and cb)."""

    @property
    def zmax(self) -> float:
        """The maximum valid redshift of its bias spectra."""

    def compute_sigma8(self, cosmology: Cosmology) -> Array:
        """Return σ8 of linear total matter today, exactly proportional to √As."""

    def compute_rdrag(self, cosmology: Cosmology) -> Array:
        """Return the sound horizon at the drag epoch, in Mpc."""

    def compute_power_spectra(self, cosmology: Cosmology, z: NDArray) -> PowerSpectrumGrid:
        """Return the spectra at redshifts 0 ≤ `z` ≤ 1200, which must be concrete numbers."""


def interpolate_spectra(table: Array, k: Array) -> Array:
    """Return `table`, of shape (z, spectra, k), at `k`, of shape (z, ℓ), as (spectra, z, ℓ).

    Interpolation is cubic. Spectra are extrapolated as k below `K_MIN`, and as k⁻³ above `K_MAX`.
    """
    clipped_k = jnp.clip(k, K_MIN, K_MAX)
    fractional_index = jnp.asarray(compute_grid_index(clipped_k))
    first_index = jnp.clip(jnp.floor(fractional_index).astype(jnp.int32) - 1, 0, K_COUNT - 4)
    t = fractional_index - first_index
    extrapolation_factor = jnp.where(k > clipped_k, (clipped_k / k) ** 3, k / clipped_k)
    lagrange_weights = [
        (1 - t) * (t - 2) * (t - 3) / 6,
        t * (t - 2) * (t - 3) / 2,
        t * (1 - t) * (t - 3) / 2,
        t * (t - 1) * (t - 2) / 6,
    ]
    rows = table.transpose(0, 2, 1).reshape(-1, table.shape[1])
    first_index += K_COUNT * np.arange(len(table), dtype=np.int32)[:, None]
    weights = [(weight * extrapolation_factor).astype(table.dtype) for weight in lagrange_weights]
    taps = [
        rows.at[first_index.ravel() + tap].get(mode="promise_in_bounds", wrap_negative_indices=False)
        * weight.reshape(-1, 1)
        for tap, weight in enumerate(weights)
    ]
    return sum(taps[1:], taps[0]).T.reshape(-1, *k.shape)


def compute_potential_spectrum(cosmology: Cosmology, k: NDArray = WAVENUMBERS) -> Array:
    """Return the spectrum of Φ = 3ζ/5."""
    tilt = jnp.power(k * cosmology.h / PIVOT_WAVENUMBER, cosmology.ns - 1)
    return (3 / 5) ** 2 * 2 * np.pi**2 / k**3 * cosmology.As * tilt


def linearise_spectra(power_spectra: PowerSpectrumGrid) -> PowerSpectrumGrid:
    """Return `power_spectra` in linear theory: δ is the cold field, and fields of higher order vanish."""
    cold = jnp.sqrt(power_spectra.linear_cb)
    amplitude_by_field = {
        "m": jnp.sqrt(power_spectra.linear_m),
        "cb": cold,
        "delta": cold,
        "nabla2": -(WAVENUMBERS**2) * cold,
    }
    amplitudes = jnp.stack(
        [amplitude_by_field.get(name, jnp.zeros_like(cold)) for name in power_spectra.fields], axis=1
    )
    i, j = np.tril_indices(len(power_spectra.fields))
    return replace(power_spectra, basis=amplitudes[:, i] * amplitudes[:, j])


@dataclass(frozen=True)
class LinearTheory:
    """A wrapper of `model`, with its spectra replaced by linear theory's."""

    model: SpectraModel

    def compute_power_spectra(self, cosmology: Cosmology, z: NDArray) -> PowerSpectrumGrid:
        return linearise_spectra(self.model.compute_power_spectra(cosmology, z))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)
