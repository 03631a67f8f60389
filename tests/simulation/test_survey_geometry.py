import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from scipy import stats
from scipy.spatial import KDTree
from synthetic_halos import build_epoch

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.footprint import compute_unit_vectors
from heft_likelihoods.simulation.galaxies.hod import Galaxies
from heft_likelihoods.simulation.galaxies.survey_geometry import Selection, observe_galaxies, orient_survey

CMASS_SOUTH = {"ra": (-25, 28), "dec": (-6, 36), "z": (0.45, 0.6), "collisions": None}


def compute_distance(z, omegam=0.3175):
    return FlatLambdaCDM(100, omegam).comoving_distance(z).value


def sample_uniform_galaxies(epoch, galaxy_count, velocity=(0, 0, 0)):
    position = np.random.default_rng(0).uniform(0, epoch.box, (galaxy_count, 3))
    return Galaxies(epoch, position, np.tile(velocity, (galaxy_count, 1)), np.arange(galaxy_count), galaxy_count)


def observe_survey(galaxies, **overrides):
    orientation = orient_survey(Selection(**CMASS_SOUTH | overrides), galaxies.epoch.cosmology, galaxies.epoch.box)
    return orientation, *observe_galaxies(galaxies, orientation, np.random.default_rng(1))


@pytest.mark.parametrize(
    ("omegam", "box", "is_within_box"), [(0.3175, 1000.0, True), (0.1, 1000.0, True), (0.3175, 600.0, False)]
)
def test_uniform_box_gives_uniform_survey_and_predicted_repeats(omegam, box, is_within_box):
    orientation, ra, dec, z = observe_survey(sample_uniform_galaxies(build_epoch(box, omegam=omegam), 100_000))
    (min_distance, max_distance), (low, high) = compute_distance([0.45, 0.6], omegam), np.sin(np.radians([-6, 36]))
    volume = np.radians(53) * (high - low) * (max_distance**3 - min_distance**3) / 3
    assert len(z) == pytest.approx(100_000 * volume / box**3, rel=0.01)
    chi = compute_distance(z, omegam)
    quantiles = (
        (ra + 25) % 360 / 53,
        (np.sin(np.radians(dec)) - low) / (high - low),
        (chi**3 - min_distance**3) / (max_distance**3 - min_distance**3),
    )
    # Periodic images are not independent, so test a subsample that contains few of them.
    sample_indices = np.random.default_rng(0).permutation(len(z))[:20_000]
    cell_counts = np.histogramdd(np.transpose(quantiles)[sample_indices], 5, [(0, 1)] * 3)[0].ravel()
    assert stats.chisquare(cell_counts).pvalue > 0.001

    box_positions = compute_unit_vectors(ra, dec) * orientation.distance(z)[:, None] @ orientation.rotation % box
    repeat_count = 2 * len(KDTree(box_positions).query_pairs(1e-3, output_type="ndarray")) / len(z)
    assert orientation.mean_repeat_count == pytest.approx(repeat_count, rel=0.03, abs=0.005)
    assert (repeat_count < 0.05) == is_within_box


def test_radial_velocities_shift_redshifts():
    epoch, velocity = build_epoch(1000.0), np.array([3000.0, -2000, 1000])
    orientation, ra, dec, z = observe_survey(sample_uniform_galaxies(epoch, 20_000, velocity))
    cosmological_z = (1 + z) / (1 + compute_unit_vectors(ra, dec) @ orientation.rotation @ velocity / 299792.458) - 1
    box_positions = compute_unit_vectors(ra, dec) * orientation.distance(cosmological_z)[:, None] @ orientation.rotation
    expected = (sample_uniform_galaxies(epoch, 20_000).position - np.random.default_rng(1).uniform(0, 1000, 3)) % 1000
    assert KDTree(expected, boxsize=1000).query(box_positions % 1000)[0].max() < 1e-3
    assert z.min() < 0.4502 and z.max() > 0.5998


def test_radial_selection_and_collisions_reduce_counts(tmp_path):
    np.savetxt(path := tmp_path / "nz.txt", [[0.3, 9e-4], [0.45, 4e-4], [0.5, 4e-4], [0.6, 0]])
    galaxies = sample_uniform_galaxies(build_epoch(1000.0), 100_000)
    full_counts, selected_counts = (
        np.histogram(observe_survey(galaxies, nz=nz)[3], 3, (0.45, 0.6))[0] for nz in (None, str(path))
    )
    assert selected_counts / full_counts == pytest.approx([1, 0.75, 0.25], abs=0.015)

    count_after_collisions = len(observe_survey(galaxies, collisions={"angle": 62})[3])
    mean_neighbour_count = (
        full_counts.sum() * np.pi * np.radians(62 / 3600) ** 2 / (np.radians(53) * np.sin(np.radians([6, 36])).sum())
    )
    assert 1 - count_after_collisions / full_counts.sum() == pytest.approx(0.6 * mean_neighbour_count / 2, rel=0.15)

    with pytest.raises(InputError, match=r"nz\.txt: covers z = 0\.3 to 0\.6"):
        Selection(z=(0.45, 0.7), nz=str(path)).compute_completeness(np.array([0.5]))


def test_oversized_survey_is_rejected():
    with pytest.raises(InputError, match="would repeat a box of 100 many times"):
        orient_survey(Selection(**CMASS_SOUTH), build_epoch(100.0).cosmology, 100.0)
