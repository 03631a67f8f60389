"""An extension's parameters act on the prediction as declared, or the run is rejected."""

from dataclasses import dataclass

import cobaya
import jax.numpy as jnp
import numpy as np
import pytest
from cli_support import run_heft, write_run
from cobaya.likelihood import Likelihood
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, build_survey_run

import yaml
from heft_likelihoods import Dataset, InputError, LikelihoodTerm, ParameterSpec, PowerModifier, load_likelihood
from heft_likelihoods.data.dataset import RedshiftPrior, Tracer
from heft_likelihoods.data.sacc.writer import write_sacc
from heft_likelihoods.likelihood.config import LikelihoodOptions, select_spectra
from heft_likelihoods.likelihood.nuisances import build_default_params, collect_nuisances
from heft_likelihoods.projection.data_vector import build_data_vector_model
from heft_likelihoods.statistics.band_powers import BandPowers
from heft_likelihoods.statistics.base import Statistic, StatisticKey
from heft_likelihoods.tracers.kinds import build_tracer_model
from heft_likelihoods.tracers.lensing import CmbLensing, Magnification

AMPLITUDE = ParameterSpec("amplitude", prior={"min": 0.0, "max": 4.0}, linearity="first_order")
OFFSET = ParameterSpec("offset", scope="pair", linearity="exact", marginal_scale=1.0)
CUSTOM_MAP = {"kind": "custom", "noise": 1e-9}
BASE_OPTIONS = {"baryons": "none", "every_spectrum": True}


class ScaledLensing(CmbLensing):
    parameters = (AMPLITUDE,)

    def compute_kernel(self, context):
        return context.get_values(AMPLITUDE) * super().compute_kernel(context)


class ShadowingBias(CmbLensing):
    parameters = (ParameterSpec("b", neutral=1.0),)


class ExactAmplitude(CmbLensing):
    parameters = (ParameterSpec("amplitude", linearity="exact"),)


class NonLinearTemplate(CmbLensing):
    parameters = (ParameterSpec("amplitude"),)
    is_template = True


class SharedFirstOrder(CmbLensing):
    parameters = (ParameterSpec("amplitude", scope="shared", linearity="first_order"),)


class NeedsArgument(CmbLensing):
    def __init__(self, argument):
        self.argument = argument


class Rescaling(PowerModifier):
    parameters = (ParameterSpec("factor", neutral=1.0, scope="global"), ParameterSpec("tilt", scope="global"))

    def modify_power(self, power, k, power_spectra, nuisances):
        return power * nuisances["factor"] * k ** nuisances["tilt"]


class TracerRescaling(Rescaling):
    parameters = (ParameterSpec("factor", neutral=1.0),)


class BiasRescaling(Rescaling):
    basis_pair = ("delta", "m")


@dataclass(frozen=True, eq=False)
class OffsetVariance(Statistic):
    name = "variance"
    coordinate_name = "index"
    parameters = (OFFSET,)
    coordinate, multipoles, matrix = np.ones(1), np.array([10.0, 20.0]), np.ones((1, 2))

    tracers: tuple[str, str]

    def select_points(self, mask):
        return self

    def compute_templates(self):
        return {OFFSET: np.ones(1)}


class SourceLensing(Magnification):
    parameters, switch = (), None

    def compute_amplitude(self, nuisances, tracer_count):
        return 2.0


class PoissonTerm(LikelihoodTerm):
    def compute_loglike(self, state, params):
        return 100 * jnp.log(params["rate"]) - params["rate"]


class PoissonCounts(Likelihood):
    params = {"rate": {"prior": {"min": 1, "max": 1000}, "ref": 80}}  # noqa: RUF012
    term = PoissonTerm()

    def logp(self, rate, **params):
        return 100 * np.log(rate) - rate


def get_import_paths(*classes):
    return [f"{__name__}.{extension.__name__}" for extension in classes]


def build_custom_run(term, params=(), **options):
    tracers = {"T": {"terms": get_import_paths(term)}}
    return build_survey_run({"T": CUSTOM_MAP}, params, "Halofit", tracers=tracers, **BASE_OPTIONS | options)


def test_parameter_named_as_a_built_in_is_rejected():
    tracers = {"g": {"bias": "linear"}, "T": {"terms": get_import_paths(ShadowingBias)}}
    run = build_survey_run({"g": LENS, "T": CUSTOM_MAP}, {"b_T": 1.0}, "Halofit", tracers=tracers)
    with pytest.raises(InputError, match="ShadowingBias: the parameter name 'b' is already in use"):
        load_likelihood(run)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        (ExactAmplitude, "requires `is_template`"),
        (NonLinearTemplate, "must have scope='tracer' and linearity='exact'"),
        (SharedFirstOrder, "can't be marginalised"),
        (NeedsArgument, "can't be instantiated"),
    ],
)
def test_unsupported_term_is_rejected(term, message):
    options = LikelihoodOptions(tracers={"T": {"terms": get_import_paths(term)}}, every_spectrum=True)
    with pytest.raises(InputError, match=message):
        collect_nuisances(select_spectra(options, {"T": "custom"}, [StatisticKey("cl", ("T", "T"))], "data"))


@pytest.mark.parametrize(
    ("modifier", "message"), [(TracerRescaling, "must have scope='global'"), (BiasRescaling, "the theory has m, cb")]
)
def test_unsupported_modifier_is_rejected(modifier, message):
    run = build_survey_run({"kappa": KAPPA}, (), "Halofit", power_modifiers=get_import_paths(modifier), **BASE_OPTIONS)
    with pytest.raises(InputError, match=message):
        load_likelihood(run)


def test_omitted_parameter_of_a_modifier_is_neutral():
    modifiers = get_import_paths(Rescaling)
    run = build_survey_run({"kappa": KAPPA}, {"factor": 1.0}, "Halofit", power_modifiers=modifiers, **BASE_OPTIONS)
    likelihood = load_likelihood(run)
    assert_allclose(likelihood.predict({"factor": 3.0}), 3 * likelihood.predict({}), rtol=1e-12)


def test_marginalise_replaces_the_default_prior():
    options = LikelihoodOptions(
        tracers={"T": {"terms": get_import_paths(ScaledLensing)}},
        marginalise={"amplitude_T": {"loc": 1.0, "scale": 0.01}},
        **BASE_OPTIONS,
    )
    selection = select_spectra(options, {"T": "custom"}, [StatisticKey("cl", ("T", "T"))], "data")
    assert build_default_params(options, selection) == {}


def test_templates_of_a_statistic_apply_without_clustering():
    ell = np.array([10.0, 20.0])
    spectra = [BandPowers(("kappa", "kappa"), ell, ell, np.eye(2)), OffsetVariance(("kappa", "kappa"))]
    options, keys = LikelihoodOptions(**BASE_OPTIONS), [spectrum.key for spectrum in spectra]
    names = collect_nuisances(select_spectra(options, {"kappa": "cmb_lensing"}, keys, "data", set(map(type, spectra))))
    assert "offset_kappa" in names and "sn_kappa" not in names
    model = build_data_vector_model({"kappa": build_tracer_model("cmb_lensing")}, spectra)
    assert model.templates[:, 1:].tolist() == [[0], [0], [1]]


@pytest.mark.slow
def test_custom_tracer_uses_its_stored_shift_prior(tmp_path):
    z, ell = np.linspace(0.1, 1.5, 30), np.array([100.0, 200.0])
    tracers = {"T": Tracer("custom", z, np.exp(-(((z - 0.8) / 0.2) ** 2)))}
    prior = RedshiftPrior("dz", ("T",), np.zeros(1), np.array([[0.01]]))
    spectra = (BandPowers(("T", "T"), ell, ell, np.eye(2)),)
    write_sacc(Dataset("mock", tracers, spectra, np.zeros(2), 1e-18 * np.eye(2), (prior,)), tmp_path / "data.sacc")
    run = build_custom_run(SourceLensing, data=str(tmp_path / "data.sacc"))
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["tracers"]["T"]["kind"] = "custom"
    likelihood = load_likelihood(run)
    assert (likelihood.predict({"dz_T": 0.01}) > 1.01 * likelihood.predict({})).all()


@pytest.mark.slow
def test_fit_reports_a_non_gaussian_term_with_its_own_parameter(tmp_path):
    run = build_survey_run({"kappa": KAPPA}, (), "Halofit", **BASE_OPTIONS)
    (name,) = get_import_paths(PoissonCounts)
    run["likelihood"][name] = None
    run_heft("fit", write_run(tmp_path / "run.yaml", run), "-o", tmp_path / "fit.yaml")
    summary = yaml.safe_load((tmp_path / "fit.yaml").read_text())
    assert summary["params"]["rate"] == pytest.approx(100, abs=0.2)
    assert summary["errors"]["rate"] == pytest.approx(10, rel=0.01)
    assert summary["other_likelihoods"] == {name: pytest.approx(200 - 200 * np.log(100), abs=1e-3)}


@pytest.mark.slow
def test_transport_samples_a_non_gaussian_term():
    run = build_survey_run({"kappa": KAPPA}, (), "Halofit", **BASE_OPTIONS)
    run["likelihood"] |= dict.fromkeys(get_import_paths(PoissonCounts))
    _, sampler = cobaya.run(run | {"sampler": {"heft_likelihoods.Transport": {"seed": 1}}})
    rate = sampler.samples()["rate"]
    assert rate.mean() == pytest.approx(101, abs=1.5)  # a gamma distribution of shape 101
    assert rate.std() == pytest.approx(np.sqrt(101), rel=0.1)


@pytest.mark.slow
def test_amplitude_that_is_neutral_at_zero_has_the_cuts_and_exact_spectra_of_the_built_in_term():
    options = {"bands": (2, 2000, 8), "projection": "exact", "mock": "limber", "extrapolate": False}
    run = build_custom_run(ScaledLensing, {"amplitude_T": 1.0}, **options)
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["tracers"]["T"]["kmax"] = 0.2
    tracers = {"T": {"kmax": 0.2}}
    built_in_run = build_survey_run(
        {"T": KAPPA | {"noise": CUSTOM_MAP["noise"]}}, (), "Halofit", tracers=tracers, **BASE_OPTIONS | options
    )
    expected = load_likelihood(built_in_run).predict({})
    assert len(expected) < 8
    assert_allclose(load_likelihood(run).predict({}), expected, rtol=1e-10)


@pytest.mark.slow
def test_sampled_amplitude_that_is_neutral_at_zero_has_an_exact_projection():
    run = build_custom_run(
        ScaledLensing, {"amplitude_T": {"prior": {"min": -2, "max": 2}, "ref": 1.0}}, bands=(2, 100, 5), mock="limber"
    )
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["projection"] = "exact"
    (component,) = load_likelihood(run).model.likelihood.values()
    assert component.term.data_vector_model.transition_ell > 5
