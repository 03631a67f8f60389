"""The `Parameters` of a Cobaya model."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from cobaya.model import Model
from cobaya.tools import get_external_function

from heft_likelihoods.inference.parameters import Parameters


def read_parameters(model: Model) -> Parameters:
    """Return the parameters of `model`, without evaluating it."""
    info = model.info()
    blocks, prior = info["params"], model.prior
    values = {name: block["value"] for name, block in blocks.items() if block.get("value") is not None}
    references = zip(prior.params, prior.ref_pdf, prior.pdf, strict=True)
    return Parameters(
        priors=dict(zip(prior.params, prior.pdf, strict=True)),
        reference={name: _get_reference_value(ref, pdf) for name, ref, pdf in references},
        # `post` declares the chain's derived parameters as NaN constants, and supplies their values row by row.
        fixed={
            name: float(value)
            for name, value in values.items()
            if isinstance(value, Real) and not np.isnan(float(value))
        },
        functions=parse_functions({name: value for name, value in values.items() if not isinstance(value, Real)}),
        derived=parse_functions({name: block["derived"] for name, block in blocks.items() if block.get("derived")}),
        external=parse_functions(info.get("prior") or {}),
    )


def parse_functions(definitions: Mapping[str, Any]) -> dict[str, Any]:
    """Return `definitions` with each lambda's text replaced by its function. `True` is kept."""
    return {name: value is True or get_external_function(value, name) for name, value in definitions.items()}


def _get_reference_value(ref: Any, prior: Any) -> float:
    """Return the centre of `ref`, or of `prior` if there is no `ref`."""
    if isinstance(ref, Real):
        return float(prior.median() if np.isnan(float(ref)) else ref)
    return float(ref.median())
