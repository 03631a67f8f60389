"""Brute-force reference for the bispectrum's sums over closed triangles of modes."""

import numpy as np


def list_shell_modes(shell_count, width):
    """Return every integer wavevector of shells 1 to `shell_count`, and its shell."""
    max_mode_number = int((shell_count + 0.5) * width)
    n = np.indices((2 * max_mode_number + 1,) * 3).reshape(3, -1).T - max_mode_number
    shell = (np.linalg.norm(n, axis=1) / width + 0.5).astype(int)
    is_in_shells = (shell >= 1) & (shell <= shell_count)
    return n[is_in_shells], shell[is_in_shells]


def sum_triangles_brute_force(n, shell, values, period=64):
    """Return the sum of products of `values` over closed triples, and their number, by shells [i, j, l]."""
    shape = (shell.max() + 1,) * 3
    mode_indices = np.full((period,) * 3, -1)
    mode_indices[*n.T] = np.arange(len(n))
    closing_indices = mode_indices[*np.moveaxis(-(n[:, None] + n) % period, -1, 0)]
    a, b = np.nonzero(closing_indices >= 0)
    c = closing_indices[a, b]
    bins = np.ravel_multi_index((shell[a], shell[b], shell[c]), shape)
    sums = np.bincount(bins, (values[a] * values[b] * values[c]).real, np.prod(shape))
    return sums.reshape(shape), np.bincount(bins, minlength=np.prod(shape)).reshape(shape)
