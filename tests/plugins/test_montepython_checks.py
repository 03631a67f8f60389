"""Each .param setting takes effect or is rejected, and chains resume only with unchanged inputs."""

import hashlib
import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from cli_support import run_failing_command, run_heft, write_run
from cobaya.yaml import yaml_load_file
from fake_montepython import evaluate_point, start_export
from runs import build_uniform_param

from heft_likelihoods import InputError
from heft_likelihoods.plugins.run import open_model

STORED_FILES = Path(__file__).parents[1] / "fixtures" / "stored_files"
LIKELIHOOD = "heft_likelihoods.AngularSpectra"
EXPORT_ARGUMENTS = ("montepython", "run.yaml", "--install", "tree", "--name", "example", "--no-fit", "--force")
USER_S8 = {"S8": {"derived": "lambda sigma8, omegam: sigma8 * (omegam / 0.3)**0.25"}, "sigma8": None, "omegam": None}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A copy of the stored mock data and emulator, with an empty MontePython tree."""
    monkeypatch.chdir(shutil.copytree(STORED_FILES, tmp_path / "work"))
    Path("tree/likelihoods").mkdir(parents=True)
    Path("tree/MontePython.py").touch()


def export_run(run):
    """Export `run` as `example`, and return the text of its .param file."""
    write_run(Path("run.yaml"), run)
    run_heft(*EXPORT_ARGUMENTS)
    return Path("example.param").read_text()


def start_example(param_text):
    return start_export(Path("tree/likelihoods/example").resolve(), param_text, Path("chains"))


def read_shear_run():
    run = yaml_load_file("shear_mcmc.yaml")
    run["params"] |= {"bk2_matter": 0.0, "R_matter": 2.0}
    return {block: run[block] for block in ("theory", "likelihood", "params")}


def build_class_run(**params):
    """Return the stored shear run on CLASS's linear spectra, with massless neutrinos."""
    pytest.importorskip("classy")
    run = read_shear_run()
    run["theory"] = {
        "classy": {"extra_args": {"non_linear": "none"}},
        "heft_likelihoods.Boltzmann": {"nonlinear": False},
    }
    run["likelihood"][LIKELIHOOD]["allow_poor_fit"] = True
    run["params"] = {"omega_b": 0.0224, "n_s": 0.96, "H0": build_uniform_param(60, 75, 67), "A_s": 2.1e-9} | params
    run["params"] |= {"A_IA": build_uniform_param(-3, 3, 0.5), "eta_IA": 0.0, "bk2_matter": 0.0, "R_matter": 2.0}
    return run


def run_class(data, **conversions):
    """Run CLASS as MontePython does. `conversions` are its rewrites of the arguments; None deletes one."""
    from classy import Class

    for name in data.get_mcmc_parameters(["cosmo"]):
        data.cosmo_arguments[name] = data.mcmc_parameters[name]["current"] * data.mcmc_parameters[name]["scale"]
    data.cosmo_arguments = {
        name: value for name, value in (data.cosmo_arguments | conversions).items() if value is not None
    }
    cosmo = Class()
    cosmo.set(data.cosmo_arguments)
    cosmo.compute()
    return cosmo


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data.experiments = ['example', 'bao_boss_dr12']", "has bao_boss_dr12, but .* default cosmology.*Boltzmann"),
        ("data.experiments = ['bao_boss_dr12', 'example']", "has bao_boss_dr12, but .* default cosmology.*Boltzmann"),
        ("data.cosmo_arguments['m_ncdm'] = 0.3", "m_ncdm would be passed to CLASS"),
        ("data.parameters['sigma8'] = [0, None, None, 0, 1, 'derived']", "sigma8 has the role 'derived'"),
        ("data.parameters['sigma8'] = [0, None, None, 0, 1, 'derived_lkl']", "doesn't derive sigma8"),
        ("data.parameters['mnu'] = [0.3, None, None, 0, 1, 'nuisance']", "doesn't sample mnu"),
        ("data.parameters['m_s'] = [0.1, -1.0, 1, 0.1, 1, 'nuisance']", "doesn't sample m_s"),
        ("data.parameters['A_mod'] = [2, 0.3, 1.3, 0, 1, 'nuisance']", "A_mod ranges from 2 to 2, beyond"),
        ("data.example = type('Container', (), {})(); data.example.kmax = 0.2", r"example\.kmax would be ignored"),
    ],
)
def test_ignored_edit_under_emulated_theory_is_rejected(line, message):
    text = export_run(read_shear_run())
    with pytest.raises(InputError, match=message):
        start_example(text + line)
    assert not Path("chains").exists()


def test_option_in_data_file_is_rejected():
    text = export_run(read_shear_run())
    with Path("tree/likelihoods/example/example.data").open("a") as stream:
        stream.write("example.data = 'other.sacc'\n")
    with pytest.raises(InputError, match=r"example\.data would be ignored"):
        start_example(text)


def test_export_with_cobaya_likelihood_advises_boltzmann():
    run = read_shear_run()
    run["likelihood"]["external"] = "lambda A_IA: -A_IA**2"
    write_run(Path("run.yaml"), run)
    message = run_failing_command(Path.cwd(), *EXPORT_ARGUMENTS)
    assert "external can't be exported" in message
    assert "heft_likelihoods.Boltzmann with classy" in message


def test_fixed_parameter_likelihood_params_and_user_lambda_match_cobaya():
    run = read_shear_run()
    run["params"] |= USER_S8
    reference_model = open_model(run)
    run["likelihood"][LIKELIHOOD]["params"] = {"A_IA": run["params"].pop("A_IA")}
    text = export_run(run) + "data.parameters['A_mod'] = [7, None, None, 0, 0.1, 'nuisance']"
    likelihood, data = start_example(text)
    loglike, derived = reference_model.loglike({"A_mod": 0.7, "A_IA": 1.5})
    assert evaluate_point(likelihood, data, {"A_IA": 1.5}) == pytest.approx(loglike, rel=1e-5)
    actual = data.derived_lkl
    assert actual["S8"] == pytest.approx(actual["sigma8"] * (actual["omegam"] / 0.3) ** 0.25)
    assert actual == pytest.approx(dict(zip(reference_model.parameterization.derived_params(), derived, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("changed_file", ["shear.sacc", "emulator.npz", "correction.npz"])
def test_chain_does_not_continue_on_changed_input(changed_file):
    text = export_run(yaml_load_file("debiased.yaml") if changed_file == "correction.npz" else read_shear_run())
    start_example(text)
    path, record = Path(changed_file).resolve(), Path("chains/heft_inputs.json").read_text()
    original = path.read_bytes()
    assert json.loads(record)[str(path)] == hashlib.sha256(original).hexdigest()
    if path.suffix == ".sacc":
        run_heft("predict", "run.yaml", "--noise", "-o", "other.sacc")
        Path("other.sacc").replace(path)
    else:
        with np.load(path) as archive:
            arrays = dict(archive)
        key = "excess" if "excess" in arrays else "sound_horizon"
        np.savez(path, **arrays | {key: arrays[key] + 1e-12})
    with pytest.raises(InputError, match=f"{changed_file} has changed since chains was started"):
        start_example(text)
    assert Path("chains/heft_inputs.json").read_text() == record

    path.write_bytes(original)
    start_example(text)


def test_chain_continues_on_moved_input():
    text = export_run(read_shear_run())
    start_example(text)
    Path("shear.sacc").rename("moved.sacc")
    Path("shear.sacc").symlink_to("moved.sacc")
    assert start_example(text)[0].nuisances == ["A_mod", "A_IA"]


@pytest.mark.parametrize("name", ["omega_m", "Omega_Lambda", "Omega_L", "f_cdi", "beta"])
def test_export_of_rewritten_parameter_is_rejected(name):
    write_run(Path("run.yaml"), build_class_run(**{name: build_uniform_param(0.1, 0.8, 0.14)}))
    assert f"{name} can't be a 'cosmo' parameter: MontePython" in run_failing_command(Path.cwd(), *EXPORT_ARGUMENTS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("data.parameters['omega_m'] = [0.14, 0.1, 0.2, 0.01, 1, 'cosmo']", "omega_m .* MontePython drops it"),
        ("data.parameters['m_s'] = [0.1, None, None, 0, 1, 'nuisance']", "doesn't sample m_s"),
        ("data.parameters['n_s'] = [1, None, None, 0, 1, 'nuisance']", "doesn't sample n_s"),
        ("del data.cosmo_arguments['n_s']", "The run fixes n_s, but data.cosmo_arguments has n_s=None"),
    ],
)
def test_ignored_edit_under_class_is_rejected(line, message):
    text = export_run(build_class_run(omega_cdm=0.12))
    with pytest.raises(InputError, match=message):
        start_example(f"{text}data.experiments = ['bao_boss_dr12', 'example']\n{line}")


def test_class_receives_converted_parameter_or_step_is_rejected():
    user_s8 = {"derived": "lambda sigma8, Omega_m: sigma8 * (Omega_m / 0.3)**0.25"}
    text = export_run(build_class_run(Omega_m=build_uniform_param(0.25, 0.4, 0.32), sigma8=None, S8=user_s8))
    likelihood, data = start_example(text)
    omega_b_fraction = 0.0224 / 0.67**2
    cosmo = run_class(data, Omega_m=None, Omega_cdm=0.32 - omega_b_fraction)
    assert likelihood.loglkl(cosmo, data) > data.boundary_loglike
    assert data.derived_lkl["S8"] == pytest.approx(cosmo.sigma8() * (0.32 / 0.3) ** 0.25)

    # With the customary scale of 0.01 on omega_b, MontePython subtracts a hundredth of the baryons.
    cosmo = run_class(data, Omega_m=None, Omega_cdm=0.32 - 0.01 * omega_b_fraction)
    with pytest.raises(InputError, match=r"converted Omega_m=0\.32 to a cosmology with Omega_m=0\.369"):
        likelihood.loglkl(cosmo, data)

    # An added parameter whose conversion overwrites a sampled one.
    data.cosmo_arguments["H0"] = 70.0
    with pytest.raises(InputError, match=r"replaced H0=67 by 70\.0"):
        likelihood.loglkl(cosmo, data)


def test_lambdas_follow_class_beside_other_experiments():
    run = build_class_run(omega_cdm=0.12, tilt={"derived": "lambda n_s: n_s - 1"})
    text = export_run(run) + "data.experiments = ['example', 'Planck_highl_TT']\n"
    text += "data.parameters['n_s'] = [0.98, 0.9, 1.0, 0.01, 1, 'cosmo']\n"
    text += "data.parameters['A_planck'] = [1, None, None, 0, 1, 'nuisance']\n"
    likelihood, data = start_example(text)
    actual = likelihood.loglkl(run_class(data), data)
    assert data.derived_lkl["tilt"] == pytest.approx(-0.02)
    run["params"]["n_s"] = 0.98
    assert actual == pytest.approx(open_model(run).loglike({"H0": 67, "A_IA": 0.5})[0], rel=1e-5)


def test_emulator_path_under_class_starts_from_export_directory(tmp_path):
    run = build_class_run(omega_cdm=0.12, H0=build_uniform_param(65, 69, 67), m_ncdm=0.02)
    run["theory"]["classy"]["extra_args"] |= {"N_ncdm": 1, "deg_ncdm": 3, "N_ur": 0.00441}
    run["theory"]["heft_likelihoods.Boltzmann"]["emulator"] = "emulator.npz"
    text, directory = export_run(run), Path("tree/likelihoods/example").resolve()
    with chdir(tmp_path):
        start_export(directory, text, Path("chains"))
    assert str(Path("emulator.npz").resolve()) in json.loads((tmp_path / "chains/heft_inputs.json").read_text())
