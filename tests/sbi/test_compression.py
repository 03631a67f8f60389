import numpy as np
import pytest

from heft_likelihoods.sbi.flows.compression import fit_compressions


def test_out_of_fold_error_matches_test_error():
    rng = np.random.default_rng(0)
    response = rng.normal(size=(2, 600)) * 0.15

    def draw_mocks(group_count, rows_per_group):
        theta = rng.normal(size=(group_count, 2))
        x = (theta @ response + rng.normal(size=(group_count, 600))).repeat(rows_per_group, axis=0)
        return theta.repeat(rows_per_group, axis=0), {"x": x + 0.1 * rng.normal(size=x.shape)}

    (theta, x), (new_theta, new_x) = draw_mocks(100, 3), draw_mocks(1000, 1)
    [(compression, context)] = fit_compressions(x, [theta], np.arange(100).repeat(3))
    training_error, test_error = np.std(context[:, :2] - theta), np.std(compression(new_x)[:, :2] - new_theta)
    assert test_error < 0.7
    assert 0.95 < training_error / test_error < 1.25


def test_heavy_tailed_block_does_not_degrade_precise_block():
    rng = np.random.default_rng(1)
    theta = rng.normal(size=(900, 2))
    power = np.exp(theta @ [np.ones(8), np.linspace(-1, 1, 8)] + 0.02 * rng.normal(size=(900, 8)))
    blocks = {
        "P": 1e4 * power,
        "Q": rng.standard_cauchy((900, 200)),
        "n": np.column_stack([power[:, 0], np.zeros(900)]),
    }
    [(compression, _)] = fit_compressions({name: x[:400] for name, x in blocks.items()}, [theta[:400]], np.arange(400))
    errors = compression({name: x[400:] for name, x in blocks.items()})[:, :2] - theta[400:]
    assert errors.std(axis=0) == pytest.approx(0.02 / np.sqrt([8, 24 / 7]), rel=0.3)
