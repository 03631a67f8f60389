"""The model of a run file, opened to compute its debiasing correction."""

from dataclasses import replace
from typing import Any

from cobaya.model import Model

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.reader import is_survey
from heft_likelihoods.likelihood.limber_correction.correction import Debiaser
from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
from heft_likelihoods.plugins.run import (
    RunInput,
    convert_cobaya_errors,
    find_component_class,
    get_spectra_likelihood,
    open_model,
    read_run,
)


def open_debiasing_run(run: RunInput, name: str | None = None) -> tuple[Model, str, Debiaser]:
    """Return the run with one likelihood in Limber's approximation, that likelihood's name, and its `Debiaser`.

    The likelihood is read with `projection: debiased`, and its `correction` file need not exist yet.
    """
    info = read_run(run)
    with convert_cobaya_errors(run):
        classes_by_name = {
            key: cls for key, block in info["likelihood"].items() if (cls := _find_spectra_class(key, block))
        }
    if name not in classes_by_name and (name or len(classes_by_name) != 1):
        raise InputError(
            f"Choose one of the run's angular-spectrum likelihoods with --likelihood: {list(classes_by_name)}."
        )
    name = name or next(iter(classes_by_name))
    block = dict(info["likelihood"][name] or {})
    options = classes_by_name[name].read_options(block | {"projection": "debiased"})
    block |= {"projection": "limber", "reference": None, "correction": None}
    if isinstance(options.data, dict) and is_survey(options.data):
        block["mock"] = options.mock_projection
    model = open_model({**info, "likelihood": {**info["likelihood"], name: block}})
    likelihood = get_spectra_likelihood(model, name)
    debiasing_options = likelihood.options.model_copy(update={"reference": options.reference})
    spec = replace(likelihood.likelihood_spec, options=debiasing_options)
    return model, name, Debiaser(spec, likelihood.term)


def _find_spectra_class(name: str, block: Any) -> type[AngularSpectra] | None:
    """Return the class of the likelihood `name` if it is an `AngularSpectra`."""
    component = find_component_class(name, block, "likelihood")
    return component if isinstance(component, type) and issubclass(component, AngularSpectra) else None
