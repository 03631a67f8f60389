"""Stop any sampler whose likelihood never attains an acceptable χ²."""

import numpy as np

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.builder import BuiltLikelihood
from heft_likelihoods.inference.optimisation.fit import find_best_fit
from heft_likelihoods.inference.optimisation.goodness import POOR_FIT_CAUSES, is_poor_fit, validate_fit

EVALUATION_COUNT_BEFORE_FIT = 300
MIN_EVALUATIONS_WITHOUT_FIT = 2000  # a Markov chain is past its burn-in by then


class FitMonitor:
    """Monitors the values of ln L that a sampler evaluates, until one is acceptable.

    If none of the first `EVALUATION_COUNT_BEFORE_FIT` is, the best fit is computed and validated. Without gradients,
    the best value at the end of the run is validated instead. Neither check runs once a value is acceptable.
    """

    def __init__(self, built_likelihood: BuiltLikelihood, *, is_differentiable: bool) -> None:
        self.is_pending = not built_likelihood.likelihood_spec.options.allow_poor_fit
        self._built_likelihood, self._is_differentiable = built_likelihood, is_differentiable
        self._point_count = len(built_likelihood.term.data.values)
        self._evaluation_count, self._min_chi2 = 0, np.inf

    def record_loglike(self, loglike: float) -> None:
        """Record one value of ln L, and raise `InputError` if the best fit is poor."""
        self._evaluation_count += 1
        self._min_chi2 = np.fmin(self._min_chi2, -2 * loglike - self._built_likelihood.log_determinant)
        self.is_pending = is_poor_fit(self._min_chi2, self._point_count)
        if self.is_pending and self._is_differentiable and self._evaluation_count == EVALUATION_COUNT_BEFORE_FIT:
            try:
                posterior = self._built_likelihood.build_posterior()
                fit = find_best_fit(posterior)
            except InputError:  # a prior or function that can't be traced, or a fit that fails
                return
            self.is_pending = False
            validate_fit(posterior, fit)

    def validate_final_fit(self) -> None:
        """Raise `InputError` if a long run ends without an acceptable value."""
        if self.is_pending and self._evaluation_count >= MIN_EVALUATIONS_WITHOUT_FIT:
            raise InputError(
                f"The best of {self._evaluation_count} points has chi2 = {self._min_chi2:.1f} for {self._point_count} "
                f"data points, so this chain is invalid. {POOR_FIT_CAUSES} To accept it, set `allow_poor_fit: true`."
            )
