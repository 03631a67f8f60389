"""SACC files in the layouts of other groups' pipelines, with noisy band powers from CCL at `S8`."""

from functools import cache
from itertools import combinations_with_replacement

import numpy as np
import pytest
import sacc
from scipy.ndimage import convolve1d

S8, BIAS, NSIDE = 0.78, 1.8, 256
SKY_FRACTION = 0.2
ELL = np.arange(3 * NSIDE)
Z = np.linspace(0, 3, 301)
NOISE = {"lens": 4e-7, "source": 2e-9, "cmb": 1e-7}
COSMOTHEKA_NAMES = {"source_1": "KiDS-1000__4", "lens_0": "DELS__0", "cmb": "PLAcv"}


def build_histogram(mean, width):
    """Return an n(z) in steps of 0.05, with a floor of outliers."""
    centres = 0.05 * (Z // 0.05 + 0.5)
    return np.exp(-(((centres - mean) / width) ** 2) / 2) + 2e-4 * (centres > 0.1)


NZ = {
    "lens_0": build_histogram(0.55, 0.08),
    "source_0": build_histogram(0.5, 0.2),
    "source_1": build_histogram(1.0, 0.3),
}


def build_namaster_windows(edges):
    """Return decoupled windows, shape (band_count, ell_count), with negative tails and exact for binned spectra."""
    top_hats = 1.0 * ((edges[:-1, None] <= ELL) & (edges[1:, None] > ELL))
    coupled = convolve1d(top_hats, 1 / (1 + (np.arange(-200, 201) / 2) ** 2), mode="constant")
    return np.linalg.solve(coupled @ top_hats.T, coupled)


@cache
def compute_ccl_spectra():
    ccl = pytest.importorskip("pyccl")
    cosmology = ccl.Cosmology(Omega_c=0.25, Omega_b=0.049, h=0.68, n_s=0.965, sigma8=S8 * (0.3 / 0.299) ** 0.5)
    tracers = {
        "lens_0": ccl.NumberCountsTracer(cosmology, has_rsd=False, dndz=(Z, NZ["lens_0"]), bias=(Z, BIAS + 0 * Z)),
        **{name: ccl.WeakLensingTracer(cosmology, dndz=(Z, NZ[name])) for name in ("source_0", "source_1")},
        "cmb": ccl.CMBLensingTracer(cosmology, z_source=1090),
    }
    nodes = np.geomspace(1, len(ELL), 100)
    return {
        frozenset(pair): np.interp(ELL, nodes, ccl.angular_cl(cosmology, tracers[pair[0]], tracers[pair[1]], nodes))
        for pair in combinations_with_replacement(tracers, 2)
    }


def simulate_measurement(pairs, edges):
    """Return the windows, each pair's noise-subtracted band powers, and the Gaussian covariance."""
    windows, mode_counts = build_namaster_windows(edges), SKY_FRACTION * np.diff(edges**2)

    def compute_total_power(a, b):
        return windows @ compute_ccl_spectra()[frozenset((a, b))] + (a == b) * NOISE[a.partition("_")[0]]

    def compute_block(a, b, c, d):
        direct_term = compute_total_power(a, c) * compute_total_power(b, d)
        crossed_term = compute_total_power(a, d) * compute_total_power(b, c)
        return np.diag((direct_term + crossed_term) / mode_counts)

    covariance = np.block([[compute_block(a, b, c, d) for c, d in pairs] for a, b in pairs])
    mean = np.concatenate([windows @ compute_ccl_spectra()[frozenset(pair)] for pair in pairs])
    values = mean + np.linalg.cholesky(covariance) @ np.random.default_rng(0).standard_normal(len(mean))
    return windows, dict(zip(pairs, values.reshape(len(pairs), -1), strict=True)), covariance


def save_with_covariance(file, path, rows, covariance, fill_value):
    """Write `file`, whose covariance is `covariance` among `rows` and `fill_value` for all other points."""
    full_covariance = np.full((len(file), len(file)), fill_value)
    full_covariance[np.ix_(rows, rows)] = covariance
    file.add_covariance(full_covariance)
    (file.save_hdf5 if path.suffix == ".hdf5" else file.save_fits)(str(path))
    return path


def write_txpipe_file(directory):
    """TXPipe: no quantities, the long names of data types, B modes between the spectra, extra tags and provenance."""
    sources, edges = ("source_0", "source_1"), np.geomspace(20, 2 * NSIDE, 11).astype(int)
    data_types_by_pair = {
        pair: [f"galaxy_shear_cl_{modes}" for modes in ("ee", "eb", "be", "bb")]
        for pair in combinations_with_replacement(sources[::-1], 2)
    }
    data_types_by_pair |= {
        (name, "lens_0"): ["galaxy_shearDensity_cl_e", "galaxy_shearDensity_cl_b"] for name in sources
    }
    data_types_by_pair |= {
        ("lens_0", "lens_0"): ["galaxy_density_cl"],
        ("cmb", "lens_0"): ["cmbGalaxy_convergenceDensity_cl"],
    }
    windows, values, covariance = simulate_measurement(list(data_types_by_pair), edges)
    file, rows = sacc.Sacc(), []
    file.metadata["provenance/creation"] = "yesterday"
    for name, nz in NZ.items():
        file.add_tracer("NZ", name, Z, nz, metadata={"n_ell_coupled": 1e-9})
    file.add_tracer("Map", "cmb", spin=0, ell=ELL, beam=np.ones(len(ELL)))
    for pair, data_types in data_types_by_pair.items():
        rows += range(len(file), len(file) + len(windows))
        for data_type in data_types:
            window = sacc.BandpowerWindow(ELL, windows.T)
            for band, ell in enumerate((edges[1:] + edges[:-1] - 1) / 2):
                value = values[pair][band] if data_type == data_types[0] else 0.0
                file.add_data_point(data_type, pair, value, ell=ell, window=window, window_ind=band, i=0, n_ell=1e-9)
    return save_with_covariance(file, directory / "summary_statistics_fourier.sacc", rows, covariance, fill_value=0.0)


def write_cosmotheka_file(directory):
    """Cosmotheka: `cl_0e` in either order, bands from ℓ = 0, unsupported maps, and −1 as a fill value."""
    names = COSMOTHEKA_NAMES
    pairs, edges = list(combinations_with_replacement(names, 2)), np.linspace(0, 3 * NSIDE, 17).astype(int)
    windows, values, covariance = simulate_measurement(pairs, edges)
    file, rows, ell = sacc.Sacc(), [], (edges[1:] + edges[:-1] - 1) / 2
    file.add_tracer("NZ", names["source_1"], quantity="galaxy_shear", spin=2, z=Z, nz=1e6 * NZ["source_1"])
    file.add_tracer("NZ", names["lens_0"], quantity="galaxy_density", spin=0, z=Z.astype("f4"), nz=NZ["lens_0"])
    for name, quantity in ("PLAcv", "cmb_convergence"), ("y", "cmb_tSZ"), ("radio", "galaxy_density"):
        file.add_tracer("Map", name, quantity=quantity, spin=0, ell=ELL, beam=ELL**0, beam_extra={"nl": 1e-7 * ELL**0})
    for map_name in "y", "radio":
        file.add_ell_cl("cl_00", "DELS__0", map_name, ell, 1e-9 + 0 * ell, window=sacc.BandpowerWindow(ELL, windows.T))
    for pair in pairs:
        rows += range(len(file), len(file) + len(ell))
        for index, spins in enumerate([["00"], ["0e", "0b"], ["ee", "eb", "bb"]][pair.count("source_1")]):
            window = sacc.BandpowerWindow(ELL, windows.T)
            file.add_ell_cl(f"cl_{spins}", *map(names.get, pair), ell, values[pair] * (index == 0), window=window)
    return save_with_covariance(file, directory / "cls_cov.fits", rows, covariance, fill_value=-1.0)
