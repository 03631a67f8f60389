from dataclasses import replace

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from clumps import CONE_AREA, convert_to_sky_coordinates, sample_clumps, sample_cone

from heft_likelihoods import InputError
from heft_likelihoods.sbi.bispectrum import box_bispectrum
from heft_likelihoods.sbi.catalogues import Catalogue
from heft_likelihoods.sbi.survey import (
    Weighting,
    compute_fiducial_distances,
    estimate_footprint_area,
    survey_bispectrum,
)

BOX, KMAX, DK = 500.0, 0.36, 0.04


def apply_selection(rng, positions, density, has_systematics):
    """Return the points in a wedge, subsampled by distance. `has_systematics` adds incompleteness, and its weights."""
    ra, dec, z = convert_to_sky_coordinates(positions + np.array([300, -BOX / 2, -BOX / 2]))
    selection = np.exp(-(((z - 0.19) / 0.07) ** 2))
    completeness = 0.6 + 0.3 * np.sin(np.radians(10 * dec)) if has_systematics else np.ones(len(z))
    is_in_wedge = (abs((ra + 180) % 360 - 180) < 18) & (abs(dec) < 18) & (z > 0.12) & (z < 0.28)
    is_observed = is_in_wedge & (rng.random(len(z)) < selection * completeness)
    return Catalogue(
        ra[is_observed],
        dec[is_observed],
        z[is_observed],
        1 / completeness[is_observed],
        density=density * selection[is_observed],
    )


def test_survey_matches_box_on_small_scales():
    rng = np.random.default_rng(0)
    ratios = []
    for _ in range(6):
        galaxies = sample_clumps(rng, 5000, BOX)
        density = len(galaxies) / BOX**3
        data = apply_selection(rng, galaxies, density, has_systematics=True)
        randoms = apply_selection(rng, rng.uniform(0, BOX, (300_000, 3)), density, has_systematics=False)
        box, survey = box_bispectrum(galaxies, BOX, KMAX, DK), survey_bispectrum(data, randoms, BOX, KMAX, DK)
        small_scale_counts = box.counts * (box.triangles[:, 2] > 2)
        ratios.append(
            [survey.P0[2:].sum() / box.P0[2:].sum(), survey.B0 @ small_scale_counts / (box.B0 @ small_scale_counts)]
        )
    assert (abs(np.mean(ratios, axis=0) - 1) < [0.03, 0.07]).all()


@pytest.fixture(scope="module")
def uniform_survey():
    rng = np.random.default_rng(1)
    (data, volume), (randoms, _) = sample_cone(rng, 2000), sample_cone(rng, 20_000)
    return Catalogue(*data, source="data"), Catalogue(*randoms, source="randoms"), 2000 / volume


def test_poisson_galaxies_give_zero_with_few_randoms():
    rng, results = np.random.default_rng(2), []
    for _ in range(20):
        data, randoms = (Catalogue(*sample_cone(rng, n)[0], weights=rng.uniform(0.2, 2, n)) for n in (150, 300))
        results.append(survey_bispectrum(data, randoms, 400.0, 0.25, 0.05))
    for name, weights in ("P0", results[0].modes), ("B0", results[0].counts):
        values = [
            np.average(getattr(result, name) / getattr(result, f"{name}_shot"), weights=weights) for result in results
        ]
        assert abs(np.mean(values)) < 3 * np.std(values) / np.sqrt(20) < 0.2


def test_estimated_density_and_fkp_match_true_values():
    rng = np.random.default_rng(3)
    data, randoms = (
        apply_selection(rng, rng.uniform(0, BOX, (n, 3)), 100_000 / BOX**3, False) for n in (100_000, 900_000)
    )
    data = replace(data, weights=data.weights * len(randoms) / 9 / len(data))  # so that their total is as expected
    with_fkp = [replace(catalogue, fkp=1 / (1 + 1e4 * catalogue.density)) for catalogue in (data, randoms)]
    without_density = [replace(catalogue, density=None) for catalogue in (data, randoms)]
    expected, from_density, from_randoms = (
        survey_bispectrum(*catalogues, BOX, 0.1, DK) for catalogues in (with_fkp, (data, randoms), without_density)
    )
    np.testing.assert_allclose(from_density.B0, expected.B0, 1e-6)
    assert from_randoms.P0_shot == pytest.approx(expected.P0_shot, rel=0.01)
    unweighted = survey_bispectrum(*with_fkp, BOX, 0.1, DK, weighting=Weighting(fkp_power=0))
    expected_shot_noise = (1 + 1 / 9) * data.weights[0] / randoms.density.mean()
    assert unweighted.P0_shot == pytest.approx(expected_shot_noise, rel=0.01) != expected.P0_shot


def test_area_is_estimated_or_specified(uniform_survey):
    data, randoms, density = uniform_survey
    assert estimate_footprint_area(data, randoms) == pytest.approx(np.radians(1) ** 2 * CONE_AREA, rel=0.015)
    for factor in 1, 2:
        result = survey_bispectrum(data, randoms, 400.0, 0.25, 0.05, weighting=Weighting(area=factor * CONE_AREA))
        assert result.P0_shot == pytest.approx(factor * 1.1 / density, rel=0.01)


def test_density_from_resampled_redshifts(uniform_survey):
    data, randoms, density = uniform_survey
    small_catalogue = Catalogue(data.ra[:200], data.dec[:200], data.z[:200])
    resampled_randoms = replace(randoms, z=np.random.default_rng(0).choice(small_catalogue.z, len(randoms)))
    result = survey_bispectrum(small_catalogue, resampled_randoms, 400.0, 0.25, 0.05)
    assert result.P0_shot == pytest.approx(10 * 1.01 / density, rel=0.05)


def test_distances_match_astropy():
    z = np.array([0, 0.01, 0.5, 3])
    expected = FlatLambdaCDM(100, 0.25).comoving_distance(z).value
    np.testing.assert_allclose(compute_fiducial_distances(z, 0.25), expected, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("make_arguments", "message"),
    [
        (lambda data, randoms, density: (data, randoms, 300.0), "spans 33. Mpc/h, more than the box of 300"),
        (
            lambda data, randoms, density: (replace(data, dec=data.dec - 10), randoms, 500.0),
            "of data lies outside the footprint",
        ),
        (
            lambda data, randoms, density: (data, replace(randoms, z=randoms.z * 1.1), 500.0),
            "of data lies outside the redshifts",
        ),
        (
            lambda data, randoms, density: (replace(data, z=data.z.clip(0.14)), randoms, 400.0),
            "of randoms lies outside the redshifts",
        ),
        (
            lambda data, randoms, density: (
                *(replace(catalogue, density=0.31 * density + 0 * catalogue.z) for catalogue in (data, randoms)),
                400.0,
            ),
            r"is 0\.3\d* times",
        ),
        (
            lambda data, randoms, density: (
                *(replace(catalogue, fkp=0 * catalogue.z) for catalogue in (data, randoms)),
                400.0,
            ),
            "every weight is zero",
        ),
        (
            lambda data, randoms, density: (
                *(replace(catalogue, z=0 * catalogue.z + 0.1) for catalogue in (data, randoms)),
                400.0,
            ),
            "one redshift",
        ),
        (
            lambda data, randoms, density: (data, replace(randoms, ra=0 * randoms.ra, dec=0 * randoms.ra), 400.0),
            "too few to trace",
        ),
    ],
)
def test_invalid_survey_is_rejected(uniform_survey, make_arguments, message):
    with pytest.raises(InputError, match=message):
        survey_bispectrum(*make_arguments(*uniform_survey), 0.1, 0.05)


def test_invalid_fiducial_omegam_is_rejected():
    with pytest.raises(InputError, match="omegam = 31"):
        Weighting(omegam=31)


@pytest.mark.parametrize("factor", [0.8, 1 / 0.955, 1.4])
@pytest.mark.parametrize("sky_gradient", [0, 0.6])
def test_density_column_is_normalised_to_the_weighted_galaxies(factor, sky_gradient):
    rng, catalogues = np.random.default_rng(4), []
    for point_count in 4000, 80_000:
        (ra, dec, z), volume = sample_cone(rng, point_count)
        completeness = 1 - sky_gradient * dec / 30
        is_observed = rng.random(point_count) < completeness
        catalogues.append((ra[is_observed], dec[is_observed], z[is_observed], completeness[is_observed]))
    density = len(catalogues[0][0]) / (volume * len(catalogues[1][0]) / 80_000)
    expected, actual = (
        survey_bispectrum(
            *(Catalogue(*columns[:3], density=scale * density * columns[3]) for columns in catalogues),
            400.0,
            0.25,
            0.05,
        )
        for scale in (1, factor)
    )
    assert expected.weighting["density_scale"] == 1
    # The measured area has a scatter of 0.4% with these randoms, and a bias of 0.3%.
    assert actual.weighting["density_scale"] == pytest.approx(1 / factor, rel=0.015)
    np.testing.assert_allclose(actual.P0, expected.P0, rtol=0.02, atol=0.002 * expected.P0_shot)
    assert actual.B0_shot.mean() == pytest.approx(expected.B0_shot.mean(), rel=0.03)
