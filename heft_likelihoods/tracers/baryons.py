"""Models of baryonic feedback on the matter spectrum."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from heft_likelihoods.cosmology.power_spectra import PowerSpectrumGrid, interpolate_spectra
from heft_likelihoods.tracers.modifiers import PowerModifier
from heft_likelihoods.tracers.parameters import Nuisances, ParameterSpec

FEEDBACK_AMPLITUDE = ParameterSpec(
    "bk2_matter", scope="global", prior={"min": -0.5, "max": 2.0}, step=0.02, label=r"b_{\nabla^2 m}%s"
)
FEEDBACK_RADIUS = ParameterSpec(
    "R_matter", neutral=2.0, scope="global", prior={"min": 0.3, "max": 4.0}, step=0.1, label="R_m%s"
)
# A default step or label would merge into a user's definition, and Cobaya would then refuse to resume stored chains.
NON_LINEAR_AMPLITUDE = ParameterSpec("A_mod", neutral=1.0, scope="global", prior={"min": 0.5, "max": 1.2})

_NEGATIVE_POWER_REASON = "or the matter power is negative at high k"


class FeedbackCounterterm(PowerModifier):
    """The counterterm of Chen et al. 2024, which saturates at k above the inverse of its radius."""

    parameters = (FEEDBACK_AMPLITUDE, FEEDBACK_RADIUS)

    def modify_power(self, power: Array, k: Array, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> Array:
        return power * self.compute_suppression(k, nuisances)

    def compute_suppression(self, k: Any, nuisances: Nuisances) -> Any:
        """Return the factor on the matter spectrum at `k` in h/Mpc."""
        amplitude, radius = (nuisances.get(spec.name, spec.neutral) for spec in self.parameters)
        return 1 - amplitude * k**2 / (1 + (k * radius) ** 2)

    def evaluate_constraints(self, nuisances: Nuisances) -> Mapping[str, Any]:
        amplitude, radius = (nuisances.get(spec.name, spec.neutral) for spec in self.parameters)
        return {
            f"{FEEDBACK_AMPLITUDE.name} <= {FEEDBACK_RADIUS.name}^2, {_NEGATIVE_POWER_REASON}": amplitude <= radius**2
        }


class NonLinearAmplitude(PowerModifier):
    """The rescaling of the non-linear part of the spectrum of Amon & Efstathiou 2022."""

    parameters = (NON_LINEAR_AMPLITUDE,)

    def modify_power(self, power: Array, k: Array, power_spectra: PowerSpectrumGrid, nuisances: Nuisances) -> Array:
        linear_power = interpolate_spectra(power_spectra.linear_m[:, None], k)[0]
        return linear_power + nuisances[NON_LINEAR_AMPLITUDE.name] * (power - linear_power)

    def evaluate_constraints(self, nuisances: Nuisances) -> Mapping[str, Any]:
        return {
            f"{NON_LINEAR_AMPLITUDE.name} >= 0, {_NEGATIVE_POWER_REASON}": nuisances[NON_LINEAR_AMPLITUDE.name] >= 0
        }


BARYON_MODELS: Mapping[str, PowerModifier] = {"amod": NonLinearAmplitude(), "counterterm": FeedbackCounterterm()}
"""The models by their value of the option `baryons`, in the order in which they are applied."""
DEFAULT_BARYON_MODEL = "counterterm"
