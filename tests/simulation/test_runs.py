from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from heft_likelihoods.cli import main
from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result
from heft_likelihoods.cosmology.parameters import PARAMETER_NAMES, PLANCK
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.simulation import runs
from heft_likelihoods.simulation.linear import get_parameters
from heft_likelihoods.simulation.settings import Settings
from heft_likelihoods.training.design_file import write_design
from heft_likelihoods.training.suite import combine_suites, load_suite

SMALL_SETTINGS = Settings(250.0, 32, (0.5,), steps=4, cutoff=0.37)
OPTIONS = "--box 250 --particles 32 --z 0.5 --steps 4 --filter 0.37"
POINTS = [get_parameters(replace(PLANCK, omch2=value)) for value in (0.11, 0.12, 0.13)]


def invoke_simulate(arguments):
    return CliRunner().invoke(main, ["simulate", *arguments.split()])


@pytest.mark.slow
def test_command_output_matches_emulator(tmp_path):
    """The volume is 1/64 of the default, so sample variance sets the tolerances."""
    result = invoke_simulate(
        f"--box 125 --particles 64 --z 1,0.5 --seed 1 --param sigma8=0.7 --param w=-0.9 -o {tmp_path}/out.npz"
    )
    assert result.exit_code == 0, result.output
    with np.load(tmp_path / "out.npz") as file:
        k, z, spectra, errors, params = (file[name] for name in ("k", "z", "spectra", "errors", "params"))
    assert z.tolist() == [0.5, 1]
    assert spectra.shape == errors.shape == (2, 28, len(k))
    expected = load_emulator().basis_spectra(dict(zip(PARAMETER_NAMES, params, strict=True)), z, k)
    is_compared = (k > 0.1) & (k < 0.5)
    ratio = spectra[:, :15, is_compared].sum(-1) / expected[..., is_compared].sum(-1)
    np.testing.assert_allclose(ratio[:, :6], 1, atol=0.04)
    np.testing.assert_allclose(ratio[:, 6:], 1, atol=0.3)


def test_command_defaults_match_settings():
    defaults = {option.name: option.default for option in main.commands["simulate"].params}
    default_settings = Settings(**{name: defaults[name] for name in vars(SMALL_SETTINGS) if name not in ("z", "mesh")})
    assert default_settings == Settings()


@pytest.mark.slow
def test_pairing_cancels_odd_terms(planck):
    """Terms odd in the linear field dominate the scatter of ⟨δ² cb⟩ on large scales."""
    scatter = [
        np.std(
            [
                runs.run_simulation(planck, replace(SMALL_SETTINGS, paired=paired), seed)[0].raw[7, 0]
                for seed in range(5)
            ]
        )
        for paired in (True, False)
    ]
    assert scatter[0] < scatter[1] / 3


def test_design_resumes_and_matches_single_runs(tmp_path, monkeypatch):
    with ThreadPoolExecutor(1) as executor:
        runs.simulate_design(POINTS[:2], SMALL_SETTINGS, 5, tmp_path, executor)
        seeds, compute_result = [], runs._compute_result

        def record_seed(cosmology, settings, seed, progress):
            seeds.append(seed)
            return compute_result(cosmology, settings, seed, progress)

        monkeypatch.setattr(runs, "_compute_result", record_seed)
        suite = runs.simulate_design(POINTS, SMALL_SETTINGS, 5, tmp_path, executor)
        assert seeds == [7]
        runs.simulate_design(POINTS[:1], replace(SMALL_SETTINGS, steps=3), 5, tmp_path, executor)
        assert seeds == [7, 5]
    expected = runs.simulate_cosmology(PLANCK, SMALL_SETTINGS, 6).spectra[0]
    np.testing.assert_allclose(suite.spectra[1], expected, rtol=1e-3)


@pytest.mark.slow
def test_command_writes_design_suite(tmp_path):
    write_design(tmp_path / "design.txt", POINTS)
    result = invoke_simulate(
        f"{tmp_path}/design.txt {OPTIONS} --workers 1 --cache {tmp_path}/cache -o {tmp_path}/suite.npz"
    )
    assert result.exit_code == 0, result.output
    suite = load_suite(tmp_path / "suite.npz")
    assert suite.kmax == SMALL_SETTINGS.converged_kmax < suite.k[-1]
    assert [get_parameters(cosmology) for cosmology in suite.cosmologies] == POINTS
    assert "particles 32" in load_result(tmp_path / "suite.npz", "suite", 1)[1]["source"]


def test_combining_different_filters_is_rejected():
    suites = [runs.simulate_cosmology(PLANCK, replace(SMALL_SETTINGS, cutoff=cutoff)) for cutoff in (0.37, 0.375)]
    with pytest.raises(InputError, match="filter"):
        combine_suites(suites)


def test_invalid_design_row_is_rejected_before_running(tmp_path):
    with pytest.raises(InputError, match=r"Row 2 of the design: w \+ wa = 0"):
        runs.simulate_design([POINTS[0], POINTS[0] | {"wa": 1.0}], SMALL_SETTINGS, cache=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--particles 20000", "The largest that fits is --particles"),
        ("--param sigma8", "NAME=VALUE"),
        ("--param w=-1 --param w=-0.9", "once"),
        ("--z 0.5,x", "not a valid float"),
        ("--seed -1", "seed = -1"),
        ("design.txt --param w=-1", "--param can't"),
        ("--workers 2", "rows of a design"),
        ("missing.txt --particles 32", "missing.txt"),
    ],
)
def test_invalid_options_write_no_output(tmp_path, options, message):
    result = invoke_simulate(f"{options} -o {tmp_path}/out.npz")
    assert result.exit_code
    assert message in result.output
    assert not list(tmp_path.iterdir())
