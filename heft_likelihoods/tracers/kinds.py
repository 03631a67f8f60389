"""The terms of each built-in kind of tracer."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.tracers.alignments import NonLinearAlignments
from heft_likelihoods.tracers.bias import Counterterm, Density, HeftBiasField, LinearBiasField
from heft_likelihoods.tracers.lensing import CmbLensing, Magnification, Shear
from heft_likelihoods.tracers.model import TracerModel
from heft_likelihoods.tracers.primordial import PrimordialBias
from heft_likelihoods.tracers.rsd import RedshiftSpaceDistortions
from heft_likelihoods.tracers.terms import TracerTerm

Kind = Literal["galaxies", "shear", "cmb_lensing", "custom"]
"""The kind of a tracer. A custom tracer has only the terms that the run lists."""
BiasModel = Literal["heft", "linear"]

_HEFT_DENSITY, _LINEAR_DENSITY = Density(HeftBiasField()), Density(LinearBiasField())
_NUMBER_COUNT_TERMS = (Magnification(), RedshiftSpaceDistortions())
_TERMS: dict[tuple[Kind, BiasModel | None], tuple[TracerTerm, ...]] = {
    ("galaxies", "heft"): (
        _HEFT_DENSITY,
        Counterterm(_HEFT_DENSITY),
        *_NUMBER_COUNT_TERMS,
        PrimordialBias(_HEFT_DENSITY.field),
    ),
    ("galaxies", "linear"): (_LINEAR_DENSITY, *_NUMBER_COUNT_TERMS, PrimordialBias(_LINEAR_DENSITY.field)),
    ("shear", None): (Shear(), NonLinearAlignments()),
    ("cmb_lensing", None): (CmbLensing(),),
    ("custom", None): (),
}
BUILT_IN_TERMS = tuple(term for terms in _TERMS.values() for term in terms)


def get_terms(kind: Kind, bias: BiasModel | None = None) -> tuple[TracerTerm, ...]:
    """Return the built-in terms of a tracer. `bias` is required for galaxies, and None for the other kinds."""
    return _TERMS[kind, bias]


def build_tracer_model(
    kind: Kind, z: NDArray | None = None, nz: NDArray | None = None, bias: BiasModel | None = None, **options: Any
) -> TracerModel:
    """Return a tracer with the built-in terms of `kind` and `bias`. `options` are further fields of `TracerModel`."""
    z, nz = (np.zeros(0) if values is None else values for values in (z, nz))
    return TracerModel(get_terms(kind, bias), z, nz, **options)
