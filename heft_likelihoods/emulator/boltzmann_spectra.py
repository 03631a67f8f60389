"""Basis spectra from a Boltzmann code's linear spectra and a `Ratio`, extrapolated with the neural emulator."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result
from heft_likelihoods.core.interpolation_nodes import find_distinct_indices
from heft_likelihoods.cosmology.background import compute_background, compute_expansion_rate
from heft_likelihoods.cosmology.parameters import (
    NEUTRINO_MASS_PER_DENSITY,
    PARAMETER_NAMES,
    PIVOT_WAVENUMBER,
    PLANCK,
    Cosmology,
)
from heft_likelihoods.cosmology.power_spectra import (
    WAVENUMBERS,
    PowerSpectrumGrid,
    compute_potential_spectrum,
    get_pair_index,
    linearise_spectra,
)
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.emulator.neural_emulator import (
    FILE_KIND,
    FILE_VERSION,
    FINE_Z,
    Emulator,
    compute_redshift_weights,
)
from heft_likelihoods.emulator.ratio import Ratio, build_template, deserialise_ratio

EXPANSION_Z = np.array([0.0, 0.5, 1.0, 2.0, 5.0, 20.0, 100.0, 1000.0])
"""Redshifts at which the Boltzmann code's H(z) is validated."""

_COMPARISON_MASK = (WAVENUMBERS > 0.02) & (WAVENUMBERS < 1)
_EXPANSION_TOLERANCE, _SPECTRUM_TOLERANCE = 1e-3, 0.03
_REDSHIFT_TOLERANCE = 1e-6
_BOUND_TOLERANCE = 3e-3  # relative; the codes' definitions of As, ns and mnu differ by about this much


class BoltzmannOutput(NamedTuple):
    """The output of a Boltzmann code for one cosmology."""

    hubble: NDArray  # at `EXPANSION_Z`, km/s/Mpc
    ombh2: float
    omch2: float
    omnuh2: float
    w: float
    wa: float
    z: NDArray
    k: NDArray  # h/Mpc
    linear: NDArray  # (m and cb, z, k), (Mpc/h)³


class BoltzmannSpectraState(NamedTuple):
    """One cosmology's spectra at `FINE_Z` and `WAVENUMBERS`."""

    params: NDArray  # in the order of `PARAMETER_NAMES`
    linear: NDArray  # (z, m and cb, k)
    basis: NDArray  # (z, pair, k)


@dataclass(eq=False)
class BoltzmannSpectraModel:
    """Converts a `BoltzmannOutput` to a `PowerSpectrumGrid`.

    Attributes:
        emulator: Supplies the spectra beyond the kmax and zmax of the simulations.
        ratio: The correction to 1-loop spectra. If None, the ratio of `emulator` to its own 1-loop spectra is used.
        nonlinear: If False, the basis spectra are those of linear theory.
    """

    emulator: Emulator
    ratio: Ratio | None
    nonlinear: bool = True

    def __post_init__(self) -> None:
        self.z = FINE_Z[self.emulator.zmax >= FINE_Z]
        self._compute_emulated_grid = compile_function(partial(self.emulator.compute_power_spectra, z=FINE_Z))
        self._compute_expansion_rate = compile_function(partial(compute_expansion_rate, z=EXPANSION_Z))

    @classmethod
    def from_file(cls, path: str | Path | None = None, nonlinear: bool = True) -> Self:
        """Load the built-in emulator, or the emulator file at `path` and its ratio, if it has one."""
        arrays, header = ({}, {}) if path is None else load_result(path, FILE_KIND, FILE_VERSION)
        return cls(load_emulator(path), deserialise_ratio(arrays, header) if "ratio" in header else None, nonlinear)

    def infer_cosmology(self, output: BoltzmannOutput) -> Cosmology:
        """Infer the cosmology of `output`.

        As and ns are fitted to its linear spectrum, so they are independent of the code's parameterisation and pivot.

        Raises:
            InputError: If its H(z) is not that of flat w0waCDM.
        """
        trial_cosmology = Cosmology(
            H0=float(output.hubble[0]),
            ombh2=output.ombh2,
            omch2=output.omch2,
            As=PLANCK.As,
            ns=PLANCK.ns,
            mnu=output.omnuh2 * NEUTRINO_MASS_PER_DENSITY,
            w=output.w,
            wa=output.wa,
        )
        hubble_ratio = output.hubble / trial_cosmology.H0 / self._compute_expansion_rate(trial_cosmology)
        _validate_ratio("H(z)", hubble_ratio, _EXPANSION_TOLERANCE)
        with np.errstate(all="ignore"):  # far outside its parameter bounds, the emulator may not be finite
            linear_ratio = self._compute_linear_ratio(self._compute_emulated_grid(trial_cosmology), output)
            ln_ratio = np.nan_to_num(np.log(linear_ratio[0, 1, _COMPARISON_MASK]), posinf=0, neginf=0)
        ln_k = np.log(WAVENUMBERS[_COMPARISON_MASK] * trial_cosmology.h / PIVOT_WAVENUMBER)
        tilt, ln_amplitude = np.polyfit(ln_k, ln_ratio, 1)
        fitted_cosmology = replace(trial_cosmology, As=PLANCK.As * np.exp(ln_amplitude), ns=PLANCK.ns + tilt)
        clipped_values = {
            name: float(np.clip(getattr(fitted_cosmology, name), *self.emulator.box[name])) for name in PARAMETER_NAMES
        }
        corrected_values = {
            name: value
            for name, value in clipped_values.items()
            if abs(value - getattr(fitted_cosmology, name)) <= _BOUND_TOLERANCE * abs(value)
        }
        return replace(fitted_cosmology, **corrected_values)

    def compute_state(self, cosmology: Cosmology, output: BoltzmannOutput) -> BoltzmannSpectraState:
        """Compute the linear and basis spectra of `output`.

        Raises:
            InputError: If its linear spectra are inconsistent with `cosmology`.
        """
        grid = self._compute_emulated_grid(cosmology)
        linear_ratio = self._compute_linear_ratio(grid, output)
        _validate_ratio("linear spectrum", linear_ratio[..., _COMPARISON_MASK], _SPECTRUM_TOLERANCE)
        emulated_linear, basis = np.stack([grid.linear_m, grid.linear_cb], axis=1), np.asarray(grid.basis, dtype=float)
        linear = emulated_linear * _pad_to_grid(linear_ratio)
        if self.nonlinear:
            corrected_basis = self._compute_basis(cosmology, linear, emulated_linear, basis)
            basis = _extrapolate_basis(corrected_basis, basis, grid.fields)
        return BoltzmannSpectraState(np.array([getattr(cosmology, name) for name in PARAMETER_NAMES]), linear, basis)

    def compute_power_spectra(self, state: BoltzmannSpectraState, z: NDArray) -> PowerSpectrumGrid:
        """Interpolate `state` to the concrete redshifts `z`. This is a pure JAX function of `state`."""
        z, cosmology = np.asarray(z, dtype=float), Cosmology(*state.params)
        weights = compute_redshift_weights(z)
        linear, basis = jnp.tensordot(weights, state.linear, 1), jnp.tensordot(weights, state.basis, 1)
        background, fields = compute_background(cosmology, z), self.emulator.fields
        grid = PowerSpectrumGrid(
            background, linear[:, 0], linear[:, 1], compute_potential_spectrum(cosmology), basis, fields
        )
        return grid if self.nonlinear else linearise_spectra(grid)

    def _compute_basis(
        self, cosmology: Cosmology, linear: NDArray, emulated_linear: NDArray, emulated_basis: NDArray
    ) -> NDArray:
        """Apply the ratio to the 1-loop spectra of `linear`, up to the kmax and zmax of the simulations."""
        fields, k = self.emulator.fields, WAVENUMBERS[self.emulator.bias_kmax >= WAVENUMBERS]
        linear, emulated_linear = (spectra[: len(self.z)].swapaxes(0, 1) for spectra in (linear, emulated_linear))
        if self.ratio:
            return self.ratio.compute_spectra(cosmology, self.z, linear, k)
        emulated_template = build_template(fields, self.z, k, emulated_linear)
        correction = emulated_template.extract_correction(emulated_basis[: len(self.z), :, : len(k)])
        return build_template(fields, self.z, k, linear).apply_correction(correction)

    def _compute_linear_ratio(self, grid: PowerSpectrumGrid, output: BoltzmannOutput) -> NDArray:
        """Divide the linear spectra of `output` by those of `grid`: (z, m and cb, k), constant beyond `output.k`."""
        k = WAVENUMBERS[(output.k[0] <= WAVENUMBERS) & (output.k[-1] >= WAVENUMBERS)]
        order = find_distinct_indices(output.z, _REDSHIFT_TOLERANCE)  # other components may request nearly equal z
        ln_linear = CubicSpline(np.log1p(output.z[order]), np.log(output.linear[:, order]), axis=1)(np.log1p(self.z))
        linear = np.exp(CubicSpline(np.log(output.k), ln_linear, axis=2)(np.log(k)))
        emulated_linear = np.stack([grid.linear_m, grid.linear_cb])[:, : len(self.z), np.isin(WAVENUMBERS, k)]
        return (linear / emulated_linear).swapaxes(0, 1)[..., np.searchsorted(k, WAVENUMBERS).clip(max=len(k) - 1)]


def _extrapolate_basis(spectra: NDArray, emulated: NDArray, fields: tuple[str, ...]) -> NDArray:
    """Extend `spectra` (z, pair, k) to the grid of `emulated`, with (spectra − emulated) / P_cb constant beyond it."""
    p_cb = emulated[:, [get_pair_index(fields.index("cb"), fields.index("cb"))]]
    overlap = np.s_[: spectra.shape[0], :, : spectra.shape[2]]
    return emulated + p_cb * _pad_to_grid((spectra - emulated[overlap]) / p_cb[overlap])


def _pad_to_grid(values: NDArray) -> NDArray:
    """Pad `values` (z, spectrum, k) to the lengths of `FINE_Z` and `WAVENUMBERS` by repeating the edge values."""
    return np.pad(values, [(0, len(FINE_Z) - len(values)), (0, 0), (0, len(WAVENUMBERS) - values.shape[2])], "edge")


def _validate_ratio(name: str, ratio: NDArray, tolerance: float) -> None:
    """Raise an `InputError` if `ratio` differs from 1 by more than `tolerance`."""
    if (max_deviation := abs(ratio - 1).max()) > tolerance:
        raise InputError(
            f"The Boltzmann code's {name} is {max_deviation:.2%} from that of flat w0waCDM with three degenerate "
            f"neutrinos (tolerance {tolerance:.1%}), the only model that the trained ratio supports. "
            "Remove the settings that extend that model."
        )
