import os
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from heft_likelihoods.core import compilation, compile_cache
from heft_likelihoods.core.compilation import compile_function


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HEFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compile_cache, "_MIN_COMPILE_SECONDS", 0)
    return tmp_path / "cache"


def compile_product(matrix):
    return compile_function(Partial(lambda matrix, x: {"y": jnp.sin(matrix @ x)}, matrix))


@pytest.mark.parametrize("size", [3, 600])
def test_cached_program_is_reused_only_for_equal_constants(cache_directory, monkeypatch, size):
    first_matrix, second_matrix = np.random.default_rng(0).normal(size=(2, size, size))
    x = np.linspace(0, 1, size)
    np.testing.assert_allclose(compile_product(first_matrix)(x)["y"], np.sin(first_matrix @ x), atol=1e-12)
    np.testing.assert_allclose(compile_product(second_matrix)(x)["y"], np.sin(second_matrix @ x), atol=1e-12)
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    np.testing.assert_allclose(compile_product(first_matrix)(x)["y"], np.sin(first_matrix @ x), atol=1e-12)
    assert not jax.config.jax_enable_x64
    assert jax.config.jax_compilation_cache_dir is None


@pytest.mark.parametrize(
    "wrap_function",
    [
        lambda function: function,
        jax.jit,
        lambda function: lambda x: jax.lax.cond(x[0] > 0, jax.jit(function), jnp.sum, x),
        lambda function: lambda x: jax.lax.map(jax.checkpoint(jax.jit(function)), x[None])[0],
    ],
)
def test_cache_key_covers_every_constant_element(cache_directory, wrap_function):
    for perturbation in 0, 1e-9:
        constant = np.arange(10000.0) + perturbation * (np.arange(10000) == 5000)
        function = compile_function(wrap_function(lambda x, constant=constant: (constant * x)[5000]))
        assert function(np.ones(10000)) == 5000 + perturbation


def test_cache_key_covers_unused_arguments(cache_directory):
    x, y = np.zeros(3), np.ones(3)
    assert compile_function(lambda x, y: 2 * x)(x, y)[0] == 0
    assert compile_function(lambda x, y: 2 * y)(x, y)[0] == 2


def test_recompiles_for_new_shape_or_dtype(cache_directory):
    compute_double = compile_function(lambda x: 2 * x)
    for x in 0.1, 3, np.ones(2), np.ones(3, np.float32), 0.2:
        np.testing.assert_array_equal(compute_double(x), 2 * x, strict=True)


def test_corrupt_entry_is_replaced(cache_directory):
    compile_product(np.eye(2))(np.ones(2))
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert compile_product(np.eye(2))(np.ones(2))["y"] == pytest.approx(np.sin([1, 1]))
    assert entry.stat().st_size > 100


@pytest.mark.parametrize("directory", ["", "file/cache"])
def test_unusable_directory_disables_cache(cache_directory, tmp_path, monkeypatch, directory):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEFT_CACHE", directory)
    assert compile_product(np.eye(2))(np.ones(2))["y"] == pytest.approx(np.sin([1, 1]))
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_least_recently_used_entry_is_evicted(cache_directory, monkeypatch):
    compile_product(np.eye(2))(np.ones(2))
    (old_entry,) = cache_directory.iterdir()
    os.utime(old_entry, (0, 0))
    (cache_directory / "notes.txt").write_text("unrelated file")
    monkeypatch.setattr(compile_cache, "MAX_CACHE_BYTES", 1.5 * old_entry.stat().st_size)
    compile_product(2 * np.eye(2))(np.ones(2))
    assert not old_entry.exists()
    assert sorted(path.suffix for path in cache_directory.iterdir()) == [".txt", ".xla"]


def test_first_call_inside_jit_leaks_no_tracer(cache_directory):
    compute_product, x = compile_product(np.eye(600)), np.ones(600)
    assert jax.jit(lambda scale: scale * compute_product(x)["y"][0])(2.0) == pytest.approx(2 * np.sin(1))
    assert compute_product(x)["y"][0] == np.sin(1)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_new_cache_is_private(cache_directory):
    compile_product(np.eye(2))(np.ones(2))
    assert [get_mode(path) for path in (cache_directory, *cache_directory.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(("other_names", "expected_mode"), [([], 0o700), (["notes.txt"], 0o755)])
def test_chmod_applies_only_to_cache_entries(cache_directory, other_names, expected_mode):
    cache_directory.mkdir()
    cache_directory.chmod(0o755)
    for name in "released.xla", *other_names:
        (cache_directory / name).touch()
        (cache_directory / name).chmod(0o644)
    compile_product(np.eye(2))(np.ones(2))
    assert [get_mode(entry) for entry in cache_directory.glob("*.xla")] == [0o600, 0o600]
    assert [get_mode(cache_directory / name) for name in other_names] == [0o644] * len(other_names)
    assert get_mode(cache_directory) == expected_mode


def test_disable_cache_writes_applies_only_inside_its_block(cache_directory):
    with compile_cache.disable_cache_writes():
        assert compile_product(np.eye(2))(np.ones(2))["y"] == pytest.approx(np.sin([1, 1]))
    assert not cache_directory.exists()
    compile_product(np.eye(2))(np.ones(2))
    assert len(list(cache_directory.iterdir())) == 1


@pytest.mark.parametrize("size", [3, 600])
def test_programs_with_callbacks_run_and_are_not_cached(cache_directory, size):
    matrix, x = np.eye(size), np.linspace(0, 1, size)
    for callback in np.sin, np.cos:
        function = compile_function(
            lambda x, callback=callback: jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, float), matrix @ x)
        )
        np.testing.assert_allclose(function(x), callback(x), atol=1e-6)
    assert not cache_directory.exists()


def test_processors_get_separate_entries(cache_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_CPU_INFO", tmp_path / "cpuinfo")
    entry_counts = []
    for flags, clock_rate in ("avx2 sse4a", 2400), ("avx2 sse4a", 3100), ("avx2 avx_vnni", 2400):
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\ncpu MHz\t\t: {clock_rate}\nflags\t\t: {flags}\n\n")
        compile_product(np.eye(2))(np.ones(2))
        entry_counts.append(len(list(cache_directory.iterdir())))
    assert entry_counts == [1, 1, 2]


def test_float32_products_and_their_gradients_request_full_precision(monkeypatch):
    program_texts = []

    def record_program(traced, options):
        program_texts.append(traced.lower().as_text())
        return compile_cache.load_or_compile(traced, options)

    monkeypatch.setattr(compilation, "load_or_compile", record_program)
    compile_function(jax.grad(jax.jit(lambda x: jnp.sin(x @ x).sum())))(np.ones((2, 2), np.float32))
    assert program_texts[0].count("dot_general") == program_texts[0].count("[HIGHEST, HIGHEST]") == 3
    assert jax.config.jax_default_matmul_precision is None
