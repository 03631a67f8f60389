"""Opening a run for a command, and registering the files that Cobaya reads for it as inputs."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cobaya.model import Model

import yaml
from heft_likelihoods.core.files import register_input
from heft_likelihoods.core.outputs import Outputs
from heft_likelihoods.plugins.run import RunInput, open_model, read_run


def prepare_run(path: Path, packages_path: Path | None, unread_options: Collection[str] = ()) -> RunInput:
    """Register a run file, its includes and the files that its components name, without initialising them.

    Args:
        path: The run file.
        packages_path: The value of `--packages-path`.
        unread_options: Options whose files the command does not read.

    Returns:
        The argument for `open_model`.
    """
    run = read_run(path)
    _register_includes(path)
    register_named_files([run.get("theory"), run["likelihood"]], [Path()], unread_options)
    return run | {"packages_path": str(packages_path.resolve())} if packages_path else path


def open_run(run: RunInput, outputs: Outputs) -> Model:
    """Return the model of `run`, after validating `outputs` against the files that its components read."""
    outputs.validate_paths()
    model = open_model(run)
    register_component_files(model)
    outputs.validate_paths()
    return model


def register_component_files(model: Model) -> None:
    """Register the files named by the options of each likelihood, since other packages' readers do not."""
    for name, options in model.info()["likelihood"].items():
        likelihood = model.likelihood[name]
        directories = [getattr(likelihood, "path", None), Path(likelihood.packages_path or "", "data")]
        if not type(likelihood).__module__.startswith("heft_likelihoods."):
            register_named_files(options, [Path(directory) for directory in directories if directory])


def register_named_files(options: Any, directories: Sequence[Path], unread_options: Collection[str] = ()) -> None:
    """Register each existing file that a value in the nested `options` names, relative to one of `directories`."""
    if isinstance(options, Mapping):
        options = [value for key, value in options.items() if key not in unread_options]
    if isinstance(options, list | tuple):
        for value in options:
            register_named_files(value, directories, unread_options)
    elif isinstance(options, str | Path):
        for directory in directories:
            # Unlike pathlib, os.path accepts any text: a lambda that exceeds the length of a file name, or `~word`.
            path = directory / os.path.expanduser(options)  # noqa: PTH111
            if os.path.isfile(path):  # noqa: PTH113
                register_input(path)


def _register_includes(path: Path) -> None:
    """Register a YAML file and, recursively, its `!defaults`, whose suffix is optional."""
    register_input(path)
    if path.suffix.lower() not in (".yaml", ".yml"):
        return
    for name in _find_include_names(yaml.compose(path.read_bytes())):
        for suffix in "", ".yaml", ".yml":
            if (include_path := path.parent / f"{name}{suffix}").is_file():
                _register_includes(include_path)
                break


def _find_include_names(node: yaml.Node | None) -> Iterator[str]:
    if node is not None and node.tag == "!defaults":
        yield from [node.value] if isinstance(node, yaml.ScalarNode) else [child.value for child in node.value]
    elif isinstance(node, yaml.CollectionNode):
        for child in node.value:
            yield from _find_include_names(child[1] if isinstance(node, yaml.MappingNode) else child)
