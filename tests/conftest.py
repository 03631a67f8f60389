import logging
import os
from pathlib import Path

import jax
import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def isolated_compile_cache(tmp_path_factory):
    """Keep compiled programs out of the user's cache, in a directory that parallel workers share."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "compiled"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEFT_CACHE", os.environ.get("HEFT_CACHE", str(directory)))
        yield


@pytest.fixture(scope="module", autouse=True)
def restore_root_logger():
    """Remove the handler and level that Cobaya installs, whose stream closes with the test that captured it."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    yield
    root.handlers[:] = handlers
    root.setLevel(level)


@pytest.fixture(scope="session")
def shared():
    """The directory of public data. Its absence skips a test, except in CI."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the public data in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def x64():
    """Double precision, for tests that call the numerical core directly."""
    with jax.enable_x64(True):
        yield
