"""The summary of a best fit, as data and as text."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from numpy.typing import NDArray

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.inference.optimisation.constraints import Constraint
from heft_likelihoods.inference.optimisation.expansion_point import find_expansion_point
from heft_likelihoods.inference.optimisation.fisher_errors import FisherError, compute_fisher_errors
from heft_likelihoods.inference.optimisation.fit import Fit
from heft_likelihoods.inference.optimisation.fit_file import FIT_FORMAT
from heft_likelihoods.inference.optimisation.goodness import compute_p_value, count_degrees_of_freedom, describe_misfit
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.gaussian import Likelihood
from heft_likelihoods.likelihood.whitening import Whitening


def predict_best_fit(posterior: Posterior, fit: Fit) -> dict[str, NDArray]:
    """Return each likelihood's data vector at `fit`, with the marginalised parameters at their best-fit values."""

    def predict_data_vectors(posterior: Posterior, x: Any, modes: Mapping[str, Any]) -> dict[str, Any]:
        predictions = {}
        for name, likelihood in posterior.two_point_terms.items():
            power_grid, values = posterior.compute_arguments(likelihood, posterior.compute_params(x))
            exact_mode_count = likelihood.parameter_map.exact_mode_count
            response: NDArray | jax.Array | None = likelihood.fixed_response
            if response is None:
                response = likelihood.compute_response(power_grid, values)
            exact_modes = modes[name] * (np.arange(likelihood.parameter_map.mode_count) < exact_mode_count)
            predictions[name] = (
                likelihood.predict_data(power_grid, values, exact_modes) + response @ modes[name][exact_mode_count:]
            )
        return predictions

    modes = {
        name: likelihood.get_best_fit_modes(fit.residuals[name])
        for name, likelihood in posterior.two_point_terms.items()
    }
    return compile_function(Partial(predict_data_vectors, posterior), call_count="few")(fit.x, modes)


def build_fit_summary(
    posterior: Posterior, fit: Fit, predictions: Mapping[str, NDArray], run_path: str
) -> dict[str, Any]:
    """Return the contents of the best-fit file. `predictions` is the result of `predict_best_fit`."""
    derived = compile_function(lambda x: _compute_derived_gradients(posterior, x), call_count="few")(fit.x)
    errors = compute_fisher_errors(posterior, fit, {name: gradient for name, (_, gradient) in derived.items()})
    likelihoods = posterior.two_point_terms
    other_loglikes = _compute_other_loglikes(posterior, fit.x)
    return {
        "format": FIT_FORMAT,
        "made_from": {"run": run_path, "heft_likelihoods": version("heft_likelihoods")},
        "warnings": list_fit_warnings(posterior, fit),
        "on_bounds": [str(constraint) for constraint in fit.active_constraints],
        "params": dict(zip(posterior.names, fit.x.tolist(), strict=True)),
        "derived": {name: float(value) for name, (value, _) in derived.items()},
        "errors": {name: error.value for name, error in errors.items()},
        "errors_without_flat_priors": {name: error.without_flat_priors for name, error in errors.items()},
        "errors_from_priors": {
            name: error.prior_dependence for name, error in errors.items() if error.prior_dependence
        },
        "expansion_point": dict(zip(posterior.names, find_expansion_point(posterior, fit).tolist(), strict=True)),
        "marginalised": {
            key: value
            for name, likelihood in likelihoods.items()
            for key, value in _compute_marginalised_values(likelihood, fit.residuals[name]).items()
        },
        "chi2": _summarise_goodness(fit.chi2, count_degrees_of_freedom(posterior)),
        "other_likelihoods": {name: -2 * value for name, value in other_loglikes.items()},
        "spectra": {
            key: value
            for name, likelihood in likelihoods.items()
            for key, value in _summarise_spectra(likelihood, predictions[name]).items()
        },
    }


def _compute_other_loglikes(posterior: Posterior, x: NDArray) -> dict[str, float]:
    """Return ln L of each likelihood that has no residuals, and is therefore not in χ²."""
    loglikes = dict(posterior.black_box.evaluate(x)) if posterior.black_box else {}
    terms = {name: term for name, term in posterior.likelihoods.items() if name not in posterior.gaussian_terms}

    def compute_term_loglikes(x: Any) -> dict[str, Any]:
        params = posterior.compute_params(x)
        return {name: term.compute_loglike(posterior.compute_state(params), params) for name, term in terms.items()}

    term_loglikes = compile_function(compute_term_loglikes, call_count="few")(x) if terms else {}
    return loglikes | {name: float(term_loglikes[name]) for name in terms}


def format_fit_table(summary: Mapping[str, Any]) -> str:
    """Return `summary` as text for the terminal."""
    total = summary["chi2"]
    lines = []
    for name, value in (summary["params"] | summary["derived"]).items():
        error = FisherError(
            summary["errors"][name],
            summary["errors_without_flat_priors"][name],
            summary["errors_from_priors"].get(name),
        )
        error_text = "" if error.value is None else f"+- {error.value:.2g}"
        lines.append(f"{name:20}{value:12.5g} {error_text:12}{_describe_error(error)}".rstrip())
    lines += [
        f"{name:20}{value:12.5g} (marginalised)"
        for name, value in summary["marginalised"].items()
        if isinstance(value, float)
    ]
    rows = {**summary["spectra"], "all, with priors": total}
    lines += ["", f"{'':24}{'chi2':>9}{'dof':>6}{'probability':>13}"]
    lines += [f"{name:24}{row['chi2']:9.1f}{row['dof']:6d}{row['probability']:13.3g}" for name, row in rows.items()]
    lines += [
        f"{name:24}{value:9.1f}  (-2 ln L; not in the total)" for name, value in summary["other_likelihoods"].items()
    ]
    return _join_with_warnings(lines, summary["warnings"])


def format_debias_table(posterior: Posterior, debiased_fit: Fit, limber_fit: Fit) -> str:
    """Return the best fits of `posterior` with and without the correction to Limber's spectra, side by side."""
    errors = compute_fisher_errors(posterior, debiased_fit, {})
    lines = [f"{'':20}{'debiased':>12}{'sigma':>10}{'Limber':>12}{'shift/sigma':>13}"]
    remarks = []
    for (name, error), value, limber_value in zip(errors.items(), debiased_fit.x, limber_fit.x, strict=True):
        sigma, shift = "-", "-"
        if error.value is not None:
            sigma, shift = f"{error.value:.2g}", f"{(limber_value - value) / error.value:+.2f}"
        lines.append(f"{name:20}{value:12.5g}{sigma:>10}{limber_value:12.5g}{shift:>13}")
        if remark := _describe_error(error):
            remarks.append(f"  {name}: {remark}")
    lines.append(f"{'chi2':20}{debiased_fit.chi2:12.2f}{limber_fit.chi2:22.2f}")
    warnings = list_fit_warnings(posterior, debiased_fit)
    if limber_fit.active_constraints:
        bounds = _format_constraints(limber_fit.active_constraints)
        warnings.append(f"The Limber fit is on a bound, which limits the shifts: {bounds}.")
    return _join_with_warnings(lines + remarks, warnings)


def list_fit_warnings(posterior: Posterior, fit: Fit) -> list[str]:
    """Return each reason why `fit` and its Fisher errors do not summarise `posterior`."""
    warnings = []
    if misfit := describe_misfit(fit.chi2, count_degrees_of_freedom(posterior)):
        warnings.append(misfit)
    if fit.active_constraints:
        warnings.append(
            f"The best fit is on a bound: {_format_constraints(fit.active_constraints)}. It is not a typical point, "
            "and Fisher errors do not describe a truncated posterior. Run a sampler instead."
        )
    nearby_constraints = [
        constraint
        for constraint in fit.constraints
        if constraint not in fit.active_constraints and constraint.margin < constraint.compute_sigma(fit.covariance)
    ]
    if nearby_constraints:
        bounds = _format_constraints(nearby_constraints)
        warnings.append(f"Fisher errors ignore these bounds within 1 sigma of the best fit: {bounds}.")
    return warnings


def _describe_error(error: FisherError) -> str:
    """Return a remark on an error that the data alone do not determine."""
    if error.value is None:
        return "on a bound: no Fisher error"
    if error.prior_dependence == "flat":
        return f"error from flat priors; +- {error.without_flat_priors:.2g} without them"
    return "error from its normal prior" if error.prior_dependence == "normal" else ""


def _format_constraints(constraints: Sequence[Constraint]) -> str:
    return ", ".join(map(str, constraints))


def _join_with_warnings(lines: Sequence[str], warnings: Sequence[str]) -> str:
    """Append `warnings` to `lines`, so that they remain visible after a long table."""
    return "\n".join([*lines, *(f"\nWARNING: {warning}" for warning in warnings)])


def _compute_derived_gradients(posterior: Posterior, x: Any) -> dict[str, tuple[Any, Any]]:
    """Return the value and the gradient of each derived parameter at `x`."""
    gradients = jax.jacfwd(posterior.compute_derived)(x)
    return {name: (value, gradients[name]) for name, value in posterior.compute_derived(x).items()}


def _compute_marginalised_values(likelihood: Likelihood, residuals: NDArray) -> dict[str, Any]:
    """Return the best-fit values of the marginalised parameters; for n(z) bin amplitudes, their offsets."""
    values: dict[str, Any] = {}
    for prior, modes in likelihood.parameter_map.split_modes(likelihood.get_best_fit_modes(residuals)):
        best_values = (prior.mean + prior.root @ modes).tolist()
        if prior.scalar_names:
            values.update(zip(prior.scalar_names, best_values, strict=True))
        else:
            values[prior.name] = best_values
    return values


def _summarise_spectra(likelihood: Likelihood, prediction: NDArray) -> dict[str, dict[str, Any]]:
    """Return the goodness of fit of `prediction` to each spectrum, without the covariance between spectra."""
    data, goodness_by_key = likelihood.data, {}
    for spectrum, rows in zip(data.spectra, data.slices, strict=True):
        whitened = Whitening.from_covariance(data.covariance[rows, rows]) @ (data.values - prediction)[rows]
        goodness_by_key[str(spectrum.key)] = _summarise_goodness(whitened @ whitened, spectrum.size)
    return goodness_by_key


def _summarise_goodness(chi2: float, degrees_of_freedom: int) -> dict[str, Any]:
    return {"chi2": float(chi2), "dof": degrees_of_freedom, "probability": compute_p_value(chi2, degrees_of_freedom)}
