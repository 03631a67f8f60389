import numpy as np
import pytest
from scipy.optimize import least_squares

from heft_likelihoods.tracers.baryons import FeedbackCounterterm


@pytest.mark.parametrize(
    ("hydro_name", "gravity_name"),
    [
        ("C-OWLS_AGN_Theat8.7_Planck2013", "DMONLY_Planck2013_L400N1024"),
        ("BAHAMAS_Theat7.6_nu0_WMAP9", "DMONLY_2fluid_nu0_WMAP9_L400N1024"),
    ],
)
def test_counterterm_fits_hydrodynamical_spectra(shared, hydro_name, gravity_name):
    def read_spectrum(name):
        """Return k and P(k) at z = 0.25, for k < 1 h/Mpc."""
        table = np.loadtxt(shared / "hydro_spectra" / f"powtable_{name}.dat.txt")
        return table[np.isclose(table[:, 0], 0.25) & (table[:, 1] < 1), 1:3].T

    (k, power), (k_gravity, power_gravity) = read_spectrum(hydro_name), read_spectrum(gravity_name)
    gravity_only = np.interp(k, k_gravity, power_gravity)

    def compute_residuals(parameters):
        nuisances = dict(zip(("bk2_matter", "R_matter"), parameters, strict=True))
        return gravity_only * FeedbackCounterterm().compute_suppression(k, nuisances) / power - 1

    # Within the default priors.
    assert abs(least_squares(compute_residuals, [0.3, 1.5], bounds=([-0.5, 0.3], [2, 4])).fun).max() < 0.01
    assert abs(compute_residuals([0.0, 1.0])).max() > 0.01
