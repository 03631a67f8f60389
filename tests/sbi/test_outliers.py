import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.sbi.flows.outliers import fit_outlier_detector


@pytest.mark.parametrize(("suite", "sample"), [("patchy_sgc_z3", "sgc_z3"), ("nseries", "ngc_z3")])
@pytest.mark.parametrize("multipoles", [1, 3])
def test_boss_is_accepted_and_permuted_boss_rejected(shared, suite, sample, multipoles):
    directory, rng = shared / "boss_dr12_pk_bk", np.random.default_rng(0)
    mocks = np.load(directory / f"{suite}.npz")["bk"][..., :multipoles]
    boss = np.loadtxt(directory / f"bk_boss_{sample}_fkp.txt")[:, 3 : 3 + multipoles]
    detector = fit_outlier_detector({"B": mocks.reshape(len(mocks), -1)})
    detector.validate_observation({"B": boss.reshape(1, -1)}, "BOSS")
    assert detector.find_outliers({"B": np.array([rng.permutation(boss).ravel() for _ in range(200)])}).all()
    with pytest.raises(InputError, match=r"BOSS is far outside the training set: B"):
        detector.validate_observation({"B": boss[::-1].reshape(1, -1)}, "BOSS")


def test_false_positive_rate_with_few_mocks(shared):
    mocks = np.load(shared / "boss_dr12_pk_bk" / "patchy_sgc_z3.npz")["bk"][..., 0]
    assert fit_outlier_detector({"B": mocks[:84]}).find_outliers({"B": mocks[84:]}).mean() < 0.01


def test_residual_limit_follows_local_noise():
    rng = np.random.default_rng(0)
    density = np.geomspace(1e-5, 1e-2, 1000)[:, None]
    shapes = np.linspace(0, 1, 100) + rng.normal(size=(1000, 100)) * np.sqrt(1e-5 / density)
    detector = fit_outlier_detector({"n": density, "Q": shapes})
    permuted = rng.permutation(np.linspace(0, 1, 100))
    cases = {"n": np.array([[5e-3], [5e-3], [50.0]]), "Q": np.array([shapes[900], permuted, shapes[900]])}
    assert list(detector.find_outliers(cases)) == [False, True, True]


def test_jointly_inconsistent_blocks_are_rejected():
    rng = np.random.default_rng(0)
    amplitude = rng.normal(size=(2000, 1))
    blocks = {"P": amplitude + 0.1 * rng.normal(size=(2000, 1)), "n": -amplitude}
    detector = fit_outlier_detector({name: x[:1000] for name, x in blocks.items()})
    assert detector.find_outliers({name: x[1000:] for name, x in blocks.items()}).mean() < 0.01
    with pytest.raises(InputError, match=r"P with n lies .* from the nearest mocks"):
        detector.validate_observation({"P": np.ones((1, 1)), "n": np.ones((1, 1))}, "observation")
