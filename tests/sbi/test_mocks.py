from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cli_support import run_failing_command, run_heft
from synthetic_halos import QUIJOTE, build_epoch, format_rockstar_catalogue, sample_halos

import yaml
from heft_likelihoods.core.configuration import parse_options
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.training_set import load_training_set
from heft_likelihoods.sbi.mocks import forward_model
from heft_likelihoods.sbi.mocks.jobs import build_mock_specs
from heft_likelihoods.sbi.mocks.options import MockSettings
from heft_likelihoods.simulation.galaxies.hod import HOD

HOD_PARAMETERS = {"logMmin": 13.0, "sigma_logM": 0.1, "logM0": 13.0, "logM1": 13.3, "alpha": 0.5}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_forward_model(settings, name="training"):
    mock_settings = parse_options(MockSettings, settings, "settings")
    with ThreadPoolExecutor(1) as executor:
        return forward_model.make_mocks(mock_settings, build_mock_specs(mock_settings)[name], "cache", executor)


def write_catalogues(simulation_count, box=500.0, halo_count=3000, **overrides):
    """Write Rockstar files of unclustered halos, and return the settings that use them."""
    halo_catalogues = [sample_halos(build_epoch(box), halo_count, seed=i) for i in range(simulation_count)]
    for i, halos in enumerate(halo_catalogues):
        Path(f"{i}.list").write_text(format_rockstar_catalogue(halos, -np.ones(halo_count)))
    training = {
        "rockstar": "{}.list",
        "simulations": simulation_count,
        "hod": "simple",
        "params": QUIJOTE | HOD_PARAMETERS,
    } | overrides
    return {"training": training, "bispectrum": {"kmax": 0.2, "dk": 0.05}}, halo_catalogues


def test_simulations_are_reused_across_hods(monkeypatch):
    pytest.importorskip("classy")
    # This corner of the prior is outside the emulator bounds and CLASS's nucleosynthesis table.
    corner = {"omegam": 0.5, "omegab": 0.07, "h": 0.9, "sigma8": 1.0, "logMmin": [13.3, 13.5]}
    settings = {"solver": {"box": 60, "particles": 32, "steps": 6}, "min_galaxies": 10, "bispectrum": {"dk": 0.2}}
    first_mocks = run_forward_model(settings | {"training": {"simulations": 1, "hods": 2, "params": corner}})
    assert list(first_mocks.parameters) == list(first_mocks.priors) and first_mocks.theta.shape == (2, 10)
    assert ((first_mocks.summaries["nbar"] > 1e-4) & (first_mocks.summaries["nbar"] < 1e-2)).all()

    monkeypatch.setattr(forward_model, "evolve", None)
    extended_mocks = run_forward_model(settings | {"training": {"simulations": 1, "hods": 3, "params": corner}})
    np.testing.assert_array_equal(extended_mocks.summaries["Q0"][:2], first_mocks.summaries["Q0"])


def test_row_power_matches_its_hod():
    settings, halo_catalogues = write_catalogues(
        2, hods=4, params=QUIJOTE | HOD_PARAMETERS | {"logMmin": [13, 14], "logM1": [13, 13.5]}
    )
    mocks = run_forward_model(settings | {"bispectrum": {"kmax": 0.1, "dk": 0.025}})
    assert mocks.groups.tolist() == [0] * 4 + [1] * 4
    for i, (log_m_min, log_m1) in enumerate(mocks.theta):
        hod = HOD(**HOD_PARAMETERS | {"logMmin": log_m_min, "logM1": log_m1})
        centrals, satellites = hod.compute_mean_occupation(halo_catalogues[i // 4].mass)
        galaxy_count, pair_count = np.sum(centrals + satellites), np.sum(2 * centrals * satellites + satellites**2)
        assert mocks.summaries["nbar"][i, 0] == pytest.approx(galaxy_count / 500**3, rel=0.06)
        assert mocks.summaries["P0"][i, 1:].mean() == pytest.approx(500**3 * pair_count / galaxy_count**2, rel=0.2)


def test_sparse_mocks_are_excluded_without_changing_prior():
    settings, _ = write_catalogues(1, hods=12, params=QUIJOTE | HOD_PARAMETERS | {"logMmin": [13, 15]})
    all_mocks = run_forward_model(settings | {"min_galaxies": 3})
    dense_mocks = run_forward_model(settings | {"min_galaxies": 5000})
    is_dense = all_mocks.summaries["nbar"][:, 0] * 500**3 > 5000
    assert 0 < is_dense.sum() < len(all_mocks)
    assert dense_mocks.provenance["drawn"] == 12
    assert dense_mocks.priors == all_mocks.priors
    np.testing.assert_array_equal(dense_mocks.theta, all_mocks.theta[is_dense])
    with pytest.raises(InputError, match="No mock of 'training' has min_galaxies = 1000000"):
        run_forward_model(settings | {"min_galaxies": 10**6})


def test_only_failed_simulation_is_retried():
    settings, _ = write_catalogues(2, hods=1)
    complete_text = Path("1.list").read_text()
    Path("1.list").write_text(complete_text[:-30])
    with pytest.raises(InputError, match=r"1 of 2 simulations .* would change the prior.*/1\.list"):
        run_forward_model(settings)
    (cache_entry,) = Path("cache/mocks").iterdir()
    modification_time = cache_entry.stat().st_mtime_ns
    Path("1.list").write_text(complete_text)
    assert len(run_forward_model(settings)) == 2 and cache_entry.stat().st_mtime_ns == modification_time


def test_survey_matches_box_on_small_scales():
    settings, _ = write_catalogues(1, box=400.0, halo_count=12_000, hods=3)
    binning = {"kmax": 0.25, "dk": 0.05}
    box_mocks = run_forward_model(settings | {"bispectrum": binning})
    np.savetxt("stars.txt", [[5, 10, 1000], [355, 22, 2000]])
    survey = {"ra": [-9, 9], "dec": [8, 26], "z": [0.42, 0.6], "veto": ["stars.txt"], "collisions": None}
    survey |= {"randoms": 300_000, "omegam": 0.3175, "repeats": 2}
    survey_mocks = run_forward_model(settings | {"survey": survey, "bispectrum": binning | {"box": 600}})

    assert survey_mocks.binning["fiducial_omegam"] == 0.3175 and survey_mocks.binning["fkp_power"] == 1e4
    assert survey_mocks.binning["density_column"] == survey_mocks.binning["fkp_column"] == 0
    is_small_scale = (box_mocks.binning["triangles"] >= 3).all(axis=1)
    volume = np.radians(18) * np.diff(np.sin(np.radians([8, 26]))) * (1538**3 - 1131**3) / 3
    noise = 1 / box_mocks.summaries["nbar"].mean() + volume / 300_000  # of the galaxies, and of the randoms
    assert 1 / survey_mocks.summaries["nbar"].mean() == pytest.approx(noise, rel=0.02)
    expected_p0 = box_mocks.summaries["P0"][:, 2:].mean()
    assert survey_mocks.summaries["P0"][:, 2:].mean() == pytest.approx(expected_p0, rel=0.04)
    expected_b0 = box_mocks.summaries["B0"][:, is_small_scale].mean()
    assert survey_mocks.summaries["B0"][:, is_small_scale].mean() == pytest.approx(expected_b0, rel=0.1)


def test_command_writes_selected_sets(tmp_path):
    settings, _ = write_catalogues(1, hods=2)
    settings["tests"] = {"same": settings["training"], "unselected": settings["training"]}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    error_message = run_failing_command(tmp_path, "sbi", "simulate", "run.yaml", "-o", "out", "--only", "sane")
    assert "Did you mean 'same'" in error_message
    output = run_heft("sbi", "simulate", "run.yaml", "-o", "out", "--only", "same", "--workers", 1)
    assert "2 mocks; 0 more" in output and [path.name for path in Path("out").iterdir()] == ["same.npz"]
    assert load_training_set("out/same.npz").parameters["sigma8"].tolist() == [0.834] * 2

    Path("run.yaml").write_text("training: {")
    assert "not YAML" in run_failing_command(tmp_path, "sbi", "simulate", "run.yaml", "-o", "out")
