from dataclasses import replace

import h5py
import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.bispectrum import box_bispectrum
from heft_likelihoods.sbi.flows.priors import assign_priors, estimate_prior, find_prior_mismatches
from heft_likelihoods.sbi.flows.summary_tables import build_table_schema, read_summary_table
from heft_likelihoods.sbi.flows.training_set import Prior, TrainingSet

RNG = np.random.default_rng(0)
THETA = np.column_stack([RNG.random(12), RNG.random(4).repeat(3)])  # alpha, omegam
POWER, K = RNG.random((12, 3)), np.array([0.1, 0.2, 0.3])
TEXT_OPTIONS = {"params": ["alpha", "omegam"], "summaries": ["p_*"]}
ARRAY_OPTIONS = {"names": ["alpha", "omegam"]}


def write_text_table(path, delimiter, header, **options):
    np.savetxt(path, np.hstack([THETA, POWER]), delimiter=delimiter, header=header, **options)


def write_hdf5(path, **overrides):
    with h5py.File(path, "w") as file:
        file.update({"theta": THETA, "p": POWER, "k": K} | overrides)


def write_training_set(path):
    parameters = {"alpha": THETA[:, 0], "omegam": THETA[:, 1], "mnu": np.zeros(12)}
    blocks = {"Q0": POWER, "B0": POWER}
    TrainingSet(parameters, blocks, np.arange(4).repeat(3), {"alpha": Prior(0, 1)}, {"k": K}).save(path)


@pytest.mark.parametrize(
    ("name", "write_file", "options"),
    [
        (
            "a.txt",
            lambda path: write_text_table(path, " ", "Mocks\nalpha omegam p_0 [(Mpc/h)^3] p_1 p_2\n----"),
            TEXT_OPTIONS,
        ),
        (
            "a.csv",
            lambda path: write_text_table(
                path, ",", '"alpha","omegam",p_0, p_1,p_2', comments="", encoding="utf-8-sig"
            ),
            TEXT_OPTIONS,
        ),
        (
            "a.tsv",
            lambda path: write_text_table(path, "\t", "alpha\tomegam\tP (low)\tP [2]\tP 3"),
            TEXT_OPTIONS | {"summaries": ["*[2:]"]},
        ),
        (
            "b.txt",
            lambda path: write_text_table(path, " ", ""),
            ARRAY_OPTIONS | {"params": ["table[:2]"], "summaries": ["table[-3:]"]},
        ),
        ("a.npz", lambda path: np.savez(path, theta=THETA, p=POWER[:, None], k=K), ARRAY_OPTIONS),
        (
            "b.npz",
            lambda path: np.savez(path, theta=THETA, p=POWER, box=np.arange(4).repeat(3)),
            ARRAY_OPTIONS | {"groups": "box"},
        ),
        ("a.hdf5", write_hdf5, ARRAY_OPTIONS),
        ("training.npz", write_training_set, {}),
    ],
)
def test_all_formats_give_same_mocks(tmp_path, name, write_file, options):
    write_file(tmp_path / name)
    table = read_summary_table(tmp_path / name)
    schema, _ = build_table_schema(table, **options)
    mocks = schema.read_mocks(table)
    assert list(mocks.parameters) == ["omegam", "alpha"]
    np.testing.assert_allclose(np.hstack([mocks.theta, *mocks.summaries.values()]), np.hstack([THETA[:, ::-1], POWER]))
    assert np.array_equal(mocks.groups, mocks.groups[::3].repeat(3))
    assert len(set(mocks.groups)) == 4
    np.savetxt(tmp_path / "vector.txt", POWER[5])
    for observation in (
        schema.read_observation(tmp_path / name, row=5),
        schema.read_observation(tmp_path / "vector.txt"),
    ):
        np.testing.assert_allclose(*observation.values(), POWER[[5]])


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"summaries": ["pp"]}, "no array 'pp'. Did you mean 'p'"),
        ({}, {"summaries": ["p[3:]"]}, "is empty, since p has 3 columns"),
        ({}, {"summaries": ["theta[1:]"]}, "include the parameter theta_1"),
        ({}, {"names": ["a"]}, "2 parameters, but --names has 1"),
        ({}, {"names": ["a", "a"]}, "invalid parameter name 'a'"),
        ({}, {"names": ["a", "b c"]}, "invalid parameter name 'b c'"),
        ({}, {"groups": "p"}, "several columns"),
        ({}, {"groups": "bx"}, "no array 'bx'"),
        ({"p": np.where(POWER[4, 1] == POWER, np.nan, POWER)}, {}, "p is nan in row 4, column 1"),
        ({"p": POWER[:9]}, {"summaries": ["p"]}, "p has 9 rows, but there are 12"),
        ({"p": POWER[:9]}, {}, "give --summaries"),
        ({"p": POWER + 0j}, {}, "expected real numbers"),
    ],
)
def test_invalid_selection_is_rejected(tmp_path, overrides, options, message):
    write_hdf5(tmp_path / "a.h5", **overrides)
    table = read_summary_table(tmp_path / "a.h5")
    with pytest.raises(InputError, match=message):
        build_table_schema(table, **options)[0].read_mocks(table)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"Q0": POWER[0], "k": 1.01 * K}, "k contains 0.101 where the mocks have 0.1"),
        ({"Q0": POWER[0, :2], "k": K[:2]}, r"k has shape \(2,\)"),
        ({"Q0": POWER[0, :2]}, "each mock had 3 values"),
        ({"q0": POWER[0]}, "lacks 'Q0'"),
        ({"Q0": POWER}, "contains 12 measurements"),
    ],
)
def test_observation_with_other_binning_is_rejected(tmp_path, arrays, message):
    write_training_set(tmp_path / "training.npz")
    np.savez(tmp_path / "observed.npz", **arrays)
    with pytest.raises(InputError, match=message):
        build_table_schema(read_summary_table(tmp_path / "training.npz"))[0].read_observation(tmp_path / "observed.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5", "a.npy", "a.txt"])
def test_corrupt_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text("a a\n1 2\n")
    with pytest.raises(InputError, match=r"not a complete|'a' twice"):
        read_summary_table(tmp_path / name)


@pytest.mark.parametrize(
    ("header", "options"),
    [
        (",alpha,omegam,P(k=0.1),P(k=0.2),P(k=0.3)", {"params": ["alpha", "omegam"], "summaries": ["P*"]}),
        (",0,1,2,3,4", ARRAY_OPTIONS | {"params": ["table[:2]"], "summaries": ["table[2:]"]}),
    ],
)
def test_pandas_index_and_labels_are_not_data(tmp_path, header, options):
    rows = [",".join(map(str, [index, *row])) for index, row in enumerate(np.hstack([THETA, POWER]))]
    (tmp_path / "a.csv").write_text("\n".join([header, *rows]))
    table = read_summary_table(tmp_path / "a.csv")
    mocks = build_table_schema(table, **options)[0].read_mocks(table)
    np.testing.assert_equal(np.hstack([mocks.theta, *mocks.summaries.values()]), np.hstack([THETA[:, ::-1], POWER]))


def test_names_that_permute_header_are_rejected(tmp_path):
    write_text_table(tmp_path / "a.txt", " ", "alpha omegam p_0 p_1 p_2")
    with pytest.raises(InputError, match="would rename column 'alpha' to 'omegam'"):
        build_table_schema(read_summary_table(tmp_path / "a.txt"), names=["omegam", "alpha"], **TEXT_OPTIONS)


def test_transposed_observation_is_rejected(tmp_path):
    multipoles = np.stack([POWER, 2 * POWER], axis=1)
    np.savez(tmp_path / "mocks.npz", theta=THETA, p=multipoles)
    schema, _ = build_table_schema(read_summary_table(tmp_path / "mocks.npz"))
    np.savez(tmp_path / "same.npz", p=multipoles[0])
    np.testing.assert_equal(schema.read_observation(tmp_path / "same.npz"), {"p": [[*POWER[0], *2 * POWER[0]]]})
    np.savez(tmp_path / "transposed.npz", p=multipoles[0].T)
    np.savetxt(tmp_path / "transposed.txt", multipoles[0].T)
    for name in "transposed.npz", "transposed.txt":
        with pytest.raises(InputError, match=r"has shape \(3, 2\)"):
            schema.read_observation(tmp_path / name)


def test_groups_accept_slice_selector(tmp_path):
    np.save(tmp_path / "a.npy", np.column_stack([np.arange(6).repeat(2), THETA, POWER]))
    table = read_summary_table(tmp_path / "a.npy")
    schema, _ = build_table_schema(table, ["table[1:3]"], summaries=["table[3:]"], groups="table[:1]")
    assert list(schema.read_mocks(table).groups) == list(np.arange(6).repeat(2))


def test_row_starting_with_nan_is_not_header(tmp_path):
    (tmp_path / "a.csv").write_text("omegam,p\nNaN,1\n0.3,2\n")
    with pytest.raises(InputError, match="omegam is nan in row 0"):
        build_table_schema(read_summary_table(tmp_path / "a.csv"), ["omegam"], summaries=["p"])


def test_bispectrum_observation_must_match_mock_geometry(tmp_path):
    points = np.random.default_rng(0).random((500, 3))
    for box in 100, 110:
        box_bispectrum(box * points, box, kmax=0.31, dk=0.1).save(tmp_path / f"{box}.npz", {})
    measurement = np.load(tmp_path / "100.npz")
    blocks = {name: np.tile(measurement[name], (12, 1)) for name in ("P0", "Q0", "nbar")}
    binning = {name: measurement[name] for name in ("triangles", "k", "box", "grid")}
    TrainingSet({"alpha": THETA[:, 0]}, blocks, np.arange(12), binning=binning).save(tmp_path / "training.npz")
    schema, _ = build_table_schema(read_summary_table(tmp_path / "training.npz"))
    np.testing.assert_equal(schema.read_observation(tmp_path / "100.npz"), {name: x[:1] for name, x in blocks.items()})
    with pytest.raises(InputError, match="the mocks' binning"):
        schema.read_observation(tmp_path / "110.npz")
    for name, message in ("fiducial_omegam", "is a survey"), ("fkp_power", "lacks fkp_power"):
        with pytest.raises(InputError, match=message):
            replace(schema, binning=schema.binning | {name: 0.31}).read_observation(tmp_path / "100.npz")


def test_prior_is_estimated_from_values():
    rng, rows = np.random.default_rng(0), np.arange(2000)
    uniform_prior = estimate_prior(rng.uniform(2, 3, 2000), rows)
    normal_prior = estimate_prior(Prior(0.7, 1.3, 1, 0.2).distribution.rvs(2000, random_state=rng), rows)
    assert (uniform_prior.low, uniform_prior.high) == pytest.approx((2, 3), abs=0.003)
    assert uniform_prior.scale is None
    assert (normal_prior.loc, normal_prior.scale) == pytest.approx((1, 0.2), abs=0.02)  # its draws scatter by only 0.15
    assert normal_prior.compute_log_density(1.2) == pytest.approx(normal_prior.distribution.logpdf(1.2))


def test_skewed_or_correlated_values_mismatch_prior():
    a, b, c = np.random.default_rng(0).random((3, 400))
    parameters = {"a": a, "skewed": b**2, "c": c, "correlated": np.where(b < 0.5, a, 1 - c)}
    mocks = TrainingSet(parameters, {}, np.arange(400))
    assert find_prior_mismatches(mocks, dict.fromkeys(parameters, Prior(0, 1))) == ["skewed", "correlated"]


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"alfa": Prior(0, 1)}, "Did you mean 'alpha'"),
        ({"alpha": Prior(1, 0)}, "low < high"),
        ({"alpha": Prior(0, 1, 0.5, 0)}, "positive width"),
        ({"alpha": Prior(0, np.inf)}, "finite"),
        ({"alpha": Prior(0.5, 1)}, "outside its prior"),
    ],
)
def test_invalid_prior_is_rejected(priors, message):
    with pytest.raises(InputError, match=message):
        assign_priors(TrainingSet({"alpha": THETA[:, 0]}, {"p": POWER}, np.arange(12)), priors)
