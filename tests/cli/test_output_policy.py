"""Every command applies the output policy before it computes anything."""

import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from cli_support import build_file_run, run_failing_command, run_heft, write_run
from runs import NO_ASTROPHYSICS, SOURCE, build_survey_run

from heft_likelihoods.cli import main

# For each command: its arguments, and every file that it then writes.
COMMANDS = {
    "bispectrum": ("in.npz --box 1000 --kmax 0.1 -o out.npz", "out.npz"),
    "blind": ("run.yaml -o out.sacc", "out.sacc"),
    "budget box": ("--plot out.png", "out.png"),
    "budget count": ("--plot out.png", "out.png"),
    "budget design": ("5 --extend in.npz -o out.txt", "out.txt"),
    "budget systematics": ("--plot out.svg", "out.svg"),
    "compare": ("chain -o figure.pdf", "figure.pdf figure.tex"),
    "debias": ("run.yaml -o out.npz", "out.npz out.covmat out.png"),
    "fit": ("run.yaml -o out.yaml", "out.yaml out.covmat out.png"),
    "init": ("in.npz -o out.yaml", "out.yaml"),
    "montepython": ("run.yaml --install tree --name out", "out.param out.covmat"),
    "predict": ("run.yaml -o out.sacc", "out.sacc"),
    "sbi infer": ("in.npz observed.npz -o out", "out.1.txt out.updated.yaml"),
    "sbi simulate": ("mocks.yaml --only training -o .", "training.npz"),
    "sbi train": ("in.npz -o out.npz", "out.npz"),
    "sbi validate": ("in.npz table.npz --challenge test.npz -o out.png", "out.png out-challenge.png"),
    "simulate": ("in.npz -o out.npz", "out.npz"),
    "train": ("in.npz -o out.npz", "out.npz out.md out.png"),
}
OUTPUTS = [(command, name) for command, (_, names) in COMMANDS.items() for name in names.split()]


def find_leaf_commands(group, prefix=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from find_leaf_commands(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A directory whose data files are invalid, so that a command that reads them first gives another error."""
    monkeypatch.chdir(tmp_path)
    Path("in.npz").write_text("input")
    write_run(Path("run.yaml"), build_file_run("in.npz"))
    shutil.copy(Path(__file__).parents[2] / "yaml" / "sbi" / "coarse_boxes.yaml", "mocks.yaml")


def test_every_command_has_force_and_a_test_case():
    commands = dict(find_leaf_commands(main))
    assert commands.keys() == COMMANDS.keys()
    for command in commands.values():
        names = {parameter.name for parameter in command.params}
        assert "force" in names
        assert "packages_path" in names or names.isdisjoint({"run", "survey"})


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_existing_file_needs_force(tmp_path, command, name):
    Path(name).write_text("user content")
    message = run_failing_command(tmp_path, *command.split(), *COMMANDS[command][0].split())
    assert name in message
    assert "--force" in message or "belongs to a Cobaya run" in message
    assert Path(name).read_text() == "user content"


@pytest.mark.parametrize(("command", "name"), [case for case in OUTPUTS if case[0] != "budget box"])
def test_link_to_input_is_rejected_despite_force(tmp_path, command, name):
    arguments = COMMANDS[command][0].split()
    if command == "compare":
        source = Path("chain.1.txt")
        Path("chain.updated.yaml").write_text("params: {a: {prior: {min: 0, max: 1}}}\nlikelihood: {one: }\n")
        rows = np.column_stack([np.ones((100, 2)), np.linspace(0.1, 0.9, 100)])
        np.savetxt(source, rows, header="weight minuslogpost a")
    elif command == "sbi simulate":
        source = Path("mocks.yaml")
    else:
        source = Path("in.npz")
        arguments += ["--survey", "run.yaml"] if command in ("budget count", "budget systematics") else []
    Path(name).hardlink_to(source)
    message = run_failing_command(tmp_path, *command.split(), *arguments, "--force")
    assert f"{name} is an input" in message or f"{name} belongs to a Cobaya run" in message


@pytest.mark.parametrize("name", ["run.yaml", "parts/likelihood.yaml", "parts/options.yml", "best.yaml", "nz.txt"])
def test_includes_and_named_files_are_inputs(tmp_path, name):
    Path("parts").mkdir()
    Path("run.yaml").write_text("likelihood: !defaults [parts/likelihood]\n")
    Path("parts/likelihood.yaml").write_text("heft_likelihoods.AngularSpectra: !defaults options\n")
    Path("parts/options.yml").write_text("{fiducial: best.yaml, data: {tracers: {g: {nz: nz.txt}}}}\n")
    Path("best.yaml").touch()
    Path("nz.txt").touch()
    assert "is an input" in run_failing_command(tmp_path, "fit", "run.yaml", "-o", name, "--force")


def test_passphrase_file_is_an_input(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("secret").write_text("a passphrase")
    arguments = "blind", "--undo", "in.npz", "--passphrase-file", "secret", "-o", "~/secret", "--force"
    assert "is an input" in run_failing_command(tmp_path, *arguments)


def test_existing_design_needs_force(tmp_path):
    run_heft("budget", "design", 4, "-o", "design.txt")
    assert "--force" in run_failing_command(tmp_path, "budget", "design", 4, "-o", "design.txt")
    run_heft("budget", "design", 5, "-o", "design.txt", "--force")
    assert len(np.loadtxt("design.txt")) == 5


EXTERNAL_LIKELIHOOD = """
from pathlib import Path
from cobaya.likelihood import Likelihood

class Installed(Likelihood):
    table = ""
    params = {"amplitude": 1.0}

    def initialize(self):
        self.value = float(Path(self.packages_path, "data", self.table).read_text())

    def logp(self, amplitude, **other_params):
        return amplitude * self.value
"""


@pytest.mark.slow
def test_packages_path_overrides_the_run_and_its_files_are_inputs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("installed_likelihood.py").write_text(EXTERNAL_LIKELIHOOD)
    Path("packages/data").mkdir(parents=True)
    Path("packages/data/value.txt").write_text("-1")
    run = build_survey_run({"source": SOURCE}, NO_ASTROPHYSICS, "Halofit") | {"packages_path": "elsewhere"}
    run["likelihood"]["installed_likelihood.Installed"] = {"table": "value.txt"}
    write_run(Path("run.yaml"), run)
    for seed in 1, 2:  # the second run replaces the first one's file
        run_heft("predict", "run.yaml", "-p", "packages", "-o", "out.sacc", "--noise", "--seed", seed)
    arguments = "predict", "run.yaml", "-p", "packages", "-o", "packages/data/value.txt", "--force"
    assert "is an input" in run_failing_command(tmp_path, *arguments)
