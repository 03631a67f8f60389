"""The N5K non-Limber challenge (Leonard et al. 2023): the accuracy of heft_likelihoods and of pyccl's FKEM.

Usage: python benchmarks/n5k.py N5K_DIRECTORY
"""

import sys
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from scipy.interpolate import CubicSpline, RectBivariateSpline

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.background import HUBBLE_DISTANCE, Background
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS, PowerSpectrumGrid
from heft_likelihoods.projection.data_vector import build_data_vector_model
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.tracers.kinds import build_tracer_model

H, OMEGA_M = 0.6727, 0.3156
LOW_K_SLOPE = 0.96  # of P(k) below the tabulated k
CHI_CMB = 9400.0  # the distance to last scattering, in Mpc/h
LENSES_PER_ARCMIN2, SOURCES_PER_ARCMIN2, SHAPE_NOISE, F_SKY = 40, 27, 0.28, 0.4
LENSES, SOURCES = range(10), range(10, 15)
PAIRS = [
    *combinations_with_replacement(LENSES, 2),
    *product(LENSES, SOURCES),
    *combinations_with_replacement(SOURCES, 2),
]


@dataclass
class Challenge:
    """The challenge's input and reference files, whose units are Mpc without h."""

    directory: Path

    def __post_init__(self):
        self.pk, self.background, self.kernels, self.nz = (
            dict(np.load(self.directory / "input" / f"{name}.npz"))
            for name in ("pk", "background", "kernels_fullwidth", "dNdzs_fullwidth")
        )
        files = [np.load(self.directory / "benchmarks" / f"benchmarks_nl_full_cl{x}.npz") for x in ("gg", "gs", "ss")]
        self.ell, self.reference_spectra = files[0]["ls"], np.concatenate([file["cls"] for file in files])

    def compute_delta_chi2(self, spectra, max_ell=200):
        """Compute the challenge's Δχ² for ℓ < `max_ell`."""
        lens_counts, source_counts = [
            np.trapezoid(self.nz[f"dNdz_{x}"], self.nz[f"z_{x}"], axis=0) for x in ("cl", "sh")
        ]
        per_arcmin2 = np.concatenate(
            [
                LENSES_PER_ARCMIN2 * lens_counts / lens_counts.sum(),
                SOURCES_PER_ARCMIN2 * source_counts / source_counts.sum() / SHAPE_NOISE**2,
            ]
        )
        noise = np.diag(1 / (per_arcmin2 * (180 * 60 / np.pi) ** 2))
        ratio = np.linalg.solve(
            build_matrices(self.reference_spectra) + noise, build_matrices(spectra - self.reference_spectra)
        )
        mode_counts = np.diff(np.append(self.ell, self.ell[-1] ** 2 / self.ell[-2]) ** 2) / 2
        return float((F_SKY * mode_counts * np.einsum("lab,lba->l", ratio, ratio))[self.ell < max_ell].sum())

    def build_power_spectrum_grid(self, z):
        def interpolate_power(name):
            spline = RectBivariateSpline(self.pk["z"], np.log(self.pk["k"] / H), np.log(self.pk[name] * H**3))
            kmin = self.pk["k"][0] / H
            return np.exp(spline(z, np.log(WAVENUMBERS))) * np.minimum(WAVENUMBERS / kmin, 1) ** LOW_K_SLOPE

        chi, expansion = (CubicSpline(self.background["z"], self.background[name])(z) for name in ("chi", "Ez"))
        growth = CubicSpline(self.pk["z"], np.sqrt(self.pk["pk_lin"][:, 100] / self.pk["pk_lin"][0, 100]))
        rate = -(1 + z) * growth(z, 1) / growth(z)
        expansion_history = Background(z, chi * H, expansion / HUBBLE_DISTANCE, growth(z), rate, CHI_CMB, OMEGA_M, H)
        linear, basis = interpolate_power("pk_lin"), np.repeat(interpolate_power("pk_nl")[:, None], 3, axis=1)
        return PowerSpectrumGrid(expansion_history, linear, linear, np.ones_like(WAVENUMBERS), basis, ("m", "cb"))

    def build_heft_function(self, is_exact=True):
        """Build a function that computes all 120 spectra with heft_likelihoods, from the tabulated inputs."""
        z = self.kernels["z_cl"]
        biased_nz = self.kernels["kernels_cl"] * CubicSpline(z, self.kernels["chi_cl"])(z, 1)
        tracer_models = [build_tracer_model("galaxies", z, nz, "linear") for nz in biased_nz]
        tracer_models += [build_tracer_model("shear", self.nz["z_sh"], nz) for nz in self.nz["dNdz_sh"].T]
        spectra = [BandPowers((str(i), str(j)), self.ell, self.ell, np.eye(len(self.ell))) for i, j in PAIRS]
        data_vector_model = build_data_vector_model(
            {str(index): tracer_model for index, tracer_model in enumerate(tracer_models)},
            spectra,
            has_exact_grid=is_exact,
        )
        if is_exact:
            data_vector_model = data_vector_model.add_non_limber(200, rsd=False)
        bias = np.append(np.trapezoid(biased_nz, z), np.ones(len(SOURCES)))
        project_spectra = compile_function(
            lambda grid, biases: jnp.reshape(data_vector_model(grid, {"b": biases})[:, 0], (len(PAIRS), -1))
        )
        grid = self.build_power_spectrum_grid(data_vector_model.grid.nodes)
        return lambda: project_spectra(grid, bias)

    def build_fkem_function(self):
        """Build a function that computes all 120 spectra with pyccl's FKEM."""
        import pyccl

        a = 1 / (1 + self.pk["z"][::-1])
        spectrum = {"a": a, "k": self.pk["k"]}
        cosmology = pyccl.CosmologyCalculator(
            **{"Omega_c": OMEGA_M - 0.0492, "Omega_b": 0.0492, "h": H, "n_s": 0.9645, "A_s": 2.12107e-9},
            background={
                "a": 1 / (1 + self.background["z"][::-1]),
                "chi": self.background["chi"][::-1],
                "h_over_h0": self.background["Ez"][::-1],
            },
            pk_linear=spectrum | {"delta_matter:delta_matter": self.pk["pk_lin"][::-1]},
            pk_nonlin=spectrum | {"delta_matter:delta_matter": self.pk["pk_nl"][::-1]},
        )

        def compute_spectra():
            tracers = [pyccl.Tracer() for _ in range(15)]
            for tracer, kernel in zip(tracers, self.kernels["kernels_cl"], strict=False):
                tracer.add_tracer(cosmology, kernel=(self.kernels["chi_cl"], kernel))
            for tracer, kernel in zip(tracers[10:], self.kernels["kernels_sh"], strict=True):
                tracer.add_tracer(cosmology, kernel=(self.kernels["chi_sh"], kernel), der_bessel=-1, der_angles=2)
            options = {"l_limber": 200, "fkem_Nchi": 1000, "fkem_chi_min": 1, "limber_integration_method": "spline"}
            return np.array(
                [pyccl.angular_cl(cosmology, tracers[i], tracers[j], self.ell, **options) for i, j in PAIRS]
            )

        return compute_spectra


def build_matrices(spectra):
    """Arrange `spectra`, shape (pair_count, ell_count), into a symmetric matrix for each ℓ."""
    matrices = np.zeros((spectra.shape[1], 15, 15))
    a, b = np.transpose(PAIRS)
    matrices[:, a, b] = matrices[:, b, a] = spectra.T
    return matrices


if __name__ == "__main__":
    challenge = Challenge(Path(sys.argv[1]))
    methods = {
        "Limber": challenge.build_heft_function(is_exact=False),
        "exact": challenge.build_heft_function(),
        "FKEM": challenge.build_fkem_function(),
    }
    for name, method in methods.items():
        print(f"{name:8} chi2 = {challenge.compute_delta_chi2(method()):.3g}")
