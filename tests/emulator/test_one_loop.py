import numpy as np
import pytest

from heft_likelihoods.cosmology.power_spectra import FIELDS, get_pair_index
from heft_likelihoods.emulator import load_emulator
from heft_likelihoods.emulator.one_loop import OneLoop
from heft_likelihoods.training.teachers.aemulus import Aemulus

pytest.importorskip("velocileptors")

POINT = {"H0": 67.36, "ombh2": 0.02237, "omch2": 0.12, "As": 2.083e-9, "ns": 0.9649, "mnu": 0.06, "w": -1.0}
K = np.geomspace(1e-4, 30, 700)


def test_quadratic_spectra_tend_to_gaussian_limits():
    p_cb = load_emulator().linear_spectra(POINT, 1, K)[1]
    spectra = OneLoop(K, p_cb[0]).compute_spectra(K, p_cb)[0, :, 0]
    white_noise = 2 * np.trapezoid((K * p_cb[0]) ** 2, K) / (2 * np.pi**2)
    pairs = [get_pair_index(3, 3), get_pair_index(4, 3), get_pair_index(4, 4)]
    assert spectra[pairs] == pytest.approx(white_noise * np.array([1, 2 / 3, 4 / 9]), rel=2e-3)


def test_all_pairs_match_aemulus_at_low_k(shared):
    aemulus = Aemulus(shared / "aemulus_nu" / "weights.npz")
    p_m, p_cb = load_emulator().linear_spectra(POINT, [0, 1], aemulus.k)
    actual = OneLoop(K, load_emulator().linear_spectra(POINT, 1, K)[1, 0]).compute_spectra(aemulus.k, p_cb, p_m)
    expected = aemulus.compute_spectra(POINT, aemulus.compute_sigma8(POINT, [0, 1]))
    ratio = (actual / expected)[..., (aemulus.k > 0.015) & (aemulus.k < 0.045)]
    assert ratio[:, :6] == pytest.approx(1, abs=0.004)
    assert np.median(ratio, axis=-1) == pytest.approx(1, abs=0.025)


def test_redshift_rescaling_matches_direct_integration():
    p_cb = load_emulator().linear_spectra(POINT | {"mnu": 0.4}, [0, 1], K)[1]
    rescaled, direct = (OneLoop(K, reference).compute_spectra(K, p_cb[:1])[0][:, K < 0.5] for reference in p_cb[::-1])
    assert rescaled[:6] == pytest.approx(direct[:6], rel=3e-3)
    assert np.all(abs(rescaled - direct) < 0.015 * abs(direct).max(-1, keepdims=True))


def test_field_subset_selects_matching_pairs():
    p_m, p_cb = load_emulator().linear_spectra(POINT, 0.5, K)
    loops = OneLoop(K, p_cb[0])
    all_spectra = loops.compute_spectra(K, p_cb, p_m, FIELDS)
    subset = loops.compute_spectra(K, p_cb, fields=("cb", "s2", "nabla2"))
    assert np.array_equal(
        subset, all_spectra[:, [get_pair_index(*pair) for pair in [(1, 1), (4, 1), (4, 4), (6, 1), (6, 4), (6, 6)]]]
    )
    assert subset[0, 3, K < 1e-3] == pytest.approx(-(K**2 * p_cb[0])[K < 1e-3], rel=1e-3)
