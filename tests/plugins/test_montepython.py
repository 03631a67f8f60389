"""The slow tests run the real MontePython, from the directory MONTEPYTHON_PATH. They work on a copy of its code."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import cobaya
import numpy as np
import pytest
from cli_support import run_failing_command, run_heft, write_run
from cobaya.input import update_info
from cobaya.yaml import yaml_dump, yaml_load_file
from fake_montepython import evaluate_point, parse_param_file, start_export
from getdist.chains import WeightedSamples
from numpy.testing import assert_allclose
from runs import KAPPA, LENS, build_normal_param, build_survey_run, build_uniform_param

from heft_likelihoods import InputError
from heft_likelihoods.chains.comparison import compute_estimates
from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.inference.cobaya_parameters import read_parameters
from heft_likelihoods.plugins.run import open_model

EXAMPLES = Path(__file__).parents[2] / "yaml"
PARAMS = {
    "As": build_uniform_param(1.5e-9, 2.8e-9, 2.1e-9),
    "omch2": build_uniform_param(0.1, 0.14, 0.12),
    "H0": "lambda omch2: 67 * 0.12 / omch2",
    "S8": {"latex": "S_8"},
}


def compute_cobaya_value(model, point):
    """Return Cobaya's log-likelihood, with the external priors and −χ²/2 of the normal ones."""
    priors = read_parameters(model).priors
    pulls = [(point[name] - pdf.mean()) / pdf.std() for name, pdf in priors.items() if pdf.dist.name == "norm"]
    result = model.logposterior(point)
    return sum(result.loglikes) + sum(result.logpriors[1:]) - np.sum(np.square(pulls)) / 2


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """A directory with a run, an empty MontePython tree, and the run exported into it."""
    directory = tmp_path_factory.mktemp("export")
    (directory / "tree/montepython/likelihoods/other").mkdir(parents=True)
    for name in "MontePython.py", "likelihoods/other/__init__.py":
        (directory / "tree/montepython" / name).touch()
    np.savetxt(directory / "noise #1.txt", [[0, 1e-7], [1000, 1e-7]])
    run = build_survey_run({"g": LENS, "kappa": KAPPA | {"noise": {"file": "noise #1.txt", "column": 1}}}, PARAMS)
    write_run(directory / "run.yaml", run | {"prior": {"tied": "lambda b2_g, b1_g: stats.norm.logpdf(b2_g, b1_g, 2)"}})
    with chdir(directory):
        run_heft("montepython", "run.yaml", "--install", "tree", "--name", "example", "--no-fit")
    return directory


def start_example(directory, text=None, checksum=None):
    text = text or (directory / "example.param").read_text()
    return start_export(directory / "tree/montepython/likelihoods/example", text, directory / "chains", checksum)


@pytest.mark.slow
def test_export_matches_cobaya_with_lambdas_and_priors(export_directory):
    run, data = start_example(export_directory)
    with chdir(export_directory):
        model = open_model("run.yaml")
    assert run.nuisances == list(model.parameterization.sampled_params())
    assert data.mcmc_parameters["As"]["scale"] == 1e-9
    assert -1 < data.mcmc_parameters["b1_g"]["initial"][1] < -1 + 1e-12

    point = {"As": 2.2e-9, "omch2": 0.115, "b1_g": 0.1, "b2_g": 0.4, "bs_g": 1.5, "smag_g": 0.6}
    assert evaluate_point(run, data, point) == pytest.approx(compute_cobaya_value(model, point), abs=1e-6)
    assert data.derived_lkl == pytest.approx(model.loglikes(point, as_dict=True)[1])
    assert data.derived_lkl["H0"] == pytest.approx(67 * 0.12 / 0.115)
    assert evaluate_point(run, data, point | {"b2_g": 6.0}) == data.boundary_loglike


def test_proposal_prefers_chain_to_covmat(export_directory, monkeypatch):
    def export_proposal():
        stdout = run_heft(
            "montepython", "proposed.yaml", "--install", "tree", "--name", "proposed", "--no-fit", "--force"
        )
        assert Path("proposed.covmat").read_text().startswith(f"# {', '.join(names)}\n")
        rows = parse_param_file(Path("proposed.param").read_text()).parameters
        return stdout, np.array([rows[name][0] * rows[name][4] for name in names]), np.loadtxt("proposed.covmat")

    monkeypatch.chdir(export_directory)
    run = yaml_load_file("run.yaml") | {"sampler": {"mcmc": {"covmat": "proposal.covmat"}}, "output": "sampled"}
    write_run(Path("proposed.yaml"), run)
    names = ["omch2", "As", "b1_g", "b2_g", "bs_g", "smag_g"]
    mean, sigma = np.array([[0.11, 2e-9, 1, -1, 0.5, 0.7], [0.002, 1e-10, 0.1, 0.3, 0.5, 0.2]])
    np.savetxt("proposal.covmat", np.diag([1, *sigma[::-1] ** 2]), header=" ".join(["other", *names[::-1]]))
    stdout, _, covariance = export_proposal()
    assert "comes from proposal.covmat" in stdout
    assert_allclose(covariance, np.diag(sigma**2))

    samples = mean + 0.5 * sigma * np.random.default_rng(0).standard_normal((3000, 6))
    np.savetxt(
        "sampled.1.txt", np.hstack([np.ones((3000, 2)), samples]), header=f"weight minuslogpost {' '.join(names)}"
    )
    Path("sampled.updated.yaml").write_text(yaml_dump(update_info(run)))
    stdout, initial_point, covariance = export_proposal()
    assert "comes from the chain sampled" in stdout
    assert_allclose(covariance / np.outer(sigma, sigma), np.eye(6) / 4, atol=0.03)
    assert (abs(initial_point - mean) < 0.4 * sigma).all()


def test_ignored_param_edits_are_rejected(export_directory):
    text = (export_directory / "example.param").read_text()
    with pytest.raises(InputError, match="new directory"):
        start_example(export_directory, checksum="of an older run")
    with pytest.raises(InputError, match=r"omch2 ranges from 0\.1 to 0\.15, beyond the run's prior"):
        start_example(export_directory, text.replace("0.1, 0.14,", "0.1, 0.15,"))
    with pytest.raises(InputError, match=r"tau_reio would be passed to CLASS.* heft_likelihoods\.Boltzmann"):
        start_example(export_directory, text + "data.parameters['tau_reio'] = [0.05, 0, 1, 0.01, 1, 'cosmo']")


@pytest.mark.parametrize(
    ("tree", "name", "cause"),
    [
        (".", "new", "not a MontePython tree"),
        ("tree", "other", "another likelihood"),
        ("tree", "example", "--force"),
        *(("tree", name, "Try heft_run") for name in ("my-run", "my_data", "class", "a", "../up")),
    ],
)
def test_invalid_export_arguments_are_rejected(export_directory, monkeypatch, tree, name, cause):
    monkeypatch.chdir(export_directory)
    assert cause in run_failing_command(export_directory, "montepython", "run.yaml", "--install", tree, "--name", name)


@pytest.fixture
def montepython(tmp_path, monkeypatch):
    """Change to a directory that has MontePython as `tree`, set up for the installed classy."""
    if not (source := os.environ.get("MONTEPYTHON_PATH")):
        pytest.skip("needs MONTEPYTHON_PATH")
    pytest.importorskip("classy")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(source, "montepython"), "tree/montepython")
    shutil.copy(Path(source, "VERSION"), "tree")
    for directory in "main", "include", "python/build":
        Path("class", directory).mkdir(parents=True)
    Path("class/main/class.c").touch()
    Path("class/include/common.h").write_text('#define _VERSION_ "v3.3.0"\n')
    Path("tree/default.conf").write_text(f"path['cosmo'] = {str(tmp_path / 'class')!r}\n")


EVALUATE_SCRIPT = """
import json, sys
sys.path.insert(0, "tree/montepython")
from initialise import initialise
import sampler
cosmo, data, _, _ = initialise("run --conf tree/default.conf -p heft_run.param -o point --silent")
values = []
for point in json.loads(sys.argv[1]):
    for name, value in point.items():
        data.mcmc_parameters[name]["current"] = value / data.mcmc_parameters[name]["scale"]
    data.update_cosmo_arguments()
    values.append(sampler.compute_lkl(cosmo, data))
print(json.dumps(values))
"""


def compute_loglike_differences(run, point_count, *options):
    """Export `run`, and return MontePython's minus Cobaya's ln L near the initial point, and the command's output."""
    export_output = run_heft(
        "montepython", write_run(Path("run.yaml"), run), "--install", "tree", "--name", "heft_run", *options
    )
    rows, model = parse_param_file(Path("heft_run.param").read_text()).parameters, open_model("run.yaml")
    rng = np.random.default_rng(0)
    points = [
        {name: (rows[name][0] + rng.uniform(-0.3, 0.3) * rows[name][3]) * rows[name][4] for name in model.prior.params}
        for _ in range(point_count)
    ]
    stdout = subprocess.run(
        [sys.executable, "-c", EVALUATE_SCRIPT, json.dumps(points)], check=True, stdout=subprocess.PIPE
    ).stdout
    montepython_values = np.array(json.loads(stdout.splitlines()[-1]))
    loglike_differences = montepython_values - [compute_cobaya_value(model, point) for point in points]
    print("MontePython - Cobaya:", loglike_differences)
    return loglike_differences, export_output


@pytest.mark.slow
@pytest.mark.usefixtures("montepython")
@pytest.mark.parametrize(
    ("example", "directory", "step_count"),
    [("desy1_shear_analytic", "desy1_shear", 30_000), ("desi_lrg_planck", "desi_lrg_planck", 100_000)],
)
def test_montepython_matches_cobaya_likelihood_and_posterior(shared, example, directory, step_count):
    run = yaml_load_file(str(EXAMPLES / f"{example}.yaml"))
    ((name, options),) = run["likelihood"].items()
    run["likelihood"][name] = {**(options or {}), "path": str(shared / directory)}
    run = json.loads(json.dumps(run))
    run |= {"sampler": {"heft_likelihoods.Transport": {"seed": 1, "threads": 1}}, "output": "cobaya"}
    cobaya.run(run)
    loglike_differences, stdout = compute_loglike_differences(run, 5)
    assert abs(loglike_differences).max() < 1e-6

    _, *command = shlex.split(stdout.splitlines()[-1])
    subprocess.run([sys.executable, *command, "-N", str(step_count), "--silent"], check=True)
    paths = "cobaya", "chains/mp_heft_run"
    print(run_heft("compare", *paths, "--params", "omegam,sigma8,S8", "--burn-in", 0.02))
    chains = [read_chain(path, 0.02)[0] for path in paths]
    for name in "omegam", "sigma8", "S8":
        expected, actual = compute_estimates(chains, name)
        weighted_chains = (
            WeightedSamples(samples=chain.columns[name][:, None], weights=chain.weights) for chain in chains
        )
        sampling_error = np.sqrt(sum(1 / samples.getEffectiveSamples() for samples in weighted_chains))
        width_ratio = actual.error / expected.error
        print(f"{name}: shift {actual.shift:+.3f} +- {sampling_error:.3f} sigma, width ratio {width_ratio:.3f}")
        assert abs(actual.shift) < 3 * sampling_error < 0.35
        assert actual.error == pytest.approx(expected.error, rel=0.15)


@pytest.mark.slow
@pytest.mark.usefixtures("montepython")
def test_boltzmann_export_uses_montepython_class():
    pytest.importorskip("velocileptors")
    params = dict.fromkeys(["ombh2", "omch2", "As", "ns", "mnu"]) | {"omega_b": 0.0224, "n_s": 0.96, "m_ncdm": 0.02}
    params |= {
        "omega_cdm": build_uniform_param(0.1, 0.14, 0.12),
        "A_s": build_normal_param(2.1e-9, 5e-11),
        "H0": build_uniform_param(60, 75, 67),
        "S8": {},
    }
    run = build_survey_run({"g": LENS, "kappa": KAPPA}, params, "Boltzmann")
    run["theory"]["classy"] = {"extra_args": {"N_ncdm": 1, "deg_ncdm": 3, "N_ur": 0.00441, "non_linear": "none"}}
    assert abs(compute_loglike_differences(run, 2)[0]).max() < 1e-6

    hubble_directory = Path("tree/montepython/likelihoods/hubble")
    hubble_directory.mkdir()
    (hubble_directory / "hubble.data").write_text("hubble.h = 0.7\n")
    (hubble_directory / "__init__.py").write_text(
        "from montepython.likelihood_class import Likelihood\n"
        "class hubble(Likelihood):\n"
        "    def loglkl(self, cosmo, data): return -((cosmo.h() - self.h) / 0.01) ** 2 / 2\n"
    )
    Path("both.param").write_text(Path("heft_run.param").read_text().replace("['heft_run']", "['heft_run', 'hubble']"))
    options = ["--conf", "tree/default.conf", "-p", "both.param", "-o", "both", "-f", "0", "--display-each-chi2"]
    stdout = subprocess.check_output([sys.executable, "tree/montepython/MontePython.py", "run", *options], text=True)
    heft_loglike, hubble_loglike = (
        float(line.split("loglkl=")[1].split(",")[0]) for line in stdout.splitlines() if "-> for" in line
    )
    assert hubble_loglike == pytest.approx(-4.5)
    assert -50 < heft_loglike < 0
