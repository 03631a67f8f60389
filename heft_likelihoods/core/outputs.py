"""The policy for the files that a command writes.

An input is never replaced. Any other existing file needs `--force`, unless the same command wrote it and its
`Overwrite` rule allows. The files of a command are staged, and renamed together once all are complete.
"""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import SCRATCH_PREFIX, intercept_writes, record_inputs
from heft_likelihoods.core.output_markers import add_marker, has_marker


class Overwrite(Enum):
    """When an existing output is replaced without `--force`."""

    SAME_COMMAND = auto()
    SAME_ARGUMENTS = auto()  # for expensive results, whose command is repeated to resume it
    NEVER = auto()  # for files that users edit or that other results depend on


class Outputs:
    """The outputs of one invocation of a command. `enforce_output_policy` creates it.

    Args:
        command: The command's name, such as "heft sbi train".
        arguments_digest: A short hash of the arguments that determine the result.
        force: Whether existing files other than inputs may be replaced.
        input_paths: The files read so far. The list grows as readers call `files.register_input`.
    """

    def __init__(self, command: str, arguments_digest: str, force: bool, input_paths: list[Path]) -> None:
        self.force = force
        self._command = command
        self._input_paths = input_paths
        self._labels = {
            Overwrite.SAME_COMMAND: f"Written by `{command}`",
            Overwrite.SAME_ARGUMENTS: f"Written by `{command}` with arguments {arguments_digest}",
        }
        self._rules: dict[Path, Overwrite] = {}
        self._side_prefixes: tuple[str, ...] = ()
        self._staged_paths: dict[Path, Path] = {}
        self._staging_directories = ExitStack()

    def declare_files(self, *paths: Path, overwrite: Overwrite = Overwrite.SAME_COMMAND) -> None:
        """Add `paths` to the outputs and validate them. Call it before any expensive work."""
        for path in paths:
            self._rules[_normalise_path(path)] = overwrite
        self.validate_paths()

    def declare_side_files(self, directory: Path, prefix: str = "") -> None:
        """Declare outputs whose names aren't known yet, with the rule `Overwrite.NEVER`.

        They are all files written under `directory` whose relative path starts with `prefix`.
        """
        self._side_prefixes += (f"{directory.resolve()}{os.sep}{prefix}",)

    def validate_paths(self) -> None:
        """Raise `InputError` if an output can't be written, given the inputs registered so far."""
        for path in self._rules:
            if path.exists() and any(
                input_path.exists() and path.samefile(input_path) for input_path in self._input_paths
            ):
                raise InputError(f"{path} is an input of this run. Write to another file.")
        for path, rule in self._rules.items():
            validate_directory(path.parent)
            if path.exists() and not path.is_file():
                raise InputError(f"{path} is a directory or a device, expected a regular file. Write to another file.")
            if os.path.lexists(path) and not self.force and (conflict := self._describe_conflict(path, rule)):
                raise InputError(f"{path} {conflict}. Write to another file, or add --force.")

    def commit_files(self) -> None:
        """Rename every staged file to its destination, or none if one of them violates the policy."""
        if not self._staged_paths:
            return
        self.validate_paths()
        for path, staged_path in self._staged_paths.items():
            if label := self._labels.get(self._rules[path]):
                add_marker(staged_path, label)
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, staged_path in self._staged_paths.items():
            staged_path.replace(path)
            del self._rules[path]
        self.discard_files()

    def discard_files(self) -> None:
        """Delete the staged files."""
        self._staged_paths.clear()
        self._staging_directories.close()

    def stage_file(self, path: Path) -> Path | None:
        """Return the temporary path to write instead of `path`, or None for a non-output such as a cache entry."""
        path = _normalise_path(path)
        if path not in self._rules and not str(path).startswith(self._side_prefixes):
            return None
        self.declare_files(path, overwrite=self._rules.get(path, Overwrite.NEVER))
        directory = tempfile.TemporaryDirectory(dir=_find_existing_ancestor(path.parent), prefix=SCRATCH_PREFIX)
        self._staged_paths[path] = Path(self._staging_directories.enter_context(directory), path.name)
        return self._staged_paths[path]

    def _describe_conflict(self, path: Path, rule: Overwrite) -> str | None:
        """Return why the existing `path` needs `--force`, or None if it doesn't."""
        if rule is Overwrite.NEVER or not path.exists():
            return "exists"
        if not path.stat().st_mode & stat.S_IWUSR:
            return "is read-only"
        if has_marker(path, self._labels[rule]):
            return None
        qualifier = " with these arguments" if rule is Overwrite.SAME_ARGUMENTS else ""
        return f"exists and is not an unmodified output of `{self._command}`{qualifier}"


@contextmanager
def enforce_output_policy(command: str, arguments_digest: str, force: bool) -> Iterator[Outputs]:
    """Yield the `Outputs` through which `write_atomically` writes in the block, and commit them on success."""
    with record_inputs() as input_paths:
        outputs = Outputs(command, arguments_digest, force, input_paths)
        try:
            with intercept_writes(outputs.stage_file):
                yield outputs
            outputs.commit_files()
        finally:
            outputs.discard_files()


def validate_directory(directory: Path) -> None:
    """Raise `InputError` unless files can be created in `directory`, which need not exist yet."""
    ancestor = _find_existing_ancestor(directory)
    try:
        tempfile.TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise InputError(f"{ancestor}: can't be written to: {error.strerror}.") from None


def _find_existing_ancestor(directory: Path) -> Path:
    return next(path for path in (directory, *directory.parents) if os.path.lexists(path))


def _normalise_path(path: Path) -> Path:
    """Resolve the directory of `path` only: renaming replaces a final symbolic link, not its target."""
    path = path.expanduser()
    return path.parent.resolve() / path.name
