"""Every parameter of a run is sampled, fixed or marginalised as written, or the run is rejected."""

import logging
import subprocess
import sys
from typing import ClassVar

import cobaya
import numpy as np
import pytest
from cli_support import TRUE_BIAS, TRUE_COSMOLOGY, build_file_run, build_mock_dataset, write_run
from cobaya.doc import doc_script
from cobaya.log import LoggedError
from numpy.testing import assert_allclose
from runs import (
    COSMOLOGY,
    KAPPA,
    LENS,
    NO_ASTROPHYSICS,
    SOURCE,
    build_desi_run,
    build_normal_param,
    build_survey_run,
    build_uniform_param,
)
from scipy import stats

import heft_likelihoods
from heft_likelihoods import InputError, Parameters, build_likelihood, load_emulator, load_likelihood
from heft_likelihoods.core.compilation import compile_function
from heft_likelihoods.plugins.run import open_model

LIKELIHOOD_NAME = "heft_likelihoods.AngularSpectra"


def build_galaxy_run(params=(), **options):
    return build_survey_run({"g": LENS, "kappa": KAPPA}, params, **options)


def build_shear_run(params=(), **options):
    return build_survey_run({"s": SOURCE}, params, "Halofit", **options)


def list_sampled_names(run):
    return set(open_model(run).parameterization.sampled_params())


def test_likelihood_level_params_equal_top_level_params():
    overrides = {"b1_g": build_uniform_param(0, 3, 1.0), "smag_g": build_normal_param(1.0, 0.1), "dz_g": 0.01}
    top_level, nested = load_likelihood(build_galaxy_run(overrides)), build_galaxy_run()
    nested["likelihood"][LIKELIHOOD_NAME]["params"] = overrides
    nested = load_likelihood(nested)
    assert nested.reference == top_level.reference == {"b1_g": 1.0, "smag_g": 1.0, "b2_g": 0.0, "bs_g": 0.0}
    point = {"b2_g": 0.5, "bs_g": -0.5}
    assert nested.loglike(point) == pytest.approx(top_level.loglike(point), rel=1e-9)
    assert nested.loglike(point) < nested.loglike({}) - 0.01


@pytest.mark.parametrize("overrides", [None, {}])
def test_empty_likelihood_level_params_keep_defaults(overrides):
    run = build_galaxy_run()
    run["likelihood"][LIKELIHOOD_NAME]["params"] = overrides
    assert list_sampled_names(run) == {"b1_g", "b2_g", "bs_g", "smag_g"}


@pytest.mark.parametrize(("name", "message"), [("smg_g", "Did you mean 'smag_g'"), ("mnu", "top-level `params`")])
def test_likelihood_level_params_reject_other_names(name, message):
    run = build_galaxy_run()
    run["likelihood"][LIKELIHOOD_NAME]["params"] = {name: 0.1}
    with pytest.raises(InputError, match=message):
        open_model(run)


def test_subclass_params_merge_with_defaults():
    class CalibratedSpectra(heft_likelihoods.AngularSpectra):
        params: ClassVar = {"b2_g": 0.7, "dz_g": 0.01}

    run = build_galaxy_run()
    run["likelihood"] = {"calibrated": run["likelihood"][LIKELIHOOD_NAME] | {"external": CalibratedSpectra}}
    likelihood = load_likelihood(run)
    assert set(likelihood.names) == {"b1_g", "bs_g", "smag_g"}
    assert likelihood.parameters.fixed == COSMOLOGY | CalibratedSpectra.params


def test_only_explicit_ref_survives_prior_override(tmp_path):
    params = {
        "b2_g": build_uniform_param(-2, 4, {"dist": "norm", "loc": 0, "scale": 0.1}),
        "smag_g": build_normal_param(1.0, 0.1),
    }
    run = build_galaxy_run(params) | {"sampler": {"evaluate": None}, "output": str(tmp_path / "chain")}
    _, sampler = cobaya.run(run, test=True)
    for model in sampler.model, open_model(tmp_path / "chain.updated.yaml"):
        truth = model.likelihood[LIKELIHOOD_NAME].built.fiducial.params
        assert (truth["b2_g"], truth["smag_g"]) == (0.0, 1.0)


@pytest.mark.parametrize("name", ["dz_g", "bk2_g", "wa", "mnu"])
def test_input_written_as_derived_is_rejected(name):
    with pytest.raises(InputError, match=rf"params\.{name} is `derived`.*Write `value`"):
        open_model(build_galaxy_run({name: {"derived": "lambda b1_g: 0.01 * b1_g"}}))


def test_contradictory_fiducial_values_are_rejected():
    with pytest.raises(InputError, match=r"fiducial: sigma8 = 0\.7 gives As = .* another entry gives 2e-09"):
        open_model(build_galaxy_run(fiducial={"As": 2e-9, "sigma8": 0.7}))
    model = open_model(build_galaxy_run(fiducial={"omch2": 0.11, "omegam": 0.296}))
    assert model.likelihood[LIKELIHOOD_NAME].built.fiducial.cosmology.omch2 == 0.11


def test_nuisance_bypassing_likelihood_is_rejected():
    with pytest.raises(InputError, match=r"params\.dz_g doesn't reach the likelihood"):
        open_model(build_galaxy_run({"dz_g": {"value": 0.02, "drop": True}}))
    with pytest.raises(InputError, match="b2_g"):
        open_model(build_galaxy_run(input_params=["b1_g"]))


def test_log_lists_every_nuisance(caplog):
    run = build_survey_run({"g": LENS, "s": SOURCE}, {"b2_g": 0.2}, marginalise={"m_s": {"scale": 0.01}})
    with caplog.at_level(logging.INFO):
        open_model(run)
    (table,) = (message for message in caplog.messages if "Nuisances" in message)
    lines = dict(line.strip().split(":") for line in table.splitlines()[1:])
    names = {treatment: {entry.split()[0] for entry in line.split(",")} for treatment, line in lines.items()}
    assert names == {
        "sampled": {"b1_g", "bs_g", "smag_g", "A_IA", "eta_IA", "bk2_matter", "R_matter"},
        "fixed": {"b2_g"},
        "marginalised exactly": {"sn_g", "bk2_g", "bk2x_g"},
        "marginalised to first order": {"m_s"},
        "fixed by default": {"dz_g", "wz_g", "dz_s", "wz_s", "fNL", "A_mod"},
    }


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"spectra": [{"tracers": ["g", "g"]}]}, "`spectra` at its top level.*Indent it"),
        ({"marginalise": {"dz_g": {"scale": 0.01}}}, "`marginalise` at its top level"),
        ({"mnu": 0.3}, "`mnu` at its top level.*under `params`"),
        ({"smag_g": 1.0}, "`smag_g` at its top level"),
        ({"bao.desi_dr2": None}, r"`bao\.desi_dr2` at its top level"),
        ({"priors": {}}, "Did you mean `prior`"),
        ({"likelihoods": {}}, "Did you mean `likelihood`"),
    ],
)
def test_misplaced_top_level_entry_is_rejected(entry, message):
    with pytest.raises(InputError, match=message):
        open_model(build_galaxy_run() | entry)


@pytest.mark.parametrize("program", [["/bin/cobaya-run"], ["/lib/cobaya/__main__.py"]])
def test_cobaya_run_rejects_misplaced_entry(tmp_path, monkeypatch, program):
    run = build_galaxy_run() | {"sampler": {"evaluate": None}, "marginalise": {"dz_g": {"scale": 0.01}}}
    path = write_run(tmp_path / "run.yaml", run | {"output": None})
    monkeypatch.setattr(sys, "argv", [*program, str(path), "--force"])
    with pytest.raises(LoggedError, match="`marginalise` at its top level"):
        cobaya.run(path)


def test_top_level_yaml_anchors_are_allowed():
    assert list_sampled_names(build_shear_run(NO_ASTROPHYSICS) | {"shift_prior": {"scale": 0.01}}) == set()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"omch2": "0,12"}, r"params\.omch2: '0,12' is text"),
        ({"H0": "67.4"}, r"params\.H0: '67\.4' is text"),
        ({"As": "2.1D-09"}, r"params\.As: '2\.1D-09' is text"),
        ({"H0": {"prior": {"min": "60", "max": 75}}}, r"params\.H0\.prior: '60' is text"),
        ({"H0": {"prior": {"min": 60, "max": 75}, "ref": "67,4"}}, r"params\.H0\.ref: '67,4' is text"),
        ({"H0": {"prior": {"min": 60, "max": 75}, "value": 67}}, "both a prior and a value"),
        ({"mnu": False}, r"params\.mnu: expected a number"),
        ({"As": "lambda ns: 1e-10 * np.exp(logA)"}, r"params\.As: 'logA' in"),
        ({"As": "lamda ns: 2e-9"}, r"params\.As: .* is not a number or a function"),
        ({"As": "lambda ns: 2e-9 * np.epx(ns)"}, r"params\.As: .*epx"),
        ({"S8": {"derived": "lambda sigma8: sigma8 * omegam"}}, r"params\.S8: 'omegam' in"),
        ({"sigma_8": {"latex": "s"}}, "Did you mean 'sigma8'"),
    ],
)
def test_invalid_definition_error_names_parameter(params, message):
    with pytest.raises(InputError, match=message):
        open_model(build_galaxy_run(params))


def test_derived_function_overrides_built_in_name():
    params = NO_ASTROPHYSICS | {"ns": build_uniform_param(0.9, 1.0, 0.96), "sigma8": None}
    params |= {"S8": {"derived": "lambda sigma8, omegam: sigma8 * (omegam / 0.3)**0.25"}}
    params |= {"h": {"derived": "lambda H0: H0 / 70"}, "twice": {"derived": "lambda S8, h: 2 * S8 * h"}}
    likelihood = load_likelihood(build_shear_run(params))
    actual = compile_function(likelihood.posterior.compute_derived, call_count="few")(np.array([0.95]))
    expected = likelihood.model.logposterior({"ns": 0.95}, as_dict=True)["derived"]
    assert actual["h"] == pytest.approx(67 / 70)
    assert {name: float(value) for name, value in actual.items()} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "params",
    [
        {"m_ncdm": {"value": 0.06, "renames": "mnu"}},
        {"m_ncdm": build_uniform_param(0, 0.1, 0.02)},
        {"m_ncdm": 0.06, "N_ncdm": 1},
    ],
)
def test_mass_per_species_requires_three_species(params):
    with pytest.raises(InputError, match="Give their total mass as mnu"):
        open_model(build_galaxy_run({"mnu": None} | params))


def test_fiducial_and_emulator_reject_mass_per_species():
    with pytest.raises(InputError, match="total mass as mnu"):
        open_model(build_galaxy_run(fiducial={"m_ncdm": 0.06}))
    cosmology = {name: value for name, value in COSMOLOGY.items() if name != "mnu"}
    with pytest.raises(InputError, match="total mass as mnu"):
        load_emulator().basis_spectra(cosmology | {"m_ncdm": 0.06}, [0.5], [0.1])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"omk": build_uniform_param(-0.1, 0.1, 0.0)}, "omk varies.*curvature"),
        ({"nnu": 4.0}, "nnu = 4.*N_eff"),
        ({"Neff": 4.0}, "= 4.*N_eff"),
        ({"N_ur": build_uniform_param(1, 3, 2)}, "N_ur varies.*N_eff"),
        ({"w": {"value": -0.8, "drop": True}}, r"params\.w doesn't reach HEFT"),
    ],
)
def test_cosmological_parameter_unused_by_theory_is_rejected(params, message):
    run = build_galaxy_run(params)
    run["likelihood"]["one"] = None
    with pytest.raises(InputError, match=message):
        open_model(run)


def test_aliased_boltzmann_code_with_heft_is_rejected():
    run = build_galaxy_run()
    run["theory"]["solver"] = {"class": "camb"}
    with pytest.raises(InputError, match="would ignore solver"):
        open_model(run)


def test_mock_uses_theory_input_over_dropped_parameter():
    # This omegam excludes the neutrinos, so it differs from the theory's.
    omch2 = "lambda omegam, H0, ombh2: omegam * (H0 / 100)**2 - ombh2"
    params = NO_ASTROPHYSICS | {
        "mnu": 0.3,
        "omegam": build_uniform_param(0.2, 0.4, 0.3) | {"drop": True},
        "omch2": omch2,
    }
    likelihood = load_likelihood(build_shear_run(params, fiducial={"omegam": 0.32}))
    assert likelihood.loglike({"omegam": 0.32}) == pytest.approx(0, abs=1e-6)


def test_bias_table_requires_explicit_bias_model(tmp_path):
    np.savetxt(table := tmp_path / "bias.txt", [[0, 1], [3, 3]])
    with pytest.raises(InputError, match="Add `bias: linear`"):
        open_model(build_galaxy_run(tracers={"g": {"bz": str(table)}}))
    linear_bias_run = build_galaxy_run(tracers={"g": {"bz": str(table), "bias": "linear"}})
    assert list_sampled_names(linear_bias_run) == {"b_g", "smag_g"}
    assert list_sampled_names(build_galaxy_run({"b_g": 1.0}, tracers={"g": {"bz": str(table)}})) == {"smag_g"}


def test_bias_table_column_is_selected_by_name(tmp_path):
    (table := tmp_path / "bias.csv").write_text("z,b_red,b_blue\n0,2,1\n3,4,1.5\n")
    tracers = {"g": {"bias": "linear", "bz": {"file": str(table), "column": "b_blue"}}}
    (likelihood,) = open_model(build_galaxy_run(tracers=tracers)).likelihood.values()
    assert_allclose(likelihood.term.data_vector_model.tracers[0].bias_table, [[0, 3], [1, 1.5]])


@pytest.mark.parametrize(
    ("params", "options", "expected"),
    [
        ({}, {"baryons": "amod"}, {"A_mod", "A_IA", "eta_IA"}),
        ({"A_mod": 0.9}, {"baryons": "amod", "alignments": "none"}, set()),
        ({"A_mod": 0.9}, {"baryons": "counterterm", "alignments": "none"}, {"bk2_matter", "R_matter"}),
        ({"A_mod": 0.9, "bk2_matter": 0.1, "R_matter": 2}, {}, {"A_IA", "eta_IA"}),
        ({"A_IA_s": build_uniform_param(0, 1, 0.5), "A_IA": 0}, {"baryons": "none"}, {"A_IA_s", "eta_IA"}),
    ],
)
def test_baryon_and_alignment_options_select_parameters(params, options, expected):
    assert list_sampled_names(build_shear_run(params, **options)) == expected


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({"A_mod": 0.9}, {}, "Add `baryons: amod`"),
        ({"A_mod": 0.9}, {"baryons": "none"}, "`baryons: none`"),
        ({"R_matter": 1.0}, {"baryons": "amod"}, "no effect without bk2_matter"),
        ({"A_IA_s": 0.5}, {}, "add `A_IA: 0`"),
        ({"A_IA": 0.5}, {"alignments": "none"}, "`alignments: none`"),
        ({"bk2_matter": 2, "R_matter": 0.3}, {}, r"bk2_matter <= R_matter\^2"),
        ({}, {"fiducial": {"bk2_matter": 2, "R_matter": 0.3}}, "fiducial: .*bk2_matter"),
    ],
)
def test_contradictory_astrophysics_is_rejected(params, options, message):
    with pytest.raises(InputError, match=message):
        open_model(build_shear_run(params, **options))


def test_instances_with_different_baryon_models_are_rejected():
    run = build_shear_run(baryons="amod")
    other_options = build_survey_run({"deep": SOURCE}, baryons="counterterm")["likelihood"][LIKELIHOOD_NAME]
    run["likelihood"]["deep"] = other_options | {"class": LIKELIHOOD_NAME}
    with pytest.raises(InputError, match="also samples bk2_matter"):
        open_model(run)


def test_removing_default_marginalisation_is_rejected():
    with pytest.raises(InputError, match="add `bk2_g: 0` under `params`"):
        open_model(build_galaxy_run(marginalise={"bk2_g": None}))


@pytest.mark.slow
def test_unphysical_nuisances_are_rejected_by_every_interface():
    likelihood = load_likelihood(build_shear_run({"wz_s": 1, "m_s": 0, "A_mod": 1}, baryons="counterterm"))
    unphysical_point = {"bk2_matter": 2.0, "R_matter": 0.3}
    assert likelihood.model.loglike(likelihood.reference | unphysical_point)[0] == -np.inf
    assert np.isfinite(likelihood.loglike({"bk2_matter": 2.0, "R_matter": 1.5}))
    for point in unphysical_point, {"wz_s": -1.0}, {"m_s": -2.0}, {"A_mod": -0.5}:
        assert likelihood.loglike(point) == -np.inf
        with pytest.raises(InputError, match="must satisfy"):
            likelihood.predict(point)


def test_kmax_shortens_default_ranges_of_public_data(shared):
    def list_ell(**options):
        (likelihood,) = open_model(build_desi_run(shared, COSMOLOGY, **options)).likelihood.values()
        return {spectrum.tracers: spectrum.ell for spectrum in likelihood.term.data.spectra}

    tracers = {f"lrg{index}": {"kmax": 0.3} for index in range(1, 5)}
    ell = list_ell(tracers=tracers)
    assert len(ell) == 8
    # The first sample lies at about 1240 Mpc/h, so k = 0.3 h/Mpc is at ell = 370.
    assert ell["lrg1", "lrg1"][0] >= 79 and 200 < ell["lrg1", "lrg1"][-1] < 400
    assert max(values[-1] for values in ell.values()) <= 600
    with pytest.raises(InputError, match="kmax"):
        list_ell(tracers=tracers, spectra=[{"tracers": ["lrg1", "lrg1"], "ell": [79, 600]}])


@pytest.mark.parametrize("name", [name for name in heft_likelihoods.__all__ if name[0].isupper()])
def test_cobaya_doc_prints_each_component(name, capsys):
    if hasattr(getattr(heft_likelihoods, name), "get_defaults"):
        doc_script([f"heft_likelihoods.{name}", "--python"])
        assert f"'heft_likelihoods.{name}'" in capsys.readouterr().out


@pytest.mark.slow
def test_build_likelihood_matches_cobaya_component(tmp_path):
    from heft_likelihoods.data.sacc.writer import write_sacc

    write_sacc(build_mock_dataset(), path := tmp_path / "data.sacc")
    fixed = {name: value for name, value in (TRUE_COSMOLOGY | TRUE_BIAS).items() if name != "b1_g"}
    parameters = Parameters({"b1_g": stats.uniform(0, 3)}, {"b1_g": 1.0}, fixed)
    config = {"projection": "limber", "extrapolate": True}
    posterior = build_likelihood(config, build_mock_dataset(), load_emulator(), parameters).build_posterior()
    run = build_file_run(path, fixed | {"b1_g": build_uniform_param(0, 3, 1.0)})
    expected = load_likelihood(run).loglike({"b1_g": 1.1})
    actual = compile_function(posterior.log_density, call_count="few")(np.array([1.1]))
    assert_allclose(actual, expected - np.log(3), atol=1e-3)
    with pytest.raises(InputError, match="The model needs b1_g"):
        build_likelihood(config, build_mock_dataset(), load_emulator(), Parameters(fixed=fixed))


def test_build_likelihood_does_not_import_cobaya():
    script = "import sys; from heft_likelihoods import Parameters, build_likelihood; assert 'cobaya' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
