"""The neural emulator that `HEFT` evaluates, and its file format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import CubicSpline, make_interp_spline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result
from heft_likelihoods.cosmology.background import MAX_REDSHIFT, compute_background
from heft_likelihoods.cosmology.inputs import build_validated_cosmology
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import (
    K_COUNT,
    K_MAX,
    K_MIN,
    WAVENUMBERS,
    PowerSpectrumGrid,
    compute_potential_spectrum,
)
from heft_likelihoods.cosmology.variance import compute_sigma8_weights
from heft_likelihoods.emulator.channels import FieldPairs
from heft_likelihoods.emulator.linear import LinearModel, compute_node_features
from heft_likelihoods.emulator.network import Z_NODES, Network, compute_node_weights, interpolate_wavenumbers

__all__ = ["Emulator"]

NONLINEAR_NODE_COUNT = 12
"""The number of `Z_NODES` that the non-linear network uses: those up to z = 49."""

FILE_KIND, FILE_VERSION = "emulator", 1

# The requested z and k are interpolated from these grids, so that the networks are compiled only once.
FINE_Z = np.append(np.geomspace(1, 5, 33), np.geomspace(5, 1 + MAX_REDSHIFT, 32)[1:]) - 1
FINE_K = interpolate_wavenumbers(np.linspace(0, K_COUNT - 1, 3 * K_COUNT - 2))
_REDSHIFT_SPLINE = CubicSpline(np.log1p(FINE_Z), np.diag((1 + FINE_Z) ** 2))  # interpolates (1 + z)² P
_WAVENUMBER_SPLINE = make_interp_spline(np.log(FINE_K), np.eye(len(FINE_K)))
_RANGE_TOLERANCE = 1e-9  # relative


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Emulator:
    """A `SpectraModel` that computes linear and basis spectra with two neural networks.

    Attributes:
        linear: The emulator of linear theory.
        nonlinear: A network with one channel for each pair of fields, encoded by `FieldPairs`.
        fields: The names of the fields, a subset of `FIELDS` in its order.
        ranges: The parameter bounds, as hashable (name, (low, high)) pairs.
        bias_kmax: The largest k of the training spectra, in h/Mpc.
        zmax: The largest redshift of the training spectra.
    """

    linear: LinearModel
    nonlinear: Network
    fields: tuple[str, ...] = field(metadata={"static": True})
    ranges: tuple[tuple[str, tuple[float, float]], ...] = field(metadata={"static": True})
    bias_kmax: float = field(metadata={"static": True})
    zmax: float = field(metadata={"static": True})

    @property
    def box(self) -> Mapping[str, tuple[float, float]]:
        """The lower and upper bound of each cosmological parameter."""
        return dict(self.ranges)

    @property
    def kmax(self) -> Mapping[str, float]:
        """The largest valid k in h/Mpc, for the "bias" spectra and for the "matter" spectra."""
        return {"bias": self.bias_kmax, "matter": K_MAX}

    def compute_sigma8(self, cosmology: Cosmology) -> Array:
        """Compute σ8 of linear total matter at z = 0."""
        return _compute_sigma8_traceable(self.linear, cosmology)

    def compute_rdrag(self, cosmology: Cosmology) -> Array:
        """Compute the sound horizon at the drag epoch, in Mpc."""
        return self.linear.compute_rdrag(cosmology)

    def compute_power_spectra(self, cosmology: Cosmology, z: NDArray) -> PowerSpectrumGrid:
        """Compute the `PowerSpectrumGrid` at redshifts 0 ≤ `z` ≤ 1200, which must be concrete numbers."""
        z = np.asarray(z, dtype=float)
        (p_m, p_cb), basis = self._compute_spectra(cosmology, z, WAVENUMBERS)
        return PowerSpectrumGrid(
            compute_background(cosmology, z), p_m, p_cb, compute_potential_spectrum(cosmology), basis, self.fields
        )

    def basis_spectra(self, params: Mapping[str, float], z: ArrayLike, k: ArrayLike) -> NDArray:
        """Compute the basis spectra ⟨O_i O_j⟩.

        Beyond `kmax["bias"]` only the pairs of m and cb are predictions. The others are smooth extrapolations that
        keep integrals over k convergent.

        Args:
            params: Cosmological parameters by name.
            z: One or more redshifts, 0 ≤ z ≤ 1200.
            k: One or more wavenumbers in h/Mpc, 1e-4 ≤ k ≤ 100.

        Returns:
            Spectra in (Mpc/h)³, shape (z, pair, k). The pair i ≥ j of `fields` has the index i(i + 1)/2 + j.

        Raises:
            InputError: If `params`, `z` or `k` is outside the emulator's bounds.
        """
        _, basis = self._evaluate_on_fine_grid(params)
        return _interpolate_fine_spectra(basis, z, k)

    def linear_spectra(self, params: Mapping[str, float], z: ArrayLike, k: ArrayLike) -> NDArray:
        """Compute the linear spectra of total matter and of cb.

        Args:
            params: Cosmological parameters by name.
            z: One or more redshifts, 0 ≤ z ≤ 1200.
            k: One or more wavenumbers in h/Mpc, 1e-4 ≤ k ≤ 100.

        Returns:
            Spectra in (Mpc/h)³, shape (2, z, k).

        Raises:
            InputError: If `params`, `z` or `k` is outside the emulator's bounds.
        """
        linear, _ = self._evaluate_on_fine_grid(params)
        return _interpolate_fine_spectra(linear.swapaxes(0, 1), z, k).swapaxes(0, 1)

    def in_double_precision(self) -> "Emulator":
        """Return a float64 copy, which is slower but has none of the float32 rounding noise of about 1e-6."""
        return jax.tree.map(lambda weights: weights.astype(float), self)

    def _compute_spectra(self, cosmology: Cosmology, z: NDArray, k: NDArray) -> tuple[Array, Array]:
        """Compute the linear spectra (2, z, k) and the basis spectra (z, pair, k)."""
        linear = self.linear.compute_spectra(cosmology, z, k)
        variance = compute_cb_variance(self.linear, cosmology, k)
        features = compute_nonlinear_features(cosmology, variance)
        node_channels = self.nonlinear(features, k * self.linear.compute_wavenumber_scale(cosmology))
        weights = compute_node_weights(z, NONLINEAR_NODE_COUNT).astype(node_channels.dtype)
        channels = jnp.tensordot(weights, node_channels, 1, precision="highest")
        variance_at_z = variance * compute_background(cosmology, z).growth ** 2
        return linear, FieldPairs(self.fields).decode_channels(channels, k, linear, variance_at_z)

    def _evaluate_on_fine_grid(self, params: Mapping[str, float]) -> tuple[NDArray, NDArray]:
        """Validate `params`, and compute the linear and basis spectra at `FINE_Z` and `FINE_K`."""
        cosmology = build_validated_cosmology(params, self, partial(_compute_sigma8_compiled, self.linear))
        return _compute_fine_spectra(self, cosmology)

    def save(
        self, path: str | Path, arrays: Mapping[str, ArrayLike] | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Write the emulator to an `.npz` file.

        Args:
            path: The output file.
            arrays: Additional arrays, which `from_file` ignores.
            metadata: Additional header entries, which `from_file` ignores.
        """
        model_arrays = {"sound_horizon": self.linear.sound_horizon}
        for name, network in ("linear", self.linear.network), ("nonlinear", self.nonlinear):
            model_arrays |= {
                f"{name}.{attribute}": getattr(network, attribute) for attribute in ("centre", "spread", "components")
            }
            model_arrays |= {f"{name}.layer{i}": layer for i, layer in enumerate(network.layers)}
        header = {"fields": self.fields, "box": self.box, "kmax": self.bias_kmax, "zmax": self.zmax}
        save_result(path, FILE_KIND, FILE_VERSION, {**(arrays or {}), **model_arrays}, {**(metadata or {}), **header})

    @classmethod
    def from_file(cls, path: str | Path) -> "Emulator":
        """Read a file written by `save`."""
        arrays, header = load_result(path, FILE_KIND, FILE_VERSION)
        try:
            return cls(
                linear=LinearModel(arrays["sound_horizon"], _deserialise_network(arrays, "linear")),
                nonlinear=_deserialise_network(arrays, "nonlinear"),
                fields=tuple(header["fields"]),
                ranges=tuple((name, (low, high)) for name, (low, high) in header["box"].items()),
                bias_kmax=header["kmax"],
                zmax=header["zmax"],
            )
        except KeyError as error:
            raise InputError(f"{path}: the emulator file lacks {error}. Write it again with `heft train`.") from None


def compute_cb_variance(linear: LinearModel, cosmology: Cosmology, k: NDArray = WAVENUMBERS) -> Array:
    """Compute σ8² of the cb field at z = 0, integrated over `k`."""
    return linear.compute_node_spectra(cosmology, k)[1, 0] @ compute_sigma8_weights(k)


def compute_nonlinear_features(cosmology: Cosmology, variance: Array) -> Array:
    """Compute the inputs (node, feature) of the non-linear network, given the `variance` of `compute_cb_variance`."""
    sigma8 = jnp.sqrt(variance) * compute_background(cosmology, Z_NODES).growth
    amplitude_features = jnp.stack(
        jnp.broadcast_arrays(sigma8, jnp.log(sigma8), jnp.log(cosmology.As), cosmology.ns), axis=1
    )
    return jnp.concatenate([compute_node_features(cosmology), amplitude_features], axis=1)[:NONLINEAR_NODE_COUNT]


def _interpolate_fine_spectra(spectra: NDArray, z: ArrayLike, k: ArrayLike) -> NDArray:
    """Validate `z` and `k`, and interpolate `spectra` (`FINE_Z`, ..., `FINE_K`) to them."""
    z, k = _validate_coordinate("z", z, 0, MAX_REDSHIFT), _validate_coordinate("k", k, K_MIN, K_MAX)
    # The weights are rounded because arithmetic on subnormal numbers is slow.
    k_weights = _WAVENUMBER_SPLINE(np.log(k)).round(20).astype(spectra.dtype)
    z_weights = compute_redshift_weights(z).round(20).astype(spectra.dtype)
    return np.tensordot(np.tensordot(z_weights, spectra, 1), k_weights, (-1, 1)).astype(float)


def compute_redshift_weights(z: NDArray) -> NDArray:
    """Compute the matrix (z, `FINE_Z`) that interpolates spectra to `z`."""
    return _REDSHIFT_SPLINE(np.log1p(z)) / (1 + z[:, None]) ** 2


_compute_sigma8_traceable = jax.jit(LinearModel.compute_sigma8)
_compute_sigma8_compiled = compile_function(LinearModel.compute_sigma8)


@compile_function
def _compute_fine_spectra(emulator: Emulator, cosmology: Cosmology) -> tuple[Array, Array]:
    """Compute the linear and basis spectra at `FINE_Z` and `FINE_K`."""
    return emulator._compute_spectra(cosmology, FINE_Z, FINE_K)


def _deserialise_network(arrays: Mapping[str, NDArray], name: str) -> Network:
    """Build the network whose `arrays` have the key prefix `name`."""
    layer_count = sum(key.startswith(f"{name}.layer") for key in arrays)
    layers = [arrays[f"{name}.layer{i}"] for i in range(layer_count)]
    return Network(arrays[f"{name}.centre"], arrays[f"{name}.spread"], layers, arrays[f"{name}.components"])


def _validate_coordinate(name: str, values: ArrayLike, low: float, high: float) -> NDArray:
    """Convert `values` to a 1D array, or raise an `InputError` unless `low` ≤ `values` ≤ `high`."""
    array = np.atleast_1d(np.asarray(values, dtype=float))
    if array.ndim > 1 or not array.size:
        raise InputError(f"{name} must be a number or a list of numbers, but has shape {array.shape}.")
    invalid_values = array[~((array >= low * (1 - _RANGE_TOLERANCE)) & (array <= high * (1 + _RANGE_TOLERANCE)))]
    if invalid_values.size:
        raise InputError(
            f"{name} = {invalid_values[0]:g} is outside the emulator bounds, expected {low:g} <= {name} <= {high:g}."
        )
    return array
