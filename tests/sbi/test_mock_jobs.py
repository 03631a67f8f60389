from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from synthetic_halos import QUIJOTE, build_epoch, format_rockstar_catalogue, sample_halos

from heft_likelihoods.core.configuration import parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.mocks.jobs import build_mock_specs, select_worker_count
from heft_likelihoods.sbi.mocks.options import MockSettings, read_mock_settings

EXAMPLES = Path(__file__).parents[2] / "yaml" / "sbi"
SURVEY_SETTINGS = {
    "survey": {"ra": [-25, 28], "dec": [-6, 36], "z": [0.45, 0.6]},
    "bispectrum": {"box": 1800, "kmax": 0.05},
}
SOLVER_SETTINGS = {"training": {"simulations": 2}}
ROCKSTAR_SETTINGS = {"training": {"rockstar": "{}.list", "table": "table.txt"}}


def build_specs(settings):
    if "rockstar" not in settings.get("training", {}) or "tests" in settings:
        pytest.importorskip("classy")
    return build_mock_specs(parse_options(MockSettings, settings, "settings"))


@pytest.fixture
def catalogues(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i, omegam in enumerate([0.15, 0.4]):
        Path(f"{i}.list").write_text(format_rockstar_catalogue(sample_halos(build_epoch(1000.0, omegam=omegam), 3)))
    rows = [list((QUIJOTE | {"omegam": omegam}).values()) for omegam in (0.15, 0.4)]
    for name, table in {"table": rows, "swapped": rows[::-1], "narrow": rows * 20, "columns": np.fliplr(rows)}.items():
        np.savetxt(f"{name}.txt", table)
    for i in range(40):
        Path(f"narrow{i}.list").symlink_to(f"{i % 2}.list")


def test_example_draws_from_resolved_simbig_priors():
    pytest.importorskip("classy")
    specs = build_mock_specs(read_mock_settings(EXAMPLES / "boxes.yaml"))
    rows = [item["halos"]["cosmology"] | hod for item in specs["training"].items for hod in item["hods"]]
    min_log_mass = np.log10(20 * 0.5 * 2.775e11 * (250 / 192) ** 3)
    assert len(rows) == 5000 and min_log_mass < specs["training"].log_mass < min_log_mass + 0.01
    ranges = [(0.1, 0.5), (0.03, 0.07), (0.5, 0.9), (0.8, 1.2), (0.6, 1), (12.79, 14), (0.1, 0.6), (13, 15), (13, 15)]
    ranges += [(0, 1.5), None, (0.2, 2), (0, 0.7), (0.2, 2)]
    table = np.array([list(row.values()) for row in rows])
    for column, bounds in zip(table.T, ranges, strict=True):
        prior = stats.uniform(bounds[0], bounds[1] - bounds[0]) if bounds else stats.norm(0, 0.2)
        assert stats.kstest(column, prior.cdf).pvalue > 0.001
    assert abs(np.corrcoef(table.T) - np.eye(14)).max() < 0.06

    assert len({item["halos"]["phases"] for spec in specs.values() for item in spec.items}) == 600
    test_item = specs["test1"].items[0]
    assert test_item["halos"]["finder"] == "friends" and test_item["halos"]["cosmology"] == QUIJOTE
    assert list(test_item["hods"][0].values())[5:] == [0, 1, 0, 1] and test_item["log_mass"] == 12.79


def test_larger_run_extends_smaller_run():
    small_items, large_items = (
        build_specs({"training": {"simulations": count, "hods": count}})["training"].items for count in (3, 9)
    )
    for small_item, large_item in zip(small_items, large_items, strict=False):
        assert small_item == large_item | {"hods": large_item["hods"][:3]}
    assert build_specs(SOLVER_SETTINGS | {"seed": 1})["training"].items[0]["halos"] != small_items[0]["halos"]


def test_rockstar_files_set_mass_limit_and_cache_key(catalogues):
    original_spec = build_specs(ROCKSTAR_SETTINGS | SURVEY_SETTINGS)["training"]
    assert original_spec.priors["logMmin"].low == original_spec.log_mass == 12.42
    assert build_specs(ROCKSTAR_SETTINGS | {"min_particles": 5})["training"].priors["logMmin"].low == 12
    Path("1.list").write_text(Path("1.list").read_text() + "\n")
    modified_spec = build_specs(ROCKSTAR_SETTINGS | SURVEY_SETTINGS)["training"]
    assert [a == b for a, b in zip(original_spec.items, modified_spec.items, strict=True)] == [True, False]


def test_workers_are_limited_by_memory(catalogues, monkeypatch):
    (spec,) = build_specs(ROCKSTAR_SETTINGS | SURVEY_SETTINGS | {"bispectrum": {"box": 1800, "grid": 360}}).values()
    monkeypatch.setattr("heft_likelihoods.sbi.mocks.jobs.get_usable_memory", lambda: 3.6e9)
    assert 2.1e9 < spec.memory < 4e9 and select_worker_count([spec]) == 1  # benchmarks/mock_cost.py peaks at 2.1 GB
    with pytest.raises(InputError, match="Use --workers 1"):
        select_worker_count([spec], 2)


def make_solver_settings(**overrides):
    return {"training": SOLVER_SETTINGS["training"] | overrides}


def make_rockstar_settings(**overrides):
    return {"training": ROCKSTAR_SETTINGS["training"] | overrides}


def make_survey_settings(**overrides):
    return ROCKSTAR_SETTINGS | SURVEY_SETTINGS | {"survey": SURVEY_SETTINGS["survey"] | overrides}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"training": {}}, "number of `simulations`, or a `table`"),
        (make_solver_settings(findr="friends"), "Did you mean 'finder'"),
        (make_solver_settings(params={"sigma_8": 0.8}), "Did you mean 'sigma8'"),
        (make_solver_settings(params={"h": 67}), "h ranges from 67 to 67"),
        (make_solver_settings(params={"alpha": [1, 0]}), "alpha ranges from 1 to 0"),
        (make_solver_settings(params={"A_bias": {"loc": 0, "scale": 1, "min": -2, "max": 2}}), "within -1 to 1"),
        (make_solver_settings(params={"omegab": 0.15}), "no dark matter"),
        (make_solver_settings(params={"eta_cen": 0.3}, hod="simple"), "simple HOD has no eta_cen"),
        (make_solver_settings(params={"logMmin": [12, 14]}), "only from log M = 12.79"),
        (SOLVER_SETTINGS | {"solver": {"box": 1000, "particles": 128}}, "only from log M = 15.13"),
        (SOLVER_SETTINGS | {"solver": {"mesh": 200}}, "multiple"),
        (SOLVER_SETTINGS | {"min_particles": 10}, "below the 20"),
        (SOLVER_SETTINGS | {"tests": SOLVER_SETTINGS}, "can't be named 'training'"),
        (SOLVER_SETTINGS | {"tests": {"../up": SOLVER_SETTINGS["training"]}}, "should match pattern"),
        (SOLVER_SETTINGS | {"bispectrum": {"box": 250}}, "both or neither"),
        (SOLVER_SETTINGS | {"bispectrum": {"grid": 16}}, "Nyquist"),
        (make_rockstar_settings(finder="friends"), "Remove `finder`"),
        (make_rockstar_settings(rockstar="0.list"), "needs one {}"),
        (make_rockstar_settings(rockstar="{n}.list"), "needs one {}"),
        (make_rockstar_settings(rockstar="missing{}"), "missing0: No such file"),
        (make_rockstar_settings(table=None, simulations=2), "omegam is unknown"),
        (make_rockstar_settings(simulations=3), "needs 3 rows"),
        (make_rockstar_settings(table="swapped.txt"), "made with Om = 0.15"),
        (make_rockstar_settings(table="columns.txt"), "row 1 has omegam = 0.834"),
        (make_rockstar_settings(table="narrow.txt", rockstar="narrow{}.list"), "isn't drawn from its prior"),
        (ROCKSTAR_SETTINGS | {"tests": {"coarse": SOLVER_SETTINGS["training"]}}, "tests.coarse: the lightest halos"),
        (
            ROCKSTAR_SETTINGS
            | {"tests": {"small": SOLVER_SETTINGS["training"]}, "solver": {"box": 100, "particles": 128}},
            "box of 100 Mpc/h",
        ),
        (make_survey_settings(z=[0.6, 0.45]), "is an empty range"),
        (make_survey_settings(dec=[36, -6]), "have zero area"),
        (make_survey_settings(z=[0.2, 0.4]), "z = 0.5 lies outside"),
        (make_survey_settings(ra=[-60, 60]), "doesn't fit bispectrum.box = 1800. Use 2690"),
        (make_survey_settings(z=[0.3, 0.7]), "for omegam = 0.15 the survey doesn't fit a box of 1000"),
        (make_survey_settings(veto=["stars.txt"]), "stars.txt: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_settings_are_rejected(catalogues, settings, message):
    with pytest.raises(InputError, match=message):
        build_specs(settings)
