"""A user's `Statistic`, which has neither `ell` nor `window`, against band powers with the same matrix."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from cli_support import build_mock_dataset
from runs import COSMOLOGY, LENS, build_survey_run, get_likelihood_term
from scipy import stats

from heft_likelihoods import InputError, Parameters, Statistic, build_likelihood, load_emulator, load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.statistics.band_powers import SHOT_NOISE

FIXED_NUISANCES = {"b2_g": 0.3, "bs_g": 0.0, "smag_g": 0.4}


@dataclass(frozen=True, eq=False)
class FilteredSpectrum(Statistic):
    name = "filtered"
    coordinate_name = "log_scale"

    tracers: tuple[str, str]
    log_scale: np.ndarray
    filter_ell: np.ndarray
    filters: np.ndarray

    @property
    def coordinate(self):
        return self.log_scale

    @property
    def multipoles(self):
        return self.filter_ell

    @property
    def matrix(self):
        return self.filters

    def select_points(self, mask):
        return replace(self, log_scale=self.log_scale[mask], filters=self.filters[mask])


@pytest.mark.slow
@pytest.mark.parametrize("projection", ["limber", "debiased"])
def test_custom_statistic_matches_equivalent_band_powers(projection):
    run = build_survey_run({"g": LENS}, FIXED_NUISANCES | {"b1_g": 1.0}, bands=(30, 2000, 8))
    band_power_data = get_likelihood_term(load_likelihood(run)).data
    (spectrum,) = band_power_data.spectra
    statistic = FilteredSpectrum(spectrum.tracers, np.log(spectrum.ell / 100), spectrum.window_ell, spectrum.window)
    assert statistic.coordinate[0] < 0
    config = {"projection": projection, "marginalise": {"dz_g": {"scale": 0.002}}, "fiducial": {}}

    def compute_log_density(data, fixed_params):
        parameters = Parameters({"b1_g": stats.uniform(0, 3)}, {"b1_g": 1.0}, COSMOLOGY | fixed_params)
        posterior = build_likelihood(config, data, load_emulator(), parameters).build_posterior()
        (likelihood,) = posterior.likelihoods.values()
        return len(likelihood.data.values), compile_function(posterior.log_density, call_count="few")(np.array([1.02]))

    actual_count, actual = compute_log_density(replace(band_power_data, spectra=(statistic,)), FIXED_NUISANCES)
    expected_count, expected = compute_log_density(band_power_data, FIXED_NUISANCES | {"sn_g": 0.0})
    assert actual_count == expected_count < spectrum.size  # kmax cuts both alike
    assert actual == pytest.approx(expected, abs=1e-3)


class NoisyFilteredSpectrum(FilteredSpectrum):
    parameters = (SHOT_NOISE,)

    def compute_templates(self):
        return {SHOT_NOISE: self.filters.sum(axis=1)}


def test_custom_statistic_has_own_range_and_marginalised_template():
    ell = np.array([40.0, 80.0, 160.0])
    statistic = NoisyFilteredSpectrum(("g", "g"), np.log(ell / 100), ell, np.eye(3))
    data = replace(build_mock_dataset(), spectra=(statistic,), values=np.full(3, 1e-5), covariance=1e-12 * np.eye(3))

    def build_with_entry(**entry):
        config = {"projection": "limber", "extrapolate": True, "spectra": [{"tracers": ["g", "g"], **entry}]}
        parameters = Parameters({}, {}, COSMOLOGY | FIXED_NUISANCES | {"b1_g": 1.0})
        return build_likelihood(config, data, load_emulator(), parameters).term

    likelihood = build_with_entry(range=[None, 0])
    assert likelihood.data.spectra[0].coordinate.tolist() == statistic.coordinate[:2].tolist()
    assert "sn_g" in [prior.name for prior in likelihood.parameter_map.marginalised_priors]
    with pytest.raises(InputError, match="`ell` applies only to band powers"):
        build_with_entry(ell=[None, 100])
