"""The package's exact spectra, and reference sums over Bessel functions that share only P(k, z) and distances."""

from itertools import combinations_with_replacement

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import hyp2f1, spherical_jn

from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.eisenstein_hu import compute_transfer_function
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.projection.data_vector import build_data_vector_model
from heft_likelihoods.statistics.band_powers import BandPowers

HUBBLE_DISTANCE = 2997.92458


def build_exact_model(tracers, ell, rsd=True):
    """Return the non-Limber data vector model of every pair at single multipoles."""
    ell = np.array(ell, dtype=float)
    tracers_by_name = {str(index): tracer for index, tracer in enumerate(tracers)}
    spectra = [
        BandPowers(pair, ell, ell, np.eye(len(ell))) for pair in combinations_with_replacement(tracers_by_name, 2)
    ]
    return build_data_vector_model(tracers_by_name, spectra, has_exact_grid=True).add_non_limber(rsd=rsd)


def compile_spectra(model, vector_model):
    """Return the function of a cosmology and nuisances that gives C_ℓ, shape (ℓ, tracer, tracer)."""
    compute_data_vector = compile_function(
        lambda cosmology, nuisances: vector_model(
            model.compute_power_spectra(cosmology, vector_model.grid.nodes), nuisances
        )[:, 0],
        call_count="few",
    )
    return lambda cosmology, nuisances: unpack_spectra(
        compute_data_vector(cosmology, nuisances), len(vector_model.tracers)
    )


def unpack_spectra(data_vector, tracer_count):
    """Return the band powers of every pair of `tracer_count` tracers as (ℓ, tracer, tracer)."""
    a, b = np.triu_indices(tracer_count)
    spectra = np.empty((len(data_vector) // len(a), tracer_count, tracer_count))
    spectra[:, a, b] = spectra[:, b, a] = data_vector.reshape(len(a), -1).T
    return spectra


def compute_max_error(actual, expected):
    """Return the largest difference, relative to the auto-spectra; `pytest -s` shows it."""
    auto_amplitudes = np.sqrt(np.einsum("laa->la", expected))
    max_error = abs((actual - expected) / (auto_amplitudes[:, None] * auto_amplitudes[..., None])).max()
    print(f"largest difference: {max_error:.3%}")
    return max_error


def compute_direct_spectra(model, cosmology, tracers, nuisances, multipoles, kmax, rsd=True, step=2.0):
    """Return C_ℓ of every pair, shape (ℓ, tracer, tracer), with the growth and its rate free to depend on k."""
    max_z = max(1.05 * tracer.z[-1] if len(tracer.z) else 1090.0 for tracer in tracers)
    nodes = np.expm1(np.linspace(0, 1, 80) ** 1.5 * np.log1p(max_z))
    compute_grid = compile_function(lambda cosmology: model.compute_power_spectra(cosmology, nodes), call_count="few")
    power_spectra = compute_grid(cosmology)
    node_background, max_chi = power_spectra.background, power_spectra.background.chi[-1]
    edges = np.logaddexp(0, np.arange(-5, max_chi / (10 * step), 0.1))  # `step` apart, and closer near the observer
    edges *= max_chi / edges[-1]
    chi, dchi = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    ln_a = CubicSpline(node_background.chi, -np.log1p(nodes))
    z, z_edges = np.expm1(-ln_a(chi)), np.expm1(-ln_a(edges))
    k = 20 / max_chi * np.logaddexp(0, np.arange(-6, kmax * max_chi / 20, 0.1))

    def build_amplitude_spline(linear_power):
        table = CubicSpline(np.log(WAVENUMBERS), np.log(linear_power), axis=1)(np.log(k.clip(min=WAVENUMBERS[0])))
        table += cosmology.ns * np.log(k / WAVENUMBERS[0]).clip(max=0)
        return CubicSpline(-np.log1p(nodes[::-1]), np.exp(table[::-1] / 2))

    cold_spline = build_amplitude_spline(power_spectra.linear_cb)
    density, velocity = cold_spline(ln_a(chi)), cold_spline(ln_a(chi), 1)
    matter = build_amplitude_spline(power_spectra.linear_m)(ln_a(chi))
    omega_m = cosmology.omega_m
    growth = hyp2f1(1 / 3, 1, 11 / 6, (1 - 1 / omega_m) / (1 + z) ** 3) / (1 + z)  # of ΛCDM
    transfer = compile_function(lambda cosmology: compute_transfer_function(cosmology, k), call_count="few")(cosmology)
    primordial = density * 3 * 1.686 * omega_m / (HUBBLE_DISTANCE**2 * k**2 * transfer * growth[:, None])

    def compute_kernels(index, tracer):
        def get_value(name, default):
            return nuisances[name][index] if name in nuisances else default

        if not tracer.has_sources:
            counts, efficiency = 0 * chi, 1 - chi / max_chi
        else:
            fine_z = np.linspace(tracer.z[0], tracer.z[-1], 100_001)
            cumulative_counts = np.cumsum(np.interp(fine_z, tracer.z, tracer.nz))
            counts = np.diff(
                np.interp(z_edges, fine_z + get_value("dz", 0), cumulative_counts / cumulative_counts[-1], left=0)
            )
            counts -= np.convolve(counts, [1, -2, 1], "same") / 24  # undoes the average over a cell
            efficiency = np.cumsum(counts[::-1])[::-1] - chi * np.cumsum((counts / chi)[::-1])[::-1]
        lensing = 1.5 * omega_m / HUBBLE_DISTANCE**2 * (1 + z) * chi * efficiency * dchi
        if not tracer.has_clustering:
            alignments = (
                get_value("A_IA", 0) * 0.0139 * omega_m / (growth / hyp2f1(1 / 3, 1, 11 / 6, 1 - 1 / omega_m)) * counts
            )
            return 0 * chi, 0 * chi, lensing - alignments, 0 * chi
        bias = get_value("b", 1) * (np.interp(z, *tracer.bias_table) if tracer.bias_table else 1)
        response = nuisances.get("fNL", 0) * (bias - get_value("p", 1))
        return bias * counts, rsd * counts, (5 * get_value("smag", 0.4) - 2) * lensing, response * counts

    density_kernels, velocity_kernels, lensing_kernels, fnl_kernels = np.swapaxes(
        [compute_kernels(index, tracer) for index, tracer in enumerate(tracers)], 0, 1
    )
    x = np.outer(chi, k)
    grid = np.append(np.geomspace(x.min(), 1, 400, endpoint=False), np.arange(1, x.max() + 1, 0.2))
    spectra = []
    for ell in multipoles:
        j = spherical_jn(ell, grid)
        second_derivative = (ell * (ell + 1) / grid**2 - 1) * j - 2 / grid * spherical_jn(ell, grid, derivative=True)
        j, second_derivative = np.moveaxis(CubicSpline(grid, np.column_stack([j, second_derivative]))(x), -1, 0)
        spin_two_factor = np.sqrt((ell + 2) * (ell + 1) * ell * (ell - 1))
        angular_factors = np.array(
            [
                [spin_two_factor if tracer.has_sources and not tracer.has_clustering else ell * (ell + 1)]
                for tracer in tracers
            ]
        )
        delta = (
            density_kernels @ (density * j)
            - velocity_kernels @ (velocity * second_derivative)
            + fnl_kernels @ (primordial * j)
        )
        delta += angular_factors * (lensing_kernels @ (matter * j / x**2))
        spectra.append(2 / np.pi * (delta * k**2 * np.gradient(k)) @ delta.T)
    return np.array(spectra)
