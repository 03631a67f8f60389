import re

import jax
import numpy as np
import pytest

from heft_likelihoods.sbi import triangles
from heft_likelihoods.sbi.flows import fitting
from heft_likelihoods.sbi.flows.autoregressive import Flow
from heft_likelihoods.simulation.mesh import compute_interlaced_modes

ARCHITECTURE = fitting.Architecture(transforms=2, depth=2, width=4)
SIZE, CONTEXT_SIZE = 3, 2
SHAPES = fitting._get_layer_shapes(SIZE, CONTEXT_SIZE, ARCHITECTURE)
WEIGHTS = fitting._initialise_weights(SHAPES, np.random.default_rng(0))


def lower_density():
    layers = fitting._split_layers(WEIGHTS, SHAPES)
    x, context = np.ones((5, SIZE), np.float32), np.ones((5, CONTEXT_SIZE), np.float32)
    return jax.jit(Flow(layers[0::2], layers[1::2]).compute_log_density).lower(x, context)


def lower_training():
    initialise_state, run_steps = fitting._build_trainer(SIZE, CONTEXT_SIZE, ARCHITECTURE)
    batches, dropout_masks = np.ones((1, 5, SIZE + CONTEXT_SIZE), np.float32), np.ones((1, *ARCHITECTURE), np.float32)
    return jax.jit(run_steps).lower(
        jax.eval_shape(initialise_state, WEIGHTS), batches, dropout_masks, 1, np.ones(3, np.float32)
    )


def lower_triangle_sums():
    return triangles._sum_blocks.lower(triangles._allocate_fields(3, 10, np.float32))


def lower_painting():
    positions, weights = np.ones((5, 3), np.float32), np.ones(5, np.float32)
    return jax.jit(lambda x, w: compute_interlaced_modes(x, 10.0, 8, w, 4)).lower(positions, weights)


@pytest.mark.parametrize("lower_program", [lower_density, lower_training, lower_triangle_sums, lower_painting])
def test_matrix_products_request_highest_precision(lower_program):
    products = re.findall(r"stablehlo\.dot_general.*", lower_program().as_text())
    assert products
    assert [product for product in products if "precision = [HIGHEST, HIGHEST]" not in product] == []
    assert jax.config.jax_default_matmul_precision is None
