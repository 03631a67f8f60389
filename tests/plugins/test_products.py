import numpy as np
import pytest
from cobaya import get_model
from runs import COSMOLOGY

from heft_likelihoods import load_emulator
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.cosmology.parameters import Cosmology
from heft_likelihoods.cosmology.power_spectra import WAVENUMBERS


@pytest.mark.parametrize(
    "requests",
    [
        [[0, 2]],
        [[0, 4]],
        [[0.3, 0.51, 1.0, 30], [0.1 + 0.2, np.float32(0.51), 1.00001, np.nextafter(30, 31)]],
    ],
)
def test_power_spectrum_interpolator_matches_direct_evaluation(requests):
    likelihoods = {
        f"requester{index}": {
            "external": lambda _self=None: 0.0,
            "requires": {"Pk_interpolator": {"z": redshifts, "k_max": 2, "nonlinear": [False, True]}},
        }
        for index, redshifts in enumerate(requests)
    }
    model = get_model({"theory": {"heft_likelihoods.HEFT": None}, "likelihood": likelihoods, "params": COSMOLOGY})
    model.loglike({})
    z = np.expm1(np.linspace(0, np.log1p(np.max(requests)), 400))
    cosmology = Cosmology(**COSMOLOGY, w=-1.0, wa=0.0)
    spectrum_grid = compile_function(
        lambda cosmology: load_emulator().compute_power_spectra(cosmology, z), call_count="few"
    )(cosmology)
    is_in_range = WAVENUMBERS < 10
    for nonlinear, expected in (False, spectrum_grid.linear_m), (True, spectrum_grid.basis[:, 0]):
        interpolator = model.provider.get_Pk_interpolator(nonlinear=nonlinear)
        actual = interpolator.P(z, WAVENUMBERS[is_in_range] * cosmology.h)
        np.testing.assert_allclose(actual * cosmology.h**3, expected[:, is_in_range], rtol=1e-4)
        grid_z = interpolator.z
        assert abs(grid_z[:, None] - np.ravel(requests)).min(axis=0).max() < 1e-12
