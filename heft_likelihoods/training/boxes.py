"""Bounds on the cosmological parameters: the tiers of Bartlett et al. 2025, the built-in emulator's and a user's."""

from collections.abc import Iterable, Mapping

import numpy as np

from heft_likelihoods.core.errors import InputError, format_suggestion
from heft_likelihoods.cosmology.parameters import PARAMETER_DEFAULTS, PARAMETER_NAMES
from heft_likelihoods.training.suite import PLAUSIBLE_RANGES

__all__ = [
    "FIXED_PARAMETERS",
    "TIERS",
    "TIER_1",
    "TIER_2",
    "WIDE_BOUNDS",
    "ParameterBounds",
    "build_model_bounds",
    "is_within_bounds",
    "validate_ranges",
]

ParameterBounds = Mapping[str, tuple[float, float]]
"""(low, high) for each parameter, and optionally for "w + wa" and "omega_m". low == high fixes a parameter."""

TIER_1: ParameterBounds = {
    "H0": (52.0, 82.0),
    "ombh2": (0.0173, 0.0272),
    "omch2": (0.08, 0.16),
    "As": (1.1e-9, 3.1e-9),
    "ns": (0.93, 1.01),
    "mnu": (0.01, 0.5),
    "w": (-1.56, -0.44),
    "wa": (-2.0, 0.0),
}
"""The wide bounds of Bartlett et al. 2025, table 1."""

TIER_2: ParameterBounds = {
    "H0": (59.5, 74.5),
    "ombh2": (0.0198, 0.0248),
    "omch2": (0.11, 0.13),
    "As": (1.77e-9, 2.43e-9),
    "ns": (0.93, 1.01),
    "mnu": (0.01, 0.5),
    "w": (-1.28, -0.72),
    "wa": (-1.0, 0.0),
}
"""The narrow bounds of Bartlett et al. 2025, table 1."""

MAX_EARLY_W = -0.3
"""The upper bound on w + wa, which keeps dark energy negligible at early times."""

WIDE_BOUNDS: ParameterBounds = {
    **TIER_1,
    "mnu": (0.0, 0.5),
    "w": (-1.56, 0.0),
    "wa": (-3.0, 0.5),
    "w + wa": (-5.0, MAX_EARLY_W),
}
"""The built-in emulator's bounds: tier 1, widened to include massless neutrinos and DESI's w0wa posterior."""

TIERS = {1: TIER_1, 2: TIER_2}
FIXED_PARAMETERS = {"lcdm": ("mnu", "w", "wa"), "lcdm+mnu": ("w", "wa"), "wcdm+mnu": ("wa",), "w0wacdm+mnu": ()}
"""The parameters that each model fixes at their defaults."""

_UNBOUNDED_EARLY_W = -20.0  # below any w + wa in `PLAUSIBLE_RANGES`


def validate_ranges(ranges: Iterable[tuple[str, float, float]]) -> ParameterBounds:
    """Validate the (name, low, high) values of `--range`, and return them as parameter bounds."""
    parameter_bounds = {}
    for name, low, high in ranges:
        if name not in PARAMETER_NAMES:
            raise InputError(
                f"--range: {name!r} is not a parameter of a suite. {format_suggestion(name, PARAMETER_NAMES)}"
            )
        if name in parameter_bounds:
            raise InputError(f"--range: {name} is specified twice.")
        min_value, max_value = PLAUSIBLE_RANGES[name]
        if not min_value <= low <= high <= max_value:
            raise InputError(
                f"--range {name} {low:g} {high:g}: expected {min_value:g} <= LOW <= HIGH <= {max_value:g}."
            )
        parameter_bounds[name] = low, high
    return parameter_bounds


def build_model_bounds(
    model: str = "w0wacdm+mnu", tier: int = 1, ranges: ParameterBounds | None = None
) -> ParameterBounds:
    """Build the parameter bounds of a cosmological model, with w + wa ≤ `MAX_EARLY_W`.

    Args:
        model: A key of `FIXED_PARAMETERS`.
        tier: A key of `TIERS`.
        ranges: Bounds that override those of `model` and `tier`.
    """
    fixed_bounds = {name: (PARAMETER_DEFAULTS[name], PARAMETER_DEFAULTS[name]) for name in FIXED_PARAMETERS[model]}
    parameter_bounds = {**TIERS[tier], **fixed_bounds, **(ranges or {})}
    if all(low == high for low, high in parameter_bounds.values()):
        raise InputError("Every parameter is fixed. Specify at least one --range with LOW < HIGH.")
    if parameter_bounds["w"][1] + parameter_bounds["wa"][1] > MAX_EARLY_W:
        parameter_bounds["w + wa"] = _UNBOUNDED_EARLY_W, MAX_EARLY_W
    return parameter_bounds


def is_within_bounds(inner: ParameterBounds, outer: ParameterBounds) -> bool:
    """Return whether every point of `inner` satisfies every bound of `outer`."""
    ranges = {"w + wa": np.add(inner["w"], inner["wa"]), "omega_m": (0, np.inf), **inner}
    return all(low <= ranges[name][0] and ranges[name][1] <= high for name, (low, high) in outer.items())
