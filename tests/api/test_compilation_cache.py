"""`pj.run` has the command's cache of compiled programs, and leaves the user's JAX as it was."""

import subprocess
import sys
import warnings

import jax
import pytest
from helpers import ROOT
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from purejaxppo.runner import compilation_cache

FOLDER = "jax_compilation_cache_dir"
LEAST_SECONDS = "jax_persistent_cache_min_compile_time_secs"
SCRIPT = """
import sys, warnings
import jax, purejaxppo as pj
from helpers import NOISE, tiny

warnings.simplefilter("ignore")
jax.jit(lambda x: x + 1)(0)  # JAX finds here that it has no cache
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # however fast this machine is
before = dict(jax.config.values)
pj.run(NOISE, **tiny(2), lr=float(sys.argv[1]))
assert jax.config.values == before
"""


@pytest.fixture
def users_jax(tmp_path, monkeypatch):
    """JAX's defaults, and a new cache folder of the user's."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(FOLDER.upper())
    defaults = {FOLDER: None, LEAST_SECONDS: 1.0, "jax_enable_compilation_cache": True}
    before = {name: jax.config.values[name] for name in defaults}
    for name, value in defaults.items():
        jax.config.update(name, value)
    reset_cache()
    yield
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def entries(folder, name=""):
    paths = [path for path in folder.rglob("*-cache") if name in path.name]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_a_new_process_with_another_rate_compiles_only_a_damaged_entry(tmp_path, users_jax):
    def run(lr):
        line = [sys.executable, "-c", SCRIPT, lr]
        subprocess.run(line, cwd=ROOT / "tests", check=True)

    run("1e-3")
    stored = entries(tmp_path, "advance")
    [cut_short] = entries(tmp_path, "evaluate")
    cut_short.write_bytes(cut_short.read_bytes()[:100])
    run("3e-4")
    assert stored
    assert entries(tmp_path, "advance") == stored
    assert cut_short.stat().st_size > 100


def test_the_users_own_folder_and_settings_win(tmp_path, users_jax):
    jax.config.update(FOLDER, str(tmp_path / "mine"))
    jax.config.update(LEAST_SECONDS, 0.0)
    with compilation_cache.in_use():
        jax.jit(lambda x: x + 2)(0)
    assert {path.parent.name for path in entries(tmp_path)} == {"mine"}


def test_a_folder_that_the_user_names_afterwards_is_used(tmp_path, users_jax):
    jax.config.update(LEAST_SECONDS, 0.0)
    with compilation_cache.in_use():
        jax.jit(lambda x: x + 3)(0)
    jax.config.update(FOLDER, str(tmp_path / "mine"))
    jax.jit(lambda x: x + 4)(0)
    assert {path.parent.name for path in entries(tmp_path)} == {"compiled", "mine"}


def test_a_cache_that_is_turned_off_stays_off(tmp_path, users_jax):
    jax.config.update("jax_enable_compilation_cache", False)
    with compilation_cache.in_use():
        assert jax.config.values[FOLDER] is None
    assert not any(tmp_path.iterdir())


def test_other_warnings_still_reach_the_user(users_jax):
    with pytest.warns(RuntimeWarning, match="diverged"), compilation_cache.in_use():
        warnings.warn("A member diverged.", RuntimeWarning, stacklevel=1)
