"""A record of a chain's input files, which prevents resuming it with different inputs.

Cobaya stores each component's `get_version()` in `.updated.yaml`, and passes it back as the option `version` when a
run resumes, under every sampler.
"""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cobaya.theory import Theory

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import hash_file


class ProvenanceRecorder(Theory):
    """A Cobaya component that records the SHA-256 of its input files."""

    _is_abstract = True
    _provenance: Mapping[str, Any] = {}

    @classmethod
    def compare_versions(cls, version_a: Any, version_b: Any, equal: bool = True) -> bool:
        """Report no version as newer: `record_provenance` compares the records."""
        return equal

    def get_version(self) -> dict[str, Any]:
        return {"heft_likelihoods": version("heft_likelihoods"), **self._provenance}

    @property
    def previous_provenance(self) -> Mapping[str, Any]:
        """The record of the chain that is being resumed; empty for a new chain."""
        return self.version if isinstance(self.version, Mapping) else {}

    def record_provenance(self, paths: Iterable[Path], **details: Any) -> None:
        """Record the hashes of `paths` and any `details`. Raise `InputError` if the resumed chain has other hashes."""
        current_hashes = [(hash_file(path), path.name) for path in paths if path.is_file()]
        self._provenance = {"sha256": [f"{digest}  {name}" for digest, name in current_hashes], **details}
        if "sha256" not in self.previous_provenance:
            return
        previous_hashes = [tuple(line.split("  ", 1)) for line in self.previous_provenance["sha256"] or ()]
        if [digest for digest, _ in previous_hashes] != [digest for digest, _ in current_hashes]:
            changed_names = [name for digest, name in current_hashes if (digest, name) not in previous_hashes]
            changed_names = changed_names or [name for _, name in previous_hashes]
            raise InputError(
                f"The chain was made from other inputs: the contents of {', '.join(changed_names)} "
                "have changed. Restore them, or start a new chain with another `output` or with --force (and without "
                "the `version` entries, if the run is a copy of an .updated.yaml)."
            )
