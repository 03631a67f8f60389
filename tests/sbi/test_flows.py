import jax
import numpy as np
import pytest

from heft_likelihoods.sbi.flows import hyperparameter_search
from heft_likelihoods.sbi.flows.autoregressive import Flow, compute_normal_log_density
from heft_likelihoods.sbi.flows.fitting import FlowDataset, build_transform


def test_flow_matches_flowjax_transform():
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=shape).astype(np.float32) for shape in [(8, 5), 8, (8, 8), 8, (6, 8), 6]]
    x, context = rng.normal(size=(7, 3)).astype(np.float32), rng.normal(size=(7, 2)).astype(np.float32)

    @jax.jit
    def run_flowjax(layers):
        bijection = build_transform(layers, 3)
        masked_layers = [(layer.weight, layer.bias) for layer in bijection.masked_autoregressive_mlp.layers]
        return masked_layers, *jax.vmap(bijection.transform_and_log_det)(x, context)

    masked_layers, z, log_det = jax.tree.map(np.asarray, run_flowjax(layers))
    flow = Flow([weights[None] for weights, _ in masked_layers], [biases[None] for _, biases in masked_layers])
    assert flow.compute_log_density(x, context) == pytest.approx(compute_normal_log_density(z) + log_det, rel=1e-4)
    assert flow.transform_from_normal(z[:, ::-1], context) == pytest.approx(x, abs=1e-3)


def test_interrupted_search_resumes_to_same_flows(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    context = rng.normal(size=(300, 15)).astype(np.float32)
    x = (0.5 * rng.normal(size=(300, 3)) + context[:, :3]).astype(np.float32)
    arguments = FlowDataset(x[:250], context[:250]), FlowDataset(x[250:], context[250:]), np.arange(15) // 4
    fit_flow, seeds = hyperparameter_search.fit_flow, []

    def interrupt_tenth_fit(*arguments):
        seeds.append(arguments[2].seed)
        if len(seeds) == 10:
            raise KeyboardInterrupt
        return fit_flow(*arguments)

    expected_flows, losses = hyperparameter_search.search_flows(*arguments, hyperparameter_search.SearchOptions(11), "")
    monkeypatch.setattr(hyperparameter_search, "fit_flow", interrupt_tenth_fit)
    cached_search = hyperparameter_search.SearchOptions(11, cache=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        hyperparameter_search.search_flows(*arguments, cached_search, "")
    resumed_flows, _ = hyperparameter_search.search_flows(*arguments, cached_search, "")
    assert seeds == [*range(10), 9, 10]
    np.testing.assert_equal([flow.to_arrays() for flow in resumed_flows], [flow.to_arrays() for flow in expected_flows])
    assert losses == sorted(losses)
    assert losses[-1] < -compute_normal_log_density(x[250:]).mean() - 1
