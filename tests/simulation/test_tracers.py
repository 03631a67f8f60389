from functools import partial

import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.simulation.tracers import measure_tracer


@pytest.mark.slow
def test_tracer_control_variates_reduce_variance_without_bias(planck, simulate_arrays):
    """The tracer is the particles with initial δ > 0, so its Lagrangian bias is √(2/π) / σ."""
    spectrum, runs, biases = partial(planck.cold, 0.5), [], []
    for seed in range(20):
        matter, field = simulate_arrays(seed)
        runs.append(measure_tracer(matter[field.ravel() > 0], matter, field, 250.0, spectrum))
        biases.append(1 + np.sqrt(2 / np.pi) / field.std())
    is_large_scale = runs[0].k < 0.11
    spectra, raw, errors = (
        np.array([vars(run)[name][:, is_large_scale] for run in runs]) for name in ("spectra", "raw", "errors")
    )
    assert np.all(np.median(raw.std(0) / spectra.std(0), axis=1) > 3)
    assert np.all(abs((spectra - raw).mean(0)) < 3.5 * (spectra - raw).std(0) / np.sqrt(19))
    np.testing.assert_allclose(spectra[:, 1, 0].mean() / spectrum(runs[0].k)[0], np.mean(biases), rtol=0.03)
    np.testing.assert_allclose(np.mean(spectra.std(0) / errors.mean(0), axis=1), 1, atol=0.4)


def test_uncorrelated_linear_field_is_rejected(planck, simulate_arrays):
    (matter, _), (_, field) = simulate_arrays(1), simulate_arrays(2)
    with pytest.raises(InputError, match="correlation"):
        measure_tracer(matter[::5], matter, field, 250.0, partial(planck.cold, 0.5))
