"""Result files: written atomically, versioned, and free of pickles."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import version as package_version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from heft_likelihoods.core.errors import InputError

SCRATCH_PREFIX = ".partial-"

_WRITE_INTERCEPTOR: ContextVar[Callable[[Path], Path | None]] = ContextVar("write_interceptor", default=lambda _: None)
_INPUT_RECORDS: ContextVar[tuple[list[Path], ...]] = ContextVar("input_records", default=())


@contextmanager
def record_inputs() -> Iterator[list[Path]]:
    """Yield a list that collects the absolute path of every file passed to `register_input` inside the block."""
    paths: list[Path] = []
    token = _INPUT_RECORDS.set((*_INPUT_RECORDS.get(), paths))
    try:
        yield paths
    finally:
        _INPUT_RECORDS.reset(token)


def register_input(path: str | Path) -> Path:
    """Add `path` to every active `record_inputs` list and return it as an absolute path.

    Every reader calls this, so that commands never overwrite an input and chains can record their inputs' hashes.
    """
    absolute_path = Path(path).expanduser().resolve()
    for paths in _INPUT_RECORDS.get():
        if absolute_path not in paths:
            paths.append(absolute_path)
    return absolute_path


def hash_file(path: str | Path) -> str:
    """Return the SHA-256 of a file's contents, in hexadecimal."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def intercept_writes(stage_file: Callable[[Path], Path | None]) -> Iterator[None]:
    """Make `write_atomically(path)` yield `stage_file(path)`, unless that is None. The caller renames the file."""
    token = _WRITE_INTERCEPTOR.set(stage_file)
    try:
        yield
    finally:
        _WRITE_INTERCEPTOR.reset(token)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block succeeds.

    Inside a command, the `outputs` module validates `path` first, and renames the file with the other outputs.
    """
    path = Path(path).expanduser()
    if staged_path := _WRITE_INTERCEPTOR.get()(path):
        yield staged_path
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH_PREFIX) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        temporary_path.replace(path)


def save_result(
    path: str | Path, kind: str, version: int, arrays: Mapping[str, ArrayLike], metadata: Mapping[str, Any]
) -> None:
    """Write `arrays` as an .npz file, with a JSON `header` of its `kind`, format `version` and `metadata`."""
    header = {"kind": kind, "version": version, "written_by": package_version("heft_likelihoods"), **metadata}
    contents: dict[str, Any] = {"header": json.dumps(header), **arrays}
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **contents)


def load_result(path: str | Path, kind: str, version: int) -> tuple[dict[str, NDArray], dict[str, Any]]:
    """Return the arrays and header of a `kind` file whose format is no newer than `version`."""
    try:
        with np.load(register_input(path)) as archive:
            arrays = dict(archive)
        header = json.loads(str(arrays.pop("header")))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path}: not a complete {kind} file written by heft_likelihoods.") from None
    if header["kind"] != kind:
        raise InputError(f"{path}: expected a file of kind {kind!r}, found {header['kind']!r}.")
    if header["version"] > version:
        raise InputError(
            f"{path}: {kind} format {header['version']} is newer than this release reads ({version}). "
            "Upgrade heft_likelihoods."
        )
    return arrays, header
