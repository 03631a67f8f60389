"""JAX's transformations compose with the documented posterior."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, build_survey_run, build_uniform_param

from heft_likelihoods import InputError, load_likelihood


@pytest.fixture(scope="module")
def likelihood():
    params = {
        "omch2": build_uniform_param(0.1, 0.14, 0.12),
        "b1_g": build_uniform_param(0, 3, 1.0),
        "b2_g": 0.0,
        "bs_g": 0.0,
        "smag_g": 0.4,
    }
    return load_likelihood(build_survey_run({"g": LENS, "kappa": KAPPA}, params))


def test_jit_grad_and_vmap_compose_with_posterior_as_argument(likelihood):
    points = np.array([0.12, 1.0]) + np.random.default_rng(0).normal(size=(64, 2)) * [0.002, 0.03]
    value_and_grad = jax.value_and_grad(lambda posterior, x: posterior.log_density(x), argnums=1)
    with jax.enable_x64(True):
        values, gradients = map(np.asarray, jax.jit(jax.vmap(value_and_grad, (None, 0)))(likelihood.posterior, points))

    def compute_cobaya_logpost(point):
        return likelihood.model.logpost(point)

    assert likelihood.names == ["omch2", "b1_g"]
    assert_allclose(values, [compute_cobaya_logpost(point) for point in points], rtol=1e-4, atol=1e-3)
    steps = np.diag([2e-4, 2e-3])
    for point, gradient in zip(points[:4], gradients, strict=False):
        differences = [compute_cobaya_logpost(point + step) - compute_cobaya_logpost(point - step) for step in steps]
        assert_allclose(2 * steps @ gradient, differences, rtol=5e-3, atol=2e-3)


def test_posterior_rejects_single_precision(likelihood):
    with pytest.raises(InputError, match="enable_x64"):
        jax.jit(likelihood.posterior.log_density)(np.array([0.12, 1.0]))
