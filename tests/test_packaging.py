"""The committed project, installed into clean environments outside the checkout. These need the package index."""

import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from cli_support import write_run
from cobaya.yaml import yaml_load_file

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
SCRIPTS_BY_EXTRA = {
    "train": "from heft_likelihoods.core.errors import import_optional\n"
    "for name in 'camb', 'chaospy', 'classy', 'optax', 'velocileptors.EPT.cleft_kexpanded_resummed_fftw':"
    " import_optional(name, 'train')",
    "baryons": "from heft_likelihoods.core.errors import import_optional;import_optional('pyspk', 'baryons').sup_model",
    "sbi": "from heft_likelihoods.core.errors import import_optional\n"
    "for name in 'flowjax.flows', 'optax', 'optuna': import_optional(name, 'sbi')",
    "mpi": "from heft_likelihoods.core.batch import open_executor\n"
    "with open_executor(1, mpi=True) as executor: assert executor.submit(abs, -1).result() == 1",
}


def run_uv(*arguments):
    subprocess.run([pytest.importorskip("uv").find_uv_bin(), "--quiet", *map(str, arguments)], check=True)


def create_environment(directory, *argument_lists):
    """Return the `bin` directory of a new environment, after `uv pip install` with each of `argument_lists`."""
    run_uv("venv", "--python", sys.executable, directory / "environment")
    for arguments in argument_lists:
        run_uv("pip", "install", "--python", directory / "environment", *arguments)
    return directory / "environment" / "bin"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, directory], check=True)
    return directory


@pytest.fixture(scope="module")
def wheel(clone):
    run_uv("build", "--python", sys.executable, clone)  # built from the source distribution
    return next((clone / "dist").glob("*.whl"))


def test_wheel_contains_every_tracked_file(clone, wheel):
    tracked_files = subprocess.check_output(["git", "ls-files", "heft_likelihoods"], cwd=clone, text=True).split()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == set(tracked_files)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_and_cobaya_install_work_outside_checkout(shared, tmp_path, clone, wheel, source):
    bin_directory = create_environment(tmp_path, [wheel if source == "wheel" else f"git+{clone.as_uri()}"])
    run = yaml_load_file(str(clone / "yaml" / "quickstart.yaml"))
    write_run(tmp_path / "quickstart.yaml", run | {"sampler": {"mcmc": {"max_samples": 300}}})
    subprocess.run([bin_directory / "cobaya-run", "quickstart.yaml"], cwd=tmp_path, check=True)
    subprocess.run([bin_directory / "heft", "compare", "chains/quickstart", "--truth"], cwd=tmp_path, check=True)
    assert np.genfromtxt(tmp_path / "chains/quickstart.1.txt", names=True)["S8"].mean() == pytest.approx(0.82, abs=0.06)

    run_uv("pip", "install", "--python", bin_directory.parent, "pytest")
    test_path = ROOT / "tests" / "plugins" / "test_public.py"
    subprocess.run(
        [bin_directory / "pytest", "-q", "-p", "no:cacheprovider", test_path, "-k", "not DESY1"],
        cwd=tmp_path,
        check=True,
    )


@pytest.mark.parametrize("extra", SCRIPTS_BY_EXTRA)
def test_missing_extra_error_names_sufficient_packages(tmp_path, wheel, extra):
    bin_directory = create_environment(tmp_path, [wheel])
    import_command = [bin_directory / "python", "-c", SCRIPTS_BY_EXTRA[extra]]
    train_command = [bin_directory / "heft", "train", "--stand-in", "10", "-o", "out.npz"]
    failure = subprocess.run(
        train_command if extra == "train" else import_command, cwd=tmp_path, capture_output=True, text=True
    )
    cause, _, packages = failure.stderr.splitlines()[-1].partition("pip install ")
    assert f"heft_likelihoods[{extra}]" in cause
    run_uv("pip", "install", "--python", bin_directory.parent, *shlex.split(packages))
    subprocess.run(import_command, cwd=tmp_path, check=True)


def test_oldest_dependencies_pass_default_tests(tmp_path, clone, wheel):
    oldest_requirements = [
        "--resolution",
        "lowest-direct",
        "--requirement",
        clone / "pyproject.toml",
        "--extra",
        "test",
    ]
    bin_directory = create_environment(tmp_path, [*oldest_requirements, "--extra", "sbi"], ["--no-deps", wheel])
    subprocess.run([bin_directory / "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests"], cwd=tmp_path, check=True)
