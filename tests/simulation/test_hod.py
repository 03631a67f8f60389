from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from synthetic_halos import QUIJOTE, build_epoch, sample_halos

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.galaxies.hod import HOD, Galaxies, populate_halos
from heft_likelihoods.simulation.galaxies.nfw import compute_mean_concentration, compute_velocity_dispersion
from heft_likelihoods.simulation.initial import white_noise
from heft_likelihoods.simulation.linear import linear_spectra, planck_with
from heft_likelihoods.simulation.solver import evolve

CMASS = HOD(13.03, 0.38, 13.27, 14.08, 0.76)
EPOCH = build_epoch(1000.0)


def count_occupations(halos, hod):
    galaxies = populate_halos(halos, hod, np.random.default_rng(1))
    return [
        np.bincount(hosts, minlength=len(halos)) for hosts in np.split(galaxies.host_indices, [galaxies.central_count])
    ]


@pytest.mark.parametrize("log_mass", [12.8, 13.03, 13.4, 14.5])
@pytest.mark.parametrize("alpha", [0, 0.76])
def test_mean_occupation_matches_zheng(log_mass, alpha):
    halos = sample_halos(EPOCH, 40_000, (log_mass, log_mass))
    centrals, satellites = count_occupations(halos, replace(CMASS, alpha=alpha))
    mean_centrals = stats.norm.cdf(log_mass, 13.03, 0.38 / np.sqrt(2))
    mean_satellites = mean_centrals * ((10**log_mass - 10**13.27) / 10**14.08) ** alpha if log_mass > 13.27 else 0
    assert centrals.max() == 1 and centrals.mean() == pytest.approx(mean_centrals, abs=0.008)
    satellite_tolerance = 0.03 * np.sqrt(mean_satellites)
    assert [satellites.mean(), satellites.var()] == pytest.approx([mean_satellites] * 2, abs=satellite_tolerance)


@pytest.mark.parametrize("strength", [-1, 0.5])
def test_assembly_bias_shifts_occupation_at_fixed_mass(strength):
    halos = sample_halos(EPOCH, 200_000, (12.8, 14.3))
    is_concentrated = halos.concentration > 6
    # A concentration-mass trend must not affect the assembly bias.
    halos = replace(halos, concentration=halos.concentration * halos.mass**-0.3)
    centrals, satellites = count_occupations(halos, replace(CMASS, A_bias=strength))
    mean_centrals, mean_satellites = CMASS.compute_mean_occupation(halos.mass)
    for is_selected, signed_strength in (is_concentrated, strength), (~is_concentrated, -strength):
        expected_centrals = mean_centrals + signed_strength * np.minimum(mean_centrals, 1 - mean_centrals)
        assert centrals[is_selected].mean() == pytest.approx(expected_centrals[is_selected].mean(), abs=0.006)
        expected_satellites = (1 + signed_strength) * mean_satellites[is_selected].mean()
        assert satellites[is_selected].mean() == pytest.approx(expected_satellites, abs=0.02)


def test_profiles_and_velocities_match_parameters():
    halos, mass = sample_halos(EPOCH, 20_000, (14.5, 14.5)), np.array(10**14.5)
    galaxies = populate_halos(halos, replace(CMASS, eta_conc=0.4, eta_cen=0.3, eta_sat=1.5), np.random.default_rng(2))
    separation = (galaxies.position - halos.position[galaxies.host_indices] + 500) % 1000 - 500
    offset = separation / EPOCH.compute_virial_radius(mass)
    host_velocity = halos.velocity[galaxies.host_indices]
    relative_velocity = (galaxies.velocity - host_velocity) / EPOCH.compute_virial_velocity(mass)
    central_count, c = galaxies.central_count, compute_mean_concentration(mass, 0.5)
    assert not offset[:central_count].any()
    assert relative_velocity[:central_count].std(axis=0) == pytest.approx([0.3] * 3, rel=0.02)

    radius = np.linalg.norm(offset[central_count:], axis=1)
    x = 0.4 * c * np.append(radius, 1)
    enclosed_mass = np.log1p(x) - x / (1 + x)
    assert stats.kstest(enclosed_mass[:-1] / enclosed_mass[-1], "uniform").pvalue > 0.01
    assert stats.kstest(offset[central_count:, 2] / radius, stats.uniform(-1, 2).cdf).pvalue > 0.01
    dispersion = compute_velocity_dispersion(radius, c, 0.4 * c)
    assert np.std(relative_velocity[central_count:] / dispersion[:, None]) == pytest.approx(1.5, rel=0.01)


def test_redshift_space_matches_kaiser():
    linear = linear_spectra(planck_with(QUIJOTE | {"mnu": 0.0, "sigma8": 0.2}))
    (snapshot,) = evolve(linear, white_noise(1, 32), 1000.0, [0.5], mesh=64, steps=2)
    matter = Galaxies(EPOCH, np.asarray(snapshot.positions, float), np.asarray(snapshot.velocities), np.zeros(0), 0)
    k = 2 * np.pi / 1000 * np.array([[1, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 2]])
    real_space_modes, redshift_space_modes = (
        np.exp(-1j * x @ k.T).mean(axis=0) for x in (matter.position, matter.compute_redshift_space_positions())
    )
    growth_rate = (1 + 0.6825 / 0.3175 / 1.5**3) ** -0.55
    kaiser_factor = 1 + growth_rate * k[:, 2] ** 2 / (k**2).sum(axis=1)
    np.testing.assert_allclose(abs(redshift_space_modes / real_space_modes), kaiser_factor, rtol=0.01)


def test_empty_catalogue_and_excessive_satellite_count():
    rng = np.random.default_rng(0)
    assert populate_halos(sample_halos(EPOCH, 0), CMASS, rng).compute_redshift_space_positions().shape == (0, 3)
    with pytest.raises(InputError, match=r"satellites, more than 1e\+08"):
        populate_halos(sample_halos(EPOCH, 100), replace(CMASS, logM1=8.0, alpha=1.5), rng)
