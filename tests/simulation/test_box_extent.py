import numpy as np
import pytest
from clumps import sample_clumps

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.box_extent import validate_box_extent

BOX = 250.0
POSITIONS = sample_clumps(np.random.default_rng(0), 300, BOX)


@pytest.mark.parametrize("scale", [1 / 0.6711, 0.6711, 1 / 0.9, 0.9, 1000, 1 / BOX, [1, 1, 0.5], [1, 1, 2]])
def test_positions_in_other_units_are_rejected(scale):
    with pytest.raises(InputError, match=r"periodic box is 250\. Give both in Mpc/h"):
        validate_box_extent("galaxies.txt", POSITIONS * scale, BOX)


def test_shifted_and_redshift_space_positions_are_accepted():
    displacements = 10 * np.random.default_rng(1).standard_t(4, (len(POSITIONS), 1)) * [0, 0, 1]
    for positions in POSITIONS, POSITIONS[:120], POSITIONS - BOX / 2, POSITIONS + displacements:
        assert validate_box_extent("galaxies.txt", positions, BOX) is None
