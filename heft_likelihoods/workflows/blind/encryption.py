"""Encrypting the original data of a blinded file with a passphrase.

The metadata string is a format version and base64 fields, separated by colons:

- Format 2 is `2:salt:nonce:ciphertext`, with AES-256-GCM. The plaintext is the SHA-256 of the blinded values, the
  payload's content type, a newline and its content.
- Format 1 is `1:salt:ciphertext MAC:blinded values MAC:ciphertext`, with a SHAKE-256 key stream and HMAC-SHA256. It is
  only read.
"""

import hashlib
import hmac
import secrets
import unicodedata
from base64 import b64decode, b64encode
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from heft_likelihoods.core.errors import InputError

VALUES_PAYLOAD = "values"
_KEY_BYTES, _SALT_BYTES, _NONCE_BYTES, _DIGEST_BYTES = 32, 16, 12, 32


class Payload(NamedTuple):
    """The original data: only the values, or the whole compressed file if blinding removed parts of it."""

    content_type: str  # `VALUES_PAYLOAD`, or the file's container format
    content: bytes


def derive_key(passphrase: str, salt: bytes) -> bytes:
    """Derive 64 bytes from `passphrase` with scrypt."""
    return hashlib.scrypt(unicodedata.normalize("NFKC", passphrase).encode(), salt=salt, n=2**14, r=8, p=1)


def encrypt_payload(payload: Payload, blinded_values: bytes, passphrase: str) -> str:
    """Return the metadata string that stores `payload` in the file whose values are `blinded_values`."""
    salt, nonce = secrets.token_bytes(_SALT_BYTES), secrets.token_bytes(_NONCE_BYTES)
    plaintext = hashlib.sha256(blinded_values).digest() + payload.content_type.encode() + b"\n" + payload.content
    ciphertext = AESGCM(derive_key(passphrase, salt)[:_KEY_BYTES]).encrypt(nonce, plaintext, None)
    return ":".join(["2", *(b64encode(field).decode() for field in (salt, nonce, ciphertext))])


def decrypt_payload(metadata: str, blinded_values: bytes, passphrase: str, source: str) -> Payload:
    """Decrypt the original data of a blinded file.

    Args:
        metadata: The file's metadata string, of format 1 or 2.
        blinded_values: The file's current values, serialised.
        passphrase: The passphrase that it was blinded with.
        source: The name of the file in error messages.

    Raises:
        InputError: If the format is unknown, the passphrase is wrong, or the metadata or values have changed.
    """
    version, *fields = metadata.split(":")
    decrypt_fields = {"1": _decrypt_format_1, "2": _decrypt_format_2}.get(version)
    if decrypt_fields is None:
        raise InputError(f"{source}: blinding format {version:.10} is unknown. Upgrade heft_likelihoods.")
    try:
        payload, is_unchanged = decrypt_fields(list(map(b64decode, fields)), blinded_values, passphrase)
    except InvalidTag:
        raise InputError(f"{source}: wrong passphrase, or the encrypted original in its metadata is corrupt.") from None
    except ValueError:  # invalid base64, field count or nonce length
        raise InputError(
            f"{source}: its blinding metadata are corrupt. Undo the file that `heft blind` wrote."
        ) from None
    if not is_unchanged:
        raise InputError(f"{source} has changed since it was blinded. Undo the file that `heft blind` wrote.")
    return payload


def _decrypt_format_2(fields: list[bytes], blinded_values: bytes, passphrase: str) -> tuple[Payload, bool]:
    """Return the payload, and whether `blinded_values` are those that it was encrypted with."""
    salt, nonce, ciphertext = fields
    plaintext = AESGCM(derive_key(passphrase, salt)[:_KEY_BYTES]).decrypt(nonce, ciphertext, None)
    content_type, _, content = plaintext[_DIGEST_BYTES:].partition(b"\n")
    return Payload(content_type.decode(), content), plaintext[:_DIGEST_BYTES] == hashlib.sha256(blinded_values).digest()


def _decrypt_format_1(fields: list[bytes], blinded_values: bytes, passphrase: str) -> tuple[Payload, bool]:
    """Return the original values, and whether `blinded_values` are those that they were encrypted with."""
    salt, ciphertext_mac, values_mac, ciphertext = fields
    key = derive_key(passphrase, salt)
    cipher_key, mac_key = key[:_KEY_BYTES], key[_KEY_BYTES:]
    if hmac.digest(mac_key, ciphertext, "sha256") != ciphertext_mac:
        raise InvalidTag
    key_stream = hashlib.shake_256(cipher_key).digest(len(ciphertext))
    content = (np.frombuffer(ciphertext, np.uint8) ^ np.frombuffer(key_stream, np.uint8)).tobytes()
    return Payload(VALUES_PAYLOAD, content), hmac.digest(mac_key, blinded_values, "sha256") == values_mac
