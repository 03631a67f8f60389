"""The bispectrum of a survey: galaxies minus scaled randoms, with the weights of Feldman, Kaiser & Peacock 1994."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.cosmology.parameters import PLANCK
from heft_likelihoods.sbi.bispectrum import Bispectrum, build_bispectrum_shells, measure_point_bispectrum
from heft_likelihoods.sbi.catalogues import Catalogue
from heft_likelihoods.simulation.galaxies.footprint import compute_unit_vectors
from heft_likelihoods.simulation.galaxies.survey_geometry import build_distance_spline

__all__ = ["Weighting", "survey_bispectrum"]

FKP_POWER = 1e4  # (Mpc/h)³, as in BOSS
_SQUARE_DEGREE = np.radians(1) ** 2
_SKY_SAMPLE_SIZE = 200_000  # randoms that trace the footprint
_MAX_SLICE_COUNT = 100  # radial slices, each with an equal number of randoms
_MAX_DENSITY_RATIO = 2  # beyond it, a density column is in other units or belongs to another sample
_AREA_BIAS = 0.005  # bounds the relative bias of `estimate_footprint_area`, whose scatter is 1 / √(sample size)
_TAIL_FRACTION = 0.1  # of the randoms at each end of n(z), where slices don't resolve the density
_MIN_SKY_POSITION_COUNT = 100
_MAX_OUTSIDE_FRACTION = 0.01  # of one catalogue, outside the other's footprint or redshift range
_REDSHIFT_EDGE_ALLOWANCE = 30  # over a catalogue's length, bounds the part of n(z) beyond its extreme redshifts


@dataclass(frozen=True)
class Weighting:
    """The settings of a survey's distances and FKP weights.

    Attributes:
        omegam: Ω_m of the fiducial flat ΛCDM cosmology.
        fkp_power: P in 1 / (1 + n P), in (Mpc/h)³; 0 disables FKP weights. The default is the catalogues' `fkp`
            columns, or else `FKP_POWER`.
        area: Footprint area in deg², for the density. The default is estimated from the randoms.
    """

    omegam: float = 0.31
    fkp_power: float | None = None
    area: float | None = None

    def __post_init__(self) -> None:
        for name, low, high in ("omegam", 0.05, 1), ("fkp_power", 0, 1e12), ("area", 1e-6, 41253):
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise InputError(f"{name} = {value:g} must be from {low:g} to {high:g}.")

    @property
    def effective_fkp_power(self) -> float:
        """The P in 1 / (1 + n P) when FKP weights are computed and not read."""
        return FKP_POWER if self.fkp_power is None else self.fkp_power

    def get_column_usage(self, data: Catalogue, randoms: Catalogue) -> tuple[bool, bool]:
        """Return whether the catalogues' `density` columns are used, and whether their `fkp` columns are."""
        has_fkp_column = self.fkp_power is None and data.fkp is not None and randoms.fkp is not None
        is_data_density_required = not has_fkp_column and self.fkp_power != 0
        has_density_column = randoms.density is not None and (data.density is not None or not is_data_density_required)
        return has_density_column, has_fkp_column


def survey_bispectrum(
    data: Catalogue,
    randoms: Catalogue,
    box: float,
    kmax: float,
    dk: float | None = None,
    grid: int | None = None,
    weighting: Weighting | None = None,
    progress: bool = False,
) -> Bispectrum:
    """Measure P0, B0 and Q0 of a survey. The window is not deconvolved.

    Args:
        data: The galaxies.
        randoms: Unclustered points with the galaxies' footprint and redshift distribution.
        box: Side length in Mpc/h of a cube that encloses the survey. Its axes are equatorial.
        kmax: Upper limit of the shell centres, in h/Mpc.
        dk: Shell width in h/Mpc. The default is three times the fundamental, 2π / `box`.
        grid: Mesh cells per side. The default is the smallest fast FFT size without wrapped triangles.
        weighting: The fiducial cosmology and the FKP settings.
        progress: Whether to show a progress bar.
    """
    weighting = weighting or Weighting()
    shells = build_bispectrum_shells(box, kmax, dk, grid)
    catalogues, galaxy_count = (data, randoms), len(data)
    chi = compute_fiducial_distances(np.concatenate([catalogue.z for catalogue in catalogues]), weighting.omegam)
    unit_vectors = np.concatenate([compute_unit_vectors(catalogue.ra, catalogue.dec) for catalogue in catalogues])
    positions = unit_vectors * chi[:, None]
    low, high = np.array([(axis.min(), axis.max()) for axis in positions.T]).T
    if (span := (high - low).max()) > box:
        raise InputError(
            f"The survey spans {span:.0f} Mpc/h, more than the box of {box:g}. Use {np.ceil(span):g} or more."
        )
    positions += (box - low - high) / 2

    density, fkp, density_scale = _compute_density_and_fkp(data, randoms, chi, weighting)
    weights = np.concatenate([catalogue.systematic_weights for catalogue in catalogues]) * fkp
    if not min(weights[:galaxy_count].sum(), weights[galaxy_count:].sum()) > 0:
        raise InputError(f"{data.source} or {randoms.source}: every weight is zero once FKP weights are applied.")
    weights[galaxy_count:] *= -weights[:galaxy_count].sum() / weights[galaxy_count:].sum()
    # The scaled randoms sample the expected weighted density, so a sum over them supplies one of its powers.
    weighted_density = density * fkp[galaxy_count:]
    integrals = -weights[galaxy_count:] @ weighted_density, -weights[galaxy_count:] @ weighted_density**2
    has_density_column, has_fkp_column = weighting.get_column_usage(data, randoms)
    weighting_metadata = {
        "fiducial_omegam": weighting.omegam,
        "density_column": int(has_density_column),
        "fkp_column": int(has_fkp_column),
    }
    if has_density_column:
        weighting_metadata["density_scale"] = density_scale
    if not has_fkp_column:
        weighting_metadata["fkp_power"] = weighting.effective_fkp_power
    bispectrum = measure_point_bispectrum(shells, positions, weights, integrals, progress)
    return replace(bispectrum, weighting=weighting_metadata)


def compute_fiducial_distances(z: NDArray, omegam: float) -> NDArray:
    """Return the comoving distance in Mpc/h in flat ΛCDM without radiation."""
    cosmology = replace(PLANCK, omch2=omegam * PLANCK.h**2 - PLANCK.ombh2, mnu=0.0, T_cmb=0.0)
    return build_distance_spline(cosmology)(z)


def estimate_footprint_area(data: Catalogue, randoms: Catalogue) -> float:
    """Estimate the randoms' solid angle from their neighbour distances, and check that `data` lie within it."""
    sky_positions = np.unique(_sample_directions(randoms), axis=0)
    if len(sky_positions) < _MIN_SKY_POSITION_COUNT:
        raise InputError(
            f"{randoms.source}: {len(sky_positions)} distinct sky positions are too few to trace a footprint; "
            f"expected at least {_MIN_SKY_POSITION_COUNT}."
        )
    tree = KDTree(sky_positions)
    chords, _ = tree.query(sky_positions, [5, 17])  # the 4th and 16th neighbours, after the point itself
    data_distances, _ = tree.query(_sample_directions(data))
    outside_fraction = np.mean(data_distances > 2 * np.quantile(chords[:, 1], 0.99))
    if outside_fraction > _MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{outside_fraction:.0%} of {data.source} lies outside the footprint of {randoms.source}. Apply the same "
            "cuts to both."
        )
    # The cap out to the nth neighbour covers n / sample size of the area. Edges add an error in proportion to √n.
    area_from_4, area_from_16 = np.pi * len(sky_positions) * np.mean(chords**2, axis=0) / [4, 16]
    return 2 * area_from_4 - area_from_16


def _sample_directions(catalogue: Catalogue) -> NDArray:
    """Return the unit vectors of up to `_SKY_SAMPLE_SIZE` objects."""
    rows = np.random.default_rng(0).choice(len(catalogue), min(len(catalogue), _SKY_SAMPLE_SIZE), replace=False)
    return compute_unit_vectors(catalogue.ra[rows], catalogue.dec[rows])


def _compute_density_and_fkp(
    data: Catalogue, randoms: Catalogue, chi: NDArray, weighting: Weighting
) -> tuple[NDArray, NDArray, float]:
    """Return the density at each random, the FKP weights of data and randoms, and the density column's scale factor."""
    galaxy_count = len(data)
    _validate_redshift_ranges(data, randoms)
    area = estimate_footprint_area(data, randoms)
    area = weighting.area * _SQUARE_DEGREE if weighting.area else area
    radial_density = _estimate_radial_density(chi, chi[galaxy_count:], randoms.systematic_weights, galaxy_count)
    density = radial_density * (data.systematic_weights.sum() / area)
    has_density_column, has_fkp_column = weighting.get_column_usage(data, randoms)
    scale = 1.0
    if has_density_column and randoms.density is not None:
        scale = _compute_density_scale(randoms, randoms.density, density[galaxy_count:], area)
        density[galaxy_count:] = scale * randoms.density
        density[:galaxy_count] = density[:galaxy_count] if data.density is None else scale * data.density
    if has_fkp_column:
        fkp = np.concatenate([np.asarray(catalogue.fkp) for catalogue in (data, randoms)])
        return density[galaxy_count:], fkp, scale
    return density[galaxy_count:], 1 / (1 + density * weighting.effective_fkp_power), scale


def _compute_density_scale(randoms: Catalogue, column: NDArray, measured_density: NDArray, area: float) -> float:
    """Return the factor that makes a density `column` integrate to the weighted number of galaxies.

    Without it, a column that was made for other weights or before subsampling scales P0 by that factor and B0 by its
    square. It is exactly 1 if the column agrees with the `measured_density` within the error of the `area`.
    """
    low, high = np.quantile(randoms.z, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    weights = randoms.systematic_weights * ((randoms.z >= low) & (randoms.z <= high))
    # Randoms sample the true density, so this mean is unbiased even if the column varies over the sky.
    scale = weights @ np.divide(measured_density, column, out=np.zeros_like(column), where=column > 0) / weights.sum()
    if not 1 / _MAX_DENSITY_RATIO < scale < _MAX_DENSITY_RATIO:
        raise InputError(
            f"{randoms.source}: its density is {scale and 1 / scale:.3g} times that of the galaxies in their "
            f"{area / _SQUARE_DEGREE:.0f} deg². Give it in (h/Mpc)³, or ignore it with --column density=none."
        )
    tolerance = _AREA_BIAS + 3 / np.sqrt(min(len(randoms), _SKY_SAMPLE_SIZE))
    return float(scale) if abs(scale - 1) > tolerance else 1.0


def _validate_redshift_ranges(data: Catalogue, randoms: Catalogue) -> None:
    """Reject catalogues with different redshift cuts, whose difference would be measured as clustering."""
    for catalogue, reference in (data, randoms), (randoms, data):
        low, high = reference.z.min(), reference.z.max()
        outside_fraction = np.mean((catalogue.z < low) | (catalogue.z > high))
        if outside_fraction > _MAX_OUTSIDE_FRACTION + _REDSHIFT_EDGE_ALLOWANCE / len(reference):
            raise InputError(
                f"{outside_fraction:.0%} of {catalogue.source} lies outside the redshifts of {reference.source}, "
                f"{low:.3g} to {high:.3g}. Apply the same cuts to both, with --zmin and --zmax."
            )


def _estimate_radial_density(chi: NDArray, random_chi: NDArray, weights: NDArray, galaxy_count: int) -> NDArray:
    """Estimate the randoms' weight fraction per unit volume at `chi`, for a footprint of one steradian."""
    # Randoms that copy the galaxies' redshifts trace the distribution no better than the galaxies do.
    independent_count = max(len(np.unique(random_chi)), min(galaxy_count, len(random_chi)))
    slice_count = np.clip(int(np.sqrt(independent_count) / 5), 2, _MAX_SLICE_COUNT)
    edges = np.unique(np.quantile(random_chi, np.linspace(0, 1, slice_count + 1)))
    if len(edges) < 2:
        raise InputError("The randoms all have one redshift; expected the redshift distribution of the galaxies.")
    fractions = np.bincount(np.searchsorted(edges[1:-1], random_chi), weights, len(edges) - 1) / weights.sum()
    return (3 * fractions / np.diff(edges**3))[np.searchsorted(edges[1:-1], chi)]
