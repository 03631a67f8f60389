from dataclasses import replace

import numpy as np
import pytest

from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.training.teachers.class_runs import build_class_parameters


def test_helium_fraction_extrapolates_smoothly():
    classy = pytest.importorskip("classy")

    def compute_helium_fraction(ombh2):
        solver = classy.Class()
        solver.set(build_class_parameters(replace(PLANCK, ombh2=ombh2, mnu=0.0)))
        solver.compute(["thermodynamics"])
        return solver.get_current_derived_parameters(["YHe"])["YHe"]

    steps = np.diff([compute_helium_fraction(ombh2) for ombh2 in np.geomspace(0.0224, 0.057, 6)])
    assert steps == pytest.approx(steps[0], rel=0.15)
