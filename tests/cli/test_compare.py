"""`heft compare` on Cobaya and MontePython chains."""

import re

import jax
import numpy as np
import pytest
from cli_support import run_failing_command, run_heft
from cobaya.input import update_info
from cobaya.yaml import yaml_dump
from runs import COSMOLOGY, SOURCE, build_normal_param, build_survey_run, build_uniform_param
from scipy.signal import lfilter

from heft_likelihoods import load_emulator
from heft_likelihoods.chains.comparison import Chain, list_flag_messages
from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.cosmology.inputs import resolve_cosmology

ROW_COUNT = 4000


def draw_normal(mean, sigma, seed=0):
    return mean + sigma * np.random.default_rng(seed).standard_normal(ROW_COUNT)


def write_cobaya_chain(prefix, params, columns, weights=1.0, sampler=None, **options):
    """Write the files of a Cobaya run that samples `params`."""
    fixed_params = {"A_IA": 0.0, "eta_IA": 0.0, "bk2_matter": 0.0, "R_matter": 2.0}
    run = build_survey_run({"s": SOURCE}, fixed_params | params, **options)
    run["sampler"] = sampler or {"heft_likelihoods.NUTS": None}
    prefix.with_suffix(".updated.yaml").write_text(yaml_dump(update_info(run)))
    table = np.column_stack(np.broadcast_arrays(weights, 0.0, *columns.values(), 1.0))
    np.savetxt(prefix.with_suffix(".1.txt"), table, header=" ".join(["weight", "minuslogpost", *columns, "chi2"]))
    return prefix


def write_montepython_chain(directory, omega_cdm, amplitude):
    directory.mkdir()
    (directory / "log.param").write_text(
        "data.parameters['n_s'] = [0.96, None, None, 0, 1, 'cosmo']\n"
        "data.parameters['z_reio'] = [1, None, None, 0, 1, 'derived']\n"
        "data.parameters['omega_cdm'] = [12, -1, 20, 0.1, 0.01, 'cosmo']  # a comment\n"
        "#data.parameters['h'] = [0.7, -1, -1, 0.01, 1, 'cosmo']\n"
        "data.parameters['A_s'] = [2.1, 1, None, 0.1, 1e-9, 'cosmo']\n"
    )
    table = np.column_stack([np.ones((ROW_COUNT, 2)), 100 * omega_cdm, 1e9 * amplitude, draw_normal(8, 1, 9)])
    for index, rows in enumerate(np.split(table, 2), 1):
        np.savetxt(directory / f"2027-01-01_100__{index}.txt", rows, header="After 10 accepted steps: update proposal")
    return directory


PARAMS = {
    "omch2": build_uniform_param(0.09, 0.15, 0.12) | {"latex": r"\Omega_c h^2"},
    "As": build_uniform_param(1.5e-9, 3e-9, 2.1e-9),
}
COLUMNS = {"omch2": draw_normal(0.12, 0.002), "As": draw_normal(2.1e-9, 5e-11, 1)}


def test_cobaya_and_montepython_chains_are_tabulated_and_plotted(tmp_path):
    cobaya_prefix = write_cobaya_chain(tmp_path / "first", PARAMS, COLUMNS)
    montepython_directory = write_montepython_chain(tmp_path / "second", COLUMNS["omch2"] + 0.003, COLUMNS["As"])
    labels = ["--labels", "50% $a_b & c,MontePython"]
    output = run_heft(
        "compare", f"{cobaya_prefix}.1.txt", montepython_directory, "--burn-in", 0, "-o", tmp_path / "plot.png", *labels
    )
    assert re.search(r"omch2 +0.1200 \+- 0.0020 +0.1230 \+- 0.0020 \[\+1.50\]", output)
    assert re.search(r"As +\(2.099 \+- 0.050\)e-9 +\(2.099 \+- 0.050\)e-9 \[[+-]0.00\]", output)
    assert not re.search("Truncated|Not converged|Too short", output)
    latex = (tmp_path / "plot.tex").read_text()
    assert r"50\% \$a\_b \& c & MontePython" in latex
    assert r"$\Omega_c h^2$ & $0.1200 \pm 0.0020$ & $0.1230 \pm 0.0020$ $[+1.50\sigma]$" in latex
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_weights_burn_in_and_incomplete_last_line(tmp_path):
    values, weights = np.append(np.full(1000, 0.14), COLUMNS["omch2"][1000:]), 1 + (COLUMNS["omch2"] > 0.12)
    prefix = write_cobaya_chain(tmp_path / "a", PARAMS, COLUMNS | {"omch2": values}, weights, {"mcmc": None})
    with prefix.with_suffix(".1.txt").open("a") as stream:
        stream.write("1 0 0.1")
    chain, _ = read_chain(prefix)
    expected_mean = np.average(values[1200:], weights=weights[1200:])
    assert chain.compute_moments(chain.columns["omch2"])[0] == pytest.approx(expected_mean)
    assert "Not converged" in list_flag_messages(read_chain(prefix, burn_in=0)[0])[0]


def test_effective_samples_of_an_autoregressive_chain(tmp_path):
    autocorrelated = 0.12 + 0.0005 * lfilter([1], [1, -0.9], draw_normal(0, 1))
    chain, _ = read_chain(write_cobaya_chain(tmp_path / "a", PARAMS, COLUMNS | {"omch2": autocorrelated}))
    assert chain.effective_samples == pytest.approx(ROW_COUNT * (1 - 0.9) / (1 + 0.9), rel=0.3)


def test_chain_with_long_autocorrelation_has_few_effective_samples(tmp_path):
    """GetDist's `getEffectiveSamples` returns the row count if the autocorrelation is large at every tested lag."""
    chain, _ = read_chain(
        write_cobaya_chain(tmp_path / "a", PARAMS, COLUMNS | {"omch2": np.linspace(0.11, 0.13, ROW_COUNT)})
    )
    assert chain.effective_samples < 10


def test_r_minus_1_matches_variance_ratio():
    samples = 1e-9 * (np.random.default_rng(0).standard_normal((4, 100)) + np.arange(4)[:, None])
    chain = Chain("a", {"As": samples.ravel()}, np.ones(400), 100 * np.arange(4), {"As": (-np.inf, np.inf)})
    assert chain.r_minus_1 == pytest.approx(samples.mean(axis=1).var(ddof=1) / samples.var(axis=1).mean())


@pytest.mark.parametrize("offset", [0, 2])
def test_r_minus_1_limit_allows_noise_but_not_an_offset_chain(offset):
    samples = np.random.default_rng(0).standard_normal((34, 16 * 40))
    samples[0, :40] += offset
    columns = {f"p{index}": values for index, values in enumerate(samples)}
    chain = Chain("a", columns, np.ones(16 * 40), 40 * np.arange(16), dict.fromkeys(columns, (-np.inf, np.inf)))
    assert chain.r_minus_1 > 0.1
    assert any("Not converged" in flag for flag in list_flag_messages(chain)) == bool(offset)


def test_theory_bounds_and_priors_are_flagged(tmp_path):
    bounds = load_emulator().box
    w, margin = draw_normal(-0.6, 0.05, 2), abs(draw_normal(0, 0.05, 3))
    params = {
        "H0": build_uniform_param(60, 70, 67),
        "omch2": None,
        "omegam": build_uniform_param(0.1, 0.6, 0.3),
        "w": build_uniform_param(-1.2, -0.3, -1),
        "twice_wa": build_uniform_param(-3, 1.5, 0) | {"drop": True},
        "wa": {"value": "lambda twice_wa: twice_wa / 2", "derived": False},
        "ombh2": build_normal_param(0.0224, 0.0001),
        "m_s": build_normal_param(0, 0.01),
    }
    columns = {"H0": 70 - abs(draw_normal(0, 1, 4)), "w": w, "twice_wa": 2 * (bounds["w + wa"][1] - margin - w)}
    columns |= {"ombh2": draw_normal(0.0227, 0.00005, 5), "m_s": draw_normal(0, 0.01, 6)}
    omch2 = bounds["omch2"][1] - abs(draw_normal(0, 0.005, 7))
    columns["omegam"] = (omch2 + columns["ombh2"] + 0.06 / 93.14) / (columns["H0"] / 100) ** 2
    assert list_flag_messages(read_chain(write_cobaya_chain(tmp_path / "a", params, columns))[0]) == [
        f"Truncated by the theory's parameter bounds: omch2 <= {bounds['omch2'][1]:g}, "
        f"w + wa <= {bounds['w + wa'][1]:g}.",
        "Truncated by a prior bound: H0 <= 70.",
        "In tension with a normal prior: ombh2 (+3.0 sigma).",
        "Dominated by a normal prior: m_s.",
    ]


def test_amplitude_bound_is_checked_when_sigma8_is_sampled(tmp_path):
    emulator = load_emulator()
    max_amplitude = emulator.box["As"][1]
    with jax.enable_x64(True):
        max_sigma8 = float(
            emulator.compute_sigma8(resolve_cosmology(COSMOLOGY | {"As": max_amplitude}, emulator.compute_sigma8))
        )
    params = {"As": None, "sigma8": build_uniform_param(0.5, 1.2, 0.8)}
    prefix = write_cobaya_chain(tmp_path / "a", params, {"sigma8": max_sigma8 - abs(draw_normal(0, 0.02))})
    assert list_flag_messages(read_chain(prefix)[0]) == [
        f"Truncated by the theory's parameter bounds: As <= {max_amplitude:g}."
    ]


def test_truth_is_fiducial_without_replaced_refs(tmp_path):
    params = {
        "logA": build_uniform_param(2.5, 3.4, 3.0) | {"drop": True},
        "As": "lambda logA: 1e-10 * np.exp(logA)",
        "S8": {},
    }
    params |= {"m_s": build_uniform_param(-1, 1, 0.25), "omch2": build_uniform_param(0.09, 0.15, 0.12)}
    columns = {name: draw_normal(mean, 0.01) for name, mean in [("logA", 3), ("m_s", 0), ("omch2", 0.12), ("S8", 0.72)]}
    prefix = write_cobaya_chain(tmp_path / "a", params, columns, fiducial={"omegam": 0.3, "sigma8": 0.7})
    truth = read_chain(prefix)[1].compute_truth()
    assert "logA" not in truth
    assert truth["omch2"] == pytest.approx(0.3 * 0.67**2 - 0.0224 - 0.06 / 93.14)
    assert truth["m_s"] == 0.25
    output = run_heft("compare", prefix, "--truth", "--params", "S8", "-o", tmp_path / "plot.pdf")
    assert re.search(r"S8 +0.7 +0.7198 \+- 0.0100 \[\+1.99\]", output)


def test_invalid_inputs_are_rejected(tmp_path):
    prefix = write_cobaya_chain(tmp_path / "a", PARAMS, COLUMNS)
    montepython_directory = write_montepython_chain(tmp_path / "b", COLUMNS["omch2"], COLUMNS["As"])

    def run_failing_compare(*arguments):
        return run_failing_command(tmp_path, "compare", "-o", tmp_path / "plot.png", *arguments)

    assert "no chain" in run_failing_compare(tmp_path / "absent")
    assert "Did you mean 'omch2'" in run_failing_compare(prefix, "--params", "omch")
    assert "3 labels for 2 chains" in run_failing_compare(prefix, montepython_directory, "--labels", "a,b,c")
    assert "fiducial" in run_failing_compare(montepython_directory, "--truth")
    prefix.with_suffix(".1.txt").write_text("# weight\n")
    assert "0 samples" in run_failing_compare(prefix)
    prefix.with_suffix(".1.txt").write_text("# weight\n" + "1 2\n" * 10 + "1 x\n")
    assert "not a chain" in run_failing_compare(prefix)
