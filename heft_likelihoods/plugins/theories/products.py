"""Distances, growth and power spectra for other packages' likelihoods, in Cobaya's units."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
from cobaya.tools import Pool1D
from jax import Array
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.interpolation_nodes import find_distinct_indices
from heft_likelihoods.cosmology.background import MAX_REDSHIFT, Background, compute_background
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import K_MAX, WAVENUMBERS, SpectraModel, get_pair_index
from heft_likelihoods.cosmology.variance import compute_sigma8_weights

_BACKGROUND_PRODUCTS: dict[str, Callable[[Background], Array]] = {
    "Hubble": lambda background: background.hubble * background.h,  # 1/Mpc
    "comoving_radial_distance": lambda background: background.chi / background.h,
    "angular_diameter_distance": lambda background: background.chi / background.h / (1 + background.z),
}
_FIELDS_BY_COBAYA_NAME = {"delta_tot": "m", "delta_nonu": "cb"}
_LN_A_STEP = 0.02  # for the growth rate
_BACKWARD_DIFFERENCE_WEIGHTS = np.array([1.5, -2, 0.5])  # of second order
_MAX_NODE_SPACING = 0.04  # in ln(1 + z), of the redshifts at which power spectra are computed
_MIN_NODE_COUNT = 24
_MIN_UPPER_REDSHIFT = 0.1
_REDSHIFT_TOLERANCE = 1e-9  # Cobaya's spline turns float64 rounding into a slope error of 1e-15 over the spacing
# Consumers spline the spectra in ln k, which needs twice the density of `WAVENUMBERS`.
_FINE_K = np.exp(np.interp(np.arange(0, len(WAVENUMBERS) - 0.9, 0.5), range(len(WAVENUMBERS)), np.log(WAVENUMBERS)))
_FINE_K_INTERPOLATION_MATRIX = CubicSpline(np.log(WAVENUMBERS), np.eye(len(WAVENUMBERS)))(np.log(_FINE_K))


class ProductCalculator:
    """Computes the products that other components request from a theory, in one compiled call."""

    def __init__(self, model: SpectraModel) -> None:
        self.model = model
        self.redshifts: dict[Any, NDArray] = {}

    @property
    def collectors(self) -> dict[Any, Any]:
        """The redshifts of each product, as Cobaya's getters look them up."""
        return {key: SimpleNamespace(z_pool=Pool1D(z)) for key, z in self.redshifts.items()}

    def register_requests(self, requested: Mapping[Any, Any]) -> None:
        """Validate and store the `requested` products, as merged by Cobaya's `BoltzmannBase`."""
        for key, options in requested.items():
            if options is None:
                continue
            name = key[0] if isinstance(key, tuple) else key
            if name not in (*_BACKGROUND_PRODUCTS, "sigma8_z", "fsigma8", "Pk_grid"):
                raise InputError(
                    f"This theory doesn't compute {name}. Use heft_likelihoods.Boltzmann with camb or classy."
                )
            z = np.atleast_1d(np.asarray(options["z"], dtype=float))
            if z.min() < 0 or z.max() > MAX_REDSHIFT:
                raise InputError(
                    f"{name} is requested at z = {z.min():g} to {z.max():g}, outside 0 to {MAX_REDSHIFT:g}."
                )
            self.redshifts[key] = self._select_spectrum_redshifts(key, z, options["k_max"]) if name == "Pk_grid" else z
        self._compiled_products = compile_function(
            lambda state: [self._compute_product(key, Cosmology(*state)) for key in self.redshifts]
        )

    def compute_products(self, state: NDArray) -> dict[Any, Any]:
        """Return the products for the cosmology vector `state`, keyed as Cobaya's getters expect."""
        return dict(zip(self.redshifts, self._compiled_products(state), strict=True)) if self.redshifts else {}

    def _select_spectrum_redshifts(self, key: tuple[Any, ...], z: NDArray, k_max: float) -> NDArray:
        """Validate a `Pk_grid` request, and return the redshifts at which to provide it."""
        _, is_nonlinear, *pair = key
        for name in pair:
            field = _FIELDS_BY_COBAYA_NAME.get(name)
            if field is None or (is_nonlinear and field not in self.model.fields):
                spectrum_kind = "non-linear power spectrum" if is_nonlinear else "power spectrum"
                raise InputError(f"This theory has no {spectrum_kind} of {name}.")
        model_kmax = self.model.kmax["matter"] if is_nonlinear else K_MAX
        if k_max > model_kmax * self.model.box["H0"][1] / 100:
            raise InputError(
                f"Pk_grid is requested to k_max = {k_max:g}/Mpc, above the theory's kmax = {model_kmax:g} h/Mpc."
            )
        # Cobaya's interpolator is a spline in z, and callers often give only the ends of their range.
        requested_z = z[find_distinct_indices(z, _REDSHIFT_TOLERANCE)]
        nodes = _build_spectrum_nodes(requested_z.max())
        return np.union1d(requested_z, nodes[abs(nodes[:, None] - requested_z).min(axis=1) > _REDSHIFT_TOLERANCE])

    def _compute_product(self, key: Any, cosmology: Cosmology) -> Any:
        z = self.redshifts[key]
        if key in _BACKGROUND_PRODUCTS:
            return _BACKGROUND_PRODUCTS[key](compute_background(cosmology, z))
        if key == "sigma8_z":
            return self._compute_sigma8(cosmology, z)
        if key == "fsigma8":
            # dσ8/d ln a, by a one-sided difference so that z = 0 needs no z < 0.
            stencil_z = np.outer(np.exp(_LN_A_STEP * np.arange(3)), 1 + z) - 1
            stencil_sigma8 = self._compute_sigma8(cosmology, stencil_z.ravel()).reshape(3, -1)
            return _BACKWARD_DIFFERENCE_WEIGHTS / _LN_A_STEP @ stencil_sigma8
        _, is_nonlinear, *pair = key
        nodes = _build_spectrum_nodes(z.max())
        spectrum_grid = self.model.compute_power_spectra(cosmology, nodes)
        fields = [_FIELDS_BY_COBAYA_NAME[name] for name in pair]
        linear = {"m": spectrum_grid.linear_m, "cb": spectrum_grid.linear_cb}
        power = jnp.sqrt(linear[fields[0]]) * jnp.sqrt(linear[fields[1]])
        if is_nonlinear:
            power = spectrum_grid.basis[:, get_pair_index(*map(spectrum_grid.fields.index, fields))]
        # Evaluated at each z, two close redshifts would differ by the emulator's float32 noise, and distort the spline.
        z_interpolation_matrix = CubicSpline(np.log1p(nodes), np.eye(len(nodes)))(np.log1p(z))
        ln_power = z_interpolation_matrix @ jnp.log(power.astype(float)) @ _FINE_K_INTERPOLATION_MATRIX.T
        return _FINE_K * cosmology.h, z, jnp.exp(ln_power) / cosmology.h**3

    def _compute_sigma8(self, cosmology: Cosmology, z: NDArray) -> Array:
        """Return σ8(z), as the model's σ8 at z = 0 times the growth of the linear spectrum's top-hat integral."""
        linear_power = self.model.compute_power_spectra(cosmology, np.append(0.0, z)).linear_m
        variance = linear_power @ compute_sigma8_weights(WAVENUMBERS)
        return self.model.compute_sigma8(cosmology) * jnp.sqrt(variance[1:] / variance[0])


def _build_spectrum_nodes(max_redshift: float) -> NDArray:
    """Return redshifts from 0 to at least `max_redshift`, evenly spaced in ln(1 + z)."""
    upper_redshift = max(max_redshift, _MIN_UPPER_REDSHIFT)
    node_count = max(_MIN_NODE_COUNT, int(np.log1p(upper_redshift) / _MAX_NODE_SPACING) + 2)
    return np.append(np.geomspace(1, 1 + upper_redshift, node_count)[:-1] - 1, upper_redshift)
