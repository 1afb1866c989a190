"""The command as a process of its own."""

import os
import re
import subprocess
import sys

HEAVY = {"jax", "flax", "numpy", "pandas", "xarray", "matplotlib", "sympy", "transformers"}


def start(*arguments, **changes):
    env = {name: value for name, value in (os.environ | changes).items() if value is not None}
    command = [sys.executable, "-m", "jaxinterp", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_help_lists_the_commands_and_imports_nothing_heavy(tmp_path):
    ended = start("--help", PYTHONPROFILEIMPORTTIME="1", XDG_CACHE_HOME=str(tmp_path))
    assert ended.returncode == 0
    listed = re.findall(r"(?m)^  (\w+)  ", ended.stdout)
    assert listed == ["sweep", "eval", "study", "checkpoints", "train"]
    imported = set(re.findall(r"(?m)\| +(\w+)$", ended.stderr))
    assert "typer" in imported and not imported & HEAVY


def test_a_mistake_is_one_line_and_status_2(tmp_path):
    (tmp_path / "c.toml").write_text("modle = 'embedded'")
    ended = start("eval", tmp_path / "c.toml", XDG_CACHE_HOME=str(tmp_path))
    assert (ended.returncode, ended.stdout) == (2, "")
    assert re.fullmatch(r"Error: .*'modle'\. Did you mean 'model'\?\n", ended.stderr)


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
