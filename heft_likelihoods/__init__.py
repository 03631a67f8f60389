"""Hybrid effective field theory likelihoods for galaxy clustering, cosmic shear and CMB lensing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_LAZY_IMPORTS = {
    "AngularSpectra": "plugins.likelihoods.angular_spectra",
    "BesselFactor": "tracers.terms",
    "Boltzmann": "plugins.theories.boltzmann",
    "DESILRGxPlanck": "plugins.likelihoods.public",
    "DESY1Shear": "plugins.likelihoods.public",
    "Dataset": "data.dataset",
    "Field": "tracers.fields",
    "FlowPosterior": "plugins.likelihoods.flow_posterior",
    "GaussianTerm": "likelihood.terms",
    "HEFT": "plugins.theories.pure",
    "Halofit": "plugins.theories.pure",
    "InputError": "core.errors",
    "LikelihoodTerm": "likelihood.terms",
    "NUTS": "plugins.samplers.nuts",
    "ParameterSpec": "tracers.parameters",
    "Parameters": "inference.parameters",
    "PowerModifier": "tracers.modifiers",
    "RadialContext": "tracers.terms",
    "Statistic": "statistics.base",
    "TheoryState": "likelihood.terms",
    "TracerTerm": "tracers.terms",
    "Transport": "plugins.samplers.transport",
    "build_likelihood": "inference.builder",
    "load_emulator": "emulator",
    "load_likelihood": "plugins.run_likelihood",
}
__all__ = [
    "HEFT",
    "NUTS",
    "AngularSpectra",
    "BesselFactor",
    "Boltzmann",
    "DESILRGxPlanck",
    "DESY1Shear",
    "Dataset",
    "Field",
    "FlowPosterior",
    "GaussianTerm",
    "Halofit",
    "InputError",
    "LikelihoodTerm",
    "ParameterSpec",
    "Parameters",
    "PowerModifier",
    "RadialContext",
    "Statistic",
    "TheoryState",
    "TracerTerm",
    "Transport",
    "build_likelihood",
    "load_emulator",
    "load_likelihood",
]

if TYPE_CHECKING:
    from heft_likelihoods.core.errors import InputError
    from heft_likelihoods.data.dataset import Dataset
    from heft_likelihoods.emulator import load_emulator
    from heft_likelihoods.inference.builder import build_likelihood
    from heft_likelihoods.inference.parameters import Parameters
    from heft_likelihoods.likelihood.terms import GaussianTerm, LikelihoodTerm, TheoryState
    from heft_likelihoods.plugins.likelihoods.angular_spectra import AngularSpectra
    from heft_likelihoods.plugins.likelihoods.flow_posterior import FlowPosterior
    from heft_likelihoods.plugins.likelihoods.public import DESILRGxPlanck, DESY1Shear
    from heft_likelihoods.plugins.run_likelihood import load_likelihood
    from heft_likelihoods.plugins.samplers.nuts import NUTS
    from heft_likelihoods.plugins.samplers.transport import Transport
    from heft_likelihoods.plugins.theories.boltzmann import Boltzmann
    from heft_likelihoods.plugins.theories.pure import HEFT, Halofit
    from heft_likelihoods.statistics.base import Statistic
    from heft_likelihoods.tracers.fields import Field
    from heft_likelihoods.tracers.modifiers import PowerModifier
    from heft_likelihoods.tracers.parameters import ParameterSpec
    from heft_likelihoods.tracers.terms import BesselFactor, RadialContext, TracerTerm
else:

    def __getattr__(name: str) -> Any:
        """Import a public name at its first use, so that importing the package loads neither JAX nor Cobaya."""
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted(__all__)
