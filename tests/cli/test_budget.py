import json

import numpy as np
import pytest
from click.testing import CliRunner

import yaml
from heft_likelihoods.budget import surveys
from heft_likelihoods.cli import budget, main, train
from heft_likelihoods.training.boxes import FIXED_PARAMETERS
from heft_likelihoods.training.teachers.boosts import BOOST_FUNCTIONS


def run_budget(*arguments, exit_code=0):
    result = CliRunner().invoke(main, ["budget", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


@pytest.mark.parametrize(("tier", "max_count"), [(1, 40), (2, 20)])
def test_best_recipe_count_is_below_published_count(tier, max_count, tmp_path):
    result = json.loads(run_budget("count", "--tier", tier, "--json", "--plot", tmp_path / "count.png"))
    assert result["goal"] == {1: 0.02, 2: 0.01}[tier]
    assert result["stand_in_simulations"] <= max_count and "32" in result["errors"]
    assert result["at_floor"] == (result["stand_in_simulations"] == 4)
    assert result["simulations"] == max(result["margin"] * result["stand_in_simulations"], result["fewest_real"])
    assert result["unconfirmed_below"] is None
    assert (tmp_path / "count.png").stat().st_size > 5000


@pytest.mark.slow
def test_run_file_sets_target_and_count_increases_with_f_sky(tmp_path):
    run = surveys.build_preset_run("so-lrg")
    run["likelihood"]["heft_likelihoods.AngularSpectra"]["data"]["survey"]["f_sky"] /= 16
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(run))
    wide_result, narrow_result = (
        json.loads(run_budget("count", "--survey", survey, "--json")) for survey in ("so-lrg", tmp_path / "run.yaml")
    )
    assert wide_result["goal"] == 0.5 and wide_result["simulations"] > narrow_result["simulations"]
    np.testing.assert_allclose(wide_result["errors"]["4"], 4 * np.array(narrow_result["errors"]["4"]), rtol=1e-6)


@pytest.mark.slow
def test_custom_bounds_use_direct_runs(tmp_path):
    pytest.importorskip("velocileptors")
    options = "--range", "wa", -3, 0, "--hmcode", "camb", "--cache", tmp_path, "--workers", 1, "--repeats", 1
    result = json.loads(run_budget("count", *options, "--json"))
    assert result["source"] == "direct runs" and result["stand_in_simulations"] <= 40
    assert [path.name for path in tmp_path.iterdir()] == ["stand_in-camb"]


def test_design_is_written_and_extended(tmp_path):
    path = tmp_path / "suite.txt"
    run_budget("design", 10, "--model", "wcdm+mnu", "--in-tier-2", 4, "-o", path)
    original_text = path.read_text()
    run_budget("design", 15, "--extend", path, "-o", tmp_path / "larger.txt")
    assert (tmp_path / "larger.txt").read_text().startswith(original_text)
    table = np.genfromtxt(tmp_path / "larger.txt", names=True)
    assert len(table) == 15 and not table["wa"][:10].any() and table["wa"][10:].all()


def test_box_prints_published_simulation(tmp_path):
    text = run_budget("box", "--plot", tmp_path / "box.png")
    assert "1000 Mpc/h" in text and "1000^3" in text and "z = 12.0" in text
    assert json.loads(run_budget("box", "--side", 500, "--kmax", 0.5, "--json"))["particles_per_side"] == 250


def test_systematics_lists_nonzero_shifts(tmp_path):
    result = json.loads(run_budget("systematics", "--survey", "roman", "--json", "--plot", tmp_path / "shifts.png"))
    assert set(result["roman x roman"]) == {
        "ell",
        "signal",
        "statistical",
        "source photo-z",
        "alignments",
        "feedback, C-OWLS",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("count --error 2", "0.02 or 2%"),
        ("count --error 1% --survey roman", "Specify only one of them"),
        ("count --survey romn", "Did you mean 'roman'"),
        ("count --plot count.txt", "must end in .png"),
        ("design 5 --in-tier-2 6", "6 exceeds the number of new simulations, 5"),
        ("design 5 --extend missing.txt", "missing.txt"),
        ("box --param sigma=0.8", "Did you mean 'sigma8'"),
    ],
)
def test_invalid_arguments_print_error(arguments, message):
    result = CliRunner().invoke(main, ["budget", *arguments.split()], catch_exceptions=False)
    assert result.exit_code and message in result.stderr


def test_help_choices_match_implementations():
    assert budget.PRESET_NAMES.split(", ") == list(surveys.PRESETS) and list(train.MODELS) == list(FIXED_PARAMETERS)
    assert list(train.HMCODE_IMPLEMENTATIONS) == list(BOOST_FUNCTIONS)
