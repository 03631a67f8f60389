"""The meaning of column names in table headers."""

import re
from typing import Literal

Axis = Literal["z", "ell", "theta"]
Position = Literal["centre", "lower_edge", "upper_edge", "edge"]
Quantity = Literal["nz", "cl", "noise", "bias", "factor"]
"""The physical quantity of a value column. A factor is a beam or a transfer function."""

_AXIS_PATTERNS: dict[Axis, str] = {
    "z": r"z(?:spec|phot|true|obs)?|redshifts?",
    "ell": r"l|ls|ells?|multipoles?",
    "theta": r"theta(?:arcmin|deg|rad)?|ang|angle",
}
_POSITION_PATTERNS: dict[Position, str] = {  # b and c only as suffixes: `lb` is a centre, and `bl` a beam
    "lower_edge": r"min|lo|low|lower|left|start|begin|from|inf",
    "upper_edge": r"max|hi|high|up|upper|right|end|stop|to|sup",
    "centre": r"mid|middle|midpoint|cen|cent|central|cent(?:er|re)s?|mean|eff|effective|av|avg|(?<=[zl])[bc]",
}
_BIN_PATTERN = r"bins?|bands?|edges?|bound(?:s|ary)?|lim(?:its?)?"
_BARE_POSITIONS: dict[str, Position] = {"lower": "lower_edge", "left": "lower_edge", "start": "lower_edge"}
_LOGARITHM_PATTERN = r"(?:log|log10|lg|ln)"
_OTHER_AXIS_PATTERN = rf"a|scalefactor|chi|(?:comoving)?distance|kh?|1z|{_LOGARITHM_PATTERN}(?:1?z|l|ell)"
_THEORY_PATTERN = r"(?:c(?:l|ell))?(?:[egkt]{2})?(?:th|theo|theory|model|bestfit|fit|fid|fiducial)(?:c(?:l|ell))?"
_EDGE_COMMENT = re.compile(
    r"(?<![a-z])(lower|left|upper|right)[ _-](bin[ _-])?edge"
    r"|(?:^|col(?:umn)?\s*)[01]\W+z_?(low?|min|high|max)\b",  # a numbered list of columns
    re.IGNORECASE,
)
_QUANTITY_PATTERNS: dict[Quantity, str] = {
    "nz": r"nz|nofz|dndz|pz|pdf|density|counts?|number|ngal|nbar",
    "cl": r"c(?:l|ell)s?(?:[egkt]{2})?|bandpowers?",
    "noise": r"n(?:l|ell)(?:[egkt]{2}|mv)?|(?:shot|shape)?noise|sn",
    "bias": r"bz|bias",
    "factor": r"bl|bell|beam|transfer|transferfunction",
}
_ERROR_PATTERN = r".*(?:err|errors?|sigma|std|stddev|uncertainty)|(?:err|sig(?!nal)|std).*"
_AUXILIARY_PATTERN = r".*(?:var|variance)|n?modes|index|id|unnamed\d*|dz|delta(?:z|l|ell)|(?:bin)?width"
_TRANSFORMED_PATTERN = rf"cdf|cumul.*|{_LOGARITHM_PATTERN}(?:n|nz|dndz|pz|[cn](?:l|ell)(?:[egkt]{{2}})?)"
_UNSUPPORTED_PATTERN = r"(?:[cn](?:l|ell))?(?:[etgk]b|b[eb]|pp|phiphi)"  # B modes and the lensing potential
_SCALED_SPECTRUM = re.compile(
    r"(?<![a-z])d[_(]?(l|ell)(?![a-z]{3})"  # D_ell
    r"|l\*?\((l|ell)\+1\)"  # ell(ell+1)
    r"|l(\^2|\*\*2|²|2|\*)[*_]?c[_(]?(l|ell)"  # ell^2 C_ell
    r"|^(l|ell)_?c_?(l|ell)"  # ell C_ell
    r"|^d_?[egkt]{2}$"  # D_gg
)


def normalise_name(name: str) -> str:
    """Return `name` in lower case, without units in brackets, punctuation or LaTeX markup."""
    name = re.sub(r"\[.*?\]|\\(rm|mathrm|text)", "", name.lower().replace("ℓ", "l"))
    return re.sub(r"[\W_]", "", name)


def parse_coordinate_name(name: str) -> tuple[Axis | None, Position] | None:
    """Classify the name of a coordinate column, such as `z`, `ell_eff`, `Z_LOW` or `binstart`.

    Returns:
        The axis, or None if the name omits it, and the position within the bin. None for any other name.
    """
    normalised, bin_words = normalise_name(name), f"(?:{_BIN_PATTERN})*"
    if normalised in _BARE_POSITIONS:
        return None, _BARE_POSITIONS[normalised]
    axes: dict[Axis | None, str] = {None: _BIN_PATTERN}
    axes.update(_AXIS_PATTERNS.items())
    for axis, axis_pattern in reversed(axes.items()):
        stem = f"{bin_words}(?:{axis_pattern}){bin_words}"
        for position, pattern in _POSITION_PATTERNS.items():
            if re.fullmatch(f"(?:{pattern}){stem}|{stem}(?:{pattern}){bin_words}", normalised):
                return axis, position
        if re.fullmatch(stem, normalised) and (axis or "edge" in normalised):
            return axis, "edge" if "edge" in normalised else "centre"
    return None


def is_other_axis_name(name: str) -> bool:
    """Return whether `name` denotes a coordinate that no reader supports, such as `chi`, `1+z` or `log10(ell)`."""
    return bool(re.fullmatch(_OTHER_AXIS_PATTERN, normalise_name(name.replace("z+1", "1+z"))))


def is_theory_name(name: str) -> bool:
    """Return whether `name` denotes a model spectrum, such as `cl_th` or `best_fit`."""
    return bool(re.fullmatch(_THEORY_PATTERN, normalise_name(name)))


def has_bin_edge_name(line: str) -> bool:
    """Return whether a header line declares a column as bin edges, as `z (lower edge)` and `1 Z_LOW` do."""
    return bool(_EDGE_COMMENT.search(line.lstrip("#% \t")))


def parse_quantity_name(name: str) -> Quantity | None:
    """Return the quantity that `name` denotes, if it is a standard name."""
    normalised = normalise_name(name)
    return next((key for key, pattern in _QUANTITY_PATTERNS.items() if re.fullmatch(pattern, normalised)), None)


def parse_histogram_name(name: str) -> Literal["counts", "density"] | None:
    """Return whether `name` denotes counts per bin or a density per unit redshift, or None if neither."""
    normalised = normalise_name(name)
    if re.search(r"dndz|pdf|density|nbar", normalised):
        return "density"
    return "counts" if re.search(r"count|number|ngal", normalised) else None


def is_error_name(name: str) -> bool:
    """Return whether `name` denotes a standard deviation."""
    return bool(re.fullmatch(_ERROR_PATTERN, normalise_name(name)))


def is_auxiliary_name(name: str) -> bool:
    """Return whether `name` denotes a column that is never the values, such as an error or a B mode."""
    pattern = f"{_AUXILIARY_PATTERN}|{_TRANSFORMED_PATTERN}|{_UNSUPPORTED_PATTERN}"
    is_cumulative = bool(re.search(r"\([<>]z\)", name))
    return is_cumulative or is_error_name(name) or bool(re.fullmatch(pattern, normalise_name(name)))


def has_scaled_spectrum_name(text: str) -> bool:
    """Return whether `text` names a spectrum times a power of ℓ, such as D_ℓ or ℓ(ℓ + 1)C_ℓ/2π."""
    plain_text = re.sub(r"[\\${}]", "", text.lower().replace("ℓ", "l"))
    return bool(_SCALED_SPECTRUM.search(plain_text) or _SCALED_SPECTRUM.search(plain_text.replace(" ", "")))
