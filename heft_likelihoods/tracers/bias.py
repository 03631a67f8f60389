"""Galaxy density under linear bias or hybrid effective field theory (Modi, Chen & White 2020)."""

from collections.abc import Mapping, Sequence

from jax import Array
from numpy.typing import NDArray

from heft_likelihoods.tracers.fields import COLD, MATTER, ColdField, Field
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec
from heft_likelihoods.tracers.redshifts import REDSHIFT_PARAMETERS
from heft_likelihoods.tracers.terms import RadialContext, TracerTerm

LINEAR_BIAS = ParameterSpec("b", neutral=1.0, prior={"min": 0.0, "max": 8.0}, step=0.02, label="b_{%s}")
FIRST_ORDER_BIAS = ParameterSpec("b1", prior={"min": -1.0, "max": 7.0}, step=0.02, label="b_{1,%s}")
SECOND_ORDER_BIAS = ParameterSpec("b2", prior={"min": -5.0, "max": 5.0}, step=0.1, label="b_{2,%s}")
TIDAL_BIAS = ParameterSpec("bs", prior={"dist": "norm", "loc": 0.0, "scale": 1.0}, step=0.1, label="b_{s,%s}")
CUBIC_BIAS = ParameterSpec(
    "b3", prior={"dist": "norm", "loc": 0.0, "scale": 3.0}, step=0.1, label="b_{3,%s}", basis_field="delta3"
)
# The widths, in (Mpc/h)², are those of Sailer et al. 2024.
GALAXY_COUNTERTERM = ParameterSpec("bk2", linearity="exact", marginal_scale=6.0)
CROSS_COUNTERTERM = ParameterSpec("bk2x", linearity="exact", marginal_scale=1.0)


class LinearBiasField(ColdField):
    """The non-linear cold field times a Eulerian bias."""

    parameters = (LINEAR_BIAS,)
    default_kmax = 0.1

    def compute_weights(self, nuisances: Nuisances, tracer_count: int, z: NDArray) -> Mapping[str, Array | NDArray]:
        return {"cb": self.compute_linear_weight(nuisances, tracer_count)}

    def compute_linear_weight(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        return LINEAR_BIAS.get_values(nuisances, tracer_count)

    def compute_typical_values(self, linear_bias: float, has_bias_table: bool) -> Mapping[ParameterSpec, float]:
        return {LINEAR_BIAS: 1.0 if has_bias_table else linear_bias}


class HeftBiasField(ColdField):
    """Lagrangian fields, weighted by biases and advected with the cold matter."""

    basis_fields = ("cb", "delta", "delta2", "s2")
    missing_fields_message = "The theory has no HEFT bias spectra. Set `bias: linear` for {tracer}, or use HEFT."
    parameters = (FIRST_ORDER_BIAS, SECOND_ORDER_BIAS, TIDAL_BIAS, CUBIC_BIAS)
    default_kmax = 0.6
    is_biased = True

    def compute_weights(self, nuisances: Nuisances, tracer_count: int, z: NDArray) -> Mapping[str, Array | NDArray]:
        b1, b2, bs, b3 = (spec.get_values(nuisances, tracer_count) for spec in self.parameters)
        weights = {"delta": b1, "delta2": b2 / 2, "s2": bs, "delta3": b3 / 6}
        return {**COLD.compute_weights(nuisances, tracer_count, z), **weights}

    def compute_linear_weight(self, nuisances: Nuisances, tracer_count: int) -> Array | NDArray:
        return 1 + FIRST_ORDER_BIAS.get_values(nuisances, tracer_count)

    def compute_typical_values(self, linear_bias: float, has_bias_table: bool) -> Mapping[ParameterSpec, float]:
        return {FIRST_ORDER_BIAS: linear_bias - 1}


class Density(TracerTerm):
    """The density of galaxies that trace the biased `field`."""

    parameters = REDSHIFT_PARAMETERS
    is_clustering = True

    def __init__(self, field: Field) -> None:
        self.field = field

    def compute_kernel(self, context: RadialContext) -> Array:
        return context.source_density * context.bias_evolution

    def compute_unresolved_square(self, context: RadialContext) -> Array:
        return context.unresolved_square * (context.bias_evolution * context.background.hubble) ** 2


class Counterterm(TracerTerm):
    """The term −k² δ_cb of the galaxies of `density`. In spectra with matter it also absorbs feedback."""

    parameters = (GALAXY_COUNTERTERM, CROSS_COUNTERTERM)
    field = COLD
    wavenumber_power = 2
    is_template = True

    def __init__(self, density: Density) -> None:
        self._density = density

    @property
    def kernel_term(self) -> TracerTerm:
        return self._density

    def compute_kernel(self, context: RadialContext) -> Array:
        return self._density.compute_kernel(context)

    def compute_angular_factor(self, ell: NDArray) -> NDArray:
        return -super().compute_angular_factor(ell)

    def list_amplitudes(self, other: TracerTerm) -> Sequence[ParameterSpec]:
        if other.field is MATTER:
            return self.parameters
        return (GALAXY_COUNTERTERM,) if other.is_clustering else ()
