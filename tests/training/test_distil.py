import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cli_support import run_with_mpi

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.training.boxes import TIER_2, WIDE_BOUNDS
from heft_likelihoods.training.designs import build_design
from heft_likelihoods.training.distil import EFFORTS, distil, linear_model_for
from heft_likelihoods.training.teachers.class_runs import run_class_batch
from heft_likelihoods.training.teachers.linear_theory import TheorySpectra

for package in "classy", "optax", "velocileptors":
    pytest.importorskip(package)

BOUNDS = {**TIER_2, "ns": (0.96, 0.96), "mnu": (0.06, 0.06), "wa": (0.0, 0.0)}
FIELDS = ("cb", "delta", "s2", "delta3", "nabla2")


class DampedTeacher:
    """A teacher whose spectra differ from the built-in emulator's, and are NaN for one cosmology."""

    def __call__(self, lesson):
        is_failing = lesson.universe.cosmology == Cosmology(**build_design(BOUNDS, 1, 1, "edges")[0])
        return lesson.one_loop / (1 + lesson.k**2) * (np.nan if is_failing else 1)


@pytest.mark.slow
def test_custom_teacher_is_reproduced(tmp_path, caplog):
    linear = linear_model_for(BOUNDS, load_emulator())
    teacher = DampedTeacher()
    distilled_emulator = distil(
        teacher, BOUNDS, FIELDS, 0.4, 1.0, EFFORTS["quick"], linear, tmp_path, ThreadPoolExecutor(1)
    )
    distilled_emulator.save(tmp_path / "emulator")
    assert caplog.text.count("not finite") == 1

    emulator, point = load_emulator(tmp_path / "emulator"), build_design(BOUNDS, 1, seed=5)[0]
    assert (emulator.fields, emulator.box, emulator.kmax["bias"], emulator.zmax) == (FIELDS, BOUNDS, 0.4, 1.0)
    theory = TheorySpectra(linear, Cosmology(**point))
    lesson = theory.build_lesson(np.array([0, 0.45, 0.9]), 0.4, FIELDS)
    actual, expected = emulator.basis_spectra(point, lesson.z, lesson.k), teacher(lesson)
    assert actual[:, :3] == pytest.approx(expected[:, :3], rel=0.01)
    assert np.all(abs(actual - expected) <= 0.02 * abs(expected).max(-1, keepdims=True) + 1e-9)

    z, k = np.array([0.0, 1.0, 6.0]), np.geomspace(2, 50, 8)
    ratio = emulator.basis_spectra(point, z, k)[:, 0] / theory.compute_hmcode(z, k)[:, 2]
    assert ratio / ratio[:, :1] == pytest.approx(1, abs=0.04)


def test_linear_model_is_reused_only_within_bounds():
    built_in = load_emulator()
    assert linear_model_for({**TIER_2, "ns": (0.8, 1.2)}, built_in) is built_in.linear
    assert linear_model_for({**TIER_2, "omch2": (0.1, 0.2)}, built_in) is None
    assert linear_model_for({**TIER_2, "w": (-1.2, -0.5), "wa": (0, 0.4)}, built_in) is None


def test_failed_class_run_preserves_other_results():
    valid_point = build_design(BOUNDS, 1)[0]
    batch = run_class_batch([valid_point | {"ombh2": 0.5}, valid_point])
    assert list(batch.results) == [1]
    assert "Error in Class" in batch.failures[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fields": ("delta", "cb")}, "in that order"),
        ({"parameter_bounds": {"H0": (60, 70)}}, "lacks ombh2"),
        ({"kmax": 50}, "kmax = 50"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises(InputError, match=message):
        distil(**{"teacher": None, "parameter_bounds": WIDE_BOUNDS, "fields": FIELDS, "kmax": 1, "zmax": 3} | overrides)


@pytest.mark.slow
def test_mpi_and_serial_training_sets_match(shared, tmp_path):
    command = [sys.executable, "-m", "heft_likelihoods.training.built_in", shared / "aemulus_nu" / "weights.npz"]
    serial_options, mpi_options = (
        ["--effort", "quick", "--cache", tmp_path / name, "--output", tmp_path / f"{name}.npz"]
        for name in ("serial", "mpi")
    )
    run_with_mpi(2, *command, *mpi_options, "--mpi")
    subprocess.run([*command, *serial_options, "--workers", "1"], check=True)
    training_sets = [
        {path.relative_to(tmp_path / name): dict(np.load(path)) for path in tmp_path.glob(f"{name}/*/*")}
        for name in ("serial", "mpi")
    ]

    assert training_sets[0].keys() == training_sets[1].keys()
    assert len(training_sets[0]) == EFFORTS["quick"].class_runs + 6 * EFFORTS["quick"].lessons
    for path, arrays in training_sets[0].items():
        for name in arrays.keys() - {"header"}:
            np.testing.assert_allclose(training_sets[1][path][name], arrays[name], rtol=1e-6, atol=1e-7)
    point, z, k = build_design(BOUNDS, 1)[0], [0, 1], np.geomspace(0.01, 0.9, 20)
    built_in = load_emulator().basis_spectra(point, z, k)[:, :6]
    for name in "serial", "mpi":
        actual = load_emulator(tmp_path / f"{name}.npz").basis_spectra(point, z, k)[:, :6]
        assert actual == pytest.approx(built_in, rel=0.05)
