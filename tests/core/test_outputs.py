import os
from pathlib import Path

import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import register_input, write_atomically
from heft_likelihoods.core.outputs import Overwrite, enforce_output_policy


def write_text(path, text="new\n"):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def run_command(path, command="heft a", digest="0", force=False, overwrite=Overwrite.SAME_COMMAND, text="new\n"):
    with enforce_output_policy(command, digest, force) as outputs:
        outputs.declare_files(path, overwrite=overwrite)
        write_text(path, text)


@pytest.mark.parametrize(
    ("overwrite", "second_run", "needs_force"),
    [
        (Overwrite.SAME_COMMAND, {"digest": "1"}, False),
        (Overwrite.SAME_COMMAND, {"command": "heft b"}, True),
        (Overwrite.SAME_ARGUMENTS, {}, False),
        (Overwrite.SAME_ARGUMENTS, {"digest": "1"}, True),
        (Overwrite.NEVER, {}, True),
    ],
)
def test_overwrite_rules(tmp_path, overwrite, second_run, needs_force):
    path = tmp_path / "new" / "out.txt"
    run_command(path, overwrite=overwrite, text="old\n")
    if needs_force:
        with pytest.raises(InputError, match="add --force"):
            run_command(path, overwrite=overwrite, **second_run)
        assert path.read_text().startswith("old")
    run_command(path, overwrite=overwrite, force=needs_force, **second_run)
    assert path.read_text().startswith("new")
    assert list(path.parent.iterdir()) == [path]


def test_read_only_output_needs_force(tmp_path):
    run_command(tmp_path / "out.txt")
    (tmp_path / "out.txt").chmod(0o444)
    with pytest.raises(InputError, match="is read-only"):
        run_command(tmp_path / "out.txt")


@pytest.mark.parametrize("alias", ["data/in.txt", "symlink.txt", "hardlink.txt", "linked/in.txt", "~/data/in.txt"])
def test_input_registered_after_staging_is_not_replaced(tmp_path, monkeypatch, alias):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    input_path = tmp_path / "data" / "in.txt"
    write_text(input_path, "input")
    (tmp_path / "symlink.txt").symlink_to(input_path)
    (tmp_path / "hardlink.txt").hardlink_to(input_path)
    (tmp_path / "linked").symlink_to(input_path.parent)
    paths = [Path("first.txt"), Path(alias)]
    with pytest.raises(InputError, match="is an input"), enforce_output_policy("heft a", "0", True) as outputs:
        outputs.declare_files(*paths)
        for path in paths:
            write_text(path)
        register_input(input_path)
    assert paths[1].expanduser().read_text() == "input"
    assert not paths[0].exists()


def test_failure_leaves_old_outputs_and_keeps_cache_entries(tmp_path):
    run_command(tmp_path / "old.txt", text="old\n")
    paths = tmp_path / "old.txt", tmp_path / "new" / "side.txt"
    with pytest.raises(KeyboardInterrupt), enforce_output_policy("heft a", "0", False) as outputs:
        outputs.declare_files(*paths)
        for path in *paths, tmp_path / "cache.txt":
            write_text(path)
        raise KeyboardInterrupt
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache.txt", "old.txt"]
    assert paths[0].read_text().startswith("old")


def test_existing_side_file_prevents_every_output(tmp_path):
    write_text(tmp_path / "run.transfer.txt", "user data")
    with pytest.raises(InputError, match=r"transfer\.txt exists"), enforce_output_policy("a", "0", False) as outputs:
        outputs.declare_side_files(tmp_path, "run.")
        write_text(tmp_path / "run.yaml")
        write_text(tmp_path / "run.transfer.txt")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.transfer.txt": "user data"}


@pytest.mark.parametrize(
    ("name", "message"), [("directory", "a directory"), ("pipe", "a device"), ("file/out.txt", "can't be written")]
)
def test_unusable_path_raises_on_declaration(tmp_path, name, message):
    (tmp_path / "directory").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=message), enforce_output_policy("heft a", "0", True) as outputs:
        outputs.declare_files(tmp_path / name)
