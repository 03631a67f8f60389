"""A label inside a file that identifies the command that wrote it, in a position that readers of the format ignore.

The label is at the end of the file, or in the primary header of FITS, so a document that embeds the file, or a copy
saved by another program, does not have it. In a text file it includes a checksum, so any edit invalidates it.
"""

import gzip
import io
import os
import struct
import zlib
from pathlib import Path

_FITS_MAGIC, _FITS_CARD_SIZE, _FITS_BLOCK_SIZE = b"SIMPLE  =", 80, 2880
_FITS_END_CARD = b"END".ljust(_FITS_CARD_SIZE)
_PNG_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_COMMENT_TEMPLATES = {".tex": "% {}\n", ".md": "\n<!-- {} -->\n", ".svg": "<!-- {} -->\n"}
_DEFAULT_COMMENT_TEMPLATE = "# {}\n"


def add_marker(path: Path, label: str) -> None:
    """Add `label`, at most 72 ASCII characters, to the complete file at `path`."""
    with path.open("r+b") as stream:
        header = stream.read(_FITS_BLOCK_SIZE)
        if header.startswith(_FITS_MAGIC):
            stream.seek(header.index(_FITS_END_CARD))
            stream.write(_build_fits_cards(label))
        elif binary_trailer := _build_binary_trailer(header, label):
            replaced_size, trailer = binary_trailer
            stream.seek(-replaced_size, os.SEEK_END)
            stream.write(trailer)
        else:
            stream.write(_build_comment(path.suffix, label, header + stream.read()))


def has_marker(path: Path, label: str) -> bool:
    """Return whether the file at `path` is as `add_marker(path, label)` left it."""
    with path.open("rb") as stream:
        header = stream.read(_FITS_BLOCK_SIZE)
        if header.startswith(_FITS_MAGIC):
            return _build_fits_cards(label) in header
        if binary_trailer := _build_binary_trailer(header, label):
            _, trailer = binary_trailer
            stream.seek(max(0, path.stat().st_size - len(trailer)))
            return stream.read() == trailer
        content = header + stream.read()
    comment_size = len(_build_comment(path.suffix, label, b""))
    return content.endswith(_build_comment(path.suffix, label, content[:-comment_size]))


def _build_fits_cards(label: str) -> bytes:
    return f"COMMENT {label}".ljust(_FITS_CARD_SIZE).encode() + _FITS_END_CARD


def _build_comment(suffix: str, label: str, content: bytes) -> bytes:
    template = _COMMENT_TEMPLATES.get(suffix, _DEFAULT_COMMENT_TEMPLATE)
    return template.format(f"{label}, checksum {zlib.crc32(content):08x}").encode()


def _build_binary_trailer(header: bytes, label: str) -> tuple[int, bytes] | None:
    """Return how many final bytes to replace and their replacement; None if `header` is that of a text file."""
    text = label.encode()
    if header.startswith(b"PK\x03\x04"):  # the archive comment of an .npz, after its two-byte length
        return 2, struct.pack("<H", len(text)) + text
    if header.startswith(b"\x89PNG"):
        chunk_type, data = b"tEXt", b"Comment\0" + text
        chunk = struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
        return len(_PNG_END_CHUNK), chunk + _PNG_END_CHUNK
    if header.startswith(b"\x1f\x8b"):  # the file name of an empty gzip member
        member = io.BytesIO()
        gzip.GzipFile(label, "wb", fileobj=member, mtime=0).close()
        return 0, member.getvalue()
    if header.startswith((b"%PDF", b"\x89HDF")):
        return 0, b"% " + text + b"\n"
    return None
