"""Compare `Boltzmann` on classy, `Boltzmann` on camb, and `HEFT`, at cosmologies outside the training set."""

import time

import click
import jax
import numpy as np

from heft_likelihoods import Boltzmann, load_emulator
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.plugins.theories.pure import SPECTRA_REQUIREMENT
from heft_likelihoods.training.boxes import TIER_1
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.report import format_markdown_table

Z = np.array([0, 0.5, 1, 1.5, 2])
K_MASK = (WAVENUMBERS > 0.05) & (WAVENUMBERS < 0.95)
EXTRA_ARGS = {
    "camb": {"num_massive_neutrinos": 3, "dark_energy_model": "ppf"},
    "classy": {"N_ncdm": 1, "deg_ncdm": 3, "N_ur": 0.00441, "Omega_Lambda": 0, "non_linear": "none"},
}
CLASS_NAMES = {"ombh2": "omega_b", "omch2": "omega_cdm", "mnu": "m_ncdm"}
MATTER_BIASES, GALAXY_BIASES = np.eye(5)[0], np.array([0, 1, 1.0, 0.25, -0.3])


def compute_tracer_spectra(basis):
    """Compute P_mm, P_gm and P_gg for galaxy biases typical of DESI LRGs."""
    i, j = np.tril_indices(5)
    pair_coefficients = [
        a[i] * b[j] + (i != j) * a[j] * b[i]
        for a, b in [(MATTER_BIASES, MATTER_BIASES), (GALAXY_BIASES, MATTER_BIASES), (GALAXY_BIASES, GALAXY_BIASES)]
    ]
    return np.einsum("op,zpk->ozk", pair_coefficients, np.asarray(basis)[..., K_MASK])


def compute_boltzmann_spectra(code, points):
    """Compute the spectra at `points` with `Boltzmann` on the Boltzmann code named `code`."""
    if code == "classy":
        points = [
            {CLASS_NAMES.get(name, name): value / 3 if name == "mnu" else value for name, value in point.items()}
            for point in points
        ]
    columns = {name: [point[name] for point in points] for name in points[0]}
    priors = {name: {"prior": {"min": min(values), "max": max(values)}} for name, values in columns.items()}
    likelihood = {"any": {"external": lambda _self: 0, "requires": {SPECTRA_REQUIREMENT: None}}}
    theories = {code: {"extra_args": EXTRA_ARGS[code]}, "heft_likelihoods.Boltzmann": None}
    model = open_model({"theory": theories, "likelihood": likelihood, "params": priors})
    theory: Boltzmann = model.theory["heft_likelihoods.Boltzmann"]
    spectra, durations = [], []
    for point in points:
        assert np.isfinite(model.loglike(point)[0])
        with jax.enable_x64(True):
            spectra.append(compute_tracer_spectra(theory.compute_power_spectra(theory.get_heft_tables(), Z).basis))
        start = time.process_time()
        theory.calculate({})
        durations.append(time.process_time() - start)
    print(f"Boltzmann adds {1e3 * np.median(durations):.0f} ms to a call of {code}")
    return np.array(spectra)


@click.command(help=__doc__)
@click.option("--count", "point_count", default=16)
def main(point_count):
    points = build_design(TIER_1, point_count, 2027, "sobol")
    spectra = {code: compute_boltzmann_spectra(code, points) for code in EXTRA_ARGS}
    spectra["HEFT"] = np.array(
        [compute_tracer_spectra(load_emulator().basis_spectra(point, Z, WAVENUMBERS)) for point in points]
    )
    rows = []
    for first_code, second_code in ("classy", "camb"), ("classy", "HEFT"), ("camb", "HEFT"):
        percent_errors = 100 * abs(spectra[first_code] / spectra[second_code] - 1)
        percentiles = np.percentile(percent_errors, [68, 95, 100], axis=(0, 2, 3))
        cells = [" / ".join(f"{x:.2f}" for x in column) for column in percentiles.T]
        rows.append([f"{first_code} against {second_code}", *cells])
    print(format_markdown_table(["68th / 95th / worst, %", "P_mm", "P_gm", "P_gg"], rows))


if __name__ == "__main__":
    main()
