"""`heft compare` on chains that are post-processed, unfinished, badly fitted, skewed or corrupt."""

import re

import cobaya
import numpy as np
import pytest
from cli_support import run_failing_command, run_heft
from cobaya.input import update_info
from cobaya.yaml import yaml_dump
from runs import build_uniform_param

from heft_likelihoods.chains.comparison import Chain, list_flag_messages
from heft_likelihoods.chains.comparison_reports import build_triangle_plot
from heft_likelihoods.chains.reader import read_chain
from heft_likelihoods.core.files import record_inputs

PARAMS = {"a": build_uniform_param(-100, 100, 0), "b": build_uniform_param(-100, 100, 0)}
TRANSPORT = {"heft_likelihoods.Transport": None}
MCMC = {"mcmc": None}
VERSION_RECORD = {"data_point_count": 22, "log_determinant": 60.0}


def draw_samples(chain_count=4, draw_count=500):
    return np.random.default_rng(0).standard_normal((chain_count, draw_count, 2))


def write_chain(prefix, samples, sampler=TRANSPORT, min_chi2=0.0, version=None):
    """Write a Cobaya run of a unit normal likelihood, with one file for each chain of `samples`."""
    run = update_info({"likelihood": {"unit": "lambda a, b: -(a**2 + b**2) / 2"}, "params": PARAMS, "sampler": sampler})
    run["likelihood"]["unit"]["version"] = version
    prefix.with_suffix(".updated.yaml").write_text(yaml_dump(run))
    header = "weight minuslogpost a b minuslogprior minuslogprior__0 chi2 chi2__unit"
    for number, draws in enumerate(samples, 1):
        chi2, minus_log_prior = min_chi2 + (draws**2).sum(axis=1), 2 * np.log(200)
        columns = 1, chi2 / 2 + minus_log_prior, *draws.T, minus_log_prior, minus_log_prior, chi2, chi2
        np.savetxt(prefix.with_suffix(f".{number}.txt"), np.column_stack(np.broadcast_arrays(*columns)), header=header)
    return prefix


def run_post_processing(prefix, suffix, **options):
    additions = {"params": {f"sum_{suffix}": {"derived": "lambda a, b: a + b"}}}
    cobaya.post({"output": str(prefix), "post": {"suffix": suffix, "add": additions} | options})
    return f"{prefix}.post.{suffix}"


def is_unfinished(prefix):
    return any("did not finish" in flag for flag in list_flag_messages(read_chain(prefix)[0]))


@pytest.mark.parametrize(("options", "first_row"), [({}, 60), ({"skip": 0.25}, 50), ({"skip": 45}, 45)])
def test_burn_in_of_post_processed_mcmc_is_dropped_once(tmp_path, options, first_row):
    samples = draw_samples(1, 200)
    samples[0, :40, 0] += np.linspace(20, 3, 40)
    first_prefix = run_post_processing(write_chain(tmp_path / "chain", samples, MCMC), "first", **options)
    second_prefix = run_post_processing(first_prefix, "second")
    for prefix in first_prefix, second_prefix:
        np.testing.assert_allclose(read_chain(prefix)[0].columns["a"], samples[0, first_row:, 0], rtol=1e-6)

    for path in [*tmp_path.glob("chain.[!p]*")]:
        path.unlink()
    chain, _ = read_chain(first_prefix)
    assert len(chain.weights) == 200 - first_row
    assert "whether it finished is unchecked" in list_flag_messages(chain)[0]


def test_temperature_is_removed_once(tmp_path):
    run = {
        "likelihood": {"unit": "lambda a, b: -(a**2 + b**2) / 2"},
        "params": PARAMS,
        "output": str(tmp_path / "tempered"),
    }
    sampler = {"temperature": 3, "max_samples": 600, "seed": 1, "covmat": np.eye(2), "covmat_params": ["a", "b"]}
    cobaya.run(run | {"sampler": {"mcmc": sampler | {"Rminus1_stop": 1e-9}}})
    for prefix in run["output"], run_post_processing(run["output"], "untempered"):
        chain, _ = read_chain(prefix)
        assert chain.compute_moments(chain.columns["a"])[1] == pytest.approx(1, abs=0.15)
        assert is_unfinished(prefix)


def test_converged_checkpoint_is_not_flagged(tmp_path):
    prefix = write_chain(tmp_path / "chain", draw_samples(), MCMC)
    prefix.with_suffix(".checkpoint").write_text("sampler: {mcmc: {converged: true, Rminus1_last: 0.004}}")
    assert list_flag_messages(read_chain(prefix)[0]) == []


@pytest.mark.parametrize(
    ("draw_count", "width_ratio", "options", "expected"),
    [
        (100, 1, {}, False),
        (100, 1, {"effective_samples": 5000}, True),
        (100, 4, {"effective_samples": 10}, True),
        (100, 4, {"effective_samples": 10, "Rhat_stop": 1.5}, False),
        (3, 1, {}, True),
    ],
)
def test_transport_criteria_apply_before_and_after_post(tmp_path, draw_count, width_ratio, options, expected):
    samples = draw_samples(8, draw_count)
    samples[0, :, 0] *= width_ratio  # R − 1 of the means misses this
    prefix = write_chain(tmp_path / "chain", samples, {"heft_likelihoods.Transport": options})
    assert is_unfinished(prefix) == expected
    post_prefix = run_post_processing(prefix, "again")
    assert is_unfinished(post_prefix) == expected
    assert len(read_chain(post_prefix)[0].weights) == 8 * draw_count


@pytest.mark.parametrize(
    ("chi2", "expected"), [(20, []), (70, ["Bad fit: chi2 = 70.0"]), (24197, ["The model does not d"])]
)
def test_goodness_of_fit_excludes_log_determinant(tmp_path, chi2, expected):
    chain, _ = read_chain(write_chain(tmp_path / "chain", draw_samples(), min_chi2=chi2 + 60, version=VERSION_RECORD))
    assert str(*chain.goodness_of_fit) == f"unit: lowest chi2 = {chi2:.1f} for 22 data points."
    assert [flag[:20] for flag in list_flag_messages(chain)] == expected


def test_goodness_of_fit_without_recorded_count(tmp_path):
    chain, _ = read_chain(write_chain(tmp_path / "chain", draw_samples(), min_chi2=80))
    assert "(-2 ln L) = 80.0" in str(*chain.goodness_of_fit)
    assert list_flag_messages(chain) == []


@pytest.mark.parametrize(("experiments", "data_point_count"), [("'heft'", 22), ("'heft', 'bao'", None)])
def test_goodness_of_fit_of_montepython_chain(tmp_path, experiments, data_point_count):
    record = write_chain(tmp_path / "run", [], version=VERSION_RECORD).with_suffix(".updated.yaml")
    record.rename(tmp_path / "heft_run.yaml")
    parameters = "".join(f"data.parameters['{name}'] = [0, -100, 100, 1, 1, 'nuisance']\n" for name in PARAMS)
    (tmp_path / "log.param").write_text(f"data.experiments=[{experiments}]\n{parameters}")
    np.savetxt(tmp_path / "chain__1.txt", np.column_stack([np.ones(500), np.full(500, 530), draw_samples()[0]]))
    (goodness,) = read_chain(tmp_path)[0].goodness_of_fit
    assert (goodness.chi2, goodness.data_point_count) == (1000 if data_point_count else 1060, data_point_count)


def test_flags_appear_in_text_latex_and_legend(tmp_path):
    good_prefix = write_chain(tmp_path / "good", draw_samples(), min_chi2=80, version=VERSION_RECORD)
    bad_prefix = write_chain(tmp_path / "bad", draw_samples(4, 50), min_chi2=24257, version=VERSION_RECORD)
    output = run_heft("compare", good_prefix, bad_prefix, "-o", tmp_path / "plot.png")
    assert re.search(r"good +bad\n +DID NOT FINISH\n +BAD FIT\n", output)
    assert "lowest chi2 = 20.0 for 22 data points" in output
    latex = (tmp_path / "plot.tex").read_text()
    assert " &  & DID NOT FINISH \\\\\n &  & BAD FIT \\\\\n" in latex
    assert (
        r"bad: The model does not describe the data: chi2 = 24197.0 for 22 data points. Likely causes: D\_ell" in latex
    )
    (legend,) = build_triangle_plot([read_chain(bad_prefix)[0]], ["a"], {}).legends
    assert [text.get_text() for text in legend.get_texts()] == ["bad\nDID NOT FINISH\nBAD FIT"]


@pytest.mark.parametrize(
    ("draw_values", "bound", "expected"),
    [
        (lambda rng: rng.lognormal(0, 2, 4000), None, False),
        (lambda rng: rng.lognormal(0, 1, 4000), 0, False),
        (lambda rng: 0.001 + rng.exponential(1, 4000), 0.001, True),
        (lambda rng: rng.uniform(0, 1, 400), 0, True),
        (lambda rng: (values := rng.normal(1.5, 1, 4000))[values > 0], 0, True),
        (lambda rng: (values := rng.normal(3, 1, 4000))[values > 0], 0, False),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_truncation_needs_density_at_bound(draw_values, bound, expected, sign):
    values = draw_values(np.random.default_rng(0))
    limits = sorted([sign * (values.min() / 28 if bound is None else bound), sign * np.inf])
    chain = Chain("a", {"As": sign * values}, np.ones(len(values)), np.array([]), {"As": tuple(limits)})
    assert any("Truncated" in flag for flag in list_flag_messages(chain)) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("nan " * 8, "weight is nan"),
        ("1 1 nan 0 1 1 1 1", "a is nan"),
        ("1 1 0 inf 1 1 1 1", "b is inf"),
        ("1 1 0 0 1 1 1 nan", "chi2__unit is nan"),
        ("-1 1 0 0 1 1 1 1", "weight is negative"),
        ("1 1 0", "8 space-separated values (found 3)"),
        ("1 1 0,5 0 1 1 1 1", "'0,5'"),
    ],
)
def test_invalid_row_is_rejected_with_file_and_line(tmp_path, row, cause):
    prefix = write_chain(tmp_path / "chain", draw_samples())
    lines = prefix.with_suffix(".2.txt").read_text().split("\n")
    lines[300] = row
    prefix.with_suffix(".2.txt").write_text("\n".join(lines))
    message = run_failing_command(tmp_path, "compare", prefix, "-o", tmp_path / "plot.png")
    assert "chain.2.txt, line 301" in message
    assert cause in message


def test_derived_parameter_with_nan_is_omitted_and_located(tmp_path):
    prefix = write_chain(tmp_path / "chain", draw_samples(1))
    path = prefix.with_suffix(".1.txt")
    derived = np.where(np.arange(500) == 9, np.nan, 1.0)
    np.savetxt(path, np.column_stack([np.loadtxt(path), derived]), header=path.read_text().split("\n")[0][2:] + " c")
    chain, _ = read_chain(prefix)
    assert list(chain.columns) == ["a", "b"]
    assert (
        list_flag_messages(chain)[-1]
        == f"{path}, line 11 (row 10 of the samples): c is nan, so that parameter is omitted."
    )


def test_files_with_reordered_columns_are_rejected(tmp_path):
    prefix = write_chain(tmp_path / "chain", draw_samples())
    path = prefix.with_suffix(".2.txt")
    path.write_text(path.read_text().replace(" a b ", " b a "))
    assert "different columns" in run_failing_command(tmp_path, "compare", prefix, "-o", tmp_path / "plot.png")


def test_chain_files_are_registered_as_inputs(tmp_path):
    with record_inputs() as paths:
        read_chain(write_chain(tmp_path / "chain", draw_samples()))
    assert set(paths) == set(tmp_path.resolve().iterdir())
