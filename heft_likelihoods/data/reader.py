"""The `data` option: a SACC file, plain tables or a survey description."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.data.dataset_builder import validate_tracer_names
from heft_likelihoods.data.sacc.reader import read_sacc
from heft_likelihoods.data.surveys.description import read_survey
from heft_likelihoods.data.text_tables.dataset import read_plain_tables
from heft_likelihoods.data.text_tables.files import FileSignature, get_file_signature
from heft_likelihoods.tracers.kinds import Kind


def read_dataset(data: str | Path | Mapping, kinds: Mapping[str, Kind | None]) -> Dataset:
    """Read every usable spectrum of a SACC file or of plain tables, without scale cuts.

    Files are cached until they change.

    Args:
        data: The path of a SACC file, or the description of plain tables.
        kinds: Tracer kinds that override or complete those of the data. None excludes a tracer.
    """
    if isinstance(data, Mapping):
        return read_plain_tables(data, kinds)
    if not isinstance(data, str | Path):
        raise InputError(f"data: expected a SACC file's name, plain tables or a survey; found {data!r:.80}.")
    return _read_sacc_cached(str(data), get_file_signature(data), tuple(sorted(kinds.items())))


def is_survey(data: object) -> bool:
    """Return whether `data` describes a survey to mock, rather than measurements."""
    return isinstance(data, Mapping) and "survey" in data


def read_tracer_kinds(data: str | Path | Mapping, kinds: Mapping[str, Kind | None]) -> dict[str, Kind]:
    """Return the kind of each usable tracer of measurements or of a survey."""
    if not (isinstance(data, Mapping) and is_survey(data)):
        return {name: tracer.kind for name, tracer in read_dataset(data, kinds).tracers.items()}
    tracers = read_survey(data).tracers
    validate_tracer_names("data.survey", list(kinds), tracers)
    for name, kind in kinds.items():
        if kind not in (None, tracers[name].kind):
            raise InputError(f"tracers.{name}: kind={kind} contradicts kind={tracers[name].kind} in data.survey.")
    return {name: tracer.kind for name, tracer in tracers.items() if kinds.get(name, True)}


@lru_cache(maxsize=4)
def _read_sacc_cached(source: str, signature: FileSignature, kinds: tuple[tuple[str, Kind | None], ...]) -> Dataset:
    return read_sacc(signature.path, dict(kinds), source)
