from functools import partial

import numpy as np
import pytest
from scipy.ndimage import fourier_shift

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.basis import measure_basis
from heft_likelihoods.simulation.runs import run_simulation
from heft_likelihoods.simulation.settings import Settings

SMALL_SETTINGS = Settings(250.0, 32, (0.5,), steps=4, fixed=False, paired=False, cutoff=0.37)


def test_external_arrays_match_internal_pipeline(planck, simulate_arrays):
    """The external lattice is cell-centred, and its positions are wrapped."""
    positions, field = simulate_arrays(1)
    actual = measure_basis((positions + 250 / 64) % 250, field, 250.0, partial(planck, 0.5), cutoff=0.37)
    (expected,) = run_simulation(planck, SMALL_SETTINGS, 1)
    assert np.all(abs(actual.spectra - expected.spectra) < 0.01 * expected.raw_errors)
    np.testing.assert_allclose(actual.errors, expected.errors, rtol=0.01)


def test_total_matter_is_suppressed_by_neutrino_fraction(planck):
    (estimate,) = run_simulation(planck, SMALL_SETTINGS, 1)
    cold_fraction = float(planck.cosmology.omega_cb / planck.cosmology.omega_m)
    np.testing.assert_allclose(
        estimate.spectra[[0, 1, 3], -1] / estimate.spectra[[2, 2, 4], -1], cold_fraction ** np.r_[2, 1, 1], 3e-4
    )


@pytest.mark.parametrize(
    ("corrupt_arrays", "message"),
    [
        (lambda x, delta: (x[:-1], delta), "cubic lattice"),
        (lambda x, delta: (x.T, delta), r"shape \(particles, 3\)"),
        (lambda x, delta: (np.where(x == x[7, 1], np.nan, x), delta), "particle 7 is not finite"),
        (lambda x, delta: (x[np.argsort(x[:, 0])], delta), "order"),
        (lambda x, delta: (1000 * x, delta), "units"),
        (lambda x, delta: (x, -delta), "sign"),
        (lambda x, delta: (x, delta.T), "axes"),
        (lambda x, delta: (x, delta / 0.77), "1.* times the power"),
        (lambda x, delta: (x, delta[0]), "cube"),
        (lambda x, delta: (x, np.fft.ifftn(fourier_shift(np.fft.fftn(delta), (0, 0.5, 0))).real), "shifted .* axis 1"),
    ],
)
def test_mismatched_arrays_are_rejected(planck, simulate_arrays, corrupt_arrays, message):
    with pytest.raises(InputError, match=message):
        measure_basis(*corrupt_arrays(*simulate_arrays(1)), 250.0, partial(planck, 0.5), cutoff=0.37)


def test_wrong_redshift_or_coarse_field_is_rejected(planck, simulate_arrays):
    positions, field = simulate_arrays(1)
    with pytest.raises(InputError, match="Scale that field"):
        measure_basis(positions, field / 8, 250.0, lambda k: planck.cold(0.5, k) / 64, cutoff=0.37)
    with pytest.raises(InputError, match=r"cutoff=0\.37"):
        measure_basis(positions, field, 250.0, partial(planck, 0.5))
