import numpy as np
import pytest
from closed_triangles import list_shell_modes, sum_triangles_brute_force

from heft_likelihoods.sbi import triangles
from heft_likelihoods.sbi.triangles import compute_triangle_sums, count_triangles, list_triangle_bins
from heft_likelihoods.simulation.shells import Shells


@pytest.mark.parametrize(
    ("size", "shell_count", "width"),
    [(20, 6, 1), (27, 3, 1.7), (32, 3, 2), (16, 6, 0.8), (14, 6, 1), (15, 4, 1.6)],
    ids=["fundamental", "odd mesh", "modes on boundaries", "thin", "wrapped", "wrapped on an odd mesh"],
)
def test_sums_and_counts_match_brute_force(size, shell_count, width, monkeypatch):
    monkeypatch.setattr(triangles, "SLAB_CELL_COUNT", 1000)
    field = np.random.default_rng(size).exponential(size=(size,) * 3)
    n, shell = list_shell_modes(shell_count, width)
    sums, counts = sum_triangles_brute_force(n, shell, np.fft.fftn(field)[*n.T], period=size)
    shells, bins = Shells(1.0, size, shell_count, width), tuple(list_triangle_bins(shell_count).T)
    np.testing.assert_array_equal(count_triangles(shells), counts[bins])
    measured = compute_triangle_sums(shells, shells.select_modes(np.fft.rfftn(field)))
    assert (abs(measured - sums[bins]) < 1e-5 * size**4.5 * np.sqrt(counts[bins] + 100)).all()


def test_counts_are_exact_beyond_float32():
    shells = Shells(1.0, 96, 10, 3)
    n, shell = list_shell_modes(10, 3)
    masks = np.zeros((11, 96, 96, 96))
    masks[shell, *n.T] = 1
    pairs = np.rint(np.fft.irfftn(np.fft.rfftn(masks[10]) * np.fft.rfftn(masks[9])))
    is_selected = (list_triangle_bins(10)[:, :2] == [10, 9]).all(axis=1)
    expected = [np.sum(pairs * mask) for mask in masks[1:10]]
    assert max(expected) > 2**24
    np.testing.assert_array_equal(count_triangles(shells)[is_selected], expected)


def test_bin_order_matches_simbig():
    expected = [[1, 1, 1], [2, 1, 1], [2, 2, 1], [2, 2, 2], [3, 2, 1], [3, 2, 2], [3, 3, 1], [3, 3, 2], [3, 3, 3]]
    assert list_triangle_bins(3).tolist() == expected
