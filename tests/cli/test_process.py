"""The command as a process of its own."""

import os
import re
import subprocess
import sys
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxinterp as ji
from jaxinterp.compile_cache import heal_cache

HEAVY = {"jax", "flax", "numpy", "pandas", "xarray", "matplotlib", "sympy", "transformers"}


def start(*arguments, **changes):
    env = {name: value for name, value in (os.environ | changes).items() if value is not None}
    command = [sys.executable, "-m", "jaxinterp", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_help_lists_the_commands_and_imports_nothing_heavy(tmp_path):
    ended = start("--help", PYTHONPROFILEIMPORTTIME="1", XDG_CACHE_HOME=str(tmp_path))
    assert ended.returncode == 0
    listed = re.findall(r"(?m)^  (\w+)  ", ended.stdout)
    assert listed == ["sweep", "eval", "explain", "study", "checkpoints", "train"]
    imported = set(re.findall(r"(?m)\| +(\w+)$", ended.stderr))
    assert "typer" in imported and not imported & HEAVY


@pytest.mark.slow
def test_a_mistake_is_one_line_and_status_2(tmp_path):
    (tmp_path / "c.toml").write_text("modle = 'embedded'")
    ended = start("eval", tmp_path / "c.toml", XDG_CACHE_HOME=str(tmp_path))
    assert (ended.returncode, ended.stdout) == (2, "")
    assert re.fullmatch(r"Error: .*'modle'\. Did you mean 'model'\?\n", ended.stderr)


@pytest.fixture
def cache_in(tmp_path, monkeypatch):
    """Moves JAX's compile cache to a folder below the user's cache."""
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def move(folder):
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(folder)

    def use(name):
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / name))
        move(str(tmp_path / name))
        return tmp_path / name

    option = "jax_persistent_cache_min_compile_time_secs"
    least = getattr(jax.config, option)
    jax.config.update(option, 0)  # `pytest tests/cli` imports JAX before its variable is set
    yield use
    jax.config.update(option, least)
    move(before)


@pytest.mark.parametrize(("name", "heals"), [("jaxinterp/compiled", True), ("chosen", False)])
def test_a_cache_entry_that_was_cut_short_heals_or_its_folder_is_named(cache_in, name, heals):
    def messages():
        shown = []
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = lambda text, *_: shown.append(heal_cache(str(text)))
            assert jax.jit(lambda x: x + 1)(1) == 2
        return shown

    folder = cache_in(name)
    assert not messages()
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:20])
    assert str(folder) in messages()[0]
    assert bool(messages()) != heals


def test_one_call_keeps_compiled_code_after_jax_has_started(cache_in, monkeypatch, tmp_path):
    cache_in("earlier")
    jax.jit(lambda x: x + 2)(1)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    folder = ji.cache_compiled_code()
    assert folder == tmp_path / "jaxinterp" / "compiled" and not any(folder.iterdir())
    jax.jit(lambda x: x + 3)(1)
    assert any(folder.iterdir())


@pytest.mark.slow
def test_a_second_run_takes_all_its_compiled_code_from_disk(heads_config, tmp_path):
    def run(out):
        env = {
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "JAX_COMPILATION_CACHE_DIR": None,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None,
            "JAX_LOG_COMPILES": "1",
        }
        ended = start("sweep", config, "--out", tmp_path / out, **env)
        assert ended.returncode == 0, ended.stderr
        return [ended.stderr.count(text) for text in ("Finished XLA compilation", "cache hit")]

    config = heads_config(over="'head'", edit="{kind = 'zero', site = 'z', layer = 2}")
    needed, found = run("first")
    assert found < needed
    assert run("second") == [needed, needed]
    first, second = ((tmp_path / out / "sweep.csv").read_text() for out in ("first", "second"))
    assert first == second
