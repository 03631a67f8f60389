"""Polynomial chaos expansions of principal components."""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import leg2poly
from numpy.polynomial.polynomial import polyvander
from numpy.typing import NDArray


def compute_legendre_coefficients(order: int) -> NDArray:
    """Compute the power-series coefficients of the monic Legendre polynomials up to `order`, shape (degree, power)."""
    coefficients = np.zeros((order + 1, order + 1))
    for degree, unit_vector in enumerate(np.eye(order + 1)):
        series = leg2poly(unit_vector)
        coefficients[degree, : degree + 1] = series / series[-1]
    return coefficients


@dataclass(frozen=True, eq=False)
class PolynomialBasis:
    """Products of univariate polynomials of x = (input − `centre`) / `half_width`.

    Attributes:
        centre: The midpoint of each input's range.
        half_width: Half of each input's range.
        exponents: The degree of each term in each input, shape (term, input).
        polynomials: Power-series coefficients of the univariate polynomials, shape (degree, power).
    """

    centre: NDArray
    half_width: NDArray
    exponents: NDArray
    polynomials: NDArray

    def __call__(self, inputs: NDArray) -> NDArray:
        """Evaluate each term at `inputs` (..., input). The result has shape (..., term)."""
        x = ((inputs - self.centre) / self.half_width).reshape(-1, len(self.centre)).T
        factors = np.tensordot(self.polynomials, polyvander(x, len(self.polynomials) - 1).transpose(2, 0, 1), 1)
        terms = np.ones((len(self.exponents), x.shape[1]))
        for term, degrees in zip(terms, self.exponents.tolist(), strict=True):
            for i, degree in enumerate(degrees):
                if degree:
                    term *= factors[degree, i]
        return terms.T.reshape(*inputs.shape[:-1], -1)


@dataclass(frozen=True, eq=False)
class PolynomialExpansion:
    """One curve in k for each pair of fields, as principal components whose scores are polynomials of the inputs."""

    basis: PolynomialBasis
    coefficients: NDArray  # (term, pair, component)
    components: NDArray  # (pair, component, k)
    mean: NDArray  # (pair, k)

    def __call__(self, inputs: NDArray) -> NDArray:
        """Evaluate the curves at `inputs` (..., input). The result has shape (..., pair, k)."""
        scores = np.tensordot(self.basis(inputs), self.coefficients, 1)
        return self.mean + np.einsum("...pc,pck->...pk", scores, self.components, optimize=True)
