"""Inferring the kind of each tracer of a SACC file, and selecting the statistics that can be modelled."""

from collections.abc import Collection, Mapping
from typing import Any

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.tracers.kinds import Kind

SaccStatistic = tuple[str, tuple[str, ...]]  # a data type and its tracers

KIND_BY_QUANTITY: dict[str, Kind] = {
    "galaxy_density": "galaxies",
    "galaxy_shear": "shear",
    "cmb_convergence": "cmb_lensing",
}

# The pair of tracer kinds that each data type correlates. None is any field of spin 0.
_KINDS_BY_DATA_TYPE: dict[str, tuple[Kind | None, Kind | None]] = {
    "cl_00": (None, None),
    "cl_0e": (None, "shear"),
    "cl_e0": ("shear", None),
    "cl_ee": ("shear", "shear"),
    "galaxy_density_cl": ("galaxies", "galaxies"),
    "galaxy_shear_cl_ee": ("shear", "shear"),
    "galaxy_shearDensity_cl_e": ("shear", "galaxies"),
    "cmb_convergence_cl": ("cmb_lensing", "cmb_lensing"),
    "cmbGalaxy_convergenceDensity_cl": ("cmb_lensing", "galaxies"),
    "cmbGalaxy_convergenceShear_cl_e": ("cmb_lensing", "shear"),
}


class UnknownKindError(InputError):
    """A tracer whose kind can't be inferred, and must be specified."""

    def __init__(self, message: str, tracer: str = "") -> None:
        super().__init__(message)
        self.tracer = tracer


def has_redshifts(tracer: Any) -> bool:
    """Return whether a SACC tracer stores an n(z)."""
    return getattr(tracer, "nz", None) is not None


def select_usable_statistics(
    source: str,
    tracers: Mapping[str, Any],
    statistics: Collection[SaccStatistic],
    user_kinds: Mapping[str, Kind | None],
) -> tuple[set[SaccStatistic], dict[str, Kind]]:
    """Select the statistics that can be modelled, and infer the kinds of their tracers.

    A kind comes from `user_kinds`, else from the tracer's quantity, else from the data types.

    Args:
        source: The name of the file in error messages.
        tracers: The file's SACC tracers by name.
        statistics: The file's distinct statistics.
        user_kinds: The kinds that the run specifies. None excludes a tracer.

    Returns:
        The usable statistics, and the kind of each of their tracers.

    Raises:
        UnknownKindError: If the kind of a potentially usable tracer can't be inferred.
    """
    for name, kind in user_kinds.items():
        if kind in ("galaxies", "shear") and not has_redshifts(tracers[name]):
            raise InputError(f"{source}: {name} can't be of kind {kind}, since the file has no n(z) for it.")
    kinds = {name: _get_declared_kind(tracer) for name, tracer in tracers.items() if not _is_generic(tracer)}
    kinds.update(user_kinds)
    spectra: list[SaccStatistic] = [
        (data_type, pair)
        for data_type, pair in statistics
        if data_type in _KINDS_BY_DATA_TYPE and len(pair) == 2 and all(kinds.get(name, True) for name in pair)
    ]
    # Pairs of one kind take precedence, since files differ in the tracer order within a mixed pair.
    for kind_count in 1, 2:
        subset = [
            (data_type, pair) for data_type, pair in spectra if len(set(_KINDS_BY_DATA_TYPE[data_type])) == kind_count
        ]
        kinds |= _infer_kinds(source, tracers, subset, kinds)
    for _, pair in spectra:
        for name in pair:
            if name not in kinds:
                raise _build_unknown_kind_error(source, name, "the file doesn't specify it")

    usable_statistics = {spectrum for spectrum in spectra if _has_consistent_spins(spectrum, kinds)}
    used_names = {name for _, pair in usable_statistics for name in pair}
    for data_type, pair in spectra:
        if conflicting_names := (set(pair) & set(user_kinds)) - used_names:
            name = min(conflicting_names)
            raise InputError(f"{source}: {name} can't be of kind {user_kinds[name]}, since its data are {data_type}.")
    return usable_statistics, {name: kind for name in tracers if name in used_names and (kind := kinds[name])}


def _is_generic(tracer: Any) -> bool:
    """Return whether a tracer has no quantity and may be usable, unlike a frequency or polarisation map."""
    is_unsupported = hasattr(tracer, "bandpass") or getattr(tracer, "spin", 0) != 0
    return tracer.quantity == "generic" and not is_unsupported


def _get_declared_kind(tracer: Any) -> Kind | None:
    kind = KIND_BY_QUANTITY.get(tracer.quantity)
    return kind if kind == "cmb_lensing" or has_redshifts(tracer) else None


def _infer_kinds(
    source: str, tracers: Mapping[str, Any], spectra: Collection[SaccStatistic], known_kinds: Mapping[str, Kind | None]
) -> dict[str, Kind]:
    """Return the kinds that the data types of `spectra` imply for tracers that are not in `known_kinds`."""

    def is_compatible(name: str, expected_kind: Kind | None) -> bool:
        if name in known_kinds:
            return known_kinds[name] == expected_kind or (expected_kind is None and known_kinds[name] != "shear")
        return expected_kind is None or has_redshifts(tracers[name]) == (expected_kind != "cmb_lensing")

    inferred_kinds: dict[str, Kind] = {}
    for data_type, pair in spectra:
        expected_kinds = _KINDS_BY_DATA_TYPE[data_type]
        ordered_pair = max(pair, pair[::-1], key=lambda names: sum(map(is_compatible, names, expected_kinds)))
        for name, expected_kind in zip(ordered_pair, expected_kinds, strict=True):
            kind: Kind | None = expected_kind or ("galaxies" if has_redshifts(tracers[name]) else None)
            if name in known_kinds or kind is None or not is_compatible(name, expected_kind):
                continue
            if inferred_kinds.setdefault(name, kind) != kind:
                raise _build_unknown_kind_error(
                    source, name, f"the file uses it both as {inferred_kinds[name]} and as {kind}"
                )
    return inferred_kinds


def _has_consistent_spins(statistic: SaccStatistic, kinds: Mapping[str, Kind | None]) -> bool:
    data_type, pair = statistic
    return [kinds[name] for name in pair].count("shear") == _KINDS_BY_DATA_TYPE[data_type].count("shear")


def _build_unknown_kind_error(source: str, name: str, reason: str) -> InputError:
    return UnknownKindError(
        f"{source}: the kind of tracer {name!r} is required, since {reason}. Under `tracers:`, set its `kind` "
        "(galaxies, shear or cmb_lensing), or set it to null to exclude it.",
        name,
    )
