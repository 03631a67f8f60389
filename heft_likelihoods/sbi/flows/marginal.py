"""A flow's posterior as a likelihood of some of its parameters, with the rest integrated over their training prior."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.sbi.flows.autoregressive import compute_log_mean_exp, compute_normal_log_density
from heft_likelihoods.sbi.flows.baseline import fit_baseline, standardise_parameters
from heft_likelihoods.sbi.flows.ensemble import Ensemble
from heft_likelihoods.sbi.flows.training_set import Prior

_PROPOSAL_SAMPLE_COUNT = 8000
_POINT_COUNTS = (256, 1024, 4096)
_MIN_EFFECTIVE_SAMPLE_SIZE = 128
_TEST_SAMPLE_COUNT = 16  # posterior samples at which the effective sample size is measured
_PROPOSAL_INFLATION = 1.25


class MarginalLikelihood:
    """ln q(θ | observation) − ln prior(θ) of the parameters `names`: their likelihood over the evidence.

    A stage of the flows that follows all of `names` integrates to one. The other parameters, `integrated_names`, are
    integrated by importance sampling. The points are fixed, so the result is a smooth function of θ.
    """

    def __init__(self, ensemble: Ensemble, observation: Mapping[str, NDArray], names: Sequence[str]) -> None:
        is_first_stage_only = set(names) <= set(ensemble.first_stage_names)
        flow_names = ensemble.first_stage_names if is_first_stage_only else ensemble.names
        self.integrated_names = [name for name in flow_names if name not in names]
        self._priors = [ensemble.priors[name] for name in names]
        self._order = [[*names, *self.integrated_names].index(name) for name in flow_names]
        self._compute_log_posterior = ensemble.build_log_density(
            observation, _compile_float32 if self.integrated_names else compile_function
        )
        if self.integrated_names:
            theta = ensemble.sample_parameters(
                observation, _PROPOSAL_SAMPLE_COUNT, np.random.default_rng(0), is_first_stage_only=is_first_stage_only
            )[0]
            named_theta, integrated_theta = np.split(theta[:, np.argsort(self._order)], [len(names)], axis=1)
            self._fit_proposal(named_theta, integrated_theta, [ensemble.priors[name] for name in self.integrated_names])

    def __call__(self, values: Sequence[float]) -> float:
        """Return the log-likelihood at `values`, in the order of `names`; −∞ outside the training prior."""
        priors_and_values = list(zip(self._priors, values, strict=True))
        if not all(prior.low <= value <= prior.high for prior, value in priors_and_values):
            return -np.inf
        point = np.array([values], dtype=float)
        if self.integrated_names:
            log_posterior = compute_log_mean_exp(self._compute_log_weights(point))
        else:
            log_posterior = self._compute_log_posterior(point[:, self._order])[0]
        return float(log_posterior - sum(prior.compute_log_density(value) for prior, value in priors_and_values))

    def _fit_proposal(self, named_theta: NDArray, integrated_theta: NDArray, priors: Sequence[Prior]) -> None:
        """Fit the posterior of `integrated_theta` given `named_theta`, and draw enough quasi-random points from it."""
        self._centre = named_theta.mean(axis=0)
        self._slopes = np.linalg.lstsq(named_theta - self._centre, standardise_parameters(integrated_theta))[0]
        low, high = np.transpose([(prior.low, prior.high) for prior in priors])
        prediction = (named_theta - self._centre) @ self._slopes
        self._proposal = fit_baseline(integrated_theta, prediction, low, high, len(integrated_theta))
        for point_count in _POINT_COUNTS:
            self.point_count = point_count
            z = stats.qmc.MultivariateNormalQMC(np.zeros(len(priors)), rng=0).random(point_count)
            self._x = _PROPOSAL_INFLATION * z
            inflated_log_density = compute_normal_log_density(z) - len(priors) * np.log(_PROPOSAL_INFLATION)
            self._log_inflation_ratio = inflated_log_density - compute_normal_log_density(self._x)
            log_weight_rows = map(self._compute_log_weights, named_theta[:_TEST_SAMPLE_COUNT, None])
            weights = np.exp([log_weights - log_weights.max() for log_weights in log_weight_rows])
            self.effective_sample_size = float(np.median(weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)))
            if self.effective_sample_size >= _MIN_EFFECTIVE_SAMPLE_SIZE:
                break

    def _compute_log_weights(self, point: NDArray) -> NDArray:
        """Return the log importance weights of the fixed points, with the named parameters at `point`."""
        prediction = (point - self._centre) @ self._slopes
        integrated_theta = self._proposal.transform_from_normal(self._x, prediction)
        theta = np.hstack([point.repeat(len(integrated_theta), axis=0), integrated_theta])[:, self._order]
        _, log_proposal = self._proposal.transform_to_normal(integrated_theta, prediction)
        return self._compute_log_posterior(theta) - log_proposal - self._log_inflation_ratio


def _compile_float32(function: Callable) -> Callable:
    """Compile the flows in float32, as they were trained. The rounding is far below the Monte Carlo error."""
    return compile_function(lambda x: function(x.astype(np.float32)))
