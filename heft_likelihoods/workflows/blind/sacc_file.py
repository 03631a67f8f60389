"""Shifting the values of a SACC file, and storing the encrypted originals in its metadata."""

import re
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import write_atomically
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.dataset_builder import format_pair
from heft_likelihoods.data.sacc.kinds import SaccStatistic, select_usable_statistics
from heft_likelihoods.data.sacc.reader import BLINDING_METADATA_KEY, list_statistics, load_sacc
from heft_likelihoods.data.sacc.writer import get_container_format, save_sacc
from heft_likelihoods.tracers.kinds import Kind
from heft_likelihoods.workflows.blind.encryption import VALUES_PAYLOAD, Payload, decrypt_payload, encrypt_payload

_MAX_PACKED_BYTES = 400_000_000  # in base64, just under the longest string that a NumPy array holds
_COORDINATE_TAG = re.compile(r"ell|l_?(min|max|eff)|window", re.IGNORECASE)


def blind_sacc(
    file: Any, original_path: Path | None, kinds: Mapping[str, Kind | None], shift: Dataset, passphrase: str
) -> list[str]:
    """Add `shift` to the matching band powers of a `sacc.Sacc` in place, and remove every unblinded measurement.

    Args:
        file: The data. Its metadata receive the encrypted original, which `write_unblinded_sacc` restores.
        original_path: The file that `file` was loaded from, if any.
        kinds: The tracer kinds that the run specifies.
        shift: The offset of each band power that the run can model.
        passphrase: The source of the encryption key.

    Returns:
        A description of each type of removed item.
    """
    if BLINDING_METADATA_KEY in file.metadata:
        raise InputError(f"{shift.source} is already blinded. `heft blind --undo` restores the original.")
    offsets = _compute_point_offsets(file, kinds, shift)
    is_shifted = np.isfinite(offsets)
    removed_tags = _find_measurement_tags(compress(file.data, is_shifted))
    removed_items = _describe_points(compress(list_statistics(file), ~is_shifted))
    removed_items += [f"the tag {tag}" for tag in removed_tags]
    if removed_items:
        payload = _pack_file(file, original_path, shift.source)
    else:
        payload = Payload(VALUES_PAYLOAD, _serialise_values(file))

    for point, offset in zip(file.data, offsets.tolist(), strict=True):
        point.value = float(point.value) + offset
        point.tags = {tag: value for tag, value in point.tags.items() if tag not in removed_tags}
    if not is_shifted.all():
        file.keep_indices(is_shifted)
        if file.covariance.type_name == "block":  # sacc can't store the empty blocks of removed statistics
            file.add_covariance([block for block in file.covariance.blocks if block.size], overwrite=True)
    file.metadata[BLINDING_METADATA_KEY] = encrypt_payload(payload, _serialise_values(file), passphrase)
    return removed_items


def write_unblinded_sacc(file: Any, passphrase: str, source: str, output: Path) -> None:
    """Write the original of a blinded `sacc.Sacc` to `output`, bit for bit. Error messages name it `source`."""
    if BLINDING_METADATA_KEY not in file.metadata:
        raise InputError(f"{source} wasn't written by `heft blind`, so there is nothing to undo.")
    metadata = str(file.metadata.pop(BLINDING_METADATA_KEY))
    payload = decrypt_payload(metadata, _serialise_values(file), passphrase, source)
    if payload.content_type != VALUES_PAYLOAD:
        _unpack_file(payload, source, output)
        return
    for point, value in zip(file.data, np.frombuffer(payload.content, "<f8").tolist(), strict=True):
        point.value = value
    save_sacc(file, output)


def _compute_point_offsets(file: Any, kinds: Mapping[str, Kind | None], shift: Dataset) -> NDArray:
    """Return the offset of each point of `file`, or NaN where `shift` has none."""
    band_keys = [(frozenset(spectrum.tracers), ell) for spectrum in shift.spectra for ell in spectrum.ell]
    offsets = dict(zip(band_keys, shift.values, strict=True))
    statistics = list_statistics(file)
    usable_statistics, _ = select_usable_statistics(shift.source, file.tracers, dict.fromkeys(statistics), kinds)
    return np.array(
        [
            offsets.get((frozenset(statistic[1]), float(point.tags["ell"])), np.nan)
            if statistic in usable_statistics
            else np.nan
            for point, statistic in zip(file.data, statistics, strict=True)
        ]
    )


def _find_measurement_tags(points: Iterable[Any]) -> list[str]:
    """Return the real-valued tags other than multipoles, which may be raw band powers or signal-to-noise ratios."""
    tags = {tag for point in points for tag, value in point.tags.items() if np.asarray(value).dtype.kind == "f"}
    return sorted(tag for tag in tags if not _COORDINATE_TAG.match(tag))


def _describe_points(statistics: Iterable[SaccStatistic]) -> list[str]:
    tracers_by_type: dict[str, list[tuple[str, ...]]] = {}
    for data_type, tracers in statistics:
        tracers_by_type.setdefault(data_type, []).append(tracers)
    return [
        f"{len(pairs)} of {data_type} ({', '.join(map(format_pair, dict.fromkeys(pairs)))})"
        for data_type, pairs in tracers_by_type.items()
    ]


def _pack_file(file: Any, original_path: Path | None, source: str) -> Payload:
    """Return the original file's container format and compressed bytes."""
    with tempfile.TemporaryDirectory() as directory:
        if original_path is None:
            original_path = Path(directory, "original.fits")
            save_sacc(file, original_path)
        content = zlib.compress(original_path.read_bytes(), level=1)
    if len(content) > _MAX_PACKED_BYTES:
        raise InputError(
            f"{source}: {len(content) / 1e6:.0f} MB compressed exceed the {_MAX_PACKED_BYTES / 1e6:.0f} MB that a "
            "blinded file can store. Blind a copy with only the run's spectra and no real-valued tags but ell."
        )
    return Payload(get_container_format(original_path.name), content)


def _unpack_file(payload: Payload, source: str, output: Path) -> None:
    """Write the result of `_pack_file` to `output`: verbatim, unless its name selects another container format."""
    container, content = payload
    if container == get_container_format(output.name):
        with write_atomically(output) as temporary_path:
            temporary_path.write_bytes(zlib.decompress(content))
        return
    with tempfile.TemporaryDirectory() as directory:
        # With these names sacc detects FITS or HDF5 from the content.
        original_path = Path(directory, "original.gz" if container.endswith(".gz") else "original")
        original_path.write_bytes(zlib.decompress(content))
        save_sacc(load_sacc(original_path, source), output)


def _serialise_values(file: Any) -> bytes:
    return np.array([point.value for point in file.data], dtype="<f8").tobytes()
