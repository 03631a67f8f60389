"""The parameters of flat w0waCDM with three degenerate massive neutrinos."""

from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

Scalar = float | Array

PARAMETER_NAMES = ("H0", "ombh2", "omch2", "As", "ns", "mnu", "w", "wa")
PARAMETER_DEFAULTS = {"mnu": 0.06, "w": -1.0, "wa": 0.0}
PIVOT_WAVENUMBER = 0.05  # 1/Mpc
NEUTRINO_MASS_PER_DENSITY = 93.14  # eV per unit of Ω_ν h²


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cosmology:
    """One cosmology, under CAMB's parameter names.

    Attributes:
        H0: The Hubble constant in km/s/Mpc.
        ombh2: Ω_b h².
        omch2: Ω_c h².
        As: The amplitude of the primordial curvature spectrum at k = 0.05/Mpc.
        ns: Its spectral index.
        mnu: The sum of the neutrino masses in eV.
        w: The dark energy's equation of state today.
        wa: Its slope, in w(a) = w + wa (1 − a).
        T_cmb: The CMB temperature in K; 0 removes radiation.
    """

    H0: Scalar
    ombh2: Scalar
    omch2: Scalar
    As: Scalar
    ns: Scalar
    mnu: Scalar = PARAMETER_DEFAULTS["mnu"]
    w: Scalar = PARAMETER_DEFAULTS["w"]
    wa: Scalar = PARAMETER_DEFAULTS["wa"]
    T_cmb: float = field(default=2.7255, metadata={"static": True})

    @property
    def h(self) -> Scalar:
        """H0 in units of 100 km/s/Mpc."""
        return self.H0 / 100

    @property
    def omega_cb(self) -> Scalar:
        """Ω of cold matter and baryons today."""
        return (self.ombh2 + self.omch2) / self.h**2

    @property
    def omega_m(self) -> Scalar:
        """Ω of total matter today."""
        return self.omega_cb + self.mnu / NEUTRINO_MASS_PER_DENSITY / self.h**2


PLANCK = Cosmology(H0=67.36, ombh2=0.02237, omch2=0.12, As=2.1e-9, ns=0.9649)
"""Planck 2018 (arXiv:1807.06209): the cosmology at which scale cuts and the projection are chosen."""


def compute_s8(sigma8: Any, omega_m: Any) -> Any:
    """Return S8 = σ8 (Ω_m / 0.3)^½, for numbers or arrays."""
    return sigma8 * (omega_m / 0.3) ** 0.5
