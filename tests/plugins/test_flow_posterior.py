import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from cobaya.theory import Theory
from known_posterior import CENTRE, COVARIANCE, PRIORS, compute_summaries, train_curved_ensemble, train_linear_ensemble
from runs import KAPPA, LENS, build_survey_run
from scipy import stats

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.sbi.flows.marginal import MarginalLikelihood

MODE = CENTRE + np.array([0.01, -0.02, 0.04, -0.1])
WIDE_PRIOR = {"prior": {"min": 0, "max": 100}}
COSMOLOGY = {"omegam": 0.31, "h": 0.68, "sigma8": 0.82}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flows")
    train_linear_ensemble().save(directory / "flows.npz")
    np.savez(directory / "observation.npz", x=[compute_summaries(MODE)["x"][0], np.full(20, 30)])
    return {"flows": str(directory / "flows.npz"), "observation": str(directory / "observation.npz"), "row": 0}


def build_model(options, params, **blocks):
    if "boltzmann" in blocks.get("theory", ()):
        params = params | {"tau": 0.05}  # Cobaya rejects a theory that has no parameter of its own
    return open_model({"likelihood": {"heft_likelihoods.FlowPosterior": options}, "params": params, **blocks})


def compute_loglike(model, point):
    return model.loglike(point, return_derived=False)


def compute_exact_loglike(point):
    """Return the log-likelihood of `point`, with the other parameters integrated over their priors."""
    indices = [list(PRIORS).index(name) for name in point]
    draws = np.random.default_rng(0).multivariate_normal(MODE, COVARIANCE, 20_000)
    block, values = COVARIANCE[np.ix_(indices, indices)], list(point.values())
    draws += (values - draws[:, indices]) @ np.linalg.solve(block, COVARIANCE[indices])
    priors = [
        prior.distribution.pdf(x) for (name, prior), x in zip(PRIORS.items(), draws.T, strict=True) if name not in point
    ]
    return stats.multivariate_normal.logpdf(values, MODE[indices], block) + np.log(np.prod(priors, axis=0).mean())


@pytest.mark.parametrize("names", [list(PRIORS), ["sigma8", "omegam", "h"], ["sigma8"], ["bias", "h"]])
def test_loglike_matches_analytic_marginal(options, names):
    model = build_model(options, dict.fromkeys(names, WIDE_PRIOR))
    draws = np.random.default_rng(1).multivariate_normal(MODE, COVARIANCE / 2, 20)
    points = [{name: row[list(PRIORS).index(name)] for name in names} for row in draws]
    actual, expected = np.transpose([(compute_loglike(model, point), compute_exact_loglike(point)) for point in points])
    assert np.std(actual - expected) < 0.1  # without dividing by the prior of sigma8, it would be 0.44


@pytest.mark.slow
def test_curved_posterior_marginal_matches_quadrature():
    ensemble, observation = train_curved_ensemble(), {"x": np.array([[0.0, 0.0]])}
    likelihood, a = MarginalLikelihood(ensemble, observation, ["b"]), np.linspace(-1, 1, 2001)
    for b in 0.0, 0.5, 1.2:
        joint = np.exp(ensemble.build_log_density(observation)(np.column_stack([a, np.full(a.shape, b)])))
        assert likelihood([b]) == pytest.approx(np.log(3 * np.trapezoid(joint, a)), abs=0.03)


def test_point_outside_training_prior_is_rejected(options):
    model = build_model(options, dict.fromkeys(COSMOLOGY, WIDE_PRIOR))
    initial, out_of_bounds, at_bound, repeated = (
        compute_loglike(model, COSMOLOGY | {"h": h}) for h in (0.68, 0.91, 0.9, 0.68)
    )
    assert (initial, out_of_bounds) == (repeated, -np.inf)
    assert -np.inf < at_bound < initial - 10


def test_parameter_aliases_give_same_loglike(options):
    theory = {"theory": {"heft_likelihoods.Halofit": None}}
    camb_params = {"H0": 68, "ombh2": 0.022, "omch2": 0.12, "ns": 0.96}
    model = build_model(
        options, camb_params | {"As": {"prior": {"min": 1e-9, "max": 3e-9}}, "sigma8": None, "omegam": None}, **theory
    )
    for amplitude in 2.1e-9, 1.9e-9:
        value, (sigma8, omegam) = model.loglike({"As": amplitude})
        for params in (
            {"omegam": omegam, "h": 0.68, "sigma_8": sigma8},
            {"Omega_m": omegam, "H0": 68, "S8": sigma8 * (omegam / 0.3) ** 0.5},
            {"omega_b": 0.022, "omega_cdm": 0.12, "h": 0.68, "sigma8": sigma8},
        ):
            assert compute_loglike(build_model(options, params), {}) == pytest.approx(value, abs=1e-9)


@pytest.mark.slow
def test_flow_combines_with_angular_spectra(options):
    info = build_survey_run({"g": LENS, "kappa": KAPPA}, {"b1_g": 1.0, "b2_g": 0.0, "bs_g": 0.0, "smag_g": 0.4})
    info["params"] |= {"bias": 2.0, "omegam": None, "h": None, "sigma8": None}
    info["likelihood"]["heft_likelihoods.FlowPosterior"] = options
    model = open_model(info)
    point = dict(read_parameters(model).reference)
    (spectra_loglike, flow_loglike), derived = model.loglikes(point)
    values_by_name = dict(zip(model.derived_params, derived, strict=True)) | model.parameterization.input_params()
    assert np.isfinite(spectra_loglike)
    assert flow_loglike == pytest.approx(
        compute_loglike(build_model(options, {name: values_by_name[name] for name in PRIORS}), {})
    )


@pytest.mark.parametrize(
    ("overrides", "params", "message"),
    [
        ({"flows": None}, COSMOLOGY, "Set `flows`"),
        ({"row": "one"}, COSMOLOGY, "expected an integer"),
        ({"row": 1}, COSMOLOGY, "times as"),
        ({}, {"ombh2": WIDE_PRIOR}, "none of the parameters|The run sets ombh2"),
        ({}, {"omegam": WIDE_PRIOR, "As": 2e-9}, "sets As, but the flows' sigma8 doesn't follow"),
        ({}, COSMOLOGY | {"w": WIDE_PRIOR}, "varies w"),
        ({}, COSMOLOGY | {"w0_fld": -0.9}, "w = -0.9"),
    ],
)
def test_incompatible_run_is_rejected(options, overrides, params, message):
    with pytest.raises(InputError, match=message):
        build_model(options | overrides, params)


class FakeBoltzmannCode(Theory):
    """Takes every unclaimed parameter, as Cobaya's classy does."""

    extra_args: dict | None = None

    def get_allow_agnostic(self):
        return True

    def get_can_provide_params(self):
        return ["sigma8"]

    def calculate(self, state, want_derived=True, **params):
        state["derived"] = {"sigma8": 0.82}


def build_theory_block(**extra_args):
    return {"theory": {"boltzmann": {"external": FakeBoltzmannCode, "extra_args": extra_args}}}


def rename_flow_parameter(options, directory, old_name, new_name):
    priors = {new_name if name == old_name else name: prior for name, prior in train_linear_ensemble().priors.items()}
    replace(train_linear_ensemble(), priors=priors).save(directory / "renamed.npz")
    return options | {"flows": str(directory / "renamed.npz")}


def test_each_sampled_parameter_changes_the_likelihood(options):
    point = {"ombh2": 0.022, "omch2": 0.12, "mnu": 0.0, "H0": 68, "S8": 0.83, "bias": 2.0}
    model = build_model(options, dict.fromkeys(point, WIDE_PRIOR) | {"mnu": 0.0})
    direct_model = build_model(options, dict.fromkeys(PRIORS, WIDE_PRIOR))
    del point["mnu"]
    values = []
    for name in point:
        shifted = point | {name: 1.02 * point[name]}
        h = shifted["H0"] / 100
        omegam = (shifted["ombh2"] + shifted["omch2"]) / h**2
        expected = {"omegam": omegam, "h": h, "sigma8": shifted["S8"] / (omegam / 0.3) ** 0.5, "bias": shifted["bias"]}
        values.append(compute_loglike(model, shifted))
        assert values[-1] == pytest.approx(compute_loglike(direct_model, expected), abs=1e-9)
    assert len(set(values)) == len(point)


@pytest.mark.parametrize(
    ("params", "extra_args", "mnu"),
    [({}, {"mnu": 0.3}, 0.3), ({"m_ncdm": 0.3}, {"N_ncdm": 1}, 0.3), ({"m_ncdm": 0.1}, {"deg_ncdm": 3}, 0.3)],
)
def test_neutrino_mass_follows_the_theory_options(options, params, extra_args, mnu):
    model = build_model(
        options, {"ombh2": 0.022, "omch2": 0.12, "h": 0.68} | params, **build_theory_block(**extra_args)
    )
    expected = build_model(options, COSMOLOGY | {"omegam": (0.142 + mnu / 93.14) / 0.68**2})
    assert compute_loglike(model, {}) == pytest.approx(compute_loglike(expected, {}), abs=1e-3)


def test_curvature_is_routed_to_flows_and_theory(options, tmp_path):
    renamed_options = rename_flow_parameter(options, tmp_path, "bias", "Omega_k")
    model = build_model(renamed_options, {"omegam": 0.31, "h": 0.68, "Omega_k": WIDE_PRIOR}, **build_theory_block())
    assert "Omega_k" in model.theory["boltzmann"].input_params
    assert compute_loglike(model, {"Omega_k": 2.1}) == pytest.approx(
        compute_loglike(build_model(options, COSMOLOGY | {"bias": 2.1}), {})
    )


def test_unrecognised_cosmological_name_needs_definition(options, tmp_path):
    renamed_options = rename_flow_parameter(options, tmp_path, "omegam", "Om")
    params = {"omegam": {"value": 0.31, "drop": True}, "h": 0.68, "sigma8": 0.82}
    with pytest.raises(InputError, match="Om is not a recognised cosmological name"):
        build_model(renamed_options, COSMOLOGY, **build_theory_block())
    actual = compute_loglike(build_model(renamed_options, params | {"Om": "lambda omegam: omegam"}), {})
    assert actual == pytest.approx(compute_loglike(build_model(options, COSMOLOGY), {}))


@pytest.mark.parametrize(
    ("flow_name", "params", "extra_args", "message"),
    [
        (
            "bias",
            {"bias": WIDE_PRIOR | {"drop": True}, "b1": "lambda bias: bias - 1"},
            {},
            "bias is dropped or derived",
        ),
        ("bias", {"h": WIDE_PRIOR, "bias": {"derived": "lambda h: 3 * h"}}, {}, "bias is dropped or derived"),
        ("bias", {}, {"w": -0.9}, "w = -0.9"),
        ("bias", {"m_ncdm": WIDE_PRIOR}, {}, "varies m_ncdm"),
        ("mnu", {}, {}, "flows vary mnu"),
        ("mnu", {"m_ncdm": 0.06}, {}, "sets m_ncdm"),
        ("w0_fld", {}, {}, "flows vary w0_fld"),
    ],
)
def test_ignored_or_defaulted_parameter_is_rejected(options, tmp_path, flow_name, params, extra_args, message):
    renamed_options = rename_flow_parameter(options, tmp_path, "bias", flow_name)
    with pytest.raises(InputError, match=message):
        build_model(renamed_options, {"omegam": 0.31, "h": 0.68} | params, **build_theory_block(**extra_args))


def test_parameter_fixed_in_the_simulations_must_match(options, tmp_path):
    record = train_linear_ensemble().training_metadata | {
        "made_from": {"settings": {"training": {"params": {"ns": 0.96, "h": [0.5, 0.9]}}}}
    }
    replace(train_linear_ensemble(), training_metadata=record).save(tmp_path / "flows.npz")
    options = options | {"flows": str(tmp_path / "flows.npz")}
    params = {"omegam": 0.31, "h": WIDE_PRIOR}
    assert np.isfinite(
        compute_loglike(build_model(options, params | {"n_s": 0.96}, **build_theory_block()), {"h": 0.68})
    )
    for n_s, message in (WIDE_PRIOR, "varies ns"), (1.0, "ns = 1, but the flows assume 0.96"):
        with pytest.raises(InputError, match=message):
            build_model(options, params | {"n_s": n_s}, **build_theory_block())


def test_unknown_training_prior_is_rejected(options, tmp_path):
    replace(train_linear_ensemble(), training_metadata={"guessed": ["bias"], "unlike": ["bias"]}).save(
        tmp_path / "flows.npz"
    )
    options = options | {"flows": str(tmp_path / "flows.npz")}
    assert np.isfinite(compute_loglike(build_model(options, COSMOLOGY), {}))
    with pytest.raises(InputError, match="can't be divided out"):
        build_model(options, COSMOLOGY | {"bias": 2.0})


def test_likelihoods_do_not_import_unneeded_modules(options):
    script = f"""
import sys
from heft_likelihoods import AngularSpectra, HEFT, load_likelihood
assert not [name for name in sys.modules if name.startswith("heft_likelihoods.sbi")]
load_likelihood({{"likelihood": {{"heft_likelihoods.FlowPosterior": {options}}}, "params": {COSMOLOGY}}}).loglike({{}})
assert not {{"flowjax", "equinox", "optuna", "heft_likelihoods.simulation"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unused_parameter_is_rejected(options):
    with pytest.raises(InputError, match=r"params\.Omega_cdm: neither the flows"):
        build_model(options, COSMOLOGY | {"Omega_cdm": WIDE_PRIOR})


def test_class_receives_flow_parameters(options):
    pytest.importorskip("classy")
    params = {"h": 0.68, "omega_b": 0.0224, "omega_cdm": {"prior": {"min": 0.1, "max": 0.14}}, "A_s": 2.1e-9}
    model = build_model(options, params | {"sigma8": None}, theory={"classy": {"extra_args": {"non_linear": "none"}}})
    for omega_cdm in 0.118, 0.124:
        actual, (sigma8,) = model.loglike([omega_cdm])
        point = {"omegam": (0.0224 + omega_cdm) / 0.68**2, "h": 0.68, "sigma8": sigma8}
        assert actual == pytest.approx(compute_loglike(build_model(options, point), {}), abs=1e-3)


def test_class_without_unclaimed_parameters_needs_input_params(options):
    pytest.importorskip("classy")
    with pytest.raises(InputError, match="List them under its `input_params`"):
        build_model(options, COSMOLOGY, theory={"classy": None})
    model = build_model(options, COSMOLOGY, theory={"classy": {"input_params": list(COSMOLOGY)}})
    assert set(model.theory["classy"].input_params) == set(COSMOLOGY)
