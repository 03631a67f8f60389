"""The manual's commands, links, Python examples and API reference."""

import ast
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import pytest
import sacc
from pipelines import ELL, build_namaster_windows

import heft_likelihoods
import yaml
from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.cli import main
from heft_likelihoods.data.reader import read_dataset

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def read_code_blocks(page, language_pattern):
    pattern = rf"^```(?:{language_pattern})(?: [^\n]*)?\n(.*?)^```"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.M | re.S)


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_api_paths():
    return re.findall(r"^::: (\S+)", read_prose(DOCS / "reference" / "api.md"), re.M)


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that contains `yaml/`, with this interpreter's commands on PATH."""
    shutil.copytree(ROOT / "yaml", tmp_path / "yaml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def test_every_command_is_listed_and_has_an_example():
    reference = read_prose(DOCS / "reference" / "commands.md")
    assert set(re.findall(r"^\| \[?`heft (\w+)`", reference, re.M)) == set(main.commands)
    for name, command in main.commands.items():
        assert f"heft {name}" in command.help


@parametrize_pages
def test_command_options_exist(page):
    lines = "".join(read_code_blocks(page, "sh|bash|console")).replace("\\\n", " ").splitlines()
    for arguments in (shlex.split(line, comments=True)[1:] for line in lines if line.startswith("heft ")):
        command = main
        while isinstance(command, click.Group) and not arguments[0].startswith("-"):
            command = command.commands[arguments.pop(0)]
        valid_flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        used_flags = {argument.partition("=")[0] for argument in arguments if re.match("--?[a-zA-Z]", argument)}
        assert used_flags <= valid_flags | {"--help"}


@parametrize_pages
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read_prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path


@parametrize_pages
def test_python_examples_import_only_documented_names(page):
    imported_paths = {
        f"{node.module}.{alias.name}"
        for source in read_code_blocks(page, "python")
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("heft_likelihoods")
        for alias in node.names
    }
    assert imported_paths <= set(list_api_paths())


def test_api_reference_covers_exports_and_resolves():
    api_paths = list_api_paths()
    assert {f"heft_likelihoods.{name}" for name in heft_likelihoods.__all__} <= set(api_paths)
    for path in api_paths:
        assert pkgutil.resolve_name(":".join(path.rsplit(".", 1))) is not None


@pytest.mark.slow
def test_python_guide_runs(example_directory):
    run_path = example_directory / "yaml" / "quickstart.yaml"
    run = yaml.safe_load(run_path.read_text(encoding="utf-8"))
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["projection"] = "limber"  # skips compiling exact spectra
    run_path.write_text(yaml.safe_dump(run, sort_keys=False), encoding="utf-8")
    namespace = {}
    for source in read_code_blocks(DOCS / "guides" / "python.md", "python"):
        exec(source, namespace)
    large_scale_ratio = namespace["p_gg"][:, 0] / namespace["basis"][:, 2, 0]
    assert large_scale_ratio == pytest.approx([4, 4], rel=0.03)  # (1 + b1)²
    assert namespace["gradient"]["sigma8"] > 0
    assert namespace["best_sigma8"] == pytest.approx(0.81)
    assert np.isfinite(np.append(namespace["b1_gradient"], namespace["log_density"])).all()
    assert Path("band_powers.png").is_file()


@pytest.mark.usefixtures("example_directory")
def test_namaster_recipe_writes_readable_sacc_file():
    windows = build_namaster_windows(np.array([20, 60, 100]))
    workspace = SimpleNamespace(get_bandpower_windows=lambda: windows[None, :, None, :])
    namespace = {"sacc": sacc, "np": np, "z": [0, 1, 2], "nz": [0, 1, 0], "ell": ELL, "covariance": np.eye(4)}
    namespace |= {"cl_gg": np.array([[1.0, 2]]), "cl_gk": np.array([[3.0, 4]]), "w_gg": workspace, "w_gk": workspace}
    namespace["bins"] = SimpleNamespace(get_effective_ells=lambda: np.array([39.5, 79.5]))
    exec(read_code_blocks(DOCS / "guides" / "data.md", "python")[0], namespace)
    data = read_dataset("survey.sacc", {})
    assert data.values.tolist() == [1, 2, 3, 4]
    assert data.tracers["kappa"].kind == "cmb_lensing"
    assert data.spectra[1].window @ data.spectra[1].window_ell == pytest.approx(windows @ ELL)


@pytest.mark.slow
@pytest.mark.usefixtures("example_directory")
def test_tutorial_recovers_true_s8():
    subprocess.run(["sh", "-ec", "".join(read_code_blocks(DOCS / "tutorial.md", "sh"))], check=True)
    chain, _ = read_chain("chains/run")
    mean, error = chain.compute_moments(chain.columns["S8"])
    assert abs(mean - 0.81 * (0.31 / 0.3) ** 0.5) < 2.5 * error < 0.15
    assert chain.r_minus_1 < chain.r_minus_1_limit
    assert all(Path(name).is_file() for name in ("best.png", "best.covmat", "triangle.png", "triangle.tex"))
