"""Two halo finders for the solver's particles: spherical overdensity, and friends-of-friends."""

from collections.abc import Callable
from itertools import product

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from heft_likelihoods.simulation.galaxies.halos import MIN_HALO_PARTICLE_COUNT, Epoch, Halos, wrap_positions
from heft_likelihoods.simulation.galaxies.nfw import infer_concentration
from heft_likelihoods.simulation.mesh import paint_particles

OVERDENSITY = 100.0
"""Force softening enlarges halos, so this overdensity gives roughly the masses that 200 gives in a full N-body code."""
LINKING_LENGTH = 0.2

_MIN_PEAK_PARTICLE_COUNT = 1.5  # particles in a cell of half the mean spacing
_CORE_PARTICLE_COUNT = 12  # nearest particles, whose centre of mass is a halo's centre
_RECENTRING_ITERATION_COUNT = 3
_LEAF_SIZE = 32
_SEARCH_EXTENSION_FRACTION = 0.8  # of the overdensity threshold
_SEARCH_GROWTH_FACTOR = 3


_paint_particles = jax.jit(paint_particles, static_argnames="size")


def find_overdensity_halos(
    epoch: Epoch, positions: ArrayLike, velocities: ArrayLike, overdensity: float = OVERDENSITY
) -> Halos:
    """Find spheres around density peaks whose mean density is `overdensity` times that of the box.

    `positions` in Mpc/h and `velocities` in km/s have shape (particle_count, 3). Subhalos are excluded.
    """
    tree = _build_periodic_tree(positions, epoch.box)
    centres = _find_density_peaks(positions, epoch.box, 2 * round(tree.n ** (1 / 3)))
    for _ in range(_RECENTRING_ITERATION_COUNT):
        core_indices = tree.query(centres, _CORE_PARTICLE_COUNT)[1]
        core_offsets = _compute_offsets(tree.data[core_indices], centres[:, None], epoch.box)
        centres = wrap_positions(centres + core_offsets.mean(axis=1), epoch.box)
    unit_radius = epoch.box * np.cbrt(3 / (4 * np.pi * overdensity * tree.n))
    counts = _count_members(tree, centres, unit_radius)
    is_resolved = counts >= MIN_HALO_PARTICLE_COUNT
    centres, radii = centres[is_resolved], unit_radius * np.cbrt(counts[is_resolved])
    host_indices = select_host_indices(centres, radii, epoch.box)
    centres, radii = centres[host_indices], radii[host_indices]
    halo_indices, member_indices = _find_points_in_spheres(tree, centres, radii)
    offsets = _compute_offsets(tree.data[member_indices], centres[halo_indices], epoch.box)
    return _build_halos(epoch, tree.n, halo_indices, centres, offsets, np.asarray(velocities)[member_indices], radii)


def find_fof_halos(
    epoch: Epoch, positions: ArrayLike, velocities: ArrayLike, linking_length: float = LINKING_LENGTH
) -> Halos:
    """Find friends-of-friends groups (Davis et al. 1985), with `linking_length` in mean particle spacings.

    `positions` in Mpc/h and `velocities` in km/s have shape (particle_count, 3).
    """
    tree = _build_periodic_tree(positions, epoch.box)
    pairs = tree.query_pairs(linking_length * epoch.box / np.cbrt(tree.n), output_type="ndarray")
    adjacency = coo_array((np.ones(len(pairs), bool), pairs.T), (tree.n,) * 2)
    _, group_labels = connected_components(adjacency, directed=False)
    member_indices = np.flatnonzero(np.bincount(group_labels)[group_labels] >= MIN_HALO_PARTICLE_COUNT)
    _, first_members, halo_indices = np.unique(group_labels[member_indices], return_index=True, return_inverse=True)
    anchors = tree.data[member_indices[first_members]]
    offsets = _compute_offsets(tree.data[member_indices], anchors[halo_indices], epoch.box)
    mean_offsets = _average_by_halo(halo_indices, offsets)
    centres, offsets = wrap_positions(anchors + mean_offsets, epoch.box), offsets - mean_offsets[halo_indices]
    radii = epoch.box * np.cbrt(3 * np.bincount(halo_indices) / (4 * np.pi * OVERDENSITY * tree.n))
    return _build_halos(epoch, tree.n, halo_indices, centres, offsets, np.asarray(velocities)[member_indices], radii)


def select_host_indices(centres: NDArray, radii: NDArray, box: float) -> NDArray:
    """Select the indices of the spheres whose centres lie outside every larger sphere."""
    order = np.argsort(-radii, kind="stable")
    larger, smaller = _find_points_in_spheres(_build_periodic_tree(centres[order], box), centres[order], radii[order])
    return np.delete(order, smaller[smaller > larger])


FINDERS: dict[str, Callable[[Epoch, ArrayLike, ArrayLike], Halos]] = {
    "overdensity": find_overdensity_halos,
    "friends": find_fof_halos,
}


def _build_periodic_tree(positions: ArrayLike, box: float) -> KDTree:
    return KDTree(wrap_positions(positions, box), _LEAF_SIZE, compact_nodes=False, balanced_tree=False, boxsize=box)


def _compute_offsets(positions: NDArray, origins: NDArray, box: float) -> NDArray:
    """Compute minimum-image separations in the periodic box."""
    return (positions - origins + box / 2) % box - box / 2


def _find_density_peaks(positions: ArrayLike, box: float, size: int) -> NDArray:
    """Find the positions of the local maxima of the mesh density that exceed `_MIN_PEAK_PARTICLE_COUNT`."""
    counts = np.asarray(_paint_particles(positions, box, size))
    nodes = np.transpose(np.unravel_index(np.flatnonzero(counts > _MIN_PEAK_PARTICLE_COUNT), counts.shape))
    for offset in product((-1, 0, 1), repeat=3):
        nodes = nodes[counts[*nodes.T] >= counts[*((nodes + offset) % size).T]]
    return nodes * (box / size)


def _count_members(tree: KDTree, centres: NDArray, unit_radius: float) -> NDArray:
    """Compute, for each centre, the largest n whose nth nearest particle lies within `unit_radius` × ∛n."""
    counts = np.zeros(len(centres), int)
    active_indices = np.arange(len(centres))
    neighbour_count = 2 * MIN_HALO_PARTICLE_COUNT
    while len(active_indices):
        n = np.arange(1, neighbour_count + 1)
        max_distance = unit_radius * np.cbrt(neighbour_count)
        distances = tree.query(centres[active_indices], neighbour_count, distance_upper_bound=max_distance)[0]
        counts[active_indices] = (n * (distances <= unit_radius * np.cbrt(n))).max(axis=1)
        # A sphere just below the overdensity threshold may exceed it at a larger radius.
        active_indices = active_indices[np.isfinite(distances[:, int(_SEARCH_EXTENSION_FRACTION * neighbour_count)])]
        neighbour_count *= _SEARCH_GROWTH_FACTOR
    return counts


def _find_points_in_spheres(tree: KDTree, centres: NDArray, radii: NDArray) -> tuple[NDArray, NDArray]:
    """Find the sphere index and the point index of every point within every sphere."""
    indices_by_sphere = tree.query_ball_point(centres, radii, return_sorted=False)
    point_indices = np.concatenate([np.zeros(0, int), *indices_by_sphere])
    return np.repeat(np.arange(len(indices_by_sphere)), [len(indices) for indices in indices_by_sphere]), point_indices


def _average_by_halo(halo_indices: NDArray, values: NDArray) -> NDArray:
    """Average `values`, shape (member_count, column_count), over the members of each halo."""
    return np.transpose([np.bincount(halo_indices, column) for column in values.T]) / np.bincount(halo_indices)[:, None]


def _build_halos(
    epoch: Epoch,
    particle_count: int,
    halo_indices: NDArray,
    centres: NDArray,
    offsets: NDArray,
    velocities: NDArray,
    radii: NDArray,
) -> Halos:
    """Build the catalogue from each member particle's halo index, offset from its halo's centre, and velocity."""
    mass = np.bincount(halo_indices) * (epoch.density * epoch.box**3 / particle_count)
    mean_radius = _average_by_halo(halo_indices, np.linalg.norm(offsets, axis=1, keepdims=True))[:, 0] / radii
    return Halos(epoch, mass, centres, _average_by_halo(halo_indices, velocities), infer_concentration(mean_radius))
