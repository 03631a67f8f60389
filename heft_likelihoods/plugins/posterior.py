"""Conversion of Cobaya's `Model` to a differentiable `Posterior`."""

from dataclasses import replace
from typing import Any

from cobaya.model import Model
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.inference.parameters import Parameters
from heft_likelihoods.inference.posterior import Posterior
from heft_likelihoods.likelihood.black_box import BlackBoxLikelihoods
from heft_likelihoods.likelihood.terms import LikelihoodTerm
from heft_likelihoods.plugins.theories.pure import PureTheory


def list_black_box_components(model: Model) -> list[str]:
    """Return the names of the theories and likelihoods that JAX can't trace."""
    components = [*model.theory.items(), *model.likelihood.items()]
    return [name for name, component in components if not (isinstance(component, PureTheory) or _has_term(component))]


def build_model_posterior(model: Model, *, include_priors: bool = True, allow_black_box: bool = False) -> Posterior:
    """Build the differentiable posterior of a run.

    Args:
        model: Cobaya's model of the run.
        include_priors: If false, the posterior has no sampled parameters, and only evaluates its likelihoods.
        allow_black_box: Whether likelihoods without a `LikelihoodTerm` become `Posterior.black_box`, for fits only.

    Raises:
        InputError: If a component is not differentiable.
    """
    components = {name: component for name, component in model.likelihood.items() if _has_term(component)}
    black_box_names = list_black_box_components(model)
    if black_box_names and not (allow_black_box and components and set(black_box_names) <= set(model.likelihood)):
        raise InputError(
            f"{' and '.join(black_box_names)} can't be differentiated. Use Cobaya's own samplers, or its `minimize`, "
            "whose result `fiducial` reads."
        )
    theory = next((theory for theory in model.theory.values() if isinstance(theory, PureTheory)), None)
    if theory is None:
        raise InputError("The run needs heft_likelihoods.HEFT or .Halofit under `theory`.")
    parameters = replace(read_parameters(model), theory_inputs=theory.cosmology_names)
    likelihoods = {name: component.term for name, component in components.items()}
    sampled_names = list(parameters.priors) if include_priors else []
    posterior = parameters.build_posterior(theory.model, likelihoods, sampled_names)
    if not black_box_names:
        return posterior
    return replace(posterior, black_box=_wrap_likelihoods(model, black_box_names, parameters))


def _wrap_likelihoods(model: Model, names: list[str], parameters: Parameters) -> BlackBoxLikelihoods:
    """Return the likelihoods `names`, evaluated by Cobaya."""

    def compute_loglikes(x: NDArray) -> dict[str, float]:
        loglikes = model.loglikes(x, as_dict=True, return_derived=False)
        return {name: float(loglikes[name]) for name in names}

    input_names = [parameter for name in names for parameter in model.likelihood[name].input_params]
    dependencies = parameters.find_sampled_dependencies([*parameters.cosmology_names, *input_names])
    return BlackBoxLikelihoods(compute_loglikes, [list(parameters.priors).index(name) for name in dependencies])


def _has_term(component: Any) -> bool:
    return isinstance(getattr(component, "term", None), LikelihoodTerm)
