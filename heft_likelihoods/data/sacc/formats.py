"""Identifying an intact file that `sacc` can't open."""

import warnings
from contextlib import suppress
from pathlib import Path

SIGNATURE_LENGTH = 8


def describe_unsupported_format(path: Path) -> str | None:
    """Return a description of the format of a file that `sacc` can't load, or None if it may be corrupt SACC."""
    # These readers fail in many ways on a corrupt file, which the caller reports.
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", message=".*(truncated|Error validating header)")
        with path.open("rb") as stream:
            signature = stream.read(SIGNATURE_LENGTH)
        if signature.startswith(b"\x89HDF"):
            return _describe_hdf5(path)
        if signature.startswith((b"SIMPLE", b"\x1f\x8b")):
            return _describe_fits(path)
        if signature.startswith((b"\x93NUMPY", b"PK")):
            return "a NumPy or zip file, not SACC. For plain tables, set tracers, spectra and covariance in `data`."
        if len(signature) == SIGNATURE_LENGTH and "".join(signature.decode("utf-8-sig").split()).isprintable():
            return "a text file, not SACC. For plain tables, set tracers, spectra and covariance in `data`."
    return None


def _describe_fits(path: Path) -> str | None:
    from astropy.io import fits

    with fits.open(path) as hdus:
        headers = [hdu.header for hdu in hdus]
        names = ", ".join(hdu.name for hdu in hdus)
    has_only_header = len(headers) == 1 and not headers[0].get("NAXIS")
    if has_only_header or any("SACCTYPE" in header or "SACCFVER" in header for header in headers):
        return None
    if any("2PTDATA" in header for header in headers):
        return "a CosmoSIS 2point FITS file, not SACC. Convert it to SACC, or supply its spectra as plain tables."
    return f"a FITS file, but not SACC: none of its extensions ({names:.200}) has the keyword SACCTYPE."


def _describe_hdf5(path: Path) -> str | None:
    import h5py

    with h5py.File(path) as file:
        names = list(file)
        if "tracers" in file and "tracer_list" in file["tracers"].attrs:
            return "SACC format 0.1 (HDF5), which is too old for the sacc package. Rewrite it with sacc >= 0.2."
    if "sacc_hdf5_version" in names or {"data", "tracer"} <= set(names):
        return None
    return f"an HDF5 file, but not SACC: it contains {', '.join(names) or 'nothing':.200}."
