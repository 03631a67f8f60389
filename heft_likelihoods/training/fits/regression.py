"""Fitting a `PolynomialExpansion`: smoothing, principal components, and least squares or ridge regression."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray
from scipy.signal import savgol_filter
from scipy.special import factorial

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.ridge import RidgeSolver
from heft_likelihoods.emulator.polynomial import PolynomialBasis, PolynomialExpansion, compute_legendre_coefficients
from heft_likelihoods.training.fits.chaospy_basis import generate_chaospy_coefficients

# The correlation length of the ratio in each physical input, tuned on HMcode-2020 surrogate simulations.
_CORRELATION_LENGTHS = np.array([0.9, 0.35, 0.15, 8.0, 0.5, 1.5, 1.0, 1.0, 10.0, 1.0])
_RIDGE_PENALTIES = np.geomspace(1e-11, 1e-2, 10)
_REDSHIFT_MEAN_WEIGHT = 0.2
_MAX_TERM_COUNT = 5000
_MIN_RELATIVE_EIGENVALUE = 1e-13


@dataclass(frozen=True)
class Recipe:
    """The settings of a fit of the ratio to 1-loop spectra.

    Attributes:
        inputs: "parameters", fitted by ordinary least squares, or "physical", fitted by ridge regression.
        order: The total degree of the polynomial.
        terms: For ridge regression, the number of terms to keep, in order of decreasing prior variance.
        components: The number of principal components.
        window: The length of the Savitzky-Golay filter in k bins, or 0 for no smoothing.
        window_order: The polynomial order of that filter.
    """

    inputs: str
    order: int
    terms: int | None
    components: int = 10
    window: int = 11
    window_order: int = 3


RECIPES = {"best": Recipe("physical", order=6, terms=250, window=0), "paper": Recipe("parameters", order=3, terms=None)}


def build_recipe(name: str, **settings: int | None) -> Recipe:
    """Return `RECIPES[name]`, overridden by the `settings` that are not None."""
    overrides: dict = {key: value for key, value in settings.items() if value is not None}
    if name == "paper" and "terms" in overrides:
        raise InputError(f"--terms {overrides['terms']}: --recipe paper keeps every term. Lower --order instead.")
    return replace(RECIPES[name], **overrides)


def fit_expansion(inputs: NDArray, curves: NDArray, recipe: Recipe, allow_chaospy: bool = True) -> PolynomialExpansion:
    """Fit `curves` as a function of `inputs`.

    Args:
        inputs: Regression inputs, shape (simulation, z, input).
        curves: Targets, shape (simulation, z, pair, k).
        recipe: The settings of the fit.
        allow_chaospy: Whether the `paper` recipe takes its polynomials from chaospy, as in Bartlett et al. 2025, which
            requires the `train` extra. Otherwise they are NumPy's, which are equal to rounding.
    """
    if recipe.window:
        if not recipe.window_order < recipe.window <= curves.shape[-1]:
            raise InputError(
                f"--window {recipe.window} must exceed --window-order ({recipe.window_order}) and not exceed the "
                f"number of k bins ({curves.shape[-1]}). Change it, or specify 0 for no smoothing."
            )
        curves = curves @ savgol_filter(np.eye(curves.shape[-1]), recipe.window, recipe.window_order)
    mean = curves.mean((0, 1))
    centred = (curves - mean).reshape(-1, *mean.shape).swapaxes(0, 1)
    components = np.linalg.eigh(centred.mT @ centred)[1].mT[:, ::-1][:, : recipe.components]
    scores = (centred @ components.mT).swapaxes(0, 1).reshape(*inputs.shape[:2], -1)

    basis, prior_std = _build_basis(inputs, recipe, allow_chaospy)
    solver = _solve_ridge if recipe.inputs == "physical" else _solve_least_squares
    coefficients = prior_std[:, None] * solver(basis(inputs) * prior_std, scores)
    return PolynomialExpansion(basis, coefficients.reshape(len(prior_std), *components.shape[:2]), components, mean)


def _build_basis(inputs: NDArray, recipe: Recipe, allow_chaospy: bool) -> tuple[PolynomialBasis, NDArray]:
    """Build the Legendre basis of the inputs that vary, and the prior standard deviation of each coefficient."""
    low, high = inputs.min((0, 1)), inputs.max((0, 1))
    is_varying = high - low > 1e-9 * np.abs(high)
    exponents = _enumerate_exponents(len(low), recipe.order)
    exponents = exponents[~exponents[:, ~is_varying].any(1)]
    half_width, prior_std = np.where(is_varying, (high - low) / 2, 1), np.ones(len(exponents))
    if recipe.inputs == "physical":
        # The Taylor series of a Gaussian process, which suppresses high orders and long correlation lengths.
        prior_std = np.prod((half_width / _CORRELATION_LENGTHS) ** exponents / np.sqrt(factorial(exponents)), axis=1)
        indices = np.argsort(-prior_std, kind="stable")[: recipe.terms]
        exponents, prior_std = exponents[indices], prior_std[indices]
    if len(exponents) > _MAX_TERM_COUNT:
        raise InputError(
            f"--order {recipe.order} gives {len(exponents)} terms; the limit is {_MAX_TERM_COUNT}. Lower it."
        )
    if allow_chaospy and recipe.inputs == "parameters":
        polynomials = generate_chaospy_coefficients(recipe.order)
    else:
        polynomials = compute_legendre_coefficients(recipe.order)
    return PolynomialBasis((low + high) / 2, half_width, exponents, polynomials), prior_std


@cache
def _enumerate_exponents(input_count: int, order: int) -> NDArray:
    """Enumerate the exponents (term, input) of all monomials up to the total degree `order`."""
    monomials = combinations_with_replacement(range(input_count + 1), order)
    return np.array([np.bincount(factors, minlength=input_count + 1)[1:] for factors in monomials])


def _solve_least_squares(design_matrix: NDArray, scores: NDArray) -> NDArray:
    """Find the minimum-norm solution for `design_matrix` (simulation, z, term) and `scores` (simulation, z, score)."""
    rows = design_matrix.reshape(-1, design_matrix.shape[-1])
    inverse_gram = np.linalg.pinv(rows.T @ rows, _MIN_RELATIVE_EIGENVALUE, hermitian=True)
    return inverse_gram @ (rows.T @ scores.reshape(len(rows), -1))


def _solve_ridge(design_matrix: NDArray, scores: NDArray) -> NDArray:
    """Return the ridge solution, with each score's penalty selected by leave-one-simulation-out cross-validation."""
    # Sample variance is common to one simulation's redshifts, so their mean is down-weighted.
    z_count = design_matrix.shape[1]
    whitening = np.eye(z_count) - (1 - _REDSHIFT_MEAN_WEIGHT) / z_count
    rows, targets = (whitening @ design_matrix).reshape(-1, design_matrix.shape[-1]), whitening @ scores
    solver, moments = RidgeSolver(rows.T @ rows), rows.T @ targets.reshape(len(rows), -1)
    groups, losses = rows.reshape(design_matrix.shape), []
    for penalty, leverage in zip(_RIDGE_PENALTIES, solver.compute_leverages(groups, _RIDGE_PENALTIES), strict=True):
        residuals = targets - groups @ solver.solve_weights(moments, penalty)
        losses.append(np.abs(np.linalg.solve((np.eye(z_count) - leverage) @ whitening, residuals)).mean((0, 1)))
    return solver.solve_weights(moments, _RIDGE_PENALTIES[np.argmin(losses, axis=0)])
