"""Convergence diagnostics, against an autoregressive process and blackjax."""

import jax
import numpy as np
import pytest
from blackjax.diagnostics import effective_sample_size
from scipy.signal import lfilter

from heft_likelihoods.inference.samplers.convergence import compute_diagnostics

NOISE = np.random.default_rng(0).standard_normal((4, 20000, 1))
AUTOREGRESSIVE_CHAINS = lfilter([1], [1, -0.8], NOISE, axis=1)


def test_diagnostics_of_autoregressive_process():
    rhat, sample_sizes = compute_diagnostics(AUTOREGRESSIVE_CHAINS)
    assert rhat[0] < 1.002
    assert sample_sizes[0] == pytest.approx(80000 * (1 - 0.8) / (1 + 0.8), rel=0.1)


def test_rhat_detects_different_means_widths_and_constant_chains():
    assert compute_diagnostics(NOISE + np.array([0, 0, 0, 1])[:, None, None])[0][0] > 1.05
    assert compute_diagnostics(NOISE * np.array([1, 1, 1, 2])[:, None, None])[0][0] > 1.05
    assert compute_diagnostics(np.ones((4, 100, 1)))[0][0] > 1e100


def test_effective_sample_size_matches_blackjax(x64):
    expected = jax.jit(effective_sample_size)(np.concatenate(np.split(AUTOREGRESSIVE_CHAINS, 2, axis=1)))
    assert compute_diagnostics(AUTOREGRESSIVE_CHAINS)[1][0] == pytest.approx(float(expected), rel=0.005)


def test_new_draw_count_is_not_compiled(caplog):
    compute_diagnostics(NOISE[:, :100])
    with jax.log_compiles():
        compute_diagnostics(NOISE[:, :123])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
    assert "Compiling" in caplog.text
