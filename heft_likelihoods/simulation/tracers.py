"""Control variates for a tracer's auto-spectrum and its cross-spectrum with matter.

The method is that of *Simulation budgeting for hybrid effective field theories*, appendix C.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import gaussian_filter1d

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.arrays import validate_linear_field, validate_positions
from heft_likelihoods.simulation.control_variates import (
    Estimate,
    Surrogate,
    apply_control_variates,
    compute_beta,
    compute_disconnected_covariances,
)
from heft_likelihoods.simulation.initial import Spectrum
from heft_likelihoods.simulation.mesh import compute_interlaced_modes
from heft_likelihoods.simulation.weights import DEFAULT_CUTOFF, WEIGHTED_FIELDS

__all__ = ["measure_tracer"]

# Indices into the joint spectra: the tracer, matter, and then the Zel'dovich `WEIGHTED_FIELDS`.
_TRACER, _MATTER, _ZELDOVICH = 0, 1, 2
_BIAS_INDICES = _ZELDOVICH + np.array([WEIGHTED_FIELDS.index(name) for name in ("delta", "delta2", "s2", "nabla2")])
_FIT_KMAX, _MIN_FIT_SHELL_COUNT = 0.15, 4  # the range of the bias fit, in h/Mpc and in shells
_BETA_SMOOTHING = 1.5  # standard deviation, in shells
_MIN_CORRELATION = 0.5  # between matter and the Zel'dovich field, in the first two shells


def measure_tracer(
    tracer: ArrayLike, matter: ArrayLike, linear_field: ArrayLike, box: float, spectrum: Spectrum
) -> Estimate:
    """Measure a tracer's real-space P_gg, including shot noise, and P_gm.

    The control variate is a Zel'dovich tracer whose Lagrangian biases are fitted to the tracer on large scales.

    Args:
        tracer: Tracer positions in Mpc/h, shape (tracer_count, 3), in any order.
        matter: Matter positions in Mpc/h, shape (particle_count, 3), in any order.
        linear_field: Linear δ_cb at the snapshot's redshift, shape (m, m, m).
        box: Side length of the periodic box in Mpc/h.
        spectrum: Expected power spectrum of `linear_field`.

    Returns:
        P_gg and P_gm and their errors, with and without control variates, each of shape (2, k_count).
    """
    modes = validate_linear_field(linear_field, box, spectrum)
    surrogate = Surrogate(box, len(modes), DEFAULT_CUTOFF)
    shells = surrogate.build_shells()
    catalogues = validate_positions(tracer, "tracer"), validate_positions(matter, "matter")
    simulated_modes = [
        shells.select_modes(compute_interlaced_modes(positions, box, shells.size)[None]) for positions in catalogues
    ]
    surrogate_modes = shells.select_modes(surrogate.compute_field_modes(modes))
    all_spectra = shells.compute_spectra(np.concatenate([*simulated_modes, surrogate_modes]))
    large_scale = all_spectra[..., :2].sum(axis=-1)
    normalisation = np.sqrt(large_scale[_MATTER, _MATTER] * large_scale[_ZELDOVICH, _ZELDOVICH])
    if not (correlation := large_scale[_MATTER, _ZELDOVICH] / normalisation) > _MIN_CORRELATION:
        raise InputError(
            f"matter has a correlation of {correlation:.2f} with the linear field on the largest scales, not about 1. "
            "Check its units, and the field's sign and axes."
        )

    is_fitted = (shells.k < _FIT_KMAX) | (np.arange(shells.count) < _MIN_FIT_SHELL_COUNT)
    mixing = np.zeros((4, len(all_spectra)))  # rows: the tracer, matter, and their two Zel'dovich surrogates
    mixing[np.arange(4), [_TRACER, _MATTER, _ZELDOVICH, _ZELDOVICH]] = 1
    mixing[_ZELDOVICH, _BIAS_INDICES] = _fit_biases(all_spectra[..., is_fitted] @ shells.mode_counts[is_fitted])
    spectra = _mix_spectra(mixing, all_spectra)
    mean = _mix_spectra(mixing[_ZELDOVICH:, _ZELDOVICH:], surrogate.compute_mean_spectra(shells.k, spectrum))

    # Equation C.2, averaged over neighbouring shells: a β estimated from one shell's modes would bias that shell.
    _, covariance, variance = compute_disconnected_covariances(spectra)
    weighted_beta, smoothed_mode_counts = gaussian_filter1d(
        np.array([covariance / variance, np.ones_like(variance)]) * shells.mode_counts, _BETA_SMOOTHING
    )
    beta = compute_beta(shells.k) * weighted_beta / smoothed_mode_counts
    estimate = apply_control_variates(shells, spectra, mean, beta)
    return Estimate(shells.k, estimate.spectra[0], estimate.errors[0], estimate.raw[0], estimate.raw_errors[0])


def _fit_biases(moments: NDArray) -> NDArray:
    """Fit the fields in `_BIAS_INDICES` to the tracer minus the unweighted Zel'dovich field, by least squares."""
    target = moments[_BIAS_INDICES, _TRACER] - moments[_BIAS_INDICES, _ZELDOVICH]
    return np.linalg.solve(moments[np.ix_(_BIAS_INDICES, _BIAS_INDICES)], target)


def _mix_spectra(mixing: NDArray, spectra: NDArray) -> NDArray:
    """Compute the spectra of the linear combinations of fields in the rows of `mixing`."""
    return np.einsum("ai,bj,ijk->abk", mixing, mixing, spectra)
