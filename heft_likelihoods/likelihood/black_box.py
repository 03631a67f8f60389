"""Likelihoods that JAX can't trace, with derivatives from central differences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError

_RELATIVE_STEP = 3e-3  # of the prior's width; large against the emulator's float32 rounding
_MAX_STENCIL_SHIFTS = 6


@dataclass(frozen=True, eq=False)
class BlackBoxLikelihoods:
    """Other packages' likelihoods, as a function of a posterior's sampled parameters.

    Attributes:
        evaluate: Returns each log-likelihood by name; −∞ at a rejected point.
        indices: The sampled parameters on which they depend.
    """

    evaluate: Callable[[NDArray], Mapping[str, float]]
    indices: Sequence[int]

    def compute_cost(self, x: NDArray) -> float:
        """Return −ln L of all likelihoods together."""
        return -float(sum(self.evaluate(x).values()))

    def compute_derivatives(self, x: NDArray, widths: NDArray) -> tuple[NDArray, NDArray]:
        """Return the gradient and the Hessian of `compute_cost` at `x`, with steps in proportion to `widths`.

        Near a rejected region the stencil is shifted away from it, and the gradient is extrapolated back to `x`.
        """
        parameter_count = len(self.indices)
        axes, pairs = np.eye(parameter_count), list(combinations(range(parameter_count), 2))
        offsets = np.reshape(
            [*axes, *(axes[i] + axes[j] for i, j in pairs)], (parameter_count + len(pairs), parameter_count)
        )
        stencil = np.vstack([np.zeros(parameter_count), offsets, -offsets])
        steps = np.diag(_RELATIVE_STEP * widths)[list(self.indices)]
        shift = np.zeros(parameter_count)
        for _ in range(_MAX_STENCIL_SHIFTS):
            costs = np.array([self.compute_cost(x + (shift + offset) @ steps) for offset in stencil])
            if np.isfinite(costs).all():
                break
            shift -= np.sign(stencil[~np.isfinite(costs)].sum(axis=0))
        else:
            names = " and ".join(self.evaluate(x))
            raise InputError(
                f"{names}: the log-likelihood is -inf at the fit's finite-difference points. Use `minimize`."
            )
        forward, backward = np.split(costs[1:] - costs[0], 2)
        curvatures = forward + backward
        hessian = np.diag(curvatures[:parameter_count])
        for (i, j), curvature in zip(pairs, curvatures[parameter_count:], strict=True):
            hessian[i, j] = hessian[j, i] = (curvature - curvatures[i] - curvatures[j]) / 2
        gradient = (forward - backward)[:parameter_count] / 2 - hessian @ shift
        inverse_steps = np.diag(1 / (_RELATIVE_STEP * widths))[list(self.indices)]
        return gradient @ inverse_steps, inverse_steps.T @ hessian @ inverse_steps
