import subprocess
import sys

import numpy as np
import pytest
from closed_triangles import list_shell_modes, sum_triangles_brute_force
from clumps import CLUMP_RADIUS, MEAN_MEMBER_COUNT, sample_clumps

from heft_likelihoods import InputError
from heft_likelihoods.sbi.bispectrum import box_bispectrum, build_bispectrum_shells, field_bispectrum
from heft_likelihoods.sbi.triangles import find_wrapped_bins, list_triangle_bins
from heft_likelihoods.simulation.mesh import compute_interlaced_modes

BOX = 100.0
KF = 2 * np.pi / BOX


def compute_direct_sum(points, w, shell_count, width):
    """Return k, P0, and B0 and the counts by [i, j, l], without a mesh."""
    n, shell = list_shell_modes(shell_count, width)
    plane_waves = np.exp(-1j * KF * n @ points.T) / w.sum()
    delta, squared_weight_modes = plane_waves @ w, plane_waves @ w**2 / w.sum()
    k, power, cross_power = (
        np.bincount(shell, values.real)[1:] / np.bincount(shell)[1:]
        for values in (KF * np.linalg.norm(n, axis=1), delta * delta.conj(), delta * squared_weight_modes.conj())
    )
    sums, counts = sum_triangles_brute_force(n, shell, delta)
    p = np.append(0, cross_power)
    b0 = sums / np.maximum(counts, 1) - (p[:, None, None] + p[:, None] + p) + 2 * np.sum(w**3) / w.sum() ** 3
    return k, BOX**3 * (power - w @ w / w.sum() ** 2), BOX**6 * b0, counts


@pytest.mark.parametrize(("shell_count", "width", "is_weighted"), [(6, 1, False), (4, 1.45, True), (7, 0.7, False)])
def test_default_grid_matches_direct_sum(shell_count, width, is_weighted):
    rng = np.random.default_rng(shell_count)
    points = sample_clumps(rng, 40, BOX)
    w = 1e14 * rng.lognormal(0, 0.5, len(points)) if is_weighted else np.ones(len(points))
    k, p0, b0, counts = compute_direct_sum(points, w, shell_count, width)
    result = box_bispectrum(points, BOX, shell_count * width * KF, width * KF, weights=w if is_weighted else None)
    expected_triangles = [triangle for triangle in list_triangle_bins(shell_count).tolist() if counts[*triangle]]
    assert result.triangles.tolist() == expected_triangles
    bins = tuple(result.triangles.T)
    np.testing.assert_array_equal(result.counts, counts[bins])
    np.testing.assert_allclose(result.k, k)
    np.testing.assert_allclose(result.P0, p0, 3e-4)
    np.testing.assert_allclose(result.B0, b0[bins], 1e-3, 3e-4 * np.median(b0[bins]))
    first, second, third = result.P0[result.triangles.T - 1]
    np.testing.assert_allclose(result.Q0, result.B0 / (first * second + first * third + second * third))


def test_empty_bins_are_omitted():
    result = box_bispectrum(sample_clumps(np.random.default_rng(0), 40, BOX), BOX, 4.9 * KF, 0.7 * KF)
    assert [1, 1, 1] not in result.triangles.tolist()  # shell 1 holds only the six modes along the axes
    assert np.isfinite(result.Q0).all()


def test_second_order_field_matches_tree_level():
    size, shell_count = 18, 5  # products of two modes of these shells don't alias into them
    n, shell = list_shell_modes(shell_count, 1)
    k = np.stack(np.meshgrid(*[np.fft.fftfreq(size, 1 / size)] * 3, indexing="ij"))
    k2 = np.maximum((k**2).sum(axis=0), 1)
    power = np.zeros(k2.shape)
    power[*n.T] = 0.1 / k2[*n.T] ** 0.5

    def compute_second_order(modes):
        delta = np.fft.ifftn(modes, norm="forward").real
        gradient, displacement = (
            np.fft.ifftn(1j * k * f * modes, axes=(1, 2, 3), norm="forward").real for f in (1, 1 / k2)
        )
        tidal_field = np.fft.ifftn(k * k[:, None] / k2 * modes, axes=(2, 3, 4), norm="forward").real
        tidal_square = (tidal_field**2).sum(axis=(0, 1))
        return delta, 5 / 7 * delta**2 - (gradient * displacement).sum(axis=0) + 2 / 7 * tidal_square

    measured = []
    for white_noise in np.fft.fftn(np.random.default_rng(0).normal(size=(100, size, size, size)), axes=(1, 2, 3)):
        first, second = compute_second_order(white_noise / abs(white_noise) * np.sqrt(power / BOX**3))
        # Opposite linear fields cancel the Gaussian noise, which is of lower order than the signal.
        pair = [field_bispectrum(sign * first + second, BOX, shell_count * KF, KF) for sign in (1, -1)]
        measured.append((pair[0].B0 + pair[1].B0) / 2)

    # F₂(k₁, k₂) P₁ P₂, averaged over the triangles of each bin
    length = np.linalg.norm(n, axis=1)
    mu, ratio = n @ n.T / np.outer(length, length), length[:, None] / length
    kernel = (5 / 7 + mu / 2 * (ratio + 1 / ratio) + 2 / 7 * mu**2) * np.outer(power[*n.T], power[*n.T])
    third = (np.linalg.norm(n[:, None] + n, axis=-1) + 0.5).astype(int)
    term = np.zeros((shell_count + 1, shell_count + 1, 2 * shell_count + 2))
    np.add.at(term, (shell[:, None], shell, third), 2 * kernel)
    a, b, c = pair[0].triangles.T
    tree = (term[a, b, c] + term[b, c, a] + term[c, a, b]) / pair[0].counts
    mean, error = np.mean(measured, axis=0), np.std(measured, axis=0) / 10
    assert (abs(mean - tree) < 4 * error).all()
    assert np.average(mean / tree, weights=(tree / error) ** 2) == pytest.approx(1, abs=0.01)


def test_coarse_field_has_no_wrapped_triangles():
    field = np.random.default_rng(0).exponential(size=(12, 12, 12))
    n, shell = list_shell_modes(5, 1)
    sums, counts = sum_triangles_brute_force(n, shell, np.fft.fftn(field, norm="forward")[*n.T])
    result = field_bispectrum(field, BOX, 5 * KF, KF)
    np.testing.assert_allclose(result.B0, BOX**6 * sums[*result.triangles.T] / counts[*result.triangles.T], 1e-4)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_poisson_points_give_zero(is_weighted):
    rng = np.random.default_rng(1)
    results = [
        box_bispectrum(
            rng.uniform(0, BOX, (50, 3)), BOX, 6 * KF, KF, weights=rng.exponential(size=50) if is_weighted else None
        )
        for _ in range(150)
    ]
    for name in "P0", "B0":
        values, shot = (np.array([getattr(result, key) for result in results]) for key in (name, f"{name}_shot"))
        assert (abs(values.mean(axis=0)) < 4 * values.std(axis=0) / np.sqrt(150)).all()
        assert abs(values.mean()) < 0.05 * shot.mean()


def test_clusters_match_analytic_spectra():
    box, clump_count = 400.0, 2000
    result = box_bispectrum(sample_clumps(np.random.default_rng(2), clump_count, box), box, 0.4, 0.04)
    profile = np.exp(-((result.k * CLUMP_RADIUS) ** 2) / 2)
    assert result.nbar == pytest.approx(MEAN_MEMBER_COUNT * clump_count / box**3, rel=0.03)
    assert np.average(result.P0 / profile**2, weights=result.modes) == pytest.approx(box**3 / clump_count, rel=0.02)
    deconvolved = result.B0 / profile[result.triangles - 1].prod(axis=1)
    assert np.average(deconvolved, weights=result.counts) == pytest.approx((box**3 / clump_count) ** 2, rel=0.05)


def test_points_outside_box_are_wrapped():
    rng = np.random.default_rng(3)
    points = sample_clumps(rng, 40, BOX)
    points[:3] = 0
    shifted_points = points + BOX * rng.integers(-2, 3, points.shape)
    shifted_points[:3] = [[BOX] * 3, [-1e-20] * 3, [np.nextafter(BOX, 0)] * 3]
    expected, actual = (box_bispectrum(positions, BOX, 6 * KF, KF) for positions in (points, shifted_points))
    np.testing.assert_allclose(actual.B0, expected.B0, atol=1e-4 * np.median(expected.B0))


def test_new_point_count_does_not_recompile():
    rng = np.random.default_rng(4)
    box_bispectrum(rng.uniform(0, BOX, (100, 3)), BOX, 6 * KF, KF)
    cache_size = compute_interlaced_modes._cache_size()
    box_bispectrum(rng.uniform(0, BOX, (30_000, 3)), BOX, 6 * KF, KF)
    assert compute_interlaced_modes._cache_size() == cache_size


def test_import_loads_no_table_or_sampler_library():
    code = "import sys, heft_likelihoods.sbi.survey; assert not {'astropy', 'sacc', 'cobaya'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bin_counts_match_simbig():
    low_k_shells, high_k_shells = build_bispectrum_shells(1800, 0.25), build_bispectrum_shells(1800, 0.5, grid=360)
    assert [len(list_triangle_bins(shells.count)) for shells in (low_k_shells, high_k_shells)] == [1354, 10052]
    assert low_k_shells.size > 3 * 0.25 / (2 * np.pi / 1800)
    assert not find_wrapped_bins(low_k_shells).any()
    assert find_wrapped_bins(high_k_shells).any()
    assert build_bispectrum_shells(100, 0.3, 0.1).count == 3  # though 0.3 / 0.1 < 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"box": -1}, "box = -1"),
        ({"kmax": np.nan}, "kmax = nan"),
        ({"dk": 0}, "dk = 0"),
        ({"dk": 1}, "give 0 shells"),
        ({"dk": 1e-4}, "give 3000 shells"),
        ({"dk": 0.03}, "shell 1 without modes"),
        ({"grid": 10}, "a grid above 10"),
        ({"grid": 20_000}, "GB"),
        ({"box": 1e6}, "GB"),
        ({"positions": np.ones((3, 9))}, r"found \(3, 9\)"),
        ({"positions": [[0, 1, 2], [1, np.inf, 2], [3, 4, 5]]}, "Point 1 is not finite"),
        ({"weights": [1, 2]}, "one for each point"),
        ({"weights": [0, 0, 0]}, "positive sum"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    with pytest.raises(InputError, match=message):
        box_bispectrum(**{"positions": np.eye(3), "box": BOX, "kmax": 0.3, "dk": 0.1} | overrides)


def test_non_cubic_field_is_rejected():
    with pytest.raises(InputError, match="cube"):
        field_bispectrum(np.ones((8, 8, 9)), BOX, 0.1, 0.1)
