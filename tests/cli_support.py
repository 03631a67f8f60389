"""Support for command-line tests: a small data set, run files, and functions that run `heft`."""

import os
import shutil
import subprocess
from functools import cache

import pytest
from click.testing import CliRunner
from runs import COSMOLOGY, KAPPA, LENS, build_survey_run

import yaml
from heft_likelihoods.cli import main
from heft_likelihoods.plugins.run import open_model
from heft_likelihoods.workflows.predict.prediction import predict_dataset

TRUE_COSMOLOGY = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "As": 2.1e-9, "ns": 0.9649}
TRUE_BIAS = {"b1_g": 1.2, "b2_g": 0.0, "bs_g": 0.0, "smag_g": 0.4}


@cache
def build_mock_dataset():
    """Return noiseless g x g, g x kappa and kappa x kappa at `TRUE_COSMOLOGY` and `TRUE_BIAS`, as a `Dataset`."""
    spectra = [{"tracers": pair} for pair in (["g", "g"], ["g", "kappa"], ["kappa", "kappa"])]
    params = TRUE_COSMOLOGY | TRUE_BIAS | {"bk2_matter": 0.0, "R_matter": 2.0}
    return predict_dataset(
        open_model(build_survey_run({"g": LENS, "kappa": KAPPA}, params, bands=(40, 1500, 10), spectra=spectra))
    )


def build_file_run(data, params=(), theory=None, **options):
    """Return a run on the SACC file `data`, with no cuts but those in `options`."""
    block = {"data": str(data), "projection": "limber", "extrapolate": True} | options
    return {
        "theory": theory or {"heft_likelihoods.HEFT": None},
        "likelihood": {"heft_likelihoods.AngularSpectra": block},
        "params": {name: value for name, value in (COSMOLOGY | dict(params)).items() if value is not None},
    }


def write_run(path, run):
    """Write `run` as YAML, and return `path`."""
    path.write_text(yaml.safe_dump(run, sort_keys=False), encoding="utf-8")
    return path


def run_heft(*arguments, stdin_text=None):
    """Run a `heft` command that must succeed, and return its output."""
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin_text, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def run_with_mpi(rank_count, *command, cwd=None):
    """Run a command on several ranks, or skip the test where there is no MPI."""
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
    # Open MPI otherwise rejects more ranks than cores, and the root user of a container.
    enabled_variables = [
        "OMPI_ALLOW_RUN_AS_ROOT",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
        "OMPI_MCA_rmaps_base_oversubscribe",
    ]
    environment = (
        os.environ | dict.fromkeys(enabled_variables, "1") | {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}
    )
    environment.pop("COBAYA_NOMPI", None)
    subprocess.run(["mpirun", "-n", str(rank_count), *command], cwd=cwd, env=environment, check=True, timeout=900)


def run_failing_command(directory, *arguments, stdin_text=None):
    """Return the last line of a `heft` command that must fail with no traceback, and write nothing in `directory`."""
    initial_paths = sorted(directory.rglob("*"))
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin_text, catch_exceptions=False)
    assert result.exit_code != 0, result.output
    assert sorted(directory.rglob("*")) == initial_paths
    last_line = result.output.strip().splitlines()[-1]
    assert last_line.startswith("Error: "), result.output
    return last_line
