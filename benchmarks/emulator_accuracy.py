"""Print the accuracy tables of docs/validation/emulator.md, and draw its figures.

    python benchmarks/emulator_accuracy.py DATA_DIRECTORY CACHE_DIRECTORY

None of these cosmologies is in the training set. The 128 CLASS runs are cached in CACHE_DIRECTORY.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.boxes import TIER_1, WIDE_BOUNDS
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.teachers.aemulus import AEMULUS_KMAX, CALIBRATION_BOUNDS, Aemulus, compute_equivalent_w
from heft_likelihoods.training.teachers.class_runs import run_class_batch
from heft_likelihoods.training.teachers.linear_theory import TheorySpectra

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
import emulator_errors  # noqa: E402

EMULATOR = load_emulator()
SPECTRUM_NAMES = ("P_mm", "P_gg", "P_gm")


def print_percentiles(name, errors):
    print(f"| {name} | " + " / ".join(f"{value:.2g}" for value in emulator_errors.compute_percentiles(errors)) + " |")


def print_max_error(name, errors):
    print(f"| {name}, worst | {100 * abs(errors).max():.2g} |")


def plot_percentiles(axis, title, k, errors, names):
    """Draw the 68th (solid) and 95th (dotted) percentiles of `errors` (..., spectrum, k)."""
    for index, name in enumerate(names):
        absolute_errors = abs(errors[..., index, :]).reshape(-1, len(k))
        percentile_68, percentile_95 = 100 * np.percentile(absolute_errors, [68, 95], axis=0)
        axis.semilogx(k, percentile_68, f"C{index}", label=name)
        axis.semilogx(k, percentile_95, f"C{index}:")
    axis.set(title=title, xlabel="k [h/Mpc]", ylabel="error [%]", ylim=(0, None))
    axis.tick_params(which="minor", labelbottom=False)
    axis.legend(frameon=False)


def build_lesson(point):
    return TheorySpectra(EMULATOR.linear, Cosmology(**point)).build_lesson(
        emulator_errors.Z, AEMULUS_KMAX, EMULATOR.fields
    )


def report_teacher_errors(axis, name, parameter_bounds, aemulus):
    """Report the distillation errors, and the difference from HMcode, inside and outside the calibrated range of w."""
    errors, hmcode_differences, is_extrapolated = [], [], []
    for point in build_design(parameter_bounds, 128, 104, "sobol"):
        lesson = build_lesson(point)
        k_mask = lesson.k > 0.05
        emulated = emulator_errors.compute_observables(EMULATOR.basis_spectra(point, lesson.z, lesson.k[k_mask]))
        errors.append(emulated / emulator_errors.compute_observables(aemulus(lesson)[..., k_mask]) - 1)
        hmcode_differences.append(emulated[:, 0] / lesson.universe.compute_hmcode(lesson.z, lesson.k[k_mask])[:, 0] - 1)
        w = compute_equivalent_w(lesson.universe.cosmology, lesson.z, CALIBRATION_BOUNDS["w"])
        is_extrapolated.append(np.isclose(w[:, None], CALIBRATION_BOUNDS["w"]).any(axis=1))
    errors, hmcode_differences, is_extrapolated = map(np.array, (errors, hmcode_differences, is_extrapolated))
    for region, mask in ("inside", ~is_extrapolated), ("outside", is_extrapolated):
        print_percentiles(
            f"{name}, equivalent w {region} ({mask.mean():.0%}): three spectra against the teacher", errors[mask]
        )
        print_percentiles(f"{name}, equivalent w {region}: P_mm against HMcode-2020", hmcode_differences[mask])
    plot_percentiles(axis, f"{name} against the teacher", lesson.k[k_mask], errors, SPECTRUM_NAMES)


def report_boundary_errors(aemulus):
    """Report the distillation errors where half of the parameters are on a bound."""
    errors = []
    for point in build_design(WIDE_BOUNDS, 64, 106, "faces"):
        lesson = build_lesson(point)
        emulated = emulator_errors.compute_observables(EMULATOR.basis_spectra(point, lesson.z, lesson.k))
        errors.append((emulated / emulator_errors.compute_observables(aemulus(lesson)) - 1)[..., lesson.k > 0.05])
    print_percentiles("Widened bounds, on the boundary: three spectra against the teacher", np.array(errors))
    print_max_error("The same", np.array(errors))


def report_time_variable_sensitivity(aemulus):
    """Report the change in P_mm if CLASS's σ8(z) replaces that of the Aemulus ν networks."""
    differences = []
    for point in build_design(CALIBRATION_BOUNDS, 128, 103, "sobol"):
        class_sigma8 = TheorySpectra(EMULATOR.linear, Cosmology(**point)).compute_sigma8(emulator_errors.Z)
        actual, expected = (
            aemulus.compute_spectra(point, sigma8)[:, 0, aemulus.k > 0.05]
            for sigma8 in (class_sigma8, aemulus.compute_sigma8(point, emulator_errors.Z))
        )
        differences.append(actual / expected - 1)
    print_percentiles("Aemulus ν with CLASS's σ8(z), against itself", np.array(differences))


def report_held_out_response(aemulus):
    """Report the errors of a teacher calibrated on −1.1 ≤ w ≤ −0.9, at w that are 0.3 to 0.46 beyond that range."""
    narrow_teacher = Aemulus(aemulus.path, {**CALIBRATION_BOUNDS, "w": (-1.1, -0.9)})
    for w_range in (-1.56, -1.4), (-0.6, -0.44):
        lessons = [
            build_lesson(point) for point in build_design({**CALIBRATION_BOUNDS, "w": w_range}, 32, 105, "sobol")
        ]
        ratios = [
            emulator_errors.compute_observables(narrow_teacher(lesson))
            / emulator_errors.compute_observables(aemulus(lesson))
            for lesson in lessons
        ]
        print_percentiles(
            f"The response, held out at {w_range[0]} <= w <= {w_range[1]}",
            np.array(ratios)[..., lessons[0].k > 0.05] - 1,
        )


def report_accuracy(data_directory, cache_directory):
    figure, axes = plt.subplots(2, 3, figsize=(13, 7), layout="constrained")
    aemulus = Aemulus(data_directory / "aemulus_nu" / "weights.npz")
    k, errors = emulator_errors.compute_aemulus_errors(
        EMULATOR, aemulus, build_design(CALIBRATION_BOUNDS, 512, 103, "sobol")
    )
    for index, name in enumerate(SPECTRUM_NAMES):
        print_percentiles(f"Aemulus ν, {name}", errors[:, :, index])
    plot_percentiles(axes[0, 0], "Tier 1, wa = 0, against Aemulus ν", k, errors, SPECTRUM_NAMES)

    k, errors = emulator_errors.compute_kun_errors(EMULATOR, data_directory)
    for index, name in enumerate(["P_cb,cb", "P_gg"]):
        print_percentiles(f"{len(errors)} Kun simulations, {name}", errors[:, :, index])
    plot_percentiles(axes[1, 0], "Against the Kun simulations", k, errors, ["P_cb,cb", "P_gg"])

    cases = [("Tier 1", TIER_1, 101), ("Widened bounds", WIDE_BOUNDS, 102)]
    for row, (name, parameter_bounds, seed) in enumerate(cases):
        report_teacher_errors(axes[row, 1], name, parameter_bounds, aemulus)
        points = build_design(parameter_bounds, 64, seed, "sobol")
        k, spectra, sigma8, rdrag = emulator_errors.compute_class_errors(
            EMULATOR, points, run_class_batch(points, cache_directory).results.values()
        )
        print_percentiles(f"{name}, linear spectra against CLASS", spectra)
        print_max_error(f"{name}, σ8", sigma8)
        print_max_error(f"{name}, r_drag", rdrag)
        print_max_error(f"{name}, distances and H(z)", emulator_errors.compute_background_errors(points))
        plot_percentiles(axes[row, 2], f"{name}, linear, against CLASS", k, spectra, ["total matter", "cb"])
    report_boundary_errors(aemulus)
    report_held_out_response(aemulus)
    report_time_variable_sensitivity(aemulus)
    figure.savefig(ROOT / "docs" / "figures" / "emulator_accuracy.png", dpi=80)


def report_abacus_fit(data_directory):
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained", sharey=True)
    for is_quadratic, name in (True, "quadratic HEFT"), (False, "linear bias"):
        k, _, errors = emulator_errors.fit_abacus_mock(EMULATOR, data_directory, is_quadratic)
        print(f"| Abacus, {name}, worst | {100 * abs(errors).max():.2g} |")
        for axis, error in zip(axes, errors, strict=True):
            axis.plot(k, 100 * error, label=name)
    for axis, title in zip(axes, ["P_gg", "P_g,cb"], strict=True):
        axis.axhspan(-1, 1, color="0.9")
        axis.set(title=title, xlabel="k [h/Mpc]")
    axes[0].set_ylabel("best fit / mock − 1 [%]")
    axes[0].legend(frameon=False)
    figure.savefig(ROOT / "docs" / "figures" / "emulator_abacus.png", dpi=80)


if __name__ == "__main__":
    data_directory, cache_directory = map(Path, sys.argv[1:])
    report_accuracy(data_directory, cache_directory)
    report_abacus_fit(data_directory)
