"""The fixed-point iteration for Θ0: the best fit of the likelihood whose correction α is evaluated at Θ0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.optimisation.expansion_point import find_expansion_point
from heft_likelihoods.inference.optimisation.fit import Fit, find_best_fit
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.limber_correction.correction import Debiaser
from heft_likelihoods.likelihood.spec import ParameterPoint
from heft_likelihoods.workflows.debias.reweighting import Reweighting, compare_posteriors

CONVERGENCE_TOLERANCE = 0.05  # in σ


@dataclass(frozen=True, eq=False)
class FixedPointStep:
    """The best fit with α evaluated at `point`."""

    point: ParameterPoint
    reference_offset: NDArray  # the terms that the `reference` code adds to the exact spectra
    posterior: Posterior
    fit: Fit
    parameter_shifts: NDArray  # from the previous fit, in σ


def iterate_fixed_point(
    posterior: Posterior, name: str, debiaser: Debiaser, max_step_count: int
) -> Iterator[FixedPointStep]:
    """Yield best fits, each with the likelihood `name` debiased at the previous fit, until they converge.

    After a fit on a bound, α is evaluated at an interior point of the posterior instead.

    Raises:
        InputError: If the last of `max_step_count` fits shifts by `CONVERGENCE_TOLERANCE` or more.
    """
    x = expansion_point = posterior.reference
    compute_point = compile_function(
        lambda x: (params := posterior.compute_params(x), posterior.compute_cosmology(params)), call_count="few"
    )
    for _ in range(max_step_count):
        params, cosmology = compute_point(expansion_point)
        cosmology = replace(cosmology, **{key: float(value) for key, value in vars(cosmology).items()})
        point = ParameterPoint(cosmology, {key: float(value) for key, value in params.items()})
        reference_offset = debiaser.compute_excess(point)
        likelihood = debiaser.build_corrected_likelihood(point, reference_offset)
        debiased_posterior = _replace_likelihood(posterior, name, likelihood)
        fit = find_best_fit(debiased_posterior, x)
        shifts, x = (fit.x - x) / fit.errors, fit.x
        yield FixedPointStep(point, reference_offset, debiased_posterior, fit, shifts)
        if abs(shifts).max() < CONVERGENCE_TOLERANCE:
            return
        expansion_point = find_expansion_point(debiased_posterior, fit)
    index = abs(shifts).argmax()
    raise InputError(
        f"The correction did not converge in {max_step_count} steps: {posterior.names[index]} shifted by "
        f"{abs(shifts[index]):.2g} sigma, expected < {CONVERGENCE_TOLERANCE}. Increase --steps, move `ref` closer to "
        "the best fit, or use `projection: exact`."
    )


def compute_best_fit_correction(step: FixedPointStep, name: str) -> NDArray:
    """Return the correction α to each band power of the likelihood `name`, at the best fit of `step`."""
    posterior, likelihood = step.posterior, step.posterior.two_point_terms[name]
    correction = likelihood.correction
    assert correction is not None
    evaluate_correction = compile_function(
        lambda x: correction(*posterior.compute_arguments(likelihood, posterior.compute_params(x)), None),
        call_count="few",
    )
    return evaluate_correction(step.fit.x)


def reweight_debiased_chain(step: FixedPointStep, name: str, debiaser: Debiaser, point_count: int) -> Reweighting:
    """Reweight `point_count` points of a debiased chain with exact spectra, at a constant `reference_offset`."""
    likelihood = replace(
        debiaser.limber_likelihood,
        data_vector_model=debiaser.data_vector_model,
        correction=Partial(lambda *_: step.reference_offset),
    )
    exact_posterior = _replace_likelihood(step.posterior, name, likelihood)
    compute_debiased_log_density = Partial(Posterior.log_density, step.posterior)
    compute_exact_log_density = compile_function(exact_posterior.log_density)
    return compare_posteriors(compute_debiased_log_density, compute_exact_log_density, step.fit, point_count)


def _replace_likelihood(posterior: Posterior, name: str, likelihood: Likelihood) -> Posterior:
    return replace(posterior, likelihoods={**posterior.likelihoods, name: likelihood})
