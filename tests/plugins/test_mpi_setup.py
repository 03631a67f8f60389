"""Commands with an mpi4py that has no MPI library, or one that differs from the launcher's."""

import os
import subprocess
import sys

import pytest
from cli_support import write_run
from runs import NO_ASTROPHYSICS, SOURCE, build_survey_run

NO_LIBRARY = 'raise RuntimeError("cannot load MPI library\\nlibmpi.so: cannot open shared object file")'
NO_LINKED_LIBRARY = 'raise ImportError("libmpi.so.40: cannot open shared object file")'
OTHER_LIBRARY = "class COMM_WORLD:\n    Get_size = lambda: 1\n    Get_rank = lambda: 0"
PRINT_SIZE = "import heft_likelihoods.plugins, cobaya; print(cobaya.mpi.size())"
HEFT = "from heft_likelihoods.cli import main; main()"
COBAYA_RUN = "from cobaya.run import run_script; run_script()"


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    """A function that runs Python code beside a fake mpi4py and a small `run.yaml`."""
    monkeypatch.delenv("COBAYA_NOMPI", raising=False)
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").touch()
    (tmp_path / "mpi4py" / "futures.py").write_text("from . import MPI")
    write_run(
        tmp_path / "run.yaml",
        build_survey_run({"s": SOURCE}, NO_ASTROPHYSICS, "Halofit") | {"sampler": {"evaluate": None}},
    )

    def run_code(mpi_source, code, *arguments, **variables):
        (tmp_path / "mpi4py" / "MPI.py").write_text(mpi_source)
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    return run_code


def test_command_runs_as_one_process_without_mpi_library(run_python, tmp_path):
    result = run_python(NO_LIBRARY, HEFT, "predict", "run.yaml", "-o", "prediction.fits")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "prediction.fits").is_file()


@pytest.mark.parametrize(
    ("mpi_source", "code", "variables", "cause"),
    [
        (NO_LIBRARY, PRINT_SIZE, {"OMPI_COMM_WORLD_SIZE": "4"}, "cannot load MPI library"),
        (OTHER_LIBRARY, PRINT_SIZE, {"SLURM_PROCID": "1"}, "MPI.COMM_WORLD has size 1"),
        (NO_LINKED_LIBRARY, COBAYA_RUN, {"PMI_SIZE": "4"}, "libmpi.so.40"),
    ],
)
def test_launcher_with_broken_mpi_exits_with_one_line(run_python, mpi_source, code, variables, cause):
    result = run_python(mpi_source, code, "run.yaml", **variables)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in message
    assert "independent copy" in message


def test_independent_copies_can_be_requested(run_python):
    assert run_python(NO_LIBRARY, PRINT_SIZE, OMPI_COMM_WORLD_SIZE="4", COBAYA_NOMPI="1").stdout == "1\n"


def test_multiprocessing_worker_does_not_load_mpi(run_python):
    code = f"import multiprocessing as mp; mp.get_context('spawn').Process(None, exec, args=[{PRINT_SIZE!r}]).start()"
    assert run_python(NO_LIBRARY, code, OMPI_COMM_WORLD_SIZE="4").stdout == "1\n"


def test_mpi_executor_raises_one_line_error(run_python):
    result = run_python(
        NO_LIBRARY, "from heft_likelihoods.core.errors import import_optional; import_optional('mpi4py.futures', 'mpi')"
    )
    assert result.stderr.endswith(
        "InputError: mpi4py.futures is installed but fails to load: cannot load MPI library\n"
    )


def test_importing_the_package_does_not_load_mpi(run_python):
    assert run_python("raise SystemExit(3)", "import heft_likelihoods.cli").returncode == 0
