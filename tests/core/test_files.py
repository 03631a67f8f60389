import numpy as np
import pytest

from heft_likelihoods.core.errors import InputError
from heft_likelihoods.core.files import load_result, save_result, write_atomically


@pytest.fixture
def result_path(tmp_path):
    path = tmp_path / "new" / "result.bin"
    save_result(path, "emulator", 2, {"k": np.arange(3, dtype=np.float32)}, {"suite": "Kun", "runs": [1, 2]})
    return path


def test_result_round_trip(result_path):
    arrays, header = load_result(result_path, "emulator", 3)
    assert list(result_path.parent.iterdir()) == [result_path]
    assert {name: (array.dtype, array.tolist()) for name, array in arrays.items()} == {"k": (np.float32, [0, 1, 2])}
    assert (header["version"], header["suite"], header["runs"]) == (2, "Kun", [1, 2])


def test_interrupted_write_keeps_original_file(result_path):
    original_bytes = result_path.read_bytes()
    with pytest.raises(KeyboardInterrupt), write_atomically(result_path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert result_path.read_bytes() == original_bytes
    assert list(result_path.parent.iterdir()) == [result_path]


def test_wrong_kind_or_newer_version_raises(result_path):
    with pytest.raises(InputError, match="kind 'fit', found 'emulator'"):
        load_result(result_path, "fit", 2)
    with pytest.raises(InputError, match="format 2 is newer"):
        load_result(result_path, "emulator", 1)


def test_missing_truncated_or_foreign_file_raises(result_path, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        load_result(tmp_path / "absent.npz", "emulator", 2)
    np.savez(tmp_path / "foreign.npz", k=[1.0])
    np.save(tmp_path / "array.npy", [1.0])
    for name, contents in {"empty": b"", "truncated": result_path.read_bytes()[:200], "text": b"k P\n"}.items():
        (tmp_path / name).write_bytes(contents)
    for name in "foreign.npz", "array.npy", "empty", "truncated", "text":
        with pytest.raises(InputError, match="not a complete emulator file"):
            load_result(tmp_path / name, "emulator", 2)


def test_pickles_are_rejected(tmp_path):
    path, objects = tmp_path / "result.npz", np.array([{}])
    with pytest.raises(ValueError, match="allow_pickle"):
        save_result(path, "fit", 1, {"x": objects}, {})
    assert not path.exists()
    np.savez(path, header='{"kind": "fit", "version": 1}', x=objects)
    with pytest.raises(InputError, match="not a complete"):
        load_result(path, "fit", 1)
