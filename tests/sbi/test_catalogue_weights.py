import numpy as np
import pytest
from astropy.table import Table
from clumps import sample_cone

from heft_likelihoods import InputError
from heft_likelihoods.sbi.catalogues import Selection, read_survey
from heft_likelihoods.sbi.survey import Weighting, compute_fiducial_distances, survey_bispectrum

SKY = {"RA": [10.0, 20, 350], "DEC": [-5.0, 0, 5], "Z": [0.4, 0.5, 0.55]}
A, B, C = np.array([[0.9, 1.0, 1.1], [1.2, 1.05, 1.0], [1.5, 2.0, 1.0]])
EBOSS = {"WEIGHT_SYSTOT": A, "WEIGHT_NOZ": B, "WEIGHT_CP": C}
DESI = {"WEIGHT_SYS": A, "WEIGHT_ZFAIL": B, "WEIGHT_COMP": C}


def read_catalogues(directory, galaxy_columns, random_columns=None, **selection):
    paths = directory / "galaxies.fits", directory / "randoms.fits"
    for path, columns in zip(paths, [galaxy_columns, random_columns or galaxy_columns], strict=True):
        Table(SKY | columns).write(path, overwrite=True)
    return read_survey(*paths, Selection(**selection))


@pytest.mark.parametrize(
    ("columns", "selection", "expected"),
    [
        (EBOSS, {"has_collision_weights": True}, A * B * C),
        (EBOSS, {}, A * B),
        (DESI | {"WEIGHT": A * B * C / [1.1, 1.3, 1.1], "WEIGHT_SN": A}, {}, A * B * C / [1.1, 1.3, 1.1]),
        (DESI, {"weights": list(DESI)}, A * B * C),
        ({"WEIGHT": 2 * A * C, "sys_weight": A, "WEIGHT_COMP": C}, {}, 2 * A * C),
        ({"WEIGHT_SYSTOT": A * B, "WEIGHT_STAR": A, "WEIGHT_SEEING": B, "W1": C}, {}, A * B),
    ],
)
def test_weights_follow_the_survey_convention(tmp_path, columns, selection, expected):
    for catalogue in read_catalogues(tmp_path, columns, **selection):
        np.testing.assert_allclose(catalogue.weights, expected)


@pytest.mark.parametrize("name", ["sys_weight", "WEIGHT_COMP", "WEIGHT_ZFAIL", "wtot", "wt", "imaging_wgt", "w_cp"])
@pytest.mark.parametrize("other_columns", [{}, {"WEIGHT": A}, {"WEIGHT_SYSTOT": A, "WEIGHT_NOZ": B}])
def test_unrecognised_weight_column_is_rejected(tmp_path, name, other_columns):
    with pytest.raises(InputError, match=f"{name.upper()}. Select them"):
        read_catalogues(tmp_path, other_columns | {name: C})


def test_fkp_and_density_aliases_are_recognised(tmp_path):
    galaxies, _ = read_catalogues(tmp_path, {"w_fkp": A, "NZ": B, "NX": C})
    assert (galaxies.fkp.tolist(), galaxies.density.tolist(), galaxies.weights) == (A.tolist(), C.tolist(), None)


def test_repeated_or_dropped_weights_are_rejected(tmp_path):
    with pytest.raises(InputError, match="already used as fkp"):
        read_catalogues(tmp_path, {"WEIGHT": A, "WEIGHT_FKP": B}, weights=["WEIGHT", "WEIGHT_FKP"])
    with pytest.raises(InputError, match=r"randoms\.fits: has WEIGHT, but none of --weights sys_weight"):
        read_catalogues(tmp_path, {"sys_weight": A}, {"WEIGHT": A}, weights=["sys_weight"])


@pytest.mark.parametrize("has_collision_weights", [False, True])
def test_boss_normalisation_matches_a_direct_sum(tmp_path, has_collision_weights):
    """In a uniform sample of weight W and volume V, I₂ = W² / V and I₃ = W³ / V², whichever weights are used."""
    rng, box, dk = np.random.default_rng(0), 400.0, 0.05
    (galaxy_sky, volume), (random_sky, _) = sample_cone(rng, 400), sample_cone(rng, 2000)
    collision_weights = np.where(np.arange(400) < 19, 2.0, 1.0)
    galaxy_columns, random_columns = (
        dict(zip(SKY, sky, strict=True)) | {"NZ": np.full(len(sky[0]), collision_weights.sum() / volume)}
        for sky in (galaxy_sky, random_sky)
    )
    galaxy_columns |= {"WEIGHT_SYSTOT": np.ones(400), "WEIGHT_NOZ": np.ones(400), "WEIGHT_CP": collision_weights}
    catalogues = read_catalogues(tmp_path, galaxy_columns, random_columns, has_collision_weights=has_collision_weights)
    actual = survey_bispectrum(*catalogues, box, dk, dk, grid=32, weighting=Weighting(fkp_power=0))

    galaxy_weights = collision_weights if has_collision_weights else np.ones(400)
    total = galaxy_weights.sum()
    weights = np.append(galaxy_weights, np.full(2000, -total / 2000))
    ra, dec, z = np.hstack([galaxy_sky, random_sky])
    ra, dec = np.radians([ra, dec])
    positions = compute_fiducial_distances(z, 0.31) * [np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)]
    modes = 2 * np.pi / box * (np.indices((11,) * 3).reshape(3, -1).T - 5)
    modes = modes[np.rint(np.linalg.norm(modes, axis=1) / dk) == 1]
    phases = np.exp(-1j * modes @ positions)
    field, squares = phases @ weights, phases @ weights**2
    closing_modes = -modes[:, None] - modes
    first, second = np.nonzero(np.rint(np.linalg.norm(closing_modes, axis=-1) / dk) == 1)
    third = np.argmin(abs(closing_modes[first, second, None] - modes).sum(axis=-1), axis=1)
    noise = 3 * np.mean(field * squares.conj()) - 2 * np.sum(weights**3)
    expected_power = np.mean(abs(field) ** 2) * volume / total**2
    expected_bispectrum = np.mean(field[first] * field[second] * field[third]).real * volume**2 / total**3
    assert actual.P0[0] + actual.P0_shot == pytest.approx(expected_power, rel=1e-3)
    assert actual.B0[0] + actual.B0_shot[0] == pytest.approx(expected_bispectrum, rel=2e-3)
    assert actual.B0_shot[0] == pytest.approx(noise.real * volume**2 / total**3, rel=1e-3)
